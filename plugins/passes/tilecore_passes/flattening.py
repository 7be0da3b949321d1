"""From indices to flat addresses, which is the last step to the Machine level."""

from __future__ import annotations

import functools

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Address,
    Assume,
    Atomic,
    Buffer,
    Const,
    Expr,
    Kernel,
    Launch,
    Level,
    Load,
    Op,
    Scope,
    Stmt,
    Store,
    Swizzle,
    build,
    static,
    visit,
)
from tilecore.ir.dtypes import INT32, INT64, UINT32, UINT64, DType
from tilecore.ir.linear import INDEX_TYPES
from tilecore.ir.simplify import Facts
from tilecore_passes.simplifying import prune, simplified
from tilecore_passes.walking import Site, rewrite_at, rewrite_within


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


@attrs.frozen
class FlattenBuffers:
    """Reach every buffer through a view with one axis, spelling out strides and swizzles."""

    name = "flatten-buffers"
    phase = Phase.LOWER
    after = ("guard-bounds",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return attrs.evolve(visit.map_launches(kernel, lambda launch: _flattened(kernel, launch)), level=Level.MACHINE)


def _flattened(kernel: Kernel, launch: Launch) -> Launch:
    @functools.cache
    def flat(root: Buffer, dtype: DType) -> Buffer:
        if len(root.shape) == 1 and root.strides is None and dtype == root.dtype:
            return root
        count = (
            build.floordiv(build.mul(span(root), root.dtype.bits), dtype.bits) if dtype != root.dtype else span(root)
        )
        return Buffer(root.name, (count,), dtype, root.scope, base=root, loc=root.loc)

    def place(buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        if buffer.scope is Scope.LOCAL and not buffer.shape and not buffer.base:
            return buffer, ()
        position, swizzle = offset(buffer, indices), launch.swizzles.get(buffer.root)
        return flat(buffer.root, buffer.dtype), (swizzled(position, swizzle, buffer.dtype) if swizzle else position,)

    def read(expr: Expr) -> Expr | None:
        return type(expr)(*place(expr.buffer, expr.indices)) if isinstance(expr, Load | Address) else None

    def write(stmt: Stmt) -> Stmt | None:
        if not isinstance(stmt, Store | Atomic):
            return None
        buffer, indices = place(stmt.buffer, stmt.indices)
        return attrs.evolve(stmt, buffer=buffer, indices=indices)

    result = attrs.evolve(launch, body=visit.rewrite(visit.rewrite_exprs(launch.body, read), write))
    return attrs.evolve(result, body=prune(simplified(result.body, Facts.of(kernel, result))))


@attrs.frozen
class LowerDivision:
    """Divide by shifting, or without a sign, where that gives the same result. Promises have then done their work."""

    name = "lower-division"
    phase = Phase.FINISH

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(
            kernel, lambda launch: rewrite_at(launch.body, Site.of(kernel, launch), _cheaper)
        )


def _cheaper(stmt: Stmt, site: Site) -> visit.Replacement:
    @functools.cache
    def change(old: Expr) -> Expr:
        new = visit.with_operands(old, tuple(map(change, old.operands)))
        if not isinstance(old, Op) or old.name not in ("floordiv", "floormod") or old.dtype not in INDEX_TYPES:
            return new
        (x, by), divisor = new.operands, old.args[1]
        if isinstance(divisor, Const) and divisor.value > 0 and int(divisor.value).bit_count() == 1:
            power = int(divisor.value)
            return (
                build.op("shr", x, power.bit_length() - 1)
                if old.name == "floordiv"
                else build.op("bit_and", x, power - 1)
            )
        if all(site.facts.range(arg)[0] >= 0 for arg in old.args):
            unsigned = UINT32 if old.dtype == INT32 else UINT64
            return build.cast(build.op(old.name, build.cast(x, unsigned), build.cast(by, unsigned)), old.dtype)
        return new

    return () if isinstance(stmt, Assume) else visit.map_operands(rewrite_within(stmt, site, _cheaper), change)
