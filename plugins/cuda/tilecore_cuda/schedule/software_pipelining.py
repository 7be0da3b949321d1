"""Software pipelining of a loop that alternates between tensor cores and vector work, as attention does.

The dependence graph of the body is cut into three stages. *Early* is the GEMMs that wait for no vector work, with all
that they need. *Late* is the last run of GEMMs, with all that needs them. The late stage is delayed by one iteration,
so that it runs under the next one's vector work:

    for k in range(n):              early(0); middle(0)
        early(k)                    for k in range(n - 1):
        middle(k)            ->         start early(k + 1); start late(k)
        late(k)                         wait early; what of middle(k + 1) it can; wait late; the rest of it
                                    late(n - 1)

In ping-pong, warpgroups take turns to start those GEMMs, so that one's vector work falls under another's GEMMs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import attrs

from tilecore.analysis import Footprint, ThreadGroup
from tilecore.ir import (
    Async,
    Body,
    Buffer,
    Commit,
    Expr,
    For,
    Gemm,
    Handover,
    If,
    Parallel,
    Receive,
    Release,
    Scope,
    Shuffle,
    Stmt,
    Sync,
    Var,
    Wait,
    build,
    visit,
)
from tilecore_cuda import isa
from tilecore_cuda.chip import WARPGROUP
from tilecore_cuda.nodes import AwaitTurn, EndBasicBlock, PassTurn
from tilecore_cuda.schedule.iterations import GemmLoop, Leftover
from tilecore_cuda.schedule.waits import Waits
from tilecore_passes.analysis.dependence_graph import DependenceGraph
from tilecore_passes.remarks import Declined

#: The graph has an edge for each pair of statements, so a longer body is left as it is.
_MOST_STATEMENTS = 256
_FIRST_TURN_BARRIER = 1
#: Ping-pong pays where GEMMs outlast vector work: from this many multiplications for each element that it works on.
_LEAST_WORK_FOR_PING_PONG = 192


class Stages(NamedTuple):
    """A loop's work, in an order that keeps every dependence."""

    early: Body
    #: The middle stage: what need not wait for the late stage of the iteration before, and then what must.
    free: Body
    held: Body
    #: The late stage: up to its last GEMM and the releases that follow that, and then what uses its results.
    late: Body
    tail: Body

    @property
    def delayed(self) -> tuple[Buffer, ...]:
        """The accumulators of the late stage."""
        return tuple(dict.fromkeys(gemm.c.buffer for gemm in visit.find(self.late, Gemm)))


def find_stages(shape: GemmLoop, waits: Waits) -> Stages | Declined | None:
    """Cut a loop's work into stages. None if no vector work lies between its GEMMs."""
    work = shape.work
    gemms = [at for at, stmt in enumerate(work) if waits.is_asynchronous(stmt)]
    vector = {at for at, stmt in enumerate(work) if at not in gemms and not isinstance(stmt, Handover)}
    if len(gemms) < 2 or len(work) > _MOST_STATEMENTS:
        return None
    graph = DependenceGraph([*map(waits.footprint, work)], waits.aliases)
    dependent = graph.with_descendants(vector & graph.with_descendants(gemms))
    last_run = [at for at in gemms if at in dependent and vector.isdisjoint(range(at, gemms[-1]))]
    if not last_run:
        return None
    late = graph.with_descendants(last_run)
    late |= {at for at, stmt in enumerate(work) if isinstance(stmt, Receive) and graph.successors(at) <= late}

    def code(nodes: Iterable[int]) -> Body:
        return tuple(work[at] for at in sorted(nodes))

    early: set[int] = set()
    for at in (at for at in gemms if at not in dependent):
        if waits.commute_across_iterations(work, code(late), code(needed := graph.with_ancestors([at]))):
            early |= needed
    if not early or not waits.commute_across_iterations(work, code(late), shape.others):
        return Declined("its first GEMM must wait for the last of the iteration before", "give each its own tiles")
    early |= {at for at, stmt in enumerate(work) if isinstance(stmt, Release) and graph.predecessors[at] <= early}
    if why := _why_rings_stall(work, code(late), waits):
        return why
    end = next(at for at in itertools.count(gemms[-1] + 1) if at == len(work) or not isinstance(work[at], Release))
    free, held = _split_middle(work, code({*range(len(work))} - early - late), code(late), waits)
    if not any(isinstance(stmt, Parallel) for stmt in free):
        return Declined("all of its vector work needs the last GEMM's tiles", "give that work tiles of its own")
    return Stages(code(early), free, held, code(at for at in late if at < end), code(at for at in late if at >= end))


def _why_rings_stall(work: Body, late: Body, waits: Waits) -> Declined | None:
    """The late stage keeps its slots while the next iteration receives its own, and the producer must get that far."""
    receipts = [stmt.channel for stmt in visit.find(work, Receive)]
    if not receipts:
        return Declined("no producer loads its tiles", "see the note of `specialize-warps`")
    if len(set(receipts)) < len(receipts) or any(
        visit.find(inner, Handover) for s in work for inner in visit.bodies(s)
    ):
        return Declined("a buffer is loaded twice, or under a condition", "give each load its own buffer, in the loop")
    kept = {stmt.channel for stmt in late if isinstance(stmt, Release)}
    sooner = {stmt.channel for stmt in work if isinstance(stmt, Receive) and stmt not in late}
    order = list(waits.carried)
    for channel in kept:
        # A ring that both ends of the body use must hold two iterations at once, and still have a slot to load ahead.
        least = 3 if channel in sooner else 2 if sooner.intersection(order[order.index(channel) :]) else 1
        if channel.stages < least:
            return Declined(f"`{channel.name}` has too few stages", f"ask for {least}, with tiles that leave room")
    return None


