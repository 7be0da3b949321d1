"""Masks that cost nothing on the tiles that they leave whole.

    for i, j in parallel(64, 64):                        if not 64 * k + 63 <= 64 * b:
        x[i, j] = x[i, j] if 64*k + j <= 64*b + i   ->       (the loop, as written)
                  else -inf

A comparison that is linear in the loop's variables holds throughout the tile if it holds at the worst corner.
"""

from __future__ import annotations

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Body,
    Const,
    Copy,
    Expr,
    Gemm,
    If,
    Kernel,
    Let,
    Load,
    Note,
    Op,
    Parallel,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    visit,
)
from tilecore.ir.linear import INDEX_TYPES, Linear
from tilecore_passes.lifetimes import overwrites
from tilecore_passes.options import NO_UNSWITCHING
from tilecore_passes.simplifying import prune
from tilecore_passes.uniformity import Uniformity
from tilecore_passes.walking import Site, Uses, rewrite_at

#: A loop of fewer iterations for each thread gains less than the branch costs.
_LEAST_ITERATIONS = 8


@attrs.frozen
class SplitMasks:
    """Run a masked loop without its mask wherever one test shows that the mask hides nothing."""

    name = "split-masks"
    phase = Phase.SCHEDULE
    before = ("fold-clears",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []

        def split(body: Body, site: Site, uniformity: Uniformity) -> Body:
            def rule(stmt: Stmt, site: Site) -> Body | None:
                if not isinstance(stmt, Parallel) or not (found := _unmasked(stmt, site)):
                    return None
                if uniformity.varies(found[0]):
                    return None
                notes.append(Note(self.name, "this mask is skipped on tiles that it leaves whole", stmt.loc))
                return (If(*found, (stmt,)),)

            return rewrite_at(body, site, rule)

        if ctx[NO_UNSWITCHING]:
            return kernel
        result = visit.map_launch_bodies(kernel, lambda x: split(x.body, Site.of(kernel, x), Uniformity.of(x)))
        return result.noting(notes)


def _surely(condition: Expr, holds: bool, loop: Parallel, inner: set[Var]) -> Expr:
    """A test, made once, that implies the condition's value in every iteration."""
    if condition.pure and inner.isdisjoint(condition.free):
        return condition if holds else build.negate(condition)
    match condition:
        case Op("not", (operand,)):
            return _surely(operand, not holds, loop, inner)
        case Op("and" | "or" as name, args):
            return build.op(
                "and" if holds == (name == "and") else "or", *(_surely(x, holds, loop, inner) for x in args)
            )
        case Op("lt" | "le", (a, b)) if condition.pure and a.dtype in INDEX_TYPES:
            gap = (Linear.of(b) - Linear.of(a)) * (1 if holds else -1)
            corner: dict[Var, Expr] = {}
            for term, factor in gap.terms.items():
                var = term.args[0] if isinstance(term, Op) and term.name == "cast" else term
                if isinstance(var, Var) and var in loop.vars and var not in corner:
                    last = build.sub(loop.extents[loop.vars.index(var)], 1)
                    corner[var] = build.cast(0 if factor > 0 else last, var.dtype)
                elif not inner.isdisjoint(term.free):
                    return build.FALSE
            corner |= {var: build.const(0, var.dtype) for var in loop.vars if var not in corner}
            at_corner = visit.substitute(condition, corner)
            return _surely(at_corner, holds, loop, inner) if inner.isdisjoint(at_corner.free) else build.FALSE
    return build.FALSE


def _filler(value: Expr) -> int:
    """How much a value looks like what a mask puts in the place of hidden elements."""
    return 1 + (value.value != 0) if isinstance(value, Const) else 0


def _unmasked(loop: Parallel, site: Site) -> tuple[Expr, Body] | None:
    """A test, and what the loop comes to when it passes."""
    if loop.layout is None or loop.layout.register_count < _LEAST_ITERATIONS:
        return None
    if any(root is None or root.scope is not Scope.FRAGMENT for root in Uses.of(loop).written):
        return None
    values: dict[Var, Expr] = {}
    for let in visit.find(loop, Let):
        if let.value.pure and not let.value.dtype.is_float:
            values[let.var] = visit.substitute(let.value, values)
    body = visit.substitute(loop.body, values)
    masks: dict[Expr, bool] = {}
    for stmt in visit.walk(body):
        for expr in visit.subexpressions(visit.operands(stmt)):
            if isinstance(expr, Op) and expr.name == "select" and _filler(expr.args[1]) != _filler(expr.args[2]):
                masks[expr.args[0]] = _filler(expr.args[1]) < _filler(expr.args[2])
        if isinstance(stmt, If):
            then, otherwise = (sum(_filler(s.value) for s in visit.find(x, Store)) for x in (stmt.then, stmt.otherwise))
            masks.update({stmt.condition: then < otherwise} if then != otherwise else {})
    inner = {var for stmt in visit.walk(loop) for var in visit.bound(stmt)}
    tests = {mask: site.facts.simplify(_surely(mask, holds, loop, inner)) for mask, holds in masks.items()}
    decided = {mask: build.const(masks[mask]) for mask, test in tests.items() if not isinstance(test, Const)}
    if not decided:
        return None
    plain = attrs.evolve(loop, body=visit.rewrite(visit.substitute(body, decided), _folded))
    return build.all_of(tests[mask] for mask in decided), visit.duplicate(prune((plain,)))


def _folded(stmt: Stmt) -> Body | None:
    match stmt:
        case If(Const(value), then, otherwise):
            return then if value else otherwise
        case Store(buffer, indices, value) if value is Load(buffer, indices):
            return ()
    return None


@attrs.frozen
class FoldClears:
    """Let a product clear its own accumulator, in the place of a loop that zeroes it."""

    name = "fold-clears"
    phase = Phase.SCHEDULE

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: _cleared(launch.body, Uniformity.of(launch)))


def _cleared(body: Body, uniformity: Uniformity) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, Gemm) and stmt.clear is build.FALSE and stmt.c.buffer is not stmt.a.buffer:
            at = len(result) - 1
            while at >= 0 and isinstance(result[at], Let | Parallel | Gemm | Copy):
                if stmt.c.buffer in Uses.of(result[at]).touched:
                    break
                at -= 1
            match result[at] if at >= 0 else None:
                case Parallel() as loop if _zeroes(loop, stmt):
                    del result[at]
                    stmt = attrs.evolve(stmt, clear=build.TRUE)
                case If(test, (loop,)) as branch if _zeroes(loop, stmt) and test.pure and not uniformity.varies(test):
                    result[at] = attrs.evolve(branch, then=())
                    stmt = attrs.evolve(stmt, clear=test)
        result.append(visit.map_bodies(stmt, lambda inner: _cleared(inner, uniformity)))
    return tuple(result)


def _zeroes(loop: Stmt, gemm: Gemm) -> bool:
    match loop:
        case Parallel(body=(Store(value=Const(0)),)):
            return gemm.c.is_whole and overwrites(loop, gemm.c.buffer)
    return False
