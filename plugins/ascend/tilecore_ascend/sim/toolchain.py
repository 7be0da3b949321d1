"""Builds a kernel's text, with the host's C++ compiler, into a program that simulates it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import attrs

from tilecore.backend import Binary, Source
from tilecore.context import PassContext
from tilecore.errors import TileError, UnsupportedError
from tilecore_ascend.toolchains import compilers, headers
from tilecore_ascend.toolchains.flags import user_flags

_FLAGS = ("-std=c++2b", "-D__CPU_SIM", "-O0", "-w", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-pthread")


@attrs.frozen
class HostCompiler:
    name = "c++"

    program: str = attrs.Factory(lambda: os.environ.get("CXX") or "c++")

    def _find(self) -> str:
        if found := shutil.which(self.program):
            return os.path.abspath(found)
        raise TileError(f"the Ascend simulation cannot find the C++ compiler {self.program}. Install g++, or set CXX.")

    def identity(self) -> Mapping[str, str]:
        return {"version": compilers.version(self._find()), "machine": os.uname().machine}

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        return (*_FLAGS, *user_flags(ctx, "the simulation", preprocessor_only=True))

    def build(self, source: Source, ctx: PassContext) -> Binary:
        headers.require_recent(simulation=True)
        compiler, flags = self._find(), self.flags(ctx)
        version = compilers.version(compiler)
        includes = [f"-I{each}" for each in (headers.OWN / "standard", headers.OWN, headers.pto())]
        command = [compiler, *flags, *includes]

        def precompile(folder: Path) -> None:
            extra = ["-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"] if "clang" in version else []
            (folder / "all.h").write_text('#include "tilecore_pto.h"\n')
            compilers.run(
                [*command, *extra, "-xc++-header", headers.OWN / "tilecore_pto.h", "-o", folder / "all.h.gch"]
            )
            main = headers.OWN / "tilecore_sim.cpp"
            compilers.run([*command, "-include", folder / "all.h", "-c", main, "-o", folder / "main.o"])

        fixed = compilers.prebuilt(compiler, flags, precompile)
        with compilers.scratch_folder() as folder:
            (folder / "kernel.cpp").write_text(source.text, "utf-8")
            inputs: list[str | Path] = ["-include", fixed / "all.h", "kernel.cpp", fixed / "main.o"]
            try:
                compilers.run([*command, *inputs, "-s", "-o", "kernel"], cwd=folder)
            except TileError as error:
                if "tilecore: no bfloat16" not in error.message:
                    raise
                raise UnsupportedError(
                    f"{ctx.target} cannot run a kernel with bfloat16 here: under {version}, Huawei's simulation would "
                    "silently compute in float16. Set CXX to GCC 14 or later.",
                    next((p.loc for p in source.plan.params if p.dtype == "bfloat16" and hasattr(p, "loc")), None),
                ) from None
            return Binary((folder / "kernel").read_bytes())
