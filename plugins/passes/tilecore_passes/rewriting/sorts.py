"""What makes a sort or a top-k cheaper on any target that has the integers for it: packed keys, and fewer of them."""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs

from tilecore.ir import Alloc, Atomic, Body, DType, Expr, Fill, Let, Region, Scope, Stmt, TopK, Var, build
from tilecore.ir.dtypes import FLOAT16, FLOAT32, INT32, INT64, UINT16, UINT32, UINT64
from tilecore.ir.elements import load, store
from tilecore.ir.lines import Position, loop, scratch, when, without
from tilecore.ir.sorting import Keys, Words, power_of_two

__all__ = ["PackedKeys", "narrowed"]

#: A line that is this many times as long as its first few is worth narrowing down, if each thread has so many elements.
_LONG_LINE, _LARGE_SHARE = 32, 16


@attrs.frozen
class PackedKeys(Keys):
    """Unsigned keys with the index in their low bits: one word of 32 or 64 bits or, for elements of 64 bits, two."""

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
        ordinal, low = self.ordinal(value, emit), build.cast(index, UINT32)
        if len(self.types) == 2:
            return ordinal, low
        [word] = self.types
        return (build.op("bit_or", build.op("shl", build.cast(ordinal, word), word.bits - 32), build.cast(low, word)),)


def narrowed(stmt: TopK, threads: int) -> Body | None:
    """Two far shorter searches that do the same. None for short lines, or a tile that is small for its threads.

    The line is cut into groups of neighbours. Its first `k` lie in the `k` groups whose own first elements come
    first. For 8 of 8,192, that leaves 8 of 256 groups to find, and then 8 of their 256 elements.
    """
    keys, lines, count = stmt.keys(PackedKeys), without(stmt.src.dims, stmt.axis), stmt.values.dims[stmt.axis]
    ratio, can_pad = keys.length // power_of_two(count), keys.dtype.bits >= 16 or not keys.dtype.is_float
    if ratio < _LONG_LINE or math.prod(stmt.src.dims) < _LARGE_SHARE * threads or not can_pad:
        return None
    size, last = power_of_two(math.isqrt(ratio) + 1) // 2, len(lines)
    groups, dtype = -(-keys.length // size), UINT64 if keys.bits == 64 else UINT32
    stage, element = stmt.staged(keys.length)

    def tile(suffix: str, length: int, scope: Scope, dtype: DType | None = None) -> Region:
        return scratch(stmt.src, suffix, (*lines, length), scope, dtype)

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
        TopK(finalists, winners, places, last, stmt.largest),
        stmt.finish(element, lambda line, rank: index_of(line, load(places, (*line, rank)))),
    )
