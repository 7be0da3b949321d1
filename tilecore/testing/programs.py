"""The conformance suite's programs. Their inputs are small whole numbers, so the order of a sum does not show."""

# A kernel's annotations are values, and its variables hold IR: neither means to mypy what it means to tilecore.
# mypy: ignore-errors

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

import tilecore.language as T


@attrs.frozen
class Case:
    func: Any
    out_idx: Sequence[int]
    calls: Sequence[tuple[Any, ...]]
    tolerance: float = 0
    is_optional: bool = False  # a backend may refuse it with `UnsupportedError`


def _numbers(shape, dtype="float32", low=-4, high=5):
    return np.random.default_rng(list(np.atleast_1d(shape))).integers(low, high, shape).astype(dtype)


def dynamic_size():
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), scale: T.float32, Y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 64), threads=32) as block:
            for i in T.Parallel(64):
                Y[block * 64 + i] = X[block * 64 + i] * scale + 1

    return Case(main, [2], [(_numbers(size), 0.5) for size in (65, 0, 1, 63, 200)])


def bounds_of_each_axis():
    @T.prim_func
    def main(X: T.Tensor((20, 24), "float32"), Y: T.Tensor((32, 32), "float32"), Z: T.Tensor((20, 24), "float32")):
        with T.Kernel(2, 2, threads=32) as (row, column):
            tile = T.alloc_shared((16, 16), "float32")
            T.copy(X[row * 16, column * 16], tile)
            T.copy(tile, Y[row * 16, column * 16])
            T.copy(tile, Z[row * 16, column * 16])

    return Case(main, [2, 1], [(_numbers((20, 24), low=1),)])


def _matmul(dtype, transpose_b, stages):
    k = T.dynamic("k")
    b_shape, b_tile = ((48, k), (32, 16)) if transpose_b else ((k, 48), (16, 32))

    @T.prim_func
    def main(A: T.Tensor((40, k), dtype), B: T.Tensor(b_shape, dtype), C: T.Tensor((40, 48), "float32")):
        with T.Kernel(2, 2, threads=32) as (i, j):
            a, b = T.alloc_shared((32, 16), dtype), T.alloc_shared(b_tile, dtype)
            c = T.alloc_fragment((32, 32), "float32")
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(k, 16), num_stages=stages):
                T.copy(A[i * 32, step * 16], a)
                T.copy(B[j * 32, step * 16] if transpose_b else B[step * 16, j * 32], b)
                T.gemm(a, b, c, transpose_B=transpose_b)
            T.copy(c, C[i * 32, j * 32])

    shapes = [((40, depth), (48, depth) if transpose_b else (depth, 48)) for depth in (16, 80)]
    return Case(main, [2], [(_numbers(a, dtype), _numbers(b, dtype)) for a, b in shapes])


def pipelined_matmul():
    return _matmul("float16", transpose_b=False, stages=3)


def transposed_matmul():
    return _matmul("float32", transpose_b=True, stages=0)


