"""expand-operations: only loops and copies of constant shape, and GEMMs, are left for layout inference."""

import math

import pytest
from pass_kit import after, kinds, small

import tilecore.language as T
from tilecore import ir
from tilecore.ir import build


def expanded(body, *ns, **options):
    return after("expand-operations", small(body, **options)).interpreted(*ns).simulated(*ns)


@pytest.mark.parametrize("reduce", [T.reduce_sum, T.reduce_absmax], ids=lambda reduce: reduce.__name__)
@pytest.mark.parametrize("clear", [False, True])
def test_a_reduction_is_a_loop_of_updates(reduce, clear):
    def body(X, Y, n, t):
        x, total = T.alloc_fragment((4, 16), "int32"), T.alloc_fragment((4,), "int32")
        for i, j in T.Parallel(4, 16):
            x[i, j] = -X[16 * i + j] * (i + 1)
        T.fill(total, 7)
        reduce(x, total, dim=1, clear=clear)
        T.copy(total, Y[0:4])

    result = expanded(body)
    assert not result.find(ir.Reduce) and len(result.find(ir.Atomic)) == 1


@pytest.mark.parametrize(("shape", "shuffles"), [((1, 64), True), ((16, 4), False)])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_line_is_scanned_by_a_warp_and_a_short_one_by_a_thread(shape, shuffles, reverse):
    def body(X, Y, n, t):
        x = T.alloc_shared(shape, "int32")
        T.copy(T.view(X, shape), x)
        T.cumsum(x, dim=1, reverse=reverse)
        T.copy(x, T.view(Y, shape))

    result = expanded(body)
    assert not result.find(ir.Scan) and bool(result.find(ir.Shuffle)) == shuffles


@pytest.mark.parametrize(("shape", "barriers"), [((1, 1000), 1), ((2, 256), 1), ((8, 96), 0), ((3, 2, 40), 1)])
@pytest.mark.parametrize(("scan", "reverse"), [("cumsum", False), ("cumsum", True), ("cummax", True)])
def test_a_fragment_is_scanned_in_registers_and_only_the_totals_of_warps_are_shared(shape, barriers, scan, reverse):
    def body(X, Y, n, t):
        x = T.alloc_fragment(shape, "int32")
        T.copy(T.view(X, shape), x)
        getattr(T, scan)(x, dim=-1, reverse=reverse)
        T.copy(x, T.view(Y, shape))

    result = after("expand-operations", small(body, 128, length=math.prod(shape))).simulated()
    shared = [alloc.buffer.name for alloc in result.find(ir.Alloc) if alloc.buffer.scope is ir.Scope.SHARED]
    assert shared == ["warp_totals"] * barriers and len(result.find(ir.Sync)) == barriers


@pytest.mark.parametrize(("start", "copies"), [(31, 2), (32, 1)])
def test_a_copy_that_may_overlap_itself_takes_two_steps(start, copies):
    def body(X, Y, n, t):
        T.copy(X[0:32], X[start : start + 32])

    assert len(expanded(body).find(ir.Copy)) == copies


@pytest.mark.parametrize("threads", [32, 64])
def test_a_scan_by_a_function_uses_shared_memory_only_between_warps(threads):
    def body(X, Y, n, t):
        x = T.alloc_fragment((64,), "int32")
        T.copy(X[0:64], x)
        T.scan(x, lambda a, b: b if b > 0 else a)
        T.copy(x, Y[0:64])

    result = expanded(body, threads=threads)
    shared = [alloc.buffer for alloc in result.find(ir.Alloc) if alloc.buffer.scope is ir.Scope.SHARED]
    assert result.find(ir.Shuffle) and [math.prod(buffer.dims) for buffer in shared] == ([2] if threads > 32 else [])


def test_the_first_few_of_a_long_line_come_from_two_short_searches():
    def body(X, Y, n, t):
        x, best = T.alloc_shared((1024,), "int32"), T.alloc_shared((4,), "int32")
        for i in T.Parallel(1024):
            x[i] = X[i % 64] * (i % 37)
        T.topk(x, best)
        T.copy(best, Y[0:4])

    result = expanded(body)
    staged = [alloc.buffer.dims for alloc in result.find(ir.Alloc) if alloc.buffer.name.endswith("unsorted")]
    assert result.find(ir.Shuffle) and staged == [(64,), (64,)]


