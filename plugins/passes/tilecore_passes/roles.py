"""Branches on the thread index that hold tile operations, and fragments that are really per-thread arrays."""

from __future__ import annotations

import math

import attrs

from tilecore.context import PassContext, Phase
from tilecore.errors import TileError
from tilecore.ir import (
    Alloc,
    Body,
    Buffer,
    Copy,
    Expr,
    Fill,
    If,
    Kernel,
    Launch,
    Let,
    Op,
    Parallel,
    Scope,
    Stmt,
    Store,
    Threads,
    Var,
    build,
    visit,
)
from tilecore_passes import tile_ops
from tilecore_passes.uniformity import Uniformity
from tilecore_passes.walking import Team, is_collective, orders_roles


@attrs.frozen
class FindRoles:
    """Turn `if thread < 128:` around tile operations into the range of threads that carries them out."""

    name = "find-roles"
    phase = Phase.PREPARE
    after = ("lower-var-init", "simplify")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, _with_roles)


def _with_roles(launch: Launch) -> Body:
    if launch.thread not in visit.free_vars(launch.body):
        return launch.body
    uniformity = Uniformity.of(launch)
    values: dict[Var, Expr] = {}

    def convert(body: Body, team: Team) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, Let) and stmt.value.pure and launch.thread in stmt.value.free | values.keys():
                values[stmt.var] = visit.substitute(stmt.value, values)
            if isinstance(stmt, If) and uniformity.varies(stmt.condition) and _is_role(stmt):
                result += visit.as_body(branches(stmt, team), stmt)
            else:
                result.append(visit.map_bodies(stmt, lambda inner: convert(inner, team.inside(stmt))))  # noqa: B023
        return tuple(result)

    def branches(stmt: If, team: Team) -> Body:
        parts = conjuncts(stmt.condition)
        uniform = [part for part in parts if not uniformity.varies(part)]
        if uniform:
            inner = attrs.evolve(stmt, condition=build.all_of(part for part in parts if part not in uniform))
            return (If(build.all_of(uniform), branches(inner, team), convert(visit.duplicate(stmt.otherwise), team)),)
        taken = _threads_where(visit.substitute(stmt.condition, values), launch.thread, team)
        if taken is None:
            return (_per_thread(stmt),)
        roles: list[Stmt] = []
        for chosen, body in ((True, stmt.then), (False, stmt.otherwise)):
            threads = [team.first + at for at, flag in enumerate(taken) if flag == chosen]
            if threads and body:
                role = Team(threads[0], len(threads))
                if threads[-1] == role.first + role.size - 1:
                    roles.append(Threads(*role, convert(body, role)))
                else:
                    roles.append(_per_thread(If(stmt.condition if chosen else build.negate(stmt.condition), body)))
        return tuple(roles)

    return convert(launch.body, Team(0, launch.threads))


def _is_role(stmt: If) -> bool:
    return is_collective(stmt) or any(map(orders_roles, visit.walk(stmt)))


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Op) and condition.name == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [condition]


def _threads_where(condition: Expr, thread: Var, team: Team) -> list[bool] | None:
    if not condition.pure or not condition.free <= {thread}:
        return None
    import numpy as np

    from tilecore.ir import semantics

    taken = semantics.evaluate(condition, {thread: np.arange(team.first, team.first + team.size)})
    return [bool(flag) for flag in np.broadcast_to(taken, team.size)]


def _per_thread(stmt: If) -> If:
    for inner in visit.walk(stmt):
        if inner.collective:
            raise TileError(
                "this tile operation stands under a condition that differs between threads; such a condition "
                "must pick one consecutive range of threads by their index alone, such as `tx < 128`",
                inner.loc,
            )
    return stmt


#: The most elements of a fragment that every thread may hold.
SMALL_FRAGMENT = 64


@attrs.frozen
class PrivatizeFragments:
    """Give each thread its own copy of a small fragment that only per-thread code computes with."""

    name = "privatize-fragments"
    phase = Phase.PREPARE
    after = ("find-roles",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launches(kernel, _privatized)


def _privatized(launch: Launch) -> Launch:
    roots = _candidates(launch)
    if not roots:
        return launch
    private = rescoped(launch.body, roots, Scope.LOCAL)

    def serial(stmt: Stmt) -> Body | None:
        if isinstance(stmt, Copy | Fill) and stmt.dst.buffer.scope is Scope.LOCAL:
            return tile_ops.serially(tile_ops.expand(stmt))
        return None

    return attrs.evolve(launch, body=visit.rewrite(private, serial))


def _candidates(launch: Launch) -> list[Buffer]:
    """Fragments that are only filled whole, read, and stored to by all threads at an index that they agree on."""
    fragments = [b for b in visit.buffers(launch.body) if b.scope is Scope.FRAGMENT]
    if not fragments:
        return []
    uniformity = Uniformity.of(launch)
    refused: set[Buffer] = set(launch.layouts)
    scalar: set[Buffer] = set()

    def scan(body: Body, in_loop: bool) -> None:
        for stmt in body:
            for load in visit.loads(visit.operands(stmt)):
                (refused if any(map(uniformity.varies, load.indices)) else scalar).add(load.buffer.root)
            roots = [effect.region.buffer.root for effect in stmt.effects() if effect.region]
            if isinstance(stmt, Store) and not in_loop and not any(map(uniformity.varies, stmt.indices)):
                scalar.update(roots)
            elif isinstance(stmt, Copy) and stmt.src.buffer.scope is not Scope.FRAGMENT and not stmt.combine:
                pass
            elif not isinstance(stmt, Fill | Alloc):
                refused.update(roots)
            for inner in visit.bodies(stmt):
                scan(inner, in_loop or isinstance(stmt, Parallel))

    scan(launch.body, False)
    return [b for b in fragments if b in scalar and b not in refused and math.prod(b.dims) <= SMALL_FRAGMENT]


def rescoped(body: Body, roots: list[Buffer], scope: Scope) -> Body:
    """Move root buffers, with their views, to another scope."""
    moved = {root: attrs.evolve(root, scope=scope) for root in roots}
    views = {b: attrs.evolve(b, scope=scope, base=moved[b.base]) for b in visit.buffers(body) if b.base in moved}
    return visit.substitute(body, moved | views)
