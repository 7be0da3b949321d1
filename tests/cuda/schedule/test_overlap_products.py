"""overlap-products: each `wgmma` starts early, and is waited for only where something needs it."""

import pytest
from gemm_programs import attention, load_both, matmul, multiply, nothing
from pass_kit import AS_WRITTEN, after, kinds

import tilecore.language as T
from tilecore import ir
from tilecore.ir import visit
from tilecore_cuda.nodes import AwaitTurn


def overlapped(func, configs=None):
    return after("overlap-products", func, configs)


def steady(result):
    """The GEMMs that the main loop starts, by their accumulators, and its waits, by how many they leave in flight."""
    loop = next(loop for loop in reversed(result.find(ir.For)) if visit.find(loop, ir.Gemm))
    return [
        stmt.c.buffer.name if isinstance(stmt, ir.Gemm) else stmt.pending
        for stmt in visit.walk(loop)
        if isinstance(stmt, ir.Gemm) or (isinstance(stmt, ir.Wait) and stmt.queue == "mma")
    ]


#: The next iteration's logits start before this one's mixing, which then runs under the vector work.
PIPELINED = ["logits", "mixed", 1, 0]


@pytest.mark.parametrize("beside", ["nothing", "an if", "a barrier", "an assertion"])
def test_a_matmuls_iterations_overlap(beside):
    def load(s):
        if beside != "an if":
            load_both(s)

    def work(s):
        if beside == "a barrier":
            T.sync_threads()
        elif beside == "an assertion":
            T.device_assert(s.Flags[s.k] < 9, "small")
        if beside != "an if":
            multiply(s)
        elif s.Flags[s.k] > 0:
            load_both(s)
            multiply(s)

    result = overlapped(matmul(64, 64, 192, load=load, work=work, count=lambda s: s.n)).simulated(0, 1, 6)
    assert steady(result) == ["c", 1]


@pytest.mark.parametrize("beside", ["nothing", "an if", "an if around it all", "a barrier", "an assertion"])
def test_attention_is_software_pipelined(beside):
    def between(s):
        if beside == "a barrier":
            T.sync_threads()
        elif beside == "an assertion":
            T.device_assert(s.Flags[s.step] < 9, "small")
        elif beside == "an if" and s.step == 1:
            T.fill(s.logits, 1)

    taken = (lambda s: s.Flags[s.step] != 1) if beside == "an if around it all" else None
    assert steady(overlapped(attention(between=between, taken=taken)).simulated(0, 1, 4))[:4] == PIPELINED


def test_work_on_the_delayed_accumulator_waits_for_it():
    def between(s):
        for i, j in T.Parallel(64, 32):
            s.mixed[i, j] *= 2

    assert steady(overlapped(attention(between=between)).simulated(4)) == PIPELINED


@pytest.mark.parametrize(
    ("order", "stages", "is_pipelined"),
    [("kv", 1, True), ("vk", 1, False), ("vk", 2, True), ("k", 2, False), ("k", 3, True)],
)
def test_a_delayed_gemm_must_not_hold_the_slot_that_the_producer_fills_next(order, stages, is_pipelined):
    result = overlapped(attention(order=order, stages=stages), AS_WRITTEN).simulated(1, 4)
    assert (steady(result) == PIPELINED) == is_pipelined != result.declines("too few stages")


