"""Copies and fills: pairing the operands' axes, and writing them out as loops where one thread does the work."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build
from tilecore.language import arrays, layouts, loops, values
from tilecore.language.arrays import Array, Element, show, squeezed
from tilecore.language.builder import current, emit
from tilecore.language.values import Value


class ShortSliceWarning(UserWarning):
    """A slice of a tensor is shorter than the tile that it is copied to or from, so it masks the copy."""


def _from_origin(origin: ir.Region, other: ir.Region) -> ir.Region:
    """The tile that starts at a point and has the other operand's extents on its trailing axes."""
    lengths, rank = dict(zip(other.axes, other.shape, strict=True)), len(origin.starts)
    extents = [lengths.get(axis, build.ONE) for axis in range(len(other.starts))]
    while len(extents) > rank and build.ONE in extents:
        extents.remove(build.ONE)
    if len(extents) > rank:
        raise TileError(f"{show(other)} has more axes than `{origin.buffer.name}`")
    return ir.Region(origin.buffer, origin.starts, tuple(range(rank - len(extents), rank)), tuple(extents))


def _same_rank(src: ir.Region, dst: ir.Region) -> tuple[ir.Region, ir.Region]:
    """Skip axes of extent 1, but for any that have to stand opposite a longer one."""
    if len(src.shape) == len(dst.shape) and len(squeezed(src).shape) != len(squeezed(dst).shape):
        kept = [k for k, pair in enumerate(zip(src.shape, dst.shape, strict=True)) if pair != (build.ONE, build.ONE)]
        return arrays.keeping(src, kept), arrays.keeping(dst, kept)
    rank = max(len(squeezed(src).shape), len(squeezed(dst).shape))
    if min(len(src.shape), len(dst.shape)) < rank:
        raise TileError(f"cannot copy {show(src)} to {show(dst)}: their axes do not pair up")
    return squeezed(src, rank), squeezed(dst, rank)


