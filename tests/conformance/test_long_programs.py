"""Very long programs are compiled in other ways, to keep the toolchains' time linear. They mean the same."""

import numpy as np
import pytest
from machines import Machine, ints, same

import tilecore
import tilecore.language as T

ROWS = 48


def exchanges():
    width = T.dynamic("width")

    @T.prim_func
    def main(X: T.Tensor((ROWS, width), "int32"), Y: T.Tensor((ROWS, 64), "int32"), most: T.int32):
        with T.Kernel(1, threads=32):
            s, total = T.alloc_shared((64,), "int32"), T.alloc_var("int32")
            first = X[0, 0]
            for k in (*range(ROWS),):
                T.copy(X[k, 0:64], s)
                for i in T.Parallel(64):
                    Y[k, i] = s[63 - i] + total + first
                total += X[k, 1]
                if k == 20:
                    first = X[k, 0]
                    T.device_assert(total < most, "too large")

    return main


def test_many_loops(target):
    x = ints((ROWS, 70), "int32")
    before = np.cumsum(x[:, 1]) - x[:, 1] + np.where(np.arange(ROWS) > 20, x[20, 0], x[0, 0])
    same(Machine(target).run(exchanges(), x, 1000, out_idx=1), x[:, 63::-1] + before[:, None].astype("int32"))


def test_an_assertion_fails_within_an_outlined_part():
    kernel = tilecore.compile(exchanges(), 1, "cpu")
    assert "call i64 @tilecore.part" in kernel.get_kernel_source()
    with pytest.raises(tilecore.TileError, match="too large"):
        kernel(ints((ROWS, 70), "int32"), -1000)


def long_sum(rows):
    @T.prim_func
    def main(X: T.Tensor((rows, 64), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                Y[i] = sum(X[k, i] for k in (*range(rows),))

    return main


def test_many_loads(target):
    x = ints((260, 64), "int32")
    same(Machine(target).run(long_sum(260), x, out_idx=1), x.sum(0, dtype="int32"))


@pytest.mark.parametrize(("rows", "is_explicit"), [(8, False), (260, True)])
def test_only_very_many_loads_are_explicit(rows, is_explicit):
    assert ("__ldg(" in tilecore.compile(long_sum(rows), 1, "cuda:sm_90a").get_kernel_source()) == is_explicit
