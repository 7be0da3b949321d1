"""A walk that knows where it is: at which position, inside which statements, on which threads, under which facts.

    for k in range(n):      # position (0,)
        if k < 8:           # position (0, 0, 0): statement 0, its body 0, statement 0 there
            x[k] = 1        # position (0, 0, 0, 0, 0), where the facts prove `k < 8`

Facts only flow forward: a condition holds within its branch, and a promise for the rest of its body.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self, TypeVar

from tilecore.ir import WARP, Assume, Body, Expr, If, Kernel, Launch, Layout, Stmt, Threads, Var, build, visit
from tilecore.ir.simplify import Facts

__all__ = [
    "Path",
    "Position",
    "Rule",
    "Site",
    "ThreadGroup",
    "nested_bodies",
    "rewrite_at",
    "rewrite_bodies",
    "rewrite_within",
    "walk_at",
]

#: Leads to a nested body. For each level, it has a statement's index and the number of one of its `visit.bodies`.
Path = tuple[int, ...]
#: Leads to a statement: the path to its body, and then its index there.
Position = tuple[int, ...]

S = TypeVar("S", bound=Stmt)


class ThreadGroup(NamedTuple):
    """Consecutive threads of a block that run a statement together."""

    first: int
    size: int

    @staticmethod
    def of(layout: Layout) -> ThreadGroup:
        """The threads that a layout spreads its elements over."""
        return ThreadGroup(layout.first, layout.thread_count)

    def inside(self, stmt: Stmt) -> ThreadGroup:
        return ThreadGroup(stmt.first, stmt.count) if isinstance(stmt, Threads) else self

    @property
    def is_whole_warps(self) -> bool:
        return self.first % WARP == 0 and self.size % WARP == 0

    def covers(self, other: ThreadGroup) -> bool:
        return self.first <= other.first and other.first + other.size <= self.first + self.size

    def overlaps(self, other: ThreadGroup) -> bool:
        return self.first < other.first + other.size and other.first < self.first + self.size

    def includes(self, thread: Var) -> Expr:
        return build.all_of([build.le(self.first, thread), build.lt(thread, self.first + self.size)])


class Site:
    """A statement's place in a launch. The facts are worked out only if they are asked for."""

    __slots__ = ("_facts", "enclosing", "group", "position")

    def __init__(
        self,
        facts: Callable[[], Facts],
        group: ThreadGroup,
        position: Position = (0,),
        enclosing: tuple[Stmt, ...] = (),
    ) -> None:
        self._facts, self.group, self.position = facts, group, position
        #: The statements around it, outermost first.
        self.enclosing = enclosing

    @classmethod
    def of(cls, kernel: Kernel, launch: Launch) -> Self:
        """The site of a launch's first statement."""
        return cls(functools.cache(lambda: Facts.of(kernel, launch)), ThreadGroup(0, launch.threads))

    @property
    def facts(self) -> Facts:
        return self._facts()

    def inside(self, stmt: Stmt, body: Body, number: int = 0) -> Self:
        """The site of the first statement in one of the bodies of the statement here."""
        learns = isinstance(stmt, If | Threads)
        facts = functools.cache(lambda: self.facts.within(stmt, body)) if learns else self._facts
        return type(self)(facts, self.group.inside(stmt), (*self.position, number, 0), (*self.enclosing, stmt))

    def after(self, stmt: Stmt) -> Self:
        """The site of the statement that follows the one here."""
        facts = self._facts
        if isinstance(stmt, Assume):
            known = self.facts.after(stmt)  # at once, or a long run of promises would recurse
            facts = lambda: known  # noqa: E731
        return type(self)(facts, self.group, (*self.position[:-1], self.position[-1] + 1), self.enclosing)

    def binding(self, code: Body) -> Self:
        """This site, knowing also the ranges of the variables that new code binds."""
        return type(self)(functools.cache(lambda: self.facts.binding(code)), self.group, self.position, self.enclosing)

    def along(self, body: Body) -> Iterator[tuple[Stmt, Self]]:
        """Each statement of the body that begins here, with its site."""
        site = self
        for stmt in body:
            yield stmt, site
            site = site.after(stmt)

    def map_bodies(self, stmt: S, change: Callable[[Body, Self], Iterable[Stmt]]) -> S:
        """Replace each body of the statement here."""
        numbers = itertools.count()
        return visit.map_bodies(stmt, lambda body: change(body, self.inside(stmt, body, next(numbers))))


Rule = Callable[[Stmt, Site], visit.Replacement]


def walk_at(body: Body, site: Site) -> Iterator[tuple[Stmt, Site]]:
    """Every statement with its site, each before those within it."""
    for stmt, here in site.along(body):
        yield stmt, here
        for number, inner in enumerate(visit.bodies(stmt)):
            yield from walk_at(inner, here.inside(stmt, inner, number))


def rewrite_at(body: Body, site: Site, rule: Rule) -> Body:
    """Rewrite outer statements first. What a rule returns is final; where it declines, the bodies are searched."""
    result: list[Stmt] = []
    for stmt, here in site.along(body):
        replacement = rule(stmt, here)
        if replacement is None:
            result.append(rewrite_within(stmt, here, rule))
        else:
            result += visit.as_body(replacement, stmt)
    return tuple(result)


def rewrite_within(stmt: S, site: Site, rule: Rule) -> S:
    """Apply `rewrite_at` to each of a statement's bodies."""
    return site.map_bodies(stmt, lambda inner, here: rewrite_at(inner, here, rule))


def nested_bodies(path: Path, at: int, stmt: Stmt) -> Iterator[tuple[Path, Body]]:
    """Each body of the statement at index `at` of the body at `path`, with its own path."""
    return (((*path, at, number), body) for number, body in enumerate(visit.bodies(stmt)))


def rewrite_bodies(body: Body, change: Callable[[Path, Body], Iterable[Stmt]], path: Path = ()) -> Body:
    """Rewrite whole bodies, inner ones first, so that a body's indices still hold when its turn comes."""

    def within(at: int, stmt: Stmt) -> Stmt:
        numbers = itertools.count()
        return visit.map_bodies(stmt, lambda inner: rewrite_bodies(inner, change, (*path, at, next(numbers))))

    return tuple(change(path, tuple(itertools.starmap(within, enumerate(body)))))
