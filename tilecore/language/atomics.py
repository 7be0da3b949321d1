"""Atomic operations on elements and on tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, ops
from tilecore.language import arrays, assigning, copies, elementwise, loops, overlaps, regions, tiles, values
from tilecore.language.arrays import Element
from tilecore.language.builder import current, emit
from tilecore.language.regions import show
from tilecore.language.values import Value

_Order = Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"]
_ORDERS: dict[str | None, _Order] = {
    None: "relaxed",
    "relaxed": "relaxed",
    "consume": "acquire",
    "acquire": "acquire",
    "release": "release",
    "acq_rel": "acq_rel",
    "seq_cst": "seq_cst",
}


def _order(name: str | None) -> _Order:
    if name not in _ORDERS:
        raise TileError(f"memory_order is one of {', '.join(filter(None, _ORDERS))}, not {name!r}")
    return _ORDERS[name]


def _require_type(op: str, buffer: ir.Buffer) -> None:
    if op in ops.OPS and buffer.dtype.kind not in ops.OPS[op].kinds:
        raise TileError(f"`{buffer.name}` holds {buffer.dtype}, which this atomic operation does not take")


def _target(op: str, dst: Any) -> ir.Region:
    """The tile that an atomic operation updates."""
    _require_type(op, (tile := arrays.region(dst)).buffer)
    return tile


def _scatter(op: str, dst: Any, value: Any, order: _Order) -> None:
    """Combine a value, broadcast, into any elements. An element may be picked several times."""

    def write(place: ir.Load, element: ir.Expr) -> ir.Stmt:
        _require_type(op, place.buffer)
        if place.buffer.scope is ir.Scope.FRAGMENT:
            raise TileError(f"an atomic scatter updates a tensor or a shared tile, unlike `{place.buffer.name}`")
        return ir.Atomic(op, place.buffer, place.indices, values.expr(element, place.dtype), None, order)

    formula = tiles.formula_of(value, dst.dtype)
    if isinstance(dst, tiles.Expression):
        assigning.store(dst.places(), formula, write)
    else:
        assigning.store_to_slice(arrays.region(dst), formula, write)


def _atomic(op: str, dst: Any, value: Any, memory_order: str | None, return_prev: bool, bulk: bool = False) -> Any:
    if not return_prev and (isinstance(dst, tiles.Expression) or arrays.is_broadcast(value, dst)):
        return _scatter(op, dst, value, _order(memory_order))
    order, tile = _order(memory_order), _target(op, dst)
    buffer = tile.buffer
    is_corner = isinstance(value, Element) and bool(value.indices) and not isinstance(dst, Element)
    if values.is_scalar(value) and not is_corner:
        term = values.expr(value, buffer.dtype)
        if not (tile := regions.squeezed(tile)).shape:
            old = current().fresh("previous", buffer.dtype) if return_prev else None
            emit(ir.Atomic(op, buffer, tile.starts, term, old, order))
            return None if old is None else Value(old)
        if not return_prev:
            position, finish = loops.Parallel(*dst.shape).begin()
            _atomic(op, dst[position], value, memory_order, return_prev)
            return finish()
    if return_prev:
        raise TileError("`return_prev` needs a single element, not a tile")
    return elementwise.issue(attrs.evolve(copies.copy_statement(value, dst, disable_tma=not bulk), combine=op))


def atomic_add(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, use_tma: bool = False
) -> Any:
    """Add to an element, or to each element of a tile, indivisibly."""
    return _atomic("add", dst, value, memory_order, return_prev, use_tma)


def atomic_max(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Raise an element, or each element of a tile, to at least a value, indivisibly."""
    return _atomic("max", dst, value, memory_order, return_prev)


