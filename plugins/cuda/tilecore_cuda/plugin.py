"""The targets "cuda" and "cuda-sim". They share every pass."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilecore.backend import Generator, Runtime, TargetKind, Toolchain
from tilecore.context import Option, Pass, PassContext, Target
from tilecore.device import Device
from tilecore.errors import TileError
from tilecore.hooks import hookimpl
from tilecore_cuda import options, runtime
from tilecore_cuda.chip import Chip
from tilecore_passes.canonical import CANONICAL_PASSES

TILECORE_API = 1

_DEVICE, _SIMULATOR = _KINDS = ("cuda", "cuda-sim")
_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13
#: `expand-operations` lowers these, once it is known which threads run them.
_KEPT = ("LineComposite",)

_PASSES = (
    "sanitize", *CANONICAL_PASSES, "check-overruns",
    "hoist-assertions", "join-copies", "stage-inputs", "orient-products", "regroup-tiles", "widen-blocks",
    "pad-products", "find-roles", "privatize-fragments", "check-agreement", "expand-operations", "split-by-alignment",
    "infer-layouts", "bypass-staging", "choose-swizzles", "settle-async", "join-roles",
    "split-masks", "fold-clears",
    "plan-schedule", "stage-outputs", "split-k", "trim-tails", "pair-blocks", "persist-blocks", "order-blocks",
    "specialize-warps", "pipeline-loads", "defer-reductions", "lower-reductions", "overlap-products", "defer-stores",
    "queue-tiles", "lower-splits", "balance-registers",
    "merge-shared-memory", "place-fences", "place-barriers",
    "prefetch-rows", "lower-channels", "lower-bulk-copies", "lower-products", "use-matrix-moves",
    "lower-parallel", "vectorize", "unroll-loops", "lower-async", "guard-bounds", "flatten-buffers",
    "convert-branches", "pack-pairs", "lower-division",
)  # fmt: skip


def _in_full(arch: str) -> str:
    return Chip.of("sm_90a" if arch == "sm_90" else arch).arch


def _is_usable() -> bool:
    """Whether "cuda" can be the default target. A GPU that is there, but is of no use, gets a warning that says why."""
    from tilecore_cuda.runtime import driver

    if not driver.is_meant_for_use():
        return False
    from tilecore_cuda.toolchains import toolkit

    try:
        _in_full(runtime.device_arch())
        toolkit.check_driver()
    except TileError as error:
        warnings.warn(f"this machine's NVIDIA GPU is not the default target: {error}", RuntimeWarning, stacklevel=1)
        return False
    return runtime.is_usable()


def _device_options(arch: str) -> dict[str, Any]:
    count = runtime.multiprocessors(arch)
    return {} if count in (None, options.MULTIPROCESSORS.default) else {options.MULTIPROCESSORS.key: count}


@hookimpl
def tilecore_targets() -> Iterable[TargetKind]:
    device = TargetKind(
        _DEVICE,
        _PASSES,
        lambda arch: _in_full(arch or runtime.device_arch()),
        devices=(_DLPACK_CUDA, _DLPACK_MANAGED),
        priority=2,
        is_usable=_is_usable,
        composites=_KEPT,
        simulator=_SIMULATOR,
        device_options=_device_options,
    )
    return device, TargetKind(_SIMULATOR, _PASSES, lambda arch: _in_full(arch or "sm_90a"), composites=_KEPT)


@hookimpl
def tilecore_options() -> Iterable[Option[Any]]:
    return options.ALL


@hookimpl
def tilecore_intrinsics() -> Mapping[str, object]:
    from tilecore_cuda.language import INTRINSICS

    return INTRINSICS


@hookimpl
def tilecore_passes(target: Target) -> Iterable[Pass]:
    if target.kind not in _KINDS:
        return ()
    from tilecore_cuda.passes import passes_for

    return passes_for(Chip.of(target.arch))


@hookimpl
def tilecore_layout_rules(target: Target) -> Iterable[Callable[..., Any]]:
    if target.kind not in _KINDS:
        return ()
    from tilecore_cuda.analysis.partitions import gemm_layouts

    return (gemm_layouts,)


@hookimpl
def tilecore_generator(target: Target) -> Generator | None:
    if target.kind == _SIMULATOR:
        from tilecore_cuda import sim

        return sim.generate
    if target.kind == _DEVICE:
        from tilecore_cuda import codegen

        return codegen.generate
    return None


@hookimpl
def tilecore_toolchains(target: Target) -> Iterable[Toolchain]:
    if target.kind == _SIMULATOR:
        from tilecore_cuda import sim

        return (sim.Toolchain(),)
    if target.kind == _DEVICE:
        from tilecore_cuda import toolchains

        return toolchains.Nvrtc(), toolchains.Nvcc()
    return ()


@hookimpl
def tilecore_runtime(target: Target) -> Runtime | None:
    if target.kind == _SIMULATOR:
        from tilecore_cuda import sim

        return sim.load
    return runtime.load if target.kind == _DEVICE else None


@hookimpl
def tilecore_devices() -> Iterable[Device]:
    from tilecore_cuda.runtime.device import CudaDevice

    return (CudaDevice(),)


@hookimpl
def tilecore_cache_key(ctx: PassContext) -> Mapping[str, str] | None:
    if ctx.target.kind != _DEVICE:
        return None
    from tilecore_cuda import toolchains

    return toolchains.cache_key(ctx)
