"""Demanded elements: how much of each tile can reach the program's results, axis by axis.

    T.gemm(x, w, total)                  # only its first `M - 128 * row` rows matter, and only those of `x`,
    T.copy(total, Y[128 * row, 0])       # because the others would be stored outside `Y`

The analysis runs backwards, as liveness does. It starts from the bounds of tensors and from conditions such as
`first + i < end`. A limit is dropped where it could no longer be computed: above a change to something that it reads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tilecore.analysis import Aliases, Footprint, Position, Uniformity, conjuncts, nested_bodies, overwrites
from tilecore.analysis.definitions import LARGEST_DEFINITION
from tilecore.ir import (
    Alloc,
    Atomic,
    Body,
    Buffer,
    Const,
    Copy,
    Expr,
    Fill,
    For,
    Gemm,
    If,
    Jump,
    Kernel,
    Launch,
    Let,
    Op,
    Parallel,
    Reduce,
    Region,
    Scope,
    Stmt,
    Store,
    Threads,
    Var,
    While,
    build,
    visit,
)
from tilecore.ir.dtypes import INT32, INT64
from tilecore.ir.linear import INDEX_TYPES, Linear
from tilecore.ir.simplify import Facts
from tilecore_cpu.lowering.bounds import inside
from tilecore_cpu.lowering.formulas import roots_hidden
from tilecore_cpu.lowering.replication import private_locals
from tilecore_cpu.nodes import Multiply, Prefetch

#: Only the indices below the greatest of these 64-bit numbers matter. None: all do.
_Limit = tuple[Expr, ...] | None
#: For each tile that may be read later, a limit for each axis.
_Needs = Mapping[Buffer, tuple[_Limit, ...]]

_MOST_ALTERNATIVES = 3


def demanded(kernel: Kernel, launch: Launch) -> dict[Position, tuple[Expr | None, ...]]:
    """For each parallel loop and GEMM, how many iterations, or rows and columns, matter as it starts. None: all do.

    Each number is an int32, which may be zero and never passes the extent.
    """
    return _Analysis(kernel, launch).run()


def _either(limits: Iterable[_Limit]) -> _Limit:
    found: dict[Expr, None] = {}
    for limit in limits:
        if limit is None:
            return None
        found.update(dict.fromkeys(limit))
    return tuple(found) if 0 < len(found) <= _MOST_ALTERNATIVES else None


def _joined(needs: _Needs, more: Iterable[tuple[Buffer, tuple[_Limit, ...]]]) -> _Needs:
    result = dict(needs)
    for tile, limits in more:
        result[tile] = tuple(map(_either, zip(result.get(tile, limits), limits, strict=True)))
    return result


class _Analysis:
    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.body, self.facts, self.aliases = launch.body, Facts.of(kernel, launch), Aliases(kernel, launch)
        self.varies, self.tiles = Uniformity.of(launch).varies, _plain_tiles(launch.body)
        self.found: dict[Position, tuple[Expr | None, ...]] = {}

    def run(self) -> dict[Position, tuple[Expr | None, ...]]:
        self._through(self.body, (), {})
        return self.found

    def _through(self, body: Body, path: Position, needs: _Needs) -> _Needs:
        for at in reversed(range(len(body))):
            needs = self._before(body[at], (*path, at), needs)
        return needs

    def _before(self, stmt: Stmt, position: Position, after: _Needs) -> _Needs:
        bodies = list(nested_bodies(position[:-1], position[-1], stmt))
        if isinstance(stmt, If):
            needs = after if len(bodies) < 2 else {}
            for path, body in reversed(bodies):  # where threads diverge, one branch runs after the other
                end = _joined(after, needs.items()) if self.varies(stmt.condition) else after
                needs = _joined(needs, self._through(body, path, end).items())
            return _joined(needs, self._all_of(Footprint.own(stmt).read))
        if isinstance(stmt, For | While):
            last: _Needs | None = None
            own = Footprint.own(stmt)
            needs = _joined(after, self._all_of(own.read))
            while last != needs:
                last = needs
                for path, body in bodies:
                    needs = _joined(last, self._surviving(self._through(body, path, last), own).items())
            return needs
        if isinstance(stmt, Let) and self._can_move(stmt.value):
            after = {tile: visit.substitute(limits, {stmt.var: stmt.value}) for tile, limits in after.items()}
        whole = Footprint.of(stmt)
        after = self._surviving(after, whole)
        kept = {tile: limits for tile, limits in after.items() if tile not in whole.written or not _resets(stmt, tile)}
        return _joined(kept, ((tile, x) for tile, x in self._reads(stmt, position, after) if tile in self.tiles))

    def _all_of(self, roots: Iterable[Buffer | None]) -> Iterator[tuple[Buffer, tuple[_Limit, ...]]]:
        return ((root, (None,) * len(root.shape)) for root in roots if root and root in self.tiles)

    def _is_stable(self, expr: Expr, code: Footprint) -> bool:
        """Whether an expression has the same value before some code as after it."""
        changed = code.written | code.declared
        is_fixed = code.bound.isdisjoint(expr.free) and expr.size <= LARGEST_DEFINITION
        return is_fixed and not any({None, load.buffer.root} & changed for load in visit.loads([expr]))

    def _surviving(self, needs: _Needs, code: Footprint) -> _Needs:
        return {
            tile: tuple(x if x and all(self._is_stable(each, code) for each in x) else None for x in limits)
            for tile, limits in needs.items()
        }

    def _can_move(self, expr: Expr) -> bool:
        """Whether an expression is the same for all threads, and safe to evaluate where the program does not."""
        return not self.varies(expr) and all(
            self.aliases.is_read_only(load.buffer.root)
            or (load.buffer.scope is Scope.LOCAL and all(isinstance(index, Const) for index in load.indices))
            for load in visit.loads([expr])
        )

    def _record(self, position: Position, limits: Sequence[_Limit], extents: Sequence[Expr]) -> None:
        def count(limit: _Limit, extent: Expr) -> Expr | None:
            if limit is None or not isinstance(extent, Const):
                return None
            greatest = self.facts.simplify(functools.reduce(build.maximum, limit))
            if self.facts.range(greatest)[0] >= extent.value:
                return None
            return build.cast(build.maximum(build.minimum(greatest, extent.value), 0), INT32)

        self.found[position] = tuple(map(count, limits, extents))

    def _reads(self, stmt: Stmt, position: Position, after: _Needs) -> Iterator[tuple[Buffer, tuple[_Limit, ...]]]:
        loop = stmt.as_loop() if isinstance(stmt, Copy | Fill) else stmt
        if isinstance(loop, Parallel) and _is_total(loop):
            limits = self._iterations(loop, after)
            self._record(position, [limits[var] for var in loop.vars], loop.extents)
            for region in (effect.region for effect in visit.effects(loop.body)):
                if region and region.buffer in Footprint.of(loop).read:
                    yield region.buffer, tuple(map(limits.get, region.starts))
            yield from self._all_of(load.buffer.root for load in visit.loads(loop.extents))
        elif isinstance(stmt, Gemm | Multiply) and stmt.c.buffer.root is not stmt.a.buffer.root:
            rows, columns = _of_region(stmt.c, after)
            self._record(position, (rows, columns), stmt.c.shape)
            yield from _in_buffer(stmt.a, (None, rows) if stmt.transpose_a else (rows, None))
            yield from self._all_of([stmt.b.buffer.root] if isinstance(stmt, Gemm) else [stmt.b])
            yield from self._all_of(load.buffer.root for load in visit.loads(visit.operands(stmt)))
        elif isinstance(stmt, Reduce) and all(operand.pure for operand in visit.operands(stmt)):
            kept = _of_region(stmt.dst, after)
            yield from _in_buffer(stmt.src, (*kept[: stmt.axis], None, *kept[stmt.axis :]))
        else:
            yield from self._all_of(Footprint.of(stmt).read)

    def _iterations(self, loop: Parallel, after: _Needs) -> dict[Expr, _Limit]:
        """For each of a loop's variables, the values at which an iteration may have an effect that matters."""
        private, own = private_locals(loop.body), Footprint.of(loop)
        facts, effects = self.facts.binding(loop), []
        for store, conditions in _stores(loop.body, ()):
            if store.buffer.root in private or (store.buffer in self.tiles and store.buffer not in after):
                continue
            limits: dict[Expr, _Limit] = dict(zip(store.indices, after.get(store.buffer, ()), strict=False))
            if store.buffer.scope is Scope.GLOBAL:
                conditions += tuple(conjuncts(inside(store.buffer, store.indices, facts)))
            for var in loop.vars:
                ends = [end for each in conditions if (end := _end(each, var)) is not None]
                if ends := [end for end in ends if self._is_stable(end, own) and self._can_move(end)]:
                    limits[var] = (functools.reduce(build.minimum, ends),)
            effects.append(limits)
        return {var: _either(limits.get(var) for limits in effects) for var in loop.vars}


