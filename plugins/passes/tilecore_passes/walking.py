"""Traversals that know where they are: under which facts, and on which threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tilecore.ir import (
    Body,
    Buffer,
    Expr,
    Kernel,
    Launch,
    Mode,
    Scope,
    Stmt,
    Sync,
    SyncWarp,
    Threads,
    Var,
    build,
    visit,
)
from tilecore.ir.simplify import Facts

WARP = 32


class Team(NamedTuple):
    """The threads that run a statement."""

    first: int
    size: int

    def inside(self, stmt: Stmt) -> Team:
        return Team(stmt.first, stmt.count) if isinstance(stmt, Threads) else self

    @property
    def is_whole_warps(self) -> bool:
        return self.first % WARP == 0 and self.size % WARP == 0

    def covers(self, other: Team) -> bool:
        return self.first <= other.first and other.first + other.size <= self.first + self.size

    def includes(self, thread: Var) -> Expr:
        return build.all_of([build.le(self.first, thread), build.lt(thread, self.first + self.size)])


class Site(NamedTuple):
    facts: Facts
    team: Team

    @staticmethod
    def of(kernel: Kernel, launch: Launch) -> Site:
        return Site(Facts.of(kernel, launch), Team(0, launch.threads))

    def inside(self, stmt: Stmt, body: Body) -> Site:
        return Site(self.facts.within(stmt, body), self.team.inside(stmt))

    def after(self, stmt: Stmt) -> Site:
        return Site(self.facts.after(stmt), self.team)


def walk_at(body: Body, site: Site) -> Iterator[tuple[Stmt, Site]]:
    for stmt in body:
        yield stmt, site
        for inner in visit.bodies(stmt):
            yield from walk_at(inner, site.inside(stmt, inner))
        site = site.after(stmt)


def rewrite_at(body: Body, site: Site, rule: Callable[[Stmt, Site], visit.Replacement]) -> Body:
    """Rewrite outer statements first. What a rule returns is final; where it declines, the bodies are searched."""
    result: list[Stmt] = []
    for stmt in body:
        replacement = rule(stmt, site)
        if replacement is None:
            result.append(rewrite_within(stmt, site, rule))
        else:
            result += visit.as_body(replacement, stmt)
        site = site.after(stmt)
    return tuple(result)


def rewrite_within(stmt: Stmt, site: Site, rule: Callable[[Stmt, Site], visit.Replacement]) -> Stmt:
    return visit.map_bodies(stmt, lambda inner: rewrite_at(inner, site.inside(stmt, inner), rule))


def is_collective(code: Stmt | Iterable[Stmt]) -> bool:
    """Whether the code holds anything that a range of threads does together."""
    return any(stmt.collective for stmt in visit.walk(code))


def orders_roles(stmt: Stmt) -> bool:
    """Whether a statement may order some of the block's warps against others."""
    return stmt.barrier is not None if isinstance(stmt, Sync) else stmt.synchronizes and not isinstance(stmt, SyncWarp)


class Uses(NamedTuple):
    """The root buffers that some code reads and writes. None stands for anything but registers."""

    read: frozenset[Buffer | None]
    written: frozenset[Buffer | None]

    @staticmethod
    def of(code: Stmt | Iterable[Stmt]) -> Uses:
        effects = [(e.mode, e.region.buffer.root if e.region else None) for e in visit.effects(code)]
        read = frozenset(root for mode, root in effects if mode is not Mode.WRITE)
        return Uses(read, frozenset(root for mode, root in effects if mode is not Mode.READ))

    @property
    def touched(self) -> frozenset[Buffer | None]:
        return self.read | self.written

    def may_write(self, root: Buffer) -> bool:
        return root in self.written or (None in self.written and root.scope in (Scope.GLOBAL, Scope.SHARED))

    def conflicts(self, other: Uses) -> bool:
        """Whether the order of two pieces of code may matter."""
        if None in self.written | other.written:
            return True
        return not (self.written.isdisjoint(other.touched) and other.written.isdisjoint(self.read))
