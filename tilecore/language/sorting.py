"""Sorting a tile along one axis, and taking the first few of that order."""

from __future__ import annotations

from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir.lines import without
from tilecore.language import arrays, lines
from tilecore.language.builder import emit
from tilecore.language.regions import show


def _indices(user: str, given: Any, source: ir.Region, result: ir.Region, axis: int) -> ir.Region | None:
    """Check the tiles of a sort, and return the one for its indices, if any."""
    if source.buffer.dtype == "handle":
        raise TileError(f"{user} cannot order the pointers in {show(source)}")
    lines.require_collective(user, source, result)
    if given is None:
        return None
    tile = arrays.on_chip_region(given, user)
    lines.require_collective(user, tile)
    lines.require_alike(user, result, tile)
    lines.require_indices(tile, source, axis)
    lines.require_apart(user, result, tile)
    return tile


def sort(tile: Any, dim: int = -1, descending: bool = False, indices: Any = None) -> None:
    """A stable sort along one axis, in place, with NaN greatest. `indices` gets each element's old position."""
    source = arrays.on_chip_region(tile, "T.sort")
    axis = lines.axis_of(source, dim)
    stmt = ir.Sort(source, axis, bool(descending), _indices("T.sort", indices, source, source, axis))
    if all(source.dims):
        emit(stmt)


def topk(src: Any, values: Any, indices: Any = None, dim: int = -1, largest: bool = True) -> None:
    """The greatest or least elements along one axis, as many as `values` has room for, in the order of `T.sort`."""
    source, result = arrays.on_chip_region(src, "T.topk"), arrays.on_chip_region(values, "T.topk")
    axis = lines.axis_of(source, dim)
    if len(result.dims) != len(source.dims) or without(result.dims, axis) != without(source.dims, axis):
        raise TileError(
            f"T.topk needs tiles that differ only along axis {axis}, unlike {show(source)} and {show(result)}"
        )
    if result.dims[axis] > source.dims[axis]:
        raise TileError(f"T.topk cannot fill {show(result)} from {show(source)}, which is shorter along axis {axis}")
    stmt = ir.TopK(source, result, _indices("T.topk", indices, source, result, axis), axis, bool(largest))
    if all(result.dims):
        emit(stmt)
