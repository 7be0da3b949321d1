"""An index from data that leaves an on-chip buffer is a mistake, but it does no harm to the process."""

import numpy as np
import pytest

import tilecore
import tilecore.language as T


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_local, T.alloc_fragment])
def test_a_stray_load_gives_zero_and_a_stray_store_is_dropped(allocate):
    @T.prim_func
    def main(Places: T.Tensor((2,), "int32"), row: T.int32, Out: T.Tensor((16, 8), "float32")):
        with T.Kernel(1, threads=1):
            line, tile = allocate((16,), "float32"), T.alloc_shared((16, 8), "float32")
            T.fill(line, 1)
            T.fill(tile, 2)
            line[Places[0]] = 5
            T.atomic_add(tile[Places[0], Places[1]], 1.0)
            T.fill(tile[row, :], 7)
            T.copy(tile[row : row + 4, :], Out[0:4, :])
            T.copy(tile[4:16, :], Out[4:16, :])
            Out[15, 7] = line[Places[1]] + line[3]

    kernel, want = tilecore.compile(main, [2], "cpu"), np.full((16, 8), 2, "float32")
    want[:4], want[15, 7] = 0, 1
    for stray in (2**30, -(2**30), 16):
        np.testing.assert_array_equal(kernel(np.full(2, stray, "int32"), stray), want)
