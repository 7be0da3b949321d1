"""Each row's input, its reference, and torch's own operation. torch's indices have 64 bits, and the others' 32."""

import torch
from workload import Workload, normal

from rowwise.rows import K


def exactly(x, results, vendor):
    outputs = [torch.empty(each.shape, dtype=x.dtype if each.is_floating_point() else torch.int32) for each in results]
    return Workload([x], [each.float() for each in results], outputs, vendor, tolerance=1e-12)


def sort(x):
    return exactly(x, x.sort(stable=True), x.sort)


def topk(x):
    return exactly(x, [each[:, :K] for each in x.sort(descending=True, stable=True)], lambda: x.topk(K))


def argmax(x):
    return exactly(x, [x.argmax(1)], lambda: x.argmax(1))


def cumsum(x):
    return Workload([x], [x.cumsum(1)], [torch.empty_like(x)], lambda: x.cumsum(1), tolerance=1e-5)


scan = cumsum


def of(row):
    return globals()[row.function](normal("float32", *row.shape))
