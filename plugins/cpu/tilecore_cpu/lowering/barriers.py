"""Remove barriers. Threads run in lockstep, so only roles that wait for each other need anything in their place.

Those take turns. Each has a variable `place`: zero while it runs, or the number of the barrier that it has stopped at.
A stopped role passes over everything but the way back to that barrier, where it looks whether it may go on:

    A            if place == 0:  A;  arrive(1);  place = 7
    sync(1)      if place == 7 and released(1):  place = 0
    B            if place == 0:  B
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import attrs

from tilecore import ir
from tilecore.analysis import ThreadGroup, Uniformity
from tilecore.errors import UnsupportedError
from tilecore.ir import Body, Buffer, DType, Expr, If, Launch, Load, Scope, Stmt, Sync, Threads, Var, build, visit
from tilecore.ir.dtypes import BOOL, INT32
from tilecore_cpu.lowering.variables import assign, variable

_BARRIERS = 16
_FINISHED = -1


def without_barriers(launch: Launch) -> Body:
    """The launch must hold no jumps."""
    if not visit.find(launch.body, Sync):
        return launch.body
    uniformity = Uniformity.of(launch)

    def lowered(body: Body) -> Body:
        result: list[Stmt] = []
        for _, run in itertools.groupby(body, _may_stand_with_roles):
            stmts = tuple(run)
            names, roles = _roles(stmts) if _may_stand_with_roles(stmts[0]) else ((), [])
            if _are_apart(roles) and any(_meet(a, b, launch) for a, b in itertools.combinations(roles, 2)):
                result += visit.as_body((*names, *_Turns(launch, uniformity, roles).body()), roles[0])
            else:
                result += (visit.map_bodies(stmt, lowered) for stmt in stmts)
        return tuple(result)

    body = lowered(launch.body)
    for a, b in itertools.combinations(visit.find(body, Threads), 2):
        if _are_apart([a, b]) and (sync := _meet(a, b, launch)):
            raise _refusal(sync)
    for branch in visit.find(body, If):
        sides = Threads(0, 0, branch.then), Threads(0, 0, branch.otherwise)
        if uniformity.varies(branch.condition) and (sync := _meet(*sides, launch)):
            raise _refusal(sync)
    return visit.rewrite(body, lambda stmt: () if isinstance(stmt, Sync) else None)


def _refusal(stmt: Stmt) -> UnsupportedError:
    return UnsupportedError(
        "on the target 'cpu', threads wait for other threads' code only in neighbouring branches, each taken by one "
        "range of threads, that reach a numbered barrier together; end the branches before this barrier instead",
        stmt.loc,
    )


def _may_stand_with_roles(stmt: Stmt) -> bool:
    return isinstance(stmt, Threads | ir.Alloc) or (isinstance(stmt, ir.Let) and stmt.value.pure)


def _roles(body: Body) -> tuple[Body, list[Threads]]:
    """Declarations, and roles. A role that only divides itself further gives way to its parts."""
    names, roles = [], []
    for stmt in body:
        if not isinstance(stmt, Threads):
            names.append(stmt)
        elif all(map(_may_stand_with_roles, stmt.body)):
            inner_names, inner_roles = _roles(stmt.body)
            names += inner_names
            roles += inner_roles
        else:
            roles.append(stmt)
    return tuple(names), roles


def _are_apart(roles: list[Threads]) -> bool:
    groups = [ThreadGroup(role.first, role.count) for role in roles]
    return not any(a.overlaps(b) for a, b in itertools.combinations(groups, 2))


def _waits(code: Stmt | Body, role: Threads, launch: Launch) -> list[Sync]:
    """The barriers at which a role waits for threads outside it."""
    return [sync for sync in visit.find(code, Sync) if (sync.count or launch.threads) > role.count]


def _meet(a: Threads, b: Threads, launch: Launch) -> Sync | None:
    """A barrier at which two roles may wait for each other."""
    for first, second in itertools.product(_waits(a, a, launch), _waits(b, b, launch)):
        numbers = {ir.static(sync.barrier or build.ZERO) for sync in (first, second)}
        if len(numbers) == 1 or None in numbers:
            return second
    return None


class _Turns:
    def __init__(self, launch: Launch, uniformity: Uniformity, roles: list[Threads]) -> None:
        self.launch, self.uniformity, self.roles = launch, uniformity, roles
        #: For each barrier, how many threads are there, and how often it has opened.
        tables = [Buffer(name, build.shape_of([_BARRIERS]), INT32, Scope.SHARED) for name in ("waiting", "openings")]
        self.waiting, self.openings = tables
        self.declarations: list[Stmt] = [ir.Fill(build.whole(table), build.ZERO) for table in tables]
        self.moved = self.shared("moved", BOOL)

    def shared(self, name: str, dtype: DType) -> Load:
        read, declaration = variable(name, dtype, 0, Scope.SHARED)
        self.declarations += declaration
        return read

    def body(self) -> Body:
        turns = [_Turn(self, role) for role in self.roles]
        one_round = assign(self.moved, False), *(turn.body() for turn in turns)
        stuck = ir.Assert(self.moved, "deadlock: threads wait at a barrier that too few others reach")
        finished = build.all_of(build.eq(turn.place, _FINISHED) for turn in turns)
        return *self.declarations, ir.While(build.negate(finished), (*one_round, stuck))


class _Turn:
    def __init__(self, turns: _Turns, role: Threads) -> None:
        self.turns, self.role, self.stops = turns, role, 0
        self.place, self.barrier, self.seen = (turns.shared(name, INT32) for name in ("place", "barrier", "seen"))
        self.running = build.eq(self.place, 0)

    def body(self) -> Threads:
        end = If(self.running, (assign(self.place, _FINISHED), assign(self.turns.moved, True)))
        return attrs.evolve(self.role, body=(*self._sequence(self.role.body), end))

    def _sequence(self, body: Body) -> Iterator[Stmt]:
        """A value that is read after a stop waits in a variable, unless it can be computed again."""
        kept: dict[Var, Load] = {}
        pending: list[Stmt] = []
        for stmt in (visit.substitute(each, kept) for each in body):
            stops = bool(_waits(stmt, self.role, self.turns.launch))
            if stops or (isinstance(stmt, ir.Let) and stmt.value.pure):
                yield If(self.running, tuple(pending))
                yield from visit.as_body(self._resumable(stmt) if stops else None, stmt)
                pending = []
                continue
            if isinstance(stmt, ir.MakeTensor):
                raise UnsupportedError("the target 'cpu' cannot make a tensor in a role that waits", stmt.loc)
            pending.append(stmt)
            for var in () if visit.bodies(stmt) else visit.bound(stmt):
                kept[var], declaration = variable(var.name, var.dtype, var)
                pending += declaration
        yield If(self.running, tuple(pending))

    def _resumable(self, stmt: Stmt) -> Body:
        if any(map(self.turns.uniformity.varies, visit.operands(stmt))):
            raise _refusal(stmt)
        match stmt:
            case Sync(number, count):
                return self._stop(number or build.ZERO, count or sum(role.count for role in self.turns.roles))
            case If(condition, then, otherwise):
                taken = self.turns.shared("taken", BOOL)
                branch = If(taken, tuple(self._sequence(then)), tuple(self._sequence(otherwise)))
                return If(self.running, (assign(taken, condition),)), branch
            case ir.While(condition, body):
                return self._loop(condition, body, ())
            case ir.For(var, extent, body):
                counter, limit = (self.turns.shared(var.name, var.dtype) for _ in range(2))
                start = If(self.running, (assign(counter, 0), assign(limit, extent)))
                step = assign(counter, build.add(counter, 1))
                return start, *self._loop(build.lt(counter, limit), (*body, step), (ir.Let(var, counter),))
        raise _refusal(stmt)

    def _loop(self, condition: Expr, body: Body, names: Body) -> Body:
        first, going = self.stops + 1, self.turns.shared("going", BOOL)
        inner = tuple(self._sequence(body))
        within = build.all_of([build.le(first, self.place), build.le(self.place, self.stops)])
        again = assign(going, build.all_of([self.running, condition]))
        return assign(going, build.select(self.running, condition, within)), ir.While(going, (*names, *inner, again))

    def _stop(self, number: Expr, count: int) -> Body:
        self.stops += 1
        waiting, openings = (Load(each, (self.barrier,)) for each in (self.turns.waiting, self.turns.openings))
        moved = assign(self.turns.moved, True)
        arrive = (
            assign(self.barrier, build.floormod(build.cast(number, INT32), _BARRIERS)),
            assign(self.seen, openings),
            assign(waiting, build.add(waiting, self.role.count)),
            If(build.le(count, waiting), (assign(waiting, 0), assign(openings, build.add(openings, 1)))),
            assign(self.place, self.stops),
        )
        released = build.all_of([build.eq(self.place, self.stops), build.ne(openings, self.seen)])
        return If(self.running, (*arrive, moved)), If(released, (assign(self.place, 0), moved))
