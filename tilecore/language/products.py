"""`a @ b` on tiles: where its operands are put, and the GEMM that multiplies them."""

from __future__ import annotations

import attrs

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build
from tilecore.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from tilecore.ir.formulas import Emit, Formula, new_tile


def sum_type(a: ir.DType, b: ir.DType) -> ir.DType:
    """The type in which products of these are summed."""
    if not (a.is_float and b.is_float) and not (a.is_integer and b.is_integer):
        raise TileError(f"`@` cannot multiply {a} by {b}; convert one with `.astype`")
    return ((INT32, INT64), (FLOAT32, FLOAT64))[a.is_float][max(a.bits, b.bits) == 64]


@attrs.frozen
class Product:
    """The product of two matrices that has yet to be given a place for its result."""

    a: Formula
    b: Formula

    @property
    def shape(self) -> tuple[int, int]:
        return self.a.shape[0], self.b.shape[1]

    @property
    def dtype(self) -> ir.DType:
        return sum_type(self.a.dtype, self.b.dtype)

    def into(self, result: ir.Region, clear: bool, emit: Emit) -> ir.Gemm:
        """Emit what brings the operands on chip, and return the GEMM. Warps take whole rows, to suit a reduction."""
        a, transpose_a = _operand(self.a, result, ir.Scope.FRAGMENT, emit)
        b, transpose_b = _operand(self.b, result, ir.Scope.SHARED, emit)
        return ir.Gemm(a, b, result, transpose_a, transpose_b, build.const(clear), ir.WarpPolicy.FULL_ROW)

    def computed(self, emit: Emit) -> Formula:
        result = new_tile("product", self.shape, self.dtype, emit)
        emit(self.into(result, True, emit))
        return Formula.reading(result)


def _operand(matrix: Formula, result: ir.Region, scope: ir.Scope, emit: Emit) -> tuple[ir.Region, bool]:
    """A tile that holds a matrix, and whether it holds it transposed. One that has to be computed goes into `scope`."""
    for is_transposed, form in enumerate((matrix, matrix.permuted((1, 0)))):
        if (tile := form.region) is None or tile.buffer.root is result.buffer.root:
            continue
        if tile.buffer.scope is ir.Scope.GLOBAL:
            shared = new_tile(f"{tile.buffer.name}_tile", form.shape, form.dtype, emit, ir.Scope.SHARED)
            emit(ir.Copy(tile, tile := shared))
        return tile, bool(is_transposed)
    return matrix.stored("factor", emit, scope), False
