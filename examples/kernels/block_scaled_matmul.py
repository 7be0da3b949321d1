"""`A @ B.T` in fp8, with a scale for each 128 elements of a row of A and for each 128 x 128 block of B."""

import torch
from checking import check, normal

import tilecore.language as T

BLOCK = 128


def block_scaled_matmul(M, N, K, tile=(64, 128), stages=2, threads=128):
    bm, bn = tile
    assert BLOCK % bn == 0 and K % BLOCK == 0

    @T.prim_func
    def main(
        A: T.Tensor((M, K), "float8_e4m3fn"),
        B: T.Tensor((N, K), "float8_e4m3fn"),
        ScalesA: T.Tensor((K // BLOCK, M), "float32"),
        ScalesB: T.Tensor((T.ceildiv(N, BLOCK), K // BLOCK), "float32"),
        C: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (col, row):
            a = T.alloc_shared((bm, BLOCK), "float8_e4m3fn")
            b = T.alloc_shared((bn, BLOCK), "float8_e4m3fn")
            scales = T.alloc_shared((bm,), "float32")
            staged = T.alloc_shared((bm, bn), "bfloat16")
            part = T.alloc_fragment((bm, bn), "float32")
            total = T.alloc_fragment((bm, bn), "float32")
            T.use_swizzle(8)
            T.clear(total)
            for step in T.Pipelined(K // BLOCK, num_stages=stages):
                T.copy(A[row * bm, step * BLOCK], a)
                T.copy(B[col * bn, step * BLOCK], b)
                T.copy(ScalesA[step, row * bm : (row + 1) * bm], scales)
                scale_b = ScalesB[col * bn // BLOCK, step]
                T.gemm(a, b, part, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(bm, bn):
                    total[i, j] += part[i, j] * (scales[i] * scale_b)
            T.copy(total, staged)
            T.copy(staged, C[row * bm, col * bn])

    return main


def inputs(M, N, K, device):
    scales = [torch.rand(shape, device=device) + 0.5 for shape in ((K // BLOCK, M), (-(-N // BLOCK), K // BLOCK))]
    return [*(normal("float8_e4m3fn", rows, K, device=device) for rows in (M, N)), *scales]


def reference(a, b, scales_a, scales_b):
    left = a.float() * scales_a.T.repeat_interleave(BLOCK, dim=1)
    right = b.float() * scales_b.repeat_interleave(BLOCK, dim=0)[: len(b)].repeat_interleave(BLOCK, dim=1)
    return [left @ right.T]


def main(target=None):
    check(block_scaled_matmul, inputs, reference, (100, 256, 384), target)


if __name__ == "__main__":
    main()
