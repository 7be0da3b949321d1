"""check-agreement: the threads of a tile operation must all reach it, and with the same operands."""

import warnings

import numpy as np
import pytest
from pass_kit import after, small

import tilecore
import tilecore.language as T
from tilecore.errors import KernelWarning, TileError


def program(body):
    return small(body, threads=128, length=256)


def checked(body, target="cuda:sm_90a"):
    """The messages of the warnings."""
    lowered = tilecore.lower(program(body), target, until="check-agreement")
    return [note.message for note in lowered.notes if note.is_warning]


def copy_from(X, Y, n, t):
    T.copy(X[n + t // 64 * 64 : n + t // 64 * 64 + 64], Y[0:64])  # here


def copy_to(X, Y, n, t):
    row = t // 32
    T.copy(X[0:64], Y[row * 64])  # here


def fill_with(X, Y, n, t):
    T.fill(Y, t % 2)  # here


def add_to(X, Y, n, t):
    T.atomic_add(Y[t // 64 * 64 : t // 64 * 64 + 64], X[0:64])  # here


def reduce_row(X, Y, n, t):
    rows, peak = T.alloc_shared((2, 4, 32), "int32"), T.alloc_fragment((4,), "int32")
    T.fill(rows, n)
    T.reduce_max(rows[t // 64, :, :], peak, dim=1)  # here
    T.copy(peak, Y[0:4])


def clear_in_one_warp(X, Y, n, t):
    a, c = T.alloc_shared((32, 32), "int8"), T.alloc_fragment((32, 32), "int32")
    T.fill(a, 1)
    T.fill(c, 1)
    T.gemm(a, a, c, transpose_B=True, clear_accum=t < 32)  # here
    T.copy(c[0, :], Y[0:32])


def loop_extent(X, Y, n, t):
    for i in T.Parallel(t // 64 * 16 + 16):  # here
        Y[i] = X[i]


def within_a_role(X, Y, n, t):
    if t >= 64:
        T.copy(X[0:64], Y[t // 32 * 64])  # here


def loop_count(X, Y, n, t):
    for k in T.serial(n + t // 64):
        T.copy(X[0:64], Y[k * 64])  # here


def after_a_break(X, Y, n, t):
    for k in T.serial(n):
        T.copy(X[0:64], Y[k * 64])  # here
        if t > 90:
            break


def after_a_continue(X, Y, n, t):
    for k in T.serial(n):
        if t % 2 == 0:
            continue
        T.copy(X[0:64], Y[k * 64])  # here


def after_a_return(X, Y, n, t):
    if n > 0 and t % 2 == 1:
        T.thread_return()
    T.copy(X, Y)  # here


def after_a_role_returns(X, Y, n, t):
    if n > 0 and t < 32:
        T.fill(X, 1)
        T.thread_return()
    T.copy(X, Y)  # here


OPERANDS = [copy_from, copy_to, fill_with, add_to, reduce_row, clear_in_one_warp, loop_extent, within_a_role]
PATHS = [loop_count, after_a_break, after_a_continue, after_a_return, after_a_role_returns]


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a", "cuda-sim:sm_80"])
@pytest.mark.parametrize("body", OPERANDS + PATHS)
def test_threads_that_differ_by_their_index_are_refused_with_the_line(body, target):
    fault = "must agree on its operands" if body in OPERANDS else r"must reach it, but the .* at .*\.py:\d+"
    with pytest.raises(TileError, match=f"(?s){fault}.* differs .*# here"):
        tilecore.compile(program(body), target=target)


@pytest.mark.parametrize("way", ["load", "store", "by threads"])
def test_an_asynchronous_copy_is_refused_too(way):
    def body(X, Y, n, t):
        rows, full = T.alloc_shared((2, 128), "int32"), T.alloc_barrier(128)
        if way == "load":
            T.tma_copy(X[0:128], rows[t // 64, :], barrier=full)  # here
        elif way == "store":
            T.tma_copy(rows[t // 64, :], Y[0:128])  # here
        else:
            T.async_copy(X[0:128], rows[t // 64, :])  # here
        T.copy(rows[0, :], Y[128:256])

    with pytest.raises(TileError, match=r"(?s)must agree on its operands.*# here"):
        checked(body)


def loaded_index(X, Y, n, t):
    T.copy(X[0:64], Y[X[t // 64]])


def drawn_ticket(X, Y, n, t):
    T.copy(X[0:64], Y[T.atomic_add(X[255], 1, return_prev=True)])


def loaded_count(X, Y, n, t):
    k = T.alloc_var("int32", init=0)
    while k < X[t]:
        T.copy(X[0:64], Y[0:64])
        k += 1


def return_by_data(X, Y, n, t):
    if t >= n:
        T.thread_return()
    T.copy(X[0:64], Y[0:64])
    T.fill(X, 0)


def chosen_layout(X, Y, n, t):
    own = T.alloc_fragment((128,), "int32")
    T.annotate_layout({own: T.Fragment((128,), forward_thread_fn=lambda i: i)})
    T.fill(own, t)
    T.copy(own, Y[0:128])


def transposed(X, Y, n, t):
    rows, turned = T.alloc_shared((2, 8, 8), "int32"), T.alloc_shared((8, 8), "int32")
    T.fill(rows, n)
    T.transpose(rows[t // 64, :, :], turned)
    T.copy(turned[0, :], Y[0:8])


@pytest.mark.parametrize(
    "body",
    [loaded_index, drawn_ticket, loaded_count, return_by_data, chosen_layout, transposed],
)
def test_where_the_program_may_be_right_there_is_one_warning(body):
    with pytest.warns(KernelWarning, match="may differ between them") as caught:
        tilecore.compile(program(body), target="cuda-sim:sm_90a")
    assert [each.filename for each in caught if "may differ" in str(each.message)] == [__file__]


def each_role_its_own_row(X, Y, n, t):
    start = T.alloc_var("int32")
    start = X[t // 64] % 2 * 32 + t // 64 * 128
    if t < 64:
        T.copy(X[0:64], Y[start])
    else:
        T.copy(X[64:128], Y[start])


def each_role_its_own_count(X, Y, n, t):
    count = n + t // 64
    if t >= 64:
        for k in T.serial(count):
            T.fill(Y[k * 32 : k * 32 + 32], k)


def a_count_that_comes_out_equal(X, Y, n, t):
    for k in T.serial(t, 256, 128):
        T.fill(Y, 3)
        X[k] = 1


def continue_after_the_operation(X, Y, n, t):
    for k in T.serial(n):
        T.fill(Y[k * 64 : k * 64 + 64], k)
        if t % 2 == 0:
            continue
        X[t] = k


def break_from_an_inner_loop(X, Y, n, t):
    for k in T.serial(n):
        for j in T.serial(4):
            if j > t:
                break
            X[t] += 1
        T.fill(Y[k * 64 : k * 64 + 64], k)


def return_of_another_role(X, Y, n, t):
    if n > 0 and t >= 64:
        T.thread_return()
    if t < 64:
        T.copy(X, Y)


def a_fragment_that_is_a_threads_own(X, Y, n, t):
    total = T.alloc_fragment((1,), "int32")
    T.fill(total, t)
    total[0] += X[t]
    Y[t] = total[0]


@pytest.mark.parametrize(
    "body",
    [
        each_role_its_own_row,
        each_role_its_own_count,
        a_count_that_comes_out_equal,
        continue_after_the_operation,
        break_from_an_inner_loop,
        return_of_another_role,
        a_fragment_that_is_a_threads_own,
    ],
)
def test_threads_that_agree_get_no_warning(body):
    assert checked(body) == []
    after("check-agreement", program(body)).simulated(0, 3)


def test_without_the_pass_a_program_compiles_unchecked():
    pipeline = tilecore.Pipeline.default("cpu").without("check-agreement")
    x, y = np.arange(256, dtype="int32"), np.zeros(256, "int32")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tilecore.compile(program(after_a_break), target="cpu", pipeline=pipeline)(x, y, 1)
    assert y[:64].tolist() == x[:64].tolist()


@pytest.mark.parametrize("way", ["by index", "by a scalar", "in a loop"])
def test_a_fragment_is_whole_after_the_threads_that_hold_it_have_returned(machine, way):
    def body(X, Y, n, t):
        held = T.alloc_fragment((128,), "int32")
        T.copy(X, held)
        Y[t] = held[127 - t]
        for i in T.Parallel(128):
            held[i] += 1000
        if way == "in a loop":
            for k in T.serial(n):
                if t == 64 + k:
                    T.thread_return()
        elif t >= (64 if way == "by index" else n):
            T.thread_return()
        Y[t] = held[t + 64]

    x = np.arange(128, dtype="int32")
    found = machine.call(machine.build(small(body, threads=128, length=128), [1]), x, 64)
    assert found.tolist() == [*range(1064, 1128), *range(63, -1, -1)]
