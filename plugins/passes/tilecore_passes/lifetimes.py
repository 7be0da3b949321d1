"""When on-chip buffers hold values, and addresses that let those with disjoint lifetimes overlap.

Statements are numbered in the order written. A lifetime runs from a buffer's first use to its last, and grows to
cover each loop that carries its value round, and each asynchronous use up to the wait that completes it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import attrs

from tilecore.context import PassContext
from tilecore.ir import (
    Address,
    Alloc,
    Async,
    Body,
    Buffer,
    Copy,
    Expr,
    Fill,
    For,
    Gemm,
    If,
    Launch,
    Mode,
    Parallel,
    Produce,
    Stmt,
    Store,
    Threads,
    Timing,
    Wait,
    While,
    build,
    visit,
)
from tilecore_passes.options import AGGRESSIVE_REUSE, NO_REUSE


class Lifetime(NamedTuple):
    first: int
    last: int

    def meets(self, other: Lifetime) -> bool:
        return self.first <= other.last and other.first <= self.last


def overwrites(stmt: Stmt, root: Buffer) -> bool:
    """Whether a statement leaves nothing of a buffer's old contents, and reads none of them."""
    match stmt:
        case Alloc(buffer):
            return buffer is root
        case Copy(_, dst, None) | Fill(dst):
            whole = dst.buffer.root is root and dst.is_whole and dst.buffer.nbytes == root.nbytes
        case Gemm(c=c, clear=clear):
            whole = c.buffer is root and c.is_whole and clear is build.TRUE
        case Parallel(variables, extents, body):
            whole = extents == root.shape and _stores_to(body, root, variables)
        case _:
            return False
    reads = (effect.region for effect in visit.effects(stmt) if effect.mode is not Mode.WRITE)
    return whole and not any(region is None or region.buffer.root is root for region in reads)


def _stores_to(body: Body, root: Buffer, element: tuple[Expr, ...]) -> bool:
    match body:
        case (*_, Store(buffer, indices)):
            return buffer is root and indices == element
        case (*_, If(_, then, otherwise)):
            return _stores_to(then, root, element) and _stores_to(otherwise, root, element)
    return False


@attrs.frozen
class _Use:
    at: int
    around: tuple[int, ...]  # the numbers of the statements that enclose it, outermost first
    queue: str | None  # the queue whose wait completes it; "" if no wait is known to


class _Numbering:
    def __init__(self, launch: Launch, wanted: Callable[[Buffer], bool]) -> None:
        self.stmts: list[Stmt] = []
        self.ends: dict[int, int] = {}
        self.uses: dict[Buffer, list[_Use]] = {}
        self.drains: list[_Use] = []
        self.exposed: set[Buffer] = set()  # their addresses go where effects do not follow
        self.allocations: dict[Buffer, _Use] = {}
        self.wanted = wanted
        self._scan(launch.body, (), None)

    def _scan(self, body: Body, around: tuple[int, ...], queue: str | None) -> None:
        for stmt in body:
            at = len(self.stmts)
            self.stmts.append(stmt)
            if isinstance(stmt, Wait) and stmt.pending == 0:
                self.drains.append(_Use(at, around, stmt.queue))
            if isinstance(stmt, Alloc):
                self.allocations[stmt.buffer] = _Use(at, around, None)
            used = [(e.region.buffer.root, e.timing) for e in visit.own_effects(stmt) if e.region]
            for root, timing in used:
                if self.wanted(root):
                    own_queue = "" if timing is Timing.BEGINS else queue
                    self.uses.setdefault(root, []).append(_Use(at, around, own_queue))
            for operand in visit.subexpressions(visit.operands(stmt)):
                if isinstance(operand, Address) and self.wanted(root := operand.buffer.root):
                    self.uses.setdefault(root, []).append(_Use(at, around, queue))
                    if all(root is not declared for declared, _ in used):
                        self.exposed.add(root)
            for inner in visit.bodies(stmt):
                self._scan(inner, (*around, at), stmt.queue if isinstance(stmt, Async) else queue)
            self.ends[at] = len(self.stmts) - 1

    def lifetime(self, root: Buffer, within_loops: bool) -> Lifetime:
        uses = self.uses[root] + [self._completion(use) for use in self.uses[root] if use.queue is not None]
        first, last = min(use.at for use in uses), max(use.at for use in uses)
        enclosing = sorted({at for use in uses for at in use.around})
        if root in self.exposed or self._is_in_concurrent_role(enclosing):
            return Lifetime(0, len(self.stmts))
        if any(isinstance(self.stmts[at], Produce) for at in enclosing):
            first = 0  # a producer runs ahead of everything else
        for at in enclosing:
            stmt = self.stmts[at]
            carries = isinstance(stmt, For | While) and not (within_loops and self._is_renewed(root, uses, at))
            if carries or isinstance(stmt, Parallel):
                first, last = min(first, at), max(last, self.ends[at])
        return Lifetime(first, last)

    def _completion(self, use: _Use) -> _Use:
        for drain in self.drains:
            if drain.at > use.at and drain.queue == use.queue and drain.around == use.around[: len(drain.around)]:
                return drain
        return _Use(len(self.stmts), (), None)

    def _is_in_concurrent_role(self, enclosing: list[int]) -> bool:
        roles = {(s.first, s.count) for s in self.stmts if isinstance(s, Threads) and not s.producer}
        return len(roles) > 1 and any(isinstance(self.stmts[at], Threads) for at in enclosing)

    def _is_renewed(self, root: Buffer, uses: list[_Use], loop: int) -> bool:
        """Whether each trip round a loop starts the buffer afresh, and nothing outside the loop uses it."""
        start = uses[0]
        enclosing = (*start.around, start.at)
        renewals = [(at, enclosing[:depth]) for depth, at in enumerate(enclosing) if overwrites(self.stmts[at], root)]
        if (allocation := self.allocations.get(root)) and allocation.at < start.at:
            renewals.append((allocation.at, allocation.around))
        return any(
            loop in around and all(use.around[: len(around)] == around for use in uses) for _, around in renewals
        )


