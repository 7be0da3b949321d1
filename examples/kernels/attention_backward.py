"""The gradients of causal attention. A block owns some keys, and adds its share of the queries' gradient atomically.

It takes two numbers for each query from the forward pass: the base-2 logarithm of its softmax's denominator, and
the dot product of its output with that output's gradient. `dQ` must start at zero.
"""

import torch
import torch.nn.functional as F
from checking import check, normal

import tilecore.language as T

LOG2_E = 1.4426950408889634


def attention_backward(batch, heads, length, dim, tile=(64, 64), stages=2, threads=128):
    bq, bk = tile
    shape, scale, dtype = (batch, heads, length, dim), dim**-0.5, "bfloat16"
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        dOut: T.Tensor(shape, dtype),
        LogMass: T.Tensor((batch, heads, length), "float32"),
        Delta: T.Tensor((batch, heads, length), "float32"),
        dQ: T.Tensor(shape, "float32"),
        dK: T.Tensor(shape, dtype),
        dV: T.Tensor(shape, dtype),
    ):
        with T.Kernel(T.ceildiv(length, bk), heads, batch, threads=threads) as (block, h, n):
            k = T.alloc_shared((bk, dim), dtype)
            v = T.alloc_shared((bk, dim), dtype)
            q = T.alloc_shared((bq, dim), dtype)
            d_out = T.alloc_shared((bq, dim), dtype)
            log_mass = T.alloc_shared((bq,), "float32")
            delta = T.alloc_shared((bq,), "float32")
            d_logits_shared = T.alloc_shared((bk, bq), dtype)
            weights = T.alloc_fragment((bk, bq), "float32")
            d_weights = T.alloc_fragment((bk, bq), "float32")
            rounded = T.alloc_fragment((bk, bq), dtype)
            d_logits = T.alloc_fragment((bk, bq), dtype)
            dq = T.alloc_fragment((bq, dim), "float32")
            dk = T.alloc_fragment((bk, dim), "float32")
            dv = T.alloc_fragment((bk, dim), "float32")

            T.copy(K[n, h, block * bk : (block + 1) * bk, :], k)
            T.copy(V[n, h, block * bk : (block + 1) * bk, :], v)
            T.clear(dk)
            T.clear(dv)
            for step in T.Pipelined(block * bk // bq, T.ceildiv(length, bq), num_stages=stages):
                T.copy(Q[n, h, step * bq : (step + 1) * bq, :], q)
                T.gemm(k, q, weights, transpose_B=True, clear_accum=True, policy=by_rows)
                T.copy(dOut[n, h, step * bq : (step + 1) * bq, :], d_out)
                T.gemm(v, d_out, d_weights, transpose_B=True, clear_accum=True, policy=by_rows)
                T.copy(LogMass[n, h, step * bq : (step + 1) * bq], log_mass)
                for i, j in T.Parallel(bk, bq):
                    weights[i, j] = T.exp2(weights[i, j] * (scale * LOG2_E) - log_mass[j])
                for i, j in T.Parallel(bk, bq):
                    weights[i, j] = T.if_then_else(block * bk + i <= step * bq + j, weights[i, j], 0.0)
                T.copy(weights, rounded)
                T.gemm(rounded, d_out, dv, policy=by_rows)
                T.copy(Delta[n, h, step * bq : (step + 1) * bq], delta)
                for i, j in T.Parallel(bk, bq):
                    d_logits[i, j] = weights[i, j] * (d_weights[i, j] - delta[j]) * scale
                T.gemm(d_logits, q, dk, policy=by_rows)
                T.copy(d_logits, d_logits_shared)
                T.gemm(d_logits_shared, k, dq, transpose_A=True, clear_accum=True)
                T.atomic_add(dQ[n, h, step * bq : (step + 1) * bq, :], dq)
            T.copy(dk, dK[n, h, block * bk : (block + 1) * bk, :])
            T.copy(dv, dV[n, h, block * bk : (block + 1) * bk, :])

    return main


def inputs(batch, heads, length, dim, device):
    q, k, v, d_out = (normal("bfloat16", batch, heads, length, dim, device=device) for _ in range(4))
    future = torch.full((length, length), -torch.inf, device=device).triu(1)
    log_mass = [(a.float() @ b.float().mT * dim**-0.5 + future).logsumexp(-1) for a, b in zip(q, k, strict=True)]
    out = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    return [q, k, v, d_out, torch.stack(log_mass) * LOG2_E, (out * d_out).sum(-1)]


def reference(q, k, v, d_out, log_mass, delta):
    leaves = [each.float().requires_grad_() for each in (q, k, v)]
    return torch.autograd.grad(F.scaled_dot_product_attention(*leaves, is_causal=True), leaves, d_out.float())


def main(target=None):
    check(attention_backward, inputs, reference, (1, 2, 128, 64), target)


if __name__ == "__main__":
    main()
