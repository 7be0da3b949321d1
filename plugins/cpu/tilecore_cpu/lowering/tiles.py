"""Small pieces from which tile operations are rebuilt as loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilecore.ir import Buffer, DType, Parallel, Region, Scope, Stmt, build, elements, static


def tile_like(like: Region, suffix: str, dtype: DType, shape: Sequence[int] | None = None) -> Region:
    """A new shared tile, named after another, and by default of its shape."""
    extents = like.shape if shape is None else build.shape_of(shape)
    return build.whole(Buffer(f"{like.buffer.name}_{suffix}", extents, dtype, Scope.SHARED, loc=like.buffer.loc))


def loop_over(shape: Sequence[build.Value], body: Callable[..., Stmt | tuple[Stmt, ...]]) -> Parallel:
    """A parallel loop whose body is built from its variables."""
    extents = build.shape_of(shape)
    position = elements.counters(extents)
    code = body(*position)
    return Parallel(position, extents, (code,) if isinstance(code, Stmt) else code)


def step_of(tile: Region, axis: int) -> int:
    """How many elements apart a tile's neighbours along an axis lie, or zero if that is not constant."""
    return static(build.strides_of(tile.buffer)[tile.axes[axis]]) or 0
