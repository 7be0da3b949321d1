"""Measure how a process grows as it compiles, loads, calls and drops kernels. It needs no GPU.

    python benchmarks/memory.py [--count 300] [cpu] [cuda:sm_90a]

Every kernel differs, and is called until it has a native launcher. Without a GPU, CUDA kernels are loaded into the
tests' stand-in driver. The first figure is for compiles, and the second for loads of exported files.
"""

import argparse
import ctypes
import functools
import gc
import os
import pathlib
import sys
import tempfile

import numpy as np

import tilecore
import tilecore.language as T
from tilecore.plugins import registry


def program(constant):
    @T.prim_func
    def main(X: T.Tensor((512,), "float32")):
        with T.Kernel(2, threads=128) as block:
            for i in T.Parallel(256):
                X[block * 256 + i] = X[block * 256 + i] + constant

    return main


def resident_bytes():
    """Without the compiler's bounded memos, which would take thousands of compiles to fill."""
    for each in gc.get_objects():
        if isinstance(each, functools._lru_cache_wrapper) and (each.cache_info().maxsize or 0) > 100:
            each.cache_clear()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def array_for(target, folder):
    if target.startswith("cpu"):
        return np.zeros(512, "float32")
    if registry().targets["cuda"].is_usable():
        import torch

        return torch.zeros(512, device="cuda")
    sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests/cuda/runtime"))
    import fake_gpu

    fake_gpu.install(fake_gpu.build(folder))
    fake_gpu.make_current(0)
    fake_gpu.counter("recording").value = 0
    return fake_gpu.Array((512,))


def slope(make, array, count):
    """The bytes that each kernel leaves behind, over `count` of them, after as many have warmed the heap."""
    for number in range(2 * count):
        if number == count:
            before = resident_bytes()
        kernel = make(number)
        for _ in range(4):
            kernel(array)
    return (resident_bytes() - before) / count


def measure(target, count, folder):
    array = array_for(target, folder)

    def compiled(number):
        kernel = tilecore.compile(program(number), target=target)
        kernel.export(folder / f"{number}.tile")
        return kernel

    compiles = slope(compiled, array, count)
    loads = slope(lambda number: tilecore.load(folder / f"{number % count}.tile"), array, 2 * count)
    print(f"{target}: {compiles / 1e3:.2f} kB a compile, {loads / 1e3:.2f} kB a load", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("targets", nargs="*", default=["cpu", "cuda:sm_90a"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TILECORE_CACHE_DIR"]:
        for target in arguments.targets:
            measure(target, arguments.count, pathlib.Path(os.environ["TILECORE_CACHE_DIR"]))