def atomic_min(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Lower an element, or each element of a tile, to at most a value, indivisibly."""
    return _atomic("min", dst, value, memory_order, return_prev)


def atomic_or(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Set bits of an element, or of each element of a tile, indivisibly."""
    return _atomic("bit_or", dst, value, memory_order, return_prev)


def atomic_and(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Clear the bits that a value lacks, in an element or in each element of a tile, indivisibly."""
    return _atomic("bit_and", dst, value, memory_order, return_prev)


def atomic_xor(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Flip bits of an element, or of each element of a tile, indivisibly."""
    return _atomic("bit_xor", dst, value, memory_order, return_prev)


def _swap(dst: Any, value: Any, expected: Sequence[Any], memory_order: str | None) -> Any:
    """Replace an element, and return its old value, or each element of a tile. `expected` has one item or none."""
    if isinstance(dst, tiles.Expression):
        raise TileError(f"this replaces the elements of a buffer or a plain slice, but got {dst}; loop over them")
    order, tile = _order(memory_order), arrays.region(dst)
    buffer, operands = tile.buffer, (value, *expected)
    if buffer.dtype.bits < 8:
        raise TileError(f"`{buffer.name}` holds {buffer.dtype}, which this atomic operation does not take")
    if not regions.squeezed(tile).shape and all(map(values.is_scalar, operands)):
        new, *compared = (values.expr(operand, buffer.dtype) for operand in operands)
        fields = buffer, tile.starts, new, (old := current().fresh("previous", buffer.dtype)), order
        if compared:
            emit(ir.CompareAndSwap("compare_and_swap", *fields, expected=compared[0]))
        else:
            emit(ir.Atomic("exchange", *fields))
        return Value(old)
    for operand in operands:
        if not values.is_scalar(operand) and (given := arrays.region(operand)).shape != tile.shape:
            raise TileError(f"this needs scalars or tiles of one shape, unlike {show(tile)} and {show(given)}")
        if not values.is_scalar(operand) and overlaps.may_overlap(given, tile, current().launch.made):
            raise TileError(f"this may overwrite {show(given)} while reading it; copy that to another tile first")
    position, finish = loops.Parallel(*dst.shape).begin()
    value, *expected = (operand if values.is_scalar(operand) else operand[position] for operand in operands)
    _swap(dst[position], value, expected, memory_order)
    return finish()


def atomic_exchange(dst: Any, value: Any, memory_order: str | None = None) -> Any:
    """Replace an element indivisibly, and return its old value. For a tile, replace each, and return nothing."""
    return _swap(dst, value, (), memory_order)


def atomic_cas(dst: Any, expected: Any, value: Any, memory_order: str | None = None) -> Any:
    """As `atomic_exchange`, but an element is replaced only if it has the bits of `expected`."""
    return _swap(dst, value, (expected,), memory_order)


def _run(tile: ir.Region, count: int) -> ir.Region:
    """`count` consecutive elements along the last axis, from the start of a tile."""
    if not tile.starts:
        raise TileError(f"`{tile.buffer.name}` is one element, and this needs {count}")
    return ir.Region(tile.buffer, tile.starts, (len(tile.starts) - 1,), (build.const(count),))


def _atomic_vector(count: int) -> Callable[[Element, Element], None]:
    def function(dst: Element, value: Element) -> None:
        """Add consecutive elements, which start at `value`, to those that start at `dst`."""
        source, target = arrays.region(value), _target("add", dst)
        elementwise.issue_per_thread(ir.Copy(_run(source, count), _run(target, count), combine="add"))

    return function


atomic_addx2, atomic_addx4 = _atomic_vector(2), _atomic_vector(4)


def atomic_load(src: Element, memory_order: str = "seq_cst") -> Any:
    """Read an element that other threads update."""
    return _atomic("add", src, -0.0 if arrays.region(src).buffer.dtype.is_float else 0, memory_order, return_prev=True)


def atomic_store(dst: Element, src: Any, memory_order: str = "seq_cst") -> None:
    """Write an element that other threads read or update."""
    _atomic("exchange", dst, Value(values.expr(src)), memory_order, return_prev=False)
