"""Checks the operands of the operations along one axis of a tile."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import attrs

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, lines
from tilecore.language import arrays, elementwise, overlaps, values
from tilecore.language.builder import current
from tilecore.language.regions import keeping, show, squeezed


def operand(given: Any, user: str) -> ir.Region:
    """An on-chip tile, for an operation called `user` that takes extents which are known only at run time."""
    tile = arrays.region(given)
    if tile.buffer.scope is not ir.Scope.GLOBAL and not tile.is_static:
        lengths = tuple(map(current().equalities.length, tile.shape))
        if None in map(ir.static, lengths):
            return attrs.evolve(tile, shape=lengths)
    return arrays.on_chip_region(given, user)


def axis_of(tile: ir.Region, dim: Any) -> int:
    """The position among a tile's axes that `dim` names."""
    axis, rank = values.integer(dim, "`dim`"), len(tile.shape)
    if not -rank <= axis < rank:
        raise TileError(f"`dim` is {axis}, but {show(tile)} has {rank} axes")
    return axis % rank


def reducing(src: ir.Region, dst: ir.Region, dim: Any) -> tuple[ir.Region, ir.Region, int]:
    """The two tiles of a reduction, without the other axes of extent 1, and its axis among those that are left."""
    axis = axis_of(src, dim)
    kept = [k for k, extent in enumerate(src.shape) if k == axis or ir.static(extent) != 1]
    if not same_shape([src.shape[k] for k in kept if k != axis], squeezed(dst).shape):
        raise TileError(f"reducing {show(src)} along axis {axis} does not give {show(dst)}")
    return keeping(src, kept), squeezed(dst), kept.index(axis)


def same_shape(first: Sequence[ir.Expr], second: Sequence[ir.Expr]) -> bool:
    return [build.widen(extent) for extent in first] == [build.widen(extent) for extent in second]


def require_alike(user: str, first: ir.Region, *others: ir.Region) -> None:
    for other in others:
        if not same_shape(first.shape, other.shape):
            raise TileError(f"{user} needs tiles of one shape, unlike {show(first)} and {show(other)}")


def require_collective(user: str, *tiles: ir.Region) -> None:
    if elementwise.is_per_thread(*tiles):
        raise TileError(f"{user} is done by a block's threads together, on shared tiles or fragments")


def require_apart(user: str, *results: ir.Region) -> None:
    for first, second in itertools.combinations(results, 2):
        if overlaps.may_overlap(first, second, current().launch.made):
            raise TileError(f"{user} writes both {show(first)} and {show(second)}, which may overlap")


def require_indices(tile: ir.Region, source: ir.Region, axis: int) -> None:
    """Refuse a tile that cannot hold every index along an axis of another."""
    dtype, last = tile.buffer.dtype, lines.bounds(source)[axis] - 1
    if not dtype.is_integer or dtype.limits[1] < last:
        raise TileError(f"{show(tile)} holds {dtype}, but needs integers up to {last} to index {show(source)}")
