"""The element-by-element meaning of copies and fills."""

from __future__ import annotations

from collections.abc import Sequence

from tilecore.ir import (
    Atomic,
    Body,
    Copy,
    Expr,
    Fill,
    For,
    If,
    Load,
    LoopKind,
    Parallel,
    Region,
    Stmt,
    Store,
    Var,
    build,
    static,
    visit,
)


def counters(extents: Sequence[Expr]) -> tuple[Var, ...]:
    """A fresh loop variable for each extent."""
    return tuple(Var("ijklmn"[min(axis, 5)], extent.dtype) for axis, extent in enumerate(extents))


def load(region: Region, position: Sequence[Expr]) -> Load:
    return Load(region.buffer, build.element(region, position))


def store(region: Region, position: Sequence[Expr], value: Expr) -> Store:
    return Store(region.buffer, build.element(region, position), build.cast(value, region.buffer.dtype))


def _copy_element(copy: Copy, position: tuple[Var, ...]) -> Stmt:
    limits = zip(position, copy.src.shape, copy.dst.shape, strict=True)
    inside = build.all_of(build.lt(at, have) for at, have, want in limits if not _covers(have, want))
    value = build.cast(load(copy.src, position), copy.dst.buffer.dtype)
    if copy.combine is None:
        return store(copy.dst, position, build.select(inside, value, 0))
    update = Atomic(copy.combine, copy.dst.buffer, build.element(copy.dst, position), value, loc=copy.loc)
    return update if inside is build.TRUE else If(inside, (update,))


def _covers(have: Expr, want: Expr) -> bool:
    first, second = static(have), static(want)
    return have is want or (first is not None and second is not None and first >= second)


def expand(stmt: Copy | Fill) -> Parallel:
    """The parallel loop that does the same, provided that a copy's source and destination do not overlap."""
    position = counters(stmt.dst.shape)
    if isinstance(stmt, Fill):
        body = visit.as_body(store(stmt.dst, position, stmt.value), stmt)
        return Parallel(position, stmt.dst.shape, body, loc=stmt.loc)
    body = visit.as_body(_copy_element(stmt, position), stmt)
    return Parallel(position, stmt.dst.shape, body, stmt.layout, stmt.width, loc=stmt.loc)


def serially(loop: Parallel, kind: LoopKind = LoopKind.SERIAL) -> Body:
    """A nest of loops in which one thread runs every iteration."""
    body = loop.body
    for var, extent in zip(reversed(loop.vars), reversed(loop.extents), strict=True):
        body = (For(var, extent, body, kind, loc=loop.loc),)
    return body
