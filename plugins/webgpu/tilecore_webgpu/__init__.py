"""The target "webgpu". `to_device` makes an `Array`, which stays on the GPU between calls."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilecore_webgpu.runtime.arrays import Array, to_device

__all__ = ["Array", "to_device"]


def __getattr__(name: str) -> Any:
    """Every process that uses tilecore imports this package, so NumPy and wgpu wait until they are needed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("tilecore_webgpu.runtime.arrays"), name)
