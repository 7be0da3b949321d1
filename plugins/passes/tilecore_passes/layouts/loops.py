"""A parallel loop as layout inference sees it: a shape, a team, and the elements that an iteration touches."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import attrs

from tilecore.ir import (
    Address,
    Atomic,
    Buffer,
    CallExtern,
    Copy,
    Expr,
    Fill,
    Let,
    Mode,
    Parallel,
    Scope,
    Stmt,
    Var,
    build,
    int_of,
    visit,
)
from tilecore.ir.linear import Linear
from tilecore.ir.ops import COMBINERS
from tilecore.ir.simplify import Facts
from tilecore_passes import tile_ops
from tilecore_passes.walking import Site, Team, Uses


class Access(NamedTuple):
    """`indices` is None where it is not one known element: such a use is always made through shared memory."""

    buffer: Buffer
    indices: tuple[Expr, ...] | None
    mode: Mode


def accesses(code: Stmt, facts: Facts) -> list[Access]:
    """The distinct accesses within a statement, with the names that it binds to pure values spelt out."""
    found: dict[Access, None] = {}
    values: dict[Var, Expr] = {}
    for stmt in visit.walk(code):
        for effect in visit.own_effects(stmt):
            if (region := effect.region) is not None:
                opaque = region.axes or any(isinstance(operand, Address) for operand in visit.operands(stmt))
                indices = tuple(map(facts.simplify, visit.substitute(region.starts, values)))
                found[Access(region.buffer, None if opaque else indices, effect.mode)] = None
        if isinstance(stmt, Let) and stmt.value.pure and stmt.var.dtype.is_integer:
            values[stmt.var] = visit.substitute(stmt.value, values)
    return list(found)


@attrs.frozen(eq=False)
class Loop:
    parallel: Parallel
    shape: tuple[int, ...]
    team: Team
    facts: Facts
    thread: Var
    fragments: tuple[Access, ...]
    memory: tuple[Access, ...]
    #: Whether two threads may not both run an iteration, because they could disagree on what it computes.
    unrepeatable: bool
    #: Whether the program can tell which thread runs an iteration.
    visible: bool

    @staticmethod
    def of(stmt: Parallel | Copy | Fill, site: Site, thread: Var) -> Loop:
        parallel = stmt if isinstance(stmt, Parallel) else tile_ops.expand(stmt)
        facts = site.facts if parallel is stmt else site.facts.binding(parallel)
        found = accesses(parallel, facts)
        inner = list(visit.walk(parallel))
        ops = {(each.buffer, each.op) for each in inner if isinstance(each, Atomic)}

        def is_reducer(buffer: Buffer) -> bool:
            own = [op for target, op in ops if target is buffer]
            modes = {access.mode for access in found if access.buffer.root is buffer}
            return len(own) == 1 and own[0] in COMBINERS and modes == {Mode.UPDATE}

        fragments = tuple(
            access if access.mode is not Mode.UPDATE or is_reducer(access.buffer) else access._replace(indices=None)
            for access in found
            if access.buffer.scope is Scope.FRAGMENT
        )
        memory = tuple(access for access in found if access.buffer.scope in (Scope.GLOBAL, Scope.SHARED))
        uses = Uses.of(parallel)
        visible = thread in visit.free_vars(parallel) or any(access.buffer.scope is Scope.LOCAL for access in found)
        changes = any(access.mode is not Mode.READ for access in memory)
        rereads = any(a.mode is Mode.READ and a.buffer.root in uses.written for a in memory)
        calls = any(isinstance(each, CallExtern) for each in inner)
        keeps = any(root and root.scope in (Scope.FRAGMENT, Scope.LOCAL) for root in uses.written)
        shape = tuple(map(int_of, parallel.extents))
        unrepeatable = keeps and (rereads or (calls and changes))
        return Loop(parallel, shape, site.team, facts, thread, fragments, memory, unrepeatable, visible)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def depends(self, access: Access) -> list[Var]:
        """The loop's variables that an access's element depends on."""
        return [var for var in self.parallel.vars if any(var in index.free for index in access.indices or ())]

    def reach(self, access: Access) -> int:
        """About how many elements an access touches. An index that the loop has loaded may be any."""
        named = {var for stmt in visit.walk(self.parallel.body) for var in visit.bound(stmt)}
        if any(index.free & named for index in access.indices or ()):
            return self.size
        return math.prod(self.shape[self.parallel.vars.index(var)] for var in self.depends(access))

    def row_divisor(self, access: Access, width: int) -> int:
        """The greatest divisor of `width` that every row of an access's buffer starts on."""
        rows = zip(access.indices or (), build.strides_of(access.buffer)[:-1], strict=False)
        return math.gcd(width, *(self.facts.divisor(index) * self.facts.divisor(step) for index, step in rows))

    def axes_in(self, other: Loop) -> list[int] | None:
        """For each of this loop's axes, the one of another that runs along the same axis of a fragment of both."""
        for own, theirs in itertools.product(self.fragments, other.fragments):
            if own.buffer is theirs.buffer and (here := self.axes_of(own)) and (there := other.axes_of(theirs)):
                pairs = {a: b for a, b in zip(here, there, strict=True) if a is not None and b is not None}
                if len(pairs) == len(self.shape) == len(other.shape):
                    return [pairs[axis] for axis in range(len(self.shape))]
        return [*range(len(self.shape))] if self.shape == other.shape else None

    def axes_of(self, access: Access) -> list[int | None] | None:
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

    def inner_axis(self, access: Access) -> int | None:
        """The loop's axis that runs along an access's last index."""
        last = Linear.of(access.indices[-1]).terms if access.indices else {}
        variables = self.parallel.vars
        steps = [
            (last.get(var, 1 << 30), -axis) for axis, var in enumerate(variables) if any(var in t.free for t in last)
        ]
        return -min(steps)[1] if steps else None
