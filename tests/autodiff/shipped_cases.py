"""The examples and the benchmarks' programs."""

import torch
import torch.nn.functional as F
from autodiff_kit import Case, case, imported
from machines import programs

import tilecore.language as T


def example(name, *shape, outputs=1, formula=None, fixed=(), **tiling):
    module = imported("examples/kernels", name)
    program = getattr(module, name)(*shape, **tiling)
    given = module.inputs(*shape, device="cpu")
    inputs = {param.name: value for param, value in zip(program.params, given, strict=False)}
    return Case(program, formula or module.reference, outputs, inputs, fixed)


@case
def grouped_query_attention():
    return example("grouped_query_attention", 1, 100, 4, 2, 32)


@case
def mla_decode():
    return example("mla_decode", 1, 64, 128, 64, 32)


@case
def matmul_swiglu():
    return example("matmul_swiglu", 100, 128, 128)


@case
def split_k_matmul():
    return example("split_k_matmul", 16, 128, 320)


@case
def int4_matmul():
    reference = imported("examples/kernels", "int4_matmul").reference
    return example("int4_matmul", 48, 64, 256, formula=lambda a, w, scales: reference(a, w, scales.float()))


@case
def block_scaled_matmul():
    return example("block_scaled_matmul", 50, 128, 256, fixed=("A", "B"))


@case
def welford_layer_norm():
    found = example("welford_layer_norm", 5, 100, height=2)
    found.inputs["X"] -= 2990
    return found


@case
def selective_scan():
    return example("selective_scan", 1, 2, 40, 4, chunk=16, threads=32)


@case
def expert_routing():
    reference = imported("examples/kernels", "expert_routing").reference
    return example("expert_routing", 70, 64, 16, 4, outputs=3, formula=lambda x, gate: reference(x, gate, 4)[1])


@case
def sampling():
    reference = imported("examples/kernels", "sampling").reference
    options = {"outputs": 2, "fixed": ("Uniform",), "chunk": 64, "threads": 32}
    return example("sampling", 3, 150, 4, 0.8, formula=lambda x, u: reference(x, u, 4, 0.8)[1], **options)


@case
def attention():
    program = programs.attention(T, 1, 1, 256, 64, "bfloat16", True, (128, 128), 2, 256)
    return Case(program, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True))


@case
def matmul():
    return Case(programs.matmul(T, 200, 136, 72, "float16", "float32", False, (64, 64, 32), 2, 128), torch.matmul)


@case
def rms_norm():
    return Case(programs.rms_norm(T, 1100, 64, "bfloat16", 2, 32), lambda x, w: F.rms_norm(x, (64,), w, 1e-6))


@case
def softmax():
    return Case(programs.softmax(T, 7, 96, "float32", 1, 32), lambda x: x.softmax(1))


@case
def cross_entropy():
    def formula(logits, labels):
        return F.cross_entropy(logits, labels.long(), reduction="none"), logits.logsumexp(1)

    program = imported("benchmarks", "model.logits").cross_entropy(T, 7, 300, (2, 128), 64)
    return Case(program, formula, 2, {"Labels": torch.randint(300, (7,))})


@case
def top_k():
    program = imported("benchmarks", "model.logits").top_k(T, 10, 16, 3, 4, 32)
    return Case(program, lambda logits: logits.softmax(1).topk(3).values, 2)


@case
def layer_norm():
    def formula(x, w, b):
        return F.layer_norm(x, (64,), w, b), x.mean(1), (x.var(1, correction=0) + 1e-5).rsqrt()

    return Case(imported("benchmarks", "model.norms").layer_norm(T, 9, 64, 2, 32), formula, 3)


@case
def add_rms_norm_in_place():
    def formula(x, w, residual):
        return F.rms_norm(x + residual, (64,), w, 1e-5), x + residual

    return Case(imported("benchmarks", "model.norms").add_rms_norm(T, 9, 64, 2, 32), formula)


@case
def grouped_matmul():
    program = imported("benchmarks", "model.matmuls").grouped_matmul(T, 2, 100, 64, 64, (64, 64, 32), 2, 128)

    def formula(x, w, offsets):
        return torch.cat([x[:30] @ w[0].T, x[30:] @ w[1].T])

    return Case(program, formula, 1, {"Offsets": torch.tensor([0, 30, 100])})
