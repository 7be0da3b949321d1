"""Whether the threads of a tile operation agree: all of them reach it, and with the same operands.

`T.copy(X[tx // 64, :], tile)` has no meaning in a block of 128 threads, since each thread would move its share of
another row. In a role of threads 64 to 127 it copies row 1. So what `Uniformity` suspects is looked at again in the
launch as that role's threads see it, where `tx // 64` is a constant.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from tilecore.analysis import Definitions, Footprint, ThreadGroup, Uniformity, conjuncts, is_collective
from tilecore.ir import Body, Expr, For, If, Jump, Launch, Parallel, Stmt, Threads, Var, While, build, static, visit
from tilecore.ir.linear import Linear

__all__ = ["Disagreement", "RoleView", "disagreements", "for_each_thread", "some_threads_jump"]


class Disagreement(NamedTuple):
    """A tile operation whose threads may differ on a `value`."""

    operation: Stmt
    #: The operation itself, if the value is its operand. Else the loop or jump that may keep some threads from it.
    cause: Stmt
    value: Expr
    #: Whether the threads' indices alone make it differ, whatever the data.
    is_certain: bool = False


class _Divergence(NamedTuple):
    """A loop or a jump, and the value by which threads take it differently."""

    cause: Stmt
    value: Expr


def for_each_thread(expr: Expr, thread: Var, group: ThreadGroup) -> list[int | float] | None:
    """An expression's value in each of a group's threads, if it depends on nothing but the thread's index."""
    if not expr.pure or not expr.free <= {thread}:
        return None
    import numpy as np

    from tilecore.ir import semantics

    values = semantics.evaluate(expr, {thread: np.arange(group.first, group.first + group.size)})
    return list(np.broadcast_to(values, group.size).tolist())


class RoleView:
    """A launch without the code that a group never runs, and with constants for what its threads' indices settle."""

    def __init__(self, launch: Launch, group: ThreadGroup) -> None:
        self._group, self._thread, self._names = group, launch.thread, Definitions.of(launch.body)
        self.launch = attrs.evolve(launch, body=visit.rewrite(self._settled(launch.body), self._reached))

    @functools.cached_property
    def _uniformity(self) -> Uniformity:
        return Uniformity.of(self.launch)

    def diverges(self, stmt: Stmt) -> bool:
        """Whether the group's threads may run the bodies of a statement of the launch differently."""
        return any(map(self._uniformity.diverges, self._settled((stmt,))))

    def _settled(self, body: Body) -> Body:
        def constant(expr: Expr) -> Expr | None:
            is_exact = expr.dtype.is_integer or expr.dtype == "bool"
            values = for_each_thread(expr, self._thread, self._group) if is_exact and expr.free else None
            return build.const(values[0], expr.dtype) if values and len({*values}) == 1 else None

        return visit.rewrite_exprs(self._names.resolve(body), constant)

    def _reached(self, stmt: Stmt) -> Body | None:
        if isinstance(stmt, If) and (is_taken := static(stmt.condition)) is not None:
            return stmt.then if is_taken else stmt.otherwise
        if not isinstance(stmt, Threads):
            return None
        role = self._group.inside(stmt)
        return stmt.body if role.covers(self._group) else None if role.overlaps(self._group) else ()


def disagreements(launch: Launch) -> Iterator[Disagreement]:
    """Those of a launch whose roles have been found."""
    suspects = _Search(launch).within(launch.body, ThreadGroup(0, launch.threads), None)
    for group in dict.fromkeys(group for group, _ in suspects):
        search = _Search(seen := RoleView(launch, group).launch)
        for where, found in search.within(seen.body, group, None):
            if where == group:
                yield found._replace(is_certain=search.always_differs(found.value, group))


def some_threads_jump(launch: Launch) -> bool:
    """Whether a jump may take some threads past statements that stand among tile operations, and leave others there."""
    if not visit.find(launch.body, Jump):
        return False
    search = _Search(launch)
    nested = (body for stmt in visit.walk(launch.body) if _holds_tile_operations(stmt) for body in visit.bodies(stmt))
    return any(jump for body in (launch.body, *nested) for jump in search.jumps(body, build.TRUE))


def _holds_tile_operations(stmt: Stmt) -> bool:
    return not isinstance(stmt, Parallel) and is_collective(stmt)


class _Search:
    def __init__(self, launch: Launch) -> None:
        self.thread, self.uniformity = launch.thread, Uniformity.of(launch)

    def within(
        self, body: Body, group: ThreadGroup, divergence: _Divergence | None
    ) -> Iterator[tuple[ThreadGroup, Disagreement]]:
        """The disagreements in a body, each with its operation's threads. A `divergence` has come before it."""
        for stmt in body:
            if stmt.collective and divergence:
                yield group, Disagreement(stmt, *divergence)
            elif stmt.collective and not stmt.sees_threads:
                yield from ((group, Disagreement(stmt, stmt, value)) for value in self.varying_operands(stmt))
            if _holds_tile_operations(stmt):
                inside = divergence or (self.between_iterations(stmt) if isinstance(stmt, For | While) else None)
                for inner in visit.bodies(stmt):
                    yield from self.within(inner, group.inside(stmt), inside)
            divergence = divergence or _joined([jump for _, jump in self.jumps((stmt,), build.TRUE)])

    def varying_operands(self, stmt: Stmt) -> list[Expr]:
        return [value for value in visit.operands(stmt) if self.uniformity.varies(value)]

    def between_iterations(self, loop: For | While) -> _Divergence | None:
        """What may keep some threads from a loop's next iteration."""
        if bounds := self.varying_operands(loop):
            return _Divergence(loop, bounds[0])
        return _joined([jump for kind, jump in self.jumps(loop.body, build.TRUE) if kind != "continue"])

    def jumps(self, body: Body, guard: Expr) -> Iterator[tuple[str, _Divergence]]:
        """The jumps out of a body that only some threads may take. `guard` is what varies of the way to it."""
        for stmt in body:
            if isinstance(stmt, Jump) and guard is not build.TRUE:
                yield stmt.kind, _Divergence(stmt, guard)
            elif Footprint.of(stmt).leaves_control:
                for inner, test in zip(visit.bodies(stmt), self.ways_in(stmt), strict=False):
                    varying = [part for part in conjuncts(test) if self.uniformity.varies(part)]
                    found = self.jumps(inner, build.all_of([guard, *varying]))
                    yield from (x for x in found if x[0] == "return" or not isinstance(stmt, For | While))

    def ways_in(self, stmt: Stmt) -> tuple[Expr, ...]:
        """For each of a statement's bodies, a condition that holds in the threads that are there."""
        match stmt:
            case If(condition):
                return condition, build.negate(condition)
            case While(condition):
                return (condition,)
            case For(counter, extent):
                return (build.lt(counter, extent),)
            case Threads(first, count):
                return (ThreadGroup(first, count).includes(self.thread),)
        return (build.TRUE,) * len(visit.bodies(stmt))

    def always_differs(self, value: Expr, group: ThreadGroup) -> bool:
        if value.dtype.is_integer:
            value = Linear.of(value).split(lambda term, _: self.uniformity.varies(term))[0].expr()
        return len({*(for_each_thread(value, self.thread, group) or ())}) > 1


def _joined(jumps: list[_Divergence]) -> _Divergence | None:
    """The first of some jumps, with the condition for taking any of them."""
    stays = build.all_of(build.negate(jump.value) for jump in jumps)
    return _Divergence(jumps[0].cause, build.negate(stays)) if jumps else None
