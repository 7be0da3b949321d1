"""Buffers as programs see them: whole, sliced, or one element at a time."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, elements, visit
from tilecore.language import assigning, elementwise, regions, subscripts, tiles, values
from tilecore.language import builder as tracer
from tilecore.language.subscripts import Selection
from tilecore.language.values import Value


class _Place(tiles.Elements):
    """What a buffer and a slice have in common: they are operands of tile expressions, and can be updated."""

    def _compared(self, operate: Callable[[Any, Any], Any], other: object) -> Any:
        if not tracer.active():
            return NotImplemented
        return (
            tiles.Comparison(operate, self, other) if isinstance(other, _Place) else super()._compared(operate, other)
        )

    @property
    def extents(self) -> Sequence[ir.Expr]:
        return region(self).shape

    def at(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        return elements.load(region(self), indices)

    def select(self, items: list[Any]) -> Selection:
        tile = region(self)
        if (scope := tile.buffer.scope) is ir.Scope.LOCAL:
            raise TileError(f"{self} is each thread's own, so it is no operand of a block's tile expression; index it")
        if scope is not ir.Scope.GLOBAL:
            return super().select(items)
        parts = [k for k, along in enumerate(tile.axes) if tile.shape[k] is not tile.buffer.shape[along]]
        subscripts.require_within_slice(self, items, tile.shape, parts)
        return subscripts.select(self, tile.shape, items)

    def update(self, operate: Callable[[Any, Any], Any], other: Any) -> None:
        def combined(place: ir.Load, element: ir.Expr) -> ir.Stmt:
            operand = Value(element) if isinstance(other, tiles.Elements) else other
            return assigning.overwrite(place, operate(Value(place), operand).expr)

        tile = region(self)
        if _varies_in_length(tile):
            other = other.named("operand") if isinstance(other, Value) else other
            assigning.store_to_slice(tile, tiles.formula_of(other, tile.buffer.dtype), combined)
        elif operate is not operator.add or not assigning.multiply_into(tile, tiles.product_of(other), clear=False):
            _assign(self, operate(self, other))
        self.updated = tracer.current().epoch


def _varies_in_length(tile: ir.Region) -> bool:
    return any(ir.static(tracer.current().equalities.length(extent)) is None for extent in tile.shape)


def _is_of_tiles(key: Any) -> bool:
    """Whether a subscript has a `None`, a step or a tile in it, and so names no slice."""
    return any(
        item is None
        or (isinstance(item, slice) and item.step is not None and values.integer(item.step, "a slice's step") != 1)
        or (isinstance(item, values.Several) and isinstance(item, tiles.Elements))
        for item in (key if isinstance(key, tuple) else (key,))
    )


class VectorIndex(values.Several, abc.ABC):
    """An index that picks several elements. It makes the access itself, given the whole subscript."""

    @abc.abstractmethod
    def load(self, array: Array, key: tuple[Any, ...]) -> Any: ...

    @abc.abstractmethod
    def store(self, array: Array, key: tuple[Any, ...], value: Any) -> None: ...


def _vector_index(key: tuple[Any, ...]) -> VectorIndex | None:
    return next((item for item in key if isinstance(item, values.Several) and isinstance(item, VectorIndex)), None)


class Array(_Place):
    """A buffer of any scope. Indexing it reads an element, and slicing it names a tile."""

    #: Whether a tile expression made it, or `T.zeros` or `T.full`.
    follows_numpy = False

    def __init__(self, buffer: ir.Buffer, is_local: bool = True) -> None:
        self._buffer = buffer
        self._launch = tracer.current().open_launch if is_local else None

    @property
    def is_local(self) -> bool:
        """Whether it belongs to one launch."""
        return self._launch is not None

    @property
    def is_live(self) -> bool:
        return self._launch is None or self._launch is tracer.current().open_launch

    @property
    def buffer(self) -> ir.Buffer:
        if not self.is_live:
            raise TileError(f"`{self.name}` belongs to a T.Kernel block that has ended; pass data on in a tensor")
        return self._buffer

    @property
    def name(self) -> str:
        return self._buffer.name

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(values.plain, self._buffer.shape))

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(map(values.plain, build.strides_of(self._buffer)))

    @property
    def dtype(self) -> values.dtype:
        return values.dtype(self._buffer.dtype)

    @property
    def data(self) -> Value:
        """The address of the first element."""
        return Value(ir.Address(self.buffer, (build.ZERO,) * len(self._buffer.shape)))

    def access_ptr(self, access_mask: Any = "r", *, offset: Any = 0, extent: Any = None) -> Value:
        """`T.access_ptr`, as a method."""
        return Value(regions.address(region(self), offset))

    def scope(self) -> str:
        return "local.fragment" if self._buffer.scope is ir.Scope.FRAGMENT else self._buffer.scope.value

    def __repr__(self) -> str:
        return f"the buffer `{self.name}`"

    def __getitem__(self, key: Any) -> Any:
        if vector := _vector_index(items := key if isinstance(key, tuple) else (key,)):
            return vector.load(self, items)
        if _is_of_tiles(key):
            return self.pick(key)
        if self.follows_numpy and len(items) < len(self.shape) and not any(item is ... for item in items):
            key = (*items, ...)
        starts, lengths = _resolve(self.name, self.buffer.shape, key)
        return Slice(self, starts, lengths) if lengths else Element(self, starts)

    def __setitem__(self, key: Any, value: Any) -> None:
        if vector := _vector_index(items := key if isinstance(key, tuple) else (key,)):
            vector.store(self, items, value)
        elif _is_of_tiles(key):
            self.assign(key, value)
        else:
            _assign(self[key], value)


class Slice(_Place):
    """A tile of a buffer. `lengths` gives the extent along each axis that was sliced."""

    def __init__(self, array: Array, starts: Sequence[ir.Expr], lengths: dict[int, ir.Expr]) -> None:
        self.array = array
        self._starts = [Value(start) for start in starts]
        self._lengths = {axis: Value(length) for axis, length in lengths.items()}

    @property
    def region(self) -> ir.Region:
        starts = tuple(start.expr for start in self._starts)
        shape = tuple(length.expr for length in self._lengths.values())
        return ir.Region(self.array.buffer, starts, tuple(self._lengths), shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(values.plain, self.region.shape))

    @property
    def dtype(self) -> values.dtype:
        return self.array.dtype

    def __repr__(self) -> str:
        return f"a slice of `{self.array.name}`"

    def __getitem__(self, key: Any) -> Any:
        if _is_of_tiles(key):
            return self.pick(key)
        region = self.region
        position, lengths = _resolve(self.array.name, region.shape, key)
        starts = build.element(region, position)
        for axis in range(len(position)):
            if _ends_with_its_tensor(region, axis):
                continue
            room = regions.difference(region.shape[axis], position[axis])
            if axis in lengths:
                lengths[axis] = _cut_short(lengths[axis], room, region.buffer)
            elif (left := ir.static(room)) is not None and (left <= 0 or (ir.static(position[axis]) or 0) < 0):
                raise TileError(f"this index is outside {self}, on axis {axis}")
        kept = {region.axes[axis]: length for axis, length in lengths.items()}
        return Slice(self.array, starts, kept) if kept else Element(self.array, starts)

    def __setitem__(self, key: Any, value: Any) -> None:
        if _is_of_tiles(key):
            self.assign(key, value)
        else:
            _assign(self[key], value)


def _ends_with_its_tensor(tile: ir.Region, axis: int) -> bool:
    """Whether a tensor's own bound guards the end of one of a tile's axes."""
    along = tile.axes[axis]
    rest = regions.difference(tile.buffer.shape[along], tile.starts[along])
    return tile.buffer.scope is ir.Scope.GLOBAL and rest is tile.shape[axis]


def _cut_short(length: ir.Expr, room: ir.Expr, buffer: ir.Buffer) -> ir.Expr:
    """The length of a slice of a slice, which ends with the outer one. An on-chip tile keeps a constant length."""
    if tracer.current().bounds.range(regions.difference(length, room))[1] <= 0:
        return length
    shorter = build.maximum(build.minimum(length, room), 0)
    return shorter if buffer.scope is ir.Scope.GLOBAL or ir.static(shorter) is not None else length


class Element(Value):
    """The value read from an element. It remembers the place, which copies, atomics and `T.Ref` go by."""

    def __init__(self, array: Array, indices: Sequence[ir.Expr]) -> None:
        buffer = array.buffer
        super().__init__(ir.Load(buffer, tuple(indices)))
        self.array = array
        self.is_named = False
        self._indices = [Value(index) for index in indices]
        tracer.current().count_operation()
        launch = tracer.current().open_launch
        if launch and buffer in launch.reducers:
            self._made = None  # it only marks an update, and reads nothing

    @property
    def indices(self) -> tuple[ir.Expr, ...]:
        return tuple(index.expr for index in self._indices)

    def named(self, name: str) -> Element:
        """The same place, with the value held in a variable."""
        result = Element(self.array, self.indices)
        held = self.expr
        result._expr = held if isinstance(held, ir.Var) else tracer.current().let(held, name)
        result._made, result.is_named = None, True
        return result

    def store(self, value: Any) -> None:
        buffer, indices = self.array.buffer, self.indices
        combiner = tracer.current().launch.reducers.get(buffer)
        if combiner and (term := _contribution(values.expr(value), ir.Load(buffer, indices), combiner)) is not None:
            tracer.emit(ir.Atomic(combiner, buffer, indices, build.cast(term, buffer.dtype)))
        else:
            tracer.emit(ir.Store(buffer, indices, values.expr(value, buffer.dtype)))

    def __getitem__(self, key: Any) -> Element:
        """A variable may be written as an array of one element."""
        if self._indices or self.is_named or values.integer(key, "a variable's index") != 0:
            raise TileError("a scalar cannot be indexed")
        return Element(self.array, ())

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].store(value)


class Variable(Element):
    """A place that a name stands for: reading the name loads from it, and assigning to the name stores."""

    def __init__(self, array: Array, indices: Sequence[ir.Expr]) -> None:
        super().__init__(array, indices)
        self.epoch = tracer.current().epoch  # tells the statement that made it from those that only come upon it

    @property
    def expr(self) -> ir.Expr:
        return ir.Load(self.array.buffer, self.indices)

    def read(self) -> Element:
        return Element(self.array, self.indices)


def _assign(place: Any, value: Any) -> None:
    if isinstance(place, Element):
        place.store(value)
    elif isinstance(value, _Place) and value.updated == tracer.current().epoch and region(value) == region(place):
        return
    elif isinstance(value, tiles.Expression) or (isinstance(value, _Place) and _broadcasts(value, place)):
        _assign_tile(place, value)
    elif isinstance(value, tuple) and place.shape == (len(value),):
        for lane, each in enumerate(value):
            place[lane] = each
    elif isinstance(value, Array | Slice):
        elementwise.issue(ir.Copy(*regions.paired(region(value), region(place))))
    else:
        elementwise.fill(region(place), values.expr(value, place.dtype))


def _broadcasts(value: _Place, place: _Place) -> bool:
    """Whether assigning one buffer to another follows NumPy's rule, and not that of `T.copy`."""
    source, target = region(value), region(place)
    is_new = any(getattr(each, "array", each).follows_numpy for each in (value, place))  # type: ignore[union-attr]
    return (is_new and source.is_static) or len(source.shape) < len(regions.squeezed(target).shape)


