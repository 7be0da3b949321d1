"""Live intervals of on-chip buffers, for allocating them.

Statements are numbered in the order written. A lifetime runs from a buffer's first use to its last, and grows to
cover each loop that carries its value round, and each asynchronous use up to the wait that completes it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import attrs

from tilecore.analysis.liveness import Liveness
from tilecore.analysis.walk import Path, Position, nested_bodies
from tilecore.ir import (
    Address,
    Alloc,
    Async,
    Body,
    Buffer,
    For,
    Launch,
    Parallel,
    Produce,
    Stmt,
    Threads,
    Timing,
    Wait,
    While,
    visit,
)

__all__ = ["Lifetime", "lifetimes"]


class Lifetime(NamedTuple):
    first: int
    last: int

    def meets(self, other: Lifetime) -> bool:
        return self.first <= other.last and other.first <= self.last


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
        self.body, self.wanted = launch.body, wanted
        self.positions: list[Position] = []
        self._scan(launch.body, (), (), None)
        roles = {(s.first, s.count) for s in self.stmts if isinstance(s, Threads) and not s.producer}
        self.has_concurrent_roles = len(roles) > 1

    @functools.cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.body)

    def _scan(self, body: Body, path: Path, around: tuple[int, ...], queue: str | None) -> None:
        for index, stmt in enumerate(body):
            self.positions.append((*path, index))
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
            for inner_path, inner in nested_bodies(path, index, stmt):
                self._scan(inner, inner_path, (*around, at), stmt.queue if isinstance(stmt, Async) else queue)
            self.ends[at] = len(self.stmts) - 1

    def lifetime(self, root: Buffer, within_loops: bool) -> Lifetime:
        uses = self.uses[root] + [self._completion(use) for use in self.uses[root] if use.queue is not None]
        first, last = min(use.at for use in uses), max(use.at for use in uses)
        enclosing = sorted({at for use in uses for at in use.around})
        is_in_role = any(isinstance(self.stmts[at], Threads) for at in enclosing)
        if root in self.exposed or (is_in_role and self.has_concurrent_roles):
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

    def _is_renewed(self, root: Buffer, uses: list[_Use], loop: int) -> bool:
        """Whether each iteration round a loop starts the buffer afresh, and nothing outside the loop uses it."""
        is_inside = all(loop in use.around for use in uses)
        return is_inside and not self.liveness.is_live_before(root, (*self.positions[loop], 0, 0))


def lifetimes(launch: Launch, wanted: Callable[[Buffer], bool], within_loops: bool = True) -> dict[Buffer, Lifetime]:
    """The lifetime of each wanted root buffer that is used, in the order of declaration."""
    numbering = _Numbering(launch, wanted)
    order = [root for root in numbering.allocations if root in numbering.uses] + list(numbering.uses)
    return {root: numbering.lifetime(root, within_loops) for root in dict.fromkeys(order)}
