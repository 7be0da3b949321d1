"""Reductions to an index, and the reductions and scans of tiles whose extents are known only at run time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import attrs

from tilecore.ir import build
from tilecore.ir.dtypes import FLOAT32, INT32, DType
from tilecore.ir.elements import load, store
from tilecore.ir.expr import Expr, Region, Scope
from tilecore.ir.lines import Position, bounds, inside, loop, neutral, scratch, when, without
from tilecore.ir.stmt import Alloc, Atomic, Body, Effect, reads, writes
from tilecore.ir.tiles import Composite, Fill, Scan

__all__ = ["ArgReduce", "RaggedReduce", "RaggedScan"]


def _wide(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else FLOAT32 if dtype.is_float else INT32


def _reduced(
    op: str, src: Region, axis: int, dtype: DType, term: Callable[[Position], Expr]
) -> tuple[Body, Callable[[Position], Expr]]:
    """The statements that combine a term for each element of a tile, and the result at a position among its lines."""
    total = scratch(src, op, without(bounds(src), axis) or (1,), Scope.FRAGMENT, dtype)

    def update(at: Position) -> Body:
        return when(inside(src, at), [Atomic(op, total.buffer, without(at, axis) or (build.ZERO,), term(at))])

    body = Alloc(total.buffer), Fill(total, build.identity(op, dtype)), loop(bounds(src), update)
    return body, lambda line: load(total, line or (build.ZERO,))


def _stored(dst: Region, lines: tuple[int, ...], value: Callable[[Position], Expr]) -> Body:
    def element(at: Position) -> Body:
        line = at[: len(lines)]
        return when(inside(dst, line), [store(dst, line, value(line))])

    return (loop(lines or (1,), element),)


@attrs.frozen
class ArgReduce(Composite):
    """The index along `axis` of the first greatest or least element. NaN is ignored, and a line with no other gives 0.

    Both tiles are on chip, and `dst` lacks that axis. Their extents may be run-time values.
    """

    op: Literal["max", "min"]
    src: Region
    dst: Region
    axis: int

    def effects(self) -> tuple[Effect, ...]:
        return reads(self.src) + writes(self.dst)

    def expand(self) -> Body:
        src, axis, dtype = self.src, self.axis, _wide(self.src.buffer.dtype)
        length = bounds(src)[axis]

        def value(at: Position) -> Expr:
            return build.cast(load(src, at), dtype)

        def candidate(at: Position) -> Expr:
            return build.select(build.eq(value(at), extreme(without(at, axis))), at[axis], length)

        def index(line: Position) -> Expr:
            return build.select(build.lt(first(line), length), first(line), 0)

        find_extreme, extreme = _reduced(self.op, src, axis, dtype, value)
        find_first, first = _reduced("min", src, axis, INT32, candidate)
        return *find_extreme, *find_first, *_stored(self.dst, without(bounds(src), axis), index)


@attrs.frozen
class RaggedReduce(Composite):
    """A `Reduce` whose tiles' extents may be run-time values. An empty line gives the identity."""

    op: str
    src: Region
    dst: Region
    axis: int
    clear: bool = True
    absolute: bool = False

    def effects(self) -> tuple[Effect, ...]:
        return reads(self.src, *(() if self.clear else (self.dst,))) + writes(self.dst)

    def expand(self) -> Body:
        dtype = self.dst.buffer.dtype
        wide = _wide(dtype) if dtype.is_float else dtype

        def term(at: Position) -> Expr:
            value = build.cast(build.cast(load(self.src, at), dtype), wide)
            return build.op("abs", value) if self.absolute and dtype.kind in ("int", "float") else value

        def result(line: Position) -> Expr:
            return total(line) if self.clear else build.op(self.op, build.cast(load(self.dst, line), wide), total(line))

        body, total = _reduced(self.op, self.src, self.axis, wide, term)
        return *body, *_stored(self.dst, without(bounds(self.src), self.axis), result)


@attrs.frozen
class RaggedScan(Composite):
    """A `Scan` whose tiles' extents may be run-time values."""

    op: str
    src: Region
    dst: Region
    axis: int
    reverse: bool = False

    def effects(self) -> tuple[Effect, ...]:
        return reads(self.src) + writes(self.dst)

    def expand(self) -> Body:
        src, dst, dtype, dims = self.src, self.dst, self.dst.buffer.dtype, bounds(self.src)
        held, identity = scratch(dst, "padded", dims, Scope.FRAGMENT), neutral(self.op, dtype)

        def pad(at: Position) -> Body:
            return (store(held, at, build.select(inside(src, at), build.cast(load(src, at), dtype), identity)),)

        return (
            Alloc(held.buffer),
            loop(dims, pad),
            Scan(self.op, held, held, self.axis, self.reverse),
            loop(dims, lambda at: when(inside(dst, at), [store(dst, at, load(held, at))])),
        )
