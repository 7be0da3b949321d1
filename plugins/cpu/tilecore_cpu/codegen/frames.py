"""Expressions and memory accesses within one function.

Within `Lanes`, whatever does not depend on the lane stays a scalar. An offset is split into such a part and the rest,
which decides the access: nothing makes it a scalar's, the lane itself a vector's, a fixed pattern a few vectors'
and shuffles, and anything else a gather or scatter.

Conditions never branch. Both sides of a `select` are evaluated, and the conditions only mask the loads under them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilecore.errors import InternalError
from tilecore.ir import Address, Body, Buffer, Const, DType, Expr, Load, Op, Scope, Var, build, visit
from tilecore.ir.dtypes import INT32, INT64
from tilecore.ir.linear import Linear
from tilecore_cpu.codegen import dot_products, fields, runs, tables
from tilecore_cpu.codegen.arithmetic import Arithmetic
from tilecore_cpu.codegen.assembly import Function, Value, constant, register_type, size_of, type_of
from tilecore_cpu.lowering import byte_products
from tilecore_cpu.lowering.offsets import wide_strides
from tilecore_cpu.lowering.thread_runs import QUAD
from tilecore_cpu.machine import CACHE_LINE

#: The bytes of the widest vector. So many on either side of a tile may be read, by lanes that are off.
MARGIN = 512

#: The conditions, each with the value that it must have, under which an expression is needed.
Need = tuple[tuple[Value, bool], ...]


class _Place(NamedTuple):
    base: Value
    element: str
    start: Value  # the part of the offset that all lanes share
    spread: Expr | None  # the rest


def memory_type(dtype: DType) -> str:
    return "i8" if dtype.kind == "bool" else register_type(dtype)


def _read_either_way(choice: Op) -> list[Load]:
    """The loads that both sides of a `select` make, under no further condition."""
    if choice.name != "select":
        return []
    sides = [visit.subexpressions([side], _is_eager) for side in choice.args[1:]]
    return [load for load in sides[0] if isinstance(load, Load) and load in sides[1]]


def _is_eager(expr: Expr) -> bool:
    """Whether an expression reads memory, and evaluates all of its operands."""
    return not expr.pure and not (isinstance(expr, Op) and expr.name in ("select", "and", "or"))


class Frame:
    """What is in scope while a function is written. At least one lane of `active` is always on."""

    def __init__(self, function: Function) -> None:
        self.function, self.machine = function, function.module.machine
        self.arithmetic = Arithmetic(function)
        self.vars: dict[Var, Value] = {}
        self.pointers: dict[Buffer, Value] = {}  # by root
        self.on_stack: set[Buffer] = set()  # roots whose every access is known to lie within them
        self.lane: Var | None = None
        self.lanes = 0
        self.active: Value | None = None  # None: all lanes
        self._known: dict[Expr, tuple[Need, Value]] = {}
        #: By buffer and the terms of an offset, the constants added to it in loads that every lane makes.
        self.certain: dict[tuple[Buffer, frozenset[tuple[Expr, int]]], set[int]] = {}
        self._fields: dict[Value, fields.Field] = {}

    def forget(self) -> None:
        """Values of expressions last for one statement. LLVM finds what more can be shared."""
        self._known = {}

    def value(self, expr: Expr, need: Need = ()) -> Value:
        if isinstance(expr, Var):
            return self.vars[expr]
        if isinstance(expr, Const):
            return self.arithmetic.constant(expr)
        known = self._known.get(expr)
        if known is None or known[0] != need[: len(known[0])]:
            known = self._known[expr] = () if expr.pure else need, self._evaluate(expr, need)
        return known[1]

    def _evaluate(self, expr: Expr, need: Need) -> Value:
        match expr:
            case Load(buffer, (offset,)):
                return self.from_memory(self._load(buffer, offset, need), buffer.dtype)
            case Address(buffer, (offset,)):
                return self.function.convert("ptrtoint", self._pointer(self._place(buffer, offset, need), need), "i64")
            case Op("select" | "and" | "or" as name, (condition, *sides)):
                chooser = self.value(condition, need)
                for load in _read_either_way(expr) if chooser.lanes else ():
                    self.value(load, need)
                wants = zip(sides, (name != "or", False), strict=False)
                args = [self.value(side, (*need, (chooser, wanted))) for side, wanted in wants]
                return self._apply(expr, [chooser, *args])
            case Op("add") if expr.dtype == INT32 and not expr.pure and (total := self._dot_products(expr, need)):
                return total
            case Op(_, operands):
                return self._apply(expr, [self.value(operand, need) for operand in operands])
        raise InternalError(f"{expr} was not lowered for the CPU")

    def _by_lane(self, expr: Expr) -> list[int] | None:
        """An integer's value in each lane, if nothing else decides it."""
        return runs.by_lane(expr, self.lanes) if self.lanes and expr.pure and expr.free <= {self.lane} else None

    def _apply(self, op: Op, args: list[Value]) -> Value:
        """An operation, by way of the bit fields among its operands if it can be."""
        given = [self._fields.get(arg) for arg in args]
        if op.name == "cast" and op.dtype.is_float and (field := given[0]) and op.args[0].dtype.bits < 32:
            wide = fields.extracted(self.function, field, op.args[0].dtype)
            return self.arithmetic.apply(Op("cast", (build.ZERO,), op.dtype) if wide else op, [wide or args[0]])
        is_narrow = op.dtype.is_integer and op.dtype.bits <= 32
        field = fields.applied(op, given, self._by_lane) if is_narrow and any(given) else None
        value = (field and self._extracted(field, op.dtype)) or self.arithmetic.apply(op, args)
        if field:
            self._fields[value] = field
        return value

    def _extracted(self, field: fields.Field, dtype: DType) -> Value | None:
        wide = fields.extracted(self.function, field, dtype)
        return wide and self.function.resize(wide, register_type(dtype), signed=False)

    def _dot_products(self, expr: Expr, need: Need) -> Value | None:
        """A sum that has products of bytes in groups of four, by the instructions for those."""
        fn, total, size = self.function, Linear.of(expr), min(self.lanes, self.machine.lanes)
        if size < 4 or self.active or need:
            return None
        quads = [
            (quad, words)
            for quad in byte_products.quads(total)
            if len(words := [word for load in quad[:2] if (word := self._words(load))]) == 2
        ]
        if not quads:
            return None
        _, rest = total.split(lambda term, _: any(term in quad.terms for quad, _ in quads))
        start, parts = fn.splat(self.value(rest.expr()), self.lanes), []
        for lanes in (range(first, first + size) for first in range(0, self.lanes, size)):
            parts.append(fn.shuffle(start, lanes))
            for quad, words in quads:
                a, b = (fn.shuffle(each, lanes) for each in words)
                parts[-1] = dot_products.accumulate(fn, parts[-1], a, b, (quad.a.dtype, quad.b.dtype))
        return fn.concatenated(parts)

    def _words(self, load: Load) -> Value | None:
        """In each lane, the four bytes from a load's on, if those of all the lanes are the same or are in a row."""
        place = self._place(load.buffer, load.indices[0])
        is_dense = place.spread is None or self._by_lane(place.spread) == list(range(0, 4 * self.lanes, 4))
        if not is_dense or place.base.lanes:
            return None
        lanes = self.lanes if place.spread else 0
        words = self.function.emit(f"load {type_of('i32', lanes)}, {self._first(place)}, align 1", "i32", lanes)
        return self.function.splat(words, self.lanes)

    def masked(self, condition: Value, wanted: bool = True) -> Value:
        """The lanes that are on and where a condition is as wanted."""
        mask = self._mask(((condition, wanted),))
        assert mask is not None
        return mask

    def _mask(self, need: Need) -> Value | None:
        parts = [value if wanted else self.function.binary("xor", value, -1) for value, wanted in need]
        parts += [self.active] if self.active else []
        return functools.reduce(functools.partial(self.function.binary, "and"), parts) if parts else None

    def from_memory(self, value: Value, dtype: DType) -> Value:
        return self.function.binary("icmp ne", value, 0) if dtype.kind == "bool" else value

    def to_memory(self, value: Value) -> Value:
        return self.function.convert("zext", value, "i8") if value.element == "i1" else value

    def _varies(self, expr: Expr, need: Need) -> bool:
        return any(self.vars[var].lanes for var in expr.free) if expr.pure else bool(self.value(expr, need).lanes)

    def _place(self, buffer: Buffer, offset: Expr, need: Need = ()) -> _Place:
        spread, shared = Linear.of(offset).split(lambda term, _: self._varies(term, need))
        start = self.value(build.widen(shared.expr()), need)
        rest = spread.expr() if spread.terms else None
        if self.lane is not None and rest is build.cast(self.lane, INT64):
            rest = self.lane
        return _Place(self.pointers[buffer.root], memory_type(buffer.dtype), start, rest)

    def _first(self, place: _Place) -> Value:
        return self.function.offset(place.base, place.element, place.start)

    def _pointer(self, place: _Place, need: Need = ()) -> Value:
        """The address in each lane."""
        first = self._first(place)
        return self.function.offset(first, place.element, self.value(place.spread, need)) if place.spread else first

    def address(self, buffer: Buffer, offset: Expr) -> tuple[Value, Value | None]:
        """An element's address in each lane and, if those are consecutive, the first of them."""
        place = self._place(buffer, offset)
        return self._pointer(place), self._first(place) if self._is_consecutive(place) else None

    def _is_consecutive(self, place: _Place) -> bool:
        return place.spread is not None and place.spread is self.lane and not place.base.lanes

    def _runs(self, place: _Place) -> list[runs.Run]:
        """The few vectors in memory that hold the lanes' elements, if those lie in a fixed pattern."""
        offsets = self._offsets(place)
        return runs.covering(offsets, self.machine.vector_bytes // size_of(place.element)) if offsets else []

    def _offsets(self, place: _Place) -> list[int] | None:
        return self._by_lane(place.spread) if place.spread and not place.base.lanes else None

    def _load(self, buffer: Buffer, offset: Expr, need: Need) -> Value:
        fn, place = self.function, self._place(buffer, offset, need)
        consecutive, element = self._is_consecutive(place), place.element
        if buffer.root in self.on_stack:
            return fn.load(self._first(place), element, self.lanes * consecutive)
        if consecutive and buffer.scope is not Scope.GLOBAL:
            if need:  # perhaps no lane needs it, and the offset is wild
                start = fn.intrinsic("smax", place.start, constant(-self.lanes))
                place = place._replace(
                    start=fn.intrinsic("smin", start, constant(buffer.root.nbytes // size_of(element)))
                )
            return fn.load(self._first(place), element, self.lanes)
        if place.spread is None and not place.base.lanes:
            return fn.load(self._harmless(self._first(place), self._mask(need) if need else None), element)
        mask = self._mask(need)
        if consecutive and (mask is None or not mask.lanes):
            return fn.load(self._harmless(self._first(place), mask), element, self.lanes)
        if consecutive and mask:
            return self._masked_load(self._first(place), element, mask)
        if mask is None and (found_quad := self._from_quads(buffer, offset, place)):
            return found_quad
        offsets = self._offsets(place) if mask is None or not mask.lanes else None
        if offsets and (field := fields.loaded(fn, self._harmless(self._first(place), mask), buffer.dtype, offsets)):
            value = self._extracted(field, buffer.dtype)
            assert value is not None
            self._fields[value] = field
            return value
        if mask is None and (found := self._runs(place)):
            return runs.load(fn, self._first(place), element, self.lanes, found)
        if place.spread and not place.base.lanes and (size := tables.size_of_table(buffer, self.machine)):
            # A tensor's bounds are a condition around this load, so nothing sees what a stray index finds.
            return tables.looked_up(fn, self._harmless(place.base, mask), element, size, self.value(offset, need))
        return fn.load(self._pointer(place, need), element, self.lanes, mask)

    def _masked_load(self, first: Value, element: str, mask: Value) -> Value:
        """Without AVX-512, narrow elements are masked one by one. So that is kept for lanes that disagree."""
        fn = self.function
        if self.machine.has_avx512 or size_of(element) >= 4:
            return fn.load(first, element, self.lanes, mask)
        result, is_partial = fn.slot(element, self.lanes), fn.any(fn.binary("xor", mask, -1))
        fn.store(result, fn.load(self._harmless(first, fn.binary("xor", is_partial, -1)), element, self.lanes))
        with fn.when(fn.binary("and", is_partial, fn.any(mask))):
            fn.store(result, fn.load(first, element, self.lanes, mask))
        return fn.load(result, element, self.lanes)

    def _from_quads(self, buffer: Buffer, offset: Expr, place: _Place) -> Value | None:
        """A load by way of a transposition, if it is one of four neighbours that every lane is certain to read."""
        spread, lane, terms = place.spread, self.lane, Linear.of(offset)
        if not (spread and lane and offset.pure) or self.lanes < QUAD or buffer.dtype.bits != 32 or place.base.lanes:
            return None
        constants = self.certain.get((buffer, frozenset(terms.terms.items())), set())
        column = terms.constant % QUAD
        if any(self.vars[var].lanes for var in spread.free - {lane}):
            return None
        if not constants.issuperset(range(terms.constant - column, terms.constant - column + QUAD)):
            return None
        starts = (visit.substitute(terms.plus(-column).expr(), {lane: build.const(at)}) for at in range(self.lanes))
        places = [self.function.offset(place.base, place.element, self.value(build.widen(start))) for start in starts]
        return runs.transposed(self.function, places, place.element, column)

    def expect(self, body: Body) -> None:
        """Note the loads that a vector's body makes whatever the conditions are."""
        self.certain = {}
        for stmt in body:
            for load in visit.subexpressions(visit.operands(stmt), _is_eager):
                if isinstance(load, Load) and load.dtype.bits == 32:
                    offset = Linear.of(load.indices[0])
                    self.certain.setdefault((load.buffer, frozenset(offset.terms.items())), set()).add(offset.constant)

    def _harmless(self, pointer: Value, mask: Value | None) -> Value:
        """The pointer if any lane needs it, and otherwise one to zeros."""
        if mask is None:
            return pointer
        zeros = self.function.module.data(f"[{MARGIN} x i8] zeroinitializer")
        return self.function.select(self.function.any(mask), pointer, zeros)

    def store(self, buffer: Buffer, offset: Expr, value: Value) -> None:
        fn, place, value = self.function, self._place(buffer, offset), self.to_memory(value)
        if self._is_consecutive(place):
            first, value = self._first(place), fn.splat(value, self.lanes)
            if self.active and buffer.root in self.on_stack:  # LLVM keeps it in a register only if no store is masked
                fn.store(first, fn.select(self.active, value, fn.load(first, place.element, self.lanes)))
            else:
                fn.store(first, value, self.active)
        elif self.machine.has_avx512 and (found := self._runs(place)) and runs.are_distinct(found):
            # Only AVX-512 makes masked stores cheap.
            runs.store(fn, self._first(place), fn.splat(value, self.lanes), self.active, found)
        elif (pointer := self._pointer(place)).lanes:
            fn.store(pointer, fn.splat(value, self.lanes), self.active)
        else:
            fn.store(pointer, fn.extract(value, self._last_lane()) if value.lanes else value)

    def prefetch(self, buffer: Buffer, offset: Expr) -> None:
        place = self._place(buffer, offset)
        offsets = range(self.lanes) if self._is_consecutive(place) else self._offsets(place) or ()
        for line in dict.fromkeys(offset * size_of(place.element) // CACHE_LINE for offset in offsets):
            self.function.prefetch(self.function.offset(self._first(place), "i8", line * CACHE_LINE), level=1)

    def _last_lane(self) -> Value:
        fn = self.function
        if self.active is None:
            return constant(self.lanes - 1)
        bits = fn.resize(fn.emit(f"bitcast {self.active} to i{self.lanes}", f"i{self.lanes}"), "i64", signed=False)
        return fn.binary("sub", constant(63), fn.call("llvm.ctlz", [bits, "i1 true"], "i64"))

    def corner(self, buffer: Buffer, starts: Sequence[Expr]) -> Value:
        """The address of an element of a buffer that still has its axes."""
        steps = zip(starts, wide_strides(buffer), strict=True)
        offset = build.total(build.mul(build.widen(start), stride) for start, stride in steps)
        return self.function.offset(self.pointers[buffer.root], memory_type(buffer.dtype), self.value(offset))
