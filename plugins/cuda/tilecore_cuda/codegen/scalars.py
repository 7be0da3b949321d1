"""The operations of `ir.ops` in C++, each with exactly the table's meaning.

A value of a narrow type is always held in that type's range: `int4` in an `i8`, and a float as its bits.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import attrs

from tilecore.ir import Const, DType, build
from tilecore.ir.dtypes import BFLOAT16, BOOL, DTYPES, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64
from tilecore.ir.ops import OPS
from tilecore_cuda.codegen.library import Library
from tilecore_passes.printing import ATOM, OPERATORS, UNARY, Code, call, coerce, conditional, infix, prefix

CTYPES = {
    "bool": "bool", "handle": "u64", "int4": "i8", "int8": "i8", "int16": "i16", "int32": "int", "int64": "i64",
    "uint4": "u8", "uint8": "u8", "uint16": "u16", "uint32": "u32", "uint64": "u64",
    "float16": "f16", "bfloat16": "bf16", "float32": "float", "float64": "double",
    "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float8_e8m0fnu": "e8m0", "float4_e2m1fn": "e2m1",
}  # fmt: skip

_MATH_NAMES = {"abs": "fabs", "min": "fmin", "max": "fmax", "round": "rint"}
_EXTREMES = {"min": "min", "max": "max", "nan_min": "min.NaN", "nan_max": "max.NaN"}
_CONSTRAINTS = {"f16": "h", "bf16": "h", "float": "f", "double": "d"}
_SUFFIXES = {"int32": "", "int64": "LL", "uint32": "u", "uint64": "ULL", "handle": "ULL"}
_TRUNCATE = {"int32": "__int2float_rz", "uint32": "__uint2float_rz", "int64": "__ll2float_rz"}
_TRUNCATE |= {"uint64": "__ull2float_rz", "float64": "__double2float_rz"}


def unsigned(dtype: DType) -> DType:
    return DTYPES[f"uint{dtype.bits}"]


def ptx_type(dtype: DType) -> str:
    if dtype.is_float:
        return CTYPES[dtype] if dtype.bits < 32 else f"f{dtype.bits}"
    return f"{'s' if dtype.kind == 'int' else 'u'}{dtype.bits}"


def literal(const: Const) -> Code:
    value, dtype = const.value, const.dtype
    if dtype == BOOL:
        return Code("true" if value else "false")
    if dtype.is_float:
        return _float_literal(const)
    if dtype.bits < 32:
        return Code(f"({CTYPES[dtype]}){value}", UNARY)
    if value == -(1 << dtype.bits - 1):
        return Code(f"({value + 1}{_SUFFIXES[dtype]} - 1)")
    return Code(f"{value}{_SUFFIXES[dtype]}", UNARY if value < 0 else ATOM)


def _float_literal(const: Const) -> Code:
    value, dtype = const.value, const.dtype
    if dtype.bits < 32:
        return Code(f"({CTYPES[dtype]}){_narrow_bits(const):#x} /* {value:g} */", UNARY)
    if not math.isfinite(value):
        bits = Code("0x" + struct.pack(">f" if dtype == FLOAT32 else ">d", value).hex())
        return Code(f"{reinterpret(bits, unsigned(dtype), dtype)} /* {value} */")
    text = repr(float(value))
    if dtype == FLOAT32:
        spellings = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        text = next(f"{near!r}f" for near in spellings if abs(near) <= 3.4028235e38 and _as_float32(near) == value)
    return Code(text, UNARY if text[0] == "-" else ATOM)


def _as_float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def _narrow_bits(const: Const) -> int:
    if const.dtype == FLOAT16:
        return int.from_bytes(struct.pack(">e", const.value))
    if const.dtype == BFLOAT16:
        return int.from_bytes(struct.pack(">f", const.value)[:2])
    from tilecore.ir import semantics

    return int(semantics.constant(const).view("u1"))


def wrap(value: Code, dtype: DType) -> Code:
    """The low bits of any integer, as a value of a type that is held in an integer."""
    if dtype == "int4":
        return call("wrap_int4", value)
    return coerce(CTYPES[dtype], infix(value, "&", 15) if dtype.bits == 4 else value)


def reinterpret(value: Code, source: DType, result: DType) -> Code:
    if source == result:
        return value
    if source in (FLOAT32, FLOAT64):
        value = call("__float_as_int" if source == FLOAT32 else "__double_as_longlong", value)
        return value if result.kind == "int" else wrap(value, result)
    if result in (FLOAT32, FLOAT64):
        return call("__int_as_float" if result == FLOAT32 else "__longlong_as_double", value)
    return wrap(value, result)


def convert(value: Code, source: DType, result: DType) -> Code:
    if source == result:
        return value
    if source.is_float and source.bits < 32:
        return convert(call(f"from_{CTYPES[source]}", value), FLOAT32, result)
    if result == BOOL:
        return infix(value, "!=", 0)
    if not result.is_float:
        return _float_to_integer(value, source, result) if source.is_float else wrap(value, result)
    if result.bits >= 32:
        return coerce(CTYPES[result], value)
    if (source, result) == (FLOAT64, FLOAT16):
        return call("double_to_f16", value)
    if result == BFLOAT16 and source in _TRUNCATE:
        once = f"[]({CTYPES[source]} x) {{ return round_to_odd(x, {_TRUNCATE[source]}(x)); }}"
        return call("to_bf16", call(once, value))
    return call(f"to_{CTYPES[result]}", convert(value, source, FLOAT32))


def _float_to_integer(value: Code, source: DType, result: DType) -> Code:
    wide = "ll" if result.bits == 64 else "int"
    function = f"__{CTYPES[source]}2{'' if result.kind == 'int' else 'u'}{wide}_rz"
    if 64 in (source.bits, result.bits):  # only the 32-bit instruction turns NaN into zero
        function = f"[]({CTYPES[source]} x) {{ return x == x ? {function}(x) : 0; }}"
    whole = call(function, value)
    if result.bits >= 32:
        return whole
    low, high = result.limits
    return coerce(CTYPES[result], call("max", call("min", whole, high), low) if low else call("min", whole, f"{high}u"))


@attrs.frozen
class Arithmetic:
    """The operations whose spelling depends on the target or the options."""

    library: Library
    arch: int
    fast_math: bool

    def apply(self, name: str, args: Sequence[Code], source: DType, result: DType, wraps: bool = True) -> Code:
        """An operation on operands of type `source`. Unless `wraps`, signed overflow is taken not to happen."""
        match name:
            case "select":
                return conditional(*args)
            case "cast":
                return convert(args[0], source, result)
            case "bitcast":
                return reinterpret(args[0], source, result)
            case "not":
                return prefix("!", args[0])
        if not source.is_float:
            return _integer(name.removeprefix("ieee_"), args, source, wraps)
        return self._wide(name, args, source) if source.bits >= 32 else self._narrow(name, args, source)

    def _instruction(self, opcode: str, args: Sequence[Code], dtype: DType) -> Code:
        ctype, letters = CTYPES[dtype], "abc"[: len(args)]
        opcode, constraint = f"{opcode}.{ptx_type(dtype)}", _CONSTRAINTS[ctype]
        params = ", ".join(f"{ctype} {letter}" for letter in letters)
        slots = ", ".join(f"%{slot}" for slot in range(len(args) + 1))
        inputs = ", ".join(f'"{constraint}"({letter})' for letter in letters)
        body = f'{ctype} r; asm("{opcode} {slots};" : "={constraint}"(r) : {inputs}); return r;'
        return call(self.library.define(f"DEVICE {ctype} {opcode.replace('.', '_')}({params}) {{\n  {body}\n}}"), *args)

    def _narrow(self, name: str, args: Sequence[Code], dtype: DType) -> Code:
        if dtype.bits == 16:
            if name in ("neg", "abs"):
                return wrap(infix(args[0], *(("^", Code("0x8000")) if name == "neg" else ("&", Code("0x7fff")))), dtype)
            if (name, dtype) == ("fma", BFLOAT16) and self.arch < 80:
                return call("to_bf16", call("fma_to_odd", *(convert(arg, dtype, FLOAT32) for arg in args)))
            if name == "fma" or (name in _EXTREMES and self.arch >= 80):
                return self._instruction(_EXTREMES.get(name, "fma.rn"), args, dtype)
            plain = name.removeprefix("ieee_")
            if plain in ("add", "sub", "mul") and (dtype == FLOAT16 or self.arch >= 90):
                return self._instruction(plain if plain == name else f"{plain}.rn", args, dtype)
        value = self._wide(name, [convert(arg, dtype, FLOAT32) for arg in args], FLOAT32)
        return value if OPS[name].predicate else convert(value, FLOAT32, dtype)

    def _wide(self, name: str, args: Sequence[Code], dtype: DType) -> Code:
        if name.startswith("ieee_"):
            return self._instruction(f"{name.removeprefix('ieee_')}.rn", args, dtype)
        if self.fast_math and dtype == FLOAT32 and (approximate := self._approximate(name, args)):
            return approximate
        if name in OPERATORS:
            return infix(args[0], OPERATORS[name], args[1])
        if name == "neg":
            return prefix("-", args[0])
        if name in ("nan_min", "nan_max") and dtype == FLOAT32 and self.arch >= 80:
            return self._instruction(_EXTREMES[name], args, dtype)
        if OPS[name].predicate:
            return coerce("bool", call(name, *args))
        return call(_MATH_NAMES.get(name, name) + ("f" if dtype == FLOAT32 else ""), *args)

    def _approximate(self, name: str, args: Sequence[Code]) -> Code | None:
        def unit(opcode: str, operand: Code = args[0]) -> Code:
            return self._instruction(f"{opcode}.approx.ftz", [operand], FLOAT32)

        def times(value: Code, factor: float) -> Code:
            return value if factor == 1 else infix(value, "*", literal(build.const(factor, FLOAT32)))

        match name:
            case "exp" | "exp2":
                return unit("ex2", times(args[0], math.log2(math.e) if name == "exp" else 1))
            case "log" | "log2" | "log10":
                return times(unit("lg2"), {"log": math.log(2), "log2": 1, "log10": math.log10(2)}[name])
            case "sin" | "cos" | "sqrt" | "rsqrt":
                return unit(name)
            case "tanh":
                return self._instruction("tanh.approx", args, FLOAT32)
            case "div":  # as a multiplication, so that quotients with one divisor share its reciprocal
                return infix(args[0], "*", unit("rcp", args[1]))
        return None


def _integer(name: str, args: Sequence[Code], dtype: DType, wraps: bool) -> Code:
    if OPS[name].predicate:
        return infix(args[0], OPERATORS[name], args[1])
    if dtype.bits < 32:
        if name in ("popcount", "clz"):
            count = _integer(name, [coerce("u32", wrap(args[0], unsigned(dtype)))], UINT32, False)
            return wrap(infix(count, "-", 32 - dtype.bits) if name == "clz" else count, dtype)
        wide = INT32 if dtype.kind == "int" else UINT32
        args = [coerce(CTYPES[wide], arg) for arg in args]
        if name in ("floordiv", "floormod", "truncdiv", "truncmod"):
            # A quotient by zero would be too wide for the type, and spill into the elements packed beside it.
            args[1] = call("or_one", args[1])
        return wrap(_integer(name, args, wide, False), dtype)
    signed = dtype.kind == "int"
    match name:
        case "add" | "sub" | "mul" if signed and wraps:
            return call(f"wrap_{name}", *args)
        case "neg":
            return call("wrap_sub", literal(build.const(0, dtype)), *args) if signed and wraps else prefix("-", args[0])
        case "abs":
            return call("wrap_abs", *args) if signed else args[0]
        case "floordiv" | "floormod":
            return call(name, *args) if signed else infix(args[0], "/" if name == "floordiv" else "%", args[1])
        case "min" | "max":
            return call(name, *args)
        case "bit_not":
            return prefix("~", args[0])
        case "popcount" | "clz":
            function = ("__popc" if name == "popcount" else "__clz") + ("ll" if dtype in (INT64, UINT64) else "")
            return coerce(CTYPES[dtype], call(function, *args))
    return infix(args[0], OPERATORS[name], args[1])
