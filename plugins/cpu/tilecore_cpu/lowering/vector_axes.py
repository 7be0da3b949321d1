"""Which way a parallel loop is cut into vectors: along which axis, how wide, and whether through a transposition."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping

import attrs

from tilecore.analysis import Access, Aliases, Footprint
from tilecore.ir import (
    Atomic,
    Body,
    Buffer,
    Const,
    Expr,
    For,
    If,
    Let,
    Load,
    Mode,
    Op,
    Parallel,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    static,
    visit,
)
from tilecore.ir.dtypes import INT32, INT64
from tilecore.ir.linear import Linear
from tilecore.ir.ops import OPS
from tilecore.ir.simplify import Facts
from tilecore_cpu.lowering.offsets import offset_of
from tilecore_cpu.lowering.ordering import ordered_accesses
from tilecore_cpu.lowering.replication import private_locals
from tilecore_cpu.machine import Machine
from tilecore_cpu.nodes import Prefetch, Transpose
from tilecore_passes.rewriting.loops import serially

_UNKNOWN_EXTENT = 256
_MOST_WORK = 128  # operations in one iteration of a loop that handles several vectors at a time


class Reach(enum.IntEnum):
    """How the lanes of an access lie in memory. The value is about what it costs."""

    SAME = 0
    CONSECUTIVE = 1
    #: Neighbours share an integer, or each reads a byte of the next 32-bit word.
    PACKED = 2
    PATTERN = 4
    SCATTERED = 16


def position(var: Var, chunk: Expr, count: int, lane: Expr) -> Expr:
    return build.cast(build.add(build.mul(chunk, count), lane), var.dtype)


def chunks_of(extent: Expr, count: int) -> Expr:
    number = extent if extent.dtype == INT32 else build.cast(extent, INT64)
    return build.add(build.floordiv(build.sub(number, 1), count), 1)


def reaches(body: Body, var: Var, extent: Expr, count: int, facts: Facts) -> dict[Access, Reach]:
    """How each access would lie, with `count` neighbouring values of `var` in a vector."""
    chunks = chunks_of(extent, count)
    chunk, lane = Var("chunk", chunks.dtype), Var("lane", INT32)
    facts = facts.counting(chunk, chunks).counting(lane, count)
    private, varying = private_locals(body), {var, lane}

    def varies(expr: Expr) -> bool:
        return not varying.isdisjoint(expr.free) or any(load.buffer.root in private for load in visit.loads([expr]))

    for stmt in visit.walk(body):
        if not isinstance(stmt, For) and (not isinstance(stmt, Let) or varies(stmt.value)):
            varying.update(visit.bound(stmt))

    def reach(access: Access) -> Reach:
        assert access.buffer and access.indices is not None
        if not any(map(varies, access.indices)):
            return Reach.SAME
        indices = visit.substitute(access.indices, {var: position(var, chunk, count, lane)})
        terms = Linear.of(offset_of(access.buffer, indices, facts, lane)).split(lambda term, _: varies(term))[0].terms
        if terms in ({}, {lane: 1}, {build.cast(lane, INT64): 1}):
            return Reach.CONSECUTIVE if terms else Reach.SAME
        if access.mode is Mode.READ and access.buffer.dtype.is_integer and _is_packed(terms, lane, access.buffer):
            return Reach.PACKED
        near = all(term.pure and term.free == {lane} and abs(factor) <= 4 for term, factor in terms.items())
        return Reach.PATTERN if near and access.mode is not Mode.UPDATE else Reach.SCATTERED

    return {access: reach(access) for access in ordered_accesses(body) if access.indices is not None}


def _is_packed(terms: Mapping[Expr, int], lane: Var, buffer: Buffer) -> bool:
    match [(term.args[0] if isinstance(term, Op) and term.name == "cast" else term, x) for term, x in terms.items()]:
        case [(Op("floordiv", (dividend, Const())), 1)]:
            return dividend is lane
        case [(term, 4)]:
            return term is lane and buffer.dtype.bits == 8
    return False


def work_of(body: Body) -> int:
    """About how many instructions one vector's iteration takes."""
    exprs = visit.subexpressions(operand for stmt in visit.walk(body) for operand in visit.operands(stmt))
    ops = [expr for expr in exprs if isinstance(expr, Op | Load) and not (expr.pure and expr.dtype.is_integer)]
    return len(body) + len(ops) + 16 * sum(isinstance(op, Op) and _is_slow(op) for op in ops)


