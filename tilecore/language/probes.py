"""Probes, which turn a Python object into a value that changes when it does, and the comparison of such values."""

from __future__ import annotations

import ctypes
import gc
import numbers
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

_SMALL_TENSOR = 4096  # bytes of torch's that are compared, beside its count of writes


def same(a: Any, b: Any) -> bool:
    """Whether two values trace alike. Unlike `==`, it tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, float):
        return a.hex() == float.hex(b)
    if isinstance(a, frozenset):
        return same(tuple(a), tuple(b))
    if is_array(a):
        return False
    if is_known_by_its_text(a):
        return repr(a) == repr(b)
    verdict = a == b
    return type(verdict).__name__ == "bool" and bool(verdict)  # NumPy's bool has the same name


def is_known_by_its_text(value: Any) -> bool:
    """Whether a value may equal another of its type and yet differ, as NumPy's two zeros and two empty ranges do."""
    return not isinstance(value, int) and (isinstance(value, numbers.Number | range) or _is_numpy_scalar(value))


def _is_numpy_scalar(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__")


def items_of(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, Mapping) else tuple(container)


def form_of(tensor: Any) -> tuple[Any, ...]:
    steps = tensor.stride() if hasattr(tensor, "stride") else getattr(tensor, "strides", None)
    return tuple(tensor.shape), tensor.dtype, tensor.device, steps


def elements_of(tensor: Any) -> Any:
    """An array's bytes. For torch, a small tensor's bytes, and its count of writes, which misses `.data`'s."""
    if hasattr(tensor, "tobytes"):
        return tensor.tobytes()
    address, storage = tensor.data_ptr(), tensor.untyped_storage()
    is_read = address and storage.nbytes() <= _SMALL_TENSOR and storage.device.type == "cpu"
    contents = ctypes.string_at(storage.data_ptr(), storage.nbytes()) if is_read else None
    return address, 0 if tensor.is_inference() else tensor._version, contents


def progress_of(iterator: Any) -> tuple[Any, ...]:
    """A value that changes when an iterator is advanced."""
    frame = getattr(iterator, "gi_frame", None)
    parts = [*gc.get_referents(iterator), *(frame.f_locals.values() if frame else ())]
    parts = [item for part in parts for item in (part if type(part) is tuple else (part,))]
    inner = (progress_of(part) if isinstance(part, Iterator) else part for part in parts if not isinstance(part, dict))
    return repr(iterator), operator.length_hint(iterator), frame and frame.f_lasti, *inner
