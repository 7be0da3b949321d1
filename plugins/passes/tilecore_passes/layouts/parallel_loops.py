"""A parallel loop as layout inference sees it: a shape, a thread group, and the elements that an iteration touches."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple, Self

import attrs

from tilecore.analysis import (
    Definitions,
    Footprint,
    Liveness,
    Position,
    Site,
    ThreadGroup,
    Uniformity,
    accesses,
    own_accesses,
    walk_at,
)
from tilecore.ir import (
    Atomic,
    Buffer,
    CallExtern,
    Copy,
    Expr,
    Fill,
    Launch,
    Mode,
    Parallel,
    Scope,
    Stmt,
    Var,
    build,
    int_of,
    static,
    visit,
)
from tilecore.ir.linear import Linear
from tilecore.ir.ops import COMBINERS
from tilecore.ir.simplify import Facts

__all__ = ["Element", "ParallelLoop", "element_accesses", "parallel_loops"]


class Element(NamedTuple):
    """What layouts depend on, of an `Access`: two that agree in these are one and the same to the solver.

    `indices` is None where it is not one known element. Such a use is always made through shared memory.
    """

    buffer: Buffer
    indices: tuple[Expr, ...] | None
    mode: Mode


@attrs.frozen(eq=False)
class ParallelLoop:
    """A parallel loop of constant shape, with the elements of fragments and of memory that it touches."""

    parallel: Parallel
    shape: tuple[int, ...]
    group: ThreadGroup
    facts: Facts
    thread: Var
    fragments: tuple[Element, ...]
    memory: tuple[Element, ...]
    #: Whether only one thread may run each iteration, because replicas would disagree or repeat an effect.
    unrepeatable: bool
    #: Whether the program can tell which thread runs an iteration.
    visible: bool
    #: The tensors that may start at any address.
    unaligned: tuple[Buffer, ...] = ()

    @classmethod
    def of(cls, stmt: Parallel | Copy | Fill, site: Site, thread: Var, uniformity: Uniformity | None = None) -> Self:
        parallel = stmt if isinstance(stmt, Parallel) else stmt.as_loop()
        facts = site.facts if parallel is stmt else site.facts.binding(parallel)
        found, uses = element_accesses(parallel, facts), Footprint.of(parallel)

        def is_reducer(buffer: Buffer) -> bool:
            kinds = {(access.mode, access.op) for access in accesses(parallel) if access.root is buffer}
            return len(kinds) == 1 and kinds.pop()[1] in COMBINERS

        fragments = tuple(
            access._replace(indices=None) if access.mode is Mode.UPDATE and not is_reducer(access.buffer) else access
            for access in found
            if access.buffer.scope is Scope.FRAGMENT
        )
        memory = tuple(a for a in found if a.buffer.scope in (Scope.GLOBAL, Scope.SHARED))
        uniformity = uniformity or Uniformity({thread}, set())
        unrepeatable = uses.writes(Scope.FRAGMENT, Scope.LOCAL) and _replicas_could_differ(parallel, uniformity)
        shape, visible = tuple(map(int_of, parallel.extents)), uniformity.sees_thread(parallel)
        return cls(parallel, shape, site.group, facts, thread, fragments, memory, unrepeatable, visible)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def depends(self, access: Element) -> list[Var]:
        """The loop's variables that an access's element depends on."""
        return [var for var in self.parallel.vars if any(var in index.free for index in access.indices or ())]

    def reach(self, access: Element) -> int:
        """About how many elements an access touches. An index that the loop has loaded may be any."""
        named = {var for stmt in visit.walk(self.parallel.body) for var in visit.bound(stmt)}
        if any(index.free & named for index in access.indices or ()):
            return self.size
        extents = dict(zip(self.parallel.vars, self.shape, strict=True))
        count = math.prod(extents[var] for var in self.depends(access))
        sums = [Linear.of(index).terms for index in access.indices or ()]
        if all(term in extents or term.free.isdisjoint(extents) for terms in sums for term in terms):
            spans = (1 + sum(abs(terms.get(var, 0)) * (n - 1) for var, n in extents.items()) for terms in sums)
            return min(count, math.prod(spans))  # windows that overlap, as in `x[2 * i + k]`
        return count

    def row_divisor(self, access: Element, width: int) -> int:
        """The greatest divisor of `width` that every row of an access's buffer starts on."""
        if access.buffer.root in self.unaligned:
            return 1
        rows = zip(access.indices or (), build.strides_of(access.buffer)[:-1], strict=False)
        return math.gcd(width, *(self.facts.divisor(index) * self.facts.divisor(step) for index, step in rows))

    def axes_in(self, other: ParallelLoop) -> list[int] | None:
        """For each of this loop's axes, the one of another that runs along the same axis of a fragment of both."""
        for own, theirs in itertools.product(self.fragments, other.fragments):
            if own.buffer is theirs.buffer and (here := self.axes_of(own)) and (there := other.axes_of(theirs)):
                pairs = {a: b for a, b in zip(here, there, strict=True) if a is not None and b is not None}
                if len(pairs) == len(self.shape) == len(other.shape):
                    return [pairs[axis] for axis in range(len(self.shape))]
        return [*range(len(self.shape))] if self.shape == other.shape else None

    def axes_of(self, access: Element) -> list[int | None] | None:
        """For each axis of the buffer, the loop's axis that indexes it, if each index is a bare variable or zero."""
        if access.indices is None:
            return None
        variables = self.parallel.vars
        axes = [variables.index(index) if index in variables else None for index in access.indices]
        plain = all(
            axis is not None or (index is build.ZERO and extent == 1)
            for axis, index, extent in zip(axes, access.indices, access.buffer.dims, strict=True)
        )
        named = [axis for axis in axes if axis is not None]
        return axes if plain and len(set(named)) == len(named) else None

    def inner_axis(self, access: Element) -> int | None:
        """The loop's axis that runs along an access's last index."""
        last = Linear.of(access.indices[-1]).terms if access.indices else {}
        variables = self.parallel.vars
        steps = [
            (last.get(var, 1 << 30), -axis) for axis, var in enumerate(variables) if any(var in t.free for t in last)
        ]
        return -min(steps)[1] if steps else None


