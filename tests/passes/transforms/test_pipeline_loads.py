"""pipeline-loads: a pipelined loop starts its loads some iterations ahead, and other loads are awaited late."""

import numpy as np
import pytest
from machines import ints, same
from pass_kit import AMPERE, after, kinds, small

import tilecore.language as T
from tilecore import ir


def pipelined(case, stages=3, length=64, configs=None):
    @T.prim_func
    def main(
        X: T.Tensor((8, length), "int32"), Rows: T.Tensor((8,), "int32"), Y: T.Tensor((8, 64), "int32"), n: T.int32
    ):
        with T.Kernel(1, threads=32):
            x, row, t = T.alloc_shared((length,), "int32"), T.alloc_var("int32", init=0), T.get_thread_binding()
            if case == "skipped" or case == "used after":
                T.clear(x)
            for k in T.Pipelined(n, num_stages=stages):
                if case == "a break" and k == 2:
                    break
                if case == "an inner loop":
                    for _ in T.serial(2):
                        T.copy(X[k, :], x)
                        Y[k, t] += x[63 - t]
                elif case == "under a test":
                    if Rows[k] > 0:
                        T.copy(X[k, :], x)
                        Y[k, t] += x[63 - t]
                else:
                    if case == "half":
                        T.copy(X[k, 32:64], x[32:64])
                    elif case != "skipped" or k != 1:
                        T.copy(
                            X[
                                Rows[k] if case in ("gathered", "stored row") else row if case == "computed row" else k,
                                :,
                            ],
                            x,
                        )
                    Y[k, t] += x[63 - t]
                if case == "computed row":
                    row = x[0]
                elif case == "stored row":
                    Rows[k + 1] = x[0]
                elif case == "stored source":
                    X[k + 1, 63 - t] = 9
                elif case == "a return" and k == 2:
                    T.thread_return()
                elif case == "loaded twice":
                    T.copy(X[7 - k, :], x)
                    Y[k, t + 32] = x[t]
            if case == "used after":
                Y[7, t] = x[t]

    return after("pipeline-loads", main, configs, AMPERE)


def versions(result):
    """The stages of each shared buffer."""
    return [alloc.buffer.dims[:-1] for alloc in result.find(ir.Alloc) if alloc.buffer.name == "x"]


@pytest.mark.parametrize("case", ["plain", "gathered", "under a test"])
@pytest.mark.parametrize("stages", [2, 4])
def test_loads_run_ahead_for_any_number_of_iterations(case, stages):
    result = pipelined(case, stages).simulated(-1, 0, 1, 2, 7)
    assert versions(result) == [(stages,)]
    assert [wait.pending for wait in result.find(ir.Wait)] == [stages - 2, 0]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        *((case, "may end early") for case in ("a break", "a return")),
        *((case, "depends on what the loop computes") for case in ("computed row", "stored row", "stored source")),
        *((case, "also used elsewhere") for case in ("used after", "loaded twice", "skipped", "an inner loop")),
    ],
)
def test_a_load_that_cannot_run_ahead_stays(case, reason):
    result = pipelined(case).simulated(5)
    assert versions(result) == [()] and result.declines(reason)


def test_a_load_of_part_of_a_buffer_stays():
    assert versions(pipelined("half").simulated()) == [()]


def test_a_loop_gets_the_stages_that_fit():
    result = pipelined("plain", stages=4, length=16384)
    assert versions(result) == [(2,)] and result.declines("room for only 2")


def test_it_can_be_switched_off():
    assert not pipelined("plain", configs={"tilecore.disable_pipelining": True}).changed


@pytest.mark.parametrize("between", ["other work", "a read", "a store to the source", "a barrier", "a branch"])
def test_any_other_load_is_awaited_at_the_first_statement_that_may_need_it(between):
    def body(X, Y, n, t):
        x = T.alloc_shared((64,), "int32")
        T.copy(X, x)
        if between == "other work":
            Y[t + 32] = 9
        elif between == "a read":
            Y[t + 32] = x[t]
        elif between == "a store to the source":
            X[t] = 9
        elif between == "a barrier":
            T.sync_threads(1, 32)
        elif n + t > 9:
            T.thread_return()
        Y[t] = x[63 - t] if between != "a branch" else x[t % 2]

    order = kinds(after("pipeline-loads", small(body), target=AMPERE).simulated().launch.body)
    assert order[1:3] == ["Async", "Store" if between == "other work" else "Commit"] and "Wait" in order


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_loops_copy_is_asynchronous_only_if_work_can_overlap_it(overlaps):
    def body(X, Y, n, t):
        tile, scale = T.alloc_shared(64, "int32"), T.alloc_fragment(64, "int32")
        for k in T.serial(2):
            if not overlaps:
                T.fill(scale, k + 2)
            T.copy(X, tile)
            if overlaps:
                T.fill(scale, k + 2)
            for i in T.Parallel(64):
                Y[i] += tile[63 - i] * scale[i]

    assert len(after("pipeline-loads", small(body)).simulated().find(ir.Async)) == overlaps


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


