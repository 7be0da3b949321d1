"""Draw each sequence's next token from its `k` likeliest, cut down to the fewest that hold a share `p` of their mass.

The vocabulary goes by in chunks. The best of each chunk wait in a pool, and the best of the pool are the best of all.
"""

import torch
from checking import check, normal

import tilecore.language as T


def sampling(batch, vocabulary, k, p, chunk=4096, threads=128):
    chunks = T.ceildiv(vocabulary, chunk)

    @T.prim_func
    def main(
        Logits: T.Tensor((batch, vocabulary), "float32"),
        Uniform: T.Tensor((batch,), "float32"),
        Token: T.Tensor((batch,), "int32"),
        Chance: T.Tensor((batch,), "float32"),
    ):
        with T.Kernel(batch, threads=threads) as row:
            T.annotate_safe_value({Logits: -T.infinity("float32")})
            logits = T.alloc_shared(chunk, "float32")
            pool, offsets = T.alloc_shared(chunks * k, "float32"), T.alloc_shared(chunks * k, "int32")
            for step in T.serial(chunks):
                T.copy(Logits[row, step * chunk], logits)
                T.topk(logits, pool[step * k : (step + 1) * k], offsets[step * k : (step + 1) * k])

            best, places = T.alloc_shared(k, "float32"), T.alloc_shared(k, "int32")
            weights, mass = T.alloc_shared(k, "float32"), T.alloc_shared(k, "float32")
            T.topk(pool, best, places)
            for i in T.Parallel(k):
                weights[i] = T.exp(best[i] - best[0])
            T.cumsum(weights, mass)

            passed, last, drawn = T.alloc_fragment(k, "bool"), T.alloc_shared(1, "int32"), T.alloc_shared(1, "int32")
            for i in T.Parallel(k):
                passed[i] = mass[i] >= p * mass[k - 1]
            T.reduce_argmax(passed, last)
            for i in T.Parallel(k):
                passed[i] = mass[i] >= Uniform[row] * mass[last[0]]
            T.reduce_argmax(passed, drawn)
            if T.get_thread_binding() == 0:
                place = places[drawn[0]]
                Token[row] = place // k * chunk + offsets[place]
                Chance[row] = weights[drawn[0]] / mass[last[0]]

    return main


def inputs(batch, vocabulary, k, p, device):
    return [normal("float32", batch, vocabulary, device=device) * 3, torch.rand(batch, device=device)]


def reference(logits, uniform, k, p):
    best, tokens = logits.topk(k)
    chances = best.softmax(1)
    chances = chances * (chances.cumsum(1) - chances < p)
    chances /= chances.sum(1, keepdim=True)
    drawn = (chances.cumsum(1) < uniform[:, None]).sum(1, keepdim=True)
    return [tokens.gather(1, drawn)[:, 0].float(), chances.gather(1, drawn)[:, 0]]


def main(target=None):
    check(sampling, inputs, lambda *given: reference(*given, 6, 0.8), (4, 700, 6, 0.8), target, chunk=256, threads=32)


if __name__ == "__main__":
    main()
