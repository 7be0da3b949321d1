"""The target "interp"."""

from __future__ import annotations

from typing import Any

from tilecore.backend import Generator, Runtime, TargetKind, Toolchain
from tilecore.context import Option, Target
from tilecore.hooks import hookimpl
from tilecore_interp import backend

TILECORE_API = 1


@hookimpl
def tilecore_targets() -> list[TargetKind]:
    kind = TargetKind(
        backend.KIND, backend.PASSES, backend.resolve_arch, composites=("NumpyOp",), lowers_composites=False
    )
    return [kind]


@hookimpl
def tilecore_options() -> list[Option[Any]]:
    return [backend.CHECKS, backend.NO_RACE_CHECK]


@hookimpl
def tilecore_generator(target: Target) -> Generator | None:
    return backend.generate if target.kind == backend.KIND else None


@hookimpl
def tilecore_toolchains(target: Target) -> list[Toolchain]:
    return [backend.NoToolchain()] if target.kind == backend.KIND else []


@hookimpl
def tilecore_runtime(target: Target) -> Runtime | None:
    if target.kind != backend.KIND:
        return None
    from tilecore_interp.execute.launch import load

    return load
