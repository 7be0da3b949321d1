"""The keywords of `autotune`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import attrs

from tilecore.compiled import Param
from tilecore.errors import TileError
from tilecore.plugins import suggest
from tilecore.profiler import TensorSupplyType

#: TileLang's hints on how to share out the work of a search. They cannot change its result.
_HINTS = (
    "benchmark_devices", "benchmark_multi_gpu", "cache_input_tensors", "enable_grouped_compile", "group_compile_size",
    "use_pipeline",
)  # fmt: skip


@attrs.frozen(kw_only=True)
class Settings:
    warmup: float = 25  # milliseconds
    rep: float = 100  # milliseconds
    backend: str = "event"
    timeout: float = 100  # seconds, for a candidate's compile and again for its run
    #: A candidate that starts out this many times slower than the best so far is timed only briefly.
    early_stop_factor: float = 1.25
    early_stop: bool = True

    supply_type: TensorSupplyType = TensorSupplyType.Auto
    supply_prog: Callable[[list[Param]], Sequence[Any]] | None = None

    ref_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[[Any, Any], object] | None = None
    skip_check: bool = False
    atol: float = 0.01
    rtol: float = 0.01
    max_mismatched_ratio: float = 0.01

    executor: Executor | None = None
    quiet: bool = False

    def updated(self, **changes: Any) -> Settings:
        known = attrs.fields_dict(Settings)
        changes = {name: value for name, value in changes.items() if name not in _HINTS}
        for name in changes.keys() - known.keys():
            raise TileError(f"tuning has no setting {name!r}.{suggest(name, known)}")
        settings = attrs.evolve(self, **changes)
        if not settings.timeout > 0:
            raise TileError(f"timeout must be a positive number of seconds, not {settings.timeout!r}")
        return settings
