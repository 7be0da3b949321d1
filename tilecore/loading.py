"""How the driver reaches the tools above it: by name, at first use.

A few of the driver's methods only hand over to a tool, as `kernel.explain()` does. They write `loading.explain`, which
imports `tilecore.explain` at that moment, so the driver compiles and runs kernels with no tool loaded. It is an
attribute, and no function, because `torch.compile` can trace the one and not the other.
"""

from __future__ import annotations

import importlib
import time
from typing import Any

#: When tilecore was imported. A source file changed after that may differ from the code that is running.
IMPORTED_AT = time.time()

_TOOLS = ("explain", "plugins", "profiler", "torch_ops", "unaligned")


def __getattr__(name: str) -> Any:
    if name not in _TOOLS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"tilecore.{name}")