def matmul_between_elementwise_steps():
    @T.prim_func
    def main(A: T.Tensor((96, 32), "float16"), B: T.Tensor((32, 32), "float16"), C: T.Tensor((96, 32), "float32")):
        with T.Kernel(3, threads=32) as block:
            a, b = T.alloc_shared((32, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c = T.alloc_fragment((32, 32), "float32")
            for i, j in T.Parallel(32, 32):
                a[i, j] = A[block * 32 + i, j] + 1
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            for i, j in T.Parallel(32, 32):
                C[block * 32 + i, j] = T.max(c[i, j], 0)

    return Case(main, [2], [(_numbers((96, 32), "float16"), _numbers((32, 32), "float16"))])


def softmax():
    @T.prim_func
    def main(X: T.Tensor((16, 96), "float32"), Y: T.Tensor((16, 96), "float32")):
        with T.Kernel(2, threads=64) as block:
            x = T.alloc_fragment((8, 96), "float32")
            peak, total = T.alloc_fragment((8,), "float32"), T.alloc_fragment((8,), "float32")
            T.copy(X[block * 8, 0], x)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(8, 96):
                x[i, j] = T.exp(x[i, j] - peak[i])
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(8, 96):
                x[i, j] = x[i, j] / total[i]
            T.copy(x, Y[block * 8, 0])

    return Case(main, [1], [(_numbers((16, 96)),)], tolerance=1e-5)


def accumulating_reduction():
    @T.prim_func
    def main(X: T.Tensor((24, 32), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=64):
            x, total = T.alloc_fragment((8, 32), "float32"), T.alloc_fragment((32,), "float32")
            T.fill(total, 100)
            for step in T.serial(3):
                T.copy(X[step * 8, 0], x)
                T.reduce_sum(x, total, dim=0, clear=False)
            T.copy(total, Y)

    return Case(main, [1], [(_numbers((24, 32)),)])


def two_launches_in_place():
    @T.prim_func
    def main(X: T.Tensor((64,), "float32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(2, threads=32) as block:
            for i in T.Parallel(32):
                X[block * 32 + i] = X[block * 32 + i] + 1
        with T.Kernel(2, threads=32) as block:
            for i in T.Parallel(32):
                Y[block * 32 + i] = X[(1 - block) * 32 + i] * 2

    return Case(main, [], [(_numbers(64), np.zeros(64, "float32"))])


def integer_arithmetic():
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), divisor: T.int32, Y: T.Tensor((3, 64), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                Y[0, i] = X[i] // divisor
                Y[1, i] = X[i] % divisor
                Y[2, i] = T.cast(T.cast(X[i], "float32") * 0.3, "int32")

    return Case(main, [2], [(_numbers(64, "int32", -50, 50), divisor) for divisor in (7, -3)])


def unsigned_conversions():
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((3, 64), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                Y[0, i] = T.cast(T.cast(X[i], "uint32"), "float32")
                Y[1, i] = T.cast(T.cast(T.cast(X[i] + 50, "float32") * 2.5, "uint8"), "float32")
                Y[2, i] = T.cast(X[i] > 0, "float32")

    return Case(main, [1], [(_numbers(64, "int32", -50, 50),)])


def gather():
    @T.prim_func
    def main(X: T.Tensor((16,), "float32"), At: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                Y[i] = X[At[i]]

    return Case(main, [2], [(_numbers(16, low=1), _numbers(64, "int32", -2, 18))])


def variables_and_control_flow():
    @T.prim_func
    def main(X: T.Tensor((4,), "int32"), Steps: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=32):
            for k in T.serial(4):
                value, steps = T.alloc_var("int32", X[k]), T.alloc_var("int32")
                while value > 1:
                    value = T.if_then_else(value % 2 == 0, value // 2, 3 * value + 1)
                    steps += 1
                    if steps == 12:
                        break
                Steps[k] = steps

    return Case(main, [1], [(np.array([1, 6, 27, 8], "int32"),)])


def scan():
    @T.prim_func
    def main(X: T.Tensor((8, 40), "float32"), Y: T.Tensor((8, 40), "float32")):
        with T.Kernel(1, threads=64):
            x = T.alloc_shared((8, 40), "float32")
            T.copy(X, x)
            T.cumsum(x, dim=1, reverse=True)
            T.copy(x, Y)

    return Case(main, [1], [(_numbers((8, 40)),)], is_optional=True)


def histogram():
    @T.prim_func
    def main(X: T.Tensor((100,), "int32"), Counts: T.Tensor((8,), "int32")):
        with T.Kernel(2, threads=32) as block:
            for i in T.Parallel(50):
                T.atomic_add(Counts[X[block * 50 + i]], 1)

    return Case(main, [], [(_numbers(100, "int32", -1, 9), np.zeros(8, "int32"))], is_optional=True)


def threads_and_shuffles():
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            shared = T.alloc_shared((64,), "int32")
            thread = T.get_thread_binding()
            shared[thread] = X[thread] + thread
            Y[thread] = T.shfl_xor(shared[63 - thread], 5)

    return Case(main, [1], [(_numbers(64, "int32"),)], is_optional=True)


def every_thread_runs_a_scalar_statement():
    @T.prim_func
    def main(Count: T.Tensor((1,), "int32")):
        with T.Kernel(3, threads=64):
            T.atomic_add(Count[0], 1)

    return Case(main, [], [(np.zeros(1, "int32"),)], is_optional=True)


CASES: dict[str, Callable[[], Case]] = {
    case.__name__: case
    for case in (
        dynamic_size, bounds_of_each_axis, pipelined_matmul, transposed_matmul, softmax, accumulating_reduction,
        two_launches_in_place, integer_arithmetic, gather, variables_and_control_flow, scan, histogram,
        threads_and_shuffles, every_thread_runs_a_scalar_statement, matmul_between_elementwise_steps,
        unsigned_conversions,
    )
}  # fmt: skip
