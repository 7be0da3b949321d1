"""NVRTC, the default toolchain: it runs in this process, and comes as a wheel."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from tilecore.backend import Binary, Source
from tilecore.context import PassContext
from tilecore.errors import TileError
from tilecore_cuda.toolchains import linking
from tilecore_cuda.toolchains.compiler import VIRTUAL_FOLDER, Form, Output, Unit, failure
from tilecore_cuda.toolchains.flags import device_flags

_INSTALL = "pip install cuda-python nvidia-cuda-nvrtc"
#: All of NVRTC's code is device code, so it needs neither of these.
_NVCC_ONLY = ("--expt-relaxed-constexpr", "--extended-lambda")
_FORM_FLAGS = {Form.CUBIN: (), Form.PTX: ("-rdc=true",), Form.LTOIR: ("-rdc=true", "-dlto")}

_INTEGERS = "#pragma once\n" + "".join(
    f"typedef signed {kind} int{bits}_t; typedef unsigned {kind} uint{bits}_t;\n"
    f"namespace std {{ using ::int{bits}_t; using ::uint{bits}_t; }}\n"
    for bits, kind in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
) + "typedef signed long intptr_t; typedef unsigned long uintptr_t;\n"  # fmt: skip
_MATH = "#pragma once\n#define INFINITY __int_as_float(0x7f800000)\n#define NAN __int_as_float(0x7fffffff)\n"
#: Stand-ins for the C headers that CUDA source commonly includes. NVRTC has their functions built in.
_C_HEADERS = {
    **dict.fromkeys(("stdint.h", "cstdint"), _INTEGERS),
    **dict.fromkeys(("math.h", "cmath"), _MATH),
    **dict.fromkeys(("stdio.h", "cstdio", "stddef.h", "cstddef", "assert.h", "cassert"), ""),
}


@attrs.frozen
class Nvrtc:
    name = "nvrtc"

    def identity(self) -> Mapping[str, str]:
        """NVRTC reports only two digits of its version, but heads its PTX with the rest."""
        ptx = _compile(["--minimal"], Unit("empty.cu", ""), Form.PTX).contents.decode()
        return {"nvrtc": "; ".join(re.findall(r"^// (.*\d.*)$", ptx, re.MULTILINE))}

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        shared = [flag for flag in device_flags(ctx) if flag not in _NVCC_ONLY]
        return (f"--gpu-architecture={ctx.target.arch}", "--device-as-default-execution-space", *shared)

    def build(self, source: Source, ctx: PassContext) -> Binary:
        return linking.build(source, ctx, functools.partial(_compile, self.flags(ctx)))


@functools.cache
def _library() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise TileError(f"NVRTC could not be loaded; `{_INSTALL}` provides it ({error})") from error
    return nvrtc, (major, minor)


def _toolkit_headers() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    return [folder for part in ("cudart", "cccl", "nvcc") if (folder := find_nvidia_header_directory(part))]


def _fetch(nvrtc: Any, program: Any, what: str) -> bytes:
    _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
    buffer = bytearray(size)
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return bytes(buffer)


def _compile(flags: Sequence[str], unit: Unit, form: Form) -> Output:
    nvrtc, version = _library()
    options = [*flags, *_FORM_FLAGS[form]]
    if version >= (12, 9):
        options.append("--no-cache")  # its own cache starts the driver, and a hit there has no ptxas log
    if "#include" in unit.text or any(flag.startswith("--pre-include") for flag in flags):
        options += [f"-I{folder}" for folder in (unit.folder, *_toolkit_headers()) if folder]
    names, headers = [name.encode() for name in _C_HEADERS], [text.encode() for text in _C_HEADERS.values()]
    path = f"{VIRTUAL_FOLDER}/{unit.name}".encode()
    _, program = nvrtc.nvrtcCreateProgram(unit.text.encode(), path, len(names), headers, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            if "open source file" in log:
                log += "\nFor CUDA's headers, `pip install './plugins/cuda[headers]'` in tilecore's source folder."
                log += " Name other folders with -I in compile_flags."
            raise failure(f"NVRTC could not compile {unit.name}", log or status.name)
        return Output(_fetch(nvrtc, program, form.name), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
