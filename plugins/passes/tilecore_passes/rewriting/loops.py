"""Tile operations and parallel loops, rewritten in simpler terms."""

from __future__ import annotations

from collections.abc import Callable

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
    Load,
    LoopKind,
    Parallel,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    visit,
)
from tilecore.ir.dtypes import INT32

__all__ = ["gemm_by_steps", "serially", "unrolled", "without_fragment_views"]


def serially(loop: Parallel, kind: LoopKind = LoopKind.SERIAL) -> Body:
    """A nest of loops in which one thread runs every iteration."""
    body = loop.body
    for var, extent in zip(reversed(loop.vars), reversed(loop.extents), strict=True):
        body = (For(var, extent, body, kind, loc=loop.loc),)
    return body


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
        return stmt.as_loop() if isinstance(stmt, Copy | Fill) and any(map(is_view, visit.buffers(stmt))) else None

    def write(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, Store | Atomic) and is_view(view := stmt.buffer):
            value = build.bitcast(stmt.value, view.root.dtype)
            return attrs.evolve(stmt, buffer=view.root, indices=in_root(view, stmt.indices), value=value)
        return None

    return visit.rewrite(visit.rewrite_exprs(visit.rewrite(body, as_loop), read), write)


def unrolled(name: str, count: int, body: Callable[[Var], Body]) -> Stmt:
    """An unrolled loop, whose body is built from its variable."""
    var = Var(name, INT32)
    return For(var, build.const(count), body(var), LoopKind.UNROLLED)


def gemm_by_steps(gemm: Gemm) -> Body:
    """A GEMM as one parallel loop for each step along K, which lets a thread reuse what it loads."""
    return gemm.as_steps()
