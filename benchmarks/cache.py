"""Time the disk cache: a process's first hit, and a miss in an empty and in a full cache. It needs no GPU.

    python benchmarks/cache.py [--entries 50000]

Each figure is the least processor time of several runs. A first hit is timed in steps: a program that uses
`tilecore.jit` has loaded the compiler's driver by the time that its module is imported.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import programs

TARGETS = ("cpu", "cuda:sm_90a")
REPEATS = 12
ENTRY_BYTES = 100


def first_hit(target):
    marks = {"": time.process_time()}
    import tilecore
    import tilecore.language as T

    marks["import"] = time.process_time()
    program = programs.add(T, 2048, "float16", 1024, 128)
    marks["trace"] = time.process_time()
    compile = tilecore.compile
    marks["load the driver"] = time.process_time()
    hit = compile(program, target=target).report.cache_hit
    marks["compile"] = time.process_time()
    times = list(marks.values())
    print(
        json.dumps(
            {name: end - start for name, start, end in zip(list(marks)[1:], times, times[1:], strict=False)}
            if hit
            else {}
        )
    )


def hits():
    for target in TARGETS:
        command = [sys.executable, __file__, "--child", target]
        _, *runs = (json.loads(subprocess.check_output(command, timeout=120)) for _ in range(REPEATS + 1))
        cells = (f"{step} {min(run[step] for run in runs) * 1e3:.1f}" for step in runs[0])
        print(f"First hit for {target}, ms:", ", ".join(cells), flush=True)


def misses(entries):
    import tilecore
    import tilecore.language as T
    from tilecore import cache

    sizes = iter(range(4096, 1 << 30, 128))

    def report(state):
        compiles, writes = [], []
        for size in (next(sizes) for _ in range(REPEATS)):
            program, start = programs.add(T, size, "float16", 1024, 128), time.process_time()
            assert not tilecore.compile(program, target="cpu").report.cache_hit
            middle = time.process_time()
            cache.write(f"probe{size}", bytes(ENTRY_BYTES))
            compiles.append(middle - start)
            writes.append(time.process_time() - middle)
        print(f"A miss {state}, ms: {min(compiles) * 1e3:.1f}, of which storing {min(writes) * 1e3:.1f}", flush=True)

    report("in an empty cache")
    used = sum(entry.size for entry in cache.entries())
    template = cache.entries()[-1].path
    for number in range(entries):  # straight into the shards, which is quicker than a write of each
        folder = os.path.join(os.path.dirname(os.path.dirname(template)), f"{number % 256:02x}")
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, f"filler{number}.kernel"), "wb") as file:
            file.write(bytes(used // REPEATS))
    os.remove(os.path.join(cache.root(), "ledger", "shards"))
    report(f"with {entries:,} entries")
    os.environ["TILECORE_CACHE_SIZE"] = str(sum(entry.size for entry in cache.entries()))
    report("when each must evict")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=50_000)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        first_hit(arguments.child)
    else:
        with tempfile.TemporaryDirectory() as os.environ["TILECORE_CACHE_DIR"]:
            hits()
            misses(arguments.entries)
