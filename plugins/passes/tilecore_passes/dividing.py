"""Dividing a branch that only some threads take, so that a barrier can stand between its statements.

if t < 64:              x = S[t + 1] if t < 64 else 0
    x = S[t + 1]   ->   # every thread comes by here
    S[t] = x            if t < 64:
                            S[t] = x
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from tilecore.ir import Alloc, Body, Expr, For, If, Jump, Let, MakeTensor, Stmt, Var, build, visit
from tilecore_passes.uniformity import Uniformity


def divided(branch: If, uniformity: Uniformity) -> Body:
    """The same work, with each statement under a test of its own, as far as its bindings and loops allow."""
    if any(stmt.synchronizes or stmt.collective or isinstance(stmt, Jump) for stmt in visit.walk(branch)):
        return (branch,)
    # A value that the branch names will be zero in the threads that do not take it.
    named = (let.var for let in visit.find(branch, Let))
    return tuple(_under(build.TRUE, (branch,), uniformity.with_varying(named)))


def _let(taken: Expr, var: Var, value: Expr, cause: Stmt) -> Let:
    return Let(
        var, value if taken is build.TRUE else build.select(taken, value, build.const(0, var.dtype)), loc=cause.loc
    )


def _under(taken: Expr, body: Body, uniformity: Uniformity) -> Iterator[Stmt]:
    for at, stmt in enumerate(body):
        match stmt:
            case Alloc(init=None):
                yield stmt
            case Let(var, value) if var.dtype != "handle":
                yield _let(taken, var, value, stmt)
            case If(condition, then, otherwise):
                if not condition.pure:
                    yield _let(taken, held := Var("held", condition.dtype), condition, stmt)
                    condition = held
                yield from _under(build.all_of((taken, condition)), then, uniformity)
                yield from _under(build.all_of((taken, build.negate(condition))), otherwise, uniformity)
            case For(extent=extent) if extent.pure and not uniformity.varies(extent):
                yield attrs.evolve(stmt, body=tuple(_under(taken, stmt.body, uniformity)))
            case _ if isinstance(stmt, Alloc | MakeTensor) or (visit.bound(stmt) and not visit.bodies(stmt)):
                yield If(taken, body[at:], loc=stmt.loc)  # what follows needs what this defines
                return
            case _:
                yield If(taken, (stmt,), loc=stmt.loc)
