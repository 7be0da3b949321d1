"""Hands the shared passes and their options to the core."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

from tilecore.context import Option, Pass, Target
from tilecore.hooks import hookimpl
from tilecore_passes import options
from tilecore_passes.canonical import CANONICAL_PASSES

__all__ = ["tilecore_options", "tilecore_passes"]

TILECORE_API = 1

#: The passes that take no arguments, by folder. The pass `find-roles` is the class `FindRoles` in `find_roles.py`.
_PASSES = {
    "canonical": CANONICAL_PASSES,
    "layouts": ("infer-layouts", "assign-threads"),
    "transforms": (
        "find-roles", "privatize-fragments", "expand-operations", "split-by-alignment", "split-masks", "fold-clears",
        "defer-reductions", "lower-reductions", "place-barriers", "lower-parallel", "guard-bounds", "flatten-buffers",
        "lower-division", "sanitize", "check-agreement", "check-overruns",
    ),
}  # fmt: skip


@hookimpl
def tilecore_options() -> Iterable[Option[Any]]:
    return options.ALL


@hookimpl
def tilecore_passes(target: Target) -> Iterable[Pass]:
    return [_load(folder, name) for folder, names in _PASSES.items() for name in names]


def _load(folder: str, name: str) -> Pass:
    module = importlib.import_module(f"tilecore_passes.{folder}.{name.replace('-', '_')}")
    result: Pass = getattr(module, name.title().replace("-", ""))()
    return result
