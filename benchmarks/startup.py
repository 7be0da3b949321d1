"""Time import, a cold compile and a warm one (from the disk cache) for sm_90a. It needs no GPU.

    python benchmarks/startup.py [tilecore] [tilelang]

Each figure is the median of three fresh processes. TileLang's import includes torch, which it needs.
"""

import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import programs

PROGRAMS = {
    "add": lambda T: programs.add(T, 2048, "float16", 1024, 128),
    "matmul": lambda T: programs.matmul(T, 4096, 4096, 4096, "float16", "float16", False, (128, 256, 64), 3, 256),
    "attention": lambda T: programs.attention(T, 4, 16, 4096, 128, "bfloat16", True, (128, 128), 2, 256),
}
REPEATS = 3


def time_this_process(compiler):
    start = time.perf_counter()
    package, T = importlib.import_module(compiler), importlib.import_module(f"{compiler}.language")
    figures = {"import s": time.perf_counter() - start}
    for label, program in PROGRAMS.items():
        start = time.perf_counter()
        package.compile(program(T), target={"kind": "cuda", "arch": "sm_90a"})
        figures[f"{label} s"] = time.perf_counter() - start
    figures["peak GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(json.dumps(figures))


def in_fresh_process(script, compiler, cache):
    """What `script --child compiler` prints last, with the compiler's cache in the given folder."""
    environment = os.environ | {f"{compiler.upper()}_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, script, "--child", compiler]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=600)
    return json.loads(done.stdout.splitlines()[-1])


def measure(compiler):
    runs = {"cold": [], "warm": []}
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as cache:
            for samples in runs.values():
                samples.append(in_fresh_process(__file__, compiler, cache))
    for state, samples in runs.items():
        medians = {label: statistics.median(sample[label] for sample in samples) for label in samples[0]}
        cells = [f"{name} {value:.3f} {unit}" for label, value in medians.items() for name, unit in [label.split()]]
        print(f"{compiler:10}{state:6}", "  ".join(cells), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        time_this_process(sys.argv[2])
    else:
        for name in sys.argv[1:] or ["tilecore"]:
            measure(name)
