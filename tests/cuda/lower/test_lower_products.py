"""lower-products: `wgmma`, `mma.sync` and element by element, for every type and transposition."""

import numpy as np
import pytest
from machines import Machine, ints, notes, same
from pass_kit import after

import tilecore
import tilecore.language as T
from tilecore_cuda import isa

TYPES = {"float16": "float32", "bfloat16": "float32", "float32": "float32", "float8_e4m3fn": "float32", "int8": "int32"}


def product(M, N, K, dtype="float16", flips=(False, True), threads=128, a_in_registers=False, policy="Square"):
    a_shape, b_shape = (K, M) if flips[0] else (M, K), (N, K) if flips[1] else (K, N)

    @T.prim_func
    def main(A: T.Tensor(a_shape, dtype), B: T.Tensor(b_shape, dtype), C: T.Tensor((M, N), TYPES[dtype])):
        with T.Kernel(1, threads=threads):
            a = T.alloc_fragment(a_shape, dtype) if a_in_registers else T.alloc_shared(a_shape, dtype)
            b, c = T.alloc_shared(b_shape, dtype), T.alloc_fragment((M, N), TYPES[dtype])
            T.copy(A, a)
            T.copy(B, b)
            T.fill(c, 1)
            T.gemm(a, b, c, transpose_A=flips[0], transpose_B=flips[1], policy=getattr(T.GemmWarpPolicy, policy))
            T.copy(c, C)

    a, b = ints(a_shape, dtype), ints(b_shape, dtype, seed=1)
    left, right = (
        x.astype("float64").T if flip else x.astype("float64") for x, flip in zip((a, b), flips, strict=True)
    )
    return main, a, b, left @ right + 1


def multiplied(machine, case, **options):
    """Check the result, and say how it was computed."""
    program, a, b, want = case
    kernel = machine.build(program, [2], **options)
    same(machine.call(kernel, a, b), want)
    how, source = notes(kernel, "lower-products") or notes(kernel, "infer-layouts"), kernel.get_kernel_source()
    assert ("wgmma.mma_async" in source, "mma.sync" in source) == ("uses wgmma" in how, "uses mma.sync" in how)
    return how


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)], ids=str)
def test_wgmma_takes_operands_of_any_type_in_any_order(hopper, dtype, flips):
    assert "uses wgmma" in multiplied(hopper, product(64, 64, 64, dtype, flips))


def test_narrow_operands_that_are_left_across_k_use_mma(hopper):
    case = product(64, 64, 64, "int8", (False, False))
    how = multiplied(hopper, case, pass_configs={"tilecore.cuda.disable_orienting": True})
    assert "uses mma.sync" in how and "need K as their last axis" in how


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)], ids=str)
def test_ampere_uses_mma(dtype, flips):
    assert "uses mma.sync" in multiplied(Machine("cuda-sim:sm_80"), product(32, 32, 64, dtype, flips))


@pytest.mark.parametrize("dtype", TYPES)
def test_hopper_uses_mma_when_wgmma_and_tma_are_off(hopper, dtype):
    off = {"tl.disable_wgmma": True, "tl.disable_tma_lower": True}
    assert "uses mma.sync" in multiplied(hopper, product(64, 64, 64, dtype), pass_configs=off)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_first_operand_may_be_in_registers(hopper, dtype):
    assert "uses wgmma" in multiplied(hopper, product(64, 32, 64, dtype, a_in_registers=True))


@pytest.mark.parametrize(
    ("M", "N", "threads", "policy", "how"),
    [
        (64, 176, 128, "FullRow", "uses wgmma"),
        (192, 96, 384, "FullRow", "uses wgmma"),
        (64, 576, 256, "FullCol", "uses wgmma"),
        (16, 64, 128, "Square", "multiple of 64 rows"),
        (48, 24, 96, "FullRow", "uses mma.sync"),
        (7, 5, 128, "Square", "uses mma.sync"),
        (32, 32, 48, "Square", "does not use tensor cores"),
    ],
)
def test_shapes_and_thread_counts(hopper, M, N, threads, policy, how):
    assert how in multiplied(hopper, product(M, N, 32, threads=threads, policy=policy))


@pytest.mark.parametrize("threads", [1, 48])
def test_a_large_product_by_elements_gives_little_code(threads):
    case = product(64, 96, 96, threads=threads)
    assert "does not use tensor cores" in multiplied(Machine("cuda-sim:sm_90a"), product(32, 24, 8, threads=threads))
    assert len(tilecore.compile(case[0], target="cuda:sm_90a").binary) < 300_000


def test_a_long_serial_loop_is_not_copied_for_each_register():
    @T.prim_func
    def main(X: T.Tensor((64, 64), "float32"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=64):
            x, y = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(X, x)
            T.clear(y)
            for i, j in T.Parallel(64, 64):
                for k in T.serial(64):
                    y[i, j] = T.max(y[i, j], x[i, k] + x[k, j])
            T.copy(y, Y)

    x, simulator = ints((64, 64), "float32"), Machine("cuda-sim:sm_90a")
    kernel = simulator.build(main, [1])
    assert "#pragma unroll 1" in kernel.get_kernel_source()
    same(kernel(x), np.maximum((x[:, :, None] + x[None]).max(1), 0))


@pytest.mark.parametrize(
    ("rows", "columns", "instruction"), [(8, 16, isa.Wgmma), (4, 0, isa.Mma), (0, 8, isa.Mma)], ids=str
)
def test_a_slice_suits_wgmma_only_if_it_begins_on_eight_rows_and_a_whole_step(rows, columns, instruction):
    @T.prim_func
    def main(A: T.Tensor((72, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((72, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.fill(c, 9)
            T.gemm(a[rows : rows + 64, columns : columns + 32], a[0:64, 0:32], c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    assert after("lower-products", main).simulated().find(instruction)


def test_warpgroups_whose_shares_are_not_whole_swizzles(hopper):
    assert "uses" in multiplied(hopper, product(64, 48, 32, flips=(False, False), threads=256))
