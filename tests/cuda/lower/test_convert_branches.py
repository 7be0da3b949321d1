"""convert-branches: short branches in loops that load become selects, and their loads are guarded."""

import pytest
from pass_kit import after, small

import tilecore
import tilecore.language as T
from tilecore import ir


def converted(body, **configs):
    return after("convert-branches", small(body, length=256), configs)


def window(X, Y, n, t):
    total = T.alloc_var("int32")
    for k in T.serial(5):
        if 0 <= t + k - n < 30:
            total += X[t + k - n] + 1
    Y[t] = total


def test_a_guarded_sum_has_no_branch():
    result = converted(window).simulated(0, 3, 40)
    [load] = result.find(ir.Move)
    assert not result.find(ir.If)
    assert load.guard is not ir.build.TRUE


def test_the_switch_keeps_branches():
    assert not converted(window, **{"tilecore.cuda.disable_if_conversion": True}).changed


def test_each_side_sees_the_condition_as_it_was():
    def body(X, Y, n, t):
        best, where, seen = T.alloc_var("int32", -1), T.alloc_var("int32"), T.alloc_var("bool")
        for k in T.serial(7):
            value = X[7 * t + k]
            if not seen:
                seen, best = True, value
            elif value > best:
                best, where = value, k
            else:
                best -= 1
        Y[t] = 100 * where + best

    assert not converted(body).simulated().find(ir.If)


def test_a_load_that_depends_on_another_stays_within_its_tensor():
    def body(X, Y, n, t):
        total = T.alloc_var("int32")
        for k in T.serial(4):
            if k != n and X[t + k] > 0:
                total += X[X[t + k] * 100 - 20] + 1 if k % 2 else X[k]
        Y[t] = total

    assert not converted(body).simulated(1, 2).find(ir.If)


@pytest.mark.parametrize("inside", ["a store", "a division", "a written tensor", "an array", "much code", "no loop"])
def test_what_may_not_run_on_every_thread_keeps_its_branch(inside):
    def body(X, Y, n, t):
        total, kept = T.alloc_var("int32"), T.alloc_local((4,), "int32")
        T.clear(kept)
        for k in (1,) if inside == "no loop" else T.serial(8):
            value = X[8 * t + k]
            if value > k:
                if inside == "a store":
                    Y[32 + t] = value
                elif inside == "an array":
                    kept[value] = k
                for _ in (*range(20 if inside == "much code" else 1),):
                    total = total * 3 + (9 // value if inside == "a division" else value)
                if inside == "a written tensor":
                    total += Y[64 + k]
        Y[t] = total + kept[3]

    assert converted(body).simulated().find(ir.If)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "float64"])
def test_guarded_loads_of_every_width_are_predicated(dtype):
    def body(X, Y, n, t):
        last = T.alloc_var(dtype)
        for k in T.serial(4):
            if t + k < n:
                last = X[t + k]
        Y[t] = last

    func = small(body, dtype=dtype)
    assert "@p ld.global.nc" in tilecore.compile(func, target="cuda:sm_80").get_kernel_source()


def test_a_large_grid_keeps_its_branches():
    assert not after("convert-branches", small(window, blocks=5000, length=256)).changed
