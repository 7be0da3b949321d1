"""Reductions and scans by a program's own function, over one tile or several side by side.

The function is associative. It need not commute, and it may have no identity, so only neighbours are ever combined,
with the earlier on the left.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence

import attrs

from tilecore.ir import build, visit
from tilecore.ir.dtypes import INT32
from tilecore.ir.elements import load, store
from tilecore.ir.expr import Expr, Node, Op, Region, Scope, Var
from tilecore.ir.lines import LineComposite, Position, bounds, inside, loop, replaced, scratch, when, without
from tilecore.ir.stmt import Alloc, Body, Effect, For, If, Let, Stmt, reads, writes
from tilecore.ir.tiles import Copy

__all__ = ["Combiner", "ReduceBy", "ScanBy"]

#: So many lines side by side fill a vector, so each of them is best scanned one element after another.
_MANY_LINES = 8


@attrs.frozen(eq=False)
class Combiner(Node):
    """A function of two tuples of scalars. Its `results` read no memory, and use no variables but its own.

    `captured` are the run-time scalars that it takes from around it. The statement that holds it gives their values.
    """

    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    captured: tuple[Var, ...] = ()

    def call(
        self, left: Sequence[Expr], right: Sequence[Expr], captured: Sequence[Expr], emit: Callable[[Stmt], None]
    ) -> tuple[Expr, ...]:
        """Emit the bindings that compute it from some values, converted. Returns results that read no memory."""

        def named(value: Expr, name: str) -> Expr:
            if not value.operands and value.pure:
                return value
            emit(Let(var := Var(name, value.dtype), value))
            return var

        pairs = zip((*self.left, *self.right, *self.captured), (*left, *right, *captured), strict=True)
        known: dict[Expr, Expr] = {var: named(build.cast(value, var.dtype), var.name) for var, value in pairs}
        parts = [part for part in visit.subexpressions(self.results) if isinstance(part, Op)]
        uses = collections.Counter(operand for part in parts for operand in part.operands)
        for part in parts:
            value = visit.with_operands(part, tuple(known.get(operand, operand) for operand in part.operands))
            known[part] = named(value, "combined") if uses[part] > 1 or part in self.results else value
        return tuple(known.get(result, result) for result in self.results)


def _loads(tiles: Sequence[Region], at: Position) -> list[Expr]:
    return [load(tile, at) for tile in tiles]


def _stores(tiles: Sequence[Region], at: Position, values: Sequence[Expr]) -> Body:
    return tuple(store(tile, at, value) for tile, value in zip(tiles, values, strict=True))


def _combined(stmt: ReduceBy | ScanBy, tiles: Sequence[Region], at: Position, *operands: Sequence[Expr]) -> Body:
    """Store the combination of a left and a right operand."""
    body: list[Stmt] = []
    results = stmt.combiner.call(operands[0], operands[1], stmt.captured, body.append)
    return *body, *_stores(tiles, at, results)


@attrs.frozen
class ReduceBy(LineComposite):
    """Combine the lines of `srcs` along `axis`, in order, into `dsts`, which lack that axis.

    All are on-chip tiles, whose extents may be run-time values. Elements convert to the types of `dsts`. Unless
    `clear`, their old values come first. An empty line leaves them as they were.
    """

    srcs: tuple[Region, ...]
    dsts: tuple[Region, ...]
    axis: int
    combiner: Combiner
    captured: tuple[Expr, ...] = ()
    clear: bool = True

    def effects(self) -> tuple[Effect, ...]:
        keeps = not self.clear or not self.srcs[0].is_static
        return reads(*self.srcs, *(self.dsts if keeps else ())) + writes(*self.dsts)

    def expand(self) -> Body:
        """Pairs of neighbours are combined, and then pairs of those."""
        body: list[Stmt] = []
        level, count, span = self.srcs, bounds(self.srcs[0])[self.axis], 1
        while count > 1 or level is self.srcs:
            dims = replaced(bounds(self.srcs[0]), self.axis, -(-count // 2))
            halves = tuple(scratch(dst, "pairs", dims, Scope.SHARED) for dst in self.dsts)
            body += [*(Alloc(half.buffer) for half in halves), self._halve(level, halves, span)]
            level, count, span = halves, dims[self.axis], 2 * span
        return *body, self.finish(level)

    def _halve(self, level: Sequence[Region], halves: Sequence[Region], span: int) -> Stmt:
        """Each element of `level` stands for `span` of the source's."""
        src, axis, count = self.srcs[0], self.axis, bounds(level[0])[self.axis]

        def pair(at: Position) -> Body:
            first = build.mul(at[axis], 2)
            second = build.add(first, 1)
            left, right = (_loads(level, replaced(at, axis, index)) for index in (first, second))
            both = _combined(self, halves, at, left, right)
            if count % 2 or not src.is_static:
                has_second = [build.lt(second, count), build.lt(build.mul(second, span), src.shape[axis])]
                both = (If(build.all_of(has_second), both, _stores(halves, at, left)),)
            return when(inside(src, replaced(at, axis, build.mul(first, span))), both)

        return loop(halves[0].dims, pair)

    def finish(self, totals: Sequence[Region]) -> Stmt:
        """The loop that stores the results, given tiles that hold each line's total at index 0 of `axis`."""

        def result(at: Position) -> Body:
            line, total = without(at, self.axis), _loads(totals, at)
            if self.clear:
                return when(inside(self.srcs[0], at), _stores(self.dsts, line, total))
            return when(inside(self.srcs[0], at), _combined(self, self.dsts, line, _loads(self.dsts, line), total))

        return loop(totals[0].dims, result)