def lifetimes(launch: Launch, wanted: Callable[[Buffer], bool], within_loops: bool = True) -> dict[Buffer, Lifetime]:
    """The lifetime of each wanted root buffer that is used, in the order of declaration."""
    numbering = _Numbering(launch, wanted)
    order = [root for root in numbering.allocations if root in numbering.uses] + list(numbering.uses)
    return {root: numbering.lifetime(root, within_loops) for root in dict.fromkeys(order)}


def pack(lives: Mapping[Buffer, Lifetime], alignment: Callable[[Buffer], int], reuse: bool = True) -> dict[Buffer, int]:
    """Byte offsets. Without `reuse`, each buffer follows the one before it."""
    if not reuse:
        return _first_fit(list(lives), alignment, lambda a, b: True, backfill=False)
    orders: Iterable[list[Buffer]] = (
        sorted(lives, key=lambda root: (-alignment(root), -root.nbytes)),
        sorted(lives, key=lambda root: (-alignment(root), lives[root].first - lives[root].last)),
    )
    fits = [_first_fit(order, alignment, lambda a, b: lives[a].meets(lives[b]), backfill=True) for order in orders]
    best = min(fits, key=extent)
    return {root: best[root] for root in lives}


def _first_fit(
    order: Sequence[Buffer], alignment: Callable[[Buffer], int], meet: Callable[[Buffer, Buffer], bool], backfill: bool
) -> dict[Buffer, int]:
    offsets: dict[Buffer, int] = {}
    for root in order:
        offset, step = 0, alignment(root)
        for start, end in sorted((at, at + other.nbytes) for other, at in offsets.items() if meet(root, other)):
            if backfill and offset + root.nbytes <= start:
                break
            offset = max(offset, -(-end // step) * step)
        offsets[root] = offset
    return offsets


def extent(offsets: Mapping[Buffer, int]) -> int:
    """The bytes that a packing needs."""
    return max((offset + root.nbytes for root, offset in offsets.items()), default=0)


def place(
    launch: Launch, ctx: PassContext, wanted: Callable[[Buffer], bool], alignment: Callable[[Buffer], int], limit: int
) -> dict[Buffer, int]:
    """Offsets as the user's options ask. Sharing within a loop costs barriers, so it waits until room is short."""
    offsets = pack(lifetimes(launch, wanted, ctx[AGGRESSIVE_REUSE]), alignment, not ctx[NO_REUSE])
    if extent(offsets) > limit and not ctx[NO_REUSE]:
        return pack(lifetimes(launch, wanted), alignment)
    return offsets
