"""Time linear layers, low-bit gemvs and GPU-style kernels on the CPU, beside float32 torch.

    python benchmarks/cpu_kernels.py [--only REGEX] [--target TARGET]

Results are checked before they are timed. The two take turns, and each figure is the best of its turns. A ratio is
torch's time over tilecore's: above 1 is faster. For one thread, set both OMP_NUM_THREADS and TILECORE_NUM_THREADS to 1.
"""

import argparse
import re
import timeit
from functools import partial

import torch
from host.rows import ROWS

import tilecore

ROUNDS, SECONDS = 5, 0.02


def best_us(*contenders):
    counts = [max(int(SECONDS / timeit.timeit(run, number=1)), 3) for run in contenders]
    turns = [
        [min(timeit.repeat(run, number=1, repeat=count)) for run, count in zip(contenders, counts, strict=True)]
        for _ in range(ROUNDS)
    ]
    return [1e6 * min(times) for times in zip(*turns, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="time the rows whose names match")
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    for name, row in ROWS.items():
        if re.search(options.only, name):
            program, inputs, formula = row()
            run = partial(tilecore.compile(program, -1, options.target), *inputs)
            torch.testing.assert_close(run().float(), formula(), rtol=1e-3, atol=1e-3)
            ours, theirs = best_us(run, formula)
            print(f"{name:36}tilecore {ours:8.1f} us  torch {theirs:8.1f} us  {theirs / ours:5.2f}x", flush=True)


if __name__ == "__main__":
    main()
