"""Loops in which each thread runs along memory by itself, so that a vector of threads would have to gather."""

from __future__ import annotations

import math

from tilecore.analysis import Footprint
from tilecore.ir import Body, For, If, Let, Load, Scope, Store, Var, build, static, visit
from tilecore.ir.linear import Linear

#: So many 32-bit neighbours of each lane are loaded at once, and then transposed in registers.
QUAD = 4


def runs_of(body: Body, var: Var, thread: Var) -> list[Load]:
    """The loads of a loop's body that move along a row with `var`, while the next thread reads somewhere else."""
    stmts, own = list(visit.walk(body)), Footprint.of(body)
    if not all(isinstance(stmt, Let | Store | If) for stmt in stmts):
        return []
    return [
        load
        for load in visit.loads(operand for stmt in stmts for operand in visit.operands(stmt))
        if load.buffer.scope is Scope.GLOBAL
        and load.buffer.root not in own.written
        and all(index.pure and own.bound.isdisjoint(index.free) for index in load.indices)
        and thread in load.free
        and _step(load, var) <= max(32 // load.dtype.bits, 1)
        and _step(load, var) < _step(load, thread)
    ]


def _step(load: Load, var: Var) -> float:
    """How many elements along its row a load mostly moves when a variable grows by one. Infinite: it leaves the row."""
    if static(build.strides_of(load.buffer)[-1]) != 1:
        return math.inf
    steps = [abs(factor) for term, factor in Linear.of(load.indices[-1]).terms.items() if var in term.free]
    return min(steps, default=math.inf)


def has_runs(loop: For, thread: Var) -> bool:
    """Whether a thread's loop reads such runs, and they are long enough to pay."""
    return (static(loop.extent) or QUAD) >= QUAD and bool(runs_of(loop.body, loop.var, thread))
