"""Huawei's compiler, which builds a shared library that holds the kernels and `tc_launch`."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping

import attrs

from tilecore.backend import Binary, Source
from tilecore.context import PassContext
from tilecore.errors import TileError
from tilecore_ascend.toolchains import compilers, headers
from tilecore_ascend.toolchains.flags import user_flags

_FLAGS = (
    *("-xcce", "--cce-aicore-arch=dav-c220", "-DMEMORY_BASE", "-std=gnu++17", "-O2", "-fwrapv", "-ffp-contract=off"),
    *("-mllvm", "-cce-aicore-stack-size=0x8000", "-mllvm", "-cce-aicore-function-stack-size=0x8000"),
    *("-fPIC", "--shared"),
)


def _places() -> str:
    """Where to look for the compiler, in the form of PATH."""
    if home := os.environ.get("BISHENG_HOME"):
        return os.path.join(home, "bin")
    return os.pathsep.join([*os.get_exec_path(), str(headers.toolkit() / "bin")])


@attrs.frozen
class Bisheng:
    name = "bisheng"

    places: str = attrs.Factory(_places)

    def find(self) -> str:
        if found := shutil.which("bisheng", path=self.places):
            return os.path.abspath(found)
        raise TileError(
            f"cannot find bisheng in {self.places}. Install CANN and source its set_env.sh, or set BISHENG_HOME. "
            'The target "ascend-sim:a2" runs without it.'
        )

    def identity(self) -> Mapping[str, str]:
        """Releases of CANN may differ only in the build time that the line begins with."""
        return {"version": compilers.version(self.find(), "clang version")}

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        return (*_FLAGS, *user_flags(ctx, "Bisheng"))

    def build(self, source: Source, ctx: PassContext) -> Binary:
        headers.require_recent()
        toolkit, command = headers.toolkit().absolute(), [self.find(), *self.flags(ctx)]
        includes = [f"-I{folder}" for folder in (headers.OWN, headers.pto(), toolkit / "include")]
        libraries = [f"-L{toolkit / 'lib64'}", "-lruntime", "-lascendcl", "-lstdc++"]
        with compilers.scratch_folder() as folder:
            (folder / "kernel.cpp").write_text(source.text, "utf-8")
            compilers.run([*command, *includes, "kernel.cpp", *libraries, "-o", "kernel.so"], cwd=folder)
            if not (folder / "kernel.so").is_file():
                raise TileError("bisheng reported no error, but wrote no library")
            return Binary((folder / "kernel.so").read_bytes())
