"""cpu-lower-tiles: GEMMs, reductions and scans on each vector width, at sizes that leave tails."""

import numpy as np
import pytest
from cpu_kit import kinds, lowered, matmul, run, softmax
from machines import ints, same

import tilecore.language as T
from tilecore import ir
from tilecore.ir import visit
from tilecore_cpu.nodes import Multiply


@pytest.mark.parametrize(("dtype", "total", "in_pairs"), [("float16", "float32", False), ("int8", "int32", True)])
def test_a_gemm_becomes_packing_loops_and_a_multiply(dtype, total, in_pairs):
    body = lowered(matmul((128,) * 3, (32, 64, 16), dtype, total), "cpu-lower-tiles")
    [multiply] = visit.find(body, Multiply)
    assert kinds(body).isdisjoint({ir.Gemm, ir.Copy})
    assert (bool(multiply.narrow), multiply.b.dtype, multiply.b.dims) == (
        in_pairs,
        total,
        (1, 8 if in_pairs else 16, 64),
    )
    assert [tile.buffer.name for tile in multiply.ahead] == ["A", "B"]


def test_a_reduction_becomes_updates_of_its_result():
    body = lowered(softmax(4, 100), "cpu-lower-tiles")
    assert ([update.op for update in visit.find(body, ir.Atomic)], visit.find(body, ir.Reduce)) == (["max", "add"], [])


@pytest.mark.parametrize(
    ("tile", "dtype", "total", "flip_a", "flip_b"),
    [
        ((13, 83, 7), "float32", "float32", False, False),
        ((32, 32, 32), "bfloat16", "float32", True, True),
        ((16, 48, 16), "float16", "float16", False, True),
        ((7, 17, 9), "int8", "int32", False, False),
        ((5, 9, 6), "float64", "float64", True, False),
    ],
)
def test_gemms_of_any_tile(arch, tile, dtype, total, flip_a, flip_b):
    reach = (-128, 128) if dtype == "int8" else (-3, 4)
    a, b = ints((37, 45), dtype, *reach), ints((45, 91), dtype, *reach, seed=1)
    func = matmul((37, 91, 45), tile, dtype, total, flip_a, flip_b)
    same(run(func, arch, a.T if flip_a else a, b.T if flip_b else b), a.astype("float64") @ b.astype("float64"))


@pytest.mark.parametrize("width", [3, 1001])
def test_reductions_leave_out_the_lanes_past_a_rows_end(arch, width):
    x = ints((5, width), "float32", -30, -20)
    np.testing.assert_allclose(run(softmax(5, width), arch, x), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(("shape", "axis", "reverse"), [((3, 70), 1, False), ((2, 37), 1, True), ((9, 5), 0, True)])
def test_scans(arch, shape, axis, reverse):
    @T.prim_func
    def main(X: T.Tensor(shape, "int32"), Y: T.Tensor(shape, "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared(shape, "int32")
            T.copy(X, tile)
            T.cumsum(tile, dim=axis, reverse=reverse)
            T.copy(tile, Y)

    x = ints(shape, "int32", -99, 99)
    same(run(main, arch, x), np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis))
