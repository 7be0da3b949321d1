"""vectorize: neighbouring elements move at once, where they are provably contiguous and aligned."""

import pytest
from pass_kit import AMPERE, HOPPER, after, small

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore_cuda import isa


def moves(body, *ns, length=256, configs=None):
    """The elements of each move from `X`, and of each to `Y`."""
    result = after("vectorize", small(body, length=length), configs).simulated(*ns)
    found = [(move.src.buffer.name, move.dst.buffer.name, move.count) for move in result.find(ir.Move)]
    return {count for src, _, count in found if src == "X"}, {count for _, dst, count in found if dst == "Y"}


def scaling(index):
    def body(X, Y, n, t):
        for lane in T.vectorized(4):
            Y[4 * t + lane] = X[index(t, lane, n)] * 2

    return body


@pytest.mark.parametrize(
    ("index", "widths"),
    [
        (lambda t, lane, n: 4 * t + lane, {4}),
        (lambda t, lane, n: 4 * (t + n) + 3 - lane, {4}),
        (lambda t, lane, n: 4 * t + lane + 2, {2}),
        (lambda t, lane, n: 4 * t + lane + n, set()),
        (lambda t, lane, n: 8 * t + 2 * lane, set()),
    ],
    ids=["aligned", "backwards", "half aligned", "unaligned", "strided"],
)
def test_a_vector_is_as_wide_as_its_alignment_allows(index, widths):
    assert moves(scaling(index)) == (widths, {4})


def test_a_call_must_then_pass_aligned_tensors():
    kernel = after("vectorize", small(scaling(lambda t, lane, n: 4 * t + lane + 2), length=256)).kernel
    assert {tensor.name: size for tensor, size in kernel.alignments.items()} == {"X": 8, "Y": 16}


@pytest.mark.parametrize("case", ["read back", "stored twice", "both arms", "one arm", "a neighbour is read"])
@pytest.mark.parametrize("length", [256, 126])
def test_an_element_that_a_lane_comes_back_to_stays_in_a_register(case, length):
    def body(X, Y, n, t):
        total = T.alloc_var("int32", init=0)
        for lane in T.vectorized(4):
            at = 4 * t + lane
            if case in ("both arms", "one arm"):
                if X[at] > 1:
                    Y[at] += 7
                elif case == "both arms":
                    Y[at] = Y[at] * 2
                    total += 1
            else:
                Y[at] = X[at] + 1
                if case == "stored twice":
                    Y[at] *= Y[at]
            total += Y[4 * t + 3 - lane] + Y[at] if case == "a neighbour is read" else Y[at]
        X[4 * t] = total  # past the end of `Y`, an element reads as zero even once it has been stored

    assert moves(body, length=length)[1] == (set() if case in ("one arm", "a neighbour is read") else {4})


def test_it_can_be_switched_off():
    assert moves(scaling(lambda t, lane, n: 4 * t + lane), configs={"tir.disable_vectorize": True}) == (set(), set())


@pytest.mark.parametrize("length", [124, 123])
def test_a_vector_may_straddle_the_end_of_its_tensor(length):
    assert moves(scaling(lambda t, lane, n: 4 * t + lane), length=length) == ({4}, {4})


@pytest.mark.parametrize("case", ["odd rows", "a made tensor", "strides"])
def test_a_tensor_that_may_not_be_aligned_is_read_by_elements(case):
    shape = (32, 5) if case == "odd rows" else (32, 8)
    kind = T.StridedTensor(shape, (16, 2), "int32") if case == "strides" else T.Tensor(shape, "int32")

    @T.prim_func
    def main(X: kind):
        with T.Kernel(1, threads=32):
            x, t = (
                T.make_tensor(T.address_of(X[0, 1]), shape, "int32") if case == "a made tensor" else X,
                T.get_thread_binding(),
            )
            for lane in T.vectorized(4):
                x[t, lane] = 1

    assert not after("vectorize", main).find(ir.Move)


