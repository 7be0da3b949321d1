"""Warns of a write that is sure to leave its on-chip buffer, as `tile[j, i]` does when the loop is over `(i, j)`.

It is no error, since some published kernels overrun a tile and are expected to compile.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from tilecore.analysis import Access, ThreadGroup, accesses
from tilecore.context import PassContext, Phase
from tilecore.ir import Expr, Jump, Kernel, Launch, Mode, Note, Scope, While, static, visit
from tilecore.ir.linear import Linear

__all__ = ["CheckOverruns"]


@attrs.frozen
class CheckOverruns:
    """Warn of each write under no condition whose index, a sum of counters, leaves an on-chip buffer."""

    name = "check-overruns"
    phase = Phase.PREPARE
    after = ("simplify", "promote-variables", "forward-names")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes = [note for launch in kernel.launches for note in _overruns(launch)]
        return kernel.noting(notes) if notes else kernel


def _overruns(launch: Launch) -> Iterator[Note]:
    if any(isinstance(stmt, Jump | While) for stmt in visit.walk(launch.body)):
        return  # an access's guard does not show what those skip
    for access in accesses(launch.body, ThreadGroup(0, launch.threads)):
        buffer = access.buffer
        if not buffer or buffer.scope is Scope.GLOBAL or access.mode is Mode.READ or access.guard:
            continue
        counters = _counters(access, launch)
        for axis, (index, length) in enumerate(zip(access.indices or (), map(static, buffer.shape), strict=False)):
            if outside := [end for end in _ends(index, counters) if length and not 0 <= end < length]:
                message = f"this writes index {outside[0]} on axis {axis} of `{buffer.name}`, whose length is {length}"
                yield Note(CheckOverruns.name, message, access.loc, is_warning=True)
                break


def _counters(access: Access, launch: Launch) -> dict[Expr, range]:
    """The variables that take every value of a constant range as an access repeats."""
    pairs = (*zip(launch.blocks, launch.grid, strict=False), *access.counters)
    counters: dict[Expr, range] = {var: range(count) for var, extent in pairs if (count := static(extent)) is not None}
    if access.group and not access.collective:
        counters[launch.thread] = range(access.group.first, access.group.first + access.group.size)
    return counters if all(counters.values()) else {}


def _ends(index: Expr, counters: dict[Expr, range]) -> tuple[int, ...]:
    """The least and the greatest value of an index, if it is a sum of multiples of the counters."""
    form = Linear.of(index)
    if not counters or not form.terms.keys() <= counters.keys():
        return ()
    spans = [sorted((factor * counters[var][0], factor * counters[var][-1])) for var, factor in form.terms.items()]
    return tuple(form.constant + sum(span[side] for span in spans) for side in range(2))
