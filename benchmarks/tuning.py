"""Time a search over 32 configurations of a 4096^3 matrix product on a GPU, from a cold cache.

    python benchmarks/tuning.py [tilecore] [tilelang]

The clock starts once the language and torch are imported and the GPU is awake. Each tuner keeps its default
budgets, and checks every candidate against torch.
"""

import importlib
import itertools
import json
import sys
import tempfile
import time

import programs
from startup import in_fresh_process

SIZE = 4096
CONFIGS = [
    {"bm": bm, "bn": bn, "bk": bk, "stages": stages, "threads": 2 * bm}
    for bm, bn, bk, stages in itertools.product((64, 128), (64, 96, 128, 256), (32, 64), (2, 3))
]


def time_this_process(compiler):
    import torch

    package = importlib.import_module(compiler)
    torch.ones(8, 8, device="cuda").half().mm(torch.ones(8, 8, device="cuda").half())

    def matmul(size, bm=64, bn=64, bk=32, stages=2, threads=128):
        T = importlib.import_module(f"{compiler}.language")  # TileLang's tuner refuses a captured module
        return programs.matmul(T, size, size, size, "float16", "float16", False, (bm, bn, bk), stages, threads)

    matmul(SIZE)
    start = time.perf_counter()
    tune = package.autotune(configs=CONFIGS, ref_prog=lambda a, b: a @ b)
    kernel = tune(package.jit(out_idx=[2])(matmul))(SIZE)
    print(json.dumps({"seconds": time.perf_counter() - start, "ms": kernel.latency, "config": kernel.config}))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        time_this_process(sys.argv[2])
    else:
        for name in sys.argv[1:] or ["tilecore"]:
            with tempfile.TemporaryDirectory() as cache:
                found = in_fresh_process(__file__, name, cache)
            print(f"{name:10}{found['seconds']:6.1f} s, best {found['ms']:.4f} ms with {found['config']}", flush=True)
