"""Kernels that are dropped leave nothing behind. benchmarks/memory.py measures the same over more of them."""

import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tilecore
import tilecore.language as T
from tilecore.ir import Kernel


def program(constant):
    @T.prim_func
    def main(X: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=16):
            for i in T.Parallel(64):
                X[i] = X[i] + constant

    return main


@pytest.mark.parametrize("target", ["cpu", "cuda-sim:sm_90a"])
def test_nothing_holds_a_dropped_kernel(target):
    def alive():
        gc.collect()
        kinds = Kernel, tilecore.Artifact, tilecore.CompiledKernel
        return sum(type(each) in kinds or type(each).__name__ == "ResourceTracker" for each in gc.get_objects())

    def use(constant):
        kernel, x = tilecore.compile(program(constant), target=target), np.zeros(65, "float32")
        loaded = pickle.loads(pickle.dumps(kernel))
        for _ in range(4):
            kernel(x[1:]), loaded(x[:64])

    use(0.5)
    before = alive()
    use(1.5), use(2.5)
    assert alive() == before


def test_loading_machine_code_again_and_again_does_not_grow_the_process():
    """One engine would keep 9 kB for each load. The first library outlives its engine's turn."""
    code = """if True:
        import ctypes
        from tilecore_native import jit

        with jit.Modules() as modules:
            binary = jit.host_machine().emit_object(modules.parse("define i32 @f() { ret i32 7 }"))
        first = jit.load(binary, ["f"])
        for _ in range(2):
            for _ in range(640):
                jit.load(binary, ["f"])
            print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmRSS")))
        assert ctypes.CFUNCTYPE(ctypes.c_int)(first["f"])() == 7
    """
    before, after = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert after - before < 1000  # kB
