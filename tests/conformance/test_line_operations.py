"""Sorts, top-k, reductions to an index, and reductions and scans by a function or of run-time length, against NumPy."""

import functools

import numpy as np
import pytest
from machines import ints, normal, same

import tilecore.language as T
from tilecore.ir.semantics import numpy_dtype

SCOPES = {"shared": T.alloc_shared, "fragment": T.alloc_fragment}


def awkward(shape, dtype):
    """Many ties and a type's extremes. Floats include NaN of both signs, infinities, subnormals and both zeros."""
    kind, random = numpy_dtype(dtype), np.random.default_rng(1)
    if dtype == "bool":
        return random.random(shape) < 0.2
    if "int" in dtype:
        special = np.array([np.iinfo(kind).min, np.iinfo(kind).max, 0, 1], kind)
    else:
        special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 2.0**-16, 0.0, -0.0]).astype(kind)
    usual = random.integers(0 if "uint" in dtype else -40, 40, shape).astype(kind)
    return np.where(random.random(shape) < 0.3, random.choice(special, shape), usual).astype(kind)


def order(x, axis, descending):
    x = x if x.dtype.kind in "iub" else x.astype("float64")
    if not descending:
        return np.argsort(x, axis, stable=True)
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)


def same_bits(got, want):
    same(got.view(f"u{got.itemsize}"), np.ascontiguousarray(want).view(f"u{got.itemsize}"))


def along(shape, dim, *extent):
    dim %= len(shape)
    return (*shape[:dim], *extent, *shape[dim + 1 :]) or (1,)


def test_a_line_that_is_known_to_be_empty(machine):
    @T.prim_func
    def main(X: T.Tensor((3, 8), "float32"), Y: T.Tensor((3, 8), "float32"), n: T.int32):
        with T.Kernel(1, threads=64):
            x, product, kept = +X, T.zeros(3), T.full(3, 5.0)
            T.reduce_prod(x[:, n:n], product)
            T.reduce_sum(x[:, 3:3], kept, clear=False)
            T.cumsum(x[:, n:n], dim=1)
            Y[:] = x + (product + kept)[:, None]

    x = ints((3, 8), "float32")
    same(machine.run(main, x, np.zeros_like(x), 2)[1], x + 6)


@pytest.mark.parametrize(("width", "dtype"), [(5, "float32"), (40, "float32"), (200, "float16")])
def test_a_scan_keeps_the_nan_and_the_minus_zero_that_begin_a_line(machine, width, dtype):
    @T.prim_func
    def main(X: T.Tensor((2, width), dtype), Y: T.Tensor((4, 2, width), dtype), n: T.int32):
        with T.Kernel(1, threads=128):
            x = [T.full((2, width), X) for _ in range(4)]
            T.cummax(x[0], dim=1)
            T.cummin(x[1], dim=1, reverse=True)
            T.cumsum(x[2], dim=1)
            T.cummax(x[3][:, 0:n], dim=1, reverse=True)
            for k, each in enumerate(x):
                Y[k, :, :] = each

    x = np.full((2, width), np.nan, dtype)
    x[0, 2], x[1] = 3, -0.0
    _, got, _ = machine.run(main, x, np.zeros((4, 2, width), dtype), width - 1)
    backwards = [fold.accumulate(x[:, ::-1], 1)[:, ::-1] for fold in (np.fmin, np.fmax)]
    same(got, np.stack([np.fmax.accumulate(x, 1), backwards[0], x.cumsum(1), backwards[1]]))
    assert np.signbit(got[:, 1]).all()


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "threads", "scope", "descending"),
    [
        ((5, 37), -1, "float32", 96, "fragment", False),
        ((600,), 0, "float16", 128, "shared", True),
        ((2, 19, 3), 1, "int64", 32, "fragment", True),
        ((3, 12), 1, "bfloat16", 48, "shared", False),
    ],
)
def test_sort(machine, shape, dim, dtype, threads, scope, descending):
    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Y: T.Tensor(shape, dtype), Order: T.Tensor(shape, "int32")):
        with T.Kernel(1, threads=threads):
            x, where = SCOPES[scope](shape, dtype), SCOPES[scope](shape, "int32")
            T.copy(X, x)
            T.sort(x, dim, descending, where)
            T.copy(x, Y)
            T.copy(where, Order)

    x = awkward(shape, dtype)
    values, indices = machine.run(main, x, out_idx=[1, 2])
    same(indices, order(x, dim, descending))
    same_bits(values, np.take_along_axis(x, indices, dim))