def is_broadcast(value: Any, place: Any) -> bool:
    """Whether the value of a tile expression has another shape than the buffer or the slice that it is meant for."""
    is_computed = isinstance(value, tiles.Expression) or getattr(getattr(value, "array", value), "follows_numpy", False)
    if not is_computed or not isinstance(value, tiles.Elements) or not isinstance(place, _Place):
        return False
    return [n for n in value.extents if n is not build.ONE] != [n for n in place.extents if n is not build.ONE]


def _assign_tile(place: _Place, value: tiles.Elements) -> None:
    target = region(place)
    if assigning.multiply_into(target, tiles.product_of(value), clear=True):
        return
    if _varies_in_length(target):
        assigning.store_to_slice(target, value.read())
    else:
        place.assign(..., value)


def named_tile(tile: tiles.Tile, name: str) -> tiles.Elements:
    """What a name for the value of a tile expression stands for: as a rule, a new fragment."""
    if tile.named is None and not tile.is_index_arithmetic and not isinstance(tile, tiles.Comparison):
        tile.named = fragment = Array(tile.housed())
        tracer.current().give_name(fragment.buffer, name)
        fragment.follows_numpy = True
    return tile if tile.named is None else tile.named


def _contribution(update: ir.Expr, old: ir.Load, combiner: str) -> ir.Expr | None:
    """What `r[i] = combine(r[i], term)` adds to a reducer; None if the new value ignores the old one."""

    def uses(expr: ir.Expr) -> bool:
        return any(load.buffer is old.buffer for load in visit.loads([expr]))

    def strip(expr: ir.Expr) -> ir.Expr:
        match expr:
            case _ if expr is old:
                return build.identity(combiner, expr.dtype)
            case ir.Op("cast", (inner,), dtype):
                return build.cast(strip(inner), dtype)
            case ir.Op("sub", (a, b)) if combiner == "add" and not uses(b):
                return build.sub(strip(a), b)
            case ir.Op("select", (test, a, b)) if not uses(test):
                return build.select(test, strip(a), strip(b))
            case ir.Op(name, (a, b)) if name == combiner and uses(a) != uses(b):
                rest, term = (strip(a), b) if uses(a) else (strip(b), a)
                return term if rest is build.identity(combiner, rest.dtype) else build.op(name, rest, term)
        raise TileError(f"until T.finalize_reducer, `{old.buffer.name}` can only be updated by its own '{combiner}'")

    return strip(update) if uses(update) else None


