"""Whole programs in the simulation. Each also goes through the order check and the device headers."""

import numpy as np
import pytest
from ascend_kit import SIMULATION, agree, build, check_headers, instructions
from machines import ints, normal, programs, softmax

import tilecore
import tilecore.language as T
from tilecore import testing
from tilecore.testing.programs import CASES
from tilecore_ascend.chip import Core

pytestmark = pytest.mark.usefixtures("pto")


def test_add():
    a, b = ints(5003, "float16"), ints(5003, "float16", seed=1)
    np.testing.assert_array_equal(build(programs.add(T, 5003, "float16", 1024, 128), -1)(a, b), a + b)


def test_the_first_few_of_a_scan():
    @T.prim_func
    def main(X: T.Tensor((2, 12), "int32"), Order: T.Tensor((2, 3), "int32")):
        with T.Kernel(1):
            x, best, order = (T.alloc_fragment((2, n), "int32") for n in (12, 3, 3))
            T.copy(X, x)
            T.scan(x, lambda a, b: a + b)
            T.topk(x, best, order, largest=False)
            T.copy(order, Order)

    x = ints((2, 12), "int32")
    np.testing.assert_array_equal(build(main, -1)(x), x.cumsum(1).argsort(stable=True)[:, :3])


@pytest.mark.parametrize(("M", "N", "K", "transposed"), [(128, 128, 256, False), (200, 136, 88, True)])
def test_a_matmul_runs_on_the_cube_core_alone(M, N, K, transposed):
    a, b = ints((M, K), "float16"), ints((N, K) if transposed else (K, N), "float16", seed=1)
    program = programs.matmul(T, M, N, K, "float16", "float32", transposed, (64, 64, 64), 3, 128)
    np.testing.assert_array_equal(build(program, -1)(a, b), a.astype("float64") @ (b.T if transposed else b))
    assert {each.pipe.core for each in instructions(program)} == {Core.CUBE}


def test_rms_norm():
    x, w = normal((7, 512), "float32"), normal(512, "float32", seed=1)
    want = x / np.sqrt((x.astype("float64") ** 2).mean(1, keepdims=True) + 1e-6) * w
    got = build(programs.rms_norm(T, 7, 512, "float32", 2, 128), -1)(x, w)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_softmax_is_made_of_whole_tile_instructions():
    x, program = 5 * normal((7, 512), "float32"), programs.softmax(T, 7, 512, "float32", 2, 128)
    np.testing.assert_allclose(build(program, -1)(x), softmax(x.astype("float64")), rtol=1e-4, atol=1e-9)
    assert {"TROWMAX", "TROWEXPANDSUB", "TEXP", "TROWSUM", "TROWEXPANDDIV"} <= {i.name for i in instructions(program)}


@pytest.mark.parametrize("causal", [False, True])
def test_attention_uses_both_cores_and_leaves_nothing_to_the_scalar_unit(causal):
    q, k, v = (normal((1, 2, 192, 64), "float16", seed) for seed in range(3))
    logits = q.astype("float64") @ k.swapaxes(2, 3) / 8
    if causal:
        logits = np.where(np.tri(192, dtype=bool), logits, -np.inf)
    program = programs.attention(T, 1, 2, 192, 64, "float16", causal, (64, 64), 2, 128)
    kernel = build(program, -1)
    np.testing.assert_allclose(kernel(q, k, v), softmax(logits) @ v, rtol=2e-3, atol=2e-3)
    assert {each.pipe.core for each in instructions(program)} == {Core.CUBE, Core.VECTOR}
    assert not [note for note in kernel.report.notes if "scalar unit" in note.message]


@pytest.mark.parametrize("name", sorted(set(testing.CASES) - {"pipelined_matmul", "transposed_matmul", "softmax"}))
def test_the_conformance_suite(name):
    assert testing.check_case(name, SIMULATION) == (name != "threads_and_shuffles")
    if name != "threads_and_shuffles":
        check_headers(CASES[name]().func)


def one_product(m, n, k, dtype, total):
    @T.prim_func
    def main(A: T.Tensor((m, k), dtype), B: T.Tensor((k, n), dtype), C: T.Tensor((m, n), total)):
        with T.Kernel(1):
            a = T.alloc_shared((m, k), dtype)
            b = T.alloc_shared((k, n), dtype)
            c = T.alloc_fragment((m, n), total)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    return main


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "total", "mmas"),
    [
        pytest.param(64, 16, 1040, "float16", "float32", 5, id="operands beyond L0A"),
        pytest.param(272, 160, 16, "float16", "float32", 4, id="a result beyond L0C"),
        pytest.param(17, 9, 40, "int8", "int32", 1, id="padding to whole fractals"),
        pytest.param(8, 16, 5, "int16", "int32", 0, id="types that the cube core lacks"),
    ],
)
def test_a_gemm_is_cut_or_padded_to_fit(m, n, k, dtype, total, mmas):
    program = one_product(m, n, k, dtype, total)
    agree(program, ints((m, k), dtype), ints((k, n), dtype, seed=1))
    assert sum(each.name.startswith("TMATMUL") for each in instructions(program)) == mmas


