"""A GEMM as loops that pack its operands, and a `Multiply`.

The packing loops have the shape of the copies that filled the tiles. Fusion then joins each pair, so that a tile goes
from its tensor straight to its packed and widened form.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs

from tilecore.ir import Body, Buffer, Copy, DType, Expr, Fill, Gemm, If, Region, Scope, Stmt, Store, build, elements
from tilecore.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, INT64
from tilecore_cpu.lowering.tiles import loop_over, step_of, tile_like
from tilecore_cpu.machine import CACHE_LINE, Machine
from tilecore_cpu.nodes import Multiply

_CACHE_WAY = 4096  # bytes: addresses this far apart compete for one set of the first-level cache


def sum_type(gemm: Gemm) -> DType:
    """The type in which a GEMM's products are summed."""
    result = gemm.c.buffer.dtype
    return (FLOAT64 if result == FLOAT64 else FLOAT32) if result.is_float else INT64 if result.bits == 64 else INT32


def narrow_types(gemm: Gemm, machine: Machine) -> tuple[DType, DType] | None:
    """The types in which a dot-product instruction takes the two operands, if there is one for them."""
    factors = gemm.a.buffer.dtype, gemm.b.buffer.dtype
    if sum_type(gemm) == FLOAT32 and factors == (BFLOAT16, BFLOAT16) and machine.multiplies_bfloat16:
        return factors
    if sum_type(gemm) != INT32 or not all(each.is_integer and each.limits[1] < 2**15 for each in factors):
        return None
    if all(each.bits <= 8 for each in factors):
        a, b = (DType("uint8" if each == "uint8" else "int8") for each in factors)
        if (machine.has_vnni and "int8" in (a, b)) or ("dotprod" in machine.features and a == b):
            return a, b
    return (DType("int16"), DType("int16")) if machine.family == "x86_64" else None


def packed(gemm: Gemm, machine: Machine, ahead: tuple[Region, ...], depth: Expr | None) -> Body:
    """`ahead` and `depth` are as for `Multiply`, but the depth counts elements."""
    (m, n, k), dtype, narrow = gemm.mnk, sum_type(gemm), narrow_types(gemm, machine)
    if not m * n * k:
        return (If(gemm.clear, (Fill(gemm.c, build.const(0, gemm.c.buffer.dtype)).as_loop(),)),)
    group = 32 // narrow[0].bits if narrow else 1
    lanes = machine.vector_bytes // dtype.bytes
    width = lanes * _panel_vectors(-(-n // lanes), machine)
    panels = tile_like(gemm.b, "packed", INT32 if narrow else dtype, (-(-n // width), -(-k // group), width)).buffer
    before = _into_panels(gemm, panels, narrow[1] if narrow else dtype)
    a, c, flipped, after = gemm.a, gemm.c, gemm.transpose_a, []
    is_crowded = step_of(a, 0) * dtype.bytes % (_CACHE_WAY // 4) == 0
    if narrow or not _is_usable(a, dtype) or a.buffer.root is c.buffer.root or is_crowded:
        flipped = flipped and not narrow
        a, steps = _copied(gemm.a, narrow[0] if narrow else dtype, group, gemm.transpose_a and not flipped)
        before += steps
    if not _is_usable(c, dtype) or step_of(c, 1) != 1:
        c = tile_like(c, "sums", dtype)
        before += [] if gemm.clear is build.TRUE else [Copy(gemm.c, c).as_loop()]
        after.append(Copy(c, gemm.c).as_loop())
    words = depth and build.ceildiv(depth, group)
    return (*before, Multiply(a, flipped, panels, c, gemm.clear, narrow, ahead, depth=words), *after)


def _panel_vectors(vectors: int, machine: Machine) -> int:
    """How many vectors wide the panels are: of the widths that keep the multipliers busy, the one that wastes least."""
    widths = (4, 3, 2) if machine.registers == 32 else (2, 3)
    return min(vectors, min(widths, key=lambda width: vectors % width == 1))


def _is_usable(tile: Region, dtype: DType) -> bool:
    return tile.buffer.dtype == dtype and tile.buffer.scope is not Scope.LOCAL


def _copied(tile: Region, dtype: DType, group: int, is_turned: bool) -> tuple[Region, list[Stmt]]:
    """A copy whose rows are whole groups, padded with zeros, and lie an odd number of cache lines apart."""
    rows, columns = tile.dims[:: -1 if is_turned else 1]
    padded = -(-columns // group) * group
    pitch = (-(-padded * dtype.bytes // CACHE_LINE) | 1) * CACHE_LINE // dtype.bytes
    copy = attrs.evolve(tile_like(tile, "packed", dtype, (rows, pitch)), shape=build.shape_of((rows, padded)))

    def move(*at: Expr) -> Stmt:
        return elements.store(copy, at[::-1] if is_turned else at, elements.load(tile, at))

    def pad(row: Expr, extra: Expr) -> Stmt:
        return elements.store(copy, (row, build.add(extra, columns)), build.ZERO)

    return copy, [
        loop_over(tile.shape, move),
        *([loop_over((rows, padded - columns), pad)] if padded > columns else []),
    ]


def _into_panels(gemm: Gemm, panels: Buffer, dtype: DType) -> list[Stmt]:
    """Loops that put `b`, as elements of `dtype`, in the panels."""
    (_, n, k), (_, depth, width), group = gemm.mnk, panels.dims, panels.dtype.bits // dtype.bits

    def packing(value: Callable[[Expr, Expr], Expr]) -> Stmt:
        def put(*position: Expr) -> Stmt:
            along, column = position[::-1] if gemm.transpose_b else position
            at = build.floordiv(column, width), along, build.floormod(column, width)
            return Store(panels, at, value(*position))

        return loop_over((n, depth) if gemm.transpose_b else (depth, n), put)

    if group == 1:
        return [packing(lambda *at: build.cast(elements.load(gemm.b, at), dtype))]
    if gemm.transpose_b:  # a group's elements are neighbours already
        copy, steps = _copied(gemm.b, dtype, group, False)
        shape = build.shape_of((n, copy.buffer.dims[1] // group))
        words = build.whole(Buffer(copy.buffer.name, shape, INT32, Scope.SHARED, base=copy.buffer))
        return [*steps, packing(lambda *at: elements.load(words, at))]

    def word(along: Expr, column: Expr) -> Expr:
        rows = [build.add(build.mul(along, group), extra) for extra in range(group)]
        exists = [build.lt(row, k) if k % group else build.TRUE for row in rows]
        values = [build.cast(elements.load(gemm.b, (row, column)), dtype) for row in rows]
        return _joined([build.select(each, value, 0) for each, value in zip(exists, values, strict=True)])

    return [packing(word)]


def _joined(values: Sequence[Expr]) -> Expr:
    """The 32-bit word that holds the values, the first in its low bits."""
    bits = values[0].dtype.bits
    codes = [build.cast(build.bitcast(value, DType(f"uint{bits}")), INT32) for value in values]
    parts = [build.op("shl", code, bits * at) for at, code in enumerate(codes)]
    return functools.reduce(functools.partial(build.op, "bit_or"), parts)
