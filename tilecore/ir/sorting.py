"""Sorting, and the first few of a sort.

Each element becomes an unsigned key, with its index in the low bits. No two keys are equal, so any sorting network
gives the stable order. The indices of the sorted keys then fetch the elements, which keeps the signs of zeros.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import attrs

from tilecore.ir import build
from tilecore.ir.dtypes import FLOAT16, FLOAT32, INT32, INT64, UINT16, UINT32, UINT64, DType
from tilecore.ir.elements import load, store
from tilecore.ir.expr import Expr, Region, Scope, Var
from tilecore.ir.lines import LineComposite, Position, loop, scratch, when, without
from tilecore.ir.stmt import WARP, Alloc, Atomic, Body, Effect, For, Let, Stmt, reads, writes
from tilecore.ir.tiles import Composite, Copy, Fill

__all__ = ["Keys", "Sort", "TopK", "power_of_two"]

#: A line that is this many times as long as its first few is worth narrowing down, if each thread has so many elements.
_LONG_LINE, _LARGE_SHARE = 32, 16

Words = tuple[Expr, ...]


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


@attrs.frozen
class Keys:
    """How a line's elements become keys whose ascending order is the one that is wanted.

    A key is one word of 32 or 64 bits or, for elements of 64 bits, two.
    """

    dtype: DType
    length: int
    descending: bool

    @property
    def bits(self) -> int:
        """How many of a word's high bits an element takes."""
        return max(self.dtype.bits, 16) if self.dtype.is_float else self.dtype.bits

    @property
    def types(self) -> tuple[DType, ...]:
        if self.bits == 64:
            return UINT64, UINT32
        return (UINT32,) if self.bits < 32 and self.length <= 1 << 32 - self.bits else (UINT64,)

    @property
    def last(self) -> Words:
        """What pads a line."""
        return tuple(build.const(-1, dtype) for dtype in self.types)

    @property
    def worst(self) -> Expr:
        """An element that comes before no other."""
        if self.dtype.is_float and not self.descending:
            return build.const(math.nan, self.dtype)
        return build.identity("max" if self.descending else "min", self.dtype)

    def ordinal(self, value: Expr, emit: Callable[[Stmt], None]) -> Expr:
        """A number in the high bits of a word, which is the same for both zeros and is greatest for every NaN."""
        word, signed = (UINT64, INT64) if self.bits == 64 else (UINT32, INT32)
        sign, spare = 1 << word.bits - 1, word.bits - self.bits
        greatest = 2 * sign - (1 << spare)
        if not self.dtype.is_float:
            bits = build.op("shl", build.bitcast(build.cast(value, signed), word), spare)
            ordinal = build.xor(bits, sign) if self.dtype.kind == "int" else bits
        else:
            if self.dtype == FLOAT16:
                bits, infinity = build.op("shl", build.cast(build.bitcast(value, UINT16), word), 16), 0x7C00 << 16
            elif word == UINT32:
                bits, infinity = build.bitcast(build.cast(value, FLOAT32), word), 0xFF << 23
            else:
                bits, infinity = build.bitcast(value, word), 0x7FF << 52
            emit(Let(held := Var("bits", word), bits))
            is_negative = build.le(build.bitcast(held, signed), infinity - sign)  # and so not NaN
            positive = build.minimum(build.op("bit_or", held, sign), sign + infinity + (1 << spare))
            ordinal = build.select(is_negative, build.sub(0, held), positive)
        return build.xor(ordinal, greatest) if self.descending else ordinal

    def of(self, value: Expr, index: Expr, emit: Callable[[Stmt], None]) -> Words:
        """The key of an element at an index."""
        ordinal, low = self.ordinal(value, emit), build.cast(index, UINT32)
        if len(self.types) == 2:
            return ordinal, low
        [word] = self.types
        return (build.op("bit_or", build.op("shl", build.cast(ordinal, word), word.bits - 32), build.cast(low, word)),)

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

    @property
    def keys(self) -> Keys:
        return Keys(self.src.buffer.dtype, self.src.dims[self.axis], self.largest)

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

    def narrowed(self, threads: int = WARP) -> Body | None:
        """Two far shorter searches that do the same. None for short lines, or a tile that is small for its threads.

        The line is cut into groups of neighbours. Its first `k` lie in the `k` groups whose own first elements come
        first. For 8 of 8,192, that leaves 8 of 256 groups to find, and then 8 of their 256 elements.
        """
        keys, lines, count = self.keys, without(self.src.dims, self.axis), self.values.dims[self.axis]
        ratio, can_pad = keys.length // power_of_two(count), keys.dtype.bits >= 16 or not keys.dtype.is_float
        if ratio < _LONG_LINE or math.prod(self.src.dims) < _LARGE_SHARE * threads or not can_pad:
            return None
        size, last = power_of_two(math.isqrt(ratio) + 1) // 2, len(lines)
        groups, dtype = -(-keys.length // size), UINT64 if keys.bits == 64 else UINT32
        stage, element = self.staged(keys.length)

        def tile(suffix: str, length: int, scope: Scope, dtype: DType | None = None) -> Region:
            return scratch(self.src, suffix, (*lines, length), scope, dtype)

        leaders, chosen = tile("leaders", groups, Scope.FRAGMENT, dtype), tile("groups", count, Scope.SHARED, INT32)
        best, ranked = tile("best", count, Scope.FRAGMENT, dtype), tile("ranked", count, Scope.SHARED, INT32)
        finalists, places = tile("finalists", count * size, Scope.FRAGMENT), tile("places", count, Scope.SHARED, INT32)
        winners = tile("winners", count, Scope.FRAGMENT)

        def is_real(index: Expr) -> Expr:
            return build.lt(index, keys.length) if keys.length % size else build.TRUE

        def lead(at: Position) -> Body:
            index, body = build.flatten(at[-2:], (groups, size)), list[Stmt]()
            ordinal = keys.ordinal(element(at[:-2], index), body.append)
            return when(is_real(index), (*body, Atomic("min", leaders.buffer, at[:-1], ordinal)))

        def index_of(line: Position, place: Expr) -> Expr:
            group = load(chosen, (*line, build.floordiv(place, size)))
            return build.add(build.mul(group, size), build.floormod(place, size))

        def gather(at: Position) -> Body:
            value = build.select(is_real(index := Var("index", INT32)), element(at[:-1], index), keys.worst)
            return Let(index, index_of(at[:-1], at[-1])), store(finalists, at, value)

        return (
            *stage,
            *(Alloc(each.buffer) for each in (leaders, best, ranked, chosen, finalists, winners, places)),
            Fill(leaders, build.const(-1, dtype)),
            loop((*lines, groups, size), lead),
            TopK(leaders, best, ranked, last, largest=False),
            TopK(ranked, chosen, None, last, largest=False),  # so that ties among the finalists go by their indices
            loop(finalists.dims, gather),
            TopK(finalists, winners, places, last, self.largest),
            self.finish(element, lambda line, rank: index_of(line, load(places, (*line, rank)))),
        )

    def expand(self) -> Body:
        if shorter := self.narrowed():
            return shorter
        keys, lines = self.keys, without(self.src.dims, self.axis)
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
