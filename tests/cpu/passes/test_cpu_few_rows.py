"""cpu-few-rows and cpu-trim-tiles: one kernel is right at every number of rows, and does only their work."""

import numpy as np
import pytest
from cpu_kit import fenced, lowered, matmul, run
from machines import ints, same

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.ir import visit
from tilecore_cpu.nodes import Multiply

M = T.dynamic("M")


def notes(func, source):
    return [note.message for note in tilecore.lower(func, "cpu:avx2").notes if note.source == source]


def streamed(func):
    """The tensors that the form for few rows reads in its innermost loops."""
    loops = [x for x in visit.find(lowered(func, "cpu-few-rows"), ir.Parallel) if "_sums" in str(x.body[-1:])]
    loads = visit.loads(operand for stmt in visit.walk(loops) for operand in visit.operands(stmt))
    return {load.buffer.name for load in loads if load.buffer.scope is ir.Scope.GLOBAL}


@pytest.mark.parametrize(
    ("dtype", "total", "flip_a", "flip_b"),
    [
        ("float32", "float32", False, True),
        ("bfloat16", "float32", True, False),
        ("int8", "int32", False, True),
    ],
)
def test_every_number_of_rows(arch, dtype, total, flip_a, flip_b):
    kernel = tilecore.compile(matmul((M, 70, 200), (40, 32, 48), dtype, total, flip_a, flip_b), -1, arch)
    reach = (-128, 128) if dtype == "int8" else (-3, 4)
    b = ints((200, 70), dtype, *reach, seed=1)
    for rows in (*range(21), 39, 40, 41, 43, 85):
        a = ints((rows, 200), dtype, *reach)
        same(
            kernel(fenced(a.T if flip_a else a), fenced(b.T if flip_b else b)),
            a.astype("float64") @ b.astype("float64"),
        )


def test_few_columns_and_a_length_that_takes_several_chunks():
    kernel = tilecore.compile(
        matmul((50, M, T.dynamic("K")), (32, 16, 64), "float32", "float32", False, True), -1, "cpu"
    )
    for columns, depth in ((1, 9000), (4, 4096), (17, 65)):
        a, b = ints((50, depth), "float32", -3, 4), ints((columns, depth), "float32", -3, 4, seed=1)
        same(kernel(a, b), a @ b.T)


def test_only_a_gemm_that_may_have_few_rows_gets_a_second_form():
    assert streamed(matmul((M, 256, 256), (64, 64, 32), "float16", "float32", False, True)) == {"B"}
    assert not notes(matmul((256, 256, 256), (64, 64, 32), "float16", "float32"), "cpu-few-rows")
    assert not visit.find(lowered(matmul((1, 256, 256), (64, 64, 32), "float16", "float32")), Multiply)


def test_a_multiply_is_told_the_rows_columns_and_depth_that_exist():
    def limits(shape):
        [multiply] = visit.find(lowered(matmul(shape, (64, 64, 32), "float32", "float32")), Multiply)
        return [limit is not None for limit in (multiply.rows, multiply.columns, multiply.depth)]

    assert limits((128, 128, 128)) == [False, False, False]
    assert limits((100, 128, 100)) == [True, False, True]
    assert limits((128, 100, 128)) == [False, True, False]


