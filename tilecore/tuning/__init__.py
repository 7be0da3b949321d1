"""Choosing among configurations of a kernel: compile them in parallel, check each, time it, and remember."""

from tilecore.tuning.builder import AutoTuner
from tilecore.tuning.decorator import autotune, set_autotune_inputs
from tilecore.tuning.records import Trial

__all__ = ["AutoTuner", "Trial", "autotune", "set_autotune_inputs"]
