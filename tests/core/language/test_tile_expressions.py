"""Tile expressions mean what the same text means in NumPy."""

import types

import numpy as np
import pytest
from machines import Machine, ints, normal, programs, same, softmax, tile_programs

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.ir import visit

SHAPE = (6, 20)


class Plain(np.ndarray):
    """An array with the few spellings in which tiles follow torch."""

    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name not in ("sum", "prod", "max", "min", "argmax", "argmin", "mean", "any", "all"):
            return method
        method = getattr(np.asarray(self), name)
        return lambda axis=None, keepdim=False, keepdims=False: plain(method(axis, keepdims=keepdim or keepdims))


def plain(array):
    return np.asarray(array).view(Plain)


NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "abs", "floor", "isnan", "sqrt")},
    arange=lambda *bounds: plain(np.arange(*bounds)),
    zeros=lambda shape, dtype="float32": plain(np.zeros(shape, dtype)),
    full=lambda shape, value, dtype=None: plain(np.full(shape, value, dtype)),
    if_then_else=lambda *args: plain(np.where(*args)),
    cast=lambda x, dtype: x.astype(dtype),
    max=np.fmax,
    clamp=np.clip,
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    copy=lambda src, dst: np.copyto(dst, src, "unsafe"),
    macro=lambda function: function,
    serial=range,
    int32=None,
)


def arithmetic(T, X, Y, n):
    x = X * 1
    Y[:] = (x + X[0, :]) * 2 - x[:, 3][:, None] / 4 + n * -(x**2) + 3 / (abs(x) + 1) + T.sigmoid(X) + T.max(x, n)


def comparisons(T, X, Y, n):
    x, y = X + 0, Y + 0
    equal = x == y
    Y[:] = equal.astype("int32") + 2 * ((x < y) & ~(x == 0)) + 4 * (x != y) + 8 * ((x >= 1) | (X[::1, :] > n))


def integers(T, X, Y, n):
    k = T.cast(X, "int32")
    Y[:] = (k // 3 + k % 3 + (k << 2) + (k & 5) + (n ^ k) + (100 >> (k & 3))) * (
        T.arange(6)[:, None] - T.arange(3, 43, 2)
    )


def reductions(T, X, Y, n):
    x = X.astype("float32")
    Y[:] = x.sum(0) + x.max(1, keepdim=True) * x.min(-2, True) + x.mean(1)[:, None] + X[:, 0:3].prod(1)[..., None]
    Y[0, 0] = x.sum() + (x > 0).sum((0, 1)) + x[2, :].max() + (x > 3).any() * 100 + (x > 3).all() * 1000


def positions(T, X, Y, n):
    Y[:] = X.argmax(1)[:, None] + 100 * X.argmin(0) + X.cumsum(1) - (X > 0).cumsum(0)
    Y[0, 0] = X.argmax()


def overlapping(T, X, Y, n):
    y = Y + 0
    y[:, 1:] = y[:, :-1] + 1
    y[0:6, 0:6] = y[0:6, 0:6].T
    y -= y[2, :]
    y *= y[0, 1]
    Y[:] = y
    Y[1:, :] += Y[:-1, :]


def moments(T, X, Y, n):
    x = X * 2
    kept, alias, turned, same = (x + 1, x.sum(1, True)), x, x.T + 0, x == X
    alias += 10
    X[0, :] = 0
    Y[:] = kept[0] * x + kept[1] + turned.T + same


def loops(T, X, Y, n):
    total, peak = T.zeros(20), T.full((6, 1), -9.0)
    first = (X.sum(0),)
    for k in T.serial(n):
        fresh = +first[0]
        fresh += k
        total += X[k, :] * fresh
        if k != 1:
            peak[:] = T.max(peak, X[:, k : k + 4].max(1, keepdim=True))
    Y[:] = total + peak


def gathers(T, X, Y, n):
    rows, columns, x = 5 - T.arange(6), (T.arange(20) * 7 + n) % 20, X + 0
    Y[:] = X[rows, :] + x[:, columns] + x[rows[:, None], columns] + X[rows, X.argmax(1)][:, None] + (x * 2)[rows]


