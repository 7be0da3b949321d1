"""privatize-fragments: a small fragment that only per-thread code computes with becomes each thread's own."""

import numpy as np
import pytest
from pass_kit import after, small

import tilecore.language as T
from tilecore import ir


def scope(case):
    def body(X, Y, n, t):
        x = T.alloc_fragment((65 if case == "large" else 4,), "int32")
        if case == "copied in":
            T.copy(X[0:4], x)
        else:
            T.fill(x, 5)
        if case == "stored in a loop":
            for i in T.Parallel(4):
                x[i] = i * i
        elif case == "stored by thread":
            if t < 4:
                x[t] = 7
        elif case == "stored by one iteration":
            for i in T.Parallel(4):
                if i == n:
                    x[1] = 7
        elif case == "added to":
            T.atomic_add(x, X[0:4])
        elif case == "plain":
            x[1] = x[0] + t
        elif case == "copied out":
            T.copy(x, X[0:4])
        Y[t] = x[t % 4] + x[1] if case == "read by thread" else x[1]

    result = after("privatize-fragments", small(body)).simulated()
    return result.find(ir.Alloc)[0].buffer.scope


@pytest.mark.parametrize("case", ["plain", "copied in"])
def test_each_thread_gets_its_own(case):
    assert scope(case) is ir.Scope.LOCAL


@pytest.mark.parametrize(
    "case",
    [
        "large",
        "stored in a loop",
        "stored by thread",
        "stored by one iteration",
        "added to",
        "read by thread",
        "copied out",
    ],
)
def test_any_other_fragment_stays_the_blocks(case):
    assert scope(case) is ir.Scope.FRAGMENT


@pytest.mark.parametrize("length", [1, 64, 65])
def test_what_a_role_loads_reaches_the_blocks_tile_operations_at_any_size(machine, length):
    def body(X, Y, n, t):
        table = T.alloc_fragment((length,), "int32")
        T.clear(table)
        if t < 32:
            T.copy(X[1 : 1 + length], table)
        for i in T.Parallel(128):
            Y[i] = table[length - 1]

    kernel = machine.build(small(body, threads=128, length=128), [1])
    assert machine.call(kernel, np.arange(128, dtype="int32"), 0).tolist() == [length] * 128


def test_roles_that_each_load_and_read_a_fragment_keep_their_own(machine):
    def body(X, Y, n, t):
        own = T.alloc_fragment((1,), "int32")
        if t < 64:
            T.copy(X[1:2], own)
            T.fill(Y[0:64], own[0])
        else:
            T.copy(X[2:3], own)
            T.fill(Y[64:128], own[0])

    kernel = machine.build(small(body, threads=128, length=128), [1])
    assert machine.call(kernel, np.arange(128, dtype="int32"), 0).tolist() == [1] * 64 + [2] * 64


def test_what_one_role_loads_and_only_another_reads_is_one_tile(machine):
    def body(X, Y, n, t):
        table = T.alloc_fragment((4,), "int32")
        T.clear(table)
        if t < 64:
            T.copy(X[1:5], table)
        T.sync_threads()
        if t >= 64:
            for i in T.Parallel(128):
                Y[i] = table[2]

    kernel = machine.build(small(body, threads=128, length=128), [1])
    assert machine.call(kernel, np.arange(128, dtype="int32"), 0).tolist() == [3] * 128
