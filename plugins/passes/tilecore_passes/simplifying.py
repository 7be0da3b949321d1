"""Simplify every expression, and drop code that is never run or whose result nothing reads."""

from __future__ import annotations

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Body,
    Const,
    For,
    If,
    Kernel,
    Let,
    LoopKind,
    MakeTensor,
    Parallel,
    Stmt,
    Threads,
    Var,
    build,
    static,
    visit,
)
from tilecore.ir.simplify import Facts
from tilecore_passes.uniformity import leaves_loop


@attrs.frozen
class Simplify:
    """Fold index arithmetic, decided branches, and loops of no trips or one."""

    name = "simplify"
    phase = Phase.PREPARE
    after = ("lower-var-init",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: prune(simplified(launch.body, Facts.of(kernel, launch))))


def simplified(body: Body, facts: Facts) -> Body:
    result: list[Stmt] = []
    for old in body:
        result += _simplified(visit.map_operands(old, facts.simplify), facts)
        facts = facts.after(old)
    return tuple(result)


def _simplified(stmt: Stmt, facts: Facts) -> Body:
    keeps = isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED  # even one element may be moved as a vector
    match stmt:
        case If(Const(value), then, otherwise):
            return simplified(then if value else otherwise, facts)
        case For(_, extent) if facts.range(extent)[1] <= 0:
            return ()
        case For(var, extent, body) if static(extent) == 1 and not (stmt.stages or keeps or leaves_loop(body)):
            return simplified(visit.substitute(body, {var: build.const(0, var.dtype)}), facts)
        case Parallel(_, extents) if any(facts.range(extent)[1] <= 0 for extent in extents):
            return ()
    return (visit.map_bodies(stmt, lambda inner: simplified(inner, facts.within(stmt, inner))),)


def prune(body: Body) -> Body:
    """Drop unused names, and control flow around nothing."""
    used: set[Var] = set()

    def keep(code: Body) -> Body:
        kept: list[Stmt] = []
        for old in reversed(code):
            stmt = visit.map_bodies(old, keep)
            if isinstance(stmt, Let) and stmt.var not in used:
                continue
            if isinstance(stmt, If | For | Parallel | Threads) and not visit.bodies(stmt):
                continue
            used.update(*(operand.free for operand in visit.operands(stmt)))
            if isinstance(stmt, MakeTensor):
                used.update(*(extent.free for extent in stmt.buffer.shape + (stmt.buffer.strides or ())))
            kept.append(stmt)
        return tuple(reversed(kept))

    return keep(body)