def _is_slow(op: Op) -> bool:
    operand = op.args[0].dtype
    return not OPS[op.name].exact or (operand.is_float and operand.bits <= 8)


def narrowest(extent: Expr, lanes: int) -> int:
    """A short loop takes a short vector."""
    size = static(extent)
    return lanes if size is None else min(lanes, 1 << max(size - 1, 1).bit_length())


def width(loop: Parallel, machine: Machine, facts: Facts) -> int:
    """Several registers at a time hide the latency of a reduction, and the cost of the loop."""
    var, extent, size = loop.vars[-1], loop.extents[-1], static(loop.extents[-1])
    simple = all(_is_simple(stmt) for stmt in visit.walk(loop.body))
    lanes, totals = machine.lanes, sum(map(_is_update, visit.walk(loop.body)))
    for count in (4 * lanes, 2 * lanes) if simple else ():
        fits = (
            size is None or size % count == 0 or size > 8 * count
        ) and totals * count <= machine.registers * lanes // 2
        light = fits and work_of(loop.body) * count // lanes <= _MOST_WORK
        if light and max(reaches(loop.body, var, extent, count, facts).values(), default=0) <= Reach.PACKED:
            return count
    return narrowest(extent, lanes)


def _is_simple(stmt: Stmt) -> bool:
    is_counted = isinstance(stmt, For) and static(stmt.extent) is not None
    return is_counted or isinstance(stmt, Let | Store | If | Prefetch) or _is_update(stmt)


def _is_update(stmt: Stmt) -> bool:
    return isinstance(stmt, Atomic) and stmt.buffer.scope is not Scope.GLOBAL and stmt.result is None


def _with_last(loop: Parallel, axis: int) -> Parallel:
    order = [*range(axis), *range(axis + 1, len(loop.vars)), axis]
    return attrs.evolve(loop, vars=tuple(loop.vars[k] for k in order), extents=tuple(loop.extents[k] for k in order))


def _merged(loop: Parallel, lanes: int) -> Iterator[Parallel]:
    """The loop with its last two axes as one, and so on, while the last is too short to fill whole vectors."""
    while len(loop.vars) > 1 and all(map(static, loop.extents[-2:])) and (static(loop.extents[-1]) or 0) % lanes:
        both, extents = Var("flat", INT32), [build.cast(extent, INT32) for extent in loop.extents[-2:]]
        parts = zip(loop.vars[-2:], build.unflatten(both, extents), strict=True)
        body = visit.substitute(loop.body, {var: build.cast(part, var.dtype) for var, part in parts})
        loop = Parallel((*loop.vars[:-2], both), (*loop.extents[:-2], build.product(extents)), body, loc=loop.loc)
        yield loop


