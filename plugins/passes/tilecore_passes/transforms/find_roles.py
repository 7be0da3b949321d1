"""Branches on the thread index that hold tile operations become roles: ranges of threads that run them together."""

from __future__ import annotations

import itertools

import attrs

from tilecore.analysis import (
    Definitions,
    Footprint,
    ThreadGroup,
    Uniformity,
    conjuncts,
    is_collective,
    may_return,
    orders_roles,
)
from tilecore.context import PassContext, Phase
from tilecore.errors import TileError
from tilecore.ir import Body, Expr, For, If, Jump, Kernel, Launch, Scope, Stmt, Threads, While, build, visit
from tilecore_passes.analysis.agreement import for_each_thread
from tilecore_passes.rewriting.role_locals import with_a_local_for_each_role

__all__ = ["FindRoles"]


@attrs.frozen
class FindRoles:
    """Turn `if thread < 128:` around tile operations into the range of threads that carries them out."""

    name = "find-roles"
    phase = Phase.PREPARE
    after = ("lower-var-init", "simplify")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, _with_roles)


def _with_roles(launch: Launch) -> Body:
    if launch.thread not in Footprint.of(launch.body).used:
        return launch.body
    launch = attrs.evolve(launch, body=_without_early_returns(launch))
    launch = attrs.evolve(launch, body=_without_continues(launch))
    # What differs between two roles may be the same within each, which shows only once they have been found.
    while True:
        body, undecided = _converted(launch)
        if not undecided:
            return body
        if (body := with_a_local_for_each_role(body)) == launch.body:
            raise TileError(
                "this tile operation stands under a condition that differs between threads; such a condition "
                "must pick one consecutive range of threads by their index alone, such as `tx < 128`",
                undecided[0].loc,
            )
        launch = attrs.evolve(launch, body=body)


def _without_early_returns(launch: Launch) -> Body:
    """After `if thread >= 128: return`, the tile operations are the other threads' work. They go in an `else`."""
    if not may_return(launch.body):
        return launch.body
    uniformity, names = Uniformity.of(launch), Definitions.of(launch.body)

    def needs_every_thread(stmt: Stmt) -> bool:
        is_role = isinstance(stmt, If) and uniformity.varies(stmt.condition)
        return stmt.collective or (not is_role and any(map(needs_every_thread, itertools.chain(*visit.bodies(stmt)))))

    def leaves_a_range(condition: Expr) -> bool:
        leaves = for_each_thread(names.resolve(condition), launch.thread, ThreadGroup(0, launch.threads)) or ()
        return [has_left for has_left, _ in itertools.groupby(leaves)].count(False) == 1

    def to_the_end(body: Body) -> Body:
        """Rewrite a body that nothing follows."""
        last = max((at for at, stmt in enumerate(body) if needs_every_thread(stmt)), default=0)
        if body and isinstance(body[-1], If):
            body = (*body[:-1], visit.map_bodies(body[-1], to_the_end))
        for at in reversed(range(last)):
            match stmt := body[at]:
                case If(condition, (*before, Jump("return")), ()) if leaves_a_range(condition):
                    body = (*body[:at], attrs.evolve(stmt, then=tuple(before), otherwise=body[at + 1 :]))
        return body

    return to_the_end(launch.body)


def _without_continues(launch: Launch) -> Body:
    """What follows `if thread >= 20: continue` goes in an `else`, so that the loop can have barriers."""
    if not visit.find(launch.body, Jump):
        return launch.body
    varies = Uniformity.of(launch).varies

    def rule(loop: Stmt) -> Stmt | None:
        if not isinstance(loop, For | While) or not (is_collective(loop) or _reads_what_it_writes(loop)):
            return None
        body = loop.body
        for at in reversed(range(len(body))):
            if is_collective(stmt := body[at]) or any(each.synchronizes for each in visit.walk(stmt)):
                break
            match stmt:
                case If(condition, (*before, Jump("continue")), ()) if varies(condition):
                    body = (*body[:at], attrs.evolve(stmt, then=tuple(before), otherwise=body[at + 1 :]))
        return None if body is loop.body else attrs.evolve(loop, body=body)

    return visit.rewrite(launch.body, rule)


def _reads_what_it_writes(loop: Stmt) -> bool:
    """Whether its threads may pass values to each other."""
    uses = Footprint.of(loop)
    return any(root and root.scope in (Scope.SHARED, Scope.GLOBAL) for root in uses.read & uses.written)


def _converted(launch: Launch) -> tuple[Body, list[Stmt]]:
    """The body with the roles that can be told so far, and the tile operations still under a divergent branch."""
    uniformity, names = Uniformity.of(launch), Definitions.of(launch.body)
    undecided: list[Stmt] = []

    def per_thread(stmt: If) -> If:
        undecided.extend(inner for inner in visit.walk(stmt) if inner.collective)
        return stmt

    def convert(body: Body, group: ThreadGroup) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, If) and uniformity.varies(stmt.condition) and _is_role(stmt):
                result += visit.as_body(branches(stmt, group), stmt)
            else:
                result.append(visit.map_bodies(stmt, lambda inner: convert(inner, group.inside(stmt))))  # noqa: B023
        return tuple(result)

    def branches(stmt: If, group: ThreadGroup) -> Body:
        parts = conjuncts(stmt.condition)
        uniform = [part for part in parts if not uniformity.varies(part)]
        if uniform:
            inner = attrs.evolve(stmt, condition=build.all_of(part for part in parts if part not in uniform))
            return (If(build.all_of(uniform), branches(inner, group), convert(visit.duplicate(stmt.otherwise), group)),)
        taken = for_each_thread(names.resolve(stmt.condition), launch.thread, group)
        if taken is None:
            return (per_thread(stmt),)
        roles: list[Stmt] = []
        for chosen, body in ((True, stmt.then), (False, stmt.otherwise)):
            threads = [group.first + at for at, flag in enumerate(taken) if bool(flag) == chosen]
            if threads and body:
                role = ThreadGroup(threads[0], len(threads))
                if threads[-1] == role.first + role.size - 1:
                    roles.append(Threads(*role, convert(body, role)))
                else:
                    roles.append(per_thread(If(stmt.condition if chosen else build.negate(stmt.condition), body)))
        return tuple(roles)

    return convert(launch.body, ThreadGroup(0, launch.threads)), undecided


def _is_role(stmt: If) -> bool:
    return is_collective(stmt) or any(map(orders_roles, visit.walk(stmt)))
