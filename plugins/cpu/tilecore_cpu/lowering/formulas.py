"""Tiles as formulas. After `T.copy(W[n0, k0], w)`, the load `w[i, j // 2]` is `W[n0 + i, k0 + j // 2]`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tilecore.analysis import Footprint
from tilecore.ir import (
    Address,
    Body,
    Buffer,
    Copy,
    Expr,
    Fill,
    For,
    Let,
    Load,
    Parallel,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    static,
    visit,
)

_LARGEST = 400  # nodes in a formula


class Formula(NamedTuple):
    """The value of a buffer's element at `indices`. Each is a variable, or else zero on an axis of one element."""

    indices: tuple[Expr, ...]
    value: Expr


Formulas = Mapping[Buffer, Formula]


def inlined(expr: Expr, known: Formulas) -> Expr:
    """The expression, with formulas for its loads of the known buffers. One at an index that is loaded stays."""

    def rule(load: Expr) -> Expr | None:
        if not isinstance(load, Load) or load.buffer not in known or not all(index.pure for index in load.indices):
            return None
        indices, value = known[load.buffer]
        pairs = zip(indices, load.indices, strict=True)
        return visit.substitute(value, {var: build.cast(at, var.dtype) for var, at in pairs if isinstance(var, Var)})

    return expr if expr.pure else visit.rewrite_exprs(expr, rule)


def defined_by(stmt: Stmt, known: Formulas) -> dict[Buffer, Formula] | None:
    """The formulas of the on-chip buffers that a statement writes, if it writes each whole and does nothing else.

    They are in terms of memory as it was before the statement, and they read none of the buffers that it writes.
    """
    loop = stmt.as_loop() if isinstance(stmt, Copy | Fill) else stmt
    if not isinstance(loop, Parallel | For):
        return None
    extents: dict[Expr, Expr] = (
        {loop.var: loop.extent} if isinstance(loop, For) else dict(zip(loop.vars, loop.extents, strict=True))
    )
    stores = [each for each in loop.body if isinstance(each, Store)]
    if not all(isinstance(each, Let | Store) for each in loop.body) or not all(_sweeps(s, extents) for s in stores):
        return None
    places = {store.buffer.root: Load(store.buffer, store.indices) for store in stores}
    loads = visit.loads(operand for each in loop.body for operand in visit.operands(each))
    accesses = [*loads, *(Load(store.buffer, store.indices) for store in stores)]
    if any(places.get(access.buffer.root, access) is not access for access in accesses):
        return None
    names: dict[Var, Expr] = {}
    found: dict[Buffer, Formula] = {}
    for each in loop.body:
        assert isinstance(each, Let | Store)
        value = visit.substitute(inlined(each.value, {**known, **found}), names)
        if value.size > _LARGEST or not Footprint.of(loop).written.isdisjoint(roots_read(value)):
            return None
        if isinstance(each, Let):
            names[each.var] = value
        else:
            found[each.buffer] = Formula(each.indices, value)
    return found


def roots_read(expr: Expr) -> set[Buffer]:
    return {load.buffer.root for load in visit.loads([expr])}


def roots_hidden(body: Body) -> set[Buffer]:
    """The buffers that may be reached under another name: through a view, or by their address."""
    exprs = visit.subexpressions(operand for stmt in visit.walk(body) for operand in visit.operands(stmt))
    return {x.buffer.root for x in exprs if isinstance(x, Address)} | {x.root for x in visit.buffers(body) if x.base}


def _sweeps(store: Store, extents: Mapping[Expr, Expr]) -> bool:
    """Whether each iteration stores to an element of its own, and they are all of an on-chip buffer's."""
    buffer = store.buffer
    used = [index for index in store.indices if index in extents]
    is_covered = all(
        static(extents[index]) == static(size) if index in extents else static(index) == 0 and static(size) == 1
        for index, size in zip(store.indices, buffer.shape, strict=True)
    )
    is_once = len(set(used)) == len(used) and all(var in used or static(n) == 1 for var, n in extents.items())
    return is_covered and is_once and buffer.base is None and buffer.scope is not Scope.GLOBAL