@attrs.frozen
class ScanBy(LineComposite):
    """An inclusive scan along `axis`, in place, of on-chip tiles of one shape. Its extents may be run-time values.

    The combiner's left operand is the earlier: with `reverse`, the one with the greater index.
    """

    tiles: tuple[Region, ...]
    axis: int
    combiner: Combiner
    captured: tuple[Expr, ...] = ()
    reverse: bool = False

    def effects(self) -> tuple[Effect, ...]:
        return reads(*self.tiles) + writes(*self.tiles)

    def expand(self) -> Body:
        first, dims = self.tiles[0], bounds(self.tiles[0])
        held = [scratch(tile, "scan", dims, Scope.SHARED) for tile in self.tiles]

        def read(at: Position) -> Body:
            values = [build.select(inside(first, at), value, 0) for value in _loads(self.tiles, at)]
            return _stores(held, at, values)

        scan = self._serially(held) if math.prod(dims[self.axis + 1 :]) >= _MANY_LINES else self._by_doubling(held)
        write = loop(dims, lambda at: when(inside(first, at), _stores(self.tiles, at, _loads(held, at))))
        return *(Alloc(tile.buffer) for tile in held), loop(dims, read), *scan, write

    def _take_in(self, held: Sequence[Region], into: Sequence[Region], at: Position, distance: Expr) -> If:
        """Combine an element with the one that lies some way before it, if there is one."""
        index = (build.add if self.reverse else build.sub)(at[self.axis], distance)
        ends = held[0].shape[self.axis], self.tiles[0].shape[self.axis]
        exists = build.all_of(build.lt(index, end) for end in ends) if self.reverse else build.le(0, index)
        earlier, own = _loads(held, replaced(at, self.axis, index)), _loads(held, at)
        return If(exists, _combined(self, into, at, earlier, own), () if into is held else _stores(into, at, own))

    def _serially(self, held: Sequence[Region]) -> Body:
        axis, dims, step = self.axis, held[0].dims, Var("step", INT32)
        index = build.sub(dims[axis] - 2, step) if self.reverse else build.add(step, 1)

        def line(at: Position) -> Body:
            update = self._take_in(held, held, (*at[:axis], index, *at[axis:]), build.ONE)
            return (For(step, build.const(dims[axis] - 1), (update,)),)

        return (loop(without(dims, axis), line),)

    def _by_doubling(self, held: Sequence[Region]) -> Body:
        dims, step = held[0].dims, Var("step", INT32)
        spare = [scratch(tile, "next", dims, Scope.FRAGMENT) for tile in self.tiles]
        double = loop(dims, lambda at: [self._take_in(held, spare, at, build.op("shl", 1, step))])
        steps = For(step, build.const((dims[self.axis] - 1).bit_length()), (double, *map(Copy, spare, held)))
        return *(Alloc(tile.buffer) for tile in spare), steps
