"""Making steps. An update of a tile becomes a formula wherever its indices can be inverted."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import attrs

from tilecore import ir
from tilecore.analysis import conjuncts
from tilecore.ir import Buffer, DType, Expr, Load, build, visit
from tilecore.ir.lines import without
from tilecore_autodiff.graph import indexing
from tilecore_autodiff.graph.steps import Map, Reduce, Scatter, Step, Steps, Write
from tilecore_autodiff.graph.values import AXES, Indices, Shape, at, element, new_value, on_first_axes, position, volume

S = TypeVar("S", bound=Step)

#: An update of less than this share of a tile is made in place, since a formula would visit all of the tile.
_LEAST_SHARE = 1 / 8


class Builder:
    """A list of steps. Each that is added gets the line `loc`, unless it has one."""

    def __init__(self, loc: ir.Loc | None = None) -> None:
        self.loc = loc
        self._steps: list[Step] = []

    @property
    def steps(self) -> Steps:
        return tuple(self._steps)

    def add(self, step: S) -> S:
        self._steps.append(step if step.loc else attrs.evolve(step, loc=self.loc))
        return step

    def extend(self, steps: Iterable[Step]) -> None:
        self._steps += steps

    def map(self, name: str, shape: Shape, value: Expr) -> Buffer:
        return self.add(Map(new_value(name, shape, value.dtype), at(value, position(shape)))).out

    def zeros(self, name: str, shape: Shape, dtype: DType) -> Buffer:
        return self.map(name, shape, build.const(0, dtype))

    def reduce(self, name: str, op: str, shape: Shape, value: Expr, axes: Iterable[int]) -> Load:
        """Combine a formula along some axes. Returns the result's element for a position in `shape`."""
        result, indices = self.map(name, shape, value), position(shape)
        for axis in sorted(axes, reverse=True):
            out = new_value(name, without(result.dims, axis), value.dtype)
            self.add(Reduce(out, op, result, axis) if result.dims[axis] > 1 else Map(out, _first(result, axis)))
            result, indices = out, without(indices, axis)
        return Load(result, indices)

    def _combined(self, name: str, op: str, lanes: Shape, guard: Expr, indices: Indices, value: Expr) -> Any:
        """The guard and the value of an update, once the positions that have the same indices are combined."""
        axes = indexing.unused_axes(indices, lanes)
        if not axes:
            return guard, value
        gone = {AXES[axis] for axis in axes}
        masked = build.select(guard, value, build.identity(op, value.dtype))
        kept = build.all_of(test for test in conjuncts(guard) if test.free.isdisjoint(gone))
        return kept, self.reduce(name, op, lanes, masked, axes)

    def update(self, base: Buffer, op: str, lanes: Shape, guard: Expr, indices: Indices, value: Expr) -> Buffer:
        """The value that `base` becomes when it is updated as a `Scatter` says."""
        guard, indices, value = visit.substitute((guard, indices, value), _pinned(guard, indices, lanes, op))
        inverse, unused = indexing.invert(indices, lanes, base.dims), indexing.unused_axes(indices, lanes)
        if inverse and op != "set":
            guard, value = self._combined(base.name, op, lanes, guard, indices, value)
        if inverse and not (op == "set" and any(AXES[axis] in guard.free for axis in unused)):
            lanes = tuple(1 if axis in unused else extent for axis, extent in enumerate(lanes))
            guard, value = at(guard, position(lanes)), at(value, position(lanes))
            if volume(lanes) >= _LEAST_SHARE * volume(base.dims):
                source, exists = inverse
                guard, value = visit.substitute((guard, value), source)
                new = value if op == "set" else build.op(op, element(base), value)
                return self.map(base.name, base.dims, build.select(build.all_of([exists, guard]), new, element(base)))
        return self.add(Scatter(op, lanes, guard, indices, value, attrs.evolve(base), base)).out

    def accumulate(self, tensor: Buffer, lanes: Shape, guard: Expr, indices: Indices, value: Expr) -> None:
        """Add to a tensor, with one addition for all of the positions that have the same indices."""
        if all(load.buffer.scope is ir.Scope.GLOBAL for load in visit.loads(indices)) or guard is build.TRUE:
            guard, value = self._combined(tensor.name, "add", lanes, guard, indices, value)
            unused = indexing.unused_axes(indices, lanes)
            kept = [axis for axis, extent in enumerate(lanes) if axis not in unused and extent > 1]
            lanes = tuple(lanes[axis] for axis in kept)
            guard, indices, value = on_first_axes((guard, indices, value), kept)
        self.add(Write("add", lanes, guard, indices, build.cast(value, tensor.dtype), tensor))


def _first(value: Buffer, axis: int) -> Load:
    rest = position(without(value.dims, axis))
    return Load(value, (*rest[:axis], build.ZERO, *rest[axis:]))


def _pinned(guard: Expr, indices: Indices, lanes: Shape, op: str) -> dict[Expr, Expr]:
    """The axes that a store's guard holds at one value, as `if thread == 0` does."""
    unused = {AXES[axis]: lanes[axis] for axis in indexing.unused_axes(indices, lanes)} if op == "set" else {}
    found: dict[Expr, Expr] = {}
    for test in conjuncts(guard):
        match test:
            case ir.Op("eq", (ir.Var() as axis, ir.Const(value) as constant)) if 0 <= value < unused.get(axis, 0):
                found[axis] = constant
    return found