def element_accesses(code: Stmt, facts: Facts) -> list[Element]:
    """The distinct elements that a statement touches, with simplified indices. A whole tile has None for those."""
    names = Definitions.of(code)
    found: dict[Element, None] = {}
    for access in (access for stmt in visit.walk(code) for access in own_accesses(stmt, names=names)):
        indices = None if access.indices is None or access.counters else tuple(map(facts.simplify, access.indices))
        if access.buffer:
            found[Element(access.buffer, indices, access.mode)] = None
    return list(found)


def _replicas_could_differ(loop: Parallel, uniformity: Uniformity) -> bool:
    """Whether running an iteration on several threads could be told from running it once and sharing the result."""
    uses = Footprint.of(loop)
    memory = {root for root in uses.read & uses.written if root is None or root.scope in (Scope.GLOBAL, Scope.SHARED)}
    # Of an update that returns nothing, only the first replica's is made.
    updated = {stmt.buffer.root for stmt in visit.find(loop, Atomic) if stmt.result is None}
    loaded = {load.buffer.root for stmt in visit.walk(loop) for load in visit.loads(visit.operands(stmt))}
    if memory - (updated - loaded) or (visit.find(loop, CallExtern) and uses.writes(Scope.GLOBAL, Scope.SHARED)):
        return True
    if loop.layout:
        return False  # the program asked for these replicas
    locals_ = [root for root in uses.touched if root and root.scope is Scope.LOCAL]
    liveness = Liveness(loop.body) if locals_ else None
    carried_in = [root for root in locals_ if liveness and liveness.is_live_before(root, (0,))]
    if any(root in uses.written and root not in uses.declared for root in carried_in):
        return True  # a thread's own running sum, or the state of its random numbers
    varies = not uniformity.vars.isdisjoint(uses.free) or not uniformity.locals.isdisjoint(carried_in)
    return varies and uses.writes(Scope.FRAGMENT)


def parallel_loops(launch: Launch, site: Site, unaligned: tuple[Buffer, ...] = ()) -> dict[Position, ParallelLoop]:
    """The parallel loops, copies and fills of constant shape, by their positions."""
    found, uniformity = {}, Uniformity.of(launch)
    for stmt, here in walk_at(launch.body, site):
        if isinstance(stmt, Parallel | Copy | Fill):
            extents = stmt.extents if isinstance(stmt, Parallel) else stmt.dst.shape
            if all(static(extent) for extent in extents):
                found[here.position] = ParallelLoop.of(stmt, here, launch.thread, uniformity)
    if not unaligned or launch.sources or any(loop.visible for loop in found.values()):
        return found  # where a program can tell its layouts, an address must not change them
    return {position: attrs.evolve(loop, unaligned=unaligned) for position, loop in found.items()}