def _resolve(name: str, shape: Sequence[ir.Expr], key: Any) -> tuple[list[ir.Expr], dict[int, ir.Expr]]:
    """Where a subscript starts, and its length along each axis that it slices."""
    items = list(key) if isinstance(key, tuple | list) else [key]
    gaps = [axis for axis, item in enumerate(items) if item is Ellipsis]
    if gaps or any(isinstance(item, slice) for item in items):
        at = gaps[0] if gaps else len(items)
        items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + len(gaps))
    if len(items) != len(shape):
        hint = "; write `:` for an axis that is taken whole" if len(items) < len(shape) else ""
        raise TileError(f"`{name}` has {len(shape)} axes, but is indexed by {len(items)}{hint}")
    starts, lengths = [], {}
    for axis, (item, extent) in enumerate(zip(items, shape, strict=True)):
        if not isinstance(item, slice):
            starts.append(subscripts.position(item, extent))
            continue
        if item.step is not None and values.integer(item.step, "a slice's step") != 1:
            raise TileError(f"a slice of `{name}` in a list of indices cannot have a step")
        start = build.ZERO if item.start is None else subscripts.position(item.start, extent)
        lengths[axis] = regions.difference(
            extent if item.stop is None else subscripts.position(item.stop, extent), start
        )
        if (ir.static(lengths[axis]) or 0) < 0:
            raise TileError(f"the slice of `{name}` ends before it starts, on axis {axis}")
        starts.append(start)
    return starts, lengths


