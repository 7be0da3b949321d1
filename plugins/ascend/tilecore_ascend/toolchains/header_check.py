"""A toolchain that builds nothing: stock Clang parses a kernel against the real A2/A3 device headers.

Bisheng's built-in functions are declared as stand-ins that take anything. So Huawei's own compile-time rules
apply (types, layouts, alignment, capacity), and the built-ins' argument types go unchecked. Clang's LLVM IR
then shows any scalar operation that Bisheng is known to refuse in device code.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import attrs

from tilecore.backend import Binary, Source
from tilecore.context import PassContext
from tilecore.errors import TileError
from tilecore_ascend.toolchains import compilers, headers
from tilecore_ascend.toolchains.flags import user_flags

CLANG = "clang++-19"
_FLAGS = ("-std=c++17", "-w", "-fdelayed-template-parsing", "-D__NPU_ARCH__=2201", "-D__DAV_VEC__", "-D__DAV_CUBE__")
#: A function of a kernel or of the prelude, in LLVM IR: its name and its body.
_OWN_FUNCTION = re.compile(r"^define [^@\n]*@((?:_Z\d+)?tc_\w+|_ZN2tc\w+)(.*?)^}", re.MULTILINE | re.DOTALL)
_REFUSED = {
    "a conversion between a float and an unsigned type or bool": r"= (uitofp|fptoui) ",
    "a conversion of a bfloat16": r"= fpext bfloat | to bfloat$",
    "double precision": r" double[ ,\n]",
}


def _check_scalars(llvm_ir: str) -> None:
    for name, body in _OWN_FUNCTION.findall(llvm_ir):
        for what, pattern in _REFUSED.items():
            if re.search(pattern, body, re.MULTILINE):
                raise TileError(f"Bisheng would refuse the function {name}: device code may not have {what}")


def _find() -> str:
    if found := shutil.which(CLANG):
        return found
    raise TileError(f"the header check needs {CLANG} on PATH. On Debian, install the package clang-19.")


@attrs.frozen
class HeaderCheck:
    name = "header-check"

    def identity(self) -> Mapping[str, str]:
        return {"version": compilers.version(_find())}

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        return (*_FLAGS, *user_flags(ctx, "the header check", preprocessor_only=True))

    def build(self, source: Source, ctx: PassContext) -> Binary:
        headers.require_recent()
        flags = self.flags(ctx)
        command = [_find(), *flags, f"-I{headers.OWN}", f"-I{headers.pto()}"]

        def precompile(folder: Path) -> None:
            stand_ins = headers.OWN / "tilecore_stand_ins.h"
            compilers.run(
                [*command, "-xc++-header", stand_ins, "-Xclang", "-fno-pch-timestamp", "-o", folder / "all.pch"]
            )

        fixed = compilers.prebuilt(_find(), flags, precompile)
        with compilers.scratch_folder() as folder:
            (folder / "kernel.cpp").write_text(source.text, "utf-8")
            inputs: list[str | Path] = ["-include-pch", fixed / "all.pch", "kernel.cpp"]
            only_ir = ["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", "-"]
            _check_scalars(compilers.run([*command, *inputs, *only_ir], cwd=folder))
        return Binary(b"")
