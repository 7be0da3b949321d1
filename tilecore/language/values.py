"""Run-time scalars: the proxy that builds expressions.

A `Value` that reads memory means what memory held when Python evaluated it. Usually it is used before anything
is written, and the load simply stays in the expression. Otherwise, as in `a[0], a[1] = a[1], a[0]`, the first
late use puts a snapshot back where the value was made.

Two kinds of value may turn out to be needed in 64 bits, and so carry a second, *wide* expression for that case.
`0.1 if c else 0.2` counts as float32, but keeps all its digits if it meets a float64. And `offset = Page[0] * 2**20` is
an int32, but does not wrap if it indexes a tensor of over 2**31 elements, just as the same text would not inline.
"""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, ops
from tilecore.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from tilecore.ir.linear import INDEX_TYPES
from tilecore.language import builder as tracer
from tilecore.language import limits, promotion
from tilecore.language.promotion import Operand, common_type, converted, element_type, holds_narrow_shift, natural_type

_MASKS = ("bit_and", "bit_or", "bit_xor", "shl", "shr")
_SPELLINGS = {"floordiv": "//", "floormod": "%", "shl": "<<", "shr": ">>", "bit_and": "&", "bit_or": "|"}
_TORCH_NAMES = {"float4_e2m1fn": "float4_e2m1fn_x2", "int4": "int8", "uint4": "uint8", "handle": "int64"}


class dtype(ir.DType):
    """An element type, which casts when called. `T.dtype(x)` takes a name, or a NumPy or torch dtype."""

    __slots__ = ()

    def __new__(cls, given: Any) -> dtype:
        if isinstance(given, dtype):
            return given
        name = promotion.type_name(given)  # `torch.compile` can look one up by a plain string, but not make one
        return _DTYPES[name if name in _DTYPES else element_type(given)]

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype, (str(self),)

    def __call__(self, value: Any = None) -> Any:
        """With no value, it is a placeholder for one, as in the annotation `n: T.int32()`."""
        return self if value is None else cast(value, self)

    @property
    def itemsize(self) -> int:
        return self.bytes

    def as_torch(self) -> Any:
        """The torch dtype of a tensor that holds such elements."""
        import torch

        name = _NAMES[id(self)]  # `torch.compile` guards on an identity, but not on the text of a subclass of `str`
        return getattr(torch, _TORCH_NAMES.get(name, name))


_DTYPES = {name: str.__new__(dtype, name) for name in ir.dtypes.DTYPES}
_NAMES = {id(each): name for name, each in _DTYPES.items()}


class Several:
    """Base of what stands for several scalars, and has operators of its own for them."""


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        if isinstance(other, Several) or (isinstance(other, tuple | list) and isinstance(self._expr, ir.Const)):
            return NotImplemented  # type: ignore[no-any-return]
        return apply(name, other, self) if swapped else apply(name, self, other)

    return method


def _refusal(message: str) -> TileError:
    """The error for plain Python that needs a run-time value. In a launch, no `except` clause can hide it."""
    error, builder = TileError(message), tracer.active()
    if builder and builder.open_launch:
        error.loc, builder.refusal = builder.loc, error
    return error


