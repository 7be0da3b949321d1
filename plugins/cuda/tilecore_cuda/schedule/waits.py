"""Where to wait for each `wgmma`: ahead of the first statement that needs its result or the memory that it reads."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence

import attrs

from tilecore.analysis import Aliases, Footprint, Site, walk_at
from tilecore.context import PassContext
from tilecore.ir import Async, Body, Commit, Gemm, Kernel, Launch, Produce, Receive, Release, Stmt, Wait, visit
from tilecore_cuda.analysis.wgmma import why_not_wgmma


@attrs.define
class InFlight:
    """A GEMM that has been issued, and the slots to give back once it has ended."""

    gemm: Gemm
    releases: list[Release] = attrs.Factory(list)


class Waits:
    """The GEMMs of a launch that can run asynchronously, and what depends on them."""

    def __init__(self, kernel: Kernel, launch: Launch, ctx: PassContext) -> None:
        self.aliases = Aliases(kernel, launch)
        gemms = [(s, site) for s, site in walk_at(launch.body, Site.of(kernel, launch)) if isinstance(s, Gemm)]
        slow = {gemm.c.buffer for gemm, site in gemms if why_not_wgmma(gemm, launch, site.facts, ctx)}
        by_hand = any(stmt.queue == "mma" for stmt in visit.walk(launch.body) if isinstance(stmt, Async | Wait))
        self.accumulators = set() if by_hand else {gemm.c.buffer for gemm, _ in gemms} - slow
        #: The buffers that each channel carries, in the order in which the producer fills the channels.
        self.carried = {stmt.channel: Footprint.of(stmt.body).written for stmt in visit.find(launch.body, Produce)}

    def is_asynchronous(self, stmt: Stmt) -> bool:
        return isinstance(stmt, Gemm) and stmt.c.buffer in self.accumulators

    def footprint(self, stmt: Stmt) -> Footprint:
        """Receiving a slot, and releasing it, count as writes to the buffers that its channel carries."""
        own = Footprint.of(stmt)
        if isinstance(stmt, Receive | Release):
            return own._replace(written=self.carried[stmt.channel], orders_memory=False)
        return own

    def commute_across_iterations(self, work: Body, first: Iterable[Stmt], second: Iterable[Stmt]) -> bool:
        """Whether code of one iteration of `work` may change places with code of the next.

        That has other names, and other slots of the rings that `work` receives from. Any other buffer is the same.
        """
        in_rings = frozenset().union(*(self.carried[stmt.channel] for stmt in work if isinstance(stmt, Receive)))

        def outside_rings(stmt: Stmt) -> Footprint:
            own = self.footprint(stmt)
            return own._replace(read=own.read - in_rings, written=own.written - in_rings, bound=frozenset())

        later = [*map(outside_rings, second)]
        return all(self.aliases.commute(a, b) for a in map(outside_rings, first) for b in later)

    def must_end_before(self, gemm: Gemm, stmt: Stmt) -> bool:
        """Whether a GEMM that is in flight must end before a statement runs."""
        if isinstance(stmt, Gemm) and self.is_asynchronous(stmt):  # the hardware orders those on one accumulator
            chains = gemm.c == stmt.c and gemm.a.buffer is not stmt.c.buffer
            return not chains and self.aliases.share_data(gemm, stmt)
        if isinstance(stmt, Receive):
            return False
        uses = self.footprint(stmt)._replace(bound=frozenset())  # the GEMM has read its names already
        return uses.serializes_mma or bool(visit.find(stmt, Gemm)) or not self.aliases.commute(gemm, uses)

    def placed(self, body: Body, nested: Callable[[Stmt], Body]) -> Body:
        """The body with every wait as late as it can be. `nested` rewrites each statement that has GEMMs within it."""
        code, in_flight = self.sink_waits(body, nested)
        return (*code, *_finish(in_flight, len(in_flight)))

    def sink_waits(self, body: Body, nested: Callable[[Stmt], Body]) -> tuple[list[Stmt], list[InFlight]]:
        """As `placed`, but the GEMMs that nothing in the body waits for are left in flight, and returned."""
        code: list[Stmt] = []
        in_flight: list[InFlight] = []
        receipts = collections.Counter(stmt.channel for stmt in visit.find(body, Receive))
        for stmt in body:
            needed = max(
                (at + 1 for at, old in enumerate(in_flight) if self.must_end_before(old.gemm, stmt)), default=0
            )
            if isinstance(stmt, Release) and needed and receipts[stmt.channel] == 1:
                in_flight[needed - 1].releases.append(stmt)
                continue
            code += _finish(in_flight, needed)
            if isinstance(stmt, Gemm) and self.is_asynchronous(stmt):
                code += Async("mma", (stmt,), loc=stmt.loc), Commit("mma", loc=stmt.loc)
                in_flight.append(InFlight(stmt))
            else:
                code += nested(stmt) if any(map(self.is_asynchronous, visit.walk(stmt))) else (stmt,)
        return code, in_flight


def _finish(in_flight: list[InFlight], count: int) -> Body:
    """Wait for the oldest GEMMs, release their slots, and take them off the list."""
    done = in_flight[:count]
    del in_flight[:count]
    if not done:
        return ()
    return (wait_for([each.gemm for each in done], len(in_flight)), *(r for each in done for r in each.releases))


def wait_for(gemms: Sequence[Gemm], pending: int) -> Wait:
    """The wait that ends some GEMMs, and leaves `pending` later ones in flight."""
    read = dict.fromkeys(tile.buffer.root for gemm in gemms for tile in (gemm.a, gemm.b))
    return Wait("mma", pending, tuple(read), tuple(dict.fromkeys(gemm.c.buffer for gemm in gemms)), loc=gemms[-1].loc)
