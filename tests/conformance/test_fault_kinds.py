"""One small kernel for each way in which compilers of this kind have gone wrong. docs/checking.md lists them."""

import copy

import numpy as np
import pytest
from machines import ints, same

import tilecore
import tilecore.language as T


def test_barrier_after_shared_histogram(machine):
    """Clearing, counting and reading a shared table are done by different warps."""
    blocks, bins, n = 64, 256, 2048

    @T.prim_func
    def main(Keys: T.Tensor((blocks, n), "int32"), Counts: T.Tensor((blocks, bins), "int32")):
        with T.Kernel(blocks, threads=256) as b:
            table = T.alloc_shared((bins,), "int32")
            T.clear(table)
            for i in T.Parallel(n):
                T.atomic_add(table[Keys[b, i]], 1)
            for i in T.Parallel(bins):
                Counts[b, i] = table[bins - 1 - i]

    keys = ints((blocks, n), "int32", 0, bins)
    want = np.stack([np.bincount(row, minlength=bins)[::-1] for row in keys])
    same(machine.run(main, keys, out_idx=[1]), want)


def test_reuse_across_element_sizes(machine):
    """Two shared arrays with disjoint lifetimes: equal indices are different bytes."""
    blocks, n = 128, 512

    @T.prim_func
    def main(
        Wide: T.Tensor((blocks, n), "float32"),
        Narrow: T.Tensor((blocks, n), "int8"),
        Out: T.Tensor((blocks, n), "float32"),
    ):
        with T.Kernel(blocks, threads=512) as b:
            wide = T.alloc_shared((n,), "float32")
            narrow = T.alloc_shared((n,), "int8")
            held = T.alloc_fragment((n,), "float32")
            for i in T.Parallel(n):
                wide[n - 1 - i] = Wide[b, i]
            for i in T.Parallel(n):
                held[i] = wide[i]
            for i in T.Parallel(n):
                narrow[i] = Narrow[b, i]
            for i in T.Parallel(n):
                Out[b, i] = held[i] + T.cast(narrow[n - 1 - i], "float32")

    wide, narrow = ints((blocks, n), "float32", -999, 999), ints((blocks, n), "int8", -100, 100, seed=1)
    same(machine.run(main, wide, narrow, out_idx=[2]), (wide + narrow)[:, ::-1])


def test_pipeline_trips_fewer_than_stages(machine):
    """Each block reads its own trip count, 0 to 6, for a four-stage loop."""
    blocks, tile, step, most = 7, 64, 32, 6

    @T.prim_func
    def main(
        Trips: T.Tensor((blocks,), "int32"),
        X: T.Tensor((tile, most * step), "float16"),
        W: T.Tensor((most * step, tile), "float16"),
        Out: T.Tensor((blocks, tile, tile), "float32"),
    ):
        with T.Kernel(blocks, threads=128) as b:
            xs = T.alloc_shared((tile, step), "float16")
            ws = T.alloc_shared((step, tile), "float16")
            acc = T.alloc_fragment((tile, tile), "float32")
            T.fill(acc, 1)
            for k in T.Pipelined(Trips[b], num_stages=4):
                T.copy(X[0, k * step], xs)
                T.copy(W[k * step, 0], ws)
                T.gemm(xs, ws, acc)
            T.copy(acc, Out[b, :, :])

    trips = np.arange(blocks, dtype="int32")
    x, w = ints((tile, most * step), "float16"), ints((most * step, tile), "float16", seed=1)
    want = np.stack([1 + x[:, : t * step].astype("float32") @ w[: t * step].astype("float32") for t in trips])
    same(machine.run(main, trips, x, w, out_idx=[3]), want)


def test_layout_short_loop_between_full_loops(machine):
    """A loop over part of a fragment must not shorten the loops over all of it."""
    n, head = 384, 72

    @T.prim_func
    def main(X: T.Tensor((n,), "int32"), Out: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=128):
            f = T.alloc_fragment((n,), "int32")
            for i in T.Parallel(n):
                f[i] = X[i] + 1
            for i in T.Parallel(head):
                f[i] = f[i] * 3
            for i in T.Parallel(n):
                Out[i] = f[i]

    x = ints(n, "int32", 1, 99)
    _, got = machine.run(main, x, np.full(n, -1, "int32"))
    same(got, (x + 1) * np.where(np.arange(n) < head, 3, 1))


def test_collective_reduce_over_three_warps(machine):
    """Neither the row length nor the thread count is a power of two."""
    rows, n = 5, 96

    @T.prim_func
    def main(X: T.Tensor((rows, n), "float32"), Sum: T.Tensor((rows,), "float32"), Max: T.Tensor((rows,), "float32")):
        with T.Kernel(rows, threads=96) as r:
            row = T.alloc_fragment((1, n), "float32")
            total = T.alloc_fragment((1,), "float32")
            peak = T.alloc_fragment((1,), "float32")
            T.copy(X[r : r + 1, :], row)
            T.reduce_sum(row, total, dim=1)
            T.reduce_max(row, peak, dim=1)
            T.copy(total, Sum[r : r + 1])
            T.copy(peak, Max[r : r + 1])

    x = ints((rows, n), "float32", -90, -10)
    x[np.arange(rows), [0, 33, 64, 80, 95]] = -3
    total, peak = machine.run(main, x, out_idx=[1, 2])
    same(total, x.sum(1))
    same(peak, x.max(1))


