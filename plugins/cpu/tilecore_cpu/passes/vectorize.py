"""Parallel loops as serial loops over vectors.

The last axis is cut into chunks. A scalar test picks out the chunks that lie wholly inside the loop and inside every
tensor, and those run with no masks; the others run the same body under its conditions:

    for chunk in range(ceildiv(1000, 64)):
        if 64 * chunk + 63 < 1000:   lanes(64):  Y[64 * chunk + lane] = ...
        else:  for part in range(4):  lanes(16):  if 64 * chunk + 16 * part + lane < 1000:  Y[...] = ...

Updates that all of an axis makes to one place on chip are gathered in a vector, and combined once at the end.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from tilecore.analysis import Aliases, Footprint, conjuncts
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Atomic,
    Body,
    Buffer,
    Expr,
    For,
    If,
    Kernel,
    Launch,
    Let,
    Level,
    Load,
    Note,
    Op,
    Parallel,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    visit,
)
from tilecore.ir.dtypes import INT32
from tilecore.ir.linear import INDEX_TYPES, Linear
from tilecore.ir.simplify import Facts
from tilecore_cpu.lowering import slow_paths, vector_axes
from tilecore_cpu.lowering.bounds import inside
from tilecore_cpu.lowering.offsets import Flattener
from tilecore_cpu.lowering.ordering import ordered_accesses
from tilecore_cpu.lowering.replication import private_locals, replicated
from tilecore_cpu.machine import Machine, machine_of
from tilecore_cpu.nodes import Lanes
from tilecore_passes.rewriting.loops import serially
from tilecore_passes.rewriting.simplification import simplified

_WIDEST_SPREAD = 1 << 20  # a term that may vary by more within a chunk, such as a loaded index, is not guessed at


@attrs.frozen
class Vectorize:
    """Turn each parallel loop into serial loops around `Lanes`, and each index into an offset."""

    name = "cpu-vectorize"
    phase = Phase.LOWER
    after = ("cpu-guard",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        machine, flatten = machine_of(ctx.target.arch), Flattener()
        remarks: list[slow_paths.Remark] = []

        def vectorized(launch: Launch) -> Body:
            remarks.extend(slow_paths.of_launch(kernel, launch))
            vectorizer = _Vectorizer(machine, flatten, Aliases(kernel, launch), remarks)
            return vectorizer.body(launch.body, Facts.of(kernel, launch))

        lowered = attrs.evolve(visit.map_launch_bodies(kernel, vectorized), level=Level.MACHINE)
        return lowered.noting(Note(self.name, message, loc) for message, loc in remarks)


@attrs.frozen
class _Vectorizer:
    machine: Machine
    flatten: Flattener
    aliases: Aliases
    remarks: list[slow_paths.Remark]

    @property
    def lanes(self) -> int:
        return self.machine.lanes

    def body(self, body: Body, facts: Facts, lane: Var | None = None) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, Parallel):
                result += visit.as_body(self._loop(stmt, facts), stmt)
            else:
                inner = visit.map_bodies(stmt, lambda part: self.body(part, facts.within(stmt, part), lane))  # noqa: B023
                result += self.flatten(inner, facts, lane)
            facts = facts.after(stmt)
        return tuple(result)

    def _loop(self, loop: Parallel, facts: Facts) -> Body:
        if held := {extent: Var("extent", extent.dtype) for extent in loop.extents if not extent.pure}:
            loop = attrs.evolve(loop, extents=tuple(held.get(extent, extent) for extent in loop.extents))
            steps: Body | None = (*(Let(var, extent) for extent, var in held.items()), loop)
        else:
            steps = vector_axes.transposed(loop, self.lanes, facts, self.aliases) if loop.vars else loop.body
        if steps is not None:
            return self.body(steps, facts.binding(steps))
        loop = vector_axes.arranged(loop, self.lanes, facts)
        facts = facts.binding(loop)
        self.remarks.extend(slow_paths.of_loop(loop, self.lanes, facts))
        row = _Row(self, loop, facts).body()
        return serially(Parallel(loop.vars[:-1], loop.extents[:-1], row))


class _Row:
    """The last axis of a loop."""

    def __init__(self, vectorizer: _Vectorizer, loop: Parallel, facts: Facts) -> None:
        self.vectorizer, self.var, self.extent = vectorizer, loop.vars[-1], loop.extents[-1]
        self.count = vector_axes.width(loop, vectorizer.machine, facts)
        self.chunks = facts.simplify(vector_axes.chunks_of(self.extent, self.count))
        self.chunk = Var(f"{self.var.name}_chunk", self.chunks.dtype)
        self.facts, self.code = facts.counting(self.chunk, self.chunks), loop.body
        #: By operation, buffer and indices, the vector that gathers an element's updates.
        self.totals: dict[tuple[str, Buffer, tuple[Expr, ...]], Buffer] = {}
        for update in self._gathered() if self.chunks is not build.ONE else ():
            total = Buffer(update.buffer.name, (build.const(self.count),), update.buffer.dtype, Scope.LOCAL)
            self.totals[update.op, update.buffer, update.indices] = total

    def _gathered(self) -> Iterator[Atomic]:
        changing, found = {self.var, *Footprint.of(self.code).bound}, ordered_accesses(self.code)
        for update in visit.find(self.code, Atomic):
            buffer = update.buffer
            ops = {access.op for access in found if access.root in (None, buffer.root)}
            fixed = all(index.pure and changing.isdisjoint(index.free) for index in update.indices)
            plain = buffer.scope is Scope.SHARED and buffer.dtype.bits >= 8
            if plain and fixed and ops == {update.op} and inside(buffer, update.indices, self.facts) is build.TRUE:
                yield update

    def body(self) -> Body:
        first, last = Var("lane", INT32), Var("lane", INT32)
        starts, ends = [], []
        for (op, buffer, indices), total in self.totals.items():
            starts.append(Store(total, (first,), build.identity(op, total.dtype)))
            ends.append(Atomic(op, buffer, indices, Load(total, (last,))))
        before = self._lanes(first, self.count, tuple(starts), self.facts)
        return (
            *before,
            For(self.chunk, self.chunks, self._chunk()),
            *self._lanes(last, self.count, tuple(ends), self.facts),
        )

    def _chunk(self) -> Body:
        lane = Var("lane", INT32)
        whole = self._instance(lane, lane)
        facts = self.facts.counting(lane, self.count).binding(whole)
        whole = simplified(whole, facts)
        changing = {lane, *Footprint.of(whole).bound}
        tests = {bound: test for bound in _bounds(whole) if (test := _for_all(bound, changing, facts)) is not None}
        test = self.facts.simplify(build.all_of(tests.values()))
        if not tests or (test is build.FALSE and self.count <= self.vectorizer.lanes):
            return self._lanes(lane, self.count, whole, self.facts)
        fast = self._lanes(lane, self.count, visit.substitute(whole, dict.fromkeys(tests, build.TRUE)), self.facts)
        count, part, lane = min(self.count, self.vectorizer.lanes), Var("part", INT32), Var("lane", INT32)
        parts = build.const(self.count // count)
        edge = self._instance(build.add(build.mul(part, count), lane), lane)
        slow = For(part, parts, self._lanes(lane, count, edge, self.facts.counting(part, parts)))
        return (If(test, fast, visit.duplicate((slow,))),)

    def _instance(self, within: Expr, lane: Var) -> Body:
        """The loop's body at a position within the chunk."""

        def gather(stmt: Stmt) -> Stmt | None:
            if isinstance(stmt, Atomic) and (total := self.totals.get((stmt.op, stmt.buffer, stmt.indices))):
                return Store(total, (lane,), _combined(stmt.op, Load(total, (lane,)), stmt.value))
            return None

        at = vector_axes.position(self.chunk, self.chunk, self.count, within)
        body = visit.substitute(visit.rewrite(self.code, gather), {self.var: build.cast(at, self.var.dtype)})
        return (If(build.lt(at, build.cast(self.extent, at.dtype)), body),)

    def _lanes(self, lane: Var, count: int, body: Body, facts: Facts) -> Body:
        if not body:
            return ()
        body = replicated(body, private_locals(body), lane, count, Scope.LOCAL)
        facts = facts.counting(lane, count).binding(body)
        return (Lanes(lane, count, self.vectorizer.body(simplified(body, facts), facts, lane)),)


