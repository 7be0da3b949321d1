"""Tile expressions: NumPy's arithmetic on whole tiles, as shorthand for fragments, loops and copies.

A `Tile` is a formula (`ir/formulas.py`), so a whole expression becomes one loop, where it is stored or named. As with a
scalar `Value`, one that reads memory means what memory held when Python evaluated it: if it is used after a write, it
is first stored, back where it was made.
"""

from __future__ import annotations

import abc
import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, visit
from tilecore.ir.dtypes import BOOL, FLOAT32, INT32
from tilecore.ir.formulas import AXES, Formula, Shape, broadcast_shape
from tilecore.ir.ops import OPS
from tilecore.language import promotion, subscripts, temporaries, values
from tilecore.language.builder import current
from tilecore.language.products import Product, sum_type
from tilecore.language.values import Value

P = ParamSpec("P")
R = TypeVar("R")

#: A formula of more nodes than this is stored before it is used, so that no scalar operation has to name a part of it.
_LARGEST = 40


def _binary(operate: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (lambda a, b: mapped(operate, a, b)), (lambda a, b: mapped(operate, b, a))


def _reduction(op: str) -> Callable[..., Any]:
    def method(self: Elements, dim: Any = None, keepdim: bool = False) -> Any:
        return _reduced(op, self.read(), dim, keepdim)

    return method


class Elements(values.Several, abc.ABC):
    """Base of what can be an operand of a tile expression: a buffer, a slice, or the result of another."""

    __array_ufunc__ = None
    __hash__ = object.__hash__

    @abc.abstractmethod
    def read(self) -> Formula:
        """Its elements at this moment."""

    (__add__, __radd__), (__sub__, __rsub__) = _binary(operator.add), _binary(operator.sub)
    (__mul__, __rmul__), (__truediv__, __rtruediv__) = _binary(operator.mul), _binary(operator.truediv)
    (__floordiv__, __rfloordiv__), (__mod__, __rmod__) = _binary(operator.floordiv), _binary(operator.mod)
    (__lshift__, __rlshift__), (__rshift__, __rrshift__) = _binary(operator.lshift), _binary(operator.rshift)
    (__and__, __rand__), (__or__, __ror__) = _binary(operator.and_), _binary(operator.or_)
    (__xor__, __rxor__), (__pow__, __rpow__) = _binary(operator.xor), _binary(operator.pow)
    (__lt__, __gt__), (__le__, __ge__) = _binary(operator.lt), _binary(operator.le)

    def __eq__(self, other: object) -> Any:
        return self._compared(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compared(operator.ne, other)

    def _compared(self, operate: Callable[[Any, Any], Any], other: object) -> Any:
        return (
            mapped(operate, self, other) if isinstance(other, Elements) or values.is_scalar(other) else NotImplemented
        )

    def __neg__(self) -> Any:
        return mapped(operator.neg, self)

    def __pos__(self) -> Any:
        return Tile(self.read())

    def __abs__(self) -> Any:
        return mapped(abs, self)

    def __invert__(self) -> Any:
        return mapped(operator.invert, self)

    def __iter__(self) -> Any:
        raise TileError(f"cannot iterate over {self}; loop over its indices")

    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, Elements):
            raise TileError(f"`@` multiplies two tiles, but got {values.describe(other)}")
        a, b = self.read(), other.read()
        if not (0 < len(a.shape) <= 2 and 0 < len(b.shape) <= 2 and a.shape[-1] == b.shape[0]):
            raise TileError(f"`@` cannot multiply a tile of shape {a.shape} by one of shape {b.shape}")
        dtype = sum_type(a.dtype, b.dtype)
        if len(a.shape) == len(b.shape) == 2:
            return Tile(Product(a, b))
        left = Tile(a.reshaped((*a.shape, 1)) if len(b.shape) == 2 else a)
        return (left.astype(dtype) * other.astype(dtype)).sum(-len(b.shape))

    def map(self, function: Callable[[Value], Any]) -> Any:
        """A scalar function of each element."""
        return mapped(function, self)

    def astype(self, dtype: Any) -> Any:
        formula = self.read()
        result = Formula(formula.shape, promotion.converted(formula.element, promotion.element_type(dtype)))
        return Tile(_stored(result, "wrapped") if promotion.holds_narrow_shift(result.element) else result)

    @property
    def T(self) -> Tile:
        formula = self.read()
        return Tile(formula.permuted(range(len(formula.shape))[::-1]), is_view=True)

    def reshape(self, *shape: Any) -> Tile:
        """The same elements in row-major order. One extent may be -1."""
        formula, given = self.read(), values.extents(shape[0] if len(shape) == 1 else shape)
        dims, count = [values.integer(extent, "a tile's extent") for extent in given], math.prod(formula.shape)
        wanted = tuple(count // (abs(math.prod(dims)) or 1) if extent == -1 else extent for extent in dims)
        if math.prod(wanted) != count or dims.count(-1) > 1 or min(wanted, default=0) < 1:
            raise TileError(f"cannot reshape a tile of shape {formula.shape} to {tuple(dims)}")
        return Tile(formula.reshaped(wanted), is_view=True)

    sum, prod, max, min = builtins.map(_reduction, ("add", "mul", "max", "min"))
    any, all, mean, argmax, argmin = builtins.map(_reduction, ("any", "all", "mean", "argmax", "argmin"))

    def cumsum(self, dim: Any) -> Tile:
        formula = self.read()
        (axis,), (working, result) = _axes(formula.shape, [dim]), _sum_types(formula.dtype)
        return Tile(formula.cast(working).scanned("add", axis, temporaries.emitter(current().here)).cast(result))


class Tile(Elements):
    """The value of a tile expression. It cannot be written to."""

    def __init__(self, source: Formula | Product | Callable[[], Formula], is_view: bool = False) -> None:
        builder = current()
        if isinstance(source, Formula) and len(source.shape) > len(AXES) // 2:
            raise TileError(f"a tile has at most {len(AXES) // 2} axes, unlike one of shape {source.shape}")
        self._source, self._epoch, self._position = source, builder.epoch, builder.here
        #: Whether it only rearranges a buffer's elements, so that a name for it needs no fragment.
        self.is_view = is_view
        #: The fragment that it has become by being named.
        self.home: Elements | None = None

    @property
    def product(self) -> Product | None:
        """The product that it is, if that can still be computed here, into any place."""
        is_fresh = self.home is None and self._epoch == current().epoch and self.is_of_this_block
        return self._source if isinstance(self._source, Product) and is_fresh else None

    def read(self) -> Formula:
        if self.home is not None:
            return self.home.read()
        builder, emit = current(), temporaries.emitter(self._position)
        if not isinstance(self._source, Formula):
            self._source = self._source.computed(emit) if isinstance(self._source, Product) else self._source()
        if loads := visit.loads([self._source.element]):
            may_have_changed = any(load.buffer not in builder.launch.frozen for load in loads)
            if (may_have_changed and self._epoch != builder.epoch) or not self._position[0].is_open:
                self._source = Formula.reading(self._source.stored("held", emit))
        return self._source

    @property
    def needs_storage(self) -> bool:
        """Whether a name for it stands for a fragment. Index arithmetic is worked out again wherever it is used."""
        if isinstance(self._source, Product):
            return True
        if not isinstance(self._source, Formula):
            return False
        element = self._source.element
        if self.is_view and isinstance(element, ir.Load):
            return element.buffer in current().launch.frozen
        return not element.pure or element.dtype.is_float

    def on_chip(self) -> ir.Region:
        """A temporary that holds it, and is computed each time that control gets here."""
        builder, formula = current(), self.read()
        if (buffer := formula.whole_buffer) and builder.launch.frozen.get(buffer) is builder.block:
            return build.whole(buffer)
        return formula.stored("tile", temporaries.emitter(builder.here))

    @property
    def is_of_this_block(self) -> bool:
        return self._position[0] is current().block

    @property
    def shape(self) -> Shape:
        return self._source.shape if isinstance(self._source, Formula | Product) else self.read().shape

    @property
    def dtype(self) -> values.dtype:
        return values.dtype((self._source if isinstance(self._source, Formula | Product) else self.read()).dtype)

    def __repr__(self) -> str:
        return f"a tile of shape {self.shape}"

    def __bool__(self) -> bool:
        raise TileError(f"{self} is not a condition; use `.any()`, `.all()`, `&`, `|`, `~` or T.if_then_else")

    def __getitem__(self, key: Any) -> Any:
        formula, items = self.read(), subscript_items(key)
        picked = subscripts.select(self, build.shape_of(formula.shape), items)
        require_inside(picked, formula.shape, self)
        is_view = self.is_view and not any(isinstance(item, Formula) for item in items)
        return result_of(Formula(picked.shape, formula.at(picked.indices)), is_view)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TileError(f"{self} is computed where it is used, and cannot be written to; begin with T.zeros or T.full")


class Comparison(Tile):
    """`a == b` or `a != b` for two buffers. As a condition, it says whether they are one object."""

    def __init__(self, operate: Callable[[Any, Any], Any], a: Elements, b: Elements) -> None:
        self._truth: bool = operate(id(a), id(b))
        super().__init__(lambda: mapped(operate, a, b).read())

    def __bool__(self) -> bool:
        return self._truth


def subscript_items(key: Any) -> list[Any]:
    return [item.read() if isinstance(item, Elements) else item for item in (key if isinstance(key, tuple) else (key,))]


def require_inside(picked: subscripts.Selection, shape: Shape, what: object) -> None:
    """Refuse a subscript of an on-chip tile whose first or last element is known to lie outside it."""
    for corner in ([0] * len(picked.shape), [extent - 1 for extent in picked.shape]):
        for axis, (index, extent) in enumerate(zip(picked.indices, shape, strict=True)):
            at = ir.static(Formula(picked.shape, index).at(build.shape_of(corner)))
            if at is not None and not 0 <= at < extent:
                raise TileError(f"this subscript reaches {at} on axis {axis} of {what}, whose extent is {extent}")


def result_of(formula: Formula, is_view: bool = False) -> Any:
    """A tile or, if it has no axes, a scalar."""
    return Tile(formula, is_view) if formula.shape else Value(formula.element)


def _stored(formula: Formula, name: str) -> Formula:
    return Formula.reading(formula.stored(name, temporaries.emitter(current().here)))


def _is_costly(operand: Formula, shape: Shape) -> bool:
    """Whether an operand is long, or would repeat a division or a function for each element that it is broadcast to."""
    if operand.element.size > _LARGEST:
        return True
    parts = visit.subexpressions([operand.element] if math.prod(operand.shape) < math.prod(shape) else ())
    return any(isinstance(part, ir.Op) and (part.name in ("div", "sqrt") or not OPS[part.name].exact) for part in parts)


def mapped(function: Callable[..., Any], *operands: Any, **named: Any) -> Any:
    """A scalar function, applied to each element of the operands that are tiles."""
    given = [*operands, *named.values()]
    formulas = {k: each.read() for k, each in enumerate(given) if isinstance(each, Elements)}
    shape = broadcast_shape(*(formula.shape for formula in formulas.values()))
    if shape is None:
        raise TileError(f"tiles of shapes {' and '.join(str(f.shape) for f in formulas.values())} do not broadcast")
    for k, each in enumerate(given):
        if k in formulas:
            given[k] = Value((_stored(formulas[k], "part") if _is_costly(formulas[k], shape) else formulas[k]).element)
        elif isinstance(each, Value) and each.expr.size > _LARGEST:
            given[k] = each.named("part")
    scalar = function(*given[: len(operands)], **dict(zip(named, given[len(operands) :], strict=True)))
    return result_of(Formula(shape, values.expr(scalar)))


def on_tiles(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a scalar function, so that it takes tiles too."""

    @functools.wraps(function)
    def lifted(*args: P.args, **named: P.kwargs) -> R:
        for each in (*args, *named.values()):
            if isinstance(each, Elements):
                return mapped(function, *args, **named)  # type: ignore[no-any-return]
        return function(*args, **named)

    return lifted


def _axes(shape: Shape, dims: Any) -> list[int]:
    given = range(len(shape)) if dims is None else dims if isinstance(dims, tuple | list) else (dims,)
    axes = [values.integer(dim, "`dim`") for dim in given]
    if not all(-len(shape) <= axis < len(shape) for axis in axes) or len({a % len(shape) for a in axes}) < len(axes):
        raise TileError(f"`dim` is {dims}, but the tile has shape {shape}")
    return sorted((axis % len(shape) for axis in axes), reverse=True)


def _sum_types(dtype: ir.DType) -> tuple[ir.DType, ir.DType]:
    """The type in which elements are summed, and that of the result."""
    working = dtype if dtype.bits >= 32 else FLOAT32 if dtype.is_float else INT32
    return working, dtype if dtype.is_float and dtype.bits == 16 else working


def _reduced(op: str, formula: Formula, dims: Any, keepdim: bool) -> Any:
    axes, emit = _axes(formula.shape, dims), temporaries.emitter(current().here)
    shape = tuple(1 if k in axes else extent for k, extent in enumerate(formula.shape) if keepdim or k not in axes)
    working, result = _sum_types(formula.dtype)
    if op in ("argmax", "argmin"):
        if isinstance(dims, tuple | list):
            raise TileError(f"{op} takes one `dim`, or none")
        line, axis = (formula.reshaped((math.prod(formula.shape),)), 0) if dims is None else (formula, axes[0])
        return result_of(line.position_of_extreme(op[3:], axis, emit).reshaped(shape))
    if op in ("any", "all"):
        formula = Formula(formula.shape, values.condition(formula.element))
        op, working, result = "max" if op == "any" else "min", INT32, BOOL
    elif op in ("max", "min"):
        result = formula.dtype
    elif op == "mean" and not working.is_float:
        working = result = FLOAT32
    total = formula.cast(working)
    for axis in axes:
        total = total.reduced("add" if op == "mean" else op, axis, emit)
    if op == "mean":
        total = Formula(total.shape, build.op("div", total.element, math.prod(formula.shape[k] for k in axes)))
    return result_of(total.cast(result).reshaped(shape))
