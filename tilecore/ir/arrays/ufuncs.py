"""NumPy's element-wise functions as scalar expressions. The operands have the types that NumPy's loop takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tilecore.ir import build
from tilecore.ir.arrays.tables import UntraceableError
from tilecore.ir.build import op, select
from tilecore.ir.dtypes import BOOL, DType
from tilecore.ir.expr import Const, Expr
from tilecore.ir.ops import OPS

__all__: list[str] = []

_SAME = "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh sqrt floor ceil trunc copysign"
_NAMES = {name: name for name in f"{_SAME} add fmod isnan isinf isfinite".split()} | {
    "subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "absolute": "abs", "fabs": "abs",
    "floor_divide": "floordiv", "remainder": "floormod", "rint": "round", "float_power": "pow", "power": "pow",
    "maximum": "nan_max", "minimum": "nan_min", "fmax": "max", "fmin": "min",
    "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2", "erf": "erf",
    "bitwise_and": "bit_and", "bitwise_or": "bit_or", "bitwise_xor": "bit_xor", "invert": "bit_not",
    "left_shift": "shl", "right_shift": "shr",
    "logical_and": "bit_and", "logical_or": "bit_or", "logical_xor": "bit_xor",
    "equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le",
}  # fmt: skip
_ON_INTEGERS = {"nan_max": "max", "nan_min": "min", "fmod": "truncmod"}
_ON_BOOLS = {"add": "bit_or", "mul": "bit_and", "max": "bit_or", "min": "bit_and", "bit_not": "not"}


def _logaddexp(a: Expr, b: Expr) -> Expr:
    rest = op("log1p", op("exp", op("neg", op("abs", op("sub", a, b)))))
    return op("add", op("nan_max", a, b), select(op("eq", a, b), math.log(2), rest))


def _shifted(name: str, x: Expr, count: Expr) -> Expr:
    """NumPy shifts every bit out if the count is negative or too large, where the IR leaves that open."""
    is_inside = op("and", op("le", 0, count), op("lt", count, x.dtype.bits))
    emptied = op("shr", x, x.dtype.bits - 1) if (name, x.dtype.kind) == ("shr", "int") else 0
    return select(is_inside, op(name, x, op("bit_and", count, x.dtype.bits - 1)), emptied)


def _divided(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient of floats rounded down, and the remainder, which has the divisor's sign."""
    rest = op("fmod", a, b)
    wraps = op("and", op("ne", rest, 0), op("ne", op("lt", rest, 0), op("lt", b, 0)))
    quotient = op("sub", op("round", op("div", op("sub", a, rest), b)), build.cast(wraps, a.dtype))
    return select(op("eq", b, 0), op("div", a, b), quotient), select(wraps, op("add", rest, b), rest)


def _sign(x: Expr) -> Expr:
    return select(op("lt", 0, x), 1, select(op("lt", x, 0), -1, select(op("eq", x, 0), 0, x)))


_COMPOSED: dict[str, Callable[..., Expr]] = {
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "square": lambda x: op("mul", x, x),
    "greater": lambda a, b: op("lt", b, a),
    "greater_equal": lambda a, b: op("le", b, a),
    "logical_not": lambda x: op("eq", x, 0),
    "logaddexp": _logaddexp,
    "sign": _sign,
}


def operation(name: str, dtype: DType) -> str:
    """The operation of `ops.OPS` that a ufunc is, on operands of a type."""
    found = _NAMES.get(name, "")
    found = found if dtype.is_float else _ON_INTEGERS.get(found, found)
    found = _ON_BOOLS.get(found, found) if dtype == BOOL else found
    if not found or dtype.kind not in OPS[found].kinds:
        raise UntraceableError(f"it uses numpy.{name} on {dtype}")
    return found


def applied(name: str, args: list[Expr]) -> Expr:
    x, last = args[0], args[-1]
    match name:
        case "power" if isinstance(last, Const) and last.value in range(1, 9):
            return functools.reduce(lambda a, b: op("mul", a, b), [x] * int(last.value))
        case "power" if isinstance(last, Const) and last.value == 0.5:
            return op("sqrt", x)
        case "floor_divide" | "remainder" | "fmod" if x.dtype.is_integer:
            return select(op("eq", last, 0), 0, op(operation(name, x.dtype), x, select(op("eq", last, 0), 1, last)))
        case "left_shift" | "right_shift":
            return _shifted(operation(name, x.dtype), x, last)
        case "floor_divide" | "remainder":
            return _divided(x, last)[name == "remainder"]
        case "reciprocal" if x.dtype.is_float:
            return op("div", 1, x)
        case "logical_and" | "logical_or" | "logical_xor":
            args = [arg if arg.dtype == BOOL else op("ne", arg, 0) for arg in args]
        case "absolute" if x.dtype.kind in ("uint", "bool"):
            return x
    if name in _COMPOSED and (args[0].dtype != BOOL or name == "logical_not"):
        return _COMPOSED[name](*args)
    return op(operation(name, args[0].dtype), *args)
