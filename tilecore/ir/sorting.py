"""Sorting, and the first few of a sort.

Each element becomes a key that ends with its index. No two keys are equal, so any sorting network
gives the stable order. The indices of the sorted keys then fetch the elements, which keeps the signs of zeros.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs

from tilecore.ir import build
from tilecore.ir.dtypes import FLOAT32, INT32, UINT32, DType
from tilecore.ir.elements import load, store
from tilecore.ir.expr import Expr, Region, Scope, Var
from tilecore.ir.lines import LineComposite, Position, loop, scratch, without
from tilecore.ir.stmt import Alloc, Body, Effect, For, Let, Stmt, reads, writes
from tilecore.ir.tiles import Composite, Copy

__all__ = ["Keys", "Sort", "TopK", "Words", "power_of_two"]

_HIGH_BIT = 1 << 30

Words = tuple[Expr, ...]
K = TypeVar("K", bound="Keys")


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


@attrs.frozen
class Keys:
    """How a line's elements become keys whose ascending order is the one that is wanted.

    A key is an element, negated if `descending`, and then its index. NaN becomes infinity, and a high bit of the index
    puts it beyond the real ones. A subclass may pack a key in other words.
    """

    dtype: DType
    length: int
    descending: bool

    @property
    def types(self) -> tuple[DType, ...]:
        return self.dtype if self.dtype.bits >= 32 else FLOAT32 if self.dtype.is_float else INT32, INT32

    @property
    def last(self) -> Words:
        """What pads a line."""
        return tuple(map(build.greatest, self.types))

    def of(self, value: Expr, index: Expr, emit: Callable[[Stmt], None]) -> Words:
        """The key of an element at an index."""
        emit(Let(number := Var("number", self.types[0]), build.cast(value, self.types[0])))
        if not self.dtype.is_float:
            return build.op("bit_not", number) if self.descending else number, index
        is_nan = build.op("isnan", number)
        clamped = build.select(is_nan, math.inf, number)
        if self.descending:
            return build.op("neg", clamped), build.add(index, build.select(is_nan, 0, _HIGH_BIT))
        return clamped, build.add(index, build.select(is_nan, _HIGH_BIT, 0))

    def index(self, key: Words) -> Expr:
        return build.cast(build.op("bit_and", key[-1], power_of_two(self.length) - 1), INT32)

    @staticmethod
    def precedes(a: Words, b: Words) -> Expr:
        if len(a) == 1:
            return build.lt(a[0], b[0])
        return build.select(build.eq(a[0], b[0]), build.lt(a[1], b[1]), build.lt(a[0], b[0]))

    @staticmethod
    def pick(own: Words, other: Words, greater: Expr, emit: Callable[[Stmt], None]) -> Words:
        """The lesser of two keys or, where `greater` holds, the greater."""
        if len(own) == 1 and (own[0].dtype == UINT32 or greater in (build.TRUE, build.FALSE)):
            return (build.select(greater, build.maximum(own[0], other[0]), build.minimum(own[0], other[0])),)
        emit(Let(takes := Var("takes", greater.dtype), build.ne(Keys.precedes(other, own), greater)))
        return tuple(build.select(takes, theirs, ours) for ours, theirs in zip(own, other, strict=True))


@attrs.frozen
class TopK(LineComposite):
    """The first elements of a stable sort of `src` along `axis`: as many as `values` has room for there.

    NaN is greatest, and the two zeros are equal. `indices` gets their positions in `src`. All are on-chip tiles of
    constant shape, and all of `src` is read before anything is written.
    """

    src: Region
    values: Region
    indices: Region | None
    axis: int
    largest: bool = True

    def keys(self, kind: type[K]) -> K:
        return kind(self.src.buffer.dtype, self.src.dims[self.axis], self.largest)

    def effects(self) -> tuple[Effect, ...]:
        return reads(self.src) + writes(self.values, *filter(None, [self.indices]))

    def staged(self, pitch: int) -> tuple[Body, Callable[[Position, Expr], Expr]]:
        """Statements that put the source where any thread can read it, and its element at an index along a line.

        A copy, if one is needed, has the axis last, and `pitch` elements along it.
        """
        src, axis = self.src, self.axis
        written = [tile.buffer.root for tile in (self.values, self.indices) if tile]
        if src.buffer.scope is Scope.SHARED and src.buffer.root not in written:
            return (), lambda line, index: load(src, (*line[:axis], index, *line[axis:]))
        held = scratch(src, "unsorted", (*without(src.dims, axis), pitch), Scope.SHARED)
        copy = loop(src.dims, lambda at: [store(held, (*without(at, axis), at[axis]), load(src, at))])
        return (Alloc(held.buffer), copy), lambda line, index: load(held, (*line, index))

    def finish(self, element: Callable[[Position, Expr], Expr], index: Callable[[Position, Expr], Expr]) -> Stmt:
        """The loop that stores the results, given a line's `element` at an index, and its `index` of each rank."""

        def result(at: Position) -> Body:
            line, found = without(at, self.axis), Var("index", INT32)
            stores = [store(self.indices, at, found)] if self.indices else []
            return Let(found, index(line, at[self.axis])), store(self.values, at, element(line, found)), *stores

        return loop(self.values.dims, result)

    def expand(self) -> Body:
        return self.by_network(self.keys(Keys))

    def by_network(self, keys: Keys) -> Body:
        """Parallel loops that sort these keys in shared memory, as far as is needed."""
        lines = without(self.src.dims, self.axis)
        stage, element = self.staged(keys.length)
        dims = (*lines, power_of_two(keys.length))
        words = [scratch(self.src, "keys", dims, Scope.SHARED, dtype) for dtype in keys.types]

        def fill(at: Position) -> Body:
            body: list[Stmt] = []
            is_real = build.TRUE if dims[-1] == keys.length else build.lt(at[-1], keys.length)
            key = keys.of(build.select(is_real, element(at[:-1], at[-1]), 0), at[-1], body.append)
            return *body, *_put(words, at, [build.select(is_real, a, b) for a, b in zip(key, keys.last, strict=True)])

        return (
            *stage,
            *(Alloc(tile.buffer) for tile in words),
            loop(dims, fill),
            *_network(words, power_of_two(self.values.dims[self.axis])),
            self.finish(element, lambda line, rank: keys.index(_get(words, (*line, rank)))),
        )


