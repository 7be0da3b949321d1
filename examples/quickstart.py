"""A matrix product with ReLU, checked against NumPy: on a GPU if there is one, and otherwise on the CPU."""

import importlib.util

import numpy as np

import tilecore
import tilecore.language as T


@tilecore.jit(out_idx=-1)
def matmul_relu(M, N, K, block_m=128, block_n=128, block_k=64):
    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=128) as (bx, by):
            a = T.alloc_shared((block_m, block_k), "float16")
            b = T.alloc_shared((block_k, block_n), "float16")
            c = T.alloc_fragment((block_m, block_n), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_k), num_stages=3):
                T.copy(A[by * block_m, k * block_k], a)
                T.copy(B[k * block_k, bx * block_n], b)
                T.gemm(a, b, c)
            for i, j in T.Parallel(block_m, block_n):
                c[i, j] = T.max(c[i, j], 0)
            T.copy(c, C[by * block_m, bx * block_n])

    return main


def run(kernel, a, b):
    if kernel.target.kind != "cuda":
        return kernel(a, b)
    if not importlib.util.find_spec("torch"):
        raise SystemExit("This example needs torch to put arrays on the GPU. Install it, or set TILECORE_TARGET=cpu.")
    import torch

    return kernel(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()).cpu().numpy()


if __name__ == "__main__":
    M, N, K = 500, 384, 256  # tiles need not divide the shapes
    random = np.random.default_rng(0)
    a, b = random.normal(size=(M, K)).astype("float16"), random.normal(size=(K, N)).astype("float16")

    kernel = matmul_relu(M, N, K)
    c = run(kernel, a, b)

    np.testing.assert_allclose(c, np.maximum(a.astype("float32") @ b.astype("float32"), 0), rtol=1e-2, atol=1e-2)
    print(f"relu(A @ B), {M} x {N} x {K}, on {kernel.target}: matches NumPy")
