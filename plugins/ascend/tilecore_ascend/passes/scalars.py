"""Finish the scalar code, and deal the grid's blocks out to the cores."""

from __future__ import annotations

import attrs

from tilecore import ir
from tilecore.context import PassContext, Phase
from tilecore.ir import Body, Kernel, Launch, Load, Scope, Stmt, Var, build, static, visit
from tilecore.ir.dtypes import INT32, INT64
from tilecore.ir.simplify import Facts
from tilecore_passes.simplifying import prune, simplified


@attrs.frozen
class FinishScalars:
    """A core has UB to itself, so an atomic update there is a plain one."""

    name = "ascend-finish-scalars"
    phase = Phase.LOWER
    after = ("guard-bounds",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        def finish(launch: Launch) -> Body:
            return prune(simplified(visit.rewrite(launch.body, _plain_update), Facts.of(kernel, launch)))

        return visit.map_launch_bodies(kernel, finish)


def _plain_update(stmt: Stmt) -> visit.Replacement:
    match stmt:
        case ir.Atomic(op, buffer, indices, value, result) if buffer.scope is not Scope.GLOBAL:
            old = result or Var("old", buffer.dtype)
            new = value if op == "exchange" else build.op(op, old, value)
            return ir.Let(old, Load(buffer, indices)), ir.Store(buffer, indices, new)
    return None


@attrs.frozen
class DealBlocks:
    """Start one worker for each core, which takes the grid's blocks in turn.

    So a workspace is needed for each core rather than each block, and one block's loads overlap the last one's work.
    """

    name = "ascend-deal-blocks"
    phase = Phase.FINISH
    after = ("lower-division",)
    before = ("ascend-place-flags",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launches(kernel, _deal)


def _deal(launch: Launch) -> Launch:
    worker, workers = Var("worker", INT32), launch.resident or Var("workers", INT32)
    extents = [build.maximum(extent, 0) for extent in launch.grid]
    size = static(build.product(map(build.widen, extents)))
    dtype = INT32 if size is not None and size < 1 << 30 else INT64
    extents = [build.cast(extent, dtype) for extent in extents]
    count = build.select(launch.when, build.cast(build.product(extents), dtype), 0)

    turn, names = Var("turn", dtype), []
    block = build.add(build.mul(turn, workers), worker)
    for axis, var in enumerate(launch.blocks):
        index = build.op("truncdiv", block, build.product(extents[:axis])) if axis else block
        index = build.op("truncmod", index, extents[axis]) if axis < len(extents) - 1 else index
        names.append(ir.Let(var, build.cast(index, var.dtype)))
    body = visit.rewrite(launch.body, lambda stmt: ir.Jump("continue") if stmt == ir.Jump("return") else None)
    turns = build.op("truncdiv", build.add(build.sub(count, worker), build.sub(workers, 1)), workers)
    loop = visit.as_body(ir.For(turn, turns, (*names, *body)), ir.Inert(loc=launch.loc))
    return attrs.evolve(launch, grid=(workers,), blocks=(worker,), resident=workers, when=build.TRUE, body=loop)
