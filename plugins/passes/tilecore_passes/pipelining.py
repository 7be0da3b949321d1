"""Loads that the same threads start some trips before they use them.

    for s in range(S - 1): async load(s); commit
    for k in range(n):     wait(S - 2); async load(k + S - 1); commit; compute(k)

A load past the last trip is skipped, but its group is still closed, so the counts hold for any `n`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Async,
    Body,
    Buffer,
    Commit,
    Copy,
    Expr,
    For,
    If,
    Jump,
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
from tilecore_passes import prefetch
from tilecore_passes.options import NO_PIPELINING
from tilecore_passes.prefetch import Path, Replay
from tilecore_passes.shared_memory import bytes_needed
from tilecore_passes.uniformity import Uniformity, leaves_loop
from tilecore_passes.walking import Uses, orders_roles

#: In a loop, loads that are awaited at once are quicker through registers, up to this many bytes a thread.
_BYTES_IN_REGISTERS = 256


@attrs.frozen
class PipelineLoads:
    """Start the loads of a pipelined loop some trips ahead, and wait for any other load only where it is needed."""

    name = "pipeline-loads"
    phase = Phase.SCHEDULE
    before = ("lower-reductions",)

    capacity: int

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        if ctx[NO_PIPELINING]:
            return kernel
        return visit.map_launches(kernel, lambda launch: self._fitted(launch, ctx, notes)).noting(notes)

    def _fitted(self, launch: Launch, ctx: PassContext, notes: list[Note]) -> Launch:
        result = launch
        for limit in range(max((loop.stages for loop in visit.find(launch.body, For)), default=0), 0, -1):
            attempt = _Pipeliner(launch, limit)
            pipelined = attempt.run()
            if limit == 1 or not attempt.staged or bytes_needed(pipelined, ctx, self.capacity) <= self.capacity:
                result = pipelined
                notes += attempt.notes
                break
        return attrs.evolve(result, body=_with_late_waits(result.body, launch.threads))


class _Pipeliner:
    def __init__(self, launch: Launch, limit: int) -> None:
        self.launch, self.limit, self.uniformity = launch, limit, Uniformity.of(launch)
        self.staged: dict[Buffer, Buffer] = {}
        self.notes: list[Note] = []

    def run(self) -> Launch:
        body = visit.rewrite(self.launch.body, self.rule)
        swizzles = {new: self.launch.swizzles[old] for old, new in self.staged.items() if old in self.launch.swizzles}
        return attrs.evolve(
            self.launch, body=visit.substitute(body, self.staged), swizzles=self.launch.swizzles | swizzles
        )

    def note(self, message: str, stmt: Stmt) -> None:
        self.notes.append(Note(PipelineLoads.name, message, stmt.loc))

    def rule(self, loop: Stmt) -> Body | None:
        if not isinstance(loop, For) or loop.stages < 2 or (static(loop.extent) or 2) < 2:
            return None
        inner = list(visit.walk(loop.body))
        loads = {root: stmt for stmt in inner if (root := prefetch.loaded_buffer(stmt))}
        if not loads or any(isinstance(stmt, Async | Threads) or orders_roles(stmt) for stmt in inner):
            return None
        stages = min(loop.stages, self.limit)
        if stages < loop.stages:
            self.note(f"shared memory has room for only {stages} of the {loop.stages} stages", loop)
        if leaves_loop(loop.body) or Jump("return") in inner or self.uniformity.diverges(loop):
            self.note("loads do not run ahead: the loop may end early, or differs between threads", loop)
            return None
        uses, outside = Uses.of(loop), Uses.of(visit.rewrite(self.launch.body, self._without(loop)))
        replay = Replay(loop.body, (), lambda root: not uses.may_write(root), with_locals=False)
        found = prefetch.find_spans(replay)
        spans = [own[0] for root, own in found.items() if len(own) == 1 and root not in outside.touched]
        spans = [span for span in spans if self._is_once_a_trip(span.path, loop.body)]
        for root in loads.keys() - {span.root for span in spans}:
            reason = "its load depends on what the loop computes, or it is also used elsewhere"
            self.note(f"`{root.name}` is not loaded ahead: {reason}", loads[root])
        return self.pipelined(loop, stages, replay, spans) if spans and stages > 1 else None

    @staticmethod
    def _without(loop: For) -> visit.Rule:
        return lambda stmt: () if isinstance(stmt, For) and stmt.var is loop.var else None

    def _is_once_a_trip(self, path: Path, body: Body) -> bool:
        for at, number in zip(path[::2], path[1::2], strict=True):
            if not isinstance(body[at], If) or self.uniformity.diverges(body[at]):
                return False
            body = visit.bodies(body[at])[number]
        return True

    def pipelined(self, loop: For, stages: int, replay: Replay, spans: list[prefetch.Span]) -> Body:
        staged = {k: v for span in spans for k, v in prefetch.versions(span.root, stages, loop.body).items()}
        roots, slot = tuple(staged[span.root] for span in spans), build.cast(build.floormod(loop.var, stages), INT32)
        self.staged |= staged
        names = ", ".join(f"`{root.name}`" for root in roots)
        self.note(f"{names}: loaded asynchronously, in {stages} stages", loop)
        loads = {
            (s.path, s.at): (Async("load", (prefetch.in_slot(s.load, staged, slot),), loc=s.load.loc),) for s in spans
        }
        fetch, trips = replay.around(loads), Var("trips", loop.extent.dtype)
        extent = loop.extent if loop.extent.pure else trips

        def start(trip: Expr) -> Body:
            body = visit.substitute(visit.duplicate(fetch), {loop.var: trip})
            return If(build.lt(trip, extent), body), Commit("load")

        def use(path: Path, body: Body) -> Iterator[Stmt]:
            return (stmt for at, stmt in enumerate(body) if (path, at) not in loads and not _declares(stmt, staged))

        compute = (prefetch.in_slot(stmt, staged, slot) for stmt in prefetch.rewrite_bodies(loop.body, use))
        early = Var("early", loop.var.dtype)
        body = (Wait("load", stages - 2, written=roots), *start(build.add(loop.var, stages - 1)), *compute)
        return (
            *([Let(trips, loop.extent)] if extent is trips else []),
            For(early, build.const(stages - 1, early.dtype), start(early), LoopKind.UNROLLED),
            attrs.evolve(loop, extent=extent, body=body, stages=0),
            Wait("load", 0),
        )


def _declares(stmt: Stmt, buffers: Mapping[Buffer, Buffer]) -> bool:
    return isinstance(stmt, Alloc) and stmt.buffer in buffers


def _with_late_waits(body: Body, threads: int, repeats: bool = False) -> Body:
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
        straight = isinstance(stmt, Parallel) or not (visit.bodies(stmt) or stmt.synchronizes or isinstance(stmt, Jump))
        if started and (not straight or isinstance(stmt, Commit | Wait) or Uses.of(started).conflicts(Uses.of(stmt))):
            finish()
        if isinstance(stmt, Copy) and _can_be_asynchronous(stmt):
            started.append(stmt)
            result.append(Async("load", (stmt,), loc=stmt.loc))
        elif isinstance(stmt, Async | Parallel) or (isinstance(stmt, Threads) and stmt.producer):
            result.append(stmt)
        else:
            within = functools.partial(_with_late_waits, threads=threads, repeats=repeats or isinstance(stmt, For))
            result.append(visit.map_bodies(stmt, within))
    finish()
    return tuple(result)


def _can_be_asynchronous(copy: Copy) -> bool:
    src, dst = copy.src.buffer, copy.dst.buffer
    return (src.scope, dst.scope) == (Scope.GLOBAL, Scope.SHARED) and src.dtype == dst.dtype and not copy.combine