def test_a_first_gemm_that_needs_the_last_is_not_started_ahead_of_it():
    def work(s):
        x, y = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 32), "float16")
        multiply(s)
        T.copy(s.c, x)
        for i, j in T.Parallel(64, 32):
            y[i, j] = T.min(T.abs(x[i, j]), 1)
        T.gemm(y, s.b, s.c, transpose_B=True)

    result = overlapped(matmul(64, 64, work=work)).simulated()
    assert steady(result)[:2] != ["c", "c"] and result.declines("must wait for the last")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("its result is used", "uses its last GEMM's result"),
        ("its result is used next", "changes what its last GEMM uses"),
        ("one stage", "has one stage"),
        ("a break", "may end an iteration early"),
        ("two arms", "under several conditions"),
        ("a test after the loads", "loads tiles outside the branch"),
    ],
)
def test_any_other_loop_waits_within_each_iteration(case, reason):
    def double(s):
        for i, j in T.Parallel(64, 64):
            s.c[i, j] *= 2

    def work(s):
        if case == "its result is used next":
            T.macro(double)(s)
        if case not in ("two arms", "a test after the loads") or s.k != 1:
            multiply(s)
        elif case == "two arms":
            T.gemm(s.b, s.a, s.c, transpose_B=True)
        if case == "its result is used":
            T.macro(double)(s)
        elif case == "a break" and s.k == s.n - 1:
            T.loop_break()

    result = overlapped(matmul(64, 64, work=work, stages=1 if case == "one stage" else 2), AS_WRITTEN).simulated()
    assert set(steady(result)) == {"c", 0} and result.declines(reason)


def test_an_operand_that_the_block_writes_is_not_changed_under_a_gemm():
    def work(s):
        own = T.alloc_shared((64, 32), "float16")
        T.fill(own, s.k)
        T.gemm(own, s.b, s.c, transpose_B=True)
        multiply(s)

    assert overlapped(matmul(64, 64, work=work)).simulated().find(ir.Async)


def test_a_wait_sinks_past_work_that_does_not_need_it():
    def before(s):
        T.fill(s.a, 1)
        T.fill(s.b, 2)
        multiply(s)
        s.Flags[s.t] = 1
        T.fill(s.a, 3)

    result = overlapped(matmul(64, 64, before=before, stages=0)).simulated()
    order = kinds(result.launch.body)
    assert order[order.index("Async") :][:5] == ["Async", "Commit", "Store", "Wait", "Parallel"]


def test_a_tile_is_stored_under_a_later_gemm():
    def work(s):
        part = T.alloc_fragment((64, 64), "float32")
        T.gemm(s.b, s.a, part, transpose_B=True, clear_accum=True)
        multiply(s)
        T.atomic_add(s.C[s.top : s.top + 64, s.left : s.left + 64], part)

    def epilogue(s):
        T.atomic_add(s.C[s.top : s.top + 64, s.left : s.left + 64], s.c)

    result = overlapped(matmul(64, 64, work=work, epilogue=epilogue)).simulated()
    assert steady(result) == ["part", "c", 2, 1], "no wait ends the second GEMM before the first's result is stored"


def test_a_call_is_noted_since_it_serialises_every_mma():
    def epilogue(s):
        T.device_assert(s.c[0, 0] < 9999, "small")

    assert overlapped(matmul(64, 64, epilogue=epilogue)).declines("is a function call")