def gated(keeps_tile=False):
    @T.prim_func
    def main(
        X: T.Tensor((M, 128), "float32"),
        Packed: T.Tensor((32, 64), "uint8"),
        Scales: T.Tensor((4, 32), "float32"),
        Up: T.Tensor((32, 128), "float32"),
        Y: T.Tensor((M, 32), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, 32)) as row:
            x, w, u = (T.alloc_shared((32, 32), "float32") for _ in range(3))
            packed, scales = T.alloc_shared((32, 16), "uint8"), T.alloc_shared((32,), "float32")
            gate, up = (T.alloc_fragment((32, 32), "float32") for _ in range(2))
            T.fill(gate, 1)
            T.clear(up)
            for step in T.Pipelined(4):
                T.copy(X[row * 32, step * 32], x)
                T.copy(Packed[0, step * 16], packed)
                T.copy(Scales[step, :], scales)
                for i, j in T.Parallel(32, 32):
                    w[i, j] = (packed[i, j // 2] >> j % 2 * 4 & 15) * scales[i]
                T.gemm(x, w, gate, transpose_B=True)
                T.copy(Up[0, step * 32], u)
                T.gemm(x, u, up, transpose_B=True)
            for i, j in T.Parallel(32, 32):
                Y[row * 32 + i, j] = gate[i, j] - 2 * up[i, j] + (u[j, 0] if keeps_tile else 0)

    return main


@pytest.mark.parametrize("keeps_tile", [False, True])
def test_two_gemms_in_a_loop_with_unpacking_before_one(keeps_tile):
    packed, scales, up = (
        ints((32, 64), "uint8", 0, 256),
        ints((4, 32), "float32", 1, 4),
        ints((32, 128), "float32", -3, 4),
    )
    w = np.stack([packed & 15, packed >> 4], -1).reshape(32, 128) * scales.T.repeat(32, 1)
    assert keeps_tile or streamed(gated()) == {"Packed", "Scales", "Up"}
    kernel = tilecore.compile(gated(keeps_tile), -1, "cpu")
    for rows in (1, 2, 4, 33, 60):
        x = ints((rows, 128), "float32", -3, 4, seed=rows)
        same(kernel(x, packed, scales, up), 1 + x @ w.T - 2 * x @ up.T + keeps_tile * up[:, 96])


def finishing(finish):
    """`X @ W.T` in one tile of 16 rows, of which `finish(total, Ends, Y)` stores some."""

    @T.prim_func
    def main(
        X: T.Tensor((16, 32), "float32"),
        W: T.Tensor((32, 32), "float32"),
        Ends: T.Tensor((2,), "int32"),
        Y: T.Tensor((16, 32), "float32"),
    ):
        with T.Kernel(1):
            x, w = T.alloc_shared((16, 32), "float32"), T.alloc_shared((32, 32), "float32")
            total, end = T.alloc_shared((16, 32), "float32"), T.alloc_var("int32", init=Ends[0])
            T.copy(X, x)
            T.copy(W, w)
            T.gemm(x, w, total, transpose_B=True, clear_accum=True)
            T.macro(finish)(total, end, Ends, Y)

    return main


def below_the_end(total, end: T.Ref, Ends, Y):
    for i, j in T.Parallel(16, 32):
        if i < end:
            Y[i, j] = total[i, j]


def below_an_end_that_grows(total, end: T.Ref, Ends, Y):
    for _ in T.serial(Ends[1]):
        end += 1
    for i, j in T.Parallel(16, 32):
        if i < end:
            Y[i, j] = total[i, j]


def turned_over(total, end: T.Ref, Ends, Y):
    for i, j in T.Parallel(16, 32):
        if i < end:
            Y[i, j] = total[15 - i, j]


def less_the_columns_sums(total, end: T.Ref, Ends, Y):
    sums = T.alloc_fragment((32,), "float32")
    T.reduce_sum(total, sums, dim=0)
    for i, j in T.Parallel(16, 32):
        if i < end:
            Y[i, j] = total[i, j] - sums[j]


def on_either_side(total, end: T.Ref, Ends, Y):
    for i, j in T.Parallel(16, 32):
        if i < end:
            Y[i, j] = total[i, j]
        else:
            T.atomic_add(Y[i, j], 2 * total[i, j])


def up_to_the_further_end(total, end: T.Ref, Ends, Y):
    below_the_end = T.alloc_var("int32", init=Ends[1])
    for i, j in T.Parallel(16, 32):
        if i < end:
            Y[i, j] = total[i, j]
    for i, j in T.Parallel(16, 32):
        if i <= below_the_end:
            Y[i, j] += total[i, j]


@pytest.mark.parametrize(
    ("finish", "is_trimmed"),
    [
        (below_the_end, True),
        (up_to_the_further_end, True),
        (below_an_end_that_grows, False),
        (turned_over, False),
        (less_the_columns_sums, False),
        (on_either_side, False),
    ],
)
def test_rows_are_skipped_only_if_no_result_depends_on_them(finish, is_trimmed):
    func, x, w = finishing(finish), ints((16, 32), "float32", -3, 4), ints((32, 32), "float32", -3, 4, seed=1)
    assert bool(notes(func, "cpu-trim-tiles")) == bool(notes(func, "cpu-few-rows")) == is_trimmed
    kernels = [tilecore.compile(func, target=target) for target in ("cpu", "interp")]
    for ends in ((0, 0), (1, 9), (9, 2), (-5, 3), (99, 0)):
        found, expected = np.ones((2, 16, 32), "float32")
        for kernel, y in zip(kernels, (found, expected), strict=True):
            kernel(x, w, np.int32(ends), y)
        same(found, expected)


def test_an_infinity_past_one_operands_end_still_makes_nan():
    @T.prim_func
    def main(A: T.Tensor((16, 8), "float32"), B: T.Tensor((16, 16), "float32"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            a, b, c = (T.alloc_shared((16, 16), "float32") for _ in range(3))
            T.copy(A[0, 0], a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    b = np.ones((16, 16), "float32")
    b[15, 3] = np.inf
    same(run(main, "cpu", np.ones((16, 8), "float32"), b), np.tile(np.where(np.arange(16) == 3, np.nan, 8), (16, 1)))
