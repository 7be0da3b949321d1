"""NVRTC, the default toolchain: it runs in this process, and comes as a wheel."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial

from tilecore.backend import Binary, Source
from tilecore.context import PassContext
from tilecore_cuda.toolchains import toolkit
from tilecore_cuda.toolchains.flags import device_flags

#: All of NVRTC's code is device code, so it needs neither of these.
_NVCC_ONLY = ("--expt-relaxed-constexpr", "--extended-lambda")


class Nvrtc:
    name = "nvrtc"

    def identity(self) -> Mapping[str, str]:
        library = toolkit.nvrtc()
        names = [os.path.basename(path) for path in (library.path, *toolkit.builtins())]
        release = max((name.partition(".so.")[2] for name in names), key=len)
        return {"nvrtc": f"{release}, build {library.build()}"}

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        shared = [flag for flag in device_flags(ctx) if flag not in _NVCC_ONLY]
        return (f"--gpu-architecture={ctx.target.arch}", "--device-as-default-execution-space", *shared)

    def build(self, source: Source, ctx: PassContext) -> Binary:
        from tilecore_cuda.toolchains import linking, nvrtc_calls  # which a cache hit never loads

        toolkit.check_driver()
        return linking.build(source, ctx, partial(nvrtc_calls.compile_unit, self.flags(ctx)), toolkit.nvrtc().major)
