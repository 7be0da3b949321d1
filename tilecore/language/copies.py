"""Copies, fills, and the copies that rearrange: `transpose` and `im2col`."""

from __future__ import annotations

from typing import Any

import attrs

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir.formulas import Formula
from tilecore.language import arrays, assigning, elementwise, layouts, overlaps, regions, values
from tilecore.language.arrays import Array, Element
from tilecore.language.builder import current
from tilecore.language.regions import ShortSliceWarning as ShortSliceWarning
from tilecore.language.regions import show, squeezed
from tilecore.language.tiles import Expression, formula_of


def paired(src: Any, dst: Any) -> tuple[ir.Region, ir.Region]:
    """The tiles that `T.copy(src, dst)` reads and writes, with as many axes as each other."""
    source, target = arrays.region(src), arrays.region(dst)
    if isinstance(src, Array) and isinstance(dst, Array) and squeezed(source).shape != squeezed(target).shape:
        raise TileError(f"cannot copy {show(source)} to {show(target)}: whole buffers need equal shapes")
    if isinstance(src, Expression) and target.is_static and arrays.is_broadcast(src, dst):
        raise TileError(f"cannot copy {src} to {show(target)}; assign it to the slice, which broadcasts")
    if isinstance(src, Element):
        source = regions.from_origin(source, target)
    elif isinstance(dst, Element):
        target = regions.from_origin(target, source)
    return regions.paired(source, target)


def copy_statement(
    src: Any, dst: Any, coalesced_width: Any = None, disable_tma: bool = False, loop_layout: Any = None
) -> ir.Copy:
    """What `T.copy` means for these operands."""
    source, target = paired(src, dst)
    layout = layouts.pinned(loop_layout, getattr(loop_layout, "shape", ()))
    if layout is not None:
        if not target.is_static or tuple(n for n in layout.shape if n > 1) != tuple(n for n in target.dims if n > 1):
            raise TileError(f"the T.Fragment has shape {layout.shape}, but it is applied to {show(target)}")
        kept = [k for k, extent in enumerate(layout.padded) if extent > 1]
        shape, padded = (tuple(dims[k] for k in kept) for dims in (layout.shape, layout.padded))
        layout = attrs.evolve(layout, shape=shape, padded=padded) if shape == target.dims else None
    width = None if coalesced_width is None else values.integer(coalesced_width, "coalesced_width")
    return ir.Copy(source, target, bulk=not disable_tma, layout=layout, width=width)


def copy(
    src: Any,
    dst: Any,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    annotations: Any = None,
    loop_layout: layouts.Fragment | None = None,
) -> None:
    """Copy a tile, converting its elements. Each operand is a buffer, a slice, or the element where the tile starts."""
    if isinstance(dst, Element) and values.is_scalar(src):
        dst.store(src)
    elif isinstance(dst, Expression):
        if isinstance(src, Element):
            raise TileError(f"a copy to {dst} needs a slice or a buffer, not the element where one starts")
        assigning.store(places := dst.places(), formula_of(src, places.dtype))
    else:
        elementwise.issue(copy_statement(src, dst, coalesced_width, disable_tma, loop_layout))


def fill(buffer: Any, value: Any) -> None:
    """Set every element of a buffer or a slice."""
    if isinstance(buffer, Element):
        buffer.store(value)
    elif isinstance(buffer, Expression):
        assigning.store(places := buffer.places(), Formula((), values.expr(value, places.dtype)))
    else:
        elementwise.fill(arrays.region(buffer), values.expr(value, buffer.dtype))


def clear(buffer: Any) -> None:
    """Set every element of a buffer or a slice to zero."""
    fill(buffer, 0)


def transpose(src: Any, dst: Any) -> None:
    """Set `dst[j, i]` to `src[i, j]`."""
    source, target = arrays.region(src), arrays.region(dst)
    if len(source.shape) != 2 or source.shape != target.shape[::-1]:
        raise TileError(f"cannot transpose {show(source)} to {show(target)}")
    if source.buffer.root is target.buffer.root and source.starts == target.starts:
        raise TileError(f"cannot transpose {show(source)} in place; use a second buffer")
    if elementwise.is_per_thread(source, target) and overlaps.may_overlap(source, target, current().launch.made):
        source = elementwise.held(source)
    elementwise.issue_composite(ir.Transpose(source, target), source, target)


def im2col(
    img: Array,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
) -> None:
    """Load tile (`nhw_step`, `c_step`) of the matrix whose rows are an NHWC image's square patches."""
    image, tile = arrays.region(img), arrays.region(col)
    if len(image.shape) != 4 or len(tile.shape) != 2:
        raise TileError("T.im2col reads an image of shape (N, H, W, C) into a tile of two axes")
    numbers = values.extents((nhw_step, c_step, kernel, stride, dilation, pad), "an argument of T.im2col")
    if any(ir.static(number) == 0 for number in numbers[2:4]):
        raise TileError("the kernel size and the stride of T.im2col cannot be zero")
    elementwise.issue_composite(ir.Im2col(image, tile, *numbers), image, tile)
