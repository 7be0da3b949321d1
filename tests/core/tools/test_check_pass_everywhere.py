"""`check_pass` after each pass of each pipeline: it accepts a harmless pass, and catches a wrong one."""

import attrs
import numpy as np
import pytest

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.ir import visit
from tilecore.testing import check_pass


@T.prim_func
def matmul(A: T.Tensor((64, 128), "float16"), B: T.Tensor((128, 64), "float16"), C: T.Tensor((64, 64), "float32")):
    with T.Kernel(1, threads=128):
        a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
        c = T.alloc_fragment((64, 64), "float32")
        T.clear(c)
        for k in T.Pipelined(2, num_stages=2):
            T.copy(A[0, k * 64], a)
            T.copy(B[k * 64, 0], b)
            T.gemm(a, b, c)
        T.copy(c, C)


@T.prim_func
def softmax(X: T.Tensor((8, 64), "float32"), Y: T.Tensor((8, 64), "float32")):
    with T.Kernel(1, threads=64):
        x = T.alloc_fragment((8, 64), "float32")
        peak, total = T.alloc_fragment(8, "float32"), T.alloc_fragment(8, "float32")
        T.copy(X, x)
        T.reduce_max(x, peak, dim=1)
        for i, j in T.Parallel(8, 64):
            x[i, j] = T.exp(x[i, j] - peak[i])
        T.reduce_sum(x, total, dim=1)
        for i, j in T.Parallel(8, 64):
            x[i, j] /= total[i]
        T.copy(x, Y)


def arguments(func):
    random = np.random.default_rng(0)
    return [random.integers(-3, 4, [ir.static(n) for n in p.shape]).astype(str(p.dtype)) for p in func.params]


@attrs.frozen
class Keep:
    name = "keep"

    def __call__(self, kernel, ctx):
        return kernel


@attrs.frozen
class SkipLaunches:
    """Valid at every level, and wrong."""

    name: str = "skip-launches"

    def __call__(self, kernel, ctx):
        return visit.map_launch_bodies(kernel, lambda launch: ())


@pytest.mark.parametrize("func", [matmul, softmax], ids=["matmul", "softmax"])
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a", "cuda:sm_80", "ascend:a2"])
def test_a_pass_is_checked_after_every_other(target, func, request):
    if target.startswith("ascend"):
        request.getfixturevalue("pto")
    previous = None
    for name in tilecore.Pipeline.default(target).names:
        lowered = tilecore.lower(func, target, until=name)
        if lowered != previous:  # a pass that changes nothing leaves nothing new to run
            options = {"target": target, "after": name}
            assert check_pass(Keep(), func, *arguments(func), **options).history == lowered.history
            with pytest.raises(AssertionError, match=r"the pass 'skip-launches' gives a different [CY]"):
                check_pass(SkipLaunches(), func, *arguments(func), **options)
        previous = lowered


def test_a_pass_of_the_pipelines_own_is_compared_with_the_interpreter():
    *_, earlier, last = tilecore.Pipeline.default("cuda:sm_80").passes
    options = {"target": "cuda:sm_80", "after": earlier.name}
    assert check_pass(last, matmul, *arguments(matmul), **options).level is ir.Level.MACHINE
    with pytest.raises(AssertionError, match="gives a different C"):
        check_pass(SkipLaunches(last.name), matmul, *arguments(matmul), **options)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a", "ascend:a2"])
def test_the_rest_of_a_pipeline_takes_a_launch_that_a_pass_has_emptied(target):
    default = tilecore.Pipeline.default(target)
    for name in default.names:
        lowered = tilecore.lower(matmul, pipeline=default.insert_after(name, SkipLaunches()))
        assert not visit.buffers(lowered.launches[0].body) or not visit.effects(lowered.launches[0].body)
