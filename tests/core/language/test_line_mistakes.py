"""Mistakes with sorts, searches and combining functions, and the text of those statements."""

import numpy as np
import pytest
from tracing import around, refused

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.ir.printer import show


def tile(*shape, dtype="float32"):
    return T.alloc_shared(shape, dtype)


def twice(given):
    return given, given


def first(a, b):
    return a


MISTAKES = {
    r"one shape, unlike .*4 x 8.* and .*4 x 7": lambda X: T.sort(tile(4, 8), indices=tile(4, 7, dtype="int32")),
    "holds float32, but needs integers up to 7": lambda X: T.sort(tile(8), indices=tile(8)),
    "holds int8, but needs integers up to 128": lambda X: T.reduce_argmax(tile(129), tile(1, dtype="int8")),
    "which may overlap": lambda X: T.topk(tile(8), *twice(tile(2, dtype="int32"))),
    "writes both": lambda X: T.scan(twice(tile(8)), first),
    r"differ only along axis 1, unlike .*4 x 8.* and .*3 x 2": lambda X: T.topk(tile(4, 8), tile(3, 2)),
    r"cannot fill .*9.* from .*8": lambda X: T.topk(tile(8), tile(9)),
    "`dim` is 2": lambda X: T.sort(tile(4, 8), dim=2),
    "copy `X` to one first": lambda X: T.sort(X),
    "known when the kernel is compiled": lambda X: T.sort(tile(8)[0 : X[0]]),
    "threads together": lambda X: T.sort(T.alloc_local(8, "int32")),
    r"reducing .*4 x 8.* does not give .*8": lambda X: T.reduce_argmin(tile(4, 8), tile(8, dtype="int32")),
    r"reducing .*4 x .* does not give .*3": lambda X: T.reduce_sum(tile(4, 8)[:, 0 : X[0]], tile(3)),
    "a result for each of its 2 tiles, but has 1": lambda X: T.reduce((tile(8), tile(8)), tile(1), first),
    r"one shape, unlike .*8.* and .*9": lambda X: T.scan((tile(8), tile(9)), first),
    "at least one tile": lambda X: T.scan((), first),
    "one way to combine": lambda X: T.reduce(tile(8), tile(1), "sum", combine=first),
    "by a function or by one of": lambda X: T.scan(tile(8), 3),
    "a scan by bitor cannot give float32": lambda X: T.scan(tile(8), "bitor"),
    "a tuple of 2 scalars, one for each tile, but returns 1": lambda X: T.scan((tile(8), tile(8)), lambda a, b: a[0]),
    "one scalar, but returns None": lambda X: T.scan(tile(8), lambda a, b: None),
    "returns float32, but its tile holds int32": lambda X: T.scan(tile(8, dtype="int32"), lambda a, b: a * 0.5),
    "returns bool, but": lambda X: T.scan(tile(8), lambda a, b: a < b),
    "has a side effect": lambda X: T.scan(tile(8, dtype="int32"), lambda a, b: T.atomic_exchange(X[0], a)),
    "cannot index `X` by its operands": lambda X: T.scan(tile(8, dtype="int32"), lambda a, b: X[a] + b),
    r"scalars or tiles of one shape, unlike .*8.* and .*4": lambda X: T.atomic_cas(X, 0, tile(4)),
    "which this atomic operation does not take": lambda X: T.atomic_xor(tile(4)[0], 1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_with_its_line(message):
    def body(X, Y):
        MISTAKES[message](X)  # here

    with refused(message):
        around(body)


def test_a_store_in_a_combining_macro_is_refused_with_its_own_line():
    def body(X, Y):
        @T.macro
        def noisy(a, b):
            if a > b:
                Y[0] = a  # here
            return a

        T.scan(tile(8, dtype="int32"), noisy)

    with refused("side effect"):
        around(body)


def everything(X, Y):
    x, order, one = (tile(n, dtype="int32") for n in (8, 8, 1))
    T.copy(X, x)
    T.sort(x, descending=True, indices=order)  # 7 6 5 4 3 2 1 0
    T.topk(order, x[0:2], largest=False)  # 0 1 5 4 3 2 1 0
    T.scan(x, lambda a, b: T.min(a + b, X[7] * 2))  # 0 1 6 10 13 14 14 14
    T.reduce_argmax(x, one)
    T.cummin(x[0 : one[0]], reverse=True)
    T.reduce((x[0 : one[0]],), (x[7:8],), combine=lambda a, b: (a[0] + b[0],))
    T.reduce(x[0 : X[3]], x[0:1], reduce_type="sum")
    T.copy(x, Y)
    T.atomic_cas(Y[1], 1, -1)


def test_the_text_of_each_statement_is_read_back_and_runs():
    kernel = around(everything)
    parsed = ir.parse(text := show(kernel))
    assert parsed == kernel
    assert "import" not in text
    assert tilecore.compile(parsed, 1, "interp")(np.arange(8, dtype="int32")).tolist() == [7, -1, 6, 10, 13, 14, 14, 30]
    assert ir.parse(text.replace("min(", "max(")) != kernel
    with pytest.raises(ir.ParseError, match="only its own variables"):
        ir.parse(text.replace("min(left + right,", "min(left + X[0],"))
