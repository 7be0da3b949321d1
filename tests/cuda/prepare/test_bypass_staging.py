"""bypass-staging: a shared tile that only passes data between a tensor and a fragment is left out."""

import pytest
from pass_kit import after

import tilecore.language as T
from tilecore import ir


def doubling(width=512, staged="float32", also=None, stages=0):
    @T.prim_func
    def main(X: T.Tensor((3, width - 8), "float32"), Y: T.Tensor((4, width), "float32")):
        with T.Kernel(1, threads=128):
            s, x = T.alloc_shared((width,), staged), T.alloc_fragment((width,), "float32")
            out = T.alloc_shared((width,), staged)
            for row in T.Pipelined(3, num_stages=stages):
                T.copy(X[row, 0], s)
                T.copy(s, x)
                for i in T.Parallel(width):
                    x[i] = x[i] * 1.001 + (s[width - 1 - i] if also == "read again" else 0)
                T.copy(x, out)
                T.copy(out, Y[row, 0])
            if also == "read after the loop":
                T.copy(out, Y[3, 0])

    return main


def shared(result):
    return {copy.dst.buffer.name for copy in result.find(ir.Copy) if copy.dst.buffer.scope is ir.Scope.SHARED}


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({}, set()),
        ({"also": "read again"}, {"s"}),
        ({"also": "read after the loop"}, {"out"}),
        ({"staged": "float16"}, {"s", "out"}),
        ({"stages": 2}, {"s", "out"}),
    ],
)
def test_only_tiles_that_change_nothing_go(changes, kept):
    assert shared(after("bypass-staging", doubling(**changes)).interpreted().simulated(tolerance=1e-6)) == kept


def test_a_thread_that_is_short_of_registers_keeps_its_tiles():
    assert not after("bypass-staging", doubling(128 * 160), {"tilecore.cuda.disable_widening": True}).changed


def test_the_switch_keeps_them():
    assert not after("bypass-staging", doubling(), {"tilecore.cuda.disable_bypass": True}).changed


def test_a_tile_that_changes_the_layout_stays():
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            out = T.alloc_shared((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, out)
            T.copy(out, C)

    assert not after("bypass-staging", main).changed