@pytest.mark.parametrize(
    ("shape", "dim", "k", "dtype", "threads", "scope", "largest"),
    [
        ((2, 1001), -1, 5, "float32", 64, "fragment", False),
        ((33, 50), 1, 6, "float16", 128, "fragment", True),
        ((2, 200), 1, 70, "int8", 32, "shared", False),
        ((50, 9), 0, 1, "float64", 128, "fragment", True),
    ],
)
def test_topk(machine, shape, dim, k, dtype, threads, scope, largest):
    small = along(shape, dim, k)

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Y: T.Tensor(small, dtype), Order: T.Tensor(small, "int64")):
        with T.Kernel(1, threads=threads):
            x, best, where = SCOPES[scope](shape, dtype), SCOPES[scope](small, dtype), SCOPES[scope](small, "int64")
            T.copy(X, x)
            T.topk(x, best, where, dim, largest)
            T.copy(best, Y)
            T.copy(where, Order)

    x = awkward(shape, dtype)
    values, indices = machine.run(main, x, out_idx=[1, 2])
    same(indices, order(x, dim, largest).take(range(k), dim))
    same_bits(values, np.take_along_axis(x, indices, dim))


def first_extreme(x, axis, extreme):
    x = x if x.dtype.kind in "iub" else x.astype("float64")
    return (x == extreme.reduce(x, axis, keepdims=True)).argmax(axis)


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "threads", "scope"),
    [
        ((40, 3), -1, "float16", 96, "fragment"),
        ((200,), 0, "uint32", 64, "shared"),
        ((2, 21, 5), 1, "bool", 48, "shared"),
    ],
)
def test_argmax_and_argmin(machine, shape, dim, dtype, threads, scope):
    small = along(shape, dim)

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), High: T.Tensor(small, "int32"), Low: T.Tensor(small, "uint8")):
        with T.Kernel(1, threads=threads):
            x, high, low = SCOPES[scope](shape, dtype), T.alloc_fragment(small, "int32"), T.alloc_shared(small, "uint8")
            T.copy(X, x)
            T.reduce_argmax(x, high, dim)
            T.reduce_argmin(x, low, dim=dim)
            T.copy(high, High)
            T.copy(low, Low)

    x = awkward(shape, dtype)
    if dtype == "float16":
        x[:3] = [[np.nan] * 3, [np.nan, -np.inf, -np.inf], [-0.0, 0.0, np.nan]]
    for got, extreme in zip(machine.run(main, x, out_idx=[1, 2]), (np.fmax, np.fmin), strict=True):
        same(got, first_extreme(x, dim, extreme).reshape(small))


def test_products_running_minima_and_bools(machine):
    @T.prim_func
    def main(
        X: T.Tensor((6, 40), "float32"), Scans: T.Tensor((2, 6, 40), "float32"), Rows: T.Tensor((3, 6), "float32")
    ):
        with T.Kernel(1, threads=64):
            x, y = T.alloc_fragment((6, 40), "float32"), T.alloc_shared((6, 40), "float32")
            product = T.alloc_fragment(6, "float32")
            is_two, found = T.alloc_fragment((6, 40), "bool"), T.alloc_shared((2, 6), "bool")
            T.copy(X, x)
            T.reduce_prod(x, product)
            for i, j in T.Parallel(6, 40):
                is_two[i, j] = x[i, j] == 2
            T.reduce_max(is_two, found[0, :])
            T.reduce_min(is_two, found[1, :])
            T.cummin(x, y, dim=0, reverse=True)
            T.cumprod(x, dim=1)
            T.copy(x, Scans[0, :, :])
            T.copy(y, Scans[1, :, :])
            T.copy(product, Rows[0, :])
            T.copy(found, Rows[1:3, :])

    x = np.random.default_rng(0).choice(np.float32([-1, 0.5, 1, 2]), (6, 40))
    x[0], x[1] = 2, -1
    scans, rows = machine.run(main, x, out_idx=[1, 2])
    same(scans, [x.cumprod(1), np.minimum.accumulate(x[::-1])[::-1]])
    same(rows, [x.prod(1), (x == 2).any(1), (x == 2).all(1)])


