"""Formulas: tiles that are not stored anywhere, but computed element by element where they are used.

A formula's element is an expression of `axis(0)`, the index along its last axis, `axis(1)`, the one before, and so on.
It never mentions an axis of extent 1. Combining the elements of two formulas therefore broadcasts as NumPy does:

    x of shape (4, 8)        x[axis(1), axis(0)]
    peak of shape (4, 1)     peak[axis(1)]
    x - peak                 x[axis(1), axis(0)] - peak[axis(1)]

A reduction or a scan needs its operand stored, and so gives statements to `emit`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import attrs

from tilecore.ir import build, elements, visit
from tilecore.ir.dtypes import BOOL, FLOAT32, INT32, DType
from tilecore.ir.expr import Buffer, Expr, Load, Region, Scope, Var
from tilecore.ir.stmt import Alloc, For, Stmt
from tilecore.ir.tiles import Parallel, Reduce, Scan

__all__ = ["AXES", "Emit", "Formula", "broadcast_shape", "new_tile"]

Emit = Callable[[Stmt], None]
Shape = tuple[int, ...]

#: The index along each axis, the last first.
AXES = tuple(Var(f"axis{k}", INT32) for k in range(16))


def broadcast_shape(*shapes: Shape) -> Shape | None:
    """The shape that NumPy would give operands of these shapes, or None if they do not fit."""
    columns = [set(column) - {1} for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    return None if any(len(column) > 1 for column in columns) else tuple(max(c, default=1) for c in reversed(columns))


def new_tile(name: str, shape: Shape, dtype: DType, emit: Emit, scope: Scope = Scope.FRAGMENT) -> Region:
    """All of a new buffer. A tile with no axes is the one element of its buffer."""
    buffer = Buffer(name, build.shape_of(shape or (1,)), dtype, scope)
    emit(Alloc(buffer))
    return build.whole(buffer) if shape else build.point(buffer, (build.ZERO,))


@attrs.frozen
class Formula:
    shape: Shape
    element: Expr

    @staticmethod
    def position(shape: Sequence[int]) -> tuple[Expr, ...]:
        """The indices of an element of a formula of this shape."""
        return tuple(build.ZERO if extent == 1 else AXES[len(shape) - 1 - k] for k, extent in enumerate(shape))

    @staticmethod
    def of(shape: Sequence[int], element: Callable[[tuple[Expr, ...]], Expr]) -> Formula:
        """From a function of an element's position."""
        return Formula(tuple(shape), element(Formula.position(shape)))

    @staticmethod
    def reading(tile: Region) -> Formula:
        return Formula.of(tile.dims, lambda position: elements.load(tile, position))

    @property
    def dtype(self) -> DType:
        return self.element.dtype

    def at(self, position: Sequence[Expr]) -> Expr:
        """The element at a position. Any further leading indices are ignored, which broadcasts."""
        return visit.substitute(self.element, dict(zip(AXES, reversed(position), strict=False)))

    def cast(self, dtype: DType) -> Formula:
        return Formula(self.shape, build.cast(self.element, dtype))

    def reshaped(self, shape: Shape) -> Formula:
        """The same elements in row-major order."""
        if [n for n in shape if n != 1] != [n for n in self.shape if n != 1]:
            return Formula.of(
                shape, lambda position: self.at(build.unflatten(build.flatten(position, shape), self.shape))
            )

        def element(position: tuple[Expr, ...]) -> Expr:
            kept = (index for index, extent in zip(position, shape, strict=True) if extent != 1)
            return self.at([build.ZERO if extent == 1 else next(kept) for extent in self.shape])

        return Formula.of(shape, element)

    def permuted(self, order: Sequence[int]) -> Formula:
        """Axis `k` of the result is axis `order[k]` of this."""
        shape = [self.shape[axis] for axis in order]
        return Formula.of(shape, lambda position: self.at([position[order.index(k)] for k in range(len(order))]))

    def loop(self, tile: Region) -> Parallel:
        """The loop that stores it, broadcast and converted, to a tile that it does not read elsewhere."""
        extents = tile.shape or (build.ONE,)
        position = (counters := elements.counters(extents))[: len(tile.shape)]
        return Parallel(counters, extents, (elements.store(tile, position, self.at(position)),))

    @property
    def whole_buffer(self) -> Buffer | None:
        """The buffer that it only reads, all of it and in order."""
        buffer = self.element.buffer if isinstance(self.element, Load) else None
        is_whole = (
            buffer and buffer.shape == build.shape_of(self.shape) and self == Formula.reading(build.whole(buffer))
        )
        return buffer if is_whole else None

    @property
    def region(self) -> Region | None:
        """The tile that it only reads, in order. One with an axis of extent 1 is not recognised."""
        if not isinstance(load := self.element, Load) or 1 in self.shape:
            return None
        starts, axes = [Formula(self.shape, index).at([build.ZERO] * len(self.shape)) for index in load.indices], []
        steps = iter(Formula.position(self.shape))
        for axis, (index, start) in enumerate(zip(load.indices, starts, strict=True)):
            if index is not start:
                if index is not build.add(start, next(steps, build.ZERO)):
                    return None
                axes.append(axis)
        return (
            None if next(steps, None) else Region(load.buffer, tuple(starts), tuple(axes), build.shape_of(self.shape))
        )

    def stored(self, name: str, emit: Emit, scope: Scope = Scope.FRAGMENT) -> Region:
        """A new tile that holds it."""
        emit(self.loop(tile := new_tile(name, self.shape, self.dtype, emit, scope)))
        return tile

    def on_chip(self, emit: Emit) -> Region:
        """A tile that holds it, and must not be written: the one that it reads, if that will do."""
        buffer = self.whole_buffer
        return build.whole(buffer) if buffer and buffer.scope is Scope.FRAGMENT else self.stored("operand", emit)

    def reduced(self, op: str, axis: int, emit: Emit) -> Formula:
        """Combined along an axis, which the result keeps with an extent of 1."""
        rest, source = self.shape[:axis] + self.shape[axis + 1 :], self.on_chip(emit)
        emit(Reduce(op, source, result := new_tile(op, rest, self.dtype, emit), axis))
        return Formula.reading(result).reshaped((*rest[:axis], 1, *rest[axis:]))

    def scanned(self, op: str, axis: int, emit: Emit, reverse: bool = False) -> Formula:
        source = self.on_chip(emit)
        emit(Scan(op, source, result := new_tile(op, self.shape, self.dtype, emit), axis, reverse))
        return Formula.reading(result)

    def multiplied(self, other: Formula, emit: Emit) -> Formula:
        """The matrix product, in plain arithmetic. Leading axes broadcast."""
        *batch, rows, depth = self.shape
        shape = (*(broadcast_shape(tuple(batch), other.shape[:-2]) or ()), rows, other.shape[-1])
        left, right = (Formula.reading(each.stored("factor", emit, Scope.SHARED)) for each in (self, other))
        result, k = Formula(shape, build.const(0, self.dtype)).stored("product", emit), Var("k", INT32)

        def total(position: tuple[Expr, ...]) -> Expr:
            *outer, i, j = position
            a, b = left.at((*outer, i, k)), right.at((*outer, k, j))
            plus, times = ("bit_or", "bit_and") if self.dtype == BOOL else ("add", "mul")
            return build.op(plus, elements.load(result, position), build.op(times, a, b))

        emit(For(k, build.const(depth), (Formula.of(shape, total).loop(result),)))
        return Formula.reading(result)

    def position_of_extreme(self, op: str, axis: int, emit: Emit) -> Formula:
        """The first index along an axis of the element that a `min` or a `max` gives. It is 0 if that is no element."""
        is_narrow = self.dtype == BOOL or self.dtype.bits < 16
        source = Formula.reading((self.cast(_wider(self.dtype)) if is_narrow else self).on_chip(emit))
        extreme, length = source.reduced(op, axis, emit).element, self.shape[axis]
        is_found = build.eq(source.element, extreme)
        if op.startswith("nan_"):
            is_found = build.op("or", is_found, build.op("isnan", source.element))
        index = Formula.of(self.shape, lambda position: position[axis]).element
        first = Formula(self.shape, build.select(is_found, index, length)).reduced("min", axis, emit)
        return Formula(first.shape, build.select(build.lt(first.element, length), first.element, 0))


def _wider(dtype: DType) -> DType:
    return FLOAT32 if dtype.is_float else INT32
