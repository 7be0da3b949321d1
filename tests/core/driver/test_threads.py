"""Threads share kernels, functions and tables. Races are rare under the GIL, so `make free-threaded` runs these too."""

import functools
import itertools
import operator
import sys
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from gemm_programs import matmul
from native.handmade import went_native

import tilecore
import tilecore.language as T
from tilecore import ir, memo
from tilecore.gate import Gate
from tilecore.ir import build
from tilecore.language import sources
from tilecore.language.snapshots import Snapshot

THREADS = 4


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def together(work):
    """The results of `work(number)` in each of several threads, which begin at once."""
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def slowed(function):
    """A function that stays long enough for other threads to come in."""

    def slow(*args, **named):
        time.sleep(0.02)
        return function(*args, **named)

    return slow


def adder(step):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 64)) as block:
            for i in T.Parallel(64):
                Y[block * 64 + i] = X[block * 64 + i] + step

    return main


@pytest.mark.skipif("t" not in sys.abiflags, reason="needs a free-threaded Python")
def test_nothing_that_a_kernel_loads_brings_the_gil_back():
    assert went_native(tilecore.compile(adder(1), -1, "cpu"), np.zeros(4, "float32"))
    assert not sys._is_gil_enabled()


def test_threads_that_build_one_expression_get_one_object():
    x = ir.Var("x", ir.DType("int32"))
    for _ in range(10):  # the last round's expressions die as these are made
        first, *others = together(lambda _: [build.mul(build.add(x, k), x) for k in range(1, 300)])
        assert all(all(map(operator.is_, first, other)) for other in others)


def test_threads_that_name_a_new_size_get_one_variable():
    with mock.patch.object(ir, "Var", slowed(ir.Var)):
        found = together(lambda _: T.dynamic("named_by_threads").expr)
    assert set(found) == {T.dynamic("named_by_threads").expr}


def test_threads_fill_a_memo_and_it_keeps_its_bound():
    table = memo.Memo()

    def fill(number):
        for k in range(5000):
            assert table.add((k, number % 2), k) == k
            table.discard((k - 3, 0))

    together(fill)
    assert memo.LIMIT // 2 < len(table) == len(list(table)) <= memo.LIMIT


def test_reading_source_in_threads_leaves_warnings_on():
    before = list(warnings.filters)

    def read(number):
        time.sleep(0.005 * number)
        sources.File("x = 1", 0)

    with mock.patch.object(sources, "compile", slowed(compile), create=True):
        together(read)
    assert warnings.filters == before


def test_a_snapshot_can_be_taken_while_another_thread_adds_to_what_it_reads():
    settings = types.SimpleNamespace(width=4, **{f"other{k}": [k] for k in range(200)})
    table, done = {k: [k] for k in range(20)}, threading.Event()

    def work(number):
        if number:
            while not done.is_set():
                vars(settings)[f"new{number}"] = table[-number] = 0
                del vars(settings)[f"new{number}"], table[-number]
            return
        try:
            for _ in range(100):
                assert Snapshot(lambda: (settings.width, table[0]), {}).weight
        finally:
            done.set()

    together(work)


def test_threads_that_make_the_first_call_free_no_code_that_another_may_be_running():
    """A partial uses its target and its keywords with no reference of its own."""
    kernel, x, targets = tilecore.compile(adder(1), -1, "cpu"), np.zeros(4, "float32"), []
    target_of, keywords = functools.partial.func.__get__, kernel.keywords

    def call(_):
        targets.append(weakref.ref(target_of(kernel)))
        kernel(x)
        targets.append(weakref.ref(target_of(kernel)))

    with mock.patch.object(Gate, "admits", slowed(Gate.admits)):
        together(call)
    assert all(target() for target in targets) and kernel.keywords is keywords


def test_threads_share_kernels_from_their_first_call_into_native_code():
    compiled = tilecore.compile(adder(1), -1, "cpu")
    for _ in range(10):
        kernel = compiled.__copy__()

        def call(number, kernel=kernel):
            for rows in range(1, 200):
                x = np.full(rows * 50, number, "float32")
                assert (kernel(x) == number + 1).all()

        together(call)
        assert went_native(kernel, np.zeros(4, "float32"))


def test_threads_that_write_tensors_lose_no_version():
    torch = pytest.importorskip("torch")
    kernel, whole = tilecore.compile(adder(1), target="cpu"), torch.zeros(THREADS, 64)

    def call(number):
        x, y = torch.full((64,), float(number)), whole[number]  # views share their base's counter
        for _ in range(5000):
            kernel(x, y)

    together(call)
    assert whole._version == THREADS * 5000 and whole[:, 0].tolist() == list(range(1, THREADS + 1))


def test_threads_trace_compile_and_call_the_same_functions():
    lazy = tilecore.jit(adder, out_idx=-1, target="cpu")

    @tilecore.jit(target="cpu")
    def scale(X, gain):
        n = T.const("n")
        X: T.Tensor((n,), "float32")
        Y = T.empty((n,), "float32")
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = X[i] * gain
        return Y

    def call(number):
        for k in itertools.islice(itertools.cycle((1, 2, 3)), number // 2, 60):
            x = np.full(8 * k, number, "float32")
            assert (lazy(k)(x) == number + k).all() and (scale(x, k) == number * k).all()

    together(call)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim:sm_90a"])
def test_threads_that_lower_one_program_get_what_one_thread_does(target):
    program = matmul(128, 128, 128)
    found = together(lambda _: str(tilecore.lower(program, target)))
    assert set(found) == {str(tilecore.lower(program, target))}


def test_a_fork_does_not_disturb_threads_that_run_python(site):
    code = """
    import os, threading
    from tilecore import forking

    def descend(depth):
        return depth and sum(descend(depth - 1) for _ in "a")

    def churn():
        while not done.is_set():
            descend(200)

    done = threading.Event()
    for _ in range(2):
        threading.Thread(target=churn).start()
    for _ in range(30):
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    done.set()
    print("done")
    """
    assert site.run(code) == "done"
