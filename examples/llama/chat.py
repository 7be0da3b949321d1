"""Ask a Llama model a question. It runs on tilecore's kernels alone, on a GPU if there is one.

    python examples/llama/chat.py "Why is the sky blue?" [--model NAME_OR_FOLDER] [--weights int4]

It needs `torch` and `transformers`, which reads the model's files and its tokenizer.
"""

import argparse
import sys
import time

import torch
import transformers
from llama import Llama, check_supported
from weights import FORMATS


def parsed():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub, or a folder")
    parser.add_argument("--weights", choices=FORMATS, default="bfloat16")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    parser.add_argument("--context", type=int, default=2048, help="the most tokens of prompt and answer")
    return parser.parse_args()


def chat(options):
    config = transformers.AutoConfig.from_pretrained(options.model)
    context = min(options.context, getattr(config, "max_position_embeddings", options.context))
    check_supported(config, context)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    source = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    ends = source.generation_config.eos_token_id
    model, ends = Llama(source, options.weights, options.device, context), ends if isinstance(ends, list) else [ends]
    if tokenizer.chat_template:
        message = {"role": "user", "content": options.prompt}
        prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_dict=False)
    else:
        prompt = tokenizer.encode(options.prompt)
    model.read(prompt)
    printer, times = transformers.TextStreamer(tokenizer), []
    for _ in range(min(options.tokens, context - len(prompt))):
        if (token := model.token.cpu()).item() in ends:
            break
        printer.put(token)
        times.append(time.perf_counter())
        model.decode()
    printer.end()
    if len(times) > 2:  # the first step compiles
        print(f"[{(len(times) - 2) / (times[-1] - times[1]):.0f} tokens a second]", file=sys.stderr)


if __name__ == "__main__":
    try:
        chat(parsed())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
