"""Where an element lies: its offset in its buffer, its place under a swizzle, and whether it is within a tensor."""

from __future__ import annotations

from tilecore.ir import Buffer, DType, Expr, Kernel, Launch, Scope, Swizzle, Var, build, static, visit
from tilecore.ir.dtypes import INT32, INT64
from tilecore.ir.linear import INDEX_TYPES
from tilecore.ir.simplify import Facts

__all__ = ["VECTOR_BITS", "as_index", "in_bounds", "offset", "rows_are_aligned", "span", "swizzled"]


def span(buffer: Buffer) -> Expr:
    """The elements from a buffer's first to its last, in 64 bits."""
    shape = [build.cast(extent, INT64) for extent in buffer.shape]
    if buffer.strides is None:
        return build.product(shape)
    steps = zip(shape, buffer.strides, strict=True)
    return build.add(build.total(build.mul(build.sub(n, 1), build.cast(step, INT64)) for n, step in steps), 1)


def offset(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    """An element's distance from the first, in 64 bits unless the whole buffer is known to be within 32."""
    narrow = buffer.scope is not Scope.GLOBAL or (static(span(buffer)) or 1 << 31) < 1 << 31
    dtype = INT32 if narrow else INT64
    shape = [build.cast(extent, dtype) for extent in buffer.shape]
    strides = buffer.strides or [build.product(shape[axis + 1 :]) for axis in range(len(shape))]
    steps = zip(indices, strides, strict=True)
    return build.total(build.mul(build.cast(index, dtype), build.cast(step, dtype)) for index, step in steps)


def swizzled(position: Expr, swizzle: Swizzle, dtype: DType, permute: bool = True) -> Expr:
    """Where the element at a row-major position lies. Without `permute`, its box's rows are taken in order."""
    row_length, width, chunk = (8 * size // dtype.bits for size in (swizzle.row_bytes, swizzle.width, 16))
    chunks = width // chunk
    matrix, row, box, piece, rest = build.unflatten(position, [1, swizzle.rows, row_length // width, chunks, chunk])
    if permute:
        piece = build.xor(piece, build.floormod(build.floordiv(row, 8 // chunks), chunks))
    return build.flatten([matrix, box, row, piece, rest], [1, row_length // width, swizzle.rows, chunks, chunk])


def as_index(value: Expr) -> Expr:
    return value if value.dtype in INDEX_TYPES else build.cast(value, INT32 if value.dtype.bits < 32 else INT64)


def in_bounds(buffer: Buffer, indices: tuple[Expr, ...], facts: Facts) -> Expr:
    """The part of an element's being inside a tensor that the facts leave open."""
    if buffer.scope is not Scope.GLOBAL:
        return build.TRUE
    axes = zip(map(as_index, indices), map(as_index, buffer.shape), strict=True)
    tests = [test for index, extent in axes for test in (build.le(0, index), build.lt(index, extent))]
    return build.all_of(map(facts.simplify, tests))


VECTOR_BITS = 128


def rows_are_aligned(kernel: Kernel, launch: Launch) -> Expr:
    """What must hold at the call for rows of a length known only then to start on 16 bytes."""
    facts, conditions = Facts.of(kernel, launch), []
    on_host = {*kernel.sizes, *(param for param in kernel.params if isinstance(param, Var))}
    for buffer in visit.buffers(launch.body):
        if buffer.root not in (*kernel.params, *kernel.scratch) or len(buffer.shape) < 2:
            continue
        if buffer.root in kernel.unaligned:
            continue
        *pitches, step = buffer.strides or (buffer.shape[-1], build.ONE)
        width = VECTOR_BITS // buffer.dtype.bits
        doubtful = [each for each in pitches if facts.divisor(each) % width]
        if static(step) == 1 and all(each.free and each.free <= on_host and each.pure for each in doubtful):
            conditions += [build.eq(build.floormod(each, width), 0) for each in doubtful]
    return build.all_of(conditions)
