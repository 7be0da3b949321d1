"""Weights, as the kernels take them."""

from typing import NamedTuple

import torch

FORMATS = ("float32", "bfloat16", "int8", "int4")
GROUP = 32  # four-bit weights that share a scale


class Matrix(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor | None
    stored: str

    @property
    def nbytes(self):
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)


def stored_as(stored, weight):
    """A matrix in one of the `FORMATS`. Integers are rounded to nearest, with a scale for each row or group."""
    if stored in ("float32", "bfloat16"):
        return Matrix(weight.to(getattr(torch, stored)).contiguous(), None, stored)
    rows, width = weight.shape
    if stored == "int4" and width % GROUP:
        raise ValueError(f"int4 needs rows of a multiple of {GROUP} weights, and this model has rows of {width}")
    groups, most = weight.float().view(rows, -1, GROUP if stored == "int4" else width), 7 if stored == "int4" else 127
    # The weight of the greatest magnitude gets the one code that has no opposite.
    scales = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / (-most - 1)
    codes = (groups / scales).nan_to_num().round().clamp(max=most).to(torch.int8).view(rows, width)
    if stored == "int4":
        codes = (codes[:, ::2] & 15 | codes[:, 1::2] << 4).view(torch.uint8)
    return Matrix(codes, scales.view(rows, -1), stored)
