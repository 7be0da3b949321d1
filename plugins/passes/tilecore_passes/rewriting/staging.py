"""Leaving out a shared tile that only passes data between a tensor and a fragment.

copy(X[row, :], s)
copy(s, x)           ->    copy(X[row, :], x)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import attrs

from tilecore.analysis import Liveness, Site
from tilecore.ir import Async, Body, Copy, For, Kernel, Launch, Scope, Stmt, visit
from tilecore_passes.analysis.dead_code import without_dead_code

__all__ = ["without_staging"]


def without_staging(kernel: Kernel, launch: Launch, pays: Callable[[Copy, Copy], bool] = lambda *_: True) -> Body:
    """The body with each such pair of copies joined, where `pays` agrees. If there is none, it is the launch's own."""
    liveness = functools.cache(lambda: Liveness(launch.body))

    def joined(body: Body, site: Site) -> Iterator[Stmt]:
        is_joined = False
        for (stmt, here), following in zip(site.along(body), (*body[1:], None), strict=False):
            if is_joined:
                is_joined = False
            elif isinstance(stmt, Copy) and isinstance(following, Copy) and _passes_through(stmt, following):
                is_joined = pays(stmt, following) and not liveness().is_live_after(
                    stmt.dst.buffer.root, here.after(stmt).position
                )
                yield attrs.evolve(following, src=stmt.src) if is_joined else stmt
            elif isinstance(stmt, Async) or (isinstance(stmt, For) and stmt.stages):  # such loads run ahead
                yield stmt
            else:
                yield here.map_bodies(stmt, joined)

    body = tuple(joined(launch.body, Site.of(kernel, launch)))
    return launch.body if body == launch.body else without_dead_code(body)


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
        and all(operand.pure for operand in operands)
    )
