"""The router of a mixture of experts: each token's `k` best experts, their softmax weights, and each expert's load."""

import torch
from checking import check, normal

import tilecore.language as T


def expert_routing(tokens, hidden, experts, k, tile=(64, 64), stages=2, threads=128):
    rows, depth = tile

    @T.prim_func
    def main(
        X: T.Tensor((tokens, hidden), "float16"),
        Gate: T.Tensor((experts, hidden), "float16"),
        Chosen: T.Tensor((tokens, k), "int32"),
        Weights: T.Tensor((tokens, k), "float32"),
        Load: T.Tensor((experts,), "int32"),
    ):
        with T.Kernel(T.ceildiv(tokens, rows), threads=threads) as block:
            x = T.alloc_shared((rows, depth), "float16")
            gate = T.alloc_shared((experts, depth), "float16")
            scores = T.alloc_fragment((rows, experts), "float32")
            T.clear(scores)
            for step in T.Pipelined(T.ceildiv(hidden, depth), num_stages=stages):
                T.copy(X[block * rows, step * depth], x)
                T.copy(Gate[0, step * depth], gate)
                T.gemm(x, gate, scores, transpose_B=True)

            best, chosen = T.alloc_fragment((rows, k), "float32"), T.alloc_fragment((rows, k), "int32")
            peak, mass = T.alloc_fragment(rows, "float32"), T.alloc_fragment(rows, "float32")
            T.topk(scores, best, chosen)
            T.reduce_max(best, peak)
            for i, j in T.Parallel(rows, k):
                best[i, j] = T.exp(best[i, j] - peak[i])
            T.reduce_sum(best, mass)
            for i, j in T.Parallel(rows, k):
                if block * rows + i < tokens:
                    Chosen[block * rows + i, j] = chosen[i, j]
                    Weights[block * rows + i, j] = best[i, j] / mass[i]
                    T.atomic_add(Load[chosen[i, j]], 1)

    return main


def inputs(tokens, hidden, experts, k, device):
    """Multiples of a quarter, whose sums are exact in any order, so that the reference has the same ties."""
    return [normal("float16", rows, hidden, device=device).round() / 4 for rows in (tokens, experts)]


def reference(x, gate, k):
    best, chosen = (each[:, :k] for each in (x.float() @ gate.float().T).sort(descending=True, stable=True))
    return [chosen.float(), best.softmax(1), torch.bincount(chosen.flatten(), minlength=len(gate)).float()]


def main(target=None):
    check(expert_routing, inputs, lambda *given: reference(*given, 4), (100, 128, 48, 4), target)


if __name__ == "__main__":
    main()
