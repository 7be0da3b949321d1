"""`A @ W.T` for float16 activations and 4-bit weights, two to a byte, with a scale for each 128 of a row.

The weights are unpacked into registers. Tensor cores take only their left operand from there, so a block computes
its tile transposed.
"""

import torch
from checking import check, normal

import tilecore.language as T

GROUP = 128


def int4_matmul(M, N, K, tile=(64, 64, 128), stages=2, threads=128):
    bm, bn, bk = tile
    assert GROUP % bk == 0 and K % GROUP == 0

    @T.prim_func
    def main(
        A: T.Tensor((M, K), "float16"),
        W: T.Tensor((N, K // 2), "uint8"),
        Scales: T.Tensor((K // GROUP, N), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (col, row):
            a = T.alloc_shared((bm, bk), "float16")
            packed = T.alloc_shared((bn, bk // 2), "uint8")
            scales = T.alloc_shared((bn,), "float16")
            staged = T.alloc_shared((bm, bn), "float16")
            w = T.alloc_fragment((bn, bk), "float16")
            total = T.alloc_fragment((bn, bm), "float32")
            T.clear(total)
            for step in T.Pipelined(K // bk, num_stages=stages):
                T.copy(A[row * bm, step * bk], a)
                T.copy(W[col * bn, step * (bk // 2)], packed)
                T.copy(Scales[step * bk // GROUP, col * bn : (col + 1) * bn], scales)
                for i, j in T.Parallel(bn, bk):
                    nibble = (T.cast(packed[i, j // 2], "int32") >> (j % 2 * 4)) & 15
                    w[i, j] = T.cast(nibble - 8, "float16") * scales[i]
                T.gemm(w, a, total, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(bn, bm):
                staged[j, i] = total[i, j]
            T.copy(staged, C[row * bm, col * bn])

    return main


def inputs(M, N, K, device):
    packed = torch.randint(256, (N, K // 2), dtype=torch.uint8, device=device)
    return [normal("float16", M, K, device=device), packed, normal("float16", K // GROUP, N, device=device) / 16]


def reference(a, packed, scales):
    weights = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).float() - 8
    return [a.float() @ (weights * scales.T.repeat_interleave(GROUP, dim=1)).T]


def main(target=None):
    check(int4_matmul, inputs, reference, (48, 128, 256), target)


if __name__ == "__main__":
    main()
