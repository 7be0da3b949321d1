"""Lets the element copies under `T.attr(..., "async_scope", 1)` run ahead, where the program then waits for them.

The attribute is a permission, which `tilecore.compat` notes for each loop under it. A loop uses it only if an arrival
that waits for the thread's loads follows. Everywhere else the copy is made at once, which is always right.
"""

from __future__ import annotations

from collections.abc import Container
from typing import TypeGuard

import attrs

from tilecore.ir import Async, Body, Buffer, For, Load, LoopKind, Mode, Scope, Stmt, Store, Var, visit
from tilecore.language.intrinsic import launch
from tilecore_cuda import isa


def start_early(body: Body) -> Body:
    permitted = launch().memory.get("async_scope")
    return _started(body, permitted) if permitted else body


def _started(body: Body, permitted: Container[Var]) -> Body:
    result: list[Stmt] = []
    start = 0  # of the statements since the last one that uses an mbarrier
    for stmt in body:
        if isinstance(stmt, isa.BarrierArriveAfterLoads):
            result[start:] = _awaited(tuple(result[start:]), permitted)
        result.append(visit.map_bodies(stmt, lambda inner: _started(inner, permitted)))
        if visit.find(stmt, isa.BarrierOp):
            start = len(result)
    return tuple(result)


def _awaited(span: Body, permitted: Container[Var]) -> Body:
    """Make the loads asynchronous, unless something among them could tell."""
    loops = (loop for loop in visit.find(span, For) if loop.var in permitted)
    loads = {loop.var: filled for loop in loops if (filled := _tiles(loop))}
    tiles = {tile for each in loads.values() for tile in each}
    rest = visit.rewrite(span, lambda stmt: () if isinstance(stmt, For) and stmt.var in loads else None)
    for effect in visit.effects(rest):
        root = effect.region and effect.region.buffer.root
        if not root or root in tiles or (root.scope is Scope.GLOBAL and effect.mode is not Mode.READ):
            return span
    if any(stmt.leaves_control or stmt.synchronizes for stmt in visit.walk(rest)):
        return span

    def start(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, For) or stmt.var not in loads:
            return None
        alone = (visit.duplicate((attrs.evolve(stmt, body=(store,)),)) for store in stmt.body)
        return tuple(Async("load", loop, loc=stmt.loc) for loop in alone)

    return visit.rewrite(span, start)


def _tiles(loop: For) -> list[Buffer]:
    """The shared tiles that a vectorised loop fills, if all it does is to copy from a tensor to each of them."""
    tiles = [stmt.buffer.root for stmt in loop.body if _is_copy(stmt)]
    return tiles if loop.kind is LoopKind.VECTORIZED and len({*tiles}) == len(loop.body) else []


def _is_copy(stmt: Stmt) -> TypeGuard[Store]:
    if not isinstance(stmt, Store) or not isinstance(stmt.value, Load):
        return False
    in_indices = visit.loads((*stmt.indices, *stmt.value.indices))
    scopes = stmt.value.buffer.scope, stmt.buffer.scope
    return scopes == (Scope.GLOBAL, Scope.SHARED) and all(load.buffer.scope is not Scope.SHARED for load in in_indices)
