"""The breadth of tile programs: operand types and transpositions, eager calls, macros, dynamic shapes."""

import numpy as np
import pytest
from machines import ints, same

import tilecore
import tilecore.language as T


@pytest.mark.parametrize("flip_b", [False, True])
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int8", "float8_e4m3fn"])
def test_gemm_types_and_transpositions(machine, dtype, flip_a, flip_b):
    M, N, K = 64, 96, 128
    total_type = "int32" if dtype == "int8" else "float32"
    a_shape, b_shape = (K, M) if flip_a else (M, K), (N, K) if flip_b else (K, N)

    @T.prim_func
    def main(A: T.Tensor(a_shape, "float32"), B: T.Tensor(b_shape, "float32"), C: T.Tensor((M, N), total_type)):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared(a_shape, dtype)
            b = T.alloc_shared(b_shape, dtype)
            total = T.alloc_fragment((M, N), total_type)
            T.copy(A, a)
            T.copy(B, b)
            T.fill(total, 5)
            T.gemm(a, b, total, transpose_A=flip_a, transpose_B=flip_b)
            T.copy(total, C)

    a, b = ints(a_shape, "float32"), ints(b_shape, "float32", seed=1)
    same(machine.run(main, a, b, out_idx=[2]), 5 + (a.T if flip_a else a) @ (b.T if flip_b else b))


def test_an_eager_function_reads_sizes_from_its_arguments(machine):
    @tilecore.jit(target=machine.target)
    def sum_and_difference(A, B, width: int):
        N = T.const("N")
        A: T.Tensor((N,), T.int32)
        B: T.Tensor((N,), T.int32)
        total = T.empty((N,), T.int32)
        gap = T.empty((N,), T.int32)
        with T.Kernel(T.ceildiv(N, width), threads=64) as block:
            for i in T.Parallel(width):
                at = block * width + i
                total[at] = A[at] + B[at]
                gap[at] = A[at] - B[at]
        return total, gap

    for n in (100, 257):
        a, b = ints(n, "int32"), ints(n, "int32", seed=1)
        same(np.stack(machine.call(lambda a, b: sum_and_difference(a, b, 128), a, b)), np.stack([a + b, a - b]))


def test_one_kernel_serves_every_dynamic_shape(machine):
    M, N, K = T.dynamic("M"), T.dynamic("N"), T.dynamic("K")

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(M, 64), T.ceildiv(N, 64), threads=128) as (row, col):
            a = T.alloc_shared((64, 32), "float16")
            b = T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, 32), num_stages=2):
                T.copy(A[row * 64, step * 32], a)
                T.copy(B[step * 32, col * 64], b)
                T.gemm(a, b, total)
            T.copy(total, C[row * 64, col * 64])

    kernel = machine.build(main, [2])
    for m, n, k in [(64, 64, 32), (70, 136, 200), (1, 8, 8), (33, 17, 51)]:
        a, b = ints((m, k), "float16"), ints((k, n), "float16", seed=1)
        same(machine.call(kernel, a, b), a.astype("float32") @ b)


def test_macros_and_two_launches_in_one_function(machine):
    rows, n = 6, 256

    @T.macro
    def row_sum(Source, row):
        values = T.alloc_fragment((n,), "int32")
        total = T.alloc_fragment((1,), "int32")
        T.copy(Source[row, :], values)
        T.reduce_sum(values, total, dim=0)
        return total

    @T.prim_func
    def main(X: T.Tensor((rows, n), "int32"), Sums: T.Tensor((rows,), "int32"), Y: T.Tensor((rows, n), "int32")):
        with T.Kernel(rows, threads=128) as row:
            Sums[row] = row_sum(X, row)[0]
        with T.Kernel(rows, threads=64) as row:
            for i in T.Parallel(n):
                Y[row, i] = X[row, i] - Sums[rows - 1 - row]

    x = ints((rows, n), "int32")
    sums, y = machine.run(main, x, out_idx=[1, 2])
    same(sums, x.sum(1))
    same(y, x - x.sum(1)[::-1, None])
