"""Scans along a tile's last axis, in registers and by every warp.

A line is cut into runs of a few neighbours, which are dealt round its threads. A thread scans each of its runs, the
lanes of a warp scan the runs' totals by shuffles, and warps that share a line exchange theirs through shared memory.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tilecore.analysis import ThreadGroup
from tilecore.ir import (
    WARP,
    Alloc,
    Body,
    Buffer,
    Copy,
    Digit,
    Expr,
    If,
    Launch,
    Layout,
    Let,
    Load,
    Parallel,
    Scan,
    Scope,
    Shuffle,
    Stmt,
    Store,
    Sync,
    Var,
    build,
    elements,
)
from tilecore.ir.lines import neutral
from tilecore_passes.analysis.addresses import VECTOR_BITS
from tilecore_passes.rewriting.loops import unrolled

__all__ = ["scan_in_registers"]

_MOST_REGISTERS, _LONGEST_RUN = 128, 4
#: This many threads stand side by side at least, so that they fill whole lines of memory.
_FEWEST_THREADS = 8


class _Shares(NamedTuple):
    """`threads` share a line, each with `runs` of `width` neighbours. A thread has a share of `lines` lines."""

    threads: int
    runs: int
    width: int
    lines: int


def scan_in_registers(scan: Scan, launch: Launch, group: ThreadGroup) -> Body | None:
    """None for another axis, for short lines, for a tile too large to hold, or for an awkward number of threads."""
    (*outer, length), dtype = scan.dst.dims, scan.dst.buffer.dtype
    if scan.axis != len(outer) or length < WARP or not group.is_whole_warps or group.size.bit_count() != 1:
        return None
    lines = math.prod(outer)
    threads = max(group.size // math.gcd(group.size, lines), _FEWEST_THREADS)
    if threads > WARP and group.size < launch.threads:  # warps meet at a barrier of the whole block
        return None
    width = math.gcd(length, _LONGEST_RUN if scan.src.buffer.scope is Scope.FRAGMENT else VECTOR_BITS // dtype.bits)
    while width > 1 and width * threads > length:
        width //= 2
    shares = _Shares(threads, -(-length // (width * threads)), width, lines * threads // group.size)
    if not 0 < (count := shares.lines * shares.runs * width) <= _MOST_REGISTERS or dtype.bits < 16:
        return None
    padded, together = shares.runs * threads * width, group.size // threads
    across = Digit(threads, width), Digit(together, padded)
    within = Digit(width, 1), Digit(shares.runs, width * threads), Digit(shares.lines, together * padded)
    layout = Layout(scan.dst.dims, across, within, (*outer, padded), group.first)
    name, loc = scan.dst.buffer.name, scan.dst.buffer.loc
    tile = build.whole(Buffer(f"{name}_scan", scan.dst.shape, dtype, Scope.FRAGMENT, loc=loc))
    held = Buffer(f"{name}_runs", build.shape_of([count]), dtype, Scope.LOCAL, loc=loc)
    i, j = elements.counters(tile.shape), elements.counters(tile.shape)
    return (
        Alloc(tile.buffer),
        Alloc(held),
        Copy(scan.src, tile),
        unrolled("register", count, lambda at: (Store(held, (at,), neutral(scan.op, dtype)),)),
        Parallel(i, tile.shape, (Store(held, (layout.register_of(i),), elements.load(tile, i)),), layout),
        *_Scanner(scan, held, shares, build.sub(launch.thread, group.first), together).code(),
        Parallel(j, tile.shape, (elements.store(tile, j, Load(held, (layout.register_of(j),))),), layout),
        Copy(tile, scan.dst),
    )


class _Scanner:
    """Per-thread code that scans the runs in `held`. Runs, warps and lanes are numbered in the scan's direction."""

    def __init__(self, scan: Scan, held: Buffer, shares: _Shares, rank: Expr, together: int) -> None:
        self.scan, self.held, self.shares, self.identity = scan, held, shares, neutral(scan.op, held.dtype)
        self.lanes, self.warps = min(shares.threads, WARP), max(shares.threads // WARP, 1)
        self.row = build.floordiv(rank, shares.threads)
        self.lane = self.directed(build.floormod(rank, self.lanes), self.lanes)
        self.warp = self.directed(build.floormod(build.floordiv(rank, WARP), self.warps), self.warps)
        runs = shares.lines, shares.runs
        #: For each run, what the warp's earlier lanes hold, and what all of them do.
        self.earlier = Buffer("earlier_lanes", build.shape_of(runs), held.dtype, Scope.LOCAL)
        shape, scope = ((*runs, together, self.warps), Scope.SHARED) if self.warps > 1 else (runs, Scope.LOCAL)
        self.totals = Buffer("warp_totals", build.shape_of(shape), held.dtype, scope)
        self.carry = Buffer("carry", (), held.dtype, Scope.LOCAL)

    def directed(self, index: Expr, count: int) -> Expr:
        return build.sub(count - 1, index) if self.scan.reverse else index

    def element(self, line: Var, run: Var, at: Expr) -> Load:
        _, runs, width, _ = self.shares
        place = line, self.directed(run, runs), self.directed(at, width)
        return Load(self.held, (build.flatten(place, (1, runs, width)),))

    def total(self, line: Var, run: Var, warp: Expr) -> Load:
        return Load(self.totals, (line, run, self.row, warp) if self.warps > 1 else (line, run))

    def joined(self, earlier: Expr, later: Load) -> Store:
        return Store(later.buffer, later.indices, build.op(self.scan.op, earlier, later))

    def code(self) -> Body:
        _, runs, _, lines = self.shares
        restart = Store(self.carry, (), self.identity)
        return (
            *map(Alloc, (self.earlier, self.totals, self.carry)),
            unrolled("line", lines, lambda line: (unrolled("run", runs, lambda run: self.within_warp(line, run)),)),
            *([Sync()] if self.warps > 1 else []),
            unrolled("line", lines, lambda line: (restart, unrolled("run", runs, lambda run: self.finish(line, run)))),
        )

    def within_warp(self, line: Var, run: Var) -> Body:
        width, dtype = self.shares.width, self.held.dtype

        def step(at: Var) -> Body:
            return (self.joined(self.element(line, run, at), self.element(line, run, build.add(at, 1))),)

        body: list[Stmt] = [unrolled("at", width - 1, step)]

        def from_earlier_lane(value: Expr, distance: int) -> Expr:
            other = Var("other", dtype)
            body.append(Shuffle(other, "down" if self.scan.reverse else "up", value, build.const(distance), self.lanes))
            return build.select(build.le(distance, self.lane), other, self.identity)

        running: Expr = self.element(line, run, build.const(width - 1))
        for power in range(self.lanes.bit_length() - 1):
            value = build.op(self.scan.op, from_earlier_lane(running, 1 << power), running)
            body.append(Let(running := Var("running", dtype), value))
        before, total = from_earlier_lane(running, 1), self.total(line, run, self.warp)
        body.append(Store(self.earlier, (line, run), before))
        if self.warps > 1:
            return (*body, If(build.eq(self.lane, WARP - 1), (Store(total.buffer, total.indices, running),)))
        last, last_lane = Var("last", dtype), self.directed(build.const(self.lanes - 1), self.lanes)
        return (*body, Shuffle(last, "index", running, last_lane, self.lanes), Store(total.buffer, total.indices, last))

    def finish(self, line: Var, run: Var) -> Body:
        """Fold in what lies before a run: earlier runs, earlier warps of this one, and earlier lanes."""
        carry, start = Load(self.carry, ()), Load(self.earlier, (line, run))

        def pass_warp(warp: Var) -> Body:
            advance = Store(self.carry, (), build.op(self.scan.op, carry, self.total(line, run, warp)))
            return If(build.eq(warp, self.warp), (self.joined(carry, start),)), advance

        return (
            unrolled("warp", self.warps, pass_warp),
            unrolled("at", self.shares.width, lambda at: (self.joined(start, self.element(line, run, at)),)),
        )