def compose(first, then):
    """Maps `x -> a * x + b`, one after the other. It does not commute, and wraps exactly in uint32."""
    return first[0] * then[0], first[1] * then[0] + then[1]


def scanned(function, arrays, axis, reverse=False):
    steps = list(zip(*(np.moveaxis(x[..., None], axis % x.ndim, 0) for x in arrays), strict=True))
    running = [(steps := steps[::-1] if reverse else steps)[0]]
    for step in steps[1:]:
        running.append(function(running[-1], step))
    return [
        np.stack(each[::-1] if reverse else each, axis % arrays[0].ndim)[..., 0] for each in zip(*running, strict=True)
    ]


@pytest.mark.parametrize(
    ("shape", "dim", "threads", "scope", "reverse"),
    [
        ((2, 600), -1, 128, "fragment", True),
        ((333,), 0, 96, "shared", False),
        ((3, 21, 16), 1, 256, "fragment", False),
        ((11, 8), 0, 48, "shared", True),
    ],
)
def test_a_function_that_does_not_commute(machine, shape, dim, threads, scope, reverse):
    small = along(shape, dim)

    @T.prim_func
    def main(
        A: T.Tensor(shape, "uint32"),
        B: T.Tensor(shape, "uint32"),
        Y: T.Tensor(shape, "uint32"),
        Z: T.Tensor(small, "uint32"),
    ):
        with T.Kernel(1, threads=threads):
            a, b = SCOPES[scope](shape, "uint32"), SCOPES[scope](shape, "uint32")
            scale, total = T.alloc_fragment(small, "uint32"), T.alloc_shared(small, "uint32")
            T.copy(A, a)
            T.copy(B, b)
            T.reduce((a, b), (scale, total), combine=compose, dim=dim)
            T.scan((a, b), compose, dim, reverse)
            T.copy(b, Y)
            T.copy(total, Z)

    a, b = ints(shape, "uint32", 0, 99) * 2 + 1, ints(shape, "uint32", 0, 99, seed=1)
    y, z = machine.run(main, a, b, out_idx=[2, 3])
    same(y, scanned(compose, (a, b), dim, reverse)[1])
    same(z, scanned(compose, (a, b), dim)[1].take(-1, dim).reshape(small))


def test_functions_may_capture_scalars_branch_and_follow_a_gemm(machine):
    @T.macro
    def last_above(earlier, later, floor):
        kept = T.alloc_var("float32", earlier)
        if later > floor:
            kept = later
        return kept

    @T.prim_func
    def main(
        A: T.Tensor((64, 32), "float16"),
        Floors: T.Tensor((2,), "float32"),
        Y: T.Tensor((64, 64), "float32"),
        Z: T.Tensor((64,), "float32"),
        cap: T.float32,
    ):
        with T.Kernel(1, threads=128):
            a, c, total = (
                T.alloc_shared((64, 32), "float16"),
                T.alloc_fragment((64, 64), "float32"),
                T.alloc_fragment(64, "float32"),
            )
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.fill(total, 7)
            for step in range(2):
                T.reduce(c, total, lambda x, y: T.min(x + y, cap), clear=False)
                T.scan(c, functools.partial(last_above, floor=Floors[step]))
            T.copy(c, Y)
            T.copy(total, Z)

    a, floors = ints((64, 32), "float16", 0, 2), np.float32([8, 10])
    y, z = machine.run(main, a, floors, 1100.0, out_idx=[2, 3])
    c, total = (a @ a.T).astype("float32"), 7
    for floor in floors:
        total = np.minimum(total + c.sum(1), 1100)
        [c] = scanned(lambda x, y, floor=floor: (np.where(y[0] > floor, y[0], x[0]),), [c], 1)
    same(y, c)
    same(z, total)