@pytest.mark.parametrize("case", ["heavy", "light", "one warpgroup", "switched off", "writes memory"])
def test_warpgroups_take_turns_only_at_heavy_gemms_with_no_barrier_between(case):
    def between(s):
        if case == "writes memory":
            s.Flags[s.step] = 1

    threads = 128 if case == "one warpgroup" else 256
    func = attention(rows=threads // 2, dim=32 if case == "light" else 128, threads=threads, between=between)
    result = overlapped(func, {"tilecore.cuda.disable_ping_pong": case == "switched off"})
    assert steady(result) == PIPELINED and bool(result.find(AwaitTurn)) == (case == "heavy")
    if case == "heavy":
        result.simulated(0, 1, 3)


def test_it_can_be_switched_off():
    assert not overlapped(attention(), {"tilecore.cuda.disable_overlap": True}).changed


def test_a_gemm_waits_for_the_one_whose_result_it_multiplies():
    def before(s):
        first = T.alloc_fragment((64, 64), "float16")
        square = T.alloc_shared((64, 64), "float16")
        T.copy(s.A[0, 0], square)
        T.gemm(square, square, first, clear_accum=True)
        T.gemm(first, square, s.c)

    order = kinds(overlapped(matmul(64, 64, before=before, stages=0)).simulated().launch.body)
    assert order[order.index("Async") :][:4] == ["Async", "Commit", "Wait", "Async"]


def test_a_slot_is_released_before_its_ring_is_received_from_again():
    def work(s):
        multiply(s)
        load_both(s)
        multiply(s)

    order = kinds(visit.walk(overlapped(matmul(64, 64, 64, work=work, stages=1)).simulated().launch.body))
    assert [kind for kind in order if kind in ("Receive", "Release")] == ["Receive", "Release"] * 2


def test_nothing_is_released_before_an_iteration_has_multiplied():
    def work(s):
        if s.k > 1:
            load_both(s)
            multiply(s)

    result = overlapped(matmul(64, 64, 192, load=nothing, work=work, count=lambda s: s.n)).simulated(1, 6)
    assert steady(result) == ["c", 1]


def test_a_gemm_is_not_left_in_flight_if_code_outside_its_branch_uses_the_result():
    def work(s):
        if s.k != 1:
            load_both(s)
            multiply(s)
        for i, j in T.Parallel(64, 64):
            s.c[i, j] *= 2

    assert steady(overlapped(matmul(64, 64, load=nothing, work=work)).simulated()) == ["c", 0]


def test_a_gemm_is_not_left_in_flight_if_the_next_iteration_must_take_back_its_accumulator():
    def before(s):
        other = T.alloc_fragment((64, 64), "float32")
        T.clear(other)
        for k in T.Pipelined(4, num_stages=2):
            T.copy(s.A[0, 32 * k], s.a)
            T.copy(s.B[0, 32 * k], s.b)
            multiply(s)
            for i, j in T.Parallel(64, 64):
                other[i, j] *= 2
            T.gemm(s.a, s.b, other, transpose_B=True)
        T.copy(other, s.C[0, 64])

    result = overlapped(matmul(64, 64, before=before, stages=0)).simulated()
    loop = next(loop for loop in result.find(ir.For) if visit.find(loop, ir.Gemm))
    assert [wait.pending for wait in visit.find(loop, ir.Wait)] == [0]


def test_the_last_slot_is_released_although_the_loop_has_changed_its_count():
    def before(s):
        count = T.alloc_var("int32")
        for _ in T.serial(2):
            count = s.n
            for k in T.Pipelined(count, num_stages=2):
                T.copy(s.A[0, 32 * k], s.a)
                T.copy(s.B[0, 32 * k], s.b)
                count -= 1
                multiply(s)

    result = after(
        "overlap-products", matmul(64, 64, before=before), edit=lambda passes: passes.without("forward-names")
    )
    assert 1 in [wait.pending for wait in result.simulated().find(ir.Wait) if wait.queue == "mma"]


@pytest.mark.parametrize("reader", ["the first GEMM", "the vector work"])
def test_a_state_that_the_producer_loads_once_is_carried_from_one_iteration_to_the_next(reader):
    @T.prim_func
    def main(A: T.Tensor((4, 64, 64), "float16"), S: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b, state = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            x, c = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            y = T.alloc_fragment((64, 64), "float16")
            T.copy(S, state)
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[k, :, :], a)
                T.gemm(a, state if reader == "the first GEMM" else a, x, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    x[i, j] -= 1
                for i, j in T.Parallel(64, 64):
                    x[i, j] += 99 * state[i, j] if reader == "the vector work" else 0
                for i, j in T.Parallel(64, 64):
                    y[i, j] = T.clamp(x[i, j], -1, 1)
                T.copy(A[3 - k, :, :], b)
                T.gemm(y, b, c)
                for i, j in T.Parallel(64, 64):
                    state[i, j] = T.clamp(c[i, j], -1, 1)
            T.copy(c, C)

    result = overlapped(main).simulated()
    assert "state" in {stmt.channel.name for stmt in result.find(ir.Receive)}
