"""A barrier for a last value that one hand-written role leaves for another, where the program has none.

    role A: ...; sums[:] = total                 role A: ...; sums[:] = total; arrive(n)
    role B: ...; acc /= sums[:]           ->     role B: ...; sync(n); acc /= sums[:]

Published attention kernels end so, and count on A being the quicker. Nothing can order a write that follows all of
its role's barriers, and a reader that has passed all of its own can wait without holding anyone back.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from tilecore.analysis import Footprint, ThreadGroup, may_return
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Arrive,
    Async,
    Body,
    Buffer,
    Kernel,
    Launch,
    Note,
    Scope,
    Stmt,
    Sync,
    Threads,
    While,
    build,
    visit,
)
from tilecore_passes.transforms.place_barriers import free_barriers


@attrs.frozen
class JoinRoles:
    """Make a role wait for a shared tile that another role writes once, after both have passed their last barrier."""

    name = "join-roles"
    phase = Phase.LAYOUT
    after = ("infer-layouts",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        return visit.map_launch_bodies(kernel, lambda launch: _joined(launch, notes)).noting(notes)


class _Place(NamedTuple):
    """A statement of a role."""

    role: ThreadGroup
    at: int


def _joined(launch: Launch, notes: list[Note]) -> Body:
    last = list(itertools.takewhile(lambda stmt: isinstance(stmt, Threads), reversed(launch.body)))[::-1]
    roles = list(_innermost(last))
    bodies = {ThreadGroup(role.first, role.count): role.body for role in roles}
    are_apart = all(a.first + a.count <= b.first for a, b in itertools.pairwise(roles))
    if len(roles) < 2 or not are_apart or may_return(launch.body) or visit.find(launch.body, While):  # it may poll
        return launch.body
    parts = {group: [[stmt] for stmt in body] for group, body in bodies.items()}
    for (root, write, read), number in zip(_races(launch, bodies), free_barriers(launch), strict=False):
        barrier, count, loc = build.const(number), write.role.size + read.role.size, bodies[read.role][read.at].loc
        parts[write.role][write.at].append(Arrive(barrier, count, loc=loc))
        parts[read.role][read.at].insert(0, Sync(barrier, count, loc=loc))
        message = f"no barrier orders this read of `{root.name}` after another role's write, so one is added"
        notes.append(Note(JoinRoles.name, message, loc))

    def rebuilt(stmt: Stmt) -> Stmt:
        assert isinstance(stmt, Threads)
        own = parts.get(ThreadGroup(stmt.first, stmt.count)) if stmt in roles else None
        return attrs.evolve(stmt, body=tuple(map(rebuilt, stmt.body) if own is None else itertools.chain(*own)))

    return (*launch.body[: -len(last)], *map(rebuilt, last))


def _innermost(body: Sequence[Stmt]) -> Iterator[Threads]:
    """The roles of a chain of `if` and `elif`."""
    for role in (stmt for stmt in body if isinstance(stmt, Threads)):
        is_chain = role.body and all(isinstance(stmt, Threads) for stmt in role.body)
        yield from _innermost(role.body) if is_chain else (role,)


def _races(launch: Launch, bodies: dict[ThreadGroup, Body]) -> Iterator[tuple[Buffer, _Place, _Place]]:
    """Each tile that one statement alone writes, and the first statement of a later role that reads it."""
    endings = {group: _ending(body) for group, body in bodies.items() if group.is_whole_warps}
    if not any(ending.start for ending in endings.values()):
        return  # roles with no barriers of their own are ordered by `place-barriers`
    stmts = (stmt for stmt in visit.walk(launch.body) if not isinstance(stmt, Alloc))
    writers = collections.Counter(root for stmt in stmts for root in Footprint.own(stmt).written)
    for writer, reader in itertools.combinations(endings, 2):  # in one direction only, so that no waits form a cycle
        for at in endings[writer]:
            stmt = bodies[writer][at]
            tiles = (root for root in visit.buffers(stmt) if root.scope is Scope.SHARED and writers[root] == 1)
            for root in (root for root in tiles if root in Footprint.of(stmt).written and not visit.find(stmt, Async)):
                reads = (k for k, other in enumerate(bodies[reader]) if root in Footprint.of(other).read)
                if (first := next(reads, -1)) in endings[reader]:
                    yield root, _Place(writer, at), _Place(reader, first)


def _ending(body: Body) -> range:
    """The statements that follow a role's last barrier."""
    waits = [at for at, stmt in enumerate(body) if any(inner.synchronizes for inner in visit.walk(stmt))]
    return range(max(waits, default=-1) + 1, len(body))
