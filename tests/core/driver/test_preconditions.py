"""Promises, sizes and strides that a call checks. Each refusal is made in Python and behind the native launcher."""

import itertools

import numpy as np
import pytest
from native.handmade import went_native

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.errors import ArgumentError, CheckError
from tilecore_native import views

m, n, stride = T.dynamic("m, n, stride")
MOST = 2**31 - 1


def ints(count=1):
    return np.zeros(count, "int32")


def test_a_promise_about_sizes_is_checked_with_its_line(machine):
    @T.prim_func
    def main(X: T.Tensor((n,), "int32")):
        with T.Kernel(T.ceildiv(n, 128), threads=32) as block:
            quads = n % 4
            T.assume(quads == 0 and block < 100)
            for i in T.Parallel(128):
                X[block * 128 + i] = 1

    kernel = machine.build(main)
    for _ in range(2):
        with pytest.raises(ArgumentError, match=r"(?s)T.assume promises .*n % 4.*n = 6.*T.assume\(quads"):
            machine.call(kernel, ints(6))
        assert all(machine.call(kernel, ints(8))[0].all() for _ in range(4))


@pytest.mark.parametrize(
    ("dtype", "promise", "kept", "broken"),
    [
        ("int32", lambda k: k > 0, 1, 0),
        ("int64", lambda k: k % 2**33 == 0, 2**34, 2**32),
        ("uint32", lambda k: k - 1 < 8, 8, 0),
        ("int8", lambda k: (k & 3) == 0, -4, -3),
        ("float32", lambda k: k > 0.5, 0.75, 0.5),
        ("float64", lambda k: k <= 1e300, 1.0, float("nan")),
        ("bool", lambda k: k, True, False),
    ],
)
def test_a_promise_about_a_scalar_keeps_the_native_launcher(dtype, promise, kept, broken):
    @T.prim_func
    def main(Y: T.Tensor((1,), "int32"), k: T.dtype(dtype)):
        with T.Kernel(1, threads=1):
            T.assume(promise(k))
            Y[0] = 1

    kernel = tilecore.compile(main, target="cpu")
    assert went_native(kernel, ints(), kept)
    with pytest.raises(ArgumentError, match="promises"):
        kernel(ints(), broken)


def test_a_promise_is_checked_only_where_the_arguments_show_that_it_is_reached():
    @T.prim_func
    def main(Y: T.Tensor((1,), "int32"), blocks: T.int32, steps: T.int32, mode: T.int32, k: T.int32):
        with T.Kernel(blocks, threads=1):
            if mode == 1:
                T.assume(k != 1)
            else:
                T.assume(k != 2)
            for _ in range(steps):
                T.assume(k != 3)
            if Y[0] == 1:
                T.assume(k != 4)
            if mode == 2:
                return
            T.assume(k != 5)
            if Y[0] == 0:
                return
            T.assume(k != 6)

    kernel = tilecore.compile(main, target="interp")

    def refused(blocks, steps, mode):
        found = []
        for k in range(7):
            try:
                kernel(ints(), blocks, steps, mode, k)
            except ArgumentError:
                found.append(k)
        return found

    assert [refused(1, 1, 1), refused(1, 0, 0), refused(1, 0, 2), refused(0, 1, 1)] == [[1, 3, 5], [2, 5], [2], []]
    with pytest.raises(CheckError):  # the data decide, so only the interpreter can tell
        kernel(ints() + 1, 1, 0, 0, 4)


def sized(*shape):
    """An array of any shape, in one byte."""
    return np.broadcast_to(np.zeros((), "int8"), shape)


