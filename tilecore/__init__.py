"""tilecore: a plugin-architecture compiler for tile kernels. Each name here is imported when it is first used.

The package has five layers, and each imports only those listed after it:

    tools       cli, compat, tuning, profiler, explain, torch_ops, testing
    frontend    jit, language, layout
    driver      compiler, which uses options, zeroing, keys and cache, and on a miss building and preconditions;
                compiled and bundle, which are its result; pipeline, targets, plugins
    interface   what a plugin implements and is given: hooks, backend, context, device, tools
    programs    analysis, ir, errors
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from tilecore import forking as forking  # it must know of every fork from now on
from tilecore import loading as loading  # it notes the time of this import

if TYPE_CHECKING:
    from tilecore.backend import Artifact, Binary, Signature, Source, TargetKind
    from tilecore.cache import disable_cache, enable_cache
    from tilecore.compiled import CompiledKernel, load
    from tilecore.compiler import compile, lower
    from tilecore.context import Option, PassContext, Phase, Target
    from tilecore.errors import TileError
    from tilecore.hooks import hookimpl
    from tilecore.jit import jit
    from tilecore.options import PassConfigKey
    from tilecore.pipeline import Pipeline
    from tilecore.tuning import autotune

__version__ = "0.8.0"
__all__ = [
    "Artifact", "Binary", "CompiledKernel", "Option", "PassConfigKey", "PassContext", "Phase", "Pipeline",
    "Signature", "Source", "Target", "TargetKind", "TileError", "autotune", "cdiv", "compile", "disable_cache",
    "enable_cache", "hookimpl", "jit", "load", "lower", "next_power_of_2",
]  # fmt: skip

_HOMES = {
    "backend": ("Artifact", "Binary", "Signature", "Source", "TargetKind"),
    "cache": ("disable_cache", "enable_cache"),
    "compiled": ("CompiledKernel", "load"),
    "compiler": ("compile", "lower"),
    "context": ("Option", "PassContext", "Phase", "Target"),
    "errors": ("TileError",),
    "hooks": ("hookimpl",),
    "jit": ("jit",),
    "options": ("PassConfigKey",),
    "pipeline": ("Pipeline",),
    "tuning": ("autotune",),
}
_MODULES = ("cache", "compat", "errors", "ir", "language", "layout", "profiler", "testing", "tools", "tuning")


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


class _Package(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _MODULES or name == "torch_ops":  # `dir` leaves that one out, since it needs torch
            return importlib.import_module(f"tilecore.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return vars(self).setdefault(name, getattr(importlib.import_module(f"tilecore.{home}"), name))
        raise AttributeError(f"module 'tilecore' has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `tilecore.jit` would otherwise hide the decorator.
        if not (name == "jit" and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*__all__, *_MODULES, *(name for name in vars(self) if name.startswith("__"))})


sys.modules[__name__].__class__ = _Package
