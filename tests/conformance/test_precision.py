"""How many bits a product of tiles keeps."""

import numpy as np
import pytest
from machines import Machine, normal, notes

import tilecore
import tilecore.language as T
from tilecore.targets import resolve_target


def product(precision, shape=(64, 32, 32), scope="shared", transposed=False):
    m, n, k = shape
    left, allocate = (k, m) if transposed else (m, k), getattr(T, f"alloc_{scope}")

    @T.prim_func
    def main(A: T.Tensor(left, "float32"), B: T.Tensor((n, k), "float32"), C: T.Tensor((m, n), "float32")):
        with T.Kernel(1, threads=128):
            a, b, c = allocate(left, "float32"), T.alloc_shared((n, k), "float32"), T.alloc_fragment((m, n), "float32")
            T.copy(A, a)
            T.copy(B, b)
            for step in range(2):
                T.gemm(a, b, c, transposed, True, clear_accum=step == 0, precision=precision)
            T.copy(c, C)

    return main


@pytest.mark.parametrize("precision", ["tf32x3", "ieee"])
@pytest.mark.parametrize(
    ("shape", "scope", "transposed"),
    [((64, 32, 32), "shared", False), ((64, 24, 40), "fragment", True), ((5, 9, 7), "fragment", False)],
)
def test_it_keeps_far_more_than_tf32_does(precision, shape, scope, transposed, machine):
    m, n, k = shape
    a, b = normal((m, k), "float32"), normal((n, k), "float32", 1)
    a[1, 2], b[:, 2], a[2, 3] = np.inf, 1, np.int32(0x7F800001).view("float32")
    got = machine.run(product(precision, shape, scope, transposed), a.T.copy() if transposed else a, b, out_idx=2)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(got, 2 * a.astype("float64") @ b.T, atol=1e-4, rtol=0)


def test_tf32_loses_what_the_others_keep_and_only_ieee_leaves_the_tensor_cores():
    a, b, gpu = normal((64, 32), "float32"), normal((32, 32), "float32", 1), Machine("cuda-sim:sm_90a")
    assert np.abs(gpu.run(product("tf32"), a, b, out_idx=2) - 2 * a @ b.T).max() > 1e-3
    assert ["wgmma" in notes(gpu.build(product(each)), "lower-products") for each in ("tf32x3", "ieee")] == [
        True,
        False,
    ]


def test_an_unknown_precision_is_refused_with_its_line():
    with pytest.raises(tilecore.TileError, match=r"(?s)not 'high'.*precision=precision"):
        product("high")


@pytest.mark.gpu
@pytest.mark.parametrize(("without_wgmma", "smallest"), [(False, 13), (True, 23)])
def test_hopper_drops_small_products_of_8_bit_floats_only_in_wgmma(without_wgmma, smallest):
    @T.prim_func
    def main(A: T.Tensor((64, 32), "float32"), B: T.Tensor((32, 32), "float32"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float8_e4m3fn"), T.alloc_shared((32, 32), "float8_e4m3fn")
            c = T.alloc_fragment((64, 32), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    places = np.arange(8, 24)  # how far each row's second product lies below its first, which is 2 ** 16
    a, b = np.zeros((64, 32), "float32"), np.zeros((32, 32), "float32")
    a[:, 0], b[:, 0], a[:16, 1], b[:, 1] = 256, 256, 2.0 ** (16 - places), 1
    gpu = Machine("cuda")
    if resolve_target("cuda").arch != "sm_90a":
        pytest.skip("about Hopper")
    got = gpu.run(main, a, b, out_idx=2, pass_configs={"tl.disable_wgmma": without_wgmma})
    assert places[got[:16, 0] != 2**16].max() == smallest
