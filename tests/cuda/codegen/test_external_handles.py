"""A program's own CUDA source is given TMA descriptors, mbarriers by reference, and a thread's registers."""

import importlib
import re

import numpy as np
import pytest
from machines import Machine, ints, same

import tilecore
import tilecore.compat
import tilecore.language as T

BUILD_OR_RUN = pytest.mark.parametrize("target", ["cuda:sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)])
FETCH = r"""
TL_DEVICE void fetch(const CUtensorMap& map, uint64_t& barrier, float* tile, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               :: "r"(smem_ptr_to_uint(tile)), "l"(&map), "r"(smem_ptr_to_uint(&barrier)), "r"(column), "r"(row)
               : "memory");
}"""
SCALE = "TL_DEVICE void scale(float* own, float by) { for (int k = 0; k < 32; ++k) own[k] *= k % 2 ? by : 1; }"


@pytest.fixture(params=["tilecore", "tilelang"])
def language(request):
    """A language, and how it spells a reference and a thread's registers."""
    if request.param == "tilecore":
        yield T, T.reference_to, T.registers_of
        return
    tilecore.compat.install()
    yield importlib.import_module("tilelang.language"), lambda element: element, lambda fragment: fragment.data
    tilecore.compat.uninstall()


def fetching(T, reference, rows, describe=lambda A, rows: (7, 2, A.data, 32, rows, 4, 128, 32, 8, 1, 1, 0, 0, 2, 0)):
    @T.prim_func
    def main(A: T.Tensor((rows, 32), "float32"), B: T.Tensor((24, 32), "float32")):
        with T.Kernel(3, threads=32, prelude=FETCH) as block:
            tile, landed = T.alloc_shared((8, 32), "float32"), T.alloc_barrier([32, 1])
            if T.get_thread_binding() == 0:
                T.mbarrier_arrive_expect_tx(landed[1], 1024)
                barrier = landed[1]
                descriptor = T.create_tma_descriptor(*describe(A, rows))  # here
                T.call_extern("void", "fetch", descriptor, reference(barrier), tile, 0, block * 8)
            T.barrier_wait(landed[1], 0)
            T.copy(tile, B[block * 8, 0])

    return main


@BUILD_OR_RUN
@pytest.mark.parametrize("rows", [20, T.dynamic("rows")], ids=["constant", "dynamic"])
def test_a_descriptor_and_an_mbarrier(language, rows, target):
    kernel = Machine(target).build(fetching(*language[:2], rows), 1)
    assert re.search(r"::fetch\(\*\(const CUtensorMap\*\)&A_map_, \*\(u64\*\)", kernel.get_kernel_source())
    assert [buffer.offset % 1024 for buffer in kernel.report.shared_buffers if buffer.name == "tile"] == [0]
    if target == "cuda":
        a = ints((20, 32), "float32")
        same(Machine(target).call(kernel, a), np.pad(a, ((0, 4), (0, 0))))


@pytest.mark.parametrize(
    ("position", "value", "words"),
    [
        (0, 6, "not of the size of float32"),
        (1, 3, r"7 \+ 4 \* rank"),
        (2, None, "starts at the first element"),
        (4, 21, "reaches byte 2684 of `A`, which has 2560"),
        (6, 120, "multiples of 16"),
        (7, 30, "rows of 120 bytes"),
        (8, 300, "are 1 to 256"),
        (9, 2, "element strides of 1"),
        (12, 1, "no longer than its swizzle"),
    ],
)
def test_a_wrong_descriptor_is_refused_with_its_line(position, value, words):
    def describe(A, rows):
        args = [7, 2, A.data, 32, rows, 4, 128, 32, 8, 1, 1, 0, 0, 2, 0]
        args[position] = T.address_of(A[1, 0]) if value is None else value
        return args

    with pytest.raises(tilecore.TileError, match=words) as caught:
        fetching(T, T.reference_to, 20, describe)
    assert "# here" in str(caught.value)


@BUILD_OR_RUN
def test_a_thread_changes_its_own_part_of_an_accumulator(language, target):
    T, _, registers = language

    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32"), by: T.float32):
        with T.Kernel(1, threads=128, prelude=SCALE):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            if by > 0:
                T.call_extern("void", "scale", registers(c), by)
            T.copy(c, C)

    kernel = Machine(target).build(main, 1)
    assert "c" not in [buffer.name for buffer in kernel.report.shared_buffers]
    assert kernel.artifact.binary.resources["stack_bytes"] == 0
    if target == "cuda":
        a = ints((64, 64), "float16")
        same(Machine(target).call(kernel, a, 3.0), a.astype("float32") @ a.astype("float32") * np.tile([1, 3], 32))


def test_the_compiler_avoids_the_barriers_of_external_code():
    source = 'TL_DEVICE void meet() { asm volatile("bar.sync 12, 64;"); }'

    @T.prim_func
    def main(X: T.Tensor((64,), "float32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128, prelude=source):
            s, t = T.alloc_shared((64,), "float32"), T.get_thread_binding()
            if t < 64:
                T.copy(X, s)
                for i in T.Parallel(64):
                    Y[i] = s[63 - i]
            else:
                T.call_extern("void", "meet")

    text = tilecore.compile(main, target="cuda:sm_90a").get_kernel_source()
    assert set(re.findall(r"bar_sync\((\d+),", text)) == {"11"}
