"""How tensor cores divide a GEMM among warps, and the layouts that follow.

A warp holds 16 rows at a time. Lane `4g + t` has, of every 8 columns, columns `2t` and `2t + 1` of rows `g` and
`g + 8`. `wgmma` stacks four such warps, so one family of layouts serves it and `mma.sync` alike. A row of an operand
is taken a word at a time, where a row of the result is taken two columns at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from tilecore.analysis import ThreadGroup
from tilecore.context import PassContext
from tilecore.ir import (
    WARP,
    Atomic,
    Digit,
    DType,
    Expr,
    Gemm,
    Launch,
    Layout,
    Reduce,
    Region,
    Scan,
    Scope,
    Stmt,
    WarpPolicy,
    build,
    visit,
)
from tilecore.ir.dtypes import FLOAT16
from tilecore_cuda.analysis.thread_count import ignores_threads
from tilecore_cuda.chip import WARPGROUP, chip, uses_wgmma
from tilecore_passes.layouts.demands import Demands

_FP8 = ("float8_e4m3fn", "float8_e5m2")
_BYTES = ("int8", "uint8")
#: One instruction takes this many bits of each row of an operand.
STEP_BITS = 256


@attrs.frozen
class Partition:
    """Warps along the rows, along the columns, and repeating each other's work; the first varies fastest."""

    rows: int
    columns: int
    replicas: int
    first: int

    @staticmethod
    def each(group: ThreadGroup, m: int, n: int) -> Iterator[Partition]:
        warps = group.size // WARP if group.is_whole_warps else 0
        for rows in (count for count in range(1, warps + 1) if warps % count == 0 and m % (16 * count) == 0):
            for columns in (count for count in range(1, warps + 1) if warps // rows % count == 0):
                if n % (8 * columns) == 0:
                    yield Partition(rows, columns, warps // rows // columns, group.first)

    @staticmethod
    def of(layout: Layout | None) -> Partition | None:
        """The partition whose accumulator has this layout."""
        if layout is None or len(layout.shape) != 2:
            return None
        choices = Partition.each(ThreadGroup(layout.first, layout.thread_count), *layout.shape)
        return next((each for each in choices if each.accumulator(*layout.shape) == layout), None)

    @property
    def is_by_warpgroups(self) -> bool:
        return self.rows % 4 == 0 and self.first % WARPGROUP == 0

    def place(self, thread: Expr) -> tuple[Expr, Expr]:
        """The row and column of a thread's warp."""
        warp = build.floordiv(build.sub(thread, self.first), WARP)
        return build.floormod(warp, self.rows), build.floormod(build.floordiv(warp, self.rows), self.columns)

    def _by_rows(self, m: int, n: int, each: int, split: bool) -> Layout:
        share = n // self.columns if split else n
        threads = (4, each), (8, n), (self.rows, 16 * n), (self.columns, share * split), (self.replicas, 0)
        registers = (each, 1), (2, 8 * n), (share // (4 * each), 4 * each), (m // 16 // self.rows, 16 * self.rows * n)
        return Layout((m, n), threads, registers, (m, n), self.first)

    def accumulator(self, m: int, n: int) -> Layout:
        return self._by_rows(m, n, 2, split=True)

    def left(self, m: int, k: int, dtype: DType) -> Layout:
        return self._by_rows(m, k, 32 // dtype.bits, split=False)

    def right(self, n: int, k: int, dtype: DType) -> Layout:
        """The right operand of `mma.sync`, with a row for each column of the result."""
        each, share = 32 // dtype.bits, n // self.columns
        threads = (4, each), (8, k), (self.rows, 0), (self.columns, share * k), (self.replicas, 0)
        registers = Digit(each, 1), Digit(k // (4 * each), 4 * each), Digit(share // 8, 8 * k)
        return Layout((n, k), threads, registers, (n, k), self.first)


def operand_types(gemm: Gemm, ctx: PassContext) -> tuple[DType, DType] | None:
    """The types in which tensor cores take a GEMM's operands. Where they lack fp8, float16 holds it exactly."""
    a, b, c = (tile.buffer.dtype for tile in (gemm.a, gemm.b, gemm.c))
    if a in _FP8 and b in _FP8 and c in ("float16", "float32"):
        return (a, b) if chip(ctx).number >= 89 and c == "float32" else (FLOAT16, FLOAT16)
    into_float32 = ("float16", "bfloat16", "float32") if chip(ctx).number >= 80 else ("float16",)
    floats = a == b and ((a, c) == ("float16", "float16") or (a in into_float32 and c == "float32"))
    return (a, b) if floats or (a in _BYTES and b in _BYTES and c == "int32") else None


def _only_multiplies(launch: Launch) -> bool:
    """Whether nothing gains from a policy: no result is reduced or multiplied again, and no thread can be told apart.

    A square share is then best for `mma.sync`. A warp that has 64 x 64 of a result loads 128 rows of operands for each
    step along K, where one that has 16 x 256 loads 272.
    """
    for stmt in visit.walk(launch.body):
        match stmt:
            case Gemm(a=Region(buffer)) | Atomic(buffer=buffer) if buffer.scope is Scope.FRAGMENT:
                return False
            case Reduce() | Scan():
                return False
    return ignores_threads(launch)


def gemm_layouts(stmt: Stmt, group: ThreadGroup, launch: Launch, ctx: PassContext) -> Sequence[Demands] | None:
    """The layout rule for GEMMs."""
    if not isinstance(stmt, Gemm) or not (types := operand_types(stmt, ctx)):
        return None
    m, n, k = stmt.mnk
    if k * types[0].bits % STEP_BITS or stmt.c.buffer.root in (stmt.a.buffer.root, stmt.b.buffer.root):
        return None
    a = stmt.a.buffer
    in_registers = a.scope is Scope.FRAGMENT and not stmt.transpose_a and a.dtype == types[0]
    is_across = stmt.transpose_a or not stmt.transpose_b
    suits_wgmma = uses_wgmma(ctx) and not (is_across and types[0].bits != 16)
    is_free = not suits_wgmma and stmt.policy is not WarpPolicy.SQUARE and _only_multiplies(launch)
    policy = WarpPolicy.SQUARE if is_free else stmt.policy

    def cost(way: Partition) -> tuple[int, ...]:
        """A warpgroup reads all of its columns of B whatever its rows, so it gains nothing from a square share."""
        by_warpgroups = suits_wgmma and way.is_by_warpgroups
        if by_warpgroups or in_registers or policy is WarpPolicy.FULL_ROW:
            return way.replicas, not by_warpgroups, way.columns
        shape = way.rows if policy is WarpPolicy.FULL_COL else m // way.rows + n // way.columns
        return way.replicas, True, shape, way.columns

    return [
        {"c": way.accumulator(m, n)} | ({"a": way.left(m, k, a.dtype)} if in_registers else {})
        for way in sorted(Partition.each(group, m, n), key=cost)
    ]
