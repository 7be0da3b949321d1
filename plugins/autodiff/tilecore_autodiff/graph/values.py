"""Values, and the positions at which a step reads them. `steps.py` has an example."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tilecore import ir
from tilecore.ir import Buffer, DType, Expr, Load, Scope, Var, build, visit
from tilecore.ir.dtypes import FLOAT32, FLOAT64, INT32
from tilecore.ir.simplify import Facts

AXES = tuple(Var(name, INT32) for name in "ijlmpqrsuvwxyz")
#: The bound of a loop whose count cannot be known before the launch.
UNBOUNDED = build.const(2**31 - 1)

T = TypeVar("T")
Shape = tuple[int, ...]
Indices = tuple[Expr, ...]
#: Variables that count from zero, each with an extent that the host can evaluate.
Counters = tuple[tuple[Var, Expr], ...]


def position(shape: Shape) -> Indices:
    """The indices of an element within a step of this shape. Along an axis of one element, that is zero."""
    return tuple(build.ZERO if extent == 1 else axis for axis, extent in zip(AXES, shape, strict=False))


def squeezed(items: Sequence[T], shape: Shape) -> tuple[T, ...]:
    """One item for each axis, without those for axes of one element."""
    return tuple(item for item, extent in zip(items, shape, strict=True) if extent != 1)


def element(value: Buffer) -> Load:
    """A value's element at the position of the step that reads it."""
    return Load(value, position(value.dims))


def whole(expr: Expr, shape: Shape) -> Buffer | None:
    """The value that a formula in a step of this shape is, element for element, if it is one."""
    if isinstance(expr, Load) and expr.buffer.scope is Scope.FRAGMENT and expr.buffer.dims == shape:
        return expr.buffer if expr is element(expr.buffer) else None
    return None


def at(expr: Expr, indices: Sequence[Expr]) -> Expr:
    """A formula of the axes, at other indices."""
    return visit.substitute(expr, dict(zip(AXES, indices, strict=False)))


def on_first_axes(node: T, axes: Sequence[int]) -> T:
    """Formulas that use only some axes, for a step that has just those."""
    return visit.substitute(node, {AXES[old]: AXES[new] for new, old in enumerate(axes)})


def new_value(name: str, shape: Shape, dtype: DType) -> Buffer:
    return Buffer(name, build.shape_of(shape), dtype, Scope.FRAGMENT)


def is_tensor(buffer: Buffer) -> bool:
    return buffer.scope is Scope.GLOBAL


def wide(dtype: DType) -> DType:
    """The type in which the gradient of a float is computed and summed."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def uncast(expr: Expr) -> Expr:
    return expr.operands[0] if isinstance(expr, ir.Op) and expr.name == "cast" else expr


def is_positive(count: Expr) -> Expr:
    """The condition of a branch, from its count."""
    return uncast(count) if uncast(count).dtype == "bool" else build.lt(0, count)


@functools.lru_cache(maxsize=1 << 14)
def loads_in(expr: Expr) -> tuple[Load, ...]:
    return tuple(visit.loads([expr]))


def over(facts: Facts, shape: Shape) -> Facts:
    """The facts within a step of some shape."""
    return functools.reduce(lambda known, axis: known.counting(*axis), zip(AXES, shape, strict=False), facts)


def volume(shape: Iterable[int]) -> int:
    return math.prod(shape)


def is_regular(load: Load, shape: Shape) -> bool:
    """Whether a step of this shape reads all of a value, each axis along one of its own: at most a broadcast."""
    if load.buffer.scope is not Scope.FRAGMENT:
        return False
    extents = dict[Expr, int](zip(AXES, shape, strict=False)) | {build.ZERO: 1}
    moving = [index for index in load.indices if index is not build.ZERO]
    return len(set(moving)) == len(moving) and tuple(map(extents.get, load.indices)) == load.buffer.dims
