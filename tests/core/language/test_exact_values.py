"""Naming, folding or specialising a value never changes it, and the language's own formulas never overflow."""

import math

import ml_dtypes
import numpy as np
import pytest
from tracing import around, outcome, run

import tilecore.language as T
from tilecore import ir
from tilecore.ir import printer, visit

MOST, LEAST = 2**31 - 1, -(2**31)
FLOATS = {
    "choice": (lambda i: 0.1 if i % 2 else 3e60, lambda i: T.if_then_else(i % 2, 0.1, 3e60)),
    "select": (lambda i: 0.1 if i > 1 else 7, lambda i: T.Select(i > 1, 0.1, 7)),
    "product": (lambda i: i * 0.1 + 0.3, lambda i: i * 0.1 + 0.3),
    "quotient": (lambda i: 1.0 / (i + 3), lambda i: 1.0 / (i + 3)),
    "power": (lambda i: -((i * 0.1) ** 2), lambda i: -((i * 0.1) ** 2)),
    "constant": (lambda i: math.sqrt(2), lambda i: +T.sqrt(2.0)),
    "root": (lambda i: math.sqrt(i), lambda i: T.sqrt(i)),
    "extreme": (lambda i: max(0.1, i), lambda i: T.max(0.1, i)),
    "sigmoid": (lambda i: 1 / (1 + math.exp(-0.1)), lambda i: T.sigmoid(0.1)),
    # From Python 3.12, `sum` of floats makes up for its rounding. A kernel's adds one term after another.
    "long sum": (lambda i: np.cumsum([i * 0.1] * 200)[-1], lambda i: sum(i * 0.1 for _ in range(200))),
}


@T.macro
def passed(value):
    return value


@pytest.mark.parametrize("name", FLOATS)
def test_python_floats_keep_their_digits_beside_float64(name):
    meaning, formula = FLOATS[name]

    @T.prim_func
    def main(X: T.Tensor(4, "float64"), K: T.Tensor(4, "int32"), Y: T.Tensor((4, 6), "float64")):
        with T.Kernel(1, threads=1):
            for i in range(4):
                named, held = formula(K[i]), [formula(K[i])]
                K[i] = -1
                Y[i, 0] = X[i] * formula(i)
                Y[i, 1] = named * X[i]
                Y[i, 2] = held[0]
                Y[i, 3] = T.float64(passed(named))
                Y[i, 4] = T.alloc_var("float64", init=named)
                Y[i, 5] = named if i >= 0 else X[i]

    got = run(main, np.ones(4), np.arange(4, dtype="int32"))
    np.testing.assert_allclose(got, [[meaning(i)] * 6 for i in range(4)], rtol=1e-15)


def test_a_program_with_no_float64_gets_none():
    def body(X, Y):
        for i in range(8):
            scale = X[i] * 0.1 if i % 2 else 0.2
            Y[i] = 1
            Y[i] = scale * 2.0

    assert "float64" not in printer.show(around(body, result="float32"))


def test_a_float_that_has_a_type_keeps_it():
    def body(X, Y):
        Y[0] = T.float32(0.1)
        Y[1] = T.float32(X[1]) * 0.1

    assert outcome(body, [0, 1], result="float64") == [float(np.float32(0.1))] * 2


OFFSETS = {
    "product": lambda page: page * (1 << 20),
    "shift": lambda page: page << 20,
    "choice": lambda page: T.if_then_else(page > 0, page * (1 << 20), 0),
    "folded": lambda page: (page % 1 + 2099) * (1 << 20),
    "with an int64": lambda page: page * (1 << 20) + T.int64(page - 2099),
    "long": lambda page: sum(page * (1 << 13) for _ in range(128)),
}


@pytest.mark.parametrize("name", OFFSETS)
def test_an_offset_is_exact_however_it_is_passed(name):
    @T.prim_func
    def main(X: T.Tensor((2100 << 20,), "int8"), Page: T.Tensor(1, "int32"), Y: T.Tensor(5, "int8")):
        with T.Kernel(1, threads=1):
            page = Page[0]
            offset, held = OFFSETS[name](page), [OFFSETS[name](Page[0])]
            further = offset + 5
            Y[0] = X[OFFSETS[name](Page[0]) + 5]
            Y[1] = X[offset + 5]
            Y[2] = X[passed(further)]
            Y[3] = X[held[0] + 5]
            T.copy(X[further : further + 1], Y[4:5])

    x = np.zeros(2100 << 20, "int8")  # never touched, but for one page
    x[(2099 << 20) + 5] = 7
    assert run(main, x, np.int32([2099]), target="cpu").tolist() == [7] * 5