def test_bounds_store_of_odd_byte_length(machine):
    """A 150-byte store writes its last bytes and nothing after them."""
    n, room = 75, 128

    @T.prim_func
    def main(X: T.Tensor((n,), "float16"), Out: T.Tensor((room,), "float16")):
        with T.Kernel(1, threads=128):
            s = T.alloc_shared((n,), "float16")
            for i in T.Parallel(n):
                s[i] = X[i] + X[i]
            T.copy(s, Out[0:n])

    x = ints(n, "float16", 1, 50)
    _, got = machine.run(main, x, np.full(room, -7, "float16"))
    same(got, np.concatenate([2 * x, np.full(room - n, -7, "float16")]))


def test_index_constant_past_two_gib(machine):
    """Every coordinate is small; only the flattened offset needs 64 bits. Maps 2 GiB."""
    rows, cols = 2050, 1 << 20

    @T.prim_func
    def main(Big: T.Tensor((rows, cols), "int8"), Out: T.Tensor((2, 32), "int8")):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(32):
                Out[0, j] = Big[rows - 1, 9]
                Out[1, j] = Big[rows - 2, j]

    kernel = machine.build(main, [1])
    big = np.zeros((rows, cols), "int8")
    big[-2:, :32] = ints((2, 32), "int8", 1, 100)
    same(machine.call(kernel, big), np.stack([np.full(32, big[-1, 9]), big[-2, :32]]))


def test_alignment_of_small_pipeline_stages(machine):
    """One stage is 96 bytes, so packed stages do not start on 128-byte lines."""
    steps, n = 7, 24

    @T.prim_func
    def main(X: T.Tensor((steps * n,), "float32"), Out: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=128):
            s = T.alloc_shared((n,), "float32")
            acc = T.alloc_fragment((n,), "float32")
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=3):
                T.copy(X[k * n : (k + 1) * n], s)
                for i in T.Parallel(n):
                    acc[i] = acc[i] * 2 + s[i]
            T.copy(acc, Out)

    x = ints(steps * n, "float32")
    same(machine.run(main, x, out_idx=[1]), 2.0 ** np.arange(steps)[::-1] @ x.reshape(steps, n))


