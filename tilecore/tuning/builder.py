"""`AutoTuner`: a search spelt as a chain of calls, for a plain function that returns a `@T.prim_func`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from tilecore.compiled import CompiledKernel
from tilecore.jit import jit
from tilecore.tuning.decorator import Configs, TunedFunction
from tilecore.tuning.search import Config
from tilecore.tuning.settings import Settings


class Result(NamedTuple):
    kernel: CompiledKernel
    config: Config
    latency: float
    ref_latency: float | None


@attrs.define
class AutoTuner:
    _function: Callable[..., Any]
    _configs: Configs
    _options: dict[str, Any] = attrs.field(factory=dict, init=False)
    _settings: Settings = attrs.field(factory=Settings, init=False)

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Configs) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, **options: Any) -> AutoTuner:
        """It takes the options of `tilecore.jit`."""
        self._options |= options
        return self

    def set_profile_args(self, **settings: Any) -> AutoTuner:
        """It takes the settings of `autotune`, as `run` does."""
        self._settings = self._settings.updated(**settings)
        return self

    def run(self, **settings: Any) -> Result:
        tuned = TunedFunction(
            jit(self._function, **self._options), self._configs, self._settings.updated(**settings), ()
        )
        kernel = tuned.compile()
        return Result(kernel, *(vars(kernel)[name] for name in Result._fields[1:]))
