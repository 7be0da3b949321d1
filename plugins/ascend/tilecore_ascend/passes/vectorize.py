"""Parallel loops, copies and fills become instructions of the vector core.

A loop is cut into frames whose temporaries fit in what UB has to spare. Its iterations are independent, so each
statement of the body can run for a whole frame before the next. A value that a statement hands on is kept in a
tile. An on-chip `Atomic` whose element does not move with a variable is a reduction along that variable.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import attrs

from tilecore import ir
from tilecore.analysis import Definitions, Footprint, Site, leaves_loop, lifetimes, rewrite_at
from tilecore.context import PassContext, Phase
from tilecore.errors import UnsupportedError
from tilecore.ir import Body, Buffer, Expr, Kernel, Launch, Load, Parallel, Scope, Stmt, Var, build, static, visit
from tilecore.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32
from tilecore.ir.simplify import Facts
from tilecore_ascend import chip, isa
from tilecore_ascend.chip import Pipe, Space
from tilecore_ascend.lowering.frames import Frame
from tilecore_ascend.lowering.vector_values import NeedsSingleRows, Values, VectorEmitter, as_column, as_number
from tilecore_passes.analysis.dead_code import without_dead_code
from tilecore_passes.analysis.shared_memory import extent, pack
from tilecore_passes.rewriting.loops import serially

_LARGEST_FRAME, _SMALLEST_FRAME = 32768, 32  # elements
_UNBOUNDED_FRAME = 1024  # along an axis whose extent has no known bound
_REDUCTIONS = {"add": "SUM", "max": "MAX", "min": "MIN"}


@attrs.frozen
class Vectorize:
    """Run parallel loops a tile at a time, leaving to the scalar unit what no instruction fits."""

    name = "ascend-vectorize"
    phase = Phase.LOWER
    after = ("ascend-lower-cube",)
    before = ("guard-bounds",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[ir.Note] = []

        def lower(launch: Launch) -> Launch:
            lowering = _Lowering(launch, notes)
            body = rewrite_at(launch.body, Site.of(kernel, launch), lowering.statement)
            return attrs.evolve(launch, body=body, placement=ir.FrozenMap(lowering.placement))

        return visit.map_launches(kernel, lower).noting(notes)


class _Lowering:
    def __init__(self, launch: Launch, notes: list[ir.Note]) -> None:
        self.launch, self.notes, self.placement = launch, notes, dict(launch.placement)
        self.top = extent({b: at for b, at in launch.placement.items() if isa.space_of(b) is Space.UB})

    def statement(self, stmt: Stmt, site: Site) -> Body | None:
        loop = stmt.as_loop() if isinstance(stmt, ir.Copy | ir.Fill) else stmt
        return self._loop(loop, site.facts) if isinstance(loop, Parallel) else None

    def _loop(self, loop: Parallel, facts: Facts) -> Body:
        """The loop in the largest frames that there is room for."""
        spare, limit, single_rows = chip.CAPACITY[Space.UB] - self.top, _LARGEST_FRAME, False
        while limit >= _SMALLEST_FRAME:
            cutter = _Cutter(VectorEmitter(self.placement), limit, single_rows)
            try:
                cutter.cut(loop, facts)
            except NeedsSingleRows:
                single_rows = True
                continue
            code = tuple(cutter.out.code)
            lives = lifetimes(attrs.evolve(self.launch, body=code), self._is_temporary)
            offsets = pack(lives, lambda _: chip.BLOCK)
            if (needed := extent(offsets)) <= spare:
                self.placement.update({buffer: self.top + offset for buffer, offset in offsets.items()})
                for why in cutter.out.scalar_work:
                    self.notes.append(ir.Note(Vectorize.name, f"the scalar unit does {why}", loop.loc))
                return visit.rewrite(code, lambda stmt: () if self._allocates_temporary(stmt) else None)
            limit = min(limit // 2, 1 << max(cutter.largest * spare // needed, _SMALLEST_FRAME).bit_length() - 1)
        raise UnsupportedError(
            f"this needs {needed} bytes of UB for intermediate values, and the kernel's tiles leave only {spare} of "
            f"{chip.CAPACITY[Space.UB]}. Use smaller tiles.",
            loop.loc,
        )

    def _is_temporary(self, buffer: Buffer) -> bool:
        return isa.space_of(buffer) is Space.UB and buffer not in self.launch.placement

    def _allocates_temporary(self, stmt: Stmt) -> bool:
        return isinstance(stmt, ir.Alloc) and self._is_temporary(stmt.buffer)


class _Cutter:
    """Cuts a loop into frames of at most `limit` elements."""

    def __init__(self, out: VectorEmitter, limit: int, single_rows: bool) -> None:
        self.out, self.limit, self.single_rows = out, limit, single_rows
        self.largest = 0

    def cut(self, loop: Parallel, facts: Facts) -> None:
        extents = dict(zip(loop.vars, map(facts.simplify, loop.extents), strict=True))
        if any(facts.range(extent)[1] <= 0 for extent in extents.values()):
            return
        once = {var: build.const(0, var.dtype) for var, extent in extents.items() if static(extent) == 1}
        body = without_dead_code(visit.substitute(Definitions.of(loop.body).resolve(loop.body), once))
        extents = {var: extent for var, extent in extents.items() if var not in once}
        if not extents or _keeps_state(body):
            self.out.emit(*visit.duplicate(serially(loop)))
            if extents:
                self.out.scalar_work["a loop with a local array, a jump or a variable from outside it"] = None
            return
        *outer, col = sorted(extents, key=lambda var: _runs_along_rows(var, body))
        cols = min(_bound(extents[col], facts), self.limit)
        rows = min(self.limit // cols, chip.MAX_ROWS)
        is_flat = self.single_rows or not outer or rows < 2 or cols * FLOAT32.bytes > chip.MAX_PITCH - chip.BLOCK
        sizes = dict.fromkeys(outer, 1) | {col: cols}
        if not is_flat:
            sizes[outer[-1]] = min(_bound(extents[outer[-1]], facts), rows if rows < 16 else rows // 16 * 16)
        self._nest([(var, extents[var], size) for var, size in sizes.items()], [], body, facts)

    def _nest(
        self, axes: list[tuple[Var, Expr, int]], inner: list[tuple[Var, int, Expr]], body: Body, facts: Facts
    ) -> None:
        """Step along each axis in pieces of its size. `inner` has each piece's variable, capacity and valid extent."""
        if not axes:
            self._frame(inner, visit.duplicate(body), facts)
            return
        (var, extent, size), rest = axes[0], axes[1:]

        def piece(start: Expr, capacity: int, valid: Expr, facts: Facts) -> None:
            within = Var(var.name, INT32)
            index = build.cast(build.add(start, within) if capacity > 1 else start, var.dtype)
            counted = facts.counting(within, valid) if capacity > 1 else facts
            spans = [*inner, (within, capacity, valid)] if capacity > 1 else inner
            self._nest(rest, spans, visit.substitute(body, {var: index}), counted)

        if (count := static(extent)) is not None:
            with self._counting(var, build.const(count // size), facts) as (step, counted):
                piece(build.mul(step, size), size, build.const(size), counted)
            if count % size:
                piece(build.const(count - count % size), count % size, build.const(count % size), facts)
            return
        with self._counting(var, facts.simplify(build.ceildiv(extent, size)), facts) as (step, counted):
            start = build.mul(step, size)
            counted = counted.assuming(build.lt(start, extent))
            valid = counted.simplify(build.cast(build.minimum(build.sub(extent, start), size), INT32))
            piece(start, size, valid, counted)

    @contextlib.contextmanager
    def _counting(self, like: Var, count: Expr, facts: Facts) -> Iterator[tuple[Expr, Facts]]:
        if facts.range(count)[1] <= 1:
            with self.out.when(facts.simplify(build.lt(0, count))):
                yield build.ZERO, facts
            return
        step = Var(like.name, count.dtype)
        with self.out.block() as body:
            yield step, facts.counting(step, count)
        self.out.emit(ir.For(step, count, tuple(body)))

    def _frame(self, spans: list[tuple[Var, int, Expr]], body: Body, facts: Facts) -> None:
        if not spans:
            self.out.emit(*body)
            return
        col, cols, valid_cols = spans[-1]
        row, rows, valid_rows = spans[0] if len(spans) == 2 else (None, 1, build.ONE)
        self.largest = max(self.largest, rows * cols)
        frame = Frame(row, col, (rows, cols), (valid_rows, valid_cols), facts.binding(body))
        _Statements(self.out, frame).run(body)


def _bound(extent: Expr, facts: Facts) -> int:
    most = facts.range(extent)[1]
    return most if static(extent) or most <= _LARGEST_FRAME else _UNBOUNDED_FRAME


def _runs_along_rows(var: Var, body: Body) -> int:
    """How many of the body's accesses have the variable in the index that moves along their rows."""
    count = 0
    for effect in visit.effects(body):
        if effect.region is not None:
            pairs = zip(effect.region.starts, effect.region.buffer.shape, strict=True)
            indices = [index for index, extent in pairs if static(extent) != 1]
            count += len(indices) ** 2 if indices and var in indices[-1].free else 0
    return count


def _keeps_state(body: Body) -> bool:
    """Whether the body hands values from statement to statement that a tile cannot stand in for."""
    own = {stmt.buffer for stmt in visit.find(body, ir.Alloc) if stmt.buffer.nbytes == stmt.buffer.dtype.bytes}
    used = Footprint.of(body)
    if used.leaves_control or any(root and root.scope is Scope.LOCAL for root in used.written - own):
        return True
    is_viewed = any(buffer.base in own for buffer in visit.buffers(body))
    return is_viewed or any(stmt.result for stmt in visit.find(body, ir.Atomic))


class _Statements:
    """Runs statements over a frame, for the iterations where `guard` holds."""

    def __init__(self, out: VectorEmitter, frame: Frame, guard: Expr = build.TRUE) -> None:
        self.out, self.frame, self.guard = out, frame, guard

    def run(self, body: Body) -> None:
        while body:
            stmt, body = body[0], body[1:]
            stmt = visit.map_operands(stmt, self.frame.facts.simplify)
            match stmt:
                case ir.Let(var, value):
                    body = visit.substitute(body, {var: self._hold(value)})
                case ir.Alloc(buffer):
                    body = _redirect(body, buffer, Values(self.out, self.frame).fresh(buffer.dtype))
                case ir.Store(buffer, indices, value):
                    self._store(Load(buffer, indices), value)
                case ir.Atomic(op, buffer, indices, value):
                    self._update(stmt, op, Load(buffer, indices), value)
                case ir.If(condition, then, otherwise):
                    self._branch(condition, then, otherwise)
                case ir.For(_, extent, inner) if self._is_uniform(extent) and not leaves_loop(inner):
                    with self.out.block() as code:
                        self.run(inner)
                    self.out.emit(attrs.evolve(stmt, body=tuple(code)))
                case ir.Assume():
                    pass
                case _:
                    self._serially(stmt, "an assertion, or a loop whose length varies")

    def _is_uniform(self, expr: Expr) -> bool:
        """Whether an expression may be evaluated once for the whole frame."""
        is_safe = self.guard is build.TRUE or Values(self.out, self.frame).is_safe(expr)
        return is_safe and not self.frame.varies(expr)

    def _serially(self, stmt: Stmt, why: str) -> None:
        guarded = stmt if self.guard is build.TRUE else ir.If(self.guard, (stmt,))
        Values(self.out, self.frame).serially(guarded, why)

    def _hold(self, value: Expr) -> Expr:
        """An expression that keeps the value that another has now."""
        if self._is_uniform(value):
            return self.out.named(value)
        if value.dtype == BOOL:
            return build.lt(0.0, self._hold(as_number(value)))
        values, used = Values(self.out, self.frame), [var for var in self.frame.vars if var in value.free]
        if self.guard is not build.TRUE and not values.is_safe(value):
            self._store(place := values.fresh(value.dtype), value)
            return place
        if len(used) == 1:
            values = Values(self.out, self.frame.along(used[0]))
        values.assign(place := values.fresh(value.dtype), value)
        return place

    def _branch(self, condition: Expr, then: Body, otherwise: Body) -> None:
        match then, otherwise:
            case (ir.Store(buffer, indices, a),), (ir.Store(other, same, b),) if (buffer, indices) == (other, same):
                self._store(Load(buffer, indices), build.select(condition, a, b))
                return
        restricted = self.frame.restricted(condition) if self.guard is build.TRUE or condition.pure else None
        if restricted is not None and not (otherwise and self.frame.varies(condition)):
            with self.out.block() as inside:
                _Statements(self.out, restricted[0], self.guard).run(then)
            with self.out.block() as outside:
                self.run(otherwise)
            self.out.branch(restricted[1], inside, outside)
            return
        held = condition if condition.pure else self._hold(condition)
        for part, holds in ((then, held), (otherwise, build.negate(held))):
            _Statements(self.out, self.frame, build.op("and", self.guard, holds)).run(part)

    def _store(self, place: Load, value: Expr) -> None:
        values = Values(self.out, self.frame)
        is_global = place.buffer.scope is Scope.GLOBAL
        if self.guard is build.TRUE:
            values.transfer(place, value, adding=False) if is_global else values.assign(place, value)
        elif not is_global and values.is_safe(place) and values.view(place):
            values.assign(place, build.select(self.guard, value, place))
        else:
            self._serially(ir.Store(place.buffer, place.indices, value), f"a conditional store to {place.buffer.name}")

    def _update(self, stmt: Stmt, op: str, place: Load, value: Expr) -> None:
        values, is_on_chip = Values(self.out, self.frame), place.buffer.scope is not Scope.GLOBAL
        still, row = [var for var in self.frame.vars if var not in place.free], self.frame.along(self.frame.col)
        if op == "exchange":
            self._store(place, value)
        elif not is_on_chip and not still and self.guard is build.TRUE:
            values.transfer(place, value, adding=True)
        elif is_on_chip and not still and values.view(place):
            self._store(place, build.op(op, place, value))
        elif still and op in _REDUCTIONS and value.dtype in (FLOAT32, FLOAT16) and self._is_always_there(place):
            nothing = build.identity(op, value.dtype)
            if op != "add":
                value = build.select(build.eq(value, value), value, nothing)  # the chip's extremes keep a NaN
            operand = values.compact(build.select(self.guard, value, nothing))
            self._reduce(op, place, operand, still[-1])
        elif is_on_chip and still == [self.frame.row] and row.tile(place.buffer, place.indices):
            raise NeedsSingleRows
        else:
            self._serially(stmt, f"a reduction or an atomic update by {op} on {value.dtype}")

    def _is_always_there(self, place: Load) -> bool:
        return self.guard is build.TRUE or Values(self.out, self.frame).is_safe(place)

    def _reduce(self, op: str, place: Load, operand: isa.Tile, along: Var) -> None:
        """Reduce a tile along one variable, and update `place` with the results."""
        kept = [var for var in self.frame.vars if var is not along]
        rows, cols = operand.capacity
        if along is self.frame.row:
            result = self.out.scratch(1, cols, operand.dtype)
            dst = attrs.evolve(result, valid=(build.ONE, operand.valid[1]))
            self.out.issue(Pipe.VECTOR, f"TCOL{_REDUCTIONS[op]}", dst, operand)
            partial = Load(result.buffer, (build.ZERO, self.frame.col))
        else:
            index = kept[0] if kept else build.ZERO
            is_packed = rows % chip.lanes(operand.dtype) == 0  # else each result starts a block
            result = self.out.scratch(*((1, rows) if is_packed else (rows, 1)), operand.dtype)
            dst = attrs.evolve(as_column(result) if is_packed else result, valid=(operand.valid[0], build.ONE))
            scratch = self.out.scratch(rows, cols, operand.dtype)
            self.out.issue(Pipe.VECTOR, f"TROW{_REDUCTIONS[op]}", dst, operand, scratch=scratch)
            partial = Load(result.buffer, (build.ZERO, index) if is_packed else (index, build.ZERO))
        update = ir.Atomic(op, place.buffer, place.indices, partial)
        if not kept:
            self.out.emit(update)
        elif along is self.frame.row or is_packed:
            _Statements(self.out, self.frame.along(kept[0])).run((update,))
        else:
            Values(self.out, self.frame.along(kept[0])).serially(update, None)


def _redirect(body: Body, variable: Buffer, place: Load) -> Body:
    """Keep a variable in a tile."""

    def load(expr: Expr) -> Expr | None:
        return place if isinstance(expr, Load) and expr.buffer is variable else None

    def store(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, ir.Store | ir.Atomic) and stmt.buffer is variable:
            return attrs.evolve(stmt, buffer=place.buffer, indices=place.indices)
        return None

    return visit.rewrite(visit.rewrite_exprs(body, load), store)