def test_a_load_is_not_started_before_the_store_that_it_reads(machine):
    @T.prim_func
    def main(X: T.Tensor((6, 64, 64), "float16")):
        with T.Kernel(1, threads=128):
            x, y = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            for k in T.Pipelined(5, num_stages=3):
                T.copy(X[k, :, :], x)
                for i, j in T.Parallel(64, 64):
                    y[i, j] = x[j, i] + 1
                T.copy(y, X[k + 1, :, :])

    x = ints((6, 64, 64), "float16")
    want = [(x[0].T if k % 2 else x[0]) + k for k in range(6)]
    same(machine.run(main, x)[0], np.stack(want))


def test_a_count_that_the_loop_changes_is_read_once():
    def body(X, Y, n, t):
        x, count = T.alloc_shared((32,), "int32"), T.alloc_var("int32", init=n)
        for k in T.Pipelined(count, num_stages=2):
            T.copy(X[32 * k], x)
            count -= 1
            Y[t] += x[31 - t]

    def unnamed(pipeline):
        return pipeline.without("promote-variables").without("forward-names")

    result = after("pipeline-loads", small(body, length=128), target=AMPERE, edit=unnamed)
    assert versions(result.simulated(4)) == [(2,)]


@pytest.mark.parametrize(
    ("blocks", "count", "switch", "stages"),
    [(1, 16, False, 8), (1, 5, False, 5), (2000, 16, False, 2), (1, 16, True, 2)],
)
def test_a_small_grid_with_no_gemm_loads_further_ahead_than_it_asks(blocks, count, switch, stages):
    def body(X, Y, n, t):
        tile, total = T.alloc_shared((32,), "int32"), T.alloc_var("int32")
        for k in T.Pipelined(count, num_stages=2):
            T.copy(X[32 * k], tile)
            total = total * 3 + tile[31 - t]
        Y[t] = total

    configs = {"tilecore.cuda.disable_more_stages": switch}
    result = after("pipeline-loads", small(body, blocks=blocks, length=512), configs)
    assert {wait.pending for wait in result.find(ir.Wait)} == {0, stages - 1 if count == stages else stages - 2}
    if blocks == 1:
        result.simulated()


def test_blocks_that_wait_for_each_other_get_no_more_stages_than_they_ask():
    def body(X, Y, n, t):
        tile = T.alloc_shared((32,), "int32")
        for k in T.Pipelined(16, num_stages=2):
            T.copy(X[32 * k], tile)
            Y[t] += tile[31 - t]
        T.atomic_add(Y[99], 1, memory_order="release")

    assert {wait.pending for wait in after("pipeline-loads", small(body, length=512)).find(ir.Wait)} == {0}


@pytest.mark.parametrize(
    ("count", "stages", "early", "order"),
    [
        (2, 2, 2, ["Wait", "Commit"]),
        (3, 3, 3, ["Wait", "Commit"]),
        (4, 2, 1, ["If", "Commit", "Wait"]),
        (4, 3, 2, ["Wait", "If", "Commit"]),
        (5, 2, 1, ["Wait", "If", "Commit"]),
    ],
)
def test_a_short_loop_keeps_more_loads_in_flight(count, stages, early, order):
    def body(X, Y, n, t):
        tile, total = T.alloc_shared((32,), "int32"), T.alloc_var("int32")
        for k in T.Pipelined(count, num_stages=stages):
            T.copy(X[32 * k], tile)
            total = total * 3 + tile[31 - t]
        Y[t] = total

    result = after("pipeline-loads", small(body, length=512), {"tilecore.cuda.disable_more_stages": True}).simulated()
    prologue, loop = result.find(ir.For)
    assert (ir.static(prologue.extent), kinds(loop.body)[:-1]) == (early, order)
