"""specialize-warps: a producer runs a block's loads ahead, and hands them over through rings of shared buffers."""

import pytest
from gemm_programs import matmul, multiply, store
from pass_kit import AS_WRITTEN, after, kinds

import tilecore.language as T
from tilecore import ir
from tilecore.ir import visit


def specialized(configs=None, M=64, N=64, K=192, **options):
    return after("specialize-warps", matmul(M, N, K, **options), configs)


def rings(result):
    return {each.channel.name: each.channel.stages for each in result.find(ir.Produce)}


def test_a_ring_grows_as_far_as_a_block_has_loads_to_put_in_it():
    kept = {"tilecore.cuda.disable_regrouping": True}
    assert rings(specialized(kept, stages=1).simulated()) == {"a_b": 6}
    assert rings(specialized(AS_WRITTEN, stages=1)) == {"a_b": 1}


def gathering(row):
    def load(s):
        for i, j in T.Parallel(64, 32):
            s.a[i, j] = s.A[row(s, i), s.depth + j]
        T.copy(s.B[s.left, s.depth], s.b)

    (produce,) = specialized(AS_WRITTEN, load=load).simulated().find(ir.Produce)
    return kinds(produce.body)


def test_gathered_rows_arrive_on_the_same_barrier_as_a_bulk_copy():
    assert gathering(lambda s, i: 21 * s.Flags[i] + i % 3) == ["Parallel", "Copy"]


