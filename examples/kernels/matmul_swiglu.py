"""`silu(X @ Gate.T) * (X @ Up.T)`: two products that share their left tiles, and an activation, in one kernel."""

import torch.nn.functional as F
from checking import check, normal

import tilecore.language as T


def matmul_swiglu(M, N, K, tile=(64, 64, 64), stages=2, threads=128):
    bm, bn, bk = tile
    dtype, by_rows = "bfloat16", T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        X: T.Tensor((M, K), dtype),
        Gate: T.Tensor((N, K), dtype),
        Up: T.Tensor((N, K), dtype),
        Y: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (col, row):
            x = T.alloc_shared((bm, bk), dtype)
            gate_weights = T.alloc_shared((bn, bk), dtype)
            up_weights = T.alloc_shared((bn, bk), dtype)
            staged = T.alloc_shared((bm, bn), dtype)
            gate = T.alloc_fragment((bm, bn), "float32")
            up = T.alloc_fragment((bm, bn), "float32")
            T.use_swizzle(8)
            T.clear(gate)
            T.clear(up)
            for step in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(X[row * bm, step * bk], x)
                T.copy(Gate[col * bn, step * bk], gate_weights)
                T.copy(Up[col * bn, step * bk], up_weights)
                T.gemm(x, gate_weights, gate, transpose_B=True, policy=by_rows)
                T.gemm(x, up_weights, up, transpose_B=True, policy=by_rows)
            for i, j in T.Parallel(bm, bn):
                up[i, j] *= gate[i, j] * T.sigmoid(gate[i, j])
            T.copy(up, staged)
            T.copy(staged, Y[row * bm, col * bn])

    return main


def inputs(M, N, K, device):
    weights = [normal("bfloat16", N, K, device=device) * K**-0.5 for _ in range(2)]
    return [normal("bfloat16", M, K, device=device), *weights]


def reference(x, gate, up):
    return [F.silu(x.float() @ gate.float().T) * (x.float() @ up.float().T)]


def main(target=None):
    check(matmul_swiglu, inputs, reference, (100, 128, 192), target)


if __name__ == "__main__":
    main()
