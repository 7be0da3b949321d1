"""pad-products: a GEMM of any shape, or of two types, runs on tensor cores."""

import numpy as np
import pytest
from machines import Machine, ints, notes, same

import tilecore.language as T


def product(M, N, K, types, flips=(False, False), steps=2, in_registers=False):
    a_shape, b_shape = (K, M) if flips[0] else (M, K), (N, K) if flips[1] else (K, N)

    @T.prim_func
    def main(
        A: T.Tensor((steps, *a_shape), types[0]),
        B: T.Tensor((steps, *b_shape), types[1]),
        C: T.Tensor((M, N), types[2]),
    ):
        with T.Kernel(1, threads=128):
            a = (T.alloc_fragment if in_registers else T.alloc_shared)(a_shape, types[0])
            b, c = T.alloc_shared(b_shape, types[1]), T.alloc_fragment((M, N), types[2])
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(A[k, :, :], a)
                T.copy(B[k, :, :], b)
                T.gemm(a, b, c, transpose_A=flips[0], transpose_B=flips[1], clear_accum=k == 0)
            T.copy(c, C)

    return main, ints((steps, *a_shape), types[0]), ints((steps, *b_shape), types[1], seed=1), flips


def check(machine, program, a, b, flips):
    kernel = machine.build(program, [2])
    left, right = (x.astype("float64").swapaxes(1, 1 + flip) for x, flip in zip((a, b), flips, strict=True))
    with np.errstate(invalid="ignore"):
        same(machine.call(kernel, a, b), (left[..., None] * right[:, None]).sum((0, 2)))
    return kernel


HALF = ("float16", "float16", "float32")
CASES = {
    "four rows": (4, 64, 64, HALF, (False, True)),
    "a K of 72": (64, 64, 72, HALF, (False, True)),
    "every axis": (21, 13, 9, HALF, (True, False)),
    "from registers": (20, 16, 24, ("bfloat16", "bfloat16", "float32"), (False, False), 2, True),
    "bytes": (5, 12, 40, ("int8", "int8", "int32"), (False, True)),
    "bfloat16 with fp8": (64, 32, 32, ("bfloat16", "float8_e4m3fn", "float32"), (False, True)),
    "into float16": (16, 20, 32, ("float8_e5m2", "float16", "float16")),
    "float16 with bfloat16": (32, 32, 12, ("float16", "bfloat16", "float32")),
}


@pytest.mark.parametrize("case", CASES)
def test_it_runs_on_tensor_cores(case, hopper):
    kernel = check(hopper, *product(*CASES[case]))
    assert "for tensor cores" in notes(kernel, "pad-products")
    assert "mma" in notes(kernel, "lower-products") and "does not use" not in notes(kernel, "infer-layouts")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_older_chips_pad_too(arch):
    assert "uses mma.sync" in notes(
        check(Machine(f"cuda-sim:{arch}"), *product(*CASES["every axis"])), "lower-products"
    )


def test_an_infinity_does_not_meet_the_padding(hopper):
    program, a, b, flips = product(3, 5, 7, HALF)
    a[0, 1, 6], b[1, 2, 4] = np.inf, -np.inf
    check(hopper, program, a, b, flips)


def test_float32_keeps_all_its_digits(hopper):
    program, a, b, flips = product(4, 8, 1, ("float32", "float16", "float32"), steps=1)
    assert not notes(check(hopper, program, a + 2.0**-16, b, flips), "pad-products")


def test_copies_that_would_not_fit_are_not_made():
    kernel = Machine("cuda-sim:sm_75").build(product(100, 100, 100, HALF, steps=1)[0], [2])
    assert "does not use tensor cores" in notes(kernel, "infer-layouts")