def _lengths(src: ir.Region, dst: ir.Region, have: ir.Expr, room: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """How much of one axis is read, and how much is written."""
    loading, storing = src.buffer.scope is ir.Scope.GLOBAL, dst.buffer.scope is ir.Scope.GLOBAL
    surplus = ir.static(arrays.difference(have, room))
    if surplus == 0:
        return room, room
    if surplus is None:
        return (have, room) if loading and not storing else (build.minimum(have, room),) * 2
    if loading and surplus > 0:
        raise TileError(f"cannot copy {show(src)} to {show(dst)}: the source is larger")
    if surplus < 0 if loading else surplus > 0 and storing:
        loc = current().loc
        message = f"copying {show(src)} to {show(dst)}: the shorter slice masks the copy"
        warnings.warn_explicit(message, ShortSliceWarning, loc.file, loc.line)
    return (have, room) if loading and not storing else (have if surplus < 0 else room,) * 2


def paired(src: Any, dst: Any) -> tuple[ir.Region, ir.Region]:
    """The tiles that `T.copy(src, dst)` reads and writes, with as many axes as each other."""
    source, target = arrays.region(src), arrays.region(dst)
    if isinstance(src, Array) and isinstance(dst, Array) and squeezed(source).shape != squeezed(target).shape:
        raise TileError(f"cannot copy {show(source)} to {show(target)}: whole buffers need equal shapes")
    if isinstance(src, Element):
        source = _from_origin(source, target)
    elif isinstance(dst, Element):
        target = _from_origin(target, source)
    source, target = _same_rank(source, target)
    pairs = [_lengths(source, target, have, room) for have, room in zip(source.shape, target.shape, strict=True)]
    return (
        attrs.evolve(source, shape=tuple(read for read, _ in pairs)),
        attrs.evolve(target, shape=tuple(written for _, written in pairs)),
    )


def _one_element(stmt: ir.Copy | ir.Fill, position: Sequence[ir.Expr], padding: ir.Expr | None) -> ir.Stmt:
    dst = stmt.dst.buffer
    indices = build.element(stmt.dst, position)
    if isinstance(stmt, ir.Fill):
        return ir.Store(dst, indices, stmt.value)
    value = build.cast(ir.Load(stmt.src.buffer, build.element(stmt.src, position)), dst.dtype)
    axes = zip(position, stmt.src.shape, stmt.dst.shape, strict=True)
    inside = build.all_of(build.lt(index, have) for index, have, room in axes if have is not room)
    if stmt.combine is None:
        return ir.Store(dst, indices, build.select(inside, value, padding or 0))
    update = ir.Atomic(stmt.combine, dst, indices, value)
    return update if inside is build.TRUE else ir.If(inside, (update,))


def counters(shape: Sequence[ir.Expr]) -> tuple[ir.Var, ...]:
    return tuple(ir.Var("i", extent.dtype) for extent in shape)


def as_parallel(stmt: ir.Copy | ir.Fill, padding: ir.Expr | None = None) -> ir.Parallel:
    """The statement as a loop over its elements."""
    shape = stmt.dst.shape or (build.ONE,)
    position = counters(shape)
    return ir.Parallel(position, shape, (_one_element(stmt, position[: len(stmt.dst.shape)], padding),))


def is_per_thread(*tiles: ir.Region) -> bool:
    """Whether an operation on these tiles is one thread's own work, rather than the block's."""
    return current().in_parallel or any(tile.buffer.scope is ir.Scope.LOCAL for tile in tiles)


def settled(stmt: ir.Stmt) -> Any:
    """The statement with each operand read once, here, so that it can be spread over a loop."""
    return ir.visit.map_operands(stmt, lambda e: e if e.pure else current().let(e, "operand"))


def issue(stmt: ir.Copy | ir.Fill) -> None:
    """Emit a copy or a fill: for the block to do together, or as one thread's loop."""
    if not is_per_thread(stmt.dst, *([stmt.src] if isinstance(stmt, ir.Copy) else [])):
        emit(stmt)
        return
    stmt = settled(stmt)
    current().require_visible(*ir.visit.operands(stmt))
    position = counters(stmt.dst.shape)
    body: ir.Body = (_one_element(stmt, position, None),)
    if position:
        body = (ir.For(position[-1], stmt.dst.shape[-1], body, ir.LoopKind.VECTORIZED),)
    emit(*loops.nest(position[:-1], stmt.dst.shape[:-1], body))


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
    else:
        issue(copy_statement(src, dst, coalesced_width, disable_tma, loop_layout))


def async_copy(
    src: Any,
    dst: Any,
    coalesced_width: int | None = None,
    annotations: Any = None,
    loop_layout: layouts.Fragment | None = None,
) -> None:
    """Start a copy from a tensor to shared memory, as one group for `T.ptx_wait_group`."""
    stmt = copy_statement(src, dst, coalesced_width, True, loop_layout)
    if (stmt.src.buffer.scope, stmt.dst.buffer.scope) != (ir.Scope.GLOBAL, ir.Scope.SHARED):
        raise TileError("T.async_copy goes from a tensor to shared memory")
    begin_async("load", stmt)
    ptx_commit_group()


def begin_async(queue: ir.schedule.Queue, stmt: ir.Stmt) -> None:
    """Start a statement in a queue's open group."""
    emit(ir.Async(queue, (stmt,)))
    current().require_visible(*ir.visit.operands(stmt))


def wait(queue: ir.schedule.Queue, pending: Any) -> None:
    """Wait until at most `pending` of a queue's groups are unfinished."""
    launch = current().launch
    if _name_awaited_buffers not in launch.finishers:
        launch.finishers.append(_name_awaited_buffers)
    emit(ir.Wait(queue, values.integer(pending, "the number of pending groups")))


def _name_awaited_buffers(body: ir.Body) -> ir.Body:
    """Tell each wait what its queue uses anywhere in the launch, since a loop may bring later work round to it."""
    started = [(stmt.queue, e) for stmt in ir.visit.find(body, ir.Async) for e in ir.visit.effects(stmt.body)]

    def used(wait: ir.Wait, reading: bool) -> tuple[ir.Buffer, ...]:
        effects = [e for queue, e in started if queue == wait.queue and (e.mode is ir.Mode.READ) == reading]
        return tuple(dict.fromkeys(effect.region.buffer for effect in effects if effect.region))

    def rule(stmt: ir.Stmt) -> ir.Stmt | None:
        if isinstance(stmt, ir.Wait) and not stmt.read and not stmt.written:
            return attrs.evolve(stmt, read=used(stmt, True), written=used(stmt, False))
        return None

    return ir.visit.rewrite(body, rule)


def ptx_commit_group() -> None:
    """Close the open group of asynchronous loads."""
    emit(ir.Commit("load"))


def ptx_wait_group(num: int) -> None:
    """Wait until at most `num` groups of asynchronous loads are unfinished."""
    wait("load", num)


def fill(buffer: Any, value: Any) -> None:
    """Set every element of a buffer or a slice."""
    tile, launch = squeezed(arrays.region(buffer)), current().launch
    if isinstance(buffer, Element):
        buffer.store(value)
        return
    issue(ir.Fill(tile, values.expr(value, tile.buffer.dtype)))
    if tile.buffer in launch.combiners:
        launch.reducers[tile.buffer] = launch.combiners[tile.buffer]


def clear(buffer: Any) -> None:
    """Set every element of a buffer or a slice to zero."""
    fill(buffer, 0)


def elementwise(dst: Any, source: Callable[..., Any]) -> None:
    """Set each element of a tile to a function of its position."""
    for_each = loops.Parallel(*dst.shape)
    position, finish = for_each.begin()
    dst[position] = source(*position) if isinstance(position, tuple) else source(position)
    finish()


def transpose(src: Any, dst: Any) -> None:
    """Set `dst[j, i]` to `src[i, j]`."""
    if len(src.shape) != 2 or tuple(src.shape) != tuple(dst.shape)[::-1]:
        raise TileError(f"cannot transpose {show(arrays.region(src))} to {show(arrays.region(dst))}")
    elementwise(dst, lambda j, i: src[i, j])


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
    if len(img.shape) != 4 or len(col.shape) != 2:
        raise TileError("T.im2col reads an image of shape (N, H, W, C) into a tile of two axes")
    _, height, width, channels = img.shape
    rows, columns = ((extent + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for extent in (height, width))

    def source(i: Value, j: Value) -> Value:
        pixel, tap = nhw_step * col.shape[0] + i, c_step * col.shape[1] + j
        y = pixel // columns % rows * stride + tap // (channels * kernel) * dilation - pad
        x = pixel % columns * stride + tap // channels % kernel * dilation - pad
        element = img[pixel // (rows * columns), y, x, tap % channels]
        is_ragged = ir.static(values.index(kernel * kernel * channels % col.shape[1])) != 0
        return values.select(
            tap < kernel * kernel * channels if is_ragged else True, element, values.cast(0, img.dtype)
        )

    elementwise(col, source)