def test_an_unsigned_index_reaches_past_two_to_the_31():
    @T.prim_func
    def main(X: T.Tensor((2100 << 20,), "int8"), At: T.Tensor(1, "uint32"), Y: T.Tensor(1, "int8")):
        with T.Kernel(1, threads=1):
            Y[0] = X[At[0]]

    x = np.zeros(2100 << 20, "int8")
    x[2099 << 20] = 7
    assert run(main, x, np.uint32([2099 << 20]), target="cpu") == 7


def test_a_named_offset_into_a_small_tensor_stays_in_32_bits():
    def body(X, Y):
        offset = X[0] * 4 + 1
        Y[offset] = X[offset + 1]

    assert "int64" not in printer.show(around(body))


def test_an_index_that_folds_to_a_negative_number_is_outside(target):
    def body(X, Y):
        for p in T.Parallel(1):
            column, (_, same) = p % 1, T.index_to_coordinates(p, (8, 1))
            Y[0] = X[column - 1]
            Y[1] = X[T.get_thread_binding(1) - 1] + X[same - 2]
            Y[2] = X[-1 if column == 0 else column]
            Y[3] = X[-1] + X[T.int32(-2)] + X[T.min(-3, 0)]

    assert outcome(body, range(1, 9), target=target)[:4] == [0, 0, 0, 8 + 7 + 6]


def test_naming_a_typed_constant_keeps_its_type():
    def body(X, Y):
        big, eight = T.int32(1 << 30), T.int32(8)
        Y[0], Y[1] = big * 4, T.int32(1 << 30) * 4
        Y[2], Y[3] = T.uint8(X[1]) << eight, T.uint8(X[1]) << T.int32(8)
        Y[4] = len([0] * eight) + T.int32(eight / 2) + X[2] ** eight + sum(range(eight))

    assert outcome(body, result="int64")[:5] == [0, 0, 256, 256, 8 + 4 + 256 + 28]


def test_functions_of_python_integers_are_exact():
    got = T.shift_left(1, 40), T.abs(LEAST), T.floordiv(LEAST, -1), T.max(2**63, -1), T.ceildiv(2**70 + 1, 2**69)
    assert got == (2**40, 2**31, 2**31, 2**63, 3)
    assert [(T.truncdiv(a, b), T.truncmod(a, b)) for a, b in ((-7, 2), (7, -2), (7, 2))] == [(-3, -1), (-3, 1), (3, 1)]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "int8", "uint64"])
