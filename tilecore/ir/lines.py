"""What the operations along one axis of a tile are built from. A *line* is the elements that differ only on that axis.

A tile here may have extents that are known only at run time, as `x[:, 0:n]` has. Its loops then run to the end of its
buffer, under a condition.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import attrs

from tilecore.ir import build, elements
from tilecore.ir.dtypes import DType
from tilecore.ir.expr import Buffer, Const, Expr, Region, Scope, static
from tilecore.ir.layout import Layout
from tilecore.ir.stmt import Body, If, Stmt
from tilecore.ir.tiles import Composite, Parallel

__all__ = ["LineComposite", "Position", "bounds", "inside", "loop", "neutral", "replaced", "scratch", "when", "without"]

T = TypeVar("T")
Position = tuple[Expr, ...]


@attrs.frozen
class LineComposite(Composite):
    """Base of the composites whose best form on a GPU depends on the threads that run them.

    A target that has the pass `expand-operations` may name this class in `TargetKind.composites`.
    """


def replaced(items: Sequence[T], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def without(items: Sequence[T], axis: int) -> tuple[T, ...]:
    return (*items[:axis], *items[axis + 1 :])


def neutral(combiner: str, dtype: DType) -> Const:
    """What pads a line. Unlike a reduction's starting value, it leaves even NaN and minus zero as they are."""
    exact = {"add": -0.0, "min": math.nan, "max": math.nan} if dtype.is_float and dtype.bits >= 8 else {}
    return build.const(exact[combiner], dtype) if combiner in exact else build.identity(combiner, dtype)


def bounds(tile: Region) -> tuple[int, ...]:
    """The greatest shape that an on-chip tile can have."""
    rooms = (tile.buffer.dims[axis] - (static(tile.starts[axis]) or 0) for axis in tile.axes)
    lengths = zip(map(static, tile.shape), rooms, strict=True)
    return tuple(max(room if length is None else length, 0) for length, room in lengths)


def inside(tile: Region, position: Sequence[Expr]) -> Expr:
    """Whether a position within a tile's `bounds` lies in the tile."""
    return build.all_of(build.lt(at, n) for at, n in zip(position, tile.shape, strict=True) if static(n) is None)


def when(condition: Expr, body: Iterable[Stmt]) -> Body:
    return tuple(body) if condition is build.TRUE else (If(condition, tuple(body)),)


def loop(dims: Sequence[int], body: Callable[[Position], Iterable[Stmt]], layout: Layout | None = None) -> Parallel:
    """A parallel loop, whose body is built from its position."""
    shape = build.shape_of(dims)
    position = elements.counters(shape)
    return Parallel(position, shape, tuple(body(position)), layout)


def scratch(like: Region, suffix: str, dims: Sequence[int], scope: Scope, dtype: DType | None = None) -> Region:
    """All of a new buffer, which is named after a tile and by default has its type."""
    old = like.buffer
    return build.whole(Buffer(f"{old.name}_{suffix}", build.shape_of(dims), dtype or old.dtype, scope, loc=old.loc))
