"""Conversions between element types, in terms of the few that processors do as the language wants."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilecore.ir import DType
from tilecore.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, UINT32
from tilecore_cpu.codegen.terms import Term, apply, instruction, where
from tilecore_cpu.machine import Machine
from tilecore_passes.rewriting.rounding import integer_to_odd

_SIGN = 0x80000000
_SCALE = "float8_e8m0fnu"


class _Format(NamedTuple):
    """A binary format with subnormals. The last three fields are codes without their sign."""

    fraction: int
    bias: int
    largest: int
    infinity: int | None
    nan: int | None


_FORMATS = {
    "float16": _Format(10, 15, 0x7BFF, 0x7C00, 0x7E00),
    "float8_e5m2": _Format(2, 15, 0x7B, 0x7C, 0x7E),
    "float8_e4m3fn": _Format(3, 7, 0x7E, None, 0x7F),
    "float4_e2m1fn": _Format(1, 1, 0x7, None, None),
}


def is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def _code_type(dtype: DType) -> DType:
    return DType(f"uint{dtype.bits}")


def _widened(x: Term, machine: Machine) -> Term:
    if x.dtype == FLOAT16 and machine.converts_float16:
        return instruction("from_half", FLOAT32, x)
    code = x.viewed(_code_type(x.dtype)).to(UINT32)
    if x.dtype == BFLOAT16:
        return (code << 16).viewed(FLOAT32)
    if x.dtype == _SCALE:
        return where(code.equals(255), math.nan, apply("max", code << 23, 1 << 22).viewed(FLOAT32))
    form, sign = _FORMATS[x.dtype], 1 << x.dtype.bits - 1
    size = code & sign - 1
    normal = ((size << 23 - form.fraction) + (127 - form.bias << 23)).viewed(FLOAT32)
    subnormal = size.to(INT32).to(FLOAT32) * 2.0 ** (1 - form.bias - form.fraction)
    value = where(size < 1 << form.fraction, subnormal, normal)
    if form.nan is not None:
        value = where(size > form.largest, math.nan, value)
    if form.infinity is not None:
        value = where(size.equals(form.infinity), math.inf, value)
    return (value.viewed(UINT32) | (code & sign) << 32 - x.dtype.bits).viewed(FLOAT32)


def _rounded(bits: Term, dropped: int) -> Term:
    """Shift right, to nearest, ties to even."""
    return (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped


def _code(x: Term, dtype: DType) -> Term:
    bits, is_nan = x.viewed(UINT32), apply("isnan", x)
    if dtype == BFLOAT16:
        return where(is_nan, bits >> 16 | 0x40, _rounded(bits, 16))
    if dtype == _SCALE:  # a power of two, with no sign and no zero
        nearest = where(bits <= 1 << 22, bits & 0, apply("min", (bits + (1 << 22)) >> 23, 254))
        return where(x > 0, nearest, 255)
    form, size = _FORMATS[dtype], bits & _SIGN - 1
    spacing = 24 - form.bias - form.fraction  # adding 2 ** spacing rounds to a multiple of the least subnormal
    subnormal = (size.viewed(FLOAT32) + 2.0**spacing).viewed(UINT32) - (127 + spacing << 23)
    normal = _rounded(size - (127 - form.bias << 23), 23 - form.fraction)
    code = where(size < 128 - form.bias << 23, subnormal, apply("min", normal, form.largest + (dtype.bits > 8)))
    sign = (bits & _SIGN) >> 32 - dtype.bits
    return where(is_nan, sign ^ 1 << dtype.bits - 1 if form.nan is None else sign | form.nan, code | sign)


def _narrowed(x: Term, dtype: DType, machine: Machine) -> Term:
    if dtype == FLOAT16 and machine.converts_float16:
        return instruction("to_half", FLOAT16, x)
    return _code(x, dtype).to(_code_type(dtype)).viewed(dtype)


def _to_odd(x: Term) -> Term:
    """A float64 as a float32 that rounds again without error: cut short, and odd if anything was lost."""
    nearest = x.to(FLOAT32)
    back, bits = nearest.to(FLOAT64), nearest.viewed(UINT32)
    cut = bits - (abs(back) > abs(x)).to(UINT32)
    return (cut | back.differs(x).to(UINT32)).viewed(FLOAT32)


def _saturated(x: Term, dtype: DType) -> Term:
    low, high = dtype.limits
    digits = 24 if x.dtype == FLOAT32 else 53
    lost = max(high.bit_length() - digits, 0)  # the float type cannot hold `high`, but holds this many bits less
    inside = where(apply("isnan", x), 0, x).clamped(float(low), float(high >> lost << lost))
    whole = instruction("truncate", dtype if dtype.bits >= 32 else INT32, inside).to(dtype)
    return where(x > float(high >> lost << lost), high, whole) if lost else whole


def cast(x: Term, dtype: DType, machine: Machine) -> Term | None:
    """A conversion in simpler steps, or None if it is one instruction."""
    if is_narrow(x.dtype):
        return _widened(x, machine).to(dtype)
    if dtype == BFLOAT16 and x.dtype.is_integer:
        return _narrowed(Term(integer_to_odd(x.expr)), dtype, machine)
    if is_narrow(dtype):
        return _narrowed(_to_odd(x) if x.dtype == FLOAT64 and dtype.bits == 16 else x.to(FLOAT32), dtype, machine)
    if dtype == BOOL:
        return x.differs(0)
    return _saturated(x, dtype) if x.dtype.is_float and not dtype.is_float else None


def operation(name: str, args: list[Term], dtype: DType) -> Term:
    """An operation on narrow floats: done in a wider type, and rounded once."""
    if name in ("neg", "abs") and dtype != _SCALE:
        code, sign = args[0].viewed(_code_type(dtype)), 1 << dtype.bits - 1
        return (code ^ sign if name == "neg" else code & sign - 1).viewed(dtype)
    return apply(name, *(arg.to(FLOAT64 if name == "fma" else FLOAT32) for arg in args)).to(dtype)