@attrs.frozen
class Sort(Composite):
    """A stable sort along `axis`, in place, in the order of `TopK`. `indices` gets each element's old position."""

    tile: Region
    axis: int
    descending: bool = False
    indices: Region | None = None

    def effects(self) -> tuple[Effect, ...]:
        return reads(self.tile) + writes(self.tile, *filter(None, [self.indices]))

    def expand(self) -> Body:
        return (TopK(self.tile, self.tile, self.indices, self.axis, self.descending),)


def _get(words: Sequence[Region], at: Position) -> Words:
    return tuple(load(tile, at) for tile in words)


def _put(words: Sequence[Region], at: Position, key: Sequence[Expr]) -> Body:
    return tuple(store(tile, at, word) for tile, word in zip(words, key, strict=True))


def _network(words: Sequence[Region], count: int) -> Body:
    """Bring the `count` least keys of each line to its front, in order. All extents along it are powers of two.

    A bitonic network sorts each run of `count`: upwards in the line's first half, and downwards in its second. The
    lesser of each two keys that lie half a line apart then form runs that one merge sorts again, and so on.
    """
    length, levels, level = words[0].dims[-1], count.bit_length() - 1, Var("level", INT32)

    def turn(length: int) -> int:
        return max(length // 2, count)

    direction = build.select(build.eq(level, levels - 1), turn(length), build.op("shl", 2, level))
    body: list[Stmt] = [For(level, build.const(levels), _merge(words, length, build.add(level, 1), direction))]
    while (length := length // 2) >= count:
        body += [_fold(words, length), *_merge(words, length, build.const(levels), build.const(turn(length)))]
    return tuple(body)


def _fold(words: Sequence[Region], length: int) -> Stmt:
    def lesser(at: Position) -> Body:
        body: list[Stmt] = []
        other = _get(words, (*at[:-1], build.add(at[-1], length)))
        key = Keys.pick(_get(words, at), other, build.FALSE, body.append)
        return *body, *_put(words, at, key)

    return loop((*words[0].dims[:-1], length), lesser)


def _merge(words: Sequence[Region], length: int, steps: Expr, direction: Expr) -> Body:
    """Sort the bitonic runs of `2**steps` among the first keys: downwards where an index has the bit `direction`."""
    dims, step = (*words[0].dims[:-1], length), Var("step", INT32)
    spare = [scratch(tile, "next", dims, Scope.FRAGMENT) for tile in words]
    distance = build.op("shl", 1, build.sub(build.sub(steps, 1), step))

    def exchange(at: Position) -> Body:
        is_upper, is_downwards = (build.ne(build.op("bit_and", at[-1], bit), 0) for bit in (distance, direction))
        # A choice between two loads, each of neighbours, suits vectors. One load at `index ^ distance` would not.
        below, above = (_get(words, (*at[:-1], move(at[-1], distance))) for move in (build.sub, build.add))
        other = tuple(Var("other", tile.buffer.dtype) for tile in words)
        body: list[Stmt] = [Let(v, build.select(is_upper, a, b)) for v, a, b in zip(other, below, above, strict=True)]
        key = Keys.pick(_get(words, at), other, build.ne(is_upper, is_downwards), body.append)
        return *body, *_put(spare, at, key)

    back = (Copy(new, attrs.evolve(old, shape=new.shape)) for new, old in zip(spare, words, strict=True))
    return *(Alloc(tile.buffer) for tile in spare), For(step, steps, (loop(dims, exchange), *back))
