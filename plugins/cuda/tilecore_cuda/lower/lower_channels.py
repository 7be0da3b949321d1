"""From channels to mbarriers. Each slot has two: one that says it is full, and one that says it is empty.

Ticket `n` of a channel with `S` slots waits for phase `n // S` of the first, and its producer for phase `n // S - 1`
of the second. A fresh mbarrier counts that phase, -1, as complete.

A wait knows its phase only by parity, so a thread that falls two phases behind waits forever. Only the threads that
fill a slot wait for it to be empty, since the ring cannot go round without them.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import attrs

from tilecore.analysis import Footprint, Site, ThreadGroup, rewrite_at, walk_at
from tilecore.context import PassContext, Phase
from tilecore.errors import TileError
from tilecore.ir import (
    WARP,
    Address,
    Alloc,
    Async,
    Body,
    Buffer,
    Channel,
    Copy,
    Expr,
    For,
    Gemm,
    Handover,
    If,
    Kernel,
    Launch,
    Produce,
    Receive,
    Release,
    Scope,
    Stmt,
    Sync,
    SyncWarp,
    Wait,
    build,
    static,
    visit,
)
from tilecore.ir.dtypes import INT32, UINT64
from tilecore_cuda import isa
from tilecore_cuda.analysis.wgmma import why_not_wgmma
from tilecore_cuda.chip import SLOT_BYTES, WARPGROUP, chip
from tilecore_cuda.nodes import BulkLoad, EndBasicBlock, MulticastCopy, is_bulk
from tilecore_passes.rewriting.loops import unrolled


@attrs.frozen
class LowerChannels:
    """Hand tiles between roles through mbarriers, which are placed after the other shared buffers."""

    name = "lower-channels"
    phase = Phase.LOWER
    before = ("lower-parallel",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        def lowered(launch: Launch) -> Launch:
            result = _Rings(kernel, launch, ctx).lowered() if visit.find(launch.body, Produce) else launch
            if result.shared_bytes > chip(ctx).shared_bytes:
                needs = f"{result.shared_bytes} bytes of shared memory as its buffers and barriers are placed"
                raise TileError(f"`{launch.name}` needs {needs}, and a block has {chip(ctx).shared_bytes}", launch.loc)
            return result

        return visit.map_launches(kernel, lowered)


def _releasers(launch: Launch, site: Site, ctx: PassContext) -> dict[Channel, int]:
    """How many threads one arrival speaks for. A `wgmma` ends for its whole warpgroup at once.

    Where a slot may be received and not multiplied, nothing keeps a warpgroup together, so each warp speaks for itself.
    """
    consumers = visit.rewrite(launch.body, lambda stmt: () if isinstance(stmt, Produce | Wait) else None)
    by_warps = {
        effect.region.buffer.root
        for stmt, here in walk_at(consumers, site)
        if not isinstance(stmt, Gemm) or why_not_wgmma(stmt, launch, here.facts, ctx)
        for effect in visit.own_effects(stmt)
        if effect.region
    }
    roots = {stmt.channel: Footprint.of(stmt).written for stmt in visit.find(launch.body, Produce)}
    sizes = {channel: WARPGROUP if by_warps.isdisjoint(written) else WARP for channel, written in roots.items()}
    for outer in visit.walk(consumers):
        for body in visit.bodies(outer):
            for at, stmt in enumerate(body):
                if isinstance(stmt, Receive) and not _always_multiplies(body[at:], roots[stmt.channel]):
                    sizes[stmt.channel] = WARP
    return sizes


def _always_multiplies(body: Body, roots: Collection[Buffer | None]) -> bool:
    def does(stmt: Stmt) -> bool:
        match stmt:
            case Gemm():
                return stmt.a.buffer.root in roots or stmt.b.buffer.root in roots
            case If():
                return _always_multiplies(stmt.then, roots) and _always_multiplies(stmt.otherwise, roots)
            case For():
                return (static(stmt.extent) or 0) > 0 and _always_multiplies(stmt.body, roots)
        return isinstance(stmt, Async) and _always_multiplies(stmt.body, roots)

    return any(map(does, body))


class _Rings:
    def __init__(self, kernel: Kernel, launch: Launch, ctx: PassContext) -> None:
        #: Nothing arrives here, so a wait for its phase -1 ends at once. That wait is a loop, which ends a basic
        #: block. A branch to a trap would too, but ptxas then serialises every `wgmma`.
        idle = Buffer("idle_barrier", build.shape_of([1]), UINT64, Scope.SHARED)
        self.idle = [idle] if visit.find(launch.body, EndBasicBlock) else []
        self.launch, self.site = launch, Site.of(kernel, launch)
        self.barriers: dict[Channel, Buffer] = {}
        self.arrivals: dict[Channel, list[int]] = {}  # that make a slot full, and that make it empty
        self.paired = {s.channel for s in visit.find(launch.body, Produce) if visit.find(s.body, MulticastCopy)}
        self.by_threads = {s.channel for s in visit.find(launch.body, Produce) if not all(map(is_bulk, s.body))}
        self.releasers = _releasers(launch, self.site, ctx)
        for stmt, site in walk_at(launch.body, self.site):
            if isinstance(stmt, Produce | Release):
                channel = stmt.channel
                shape = build.shape_of([2, channel.stages])
                self.barriers.setdefault(channel, Buffer(f"{channel.name}_barriers", shape, UINT64, Scope.SHARED))
                counts = self.arrivals.setdefault(channel, [0, 0])
                if isinstance(stmt, Produce):
                    counts[0] = 1 + 2 * site.group.size * (channel in self.by_threads)
                else:
                    counts[1] = site.group.size // self.releasers[channel] * self.sharers(channel)

    def sharers(self, channel: Channel) -> int:
        """The blocks that must be done with a slot before it is filled again."""
        return math.prod(self.launch.cluster) if channel in self.paired else 1

    def lowered(self) -> Launch:
        launch, start = self.launch, -(-self.launch.shared_bytes // SLOT_BYTES) * SLOT_BYTES
        placement, buffers = dict(launch.placement), [*self.barriers.values(), *self.idle]
        for buffer in buffers:
            placement[buffer], start = start, start + buffer.nbytes
        idle = (isa.BarrierInit(Address(buffer, (build.ZERO,)), build.ONE) for buffer in self.idle)
        inits = (*map(self.initialised, self.barriers), *idle, isa.Fence("barrier_init"))
        # No block may leave while a partner can still arrive at its barriers.
        meeting: Body = (isa.ClusterBarrier("arrive"), isa.ClusterBarrier("wait")) if self.paired else ()
        opening = (*map(Alloc, buffers), If(build.eq(launch.thread, 0), inits), *(meeting or (Sync(),)))
        body = (*opening, *rewrite_at(launch.body, self.site, self.rule), *meeting)
        return attrs.evolve(launch, body=body, placement=launch.placement | placement)

    def initialised(self, channel: Channel) -> Stmt:
        def both(slot: Expr) -> Body:
            places = (Address(self.barriers[channel], (build.const(side), slot)) for side in range(2))
            return tuple(map(isa.BarrierInit, places, map(build.const, self.arrivals[channel])))

        return unrolled("slot", channel.stages, both)

    def rule(self, stmt: Stmt, site: Site) -> Body | None:
        if isinstance(stmt, EndBasicBlock):
            return (isa.BarrierWait(Address(self.idle[0], (build.ZERO,)), build.ONE),)
        if not isinstance(stmt, Handover):
            return None
        channel, size = stmt.channel, self.releasers[stmt.channel]
        slot = build.cast(build.floormod(stmt.ticket, channel.stages), INT32)
        parity = build.cast(build.op("bit_and", build.floordiv(stmt.ticket, channel.stages), 1), INT32)
        full, empty = (Address(self.barriers[channel], (build.const(side), slot)) for side in range(2))
        if isinstance(stmt, Produce):
            wait: Stmt = isa.BarrierWait(empty, build.xor(parity, 1))
            if channel not in self.by_threads and site.group.size > 1:
                wait = If(build.eq(self.launch.thread, site.group.first), (wait,))
            return (wait, *self.filling(stmt, full, site.group))
        if isinstance(stmt, Receive):
            return (isa.BarrierWait(full, parity),)
        rank, sharers = build.floormod(self.launch.thread, size), self.sharers(channel)
        arrive = If(build.lt(rank, sharers), (isa.BarrierArrive(empty, peer=rank if sharers > 1 else None),))
        return (SyncWarp(), arrive) if size == WARP else (arrive,)

    def filling(self, stmt: Produce, full: Address, group: ThreadGroup) -> Iterator[Stmt]:
        """Each thread arrives twice for its own loads: for those it made at once, and for those still under way."""
        bulk = [load for load in stmt.body if isinstance(load, Copy) and is_bulk(load)]
        nbytes = sum(math.prod(load.dst.dims) * load.dst.buffer.dtype.bytes for load in bulk)
        yield If(build.eq(self.launch.thread, group.first), (isa.BarrierArrive(full, build.const(nbytes)),))
        yield from (BulkLoad(load, full, isinstance(load, MulticastCopy), False, loc=load.loc) for load in bulk)
        yield from (Async("load", (load,), loc=load.loc) for load in stmt.body if not is_bulk(load))
        if stmt.channel in self.by_threads:
            yield from (isa.BarrierArriveAfterLoads(full), isa.BarrierArrive(full))
