"""infer-layouts: every fragment and loop gets a layout, and what no layout serves goes through shared memory."""

import numpy as np
import pytest
from machines import ints, same
from pass_kit import HOPPER, after, names, small

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.ir import build, visit


def inferred(body, **options):
    return after("infer-layouts", small(body, **options)).simulated()


@pytest.mark.parametrize(("is_weighted", "threads"), [(False, 8), (True, 32)])
def test_a_row_that_is_reduced_has_few_threads_unless_each_would_then_hold_more_weights(is_weighted, threads):
    def body(X, Y, n, t):
        x, total = T.alloc_fragment((16, 128), "int32"), T.alloc_fragment((16,), "int32")
        for i, j in T.Parallel(16, 128):
            x[i, j] = X[128 * i + j] * (X[j] if is_weighted else 2)
        T.reduce_sum(x, total, dim=1)
        T.copy(total, Y[0:16])

    layouts = {root.name: layout for root, layout in inferred(body, threads=128, length=2048).launch.layouts.items()}
    assert layouts["total"].replicas == threads


def in_shared(result):
    return [buffer for buffer in visit.buffers(result.launch.body) if buffer.scope is ir.Scope.SHARED]


@pytest.mark.parametrize(
    ("index", "is_exchanged"),
    [(lambda i, n: i, False), (lambda i, n: 63 - i, True), (lambda i, n: (i + n) % 64, True)],
    ids=["own", "reversed", "rotated"],
)
def test_a_fragment_goes_through_shared_memory_only_where_other_threads_hold_its_elements(index, is_exchanged):
    def body(X, Y, n, t):
        x = T.alloc_fragment((64,), "int32")
        T.copy(X, x)
        for i in T.Parallel(64):
            Y[i] = x[i] + 4 * x[index(i, n)]

    result = inferred(body)
    assert result.kernel.level is ir.Level.SCHEDULED and all(loop.layout for loop in result.find(ir.Parallel))
    assert bool(in_shared(result)) == result.says("goes through shared memory") == is_exchanged


def test_a_rows_value_is_held_by_every_thread_that_has_part_of_the_row():
    def body(X, Y, n, t):
        x, total = T.alloc_fragment((4, 16), "int32"), T.alloc_fragment((4,), "int32")
        T.copy(T.view(X, (4, 16)), x)
        T.reduce_sum(x, total, dim=1)
        for i, j in T.Parallel(4, 16):
            Y[16 * i + j] = x[i, j] * total[i]

    result = inferred(body)
    assert not in_shared(result)
    assert {root.name: layout.replicas for root, layout in result.launch.layouts.items()}["total"] == 8


def test_a_loop_that_updates_memory_in_place_is_not_repeated_by_replicas():
    def body(X, Y, n, t):
        x, total = T.alloc_fragment((4, 16), "int32"), T.alloc_fragment((4,), "int32")
        T.copy(T.view(X, (4, 16)), x)
        T.reduce_sum(x, total, dim=1)
        for i in T.Parallel(4):
            Y[i] += 1
            total[i] += Y[i]
        for i, j in T.Parallel(4, 16):
            X[16 * i + j] = x[i, j] + total[i]

    assert [x.layout.replicas for x in inferred(body).find(ir.Parallel) if len(x.body) == 2] == [1]


def test_a_store_to_part_of_a_fragment_keeps_the_rest():
    def body(X, Y, n, t):
        x = T.alloc_fragment((64,), "int32")
        T.copy(X, x)
        if t < 5:
            x[7 * t] = 9
        T.copy(x, Y)

    assert in_shared(inferred(body))


def test_a_fragment_that_two_roles_use_lives_in_shared_memory():
    def body(X, Y, n, t):
        x = T.alloc_fragment((64,), "int32")
        if t < 32:
            T.copy(X, x)
        if t >= 32:
            T.copy(x, Y)

    result = inferred(body, threads=64)
    assert names(in_shared(result)) == ["x"] and result.says("is kept in shared memory")


