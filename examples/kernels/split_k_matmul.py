"""`A @ B.T` for a few rows of A. Its tiles are too few to fill a GPU, so blocks share K and add to a zeroed C."""

from checking import check, normal

import tilecore.language as T


def split_k_matmul(M, N, K, tile=(64, 64), splits=2, stages=2, threads=128):
    bn, bk = tile
    steps = T.ceildiv(K, bk * splits)

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((N, K), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(N, bn), splits, threads=threads) as (col, split):
            a = T.alloc_shared((M, bk), "float16")
            b = T.alloc_shared((bn, bk), "float16")
            total = T.alloc_fragment((M, bn), "float32")
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(A[0, (split * steps + step) * bk], a)
                T.copy(B[col * bn, (split * steps + step) * bk], b)
                T.gemm(a, b, total, transpose_B=True)
            T.atomic_add(C[0:M, col * bn : (col + 1) * bn], total)

    return main


def inputs(M, N, K, device):
    return [normal("float16", rows, K, device=device) for rows in (M, N)]


def reference(a, b):
    return [a.float() @ b.float().T]


def main(target=None):
    check(split_k_matmul, inputs, reference, (16, 128, 320), target)


if __name__ == "__main__":
    main()
