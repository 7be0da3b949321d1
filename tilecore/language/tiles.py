"""Matrix products, reductions and scans."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, ops
from tilecore.language import arrays, copies, loops, memory, values
from tilecore.language.arrays import show, squeezed
from tilecore.language.builder import current, emit


class GemmWarpPolicy(enum.IntEnum):
    """A hint on how to divide a product among warps: evenly, by rows, or by columns."""

    Square = 0
    FullRow = 1
    FullCol = 2


_POLICIES = (ir.WarpPolicy.SQUARE, ir.WarpPolicy.FULL_ROW, ir.WarpPolicy.FULL_COL)


def _on_chip(given: Any, user: str) -> ir.Region:
    tile = arrays.region(given)
    if tile.buffer.scope is ir.Scope.GLOBAL:
        raise TileError(f"{user} works on shared tiles and fragments; copy `{tile.buffer.name}` to one first")
    if not tile.is_static:
        raise TileError(f"{user} needs tiles whose shape is known when the kernel is compiled, unlike {show(tile)}")
    return tile


def _matrix(given: Any) -> ir.Region:
    tile = _on_chip(given, "T.gemm")
    tile = squeezed(tile, 2)
    if len(tile.shape) != 2 or tile.buffer.scope is ir.Scope.LOCAL:
        raise TileError(f"T.gemm multiplies shared tiles and fragments of two axes, unlike {show(tile)}")
    return tile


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
    a, b, c = _matrix(A), _matrix(B), _matrix(C)
    (m, k), (depth, n) = a.dims[:: -1 if transpose_A else 1], b.dims[:: -1 if transpose_B else 1]
    if k != depth or (m, n) != c.dims:
        left, right = (f"{show(x)}{', transposed,' if t else ''}" for x, t in ((a, transpose_A), (b, transpose_B)))
        raise TileError(f"T.gemm cannot multiply {left} by {right} into {show(c)}")
    if len({tile.buffer.dtype.is_float for tile in (a, b)}) > 1 or a.buffer.dtype.is_float > c.buffer.dtype.is_float:
        raise TileError(f"T.gemm cannot multiply {a.buffer.dtype} by {b.buffer.dtype} into {c.buffer.dtype}")
    if c in (a, b):
        raise TileError(f"`{c.buffer.name}` cannot be both an operand and the result of T.gemm")
    if policy not in tuple(GemmWarpPolicy):
        raise TileError(f"`policy` is a member of T.GemmWarpPolicy, not {policy!r}")
    return ir.Gemm(a, b, c, bool(transpose_A), bool(transpose_B), values.condition(clear_accum), _POLICIES[policy])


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
) -> None:
    """`C += A @ B`, or `C = A @ B` where `clear_accum` holds. With `wg_wait=-1` it is only started."""
    stmt = gemm_statement(A, B, C, transpose_A, transpose_B, policy, clear_accum)
    if wg_wait == 0:
        emit(stmt)
        return
    copies.begin_async("mma", stmt)
    emit(ir.Commit("mma"))
    if wg_wait > 0:
        copies.wait("mma", wg_wait)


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
    rows, kept = _matrix(A_sparse).dims[:: -1 if transpose_A else 1]
    group, per_word = 2 if A_sparse.dtype.bits == 32 else 4, E.dtype.bits // 4
    if not E.dtype.is_integer or _matrix(E).dims[:: -1 if transpose_E else 1] != (rows, 2 * kept // group // per_word):
        raise TileError(f"{show(_matrix(E))} does not hold four bits for each group of {show(_matrix(A_sparse))}")

    def element(i: Any, k: Any) -> Any:
        number, place = k // group, k % group * (4 // group)
        word = E[number // per_word, i] if transpose_E else E[i, number // per_word]
        code, result = values.cast(word, "int64") >> number % per_word * 4, values.cast(0, A_sparse.dtype)
        for slot in range(group // 2):
            at = number * (group // 2) + slot
            result = values.select(code >> 2 * slot & 3 == place, A_sparse[(at, i) if transpose_A else (i, at)], result)
        return result

    dense = memory.alloc_shared((rows, 2 * kept), A_sparse.dtype)
    copies.elementwise(dense, element)
    gemm(dense, B, C, False, transpose_B, policy, clear_accum, k_pack, wg_wait)


def _axis(tile: ir.Region, dim: Any) -> int:
    """The position among a tile's axes that `dim` names."""
    axis, rank = values.integer(dim, "`dim`"), len(tile.shape)
    if not -rank <= axis < rank:
        raise TileError(f"`dim` is {axis}, but {show(tile)} has {rank} axes")
    return axis % rank


