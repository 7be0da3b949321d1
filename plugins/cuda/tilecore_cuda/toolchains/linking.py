"""Building a kernel together with its libraries, through nvJitLink.

CUDA source and LTO-IR are optimised as one program, so their functions inline. PTX, and the LLVM IR that becomes
PTX, is called. Symbols are checked first: the linker names no file for a duplicate, and crashes on some.
"""

from __future__ import annotations

import ctypes
import os
import pathlib
import re
import sys
import tempfile
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilecore.backend import Binary, Source
from tilecore.context import Library, PassContext
from tilecore.errors import TileError
from tilecore.tools import run_tool
from tilecore_cuda.codegen import pin_lines
from tilecore_cuda.toolchains import toolkit
from tilecore_cuda.toolchains.compiler import Compile, Form, Output, Unit, binary_of, c_strings, failure, fetch
from tilecore_cuda.toolchains.flags import device_flags, values_of

_KERNEL = "the kernel's own source"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FUNCTION = re.compile(r"\.visible\s+\.(?:func|entry)\s*(?:\([^)]*\))?\s*([\w$]+)\s*(?:\([^)]*\))?[^;{]*\{")
_VARIABLE = re.compile(r"\.visible\s+\.(?:global|const|shared)(?:\s+(?:\.\S+|\d+))*\s+([\w$]+)")
_INPUT_TYPES = {Form.PTX: 2, Form.LTOIR: 3}  # of `nvJitLinkInputType`
_CLASH = re.compile(r"named '([^']+)': symbol multiply defined")


class _Input(NamedTuple):
    path: str
    form: Form
    contents: bytes
    symbols: frozenset[str] | None  # None for LTO-IR that came without source: only the linker can read it


class _Refused(Exception):
    """The linker's log."""


def build(source: Source, ctx: PassContext, compile: Compile, major: int) -> Binary:
    """`major` is the release of CUDA that `compile` belongs to."""
    kernel = Unit("kernel.cu", pin_lines(source.text))
    if not ctx.libraries:
        return binary_of(compile(kernel, Form.CUBIN), source, ctx.target.arch)
    inputs = [_from_source(_KERNEL, kernel, compile), *(_read(library, ctx, compile) for library in ctx.libraries)]
    paths = [library.path for library in ctx.libraries]
    try:
        _refuse_duplicates(inputs, ctx, compile, major)
        return binary_of(_link(inputs, _link_flags(ctx), major), source, ctx.target.arch)
    except _Refused as log:
        raise failure(f"{', '.join(paths)} could not be linked", str(log), paths) from None


def _defined(ptx: bytes) -> frozenset[str]:
    text = _COMMENT.sub("", ptx.decode(errors="replace"))
    return frozenset(_FUNCTION.findall(text) + _VARIABLE.findall(text))


def _from_source(path: str, unit: Unit, compile: Compile) -> _Input:
    return _Input(path, Form.LTOIR, compile(unit, Form.LTOIR).contents, _defined(compile(unit, Form.PTX).contents))


def _read(library: Library, ctx: PassContext, compile: Compile) -> _Input:
    path = pathlib.Path(library.path)
    match path.suffix:
        case ".cu":
            unit = Unit(path.name, library.contents.decode(errors="replace"), str(path.parent))
            return _from_source(library.path, unit, compile)
        case ".ltoir":
            return _Input(library.path, Form.LTOIR, library.contents, None)
        case ".ptx" | ".ll" | ".bc":
            ptx = library.contents if path.suffix == ".ptx" else _llvm_to_ptx(library, ctx.target.arch)
            return _Input(library.path, Form.PTX, ptx.rstrip(b"\0") + b"\0", _defined(ptx))
    raise TileError(f"{ctx.target} cannot link {path}: a library must be a .bc, .ll, .cu, .ptx or .ltoir file")


def _llvm_to_ptx(library: Library, arch: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tilecore-") as folder:
        copy = pathlib.Path(folder, "library" + pathlib.Path(library.path).suffix)
        copy.write_bytes(library.contents)
        done = run_tool([sys.executable, "-P", pathlib.Path(__file__).with_name("llvm_to_ptx.py"), copy, arch])
    if done.returncode:
        raise failure(f"{library.path} is not LLVM IR that a GPU can run", done.stderr)
    return done.stdout.encode()


def _link_flags(ctx: PassContext) -> list[str]:
    flags = device_flags(ctx)
    ptxas = [f"-Xptxas={option}" for option in values_of("--ptxas-options=", flags)]
    registers = [f"-maxrregcount={count}" for count in values_of("--maxrregcount=", flags)]
    return [f"-arch={ctx.target.arch}", "-lto", "-lineinfo", "-no-cache", *ptxas, *registers]


def _link(inputs: Sequence[_Input], flags: Sequence[str], major: int) -> Output:
    linker, handle = toolkit.nvjitlink(major).load(), ctypes.c_void_p()

    def log(kind: str) -> str:
        return fetch(linker, f"nvJitLinkGet{kind}Log", handle).rstrip(b"\0").decode(errors="replace")

    def check(status: int) -> None:
        if status:
            raise _Refused((log("Error") if handle else "") or f"nvJitLink failed with status {status}")

    try:
        check(linker.nvJitLinkCreate(ctypes.byref(handle), len(flags), c_strings(flags)))
        for path, form, contents, _ in inputs:
            size, name = ctypes.c_size_t(len(contents)), os.fsencode(os.path.basename(path))
            check(linker.nvJitLinkAddData(handle, _INPUT_TYPES[form], contents, size, name))
        check(linker.nvJitLinkComplete(handle))
        return Output(fetch(linker, f"nvJitLinkGetLinked{'Ptx' if '-ptx' in flags else 'Cubin'}", handle), log("Info"))
    finally:
        if handle:
            linker.nvJitLinkDestroy(ctypes.byref(handle))


def _refuse_duplicates(inputs: Sequence[_Input], ctx: PassContext, compile: Compile, major: int) -> None:
    def clash(symbols: Iterable[str], sealed: Sequence[_Input]) -> str | None:
        """A symbol that the linker finds twice among some LTO-IR and stubs for `symbols`."""
        stubs = "".join(f'extern "C" __device__ void {name}() {{}}\n' for name in symbols)
        probe = _Input("probe", Form.LTOIR, compile(Unit("probe.cu", stubs), Form.LTOIR).contents, None)
        try:
            _link([probe, *sealed], [*_link_flags(ctx), "-ptx"], major)
        except _Refused as log:
            if found := _CLASH.search(str(log)):
                return found[1]
            raise
        return None

    definers: dict[str, list[str]] = {}
    for each in inputs:
        for symbol in sorted(each.symbols or ()):
            definers.setdefault(symbol, []).append(each.path)
    sealed = [each for each in inputs if each.symbols is None]
    if sealed and (twice := clash(definers, sealed)):
        definers.setdefault(twice, []).extend(each.path for each in sealed if clash([twice], [each]))
    for symbol, paths in definers.items():
        if len(paths) > 1:
            raise TileError(f"{symbol} is defined more than once: in {' and in '.join(sorted(paths))}")
