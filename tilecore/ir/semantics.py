"""Scalar operations on NumPy arrays, by the table in `ops`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilecore.ir.dtypes import DType
from tilecore.ir.expr import Const, Expr, Op, Var
from tilecore.ir.ops import OPS

__all__ = ["Array", "apply", "cast", "constant", "evaluate", "largest_finite", "numpy_dtype"]

Array = NDArray[Any]

# Rounding these in float32 and then again to a narrower type gives the correctly rounded result.
_SAFE_IN_FLOAT32 = frozenset(name for name, info in OPS.items() if info.exact and name != "fma")


@functools.cache
def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """NumPy's type for an element type. Four-bit types take a whole byte each there."""
    if dtype == "handle":
        return np.dtype("uint64")
    if dtype.startswith(("bfloat", "float8", "float4", "int4", "uint4")):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, dtype)
        return np.dtype(scalar)
    return np.dtype(str(dtype))


@functools.cache
def largest_finite(dtype: DType) -> float:
    import ml_dtypes

    return float(ml_dtypes.finfo(numpy_dtype(dtype)).max)


def cast(value: Any, source: DType, result: DType) -> Array:
    """Convert as a kernel does.

    Floats round to nearest, ties to even. Those of 8 bits and fewer are reached by way of float32, and
    saturate at their largest finite value. A float becomes an integer by truncation, saturating, with NaN
    as zero. Integers wrap. Anything but zero is true.
    """
    array, target = np.asarray(value), numpy_dtype(result)
    if source == result:
        return array
    if source.bits < 32 and source.is_float:
        array = array.astype(np.float32)
    elif source.bits < 8:
        array = array.astype(np.int8)
    with np.errstate(all="ignore"):
        if result.is_float and result.bits <= 8:
            limit = np.float32(largest_finite(result))
            array = np.clip(array.astype(np.float32), -limit, limit)
        elif result == "bfloat16" and (source == "float64" or (source.is_integer and source.bits >= 32)):
            array = _to_odd(array)  # some releases of ml_dtypes round these twice
        elif source.is_float and result.is_integer:
            low, high = result.limits
            whole = np.nan_to_num(np.trunc(array.astype(np.float64)), nan=0.0)
            wide = np.dtype("uint64" if low == 0 else "int64")
            inside = np.clip(whole, low, np.nextafter(float(high + 1), 0)).astype(wide)
            array = np.where(whole >= float(high + 1), wide.type(high), inside)
        return np.asarray(array.astype(target))


def _to_odd(array: Array) -> Array:
    """As a float32 that rounds again without error: cut short, and odd if anything was lost."""
    if array.dtype.kind == "f":
        near = array.astype(np.float32)
        bits = near.view(np.uint32) - (np.abs(near) > np.abs(array))
        return np.asarray(bits | (near != array)).view(np.float32)
    count = np.maximum(np.frexp(array.astype(np.float64))[1] - 24, 0).astype(array.dtype)
    kept = array >> count
    return np.asarray((kept | (kept << count != array)) << count).astype(np.float32)


def apply(name: str, args: Sequence[Any], source: DType, result: DType) -> Array:
    """Apply an operation to arrays of type `source` (for `select`: its last two). Arrays broadcast."""
    meaning = OPS[name].meaning
    if meaning is None:
        if name == "select":
            return np.where(*args)  # type: ignore[no-any-return]
        return cast(args[0], source, result) if name == "cast" else np.asarray(args[0]).view(numpy_dtype(result))
    arrays = [np.asarray(arg) for arg in args]
    with np.errstate(all="ignore"):
        if source.is_float:
            wide = DType("float32" if source.bits <= 32 and name in _SAFE_IN_FLOAT32 else "float64")
            value = np.asarray(meaning(np, *(a.astype(numpy_dtype(wide), copy=False) for a in arrays)))
            return cast(value, wide, result) if result.is_float else value
        if source.bits < 8:
            arrays = [a.astype(np.int8) for a in arrays]
        return np.asarray(meaning(np, *arrays)).astype(numpy_dtype(result), copy=False)


def constant(const: Const) -> Array:
    return np.asarray(const.value).astype(numpy_dtype(const.dtype))


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Array:
    """The value of a pure expression, for arrays of values of its variables."""
    known: dict[Expr, Array] = {}

    def value(node: Expr) -> Array:
        if node not in known:
            match node:
                case Var():
                    known[node] = np.asarray(values[node]).astype(numpy_dtype(node.dtype), copy=False)
                case Const():
                    known[node] = constant(node)
                case Op(name, args, dtype):
                    known[node] = apply(name, [value(arg) for arg in args], args[-1].dtype, dtype)
                case _:
                    raise TypeError(f"{node} has no value outside a running kernel")
        return known[node]

    return value(expr)
