"""A local buffer that several roles use becomes one for each, so that each role can be seen to agree on its own."""

from __future__ import annotations

import itertools
from typing import TypeGuard

import attrs

from tilecore.analysis import ThreadGroup
from tilecore.ir import Address, Alloc, Body, Buffer, Load, Scope, Stmt, Store, Threads, visit

__all__ = ["with_a_local_for_each_role"]


def with_a_local_for_each_role(body: Body) -> Body:
    """Each thread then uses only its own role's copy. Stores outside the roles go to every copy."""
    users: dict[Buffer, dict[ThreadGroup, None]] = {}
    kept = {buffer.root for buffer in visit.buffers(body) if buffer.root is not buffer}

    def scan(stmts: Body) -> None:
        for stmt in stmts:
            if _is_role(stmt):
                for buffer in visit.buffers(stmt):
                    users.setdefault(buffer, {})[ThreadGroup(stmt.first, stmt.count)] = None
            elif isinstance(stmt, Alloc | Store):
                places = visit.subexpressions(visit.operands(stmt))
                kept.update(place.buffer for place in places if isinstance(place, Load | Address))
            else:
                kept.update(visit.buffers(visit.map_bodies(stmt, lambda _: ())))
                for inner in visit.bodies(stmt):
                    scan(inner)

    scan(body)
    copies = {
        buffer: {group: attrs.evolve(buffer) for group in groups}
        for buffer, groups in users.items()
        if buffer.scope is Scope.LOCAL and buffer.root not in kept and len(groups) > 1 and _are_apart(list(groups))
    }

    def separated(stmt: Stmt) -> Body:
        if _is_role(stmt):
            group = ThreadGroup(stmt.first, stmt.count)
            return (visit.substitute(stmt, {old: new[group] for old, new in copies.items() if group in new}),)
        if isinstance(stmt, Alloc | Store) and stmt.buffer in copies:
            return tuple(attrs.evolve(stmt, buffer=copy) for copy in copies[stmt.buffer].values())
        return (visit.map_bodies(stmt, lambda inner: (new for old in inner for new in separated(old))),)

    return tuple(new for old in body for new in separated(old)) if copies else body


def _is_role(stmt: Stmt) -> TypeGuard[Threads]:
    """Whether it is a range of threads that does more than divide into smaller ones, as an `elif` does."""
    return isinstance(stmt, Threads) and not all(isinstance(inner, Threads) for inner in stmt.body)


def _are_apart(groups: list[ThreadGroup]) -> bool:
    return not any(a.overlaps(b) for a, b in itertools.combinations(groups, 2))