def _plain_tiles(body: Body) -> set[Buffer]:
    """The tiles whose every use shows in the order of the statements, and under their own indices."""
    if None in Footprint.of(body).touched or any(isinstance(stmt, Threads | Jump) for stmt in visit.walk(body)):
        return set()
    hidden = roots_hidden(body)
    return {x for x in visit.buffers(body) if x.scope in (Scope.SHARED, Scope.FRAGMENT) and x.root not in hidden}


def _is_total(loop: Parallel) -> bool:
    """Whether an iteration ends, and does nothing but store, even if what it reads was never written."""
    return not Footprint.of(loop).orders_memory and all(
        isinstance(stmt, Let | Store | If | Alloc | Prefetch)
        or (type(stmt) is Atomic and stmt.result is None)
        or (isinstance(stmt, For) and isinstance(stmt.extent, Const))
        for stmt in visit.walk(loop.body)
    )


def _resets(stmt: Stmt, tile: Buffer) -> bool:
    if isinstance(stmt, Multiply):
        return stmt.c.buffer is tile and stmt.c.is_whole and stmt.clear is build.TRUE
    return overwrites(stmt, tile)


def _stores(body: Body, conditions: tuple[Expr, ...]) -> Iterator[tuple[Store | Atomic, tuple[Expr, ...]]]:
    """Each store and update, with conditions that hold wherever it runs."""
    for stmt in body:
        if isinstance(stmt, Store | Atomic):
            yield stmt, conditions
        elif isinstance(stmt, If):
            yield from _stores(stmt.then, (*conditions, *conjuncts(stmt.condition)))
            yield from _stores(stmt.otherwise, conditions)
        elif isinstance(stmt, For):
            yield from _stores(stmt.body, conditions)


def _end(condition: Expr, var: Var) -> Expr | None:
    """`end`, if the condition says `var < end`."""
    if not (isinstance(condition, Op) and condition.name in ("lt", "le") and condition.args[0].dtype in INDEX_TYPES):
        return None
    below, above = (Linear.of(build.widen(side)) for side in condition.args)
    end = (above - below + Linear.of(build.cast(var, INT64))).plus(int(condition.name == "le")).expr()
    return None if var in end.free else end


def _of_region(tile: Region, needs: _Needs) -> tuple[_Limit, ...]:
    limits = needs.get(tile.buffer)
    return tuple(limits[axis] if limits and tile.starts[axis] is build.ZERO else None for axis in tile.axes)


def _in_buffer(tile: Region, limits: Sequence[_Limit]) -> Iterator[tuple[Buffer, tuple[_Limit, ...]]]:
    by_axis = dict(zip(tile.axes, limits, strict=True))
    yield tile.buffer, tuple(by_axis.get(axis) if at is build.ZERO else None for axis, at in enumerate(tile.starts))
