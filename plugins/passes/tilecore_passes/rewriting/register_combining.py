"""Reductions and scans by a program's own function, in registers, along any axis.

Only neighbours may be combined, so a line is dealt out in order. Each of its warps has one stretch of it, which is cut
into runs, and each lane has a few neighbours in each run. With 2 warps, 4 lanes and 2 neighbours:

    index   0 1  2 3  4 5  6 7 | 8 9 ... 15 || 16 ... 31
    lane     0    1    2    3  |  0  ...  3 ||  0 ...  3
            run 0 of warp 0    | run 1      || warp 1

A thread combines its neighbours, lanes combine by shuffles, and warps through shared memory. With no identity to pad
with, each step tests from its position whether both of its operands exist. Most of those tests are constants.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tilecore.analysis import ThreadGroup
from tilecore.ir import (
    WARP,
    Alloc,
    Body,
    Buffer,
    Digit,
    Expr,
    Layout,
    Let,
    Load,
    ReduceBy,
    Region,
    ScanBy,
    Scope,
    Shuffle,
    Stmt,
    Store,
    Var,
    build,
    elements,
    lines,
    static,
)
from tilecore.ir.sorting import power_of_two
from tilecore_passes.analysis.addresses import VECTOR_BITS
from tilecore_passes.rewriting.loops import unrolled

__all__ = ["combine_in_registers"]

_MOST_REGISTERS, _MOST_NEIGHBOURS = 256, 8
#: This many threads stand side by side at least, so that they fill whole lines of memory.
_FEWEST_THREADS = 8

_Values = Sequence[Expr]


class _Shares(NamedTuple):
    """The digits of a thread's number, least significant first, and then those of a register's."""

    columns: int  # threads along the axes that follow the line's
    lanes: int
    warps: int
    rows: int  # threads along the axes before it
    width: int
    runs: int
    lines: int

    @property
    def length(self) -> int:
        """Of a line with its padding."""
        return self.warps * self.runs * self.lanes * self.width


def _laid_out(dims: tuple[int, ...], axis: int, group: ThreadGroup, vector: int) -> tuple[_Shares, Layout]:
    outer, length, inner = math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])
    columns = math.gcd(inner, group.size & -group.size)
    rest = group.size // columns
    threads = max(power_of_two(-(-rest // outer)), _FEWEST_THREADS // columns)
    threads = min(threads, rest & -rest, power_of_two(length))
    lanes, rows = min(threads, max(WARP // columns, 1)), rest // threads
    width = math.gcd(length, vector) if inner == 1 else -(-length // threads)
    while inner == 1 and width > 1 and width * threads > length:
        width //= 2
    runs = -(-length // (width * threads))
    stretch, whole = runs * lanes * width, runs * threads * width
    # The first axis is padded until the threads divide the rows. A tile with one row leaves the others idle.
    step = rows // math.gcd(rows, outer // dims[0]) if outer > 1 else 1
    padded = lines.replaced((-(-dims[0] // step) * step, *dims[1:]), axis, whole)
    used = rows if outer > 1 else 1
    repeats = math.prod(padded[:axis]) // used
    across = (columns, 1), (lanes, width * inner), (threads // lanes, stretch * inner), (used, whole * inner)
    within = (width, inner), (runs, lanes * width * inner), (inner // columns, columns), (repeats, used * whole * inner)
    shares = _Shares(columns, lanes, threads // lanes, rows, width, runs, inner // columns * repeats)
    return shares, Layout(dims, [Digit(*d) for d in across], [Digit(*d) for d in within], padded, group.first)


def _of_totals(layout: Layout, axis: int, shares: _Shares) -> Layout:
    """The layout of the lines' totals, whose extent along the axis is 1. Every thread of a line holds its total."""
    inner, columns = math.prod(layout.shape[axis + 1 :]), shares.columns
    used = layout.thread_count // (columns * shares.lanes * shares.warps)
    across = Digit(columns, 1), Digit(shares.lanes * shares.warps, 0), Digit(used, inner)
    within = Digit(inner // columns, columns), Digit(math.prod(layout.padded[:axis]) // used, used * inner)
    dims, padded = (lines.replaced(each, axis, 1) for each in (layout.shape, layout.padded))
    return Layout(dims, across, within, padded, layout.first)


def combine_in_registers(stmt: ReduceBy | ScanBy, thread: Var, group: ThreadGroup) -> Body | None:
    """None if the threads are not whole warps, or if the tiles are too large for their registers."""
    sources, results = (stmt.srcs, stmt.dsts) if isinstance(stmt, ReduceBy) else (stmt.tiles, stmt.tiles)
    bits = [tile.buffer.dtype.bits for tile in (*sources, *results)]
    if not group.is_whole_warps or min(bits) < 8:
        return None
    # More neighbours save shuffles, but a scan's results are stored, and a store of half a sector is slow.
    is_free = isinstance(stmt, ReduceBy) and sources[0].buffer.scope is Scope.FRAGMENT
    vector = _MOST_NEIGHBOURS if is_free else VECTOR_BITS // bits[0]
    shares, layout = _laid_out(lines.bounds(sources[0]), stmt.axis, group, vector)
    if layout.register_count * len(sources) > _MOST_REGISTERS:
        return None
    rank = build.sub(thread, group.first)
    if isinstance(stmt, ReduceBy):
        return _Reducer(stmt, sources, results, shares, layout, rank).code(stmt)
    return _Scanner(stmt, sources, results, shares, layout, rank).code()


def _get(arrays: Sequence[Buffer], *at: Expr) -> _Values:
    return [Load(array, at) for array in arrays]


def _put(arrays: Sequence[Buffer], values: _Values, *at: Expr) -> Body:
    return tuple(Store(array, at, value) for array, value in zip(arrays, values, strict=True))


class _Lines:
    """What reductions and scans share. Warps, runs, lanes and neighbours are numbered in the order of combining."""

    def __init__(
        self,
        stmt: ReduceBy | ScanBy,
        sources: Sequence[Region],
        results: Sequence[Region],
        shares: _Shares,
        layout: Layout,
        rank: Expr,
    ) -> None:
        self.combiner, self.sources, self.results, self.shares, self.layout = (
            stmt.combiner,
            sources,
            results,
            shares,
            layout,
        )
        self.reverse, self.length = isinstance(stmt, ScanBy) and stmt.reverse, sources[0].shape[stmt.axis]
        self.is_full = static(self.length) == shares.length
        self.captured = [Var("captured", value.dtype) for value in stmt.captured]
        self.bindings = tuple(map(Let, self.captured, stmt.captured))
        self.row, warp, lane, self.column = build.unflatten(
            rank, (shares.rows, shares.warps, shares.lanes, shares.columns)
        )
        self.warp, self.lane = self.directed(warp, shares.warps), self.directed(lane, shares.lanes)
        self.allocations: list[Stmt] = []
        self.held = self.arrays("runs", layout.register_count)
        #: For each of a thread's lines, the total of its warp's stretch. The table has every warp's.
        self.totals = self.arrays("total", shares.lines)
        dims = shares.lines, shares.rows, shares.warps, shares.columns
        self.table = self.arrays("warps", *dims, scope=Scope.SHARED) if shares.warps > 1 else []

    def arrays(self, suffix: str, *dims: int, scope: Scope = Scope.LOCAL) -> list[Buffer]:
        arrays = [lines.scratch(tile, suffix, dims, scope).buffer for tile in self.results]
        self.allocations += map(Alloc, arrays)
        return arrays

    def directed(self, index: Expr, count: int) -> Expr:
        return build.sub(count - 1, index) if self.reverse else index

    def register(self, line: Expr, run: Expr, at: Expr) -> Expr:
        runs, width = self.shares.runs, self.shares.width
        return build.flatten((line, self.directed(run, runs), self.directed(at, width)), (1, runs, width))

    def is_real(self, warp: build.Value, run: build.Value, lane: build.Value, at: build.Value) -> Expr:
        """Whether a place holds an element, and not padding. One digit may step out of its range."""
        shares = self.shares
        index = build.flatten((warp, run, lane, at), (shares.warps, shares.runs, shares.lanes, shares.width))
        return build.TRUE if self.is_full else build.lt(self.directed(index, shares.length), self.length)

    def joined(self, left: _Values, right: _Values, both: Expr, otherwise: _Values, body: list[Stmt]) -> _Values:
        """The combination where `both` holds, and else `otherwise`, as names."""
        combined = self.combiner.call(left, right, self.captured, body.append)
        return self.named([build.select(both, a, b) for a, b in zip(combined, otherwise, strict=True)], body)

    def named(self, values: _Values, body: list[Stmt]) -> _Values:
        names = [Var("running", value.dtype) for value in values]
        body += map(Let, names, values)
        return names

    def shuffled(self, kind: Literal["up", "down", "index"], values: _Values, lanes: int, body: list[Stmt]) -> _Values:
        """The values of the lane that is so many earlier ("up") or later ("down"), or that has this number."""
        if self.shares.lanes == 1:
            return values
        columns, found = self.shares.columns, [Var("other", value.dtype) for value in values]
        lane: Expr = build.const(lanes * columns)
        if kind == "index":
            lane = build.add(build.mul(self.directed(build.const(lanes), self.shares.lanes), columns), self.column)
        elif self.reverse:
            kind = "up" if kind == "down" else "down"
        width = self.shares.lanes * columns
        body += [Shuffle(var, kind, value, lane, width) for var, value in zip(found, values, strict=True)]
        return found

    def read(self) -> Body:
        first, layout = self.sources[0], self.layout

        def clear(at: Var) -> Body:
            return _put(self.held, [build.const(0, array.dtype) for array in self.held], at)

        def element(at: lines.Position) -> Body:
            pairs = zip(self.sources, self.held, strict=True)
            values = [build.cast(elements.load(tile, at), array.dtype) for tile, array in pairs]
            return lines.when(lines.inside(first, at), _put(self.held, values, layout.register_of(at)))

        clearing = unrolled("at", layout.register_count, clear)
        return *self.bindings, *self.allocations, clearing, lines.loop(layout.shape, element, layout)

    def publish(self, line: Expr) -> Body:
        if not self.table:
            return ()
        stores = _put(self.table, _get(self.totals, line), line, self.row, self.warp, self.column)
        return lines.when(build.eq(self.lane, 0), stores)

    def total_of(self, line: Expr, warp: Expr) -> _Values:
        return _get(self.table, line, self.row, warp, self.column)


class _Reducer(_Lines):
    def code(self, stmt: ReduceBy) -> Body:
        layout = _of_totals(self.layout, stmt.axis, self.shares)
        dims = layout.shape
        totals = [lines.scratch(tile, "total", dims, Scope.FRAGMENT) for tile in self.results]

        def write(at: lines.Position) -> Body:
            values = _get(self.totals, layout.register_of(at))
            return tuple(elements.store(tile, at, value) for tile, value in zip(totals, values, strict=True))

        return (
            *(Alloc(tile.buffer) for tile in totals),
            *self.read(),
            unrolled("line", self.shares.lines, self.within_warp),
            *([unrolled("line", self.shares.lines, self.across_warps)] if self.table else []),
            lines.loop(dims, write, layout),
            stmt.finish(totals),
        )

    def within_warp(self, line: Var) -> Body:
        """Only the first lane's results count, until it hands them to the others."""

        def one_run(run: Var) -> Body:
            first = self.register(line, run, build.ZERO)

            def neighbour(done: Var) -> Body:
                at, total, body = build.add(done, 1), _get(self.held, first), list[Stmt]()
                exists = self.is_real(self.warp, run, self.lane, at)
                total = self.joined(total, _get(self.held, self.register(line, run, at)), exists, total, body)
                return *body, *_put(self.held, total, first)

            body: list[Stmt] = [unrolled("at", self.shares.width - 1, neighbour)]
            total = _get(self.held, first)
            for distance in (1 << power for power in range(self.shares.lanes.bit_length() - 1)):
                exists = self.is_real(self.warp, run, build.add(self.lane, distance), 0)
                total = self.joined(total, self.shuffled("down", total, distance, body), exists, total, body)
            return *body, *_put(self.held, total, first)

        def later_run(done: Var) -> Body:
            run, total, body = build.add(done, 1), _get(self.totals, line), list[Stmt]()
            own = _get(self.held, self.register(line, run, build.ZERO))
            total = self.joined(total, own, self.is_real(self.warp, run, 0, 0), total, body)
            return *body, *_put(self.totals, total, line)

        body: list[Stmt] = [
            unrolled("run", self.shares.runs, one_run),
            *_put(self.totals, _get(self.held, self.register(line, build.ZERO, build.ZERO)), line),
            unrolled("run", self.shares.runs - 1, later_run),
        ]
        if self.table:
            return *body, *self.publish(line)
        total = self.shuffled("index", _get(self.totals, line), 0, body)
        return *body, *_put(self.totals, total, line)

    def across_warps(self, line: Var) -> Body:
        def later_warp(done: Var) -> Body:
            warp, total, body = build.add(done, 1), _get(self.totals, line), list[Stmt]()
            total = self.joined(total, self.total_of(line, warp), self.is_real(warp, 0, 0, 0), total, body)
            return *body, *_put(self.totals, total, line)

        start = _put(self.totals, self.total_of(line, build.ZERO), line)
        return *start, unrolled("warp", self.shares.warps - 1, later_warp)


class _Scanner(_Lines):
    """Padding that comes last spoils no result. Padding that comes first, in reverse, is tested for."""

    def code(self) -> Body:
        first, layout, count = self.sources[0], self.layout, self.shares.lines
        #: For each run, the total of what lies before the thread's part of it in the warp's stretch.
        self.earlier = self.arrays("earlier", count, self.shares.runs)

        def write(at: lines.Position) -> Body:
            pairs = zip(self.results, _get(self.held, layout.register_of(at)), strict=True)
            return lines.when(lines.inside(first, at), (elements.store(tile, at, value) for tile, value in pairs))

        scan = unrolled("line", count, self.within_warp), unrolled("line", count, self.finish)
        return *self.read(), *scan, lines.loop(layout.shape, write, layout)

    def follows(self, warp: build.Value, run: build.Value, lane: build.Value, at: build.Value) -> Expr:
        """Whether the place before this one holds no leading padding."""
        return self.is_real(warp, run, lane, build.sub(at, 1)) if self.reverse else build.TRUE

    def after(self, left: _Values, right: _Values, exists: Sequence[Expr], body: list[Stmt]) -> _Values:
        return self.joined(left, right, build.all_of(exists), right, body)

    def within_warp(self, line: Var) -> Body:
        warp, lane, (_, lanes, _, _, width, runs, _) = self.warp, self.lane, self.shares

        def one_run(run: Var) -> Body:
            def neighbour(done: Var) -> Body:
                previous, own = (self.register(line, run, at) for at in (done, build.add(done, 1)))
                exists, body = [self.follows(warp, run, lane, build.add(done, 1))], list[Stmt]()
                values = self.after(_get(self.held, previous), _get(self.held, own), exists, body)
                return *body, *_put(self.held, values, own)

            body: list[Stmt] = [unrolled("at", width - 1, neighbour)]
            running = _get(self.held, self.register(line, run, build.const(width - 1)))
            for distance in (1 << power for power in range(lanes.bit_length() - 1)):
                exists = [build.le(distance, lane), self.follows(warp, run, build.sub(lane, distance - 1), 0)]
                running = self.after(self.shuffled("up", running, distance, body), running, exists, body)
            carry, has_carry = _get(self.totals, line), [build.lt(0, run), self.follows(warp, run, 0, 0)]
            running = self.after(carry, running, has_carry, body)
            pairs = zip(self.shuffled("up", running, 1, body), carry, strict=True)
            body += _put(self.earlier, [build.select(build.lt(0, lane), a, b) for a, b in pairs], line, run)
            total = self.shuffled("index", running, lanes - 1, body)
            return *body, *_put(self.totals, total, line)

        start = _put(self.totals, [build.const(0, array.dtype) for array in self.totals], line)
        return *start, unrolled("run", runs, one_run), *self.publish(line)

    def finish(self, line: Var) -> Body:
        """Fold in what lies before each of a thread's runs. `totals` first becomes that of the earlier warps."""
        warp, lane = self.warp, self.lane

        def earlier_warp(done: Var) -> Body:
            other, carry, body = build.add(done, 1), _get(self.totals, line), list[Stmt]()
            total = self.after(carry, self.total_of(line, other), [self.follows(other, 0, 0, 0)], body)
            return *body, *lines.when(build.lt(other, warp), _put(self.totals, total, line))

        def one_run(run: Var) -> Body:
            body: list[Stmt] = []
            start, in_warp = _get(self.earlier, line, run), build.op("or", build.lt(0, run), build.lt(0, lane))
            if self.table:
                carry = _get(self.totals, line)
                joined = self.after(carry, start, [build.lt(0, warp), self.follows(warp, 0, 0, 0)], body)
                start = self.named([build.select(in_warp, a, b) for a, b in zip(joined, carry, strict=True)], body)
            exists = [build.op("or", in_warp, build.lt(0, warp)), self.follows(warp, run, lane, 0)]

            def element(at: Var) -> Body:
                own, body = self.register(line, run, at), list[Stmt]()
                values = self.after(start, _get(self.held, own), exists, body)
                return *body, *_put(self.held, values, own)

            return *body, unrolled("at", self.shares.width, element)

        runs = unrolled("run", self.shares.runs, one_run)
        if not self.table:
            return (runs,)
        first = _put(self.totals, self.total_of(line, build.ZERO), line)
        return *first, unrolled("warp", self.shares.warps - 2, earlier_warp), runs