def scatters(T, X, Y, n):
    rows = T.arange(3) * 2
    Y[rows, :] = X[0:3, :] * 2
    Y[rows + 1, 4:8] += X[n, 0:4]
    Y[T.arange(6), X.argmin(1)] = 50
    Y[None, 5, :] = X[None, 0, :]


def subscripts(T, X, Y, n):
    x = (+X).reshape(3, 2, -1)
    Y[:] = (+x)[::-1, ::-1, ::-1].reshape(6, 20) + (X * 3)[n, None, :] + (+X)[:, 1::2].sum(1)[:, None] + (X + 1)[-1, -2]
    Y[0:3, 0:2] = (+x)[T.arange(3), :, T.arange(3) + 5]


def choices(T, X, Y, n):
    upper = T.arange(6)[:, None] < T.arange(20)
    Y[:] = T.if_then_else(upper, X, 0.5) + T.if_then_else(n > 2, X / X.max(), 7) + T.clamp(X, -1, T.abs(Y))


def products(T, X, Y, n):
    x = X.astype("float16")
    square = (x @ X.astype("float16").T).astype("float32")
    total = T.full((6, 20), 1.0)
    for _ in T.serial(n):
        total += square @ X
    square[:] = T.floor(square / 16)
    square[:] = square @ square.T
    Y[:] = total + (X @ X[0, :])[:, None] + X[:, 0] @ X + square[:, 2][:, None] / 64


def stores(T, X, Y, n):
    row, part = X[1, :] + 0, Y[2:4, :]
    Y[:] = row
    part += X[0:2, :]
    T.copy(X[0:2, :] * 3, Y[4:6, :])
    Y[0, 0:n] = 0
    peak = X[0:2, :].max(1, keepdim=True)
    Y[0:2, 10:] = peak


def identities(T, X, Y, n):
    def add(total, x):
        total += x

    totals, state = [X * w for w in (1, 2)], {"peak": X.max(0)}
    doubled, turned = [totals[0] * 2, state["peak"] + 1], [totals[1].T]
    add(totals[0], Y)
    for k in T.serial(n):
        for total in totals:
            total += doubled[0] + doubled[1]
        state["peak"][:] = T.max(state["peak"] - 1, Y[k, :])
        if k == 1:
            turned[0][3, :] -= 5
    Y[:] = totals[0] - totals[1] + state["peak"] + turned[0].T


def views(T, X, Y, n):
    x, start = X * 2, X[0, 0].astype("int32") % 3
    flat, turned, odd, row = x.reshape(-1), x.T, Y[:, 1::2], Y[None, start, :]
    X[0, 0:1] += 1
    x += 1
    flat[::7] = 0
    turned[2, :] *= 3
    turned[4, 5] = 9
    odd += x[:, ::2]
    Y[2:5, 4:12][1:, 7:0:-3] *= 2
    row -= x[1]
    Y[::-1, :] += x + turned.T + flat.reshape(6, 20).sum(axis=0, keepdims=True)


def indices_in_place(T, X, Y, n):
    rows = T.arange(3)
    alias, before = rows, rows + 0
    rows += 2
    if n > 1:
        rows[0] = 5
    whole: T.int32 = X * 2.0
    Y[alias, :] = whole[before, :]


BODIES = [arithmetic, comparisons, integers, reductions, positions, overlapping, moments, loops, gathers, scatters]
BODIES += [subscripts, choices, products, stores, identities, views, indices_in_place]


def program(body, threads=64, dtype="float32"):
    macro = T.macro(body)

    @T.prim_func
    def main(X: T.Tensor(SHAPE, dtype), Y: T.Tensor(SHAPE, "float32"), n: T.int32):
        with T.Kernel(1, threads=threads):
            macro(T, X, Y, n)

    return main


def check(body, machine):
    x, y = ints(SHAPE, "float32"), ints(SHAPE, "float32", seed=1)
    _, got, _ = machine.run(program(body), x.copy(), y.copy(), 3)
    body(NUMPY, plain(x), plain(y), 3)
    np.testing.assert_allclose(got, y, 1e-5, 1e-5)


