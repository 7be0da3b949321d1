"""`T.print` and `T.device_assert`. No assertion fails on a real GPU here, since that would spoil its context."""

import ctypes

import numpy as np
import pytest

import tilecore
import tilecore.language as T


def test_a_print_shows_each_value(machine, capfd):
    @T.prim_func
    def main(X: T.Tensor((4,), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            if tx < 4:
                T.print(X[tx], msg="seen")
                Y[tx] = X[tx]

    machine.run(main, np.array([1.5, -2, 30, 4.25], "float32"), out_idx=1)
    ctypes.CDLL(None).fflush(None)
    lines = capfd.readouterr().out.splitlines()
    assert len(lines) == 4
    assert all(any("seen" in line and text in line for line in lines) for text in ("1.5", "-2.0", "30.0", "4.25"))


def test_an_assertion_fails_only_when_it_is_false(machine):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                T.device_assert(X[i] >= 0, "counts are not negative")

    kernel, x = machine.build(main), np.arange(64, dtype="int32")
    machine.call(kernel, x)
    if not machine.is_gpu:
        x[50] = -1
        with pytest.raises(tilecore.TileError, match=r"(?s)counts are not negative.*test_print_and_assert\.py"):
            kernel(x)