def _reduce_serially(stmt: ir.Reduce) -> None:
    stmt, dtype = copies.settled(stmt), stmt.dst.buffer.dtype
    current().require_visible(*ir.visit.operands(stmt))
    position, [step] = copies.counters(stmt.dst.shape), copies.counters([build.ONE])
    at = build.element(stmt.dst, position)
    source = build.element(stmt.src, (*position[: stmt.axis], step, *position[stmt.axis :]))
    term = build.cast(ir.Load(stmt.src.buffer, source), dtype)
    total = build.op(stmt.op, ir.Load(stmt.dst.buffer, at), build.op("abs", term) if stmt.absolute else term)
    body = loops.nest([step], [stmt.src.shape[stmt.axis]], (ir.Store(stmt.dst.buffer, at, total),))
    start = (ir.Store(stmt.dst.buffer, at, build.identity(stmt.op, dtype)),) if stmt.clear else ()
    for part in loops.nest(position, stmt.dst.shape, start + body):
        emit(part)


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
) -> None:
    """Combine a tile along one axis. With `clear=False`, `out`'s old value takes part once."""
    src, dst = _on_chip(buffer, "a reduction"), _on_chip(out, "a reduction")
    axis, op = _axis(src, dim), memory.combiner(reduce_type.removeprefix("abs"))
    kept = [k for k, extent in enumerate(src.dims) if k == axis or extent != 1]
    if tuple(src.dims[k] for k in kept if k != axis) != squeezed(dst).dims:
        raise TileError(f"reducing {show(src)} along axis {axis} does not give {show(dst)}")
    if dst.buffer.dtype.kind not in ops.OPS[op].kinds:
        raise TileError(f"a reduction by {reduce_type} cannot give {dst.buffer.dtype}")
    op = f"nan_{op}" if nan_propagate and op in ("min", "max") and dst.buffer.dtype.is_float else op
    absolute = reduce_type.startswith("abs")
    stmt = ir.Reduce(op, arrays.keeping(src, kept), squeezed(dst), kept.index(axis), bool(clear), absolute)
    if copies.is_per_thread(src, dst):
        _reduce_serially(stmt)
    else:
        emit(stmt)


def _reduction(reduce_type: str, doc: str) -> Callable[..., None]:
    def function(
        buffer: Any, out: Any, dim: int = -1, clear: bool = True, batch: int = 1, nan_propagate: bool = False
    ) -> None:
        reduce(buffer, out, reduce_type, dim, clear, batch, nan_propagate)

    function.__name__ = function.__qualname__ = f"reduce_{reduce_type}"
    function.__doc__ = doc
    return function


reduce_sum = _reduction("sum", "The sums along one axis.")
reduce_max = _reduction("max", "The greatest elements along one axis, ignoring NaN unless `nan_propagate`.")
reduce_min = _reduction("min", "The least elements along one axis, ignoring NaN unless `nan_propagate`.")
reduce_absmax = _reduction("absmax", "The greatest magnitudes along one axis.")
reduce_abssum = _reduction("abssum", "The sums of magnitudes along one axis.")
reduce_bitand = _reduction("bitand", "The bitwise and along one axis.")
reduce_bitor = _reduction("bitor", "The bitwise or along one axis.")
reduce_bitxor = _reduction("bitxor", "The bitwise exclusive or along one axis.")


def _scan(op: str, src: Any, dst: Any, dim: int, reverse: bool) -> None:
    source, target = _on_chip(src, "a scan"), _on_chip(src if dst is None else dst, "a scan")
    if source.shape != target.shape:
        raise TileError(f"a scan needs tiles of one shape, unlike {show(source)} and {show(target)}")
    if copies.is_per_thread(source, target):
        raise TileError("a scan is done by a block's threads together, on shared tiles or fragments")
    emit(ir.Scan(op, source, target, _axis(source, dim), bool(reverse)))


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False) -> None:
    """Inclusive running sums along one axis, in place if there is no `dst`."""
    _scan("add", src, dst, dim, reverse)


def cummax(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False) -> None:
    """Inclusive running maxima along one axis, in place if there is no `dst`."""
    _scan("max", src, dst, dim, reverse)
