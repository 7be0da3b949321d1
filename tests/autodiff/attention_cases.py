"""Attention, with its online softmax spelt in many ways."""

import torch
from autodiff_kit import CASES, Case

import tilecore.language as T

LOG2_E = 1.4426950408889634


def attention(
    length=128, dim=32, tile=(64, 64), dtype="float16", spelling="exp2", mask=None, extra=None, groups=1, dynamic=False
):
    """`extra` is a parameter with a gradient of its own, or a function of the scores, or more outputs."""
    (bq, bk), heads, window, scale = tile, 2, 40, dim**-0.5
    n = T.dynamic("n") if dynamic else length
    lowest = -T.infinity("float32")
    extra_shape = {"bias": (heads, n, n), "sink": (heads,), "temperature": (heads,)}.get(extra, (1,))

    def keeps(query, key, lengths):
        tests = {"causal": key <= query, "window": (key <= query) & (key > query - window), "lengths": key < lengths}
        return tests.get(mask, key < (length if isinstance(key, torch.Tensor) else n))

    @T.prim_func
    def main(
        Q: T.Tensor((heads, n, dim), dtype),
        K: T.Tensor((heads // groups, n, dim), dtype),
        V: T.Tensor((heads // groups, n, dim), dtype),
        Extra: T.Tensor(extra_shape, "float32"),
        Table: T.Tensor((4, 4), "int32"),
        Out: T.Tensor((heads, n, dim), dtype),
        Rows: T.Tensor((heads, n), "float32"),
    ):
        with T.Kernel(T.ceildiv(n, bq), heads, threads=128) as (block, h):
            q, k, v = (T.alloc_shared((rows, dim), dtype) for rows in (bq, bk, bk))
            s, p = T.alloc_fragment((bq, bk), "float32"), T.alloc_fragment((bq, bk), dtype)
            o = T.alloc_fragment((bq, dim), "float32")
            m, before, decay, part, mass = (T.alloc_fragment(bq, "float32") for _ in range(5))
            factor = Extra[h] if extra == "temperature" else scale
            rate = factor * LOG2_E if spelling == "exp2" else 1.0
            T.copy(Q[h, block * bq, 0], q)
            if spelling == "scaled query":
                for i, j in T.Parallel(bq, dim):
                    q[i, j] *= scale
            T.clear(o)
            T.fill(mass, 1 if extra == "sink" else 0)
            T.fill(m, Extra[h] if extra == "sink" else lowest)
            first = T.max(0, (block * bq - window) // bk) if mask == "window" else 0
            last = T.ceildiv(Table[0, h] if mask == "lengths" else n, bk)
            last = T.min(last, T.ceildiv((block + 1) * bq, bk)) if mask in ("causal", "window") else last
            for step in T.Pipelined(first, last, num_stages=2):
                if (Table[block, step] != 0) if mask == "blocks" else True:
                    T.copy(K[h // groups, step * bk, 0], k)
                    for i, j in T.Parallel(bq, bk):
                        s[i, j] = T.if_then_else(keeps(block * bq + i, step * bk + j, Table[0, h]), 0, lowest)
                    T.gemm(q, k, s, transpose_B=True, clear_accum=extra == "cap", policy=T.GemmWarpPolicy.FullRow)
                    for i, j in T.Parallel(bq, bk):
                        if extra == "cap":
                            is_kept = keeps(block * bq + i, step * bk + j, 0)
                            s[i, j] = T.if_then_else(is_kept, 2 * T.tanh(s[i, j] * scale / 2), lowest)
                        elif extra == "bias":
                            s[i, j] = s[i, j] * scale + Extra[h, block * bq + i, step * bk + j]
                        elif spelling not in ("exp2", "scaled query"):
                            s[i, j] *= scale
                    T.copy(m, before)
                    if spelling == "own maximum":  # the first FlashAttention's, which rescales the new terms too
                        own = T.alloc_fragment(bq, "float32")
                        T.reduce_max(s, own, dim=1)
                        for i, j in T.Parallel(bq, bk):
                            s[i, j] = T.exp(s[i, j] - own[i])
                        for i in T.Parallel(bq):
                            new = T.max(before[i], own[i])
                            decay[i], own[i], m[i] = T.exp(before[i] - new), T.exp(own[i] - new), new
                        for i, j in T.Parallel(bq, bk):
                            s[i, j] *= own[i]
                    else:
                        T.reduce_max(s, m, dim=1, clear=spelling == "guarded")
                        safe = T.alloc_fragment(bq, "float32")
                        for i in T.Parallel(bq):
                            if spelling == "guarded":
                                m[i] = T.max(m[i], before[i])
                            safe[i] = T.if_then_else(m[i] == lowest, 0, m[i]) if spelling == "guarded" else m[i]
                        power = T.exp2 if spelling == "exp2" else T.exp
                        for i in T.Parallel(bq):
                            decay[i] = power(before[i] * rate - safe[i] * rate)
                        for i, j in T.Parallel(bq, bk):
                            s[i, j] = power(s[i, j] * rate - safe[i] * rate)
                    T.reduce_sum(s, part, dim=1)
                    for i in T.Parallel(bq):
                        mass[i] = mass[i] * decay[i] + part[i]
                    T.copy(s, p)
                    T.copy(V[h // groups, step * bk, 0], v)
                    if spelling == "rescaled after":
                        new = T.alloc_fragment((bq, dim), "float32")
                        T.gemm(p, v, new, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                        for i, j in T.Parallel(bq, dim):
                            o[i, j] = o[i, j] * decay[i] + new[i, j]
                    else:
                        for i, j in T.Parallel(bq, dim):
                            o[i, j] *= decay[i]
                        T.gemm(p, v, o, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(bq, dim):
                o[i, j] /= mass[i] + 0.5 if extra == "epsilon" else mass[i]
            T.copy(o, Out[h, block * bq, 0])
            for i in T.Parallel(bq):
                peak = m[i] * factor if spelling == "exp2" else m[i]
                Rows[h, block * bq + i] = peak if extra == "maximum" else peak + T.log(mass[i])

    table = torch.tensor([[100, 37, 0, 1], [1, 0, 1, 1], [1, 1, 0, 0], [0, 1, 1, 0]])

    def formula(q, k, v, more, table):
        k, v, index = k.repeat_interleave(groups, 0), v.repeat_interleave(groups, 0), torch.arange(length)
        s = q @ k.mT * (more[:, None, None] if extra == "temperature" else scale)
        s = 2 * (s / 2).tanh() if extra == "cap" else s + more if extra == "bias" else s
        kept = keeps(index[:, None], index, table[0, :heads, None, None])
        s = s.where(table[index[:, None] // bq, index // bk] != 0 if mask == "blocks" else kept, -torch.inf)
        every = torch.cat([s, more[:, None, None].expand(heads, length, 1)], -1) if extra == "sink" else s
        peak = every.amax(-1, keepdim=True)
        mass = (every - peak).exp().sum(-1, keepdim=True)
        out = (s - peak).exp() @ v / (mass + 0.5 if extra == "epsilon" else mass)
        return out, (peak if extra == "maximum" else peak + mass.log())[..., 0]

    inputs = {"Q": (heads, length, dim), "K": (heads // groups, length, dim), "V": (heads // groups, length, dim)}
    inputs["Table"] = table
    inputs |= {"Extra": torch.tensor([0.2, 0.3])} if extra == "temperature" else {}
    fixed = () if extra in ("bias", "sink", "temperature") else ("Extra",)
    return Case(main, formula, 2, inputs, fixed)


#: These telescope.
VARIANTS = {
    "causal": {"mask": "causal", "length": 256, "tile": (128, 128)},
    "dynamic": {"mask": "causal", "length": 100, "dynamic": True},
    "soft_cap": {"spelling": "exp", "extra": "cap", "mask": "causal"},
    "bias": {"spelling": "rescaled after", "extra": "bias"},
    "window": {"spelling": "guarded", "mask": "window", "length": 200, "tile": (64, 32)},
    "sink": {"spelling": "exp", "extra": "sink", "groups": 2},
    "temperature": {"extra": "temperature", "mask": "causal"},
    "own_maximum": {"spelling": "own maximum", "dtype": "float32", "tile": (64, 32)},
    "scaled_query": {"spelling": "scaled query", "mask": "lengths", "length": 192},
    "blocks": {"mask": "blocks", "length": 192},
}
#: So do these, but their results depend on the maximum, whose own loop is then differentiated too.
DEPENDENT = {"maximum": {"spelling": "exp", "extra": "maximum"}, "epsilon": {"spelling": "exp", "extra": "epsilon"}}

for name, options in (VARIANTS | DEPENDENT).items():
    CASES[f"attention_{name}"] = lambda options=options: attention(**options)
