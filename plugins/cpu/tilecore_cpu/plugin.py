"""The target "cpu"."""

from __future__ import annotations

from collections.abc import Iterable

from tilecore.backend import Generator, Runtime, TargetKind, Toolchain
from tilecore.context import Pass, Target
from tilecore.hooks import hookimpl
from tilecore_cpu.machine import resolve_arch

TILECORE_API = 1

_KIND = "cpu"
_DLPACK_CPU = 1
_SHARED_PASSES = ("lower-var-init", "simplify", "find-roles", "privatize-fragments", "assign-threads")
_OWN_PASSES = (
    "cpu-prepare",
    "cpu-lower-tiles",
    "cpu-lower-threads",
    "cpu-fuse-loops",
    "cpu-guard",
    "cpu-prefetch",
    "cpu-vectorize",
)


@hookimpl
def tilecore_targets() -> Iterable[TargetKind]:
    passes = _SHARED_PASSES + _OWN_PASSES
    return [TargetKind(_KIND, passes, resolve_arch, aliases=("c", "llvm"), devices=(_DLPACK_CPU,), priority=1)]


@hookimpl
def tilecore_passes(target: Target) -> Iterable[Pass]:
    if target.kind != _KIND:
        return []
    from tilecore_cpu.passes import fusion, guards, prefetching, prepare, threads, tiles, vectorize

    lowering: list[Pass] = [prepare.Prepare(), tiles.LowerTiles(), threads.LowerThreads()]
    return [*lowering, fusion.FuseLoops(), guards.Guard(), prefetching.PrefetchRows(), vectorize.Vectorize()]


@hookimpl
def tilecore_generator(target: Target) -> Generator | None:
    if target.kind != _KIND:
        return None
    from tilecore_cpu.codegen.kernels import generate

    return generate


@hookimpl
def tilecore_toolchains(target: Target) -> Iterable[Toolchain]:
    if target.kind != _KIND:
        return []
    from tilecore_cpu.toolchain import Llvm

    return [Llvm(target.arch)]


@hookimpl
def tilecore_runtime(target: Target) -> Runtime | None:
    if target.kind != _KIND:
        return None
    from tilecore_cpu.runtime import load

    return load