def test_welford(machine):
    def merge(a, b):
        count, step = a[0] + b[0], b[1] - a[1]
        return count, a[1] + step * b[0] / count, a[2] + b[2] + step * step * a[0] * b[0] / count

    @T.prim_func
    def main(X: T.Tensor((3, 100), "float16"), Y: T.Tensor((3, 3), "float32")):
        with T.Kernel(1, threads=64):
            x, ones, zeros = (T.alloc_fragment((3, 100), dtype) for dtype in ("float16", "int32", "float32"))
            results = T.alloc_shared((3, 3), "float32")
            T.copy(X, x)
            T.fill(ones, 1)
            T.clear(zeros)
            T.reduce((ones, x, zeros), (results[0, :], results[1, :], results[2, :]), merge)
            T.copy(results, Y)

    x = normal((3, 100), "float16") + 100
    wide = x.astype("float64")
    np.testing.assert_allclose(machine.run(main, x, out_idx=1), [[100] * 3, wide.mean(1), wide.var(1) * 100], 1e-4)


@pytest.mark.parametrize(("scope", "threads"), [("shared", 128), ("fragment", 32)])
def test_lengths_that_are_known_only_at_run_time(machine, scope, threads):
    lengths = np.int32([0, 1, 33, 70])

    @T.prim_func
    def main(
        X: T.Tensor((2, 70), "int32"),
        N: T.Tensor((4,), "int32"),
        Y: T.Tensor((4, 2, 2, 70), "int32"),
        Z: T.Tensor((4, 3, 2), "int32"),
    ):
        with T.Kernel(4, threads=threads) as block:
            x, y, z = SCOPES[scope]((2, 70), "int32"), SCOPES[scope]((2, 70), "int32"), T.alloc_shared((3, 2), "int32")
            n = N[block]
            T.copy(X, x)
            T.copy(X, y)
            T.fill(z, -9)
            T.reduce_abssum(x[:, 0:n], z[0, :])
            T.reduce_argmin(x[:, 0:n], z[1, :])
            T.reduce(x[:, 0:n], z[2, :], lambda earlier, later: later)
            T.cumsum(x[:, 0:n], dim=1, reverse=True)
            T.scan(y[:, 0:n], lambda earlier, later: earlier if earlier > 0 else later, reverse=True)
            T.copy(x, Y[block, 0, :, :])
            T.copy(y, Y[block, 1, :, :])
            T.copy(z, Z[block, :, :])

    x = ints((2, 70), "int32", -30, 5)
    y, z = machine.run(main, x, lengths, out_idx=[2, 3])
    same(y[0], [x, x])
    same(z[0], [[0, 0], [0, 0], [-9, -9]])
    for block, n in list(enumerate(lengths))[1:]:
        head = x[:, :n]
        [positive] = scanned(lambda a, b: (np.where(a[0] > 0, a[0], b[0]),), [head], 1, reverse=True)
        same(y[block], [np.hstack([part, x[:, n:]]) for part in (head[:, ::-1].cumsum(1)[:, ::-1], positive)])
        same(z[block], [abs(head).sum(1), head.argmin(1), head[:, -1]])


def test_in_a_role_and_a_pipelined_loop(machine):
    @T.prim_func
    def main(X: T.Tensor((3, 128), "int16"), Y: T.Tensor((3, 128), "int16")):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared(128, "int16")
            for step in T.Pipelined(3, num_stages=2):
                T.copy(X[step, :], x)
                if T.get_thread_binding() >= 64:
                    T.sort(x[0:100])
                    T.scan(x, lambda a, b: a ^ b)
                T.copy(x, Y[step, :])

    x = awkward((3, 128), "int16")
    same(machine.run(main, x, out_idx=1), np.bitwise_xor.accumulate(np.hstack([np.sort(x[:, :100]), x[:, 100:]]), 1))
