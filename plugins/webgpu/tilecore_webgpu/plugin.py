"""The target "webgpu"."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from tilecore.backend import Binary, Generator, Runtime, Source, TargetKind, Toolchain
from tilecore.context import Option, Pass, PassContext, Target
from tilecore.device import Device
from tilecore.errors import TileError
from tilecore.hooks import hookimpl
from tilecore_passes.canonical import CANONICAL_PASSES
from tilecore_webgpu import options
from tilecore_webgpu.options import KIND, PORTABLE

TILECORE_API = 1

_PASSES = (
    "sanitize", *CANONICAL_PASSES, "check-overruns",
    "find-roles", "webgpu-prepare", "privatize-fragments", "check-agreement",
    "webgpu-bypass-staging", "webgpu-split-tiles", "expand-operations", "split-by-alignment",
    "infer-layouts",
    "webgpu-prefetch", "webgpu-arrange-operands", "defer-reductions", "lower-reductions",
    "webgpu-place-memory", "place-barriers",
    "webgpu-lower-gemm", "lower-parallel", "vectorize", "guard-bounds", "flatten-buffers",
    "webgpu-resolve-pointers", "webgpu-converge", "webgpu-order-storage", "webgpu-unroll-loops",
    "webgpu-narrow-indices", "lower-division",
)  # fmt: skip


def _resolve_arch(arch: str) -> str:
    if arch not in ("", PORTABLE):
        raise TileError(f"write {KIND!r} for this machine's adapter, or '{KIND}:{PORTABLE}' for any, not {arch!r}")
    return arch


def _device_options(arch: str) -> Mapping[str, Any]:
    if arch == PORTABLE:
        return {}
    from tilecore_webgpu.runtime.adapter import adapter

    return adapter().options


@attrs.frozen
class _NoToolchain:
    """WebGPU takes source, which the adapter's driver compiles at a kernel's first call."""

    name = "wgsl"

    def identity(self) -> Mapping[str, str]:
        return {}

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        return ()

    def build(self, source: Source, ctx: PassContext) -> Binary:
        if ctx.libraries:
            raise TileError(f"the target {KIND!r} cannot link libraries, such as {ctx.libraries[0].path}")
        return Binary(source.text.encode())


@hookimpl
def tilecore_targets() -> Iterable[TargetKind]:
    devices, kept = (options.DLPACK_WEBGPU,), ("LineComposite",)
    return (TargetKind(KIND, _PASSES, _resolve_arch, devices=devices, composites=kept, device_options=_device_options),)


@hookimpl
def tilecore_options() -> Iterable[Option[Any]]:
    return options.ALL


@hookimpl
def tilecore_passes(target: Target) -> Iterable[Pass]:
    if target.kind != KIND:
        return ()
    from tilecore_webgpu.passes import PASSES

    return PASSES


@hookimpl
def tilecore_layout_rules(target: Target) -> Iterable[Callable[..., Any]]:
    if target.kind != KIND:
        return ()
    from tilecore_webgpu.passes.lower_gemm import register_tiles

    return (register_tiles,)


@hookimpl
def tilecore_generator(target: Target) -> Generator | None:
    if target.kind != KIND:
        return None
    from tilecore_webgpu.codegen.module import generate

    return generate


@hookimpl
def tilecore_toolchains(target: Target) -> Iterable[Toolchain]:
    return (_NoToolchain(),) if target.kind == KIND else ()


@hookimpl
def tilecore_runtime(target: Target) -> Runtime | None:
    if target.kind != KIND:
        return None
    from tilecore_webgpu.runtime.launch import load

    return load


@hookimpl
def tilecore_devices() -> Iterable[Device]:
    from tilecore_webgpu.runtime.device import WebGpuDevice

    return (WebGpuDevice(),)
