"""check-overruns: a write that is sure to leave its on-chip buffer gets a warning, and no other does."""

import inspect

import pytest
from pass_kit import small

import tilecore
import tilecore.language as T
from tilecore.errors import KernelWarning


def program(write):
    write = T.macro(write)

    def body(X, Y, n, t):
        tile = T.alloc_shared((16, 32), "int32")
        T.clear(tile)
        write(X, tile, n, t)
        for i, j in T.Parallel(16, 32):
            Y[i * 32 + j] = tile[i, j]

    return small(body, threads=32, blocks=2, length=512)


def swapped_extents(X, tile, n, t):
    for i, j in T.Parallel(32, 16):
        tile[i, j] = X[i]


def the_tensors_index(X, tile, n, t):
    for j in T.Parallel(32):
        tile[0, T.get_block_binding() * 32 + j] = X[j]


def a_neighbour_before(X, tile, n, t):
    before = t - 1
    tile[0, before] = X[t]


def a_slice_too_far(X, tile, n, t):
    for k in T.serial(3):
        T.copy(X[0:16], tile[0, k * 16 : k * 16 + 16])


def an_atomic(X, tile, n, t):
    for _ in T.serial(n):
        T.atomic_add(tile[t, 0], X[t])


@pytest.mark.parametrize(
    ("write", "place"),
    [
        (swapped_extents, "31 on axis 0"),
        (the_tensors_index, "63 on axis 1"),
        (a_neighbour_before, "-1 on axis 1"),
        (a_slice_too_far, "47 on axis 1"),
        (an_atomic, "31 on axis 0"),
    ],
)
@pytest.mark.parametrize("target", ["cpu", "cuda-sim:sm_80"])
def test_an_overrun_is_warned_of_at_its_line(write, place, target):
    with pytest.warns(KernelWarning, match=f"index {place} of `tile`") as caught:
        tilecore.compile(program(write), target=target)
    (warning,) = (each for each in caught if "this writes" in str(each.message))
    lines, first = inspect.getsourcelines(write)
    assert warning.filename == __file__ and first < warning.lineno < first + len(lines)


def guarded(X, tile, n, t):
    if t < 16:
        tile[t, 0] = X[t]


def left_early(X, tile, n, t):
    for k in T.serial(64):
        if k >= n:
            break
        tile[k, t] = X[t]


def counted_at_run_time(X, tile, n, t):
    for k in T.serial(n):
        tile[k, t] = X[t]


def reversed_to_the_edges(X, tile, n, t):
    for i, j in T.Parallel(16, 32):
        tile[15 - i, 31 - j] = X[i]


def past_a_tensor(X, tile, n, t):
    X[t + 500] = 1


@pytest.mark.parametrize("write", [guarded, left_early, counted_at_run_time, reversed_to_the_edges, past_a_tensor])
def test_a_write_that_may_stay_inside_is_left_alone(write):
    notes = tilecore.lower(program(write), "cpu", until="check-overruns").notes
    assert not [note for note in notes if note.is_warning]
