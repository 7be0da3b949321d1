"""Parallel loops that are copies, and so can go to a copy engine.

for i, j in parallel(32, 128):
    b[i, j] = B[32 * k + i, 128 * x + j]     ->     copy(B[32 * k, 128 * x], b)
"""

from __future__ import annotations

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import Buffer, Copy, Expr, Kernel, Load, Parallel, Region, Scope, Stmt, Store, build, static, visit
from tilecore.ir.linear import Linear


@attrs.frozen
class FindCopies:
    """Write a parallel loop as a copy, if it only moves a tile of a tensor to shared memory."""

    name = "find-copies"
    phase = Phase.PREPARE
    after = ("simplify",)
    before = ("find-roles", "expand-operations")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: visit.rewrite(launch.body, _as_copy))


def _as_copy(loop: Stmt) -> Copy | None:
    match loop:
        case Parallel(body=(Store(buffer, indices, Load() as load),), layout=None) if loop.vars:
            src, dst = _tile(load.buffer, load.indices, loop), _tile(buffer, indices, loop)
            if src and dst and (src.buffer.scope, dst.buffer.scope) == (Scope.GLOBAL, Scope.SHARED):
                return Copy(src, dst, width=loop.width, loc=loop.loc)
    return None


def _tile(buffer: Buffer, indices: tuple[Expr, ...], loop: Parallel) -> Region | None:
    """The elements that a loop reaches, if each of its variables steps along one axis, in their order."""
    found = [(axis, var) for axis, index in enumerate(indices) for var in loop.vars if var in index.free]
    axes = tuple(axis for axis, _ in found)
    if [var for _, var in found] != [*loop.vars] or len(set(axes)) < len(axes) or not all(map(static, loop.extents)):
        return None
    starts = list(indices)
    for axis, var in found:
        starts[axis] = (Linear.of(indices[axis]) - Linear.of(build.cast(var, indices[axis].dtype))).expr()
    is_fixed = all(start.pure and start.free.isdisjoint(loop.vars) for start in starts)
    return Region(buffer, tuple(starts), axes, loop.extents) if is_fixed else None
