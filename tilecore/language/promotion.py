"""Element types by name, and the rules that bring operands to one type."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable
from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build
from tilecore.ir.dtypes import BOOL, DTYPES, FLOAT16, FLOAT32, HANDLE, INT32, INT64, UINT64, DType
from tilecore.ir.linear import INDEX_TYPES

Operand = ir.Expr | int | float

_ALIASES = {
    "half": "float16",
    "float": "float32",
    "tfloat32": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "float8_e4m3": "float8_e4m3fn",
    "e4m3_float8": "float8_e4m3fn",
    "e5m2_float8": "float8_e5m2",
    "float4_e2m1fn_x2": "float4_e2m1fn",
}
_JOINS = ("bit_and", "bit_or", "bit_xor", "add", "sub")


def type_name(given: Any) -> str:
    """The name that an element type would have, given any of its spellings."""
    name = given.__name__ if isinstance(given, type) else str(given).removeprefix("torch.")
    return _ALIASES.get(name, name)


def element_type(given: Any) -> DType:
    """The IR's type for a name, a Python type, or a NumPy or torch dtype."""
    if isinstance(given, str) and given in DTYPES:
        return DTYPES[given]
    name = type_name(given)
    if name not in DTYPES:
        nearest = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, DTYPES, 1))
        raise TileError(f"{given!r} is not an element type{nearest}")
    return DTYPES[name]


def natural_type(number: int | float) -> ir.DType:
    """The type of a Python number on its own: bool, int32, int64 or uint64 if need be, or float32."""
    if isinstance(number, int) and not -(2**63) <= number < 2**63:
        if not 0 <= number < 2**64:
            raise TileError(f"{number} does not fit in 64 bits")
        return UINT64
    return FLOAT32 if isinstance(number, float) else build.const(number).dtype


def holds_narrow_shift(value: ir.Expr) -> bool:
    """Whether an integer of under 32 bits is a left shift, or joins one with other terms."""
    if not isinstance(value, ir.Op) or not value.dtype.is_integer or value.dtype.bits >= 32:
        return False
    return value.name == "shl" or (value.name in _JOINS and any(map(holds_narrow_shift, value.args)))


def converted(value: Operand, dtype: ir.DType) -> ir.Expr:
    """A conversion. As in C, a narrow integer that is shifted left and then widened keeps its high bits."""
    if isinstance(value, ir.Op) and dtype.bits > value.dtype.bits and holds_narrow_shift(value):
        value = build.op(value.name, *(converted(arg, INT32) for arg in value.args))
    return build.cast(value, dtype)


def _wider(a: ir.DType, b: ir.DType) -> ir.DType:
    if a == b or b == BOOL:
        return a
    if a == BOOL or a.is_float != b.is_float:
        return a if a.is_float else b
    if a.bits != b.bits:
        return a if a.bits > b.bits else b
    return FLOAT16 if a.is_float else a if a.kind == "uint" else b


def _number_beside(number: int | float, other: ir.DType, mask: bool) -> ir.DType:
    """The type that a Python number takes beside a value of another."""
    if isinstance(number, int) and other.is_integer and not isinstance(number, bool):
        low, high = other.limits
        if -(1 << other.bits - 1) <= number < 1 << other.bits if mask else other.bits >= 32 and low <= number <= high:
            return other
    return natural_type(number)


def common_type(values: Iterable[Operand], mask: bool = False) -> ir.DType:
    """The type that an operation on these operands works in. `mask` marks a shift or a bitwise operation."""
    values = list(values)
    typed = [UINT64 if value.dtype == HANDLE else value.dtype for value in values if isinstance(value, ir.Expr)]
    known = functools.reduce(_wider, typed, BOOL)
    untyped = [_number_beside(value, known, mask) for value in values if not isinstance(value, ir.Expr)]
    return functools.reduce(_wider, untyped, known)


def is_exact(name: str, last: Operand) -> bool:
    """Whether an integer operation, given its last operand, gives the same low 32 bits when done in 64."""
    count = last.value if isinstance(last, ir.Const) else last
    return name in ("add", "sub", "mul", "neg", "select") or (name == "shl" and isinstance(count, int) and count < 32)


@functools.lru_cache(maxsize=1 << 12)
def widened(value: ir.Expr) -> ir.Expr | None:
    """An int32 or int64 with the sums and products that lead to it done in 64 bits; None if there are none."""
    if not isinstance(value, ir.Op) or value.dtype not in INDEX_TYPES:
        return None
    if value.name == "cast":
        return widened(value.args[0]) if value.dtype == INT64 else None
    if not is_exact(value.name, value.args[-1]):
        return None
    args = tuple(arg if arg.dtype == BOOL else widened(arg) or build.cast(arg, INT64) for arg in value.args)
    return build.make(value.name, args, INT64)
