"""Copies under TileLang's `async_scope` run ahead only where the program waits for them and nothing could tell."""

import importlib

import numpy as np
import pytest
from machines import Machine, ints, same

import tilecore
import tilecore.compat


@pytest.fixture
def T():
    tilecore.compat.install()
    yield importlib.import_module("tilelang.language")
    tilecore.compat.uninstall()


def gather(T, twist):
    @T.prim_func
    def main(X: T.Tensor((99, 32), "float32"), Rows: T.Tensor((32,), "int32"), Y: T.Tensor((32, 16), "float32")):
        with T.Kernel(1, threads=256):
            left, right = T.alloc_shared((32, 16), "float32"), T.alloc_shared((32, 16), "float32")
            landed, tx = T.alloc_barrier(128), T.get_thread_binding()
            if tx >= 128:
                row, column = (tx - 128) // 4, tx % 4 * 4
                with T.attr("default", "pragma_unroll" if twist == "no scope" else "async_scope", 1):
                    for v in T.vectorized(4):
                        left[row, column + v] = X[Rows[row], column + v]
                        right[row, column + v] = X[Rows[row], 16 + column + v]
                if twist == "changed at once":
                    left[row, column] *= 2
                if twist == "plain arrival":
                    T.barrier_arrive(landed)
                else:
                    T.cp_async_barrier_noinc(landed)
            else:
                T.barrier_wait(landed, 0)
                for i, j in T.Parallel(32, 16):
                    Y[i, j] = left[i, j] - 3 * right[i, j]

    return main


@pytest.mark.parametrize("target", ["cuda-sim:sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("twist", ["none", "no scope", "changed at once", "plain arrival"])
def test_a_gather_runs_ahead_only_where_it_may(T, twist, target):
    x, rows = ints((99, 32), "float32"), np.arange(32, dtype="int32") * 4  # the last rows are outside
    want = np.pad(x, ((0, 32), (0, 0)))[rows]
    want[:, :16:4] *= 2 if twist == "changed at once" else 1
    same(Machine(target).call(tilecore.compile(gather(T, twist), 2, target), x, rows), want[:, :16] - 3 * want[:, 16:])
    source = tilecore.compile(gather(T, twist), 2, "cuda:sm_90a").get_kernel_source()
    assert ("cp_async_16" in source) == (twist == "none")
