"""The keywords of `autotune`."""

from __future__ import annotations

import os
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


ON_MISS = ("search", "fallback", "error")


def _folder(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TileError(f"records must be the path of a folder, not {path!r}")
    return os.path.abspath(os.path.expanduser(path))


def _policy(name: str, source: str = "on_miss") -> str:
    if name not in ON_MISS:
        raise TileError(f"{source} must be 'search', 'fallback' or 'error', not {name!r}")
    return name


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

    #: A folder of records to keep with the program. If None, `TILECORE_TUNING_DIR` may name one.
    records: str | None = attrs.field(default=None, converter=attrs.converters.optional(_folder))
    #: What a call with no record does: one of `ON_MISS`. If None, `TILECORE_TUNING_ON_MISS` says, or else it searches.
    on_miss: str | None = attrs.field(default=None, converter=attrs.converters.optional(_policy))

    executor: Executor | None = None
    quiet: bool = False

    def in_environment(self) -> Settings:
        """These settings, with the environment's values for those that were left to it."""
        policy = self.on_miss or _policy(os.environ.get(name := "TILECORE_TUNING_ON_MISS") or "search", name)
        return attrs.evolve(self, records=self.records or os.environ.get("TILECORE_TUNING_DIR") or None, on_miss=policy)

    def updated(self, **changes: Any) -> Settings:
        known = attrs.fields_dict(Settings)
        changes = {name: value for name, value in changes.items() if name not in _HINTS}
        for name in changes.keys() - known.keys():
            raise TileError(f"tuning has no setting {name!r}.{suggest(name, known)}")
        settings = attrs.evolve(self, **changes)
        if not settings.timeout > 0:
            raise TileError(f"timeout must be a positive number of seconds, not {settings.timeout!r}")
        return settings
