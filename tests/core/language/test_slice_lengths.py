"""A slice has a constant length if its ends differ by a constant, through whatever names and variables."""

import pytest
from tracing import outcome, refused

import tilecore.language as T


@T.macro
def tiles(X):
    s, total = T.alloc_shared((8,), "int32"), T.alloc_fragment((1,), "int32")
    T.copy(X, s)
    return s, total


def test_ends_that_pass_through_variables_and_names():
    def body(X, Y):
        s, total = tiles(X)
        for k in T.serial(3):
            start = T.alloc_var("int32")
            start = k * 2
            end = start + 3
            T.reduce_sum(s[k * 2 : end], total, dim=0)
            Y[k] = total[0]
            start += 1
            T.reduce_sum(s[start:end], total, dim=0)
            Y[4 + k] = total[0]

    assert outcome(body) == [3, 9, 15, 0, 3, 7, 11, 0]


def test_a_variable_of_unknown_value_equals_itself():
    def body(X, Y):
        s, total = tiles(X)
        start = T.alloc_var("int32", X[3])
        end = start + 2
        T.reduce_sum(s[start:end], total, dim=0)
        Y[0] = total[0]

    assert outcome(body)[0] == 7


@pytest.mark.parametrize("change", ["store", "branch", "loop", "next iteration", "fill"])
def test_a_variable_that_may_have_changed_gives_no_length(change):
    def body(X, Y):
        s, _ = tiles(X)
        start = T.alloc_var("int32", 1)
        end = start + 2
        if change == "store":
            start = X[2]
        if change == "branch" and X[0] > 0:
            start = 2
        if change == "loop":
            for _ in T.serial(X[0]):
                start = 2
        if change == "fill":
            T.fill(start, X[2])
        for _ in T.serial(2) if change == "next iteration" else (0,):
            T.sort(s[start:end])  # here
            start = 2

    with refused("shape is known"):
        outcome(body)
