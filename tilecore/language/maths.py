"""Scalar functions. Those on Python integers alone give Python integers."""

from __future__ import annotations

import builtins
import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tilecore.errors import TileError
from tilecore.ir import build, ops
from tilecore.ir.dtypes import FLOAT32
from tilecore.language import counting, values, vectors
from tilecore.language.arrays import Array
from tilecore.language.promotion import element_type
from tilecore.language.tiles import Elements, mapped, on_tiles
from tilecore.language.values import Value, apply, cast


def _truncdiv(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


# The operations that give Python integers for Python integers, and so never wrap.
_ON_PYTHON_INTEGERS: dict[str, Callable[..., int]] = {
    "abs": operator.abs,
    "bit_and": operator.and_,
    "bit_not": operator.invert,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "max": builtins.max,
    "min": builtins.min,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "truncdiv": _truncdiv,
    "truncmod": lambda a, b: a - b * _truncdiv(a, b),
}


def _are_python_integers(*args: Any) -> bool:
    return all(isinstance(arg, numbers.Integral) and not isinstance(arg, bool) for arg in args)


def _are_torch_sizes(*args: Any) -> bool:
    """Whether these are integers of which some may be symbolic, as in host code that torch is tracing."""
    if (torch := sys.modules.get("torch")) is None or not all(type(arg) in (int, torch.SymInt) for arg in args):
        return False
    return bool(torch.compiler.is_dynamo_compiling()) or any(type(arg) is not int for arg in args)


_apply = on_tiles(apply)


def _applied(op: str, *args: Any) -> Any:
    if op in ("floordiv", "floormod", "max", "min") and _are_torch_sizes(*args):
        return (getattr(sys.modules["torch"], f"sym_{op}") if op in ("max", "min") else _ON_PYTHON_INTEGERS[op])(*args)
    if not _are_python_integers(*args):
        return _apply(op, *args)
    if op in _ON_PYTHON_INTEGERS and not (op.endswith(("div", "mod")) and args[1] == 0):
        return _ON_PYTHON_INTEGERS[op](*map(int, args))
    result = apply(op, *args)
    return result.value if result.dtype.is_integer else result


def _function(op: str) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        if len(args) != (arity := ops.OPS[op].arity):
            raise TileError(f"{op} takes {arity} operands, not {len(args)}")
        return _applied(op, *args)

    function.__name__ = function.__qualname__ = op
    return function


exp, exp2, expm1, log, log2, log10, log1p = map(_function, ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"))
sin, cos, tan, sinh, cosh, tanh = map(_function, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
asin, acos, atan, atan2, erf = map(_function, ("asin", "acos", "atan", "atan2", "erf"))
sqrt, rsqrt, abs, copysign, fmod, fma = map(_function, ("sqrt", "rsqrt", "abs", "copysign", "fmod", "fma"))
isnan, isinf, isfinite, popcount, clz = map(_function, ("isnan", "isinf", "isfinite", "popcount", "clz"))
floordiv, floormod, truncdiv, truncmod = map(_function, ("floordiv", "floormod", "truncdiv", "truncmod"))
bitwise_and, bitwise_or, bitwise_xor, bitwise_not = map(_function, ("bit_and", "bit_or", "bit_xor", "bit_not"))
shift_left, shift_right = map(_function, ("shl", "shr"))


def _rounding(op: str) -> Callable[[Any], Any]:
    return on_tiles(lambda x: apply(op, x) if values.expr(x).dtype.is_float else x)


floor, ceil, trunc, nearbyint = map(_rounding, ("floor", "ceil", "trunc", "round"))


@on_tiles
def round(x: Any, rounding_mode: str = "ties-to-even") -> Any:
    """The nearest whole number. Ties go to the even one, or with "ties-away-from-zero" outwards."""
    if rounding_mode not in ("ties-to-even", "ties-away-from-zero"):
        raise TileError(f"rounding_mode is 'ties-to-even' or 'ties-away-from-zero', not {rounding_mode!r}")
    if rounding_mode == "ties-to-even" or not values.expr(x).dtype.is_float:
        return nearbyint(x)
    return values.select(abs(x - trunc(x)) == 0.5, trunc(x) + copysign(1, x), nearbyint(x))


def _exact(op: str) -> Callable[..., Value]:
    arity = ops.OPS[op].arity

    def function(*args: Any, rounding_mode: str = "rn") -> Value:
        """Correctly rounded to nearest even, never fused with a neighbour, and left alone by fast math."""
        if (*args[arity:], rounding_mode)[0] != "rn":
            raise TileError(f"only the rounding mode 'rn' is supported, not {(*args[arity:], rounding_mode)[0]!r}")
        return apply(op, *args[:arity])

    return on_tiles(function)


ieee_add, ieee_sub, ieee_mul, ieee_fdiv = map(_exact, ("ieee_add", "ieee_sub", "ieee_mul", "ieee_div"))
ieee_fsqrt, ieee_fmaf = map(_exact, ("ieee_sqrt", "fma"))


def ieee_frcp(x: Any, rounding_mode: str = "rn") -> Value:
    """`1 / x`, correctly rounded."""
    return ieee_fdiv(1, x, rounding_mode)


@on_tiles
def ieee_frsqrt(x: Any) -> Value:
    """`1 / sqrt(x)`, rounded from float64."""
    return cast(ieee_frcp(ieee_fsqrt(cast(x, "float64"))), values.expr(x).dtype)


def _folded(op: str, first: Any, *rest: Any) -> Any:
    for operand in rest:  # torch 2.11 cannot trace `functools.reduce` on a symbolic size
        first = _applied(op, first, operand)
    return first


def max(a: Any, b: Any, *more: Any) -> Any:
    """The greatest operand, ignoring NaN."""
    return _folded("max", a, b, *more)


def min(a: Any, b: Any, *more: Any) -> Any:
    """The least operand, ignoring NaN."""
    return _folded("min", a, b, *more)


def clamp(dst: Any, min_val: Any, max_val: Any) -> Any:
    """The value, brought within two bounds."""
    return min(max(dst, min_val), max_val)


def ceildiv(a: Any, b: Any) -> Any:
    """The quotient rounded up, for a positive `b`."""
    if _are_torch_sizes(a, b):
        return (a + b - 1) // b
    if _are_python_integers(a, b):
        return -floordiv(-int(a), b)
    if isinstance(a, Elements) or isinstance(b, Elements):
        return mapped(ceildiv, a, b)
    dtype = floordiv(a, b).dtype
    return Value(counting.ceildiv(values.expr(a, dtype), values.expr(b, dtype)))


@on_tiles
def pow(x: Any, y: Any) -> Value:
    return values.power(x, y)


@on_tiles
def exp10(x: Any) -> Value:
    return apply("pow", 10, x)


@on_tiles
def sigmoid(x: Any) -> Value:
    """`1 / (1 + exp(-x))`, worked out in float32 for narrower types."""
    if not values.has_float_type(x):
        return 1 / (1 + exp(-1.0 * x))  # type: ignore[no-any-return]
    dtype = values.expr(x).dtype
    return cast(1 / (1 + exp(-cast(x, dtype if dtype == "float64" else FLOAT32))), dtype)


def infinity(dtype: Any) -> Value:
    """Positive infinity, or the greatest value of a type that has none."""
    return Value(build.greatest(element_type(dtype)))


def max_value(dtype: Any) -> Value:
    """A type's greatest finite value."""
    from tilecore.ir.semantics import largest_finite

    element = element_type(dtype)
    return cast(largest_finite(element) if element.is_float else element.limits[1], element)


def min_value(dtype: Any) -> Value:
    """A type's least finite value."""
    element = element_type(dtype)
    if element == "float8_e8m0fnu":  # it has no sign
        return cast(2.0**-127, element)
    return -max_value(element) if element.is_float else cast(element.limits[0], element)


def Cast(dtype: Any, value: Any) -> Value:
    """`T.cast`, with the type first."""
    return cast(value, dtype)


@on_tiles
def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width. The type may also come first."""
    if isinstance(value, str | vectors.VectorType):
        value, dtype = dtype, value
    if vectors.vector_type(dtype) or isinstance(value, vectors.Vector):
        return vectors.reinterpreted(value, dtype)
    source, target = values.expr(value), element_type(dtype)
    if source.dtype.bits != target.bits:
        raise TileError(f"cannot reinterpret the {source.dtype.bits} bits of a {source.dtype} as a {target}")
    return Value(build.bitcast(source, target))


@on_tiles
def if_then_else(cond: Any, t: Any, f: Any) -> Any:
    """`t` where the condition holds, and otherwise `f`. Only the chosen side is evaluated."""
    if not isinstance(cond, Value) and _are_python_integers(t, f):
        return int(t if values.operand(cond) else f)
    return values.select(cond, t, f)


@on_tiles
def Select(condition: Any, true_value: Any, false_value: Any) -> Value:
    """As `T.if_then_else`, but both sides may be evaluated."""
    return values.select(condition, true_value, false_value)


@on_tiles
def And(*conditions: Any) -> Value:
    distinct = dict.fromkeys(map(values.condition, conditions))
    return functools.reduce(functools.partial(apply, "and"), distinct, Value(build.TRUE))


@on_tiles
def Or(*conditions: Any) -> Value:
    return functools.reduce(lambda a, b: apply("or", a, values.condition(b)), conditions, Value(build.FALSE))


@on_tiles
def Not(condition: Any) -> Value:
    return Value(build.negate(values.condition(condition)))


def _elements(buffer: Any) -> Iterator[Any]:
    shape = [values.integer(extent, "the extent") for extent in buffer.shape]
    return (buffer[index_to_coordinates(position, shape)] for position in range(math.prod(shape)))


def any_of(buffer: Any) -> Value:
    """Whether any element of a small buffer or slice is true."""
    return functools.reduce(Or, _elements(buffer), Or())


def all_of(buffer: Any) -> Value:
    """Whether every element of a small buffer or slice is true."""
    return functools.reduce(And, _elements(buffer), And())


def index_to_coordinates(index: Any, shape: Any) -> list[Any]:
    """The indices of the element at a row-major position."""
    parts = build.unflatten(values.index(index), values.extents(shape))
    return list(map(Value if isinstance(index, Value) else values.plain, parts))


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Add to the element `C` the dot product of the four elements that start at `A` and at `B`."""

    def lane(start: Any, k: int) -> Value:
        *outer, last = (0,) * len(start.shape) if isinstance(start, Array) else start.indices
        return cast((start if isinstance(start, Array) else start.array)[*outer, values.apply("add", last, k)], "int32")

    total = C[0] if isinstance(C, Array) else C
    total.store(sum((lane(A, k) * lane(B, k) for k in range(4)), total))
