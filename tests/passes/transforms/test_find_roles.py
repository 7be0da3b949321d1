"""find-roles: a branch on the thread's index around tile operations becomes a range of threads."""

import numpy as np
import pytest
from pass_kit import after, kinds, small

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.ir import visit


def roles(condition, has_else=False):
    def body(X, Y, n, t):
        if condition(t, n):
            T.fill(Y, 7)
        elif has_else:
            T.fill(X, 9)

    result = after("find-roles", small(body, threads=128)).simulated(0, 3)
    return [(role.first, role.count) for role in result.find(ir.Threads)]


def test_each_arm_is_the_range_of_threads_that_take_it():
    assert roles(lambda t, n: t < 32) == [(0, 32)]
    assert roles(lambda t, n: t // 32 == 3, has_else=True) == [(96, 32), (0, 96)]


def test_the_part_of_a_condition_that_all_threads_agree_on_stays_a_branch():
    assert roles(lambda t, n: T.And(n > 0, t >= 64), has_else=True) == [(64, 64), (0, 64)]


def test_a_branch_that_all_threads_agree_on_is_no_role():
    assert roles(lambda t, n: n > 0) == []


def test_a_role_within_a_role_has_only_its_threads():
    def body(X, Y, n, t):
        if t >= 64:
            T.fill(X, 9)
            if t < 96:
                T.fill(Y, 7)

    result = after("find-roles", small(body, threads=128)).simulated()
    assert [(role.first, role.count) for role in result.find(ir.Threads)] == [(64, 64), (64, 32)]


@pytest.mark.parametrize("has_barrier", [False, True])
def test_per_thread_code_is_a_role_only_if_it_has_a_numbered_barrier(has_barrier):
    def body(X, Y, n, t):
        if t < 32:
            Y[t] = 1
            if has_barrier:
                T.sync_threads(1, 32)

    assert len(after("find-roles", small(body, threads=64)).find(ir.Threads)) == has_barrier


@pytest.mark.parametrize("condition", [lambda t, n: t % 2 == 0, lambda t, n: t < n], ids=["scattered", "unknown"])
def test_a_tile_operation_under_any_other_condition_is_refused(condition):
    with pytest.raises(tilecore.TileError, match=r"(?s)one consecutive range of threads.*T.fill\(Y, 7\)"):
        roles(condition)


def test_all_threads_take_the_else_where_the_agreed_part_of_a_condition_fails():
    """The interpreter runs this pass too, so only the IR can show it."""

    def body(X, Y, n, t):
        if T.And(n > 0, t >= 64):
            T.fill(Y, 7)
        else:
            T.fill(X, 9)

    (branch,) = after("find-roles", small(body, threads=128)).launch.body
    assert (kinds(branch.then), kinds(branch.otherwise)) == (["Threads"] * 2, ["Fill"])


def searching_roles(spoil=None):
    """Each of two roles looks through `X` with the same variable, and then fills its half of `Y` if it found any."""

    def body(X, Y, n, t):
        found = T.alloc_var("int32", init=1)
        for half in (0, 1):
            if t // 32 == half:
                for k in T.serial(n):
                    found += X[32 * half + k]
                if spoil == "a thread's own value":
                    found += t % 2
                if spoil == "a part of a role" and t % 32 < 16:
                    found += 1
                if found > 2:
                    T.fill(Y[32 * half : 32 * half + 32], found)
        if spoil == "a condition after the roles" and found > 2:
            T.fill(X, 0)

    return small(body, threads=64)


def test_a_role_may_branch_on_a_variable_that_its_own_threads_agree_on(machine):
    x, y = machine.put(np.arange(64, dtype="int32") % 5), machine.put(np.zeros(64, "int32"))
    machine.build(searching_roles())(x, y, 2)
    assert y.tolist() == [0] * 32 + [6] * 32


def test_each_role_gets_its_own_copy_of_the_variable():
    result = after("find-roles", searching_roles()).interpreted(0, 2, 9).simulated(0, 2, 9)
    assert [len(visit.find(role, ir.Fill)) for role in result.find(ir.Threads)] == [1, 1]


@pytest.mark.parametrize("spoil", ["a thread's own value", "a part of a role", "a condition after the roles"])
def test_a_variable_that_may_differ_within_a_role_decides_no_tile_operation(spoil):
    with pytest.raises(tilecore.TileError, match="differs between threads"):
        after("find-roles", searching_roles(spoil))


def test_the_roles_of_an_elif_share_no_local_either():
    def body(X, Y, n, t):
        low = T.alloc_local((1,), "int32")

        @T.macro
        def work(first):
            low[0] = 0
            while low[0] < n and X[first + low[0]] > 0:
                low[0] += 1
            if low[0] < n:
                T.fill(Y[first : first + 32], low[0] + 5)

        if t < 32:
            work(0)
        elif t < 64:
            work(32)
        else:
            work(64)

    result = after("find-roles", small(body, threads=96, length=96)).interpreted(1, 20).simulated(1, 20)
    assert len({alloc.buffer for alloc in result.find(ir.Alloc)}) == 3


@pytest.mark.parametrize(
    "stays",
    [lambda t: t < 64, lambda t: t >= 96, lambda t: t == 5],
    ids=["two warps", "the last warp", "one thread"],
)
def test_tile_operations_after_a_return_are_the_work_of_the_threads_that_stay(machine, stays):
    def body(X, Y, n, t):
        before, tile = T.alloc_fragment((256,), "int32"), T.alloc_shared((256,), "int32")
        total = T.alloc_fragment((1,), "int32")
        T.copy(X, before)
        if not stays(t):
            T.thread_return()
        T.copy(before, tile)
        T.sync_threads()
        T.reduce_sum(tile, total, dim=0)
        for i in T.Parallel(256):
            Y[i] = tile[255 - i] + total[0]

    x = np.arange(256, dtype="int32")
    kernel = tilecore.compile(small(body, threads=128, length=256), [1], machine.target)
    assert machine.get(kernel(machine.put(x), 0)).tolist() == (x[::-1] + x.sum()).tolist()


def test_threads_may_return_in_turn_and_finish_their_own_work_first(machine):
    def body(X, Y, n, t):
        if n > 0:
            T.thread_return()
        if t >= 96:
            Y[t + 96] = t
            T.thread_return()
        T.copy(X[0:96], Y[0:96])
        if t < 32:
            T.fill(Y[224:256], 7)
            T.thread_return()
        T.copy(X[96:192], Y[96:192])

    x = np.arange(256, dtype="int32")
    kernel = tilecore.compile(small(body, threads=128, length=256), [1], machine.target)
    assert machine.get(kernel(machine.put(x), 0)).tolist() == [*range(192), *range(96, 128), *[7] * 32]


def test_a_return_stays_if_only_narrower_roles_follow_it():
    def body(X, Y, n, t):
        if t >= 40:
            T.thread_return()
        X[t] = t
        T.sync_threads()
        if t < 32:
            T.copy(X[8:40], Y[0:32])

    result = after("find-roles", small(body, threads=128)).simulated()
    assert len(result.find(ir.Jump)) == 1 and [role.count for role in result.find(ir.Threads)] == [32]


@pytest.mark.filterwarnings("error")
def test_a_continue_after_a_loops_tile_operations_costs_them_no_barrier(machine):
    def body(X, Y, n, t):
        tile = T.alloc_shared((128,), "int32")
        for k in T.serial(n):
            T.copy(X[k * 128], tile)
            if t >= 20:
                continue
            Y[k * 128 + t] = tile[127 - t]

    x = np.arange(256, dtype="int32")
    y = machine.put(np.zeros(256, "int32"))
    machine.build(small(body, threads=128, length=256), [])(machine.put(x), y, 2)
    assert machine.get(y).tolist() == [*range(127, 107, -1), *[0] * 108, *range(255, 235, -1), *[0] * 108]


@pytest.mark.filterwarnings("error")
def test_a_continue_costs_no_barrier_in_a_loop_that_hands_values_from_thread_to_thread(machine):
    def body(X, Y, n, t):
        chain = T.alloc_shared((64,), "int32")
        T.copy(X, chain)
        for step in T.serial(1, n):
            if t != step:
                continue
            chain[t] = chain[t - 1] + 2
        T.copy(chain, Y)

    y = machine.put(np.zeros(64, "int32"))
    machine.build(small(body, threads=64), [])(machine.put(np.arange(64, dtype="int32")), y, 40)
    assert machine.get(y).tolist() == [*range(0, 80, 2), *range(40, 64)]