def test_a_pinned_layout_is_kept_and_followed():
    def body(X, Y, n, t):
        x = T.alloc_fragment((64,), "int32")
        T.annotate_layout({x: T.Fragment((64,), forward_fn=lambda i: (i % 32, i // 32))})
        T.copy(X, x)
        T.copy(x, Y)

    result = inferred(body)
    (pinned,) = result.before.launches[0].layouts.values()
    assert [copy.layout for copy in result.find(ir.Copy)] == [pinned, pinned]


@pytest.mark.parametrize("columns", [16, 5])
def test_a_gemm_that_suits_no_tensor_core_becomes_loops(columns):
    @T.prim_func
    def main(A: T.Tensor((16, 16), "float32"), C: T.Tensor((16, columns), "float32")):
        with T.Kernel(1, threads=32):
            a, c = T.alloc_shared((16, 16), "float32"), T.alloc_fragment((16, columns), "float32")
            T.copy(A, a)
            T.gemm(a, a[:, 0:columns], c, clear_accum=True)
            T.copy(c, C)

    result = after("infer-layouts", main).simulated()
    assert (not result.find(ir.Gemm)) == result.declines("do not suit them") == (columns == 5)


def sectors(layout, positions, nbytes):
    """The sectors of 32 bytes that a warp's first register reaches, in a tensor that is laid out as `positions`."""
    places = (layout.indices(build.const(thread), build.ZERO) for thread in range(32))
    return len({positions[tuple(map(ir.int_of, place))] * nbytes // 32 for place in places})


def first_layout(program):
    (launch,) = tilecore.lower(program, HOPPER, until="infer-layouts").launches
    return next(stmt.layout for stmt in visit.walk(launch.body) if isinstance(stmt, ir.Parallel | ir.Copy))


@pytest.mark.parametrize("through_fragment", [False, True])
def test_a_transposition_fills_whole_sectors_in_both_directions(hopper, through_fragment):
    @T.prim_func
    def main(X: T.Tensor((64, 32), "float32"), Y: T.Tensor((32, 64), "float32")):
        with T.Kernel(1, threads=128):
            if through_fragment:
                x = T.alloc_fragment((64, 32), "float32")
                T.copy(X, x)
                for j, i in T.Parallel(32, 64):
                    Y[j, i] = x[i, j]
            else:
                for i, j in T.Parallel(64, 32):
                    Y[j, i] = X[i, j]

    x, layout = ints((64, 32), "float32"), first_layout(main)
    same(hopper.run(main, x, out_idx=[1]), x.T)
    by_rows, by_columns = np.arange(2048).reshape(64, 32), np.arange(2048).reshape(32, 64).T
    assert (sectors(layout, by_rows, 4), sectors(layout, by_columns, 4)) == (
        16,
        4,
    )  # vectors of four, and single floats


def test_neighbouring_threads_take_neighbouring_elements_of_odd_rows():
    @T.prim_func
    def main(X: T.Tensor((4, 1025), "float16"), Y: T.Tensor((4, 1025), "float16")):
        with T.Kernel(4, threads=128) as row:
            for j in T.Parallel(1024):
                Y[row, j] = X[row, j]

    assert sectors(first_layout(main), np.arange(1024), 2) == 2


def test_one_thread_runs_all_of_a_long_loop_whose_owner_shows():
    @T.prim_func
    def main(X: T.Tensor((72, 128), "int32"), Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            last = T.alloc_var("int32", init=0)
            for i, j in T.Parallel(72, 128):
                last = T.max(last, X[i, j] + i)
            Y[0] = last

    assert tilecore.compile(main, [1], "interp")(np.zeros((72, 128), "int32")) == 71
    after("infer-layouts", main).simulated()


def test_a_fragment_whose_rows_a_serial_loop_takes_in_turn_stays_in_registers():
    def body(X, Y, n, t):
        x, squares = T.alloc_fragment((4, 256), "int32"), T.alloc_fragment((4, 256), "int32")
        total = T.alloc_fragment((4,), "int32")
        T.copy(T.reshape(X, (4, 256)), x)
        for i in T.serial(4):
            for j in T.Parallel(256):
                squares[i, j] = x[i, j] * x[i, j]
        T.reduce_sum(squares, total, dim=1)
        T.copy(total, Y[0:4])

    result = inferred(body, threads=64, length=1024)
    layouts = {root.name: layout for root, layout in result.launch.layouts.items()}
    assert not in_shared(result) and layouts["x"].register_count == 16 and layouts["total"].replicas == 64


@pytest.mark.parametrize(("length", "is_exchanged"), [(32, False), (256, True)])
def test_a_thread_that_walks_along_a_row_holds_it_unless_it_is_too_long(length, is_exchanged):
    def body(X, Y, n, t):
        x, total = T.alloc_fragment((8, length), "int32"), T.alloc_fragment((8,), "int32")
        T.copy(T.reshape(X, (8, length)), x)
        T.clear(total)
        for i in T.Parallel(8):
            for j in T.serial(length):
                total[i] += x[i, j]
                x[i, j] = total[i]
        T.copy(x, T.reshape(Y, (8, length)))

    assert bool(in_shared(inferred(body, threads=128, length=8 * length))) == is_exchanged


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_fragment_that_a_loop_only_reads_goes_to_shared_memory_once(is_changed):
    def body(X, Y, n, t):
        x, y = T.alloc_fragment((256,), "int32"), T.alloc_fragment((32,), "int32")
        T.copy(X, x)
        T.clear(y)
        for k in T.serial(n):
            for j in T.Parallel(32):
                y[j] += x[(j + 9 * k) % 256]
            if is_changed:
                T.fill(x, k)
        T.copy(y, Y[0:32])

    (loop,) = inferred(body, length=256).find(ir.For)
    assert bool(visit.find(loop, ir.Copy)) == is_changed


def test_a_short_load_into_shared_memory_keeps_words_that_can_be_asynchronous():
    def body(X, Y, n, t):
        x = T.alloc_shared((64,), "float16")
        T.copy(X, x)
        for i in T.Parallel(64):
            Y[i] = x[63 - i]

    (copy,) = inferred(body, threads=128, dtype="float16").find(ir.Copy)
    assert copy.layout.registers == ((2, 1),)


def test_overlapping_windows_are_laid_out_to_suit_the_tile_that_they_fill():
    def body(X, Y, n, t):
        windows = T.alloc_shared((32, 64), "int32")
        for k, j in T.Parallel(32, 64):
            windows[k, j] = X[2 * j + k]
        T.copy(windows[n, :], Y[0:64])

    (loop,) = inferred(body, length=256).find(ir.Parallel)
    assert loop.layout.registers[0] == (4, 1)


@pytest.mark.parametrize(("length", "width"), [(192, 2), (256, 4), (1184, 4)])
def test_vectors_are_halved_where_that_keeps_many_threads_from_idling(length, width):
    def body(X, Y, n, t):
        for i in T.Parallel(length):
            Y[i] = X[i] + 1

    (loop,) = inferred(body, length=length).find(ir.Parallel)
    assert loop.layout.registers[0] == (width, 1)


def test_a_transposing_load_stores_vectors():
    def body(X, Y, n, t):
        tile = T.alloc_shared((32, 16), "int32")
        for i, j in T.Parallel(16, 32):
            tile[j, i] = X[32 * i + j] + 1
        for i, j in T.Parallel(32, 16):
            Y[16 * i + j] = tile[i, j]

    load = inferred(body, length=512).find(ir.Parallel)[0]
    assert load.layout.registers[0] == ir.Digit(4, 32)
