"""The few things that checking does with an array, whichever library it is from."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__")


def copy_of(value: Any) -> Any:
    return value.detach().clone() if is_torch(value) else value.copy() if is_array(value) else value


@contextlib.contextmanager
def restoring(values: Sequence[Any]) -> Iterator[None]:
    """Afterwards, the arrays hold what they held before."""
    saved = [copy_of(value) for value in values]
    try:
        yield
    finally:
        for value, before in zip(values, saved, strict=True):
            (value.detach() if is_torch(value) else value)[...] = before


def as_list(result: Any) -> list[Any]:
    """A function's results: none, one, or several."""
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


def widened(value: Any) -> Any:
    """An array in a type that arithmetic is defined on. A torch tensor stays one, on its device."""
    if not is_torch(value):
        array = value.get() if type(value).__module__.startswith("cupy") else np.asarray(value)
        return array.astype(np.float32 if array.itemsize <= 2 else np.float64)
    if str(value.dtype).endswith("_x2"):
        value = value.view(sys.modules["torch"].uint8)
    return value.detach().float() if value.element_size() <= 2 else value.detach().double()


def on_host(value: Any) -> NDArray[Any]:
    """A `widened` array in NumPy."""
    return np.asarray(value.cpu() if is_torch(value) else value)


def mismatch(got: Any, expected: Any, atol: float, rtol: float, max_mismatched_ratio: float) -> str | None:
    """What is wrong with a result, or None if it is close enough. NaN matches only NaN."""
    if tuple(np.shape(got)) != tuple(np.shape(expected)):
        return f"its shape is {tuple(np.shape(got))}, and the reference's is {tuple(np.shape(expected))}"
    a, b = widened(got), widened(expected)
    if is_torch(a) and is_torch(b):
        b = b.to(a.device, a.dtype)
        wrong = ~a.isclose(b, rtol=rtol, atol=atol, equal_nan=True)
    else:
        a, b = on_host(a), on_host(b)
        wrong = ~np.isclose(a, b, rtol=rtol, atol=atol, equal_nan=True)
    count, total = int(wrong.sum()), int(np.prod(a.shape))
    if count <= total * max_mismatched_ratio:
        return None
    first = tuple(map(int, np.unravel_index(on_host(wrong).argmax(), tuple(a.shape))))
    example = f"at {first} it has {float(a[first]):.6g}, and the reference {float(b[first]):.6g}"
    return f"{count} of {total} elements differ by more than atol={atol} and rtol={rtol}; {example}"
