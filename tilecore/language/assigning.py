"""Storing the value of a tile expression. All of it is read before anything is stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, elements, visit
from tilecore.ir.formulas import Formula, broadcast_shape
from tilecore.language import overlaps, promotion, temporaries
from tilecore.language.builder import current
from tilecore.language.products import Product

#: Makes the statement that writes a value to an element.
Write = Callable[[ir.Load, ir.Expr], ir.Stmt]


def _emit(stmt: ir.Stmt) -> None:
    temporaries.require_collective(stmt, current().here)
    current().require_writable(*visit.walk(stmt))
    current().emit(stmt)


def overwrite(place: ir.Load, value: ir.Expr) -> ir.Stmt:
    return ir.Store(place.buffer, place.indices, promotion.converted(value, place.dtype))


def require_fit(value: Formula, shape: tuple[int, ...], where: str = "") -> None:
    if (1,) * (len(value.shape) - len(shape)) + shape != broadcast_shape(value.shape, shape):
        raise TileError(f"cannot store a tile of shape {value.shape} to one of shape {shape}{where}")


def multiply_into(tile: ir.Region, product: Product | None, clear: bool) -> bool:
    """If a GEMM can put a product straight into a tile, or add to it, emit that GEMM."""
    buffer = tile.buffer
    if product is None or buffer.scope is not ir.Scope.FRAGMENT or buffer in current().launch.combiners:
        return False
    if (build.shape_of(product.shape), product.dtype) != (tile.shape, buffer.dtype):
        return False
    _emit(product.into(tile, clear, temporaries.emitter(current().here)))
    return True


def store(places: Formula, value: Formula, write: Write = overwrite, extents: Sequence[ir.Expr] = ()) -> None:
    """Write a value, broadcast, to the elements that `places` loads. `extents`, if given, are the loop's."""
    own = places.element
    assert isinstance(own, ir.Load)
    buffer, emit = own.buffer, temporaries.emitter(current().here)
    require_fit(value, places.shape, f" in `{buffer.name}`")
    if buffer.scope is ir.Scope.LOCAL:
        raise TileError(f"`{buffer.name}` is each thread's own, so a block's tile cannot be stored to it")

    def unaffected(part: Formula, harmless: ir.Load | None) -> ir.Expr:
        """The element, taken from a temporary if the stores could change it."""
        loads = (load for load in visit.loads([part.element]) if load is not harmless)
        is_exposed = any(overlaps.may_share_memory(load.buffer, buffer, current().launch.made) for load in loads)
        return Formula.reading(part.stored("held", emit)).element if is_exposed else part.element

    is_one_to_one = places.reshaped(tuple(n for n in places.shape if n > 1)).region is not None
    element = unaffected(value, own if is_one_to_one else None)
    indices = tuple(unaffected(Formula(places.shape, index), None) for index in own.indices)
    counters = elements.counters(extents := tuple(extents) or build.shape_of(places.shape or (1,)))
    *at, element = (Formula(places.shape, part).at(counters) for part in (*indices, element))
    _emit(ir.Parallel(counters, extents, (write(ir.Load(buffer, tuple(at)), element),)))


def store_to_slice(tile: ir.Region, value: Formula, write: Write = overwrite) -> None:
    """As `store`. Along an axis of run-time length, the shorter of the slice and the value decides what is written."""
    lengths = [current().equalities.length(extent) for extent in tile.shape]
    given = ((1,) * len(lengths) + value.shape)[-len(lengths) :]
    shape = tuple(ir.static(length) or max(n, 2) for length, n in zip(lengths, given, strict=True))
    places = Formula.of(shape, lambda position: elements.load(tile, position))
    extents = [length if n == 1 else build.const(m) for length, n, m in zip(lengths, given, shape, strict=True)]
    cut = {axis: length for axis, length in enumerate(lengths) if extents[axis] is not length}
    limits = {tile.axes[axis]: build.add(tile.starts[tile.axes[axis]], length) for axis, length in cut.items()}

    def guarded(place: ir.Load, element: ir.Expr) -> ir.Stmt:
        inside = build.all_of(build.lt(place.indices[axis], limit) for axis, limit in limits.items())
        return ir.If(inside, (write(place, element),))

    is_held_by_threads = any(load.buffer.scope is ir.Scope.FRAGMENT for load in visit.loads([value.element]))
    if is_held_by_threads and None in map(ir.static, extents):  # no layout of a fragment suits a loop of unknown length
        value = Formula.reading(value.stored("spread", temporaries.emitter(current().here), ir.Scope.SHARED))
    store(places, value, guarded if cut else write, extents)
