"""Compiling one file with NVRTC's C interface."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Sequence

from tilecore_cuda.toolchains import headers, toolkit
from tilecore_cuda.toolchains.compiler import VIRTUAL_FOLDER, Form, Output, Unit, c_strings, failure, fetch
from tilecore_cuda.toolchains.flags import values_of

_FORM_FLAGS = {Form.CUBIN: (), Form.PTX: ("-rdc=true",), Form.LTOIR: ("-rdc=true", "-dlto")}


@functools.cache
def _library() -> tuple[ctypes.CDLL, tuple[int, int]]:
    for path in toolkit.builtins():  # NVRTC opens it by name alone, which finds it only if it is loaded already
        toolkit.nvrtc()._replace(path=path).load()
    nvrtc, major, minor = toolkit.nvrtc().load(), ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    return nvrtc, (major.value, minor.value)


def _is_among(header: str, folders: Sequence[str]) -> bool:
    return header in headers.FOR_NVCC and any(os.path.isfile(os.path.join(folder, header)) for folder in folders)


def compile_unit(flags: Sequence[str], unit: Unit, form: Form) -> Output:
    nvrtc, version = _library()
    options = [*flags, *_FORM_FLAGS[form]]
    if version >= (12, 9):
        options.append("--no-cache")  # its own cache starts the driver, and a hit there has no ptxas log
    if has_includes := "#include" in unit.text or any(flag.startswith("--pre-include") for flag in flags):
        options += [f"-I{folder}" for folder in (unit.folder, *toolkit.headers()) if folder]
    if has_includes or re.search(r"__asm__|__builtin_(?!assume\()", unit.text):
        options.insert(0, f"--pre-include={headers.BUILT_INS}")
    own = values_of("-I", flags)  # a header in one of the program's folders comes before a stand-in
    given = {name: text for name, text in headers.FOR_NVRTC.items() if not _is_among(name, own)}
    program, path = ctypes.c_void_p(), os.fsencode(f"{VIRTUAL_FOLDER}/{unit.name}")
    status = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), unit.text.encode(), path, len(given), c_strings(given.values()), c_strings(given)
    )
    try:
        status = status or nvrtc.nvrtcCompileProgram(program, len(options), c_strings(options))
        log = fetch(nvrtc, "nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if status:
            if "open source file" in log:
                extra = "headers" if version >= (13, 0) else "headers-cu12"
                log += f"\nFor CUDA's headers, `pip install './plugins/cuda[{extra}]'` in tilecore's source folder."
                log += " Name other folders with -I in compile_flags."
            raise failure(f"NVRTC could not compile {unit.name}", log or nvrtc.nvrtcGetErrorString(status).decode())
        return Output(fetch(nvrtc, f"nvrtcGet{form.name}", program), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
