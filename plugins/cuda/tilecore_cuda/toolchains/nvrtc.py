"""NVRTC, the default toolchain: it runs in this process, and comes as a wheel."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial

import attrs

from tilecore.backend import Binary, Source
from tilecore.context import PassContext
from tilecore_cuda.options import REGISTER_USAGE_LEVEL
from tilecore_cuda.toolchains import toolkit
from tilecore_cuda.toolchains.flags import device_flags, for_binary

#: All of NVRTC's code is device code, so it needs neither of these.
_NVCC_ONLY = ("--expt-relaxed-constexpr", "--extended-lambda")
_SPARING = 2


class Nvrtc:
    name = "nvrtc"

    def identity(self) -> Mapping[str, str]:
        return {"nvrtc": f"{_release()}, build {toolkit.nvrtc().build()}"}

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        ctx = for_binary(ctx, _release())
        shared = [flag for flag in device_flags(ctx) if flag not in _NVCC_ONLY]
        return (f"--gpu-architecture={ctx.target.arch}", "--device-as-default-execution-space", *shared)

    def build(self, source: Source, ctx: PassContext) -> Binary:
        """ptxas may hoist so many of `mma.sync`'s operand loads that they spill. It is then told to be sparing."""
        binary = self._built(source, ctx)
        is_free = not any("register-usage-level" in flag for flag in self.flags(ctx))
        if is_free and _spills(binary) and "mma.sync" in source.text and "wgmma" not in source.text:
            sparing = self._built(source, attrs.evolve(ctx, options=ctx.options | {REGISTER_USAGE_LEVEL.key: _SPARING}))
            if _spills(sparing) < _spills(binary):
                return Binary(sparing.contents, sparing.resources | {"register_usage_level": _SPARING})
        return binary

    def _built(self, source: Source, ctx: PassContext) -> Binary:
        from tilecore_cuda.toolchains import linking, nvrtc_calls  # which a cache hit never loads

        toolkit.check_driver()
        compile = partial(nvrtc_calls.compile_unit, self.flags(ctx))
        return linking.build(source, for_binary(ctx, _release()), compile, toolkit.nvrtc().major)


def _spills(binary: Binary) -> int:
    return binary.resources.get("spill_store_bytes", 0)


def _release() -> str:
    names = [os.path.basename(path) for path in (toolkit.nvrtc().path, *toolkit.builtins())]
    return max((name.partition(".so.")[2] for name in names), key=len)
