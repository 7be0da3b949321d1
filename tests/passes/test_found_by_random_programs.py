"""Programs that random testing showed to be compiled wrongly, cut down. Each must agree with the interpreter."""

import numpy as np
import pytest

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.ir.semantics import numpy_dtype

pytestmark = pytest.mark.parametrize("target", ["cuda-sim:sm_90a", "cuda-sim:sm_80"])


def agrees(func, target, *scalars, **configs):
    """Run on small whole numbers. Scalar parameters come last."""
    results = []
    for where in ("interp", target):
        kernel = tilecore.compile(func, target=where, pass_configs=configs)
        tensors = [param for param in kernel.signature.params if isinstance(param, ir.Buffer)]
        numbers = np.random.default_rng(0)
        results.append([numbers.integers(0, 4, each.dims).astype(numpy_dtype(each.dtype)) for each in tensors])
        kernel(*results[-1], *scalars)
    for want, got in zip(*results, strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_roles_own_barrier_does_not_hold_back_other_threads(target):
    @T.prim_func
    def main(X: T.Tensor((256,), "int32"), Y: T.Tensor((2, 256), "int32")):
        with T.Kernel(1, threads=128):
            first, second = T.alloc_shared((256,), "int32"), T.alloc_shared((256,), "int32")
            held = T.alloc_fragment((256,), "int32")
            if T.get_thread_binding() < 64:
                T.copy(X, first)
                for i in T.Parallel(256):
                    held[i] = first[255 - i]
                T.copy(held, first)
                T.copy(held, Y[0, :])
            for i in T.Parallel(256):
                second[255 - i] = X[i]
            T.copy(second, Y[1, :])

    agrees(main, target)


def test_warpgroups_whose_shares_are_not_whole_swizzles(target):
    @T.prim_func
    def main(A: T.Tensor((64, 32), "float16"), B: T.Tensor((32, 48), "float16"), C: T.Tensor((64, 48), "float32")):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 48), "float16")
            c = T.alloc_fragment((64, 48), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    agrees(main, target)


def test_a_matrix_move_touches_only_what_its_lanes_hold(target):
    @T.prim_func
    def main(X: T.Tensor((16, 16), "float16"), Y: T.Tensor((16, 16), "float16"), rows: T.int32):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((16, 16), "float16")
            T.fill(tile, 1)
            T.copy(X[0:rows, :], tile[0:rows, :])
            T.copy(tile, Y)

    agrees(main, target, 5)


def test_a_loop_that_runs_twice_alike_is_not_taken_to_spin(target):
    @T.prim_func
    def main(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            for _ in T.serial(3):
                left = T.alloc_var("int32", init=1)
                while left > 0:
                    left -= 1
                T.sync_threads()
            Y[T.get_thread_binding()] = 7

    agrees(main, target)


def test_one_thread_runs_all_of_a_long_loop_whose_owner_shows(target):
    @T.prim_func
    def main(X: T.Tensor((72, 128), "int32"), Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            last = T.alloc_var("int32", init=0)
            for i, j in T.Parallel(72, 128):
                last = T.max(last, X[i, j] + i)
            Y[0] = last

    assert tilecore.compile(main, [1], "interp")(np.zeros((72, 128), "int32")) == 71
    agrees(main, target)