def region(given: Any) -> ir.Region:
    """The tile that a buffer, a slice or an element stands for."""
    if isinstance(given, Array):
        return build.whole(given.buffer)
    if isinstance(given, Element):
        return build.point(given.array.buffer, given.indices)
    if isinstance(given, tiles.Expression):
        return given.on_chip()
    if not isinstance(given, Slice):
        raise TileError(f"expected a buffer or a part of one, but got {values.describe(given)}")
    tile = given.region
    if tile.buffer.scope is not ir.Scope.GLOBAL:
        _require_inside(tile, given)
    return tile


def _require_inside(tile: ir.Region, given: Slice) -> None:
    for axis, length in zip(tile.axes, tile.shape, strict=True):
        end = (ir.static(tile.starts[axis]) or 0) + (ir.static(length) or 0)
        if end > tile.buffer.dims[axis]:
            raise TileError(f"{given} reaches {end} on axis {axis}, whose extent is {tile.buffer.dims[axis]}")


def on_chip_region(given: Any, user: str) -> ir.Region:
    """`region`, for an operation called `user` that needs an on-chip tile of constant shape."""
    tile = region(given)
    if tile.buffer.scope is ir.Scope.GLOBAL:
        raise TileError(f"{user} works on shared tiles and fragments; copy `{tile.buffer.name}` to one first")
    if not tile.is_static:
        tile = attrs.evolve(tile, shape=tuple(map(tracer.current().equalities.length, tile.shape)))
        _require_inside(tile, given)
    if not tile.is_static:
        raise TileError(
            f"{user} needs tiles whose shape is known when the kernel is compiled, unlike {regions.show(tile)}"
        )
    return tile
