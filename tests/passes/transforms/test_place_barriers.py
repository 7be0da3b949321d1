"""place-barriers: a barrier stands between accesses that different threads may make to one place, and nowhere else."""

import numpy as np
import pytest
from pass_kit import HOPPER, after, kinds, small

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.ir import build, visit


def placed(body, *ns, threads=64):
    """The simulator reports any race that is left."""
    return after("place-barriers", small(body, threads=threads)).simulated(*ns)


def barriers(result):
    return len(result.find(ir.Sync))


@pytest.mark.parametrize("hazard", ["RAW", "WAR", "WAW"])
@pytest.mark.parametrize("place", ["shared", "global", "a view", "a made tensor"])
@pytest.mark.parametrize("is_own", [False, True])
def test_two_accesses_need_a_barrier_unless_each_thread_keeps_to_its_own(hazard, place, is_own):
    def body(X, Y, n, t):
        first = T.alloc_shared((64,), "int32") if place == "shared" else X
        second = T.make_tensor(T.address_of(X[0]), (64,), "int32") if place == "a made tensor" else first
        at = t if is_own else 63 - t
        value = T.alloc_var("int32", init=0)
        if hazard != "WAR" or place == "shared":
            first[t] = t
        if hazard == "WAR":
            value += first[t]
        if hazard == "RAW":
            value += T.view(X, (8, 8))[at // 8, at % 8] if place == "a view" else second[at]
        elif place == "a view":
            T.view(X, (8, 8))[at // 8, at % 8] = 9
        else:
            second[at] = 9
        Y[t] = value

    count = barriers(placed(body))
    assert count >= 1 if place == "a made tensor" else count == (not is_own)


@pytest.mark.parametrize(("second", "count"), [(T.atomic_add, 0), (T.atomic_max, 1)], ids=["alike", "mixed"])
def test_atomic_updates_need_a_barrier_only_if_they_differ_in_kind(second, count):
    def body(X, Y, n, t):
        T.atomic_add(Y[0], X[t])
        second(Y[0], t)

    assert barriers(placed(body)) == count


def test_all_threads_read_a_condition_before_any_changes_it():
    def body(X, Y, n, t):
        if X[0] < 9:
            Y[t] = 9
            if t == 63:
                X[0] = 9

    assert kinds(placed(body).launch.body) == ["Let", "Sync", "If"]


@pytest.mark.parametrize("loop", ["for", "while", "skipping"])
def test_an_iteration_waits_for_the_reads_of_the_one_before(loop):
    def body(X, Y, n, t):
        tile = T.alloc_shared((64,), "int32")

        @T.macro
        def reverse(k):
            tile[t] = X[t] + k
            Y[t] += tile[63 - t]

        if loop == "while":
            k = T.alloc_var("int32", init=0)
            while k < n:
                reverse(k)
                k += 1
        else:
            for k in T.serial(n):
                reverse(k)
                if loop == "skipping":
                    if k == 1:
                        break
                    X[63 - t] += 1
        tile[t] = 0

    assert barriers(placed(body, 0, 3)) >= 3


def test_an_index_that_moves_with_the_loop_meets_another_threads():
    def body(X, Y, n, t):
        for k in T.serial(n):
            Y[t + k] = k + t

    assert barriers(placed(body)) == 1


@pytest.mark.parametrize("around", ["a branch", "a loop"])
def test_a_barrier_that_may_not_be_reached_orders_nothing_after_it(around):
    def body(X, Y, n, t):
        tile, other = T.alloc_shared((64,), "int32"), T.alloc_shared((64,), "int32")

        @T.macro
        def reverse():
            other[t] = t
            X[t] += other[63 - t]

        tile[t] = t
        if around == "a loop":
            for _ in T.serial(n):
                reverse()
        elif n > 0:
            reverse()
        Y[t] = tile[63 - t]

    assert kinds(placed(body, 0, 2).launch.body)[-2:] == ["Sync", "Store"]


def test_a_loops_test_is_read_by_all_before_its_body_changes_it():
    def body(X, Y, n, t):
        while X[0] < 5:
            if t == 63:
                X[0] += 1
            Y[t] += 1

    assert barriers(placed(body)) >= 2


@pytest.mark.parametrize(("partner", "count"), [(1, 0), (32, 1)])
def test_a_warps_own_barrier_orders_only_its_lanes(partner, count):
    def body(X, Y, n, t):
        tile = T.alloc_shared((64,), "int32")
        tile[t] = X[t]
        T.sync_warp()
        Y[t] = tile[t ^ partner]

    assert barriers(placed(body)) == count


@pytest.mark.parametrize(("count", "barrier"), [(32, "sync_warp("), (64, "sync(barrier=15, count=64)")])
def test_a_role_gets_a_barrier_of_its_own(count, barrier):
    def body(X, Y, n, t):
        tile = T.alloc_shared((64,), "int32")
        if t < count:
            for i in T.Parallel(64):
                tile[i] = X[i] + 1
            for i in T.Parallel(64):
                Y[i] = tile[63 - i]

    result = placed(body, threads=128)
    assert barrier in result.text and "sync()" not in result.text


def test_a_role_of_part_of_a_warp_more_is_refused():
    def body(X, Y, n, t):
        if t < 40:
            T.fill(X, 1)
            for i in T.Parallel(64):
                Y[i] = X[63 - i]

    with pytest.raises(tilecore.errors.UnsupportedError, match="threads 0 to 39 need a barrier"):
        placed(body)


def test_a_branch_that_diverges_is_split_around_its_barriers():
    def body(X, Y, n, t):
        if X[t] > 0:
            other = Y[63 - t]
            Y[t] = other + 1
            Y[63 - t] += 5

    result = placed(body)
    assert barriers(result) >= 2 and not visit.find(result.find(ir.If), ir.Sync)


def passing_round(bound):
    def body(X, Y, n, t):
        tile = T.alloc_shared((64,), "int32")
        tile[t] = t
        for k in T.serial(bound(X[t])):
            other = tile[(t + 1) % 64]
            tile[t] = other + k
        Y[t] = tile[t]

    return body


def test_a_loop_whose_count_differs_is_run_by_all_threads_up_to_its_bound():
    result = placed(passing_round(lambda count: T.min(count, 5)))
    (loop,) = result.find(ir.For)
    assert loop.extent is build.const(5) and kinds(loop.body).count("Sync") == 2
    assert not result.notes


def test_a_loop_that_needs_no_barrier_keeps_its_own_count():
    def body(X, Y, n, t):
        for k in T.serial(T.min(X[t], 5)):
            Y[t] += k

    assert not placed(body).changed


def test_a_loop_with_no_bound_gets_a_warning_with_both_lines():
    def body(X, Y, n, t):
        for k in T.serial(X[t]):
            other = Y[63 - t]
            Y[t] = other + k
            T.atomic_add(X[t], other)

    first = body.__code__.co_firstlineno
    for _ in ("compiled", "cached"):
        with pytest.warns(
            tilecore.errors.KernelWarning, match=rf"may read `Y` here .*:{first + 3}\b.*; give"
        ) as caught:
            tilecore.compile(small(body, threads=64), target=HOPPER)
        assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, first + 2)]


