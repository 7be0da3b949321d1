"""Scalar expressions as C++. A 16-bit float is held as a float, and rounded after each operation."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Mapping, Set

import numpy as np

from tilecore.errors import InternalError
from tilecore.ir import Buffer, Const, DType, Expr, Load, Op, Scope, Var, static, visit
from tilecore.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32
from tilecore_ascend import maths
from tilecore_passes import flattening

_NARROW = {FLOAT16: "half", BFLOAT16: "bfloat"}
_ATOM, _UNARY, _CHOICE = 20, 15, 2
_INFIX = {
    "mul": ("*", 13), "div": ("/", 13), "truncdiv": ("/", 13), "truncmod": ("%", 13),
    "add": ("+", 12), "sub": ("-", 12), "shl": ("<<", 11), "shr": (">>", 11),
    "lt": ("<", 9), "le": ("<=", 9), "eq": ("==", 8), "ne": ("!=", 8),
    "bit_and": ("&", 7), "bit_xor": ("^", 6), "bit_or": ("|", 5), "and": ("&&", 4), "or": ("||", 3),
}  # fmt: skip
_PREFIX = {"neg": "-", "bit_not": "~", "not": "!"}


def element_type(dtype: DType) -> str:
    """The type of an element in memory."""
    return {FLOAT32: "float", FLOAT16: "half", BOOL: "uint8_t"}.get(dtype, f"{dtype}_t")


def value_type(dtype: DType) -> str:
    return "float" if dtype.is_float else "bool" if dtype == BOOL else element_type(dtype)


def stored(value: str, dtype: DType) -> str:
    """A value as an element."""
    return f"tc::to_{_NARROW[dtype]}({value})" if dtype in _NARROW else f"uint8_t({value})" if dtype == BOOL else value


def _loaded(element: str, dtype: DType) -> str:
    if dtype in _NARROW:
        return f"tc::from_{_NARROW[dtype]}({element})"
    return f"bool({element})" if dtype == BOOL else element


def _rounded(value: str, dtype: DType) -> str:
    return f"tc::round_{_NARROW[dtype]}({value})" if dtype in _NARROW else value


def _constant(const: Const) -> str:
    value, dtype = const.value, const.dtype
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype.is_float:
        if not math.isfinite(value):
            return '__builtin_nanf("")' if math.isnan(value) else "-" * (value < 0) + "__builtin_inff()"
        return f"{np.float32(value)!s}f"
    if dtype.kind == "int" and value == dtype.limits[0] and dtype.bits >= 32:
        return f"INT{dtype.bits}_MIN"
    return str(value) if dtype == INT32 else f"{element_type(dtype)}({value}{'u' * (value >= 1 << 63)})"


class Names:
    """C++ identifiers. The underscore keeps a program's names clear of keywords, macros and built-in functions."""

    def __init__(self) -> None:
        self._given: dict[object, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def fresh(self, wish: str) -> str:
        stem = re.sub(r"^(?![A-Za-z])", "v", re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_"))
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}" if self._counts[stem] > 1 else f"{stem}_"

    def __getitem__(self, node: Var | Buffer) -> str:
        if node not in self._given:
            self._given[node] = self.fresh(node.name)
        return self._given[node]


class Expressions:
    """`functions` gains the definition of each operation that the prelude lacks, as it is first used."""

    def __init__(self, names: Names, written: Set[Buffer], functions: dict[str, list[str]]) -> None:
        self.names, self.written, self.functions = names, written, functions
        self.shared: Mapping[Expr, str] = {}

    def __call__(self, expr: Expr, within: int = 0) -> str:
        text, strength = (self.shared[expr], _ATOM) if expr in self.shared else self._spell(expr)
        return f"({text})" if strength < within else text

    def address(self, buffer: Buffer, indices: tuple[Expr, ...]) -> str:
        return self.advanced(buffer, flattening.offset(buffer, indices))

    def advanced(self, buffer: Buffer, offset: Expr) -> str:
        return self.names[buffer] + ("" if static(offset) == 0 else f" + {self(offset, _INFIX['mul'][1])}")

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> str:
        return f"{self.names[buffer]}[{self(flattening.offset(buffer, indices))}]"

    def _spell(self, expr: Expr) -> tuple[str, int]:
        match expr:
            case Var():
                return self.names[expr], _ATOM
            case Const():
                text = _constant(expr)
                return text, _UNARY - 1 if text.startswith("-") else _ATOM
            case Load(buffer, indices) if buffer.scope is Scope.SHARED or buffer.root in self.written:
                function = "read" if buffer.scope is Scope.SHARED else "fetch"
                return _loaded(f"tc::{function}({self.address(buffer, indices)})", expr.dtype), _ATOM
            case Load(buffer, indices):
                return _loaded(self.element(buffer, indices), expr.dtype), _ATOM
            case Op("select", (condition, a, b)):
                return f"{self(condition, _CHOICE + 1)} ? {self(a, _CHOICE + 1)} : {self(b, _CHOICE)}", _CHOICE
            case Op("cast", (x,), dtype):
                return self._cast(x, dtype), _ATOM
            case Op("bitcast", (x,), dtype):
                return _loaded(f"tc::bit_cast<{element_type(dtype)}>({stored(self(x), x.dtype)})", dtype), _ATOM
            case Op():
                text, strength = self._operation(expr)
                if expr.dtype in _NARROW:
                    return _rounded(text, expr.dtype), _ATOM
                is_promoted = expr.dtype.is_integer and expr.dtype.bits < 32
                return (f"{value_type(expr.dtype)}({text})", _ATOM) if is_promoted else (text, strength)
        raise InternalError(f"the Ascend generator cannot print {expr}")

    def _cast(self, x: Expr, dtype: DType) -> str:
        if x.dtype.is_float and dtype.is_integer:
            low, high = (_constant(Const(limit, dtype)) for limit in dtype.limits)
            return f"tc::saturate<{value_type(dtype)}>({self(x)}, {low}, {high})"
        if x.dtype.is_float and dtype in _NARROW:
            return _rounded(self(x), dtype)
        return _rounded(f"{value_type(dtype)}({self(x)})", dtype)

    def _operation(self, op: Op) -> tuple[str, int]:
        name = maths.native_name(op)
        if op.dtype.kind == "uint":
            name = name.replace("floor", "trunc")
        may_trap = name.startswith("trunc") and (static(op.args[-1]) or 0) <= 0
        if name in _INFIX and not may_trap:
            symbol, strength = _INFIX[name]
            return f"{self(op.args[0], strength)} {symbol} {self(op.args[1], strength + 1)}", strength
        if name in _PREFIX:
            return _PREFIX[name] + self(op.args[0], _UNARY + 1), _UNARY
        function = f"tc::{name}"
        if maths.is_arithmetic(op) and name not in maths.NATIVE:
            function = self._define(op)
        elif op.dtype.is_integer and op.dtype != INT32:
            function += f"<{value_type(op.dtype)}>"
        return f"{function}({', '.join(map(self, op.args))})", _ATOM

    def _define(self, op: Op) -> str:
        function, dtype = f"tc_{op.name}", BOOL if op.dtype == BOOL else FLOAT32
        if function not in self.functions:
            params = tuple(Var(name, FLOAT32) for name in "xy"[: len(op.args)])
            value, inner = maths.define(Op(op.name, params, dtype)), Expressions(Names(), set(), self.functions)
            parts = [part for part in visit.subexpressions([value]) if isinstance(part, Op)]
            uses = collections.Counter(arg for part in parts for arg in part.args)
            declared = ", ".join(f"float {inner.names[param]}" for param in params)
            lines = [f"TC_INLINE {value_type(dtype)} {function}({declared}) {{"]
            for part in (part for part in parts if uses[part] > 1):
                name = inner.names.fresh("t")
                lines.append(f"  const {value_type(part.dtype)} {name} = {inner(part)};")
                inner.shared = {**inner.shared, part: name}
            self.functions[function] = [*lines, f"  return {inner(value)};", "}"]
        return function
