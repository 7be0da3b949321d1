"""Running a program on whichever target a test is given, with NumPy arrays in and out."""

import runpy
import types
from pathlib import Path

import attrs
import numpy as np

import tilecore
from tilecore.ir.semantics import numpy_dtype

programs, tile_programs = (
    types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / f"{name}.py")))
    for name in ("programs", "tile_programs")
)


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def notes(kernel, source):
    """What one pass said about a kernel."""
    return "\n".join(note.message for note in kernel.report.notes if note.source == source)


def ints(shape, dtype, low=-4, high=5, seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng(seed).integers(low, high, shape).astype(numpy_dtype(dtype))


def same(got, want):
    assert got.shape == np.shape(want)
    np.testing.assert_array_equal(got, want)


@attrs.frozen
class Machine:
    target: str

    @property
    def is_gpu(self):
        return self.target.partition(":")[0] == "cuda"

    def build(self, func, out_idx=None, **options):
        return tilecore.compile(func, out_idx, self.target, **options)

    def put(self, value):
        if not (self.is_gpu and isinstance(value, np.ndarray)):
            return value
        import torch

        raw = torch.from_numpy(value.view(f"i{value.itemsize}"))
        return raw.cuda().view(getattr(torch, value.dtype.name))

    def get(self, value):
        if not hasattr(value, "cpu"):
            return value
        import torch

        raw = value.view(getattr(torch, f"int{8 * value.element_size()}"))
        return raw.cpu().numpy().view(numpy_dtype(str(value.dtype).removeprefix("torch.")))

    def call(self, kernel, *args):
        """The kernel's outputs or, if it has none, its arguments as it left them."""
        args = [self.put(arg) for arg in args]
        result = kernel(*args)
        result = args if result is None else result
        return [self.get(item) for item in result] if isinstance(result, list | tuple) else self.get(result)

    def run(self, func, *args, out_idx=None, **options):
        return self.call(self.build(func, out_idx, **options), *args)