@pytest.mark.parametrize("case", ["own elements", "ordered by hand"])
def test_there_is_no_warning_where_the_program_may_well_be_right(case):
    def body(X, Y, n, t):
        for k in T.serial(X[t]):
            if case == "own elements":
                Y[X[k] + t] += 1
            else:
                other = Y[63 - t]
                T.sync_warp()
                Y[t] = other * other

    assert not after("place-barriers", small(body, threads=64)).notes


def test_a_roles_own_barrier_does_not_hold_back_other_threads():
    @T.prim_func
    def main(X: T.Tensor((256,), "int32"), Y: T.Tensor((2, 256), "int32")):
        with T.Kernel(1, threads=128):
            first, second = T.alloc_shared((256,), "int32"), T.alloc_shared((256,), "int32")
            held = T.alloc_fragment((256,), "int32")
            if T.get_thread_binding() < 64:
                T.copy(X, first)
                for i in T.Parallel(256):
                    held[i] = first[255 - i]
                T.copy(held, first)
                T.copy(held, Y[0, :])
            for i in T.Parallel(256):
                second[255 - i] = X[i]
            T.copy(second, Y[1, :])

    assert ir.Sync() in after("place-barriers", main).simulated().launch.body


def test_a_role_does_not_get_a_number_that_the_program_uses():
    def body(X, Y, n, t):
        T.sync_threads(15, 128)
        T.sync_warp()
        if t < 64:
            T.fill(X, 1)
            for i in T.Parallel(64):
                Y[i] = X[63 - i]

    assert "sync(barrier=14, count=64)" in placed(body, threads=128).text


@pytest.mark.parametrize("part", ["half a warp", "half the block"])
def test_a_barrier_for_some_threads_does_not_order_the_others(part):
    def body(X, Y, n, t):
        X[t] = t
        if part == "half a warp":
            T.sync_warp(0xFFFF)
        else:
            T.sync_threads(1, 32)
        Y[t] = X[t ^ (16 if part == "half a warp" else 32)]

    assert ir.Sync() in after("place-barriers", small(body, threads=64)).launch.body


