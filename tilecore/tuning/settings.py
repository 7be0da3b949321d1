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
    cache_input_tensors: bool = True  # TileLang's; inputs are always shared where their shapes allow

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
        for name in changes.keys() - known.keys():
            raise TileError(f"tuning has no setting {name!r}.{suggest(name, known)}")
        settings = attrs.evolve(self, **changes)
        if not settings.timeout > 0:
            raise TileError(f"timeout must be a positive number of seconds, not {settings.timeout!r}")
        return settings
