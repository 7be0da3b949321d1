"""Eager functions whose kernels depend on their arguments' types, and on which of them are None."""

from typing import Optional

import numpy as np
import pytest

import tilecore
import tilecore.language as T

jit = tilecore.jit(target="interp")
n = T.dynamic("n")


def ones(size, dtype="float32"):
    return np.ones(size, dtype)


def test_a_dynamic_tensor_takes_its_type_from_its_argument_or_another():
    @jit
    def add(X, Y):
        wide = T.float64 if X.dtype.is_float else T.int64
        X: T.Tensor((n,), X.dtype)
        Y: T.Tensor((n,), X.dtype)
        Out = T.empty((n,), wide)
        with T.Kernel(n, threads=1) as i:
            Out[i] = X[i] + Y[i]
        return Out

    for size, given, made in (3, "float16", "float64"), (4, "int8", "int64"), (5, "float16", "float64"):
        result = add(ones(size, given), ones(size, given))
        assert (result.tolist(), result.dtype) == ([2] * size, made)
    assert add.compile(ones(3), ones(3)) is add.compile(ones(9), ones(9))
    with pytest.raises(tilecore.TileError, match="argument Y: expected dtype int8"):
        add(ones(3, "int8"), ones(3))
    with pytest.raises(tilecore.TileError, match=r"(?s)`X.dtype` is the type .* none was given.*wide = "):
        add.compile()
    with pytest.raises(tilecore.TileError, match="not an element type"):
        add(ones(3, "complex64"), ones(3))


def test_only_the_type_is_known_above_the_annotation():
    @jit
    def early(X):
        X: T.Tensor(X.shape, "float32")

    with pytest.raises(tilecore.TileError, match=r"only `X\.dtype` is known"):
        early(ones(3))


@jit
def in_the_signature(X: T.Tensor((n,), "float32"), Bias: T.Tensor((n,), "float32") = None, gain: T.int32 = None):
    with T.Kernel(n, threads=1) as i:
        X[i] = (X[i] if Bias is None else X[i] + Bias[i]) * (1 if gain is None else gain)


def bias_at(Bias, i):
    return 0 if Bias is None else Bias[i]


@jit
def as_a_union(X: T.Tensor((n,), "float32"), Bias: T.Tensor((n,), "float32") | None = None):
    with T.Kernel(n, threads=1) as i:
        X[i] += bias_at(Bias, i)


@jit
def bare(X: T.Tensor, Bias: Optional[T.Tensor] = None):  # noqa: UP045
    with T.Kernel(X.shape[0], threads=1) as i:
        X[i] += bias_at(Bias, i)


@jit
def with_a_size_of_its_own(X, Bias=None):
    size, period = T.const("size, period")
    X: T.Tensor((size,), "float32")
    Bias: T.Tensor((period,), "float32")
    with T.Kernel(size, threads=1) as i:
        if Bias is not None:
            X[i] += Bias[i % period]


@jit
def annotated_under_a_test(X, Bias=None):
    X: T.Tensor((n,), "float32")
    if Bias is not None:
        Bias: T.Tensor((n,), Bias.dtype)
    with T.Kernel(n, threads=1) as i:
        X[i] += bias_at(Bias, i)


@pytest.mark.parametrize("shift", [in_the_signature, as_a_union, bare, with_a_size_of_its_own, annotated_under_a_test])
def test_an_optional_tensor_is_none_or_present(shift):
    x = ones(4)
    for _ in range(2):
        shift(x), shift(x, ones(4)), shift(x, None), shift(X=x, Bias=2 * ones(4))
    assert x.tolist() == [7] * 4
    assert [[param.name for param in shift.compile(*args).params] for args in ([x], [x, x])] == [["X"], ["X", "Bias"]]


def test_an_optional_scalar():
    in_the_signature(x := ones(4), gain=3)
    assert x.tolist() == [3] * 4


def test_compiling_by_sizes_leaves_out_only_what_is_passed_as_none():
    assert len(with_a_size_of_its_own.compile(size=4, period=2).params) == 2
    assert len(with_a_size_of_its_own.compile(size=4, Bias=None).params) == 1


def test_a_tensor_that_is_never_tested_for_none_stays_a_parameter():
    @jit
    def shift(X: T.Tensor((4,), "float32"), Bias: T.Tensor((4,), "float32") = None, use=False):
        with T.Kernel(Bias.shape[0], threads=1) as i:
            X[i] += Bias[i] if use else 1

    shift.compile(x := ones(4))(x, None)
    assert x.tolist() == [2] * 4
    with pytest.raises(tilecore.TileError, match="None, although the kernel uses it"):
        shift(x, use=True)
