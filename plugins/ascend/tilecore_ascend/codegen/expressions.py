"""Scalar expressions as C++. A 16-bit float is held as a float, and rounded after each operation."""

from __future__ import annotations

import collections
import math
from collections.abc import Set

import numpy as np

from tilecore.errors import InternalError
from tilecore.ir import Buffer, Const, DType, Expr, Load, Op, Scope, Var, static, visit
from tilecore.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32
from tilecore_ascend import maths
from tilecore_passes.analysis.addresses import offset
from tilecore_passes.printing import ATOM, OPERATORS, UNARY, Code, Names, call, conditional, infix, prefix

_NARROW = {FLOAT16: "half", BFLOAT16: "bfloat"}
_PREFIX = {"neg": "-", "bit_not": "~", "not": "!"}


def element_type(dtype: DType) -> str:
    """The type of an element in memory."""
    return {FLOAT32: "float", FLOAT16: "half", BOOL: "uint8_t"}.get(dtype, f"{dtype}_t")


def value_type(dtype: DType) -> str:
    return "float" if dtype.is_float else "bool" if dtype == BOOL else element_type(dtype)


def stored(value: Code, dtype: DType) -> Code:
    """A value as an element."""
    if dtype in _NARROW:
        return call(f"tc::to_{_NARROW[dtype]}", value)
    return call("uint8_t", value) if dtype == BOOL else value


def _loaded(element: Code, dtype: DType) -> Code:
    if dtype in _NARROW:
        return call(f"tc::from_{_NARROW[dtype]}", element)
    return call("bool", element) if dtype == BOOL else element


def _rounded(value: Code, dtype: DType) -> Code:
    return call(f"tc::round_{_NARROW[dtype]}", value) if dtype in _NARROW else value


def _constant(const: Const) -> str:
    value, dtype = const.value, const.dtype
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype.is_float:
        text = f"{np.float32(value)!s}f"
        return '__builtin_nanf("")' if math.isnan(value) else text.replace("inff", "__builtin_inff()")
    if dtype.kind == "int" and value == dtype.limits[0] and dtype.bits >= 32:
        return f"INT{dtype.bits}_MIN"
    return str(value) if dtype == INT32 else f"{element_type(dtype)}({value}{'u' if value >= 1 << 63 else ''})"


def new_names() -> Names:
    """Things of one name are `x_`, `x_2`, `x_3` and so on."""
    return Names(lambda stem, repeat: f"{stem}_{repeat + 1}")


class Expressions:
    """`functions` gains the definition of each operation that the prelude lacks, as it is first used."""

    def __init__(self, names: Names, written: Set[Buffer], functions: dict[str, list[str]]) -> None:
        self.names, self.written, self.functions = names, written, functions
        self.shared: dict[Expr, Code] = {}

    def address(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Code:
        return self.advanced(buffer, offset(buffer, indices))

    def advanced(self, buffer: Buffer, offset: Expr) -> Code:
        start = Code(self.names.of(buffer, buffer.name))
        return start if static(offset) == 0 else infix(start, "+", self(offset))

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Code:
        return Code(f"{self.names.of(buffer, buffer.name)}[{self(offset(buffer, indices))}]")

    def __call__(self, expr: Expr) -> Code:
        match expr:
            case _ if expr in self.shared:
                return self.shared[expr]
            case Var(name):
                return Code(self.names.of(expr, name))
            case Const():
                text = _constant(expr)
                return Code(text, UNARY if text.startswith("-") else ATOM)
            case Load(buffer, indices) if buffer.scope is Scope.SHARED or buffer.root in self.written:
                function = "tc::read" if buffer.scope is Scope.SHARED else "tc::fetch"
                return _loaded(call(function, self.address(buffer, indices)), expr.dtype)
            case Load(buffer, indices):
                return _loaded(self.element(buffer, indices), expr.dtype)
            case Op("select", args):
                return conditional(*map(self, args))
            case Op("cast", (x,), dtype):
                return self._cast(x, dtype)
            case Op("bitcast", (x,), dtype):
                return _loaded(call(f"tc::bit_cast<{element_type(dtype)}>", stored(self(x), x.dtype)), dtype)
            case Op(dtype=dtype):
                value, is_promoted = self._operation(expr), dtype.is_integer and dtype.bits < 32
                return call(value_type(dtype), value) if is_promoted else _rounded(value, dtype)
        raise InternalError(f"the Ascend generator cannot print {expr}")

    def _cast(self, x: Expr, dtype: DType) -> Code:
        if x.dtype.is_float and dtype.is_integer:
            limits = (_constant(Const(limit, dtype)) for limit in dtype.limits)
            return call(f"tc::saturate<{value_type(dtype)}>", self(x), *limits)
        if x.dtype.is_float and dtype == BOOL:
            return infix(self(x), "!=", Code("0.0f"))
        if dtype.is_float and not x.dtype.is_float:
            return _rounded(call("float" if x.dtype.kind == "int" else "tc::to_float", self(x)), dtype)
        return _rounded(self(x) if dtype in _NARROW else call(value_type(dtype), self(x)), dtype)

    def _operation(self, op: Op) -> Code:
        name = maths.native_name(op)
        if op.dtype.kind == "uint":
            name = name.replace("floor", "trunc")
        may_trap = name.startswith("trunc") and (static(op.args[-1]) or 0) <= 0
        if name in OPERATORS and not may_trap:
            return infix(self(op.args[0]), OPERATORS[name], self(op.args[1]), terse=True)
        if name in _PREFIX:
            return prefix(_PREFIX[name], self(op.args[0]))
        function = f"tc::{name}"
        if maths.is_arithmetic(op) and name not in maths.NATIVE:
            function = self._define(op)
        elif op.dtype.is_integer and op.dtype != INT32:
            function += f"<{value_type(op.dtype)}>"
        return call(function, *map(self, op.args))

    def _define(self, op: Op) -> str:
        function, dtype = f"tc_{op.name}", BOOL if op.dtype == BOOL else FLOAT32
        if function not in self.functions:
            params = tuple(Var(name, FLOAT32) for name in "xy"[: len(op.args)])
            value, inner = maths.define(Op(op.name, params, dtype)), Expressions(new_names(), set(), self.functions)
            parts = [part for part in visit.subexpressions([value]) if isinstance(part, Op)]
            uses = collections.Counter(arg for part in parts for arg in part.args)
            declared = ", ".join(f"float {inner(param)}" for param in params)
            lines = [f"TC_INLINE {value_type(dtype)} {function}({declared}) {{"]
            for part in (part for part in parts if uses[part] > 1):
                name = inner.names.fresh("t")
                lines.append(f"  const {value_type(part.dtype)} {name} = {inner(part)};")
                inner.shared[part] = Code(name)
            self.functions[function] = [*lines, f"  return {inner(value)};", "}"]
        return function
