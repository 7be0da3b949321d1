"""How many threads a block gets, and which of them loads what."""

import numpy as np
import pytest
from machines import ints, notes, programs, same

import tilecore.language as T


@pytest.mark.parametrize("off", [False, True])
def test_a_block_whose_accumulator_would_spill_gets_more_threads(hopper, off):
    program = programs.matmul(T, 128, 256, 64, "float16", "float32", True, (128, 256, 32), 2, 128)
    kernel = hopper.build(program, [2], pass_configs={"tilecore.cuda.disable_widening": off})
    a, b = ints((128, 64), "float16"), ints((256, 64), "float16", seed=1)
    same(hopper.call(kernel, a, b), a.astype("float64") @ b.T)
    assert ("256 threads do the work of 128" in notes(kernel, "widen-blocks")) != off


@pytest.mark.parametrize("how", ["index", "atomic", "variable"])
def test_a_program_that_can_count_its_threads_keeps_them(hopper, how):
    @T.prim_func
    def main(X: T.Tensor((8192,), "int32"), Y: T.Tensor((8192,), "int32"), Count: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32):
            x, mine = T.alloc_fragment((8192,), "int32"), T.alloc_var("int32", init=0)
            T.copy(X, x)
            T.copy(x, Y)
            if how == "index":
                for _ in T.Parallel(64):
                    T.atomic_max(Count[0], T.get_thread_binding() + 1)
            elif how == "atomic":
                T.atomic_add(Count[0], 1)
            else:
                for _ in T.Parallel(1024):
                    mine += 1
                Count[0] = mine

    x = ints(8192, "int32")
    _, y, count = hopper.run(main, x, np.zeros_like(x), np.zeros(1, "int32"))
    same(y, x)
    assert count == 32


@pytest.mark.parametrize("named", [False, True])
def test_gathered_rows_are_loaded_along_their_length(hopper, named):
    @T.prim_func
    def main(X: T.Tensor((100, 128), "float16"), Rows: T.Tensor((128,), "int32"), Y: T.Tensor((128, 128), "float16")):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((64, 128), "float16")
            for k in T.Pipelined(2, num_stages=2):
                for i, j in T.Parallel(64, 128):
                    if named:
                        row = Rows[k * 64 + i]
                        x[i, j] = X[row, j]
                    else:
                        x[i, j] = X[Rows[k * 64 + i], j]
                T.copy(x, Y[k * 64, 0])

    kernel, x, rows = hopper.build(main, [2]), ints((100, 128), "float16"), ints(128, "int32", 0, 100)
    same(hopper.call(kernel, x, rows), x[rows])
    assert "cp_async_16_or_zeros(shared" in kernel.get_kernel_source()


@pytest.mark.parametrize("depends", [False, True])
def test_an_asynchronous_copy_starts_before_a_load_that_it_does_not_depend_on(hopper, depends):
    @T.prim_func
    def main(X: T.Tensor((2, 1024), "float32"), Y: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            first, second = T.alloc_shared(1024, "float32"), T.alloc_shared(1024, "float32")
            T.fill(second, 5)
            for i in T.Parallel(1024):
                first[i] = X[0, i] * (second[1023 - i] if depends else 5)
            T.copy(X[1, :], second)
            for i in T.Parallel(1024):
                Y[i] = first[1023 - i] + second[1023 - i]

    kernel, x = hopper.build(main, [1]), ints((2, 1024), "float32")
    same(hopper.call(kernel, x), (5 * x[0] + x[1])[::-1])
    source = kernel.get_kernel_source()
    assert (source.index("cp_async_16(shared") > source.index("X_vector")) == depends
