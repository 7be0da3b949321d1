"""Scalar values and operations, as WGSL.

| The IR's type             | Is held as                             |
|---------------------------|----------------------------------------|
| bool, 32 and 64 bits      | WGSL's type of that name               |
| A narrower integer        | `i32` or `u32`, extended from its bits |
| A float of up to 16 bits  | Its bits in a `u32`, so copies are exact. Arithmetic is in `f32`, and rounds once |
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from tilecore.ir import Const, DType
from tilecore.ir.dtypes import BOOL, FLOAT32, FLOAT64, UINT32, UINT64
from tilecore.ir.ops import OPS
from tilecore_passes.printing import OPERATORS, UNARY, Code, call, infix, prefix

#: A `u32` zero that the driver cannot see through.
ZERO = Code("params.zero")
_ADDITIVE, _COMPARISON = 9, 7
_BUILT_IN = ("abs", "floor", "ceil", "trunc", "round", "fma", "sqrt", "exp2")
#: What fast math leaves to the driver.
_LOOSE = ("exp", "log", "log2", "sin", "cos")


def is_encoded(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def type_name(dtype: DType) -> str:
    if dtype == BOOL:
        return "bool"
    return "u32" if is_encoded(dtype) else f"{dtype.kind[0]}{max(dtype.bits, 32)}"


def unsigned(number: int) -> Code:
    return Code(f"{number}u")


def literal(const: Const, *, hides: bool = False) -> Code:
    """A constant. WGSL cannot spell infinity, NaN or minus zero. With `hides`, a driver sees no float's value."""
    value, dtype = const.value, const.dtype
    if dtype == BOOL:
        return Code("true" if value else "false")
    if is_encoded(dtype):
        from tilecore.ir import semantics

        code = Code(f"0x{int.from_bytes(semantics.constant(const).tobytes(), 'little'):x}u")
        return infix(code, "|", ZERO) if hides else code
    suffix = ("l" if dtype.bits == 64 else "") + dtype.kind[0]
    if dtype.is_float:
        bits = int.from_bytes(struct.pack("<f" if dtype == FLOAT32 else "<d", value), "little")
        if hides or not math.isfinite(value) or (value == 0 and bits):
            return call(f"hidden_{type_name(dtype)}", f"0x{bits:x}{suffix.replace('f', 'u')}")
    elif value < 0 and value == dtype.limits[0]:
        return Code(f"({value + 1}{suffix} - 1)")
    return Code(f"{value!r}{suffix}", UNARY) if value < 0 else Code(f"{value!r}{suffix}")


def compare(left: Code, operator: str, right: Code) -> Code:
    """WGSL wants parentheses around most operands of a comparison."""
    return Code(f"{left.within(_ADDITIVE)} {operator} {right.within(_ADDITIVE)}", _COMPARISON)


def bitcast(value: Code, source: str, result: str) -> Code:
    return value if source == result else call(f"bitcast<{result}>", value)


def wrapped(value: Code, dtype: DType) -> Code:
    """A narrow integer, from a 32-bit one of the same signedness whose upper bits may be anything."""
    if dtype.bits >= 32 or dtype == BOOL:
        return value
    if dtype.kind == "int":
        return infix(infix(value, "<<", 32 - dtype.bits), ">>", 32 - dtype.bits)
    return infix(value, "&", unsigned((1 << dtype.bits) - 1))


def to_bits(value: Code, dtype: DType) -> Code:
    """A value's bits as a `u32` or a `u64`, with zeros above."""
    if dtype == BOOL:
        return call("u32", value)
    bits = bitcast(value, type_name(dtype), type_name(UINT64 if dtype.bits == 64 else UINT32))
    return infix(bits, "&", unsigned((1 << dtype.bits) - 1)) if dtype.kind == "int" and dtype.bits < 32 else bits


def from_bits(bits: Code, dtype: DType) -> Code:
    if dtype == BOOL:
        return compare(bits, "!=", unsigned(0))
    value = bitcast(bits, type_name(UINT64 if dtype.bits == 64 else UINT32), type_name(dtype))
    return wrapped(value, dtype) if dtype.kind == "int" else value


def to_words(value: Code, dtype: DType) -> list[Code]:
    bits = to_bits(value, dtype)
    return [Code(f"halves({bits}).{half}") for half in "xy"] if dtype.bits == 64 else [bits]


def from_words(words: Sequence[Code], dtype: DType) -> Code:
    return from_bits(call("joined", *words) if dtype.bits == 64 else words[0], dtype)


def cast(value: Code, source: DType, result: DType) -> Code:
    """A conversion from any type but a narrow float, which its caller has decoded."""
    old, new = type_name(source), type_name(result)
    if result == BOOL:
        return prefix("!", compare(value, "==", Code("0")))
    if is_encoded(result):
        single = call("to_odd_f32", value) if source == FLOAT64 and result.bits == 16 else cast(value, source, FLOAT32)
        return call(f"encode_{result}", single)
    if source.is_float and result.is_integer:
        limits = (literal(Const(limit, result)) for limit in result.limits)
        return call(f"saturated_{'double_' if source == FLOAT64 else ''}{new}", value, *limits)
    if source.is_integer and result.is_integer and old[1:] != new[1:]:  # the width changes first, and then the sign
        value, old = call(old[0] + new[1:], value), old[0] + new[1:]
    converted = value if old == new else call(new, value)
    is_within = result.is_float or (result.limits[0] <= source.limits[0] and source.limits[1] <= result.limits[1])
    return converted if is_within else wrapped(converted, result)


