"""The element-by-element meaning of tile operations."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from tilecore.ir import (
    Atomic,
    Body,
    Buffer,
    Copy,
    Expr,
    Fill,
    For,
    Gemm,
    If,
    Load,
    LoopKind,
    Parallel,
    Region,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    static,
    visit,
)
from tilecore.ir.dtypes import INT32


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


def product(gemm: Gemm, *, by_steps: bool = False) -> Body:
    """Loops that compute a product one element at a time, or `by_steps` along K, which reuses what a thread loads."""
    i, j = position = counters(gemm.c.shape)
    k, dtype = Var("k", INT32), gemm.c.buffer.dtype
    a = load(gemm.a, (k, i) if gemm.transpose_a else (i, k))
    b = load(gemm.b, (j, k) if gemm.transpose_b else (k, j))
    total = load(gemm.c, position)
    step = store(gemm.c, position, build.add(total, build.mul(build.cast(a, dtype), build.cast(b, dtype))))
    clear = If(gemm.clear, (store(gemm.c, position, build.const(0, dtype)),))
    depth = build.const(gemm.mnk[2])
    if not by_steps:
        return (Parallel(position, gemm.c.shape, (clear, For(k, depth, (step,))), loc=gemm.loc),)
    first, each = (Parallel(position, gemm.c.shape, (stmt,), loc=gemm.loc) for stmt in (clear, step))
    cleared = () if gemm.clear is build.FALSE else visit.duplicate((first,))
    return (*cleared, For(k, depth, (each,), LoopKind.ROLLED, loc=gemm.loc))


def without_fragment_views(body: Body) -> Body:
    """Reach each fragment through its root. The views must have elements of the root's width."""

    def is_view(buffer: Buffer) -> bool:
        return buffer.scope is Scope.FRAGMENT and buffer.base is not None

    if not any(map(is_view, visit.buffers(body))):
        return body

    def in_root(view: Buffer, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return build.unflatten(build.flatten(indices, view.shape), view.root.shape)

    def read(expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and is_view(view := expr.buffer):
            return build.bitcast(Load(view.root, in_root(view, expr.indices)), view.dtype)
        return None

    def as_loop(stmt: Stmt) -> Stmt | None:
        return expand(stmt) if isinstance(stmt, Copy | Fill) and any(map(is_view, visit.buffers(stmt))) else None

    def write(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, Store | Atomic) and is_view(view := stmt.buffer):
            value = build.bitcast(stmt.value, view.root.dtype)
            return attrs.evolve(stmt, buffer=view.root, indices=in_root(view, stmt.indices), value=value)
        return None

    return visit.rewrite(visit.rewrite_exprs(visit.rewrite(body, as_loop), read), write)