def test_a_loop_of_bounded_length_is_padded():
    def body(X, Y, n, t):
        for i in T.Parallel(T.min(n, 40)):
            Y[i] = X[i] + 5

    assert [loop.extents for loop in expanded(body, -1, 3, 50).find(ir.Parallel)] == [(build.const(40),)]


@pytest.mark.parametrize("how", ["always", "under a test", "in a choice", "from a negative start"])
def test_an_on_chip_index_bounds_a_loop_only_if_every_iteration_uses_it(how):
    def body(X, Y, n, t):
        tile = T.alloc_shared((16,), "int32")
        T.copy(X[0:16], tile)
        for i in T.Parallel(T.min(n, 12) if how == "always" else n):
            if how == "always":
                Y[i] = tile[i + 6] + 5
            elif how == "in a choice":
                Y[i] = T.if_then_else(i < 16, tile[i], 9)
            elif how == "from a negative start":
                Y[i] = tile[i + T.min(X[0], 0)] + 5
            else:
                Y[i] = 9
                if i < 16:
                    Y[i] = tile[i]

    result = expanded(body, 40 if how in ("under a test", "in a choice") else 10)
    assert [loop.extents for loop in result.find(ir.Parallel)] == [(build.const(10 if how == "always" else 32),)]


@pytest.mark.parametrize("what", ["a copy", "a fill", "updates", "a copy that adds"])
def test_a_tile_of_any_length_is_dealt_out_to_the_threads(what):
    def body(X, Y, n, t):
        if what == "a copy":
            T.copy(X[0:n], Y[0:n])
        elif what == "a fill":
            T.fill(Y[0:n], 9)
        elif what == "a copy that adds":
            T.atomic_add(Y[0:n], X[0:n])
        else:
            for i in T.Parallel(n):
                T.atomic_add(Y[X[i % 64]], 1)

    (loop,) = expanded(body, 0, 5, 33, 70).find(ir.Parallel)
    assert loop.extents == (build.const(32),) and kinds(loop.body) == ["For"]


def test_a_fragment_whose_bits_are_regrouped_lives_in_shared_memory():
    def body(X, Y, n, t):
        x = T.alloc_fragment((32,), "int32")
        T.copy(X[0:32], x)
        for i in T.Parallel(64):
            Y[i] = T.view(x, (64,), "int16")[i]

    assert [alloc.buffer.scope for alloc in expanded(body).find(ir.Alloc)] == [ir.Scope.SHARED]


def test_so_does_one_whose_address_is_taken():
    def body(X, Y, n, t):
        x = T.alloc_fragment((64,), "int32")
        T.call_extern("handle", "fill", T.address_of(x[0]))
        T.copy(x, Y)

    assert [alloc.buffer.scope for alloc in after("expand-operations", small(body)).find(ir.Alloc)] == [ir.Scope.SHARED]


def test_two_negative_extents_make_no_iterations():
    def body(X, Y, n, t):
        for _i, _j in T.Parallel(n, n):
            T.atomic_add(Y[0], 1)

    assert expanded(body, -3, 3).find(ir.For)


@pytest.mark.parametrize(("threads", "axis", "first"), [(96, 1, 0), (16, 1, 0), (64, 0, 0), (128, 1, 64), (64, 1, 32)])
def test_any_group_of_threads_scans_along_any_axis(threads, axis, first):
    def body(X, Y, n, t):
        x = T.alloc_shared((3, 40), "int32")
        T.copy(T.view(X, (3, 40)), x)
        T.sync_threads()
        if first <= t:
            T.cumsum(x, dim=axis)
        T.sync_threads()
        T.copy(x, T.view(Y, (3, 40)))

    assert not after("expand-operations", small(body, threads, length=120)).simulated().find(ir.Scan)
