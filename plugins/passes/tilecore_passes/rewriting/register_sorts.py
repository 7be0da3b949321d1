"""Sorts and top-k as bitonic networks in registers.

A few neighbouring threads hold a sorted list, each some consecutive keys, so most comparisons stay within a thread.
The rest go by shuffles, and only those between warps through shared memory. For a sort, the list is the whole line. For
the first 8 of 128 on 4 threads, each thread keeps a list of 8, and merges its other 24 elements into it, 8 at a time.
Two more merges then join the 4 lists. Each merge keeps the lesser half, so the line is never sorted.

The line itself lies in shared memory, from where the indices in the final keys fetch the results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilecore.analysis import ThreadGroup
from tilecore.ir import (
    WARP,
    Alloc,
    Body,
    Buffer,
    Expr,
    For,
    Let,
    Load,
    LoopKind,
    Scope,
    Shuffle,
    Stmt,
    Store,
    TopK,
    Var,
    build,
    elements,
    lines,
)
from tilecore.ir.dtypes import INT32, UINT16
from tilecore.ir.sorting import Keys, power_of_two
from tilecore_passes.analysis.addresses import VECTOR_BITS
from tilecore_passes.rewriting.loops import unrolled
from tilecore_passes.rewriting.sorts import PackedKeys

__all__ = ["sort_in_registers"]

#: How many keys a thread holds: the fewest that are worth another thread, the most by choice, and the most of all.
_FEWEST_KEYS, _USUAL_KEYS, _MOST_KEYS = 8, 32, 64
_BANK_BITS = 1024
_LANE_BITS = WARP.bit_length() - 1

#: An array in registers for each word of the keys.
_List = Sequence[Buffer]


class _Shares(NamedTuple):
    """`threads` share a line, and take it in `rounds` of `keys` each. `holders` of them share a list."""

    threads: int
    keys: int
    rounds: int
    holders: int


def sort_in_registers(stmt: TopK, thread: Var, group: ThreadGroup) -> Body | None:
    """None if the threads are not whole warps, or are too few to hold a list."""
    length, others = stmt.src.dims[stmt.axis], lines.without(stmt.src.dims, stmt.axis)
    wanted, padded = power_of_two(stmt.values.dims[stmt.axis]), power_of_two(length)
    busy = power_of_two(-(-group.size // math.prod(others)))
    threads = min(max(busy, wanted // _USUAL_KEYS), group.size & -group.size, padded)
    threads = min(threads, max(padded // _FEWEST_KEYS, _FEWEST_KEYS))
    keys = max(min(wanted, padded // threads, _USUAL_KEYS), wanted // threads)
    if not group.is_whole_warps or keys > _MOST_KEYS or stmt.src.buffer.dtype.bits < 8:
        return None
    shares = _Shares(threads, keys, -(-length // (threads * keys)), wanted // keys)
    return _Sorter(stmt, shares, build.sub(thread, group.first), group.size).code()


def _log2(power: int) -> int:
    return power.bit_length() - 1


def _rolled(name: str, count: build.Value, body: Callable[[Var], Body]) -> Body:
    var = Var(name, INT32)
    return () if build.lift(count) is build.ZERO else (For(var, build.lift(count), body(var), LoopKind.ROLLED),)


def _get(keys: _List, at: Expr) -> tuple[Expr, ...]:
    return tuple(Load(words, (at,)) for words in keys)


def _put(keys: _List, at: Expr, key: Sequence[Expr]) -> Body:
    return tuple(Store(words, (at,), word) for words, word in zip(keys, key, strict=True))


def _named(key: Sequence[Expr], body: list[Stmt]) -> tuple[Expr, ...]:
    names = tuple(Var("key", word.dtype) for word in key)
    body += map(Let, names, key)
    return names


class _Sorter:
    """Per-thread code. `rank` numbers the `size` threads that run it."""

    def __init__(self, stmt: TopK, shares: _Shares, rank: Expr, size: int) -> None:
        self.stmt, self.shares, self.rank, self.size = stmt, shares, rank, size
        self.keys = stmt.keys(PackedKeys)
        self.member = build.floormod(rank, shares.threads)
        self.best, self.fresh = (self._arrays(name, [shares.keys], Scope.LOCAL) for name in ("best", "fresh"))
        self.table = self._arrays("keys", [shares.keys, size], Scope.SHARED)
        bits = stmt.src.buffer.dtype.bits
        self.width = min(VECTOR_BITS // bits, shares.keys)
        # Lines that the lanes of a warp read together start on different banks.
        side_by_side = max(shares.threads * self.width, VECTOR_BITS // bits)
        is_crowded = side_by_side * bits < _BANK_BITS and len(stmt.src.dims) > 1
        padding = (side_by_side - self.keys.length) % (_BANK_BITS // bits) if is_crowded else 0
        self.stage, self.element = stmt.staged(self.keys.length + (padding if padding < self.keys.length else 0))

    def _arrays(self, suffix: str, dims: Sequence[int], scope: Scope) -> _List:
        return [lines.scratch(self.stmt.src, suffix, dims, scope, dtype).buffer for dtype in self.keys.types]

    def code(self) -> Body:
        stmt, (threads, keys, rounds, holders) = self.stmt, self.shares
        others, together = lines.without(stmt.src.dims, stmt.axis), self.size // threads
        count, dtype = math.prod(others), UINT16 if self.keys.length <= 1 << 16 else INT32
        order = lines.scratch(stmt.src, "order", (*others, keys * holders), Scope.SHARED, dtype)

        def batch(number: Var) -> Body:
            line = build.add(build.mul(number, together), build.floordiv(self.rank, threads))
            at = build.unflatten(build.minimum(line, count - 1) if count % together else line, others)

            def publish(key: Var) -> Body:
                place = *at, build.add(build.mul(self.member, keys), key)
                return (elements.store(order, place, self.keys.index(_get(self.best, key))),)

            def later_round(done: Var) -> Body:
                return *self.take(self.fresh, at, build.add(done, 1)), *self.merge(self.fresh, build.const(holders - 1))

            is_first = build.all_of([build.lt(line, count), build.lt(self.member, holders)])
            body = (
                *self.take(self.best, at, build.ZERO),
                *_rolled("round", rounds - 1, later_round),
                *self.join_lists(),
                *lines.when(
                    is_first, [For(key := Var("key", INT32), build.const(keys), publish(key), LoopKind.VECTORIZED)]
                ),
            )
            if threads > WARP or not count % together:
                return body
            first_of_warp = build.mul(build.floordiv(self.rank, WARP), WARP // threads)
            return lines.when(build.lt(build.add(build.mul(number, together), first_of_warp), count), body)

        used = (*self.best, *(self.fresh if rounds > 1 else ()), *(self.table if threads > WARP else ()), order.buffer)
        return (
            *self.stage,
            *map(Alloc, used),
            *_rolled("batch", -(-count // together), batch),
            stmt.finish(self.element, lambda line, rank: build.cast(elements.load(order, (*line, rank)), INT32)),
        )

    def take(self, into: _List, line: lines.Position, number: Expr) -> Body:
        """Make a sorted list of one round's elements. Neighbouring threads read neighbouring vectors."""
        keys, (threads, count, rounds, _), width = self.keys, self.shares, self.width
        values = lines.scratch(self.stmt.src, "values", [count], Scope.LOCAL).buffer

        def index(at: Expr) -> Expr:
            vector = build.add(build.mul(number, count // width), build.floordiv(at, width))
            return build.flatten((vector, self.member, build.floormod(at, width)), (1, threads, width))

        def is_real(at: Expr) -> Expr:
            return build.TRUE if threads * count * rounds == keys.length else build.lt(index(at), keys.length)

        def read(vector: Var) -> Body:
            at = build.add(build.mul(vector, width), lane := Var("lane", INT32))
            store = Store(values, (at,), build.select(is_real(at), self.element(line, index(at)), 0))
            return (For(lane, build.const(width), (store,), LoopKind.VECTORIZED),)

        def convert(at: Var) -> Body:
            body: list[Stmt] = []
            key = keys.of(Load(values, (at,)), index(at), body.append)
            return *body, *_put(
                into, at, [build.select(is_real(at), *pair) for pair in zip(key, keys.last, strict=True)]
            )

        return Alloc(values), unrolled("vector", count // width, read), unrolled("at", count, convert), *self.sort(into)

    def sort(self, keys: _List) -> Body:
        """Each level merges pairs of sorted runs. Comparing one with the other reversed leaves two bitonic halves."""
        body: list[Stmt] = []
        for level in range(_log2(self.shares.keys)):
            body += [self.within(keys, 1 << level, (2 << level) - 1), *self.clean_registers(keys, level)]

        def across(level: Expr, in_warp: bool) -> Body:
            span = build.op("shl", 1, level)
            mirror = self.across(keys, keys, build.sub(build.mul(span, 2), 1), True, self.has_bit(span), in_warp)
            return *mirror, *self.clean(keys, level)

        return *body, *self.for_bits(0, _log2(self.shares.holders), across)

    def for_bits(self, first: int, end: int, body: Callable[[Expr, bool], Body]) -> Body:
        """Code for each of some bits of the threads' numbers, upwards. It is told whether a bit picks a lane."""
        lanes = _rolled("bit", max(min(end, _LANE_BITS) - first, 0), lambda bit: body(build.add(first, bit), True))
        return *lanes, *(stmt for bit in range(max(first, _LANE_BITS), end) for stmt in body(build.const(bit), False))

    def has_bit(self, bit: Expr) -> Expr:
        return build.ne(build.op("bit_and", self.rank, bit), 0)

    def merge(self, source: _List, mask: Expr, in_warp: bool | None = None) -> Body:
        """Keep the lesser half of the best list and another, whose last keys the thread `rank ^ mask` holds."""
        in_warp = self.shares.holders <= WARP if in_warp is None else in_warp
        halve = self.across(self.best, source, mask, True, build.FALSE, in_warp)
        return *halve, *self.clean(self.best, build.const(_log2(self.shares.holders)))

    def join_lists(self) -> Body:
        def join(bit: Expr, in_warp: bool) -> Body:
            return self.merge(self.best, build.add(build.op("shl", 1, bit), self.shares.holders - 1), in_warp)

        return self.for_bits(_log2(self.shares.holders), _log2(self.shares.threads), join)

    def clean(self, keys: _List, bits: Expr) -> Body:
        """Sort each bitonic run that `2**bits` threads hold. Only a constant may exceed the bits of a lane."""

        def steps(top: Expr, count: Expr, in_warp: bool) -> Body:
            def step(done: Var) -> Body:
                distance = build.op("shl", 1, build.sub(build.sub(top, 1), done))
                return self.across(keys, keys, distance, False, self.has_bit(distance), in_warp)

            return _rolled("step", count, step)

        warps = steps(bits, build.maximum(build.sub(bits, _LANE_BITS), 0), False) if not bits.free else ()
        lanes = build.minimum(bits, _LANE_BITS)
        return *warps, *steps(lanes, lanes, True), *self.clean_registers(keys, _log2(self.shares.keys))

    def clean_registers(self, keys: _List, bits: int) -> Body:
        return tuple(self.within(keys, 1 << bit, 1 << bit) for bit in reversed(range(bits)))

    def within(self, keys: _List, bit: int, mask: int) -> Stmt:
        """Order each pair of a thread's keys whose numbers differ by `mask`. The lesser goes where `bit` is clear."""

        def exchange(pair: Var) -> Body:
            low = build.add(build.mul(build.floordiv(pair, bit), 2 * bit), build.floormod(pair, bit))
            high, body = build.xor(low, mask), list[Stmt]()
            a, b = _named(_get(keys, low), body), _named(_get(keys, high), body)
            lesser = _named(Keys.pick(a, b, build.FALSE, body.append), body)
            # A second comparison of long keys would cost more than finding what the first has left.
            greater = [build.xor(build.xor(x, y), least) for x, y, least in zip(a, b, lesser, strict=True)]
            return *body, *_put(keys, low, lesser), *_put(keys, high, greater)

        return unrolled("pair", self.shares.keys // 2, exchange)

    def across(self, keys: _List, source: _List, mask: Expr, mirrors: bool, greater: Expr, in_warp: bool) -> Body:
        """Compare each key with one in the `source` of thread `rank ^ mask`: in the same place, or the mirrored."""
        count = self.shares.keys

        def fetch(at: Expr, body: list[Stmt]) -> tuple[Expr, ...]:
            if mask is build.ZERO:
                return _get(source, at)
            if not in_warp:
                return _named([Load(words, (at, build.xor(self.rank, mask))) for words in self.table], body)
            found = tuple(Var("other", words.dtype) for words in source)
            body += [Shuffle(var, "xor", word, mask) for var, word in zip(found, _get(source, at), strict=True)]
            return found

        def compare(first: Var) -> Body:
            places, body = [first, build.sub(count - 1, first)][:count], list[Stmt]()
            others = [fetch(at, body) for at in (places[::-1] if mirrors else places)]
            for at, other in zip(places, others, strict=True):
                key = Keys.pick(_named(_get(keys, at), body), other, greater, body.append)
                body += _put(keys, at, key)
            return tuple(body)

        def publish(at: Var) -> Body:
            return tuple(Store(t, (at, self.rank), word) for t, word in zip(self.table, _get(source, at), strict=True))

        return *([] if in_warp else [unrolled("at", count, publish)]), unrolled("at", max(count // 2, 1), compare)
