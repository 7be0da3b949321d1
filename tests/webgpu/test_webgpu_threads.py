"""Barriers, shuffles and votes wherever a program puts them, with and without subgroups, against the interpreter."""

import numpy as np
import pytest
from machines import ints, same
from pass_kit import small

import tilecore
import tilecore.language as T
from tilecore.errors import UnsupportedError


def shuffles(X, Y, n, tx):
    x = X[tx]
    total = T.shfl_xor(x, 16) + 3 * T.shfl_xor(x, 2) + 5 * T.shfl_up(x, n, width=8) + 7 * T.shfl_down(x, 5, width=16)
    Y[tx] = total + 11 * T.shfl_sync(x, tx * 7 % 32) + 13 * T.shfl_xor(x, 12, width=8)


def a_shuffle_in_one_warp(X, Y, n, tx):
    if tx >= 32:
        Y[tx] = T.warp_reduce_sum(X[tx])


def votes_of_some_lanes(X, Y, n, tx):
    if tx % 32 < 20:
        x, mask = X[tx], 0xFFFFF
        polls = T.ballot_sync(x > 3, mask=mask) ^ T.match_any_sync(x, mask=mask)
        Y[tx] = T.cast(polls, "int32") + (T.all_sync(x < 9, mask=mask) * 2 + T.any_sync(x == 0, mask=mask)) * (1 << 22)


def a_loop_that_each_warp_leaves_in_its_own_time(X, Y, n, tx):
    total = T.alloc_var("int32", init=X[tx])
    for k in range(n + tx // 32 * 4):
        if k == tx // 32:
            continue
        total += T.shfl_xor(total, 1 + k) % 7
        if k == 5:
            break
        total += 1
    Y[tx] = total


def a_loop_until_a_warp_agrees(X, Y, n, tx):
    left = T.alloc_var("int32", init=X[tx] + tx // 32 * 9)
    while T.any_sync(left > 0):
        left -= 2
    Y[tx] = left


def threads_that_return_before_a_barrier(X, Y, n, tx):
    tile = T.alloc_shared((64,), "int32")
    for k in range(3):
        if tx >= 60 - 4 * k:
            T.thread_return()
    tile[tx] = X[tx]
    T.sync_threads()
    Y[tx] = tile[51 - tx]


def roles_with_barriers_of_their_own(X, Y, n, tx):
    low, high = T.alloc_shared((32,), "int32"), T.alloc_shared((32,), "int32")
    if tx < 32:
        for k in range(X[0] % 3 + 1):
            T.copy(X[k : k + 32], low)
            for i in T.Parallel(32):
                Y[i] += low[31 - i]
    else:
        T.copy(X[32:], high)
        T.cumsum(high)
        for i in T.Parallel(32):
            Y[32 + i] = high[31 - i]


def a_tree_within_a_warp(X, Y, n, tx):
    tile = T.alloc_shared((64,), "int32")
    tile[tx] = X[tx]
    if tx < 32:
        step = T.alloc_var("int32", init=32)
        while step > 0:
            other = tile[tx + step]
            T.sync_warp()
            tile[tx] += other
            T.sync_warp()
            step //= 2
        Y[tx] = tile[0] + T.atomic_add(Y[32 + tx], 1, return_prev=True)


def a_tensor_between_threads(X, Y, n, tx):
    for _ in range(n):
        X[tx] = Y[63 - tx] + 1
        Y[tx] = X[(tx + 17) % 64] * 2


@pytest.mark.parametrize(
    "body",
    [
        shuffles, a_shuffle_in_one_warp, votes_of_some_lanes, a_loop_that_each_warp_leaves_in_its_own_time,
        a_loop_until_a_warp_agrees, threads_that_return_before_a_barrier, roles_with_barriers_of_their_own,
        a_tree_within_a_warp, a_tensor_between_threads,
    ],
)  # fmt: skip
def test_threads_meet_as_in_the_interpreter(webgpu, body):
    def results(target):
        x, y = ints(64, "int32", 0, 9), ints(64, "int32", seed=1)
        tilecore.compile(small(body, threads=64), target=target)(x, y, 3)
        return np.stack([x, y])

    want = results("interp")
    same(results("webgpu"), want)
    same(results("webgpu:portable"), want)


def test_only_barriers_between_uses_of_a_tensor_order_storage():
    def staged(X, Y, n, tx):
        tile = T.alloc_shared((64,), "int32")
        tile[tx] = X[tx]
        Y[tx] = tile[63 - tx]

    sources = [
        tilecore.compile(small(body, threads=64), target="webgpu:portable").get_kernel_source()
        for body in (staged, a_tensor_between_threads)
    ]
    assert [("workgroupBarrier" in text, "storageBarrier" in text) for text in sources] == [(True, False), (True, True)]


def numbered_barriers(X, Y, n, tx):
    if tx < 32:
        X[tx] = 1
        T.sync_threads(1, 64)
    else:
        T.sync_threads(1, 64)
        Y[tx] = X[tx - 32]


def one_barrier_from_two_branches(X, Y, n, tx):
    if tx < 32:
        T.sync_threads()
        Y[tx] = X[tx + 32]
    else:
        X[tx] = 1
        T.sync_threads()


def a_wait_for_threads_that_end(X, Y, n, tx):
    if tx < 32:
        T.sync_threads()
        Y[tx] = X[tx + 32]
    else:
        X[tx] = 1


def a_lock(X, Y, n, tx):
    if tx == 0:
        while T.atomic_cas(X[0], 0, 1, memory_order="acquire") != 0:
            pass
        Y[0] += 1
        T.atomic_exchange(X[0], 0, memory_order="release")


def external_code(X, Y, n, tx):
    Y[tx] = T.call_extern("int32", "twice", X[tx])


@pytest.mark.parametrize(
    ("body", "reason", "line"),
    [
        (numbered_barriers, "a numbered barrier", "T.sync_threads"),
        (one_barrier_from_two_branches, "in another branch", "T.sync_threads"),
        (a_wait_for_threads_that_end, "in another branch", "T.sync_threads"),
        (a_lock, "only relaxed atomics", "T.atomic_cas"),
        (external_code, "call_extern", "twice"),
    ],
)
def test_what_webgpu_cannot_do_is_refused_with_its_line(body, reason, line):
    with pytest.raises(UnsupportedError, match=rf"(?s){reason}.*test_webgpu_threads\.py.*{line}"):
        tilecore.compile(small(body, threads=64, blocks=2), target="webgpu:portable")


def test_a_block_is_held_to_the_adapters_limit():
    with pytest.raises(UnsupportedError, match="at most 256 threads, and this one has 512"):
        tilecore.compile(small(shuffles, threads=512), target="webgpu:portable")
