"""cpu-forward-locals and cpu-transpose-runs: threads that each read neighbours need no gather, and keep their order."""

import numpy as np
import pytest
from cpu_kit import lowered, run
from machines import ints, same

import tilecore
import tilecore.language as T
from tilecore.ir import static, visit


def spread_out(shape, dtype="float32"):
    """Numbers whose sum depends on the order."""
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape) * 10.0 ** rng.integers(-3, 3, shape)).astype(dtype)


def by_rows(rows, length, dtype):
    @T.prim_func
    def main(W: T.Tensor((rows, length), dtype), Y: T.Tensor((rows,), "float32")):
        with T.Kernel(T.ceildiv(rows, 64), threads=64) as block:
            row, total = block * 64 + T.get_thread_binding(), T.alloc_var("float32", init=0)
            for k in T.serial(length):
                total += W[row, k]
            Y[row] = total

    return main


@pytest.mark.parametrize(("length", "dtype"), [(77, "float32"), (256, "float16"), (T.dynamic("n"), "float32")])
def test_a_thread_for_each_row(arch, length, dtype):
    w = spread_out((100, length if isinstance(length, int) else 45), dtype)
    same(run(by_rows(100, length, dtype), arch, w), w.astype("float32").cumsum(1)[:, -1])


def by_teams(run_length, shift=0):
    @T.prim_func
    def main(
        W: T.Tensor((4, 48 * run_length), "float32"), X: T.Tensor((48 * run_length,), "float32"), Y: T.Tensor((64,))
    ):
        with T.Kernel(1, threads=64):
            t, total = T.get_thread_binding(), T.alloc_var("float32", init=0)
            w, x = (T.alloc_local((run_length,), "float32") for _ in "wx")
            for step in T.serial(3):
                for v in T.vectorized(run_length):
                    w[v] = W[t // 16, (step * 16 + t % 16) * run_length + v]
                    x[v] = X[(step * 16 + t % 16) * run_length + v]
                if shift:
                    w[1] = shift
                for v in T.serial(run_length):
                    total += w[v] * x[v]
            Y[t] = total

    return main


@pytest.mark.parametrize(("run_length", "shift"), [(4, 0), (6, 0), (8, 0), (4, 5)])
def test_a_team_for_each_row(arch, run_length, shift):
    w, x = spread_out((4, 48 * run_length)), 2 ** ints((48 * run_length,), "float32", -2, 3)
    func = by_teams(run_length, shift)
    same(run(func, arch, w, x), run(func, "interp", w, x))


def with_two_sums(threads, is_weighted):
    @T.prim_func
    def main(W: T.Tensor((3, threads * 4), "float32"), Y: T.Tensor((2, threads), "float32")):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            total, most = T.alloc_var("float32", init=t), T.alloc_var("float32", init=-t)
            for step in T.serial(3):
                for v in T.serial(4):
                    total += W[step, t * 4 + v] * W[2 - step, t * 4 + v]
                    most = T.max(most * (0.5 * t if is_weighted else 0.5), total)
            Y[0, t], Y[1, t] = total, most

    return main


@pytest.mark.parametrize(("threads", "is_weighted"), [(8, False), (96, False), (256, False), (64, True)])
def test_sums_that_are_held_in_another_order_return_to_their_threads(arch, threads, is_weighted):
    func, w = with_two_sums(threads, is_weighted), ints((3, threads * 4), "float32", -9, 9)
    same(run(func, arch, w), run(func, "interp", w))
    assert ("held" in {buffer.name for buffer in visit.buffers(lowered(func, "cpu-transpose-runs"))}) != is_weighted


@pytest.mark.parametrize("length", [16, 18, 44, 512])
def test_a_thread_sums_products_of_bytes_four_at_a_time(arch, length):
    @T.prim_func
    def main(W: T.Tensor((40, length), "int8"), X: T.Tensor((length,), "uint8"), Y: T.Tensor((40,), "int32")):
        with T.Kernel(1, threads=40):
            t, total = T.get_thread_binding(), T.alloc_var("int32", init=7)
            for k in T.serial(length):
                total += T.cast(W[t, k], "int32") * T.cast(X[k], "int32")
            Y[t] = total

    w, x = ints((40, length), "int8", -128, 127), ints((length,), "uint8", 0, 255)
    same(run(main, arch, w, x), 7 + w.astype("int32") @ x.astype("int32"))
    terms = next(x for x in visit.buffers(lowered(main, "cpu-transpose-runs")) if x.name == "terms")
    assert static(terms.shape[1]) == {16: 4, 18: 16, 44: 8, 512: 32}[length]


@pytest.mark.parametrize("func", [by_rows(128, 96, "float32"), by_rows(128, 256, "bfloat16"), by_teams(4), by_teams(8)])
@pytest.mark.parametrize("target", ["cpu:avx2", "cpu:avx512"])
def test_nothing_is_gathered(func, target):
    kernel = tilecore.compile(func, -1, target)
    assert "gather" not in kernel.get_kernel_source()
    assert [note.source for note in kernel.report.notes] == ["cpu-transpose-runs"]


def test_only_an_array_that_passes_values_on_unchanged_is_dropped():
    def arrays(func):
        return {buffer.name for buffer in visit.buffers(lowered(func, "cpu-forward-locals"))} & {"w", "x"}

    assert (arrays(by_teams(4)), arrays(by_teams(4, shift=5))) == (set(), {"w"})


@pytest.mark.parametrize("is_reversed", [False, True])
def test_an_array_still_holds_what_was_read_before_a_store(is_reversed):
    @T.prim_func
    def main(X: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=32):
            t, held = T.get_thread_binding(), T.alloc_local((8,), "int32")
            for v in T.serial(8):
                held[v] = X[8 * t + v]
            for v in T.serial(8):
                X[8 * t + v] = held[7 - v if is_reversed else v] + 1

    x = np.arange(256, dtype="int32")
    tilecore.compile(main, target="cpu")(x)
    same(x, np.arange(256).reshape(32, 8)[:, :: -1 if is_reversed else 1].ravel() + 1)


def test_threads_that_read_each_others_sums_stay_in_step():
    @T.prim_func
    def main(W: T.Tensor((128, 40), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            t, sums = T.get_thread_binding(), T.alloc_shared((41, 128), "int32")
            sums[0, t] = 0
            for k in T.serial(40):
                sums[k + 1, t] = sums[k, 127 - t] + W[t, k]
            Y[t] = sums[40, t]

    w = ints((128, 40), "int32", -99, 99)
    same(run(main, "cpu", w), w[:, 1::2].sum(1) + w[::-1, ::2].sum(1))


def test_a_value_that_all_threads_read_is_read_before_one_of_them_stores_there():
    @T.prim_func
    def main(W: T.Tensor((64, 40), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            t, sums = T.get_thread_binding(), T.alloc_shared((64,), "int32")
            sums[t] = 1
            for k in T.serial(40):
                first = sums[0]
                sums[t] = first + W[t, k]
            Y[t] = sums[t]

    w = ints((64, 40), "int32", -99, 99)
    same(run(main, "cpu", w), 1 + w[0, :-1].sum() + w[:, -1])


def test_a_store_through_a_view_of_an_array_is_kept():
    @T.prim_func
    def main(X: T.Tensor((32, 4), "int32"), Y: T.Tensor((32, 4), "int32")):
        with T.Kernel(1, threads=32):
            t, held = T.get_thread_binding(), T.alloc_local((4,), "int32")
            T.copy(X[t, :], held)
            T.view(held, (2, 2))[1, t % 2] = -1
            T.copy(held, Y[t, :])

    x = ints((32, 4), "int32", 0, 99)
    same(run(main, "cpu", x), np.where(np.arange(4) == 2 + np.arange(32)[:, None] % 2, -1, x))


def test_a_loop_that_carries_nothing_runs_along_memory(arch):
    @T.prim_func
    def main(X: T.Tensor((4, 500), "float16"), Y: T.Tensor((4, 500), "float16")):
        with T.Kernel(1, threads=128):
            t, held = T.get_thread_binding(), T.alloc_local((8,), "float16")
            scale = X[t // 32, t % 32]
            for step in T.serial(2):
                T.copy(X[t // 32, (step * 32 + t % 32) * 8], held)
                for v in T.serial(8):
                    held[v] *= scale
                T.copy(held, Y[t // 32, (step * 32 + t % 32) * 8])

    x = ints((4, 500), "float16", -9, 9)
    same(run(main, arch, x), x * x[:, np.arange(500) // 8 % 32])
    assert "scatter" not in tilecore.compile(main, -1, arch).get_kernel_source()