def integer_operation(name: str, args: Sequence[Code], dtype: DType) -> Code:
    """An operation on integers or bools. WGSL's wrap, and none traps."""
    kind, (a, *rest), name = type_name(dtype), args, name.removeprefix("ieee_")
    match name:
        case "eq" | "ne" | "lt" | "le":
            return compare(a, OPERATORS[name], *rest)
        case "not":
            return prefix("!", a)
        case "and" | "or":  # with no branch, since no operand can trap
            return infix(a, OPERATORS[name][0], *rest)
        case "bit_xor" if dtype == BOOL:
            return compare(a, "!=", *rest)
        case "shl" | "shr":
            value = infix(a, OPERATORS[name], *rest)
        case "floordiv" | "floormod" | "truncdiv" | "truncmod" if dtype.kind == "int":
            value = call(f"{name}_{kind}", *args)
        case "floordiv" | "floormod":
            value = infix(a, "/" if name == "floordiv" else "%", *rest)
        case "neg":
            value = infix(Code("0"), "-", a)
        case "bit_not":
            value = prefix("~", a)
        case "popcount" | "clz" if dtype.bits == 64:
            return call(kind, call(f"{name}_u64", to_bits(a, dtype)))
        case "popcount":
            return call(kind, call("countOneBits", to_bits(a, dtype)))
        case "clz":
            zeros = call(kind, call("countLeadingZeros", to_bits(a, dtype)))
            return zeros if dtype.bits == 32 else infix(zeros, "-", 32 - dtype.bits)
        case "abs" if dtype.kind == "int":
            value = call(kind, call(f"size_{kind}", a))
        case "min" | "max" | "abs":
            value = call(name, *args)
        case _:
            value = infix(a, OPERATORS[name], *rest)
    return (
        wrapped(value, dtype)
        if name in ("add", "sub", "mul", "neg", "abs", "shl", "bit_not") or "div" in name
        else value
    )


def float_operation(name: str, args: Sequence[Code], dtype: DType, *, is_fast: bool, is_ieee: bool) -> Code:
    """An operation on `f32` or `f64`. With `is_ieee`, the adapter's own quotients and roots are correctly rounded."""
    kind = type_name(dtype)
    if name.startswith("ieee_"):
        opaque = [call(f"opaque_{kind}", arg) for arg in args]
        value = float_operation(name.removeprefix("ieee_"), opaque, dtype, is_fast=False, is_ieee=is_ieee)
        return call(f"opaque_{kind}", value)
    match name:
        case "div" | "sqrt" if dtype == FLOAT32 and not (is_fast or is_ieee):
            return call(f"{name}_f32", *args)
        case "add" | "sub" | "mul" | "div":
            return infix(args[0], OPERATORS[name], args[1])
        case "eq" | "lt" | "le":
            return compare(args[0], OPERATORS[name], args[1])
        case "ne":  # WGSL's is false for NaN
            return prefix("!", compare(args[0], "==", args[1]))
        case "neg":
            return prefix("-", args[0])
        case "trunc" | "round" if dtype == FLOAT64:
            return call(f"{name}_f64", *args)
        case "rsqrt":
            return call("inverseSqrt", *args) if dtype == FLOAT32 else infix(Code("1"), "/", call("sqrt", *args))
    return call(name if name in _BUILT_IN or (is_fast and name in _LOOSE) else f"{name}_{kind}", *args)


def strict_operation(name: str, args: Sequence[Code], dtype: DType, *, is_ieee: bool) -> Code:
    """The same, such that a driver cannot merge it with the operations around it.

    WGSL lets a driver rewrite floats by the laws of real numbers, which turn `(x - y) + y` into `x`.
    """

    def by(function: str, *values: Code) -> Code:
        return call(f"{function}_{type_name(dtype)}", *values)

    match name:
        case "add" | "sub":  # if both terms were products, a driver could take out a common factor
            return infix(by("apart", args[0]), OPERATORS[name], by("opaque", args[1]))
        case "mul":
            return by("ended", infix(args[0], "*", args[1]))
        case "div" if dtype == FLOAT32 and not is_ieee:  # the library's quotient hides its divisor
            return float_operation(name, args, dtype, is_fast=False, is_ieee=False)
        case "div":
            return by("ended", infix(args[0], "/", by("opaque", args[1])))
        case "neg":
            return by("minus", *args)
        case "fma":
            return call("fma", by("opaque", args[0]), args[1], by("apart", args[2]))
        case "eq" | "ne" | "lt" | "le":  # or a choice by it could become a `min`, which treats NaN otherwise
            args = [by("apart", args[0]), args[1]]
        case _ if name == "sqrt" or not OPS[name].exact:
            operands = [by("apart", arg) for arg in args]
            return by("ended", float_operation(name, operands, dtype, is_fast=False, is_ieee=is_ieee))
    return float_operation(name, args, dtype, is_fast=False, is_ieee=is_ieee)
