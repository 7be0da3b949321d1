"""join-roles: a last value that one hand-written role leaves for another gets the barrier that the program left out."""

import numpy as np
import pytest
from machines import Machine, same
from pass_kit import HOPPER, after

import tilecore.language as T
from tilecore import ir


def handing_over(case=None):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=128):
            sums, met = T.alloc_shared((64,), "int32"), T.alloc_barrier(128)
            if T.get_thread_binding() < 64:
                if case == "written twice":
                    T.clear(sums)
                if case == "ordered":
                    T.copy(X, sums)
                T.barrier_arrive(met)
                if case != "ordered":
                    T.copy(X, sums)
            else:
                if case != "the reader arrives later":
                    T.barrier_arrive(met)
                    T.barrier_wait(met, 0)
                for i in T.Parallel(64):
                    Y[i] = sums[63 - i]
                if case == "the reader arrives later":
                    T.barrier_arrive(met)

    return main


@pytest.mark.parametrize("target", [HOPPER, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_reader_waits_for_the_write(target):
    x, kernel = np.arange(64, dtype="int32"), Machine(target).build(handing_over(), 1)
    same(Machine(target).call(kernel, x), x[::-1])
    assert any("read of `sums`" in note.message and note.loc for note in kernel.report.notes)


@pytest.mark.parametrize("case", ["ordered", "written twice", "the reader arrives later"])
def test_no_other_use_gets_a_barrier(case):
    assert not after("join-roles", handing_over(case)).find(ir.Arrive)
