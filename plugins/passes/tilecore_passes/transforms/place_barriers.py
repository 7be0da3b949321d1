"""Barriers between accesses that different threads may make to one place, in shared or in global memory.

A barrier can only stand where all of its threads arrive. So a branch that diverges is split if it needs one, and a loop
whose count differs between threads is run by all of them up to its bound. Where neither can be done, the program gets
a warning. Roles that the program orders itself, by channels or numbered barriers, are left to it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from tilecore.analysis import Footprint, ThreadGroup, leaves_loop, orders_roles
from tilecore.context import PassContext, Phase
from tilecore.errors import UnsupportedError
from tilecore.ir import (
    WARP,
    Assert,
    Body,
    CallExtern,
    Const,
    Expr,
    For,
    If,
    Jump,
    Kernel,
    Launch,
    Let,
    Mode,
    Note,
    Scope,
    Stmt,
    Store,
    Sync,
    SyncWarp,
    Threads,
    Timing,
    Var,
    While,
    build,
    visit,
)
from tilecore.ir.dtypes import UINT32
from tilecore_passes.analysis.agreement import RoleView
from tilecore_passes.analysis.hazards import Hazards, Use, Uses
from tilecore_passes.rewriting.branches import split_branch

__all__ = ["PlaceBarriers", "free_barriers"]


_BARRIER_NUMBERS = range(15, 0, -1)
#: External code may have barriers that cannot be seen from here. People number theirs from either end.
_BESIDE_EXTERNAL_CODE = (12, 11, 10, 9, 8, 13, 7, 6, 14, 5, 4, 15, 3, 2, 1)
_WRITTEN_BARRIER = re.compile(r"\bbar(?:rier)?(?:\.\w+)+\s+(\d\d?)\b")


def free_barriers(launch: Launch) -> Iterator[int]:
    """The numbered barriers that a launch leaves unused. One that it computes is taken to be a low one."""
    used = {getattr(stmt, "barrier", None) for stmt in visit.walk(launch.body) if stmt.synchronizes}
    used |= {build.const(int(number)) for text in launch.sources for number in _WRITTEN_BARRIER.findall(text)}
    numbers = _BESIDE_EXTERNAL_CODE if visit.find(launch.body, CallExtern) else _BARRIER_NUMBERS
    return (number for number in numbers if build.const(number) not in used)


@attrs.frozen
class PlaceBarriers:
    """Make each statement see what the statements before it wrote, whichever thread wrote it."""

    name = "place-barriers"
    phase = Phase.MEMORY

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        return visit.map_launch_bodies(kernel, lambda launch: _Placer(kernel, launch, notes).run()).noting(notes)


class _Piece(NamedTuple):
    """Code whose own barriers are in place."""

    code: Body
    head: Sequence[Use] = ()  # what it may touch before its first barrier
    tail: Sequence[Use] = ()  # and after its last
    cuts: bool = False  # whether every way through it passes a barrier of the whole group


def _whole(code: Body, uses: Sequence[Use]) -> _Piece:
    head = [use for use in uses if use.access.timing is not Timing.ENDS]
    return _Piece(code, head, [use for use in uses if use.access.timing is not Timing.BEGINS])


def _behind(role: ThreadGroup, uses: Iterable[Use]) -> list[Use]:
    return [use._replace(behind=role) if role.covers(use.group) else use for use in uses]


def _has_waiting_roles(body: Body) -> bool:
    """Whether a role may wait for other threads, and so never reach a barrier that is added after it."""
    waiting = False
    for stmt in body:
        if isinstance(stmt, Threads):
            waiting |= any(map(orders_roles, visit.walk(stmt)))
        elif (waiting and stmt != Sync()) or any(map(_has_waiting_roles, visit.bodies(stmt))):
            return True
        else:
            waiting = False  # a barrier of the whole block has joined them
    return waiting


class _Placer:
    def __init__(self, kernel: Kernel, launch: Launch, notes: list[Note]) -> None:
        self.launch, self.notes, self.hazards = launch, notes, Hazards(kernel, launch)
        self.uniformity = self.hazards.conflicts.uniformity
        self.everyone = ThreadGroup(0, launch.threads)
        self.ordered_by_hand = any(map(orders_roles, visit.walk(launch.body)))
        self.has_producer = any(role.producer for role in visit.find(launch.body, Threads))
        self.has_own_roles = not self.has_producer and _has_waiting_roles(launch.body)
        self.free = free_barriers(launch)
        self.numbers: dict[ThreadGroup, int] = {}
        self.views: dict[ThreadGroup, RoleView] = {}
        self.masked: set[Var] = set()  # the names in split branches, which are zero in the threads that pass them by

    def run(self) -> Body:
        return self.join(self.pieces(self.launch.body, self.everyone), self.everyone).code

    def barrier(self, group: ThreadGroup, cause: Stmt) -> Stmt:
        if group == self.everyone:
            return Sync(loc=cause.loc)
        if group.first // WARP == (group.first + group.size - 1) // WARP:
            return SyncWarp(build.const((1 << group.size) - 1 << group.first % WARP, UINT32), loc=cause.loc)
        if group not in self.numbers:
            number = next(self.free, None) if group.is_whole_warps else None
            if number is None:
                raise UnsupportedError(
                    f"threads {group.first} to {group.first + group.size - 1} need a barrier here, which only whole "
                    "warps can have, and at most 15 different ranges of them",
                    cause.loc,
                )
            self.numbers[group] = number
        return Sync(build.const(self.numbers[group]), group.size, loc=cause.loc)

    def clashes(self, pending: Uses, uses: Sequence[Use]) -> set[ThreadGroup]:
        """The groups on either side of each hazard."""
        groups: set[ThreadGroup] = set()
        for later in uses:
            for earlier in self.hazards.candidates(pending, later):
                nested = earlier.group.covers(later.group) or later.group.covers(earlier.group)
                if (nested or not self.ordered_by_hand) and not {earlier.group, later.group} <= groups:
                    groups.update((earlier.group, later.group) if self.hazards.between(earlier, later) else ())
        return groups

    def join(self, pieces: Sequence[_Piece], group: ThreadGroup, before: Iterable[Use] = ()) -> _Piece:
        """Pieces in a row, with a barrier ahead of each that has a hazard with what is pending since the last."""
        pending = Uses(before)
        code: list[Stmt] = []
        head: list[Use] = []
        cuts = False
        for piece in pieces:
            if groups := self.clashes(pending, piece.head):
                role = groups.pop() if len(groups) == 1 else group
                cause = piece.code[0]
                barrier = self.barrier(role, cause)
                code.append(barrier if role == group else Threads(*role, (barrier,), loc=cause.loc))
                pending = Uses(() if role == group else _behind(role, pending))
                cuts |= role == group
            head += [] if cuts else piece.head
            code += piece.code
            if any(isinstance(stmt, SyncWarp) and stmt.mask is None for stmt in piece.code):
                pending = Uses(use._replace(warp_synced=True) for use in pending)
            pending = Uses() if piece.cuts else pending
            pending.add(piece.tail)
            cuts |= piece.cuts
        return _Piece(tuple(code), head, list(pending), cuts)

    def pieces(self, body: Body, group: ThreadGroup) -> list[_Piece]:
        """Roles that the program orders itself may wait for each other, so no barrier can stand between them."""
        pieces: list[_Piece] = []
        roles: set[int] = set()  # the threads of those that the last piece holds
        for stmt in (part for whole in body for part in self.parts(whole, group)):
            own = set(range(stmt.first, stmt.first + stmt.count)) if isinstance(stmt, Threads) else set()
            new = self.split(stmt, group)
            is_idle = not any(piece.head or piece.tail or piece.cuts for piece in new)
            if roles and self.ordered_by_hand and (roles.isdisjoint(own) if own else is_idle):
                (code, head, tail, _), (piece,) = pieces.pop(), new
                new, own = [_Piece(code + piece.code, [*head, *piece.head], [*tail, *piece.tail])], own | roles
            pieces += new
            roles = own
        return pieces

    def parts(self, stmt: Stmt, group: ThreadGroup) -> Body:
        """A statement or, for a branch or loop whose threads meet in memory, parts that a barrier can separate."""
        uniformity = self.uniformity
        if self.has_own_roles or not (isinstance(stmt, If | For) and uniformity.diverges(stmt)):
            return (stmt,)
        uses = self.hazards.all(stmt, group)
        if any(use.access.indices is None or use.access.collective for use in uses):
            return (stmt,)
        if not any(self.hazards.within(uses)):
            return (stmt,)
        branch = stmt if isinstance(stmt, If) else If(build.TRUE, (stmt,), loc=stmt.loc)
        parts = split_branch(branch, uniformity, self.hazards.conflicts.facts)
        if parts == (branch,):
            return (stmt,)
        named = [let.var for let in visit.find(parts, Let)]
        self.masked.update(named)
        self.uniformity = uniformity.with_varying(named)
        self.hazards.conflicts.uniformity = self.uniformity
        return parts

    def split(self, stmt: Stmt, group: ThreadGroup) -> list[_Piece]:
        """All threads must have read a statement's operands before any goes on to change them."""
        if isinstance(stmt, Store | If | For) and visit.loads(visit.operands(stmt)):
            names: dict[Expr, Var] = {e: Var("held", e.dtype) for e in visit.operands(stmt) if not e.pure}
            lets = [_whole((let := Let(v, e, loc=stmt.loc),), self.hazards.own(let, group)) for e, v in names.items()]
            if any(let.tail for let in lets):
                rest = self.piece(visit.map_operands(stmt, lambda operand: names.get(operand, operand)), group, stmt)
                if any(self.clashes(Uses(let.tail), rest.head) for let in lets):
                    return [*lets, rest]
                (restored,) = visit.substitute(rest.code, {var: expr for expr, var in names.items()})
                return [self.join([*lets, rest], group)._replace(code=(restored,))]
        return [self.piece(stmt, group, stmt)]

    def piece(self, stmt: Stmt, group: ThreadGroup, original: Stmt) -> _Piece:
        match stmt:
            case Sync(None):
                return _Piece((self.barrier(group, stmt) if self.has_producer else stmt,), cuts=True)
            case Sync(Const(), count):
                return _Piece((stmt,), cuts=count == group.size)
            case Threads(producer=True):
                return _Piece((stmt,))
            case Threads(body=body):
                role = group.inside(stmt)
                inner = self.join(self.pieces(body, role), role)
                code: Body = (attrs.evolve(stmt, body=inner.code),)
                within = _whole(code, _behind(role, self.hazards.all(stmt, group)))
                return _Piece(code, [*inner.head, *within.head], [*inner.tail, *within.tail])
            case _ if isinstance(original, If | For | While) and self.is_entered(original, group):
                return self.branches(stmt, group) if isinstance(stmt, If) else self.loop(stmt, group)
        code = (stmt,)
        if self.has_producer:
            code = visit.rewrite(code, lambda each: self.barrier(group, each) if each == Sync() else None)
        uses = self.hazards.all(stmt, group)
        if isinstance(stmt, If | For | While):
            self.warn_if_unordered(stmt, uses)
        return _whole(code, uses)

    def is_entered(self, stmt: Stmt, group: ThreadGroup) -> bool:
        """Whether to place barriers within a branch or loop, which all of a group's threads must then take alike.

        A count such as `L[thread // 128]` varies in the block but not in a role. That is looked into only at a hazard.
        """
        if not self.uniformity.diverges(stmt):
            return True
        if not self.masked.isdisjoint(Footprint.of(stmt).used):
            return False
        if not any(self.hazards.within(self.hazards.all(stmt, group))):
            return False
        if group not in self.views:
            self.views[group] = RoleView(self.launch, group)
        return not self.views[group].diverges(stmt)

    def warn_if_unordered(self, stmt: Stmt, uses: Sequence[Use]) -> None:
        """Warn if threads that diverge may pass data to each other, and the program does nothing to order them."""
        summary = Footprint.of(stmt)
        if summary.orders_memory or any(each.observable and not isinstance(each, Assert) for each in visit.walk(stmt)):
            return
        for a, b in ((first.access, second.access) for first, second in self.hazards.within(uses)):
            # Most code that reads and writes at one index gives each thread elements of its own, in ways not proven.
            if a.buffer and a.indices != b.indices and {a.mode, b.mode} == {Mode.READ, Mode.WRITE}:
                read, write = (a, b) if a.mode is Mode.READ else (b, a)
                message = (
                    f"a thread may read `{a.buffer.name}` here while another writes it at {write.loc}, and no barrier "
                    "can stand between the two, since the threads may take different paths; give the loop or branch "
                    "around them a count or condition that all threads agree on"
                )
                self.notes.append(Note(PlaceBarriers.name, message, read.loc, is_warning=True))
                return

    def branches(self, stmt: If, group: ThreadGroup) -> _Piece:
        then, otherwise = (self.join(self.pieces(body, group), group) for body in (stmt.then, stmt.otherwise))
        return _Piece(
            (attrs.evolve(stmt, then=then.code, otherwise=otherwise.code),),
            [*then.head, *otherwise.head],
            [*then.tail, *otherwise.tail],
            then.cuts and otherwise.cuts,
        )

    def loop(self, stmt: Stmt, group: ThreadGroup) -> _Piece:
        assert isinstance(stmt, For | While)
        if isinstance(stmt, While) and self.hazards.own(stmt, group):
            leave = If(build.negate(stmt.condition), (Jump("break"),), loc=stmt.loc)
            stmt = While(build.TRUE, (leave, *stmt.body), loc=stmt.loc)
        pieces, jumps = self.pieces(stmt.body, group), leaves_loop(stmt.body)
        bound = Footprint.of(stmt).bound
        # Each iteration of a persistent grid's loop is another block of the program, and blocks have no order.
        is_grid = isinstance(stmt, For) and self.launch.resident in stmt.extent.free

        def aged(uses: Sequence[Use]) -> list[Use]:
            return [use._replace(access=use.access.ranging_over(bound)) for use in uses]

        def carried(uses: Sequence[Use]) -> list[Use]:
            return [use for use in uses if not (is_grid and (root := use.access.root) and root.scope is Scope.GLOBAL)]

        # A jump may skip any barrier that follows it.
        left = _whole((), self.hazards.all(stmt, group)).tail if jumps else aged(self.join(pieces, group).tail)
        inner = self.join(pieces, group, carried(left))
        if inner.cuts and not jumps:
            # An early barrier for the second iteration can displace a late one, and leave more pending at the end.
            again = [use for use in aged(inner.tail) if use not in left]
            if self.clashes(Uses(carried(again)), inner.head):
                left = [*left, *again, *_whole((), self.hazards.all(stmt, group)).tail]
                inner = self.join(pieces, group, carried(left))
            else:
                left = aged(inner.tail)
        runs = isinstance(stmt, For) and not jumps and self.hazards.conflicts.facts.range(stmt.extent)[0] > 0
        return _Piece((attrs.evolve(stmt, body=inner.code),), aged(inner.head), left, inner.cuts and runs)
