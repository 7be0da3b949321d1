"""The NumPy functions that a traced reference may call. Each is given a traced array, and then its own arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tilecore.ir import build
from tilecore.ir.arrays.tables import UntraceableError, dtype_of, table
from tilecore.ir.arrays.traced import Traced, formula, stand_in
from tilecore.ir.dtypes import BOOL, INT32
from tilecore.ir.formulas import Formula, new_tile
from tilecore.ir.sorting import Sort

__all__: list[str] = []

_MOVES = (
    np.transpose, np.swapaxes, np.moveaxis, np.flip, np.fliplr, np.flipud, np.roll, np.repeat, np.tile, np.diagonal,
    np.broadcast_to, np.squeeze, np.expand_dims, np.matrix_transpose,
)  # fmt: skip
_REDUCTIONS: dict[Any, Any] = {np.sum: np.add, np.prod: np.multiply, np.any: np.logical_or, np.all: np.logical_and}
_REDUCTIONS |= {np.max: np.maximum, np.amax: np.maximum, np.min: np.minimum, np.amin: np.minimum}
_REDUCTIONS |= {np.nanmax: np.fmax, np.nanmin: np.fmin}


def _lifted(any_array: Traced, value: Any) -> Traced:
    return value if isinstance(value, Traced) else any_array.like(table(value))


def _moved(function: Any, _: Traced, array: Any, *args: Any, **named: Any) -> Any:
    return array.moved(lambda each: function(each, *args, **named))


def _of_shapes(function: Any, _: Traced, *args: Any, **named: Any) -> Any:
    return function(*map(stand_in, args), **named)


def _filled(function: Any, any_array: Traced, array: Any, *args: Any, **named: Any) -> Traced:
    return _lifted(any_array, function(stand_in(array), *args, **named))


def _reduced(ufunc: Any, _: Traced, array: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Any:
    return ufunc.reduce(array, axis=axis, keepdims=keepdims, **({"dtype": dtype} if dtype else {}))


def _scanned(ufunc: Any, _: Traced, array: Any, axis: Any = None, dtype: Any = None) -> Any:
    return ufunc.accumulate(array.flatten() if axis is None else array, axis=axis or 0, dtype=dtype)


def _mean(_: Traced, array: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = np.sum(array, axis, dtype=np.mean(stand_in(array)).dtype, keepdims=keepdims)
    return total / (array.size // total.size)


def _variance(_: Traced, array: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    total = np.sum(np.square(array - np.mean(array, axis, keepdims=True)), axis, keepdims=keepdims)
    return total / (array.size // total.size - ddof)


def _norm(_: Traced, array: Any, *, axis: Any = None, keepdims: bool = False) -> Any:
    return np.sqrt(np.sum(np.square(array.astype(np.linalg.norm(stand_in(array)).dtype)), axis, keepdims=keepdims))


def _position(op: str, _: Traced, array: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    shape = np.argmax(stand_in(array), axis, keepdims=keepdims).shape
    value = array.flatten().formula if axis is None else array.formula
    op = f"nan_{op}" if value.dtype.is_float else op
    found = value.position_of_extreme(op, normalize_axis_index(axis or 0, len(value.shape)), array.emit)
    return array.like(found.reshaped(shape)).astype(np.intp)


def _sorted(
    gives_indices: bool, _: Traced, array: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None
) -> Any:
    """Every kind of sort is the stable one."""
    np.sort(stand_in(array), axis, kind, stable=stable)
    value = array.flatten().formula if axis is None else array.formula
    tile = value.stored("sorted", array.emit)
    indices = new_tile("order", value.shape, INT32, array.emit) if gives_indices else None
    array.emit(Sort(tile, normalize_axis_index(axis or 0, len(value.shape)), False, indices))
    result = array.like(Formula.reading(indices or tile))
    return result.astype(np.intp) if gives_indices else result


def _where(any_array: Traced, test: Any, if_true: Any, if_false: Any) -> Traced:
    model = np.where(*map(stand_in, (test, if_true, if_false)))
    a, b = (formula(x).cast(dtype_of(model)).element for x in (if_true, if_false))
    condition = formula(test if _lifted(any_array, test).formula.dtype == BOOL else np.not_equal(test, 0))
    return any_array.like(Formula(model.shape, build.select(condition.element, a, b)))


def _clip(_: Traced, array: Any, min: Any = None, max: Any = None) -> Any:
    array = array.copy() if min is None else np.maximum(array, min)
    return array if max is None else np.minimum(array, max)


def _triangle(function: Any, _: Traced, array: Any, k: int = 0) -> Any:
    rows, columns = (_lifted(array, each) for each in np.indices(array.shape[-2:], np.int32))
    return np.where(function(columns - rows, k), array, array.dtype.type(0))


def _joined(function: Any, any_array: Traced, arrays: Any, *args: Any, **named: Any) -> Any:
    """Each element comes from the operand that `function` would take it from."""
    parts = [_lifted(any_array, each).copy() for each in arrays]
    owners = function([np.full(part.shape, k) for k, part in enumerate(parts)], *args, **named)
    dtype = function([stand_in(part) for part in parts], *args, **named).dtype
    result: Any = None
    for k, part in enumerate(parts):

        def placed(indices: Any, k: int = k) -> Any:
            others = (indices if j == k else np.zeros(each.shape, indices.dtype) for j, each in enumerate(parts))
            return function(list(others), *args, **named)

        piece = part.astype(dtype).moved(placed).copy()
        result = piece if result is None else np.where(owners == k, piece, result)
    return result


def _take(any_array: Traced, array: Any, indices: Any, axis: int | None = None) -> Any:
    array = _lifted(any_array, array).flatten() if axis is None else _lifted(any_array, array)
    axis, rank = normalize_axis_index(axis or 0, array.ndim), np.ndim(indices)
    shape = (*array.shape[:axis], *np.shape(indices), *array.shape[axis + 1 :])
    grid = np.indices(shape, np.int32, sparse=True)
    chosen = np.reshape(indices, (*np.shape(indices), *[1] * (array.ndim - axis - 1)))
    return array.gathered(shape, [*grid[:axis], chosen, *grid[axis + rank :]])


def _take_along_axis(any_array: Traced, array: Any, indices: Any, axis: int = -1) -> Traced:
    axis, grid = (
        normalize_axis_index(axis, np.ndim(array)),
        list[Any](np.indices(np.shape(array), np.int32, sparse=True)),
    )
    grid[axis] = indices
    return _lifted(any_array, array).gathered(np.broadcast_shapes(*map(np.shape, grid)), grid)


def _matmul(any_array: Traced, a: Any, b: Any) -> Any:
    model = np.matmul(stand_in(a), stand_in(b))
    left, right = (_lifted(any_array, each).copy() for each in (a, b))
    left, right = left[None] if left.ndim == 1 else left, right[:, None] if right.ndim == 1 else right
    found = left.formula.cast(dtype_of(model)).multiplied(right.formula.cast(dtype_of(model)), any_array.emit)
    return any_array.like(found.reshaped(np.shape(model)))


def _dot(_: Traced, a: Any, b: Any) -> Any:
    if not 0 < np.ndim(a) <= 2 or not 0 < np.ndim(b) <= 2:
        raise UntraceableError("it uses numpy.dot on other than vectors and matrices")
    return np.matmul(a, b)


def _difference(_: Traced, array: Any, *, axis: int = -1) -> Any:
    count = array.shape[axis]
    later, earlier = (np.take(array, np.arange(start, start + count - 1), axis) for start in (1, 0))
    return later != earlier if array.dtype == np.bool_ else later - earlier


def _each(how: Callable[..., Any], functions: Any) -> dict[Any, Callable[..., Any]]:
    pairs = functions.items() if isinstance(functions, dict) else ((each, each) for each in functions)
    return {function: functools.partial(how, detail) for function, detail in pairs}


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **_each(_moved, _MOVES),
    **_each(_of_shapes, (np.shape, np.ndim, np.size, np.result_type)),
    **_each(_filled, (np.zeros_like, np.ones_like, np.full_like)),
    **_each(_reduced, _REDUCTIONS),
    **_each(_scanned, {np.cumsum: np.add, np.cumprod: np.multiply}),
    **_each(_position, {np.argmax: "max", np.argmin: "min"}),
    **_each(_sorted, {np.sort: False, np.argsort: True}),
    **_each(_triangle, {np.tril: np.less_equal, np.triu: np.greater_equal}),
    **_each(_joined, (np.concatenate, np.stack, np.hstack, np.vstack)),
    np.reshape: lambda _, array, shape: array.reshape(shape),
    np.ravel: lambda _, array: array.reshape(-1),
    np.copy: lambda _, array: array.copy(),
    np.astype: lambda _, array, dtype: array.astype(dtype),
    np.round: lambda _, array: np.rint(array) if array.formula.dtype.is_float else array.copy(),
    np.outer: lambda _, a, b: np.ravel(a)[:, None] * np.ravel(b),
    np.count_nonzero: lambda _, array, axis=None: np.sum(array != 0, axis),
    np.std: lambda _, *args, **named: np.sqrt(np.var(*args, **named)),
    np.empty_like: lambda _, array, dtype=None: np.zeros_like(array, dtype),
    np.mean: _mean,
    np.var: _variance,
    np.linalg.norm: _norm,
    np.where: _where,
    np.clip: _clip,
    np.diff: _difference,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.matmul: _matmul,
    np.dot: _dot,
}
