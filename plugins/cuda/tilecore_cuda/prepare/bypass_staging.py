"""A shared tile that only passes data between a tensor and a fragment is left out.

    copy(X[row, :], s)
    copy(s, x)           ->    copy(X[row, :], x)

Programs stage a tile to coalesce its accesses. Where both copies have one layout, the fragment's is coalesced already.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import attrs

from tilecore.analysis import Liveness, Site
from tilecore.context import PassContext, Phase
from tilecore.ir import Async, Body, Copy, For, Kernel, Launch, Scope, Stmt, visit
from tilecore_cuda.analysis.registers import registers_needed
from tilecore_cuda.options import NO_BYPASS
from tilecore_passes.analysis.dead_code import without_dead_code

#: A thread that needs more than this has none left for the loads that shared memory would have held in flight.
_MOST_REGISTERS = 192


@attrs.frozen
class BypassStaging:
    """Join two copies through a shared tile if each thread would read back just what it wrote."""

    name = "bypass-staging"
    phase = Phase.LAYOUT
    after = ("infer-layouts",)
    before = ("choose-swizzles",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return kernel if ctx[NO_BYPASS] else visit.map_launch_bodies(kernel, functools.partial(_bypassed, kernel))


def _bypassed(kernel: Kernel, launch: Launch) -> Body:
    liveness = functools.cache(lambda: Liveness(launch.body))

    def joined(body: Body, site: Site) -> Iterator[Stmt]:
        is_joined = False
        for (stmt, here), following in zip(site.along(body), (*body[1:], None), strict=False):
            if is_joined:
                is_joined = False
            elif isinstance(stmt, Copy) and isinstance(following, Copy) and _passes_through(stmt, following):
                is_joined = not liveness().is_live_after(stmt.dst.buffer.root, here.after(stmt).position)
                yield attrs.evolve(following, src=stmt.src) if is_joined else stmt
            elif isinstance(stmt, Async) or (isinstance(stmt, For) and stmt.stages):  # such loads run ahead
                yield stmt
            else:
                yield here.map_bodies(stmt, joined)

    body = tuple(joined(launch.body, Site.of(kernel, launch)))
    return launch.body if body == launch.body or registers_needed(launch) > _MOST_REGISTERS else without_dead_code(body)


def _passes_through(first: Copy, second: Copy) -> bool:
    """Whether one copy from the first's source to the second's destination does what the two do."""
    tile, ends = first.dst, (first.src.buffer, second.dst.buffer)
    operands = (*visit.operands(first), *visit.operands(second))
    return (
        tile == second.src
        and tile.buffer.scope is Scope.SHARED
        and {end.scope for end in ends} == {Scope.GLOBAL, Scope.FRAGMENT}
        and tile.buffer.dtype in {end.dtype for end in ends}  # else it rounds a second time
        and first.src.shape == tile.shape == second.dst.shape
        and first.combine is second.combine is None
        and first.layout is not None
        and first.layout == second.layout
        and first.layout.replicas == 1
        and all(operand.pure for operand in operands)
    )
