"""Programs that schedule themselves for Hopper: they give the right result, and their mistakes are reported."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilecore
import tilecore.language as T
from tilecore.errors import CheckError, UnsupportedError

SIM = "cuda-sim:sm_90a"
on_hopper = pytest.mark.parametrize("target", [SIM, pytest.param("cuda", marks=pytest.mark.gpu)])
M, N, K = 128, 64, 320


def run(func, target, *arrays, out_idx=-1):
    kernel = tilecore.compile(func, [out_idx], target, pass_configs={"tilecore.cuda.watchdog": True})
    if target == SIM:
        return kernel(*arrays)
    import torch

    return kernel(*(torch.from_numpy(array).cuda() for array in arrays)).cpu().numpy()


def numbers(shape, dtype="float16", seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


A, B = numbers((M, K)), numbers((K, N), seed=1)


def ring_matmul(*, forget=None, loader="bulk"):
    """A producer warpgroup fills two slots for a consumer, which keeps one GEMM in flight."""

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(M // 64, threads=256) as row:
            a = T.alloc_shared((2, 64, 64), "float16")
            b = T.alloc_shared((2, 64, N), "float16")
            total = T.alloc_fragment((64, N), "float32")
            full = T.alloc_barrier([1, 1] if forget == "idle" else [128, 128])
            empty = T.alloc_barrier([128, 128])
            with T.ws(1):
                T.dec_max_nreg(40)
                for k in range(K // 64):
                    if forget != "empty":
                        T.barrier_wait(empty[k % 2], (k // 2 + 1) % 2)
                    if loader == "bulk":
                        T.tma_copy(A[row * 64, k * 64], a[k % 2, :, :], barrier=full[k % 2])
                        T.tma_copy(B[k * 64, 0], b[k % 2, :, :], barrier=full[k % 2])
                    else:
                        T.copy(A[row * 64, k * 64], a[k % 2, :, :])
                        T.copy(B[k * 64, 0], b[k % 2, :, :])
                    if forget != "idle" or T.get_thread_binding() == 128:
                        T.barrier_arrive(full[k % 2])
            with T.ws(0):
                T.inc_max_nreg(232)
                T.clear(total)
                for k in range(K // 64):
                    if forget != "full":
                        T.barrier_wait(full[k % 2], k // 2 % 2)
                    T.wgmma_gemm(a[k % 2, :, :], b[k % 2, :, :], total)
                    if forget != "previous":
                        T.wait_wgmma(1)
                    if forget != "release" and k > 0:
                        T.barrier_arrive(empty[(k - 1) % 2])
                if forget != "last":
                    T.wait_wgmma(0)
                T.copy(total, C[row * 64, 0])

    return main


@on_hopper
@pytest.mark.parametrize("loader", ["bulk", "threads"])
def test_a_ring_of_mbarriers(target, loader):
    assert_array_equal(run(ring_matmul(loader=loader), target, A, B), A.astype("float32") @ B)


@pytest.mark.parametrize(
    ("forget", "report"),
    [
        ("empty", r"data race on `[ab]`|once too often|deadlock"),
        ("full", r"data race on `[ab]`.*T\.tma_copy"),
        ("previous", r"data race on `[ab]`.*T\.tma_copy.*T\.wgmma_gemm"),
        ("release", r"deadlock.*`empty`.*T\.barrier_wait"),
        ("idle", r"threads 129-255 of block 0 may miss a phase of the mbarrier `empty`.*T\.barrier_wait"),
        ("last", r"data race on `total`.*T\.wgmma_gemm.*T\.copy\(total"),
    ],
)
def test_a_forgotten_wait_is_reported_with_the_programs_lines(forget, report):
    with pytest.raises(CheckError, match=f"(?s){report}"):
        run(ring_matmul(forget=forget), SIM, A, B)


@pytest.mark.parametrize("target", ["interp", "cpu", "cuda-sim:sm_80"])
def test_other_targets_refuse_it_with_a_line(target):
    with pytest.raises(UnsupportedError, match=r"test_hand_scheduled\.py:\d+"):
        tilecore.compile(ring_matmul(), target=target)


@on_hopper
def test_threads_gather_rows_and_signal_when_they_land(target):
    @T.prim_func
    def main(X: T.Tensor((M, 64), "float16"), Rows: T.Tensor((64,), "int32"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            rows = T.alloc_shared((64, 64), "float16")
            gram = T.alloc_fragment((64, 64), "float32")
            landed = T.alloc_barrier(128)
            tx = T.get_thread_binding()
            if tx >= 128:
                for r in range(4):
                    row, column = r * 16 + (tx - 128) // 8, tx % 8 * 8
                    T.ptx_cp_async(T.access_ptr(rows[row, column], "w"), T.access_ptr(X[Rows[row], column], "r"), 8)
                T.cp_async_barrier_noinc(landed)
            else:
                T.barrier_wait(landed, 0)
                T.gemm(rows, rows, gram, transpose_B=True, clear_accum=True)
                T.copy(gram, Y)

    x, picks = numbers((M, 64)), np.arange(64, dtype="int32") * 3
    chosen = np.pad(x, ((0, 64), (0, 0)))[picks].astype("float32")
    assert_array_equal(run(main, target, x, picks), chosen @ chosen.T)


@on_hopper
def test_no_barrier_stands_between_roles_that_wait_for_each_other(target):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Y: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=256):
            s = T.alloc_shared((128,), "int32")
            done = T.alloc_barrier(128)
            T.copy(X, s)
            with T.ws(1):
                T.barrier_wait(done, 0)
                T.copy(Y[0, :], Y[1, :])
            with T.ws(0):
                for i in T.Parallel(128):
                    Y[0, i] = s[127 - i]
                T.barrier_arrive(done)

    x = np.arange(128, dtype="int32")
    assert_array_equal(run(main, target, x), [x[::-1]] * 2)


@on_hopper
def test_bulk_stores_from_two_buffers(target):
    @T.prim_func
    def main(X: T.Tensor((K, 64), "float16"), Y: T.Tensor((K, 64), "float16")):
        with T.Kernel(1, threads=128):
            staged = T.alloc_shared((2, 64, 64), "float16")
            for k in range(K // 64):
                T.tma_store_wait(1)
                for i, j in T.Parallel(64, 64):
                    staged[k % 2, i, j] = -X[k * 64 + i, j]
                T.tma_copy(staged[k % 2, :, :], Y[k * 64, 0])
            T.tma_store_wait(0)

    assert_array_equal(run(main, target, B), -B)


@on_hopper
def test_a_grid_barrier_orders_blocks(target):
    @T.prim_func
    def main(X: T.Tensor((5, 64), "float32"), Y: T.Tensor((2, 5, 64), "float32")):
        with T.Kernel(5, threads=64) as b:
            T.copy(X[b, :], Y[0, b, :])
            T.sync_grid()
            T.copy(Y[0, 4 - b, :], Y[1, b, :])

    x = numbers((5, 64), "float32")
    assert_array_equal(run(main, target, x), [x, x[::-1]])


@on_hopper
def test_a_cluster_and_a_dependent_launch(target):
    @T.prim_func
    def main(X: T.Tensor((4, 32), "int32"), Y: T.Tensor((3, 4, 32), "int32")):
        with T.ClusterKernel(4, threads=32, cluster_dims=2) as b:
            for i in T.Parallel(32):
                Y[0, b, i] = X[b, i] + T.block_rank_in_cluster()
            T.cluster_sync()
            T.copy(Y[0, b ^ 1, :], Y[1, b, :])
            T.pdl_trigger()
        with T.Kernel(4, threads=32) as b:
            T.pdl_sync()
            T.copy(Y[1, 3 - b, :], Y[2, b, :])

    x = numbers((4, 32), "int32")
    first = x + np.arange(4)[:, None] % 2
    assert_array_equal(run(main, target, x), [first, first[[1, 0, 3, 2]], first[[2, 3, 0, 1]]])


def with_source():
    @T.prim_func
    def main(X: T.Tensor((64,), "float16"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64, prelude="__device__ float twice(float x) { return 2 * x; }"):
            T.import_source("TL_DEVICE void widen(half_t* from, float* to) { *to = __half2float(*from); }")
            tx = T.get_thread_binding()
            held = T.alloc_local((1,), "float32")
            T.call_extern("handle", "widen", T.access_ptr(X[tx], "r"), T.access_ptr(held, "w"))
            Y[tx] = T.call_extern("float32", "twice", held[0])

    return main


def test_cuda_source_compiles_but_is_not_simulated():
    assert "twice" in tilecore.compile(with_source(), target="cuda:sm_90a").get_kernel_source()
    with pytest.raises(UnsupportedError, match="'cuda-sim' cannot run CUDA source"):
        tilecore.compile(with_source(), target=SIM)


@pytest.mark.gpu
def test_cuda_source_runs():
    assert_array_equal(run(with_source(), "cuda", B[0]), 2 * B[0])


@on_hopper
def test_a_vectorised_loop_may_start_its_load_one_element_at_a_time(target):
    @T.prim_func
    def main(X: T.Tensor((250,), "float16"), Y: T.Tensor((256,), "float16")):
        with T.Kernel(1, threads=32):
            t, tile = T.get_thread_binding(), T.alloc_shared((256,), "float16")
            for lane in T.vectorized(8):
                T.ptx_cp_async(T.access_ptr(tile[8 * t + lane]), T.access_ptr(X[8 * t + lane]), 1, t != 1)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.copy(tile, Y)

    x = numbers(250)
    assert_array_equal(run(main, target, x), np.concatenate([x[:8], [0] * 8, x[16:], [0] * 6]))