class Value:
    """A scalar that the kernel computes.

    `wide` is the same computation in 64 bits, where `expr` no longer shows it: see the module's docstring.
    """

    __array_ufunc__ = None  # a NumPy scalar on the left defers to the reflected operators
    is_literal = False  # whether it is a Python number with a type, such as `T.int32(-1)`

    def __init__(self, expr: ir.Expr, wide: ir.Expr | None = None) -> None:
        self._expr, self._wide = expr, wide
        self._made: tuple[int, tracer.Position] | None = None
        builder = tracer.active()
        if expr.size > limits.NAMED_DEPTH and _is_larger(expr, limits.NAMED_DEPTH, limits.NAMED_SIZE):
            if _is_larger(expr, limits.MAX_DEPTH, limits.MAX_SIZE):
                raise TileError(
                    f"an expression outside T.Kernel may be {limits.MAX_DEPTH} deep, and have {limits.MAX_SIZE} nodes"
                )
            if builder and builder.open_launch:
                self._bind("part", builder.here)
                return
        if builder and not (expr.pure and (wide is None or wide.pure)):
            self._made = builder.epoch, builder.here

    def _bind(self, name: str, position: tracer.Position) -> None:
        """Compute the value once, at a position, and hold it in a variable."""
        builder, wide = tracer.current(), self._wide or promotion.widened(self._expr)
        self._expr, self._made = builder.snapshot(self._expr, name, *position), None
        self._wide = builder.defer(wide, name, *position) if isinstance(wide, ir.Op) else wide

    def named(self, name: str) -> Value:
        """The same value, held in a variable from here on."""
        result = Value(self.expr, self.wide)
        result._bind(name, tracer.current().here)
        return result

    @property
    def expr(self) -> ir.Expr:
        """An expression that has this value at the trace's current position."""
        if self._made is not None and self._made[0] != tracer.current().epoch:
            self._bind("held", self._made[1])
        return self._expr

    @property
    def wide(self) -> ir.Expr | None:
        return self.expr and self._wide

    @property
    def dtype(self) -> dtype:
        return dtype(self._expr.dtype)

    @property
    def value(self) -> int | float:
        """The number that a constant holds."""
        if not isinstance(self._expr, ir.Const):
            raise TileError(f"`{self}` is known only at run time, but a Python number is needed here")
        return self._expr.value

    def astype(self, dtype: Any) -> Value:
        return cast(self, dtype)

    def __repr__(self) -> str:
        return repr(self._expr.value if isinstance(self._expr, ir.Const) else self._expr)

    def __hash__(self) -> int:
        if not isinstance(self._expr, ir.Const) and tracer.active():
            raise _refusal(
                f"`{self}` is known only at run time, so it cannot be a key of a dict or a member of a set; "
                "use T.if_then_else, or index a buffer"
            )
        return hash(self._expr.value if isinstance(self._expr, ir.Const) else self._expr)

    def __bool__(self) -> bool:
        if not isinstance(self._expr, ir.Const):
            raise _refusal(
                f"`{self}` is known only at run time, so plain Python cannot branch on it; "
                "use T.min, T.max or T.if_then_else, or mark the function with @T.macro"
            )
        return bool(self._expr.value)

    def __index__(self) -> int:
        if not isinstance(self._expr, ir.Const):
            raise _refusal(f"`{self}` is known only at run time, but a Python number is needed here")
        return operator.index(self.value)  # type: ignore[arg-type]

    def __int__(self) -> int:
        return int(self.value)

    def __round__(self, digits: int | None = None) -> float:
        return round(self.value, digits)

    def __float__(self) -> float:
        return float(self.value)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __and__, __rand__ = _operator("bit_and"), _operator("bit_and", True)
    __or__, __ror__ = _operator("bit_or"), _operator("bit_or", True)
    __xor__, __rxor__ = _operator("bit_xor"), _operator("bit_xor", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __eq__(self, other: object) -> Any:
        return apply("eq", self, other) if is_scalar(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return apply("ne", self, other) if is_scalar(other) else NotImplemented

    def __divmod__(self, divisor: Any) -> tuple[Value, Value]:
        return self // divisor, self % divisor

    def __pow__(self, exponent: Any) -> Value:
        return power(self, exponent)

    def __rpow__(self, base: Any) -> Value:
        return power(base, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __pos__(self) -> Value:
        return of(self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not" if self._expr.dtype == BOOL else "bit_not", self)


def _is_larger(expr: ir.Expr, depth: int, size: int) -> bool:
    level = {expr}
    while level and depth and expr.size <= size:
        depth -= 1
        level = {operand for node in level for operand in node.operands if operand.size > depth}
    return bool(level)


def is_scalar(given: object) -> bool:
    return isinstance(given, Value | int | float | ir.Expr | numbers.Real) or hasattr(type(given), "__float__")


def operand(given: Any) -> Operand:
    """An expression, or a Python number that has yet to take a type."""
    if isinstance(given, Value):
        return given.expr
    if type(given) in (int, float, bool) or isinstance(given, ir.Expr):
        return given  # type: ignore[no-any-return]
    if isinstance(given, numbers.Integral):
        return int(given)
    if hasattr(given, "item") and getattr(given, "ndim", None) == 0:
        return operand(given.item())
    if isinstance(given, numbers.Real):
        return float(given)
    raise TileError(f"expected a number or a run-time scalar, but got {describe(given)}")


def describe(given: object) -> str:
    text = repr(given)
    return text if len(text) <= 80 else f"a {type(given).__name__}"


def _wide_of(given: Any) -> ir.Expr | None:
    return given.wide if isinstance(given, Value) else None


def _as_type(given: Any, dtype: ir.DType) -> ir.Expr:
    """A scalar, converted. A float that has no type of its own reaches float64 without passing through float32."""
    wide = _wide_of(given) if dtype == FLOAT64 else None
    return wide if wide is not None and wide.dtype == FLOAT64 else converted(operand(given), dtype)


def has_float_type(given: Any) -> bool:
    """Whether a scalar is a float whose type the program chose, rather than a Python float or what is made of them."""
    value = operand(given)
    return isinstance(value, ir.Expr) and value.dtype.is_float and _wide_of(given) is None


def expr(given: Any, dtype: Any = None) -> ir.Expr:
    """The expression for a scalar, converted to `dtype` if one is named."""
    if dtype is not None:
        return _as_type(given, element_type(dtype))
    value = operand(given)
    return value if isinstance(value, ir.Expr) else build.const(value, natural_type(value))


def of(given: Any) -> Value:
    """A scalar as it is at this moment, as a `Value`."""
    value = operand(given)
    return Value(expr(value), build.const(value, FLOAT64) if isinstance(value, float) else _wide_of(given))


def offset(given: Any) -> ir.Expr:
    """An integer as int64, with the sums and products that lead to it worked out in 64 bits."""
    value = expr(given)
    return _wide_of(given) or promotion.widened(value) or converted(value, INT64)


def wide_forms(given: Sequence[Any], dtype: ir.DType) -> list[ir.Expr]:
    """Scalars whose common type is `dtype`, in 64 bits; empty if converting them later would lose nothing."""
    if dtype == FLOAT32 and not any(map(has_float_type, given)):
        return [_as_type(item, FLOAT64) for item in given]
    if dtype in INDEX_TYPES and any(offset(item) is not expr(item, INT64) for item in given):
        return list(map(offset, given))
    return []


def condition(given: Any) -> ir.Expr:
    """Whether a scalar is true, which is to say not zero."""
    value = expr(given)
    return value if value.dtype == BOOL else build.ne(value, 0)


def index(given: Any, what: str = "an index") -> ir.Expr:
    """An integer as int32, or as int64 if it has 64 bits."""
    value = expr(given)
    if value.dtype.is_float:
        raise TileError(f"{what} must be an integer, but `{describe(given)}` is a {value.dtype}")
    if isinstance(value, ir.Const):
        return build.const(int(value.value))
    return converted(value, INT64 if value.dtype.bits == 64 else INT32)


def integer(given: Any, what: str) -> int:
    """An integer that must be known while tracing."""
    value = ir.static(index(given, what))
    if value is None:
        raise TileError(f"{what} must be known when the kernel is compiled, but `{given}` is a run-time value")
    return value


def extents(given: Any, what: str = "an extent") -> tuple[ir.Expr, ...]:
    """A shape, from a sequence of integers or from a single one."""
    items: Iterable[Any] = given if isinstance(given, Iterable) and not isinstance(given, Value) else (given,)
    return tuple(index(item, what) for item in items)


def plain(value: ir.Expr) -> Any:
    """An extent as programs see it: a Python integer where it is constant."""
    return Value(value) if ir.static(value) is None else ir.static(value)


def cast(value: Any, dtype: Any, round: str | None = None, sat: bool = True) -> Value:
    """Convert a scalar. Floats round to nearest even (`round="rn"`), or on request toward zero ("rz")."""
    if isinstance(value, Several) and hasattr(value, "astype") and round is None:
        return value.astype(dtype)  # type: ignore[no-any-return]
    if isinstance(value, Several) and hasattr(value, "map"):
        return value.map(lambda element: cast(element, dtype, round, sat))  # type: ignore[no-any-return]
    target = element_type(dtype)
    if round not in (None, "", "rn", "rz") or not sat:
        raise TileError(f"T.cast saturates, and rounds by 'rn' or 'rz'; it cannot do round={round!r}, sat={sat}")
    wide = _wide_of(value)
    result = Value(expr(value, target), wide if wide and wide.dtype == INT64 and target in INDEX_TYPES else None)
    result.is_literal = not isinstance(value, Value | ir.Expr)
    if holds_narrow_shift(result.expr) and (builder := tracer.active()) and builder.open_launch:
        return result.named("wrapped")
    if round != "rz" or not target.is_float:
        return result
    bits = Value(build.bitcast(result.expr, element_type(f"uint{target.bits}")))
    overshot = abs(cast(result, "float64")) > abs(cast(value, "float64"))
    return Value(build.bitcast((bits - cast(overshot, bits.dtype)).expr, target))


def _computed(make: Callable[..., ir.Expr], given: Sequence[Any], dtype: ir.DType, is_exact: bool) -> Value:
    """`make` applied to the operands as `dtype`, and to their wide forms where the result has one.

    `is_exact` says that on integers the operation is one of those that `promotion.widened` carries out in 64 bits.
    """
    if builder := tracer.active():
        builder.count_operation()
    result, wide = make(*(_as_type(item, dtype) for item in given)), None
    if result.dtype == FLOAT32 and not any(map(has_float_type, given)):
        wide = make(*(_as_type(item, FLOAT64) for item in given))
    elif is_exact and dtype in INDEX_TYPES and (isinstance(result, ir.Const) or any(map(_wide_of, given))):
        wide = make(*map(offset, given))
        wide = None if wide is build.cast(result, INT64) else wide
    return Value(result, wide)


def apply(name: str, *given: Any) -> Value:
    """An operation of `ir.ops.OPS`, on operands promoted to one type."""
    operands, kinds = [operand(item) for item in given], ops.OPS[name].kinds
    dtype = common_type(operands, mask=name in _MASKS)
    if name in ("lt", "le") and dtype.kind == "uint" and any(type(item) is int and item < 0 for item in operands):
        return of(type(operands[0]) is int)
    if dtype.kind not in kinds:
        if name == "div" and any(isinstance(item, ir.Expr) and not isinstance(item, ir.Const) for item in operands):
            raise TileError("`/` is not defined between run-time integers; use `//`, or cast one side to a float")
        if dtype.is_float:
            raise TileError(f"`{_SPELLINGS.get(name, name)}` needs integers, but got a {dtype}")
        dtype = INT32 if "int" in kinds else FLOAT32

    def make(*args: ir.Expr) -> ir.Expr:
        if name in ("floordiv", "floormod", "truncdiv", "truncmod") and ir.static(args[1]) == 0:
            raise TileError("integer division by zero")
        if name in ("eq", "ne") and args[0] is args[1] and not dtype.is_float:
            return build.const(name == "eq")
        return build.op(name, *args)

    return _computed(make, given, dtype, promotion.is_exact(name, operands[-1]))


def select(test: Any, if_true: Any, if_false: Any) -> Value:
    """One of two scalars, promoted to one type."""
    dtype = common_type((operand(if_true), operand(if_false)))
    return _computed(functools.partial(build.select, condition(test)), (if_true, if_false), dtype, is_exact=True)


def power(base: Any, exponent: Any) -> Value:
    """`base ** exponent`. Small whole exponents multiply, so they are exact and serve integers too."""
    count = operand(exponent)
    count = count.value if isinstance(count, ir.Const) else count
    if type(count) is int and 0 <= count <= 16:
        value = of(base)
        return functools.reduce(operator.mul, [value] * count) if count else cast(1, value.dtype)
    return apply("pow", base, exponent)
