"""NumPy's subscripts on tiles: slices, `None`, and tiles of indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build
from tilecore.ir.formulas import Formula, Shape, broadcast_shape
from tilecore.language import regions, values
from tilecore.language.builder import current
from tilecore.language.values import Value


class Selection(NamedTuple):
    """What a subscript picks: for each element of a formula of this shape, its index along each axis of the whole."""

    shape: Shape
    indices: tuple[ir.Expr, ...]


def position(given: Any, extent: ir.Expr) -> ir.Expr:
    """An index along an axis. Only a negative number that the program writes counts from the end."""
    index = values.index(given)
    if (ir.static(index) or 0) < 0 and (not isinstance(given, Value) or given.is_literal):
        return build.add(extent, index)
    return values.offset(given) if extent.dtype.bits == 64 else index


def constant_length(length: ir.Expr, what: object) -> int:
    known = ir.static(current().equalities.length(length))
    if known is None or known < 1:
        raise TileError(
            f"a tile's extents are positive and known when the kernel is compiled, but {what} has `{length}`"
        )
    return known


def select(name: object, extents: Sequence[ir.Expr], key: Sequence[Any]) -> Selection:
    """Tiles of indices come as formulas. They broadcast together, and their axes stand where NumPy puts them."""
    items = _completed(name, len(extents), list(key))
    tiles = [item for item in items if isinstance(item, Formula)]
    if (common := broadcast_shape(*(tile.shape for tile in tiles))) is None:
        raise TileError(f"indices of shapes {' and '.join(str(tile.shape) for tile in tiles)} do not broadcast")
    picked = [k for k, item in enumerate(items) if item is not None and not isinstance(item, slice)]
    first = picked[0] if picked and picked[-1] - picked[0] < len(picked) else 0
    bounds = dict(zip((k for k, item in enumerate(items) if item is not None), extents, strict=True))
    spans = {k: _span(item, bounds[k], name, k) for k, item in enumerate(items) if isinstance(item, slice)}
    kept = [k for k in range(len(items)) if k not in picked]
    lengths = [spans[k][1] if k in spans else 1 for k in kept]
    shape = (*lengths[:first], *common, *lengths[first:])
    at = Formula.position(shape)
    own = dict(zip(kept, (*at[:first], *at[first + len(common) :]), strict=True))

    def index(k: int) -> ir.Expr:
        if k in spans:
            return build.add(spans[k][0], build.mul(own[k], spans[k][2]))
        if not isinstance(item := items[k], Formula):
            return position(item, bounds[k])
        if not item.dtype.is_integer:
            raise TileError(f"a tile of indices holds integers, unlike this one of {item.dtype}; use T.if_then_else")
        return position(Value(item.at(at[first : first + len(common)])), bounds[k])

    return Selection(shape, tuple(map(index, bounds)))


def require_inside(picked: Selection, extents: Sequence[ir.Expr], what: object) -> None:
    """Refuse a subscript whose first or last element is known to lie outside its tile."""
    for corner in ([0] * len(picked.shape), [extent - 1 for extent in picked.shape]):
        for axis, (index, extent) in enumerate(zip(picked.indices, map(ir.static, extents), strict=True)):
            at = ir.static(Formula(picked.shape, index).at(build.shape_of(corner)))
            if at is not None and extent is not None and not 0 <= at < extent:
                raise TileError(f"this subscript reaches {at} on axis {axis} of {what}, whose extent is {extent}")


def require_within_slice(name: object, key: Sequence[Any], extents: Sequence[ir.Expr], axes: Sequence[int]) -> None:
    """Refuse a subscript that may leave a tensor's slice along these axes, where nothing would mask it."""
    items = [item for item in _completed(name, len(extents), list(key)) if item is not None]
    for axis in axes:
        item, ends = items[axis], []
        if isinstance(item, slice) and (item.start is not None or item.stop is not None):
            start, length, step = _span(item, extents[axis], name, axis)
            ends = [start, build.add(start, (length - 1) * step)]
        elif isinstance(item, int) and ir.static(extents[axis]) is not None:
            ends = [position(item, extents[axis])]
        margins = [margin for end in ends for margin in (end, build.sub(regions.difference(extents[axis], end), 1))]
        if any(current().bounds.range(margin)[0] < 0 for margin in margins):
            raise TileError(f"this subscript may leave {name} on axis {axis}; apply it to the tensor itself")


def _completed(name: object, rank: int, items: list[Any]) -> list[Any]:
    """The subscript with a whole slice for each axis that it leaves out."""
    gaps = [k for k, item in enumerate(items) if item is Ellipsis]
    given = sum(item is not None and item is not Ellipsis for item in items)
    if given > rank or len(gaps) > 1:
        raise TileError(f"{name} has {rank} axes, but is indexed by {given + len(gaps)}")
    at = gaps[0] if gaps else len(items)
    return [*items[:at], *[slice(None)] * (rank - given), *items[at + 1 :]]


def _span(item: slice, extent: ir.Expr, name: object, axis: int) -> tuple[ir.Expr, int, int]:
    """A slice's start, length and step."""
    step = 1 if item.step is None else values.integer(item.step, "a slice's step")
    if step == 0:
        raise TileError("a slice's step cannot be zero")
    ends = (build.ZERO, extent) if step > 0 else (build.sub(extent, 1), build.const(-1))
    start, stop = (
        end if x is None else position(x, extent) for x, end in zip((item.start, item.stop), ends, strict=True)
    )
    distance = regions.difference(*((stop, start) if step > 0 else (start, stop)))
    return start, -(-constant_length(distance, f"axis {axis} of {name}") // abs(step)), step
