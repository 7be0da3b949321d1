"""A statement may have an empty body at any point of a pipeline, since a pass can find that nothing in it ever runs."""

import numpy as np
import pytest

import tilecore
import tilecore.language as T


def nothing(X, t):
    pass


def for_other_threads(X, t):
    if t < 16:
        X[t] = 0


def serial(idle, X, n, t):
    for _ in T.serial(3):
        idle(X, t)


def nested(idle, X, n, t):
    for _ in T.serial(3):
        for _ in T.serial(n):
            idle(X, t)


def unrolled(idle, X, n, t):
    for _ in T.unroll(3):
        idle(X, t)


def vectorized(idle, X, n, t):
    for _ in T.vectorized(4):
        idle(X, t)


def pipelined(idle, X, n, t):
    for _ in T.Pipelined(4, num_stages=2):
        idle(X, t)


def parallel(idle, X, n, t):
    for _ in T.Parallel(32):
        idle(X, t)


def branch(idle, X, n, t):
    if X[0] > n:
        idle(X, t)


@pytest.mark.parametrize("is_simplified", [True, False])
@pytest.mark.parametrize("idle", [nothing, for_other_threads])
@pytest.mark.parametrize("around", [serial, nested, unrolled, vectorized, pipelined, parallel, branch])
def test_it_does_nothing(around, idle, is_simplified, machine):
    outer, inner = T.macro(around), T.macro(idle)

    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32"), n: T.int32):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            if t < 32:
                return
            outer(inner, X, n, t)
            T.copy(X, Y)

    pipeline = tilecore.Pipeline.default(machine.target)
    if not is_simplified and "simplify" in pipeline.names:
        pipeline = pipeline.without("simplify")
    x, y = np.arange(1, 65, dtype="int32"), machine.put(np.zeros(64, "int32"))
    machine.build(main, [], pipeline=pipeline)(machine.put(x), y, 2)
    assert machine.get(y).tolist() == x.tolist()