def arranged(loop: Parallel, lanes: int, facts: Facts) -> Parallel:
    """The same loop, with the axis that is cheapest to vectorise last."""
    work = work_of(loop.body)

    def cost(candidate: Parallel) -> float:
        extent = candidate.extents[-1]
        count, size = narrowest(extent, lanes), static(extent) or _UNKNOWN_EXTENT
        found = reaches(candidate.body, candidate.vars[-1], extent, count, facts.binding(candidate))
        return (work + sum(found.values())) * -(-size // count) / size

    if len(loop.vars) == 1 or cost(loop) <= (work + len(ordered_accesses(loop))) / lanes:
        return loop
    return min([loop, *_merged(loop, lanes), *(_with_last(loop, axis) for axis in range(len(loop.vars) - 1))], key=cost)


def transposed(loop: Parallel, lanes: int, facts: Facts, aliases: Aliases) -> Body | None:
    """A loop that reads along one axis and stores along another, as squares that are turned in registers."""
    sizes = [static(extent) or 1 for extent in loop.extents[-2:]]
    if len(sizes) < 2 or any(size % lanes for size in sizes):
        return None
    for candidate in (loop, _with_last(loop, len(loop.vars) - 2)):
        along = reaches(candidate.body, candidate.vars[-1], candidate.extents[-1], lanes, facts)
        awkward = [access for access, reach in along.items() if reach is Reach.SCATTERED]
        if not awkward:
            return None
        across = reaches(candidate.body, candidate.vars[-2], candidate.extents[-2], lanes, facts)
        turned = [stmt for stmt in candidate.body if _movable_store(stmt, candidate, aliases) in awkward]
        if len(turned) == len(awkward) and all(across[access] is Reach.CONSECUTIVE for access in awkward):
            return _in_squares(candidate, turned, lanes)
    return None


def _store_of(stmt: Stmt) -> Store | None:
    inner = stmt.then[0] if isinstance(stmt, If) and len(stmt.then) == 1 and not stmt.otherwise else stmt
    return inner if isinstance(inner, Store) else None


def _movable_store(stmt: Stmt, loop: Parallel, aliases: Aliases) -> Access | None:
    """The access of a store that can wait until later iterations have run, given its value."""
    if (store := _store_of(stmt)) is None or store.buffer.dtype.bits < 8:
        return None
    own, inner = Access(store.buffer, Mode.WRITE, store.indices), Footprint.of(loop.body).bound
    operands = [*store.indices, *([stmt.condition] if isinstance(stmt, If) else [])]
    if not all(expr.pure and inner.isdisjoint(expr.free) for expr in operands):
        return None
    same_memory = {None, *aliases.overlapping(store.buffer.root), *aliases.partners(store.buffer.root)}
    conflicts = [access for access in ordered_accesses(loop) if access.root in same_memory]
    return own if conflicts == [own] else None


def _in_squares(loop: Parallel, turned: list[Stmt], side: int) -> Body:
    corners = [Var(f"{var.name}_square", INT32) for var in loop.vars[-2:]]
    shape = build.shape_of((side, side))

    def over_square(body: Body, row: Var, column: Var, flipped: bool) -> Parallel:
        parts = zip(loop.vars[-2:], corners, (row, column), strict=True)
        values = {var: position(var, corner, side, within) for var, corner, within in parts}
        return Parallel((column, row) if flipped else (row, column), shape, visit.substitute(body, values))

    row, column, later_row, later_column = (Var(name, INT32) for name in ("row", "column") * 2)
    first: list[Stmt] = []
    turns, second = [], []
    for stmt in loop.body:
        if stmt in turned and (store := _store_of(stmt)):
            square = Buffer(f"{store.buffer.name}_square", shape, store.buffer.dtype, Scope.SHARED)
            keep = Store(square, (row, column), store.value)
            late = attrs.evolve(store, value=Load(square, (later_column, later_row)))
            first.append(attrs.evolve(stmt, then=(keep,)) if isinstance(stmt, If) else keep)
            second.append(attrs.evolve(stmt, then=(late,)) if isinstance(stmt, If) else late)
            turns.append(Transpose(square))
        else:
            first.append(stmt)
    reading = over_square(tuple(first), row, column, flipped=False)
    body: Body = reading, *turns, over_square(tuple(second), later_row, later_column, flipped=True)
    extents = [*loop.extents[:-2], *(chunks_of(build.cast(extent, INT32), side) for extent in loop.extents[-2:])]
    return serially(Parallel((*loop.vars[:-2], *corners), tuple(extents), body, loc=loop.loc))
