"""Time derived backward passes on a GPU, beside cuDNN's for attention and `torch.compile`'s for the rest.

    python benchmarks/autodiff.py [--compile-only] [ROW ...]

Both sides run under autograd, so each time covers every launch of a pass. Gradients are checked first, against the
formula's in float32. `--compile-only` fills the caches, so that several rows can be prepared at once.
"""

import argparse
from functools import partial

import programs
import torch
import torch._functorch.config
import torch._inductor.config
import torch.nn.functional as F
from measure import device_us
from model.logits import cross_entropy
from torch.nn.attention import SDPBackend, sdpa_kernel
from workload import TOLERANCE, normal

import tilecore
import tilecore.language as T
from tilecore_autodiff import differentiable

DTYPE = "bfloat16"


def linear(M, N, K, tile=(128, 256, 64), stages=3, threads=256):
    bm, bn, bk = tile

    @T.prim_func
    def linear(
        X: T.Tensor((M, K), DTYPE), W: T.Tensor((N, K), DTYPE), B: T.Tensor((N,), DTYPE), Y: T.Tensor((M, N), DTYPE)
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (col, row):
            x, w = T.alloc_shared((bm, bk), DTYPE), T.alloc_shared((bn, bk), DTYPE)
            total = T.alloc_fragment((bm, bn), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(X[row * bm, step * bk], x)
                T.copy(W[col * bn, step * bk], w)
                T.gemm(x, w, total, transpose_B=True)
            for i, j in T.Parallel(bm, bn):
                z = total[i, j] + B[col * bn + j]
                Y[row * bm + i, col * bn + j] = z * T.sigmoid(z)

    return linear


def cudnn_attention(q, k, v, causal):
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if q.dtype == torch.float32 else SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def attention_row(causal, batch=4, length=4096):
    program = programs.attention(T, batch, 16, length, 128, DTYPE, causal, (128, 128), 2, 256)
    return program, [normal(DTYPE, batch, 16, length, 128) for _ in range(3)], partial(cudnn_attention, causal=causal)


def linear_row(M, N, K):
    inputs = [normal(DTYPE, M, K), normal(DTYPE, N, K, scale=K**-0.5), normal(DTYPE, N)]
    return linear(M, N, K), inputs, lambda x, w, b: F.silu(F.linear(x, w, b))


def rms_norm_row(M, N):
    inputs = [normal(DTYPE, M, N), normal(DTYPE, N)]
    return programs.rms_norm(T, M, N, DTYPE, 1, 256), inputs, lambda x, w: F.rms_norm(x, (N,), w, 1e-6)


def softmax_row(M, N):
    return programs.softmax(T, M, N, DTYPE, 1, 256), [normal(DTYPE, M, N)], lambda x: x.softmax(1)


def cross_entropy_row(M, vocabulary):
    def formula(logits, labels):
        return F.cross_entropy(logits.float(), labels.long(), reduction="none")

    inputs = [normal(DTYPE, M, vocabulary), torch.randint(vocabulary, (M,), dtype=torch.int32)]
    return cross_entropy(T, M, vocabulary, (1, 4096), 256), inputs, formula


#: Each gives a forward program, its inputs, and the formula of its first output.
ROWS = {
    "attention": partial(attention_row, False),
    "attention-causal": partial(attention_row, True),
    "linear": partial(linear_row, 4096, 4096, 4096),
    "linear-wide": partial(linear_row, 4096, 14336, 4096),
    "rms_norm": partial(rms_norm_row, 16384, 8192),
    "rms_norm-narrow": partial(rms_norm_row, 16384, 4096),
    "softmax": partial(softmax_row, 32768, 4096),
    "cross_entropy": partial(cross_entropy_row, 4096, 128256),
}


def derived(program, count):
    """A function of the `count` inputs that returns the program's first output, and that autograd can differentiate."""
    outputs = range(count, len(program.params))
    kernel = tilecore.compile(program, outputs, "cuda", {"tl.enable_fast_math": True})
    kernel = differentiable(kernel, of=program.params[count].name)
    return kernel if len(outputs) == 1 else lambda *inputs: kernel(*inputs)[0]


def passes(function, inputs, incoming):
    """Two functions: one runs the forward pass, and the other returns the gradients."""
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    out, leaves = function(*inputs), [each for each in inputs if each.requires_grad]
    return partial(function, *inputs), partial(torch.autograd.grad, out, leaves, incoming.to(out.dtype), True)


def peak_megabytes(function, inputs, incoming):
    """The most memory that both passes take, beyond the inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    passes(function, inputs, incoming)[1]()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def contenders(name):
    """Both sides' passes for a row, once the derived gradients have been checked."""
    with torch.device("cuda"):
        program, inputs, formula = ROWS[name]()
        incoming = normal(DTYPE, *program.params[len(inputs)].dims)
    ours = passes(derived(program, len(inputs)), inputs, incoming)
    exact = passes(formula, [each.float() if each.is_floating_point() else each for each in inputs], incoming)
    for got, wanted in zip(ours[1](), exact[1](), strict=True):
        error = ((got - wanted).norm() / wanted.norm()).item()
        assert error < TOLERANCE, f"{name} is WRONG: relative error {error:.3g}"
    torch.compiler.reset()  # so that no size becomes dynamic
    theirs = passes(formula if name.startswith("attention") else torch.compile(formula), inputs, incoming)
    theirs[1]()
    return dict(zip(["our forward", "ours", "their forward", "theirs"], (*ours, *theirs), strict=True))


def report_memory():
    for length in (2048, 4096, 8192):
        with torch.device("cuda"):
            program, inputs, _ = attention_row(True, 1, length)
        print(f"attention of length {length}: {peak_megabytes(derived(program, 3), inputs, inputs[0]):.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", default=[*ROWS, "memory"], help=f"any of {', '.join(ROWS)}, memory")
    parser.add_argument("--compile-only", action="store_true")
    options = parser.parse_args()
    torch._functorch.config.donated_buffer = False  # so that one graph can be run backwards many times
    torch._inductor.config.autotune_local_cache = False  # so that a choice timed beside other processes is not kept
    print(f"{torch.cuda.get_device_name():24}{'backward us':>12}{'peer':>9}{'ratio':>7}{'both passes':>13}")
    for name in options.rows:
        if name == "memory":
            report_memory()
        elif (launchers := contenders(name)) and not options.compile_only:
            us = device_us(launchers, rounds=3, lead=True)
            both = (us["their forward"] + us["theirs"]) / (us["our forward"] + us["ours"])
            print(f"{name:24}{us['ours']:12.1f}{us['theirs']:9.1f}{us['theirs'] / us['ours']:7.2f}{both:13.2f}")


if __name__ == "__main__":
    main()
