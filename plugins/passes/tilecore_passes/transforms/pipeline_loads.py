"""Software pipelining of loads: the same threads start each load some iterations before they use it.

    for s in range(S - 1): async load(s); commit
    for k in range(n):     wait(S - 2); async load(k + S - 1); commit; compute(k)

A load past the last iteration is skipped, but its group is still closed, so the counts hold for any `n`. A loop of
just `S` iterations starts all of its loads ahead.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence

import attrs

from tilecore.analysis import (
    Aliases,
    Footprint,
    Path,
    Uniformity,
    leaves_loop,
    may_return,
    orders_roles,
    rewrite_bodies,
)
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Async,
    Body,
    Buffer,
    Commit,
    Copy,
    Decision,
    Expr,
    For,
    If,
    Kernel,
    Launch,
    Let,
    LoopKind,
    Note,
    Parallel,
    Scope,
    Stmt,
    Threads,
    Var,
    Wait,
    build,
    static,
    visit,
)
from tilecore.ir.dtypes import INT32
from tilecore_passes.analysis.prefetch import Span, find_spans, loaded_buffer
from tilecore_passes.analysis.shared_memory import bytes_needed
from tilecore_passes.analysis.slicing import Slice
from tilecore_passes.options import NO_PIPELINING
from tilecore_passes.remarks import Declined
from tilecore_passes.rewriting.multibuffering import in_slot, versions

__all__ = ["PipelineLoads", "Prefetch", "plan_prefetches", "with_prefetches"]


#: In a loop, loads that are awaited at once are quicker through registers, up to this many bytes a thread.
_BYTES_IN_REGISTERS = 256
_MOST_ADDED_STAGES = 8
#: So short a loop of two stages starts each load before it waits for the last, though that takes a second barrier.
_SHORT_LOOP = 4


_NAME = "pipeline-loads"


@attrs.frozen
class Prefetch(Decision):
    """A loop loads these buffers ahead, into `stages` versions of each."""

    loop: Var
    buffers: tuple[Buffer, ...]
    stages: int

    def __str__(self) -> str:
        names = ", ".join(f"`{root.name}`" for root in self.buffers)
        return f"{names}: loaded asynchronously, in {self.stages} stages"


@attrs.frozen
class PipelineLoads:
    """Start the loads of a pipelined loop some iterations ahead, and wait for other loads only where needed."""

    name = _NAME
    phase = Phase.SCHEDULE

    capacity: int

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        if ctx[NO_PIPELINING]:
            return kernel
        notes: list[Note] = []

        def pipelined(launch: Launch) -> Launch:
            # A backend need not plan a schedule, and a loop may have lost the producer that was planned for it.
            plan = launch.schedule.find(Prefetch) or plan_prefetches(kernel, launch, ctx, self.capacity, notes)
            result = with_prefetches(kernel, launch, plan, notes)
            return attrs.evolve(result, body=_with_late_waits(result.body, launch.threads, Aliases(kernel, result)))

        return visit.map_launches(kernel, pipelined).noting(notes)


def plan_prefetches(
    kernel: Kernel, launch: Launch, ctx: PassContext, capacity: int, notes: list[Note], spare: int = 0
) -> list[Prefetch]:
    """What each pipelined loop loads ahead, with as many of its stages as fit in `capacity` bytes.

    A loop gets more stages than it asks for as long as they take at most `spare` bytes.
    """
    loops = [loop for loop in visit.find(launch.body, For) if loop.stages > 1]
    if not loops or ctx[NO_PIPELINING]:
        return []
    pipeliner = _Pipeliner(kernel, launch, notes)
    spans = ((loop, pipeliner.spans(loop)) for loop in loops)
    wanted = [Prefetch(x.var, tuple(s.root for s in found), x.stages, loc=x.loc) for x, (_, found) in spans if found]
    counts = {loop.var: static(loop.extent) or 0 for loop in loops}

    def deepened(asked: Prefetch) -> Prefetch:
        room = spare // sum(root.nbytes for root in asked.buffers)
        return attrs.evolve(asked, stages=max(asked.stages, min(room, counts[asked.loop], _MOST_ADDED_STAGES)))

    deeper = list(map(deepened, wanted))
    plan: list[Prefetch] = []
    for limit in range(max((each.stages for each in deeper), default=0), 1, -1):
        attempt = [attrs.evolve(each, stages=min(each.stages, limit)) for each in deeper]
        if bytes_needed(with_prefetches(kernel, launch, attempt, []), ctx, capacity) <= capacity:
            plan = attempt
            break
    granted = {each.loop: each.stages for each in plan}
    for asked in wanted:
        if (stages := granted.get(asked.loop, 1)) < asked.stages:
            why = Declined(f"shared memory has room for only {stages} of them", "use smaller tiles")
            notes.append(why.note(_NAME, f"the loop does not get its {asked.stages} stages", asked.loc))
    return plan


def with_prefetches(kernel: Kernel, launch: Launch, plan: Sequence[Prefetch], notes: list[Note]) -> Launch:
    """The launch with each planned loop pipelined, as far as that is still legal."""
    if not plan:
        return launch
    pipeliner, by_loop = _Pipeliner(kernel, launch, notes), {each.loop: each for each in plan}

    def rule(loop: Stmt) -> Body | None:
        if not isinstance(loop, For) or not (decision := by_loop.get(loop.var)):
            return None
        code, spans = pipeliner.spans(loop)
        if not (spans := [span for span in spans if span.root in decision.buffers]):
            return None
        notes.append(Note(_NAME, str(attrs.evolve(decision, buffers=tuple(span.root for span in spans))), loop.loc))
        return pipeliner.pipelined(loop, decision.stages, code, spans)

    body, staged = visit.rewrite(launch.body, rule), pipeliner.staged
    swizzles = {new: launch.swizzles[old] for old, new in staged.items() if old in launch.swizzles}
    return attrs.evolve(launch, body=visit.substitute(body, staged), swizzles=launch.swizzles | swizzles)


class _Pipeliner:
    def __init__(self, kernel: Kernel, launch: Launch, notes: list[Note]) -> None:
        self.launch, self.notes = launch, notes
        self.aliases, self.uniformity = Aliases(kernel, launch), Uniformity.of(launch)
        self.staged: dict[Buffer, Buffer] = {}
        self.users = _count_users(launch.body)

    def spans(self, loop: For) -> tuple[Slice, list[Span]]:
        """The slice of a loop's body that can run ahead, and the loads in it. Notes say why others are left out."""
        code = Slice(loop.body, (), lambda root: not self.aliases.may_write(loop, root), with_locals=False)
        inner = list(visit.walk(loop.body))
        loads = {root: stmt for stmt in inner if (root := loaded_buffer(stmt))}
        is_by_hand = any(isinstance(stmt, Async | Threads) or orders_roles(stmt) for stmt in inner)
        if not loads or is_by_hand or (static(loop.extent) or 2) < 2:
            return code, []
        if leaves_loop(loop.body) or may_return(loop) or self.uniformity.diverges(loop):
            why = Declined("the loop may end early, or differs between threads", "work out its count before it")
            self.notes.append(why.note(_NAME, "loads do not run ahead", loop.loc))
            return code, []
        inside = _count_users(loop.body)
        spans = [own[0] for root, own in find_spans(code).items() if len(own) == 1 and inside[root] == self.users[root]]
        spans = [span for span in spans if self._is_once_an_iteration(span.path, loop.body)]
        why = Declined(
            "its load depends on what the loop computes, or it is also used elsewhere",
            "give the load a buffer of its own, and an address that follows from the loop's counter",
        )
        for root, load in loads.items():
            if all(span.root is not root for span in spans):
                self.notes.append(why.note(_NAME, f"`{root.name}` is not loaded ahead", load.loc))
        return code, spans

    def _is_once_an_iteration(self, path: Path, body: Body) -> bool:
        for at, number in zip(path[::2], path[1::2], strict=True):
            if not isinstance(body[at], If) or self.uniformity.diverges(body[at]):
                return False
            body = visit.bodies(body[at])[number]
        return True

    def pipelined(self, loop: For, stages: int, code: Slice, spans: list[Span]) -> Body:
        staged = {k: v for span in spans for k, v in versions(span.root, stages, loop.body).items()}
        roots, slot = tuple(staged[span.root] for span in spans), build.cast(build.floormod(loop.var, stages), INT32)
        self.staged |= staged
        loads = {s.position: (Async("load", (in_slot(s.load, staged, slot),), loc=s.load.loc),) for s in spans}
        fetch, iterations = code.around(loads), Var("iterations", loop.extent.dtype)
        extent = loop.extent if loop.extent.pure else iterations

        def start(iteration: Expr) -> Body:
            body = visit.substitute(visit.duplicate(fetch), {loop.var: iteration})
            return If(build.lt(iteration, extent), body), Commit("load")

        def use(path: Path, body: Body) -> Iterator[Stmt]:
            return (stmt for at, stmt in enumerate(body) if (*path, at) not in loads and not _declares(stmt, staged))

        compute = (in_slot(stmt, staged, slot) for stmt in rewrite_bodies(loop.body, use))
        early = Var("early", loop.var.dtype)
        ahead = stages if static(extent) == stages else stages - 1  # no version is then used twice
        refill = (Commit("load"),) if ahead == stages else start(build.add(loop.var, ahead))
        if ahead == 1 and 0 < (static(extent) or 0) <= _SHORT_LOOP:
            body = (*refill, Wait("load", ahead, written=roots), *compute)
        else:
            body = (Wait("load", ahead - 1, written=roots), *refill, *compute)
        return (
            *([Let(iterations, loop.extent)] if extent is iterations else []),
            For(early, build.const(ahead, early.dtype), start(early), LoopKind.UNROLLED),
            attrs.evolve(loop, extent=extent, body=body, stages=0),
            Wait("load", 0),
        )


