"""Keep the tensor cores busy: start each `wgmma` early, and wait for it late.

A loop whose last product does not feed its first is *rotated*, so that both are under way during its vector work:

    for k in range(n):              first(0); vector(0)
        first(k)                    for k in range(n - 1):
        vector(k)            ->         start first(k + 1); start last(k)
        last(k)                         wait first; most of vector(k + 1); wait last; the rest of it
                                    last(n - 1)

Warpgroups take turns to start those products, so that one's vector work falls under another's products.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Assume,
    Async,
    Atomic,
    Body,
    Buffer,
    Channel,
    Commit,
    Copy,
    Expr,
    For,
    Gemm,
    Handover,
    If,
    Kernel,
    Launch,
    Let,
    Note,
    Parallel,
    Produce,
    Receive,
    Release,
    Scope,
    Shuffle,
    Stmt,
    Store,
    Sync,
    Wait,
    build,
    visit,
)
from tilecore_cuda import isa
from tilecore_cuda.chip import WARPGROUP, uses_wgmma
from tilecore_cuda.options import NO_OVERLAP, NO_TURNS
from tilecore_cuda.passes.products import why_not_wgmma
from tilecore_cuda.passes.registers import consumer_share, registers_needed
from tilecore_passes.uniformity import leaves_loop
from tilecore_passes.walking import Site, Team, Uses, walk_at

#: What may stand between a product and its wait. Anything else would make ptxas run the products one by one.
_HARMLESS = (Alloc, Copy, For, If, Let, Parallel, Shuffle, Store, Atomic, Assume)
_FIRST_TURN = 1
#: Turns pay where products outlast vector work: from this many multiplications for each element that it works on.
_LEAST_WORK_FOR_TURNS = 192


@attrs.frozen
class OverlapProducts:
    """Wait for each `wgmma` only where its result, or the memory that it reads, is needed."""

    name = "overlap-products"
    phase = Phase.SCHEDULE
    after = ("specialize-warps", "pipeline-loads", "lower-reductions")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        if ctx[NO_OVERLAP] or not uses_wgmma(ctx):
            return kernel
        notes: list[Note] = []
        return visit.map_launch_bodies(kernel, lambda launch: _Scheduler(kernel, launch, ctx, notes).run()).noting(
            notes
        )


def _commute(first: Sequence[Stmt], second: Sequence[Stmt]) -> bool:
    """Whether two pieces of one body may change places."""
    names = {var for stmt in first for var in visit.bound(stmt)}
    a, b = Uses.of(first), Uses.of(second)
    declares = any(
        alloc.buffer in uses.touched for uses, x in ((a, second), (b, first)) for alloc in visit.find(x, Alloc)
    )
    return names.isdisjoint(visit.free_vars(second)) and not a.conflicts(b) and not declares


@attrs.define
class _Group:
    """A product that is under way, and the slots to give back once it is over."""

    gemm: Gemm
    releases: list[Release] = attrs.Factory(list)


def _chains(earlier: Gemm, later: Gemm) -> bool:
    """Whether a product may start while another is under way. The hardware orders those on one accumulator."""
    a, b = Uses.of(earlier), Uses.of(later)
    return not a.conflicts(b) or (earlier.c == later.c and earlier.a.buffer is not later.c.buffer)


class _Scheduler:
    def __init__(self, kernel: Kernel, launch: Launch, ctx: PassContext, notes: list[Note]) -> None:
        self.launch, self.ctx, self.notes = launch, ctx, notes
        sites = walk_at(launch.body, Site.of(kernel, launch))
        gemms = [(stmt, site) for stmt, site in sites if isinstance(stmt, Gemm)]
        slow = {gemm.c.buffer for gemm, site in gemms if why_not_wgmma(gemm, launch, site.facts, ctx)}
        self.accumulators = {gemm.c.buffer for gemm, _ in gemms} - slow
        self.carried: dict[Channel, frozenset[Buffer | None]] = {
            stmt.channel: Uses.of(stmt.body).written for stmt in visit.find(launch.body, Produce)
        }

    def run(self) -> Body:
        by_hand = any(stmt.queue == "mma" for stmt in visit.walk(self.launch.body) if isinstance(stmt, Async | Wait))
        if by_hand or not self.accumulators:
            return self.launch.body
        return self.scheduled(self.launch.body, Team(0, self.launch.threads))

    def note(self, message: str, stmt: Stmt) -> None:
        self.notes.append(Note(OverlapProducts.name, message, stmt.loc))

    def is_fast(self, stmt: Stmt) -> bool:
        return isinstance(stmt, Gemm) and stmt.c.buffer in self.accumulators

    def scheduled(self, body: Body, team: Team) -> Body:
        code, pending = self.sunk(body, team)
        return (*code, *self.finish(pending, len(pending)))

    def sunk(self, body: Body, team: Team) -> tuple[list[Stmt], list[_Group]]:
        """The body with late waits, and the products that are still under way at its end."""
        code: list[Stmt] = []
        pending: list[_Group] = []
        rounds = collections.Counter(stmt.channel for stmt in visit.find(body, Receive))
        for stmt in body:
            holders = self.holders(stmt, pending)
            if isinstance(stmt, Release) and holders and rounds[stmt.channel] == 1:
                pending[holders - 1].releases.append(stmt)
                continue
            code += self.finish(pending, holders)
            if self.is_fast(stmt):
                assert isinstance(stmt, Gemm)
                code += Async("mma", (stmt,), loc=stmt.loc), Commit("mma", loc=stmt.loc)
                pending.append(_Group(stmt))
            elif any(map(self.is_fast, visit.walk(stmt))):
                whole = (self.lagged(stmt, team) or self.rotated(stmt, team)) if isinstance(stmt, For) else None
                inside = team.inside(stmt)
                code += whole or [visit.map_bodies(stmt, lambda inner: self.scheduled(inner, inside))]  # noqa: B023
            else:
                code.append(stmt)
        return code, pending

    def holders(self, stmt: Stmt, pending: list[_Group]) -> int:
        """How many of the products under way, oldest first, must end before a statement."""
        if not pending:
            return 0
        if isinstance(stmt, Release):
            holds = [not self.carried[stmt.channel].isdisjoint(Uses.of(group.gemm).read) for group in pending]
        elif isinstance(stmt, Gemm) and self.is_fast(stmt):
            holds = [not _chains(group.gemm, stmt) for group in pending]
        elif isinstance(stmt, Receive) or all(isinstance(each, _HARMLESS) for each in visit.walk(stmt)):
            holds = [not _commute([group.gemm], [stmt]) for group in pending]
        else:
            return len(pending)
        return max((at + 1 for at, held in enumerate(holds) if held), default=0)

    @staticmethod
    def finish(pending: list[_Group], count: int) -> Body:
        """Wait for the oldest products, and take them off the list."""
        done = pending[:count]
        del pending[:count]
        if not done:
            return ()
        return (_wait([group.gemm for group in done], len(pending)), *(r for group in done for r in group.releases))

    def lagged(self, loop: For, team: Team) -> Body | None:
        """A loop of nothing but products waits, on each trip, only for those of the trip before."""
        gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm) and self.is_fast(stmt)]
        handovers = [stmt for stmt in loop.body if isinstance(stmt, Handover)]
        others = [stmt for stmt in loop.body if not isinstance(stmt, Handover) and not self.is_fast(stmt)]
        if not loop.extent.pure or not all(isinstance(stmt, Let) and _commute(gemms, [stmt]) for stmt in others):
            return None
        releases = [stmt for stmt in handovers if isinstance(stmt, Release)]
        if not all(_chains(a, b) for a in gemms for b in gemms) or len({r.channel for r in releases}) < len(releases):
            return None
        if any(stmt.channel.stages < 2 or loop.var not in stmt.ticket.free for stmt in handovers):
            return None

        def released(trips: Expr) -> Stmt:
            return If(build.lt(0, trips), visit.substitute(tuple(releases), {loop.var: build.sub(trips, 1)}))

        self.note("each trip's products start before those of the trip before have ended", loop)
        started, _ = self.sunk(tuple(stmt for stmt in loop.body if not isinstance(stmt, Release)), team)
        body = (*started, Wait("mma", len(gemms)), released(loop.var))
        return visit.as_body(
            (attrs.evolve(loop, body=body), _wait(gemms, 0), released(build.cast(loop.extent, loop.var.dtype))), loop
        )

    def rotated(self, loop: For, team: Team) -> Body | None:
        parts = self.parts(loop)
        if parts is None or registers_needed(self.launch) > consumer_share(team.size, 1):
            return None
        first, vector, last = parts

        def at(code: Sequence[Stmt], trip: Expr) -> Body:
            return visit.substitute(visit.duplicate(tuple(code)), {loop.var: trip})

        shifted, trips = (
            at([*first, *vector], build.add(loop.var, 1)),
            build.cast(build.sub(loop.extent, 1), loop.var.dtype),
        )
        body = self.scheduled((*shifted[: len(first)], *last, *shifted[len(first) :]), team)
        body = _with_late_wait(body, visit.find(last, Receive)[:1], visit.find(first, Gemm))
        steady: Body = (attrs.evolve(loop, extent=trips, body=body),)
        self.note("the last product of each trip runs under the vector work of the next", loop)
        shared = any(root is None or root.scope in (Scope.SHARED, Scope.GLOBAL) for root in Uses.of(loop).written)
        work = sum(math.prod(gemm.mnk) for gemm in visit.find(loop, Gemm))
        is_heavy = work >= _LEAST_WORK_FOR_TURNS * math.prod(visit.find(first, Gemm)[-1].c.dims)
        if team.size > WARPGROUP and is_heavy and not shared and not self.ctx[NO_TURNS]:
            self.note("warpgroups take turns to start their products", loop)
            steady = self.in_turns(attrs.evolve(loop, extent=trips, body=body), team)
        opening, closing = at([*first, *vector], build.const(0, loop.var.dtype)), at(last, trips)
        whole = (*self.scheduled(opening, team), *steady, *self.scheduled(closing, team))
        return visit.as_body(If(build.lt(0, loop.extent), whole), loop)

    def parts(self, loop: For) -> tuple[list[Stmt], list[Stmt], list[Stmt]] | None:
        """The body as what leads up to its last product but one, what follows that, and its last product."""
        body = list(loop.body)
        products = [at for at, stmt in enumerate(body) if self.is_fast(stmt)]
        if len(products) < 2 or not loop.extent.pure or leaves_loop(loop.body) or not visit.find(body, Receive):
            return None
        start, end, split = products[-1], products[-1] + 1, products[-2] + 1
        while isinstance(body[start - 1], Receive):
            start -= 1
        while end < len(body) and isinstance(body[end], Release):
            end += 1
        while isinstance(body[split], Release):
            split += 1
        first, vector, last = body[:split], body[split:start] + body[end:], body[start:end]
        plain = (*_HARMLESS, Receive, Release, Gemm)
        if not vector or not all(isinstance(stmt, plain) for stmt in visit.walk(body)) or visit.find(vector, Gemm):
            return None
        if visit.free_vars(last) & {var for stmt in body for var in visit.bound(stmt)}:
            return None
        if not _commute(last, first) or not _commute(last, body[end:]) or visit.find(body[end:], Handover):
            return None
        # A ring that both ends of the body use must hold two trips at once, and still have a slot to load ahead.
        early, late = ({stmt.channel for stmt in visit.find(code, Handover)} for code in (first + vector, last))
        if any(channel.stages < 3 for channel in early & late):
            return None
        soon: list[Stmt] = []
        held: list[Stmt] = []
        for stmt in vector:
            is_free = _commute([*last, *held], [stmt]) and not (held and isinstance(stmt, Handover))
            (soon if is_free else held).append(stmt)
        return (first, soon + held, last) if any(isinstance(stmt, Parallel) for stmt in soon) else None

    def in_turns(self, loop: For, team: Team) -> Body:
        """Each warpgroup waits at its own numbered barrier, where the one before it arrives."""
        count, group = team.size // WARPGROUP, build.floordiv(build.sub(self.launch.thread, team.first), WARPGROUP)
        own, following = (build.add(build.floormod(build.add(group, step), count), _FIRST_TURN) for step in (0, 1))
        wait, pass_on = Sync(own, 2 * WARPGROUP), isa.NamedArrive(following, 2 * WARPGROUP)
        body = list(loop.body)
        body.insert(max(at for at, stmt in enumerate(body) if isinstance(stmt, Commit)) + 1, pass_on)
        body.insert(min(at for at, stmt in enumerate(body) if isinstance(stmt, Async)), wait)
        return (
            If(build.eq(group, count - 1), (pass_on,)),
            attrs.evolve(loop, body=tuple(body)),
            If(build.eq(group, 0), (wait,)),
        )


def _wait(gemms: list[Gemm], pending: int) -> Wait:
    read = dict.fromkeys(tile.buffer.root for gemm in gemms for tile in (gemm.a, gemm.b))
    return Wait("mma", pending, tuple(read), tuple(dict.fromkeys(gemm.c.buffer for gemm in gemms)), loc=gemms[-1].loc)


def _with_late_wait(body: Body, received: list[Receive], first: list[Gemm]) -> Body:
    """ptxas moves a wait up to the start of its basic block. Looking again at a full slot starts a new block.

    After the first reduction is the best place measured. The work that remains then mixes with what follows the wait.
    """
    waits = [at for at, stmt in enumerate(body) if isinstance(stmt, Wait)]
    cut = next((at + 1 for at in range(waits[0], waits[-1]) if visit.find(body[at], Shuffle)), None)
    pins = map(isa.PinRegisters, dict.fromkeys(gemm.c.buffer for gemm in first))
    return body if cut is None or len(waits) != 2 else (*body[:cut], *pins, *received, *body[cut:])
