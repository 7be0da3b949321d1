"""Kernels for the tests of torch's tracers. Each function makes a new one, which has yet to warn or get a backward."""

import tilecore
import tilecore.language as T

n = T.dynamic("n")
Vector = T.Tensor((n,), "float32")


def scaler():
    @T.prim_func
    def scale(X: Vector, factor: T.float32, Out: Vector):
        with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
            for i in T.Parallel(32):
                Out[block * 32 + i] = X[block * 32 + i] * factor

    return tilecore.compile(scale, out_idx=2)


def accumulator():
    @T.prim_func
    def accumulate(X: Vector, Total: Vector):
        with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
            for i in T.Parallel(32):
                Total[block * 32 + i] += X[block * 32 + i]

    return tilecore.compile(accumulate)


def affine_function():
    @tilecore.jit
    def affine(X, factor: T.float32, Bias=None, kind=None, block=32):
        rows, width = T.dynamic("rows"), T.const("width")
        X: T.Tensor((rows, width), X.dtype)
        Bias: T.Tensor((width,), X.dtype)
        Out = T.empty((rows, width), kind or X.dtype)
        with T.Kernel(rows, T.ceildiv(width, block), threads=32) as (row, part):
            for j in T.Parallel(block):
                at = part * block + j
                Out[row, at] = X[row, at] * factor + (0 if Bias is None else Bias[at])
        return Out

    return affine


def warm(kernel, *args):
    """Call a kernel until its native launcher is in front."""
    for _ in range(4):
        kernel(*args)
    return kernel
