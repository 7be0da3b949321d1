"""Causal attention in which groups of query heads share a key and value head. Tensors are (batch, token, head, dim)."""

import torch.nn.functional as F
from checking import check, normal

import tilecore.language as T

LOG2_E = 1.4426950408889634


def grouped_query_attention(batch, length, heads, kv_heads, dim, tile=(64, 64), stages=2, threads=128):
    bq, bk = tile
    group, scale, dtype = heads // kv_heads, dim**-0.5 * LOG2_E, "bfloat16"
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        Q: T.Tensor((batch, length, heads, dim), dtype),
        K: T.Tensor((batch, length, kv_heads, dim), dtype),
        V: T.Tensor((batch, length, kv_heads, dim), dtype),
        Out: T.Tensor((batch, length, heads, dim), dtype),
    ):
        with T.Kernel(T.ceildiv(length, bq), heads, batch, threads=threads) as (block, h, n):
            q = T.alloc_shared((bq, dim), dtype)
            k = T.alloc_shared((bk, dim), dtype)
            v = T.alloc_shared((bk, dim), dtype)
            staged = T.alloc_shared((bq, dim), dtype)
            logits = T.alloc_fragment((bq, bk), "float32")
            weights = T.alloc_fragment((bq, bk), dtype)
            mixed = T.alloc_fragment((bq, dim), "float32")
            peak = T.alloc_fragment((bq,), "float32")
            old_peak = T.alloc_fragment((bq,), "float32")
            decay = T.alloc_fragment((bq,), "float32")
            new_mass = T.alloc_fragment((bq,), "float32")
            mass = T.alloc_fragment((bq,), "float32")

            T.copy(Q[n, block * bq : (block + 1) * bq, h, :], q)
            T.clear(mixed)
            T.clear(mass)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv((block + 1) * bq, bk), num_stages=stages):
                T.copy(K[n, step * bk : (step + 1) * bk, h // group, :], k)
                T.gemm(q, k, logits, transpose_B=True, clear_accum=True, policy=by_rows)
                for i, j in T.Parallel(bq, bk):
                    logits[i, j] = T.if_then_else(step * bk + j <= block * bq + i, logits[i, j], -T.infinity("float32"))
                T.copy(peak, old_peak)
                T.reduce_max(logits, peak, dim=1, clear=False)
                for i in T.Parallel(bq):
                    decay[i] = T.exp2((old_peak[i] - peak[i]) * scale)
                for i, j in T.Parallel(bq, bk):
                    logits[i, j] = T.exp2(logits[i, j] * scale - peak[i] * scale)
                T.reduce_sum(logits, new_mass, dim=1)
                for i in T.Parallel(bq):
                    mass[i] = mass[i] * decay[i] + new_mass[i]
                T.copy(logits, weights)
                for i, j in T.Parallel(bq, dim):
                    mixed[i, j] *= decay[i]
                T.copy(V[n, step * bk : (step + 1) * bk, h // group, :], v)
                T.gemm(weights, v, mixed, policy=by_rows)
            for i, j in T.Parallel(bq, dim):
                mixed[i, j] /= mass[i]
            T.copy(mixed, staged)
            T.copy(staged, Out[n, block * bq : (block + 1) * bq, h, :])

    return main


def inputs(batch, length, heads, kv_heads, dim, device):
    return [normal("bfloat16", batch, length, count, dim, device=device) for count in (heads, kv_heads, kv_heads)]


def reference(q, k, v):
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for each in (k, v))
    q, k, v = (each.float().transpose(1, 2) for each in (q, k, v))
    return [F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)]


def main(target=None):
    check(grouped_query_attention, inputs, reference, (1, 100, 4, 2, 64), target)


if __name__ == "__main__":
    main()
