"""Finish the scalar code: guard its accesses to tensors, and deal the grid's blocks out to the cores."""

from __future__ import annotations

import attrs

from tilecore import ir
from tilecore.context import PassContext, Phase
from tilecore.ir import Body, Expr, Kernel, Launch, Load, Op, Scope, Stmt, Var, build, static, visit
from tilecore.ir.dtypes import INT32, INT64
from tilecore.ir.simplify import Facts
from tilecore_ascend.passes.frames import within
from tilecore_passes.simplifying import prune, simplified


@attrs.frozen
class GuardScalars:
    """Afterwards every access is in bounds, and only tensors have atomic updates."""

    name = "ascend-guard-scalars"
    phase = Phase.LOWER
    after = ("ascend-vectorize",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        def guard(launch: Launch) -> Body:
            facts = Facts.of(kernel, launch)
            body = visit.rewrite(visit.rewrite_exprs(launch.body, _guard_load), _guard_update)
            return visit.rewrite_exprs(prune(simplified(body, facts)), lambda expr: _truncating(expr, facts))

        return visit.map_launch_bodies(kernel, guard)


def _guard_load(expr: Expr) -> Expr | None:
    if isinstance(expr, Load) and expr.buffer.scope is Scope.GLOBAL:
        return build.select(within(expr.buffer, expr.indices), expr, 0)
    return None


def _guard_update(stmt: Stmt) -> visit.Replacement:
    match stmt:
        case ir.Store(buffer, indices) | ir.Atomic(_, buffer, indices) if buffer.scope is Scope.GLOBAL:
            return ir.If(within(buffer, indices), (stmt,))
        case ir.Atomic(op, buffer, indices, value, result):
            old = result or Var("old", buffer.dtype)
            new = value if op == "exchange" else build.op(op, old, value)
            return ir.Let(old, Load(buffer, indices)), ir.Store(buffer, indices, new)
    return None


def _truncating(expr: Expr, facts: Facts) -> Expr | None:
    """C++'s own division serves where nothing is negative."""
    if (
        isinstance(expr, Op)
        and expr.name in ("floordiv", "floormod")
        and all(facts.range(a)[0] >= 0 for a in expr.args)
    ):
        return build.op(expr.name.replace("floor", "trunc"), *expr.args)
    return None


@attrs.frozen
class DealBlocks:
    """Start one worker for each core, which takes the grid's blocks in turn.

    So a workspace is needed for each core rather than each block, and one block's loads overlap the last one's work.
    """

    name = "ascend-deal-blocks"
    phase = Phase.LOWER
    after = ("ascend-guard-scalars",)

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
