"""A constant array as an expression of an element's position.

It serves masks and ranges that a reference builds, and every function that only moves elements: applied to an array of
indices, that gives a table of where each element comes from.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tilecore.ir import build
from tilecore.ir.dtypes import DTYPES, INT32, DType
from tilecore.ir.expr import Expr
from tilecore.ir.formulas import Formula

__all__: list[str] = []

#: A table is a search among at most so many pieces, in each of which it is linear.
_MOST_PIECES = 1024


class UntraceableError(Exception):
    """Its message says what a reference does that has no form in the IR."""


def dtype_of(array: Any) -> DType:
    if array.dtype.name not in DTYPES:
        raise UntraceableError(f"it computes with {array.dtype}")
    return DTYPES[array.dtype.name]


def table(array: Any) -> Formula:
    array = np.asarray(array)
    dtype, shape = dtype_of(array), array.shape
    if not array.size:
        raise UntraceableError("it makes an empty array")
    for axis in range(array.ndim):
        if np.broadcast_to(first := array.take([0], axis), array.shape).tobytes() == array.tobytes():
            array = first
    is_linear = dtype.is_integer and max(abs(int(array.min())), int(array.max())) < 2**24
    if not is_linear:
        element = Formula.of(
            array.shape, lambda at: _search(array.ravel(), build.flatten(at, array.shape), dtype, False)
        )
        return Formula(shape, element.element)
    array = array.astype(np.int64)
    lines = [array[(0,) * k + (slice(None),) + (0,) * (array.ndim - k - 1)] - array.flat[0] for k in range(array.ndim)]

    def number(position: tuple[Expr, ...]) -> Expr:
        if np.array_equal(sum(np.ix_(*lines), array.flat[0]), array):  # it is a sum of one function of each index
            terms = [_search(line, index, INT32, True) for line, index in zip(lines, position, strict=True)]
            return build.total([*terms, int(array.flat[0])])
        return _search(array.ravel(), build.flatten(position, array.shape), INT32, True)

    return Formula(shape, build.cast(Formula.of(array.shape, number).element, dtype))


def _search(values: Any, index: Expr, dtype: DType, is_linear: bool) -> Expr:
    items: list[Any] = values.tolist()
    starts, steps = [0], [0]
    for at in range(1, len(items)):
        if is_linear and at == starts[-1] + 1:
            steps[-1] = items[at] - items[at - 1]
        elif items[at] - items[at - 1] != steps[-1] if is_linear else repr(items[at]) != repr(items[at - 1]):
            starts.append(at)
            steps.append(0)
    if len(starts) > _MOST_PIECES:
        raise UntraceableError(f"it uses a constant array, or an order of elements, of over {_MOST_PIECES} pieces")

    def among(low: int, high: int) -> Expr:
        if high - low > 1:
            middle = (low + high) // 2
            return build.select(build.lt(index, starts[middle]), among(low, middle), among(middle, high))
        first = build.const(items[starts[low]], dtype)
        return build.add(build.mul(build.sub(index, starts[low]), steps[low]), first) if steps[low] else first

    return among(0, len(starts))