def test_a_result_beyond_l0c_is_summed_over_a_pipelined_loop():
    a, b = ints((250, 40), "float16"), ints((40, 260), "float16", seed=1)
    agree(programs.matmul(T, 250, 260, 40, "float16", "float16", False, (256, 256, 16), 2, 128), a, b)


def test_a_result_that_lies_wholly_outside_its_tensor_is_dropped():
    @T.prim_func
    def main(A: T.Tensor((16, 16), "float16"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((16, 16), "float16")
            c = T.alloc_fragment((16, 16), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C)
            T.copy(c, C[16, 0])

    assert sum(each.name.startswith("TSTORE") for each in instructions(main)) == 1


def test_a_pipelined_loop_loads_into_two_tiles_in_turn_for_any_number_of_iterations():
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n, 40), "float32"), Y: T.Tensor((4, 40), "float32")):
        with T.Kernel(1):
            x = T.alloc_shared((4, 40), "float32")
            total = T.alloc_fragment((4, 40), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(n, 4), num_stages=2):
                T.copy(X[step * 4, 0], x)
                for i, j in T.Parallel(4, 40):
                    total[i, j] = total[i, j] * 2 + x[i, j]
            T.copy(total, Y)

    def loaded(**options):
        return {each.dst.buffer.name for each in instructions(main, **options) if each.name == "TLOAD"}

    assert (loaded(), loaded(pass_configs={"tilecore.disable_pipelining": True})) == ({"x", "x_next"}, {"x"})
    kernel, reference = build(main, -1), tilecore.compile(main, -1, "interp")
    for rows in (0, 1, 4, 7, 9, 16, 17):
        np.testing.assert_array_equal(kernel(x := ints((rows, 40), "float32")), reference(x))


@pytest.mark.parametrize("apart", [False, True])
def test_buffers_share_ub_unless_reuse_is_disabled(apart):
    @T.prim_func
    def main(X: T.Tensor((2, 1024), "float32"), Y: T.Tensor((2, 1024), "float32")):
        with T.Kernel(1):
            first = T.alloc_shared((1024,), "float32")
            second = T.alloc_shared((1024,), "float32")
            for row, tile in enumerate((first, second)):
                T.copy(X[row, :], tile)
                for i in T.Parallel(1024):
                    Y[row, i] = tile[1023 - i]

    kernel = agree(main, ints((2, 1024), "float32", -99, 99), pass_configs={"tl.disable_shared_memory_reuse": apart})
    offsets = {buffer.name: buffer.offset for buffer in kernel.report.shared_buffers}
    assert (offsets["first"], offsets["second"]) == (0, 4096 * apart)
    assert "the scalar unit does a load from first" in str(kernel.report.notes[0])


def test_selects_casts_broadcasts_and_column_reductions_are_vector_instructions():
    @T.prim_func
    def main(X: T.Tensor((13, 50), "float16"), W: T.Tensor((50,), "float32"), Y: T.Tensor((50,), "float32")):
        with T.Kernel(1):
            x = T.alloc_fragment((13, 50), "float32")
            top = T.alloc_fragment((50,), "float32")
            T.copy(X, x)
            for i, j in T.Parallel(13, 50):
                x[i, j] = T.if_then_else(x[i, j] > 0, x[i, j] * W[j], -1)
            T.reduce_max(x, top, dim=0)
            T.copy(top, Y)

    kernel = agree(main, ints((13, 50), "float16"), ints(50, "float32", seed=1))
    assert {"TCVT", "TCOLEXPAND", "TCMPS", "TSEL", "TCOLMAX"} <= {each.name for each in instructions(main)}
    assert not kernel.report.notes


def test_threads_stay_in_lockstep():
    @T.prim_func
    def main(X: T.Tensor((48,), "int32"), Y: T.Tensor((3, 48), "int32")):
        with T.Kernel(1, threads=48):
            tx = T.get_thread_binding()
            s = T.alloc_shared((48,), "int32")
            own = T.alloc_fragment((1,), "int32")
            steps = T.alloc_var("int32", init=0)
            s[tx] = X[tx]
            if s[tx] > 0:
                old = s[47 - tx]
                s[tx] = 0
                near = s[(tx + 1) % 48]
                s[tx] += old + near
            own[0] = tx + 1
            while own[0] > 1:
                own[0] //= 2
                steps += 1
            Y[0, tx] = s[tx]
            Y[1, tx] = steps
            Y[2, tx] = 7
            if tx == 5:
                Y[2, 0] = steps

    agree(main, ints(48, "int32"))
