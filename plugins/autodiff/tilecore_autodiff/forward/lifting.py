"""From statements to a graph.

Scalar code is vectorised: a statement within `T.Parallel`, or one whose operands differ between threads, becomes one
step over all of those *lanes*. A variable gains the axes of the lanes that declare it, and a branch that lanes take
differently becomes a guard. So per-thread code and tile code end in the same few kinds of step.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from tilecore import ir
from tilecore.analysis import Footprint, conjuncts
from tilecore.ir import Body, Buffer, Expr, Load, Region, Scope, Stmt, Var, build, elements, visit
from tilecore.ir.dtypes import BOOL, INT32
from tilecore_autodiff.forward import statements
from tilecore_autodiff.forward.places import Lanes, Place, on_axes, shape_of
from tilecore_autodiff.graph import indexing
from tilecore_autodiff.graph.building import Builder
from tilecore_autodiff.graph.steps import Call, Carry, Gemm, Loop, Recall, Write
from tilecore_autodiff.graph.traversal import without_writes
from tilecore_autodiff.graph.values import (
    UNBOUNDED,
    Indices,
    element,
    is_tensor,
    new_value,
    position,
    squeezed,
    volume,
)

#: A name for a float, or an integer, of more nodes than this becomes a value. Others are replaced by their formulas.
_LARGEST_FORMULA, _LARGEST_INDEX = 64, 256
#: A parallel loop over tensors with more iterations than this for each thread is cut into chunks of the second size.
_MOST_PER_THREAD, _CHUNK_PER_THREAD = 64, 8


class Lifter(Place):
    """Turns statements into steps, and moves on past them."""

    # Statements

    def lift(self, body: Body) -> None:
        for stmt in body:
            self.out.loc = stmt.loc or self.out.loc
            self._stmt = stmt
            if stmt.collective and self._launch.thread in self._guard.free:
                tests = [test for test in conjuncts(self._guard) if test.free != {self._launch.thread} or not test.pure]
                with self._within(_guard=build.all_of(tests)):  # a role's threads do what the block's would
                    if self._lanes_of() != self._lanes:
                        self.refuse("threads may disagree on whether they run this tile operation")
                    self._statement(stmt)
            else:
                self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case ir.Let(var, value) if self._is_unknowable(value):
                self._unknowable.add(var)
            case ir.Alloc(buffer) | ir.Store(buffer) if buffer.root in self._unknowable:
                if any(getattr(x, "name", "") == "bitcast" for x in visit.subexpressions(visit.operands(stmt))):
                    self.refuse("this uses the bits of a float, which have no derivative")
            case ir.Let(var, value):
                value = self.resolve(value)
                is_long = value.size > (_LARGEST_FORMULA if value.dtype.is_float else _LARGEST_INDEX)
                self.names[var] = self._held(var.name, value, self._lanes_of(value)) if is_long else value
            case ir.Alloc(buffer, init):
                self.values.pop(buffer, None)
                if buffer.scope is Scope.LOCAL:
                    self._owners[buffer] = self._each() if self._is_parallel or buffer in self._varying else ()
                if init is not None:
                    lanes, value = self._owners.get(buffer, ()), self.resolve(init)
                    value = visit.substitute(value, {} if lanes else {self._launch.thread: build.ZERO})
                    value = value if value.pure or not lanes else build.select(self._guard, value, 0)
                    shape = shape_of(lanes) + squeezed(buffer.dims, buffer.dims)
                    self.values[buffer] = self.out.map(buffer.name, shape, on_axes(value, lanes))
            case ir.Store(buffer, indices, value):
                self._update(buffer, "set", tuple(map(self.resolve, indices)), self.resolve(value))
            case ir.Atomic():
                self._atomic(stmt)
            case ir.If(condition, then, otherwise):
                self._branch(self.resolve(condition), then, otherwise)
            case ir.Threads(first, count, body):
                thread = self._launch.thread
                self._branch(build.all_of([build.le(first, thread), build.lt(thread, first + count)]), body, ())
            case ir.For(var, extent, body) if var in self.independent:
                self.names[var] = build.cast(lane := Var(var.name, INT32), var.dtype)
                with self._within_lane(lane, ir.int_of(extent), (var, extent)):
                    self.lift(body)
            case ir.For():
                self._for(stmt)
            case ir.While():
                self._while(stmt)
            case ir.Parallel():
                self._parallel(stmt)
            case ir.Shuffle(result):
                held = self._held(result.name, self.resolve(stmt.value), self._threads).buffer
                self.names[result] = Load(held, (self.resolve(statements.source_thread(stmt, self._launch)),))
            case ir.Vote(result):
                self.names[result] = self.recorded(result, varies=True, after=True)
            case ir.Sync() | ir.SyncWarp() | ir.Assume() | ir.Assert() | ir.Print():
                pass
            case _:
                self._tile_operation(stmt)

    def _update(self, buffer: Buffer, op: str, indices: Indices, value: Expr, lanes: Lanes = ()) -> None:
        indices = indices if is_tensor(buffer) else self._place(buffer, indices)
        lanes = lanes or self._lanes_of(value, *indices)
        parts: tuple[Expr, Indices, Expr] = on_axes(
            (self._guard, tuple(map(self.facts.simplify, indices)), value), lanes
        )
        if is_tensor(buffer):
            self.out.add(Write(op, shape_of(lanes), *parts, buffer))
        else:
            self.values[buffer.root] = self.out.update(self._value(buffer.root), op, shape_of(lanes), *parts)

    def _atomic(self, stmt: ir.Atomic) -> None:
        if stmt.op == "exchange" and stmt.buffer.dtype.is_float:
            self.refuse("which atomic exchange comes last depends on the order of the threads; use a plain store")
        if stmt.result and stmt.result.dtype.is_float:
            self.refuse("the value that an atomic operation returns depends on the order of the threads")
        indices, value = tuple(map(self.resolve, stmt.indices)), self.resolve(stmt.value)
        op = "set" if stmt.op == "exchange" else stmt.op
        if op in ("max", "min", "nan_max", "nan_min") and is_tensor(stmt.buffer) and value.dtype.is_float:
            # The gradient goes to an update that equals the result, and only a record is sure to have the same bits.
            lanes, exact = self._each(), self.recorded(stmt.value, varies=not self._is_parallel)
            held = self._held("update", value, lanes)
            step = Recall(attrs.evolve(held.buffer), on_axes(exact, lanes), held.buffer, position(shape_of(lanes)))
            value = Load(self.out.add(step).out, held.indices)
        self._update(stmt.buffer, op, indices, value, self._lanes_of(value, *indices) or self._each())
        if stmt.result:
            self.names[stmt.result] = self.recorded(stmt.result, varies=not self._is_parallel, after=True)

    def _parallel(self, loop: ir.Parallel) -> None:
        extents = [self.resolve(extent) for extent in loop.extents]
        bounds = [self._bound(extent) for extent in extents]
        sizes = [ir.static(bound) if bound is not UNBOUNDED else None for bound in bounds]
        is_on_chip = any(root and root.scope in (Scope.SHARED, Scope.FRAGMENT) for root in Footprint.of(loop).touched)
        threads = self._launch.threads
        if None in sizes or (not is_on_chip and volume(filter(None, sizes)) > _MOST_PER_THREAD * threads):
            room = _CHUNK_PER_THREAD * threads
            for axis in reversed(range(len(sizes))):
                sizes[axis] = size = min(sizes[axis] or room, room)
                room = max(room // size, 1)

        def nested(axis: int) -> None:
            if axis == len(extents):
                with self._within(_is_parallel=True):  # a loop with no axes, too, runs once and not in each thread
                    return self.lift(loop.body)
            var, extent, size = loop.vars[axis], extents[axis], sizes[axis] or 0
            lane, chunk = Var(var.name, INT32), Var("chunk", INT32)

            def inner(first: Expr) -> None:
                self.names[var] = build.cast(build.add(first, lane if size > 1 else 0), var.dtype)
                with self._within_lane(lane, size, (var, bounds[axis])):
                    guard = build.all_of([self._guard, self.facts.simplify(build.lt(self.names[var], extent))])
                    with self._within(_guard=guard):
                        nested(axis + 1)

            if ir.static(bounds[axis]) == size:
                return inner(build.ZERO) if size else None
            count = build.cast(build.ceildiv(extent, size), INT32)
            return self._loop(chunk, count, loop, lambda: inner(build.mul(chunk, size)))

        nested(0)

    # Control flow

    def _bound(self, extent: Expr) -> Expr:
        lanes = ((var, build.lift(count)) for var, count in self._threads + self._lanes)
        return indexing.greatest(self.facts.simplify(extent), (*self.counters, *lanes), self.host, self.facts)

    def _varies(self, expr: Expr) -> bool:
        return not expr.free.isdisjoint(var for var, _ in self._lanes + self._threads)

    def _branch(self, condition: Expr, then: Body, otherwise: Body) -> None:
        for test, body in (condition, then), (build.negate(condition), otherwise):
            is_heavy = any(isinstance(s, ir.For | ir.While | ir.Gemm | ir.PreciseGemm) for s in visit.walk(body))
            if is_heavy and not self._varies(test):
                count = build.cast(
                    build.all_of([*(t for t in conjuncts(self._guard) if not self._varies(t)), test]), INT32
                )
                self._loop(Var("taken", INT32), count, body, lambda: self.lift(body))  # noqa: B023
            else:
                with self._within(_guard=build.all_of([self._guard, test])):
                    self.lift(body)

    def _largest(self, count: Expr) -> Expr:
        """The greatest that a count is in any lane that gets here."""
        lanes = self._lanes_of(count)
        masked = on_axes(build.select(self._guard, build.cast(count, INT32), 0), lanes)
        return self.out.reduce("count", "max", shape_of(lanes), masked, range(len(lanes)))

    def _for(self, stmt: ir.For) -> None:
        extent, var = self.resolve(stmt.extent), Var(stmt.var.name, INT32)
        self.names[stmt.var], bound = build.cast(var, stmt.var.dtype), self._bound(extent)
        self.records.origins[var] = build.cast(stmt.var, INT32)
        guard = build.all_of([self._guard, build.lt(var, extent)]) if self._varies(extent) else self._guard
        count = self._largest(extent) if self._varies(extent) else build.cast(extent, INT32)
        with self._within(_guard=guard, _scope=(*self._scope, (stmt.var, bound))):
            self._loop(var, count, stmt, lambda: self.lift(stmt.body), bound, stmt.stages)

    def _while(self, stmt: ir.While) -> None:
        """One run of the loop counts its iterations. The run that is differentiated is then an ordinary loop."""

        def iteration(lifter: Lifter) -> None:
            with lifter._within(_scope=(*self._scope, (Var("iteration", INT32), UNBOUNDED))):
                lifter._branch(lifter.resolve(stmt.condition), stmt.body, ())

        def counted() -> Buffer:
            goes = trial._largest(trial.resolve(stmt.condition))
            trial.values[count] = trial.out.map("count", (), build.add(element(trial._value(count)), goes))
            iteration(trial)
            return trial.out.map("proceed", (), build.cast(goes, BOOL))

        trial, count = copy.copy(self), Buffer("count", (), INT32, Scope.FRAGMENT)
        trial.values, trial.out = dict(self.values), Builder(self.out.loc)
        trial._loop(Var("trial", INT32), UNBOUNDED, (stmt, ir.Store(count, (), build.ZERO)), counted, UNBOUNDED)
        self.out.extend(without_writes(trial.out.steps))
        self._loop(Var("iteration", INT32), element(trial.values[count]), stmt, lambda: iteration(self), UNBOUNDED)

    def _loop(
        self,
        var: Var,
        extent: Expr,
        code: Stmt | Body,
        lift_body: Callable[[], Buffer | None],
        bound: Expr | None = None,
        stages: int = 0,
    ) -> None:
        """Add a loop that carries each on-chip buffer that `code` writes. `lift_body` may return its `proceed`."""
        uses, extent, loc = Footprint.of(code), self.facts.simplify(extent), self.out.loc
        roots = dict.fromkeys(buffer.root for buffer in visit.buffers(code) if not is_tensor(buffer))
        carried = [
            root for root in roots if root in uses.written and not (root.scope is Scope.LOCAL and root in uses.declared)
        ]
        inits = [self._value(root) for root in carried]
        params = [attrs.evolve(init) for init in inits]
        bound = bound or self._bound(extent)
        inner, values = Builder(loc), self.values | dict(zip(carried, params, strict=True))
        facts = self.facts.counting(var, extent if extent.pure else bound)
        with self._within(out=inner, values=values, facts=facts, counters=(*self.counters, (var, bound))):
            proceed = lift_body()
            nexts = [self._value(root) for root in carried]
        carries = tuple(Carry(*parts, attrs.evolve(parts[0])) for parts in zip(inits, params, nexts, strict=True))
        self.out.add(Loop(var, extent, bound, carries, inner.steps, stages, proceed=proceed, loc=loc))
        for root, carry in zip(carried, carries, strict=True):
            self.values[root] = carry.out
            if (
                isinstance(code, ir.For)
                and not self._is_parallel
                and not self._lanes_of()
                and root.scope is not Scope.LOCAL
            ):
                self.records.offer(carry.out, code, root)

    # Tile operations

    def read(self, region: Region, dtype: ir.DType | None = None) -> Buffer:
        where = elements.counters(region.shape)
        value = build.cast(self.resolve(elements.load(region, where)), dtype or region.buffer.dtype)
        value = visit.substitute(
            build.select(self._guard, value, 0), dict(zip(where, position(region.dims), strict=True))
        )
        return self.out.map(region.buffer.name, region.dims, value)

    def write(self, region: Region, value: Buffer) -> None:
        lanes = tuple((Var("i", INT32), extent) for extent in region.dims)
        where = tuple(var for var, _ in lanes)
        indices = tuple(map(self.resolve, build.element(region, where)))
        self._update(region.buffer, "set", indices, build.cast(Load(value, where), region.buffer.dtype), lanes)

    def _tile_operation(self, stmt: Stmt) -> None:
        match stmt:
            case ir.Copy() | ir.Fill():
                self._parallel(stmt.as_loop())
            case ir.Gemm() | ir.PreciseGemm():
                gemm, precision = (stmt, "") if isinstance(stmt, ir.Gemm) else (stmt.gemm, stmt.precision)
                a, b, c = self.read(gemm.a), self.read(gemm.b), self.read(gemm.c)
                start = self.out.map(c.name, c.dims, build.select(self.resolve(gemm.clear), 0, element(c)))
                step = Gemm(attrs.evolve(c), a, b, start, gemm.transpose_a, gemm.transpose_b, gemm.policy, precision)
                self.write(gemm.c, self.out.add(step).out)
            case ir.Reduce(op, src, dst, axis):
                value: Expr = element(self.read(src, dst.buffer.dtype))
                value = build.op("abs", value) if stmt.absolute and value.dtype.kind in ("int", "float") else value
                value = element(self.out.reduce(dst.buffer.name, op, src.dims, value, [axis]).buffer)
                value = value if stmt.clear else build.op(op, element(self.read(dst)), value)
                self.write(dst, self.out.map(dst.buffer.name, dst.dims, value))
            case _ if statements.is_opaque(stmt):
                self._call(stmt)
            case _ if (simpler := statements.expansion(stmt)) is not None:
                self.lift(visit.as_body(simpler, stmt))
            case _:
                self.refuse(f"{type(stmt).__name__} has no derivative; its plugin can give it a method `pullback`")

    def _call(self, stmt: Stmt) -> None:
        read, written, scalars = statements.fields(stmt)
        if not all(region.is_static for region in (*read.values(), *written.values())):
            self.refuse(f"the tiles of this {type(stmt).__name__} must have constant shapes")

        def rebuilt(buffers: Mapping[str, Buffer], values: Sequence[Expr]) -> Stmt:
            fields: dict[str, Any] = dict(zip(scalars, values, strict=True))
            fields.update((name, build.whole(buffer)) for name, buffer in buffers.items())
            return attrs.evolve(stmt, **fields)

        reads = tuple((name, self.read(region)) for name, region in read.items())
        writes = tuple((name, new_value(it.buffer.name, it.dims, it.buffer.dtype)) for name, it in written.items())
        self.out.add(Call(rebuilt, reads, writes, tuple(map(self.resolve, scalars.values()))))
        for name, value in writes:
            self.write(written[name], value)