def test_rows_that_come_in_pages_take_a_bulk_copy_for_each_page():
    assert gathering(lambda s, i: 24 * s.Flags[i // 16] - 8 + i % 16) == ["Copy"] * 5


def test_the_producer_loads_and_the_rest_multiply():
    result = specialized(stages=3)
    producer, rest = (stmt for stmt in result.launch.body if isinstance(stmt, ir.Threads))
    assert (producer.producer, producer.first, rest.count, result.launch.threads) == (True, 128, 128, 256)
    assert len(visit.find(producer, ir.Copy)) == 2 and not visit.find(producer, ir.Gemm) + visit.find(rest, ir.Copy)
    assert kinds(visit.find(rest, ir.For)[0].body) == ["Receive", "Gemm", "Release"]
    assert rings(result) == {"a_b": 3}


@pytest.mark.parametrize(
    "configs", [{}, {"tl.disable_warp_specialized": True}, {"tl.disable_tma_lower": True}], ids=str
)
@pytest.mark.parametrize("stages", [1, 3])
def test_a_pipeline_may_have_any_number_of_iterations(configs, stages):
    result = specialized(configs, stages=stages, count=lambda s: s.n).simulated(*range(-1, 2 * stages + 1))
    assert bool(rings(result)) == (not configs)


@pytest.mark.parametrize("case", ["a test", "a continue", "a break", "an inner loop", "a counter", "loops as copies"])
def test_the_producer_follows_the_blocks_control_flow(case):
    def before(s):
        at = T.alloc_var("int32", init=0)
        for k in T.Pipelined(s.n + 2, num_stages=2):
            if case == "a continue" and s.Flags[k] == 0:
                continue
            if case == "a break" and k == 3:
                break
            if case != "a test" or s.Flags[k] > 0:
                for inner in T.serial(s.Flags[k] if case == "an inner loop" else 1):
                    depth = 32 * (at if case == "a counter" else k + inner)
                    if case == "loops as copies":
                        for i, j in T.Parallel(64, 32):
                            s.a[i, j] = s.A[i - 2, depth + j]
                    else:
                        T.copy(s.A[0, depth], s.a)
                    T.copy(s.B[0, depth], s.b)
                    at += 1 + k % 2
                    multiply(s)

    assert rings(specialized(AS_WRITTEN, before=before).simulated(-2, 3)) == {"a_b": 2}


def test_a_small_load_that_the_copy_engine_cannot_make_goes_with_the_rest():
    def work(s):
        scales = T.alloc_shared((64,), "float32")
        for i in T.Parallel(64):
            scales[i] = s.A[i, s.k]
        multiply(s)
        for i, j in T.Parallel(64, 64):
            s.c[i, j] += scales[i]

    result = specialized(work=work).simulated()
    assert "scales" in rings(result) and result.declines("loaded without TMA")


def test_a_ring_gets_the_stages_that_fit():
    result = specialized(K=2048, tile=(64, 64, 256), stages=4)
    assert rings(result) == {"a_b": 3} and result.says("room for")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("a barrier of its own", "roles, barriers"),
        ("a tensor that it writes", "depend on what the block computes"),
        ("a place that it computes", "depend on what the block computes"),
        ("a tile that it reads later", "have other uses"),
        ("an odd column", "16 bytes"),
    ],
)
def test_loads_that_cannot_run_ahead_get_no_producer(case, reason):
    def load(s):
        if case == "a place that it computes":
            T.copy(s.A[T.cast(s.c[0, 0], "int32"), s.depth], s.a)
        else:
            T.copy(s.A[0, s.depth + (case == "an odd column")], s.a)
        T.copy(s.B[0, s.depth], s.b)

    def epilogue(s):
        if case == "a barrier of its own":
            T.sync_threads(1 + s.t // 64, 64)
        elif case == "a tensor that it writes":
            T.fill(s.A, 0)
        elif case == "a tile that it reads later":
            multiply(s)
        store(s)

    result = specialized(load=load, epilogue=epilogue)
    assert not result.changed and result.declines(reason)


def test_a_full_block_has_no_room_for_a_producer():
    result = specialized(M=512, tile=(512, 64, 32), threads=1024)
    assert not result.changed and result.declines("has no room")


def test_a_load_that_uses_the_threads_index_stays_with_its_thread():
    def work(s):
        scales = T.alloc_shared((64,), "float32")
        for i in T.Parallel(64):
            scales[i] = s.A[s.t % 64, s.k]
        multiply(s)
        for i, j in T.Parallel(64, 64):
            s.c[i, j] += scales[i]

    assert rings(specialized(work=work)) == {"a_b": 2}


def test_loads_do_not_travel_together_past_a_change_of_their_place():
    def before(s):
        at = T.alloc_var("int32", init=0)
        for _ in T.Pipelined(s.n, num_stages=2):
            T.copy(s.A[0, 32 * at], s.a)
            at += 1
            T.copy(s.B[0, 32 * at], s.b)
            multiply(s)

    assert set(rings(specialized(before=before).simulated())) == {"a", "b"}


def test_a_loop_of_negative_count_takes_no_tickets_from_the_next():
    def before(s):
        for outer in T.serial(2):
            for k in T.Pipelined(s.n * outer - 1, num_stages=2):
                T.copy(s.A[0, 32 * k], s.a)
                T.copy(s.B[0, 32 * k], s.b)
                multiply(s)

    assert rings(specialized(AS_WRITTEN, before=before).simulated()) == {"a_b": 2}


def test_two_loads_of_a_buffer_in_one_iteration_take_two_tickets():
    def work(s):
        multiply(s)
        T.copy(s.A[0, 0], s.a)
        T.copy(s.B[0, s.depth], s.b)
        multiply(s)

    assert rings(specialized(AS_WRITTEN, work=work).simulated()) == {"a_b": 2}


def test_a_slot_is_held_until_the_last_of_its_buffers_is_used():
    def work(s):
        multiply(s)
        T.gemm(s.b, s.b, s.c, transpose_B=True)

    rest = specialized(work=work).launch.body[-1]
    assert kinds(visit.find(rest, ir.For)[0].body) == ["Receive", "Gemm", "Gemm", "Release"]


@pytest.mark.parametrize("case", ["backwards", "every other row", "transposed", "unaligned", "reversed rows"])
def test_pages_that_are_no_tiles_of_their_tensor_are_gathered_by_threads(case):
    def load(s):
        for i, j in T.Parallel(64, 32):
            row = 16 * s.Flags[i // 16] + {"backwards": 15 - i % 16, "every other row": i % 16 * 2}.get(case, i % 16)
            value = s.A[j, row] if case == "transposed" else s.A[row, s.depth + j + (case == "unaligned")]
            s.a[63 - i if case == "reversed rows" else i, j] = value
        T.copy(s.B[s.left, s.depth], s.b)

    copies = specialized(AS_WRITTEN, load=load).simulated().find(ir.Copy)
    assert "A" not in [copy.src.buffer.name for copy in copies]


@pytest.mark.parametrize(("blocks", "has_producer"), [(1000, False), (100, True)])
def test_loops_whose_rings_would_crowd_out_blocks_get_no_producer(blocks, has_producer):
    @T.prim_func
    def main(A: T.Tensor((blocks, 64, 256), "float16"), C: T.Tensor((blocks, 64, 64), "float32")):
        with T.Kernel(blocks, threads=128) as block:
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for scale in (2, 3):
                a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
                for k in T.Pipelined(4, num_stages=3):
                    T.copy(A[block, 0, 64 * k], a)
                    T.copy(A[0, 0, 64 * k], b)
                    T.gemm(a, b, c)
                    for i, j in T.Parallel(64, 64):
                        c[i, j] *= scale
            T.copy(c, C[block, :, :])

    result = after("specialize-warps", main)
    assert bool(rings(result)) == has_producer
    assert result.declines("could not share their memory") != has_producer
