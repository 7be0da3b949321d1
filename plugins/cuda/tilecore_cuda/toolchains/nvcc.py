"""nvcc, for programs whose own CUDA source needs a full toolkit: `{"tilecore.toolchain": "nvcc"}`."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from tilecore.backend import Binary, Source
from tilecore.context import PassContext
from tilecore_cuda.toolchains.flags import device_flags, for_binary


class Nvcc:
    name = "nvcc"

    def identity(self) -> Mapping[str, str]:
        from tilecore_cuda.toolchains import nvcc_calls  # which NVRTC's users never load

        return {"nvcc": nvcc_calls.version()}

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        ctx = for_binary(ctx, self._release())
        virtual = ctx.target.arch.replace("sm_", "compute_")
        return (f"--gpu-architecture={virtual}", f"--gpu-code={ctx.target.arch}", *device_flags(ctx))

    def build(self, source: Source, ctx: PassContext) -> Binary:
        from tilecore_cuda.toolchains import linking, nvcc_calls

        release, compile = self._release(), functools.partial(nvcc_calls.compile_unit, self.flags(ctx))
        return linking.build(source, for_binary(ctx, release), compile, int(release.partition(".")[0]))

    def _release(self) -> str:
        return self.identity()["nvcc"].partition("release ")[2]
