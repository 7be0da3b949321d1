"""Which of a block's loads a producer warpgroup can take over, and which of them travel together."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from tilecore.analysis import Aliases, Footprint, Site, orders_roles, walk_at
from tilecore.context import PassContext
from tilecore.ir import (
    WARP,
    Async,
    Atomic,
    Body,
    Buffer,
    Copy,
    For,
    Gemm,
    Kernel,
    Launch,
    Parallel,
    Scope,
    Stmt,
    Threads,
    Timing,
    While,
    visit,
)
from tilecore_cuda import isa
from tilecore_cuda.analysis.costs import only_multiplies
from tilecore_cuda.analysis.external_code import sees_block
from tilecore_cuda.analysis.gathers import as_pages, moves_vectors
from tilecore_cuda.analysis.registers import blocks_at_once, blocks_for_each_multiprocessor, registers_needed
from tilecore_cuda.analysis.tma import plan_boxes
from tilecore_cuda.chip import MOST_THREADS, SLOT_BYTES, WARPGROUP, chip, uses_bulk_copies
from tilecore_cuda.nodes import StagedStore
from tilecore_cuda.options import NO_PRODUCER
from tilecore_passes.analysis.prefetch import Span, find_spans, loaded_buffer
from tilecore_passes.analysis.shared_memory import bytes_needed, pitch
from tilecore_passes.analysis.slicing import Slice
from tilecore_passes.options import NO_PIPELINING
from tilecore_passes.remarks import Declined

#: A producer is worth its warps if TMA or `cp.async` can move this share of the bytes that are loaded in loops.
_LEAST_FAST_SHARE = 0.75


@attrs.frozen(eq=False)
class Feed:
    """Buffers that are loaded and used at the same places, and so travel together. `rounds` lists those places."""

    rounds: tuple[tuple[Span, ...], ...]

    @property
    def roots(self) -> list[Buffer]:
        return [span.root for span in self.rounds[0]]

    @property
    def stages(self) -> int:
        """What the program asks for. It is zero outside pipelined loops."""
        return max(spans[0].stages for spans in self.rounds)

    @property
    def slot_bytes(self) -> int:
        return sum(map(pitch, self.roots)) + SLOT_BYTES


@attrs.frozen
class LoadPlan:
    """The loads that a producer makes, and the slice of the launch that it runs to make them."""

    code: Slice
    feeds: tuple[Feed, ...]
    #: Why the producer's threads make a load themselves, for each that the copy engine cannot make.
    by_threads: dict[Span, str]
    #: The bulk copies that take the place of a gather whose rows come in runs.
    by_pages: dict[Span, tuple[Copy, ...]]

    @property
    def spans(self) -> Iterator[Span]:
        return (span for feed in self.feeds for spans in feed.rounds for span in spans)

    @property
    def nbytes(self) -> int:
        return sum(feed.slot_bytes * max(feed.stages, 1) for feed in self.feeds)


def plan_loads(kernel: Kernel, launch: Launch, ctx: PassContext) -> LoadPlan | Declined | None:
    """The plan, or why there is none. A launch with no GEMMs in a pipelined loop has no use for one."""
    loops = [loop for loop in visit.find(launch.body, For) if loop.stages and visit.find(loop, Gemm)]
    if not loops or not uses_bulk_copies(ctx) or ctx[NO_PRODUCER] or ctx[NO_PIPELINING]:
        return None
    if launch.threads % WARP or launch.threads + WARPGROUP > MOST_THREADS:
        remedy = f"use whole warps, and at most {MOST_THREADS - WARPGROUP} threads"
        return Declined(f"a block of {launch.threads} threads has no room for {WARPGROUP} more", remedy)
    if own := next(filter(_is_by_hand, visit.walk(launch.body)), None):
        reason = "the program has roles, barriers or asynchronous work of its own"
        return Declined(reason, "use only `T.copy` and `T.gemm` to have them scheduled", own.loc)
    if sees_block(launch, ctx):
        reason = "its external code may count the block's threads, or wait for all of them"
        return Declined(reason, "keep `blockDim`, barriers and unknown headers out of that code")
    aliases = Aliases(kernel, launch)
    code = Slice(launch.body, [launch.thread], aliases.is_read_only, with_locals=True)
    found = find_spans(code, lambda span: _is_written_only_later(span, launch, aliases))
    sites = {site.position: site for _, site in walk_at(launch.body, Site.of(kernel, launch))}
    by_threads: dict[Span, str] = {}
    by_pages: dict[Span, tuple[Copy, ...]] = {}
    for span in (span for spans in found.values() for span in spans):
        load, facts = span.load, sites[span.position].facts
        if isinstance(load, Parallel) and (pages := as_pages(load, kernel, launch, facts)):
            by_pages[span] = pages
        elif not isinstance(load, Copy) or not load.bulk:
            by_threads[span] = "it is not a plain copy"
        elif isinstance(boxes := plan_boxes(load, kernel, launch, facts), str):
            by_threads[span] = boxes
    found = {root: spans for root, spans in found.items() if any(s.stages or s not in by_threads for s in spans)}
    in_loops = [root for loop in loops for stmt in visit.walk(loop) if (root := loaded_buffer(stmt))]
    slow = {span.root for span in by_threads if not moves_vectors(span.load, kernel, sites[span.position].facts)}
    fast = [root for root in in_loops if root in found and root not in slow]
    if not fast or sum(root.nbytes for root in fast) < _LEAST_FAST_SHARE * sum(root.nbytes for root in in_loops):
        remedy = "copy whole tiles of tensors whose rows are a multiple of 16 bytes"
        reasons = (
            Declined(f"`{s.root.name}` cannot use TMA: {why}", remedy, s.load.loc)
            for s, why in by_threads.items()
            if s.stages
        )
        reason = "the loop's loads depend on what the block computes, or their buffers have other uses"
        return next(reasons, Declined(reason, "give each load a buffer of its own, and a tensor that is only read"))
    groups: dict[object, list[list[Span]]] = {}
    for spans in found.values():
        groups.setdefault(tuple(map(_place, spans)), []).append(spans)
    feeds = tuple(Feed(tuple(zip(*group, strict=True))) for group in groups.values())
    return LoadPlan(code, feeds, by_threads, by_pages)


def why_too_few_blocks(plain: Launch, fed: Launch, loads: LoadPlan, ctx: PassContext) -> Declined | None:
    """A producer's rings are all in use at once, where the stages of loops that follow each other could share memory.

    That loses if it halves the blocks on a multiprocessor, whose vector work then has less to hide under.
    """
    loops = [loop for loop in visit.find(plain.body, For) if loop.stages]
    if len(loops) < 2 or all(map(only_multiplies, loops)):
        return None
    staged = [{root for stmt in visit.walk(loop) if (root := loaded_buffer(stmt))} for loop in loops]
    stages = max(loop.stages * sum(map(pitch, roots)) for loop, roots in zip(loops, staged, strict=True))
    kept = set.union(*staged, {store.staging.root for store in visit.find(plain.body, StagedStore)})
    rest = bytes_needed(plain, ctx, 0, lambda root: root not in kept)
    room = chip(ctx).blocks_that_fit(plain.threads, stages + rest, registers_needed(plain))
    without = min(room, blocks_for_each_multiprocessor(plain, ctx))
    if without < 2 * blocks_at_once(fed, plain.threads, ctx):
        return None
    reason = f"the stages of {len(loops)} loops could not share their memory, which lets {without} blocks run at once"
    return Declined(reason, "nothing is needed, since those hide each other's loads")


def _is_written_only_later(span: Span, launch: Launch, aliases: Aliases) -> bool:
    """Whether a copy runs once in its block, and nothing can change its source before the block has received it."""
    outer = launch.body[span.path[0]] if len(span.path) == 2 else None
    is_once = not span.path or (isinstance(outer, For) and launch.resident in outer.extent.free)
    polls = any(isinstance(s, While) or (isinstance(s, Atomic) and s.result) for s in visit.walk(launch.body))
    if not isinstance(span.load, Copy) or not is_once or polls or Footprint.of(launch.body).orders_memory:
        return False
    source = span.load.src.buffer.root
    before = Footprint.of(span.body[: span.first])
    return not any(aliases.may_write(before, root) for root in (source, *aliases.partners(source)))


def _is_by_hand(stmt: Stmt) -> bool:
    starts_work = any(effect.timing is Timing.BEGINS for effect in stmt.effects()) and not isinstance(stmt, StagedStore)
    return starts_work or orders_roles(stmt) or isinstance(stmt, Threads | Async | isa.SetMaxRegisters)


def _place(span: Span) -> tuple[object, ...]:
    """Loads travel together if no local changes between them, and one run of GEMMs uses them first and last.

    A run ends at any other statement, so each of them is loaded before any is used.
    """
    body = span.body
    changes = sum(Footprint.of(stmt).writes(Scope.LOCAL) for stmt in body[: span.at])
    return span.path, changes, _run_start(body, span.first), _run_start(body, span.last)


def _run_start(body: Body, at: int) -> int:
    while at > 0 and isinstance(body[at], Gemm) and isinstance(body[at - 1], Gemm):
        at -= 1
    return at