@pytest.mark.parametrize("body", BODIES)
def test_it_means_what_it_means_in_numpy(body, machine):
    check(body, machine)


@pytest.mark.parametrize("body", [arithmetic, reductions, loops])
def test_ascend_runs_it(body, pto):
    check(body, Machine("ascend-sim:a2"))


def test_extremes_ignore_nan_and_ties_go_to_the_first(machine):
    def body(T, X, Y, n):
        Y[:, 0], Y[:, 1], Y[:, 2] = X.max(1), X.argmax(1), X.argmin(1)

    x = ints(SHAPE, "float32")
    x[0, :3], x[1, 7], x[2, :], x[3, 1:] = np.nan, np.inf, -np.inf, np.nan
    _, got, _ = machine.run(program(body), x, np.zeros_like(x), 0)
    same(got[:, :3], np.stack([np.nanmax(x, 1), np.nanargmax(x, 1), np.nanargmin(x, 1)], 1))


@pytest.mark.parametrize(("dtype", "summed"), [("bfloat16", "bfloat16"), ("int8", "int32"), ("float8_e5m2", "float32")])
def test_narrow_elements_are_summed_in_32_bits(dtype, summed, machine):
    def body(T, X, Y, n):
        assert X.sum(1).dtype == summed and X.max(1).dtype == dtype
        Y[:, 0] = X.sum(1)

    x = np.ones(SHAPE, "float32")
    x[:, 0], x[:, 1] = 96, 96 if dtype == "int8" else 160
    _, got, _ = machine.run(program(body, dtype=dtype), x.astype(ints((), dtype).dtype), np.zeros_like(x), 0)
    same(got[:, 0], x.sum(1))


def test_slices_and_gathers_are_masked_by_their_tensor(machine):
    def body(T, X, Y, n):
        Y[3:9, :] = X[n - 5 : n + 1, :] + X[T.arange(6) * 2 - 1, :] + 1
        Y[0:n, :] = (X + 1)[0:3, :]

    x = ints(SHAPE, "float32")
    _, got, _ = machine.run(program(body), x, np.zeros_like(x), 2)
    same(got, np.stack([x[0] + 1, x[1] + 1, 0 * x[0], 1 + 0 * x[0], x[1] + 1, x[3] + 1]))


@pytest.mark.parametrize("n", [0, 2, 6])
def test_a_slice_of_run_time_length_is_broadcast_to_and_updated(n, machine):
    def body(T, X, Y, n):
        Y[0:n, 0:8] = X[0, 0:8] * 2
        Y[0:n, 8:12] = X.sum(1, keepdim=True)
        Y[0:n, 0:n] += 3
        Y[0:n, :] -= +X

    x = ints(SHAPE, "float32")
    _, got, _ = machine.run(program(body), x, want := np.zeros_like(x), n)
    want = np.zeros_like(want)
    want[:n, :8], want[:n, 8:12] = x[0, :8] * 2, x.sum(1, keepdims=True)[:n]
    want[:n, :n] += 3
    want[:n] -= x[:n]
    same(got, want)


