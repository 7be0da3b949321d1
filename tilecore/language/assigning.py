"""Storing the value of a tile expression. All of it is read before anything is stored."""

from __future__ import annotations

from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, elements, visit
from tilecore.ir.formulas import Formula, broadcast_shape
from tilecore.language import overlaps, promotion, temporaries, values
from tilecore.language.builder import current
from tilecore.language.subscripts import Selection
from tilecore.language.tiles import Elements, Tile


def _emit(stmt: ir.Stmt) -> None:
    temporaries.require_collective(stmt, current().here)
    current().require_writable(*visit.walk(stmt))
    current().emit(stmt)


def multiply_into(tile: ir.Region, value: Any, clear: bool) -> bool:
    """If a value is a product that a GEMM can put straight into a tile, or add to it, emit that GEMM."""
    product, buffer = value.product if isinstance(value, Tile) else None, tile.buffer
    if product is None or buffer.scope is not ir.Scope.FRAGMENT or buffer in current().launch.combiners:
        return False
    if (build.shape_of(product.shape), product.dtype) != (tile.shape, buffer.dtype):
        return False
    _emit(product.into(tile, clear, temporaries.emitter(current().here)))
    return True


def store(buffer: ir.Buffer, places: Selection, value: Any) -> None:
    """Store a tile or a scalar, broadcast and converted, to some elements of a buffer."""
    formula = value.read() if isinstance(value, Elements) else Formula((), values.expr(value, buffer.dtype))
    if (1,) * (len(formula.shape) - len(places.shape)) + places.shape != broadcast_shape(formula.shape, places.shape):
        raise TileError(
            f"cannot store a tile of shape {formula.shape} to one of shape {places.shape} in `{buffer.name}`"
        )
    if buffer.scope is ir.Scope.LOCAL:
        raise TileError(f"`{buffer.name}` is each thread's own, so a block's tile cannot be stored to it")
    own, emit = ir.Load(buffer, places.indices), temporaries.emitter(current().here)

    def unaffected(part: Formula, harmless: ir.Load | None) -> ir.Expr:
        """The element, taken from a temporary if the stores could change it."""
        loads = (load for load in visit.loads([part.element]) if load is not harmless)
        is_exposed = any(overlaps.may_share_memory(load.buffer, buffer, current().launch.made) for load in loads)
        return Formula.reading(part.stored("held", emit)).element if is_exposed else part.element

    is_one_to_one = Formula(places.shape, own).reshaped(tuple(n for n in places.shape if n > 1)).region is not None
    element = unaffected(formula, own if is_one_to_one else None)
    indices = tuple(unaffected(Formula(places.shape, index), None) for index in places.indices)
    extents = build.shape_of(places.shape or (1,))
    counters = elements.counters(extents)
    *at, converted = (
        Formula(places.shape, part).at(counters) for part in (*indices, promotion.converted(element, buffer.dtype))
    )
    _emit(ir.Parallel(counters, extents, (ir.Store(buffer, tuple(at), converted),)))
