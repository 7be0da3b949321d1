"""NVRTC, the default toolchain: it runs in this process, and comes as a wheel."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial

from tilecore.backend import Binary, Source
from tilecore.context import PassContext
from tilecore_cuda.toolchains import toolkit
from tilecore_cuda.toolchains.flags import device_flags, for_binary

#: All of NVRTC's code is device code, so it needs neither of these.
_NVCC_ONLY = ("--expt-relaxed-constexpr", "--extended-lambda")


class Nvrtc:
    name = "nvrtc"

    def identity(self) -> Mapping[str, str]:
        return {"nvrtc": f"{_release()}, build {toolkit.nvrtc().build()}"}

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        ctx = for_binary(ctx, _release())
        shared = [flag for flag in device_flags(ctx) if flag not in _NVCC_ONLY]
        return (f"--gpu-architecture={ctx.target.arch}", "--device-as-default-execution-space", *shared)

    def build(self, source: Source, ctx: PassContext) -> Binary:
        from tilecore_cuda.toolchains import linking, nvrtc_calls  # which a cache hit never loads

        toolkit.check_driver()
        compile = partial(nvrtc_calls.compile_unit, self.flags(ctx))
        return linking.build(source, for_binary(ctx, _release()), compile, toolkit.nvrtc().major)


def _release() -> str:
    names = [os.path.basename(path) for path in (toolkit.nvrtc().path, *toolkit.builtins())]
    return max((name.partition(".so.")[2] for name in names), key=len)
