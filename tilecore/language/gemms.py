"""Matrix multiplication of tiles (GEMM), dense and sparse."""

from __future__ import annotations

import enum
from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.language import arrays, asynchronous, elementwise, values
from tilecore.language.builder import emit
from tilecore.language.regions import show, squeezed


class GemmWarpPolicy(enum.IntEnum):
    """A hint on how to divide a GEMM among warps: evenly, by rows, or by columns."""

    Square = 0
    FullRow = 1
    FullCol = 2


_POLICIES = (ir.WarpPolicy.SQUARE, ir.WarpPolicy.FULL_ROW, ir.WarpPolicy.FULL_COL)


def _matrix(given: Any) -> ir.Region:
    tile = arrays.on_chip_region(given, "T.gemm")
    tile = squeezed(tile, 2)
    if len(tile.shape) != 2 or tile.buffer.scope is ir.Scope.LOCAL:
        raise TileError(f"T.gemm multiplies shared tiles and fragments of two axes, unlike {show(tile)}")
    return tile


def _checked(gemm: ir.Gemm) -> ir.Gemm:
    a, b, c = gemm.a, gemm.b, gemm.c
    (m, k), (depth, n) = a.dims[:: -1 if gemm.transpose_a else 1], b.dims[:: -1 if gemm.transpose_b else 1]
    if k != depth or (m, n) != c.dims:
        sides = (a, gemm.transpose_a), (b, gemm.transpose_b)
        left, right = (f"{show(tile)}{', transposed,' if transposed else ''}" for tile, transposed in sides)
        raise TileError(f"T.gemm cannot multiply {left} by {right} into {show(c)}")
    if len({tile.buffer.dtype.is_float for tile in (a, b)}) > 1 or a.buffer.dtype.is_float > c.buffer.dtype.is_float:
        raise TileError(f"T.gemm cannot multiply {a.buffer.dtype} by {b.buffer.dtype} into {c.buffer.dtype}")
    if c in (a, b):
        raise TileError(f"`{c.buffer.name}` cannot be both an operand and the result of T.gemm")
    return gemm


def _policy(policy: GemmWarpPolicy) -> ir.WarpPolicy:
    if policy not in tuple(GemmWarpPolicy):
        raise TileError(f"`policy` is a member of T.GemmWarpPolicy, not {policy!r}")
    return _POLICIES[policy]


def _start(gemm: ir.Gemm, wg_wait: int) -> None:
    """Start a GEMM as one group. Unless `wg_wait` is negative, wait until that many groups are unfinished."""
    asynchronous.begin_async("mma", gemm)
    emit(ir.Commit("mma"))
    if wg_wait > 0:
        asynchronous.wait("mma", wg_wait)


def gemm_statement(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
) -> ir.Gemm:
    """What `T.gemm` means for these operands."""
    tiles = _matrix(A), _matrix(B), _matrix(C)
    return _checked(
        ir.Gemm(*tiles, bool(transpose_A), bool(transpose_B), values.condition(clear_accum), _policy(policy))
    )


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    *,
    precision: str = "tf32",
) -> None:
    """`C += A @ B`, or `C = A @ B` where `clear_accum` holds. With `wg_wait=-1` it is only started.

    `precision` says how a GPU multiplies float32 operands: in "tf32", in "tf32x3", or in "ieee" arithmetic.
    """
    stmt = gemm_statement(A, B, C, transpose_A, transpose_B, policy, clear_accum)
    if precision not in ("tf32", "tf32x3", "ieee"):
        raise TileError(f"`precision` is 'tf32', 'tf32x3' or 'ieee', not {precision!r}")
    types = [tile.buffer.dtype for tile in (stmt.a, stmt.b, stmt.c)]
    if precision != "tf32" and "float32" in types[:2] and "float64" not in types:
        if wg_wait != 0:
            raise TileError(f"a GEMM with the precision {precision!r} cannot be left running; drop `wg_wait`")
        emit(ir.PreciseGemm(elementwise.with_operands_read(stmt), "ieee" if precision == "ieee" else "tf32x3"))
    elif wg_wait == 0:
        emit(stmt)
    else:
        _start(stmt, wg_wait)


def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int = 0,
) -> None:
    """`T.gemm` for an A that keeps two of every four elements along K, or one of every two if they have 32 bits.

    Each four bits of `E`, lowest first, give the kept elements' positions in their group. A is expanded in shared
    memory and multiplied as a dense tile.
    """
    a, metadata, b, c = map(_matrix, (A_sparse, E, B, C))
    transposes = bool(transpose_A), bool(transpose_E), bool(transpose_B)
    stmt = ir.SparseGemm(a, metadata, b, c, *transposes, values.condition(clear_accum), _policy(policy))
    rows, kept = a.dims[:: -1 if transpose_A else 1]
    words = 2 * kept // stmt.group // (E.dtype.bits // 4)
    if not E.dtype.is_integer or metadata.dims[:: -1 if transpose_E else 1] != (rows, words):
        raise TileError(f"{show(metadata)} does not hold four bits for each group of {show(a)}")
    stmt = elementwise.with_operands_read(stmt)
    *decompression, dense = stmt.expand()
    _checked(dense)
    if wg_wait == 0:
        emit(stmt)
        return
    for part in decompression:
        emit(part)
    _start(dense, wg_wait)
