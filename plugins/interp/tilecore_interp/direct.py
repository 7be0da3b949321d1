"""Running a kernel's IR directly, as a test of a pass does before and after it."""

from __future__ import annotations

from typing import Any

import tilecore
from tilecore import ir
from tilecore_interp.backend import CHECKS, KIND


def run_kernel(kernel: ir.Kernel, *args: Any, checks: bool = True) -> Any:
    """Call a Tile or Scheduled kernel as a compiled one is called. A Scheduled kernel goes through no pass."""
    pipeline = None if kernel.level is ir.Level.TILE else tilecore.Pipeline(())
    return tilecore.compile(kernel, target=KIND, pass_configs={CHECKS.key: checks}, pipeline=pipeline)(*args)
