"""The plan by which a producer feeds a block's products: which loads it takes over, and through what channels."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from tilecore.context import PassContext
from tilecore.ir import (
    Async,
    Body,
    Buffer,
    Copy,
    For,
    Gemm,
    Jump,
    Kernel,
    Launch,
    Scope,
    Stmt,
    Threads,
    visit,
)
from tilecore_cuda import isa
from tilecore_cuda.chip import MOST_THREADS, WARPGROUP, uses_bulk_copies
from tilecore_cuda.options import NO_PRODUCER
from tilecore_cuda.passes.boxes import plan_boxes
from tilecore_cuda.passes.channels import SLOT_BYTES
from tilecore_cuda.passes.foreign import sees_block
from tilecore_passes import prefetch
from tilecore_passes.options import NO_PIPELINING
from tilecore_passes.prefetch import Replay, Span
from tilecore_passes.walking import WARP, Site, Uses, orders_roles, walk_at

#: A producer is worth its warps if the copy engine can move this share of the bytes that are loaded in loops.
_LEAST_BULK_SHARE = 0.75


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
        return sum(map(prefetch.pitch, self.roots)) + SLOT_BYTES


@attrs.frozen
class Plan:
    replay: Replay
    feeds: tuple[Feed, ...]
    #: Why the producer's threads make a load themselves, for each that the copy engine cannot make.
    by_threads: dict[Span, str]

    @property
    def spans(self) -> Iterator[Span]:
        return (span for feed in self.feeds for spans in feed.rounds for span in spans)

    @property
    def nbytes(self) -> int:
        return sum(feed.slot_bytes * max(feed.stages, 1) for feed in self.feeds)


def plan_feeds(kernel: Kernel, launch: Launch, ctx: PassContext) -> Plan | str | None:
    """The plan, or why there is none. A launch with no products in a pipelined loop has no use for one."""
    loops = [loop for loop in visit.find(launch.body, For) if loop.stages and visit.find(loop, Gemm)]
    if not loops or not uses_bulk_copies(ctx) or ctx[NO_PRODUCER] or ctx[NO_PIPELINING]:
        return None
    if launch.threads % WARP or launch.threads + WARPGROUP > MOST_THREADS:
        return f"a block of {launch.threads} threads has no room for {WARPGROUP} more"
    if any(map(_is_by_hand, visit.walk(launch.body))):
        return "the program has roles, barriers or asynchronous work of its own"
    if sees_block(launch, ctx):
        return "its external code may count the block's threads, or wait for all of them"
    uses = Uses.of(launch.body)

    def is_stable(root: Buffer) -> bool:
        return root.scope is Scope.GLOBAL and not uses.may_write(root)

    replay = Replay(launch.body, [launch.thread], is_stable, with_locals=True)
    found = prefetch.find_spans(replay)
    facts = {id(stmt): site.facts for stmt, site in walk_at(launch.body, Site.of(kernel, launch))}
    by_threads: dict[Span, str] = {}
    for span in (span for spans in found.values() for span in spans):
        load = span.load
        if not isinstance(load, Copy) or not load.bulk:
            by_threads[span] = "it is not a plain copy"
        elif isinstance(reason := plan_boxes(load, kernel, launch, facts[id(load)]), str):
            by_threads[span] = reason
    found = {root: spans for root, spans in found.items() if any(s.stages or s not in by_threads for s in spans)}
    in_loops = [root for loop in loops for stmt in visit.walk(loop) if (root := prefetch.loaded_buffer(stmt))]
    bulk = [root for root in in_loops if root in found and by_threads.keys().isdisjoint(found[root])]
    if not bulk or sum(root.nbytes for root in bulk) < _LEAST_BULK_SHARE * sum(root.nbytes for root in in_loops):
        reasons = (f"`{span.root.name}` cannot use TMA: {why}" for span, why in by_threads.items() if span.stages)
        return next(reasons, "the loop's loads depend on what the block computes, or their buffers have other uses")
    groups: dict[object, list[list[Span]]] = {}
    for spans in found.values():
        groups.setdefault(tuple(map(_place, spans)), []).append(spans)
    return Plan(replay, tuple(Feed(tuple(zip(*group, strict=True))) for group in groups.values()), by_threads)


def _is_by_hand(stmt: Stmt) -> bool:
    return orders_roles(stmt) or isinstance(stmt, Threads | Async | isa.SetMaxRegisters | isa.CpAsync)


def _place(span: Span) -> tuple[object, ...]:
    """Loads travel together if no local changes between them, and one run of products uses them first and last.

    A run ends at any other statement, so each of them is loaded before any is used.
    """
    body = span.body
    changes = sum(any(b and b.scope is Scope.LOCAL for b in Uses.of(stmt).written) for stmt in body[: span.at])
    return span.path, changes, _run_start(body, span.first), _run_start(body, span.last)


def _run_start(body: Body, at: int) -> int:
    while at > 0 and isinstance(body[at], Gemm) and isinstance(body[at - 1], Gemm):
        at -= 1
    return at


def returns_early(launch: Launch) -> bool:
    return any(jump.kind == "return" for jump in visit.find(launch.body, Jump))
