"""GEMMs, and what is done to make their tiles fit."""

import numpy as np
import pytest
from machines import ints, normal, notes, programs, same, softmax

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.ir import visit

#: An adapter with no feature, whose loops are unrolled as a GPU's are.
PORTABLE = "webgpu:portable"


def product(M, N, K, tile, dtype="float32", total="float32", transposes=(False, False), threads=64):
    (bm, bn, bk), (ta, tb) = tile, transposes

    @T.prim_func
    def main(
        A: T.Tensor((K, M) if ta else (M, K), dtype),
        B: T.Tensor((N, K) if tb else (K, N), dtype),
        C: T.Tensor((M, N), total),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (column, row):
            a, b = (
                T.alloc_shared((bk, bm) if ta else (bm, bk), dtype),
                T.alloc_shared((bn, bk) if tb else (bk, bn), dtype),
            )
            c = T.alloc_fragment((bm, bn), total)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=3):
                T.copy(A[k * bk, row * bm] if ta else A[row * bm, k * bk], a)
                T.copy(B[column * bn, k * bk] if tb else B[k * bk, column * bn], b)
                T.gemm(a, b, c, transpose_A=ta, transpose_B=tb, clear_accum=k == 0)
            T.copy(c, C[row * bm, column * bn])

    return main


def checked(target, M, N, K, tile, dtype="float32", total="float32", transposes=(False, False), threads=64, **options):
    kernel = tilecore.compile(product(M, N, K, tile, dtype, total, transposes, threads), 2, target, **options)
    a, b = ints((M, K), dtype, -2, 3), ints((K, N), dtype, -2, 3, seed=1)
    given = (np.ascontiguousarray(x.T) if transposed else x for x, transposed in zip((a, b), transposes, strict=True))
    same(kernel(*given).astype("float64"), a.astype("float64") @ b.astype("float64"))
    return kernel


@pytest.mark.parametrize(
    ("dtype", "total", "transposes"),
    [
        ("float16", "float16", (False, True)),
        ("bfloat16", "float32", (True, False)),
        ("float8_e4m3fn", "float32", (True, True)),
        ("int8", "int32", (False, False)),
    ],
)
def test_types_and_transpositions_on_ragged_tiles(webgpu, dtype, total, transposes):
    checked("webgpu", 50, 37, 44, (24, 20, 12), dtype, total, transposes, threads=48)


def test_each_thread_sums_a_tile_from_vectors(webgpu):
    lowered = tilecore.lower(product(128, 128, 64, (128, 128, 8), threads=256), PORTABLE, until="vectorize")
    [sums] = [buffer for buffer in visit.buffers(lowered.launches[0].body) if buffer.name == "c_sums"]
    moves = [move for move in visit.find(lowered.launches[0].body, ir.Move) if move.src.buffer.scope is ir.Scope.SHARED]
    assert sums.dims == (8, 8) and [(move.src.buffer.name, move.count) for move in moves] == [("a", 4), ("b", 4)]
    checked(PORTABLE, 32, 32, 16, (32, 32, 8))


def test_operands_that_cannot_be_rearranged_are_read_along_k(webgpu):
    pipeline = tilecore.Pipeline.default("webgpu").without("webgpu-arrange-operands")
    checked("webgpu", 32, 32, 32, (32, 32, 16), "float16", transposes=(False, True), pipeline=pipeline)


def test_the_next_tiles_wait_in_registers():
    lowered = tilecore.lower(product(64, 64, 64, (32, 32, 16)), PORTABLE, until="webgpu-prefetch")
    [loop] = visit.find(lowered.launches[0].body, ir.For)
    steps = [(copy.src.buffer.name, copy.dst.buffer.name) for copy in visit.find(loop, ir.Copy)]
    assert steps == [("a_next", "a"), ("b_next", "b"), ("A", "a_next"), ("B", "b_next")]


def test_a_load_of_what_the_loop_stores_does_not_run_ahead(webgpu):
    @T.prim_func
    def main(X: T.Tensor((5, 32), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32,), "float32")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[k, :], tile)
                for i in T.Parallel(32):
                    X[k + 1, i] = tile[31 - i] + 1

    x = ints((5, 32), "float32")
    same(webgpu.run(main, x.copy())[0][4], x[0] + 4)


def test_operands_that_do_not_fit_are_split_along_k(webgpu):
    small = {"tilecore.webgpu.workgroup_bytes": 8192}
    kernel = checked("webgpu", 40, 32, 150, (32, 32, 48), transposes=(False, True), pass_configs=small)
    assert kernel.report.shared_bytes <= 8192 and "2 parts" in notes(kernel, "webgpu-split-tiles")
    assert not notes(kernel, "webgpu-place-memory")


def test_operands_too_large_to_load_ahead_are_split_until_they_can_be():
    program = product(256, 256, 256, (128, 128, 64), "float16", threads=256)
    options = {"pass_configs": {"tilecore.webgpu.workgroup_bytes": 49152}}
    [launch] = tilecore.lower(program, PORTABLE, until="webgpu-prefetch", **options).launches
    assert [gemm.mnk for gemm in visit.find(launch.body, ir.Gemm)] == [(128, 128, 16)]
    assert {"a_next", "b_next"} <= {buffer.name for buffer in launch.layouts}


def test_a_staged_result_takes_no_workgroup_memory(webgpu):
    kernel = webgpu.build(programs.matmul(T, 128, 128, 8, "float32", "float32", False, (128, 128, 8), 2, 256), 2)
    a, b = ints((128, 8), "float32"), ints((8, 128), "float32", seed=1)
    same(kernel(a, b), a @ b)
    assert {buffer.name for buffer in kernel.report.shared_buffers} == {"a", "b"}


@pytest.mark.parametrize("room", [16384, 1024])
def test_attention_whether_or_not_its_tiles_spill(webgpu, room):
    program = programs.attention(T, 1, 2, 64, 32, "float16", True, (32, 32), 2, 64)
    kernel = webgpu.build(program, 3, pass_configs={"tilecore.webgpu.workgroup_bytes": room})
    q, k, v = (normal((1, 2, 64, 32), "float16", seed) for seed in range(3))
    logits = np.where(np.tri(64, dtype=bool), q.astype("float64") @ k.swapaxes(2, 3) / 32**0.5, -np.inf)
    np.testing.assert_allclose(kernel(q, k, v), softmax(logits) @ v, rtol=2e-3, atol=2e-3)
    assert ("kept in device memory" in notes(kernel, "webgpu-place-memory")) == (room == 1024)
