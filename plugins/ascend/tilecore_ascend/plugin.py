"""Hands the targets `ascend` and `ascend-sim` to the core. They differ only in toolchain and runtime."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tilecore.backend import Generator, Runtime, TargetKind, Toolchain
from tilecore.context import Pass, PassContext, Target
from tilecore.device import Device
from tilecore.errors import TileError
from tilecore.hooks import hookimpl
from tilecore_ascend import DLPACK_DEVICE
from tilecore_passes.canonical import CANONICAL_PASSES

TILECORE_API = 1

_DEVICE, _SIMULATION = _KINDS = "ascend", "ascend-sim"
_NAMES = ("a2", "a3", "910b", "910c", "910_93", "dav-2201", "dav-c220")
_PASSES = (
    "sanitize", *CANONICAL_PASSES, "check-overruns", "privatize-fragments", "ascend-prepare",
    "ascend-assign-cube", "ascend-pad-rows", "ascend-double-buffer", "ascend-place-memory",
    "ascend-lower-cube", "ascend-vectorize", "guard-bounds", "ascend-finish-scalars",
    "lower-division", "ascend-deal-blocks", "ascend-place-flags", "ascend-split-cores",
)  # fmt: skip


def _resolve_arch(arch: str) -> str:
    """A2 and A3 have the same cores, so one text and one binary serve both."""
    if arch and arch.lower() not in _NAMES:
        raise TileError(f"the Ascend backend is for A2 and A3 chips ({', '.join(_NAMES)}), not {arch!r}")
    return "a2"


@hookimpl
def tilecore_targets() -> Iterable[TargetKind]:
    device = TargetKind(_DEVICE, _PASSES, _resolve_arch, ("npu",), devices=(DLPACK_DEVICE,), simulator=_SIMULATION)
    return device, TargetKind(_SIMULATION, _PASSES, _resolve_arch)


@hookimpl
def tilecore_passes(target: Target) -> Iterable[Pass]:
    if target.kind not in _KINDS:
        return ()
    from tilecore_ascend.passes import PASSES

    return PASSES


@hookimpl
def tilecore_generator(target: Target) -> Generator | None:
    if target.kind not in _KINDS:
        return None
    from tilecore_ascend.codegen.module import generate

    return generate


@hookimpl
def tilecore_toolchains(target: Target) -> Iterable[Toolchain]:
    if target.kind not in _KINDS:
        return ()
    from tilecore_ascend.sim import toolchain
    from tilecore_ascend.toolchains import bisheng, header_check

    return (bisheng.Bisheng(), header_check.HeaderCheck()) if target.kind == _DEVICE else (toolchain.HostCompiler(),)


@hookimpl
def tilecore_cache_key(ctx: PassContext) -> Mapping[str, str] | None:
    if ctx.target.kind not in _KINDS:
        return None
    from tilecore_ascend.toolchains import headers

    return headers.identity()


@hookimpl
def tilecore_devices() -> Iterable[Device]:
    from tilecore_ascend.device import NpuDevice

    return (NpuDevice(),)


@hookimpl
def tilecore_runtime(target: Target) -> Runtime | None:
    if target.kind == _DEVICE:
        from tilecore_ascend import runtime

        return runtime.load
    if target.kind == _SIMULATION:
        from tilecore_ascend.sim import runtime as simulation

        return simulation.load
    return None
