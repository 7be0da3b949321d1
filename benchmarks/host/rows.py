"""Each row: a program, its inputs, and torch's way to the same result. It is made only when it is asked for."""

from functools import partial

import torch
import torch.nn.functional as F

import tilecore.language as T
from host import programs

N, K = 3072, 576


def linear(rows, transposed=True):
    x, w = torch.randn(rows, K), torch.randn(N, K) if transposed else torch.randn(K, N)
    program = programs.linear(T.dynamic("M"), N, K, transposed=transposed)
    return program, (x, w), partial(F.linear if transposed else torch.mm, x, w)


def matmul(m, n, k, dtype="float32"):
    """Narrow types are raced against float32, which torch does fastest on most processors."""
    a, b = (torch.randint(-8, 8, shape).float() for shape in ((m, k), (k, n)))
    program = programs.linear(m, n, k, dtype, "int32" if dtype == "int8" else "float32", transposed=False)
    return program, (a.to(getattr(torch, dtype)), b.to(getattr(torch, dtype))), partial(torch.mm, a, b)


def gemv(weights, depth=None):
    w, x = torch.randint(-8, 8, (N, K)), torch.randn(K)
    dtype, packing, _ = programs.WEIGHTS[weights]
    if weights == "int4" or packing > 1:
        codes = w & 15 if weights == "int4" else w + 8
        stored = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
        stored = stored.view(torch.int32) if weights == "words" else stored
    else:
        stored = w.to(getattr(torch, dtype))
    return programs.gemv(N, K, weights, depth=depth), (stored, x), partial(torch.mv, w.float(), x)


def gemv_of(program, dtype, *args, size=(N, K), **options):
    w, x = torch.randint(-8, 8, size), torch.randint(-8, 8, size[1:])
    return program(*size, *args, **options), (w.to(dtype), x.to(dtype)), partial(torch.mv, w.float(), x.float())


def gelu(exact, **options):
    x = torch.randn(1024, 4096)
    formula = partial(F.gelu, x, approximate="none" if exact else "tanh")
    return programs.tiled_gelu(*x.shape, exact, **options), (x,), formula


_INT8 = {"total_dtype": "int32", "run": 16, "size": (2048, 2048)}

ROWS = {
    **{f"linear, {rows} rows": partial(linear, rows) for rows in (1, 2, 5, 16, 32, 64, 128, 129, 512)},
    **{f"linear by K x N, {rows} rows": partial(linear, rows, False) for rows in (1, 5, 129)},
    **{f"gemv, {weights}": partial(gemv, weights) for weights in programs.WEIGHTS},
    **{f"gemv in steps, {weights}": partial(gemv, weights, 64) for weights in ("float32", "int8", "int4")},
    "gemv, int8 by int8": partial(gemv_of, programs.integer_gemv, torch.int8, False),
    "gemv, dp4a": partial(gemv_of, programs.integer_gemv, torch.int8, True),
    "gemv by threads": partial(gemv_of, programs.gemv_by_threads, torch.float32),
    "gemv by warps": partial(gemv_of, programs.gemv_by_warps, torch.float32),
    "gemv by threads, 4096": partial(gemv_of, programs.gemv_by_threads, torch.float32, size=(4096, 4096)),
    "gemv by warps, 4096": partial(gemv_of, programs.gemv_by_warps, torch.float32, team=32, size=(4096, 4096)),
    "gemv by warps, 4096, runs of 8": partial(
        gemv_of, programs.gemv_by_warps, torch.float32, run=8, team=32, size=(4096, 4096)
    ),
    "gemv by warps, 4096, float16": partial(
        gemv_of, programs.gemv_by_warps, torch.float16, "float16", run=8, team=32, size=(4096, 4096)
    ),
    "gemv by warps, singly": partial(gemv_of, programs.gemv_by_warps, torch.float32, run=1, team=32),
    "gemv by warps, int8": partial(gemv_of, programs.gemv_by_warps, torch.int8, "int8", **_INT8),
    "gemv by warps, dp4a": partial(gemv_of, programs.gemv_by_warps, torch.int8, "int8", dp4a=True, **_INT8),
    "tiled gelu, erf": partial(gelu, True),
    "tiled gelu, tanh": partial(gelu, False),
    "tiled gelu, erf, 128 x 32": partial(gelu, True, tile=(128, 32)),
    "ragged matmul 1000 x 1000 x 1000": partial(matmul, 1000, 1000, 1000),
    "ragged matmul 777 x 1030 x 525": partial(matmul, 777, 1030, 525),
    **{f"matmul 1024, {dtype}": partial(matmul, 1024, 1024, 1024, dtype) for dtype in ("float32", "bfloat16", "int8")},
}