def test_ceildiv_at_the_ends_of_a_type(dtype, target):
    def body(X, Y):
        for i in range(6):
            Y[i] = T.ceildiv(X[i], 100) + T.ceildiv(X[i], X[6]) + T.ceildiv(X[i], 64)

    info = np.iinfo(dtype)
    x = [info.max, info.max - 63, 0, info.min, info.min + 1, 101, 7]
    assert outcome(body, x, dtype, target=target)[:6] == [sum(-(-n // d) for d in (100, 7, 64)) for n in x[:6]]


RANGES = [
    (0, MOST, 1 << 30), (MOST - 3, MOST, 1), (MOST - 5, MOST, 4), (LEAST + 1, MOST, 1 << 30), (MOST, LEAST + 1, 1),
    (0, LEAST, 8), (MOST, LEAST + 1, -(1 << 30)), (2_000_000_000, -2_000_000_000, 7), (-5, MOST, MOST),
]  # fmt: skip


@pytest.mark.parametrize(("start", "stop", "step"), RANGES)
def test_a_loop_runs_as_often_as_pythons(start, stop, step):
    def body(X, Y):
        for row, bounds in enumerate(
            [(start, stop, step), (X[0], X[1], step), (X[0], X[1], X[2]), (start, X[1], step)]
        ):
            for i in range(*bounds):
                Y[row] += 1
                Y[row + 4] = i

    values = range(start, stop, step)
    for target in ("interp", "cpu"):
        got = outcome(body, [start, stop, step, 0, 0, 0, 0, 0], target=target)
        assert got == [len(values)] * 4 + [values[-1] if values else 0] * 4


@pytest.mark.parametrize(("below", "above"), [(1610612737, 0), (2_000_000_000, 2_000_000_000)])
def test_a_loop_whose_run_time_bounds_are_a_constant_apart(below, above):
    def body(X, Y):
        for _ in range(X[0] - below, X[0] + above, 1 << 29):
            Y[0] += 1

    assert outcome(body)[0] == len(range(-below, above, 1 << 29))


def test_a_loop_across_two_to_the_31():
    def body(X, Y):
        for i in range(MOST - 1, MOST + 3):
            Y[i - (MOST - 1)] = i
        for i in range(X[0], X[1]):
            Y[4] += i

    got = outcome(body, [MOST, MOST + 2, 0, 0, 0], "uint32", "int64")
    assert got == [MOST - 1, MOST, MOST + 1, MOST + 2, 2 * MOST + 1]


def test_counts_stay_plain_where_the_ranges_allow():
    @T.prim_func
    def main(Y: T.Tensor(8, "int32")):
        with T.Kernel(8) as block:
            for i in range(block, T.ceildiv((block + 1) * 100, 64), 3):
                Y[i] = 1

    [loop] = visit.find(main.launches[0].body, ir.For)
    assert not {"neg", "max", "cast"} & {getattr(part, "name", "") for part in visit.subexpressions([loop.extent])}


def test_shapes_of_more_than_two_to_the_31_elements():
    @T.prim_func
    def main(X: T.Tensor((4, 1 << 16, 1 << 16), "float32"), Small: T.Tensor((1 << 14, 1 << 14), "float32")):
        assert X.strides == (1 << 32, 1 << 16, 1)
        assert T.reshape(X, (-1,)).shape == (1 << 34,)
        assert T.view(Small, (-1, 4), "int8").shape == (1 << 28, 4)

    assert len(main.params) == 2


def test_infinity_of_a_narrow_type_that_has_one(target):
    def body(X, Y):
        Y[0], Y[1] = T.infinity("float8_e5m2"), -T.infinity("float8_e5m2")
        Y[2], Y[3] = T.infinity("float8_e4m3fn"), T.max_value("float8_e5m2")
        T.fill(X, T.infinity("float8_e5m2"))
        Y[4] = X[7]

    got = outcome(body, [0] * 8, ml_dtypes.float8_e5m2, "float32", target=target)
    assert got[:5] == [math.inf, -math.inf, 448, 57344, math.inf]


def test_an_offset_from_a_tensor_runs_on_into_later_rows(hopper):
    @T.prim_func
    def main(X: T.StridedTensor((3, 4), (6, 1)), Y: T.Tensor((2, 4))):
        with T.Kernel(2, threads=32) as row:
            tile = T.alloc_shared((4,), "float32")
            for j in T.Parallel(4):
                T.ptx_cp_async(T.access_ptr(tile, "w", offset=j), T.access_ptr(X[1, 0], "r", offset=row * 6 + j), 1)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            T.copy(tile, Y[row, :])

    x = np.arange(18, dtype="float32").reshape(3, 6)
    assert hopper.run(main, hopper.put(x)[:, :4], out_idx=1).tolist() == x[1:, :4].tolist()


def test_a_choice_whose_side_has_statements_keeps_the_digits_of_python_floats(target):
    @T.macro
    def scaled(X, i):
        count = X[i]
        return count * 0.1

    def body(X, Y):
        for i in range(4):
            Y[i] = scaled(X, i) if i > 1 else 0.3

    assert outcome(body, range(4), result="float64", target=target) == [0.3, 0.3, 2 * 0.1, 3 * 0.1]


def test_a_choice_whose_side_has_statements_does_not_wrap_as_an_offset():
    @T.macro
    def start(Pages, i):
        page = Pages[i]
        offset = page * 2**20
        return offset + 1

    @T.prim_func
    def main(Pages: T.Tensor(2, "int32"), X: T.Tensor((T.dynamic("n", "int64"),), "int32"), Y: T.Tensor(2, "int32")):
        with T.Kernel(1, threads=1):
            for i in range(2):
                Y[i] = X[start(Pages, i) if i else 1]

    assert run(main, np.int32([0, 2**12]), np.int32([5, 6])).tolist() == [6, 0]
