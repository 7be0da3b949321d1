"""What differs between generations of GPU: Turing's instructions, consumer Blackwell's loads, and clusters."""

import re

import numpy as np
import pytest
from machines import Machine, ints, notes, programs, same

import tilecore
import tilecore.language as T
from tilecore import testing
from tilecore.errors import UnsupportedError
from tilecore.options import CompileOptions
from tilecore_cuda.toolchains.flags import for_binary


def matmul(dtype, sums, K=128):
    @T.prim_func
    def main(A: T.Tensor((64, K), dtype), B: T.Tensor((128, K), dtype), C: T.Tensor((64, 128), sums)):
        with T.Kernel(2, threads=128) as column:
            a, b = T.alloc_shared((64, 64), dtype), T.alloc_shared((64, 64), dtype)
            c = T.alloc_fragment((64, 64), sums)
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, 64), num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(B[column * 64, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[0, column * 64])

    return main


@pytest.mark.parametrize(
    ("dtype", "sums", "has_cores"),
    [
        ("float16", "float32", True),
        ("float16", "float16", True),
        ("int8", "int32", True),
        ("float8_e4m3fn", "float32", True),
        ("bfloat16", "float32", False),
        ("float32", "float32", False),
    ],
)
def test_turing_multiplies_on_the_tensor_cores_that_it_has(dtype, sums, has_cores):
    a, b = ints((64, 128), dtype, -2, 3), ints((128, 128), dtype, -2, 3, seed=1)
    got = Machine("cuda-sim:sm_75").run(matmul(dtype, sums), a, b, out_idx=2)
    same(got, (a.astype("float32") @ b.astype("float32").T).astype(sums))
    kernel = tilecore.compile(matmul(dtype, sums), 2, "cuda:sm_75")
    assert ("mma.sync" in kernel.get_kernel_source()) == has_cores
    assert ("uses mma.sync" in notes(kernel, "lower-products")) == has_cores


@pytest.mark.parametrize(("dtype", "sums"), [("float16", "float32"), ("int8", "int32")])
def test_turings_instructions_add_up_to_the_larger_one(dtype, sums):
    """By the PTX manual's fragments, each register is a block of eight rows and 16 bytes, whatever the instruction."""
    source = tilecore.compile(matmul(dtype, sums), 2, "cuda:sm_75").get_kernel_source()
    text = re.sub(r'"\s+"', "", source)
    a, b = ints((16, 2), "int32", 1, 999), ints((2,), "int32", 1, 999, seed=1)  # a column stands for 16 bytes of K
    held = {4: a[:8, 0], 5: a[8:, 0], 6: a[:8, 1], 7: a[8:, 1], 8: b[0], 9: b[1]}
    total = np.zeros(16, "int32")
    for instruction in re.findall(r"mma\.sync[^;]*;", text):
        d, left, [right], c = ([*map(int, re.findall(r"\d+", each))] for each in re.findall(r"\{(.*?)\}", instruction))
        assert d == c and len(d) == 2 * len(left)
        for first, register in zip(d[::2], left, strict=True):
            total[4 * first : 4 * first + 8] += held[register] * held[right]
    same(total, a @ b)


def test_a_threads_asynchronous_copy_is_made_at_once_on_turing():
    @T.prim_func
    def main(X: T.Tensor((120,), "float32"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=32):
            tile, at = T.alloc_shared((128,), "float32"), T.get_thread_binding() * 4
            T.ptx_cp_async(T.access_ptr(tile[at], "w"), T.access_ptr(X[at], "r"), 4)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            for i in T.Parallel(128):
                Y[i] = tile[127 - i]

    x = ints((120,), "float32")
    same(Machine("cuda-sim:sm_75").run(main, x, out_idx=1), np.pad(x, (0, 8))[::-1])
    assert "cp.async" not in tilecore.compile(main, 1, "cuda:sm_75").get_kernel_source()


@pytest.mark.parametrize("kind", ["cuda", "cuda-sim"])
def test_turing_refuses_mbarriers(kind):
    @T.prim_func
    def main(Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32):
            barrier = T.alloc_barrier(32)
            T.barrier_arrive(barrier)
            T.barrier_wait(barrier, 0)
            Y[0] = 1

    with pytest.raises(UnsupportedError, match=r"(?s)needs sm_80 or later.*test_generations\.py:\d+"):
        tilecore.compile(main, target=f"{kind}:sm_75")


@pytest.mark.parametrize(("arch", "is_paired"), [("sm_90a", True), ("sm_120", False), ("sm_121", False)])
def test_consumer_blackwells_loads_import_nothing_from_the_driver(arch, is_paired):
    kernel = tilecore.compile(matmul("float16", "float32", K=200), 2, f"cuda:{arch}")
    source = kernel.get_kernel_source()
    assert "cp.async.bulk.tensor" in source and ("multicast" in source) == is_paired
    assert b"__cuda_syscall" not in kernel.binary


@pytest.mark.parametrize(("target", "size", "reason"), [("sm_80", 2, "needs sm_90"), ("sm_90a", 32, "at most 16")])
def test_a_cluster_that_could_not_be_launched_is_refused_with_its_line(target, size, reason):
    @T.prim_func
    def main(Y: T.Tensor((64,), "int32")):
        with T.Kernel(64, threads=32, cluster_dims=size) as block:
            Y[block] = block

    with pytest.raises(UnsupportedError, match=rf"(?s){reason}.*cluster_dims=size"):
        tilecore.compile(main, target=f"cuda:{target}")


@pytest.mark.parametrize(
    ("arch", "release", "built"),
    [
        ("sm_120", "13.0", "sm_120f"),
        ("sm_120", "12.8", "sm_120a"),
        ("sm_121a", "13.0", "sm_121a"),
        ("sm_89", "13.0", "sm_89"),
    ],
)
def test_blackwell_is_built_for_an_architecture_that_has_setmaxnreg(arch, release, built):
    assert for_binary(CompileOptions(target=f"cuda:{arch}").context(), release).target.arch == built


@pytest.mark.parametrize("arch", ["sm_100", "sm_120", "sm_121"])
def test_blackwells_consumers_get_the_registers_that_a_large_tile_needs(arch):
    kernel = tilecore.compile(
        programs.matmul(T, 512, 512, 512, "float16", "float16", False, (128, 256, 64), 2, 256), 2, f"cuda:{arch}"
    )
    assert "setmaxnreg" in kernel.get_kernel_source()
    assert kernel.artifact.binary.resources["spill_store_bytes"] == 0


def test_mma_sync_takes_square_shares_unless_the_rows_are_used_again():
    plain = programs.matmul(T, 128, 256, 128, "float16", "float16", False, (128, 256, 64), 2, 256)
    attention = programs.attention(T, 1, 1, 128, 64, "float16", False, (128, 64), 1, 256)
    shares = [notes(tilecore.compile(each, target="cuda-sim:sm_120"), "lower-products") for each in (plain, attention)]
    assert [set(re.findall(r"\d x \d", text)) for text in shares] == [{"2 x 4"}, {"8 x 1"}]


def test_mma_sync_gives_up_no_block_for_a_stage_that_was_not_asked_for():
    attention = programs.attention(T, 4, 16, 4096, 64, "float16", False, (128, 64), 1, 128)
    assert 2 * (tilecore.compile(attention, target="cuda-sim:sm_120").report.shared_bytes + 1024) <= 100 * 1024


ON_HOPPER = {"tilecore.cuda.binary_arch": "sm_90a"}


def test_another_architectures_binary_has_the_targets_own_source():
    own, other = (tilecore.compile(matmul("int8", "int32"), 2, "cuda:sm_75", configs) for configs in ({}, ON_HOPPER))
    assert own.get_kernel_source() == other.get_kernel_source() and own.binary != other.binary
    assert "--gpu-architecture=sm_90a" in other.report.flags


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
@pytest.mark.parametrize("case", testing.CASES)
def test_hopper_runs_another_generations_code(case, arch):
    gpu = Machine("cuda")
    assert testing.check_case(case, f"cuda:{arch}", to_device=gpu.put, to_host=gpu.get, pass_configs=ON_HOPPER)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "sums"), [("float16", "float32"), ("float16", "float16"), ("int8", "int32")])
def test_hopper_runs_turings_instructions(dtype, sums):
    a, b = ints((64, 128), dtype, -2, 3), ints((128, 128), dtype, -2, 3, seed=1)
    got = Machine("cuda:sm_75").run(matmul(dtype, sums), a, b, out_idx=2, pass_configs=ON_HOPPER)
    same(got, (a.astype("float32") @ b.astype("float32").T).astype(sums))


def test_a_kernel_of_mma_sync_that_spills_is_built_again_more_sparingly():
    attention = programs.attention(T, 4, 16, 4096, 128, "bfloat16", False, (256, 64), 1, 256)
    configs = {"tl.enable_fast_math": True, **ON_HOPPER}
    free, fixed = (
        tilecore.compile(attention, 3, "cuda:sm_120", configs, flags).artifact.binary.resources
        for flags in (None, "-Xptxas --register-usage-level=5")
    )
    assert free["spill_store_bytes"] < fixed["spill_store_bytes"] or not fixed["spill_store_bytes"]
    assert ("register_usage_level" in free) == bool(fixed["spill_store_bytes"]) and "register_usage_level" not in fixed
