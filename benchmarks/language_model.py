"""Time `examples/llama` beside the same model in torch.

    python benchmarks/language_model.py cpu     SmolLM2-135M: prefill and decode, beside float32 torch
    python benchmarks/language_model.py cuda    random weights in the shape of a 1B model, beside `torch.compile`

Logits are checked first. Contenders take turns, and each figure is the best of its turns. A ratio is torch's time over
tilecore's: above 1 is faster. For one thread, set both OMP_NUM_THREADS and TILECORE_NUM_THREADS to 1.
"""

import sys
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from host.torch_llama import TorchLlama

from tilecore.memo import RecompileWarning

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "llama"))
from llama import Llama
from weights import FORMATS

CONTEXT, PROMPT = 512, 128
PREFILLS = (2, 5, 16, 64, 129, 512)
ONE_BILLION = {  # the sizes of Llama 3.2 1B
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True,
}  # fmt: skip


def best_ms(contenders, rounds, wait=lambda: None):
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            wait()
            start = time.perf_counter()
            run()
            wait()
            best[name] = min(best[name], 1e3 * (time.perf_counter() - start))
    return best


def error_of(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def report(name, ours, theirs):
    print(f"{name:17} tilecore {ours:7.1f} ms  torch {theirs:7.1f} ms  {theirs / ours:.2f}x", flush=True)


def decoding(model, steps):
    model.reset(PROMPT)
    for _ in range(steps):
        model.decode()


def on_cpu(steps=4):
    source = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    peer, models = TorchLlama(source, CONTEXT), {each: Llama(source, each, "cpu", CONTEXT) for each in FORMATS}
    torch.manual_seed(0)  # on a few random prompts, both sides' float32 logits are further than 1e-4 from float64's
    tokens = torch.randint(source.config.vocab_size, (CONTEXT,))

    def prefill(count, model=models["float32"]):
        model.reset()
        return model.read(tokens[:count].tolist())

    for count in PREFILLS:
        theirs = partial(peer.logits, tokens[:count], peer.places[:count], count)
        assert error_of(prefill(count), theirs()) < 1e-4
        ms = best_ms({"ours": partial(prefill, count), "torch": theirs}, 3 if count > 200 else 7)
        report(f"prefill {count}", ms["ours"], ms["torch"])

    def theirs():
        for at in range(PROMPT, PROMPT + steps):
            peer.logits(tokens[at : at + 1], peer.places[at : at + 1], at + 1).argmax()

    for model in models.values():
        prefill(PROMPT, model)
    ms = best_ms({name: partial(decoding, model, steps) for name, model in models.items()} | {"torch": theirs}, 7)
    for name in models:
        report(f"decode {name}", ms[name] / steps, ms["torch"] / steps)


def compiled_decoding(peer, prompt, steps, **options):
    """A function that decodes from the prompt's end, with a graph for each step, and the first step's logits."""

    def step(token, position):
        logits = peer.logits(token, position)
        return logits.argmax(0, keepdim=True), position + 1, logits

    for _, _, _, *cache in peer.layers:
        for each in cache:
            torch._dynamo.mark_static_address(each)
    first, start = peer.logits(prompt, peer.places[:PROMPT], PROMPT).argmax(0, keepdim=True), peer.places[PROMPT:][:1]
    token, position, graph = first.clone(), start.clone(), torch.cuda.CUDAGraph()
    compiled = torch.compile(step, fullgraph=True, options=options)
    expected = compiled(token, position)[2].clone()
    with torch.cuda.graph(graph):  # by hand, since `reduce-overhead` would add its own work between replays
        for old, new in zip((token, position), compiled(token, position), strict=False):
            old.copy_(new)

    def run():
        token.copy_(first)
        position.copy_(start)
        for _ in range(steps):
            graph.replay()

    return run, first, expected


def on_gpu(steps=128, ready=lambda: None):
    torch.manual_seed(0)
    with torch.device("cuda"):
        source = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**ONE_BILLION), dtype="bfloat16"
        )
    peer, prompt = TorchLlama(source, CONTEXT), torch.randint(source.config.vocab_size, (PROMPT,), device="cuda")
    theirs, first, expected = compiled_decoding(peer, prompt, steps)
    models = {each: Llama(source, each, "cuda", CONTEXT) for each in FORMATS[1:]}
    for name, model in models.items():
        model.read(prompt.tolist())
        model.token.copy_(first)
        error = error_of(model.decode(), expected)
        assert name != "bfloat16" or error < 0.05, error
    ready()
    runs = {name: partial(decoding, model, steps) for name, model in models.items()}
    ms = best_ms(runs | {"torch": theirs}, 5, torch.cuda.synchronize)
    print(f"{torch.cuda.get_device_name()}: torch.compile {ms['torch'] / steps:.3f} ms a token")
    for name, model in models.items():
        size = model.head.nbytes + sum(
            x.nbytes for each in model.layers for x in (each.qkv, each.out, each.gate_up, each.down)
        )
        ours = ms[name] / steps
        print(f"{name:10} {ours:.3f} ms  {ms['torch'] / ms[name]:.2f}x  {size / ours / 1e9:.2f} TB/s of weights")
    return source, models


if __name__ == "__main__":
    warnings.simplefilter("ignore", RecompileWarning)  # for each of four formats, and five shapes
    with torch.no_grad():
        on_gpu() if sys.argv[1:] == ["cuda"] else on_cpu()