def _split_middle(work: Body, middle: Body, late: Body, waits: Waits) -> tuple[Body, Body]:
    """List scheduling: first whatever can run while the late stage of the iteration before is in flight."""
    free: list[Stmt] = []
    held: list[Stmt] = []
    for stmt in middle:
        uses = waits.footprint(stmt)
        is_free = not uses.serializes_mma and waits.commute_across_iterations(work, late, [stmt])
        is_free = is_free and all(waits.aliases.commute(waits.footprint(other), uses) for other in held)
        (free if is_free and not (held and isinstance(stmt, Handover)) else held).append(stmt)
    return tuple(free), tuple(held)


def suits_ping_pong(stages: Stages, loop: For, group: ThreadGroup) -> bool:
    """Whether several warpgroups share heavy GEMMs, and no barrier will hold them in step."""
    work = sum(math.prod(gemm.mnk) for gemm in visit.find(loop, Gemm))
    is_heavy = work >= _LEAST_WORK_FOR_PING_PONG * math.prod(visit.find(stages.early, Gemm)[-1].c.dims)
    uses = Footprint.of(loop)
    waits_for_others = uses.writes(Scope.SHARED, Scope.GLOBAL) or bool(visit.find(loop, Sync))
    return group.size > WARPGROUP and group.size % WARPGROUP == 0 and is_heavy and not waits_for_others


def pipelined(shape: GemmLoop, stages: Stages, place_waits: Callable[[Body], Body], turns: PingPong | None) -> Body:
    """The loop with its late stage delayed by one iteration."""
    loop, left = shape.loop, Leftover(shape, (*stages.late, *stages.tail))
    own = (*stages.early, *stages.free, *stages.held, *left.record())

    def iteration(number: Expr) -> Body:
        return visit.substitute(visit.duplicate(own), {loop.var: number})

    following, previous = (
        iteration(build.add(loop.var, 1) if left.is_counted else loop.var),
        left.of_iteration(loop.var),
    )
    early, free, late = len(stages.early), len(stages.early) + len(stages.free), len(previous) - len(stages.tail)
    steady = place_waits(
        (*following[:early], *previous[:late], *following[early:free], *previous[late:], *following[free:])
    )
    steady = _with_late_wait(steady, visit.find(stages.early, Gemm))
    steady = turns.taken_in(steady) if turns else steady
    opening, closing = turns.around() if turns else ((), ())
    last = build.cast(build.sub(loop.extent, 1), loop.var.dtype)
    epilogue = place_waits(left.of_iteration(last))
    if left.is_counted:
        prologue = place_waits(iteration(build.const(0, loop.var.dtype)))
        whole = (*prologue, *opening, attrs.evolve(loop, extent=last, body=steady), *closing, *epilogue)
        return (*left.declarations(), If(left.exists(loop.extent), whole))
    has_begun = left.exists(loop.extent)
    guarded = shape.doing([If(has_begun, steady, place_waits(iteration(loop.var)))])
    return (*left.declarations(), *opening, guarded, *closing, If(has_begun, epilogue))


@attrs.frozen
class PingPong:
    """Each warpgroup of `group` waits at its own numbered barrier, where the one before it arrives."""

    thread: Var
    group: ThreadGroup

    def _statements(self) -> tuple[Expr, Stmt, Stmt]:
        count, number = (
            self.group.size // WARPGROUP,
            build.floordiv(build.sub(self.thread, self.group.first), WARPGROUP),
        )
        own, following = (build.add(build.floormod(build.add(number, x), count), _FIRST_TURN_BARRIER) for x in (0, 1))
        return number, AwaitTurn(own, 2 * WARPGROUP), PassTurn(following, 2 * WARPGROUP)

    def around(self) -> tuple[Body, Body]:
        """Before the loop the last warpgroup passes the turn to the first, and after it the first takes it back."""
        number, wait, pass_on = self._statements()
        return (If(build.eq(number, self.group.size // WARPGROUP - 1), (pass_on,)),), (
            If(build.eq(number, 0), (wait,)),
        )

    def taken_in(self, body: Body) -> Body:
        """The body, holding the turn from its first GEMM to the last that it issues before it waits."""
        _, wait, pass_on = self._statements()
        start = next(at for at, stmt in enumerate(body) if isinstance(stmt, Async))
        first_wait = next(at for at in range(start, len(body)) if isinstance(body[at], Wait))
        stop = max(at for at in range(start, first_wait) if isinstance(body[at], Commit)) + 1
        return (*body[:start], wait, *body[start:stop], pass_on, *body[stop:])


def _with_late_wait(body: Body, first: list[Gemm]) -> Body:
    """ptxas moves a wait up to the start of its basic block, so end one between the body's two waits.

    After the first reduction is the best place measured. The work that remains then mixes with what follows the wait.
    """
    waits = [at for at, stmt in enumerate(body) if isinstance(stmt, Wait)]
    cut = next((at + 1 for at in range(waits[0], waits[-1]) if visit.find(body[at], Shuffle)), None)
    pins = map(isa.PinRegisters, dict.fromkeys(gemm.c.buffer for gemm in first))
    return body if cut is None or len(waits) != 2 else (*body[:cut], *pins, EndBasicBlock(), *body[cut:])
