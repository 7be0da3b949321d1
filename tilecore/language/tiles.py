"""Tile expressions: NumPy's arithmetic on whole tiles, as shorthand for fragments, loops and copies.

A `Tile` is a formula (`ir/formulas.py`), so a whole expression becomes one loop, where it is stored or named. It still
behaves as the array that NumPy would have made. When a formula can no longer stand for that array, because the tile is
written to or memory has changed, it gets a fragment: its home, which is filled back where the tile was made.
"""

from __future__ import annotations

import abc
import builtins
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, visit
from tilecore.ir.formulas import AXES, Formula, Shape, broadcast_shape
from tilecore.ir.ops import OPS
from tilecore.language import assigning, folds, promotion, subscripts, temporaries, values
from tilecore.language.builder import Block, current
from tilecore.language.products import Product, sum_type
from tilecore.language.subscripts import Selection
from tilecore.language.values import Value

P = ParamSpec("P")
R = TypeVar("R")

#: A formula of more nodes than this is stored before it is used, so that no scalar operation has to name a part of it.
_LARGEST = 40


def _binary(operate: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (lambda a, b: mapped(operate, a, b)), (lambda a, b: mapped(operate, b, a))


def _in_place(operate: Callable[[Any, Any], Any]) -> Callable[[Elements, Any], Any]:
    def method(self: Elements, other: Any) -> Elements:
        self.update(operate, other)
        return self

    return method


def _reduction(op: str) -> Callable[..., Any]:
    def method(self: Elements, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: Any = 0) -> Any:
        return result_of(folds.reduced(op, self.read(), axis if dim is None else dim, keepdim or keepdims))

    return method


class Elements(values.Several, abc.ABC):
    """Base of what can be an operand of a tile expression: a buffer, a slice, or the result of another."""

    __array_ufunc__ = None
    __hash__ = object.__hash__

    @property
    @abc.abstractmethod
    def extents(self) -> Sequence[ir.Expr]: ...

    @abc.abstractmethod
    def at(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        """An element at this moment."""

    def place(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        """The load of an element from where it can be written."""
        return self.at(indices)

    def read(self) -> Formula:
        """Its elements at this moment."""
        return self._formula(self.select([]), self.at)

    @staticmethod
    def _formula(picked: Selection, element: Callable[[Sequence[ir.Expr]], ir.Expr]) -> Formula:
        return Formula(picked.shape, element(picked.indices))

    def select(self, items: list[Any]) -> Selection:
        picked = subscripts.select(self, self.extents, items)
        subscripts.require_inside(picked, self.extents, self)
        return picked

    def pick(self, key: Any) -> Any:
        """NumPy's subscript: a new tile if it has a tile of indices in it, and otherwise a view."""
        picked = self.select(items := _items(key))
        if not picked.shape:
            return Value(self.at(picked.indices))
        if not any(isinstance(item, Formula) for item in items):
            return View(self, picked)
        return Tile(self._formula(picked, self.at), origin=(self, picked))

    def assign(self, key: Any, value: Any) -> None:
        places = self._formula(self.select(_items(key)), self.place)
        if isinstance(value, View) and value.updated == current().epoch and value.read() == places:
            return
        if places.shape or isinstance(value, Elements):
            assigning.store(places, formula_of(value, places.dtype))
        elif isinstance(place := places.element, ir.Load):
            current().emit(assigning.overwrite(place, values.expr(value, place.dtype)))

    def update(self, operate: Callable[[Any, Any], Any], other: Any) -> None:
        """`x += other` and its like."""
        self.assign(..., operate(self, other))
        self.updated = current().epoch

    #: The epoch after its last update. `X[a:b] += v` ends by assigning the slice to itself, which is then skipped.
    updated = -1

    __iadd__, __isub__, __imul__ = builtins.map(_in_place, (operator.add, operator.sub, operator.mul))
    __itruediv__, __ifloordiv__, __imod__ = builtins.map(_in_place, (operator.truediv, operator.floordiv, operator.mod))
    __iand__, __ior__, __ixor__ = builtins.map(_in_place, (operator.and_, operator.or_, operator.xor))
    __ilshift__, __irshift__, __ipow__ = builtins.map(_in_place, (operator.lshift, operator.rshift, operator.pow))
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
    def T(self) -> View:
        shape = self.select([]).shape[::-1]
        return View(self, Selection(shape, Formula.position(shape)[::-1]))

    def reshape(self, *shape: Any) -> View:
        """The same elements in row-major order. One extent may be -1."""
        own, given = self.select([]).shape, values.extents(shape[0] if len(shape) == 1 else shape)
        dims, count = [values.integer(extent, "a tile's extent") for extent in given], math.prod(own)
        wanted = tuple(count // (abs(math.prod(dims)) or 1) if extent == -1 else extent for extent in dims)
        if math.prod(wanted) != count or dims.count(-1) > 1 or min(wanted, default=0) < 1:
            raise TileError(f"cannot reshape a tile of shape {own} to {tuple(dims)}")
        indices = (Formula(own, index).reshaped(wanted).element for index in Formula.position(own))
        return View(self, Selection(wanted, tuple(indices)))

    sum, prod, max, min = builtins.map(_reduction, ("add", "mul", "max", "min"))
    any, all, mean, argmax, argmin = builtins.map(_reduction, ("any", "all", "mean", "argmax", "argmin"))

    def cumsum(self, dim: Any = None, *, axis: Any = None) -> Tile:
        return Tile(folds.running_sums(self.read(), axis if dim is None else dim))


class Expression(Elements):
    """Base of the operands that are neither a buffer nor a slice."""

    shape: Shape

    def __init__(self, shape: Shape) -> None:
        if len(shape) > len(AXES) // 2:
            raise TileError(f"a tile has at most {len(AXES) // 2} axes, unlike one of shape {shape}")

    @property
    def extents(self) -> Sequence[ir.Expr]:
        return build.shape_of(self.shape)

    @property
    def dtype(self) -> values.dtype:
        return values.dtype(self.read().dtype)

    def on_chip(self) -> ir.Region:
        """A tile that holds it, as an operand of a tile operation. What that writes there is stored back."""
        tile = self.read().stored("tile", temporaries.emitter(current().here))
        current().launch.stand_ins[tile.buffer] = lambda: assigning.store(self.places(), Formula.reading(tile))
        return tile

    def places(self) -> Formula:
        """The elements that a copy or an atomic operation writes, when this is its destination."""
        return Formula.of(self.shape, self.place)

    def __repr__(self) -> str:
        return f"a tile of shape {self.shape}"

    def __bool__(self) -> bool:
        raise TileError(
            f"{self} is not a condition; index it, or use `.any()`, `.all()`, `&`, `|`, `~` or T.if_then_else"
        )

    __getitem__, __setitem__ = Elements.pick, Elements.assign


class View(Expression):
    """The elements of another operand, rearranged. It reads and writes that operand."""

    def __init__(self, base: Elements, picked: Selection) -> None:
        super().__init__(picked.shape)
        self.shape, self._base, self._indices = picked.shape, base, picked.indices
        self._scalars = {load: Value(load) for load in visit.loads(picked.indices)}

    def _in_base(self, indices: Sequence[ir.Expr]) -> list[ir.Expr]:
        held: dict[Any, Any] = {load: scalar.expr for load, scalar in self._scalars.items()}
        return [Formula(self.shape, visit.substitute(index, held)).at(indices) for index in self._indices]

    def at(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        return self._base.at(self._in_base(indices))

    def place(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        return self._base.place(self._in_base(indices))


class Tile(Expression):
    """The value of a tile expression. `origin` is what it was gathered from, if it was."""

    def __init__(
        self, source: Formula | Product | Callable[[], Formula], origin: tuple[Elements, Selection] | None = None
    ) -> None:
        super().__init__(() if callable(source) else source.shape)
        self._become(source)
        self._origin = origin
        self.home: ir.Buffer | None = None
        #: What its names stand for, once it has one.
        self.named: Elements | None = None
        self._read_in: Block | None = None  # the outermost loop, entered since it was made, that has used its formula

    def _become(self, source: Formula | Product | Callable[[], Formula]) -> None:
        self._source, self._epoch, self._position, self._origin = source, current().epoch, current().here, None

    @property
    def _is_fresh(self) -> bool:
        return self.home is None and self._epoch == current().epoch and self._position[0] is current().block

    @property
    def product(self) -> Product | None:
        """The product that it is, if that can still be computed here, into any place."""
        return self._source if isinstance(self._source, Product) and self._is_fresh else None

    def _as_made(self) -> Formula:
        """The formula that gives its elements where it was made."""
        if isinstance(self._source, Product):
            self._source = self._source.computed(temporaries.emitter(self._position))
        elif callable(self._source):
            self._source = self._source()
        return self._source

    @property
    def is_index_arithmetic(self) -> bool:
        """Whether it costs less to work out again wherever it is used than to keep."""
        if isinstance(self._source, Product) or callable(self._source):
            return False
        return self._source.element.pure and not self._source.dtype.is_float

    def housed(self) -> ir.Buffer:
        """Its home, which it gets now if it has none."""
        if self.home is None:
            if self._read_in and self._read_in.is_open:
                raise TileError(
                    "this loop has already used the tile's first value; "
                    "make it with T.full before the loop, or work it out from the loop's counter"
                )
            formula, frozen = self._as_made(), current().launch.frozen
            buffer = formula.whole_buffer
            if buffer is None or frozen.get(buffer) is not self._position[0]:
                buffer = formula.stored("tile", temporaries.emitter(self._position)).buffer
            del frozen[buffer]
            self.home = buffer
        return self.home

    def read(self) -> Formula:
        builder, made_in = current(), self._position[0]
        if self.home is None:
            formula, loop = self._as_made(), builder.outermost_loop(since=made_in)
            if self.is_index_arithmetic:
                self._read_in = loop or self._read_in
                return formula
            loads = visit.loads([formula.element])
            is_stale = self._epoch != builder.epoch and any(load.buffer not in builder.launch.frozen for load in loads)
            if not (is_stale or loop) and made_in.is_open:
                return formula
        return Formula.reading(build.whole(self.housed()))

    def at(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        return self.read().at(indices)

    def place(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        return ir.Load(self.housed(), tuple(indices))

    def places(self) -> Formula:
        if self._origin and self._is_fresh:
            return self._formula(self._origin[1], self._origin[0].place)
        if self._origin and self.home is None:
            raise TileError("memory has changed since these elements were picked; give the value a name first")
        return super().places()

    def on_chip(self) -> ir.Region:
        if self.home is None and not self.is_index_arithmetic and not self._origin:
            self.housed()
        if self.home is not None:
            return build.whole(self.home)
        if self._origin:  # writing to it could mean a scatter as well as a change of the copy, so it stays read-only
            return self.read().stored("tile", temporaries.emitter(current().here))
        return super().on_chip()

    def update(self, operate: Callable[[Any, Any], Any], other: Any) -> None:
        if self.home is None and self._position[0] is current().block:
            result = operate(self, other).read()
            if self.home is None:  # nothing has a place yet, so the formula only grows
                assigning.require_fit(result, self.shape)
                return self._become(Formula(self.shape, promotion.converted(result.element, self._as_made().dtype)))
            return self.assign(..., Tile(result))
        home = build.whole(self.housed())
        if operate is not operator.add or not assigning.multiply_into(home, product_of(other), clear=False):
            super().update(operate, other)
        return None

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return (self._as_made() if callable(self._source) else self._source).shape

    @property
    def dtype(self) -> values.dtype:
        return values.dtype((self._as_made() if callable(self._source) else self._source).dtype)


class Comparison(Tile):
    """`a == b` or `a != b` for two buffers. As a condition, it says whether they are one object."""

    def __init__(self, operate: Callable[[Any, Any], Any], a: Elements, b: Elements) -> None:
        self._truth: bool = operate(id(a), id(b))
        super().__init__(lambda: mapped(operate, a, b).read())

    def __bool__(self) -> bool:
        return self._truth


def _items(key: Any) -> list[Any]:
    return [item.read() if isinstance(item, Elements) else item for item in (key if isinstance(key, tuple) else (key,))]


def formula_of(value: Any, dtype: ir.DType) -> Formula:
    """A tile, or a scalar that is to be stored as `dtype`."""
    return value.read() if isinstance(value, Elements) else Formula((), values.expr(value, dtype))


def product_of(value: Any) -> Product | None:
    return value.product if isinstance(value, Tile) else None


def result_of(formula: Formula) -> Any:
    """A tile or, if it has no axes, a scalar."""
    return Tile(formula) if formula.shape else Value(formula.element)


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