def test_arithmetic_floor_division_signs(machine):
    """// and % round down for every sign: run-time, constant and index operands."""
    n = 128

    @T.prim_func
    def main(P: T.Tensor((n,), "int32"), Q: T.Tensor((n,), "int32"), Out: T.Tensor((6, n), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(n):
                Out[0, i] = P[i] // Q[i]
                Out[1, i] = P[i] % Q[i]
                Out[2, i] = P[i] // 8
                Out[3, i] = P[i] % -5
                Out[4, i] = (i - 70) // 6
                Out[5, i] = P[(i - 70) % 9]

    i = np.arange(n)
    p, q = (i - 64).astype("int32"), np.resize(np.array([3, -3, 7, -7, 1, -1, 16], "int32"), n)
    want = np.stack([p // q, p % q, p // 8, p % -5, (i - 70) // 6, p[(i - 70) % 9]])
    same(machine.run(main, p, q, out_idx=[2]), want)


def test_rewrite_repeated_condition(machine):
    """The same test, written three times, changes its answer between the three."""
    n = 16

    @T.prim_func
    def main(Credit: T.Tensor((n,), "int32"), Sold: T.Tensor((n,), "int32")):
        with T.Kernel(n, threads=1) as b:
            if Credit[b] >= 5:
                Credit[b] -= 5
                Sold[b] += 1
            if Credit[b] >= 5:
                Credit[b] -= 5
                Sold[b] += 1
            if Credit[b] >= 5:
                Credit[b] -= 5
                Sold[b] += 1

    start = np.arange(n, dtype="int32")
    credit, sold = machine.run(main, start.copy(), np.zeros(n, "int32"))
    same(credit, start % 5)
    same(sold, start // 5)


def test_frontend_variable_initialised_in_loop(machine):
    """init= is evaluated where it is written, on every pass through the loop."""
    blocks, steps = 4, 6

    @T.prim_func
    def main(X: T.Tensor((blocks, steps), "int32"), Out: T.Tensor((blocks, steps), "int32")):
        with T.Kernel(blocks, threads=1) as b:
            total = T.alloc_var("int32", init=b * 100)
            for k in T.serial(steps):
                before = T.alloc_var("int32", init=total * 2 + k)
                fresh = T.alloc_var("int32", init=3)
                total += X[b, k]
                fresh += X[b, k]
                Out[b, k] = before + fresh

    x = ints((blocks, steps), "int32", 1, 20)
    total = 100 * np.arange(blocks)[:, None] + x.cumsum(1) - x
    same(machine.run(main, x, out_idx=[1]), total * 2 + np.arange(steps) + 3 + x)


def test_cache_key_sees_captured_values(machine):
    """Same text and name; the captured constants are one float32 step apart."""

    def make(scale):
        @T.prim_func
        def main(X: T.Tensor((64,), "float32"), Out: T.Tensor((64,), "float32")):
            with T.Kernel(1, threads=64):
                for i in T.Parallel(64):
                    Out[i] = X[i] * scale

        return main

    scales = [1.5, 1.5 + 2.0**-23, 1.5]
    kernels = [machine.build(make(s), [1]) for s in scales]
    x = (2.0 ** (np.arange(64) % 8)).astype("float32")
    for kernel, s in zip(kernels, scales, strict=True):
        same(machine.call(kernel, x), x * np.float32(s))


def test_state_options_are_not_modified(machine):
    """Compiling twice with the same option objects leaves them as they were."""

    def make(shift):
        @T.prim_func
        def main(X: T.Tensor((32,), "int32"), Out: T.Tensor((32,), "int32")):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(32):
                    Out[i] = X[i] + shift

        return main

    options = {"out_idx": [-1], "pass_configs": {"tl.disable_warp_specialized": True}, "compile_flags": ["-O2"]}
    original = copy.deepcopy(options)
    shifts = [3, 1 << 29]
    kernels = [machine.build(make(s), **options) for s in shifts]
    assert options == original
    x = ints(32, "int32")
    for kernel, s in zip(kernels, shifts, strict=True):
        same(machine.call(kernel, x), x + s)


def test_device_launch_uses_current_stream(machine):
    """A launch on any stream but the current one is missing from a captured graph."""
    n = 256

    @T.prim_func
    def main(Count: T.Tensor((n,), "int32")):
        with T.Kernel(2, threads=128) as b:
            for i in T.Parallel(128):
                Count[b * 128 + i] += i + 1

    kernel = machine.build(main)
    count = machine.put(np.zeros(n, "int32"))
    kernel(count)
    if machine.is_gpu:
        import torch

        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            kernel(count)
        for _ in range(3):
            graph.replay()
        torch.cuda.synchronize()
    else:  # No streams here: check only that launches stay in order.
        for _ in range(3):
            kernel(count)
    same(machine.get(count), 4 * (np.arange(n) % 128 + 1))


def test_arguments_that_do_not_fit_are_refused(machine):
    """Each bad argument has enough bytes, so an unchecked launch returns quietly."""
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n, 8), "float32"), Y: T.Tensor((n, 8), "float32"), Out: T.Tensor((n, 8), "float32")):
        with T.Kernel(n, threads=32) as r:
            for j in T.Parallel(8):
                Out[r, j] = X[r, j] - Y[r, j]

    kernel = machine.build(main, [2])
    x, y = ints((8, 8), "float32"), ints((8, 8), "float32", seed=1)
    same(machine.call(kernel, x, y), x - y)
    bad = {
        "rank": machine.put(ints((8, 8, 2), "float32")),
        "fixed extent": machine.put(ints((8, 9), "float32")),
        "shared extent": machine.put(ints((9, 8), "float32")),
        "dtype": machine.put(ints((8, 8), "int32")),
        "strides": machine.put(y).T,
    }
    for what, arg in bad.items():
        with pytest.raises(tilecore.TileError, match=r"\bY\b"):
            kernel(machine.put(x), arg)
            pytest.fail(f"wrong {what} was accepted")
    same(machine.call(kernel, x, y), x - y)


def test_rewrite_of_a_guarded_store_keeps_other_iterations_writes(machine):
    """An iteration whose guard fails must not put the element's old value back."""

    @T.prim_func
    def main(X: T.Tensor((4, 32), "int32"), Found: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=64):
            found = T.alloc_fragment((4,), "int32")
            T.clear(found)
            for i, j in T.Parallel(4, 32):
                if X[i, j] > 0:
                    found[i] = 1
            T.copy(found, Found)

    x = np.zeros((4, 32), "int32")
    x[1, 7] = x[3, 20] = 1
    same(machine.run(main, x, out_idx=1), [0, 1, 0, 1])


def test_threads_that_disagree_on_an_operand_are_refused(machine):
    """Each warp would copy only its own share of another row."""

    @T.prim_func
    def main(X: T.Tensor((4, 128), "float32"), Y: T.Tensor((4, 128), "float32")):
        with T.Kernel(1, threads=128):
            warp = T.get_thread_binding() // 32
            T.copy(X[warp, :], Y[warp, :])

    with pytest.raises(tilecore.TileError, match=r"(?s)thread.*T\.copy\(X\[warp"):
        machine.call(machine.build(main, [1]), ints((4, 128), "float32"))