def test_copies_and_atomics_scatter_and_broadcast(machine):
    def body(T, X, Y, n):
        rows = T.arange(6) // n
        T.copy(X[0:2, :], Y[T.arange(2) + 4, :])
        T.fill(Y[2, ::2], 7)
        T.atomic_add(Y[rows, :], X)
        T.atomic_add(Y[:, 0:4], X.max(1, keepdim=True))
        whole: T.int32 = X[3, :] / 2
        T.atomic_add(Y[3, :], whole)

    x = ints(SHAPE, "float32")
    _, got, _ = machine.run(program(body), x, np.zeros_like(x), 3)
    want = np.zeros_like(x)
    want[4:], want[2, ::2], want[3] = x[:2], 7, np.trunc(x[3] / 2)
    np.add.at(want, np.arange(6) // 3, x)
    want[:, :4] += x.max(1, keepdims=True)
    same(got, want)


def test_tile_operations_write_through_views_and_containers(machine):
    def body(T, X, Y, n):
        x, held, order = X * 2, (X + 1, X * 1), T.arange(20) * 7 % 20
        T.sort(x[:, ::2])
        T.cumsum(x.T, dim=1)
        T.sort(order, descending=True)
        for _ in range(n):
            T.cumsum(held[0], dim=0)
        T.reduce_max(X * 1, held[1].T[0], dim=1)
        Y[:] = x + order + held[0] + held[1]

    x = ints(SHAPE, "float32")
    _, got, _ = machine.run(program(body), x, np.zeros_like(x), 2)
    doubled, peaks = x * 2, x.copy()
    doubled[:, ::2], peaks[:, 0] = np.sort(doubled[:, ::2]), x.max(1)
    same(got, doubled.cumsum(0) + np.arange(20)[::-1] + (x + 1).cumsum(0).cumsum(0) + peaks)


def test_it_mixes_with_loops_and_tile_operations(machine):
    def body(T, X, Y, n):
        shared, peak, ramp = T.alloc_shared(SHAPE, "float32"), T.alloc_fragment(6, "float32"), T.arange(20) * n
        T.copy(X, shared)
        doubled = shared * 2
        T.reduce_max(doubled - 1, peak, dim=1)
        for i, j in T.Parallel(*SHAPE):
            doubled[i, j] += peak[i] + ramp[j]
        T.atomic_add(Y, doubled * 2)

    x = ints(SHAPE, "float32")
    _, got, _ = machine.run(program(body), x, np.ones_like(x), 3)
    same(got, 1 + 2 * (2 * x + 2 * x.max(1, keepdims=True) - 1 + np.arange(20) * 3))


def test_buffers_still_compare_by_identity_as_a_condition():
    def body(T, X, Y, n):
        is_same = X == X
        assert is_same and X != Y and Y in [X, Y] and X not in [None, "X"]
        Y[0, 0] = 1

    assert len(program(body).launches[0].body) == 1


def carried(T, X, Y, n):
    total = T.zeros(20)
    for k in range(n):
        total = total + X[k, :]


def advanced(T, X, Y, n):
    rows = T.arange(2)
    for _ in range(n):
        Y[rows, :] = 1
        rows += 2


def in_parallel(T, X, Y, n):
    for i in T.Parallel(6):
        Y[i, :] = X[i, :] * 2


def of_a_thread(T, X, Y, n):
    t = T.get_thread_binding()
    Y[0, t * 4 : t * 4 + 4] = X[0, t * 4 : t * 4 + 4] * 2


def after_its_loop(T, X, Y, n):
    for k in range(n):
        rows = T.arange(6) + k
    Y[:] = rows[:, None]


MISTAKES = [
    (lambda T, X, Y, n: X + X[:, 0], r"shapes \(6, 20\) and \(6,\) do not broadcast"),
    (lambda T, X, Y, n: X @ X, r"shape \(6, 20\) by one of shape \(6, 20\)"),
    (lambda T, X, Y, n: X @ X.T.astype("int8"), "cannot multiply float32 by int8"),
    (lambda T, X, Y, n: Y.__setitem__((0, slice(None)), X * 2), r"shape \(6, 20\) to one of shape \(20,\)"),
    (lambda T, X, Y, n: X.sum(2), r"`dim` is 2, but the tile has shape \(6, 20\)"),
    (lambda T, X, Y, n: X[0:n, :] * 2, "known when the kernel is compiled"),
    (lambda T, X, Y, n: T.arange(n), "known when the kernel is compiled"),
    (lambda T, X, Y, n: X[X[:, 0] * 2, :], "indices holds integers"),
    (lambda T, X, Y, n: X[T.arange(3), T.arange(4)], r"indices of shapes \(3,\) and \(4,\)"),
    (lambda T, X, Y, n: (X * 2)[6, :], "reaches 6 on axis 0"),
    (lambda T, X, Y, n: X.reshape(7, -1), r"cannot reshape a tile of shape \(6, 20\)"),
    (lambda T, X, Y, n: max(X * 2, X), "is not a condition"),
    (lambda T, X, Y, n: T.reduce_max(X * 2, Y[T.arange(6), 0]), "would write to a computed tile"),
    (lambda T, X, Y, n: T.copy(X.sum(1, keepdim=True), Y), "assign it to the slice, which broadcasts"),
    (lambda T, X, Y, n: Y[4:6, 0:5][:, 0:10:2], "may leave a slice of `Y` on axis 1"),
    (lambda T, X, Y, n: Y[0, 0:n][0:12:2], "may leave a slice of `Y` on axis 0"),
    (lambda T, X, Y, n: Y[0, 3:8][-9::2], "may leave a slice of `Y` on axis 0"),
    (lambda T, X, Y, n: Y[0:2, :][2, None, :], "may leave a slice of `Y` on axis 0"),
    (lambda T, X, Y, n: T.atomic_exchange(Y[:, ::2], 1), "a buffer or a plain slice"),
    (advanced, "has already used the tile's first value"),
    (lambda T, X, Y, n: T.alloc_local(4, "float32") * 2, "each thread's own"),
    (lambda T, X, Y, n: (T.arange(1 << 12)[:, None] * T.arange(1 << 12)).sum(), "holds at most"),
    (carried, r"write `total\[:\] = ...`"),
    (in_parallel, "not inside T.Parallel"),
    (of_a_thread, "on which they may differ"),
    (after_its_loop, "loop that has ended"),
]


@pytest.mark.parametrize(("body", "message"), MISTAKES, ids=[message[:20] for _, message in MISTAKES])
def test_a_mistake_is_refused_with_its_line(body, message):
    with pytest.raises(tilecore.TileError, match=message) as caught:
        program(body if body.__name__ != "<lambda>" else lambda_caller(body))
    assert caught.value.loc.file == __file__


def lambda_caller(function):
    def body(T, X, Y, n):
        function(T, X, Y, n)

    return body


BENCHMARKS = {
    "matmul": (200, 136, 160, "float16", "float32", True, (128, 128, 64), 2, 256),
    "attention": (1, 2, 256, 64, "float16", True, (128, 64), 2, 256),
    "rms_norm": (5, 384, "float16", 2, 128),
    "softmax": (5, 384, "float16", 2, 128),
}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_the_benchmarks_give_what_their_explicit_versions_give(name, machine):
    explicit, short = (getattr(module, name)(T, *BENCHMARKS[name]) for module in (programs, tile_programs))
    args = [normal(param.dims, "float16", seed) for seed, param in enumerate(short.params[:-1])]
    want = Machine("interp").run(explicit, *args, out_idx=-1)
    np.testing.assert_allclose(machine.run(short, *args, out_idx=-1), want, 5e-3, 5e-3)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("matmul", (4096, 4096, 4096, "float16", "float16", False, (128, 256, 64), 4, 256)),
        ("attention", (4, 16, 4096, 128, "bfloat16", True, (128, 128), 2, 256)),
    ],
)
def test_it_gets_the_schedule_of_the_explicit_version(name, arguments):
    def decisions(module):
        lowered = tilecore.lower(getattr(module, name)(T, *arguments), "cuda:sm_90a", until="plan-schedule")
        kept = ("stages", "ping_pong", "queued")
        found = [each for each in lowered.launches[0].schedule.decisions if "Raster" not in type(each).__name__]
        return [(type(each), *(getattr(each, field, None) for field in kept)) for each in found]

    assert decisions(tile_programs) == decisions(programs)


def test_a_whole_expression_is_one_loop_and_no_backend_learns_of_it():
    def body(T, X, Y, n):
        Y[:] = T.exp(X - X[0, :]) * T.arange(20) + n

    assert [type(stmt) for stmt in visit.walk(program(body).launches[0].body)] == [ir.Parallel, ir.Store]
    x = normal((5, 384), "float32")
    got = Machine("cpu").run(tile_programs.softmax(T, 5, 384, "float32", 2, 128), x, out_idx=1)
    np.testing.assert_allclose(got, softmax(x), 1e-5)