def test_a_barrier_between_two_parts_of_a_role_does_not_order_what_surrounds_them():
    def body(X, Y, n, t):
        tile, other = T.alloc_shared((64,), "int32"), T.alloc_shared((32,), "int32")
        tile[t] = t
        if n > 0:
            if t < 32:
                T.fill(other, 1)
            if t < 32:
                for i in T.Parallel(32):
                    X[i] = other[31 - i]
            Y[t] = tile[63 - t]

    assert ir.Sync() in placed(body).launch.body


def test_a_break_skips_the_barriers_that_follow_it():
    def body(X, Y, n, t):
        tile, other = T.alloc_shared((64,), "int32"), T.alloc_shared((64,), "int32")
        for k in T.serial(4):
            tile[t] = k
            if k == n:
                break
            other[t] = k
            X[t] += other[63 - t]
        Y[t] = tile[63 - t]

    assert kinds(placed(body).launch.body)[-2:] == ["Sync", "Store"]


def test_a_barrier_that_the_second_iteration_displaces_leaves_nothing_unordered():
    """The back edge needs a barrier before `c` is written. Then none follows the read of `a` until one is added."""

    def body(X, Y, n, t):
        a, b, c, d = (T.alloc_shared((64,), "int32") for _ in range(4))
        total = T.alloc_var("int32", init=0)
        for k in T.serial(n):
            a[t] = k
            b[t] = k
            c[t] = k
            total += b[63 - t]
            d[t] = k
            total += c[63 - t]
            total += a[63 - t]
            total += d[63 - t]
            total += c[63 - t]
        Y[t] = total

    assert kinds(placed(body).find(ir.For)[0].body)[0] == "Sync"


@pytest.mark.parametrize("with_roles", [False, True])
def test_a_divergent_branch_is_split_where_no_role_can_still_be_waiting(with_roles):
    def body(X, Y, n, t):
        tile, arrived = T.alloc_shared((64,), "int32"), T.alloc_barrier([64])
        T.copy(X, tile)
        T.barrier_arrive(arrived[0])
        T.barrier_wait(arrived[0], 0)
        if with_roles:
            if t < 32:
                T.sync_threads(3, 64)
            else:
                T.sync_threads(3, 64)
            T.sync_threads()
        if t < 20 * n:
            tile[t] += 1
            seen = tile[(t + 1) % 5]
            tile[t] = seen + t
        T.copy(tile, Y)

    x, y = np.arange(64, dtype="int32"), np.zeros(64, "int32")
    tilecore.compile(small(body, threads=64), target="cuda-sim:sm_90a")(x, y, 3)
    np.testing.assert_array_equal(y, np.where(x < 60, (x + 1) % 5 + 1 + x, x))


@T.macro
def rotate(ring, t):
    following = ring[(t + 1) % 128]
    ring[t % 128] = following


def counted_at_the_role(X, ring, t):
    with T.ws(1):
        for _ in T.serial(X[t // 128]):
            rotate(ring, t)


def counted_before_the_role(X, ring, t):
    count = X[t // 128]
    with T.ws(1):
        for _ in T.serial(count):
            rotate(ring, t)


def counted_down(X, ring, t):
    left = T.alloc_var("int32")
    left = X[t // 128]
    with T.ws(1):
        while left > 0:
            rotate(ring, t)
            left -= 1


def counted_by_each_warp(X, ring, t):
    with T.ws(1):
        for _ in T.serial(X[t // 32]):
            rotate(ring, t)


def rotation(steps):
    macro = T.macro(steps)

    def body(X, Y, n, t):
        ring = T.alloc_shared((128,), "int32")
        T.copy(Y, ring)
        macro(X, ring, t)
        T.copy(ring, Y)

    return small(body, threads=256, length=128)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [counted_at_the_role, counted_before_the_role, counted_down])
def test_a_loop_whose_count_differs_only_between_roles_gets_its_barriers(machine, steps):
    x, y = np.arange(2, 130, dtype="int32"), machine.put(np.arange(128, dtype="int32"))
    machine.build(rotation(steps), [])(machine.put(x), y, 0)
    assert machine.get(y).tolist() == [*range(3, 128), 0, 1, 2]


def test_a_loop_whose_count_differs_within_a_role_gets_a_warning_and_no_barrier():
    kernel = tilecore.lower(rotation(counted_by_each_warp), "cuda:sm_90a", until="place-barriers")
    (role,) = visit.find(kernel.launches[0].body, ir.Threads)
    (loop,) = visit.find(role, ir.For)
    assert not visit.find(loop, ir.Sync)
    assert any(note.is_warning and "no barrier can stand" in note.message for note in kernel.notes)
