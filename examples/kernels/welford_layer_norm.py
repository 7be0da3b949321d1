"""Layer normalisation whose mean and variance come from one reduction, by Welford's update.

Unlike a sum of squares, that stays accurate where the mean is far larger than the spread.
"""

import torch
from checking import check, normal

import tilecore.language as T


def merge(a, b):
    """Join two sets of samples, each given by its count, its mean and its sum of squared deviations."""
    count, gap = a[0] + b[0], b[1] - a[1]
    share = b[0] / count
    return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share


def welford_layer_norm(rows, width, height=1, threads=128, epsilon=1e-5):
    @T.prim_func
    def main(
        X: T.Tensor((rows, width), "float32"),
        Scale: T.Tensor((width,), "float32"),
        Shift: T.Tensor((width,), "float32"),
        Y: T.Tensor((rows, width), "float32"),
    ):
        with T.Kernel(T.ceildiv(rows, height), threads=threads) as block:
            ones, x, zeros = (T.alloc_fragment((height, width), "float32") for _ in range(3))
            count, mean, squares = (T.alloc_fragment(height, "float32") for _ in range(3))
            T.copy(X[block * height, 0], x)
            T.fill(ones, 1)
            T.clear(zeros)
            T.reduce((ones, x, zeros), (count, mean, squares), merge)
            for i, j in T.Parallel(height, width):
                scaled = (x[i, j] - mean[i]) * T.rsqrt(squares[i] / width + epsilon)
                Y[block * height + i, j] = scaled * Scale[j] + Shift[j]

    return main


def inputs(rows, width, device):
    x, scale, shift = (normal("float32", *shape, device=device) for shape in ((rows, width), (width,), (width,)))
    return [x + 3000, scale, shift]


def reference(x, scale, shift):
    return [torch.nn.functional.layer_norm(x.double(), x.shape[1:], scale.double(), shift.double()).float()]


def main(target=None):
    check(welford_layer_norm, inputs, reference, (5, 1000), target, height=2)


if __name__ == "__main__":
    main()
