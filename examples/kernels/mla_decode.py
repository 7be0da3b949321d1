"""One decoding step of multi-head latent attention: all heads attend to one compressed cache, its own values."""

import torch
from checking import check, normal

import tilecore.language as T

LOG2_E = 1.4426950408889634


def mla_decode(batch, heads, length, dim, rope_dim, tile=(64, 64), stages=2, threads=256):
    bh, bk = tile
    scale, dtype = (dim + rope_dim) ** -0.5 * LOG2_E, "bfloat16"
    by_columns = T.GemmWarpPolicy.FullCol
    assert length % bk == 0

    @T.prim_func
    def main(
        Q: T.Tensor((batch, heads, dim), dtype),
        QRope: T.Tensor((batch, heads, rope_dim), dtype),
        Cache: T.Tensor((batch, length, dim), dtype),
        CacheRope: T.Tensor((batch, length, rope_dim), dtype),
        Out: T.Tensor((batch, heads, dim), dtype),
    ):
        with T.Kernel(T.ceildiv(heads, bh), batch, threads=threads) as (block, n):
            q = T.alloc_shared((bh, dim), dtype)
            q_rope = T.alloc_shared((bh, rope_dim), dtype)
            cache = T.alloc_shared((bk, dim), dtype)
            cache_rope = T.alloc_shared((bk, rope_dim), dtype)
            weights = T.alloc_shared((bh, bk), dtype)
            logits = T.alloc_fragment((bh, bk), "float32")
            mixed = T.alloc_fragment((bh, dim), "float32")
            peak = T.alloc_fragment((bh,), "float32")
            old_peak = T.alloc_fragment((bh,), "float32")
            decay = T.alloc_fragment((bh,), "float32")
            new_mass = T.alloc_fragment((bh,), "float32")
            mass = T.alloc_fragment((bh,), "float32")

            T.copy(Q[n, block * bh : (block + 1) * bh, :], q)
            T.copy(QRope[n, block * bh : (block + 1) * bh, :], q_rope)
            T.clear(mixed)
            T.clear(mass)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(length // bk, num_stages=stages):
                T.copy(Cache[n, step * bk : (step + 1) * bk, :], cache)
                T.copy(CacheRope[n, step * bk : (step + 1) * bk, :], cache_rope)
                T.gemm(q, cache, logits, transpose_B=True, clear_accum=True, policy=by_columns)
                T.gemm(q_rope, cache_rope, logits, transpose_B=True, policy=by_columns)
                T.copy(peak, old_peak)
                T.reduce_max(logits, peak, dim=1, clear=False)
                for i in T.Parallel(bh):
                    decay[i] = T.exp2((old_peak[i] - peak[i]) * scale)
                for i, j in T.Parallel(bh, bk):
                    logits[i, j] = T.exp2(logits[i, j] * scale - peak[i] * scale)
                T.reduce_sum(logits, new_mass, dim=1)
                T.copy(logits, weights)
                for i in T.Parallel(bh):
                    mass[i] = mass[i] * decay[i] + new_mass[i]
                for i, j in T.Parallel(bh, dim):
                    mixed[i, j] *= decay[i]
                T.gemm(weights, cache, mixed, policy=by_columns)
            for i, j in T.Parallel(bh, dim):
                mixed[i, j] /= mass[i]
            T.copy(mixed, Out[n, block * bh : (block + 1) * bh, :])

    return main


def inputs(batch, heads, length, dim, rope_dim, device):
    return [normal("bfloat16", batch, rows, n, device=device) for rows in (heads, length) for n in (dim, rope_dim)]


def reference(q, q_rope, cache, cache_rope):
    query, keys = torch.cat([q, q_rope], -1).float(), torch.cat([cache, cache_rope], -1).float()
    return [(query @ keys.mT * query.shape[-1] ** -0.5).softmax(-1) @ cache.float()]


def main(target=None):
    check(mla_decode, inputs, reference, (2, 64, 128, 128, 64), target)


if __name__ == "__main__":
    main()
