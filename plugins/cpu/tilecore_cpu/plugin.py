"""The target "cpu"."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tilecore.backend import Generator, Runtime, TargetKind, Toolchain
from tilecore.context import Pass, PassContext, Target
from tilecore.hooks import hookimpl
from tilecore.ir import Body, PreciseGemm, Stmt, TopK
from tilecore_cpu.machine import resolve_arch
from tilecore_passes.canonical import CANONICAL_PASSES

TILECORE_API = 1

_KIND = "cpu"
_DLPACK_CPU = 1
#: About how many elements a vector loop takes at a time.
_LANES = 32
_PASSES = (
    "sanitize", *CANONICAL_PASSES, "check-overruns",
    "find-roles", "privatize-fragments", "check-agreement", "assign-threads",
    "cpu-prepare", "cpu-forward-locals", "cpu-few-rows", "cpu-lower-tiles", "cpu-lower-threads", "cpu-fuse-loops",
    "cpu-trim-tiles", "cpu-transpose-runs", "cpu-group-products", "cpu-guard", "cpu-prefetch", "cpu-vectorize",
)  # fmt: skip


@hookimpl
def tilecore_targets() -> Iterable[TargetKind]:
    return [TargetKind(_KIND, _PASSES, resolve_arch, aliases=("c", "llvm"), devices=(_DLPACK_CPU,), priority=1)]


@hookimpl
def tilecore_passes(target: Target) -> Iterable[Pass]:
    if target.kind != _KIND:
        return []
    from tilecore_cpu.passes import PASSES

    return PASSES


def _in_float32(stmt: Stmt, ctx: PassContext) -> Stmt | None:
    """The CPU's own GEMM keeps all the bits of a float32."""
    return stmt.gemm if isinstance(stmt, PreciseGemm) else None


def _with_packed_keys(stmt: Stmt, ctx: PassContext) -> Body | None:
    if not isinstance(stmt, TopK):
        return None
    from tilecore_passes.rewriting.sorts import PackedKeys, narrowed

    return narrowed(stmt, _LANES) or stmt.by_network(stmt.keys(PackedKeys))


@hookimpl
def tilecore_lowering_rules(target: Target) -> Iterable[Callable[..., Any]]:
    return [_in_float32, _with_packed_keys] if target.kind == _KIND else []


@hookimpl
def tilecore_generator(target: Target) -> Generator | None:
    if target.kind != _KIND:
        return None
    from tilecore_cpu.codegen.module import generate

    return generate


@hookimpl
def tilecore_toolchains(target: Target) -> Iterable[Toolchain]:
    if target.kind != _KIND:
        return []
    from tilecore_cpu.toolchains.llvm import Llvm

    return [Llvm(target.arch)]


@hookimpl
def tilecore_runtime(target: Target) -> Runtime | None:
    if target.kind != _KIND:
        return None
    from tilecore_cpu.runtime.loading import load

    return load