def _combined(op: str, total: Expr, value: Expr) -> Expr:
    """A total that began as an infinity is never NaN, so one comparison does for `min` and `max`."""
    if op in ("min", "max") and total.dtype.is_float:
        return build.select(build.lt(total, value) if op == "max" else build.lt(value, total), value, total)
    if total.dtype.kind == "bool":
        op = {"add": "bit_or", "max": "bit_or", "mul": "bit_and", "min": "bit_and"}.get(op, op)
    return build.op(op, total, value)


def _bounds(body: Body) -> Iterator[Expr]:
    """The conditions that most chunks are likely to meet in every lane: those that guard a tensor, or have no else."""
    for stmt in visit.walk(body):
        if isinstance(stmt, If) and not stmt.otherwise:
            yield from conjuncts(stmt.condition)
        for expr in visit.subexpressions(visit.operands(stmt), lambda expr: not expr.pure):
            match expr:
                case Op("select", (condition, value, otherwise)) if otherwise.pure and _reads_tensor(value):
                    yield from conjuncts(condition)


def _reads_tensor(expr: Expr) -> bool:
    return any(load.buffer.scope is Scope.GLOBAL for load in visit.loads([expr]))


def _for_all(condition: Expr, changing: set[Var], facts: Facts) -> Expr | None:
    """A test, without the changing variables, that implies an inequality for all of their values."""
    if not (isinstance(condition, Op) and condition.name in ("lt", "le") and condition.args[0].dtype in INDEX_TYPES):
        return None
    gap = (Linear.of(condition.args[1]) - Linear.of(condition.args[0])).plus(-(condition.name == "lt"))
    spread, fixed = gap.split(lambda term, _: not term.pure or not changing.isdisjoint(term.free))
    low, high = facts.range(spread.expr())
    if high - low > _WIDEST_SPREAD or not condition.pure:
        return None
    return build.le(0, build.add(build.widen(fixed.expr()), low))