FORMULAS = {
    "product": lambda m, n: m * n,
    "sum": lambda m, n: (m + n) // 2,
    "multiple": lambda m, n: 3 * m + 5,
    "difference": lambda m, n: 7 - 2 * n,
    "shift": lambda m, n: (m << 2) >> 2,
    "comparison": lambda m, n: m * n > 100,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_what_is_computed_from_sizes_is_exact_or_refused(machine, name):
    @T.prim_func
    def main(Y: T.Tensor((1,), "int32"), rows: T.int32, columns: T.int32):
        with T.Kernel(T.min(rows, 1), T.min(columns, 1), threads=1):
            value = FORMULAS[name](rows, columns)
            Y[0] = value

    kernel, refusals = machine.build(main), 0
    large = itertools.product((1, 46341, 2**29, 715827880, 715827881, 2**30 + 4, MOST), repeat=2)
    for sizes in [(3, 5)] * 4 + list(large):
        try:
            assert machine.call(kernel, ints(), *sizes)[0][0] == FORMULAS[name](*sizes)
        except ArgumentError as error:
            assert "must fit int32" in error.message and max(sizes) > 5
            refusals += 1
    assert 0 < refusals < 49


def test_the_limit_on_a_size_is_the_exact_one_and_holds_only_where_it_is_computed():
    @T.prim_func
    def main(X: T.StridedTensor((n,), (0,), "int8"), Y: T.Tensor((1,), "int32"), seed: T.int32):
        with T.Kernel(1, threads=1):
            Y[0] = seed * 1103515245 + (n * n * n if n < 100 else 0)
            if n < 1000:
                Y[0] += n * n
            Y[0] ^= n * 3 + 2

    kernel = tilecore.compile(main, 1, "cpu")
    assert went_native(kernel, sized(2000), 12345)
    assert kernel(sized(715827881), 0) == MOST - 2
    with pytest.raises(ArgumentError, match=r"(?s)n \* 3.* must fit int32.*n = 715827882.*Y\[0\] \^= n \* 3"):
        kernel(sized(715827882), 0)


@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_a_grid_is_exact_or_refused(target):
    def count_blocks(rows, columns):
        @T.prim_func
        def main(X: T.StridedTensor((rows, columns), (0, 0), "int8"), Blocks: T.Tensor((1,), "int32")):
            with T.Kernel(T.ceildiv(rows * columns, 1 << 28), threads=1):
                T.atomic_add(Blocks[0], 1)

        return tilecore.compile(main, 1, target)

    narrow, wide = count_blocks(m, n), count_blocks(*T.dynamic("m, n", "int64"))
    assert [narrow(sized(1, size))[0] for size in (0, 1, 1 << 28, (1 << 28) + 1, MOST)] == [0, 1, 1, 2, 8]
    with pytest.raises(ArgumentError, match=r"m \* n must fit int32.*m = 4, n = 536870912"):
        narrow(sized(4, 1 << 29))
    assert wide(sized(64, 1 << 29)) == 128
    with pytest.raises(ArgumentError, match="must fit int32"):
        wide(sized(1 << 30, 1 << 29))


def strided(shape, strides):
    return np.lib.stride_tricks.as_strided(np.zeros(64, "int32"), shape, [4 * step for step in strides])


def test_a_prefetch_does_not_make_a_tensor_a_written_one():
    from tilecore import building, ir
    from tilecore_cpu.nodes import Prefetch

    tensor = ir.Buffer("X", ir.build.shape_of([8]), ir.dtypes.FLOAT32, ir.Scope.GLOBAL)
    address = ir.Address(tensor, (ir.build.ZERO,))
    assert building.pointed_at(Prefetch(address)) == set()
    assert building.pointed_at(ir.Let(ir.Var("p", address.dtype), address)) == {tensor}


def test_a_written_tensor_may_not_overlap_itself(machine):
    @T.prim_func
    def main(X: T.StridedTensor((8,), (m,), "int32"), Y: T.StridedTensor((8,), (stride,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                Y[i] += X[i]

    torch = pytest.importorskip("torch")
    one, y = (torch.ones(size, dtype=torch.int32, device="cuda" if machine.is_gpu else "cpu") for size in (1, 16))
    kernel = machine.build(main)
    for _ in range(4):
        kernel(one.expand(8), y[::2])
    with pytest.raises(ArgumentError, match=r"argument Y: .*each element has its own address.*strides \(0,\)"):
        kernel(one.expand(8), y[:1].expand(8))
    assert y.tolist() == [5, 1] * 8


def test_overlap_within_a_tensor_is_decided_exactly():
    @T.prim_func
    def main(Y: T.StridedTensor((m, n, 2), (*T.dynamic("a, b"), stride), "int32")):
        with T.Kernel(1, threads=1):
            Y[0, 0, 0] = 1

    kernel = tilecore.compile(main, target="cpu")
    assert went_native(kernel, strided((2, 3, 2), (1, 4, 2)))
    for shape, strides in itertools.product([(1, 3, 2), (3, 2, 2)], itertools.product(range(8), repeat=3)):
        addresses = [np.dot(index, strides) for index in np.ndindex(shape)]
        overlaps = len(set(addresses)) < len(addresses)
        assert views.overlaps_itself(views.ArrayView(64, shape, strides, ir.dtypes.INT32)) == overlaps
        if overlaps:
            with pytest.raises(ArgumentError, match="its own address"):
                kernel(strided(shape, strides))
        else:
            kernel(strided(shape, strides))


def test_a_tensor_that_is_only_added_to_may_overlap_itself():
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.StridedTensor((64,), (stride,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                T.atomic_add(Y[i], X[i])

    for target in ("cpu", "interp", "cuda-sim:sm_90a"):
        tilecore.compile(main, target=target)(np.arange(64, dtype="int32"), y := strided((64,), (0,)))
        assert y[0] == 2016