def _count_users(body: Body) -> collections.Counter[Buffer | None]:
    """How many statements use each buffer."""
    return collections.Counter(root for stmt in visit.walk(body) for root in Footprint.own(stmt).touched)


def _declares(stmt: Stmt, buffers: Mapping[Buffer, Buffer]) -> bool:
    return isinstance(stmt, Alloc) and stmt.buffer in buffers


def _with_late_waits(body: Body, threads: int, aliases: Aliases, repeats: bool = False) -> Body:
    """Let each remaining copy from a tensor to shared memory go on until something depends on it."""
    result: list[Stmt] = []
    started: list[Copy] = []

    def finish() -> None:
        if not started:
            return
        read, written = ([getattr(copy, side).buffer.root for copy in started] for side in ("src", "dst"))
        is_awaited_at_once = result[-len(started) :] == [Async("load", (copy,)) for copy in started]
        if repeats and is_awaited_at_once and sum(root.nbytes for root in written) <= _BYTES_IN_REGISTERS * threads:
            result[-len(started) :] = started
        else:
            loc = started[-1].loc
            result.extend((Commit("load", loc=loc), Wait("load", 0, tuple(read), tuple(written), loc=loc)))
        started.clear()

    for stmt in body:
        straight = isinstance(stmt, Parallel) or not (visit.bodies(stmt) or stmt.synchronizes or stmt.leaves_control)
        if started and (not straight or isinstance(stmt, Commit | Wait) or aliases.share_data(started, stmt)):
            finish()
        if isinstance(stmt, Copy) and _can_be_asynchronous(stmt):
            started.append(stmt)
            result.append(Async("load", (stmt,), loc=stmt.loc))
        elif isinstance(stmt, Async | Parallel) or (isinstance(stmt, Threads) and stmt.producer):
            result.append(stmt)
        else:
            within = functools.partial(
                _with_late_waits, threads=threads, aliases=aliases, repeats=repeats or isinstance(stmt, For)
            )
            result.append(visit.map_bodies(stmt, within))
    finish()
    return tuple(result)


def _can_be_asynchronous(copy: Copy) -> bool:
    src, dst = copy.src.buffer, copy.dst.buffer
    return (src.scope, dst.scope) == (Scope.GLOBAL, Scope.SHARED) and src.dtype == dst.dtype and not copy.combine
