"""Time the CPU target beside NumPy and PyTorch, on one thread and on all, and time a trivial call.

    python benchmarks/cpu.py [TARGET]

Results are checked before they are timed. Contenders take turns, and each figure is the best of its turns. A ratio is
the fastest library's time over tilecore's: above 1 is faster. Unset OPENBLAS_CORETYPE, which can slow NumPy.
"""

import os
import subprocess
import sys
import time
import timeit
from functools import partial

import numpy as np
import programs
import torch
import torch.nn.functional as F

import tilecore
import tilecore.language as T

ROUNDS, CALLS, SMALL_CALLS = 5, 4, 20_000
TILES = (128, 128, 64), (256, 256, 128), (512, 256, 256)


def matmul():
    a, b = torch.randn(2, 2048, 2048)
    funcs = [programs.matmul(T, 2048, 2048, 2048, "float32", "float32", False, tile, 2, 128) for tile in TILES]
    return funcs, (a, b), {"torch": partial(torch.matmul, a, b), "numpy": partial(np.matmul, a.numpy(), b.numpy())}


def attention():
    q, k, v = torch.randn(3, 1, 8, 1024, 64)
    funcs = [programs.attention(T, 1, 8, 1024, 64, "float32", True, (side, side), 2, 128) for side in (64, 128)]
    return funcs, (q, k, v), {"torch": partial(F.scaled_dot_product_attention, q, k, v, is_causal=True)}


def rms_norm():
    x, w = torch.randn(1024, 4096), torch.randn(4096)
    funcs = [programs.rms_norm(T, 1024, 4096, "float32", 1, 128)]
    return funcs, (x, w), {"torch": partial(F.rms_norm, x, (4096,), w, 1e-6)}


def softmax():
    x = torch.randn(1024, 4096)
    return [programs.softmax(T, 1024, 4096, "float32", 1, 128)], (x,), {"torch": partial(x.softmax, 1)}


def best_ms(contenders):
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            time.sleep(0.15)  # lets the last contender's threads stop spinning
            best[name] = min(best[name], 1e3 * min(timeit.repeat(run, number=1, repeat=CALLS)))
    return best


def race(workload, target, alone=False):
    """The best time of tilecore's programs, and each library's."""
    funcs, inputs, libraries = workload()
    ours = dict(enumerate(partial(tilecore.compile(func, -1, target), *inputs) for func in funcs))
    for run in ours.values():
        torch.testing.assert_close(run(), libraries["torch"](), rtol=1e-3, atol=1e-3)
    ms = best_ms(ours if alone else libraries | ours)
    return min(ms.pop(number) for number in ours), ms


def matmul_ms(target, threads):
    """The pool's size is fixed once it starts, so each count takes a process."""
    command, environment = [sys.executable, __file__, target, "--child"], os.environ | {"TILECORE_NUM_THREADS": threads}
    return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=600).stdout)


def call_us(target, library):
    a, b, c = (library.ones(64, dtype=library.float32) for _ in range(3))
    kernel = tilecore.compile(programs.add(T, 64, "float32", 64, 64), target=target)
    kernel(a, b, c)
    assert (c == 2).all()
    calls = lambda: kernel(a, b, c), lambda: library.add(a, b, out=c)
    return [1e6 * min(timeit.repeat(call, number=SMALL_CALLS, repeat=ROUNDS)) / SMALL_CALLS for call in calls]


def in_turn_us(target):
    """A kernel of about a millisecond, a small operation of torch's that takes all its threads, and both in turn."""
    kernel = tilecore.compile(
        programs.matmul(T, 256, 512, 384, "float32", "float32", True, TILES[0], 2, 128), -1, target
    )
    ours, theirs = partial(kernel, torch.randn(256, 384), torch.randn(512, 384)), torch.randn(100_000).exp
    calls = ours, theirs, lambda: (ours(), theirs())
    return [1e6 * min(timeit.repeat(call, number=200, repeat=ROUNDS)) / 200 for call in calls]


def eager_us(target):
    """An eager call that makes its output, and the same call of its compiled kernel."""

    @tilecore.jit(target=target)
    def scale(X, factor):
        rows, width = T.dynamic("rows"), T.const("width")
        X: T.Tensor((rows, width), "float32")
        Y = T.empty((rows, width), "float32")
        with T.Kernel(rows) as row:
            Y[row, :] = X[row, :] * factor
        return Y

    x = torch.ones(1, 576)
    calls = partial(scale, x, 0.5), partial(scale.compile(x, 0.5), x)
    return [1e6 * min(timeit.repeat(call, number=SMALL_CALLS, repeat=ROUNDS)) / SMALL_CALLS for call in calls]


def main(target):
    for workload in (matmul, attention, rms_norm, softmax):
        ours, libraries = race(workload, target)
        theirs = "  ".join(f"{name} {ms:.2f} ms" for name, ms in libraries.items())
        print(f"{workload.__name__:12}{theirs}  tilecore {ours:.2f} ms  {min(libraries.values()) / ours:.2f}x")
    one, two = np.min([[matmul_ms(target, threads) for threads in "12"] for _ in range(2)], axis=0)
    print(f"{'threads':12}matmul on one {one:.2f} ms  on two {two:.2f} ms  {one / two:.2f}x")
    for library in (np, torch):
        ours, theirs = call_us(target, library)
        print(f"{'call':12}tilecore {ours:.2f} us  {library.__name__}.add {theirs:.2f} us")
    print("eager call  {:.2f} us  its compiled kernel {:.2f} us".format(*eager_us(target)))
    print("in turn     a kernel {:.0f} us  torch's exp {:.0f} us  both {:.0f} us".format(*in_turn_us(target)))


if __name__ == "__main__":
    if "--child" in sys.argv:
        print(race(matmul, sys.argv[1], alone=True)[0])
    else:
        main(sys.argv[1] if sys.argv[1:] else "cpu")
