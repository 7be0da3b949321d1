"""Warp specialisation. A producer is one more warpgroup, which runs a block's loads ahead of their uses.

    for k in pipelined(n):           producer: for k in range(n): produce(ring, k): copy(A[k], a[k % S])
        copy(A[k], a)          ->    the rest: for k in range(n): receive(ring, k)
        gemm(a, b, c)                                             gemm(a[k % S], b, c)
                                                                  release(ring, k)

Each role counts a channel's uses for itself, so loads may stand under conditions and in any nest of loops.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs

from tilecore.analysis import Path, Site, ThreadGroup, leaves_loop, rewrite_bodies, walk_at
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Body,
    Buffer,
    Channel,
    Copy,
    Decision,
    Expr,
    For,
    Handover,
    Kernel,
    Launch,
    Let,
    Load,
    LoopKind,
    Note,
    Produce,
    Receive,
    Release,
    Scope,
    Stmt,
    Store,
    Threads,
    Var,
    build,
    int_of,
    static,
    visit,
)
from tilecore.ir.dtypes import INT32, UINT32
from tilecore.ir.simplify import Facts
from tilecore_cuda.analysis.costs import only_multiplies
from tilecore_cuda.analysis.registers import blocks_by_registers, blocks_for_each_multiprocessor
from tilecore_cuda.chip import SLOT_BYTES, WARPGROUP, chip, uses_wgmma
from tilecore_cuda.nodes import with_parts_combined
from tilecore_cuda.options import NO_MORE_STAGES
from tilecore_cuda.schedule.producer import Feed, LoadPlan, plan_loads
from tilecore_passes.analysis.addresses import VECTOR_BITS
from tilecore_passes.analysis.dead_code import without_dead_code
from tilecore_passes.analysis.prefetch import Span
from tilecore_passes.analysis.shared_memory import bytes_needed
from tilecore_passes.analysis.slicing import Slice
from tilecore_passes.layouts.construction import coalesced
from tilecore_passes.remarks import Declined
from tilecore_passes.rewriting.multibuffering import in_slot, versions

_MOST_STAGES = 8


@attrs.frozen
class Ring(Decision):
    """A producer loads these buffers together, into a ring of `stages` slots. The program `asked` for that many."""

    buffers: tuple[Buffer, ...]
    stages: int
    asked: int

    def __str__(self) -> str:
        names = ", ".join(f"`{root.name}`" for root in self.buffers)
        short = f", which is all that shared memory has room for of {self.asked}" if self.stages < self.asked else ""
        short = f", where the program asks for {self.asked}" if self.stages > self.asked > 0 else short
        stages = f"{self.stages} stages" if self.stages > 1 else "1 stage"
        return f"{names}: loaded by a producer warpgroup, in {stages}{short}"


@attrs.frozen
class SpecializeWarps:
    """Give the loads that feed GEMMs to a producer, which hands them over through rings of shared buffers."""

    name = "specialize-warps"
    phase = Phase.SCHEDULE
    # These take the whole block for one role.
    after = ("stage-outputs", "pair-blocks", "persist-blocks")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        return visit.map_launches(kernel, lambda launch: with_producer(kernel, launch, ctx, notes)).noting(notes)


def plan_rings(kernel: Kernel, launch: Launch, ctx: PassContext) -> tuple[list[Ring], Launch] | None:
    """The deepest rings that shared memory has room for, and the launch that has them."""
    plan = plan_loads(kernel, launch, ctx)
    return _first_that_fits(launch, plan, _choices(plan, launch, ctx), ctx) if isinstance(plan, LoadPlan) else None


def with_producer(kernel: Kernel, launch: Launch, ctx: PassContext, notes: list[Note]) -> Launch:
    """The launch with the planned rings. Where other passes have since taken their room, they get fewer slots."""
    planned = {root: ring.stages for ring in launch.schedule.find(Ring) for root in ring.buffers}
    plan = plan_loads(kernel, launch, ctx) if planned else None
    if isinstance(plan, LoadPlan):
        stages = {feed: planned.get(feed.roots[0], max(feed.stages, 1)) for feed in plan.feeds}
        if found := _first_that_fits(launch, plan, _or_fewer(stages), ctx):
            notes += [Note(SpecializeWarps.name, str(ring), ring.loc) for ring in found[0]]
            for span in filter(plan.by_threads.__contains__, plan.spans):
                why = Declined(plan.by_threads[span], "copy whole tiles whose rows are a multiple of 16 bytes")
                notes.append(why.note(SpecializeWarps.name, f"`{span.root.name}` is loaded without TMA", span.load.loc))
            return found[1]
        plan = Declined("there is too little shared memory", "use smaller tiles")
    notes += [plan.note(SpecializeWarps.name, "no producer warps", launch.loc)] if plan else []
    return launch


def _first_that_fits(
    launch: Launch, plan: LoadPlan, choices: Iterable[dict[Feed, int]], ctx: PassContext
) -> tuple[list[Ring], Launch] | None:
    for stages in choices:
        result = _Roles(launch, plan, stages).launch()
        room = chip(ctx).shared_bytes - SLOT_BYTES * (1 + sum(stages.values()))
        if bytes_needed(with_parts_combined(result), ctx, room) <= room:
            return [Ring(tuple(f.roots), n, f.stages, loc=f.rounds[0][0].load.loc) for f, n in stages.items()], result
    return None


def _or_fewer(stages: dict[Feed, int]) -> Iterator[dict[Feed, int]]:
    for limit in range(max(stages.values()), 0, -1):
        yield {feed: min(count, limit) for feed, count in stages.items()}


def _choices(plan: LoadPlan, launch: Launch, ctx: PassContext) -> Iterator[dict[Feed, int]]:
    """The slots of each channel, best first. Rings grow past what is asked while as many blocks still run at once.

    A second slot is worth any cost within a loop, since no load overlaps a GEMM without it. With `mma.sync` it is not
    worth a block, whose warps hide each other's waits. Outside a loop, it lets a persistent grid start the next tile's
    load early.
    """
    asked = {feed: max(feed.stages, 1) for feed in plan.feeds}
    fed, grows = {span.root for span in plan.spans}, not ctx[NO_MORE_STAGES]
    rest = bytes_needed(launch, ctx, 0, lambda root: root not in fed)
    most = min(blocks_by_registers(launch, launch.threads), blocks_for_each_multiprocessor(launch, ctx))

    def blocks(stages: dict[Feed, int]) -> int:
        rings = sum(feed.slot_bytes * count for feed, count in stages.items()) + SLOT_BYTES
        size = rings + rest if launch.resident else max(rings, rest)
        return min(chip(ctx).blocks_that_fit(launch.threads + WARPGROUP, size), most)

    least = {feed: max(count, 2) if feed.stages and grows else count for feed, count in asked.items()}
    if not uses_wgmma(ctx) and blocks(least) < blocks(asked):
        least = asked
    better = [least]
    if launch.resident:
        spare = {feed: count if feed.stages else 2 for feed, count in least.items()}
        better += [spare] if blocks(spare) == blocks(least) > 0 else []
    for depth in range(3, _useful_depth(launch) + 1) if grows else ():
        deeper = {feed: max(count, depth) if feed.stages else count for feed, count in better[-1].items()}
        if deeper != better[-1] and blocks(deeper) == blocks(least) > 0:
            better.append(deeper)
    yield from reversed(better)
    yield from (stages for stages in _or_fewer(least) if stages != least)


def _useful_depth(launch: Launch) -> int:
    """Loops with vector work hide a load within one iteration. Nor can a ring hold more than a block loads."""
    loops = [loop for loop in visit.find(launch.body, For) if loop.stages]
    if not all(map(only_multiplies, loops)):
        return 2
    counts = [None if launch.resident else static(loop.extent) for loop in loops]
    return min(_MOST_STAGES, max(count or _MOST_STAGES for count in counts))


class _Round(NamedTuple):
    """One place where a channel is filled and emptied."""

    channel: Channel
    spans: tuple[Span, ...]
    staged: dict[Buffer, Buffer]
    ticket: Expr


class _Roles:
    def __init__(self, launch: Launch, plan: LoadPlan, stages: dict[Feed, int]) -> None:
        self.old, self.plan = launch, plan
        self.producer = ThreadGroup(launch.threads, WARPGROUP if plan.by_threads.keys() & {*plan.spans} else 1)
        self.rounds: dict[Path, list[_Round]] = collections.defaultdict(list)
        self.staged: dict[Buffer, Buffer] = {}
        self.counters: dict[object, Buffer] = {}
        #: The code that counts tickets, by the position that it goes ahead of.
        self.counting: dict[tuple[Path, int], list[Stmt]] = collections.defaultdict(list)
        self.firsts: dict[tuple[Buffer, Path, int], Var] = {}
        for feed, count in stages.items():
            channel = Channel("_".join(root.name for root in feed.roots), count)
            staged = {k: v for root in feed.roots for k, v in versions(root, count, launch.body).items()}
            self.staged |= staged if count > 1 else {}
            for spans, ticket in zip(feed.rounds, self.tickets(feed), strict=True):
                self.rounds[spans[0].path].append(_Round(channel, spans, staged if count > 1 else {}, ticket))

    def tickets(self, feed: Feed) -> Iterator[Expr]:
        """A round that comes once an iteration counts by the loop's variable, so that later passes can shift it."""
        paths = [spans[0].path for spans in feed.rounds]
        loops = [self.loop_of(path) if sum(x[: len(path)] == path for x in paths) == 1 else None for path in paths]
        counter = self.counters.setdefault(
            tuple(paths) if all(loops) else feed, Buffer("uses", (), UINT32, Scope.LOCAL)
        )
        for spans, path, loop in zip(feed.rounds, paths, loops, strict=True):
            if loop is None:
                yield self.counted(counter, path, max(span.at for span in spans), build.ONE)
            else:
                first = self.counted(counter, path[:-2], path[-2], build.maximum(loop.extent, 0))
                yield build.add(first, build.cast(loop.var, UINT32))

    def loop_of(self, path: Path) -> For | None:
        body, stmt = self.old.body, None
        for at, number in zip(path[::2], path[1::2], strict=True):
            stmt = body[at]
            body = visit.bodies(stmt)[number]
        return stmt if isinstance(stmt, For) and stmt.extent.pure and not leaves_loop(body) else None

    def counted(self, counter: Buffer, path: Path, at: int, uses: Expr) -> Var:
        if (counter, path, at) not in self.firsts:
            first = self.firsts[counter, path, at] = Var("ticket", UINT32)
            advance = Store(counter, (), build.add(first, build.cast(uses, UINT32)))
            self.counting[path, at] += Let(first, Load(counter, ())), advance
        return self.firsts[counter, path, at]

    def with_handovers(self, path: Path, body: Body) -> Iterator[Stmt]:
        """A body with the work of both roles."""
        rounds = self.rounds.get(path, [])
        for at, stmt in enumerate(body):
            before, after = list(self.counting.get((path, at), ())), []
            kept = not any(span.at == at for each in rounds for span in each.spans)
            for channel, spans, staged, ticket in rounds:
                slot = build.cast(build.floormod(ticket, channel.stages), INT32)
                first, last = min(span.first for span in spans), max(span.last for span in spans)
                if at == max(span.at for span in spans):
                    loads = (in_slot(load, staged, slot) for span in spans for load in self.by_producer(span))
                    before.append(Produce(channel, ticket, tuple(loads), loc=stmt.loc))
                if at == first:
                    before.append(Receive(channel, ticket))
                if at == last:
                    after.append(Release(channel, ticket))
                stmt = in_slot(stmt, staged, slot) if first <= at <= last else stmt
            yield from visit.as_body((*before, stmt, *after) if kept else (*before, *after), stmt)

    def by_producer(self, span: Span) -> Body:
        load = span.load
        if span not in self.plan.by_threads:
            return self.plan.by_pages.get(span) or (attrs.evolve(load, layout=None),)
        shape = load.dst.dims if isinstance(load, Copy) else tuple(map(int_of, load.extents))
        width = VECTOR_BITS // max(span.root.dtype.bits, 8)
        load = attrs.evolve(load, layout=coalesced(shape, self.producer, max(len(shape) - 1, 0), width))
        return (attrs.evolve(load, bulk=False) if isinstance(load, Copy) else load,)

    def launch(self) -> Launch:
        old, fed = self.old, {span.root for span in self.plan.spans}
        allocs = [
            a
            for a in visit.find(old.body, Alloc)
            if a.buffer.scope is Scope.SHARED and (a.buffer in fed or a in old.body)
        ]
        zeroing = [Store(counter, (), build.const(0, UINT32)) for counter in self.counters.values()]
        both = (*map(Alloc, self.counters.values()), *zeroing, *rewrite_bodies(old.body, self.with_handovers))
        code = Slice(both, [old.thread], self.plan.code.is_stable, with_locals=True)
        placed = walk_at(both, Site(Facts, self.producer))
        produced = {site.position: (stmt,) for stmt, site in placed if isinstance(stmt, Produce)}
        producer = visit.rewrite(visit.duplicate(code.around(produced)), _rolled)
        roots = {
            root: attrs.evolve(root) for root in (b.root for b in visit.buffers(producer)) if root.scope is Scope.LOCAL
        }
        views = {b: attrs.evolve(b, base=roots[b.base]) for b in visit.buffers(producer) if b.base in roots}
        producer = visit.substitute(producer, roots | views)
        if self.producer.size == 1:
            producer = (Threads(*self.producer, producer, producer=True),)

        def consumed(stmt: Stmt) -> visit.Replacement:
            return () if isinstance(stmt, Produce) or (isinstance(stmt, Alloc) and stmt in allocs) else _rolled(stmt)

        body = (
            *visit.substitute(tuple(allocs), self.staged),
            Threads(old.threads, WARPGROUP, producer, producer=True, loc=old.loc),
            Threads(0, old.threads, without_dead_code(visit.rewrite(both, consumed)), loc=old.loc),
        )
        swizzles = old.swizzles | {new: old.swizzles[root] for root, new in self.staged.items() if root in old.swizzles}
        return attrs.evolve(old, threads=old.threads + WARPGROUP, body=body, swizzles=swizzles)


def _rolled(stmt: Stmt) -> Stmt | None:
    """A loop that waits on a channel gains nothing from unrolling, and its stages have been spent."""
    if isinstance(stmt, For) and visit.find(stmt.body, Handover):
        return attrs.evolve(stmt, stages=0, kind=LoopKind.ROLLED if stmt.kind is LoopKind.SERIAL else stmt.kind)
    return None
