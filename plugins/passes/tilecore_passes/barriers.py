"""Barriers between accesses that different threads may make to one place, in shared or in global memory.

A barrier can only stand where all of its threads arrive. So a branch that diverges is divided if it needs one, and a
loop that diverges is taken as a whole. Roles that the program orders itself, by channels or numbered barriers, are
left to it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from tilecore.context import PassContext, Phase
from tilecore.errors import UnsupportedError
from tilecore.ir import (
    Body,
    Const,
    Expr,
    For,
    If,
    Jump,
    Kernel,
    Launch,
    Let,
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
from tilecore_passes.dividing import divided
from tilecore_passes.hazards import Hazards, Touch
from tilecore_passes.uniformity import leaves_loop
from tilecore_passes.walking import WARP, Team, orders_roles

_BARRIER_NUMBERS = range(15, 0, -1)


def free_barriers(launch: Launch) -> Iterator[int]:
    """The numbered barriers that a launch leaves unused. One that it computes is taken to be a low one."""
    used = {getattr(stmt, "barrier", None) for stmt in visit.walk(launch.body) if stmt.synchronizes}
    return (number for number in _BARRIER_NUMBERS if build.const(number) not in used)


@attrs.frozen
class PlaceBarriers:
    """Make each statement see what the statements before it wrote, whichever thread wrote it."""

    name = "place-barriers"
    phase = Phase.MEMORY

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: _Placer(kernel, launch).run())


class _Piece(NamedTuple):
    """Code whose own barriers are in place."""

    code: Body
    head: Sequence[Touch] = ()  # what it may touch before its first barrier
    tail: Sequence[Touch] = ()  # and after its last
    cuts: bool = False  # whether every way through it passes a barrier of the whole team


def _whole(code: Body, touches: Sequence[Touch]) -> _Piece:
    head = [touch for touch in touches if touch.timing is not Timing.ENDS]
    return _Piece(code, head, [touch for touch in touches if touch.timing is not Timing.BEGINS])


def _behind(role: Team, touches: Sequence[Touch]) -> list[Touch]:
    return [attrs.evolve(touch, behind=role) if role.covers(touch.team) else touch for touch in touches]


class _Placer:
    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.launch, self.hazards = launch, Hazards(kernel, launch)
        self.everyone = Team(0, launch.threads)
        self.ordered_by_hand = any(map(orders_roles, visit.walk(launch.body)))
        self.has_producer = any(role.producer for role in visit.find(launch.body, Threads))
        self.free = free_barriers(launch)
        self.numbers: dict[Team, int] = {}

    def run(self) -> Body:
        return self.join(self.pieces(self.launch.body, self.everyone), self.everyone).code

    def barrier(self, team: Team, cause: Stmt) -> Stmt:
        if team == self.everyone:
            return Sync(loc=cause.loc)
        if team.first // WARP == (team.first + team.size - 1) // WARP:
            return SyncWarp(build.const((1 << team.size) - 1 << team.first % WARP, UINT32), loc=cause.loc)
        if team not in self.numbers:
            number = next(self.free, None) if team.is_whole_warps else None
            if number is None:
                raise UnsupportedError(
                    f"threads {team.first} to {team.first + team.size - 1} need a barrier here, which only whole "
                    "warps can have, and at most 15 different ranges of them",
                    cause.loc,
                )
            self.numbers[team] = number
        return Sync(build.const(self.numbers[team]), team.size, loc=cause.loc)

    def clashes(self, pending: Sequence[Touch], touches: Sequence[Touch]) -> set[Team]:
        """The teams on either side of each hazard."""
        teams: set[Team] = set()
        for later in touches:
            for earlier in pending:
                nested = earlier.team.covers(later.team) or later.team.covers(earlier.team)
                if (nested or not self.ordered_by_hand) and not {earlier.team, later.team} <= teams:
                    teams.update((earlier.team, later.team) if self.hazards.between(earlier, later) else ())
        return teams

    def join(self, pieces: Sequence[_Piece], team: Team, pending: Sequence[Touch] = ()) -> _Piece:
        code: list[Stmt] = []
        head: list[Touch] = []
        cuts = False
        for piece in pieces:
            if teams := self.clashes(pending, piece.head):
                role = teams.pop() if len(teams) == 1 else team
                cause = piece.code[0]
                barrier = self.barrier(role, cause)
                code.append(barrier if role == team else Threads(*role, (barrier,), loc=cause.loc))
                pending = [] if role == team else _behind(role, pending)
                cuts |= role == team
            head += [] if cuts else piece.head
            code += piece.code
            if any(isinstance(stmt, SyncWarp) and stmt.mask is None for stmt in piece.code):
                pending = [attrs.evolve(touch, warp_synced=True) for touch in pending]
            pending = [*(() if piece.cuts else pending), *piece.tail]
            cuts |= piece.cuts
        return _Piece(tuple(code), head, pending, cuts)

    def pieces(self, body: Body, team: Team) -> list[_Piece]:
        """Roles that the program orders itself may wait for each other, so no barrier can stand between them."""
        pieces: list[_Piece] = []
        roles: set[int] = set()  # the threads of those that the last piece holds
        for stmt in (part for whole in body for part in self.parts(whole, team)):
            own = set(range(stmt.first, stmt.first + stmt.count)) if isinstance(stmt, Threads) else set()
            new = self.split(stmt, team)
            is_idle = not any(piece.head or piece.tail or piece.cuts for piece in new)
            if roles and self.ordered_by_hand and (roles.isdisjoint(own) if own else is_idle):
                (code, head, tail, _), (piece,) = pieces.pop(), new
                new, own = [_Piece(code + piece.code, [*head, *piece.head], [*tail, *piece.tail])], own | roles
            pieces += new
            roles = own
        return pieces

    def parts(self, stmt: Stmt, team: Team) -> Body:
        """A statement or, for a branch whose threads meet in shared memory, parts that a barrier can separate."""
        uniformity = self.hazards.uniformity
        is_programs_own = self.ordered_by_hand and not self.has_producer
        if is_programs_own or not (isinstance(stmt, If) and uniformity.diverges(stmt)):
            return (stmt,)
        touches = self.hazards.all(stmt, team)
        if any(touch.indices is None for touch in touches):
            return (stmt,)
        shared = [touch for touch in touches if touch.buffer and touch.buffer.scope is Scope.SHARED]
        if not any(itertools.starmap(self.hazards.between, itertools.combinations(shared, 2))):
            return (stmt,)
        parts = divided(stmt, uniformity)
        self.hazards.uniformity = uniformity.with_varying(let.var for let in visit.find(parts, Let))
        return parts

    def split(self, stmt: Stmt, team: Team) -> list[_Piece]:
        """All threads must have read a statement's operands before any goes on to change them."""
        if isinstance(stmt, Store | If | For) and visit.loads(visit.operands(stmt)):
            names: dict[Expr, Var] = {e: Var("held", e.dtype) for e in visit.operands(stmt) if not e.pure}
            lets = [_whole((let := Let(v, e, loc=stmt.loc),), self.hazards.own(let, team)) for e, v in names.items()]
            if any(let.tail for let in lets):
                rest = self.piece(visit.map_operands(stmt, lambda operand: names.get(operand, operand)), team, stmt)
                if any(self.clashes(let.tail, rest.head) for let in lets):
                    return [*lets, rest]
                (restored,) = visit.substitute(rest.code, {var: expr for expr, var in names.items()})
                return [self.join([*lets, rest], team)._replace(code=(restored,))]
        return [self.piece(stmt, team, stmt)]

    def piece(self, stmt: Stmt, team: Team, original: Stmt) -> _Piece:
        match stmt:
            case Sync(None):
                return _Piece((self.barrier(team, stmt) if self.has_producer else stmt,), cuts=True)
            case Sync(Const(), count):
                return _Piece((stmt,), cuts=count == team.size)
            case Threads(producer=True):
                return _Piece((stmt,))
            case Threads(body=body):
                role = team.inside(stmt)
                inner = self.join(self.pieces(body, role), role)
                code: Body = (attrs.evolve(stmt, body=inner.code),)
                within = _whole(code, _behind(role, self.hazards.all(stmt, team)))
                return _Piece(code, [*inner.head, *within.head], [*inner.tail, *within.tail])
            case _ if isinstance(original, If | For | While) and not self.hazards.uniformity.diverges(original):
                return self.branches(stmt, team) if isinstance(stmt, If) else self.loop(stmt, team)
        code = (stmt,)
        if self.has_producer:
            code = visit.rewrite(code, lambda each: self.barrier(team, each) if each == Sync() else None)
        return _whole(code, self.hazards.all(stmt, team))

    def branches(self, stmt: If, team: Team) -> _Piece:
        then, otherwise = (self.join(self.pieces(body, team), team) for body in (stmt.then, stmt.otherwise))
        return _Piece(
            (attrs.evolve(stmt, then=then.code, otherwise=otherwise.code),),
            [*then.head, *otherwise.head],
            [*then.tail, *otherwise.tail],
            then.cuts and otherwise.cuts,
        )

    def loop(self, stmt: Stmt, team: Team) -> _Piece:
        assert isinstance(stmt, For | While)
        if isinstance(stmt, While) and self.hazards.own(stmt, team):
            leave = If(build.negate(stmt.condition), (Jump("break"),), loc=stmt.loc)
            stmt = While(build.TRUE, (leave, *stmt.body), loc=stmt.loc)
        pieces, jumps = self.pieces(stmt.body, team), leaves_loop(stmt.body)
        bound = frozenset(var for inner in visit.walk(stmt) for var in visit.bound(inner))

        def aged(touches: Sequence[Touch]) -> list[Touch]:
            return [attrs.evolve(touch, stale=touch.stale | bound) for touch in touches]

        # A jump may skip any barrier that follows it.
        left = _whole((), self.hazards.all(stmt, team)).tail if jumps else aged(self.join(pieces, team).tail)
        inner = self.join(pieces, team, left)
        if inner.cuts and not jumps:
            # An early barrier for the second trip can displace a late one, and leave more pending at the end.
            again = aged([touch for touch in inner.tail if touch not in left])
            if self.clashes(again, inner.head):
                inner = self.join(pieces, team, left := [*left, *again, *_whole((), self.hazards.all(stmt, team)).tail])
            else:
                left = again
        runs = isinstance(stmt, For) and not jumps and self.hazards.facts.range(stmt.extent)[0] > 0
        return _Piece((attrs.evolve(stmt, body=inner.code),), aged(inner.head), left, inner.cuts and runs)
