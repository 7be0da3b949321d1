"""Make the bounds of tensors explicit, axis by axis, wherever they cannot be proved.

An on-chip buffer is guarded too where its index comes from data. To leave it is a mistake, but the memory around it is
the host program's.
"""

from __future__ import annotations

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import Atomic, Body, Expr, If, Kernel, Launch, Let, Load, Scope, Stmt, Store, Var, build, visit
from tilecore.ir.simplify import Facts
from tilecore_cpu.lowering.bounds import inside
from tilecore_cpu.lowering.variables import assign, variable


@attrs.frozen
class Guard:
    """Make a load outside a tensor give zero, and skip a store there."""

    name = "cpu-guard"
    phase = Phase.LOWER
    after = ("cpu-lower-threads",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(
            kernel, lambda launch: _guarded(launch.body, Facts.of(kernel, launch), _from_data(kernel, launch))
        )


def _from_data(kernel: Kernel, launch: Launch) -> set[Var]:
    """The variables whose values depend on memory or on a scalar argument."""
    found = {param for param in kernel.params if isinstance(param, Var)}
    for stmt in visit.walk(launch.body):
        if isinstance(stmt, Atomic) or any(not x.pure or x.free & found for x in visit.operands(stmt)):
            found.update(visit.bound(stmt))
    return found


def _guarded(body: Body, facts: Facts, data: set[Var]) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        result += visit.as_body(_guarded_statement(stmt, facts, data), stmt)
        facts = facts.after(stmt)
    return tuple(result)


def _guarded_statement(old: Stmt, facts: Facts, data: set[Var]) -> Body:
    def is_guarded(access: Load | Store | Atomic) -> bool:
        return access.buffer.scope is Scope.GLOBAL or any(not x.pure or x.free & data for x in access.indices)

    def load(expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and is_guarded(expr):
            return build.select(inside(expr.buffer, expr.indices, facts), expr, _zero(expr))
        return None

    stmt = visit.map_bodies(old, lambda inner: _guarded(inner, facts.within(old, inner), data))
    stmt = visit.map_operands(stmt, lambda expr: expr if expr.pure else visit.rewrite_exprs(expr, load))
    if not isinstance(stmt, Store | Atomic) or not is_guarded(stmt):
        return (stmt,)
    if inside(stmt.buffer, stmt.indices, facts) is build.TRUE:
        return (stmt,)
    # An index is read once, or another block could change it between the test and the store.
    held = {index: Var("index", index.dtype) for index in stmt.indices if not index.pure}
    lets = [Let(var, index) for index, var in held.items()]
    stmt = attrs.evolve(stmt, indices=tuple(held.get(index, index) for index in stmt.indices))
    condition = inside(stmt.buffer, stmt.indices, facts)
    if not isinstance(stmt, Atomic) or stmt.result is None:
        return *lets, If(condition, (stmt,))
    found = Var(stmt.result.name, stmt.result.dtype)
    result, declaration = variable(found.name, found.dtype, _zero(found))
    update = attrs.evolve(stmt, result=found), assign(result, found)
    return *lets, *declaration, If(condition, update), Let(stmt.result, result)


def _zero(like: Expr) -> Expr:
    """All bits clear, even in a type that has no zero."""
    return build.const(2.0**-127 if like.dtype == "float8_e8m0fnu" else 0, like.dtype)