@pytest.mark.parametrize(
    "case", ["in place", "reads the lane before", "reads its own store", "stored again", "a break"]
)
def test_an_access_leaves_its_loop_only_if_it_overtakes_nothing_that_it_meets(case):
    def body(X, Y, n, t):
        for lane in T.vectorized(4):
            at = 8 * t + lane
            if case == "in place":
                Y[at + 4] = Y[at + 4] + 1
            elif case == "reads the lane before":
                Y[at + 2] = Y[at] + 1
            elif case == "reads its own store":
                Y[at] = 9
                X[at] = Y[at] + 1
            elif case == "stored again":
                Y[at] = 9
                Y[8 * t] = lane
            else:
                if lane == n:
                    break
                Y[at] = 9

    assert moves(body, 2)[1] == ({4} if case in ("in place", "reads its own store") else set())


@pytest.mark.parametrize(
    "test", [lambda at, n: at < n, lambda at, n: at < 4 * n, lambda at, n: at > 4 * n, lambda at, n: at >= 4 * n]
)
@pytest.mark.parametrize("form", ["branch", "choice", "choice into shared memory"])
def test_a_guard_is_tested_once_for_all_lanes(test, form):
    def body(X, Y, n, t):
        tile = T.alloc_shared((128,), "int32")
        for lane in T.vectorized(4):
            at = 4 * t + lane
            if form != "branch":
                (Y if form == "choice" else tile)[at] = T.if_then_else(test(at, n), X[at], 0)
            elif test(at, n):
                Y[at] = X[at] + 5
        if form == "choice into shared memory":
            T.copy(tile, Y[0:128])

    assert moves(body, 0, 5, 6) == ({4}, {4})


def test_a_guarded_load_of_shared_memory_reads_no_more_than_it_must():
    def body(X, Y, n, t):
        tile = T.alloc_shared((8,), "int32")
        T.copy(X[0:8], tile)
        for lane in T.vectorized(4):
            Y[4 * t + lane] = T.if_then_else(4 * t + lane < n, tile[4 * t + lane], 9)

    assert not any(
        move.src.buffer.name == "tile" for move in after("vectorize", small(body)).simulated(7).find(ir.Move)
    )


@pytest.mark.parametrize(("offsets", "is_wide"), [((0, 1), True), ((1, 0), True), ((0, 0), False), ((0, 3), False)])
@pytest.mark.parametrize("length", [256, 251])
def test_stores_that_interleave_become_vectors(offsets, is_wide, length):
    def body(X, Y, n, t):
        for i in T.Parallel(128):
            Y[2 * i + offsets[0]] = X[i]
            Y[2 * i + offsets[1]] = -X[i]

    assert moves(body, length=length)[1] == ({4} if is_wide else set())


@pytest.mark.parametrize(
    ("target", "dtype", "update", "widths"),
    [
        (HOPPER, "float32", T.atomic_add, [4]),
        (HOPPER, "float32", T.atomic_max, []),
        (HOPPER, "int32", T.atomic_add, []),
        (AMPERE, "float32", T.atomic_add, []),
        (AMPERE, "float16", T.atomic_add, [2]),
    ],
)
def test_updates_are_as_wide_as_the_chip_allows(target, dtype, update, widths):
    def body(X, Y, n, t):
        for lane in T.vectorized(4):
            update(Y[4 * (t % 16) + lane], X[lane])

    result = after("vectorize", small(body, dtype=dtype), target=target).simulated()
    assert [each.count for each in result.find(isa.AtomicAddVector)] == widths


def test_the_toolchain_is_given_no_chance_to_split_a_wide_store():
    kernel = tilecore.compile(small(scaling(lambda t, lane, n: lane), length=256), target=HOPPER)
    assert "st.global.v4.u32" in kernel.get_kernel_source()


def test_a_value_that_an_earlier_lane_changes_is_loaded_by_each():
    def body(X, Y, n, t):
        for lane in T.vectorized(4):
            first = Y[4 * t]
            Y[4 * t + lane] = first + 1
            X[4 * t + lane] = first

    assert moves(body)[1] == set()


@pytest.mark.parametrize(("shift", "loops"), [(0, 4), (1, 2)])
def test_a_formula_of_very_many_loads_is_cut_until_a_lane_reads_what_another_wrote(shift, loops):
    def body(X, Y, n, t):
        for lane in T.vectorized(2):
            Y[4 * t + lane + shift] = sum(X[2 * t + lane + 2 * k] if k != 150 else Y[4 * t + lane] for k in range(400))

    result = after("vectorize", small(body, length=1024)).simulated()
    assert sum(isinstance(loop.body[0], ir.Store | ir.Let) for loop in result.find(ir.For)) == loops
