"""Whether two accesses to memory may meet in one place from different threads.

Each index is split into terms. Terms that both accesses share cancel, those with few values are listed along with
the threads, and the rest only say that the index is known modulo their common divisor. So `A[128 * k + t]`, for
any `k` at all, is touched by thread `t` alone: the indices of different threads differ modulo 128.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import attrs

from tilecore.ir import (
    Address,
    Buffer,
    Copy,
    Effect,
    Expr,
    If,
    Kernel,
    Launch,
    Let,
    Mode,
    Parallel,
    Scope,
    Stmt,
    Timing,
    Var,
    build,
    visit,
)
from tilecore.ir.dtypes import INT32
from tilecore.ir.linear import Linear
from tilecore.ir.schedule import Async
from tilecore.ir.simplify import Facts
from tilecore_passes import tile_ops
from tilecore_passes.roles import conjuncts
from tilecore_passes.uniformity import Uniformity
from tilecore_passes.walking import WARP, Team

_MOST_CASES = 1 << 17


@attrs.frozen(eq=False)
class Touch:
    """An access by each thread of a team for which the `conditions` hold."""

    buffer: Buffer | None  # None: anything
    mode: Mode
    timing: Timing
    team: Team
    indices: tuple[Expr, ...] | None = None  # None: any element, by any of the threads
    conditions: tuple[Expr, ...] = ()
    #: Variables that may have had other values here than where the access is compared with another.
    stale: frozenset[Var] = frozenset()
    #: Whether the threads of each warp have waited for each other since.
    warp_synced: bool = False
    #: A role whose own barrier lies between the access and what it is compared with. Other threads pass that by.
    behind: Team | None = None


class Hazards:
    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.launch, self.facts, self.uniformity = launch, Facts.of(kernel, launch), Uniformity.of(launch)
        effects = visit.effects(launch.body)
        self._written = {e.region.buffer.root if e.region else None for e in effects if e.mode is not Mode.READ}
        self._registers: dict[Var, int] = {}
        self._known: dict[tuple[Touch, Touch], bool] = {}
        self._values: dict[Var, Expr] = {}
        for let in visit.find(launch.body, Let):
            if let.value.pure and not let.value.dtype.is_float:
                value = visit.substitute(let.value, self._values)
                self._values.update({let.var: value} if value.size < 256 else {})

    def own(self, stmt: Stmt, team: Team) -> list[Touch]:
        """What a statement touches, apart from the statements within it."""
        effects = [effect for effect in visit.own_effects(stmt) if self._matters(effect)]
        exact = bool(effects) and not any(isinstance(operand, Address) for operand in visit.operands(stmt))
        touches = []
        for effect in effects:
            region = effect.region
            indices = region.starts if region and exact and not region.axes else None
            touch = Touch(region.buffer if region else None, effect.mode, effect.timing, team)
            touches.append(attrs.evolve(touch, indices=visit.substitute(indices, self._values)))
        return touches

    def all(self, stmt: Stmt, team: Team) -> list[Touch]:
        """All that a statement touches, however often its parts run."""
        if not any(map(self._matters, visit.effects(stmt))):
            return []
        bound = frozenset(var for inner in visit.walk(stmt) if visit.bodies(stmt) for var in visit.bound(inner))
        return [attrs.evolve(touch, stale=touch.stale | bound) for touch in self._within(stmt, team)]

    def _within(self, stmt: Stmt, team: Team) -> Iterator[Touch]:
        stmt = tile_ops.expand(stmt) if isinstance(stmt, Copy) else stmt
        yield from self.own(stmt, team)
        for body in visit.bodies(stmt):
            touches = [touch for inner in body for touch in self._within(inner, team.inside(stmt))]
            if isinstance(stmt, If):
                condition = visit.substitute(stmt.condition, self._values)
                more = tuple(conjuncts(condition)) if body is stmt.then else (build.negate(condition),)
                touches = [attrs.evolve(touch, conditions=touch.conditions + more) for touch in touches]
            elif isinstance(stmt, Async):
                touches = [attrs.evolve(touch, timing=Timing.BEGINS, indices=None) for touch in touches]
            elif isinstance(stmt, Parallel):
                touches = [self._by_thread(touch, stmt) for touch in touches]
            yield from touches

    def _by_thread(self, touch: Touch, loop: Parallel) -> Touch:
        layout, thread, register = loop.layout, self.launch.thread, Var("r", INT32)
        if layout is None:
            return attrs.evolve(touch, indices=None)
        self._registers[register] = layout.register_count
        position = layout.indices(thread, register)
        active = [Team(layout.first, layout.thread_count).includes(thread), *map(build.lt, position, layout.shape)]
        active += [layout.is_first_replica(thread)] if touch.mode is not Mode.READ else []
        values = {var: build.cast(index, var.dtype) for var, index in zip(loop.vars, position, strict=True)}
        indices, conditions = visit.substitute((touch.indices, touch.conditions), values)
        return attrs.evolve(touch, indices=indices, conditions=(*conditions, *active), stale=touch.stale | {register})

    def _matters(self, effect: Effect) -> bool:
        if effect.region is None:
            return True
        root = effect.region.buffer.root
        return root.scope is Scope.SHARED or (root.scope is Scope.GLOBAL and not self._written.isdisjoint((root, None)))

    def between(self, earlier: Touch, later: Touch) -> bool:
        """Whether a barrier must stand between two accesses."""
        if earlier.mode is later.mode is not Mode.WRITE:
            return False
        if earlier.team == later.team and earlier.team.size == 1:
            return False
        if any(one.behind and one.behind.covers(other.team) for one, other in ((earlier, later), (later, earlier))):
            return False
        a, b = earlier.buffer, later.buffer
        if a is None or b is None:
            return True
        if a.root is not b.root:
            starts = self.launch.placement.get(a.root), self.launch.placement.get(b.root)
            if starts[0] is None or starts[1] is None:
                return False
            return starts[0] < starts[1] + b.root.nbytes and starts[1] < starts[0] + a.root.nbytes
        if a is not b or earlier.indices is None or later.indices is None:
            return True
        if (earlier, later) not in self._known:
            self._known[earlier, later] = self._threads_meet(earlier, later)
        return self._known[earlier, later]

    def _values_of(self, var: Var) -> range:
        if var in self._registers:
            return range(self._registers[var])
        low, high = self.facts.range(var) if var.dtype.is_integer else (0, _MOST_CASES)
        return range(low, min(high, low + _MOST_CASES) + 1)

    def _threads_meet(self, earlier: Touch, later: Touch) -> bool:
        import numpy as np

        assert earlier.indices is not None and later.indices is not None
        stale = earlier.stale | later.stale
        sums: tuple[list[Linear], list[Linear]] = [], []
        for a, b in zip(map(Linear.of, earlier.indices), map(Linear.of, later.indices), strict=True):
            common, rest = a.split(
                lambda term, factor: (
                    b.terms.get(term) == factor  # noqa: B023
                    and term.pure
                    and stale.isdisjoint(term.free)
                    and not self.uniformity.varies(term)
                )
            )
            sums[0].append(rest)
            sums[1].append(b - common)
        cases = [self._cases(touch, indices) for touch, indices in zip((earlier, later), sums, strict=True)]
        threads = [given[self.launch.thread] for given in cases]
        if not all(map(len, threads)):
            return False
        places = np.zeros(len(threads[0]) + len(threads[1]), np.int64)
        for pair in zip(*sums, strict=True):
            parts = [self._listed(index, given) for index, given in zip(pair, cases, strict=True)]
            index, modulus = np.concatenate([part[0] for part in parts]), math.gcd(*(part[1] for part in parts))
            index = index % modulus if modulus else index - index.min()
            places = np.unique(places * (index.max() + 1) + index, return_inverse=True)[1]
        owners = np.concatenate(threads) // (WARP if earlier.warp_synced else 1)
        first = np.arange(len(places)) < len(threads[0])
        both = np.intersect1d(places[first], places[~first])
        some_owner = np.zeros(places.max() + 1, np.int64)
        some_owner[places] = owners
        return bool(np.isin(places[owners != some_owner[places]], both).any())

    def _cases(self, touch: Touch, indices: list[Linear]) -> dict[Var, Any]:
        """Every combination of a thread with values of the variables that have fewest, where the conditions hold."""
        import numpy as np

        from tilecore.ir import semantics

        spans = {self.launch.thread: range(touch.team.first, touch.team.first + touch.team.size)}
        terms = [term for index in indices for term in index.terms if term.pure]
        variables = [expr for expr in visit.subexpressions(terms) if isinstance(expr, Var)]
        for var in sorted(variables, key=lambda var: (var not in self._registers, len(self._values_of(var)))):
            if var not in spans and math.prod(map(len, spans.values())) * len(self._values_of(var)) <= _MOST_CASES:
                spans[var] = self._values_of(var)
        grid = np.indices([len(span) for span in spans.values()]).reshape(len(spans), -1)
        given = {var: row + span.start for (var, span), row in zip(spans.items(), grid, strict=True)}
        active = np.ones(grid.shape[1], bool)
        for condition in touch.conditions:
            if condition.pure and condition.free <= given.keys():
                active &= semantics.evaluate(condition, given)
        return {var: values[active] for var, values in given.items()}

    def _listed(self, index: Linear, given: dict[Var, Any]) -> tuple[Any, int]:
        """An index's value in each case, and the modulus that this is true to (0 where it is exact)."""
        import numpy as np

        from tilecore.ir import semantics

        values, modulus = np.full(len(given[self.launch.thread]), index.constant), 0
        for term, factor in index.terms.items():
            if term.pure and term.free <= given.keys():
                values = values + semantics.evaluate(term, given).astype(np.int64) * factor
            else:
                modulus = math.gcd(modulus, factor * self.facts.divisor(term))
        return values, modulus
