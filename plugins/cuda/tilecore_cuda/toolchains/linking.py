"""Building a kernel together with its libraries, through nvJitLink.

CUDA source and LTO-IR are optimised as one program, so their functions inline. PTX, and the LLVM IR that becomes
PTX, is called. Symbols are checked first: the linker names no file for a duplicate, and crashes on some.
"""

from __future__ import annotations

import pathlib
import re
import sys
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tilecore.backend import Binary, Source
from tilecore.context import Library, PassContext
from tilecore.errors import TileError
from tilecore.tools import run_tool
from tilecore_cuda.toolchains.compiler import Compile, Form, Output, Unit, binary_of, failure
from tilecore_cuda.toolchains.flags import device_flags, values_of

_KERNEL = "the kernel's own source"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FUNCTION = re.compile(r"\.visible\s+\.(?:func|entry)\s*(?:\([^)]*\))?\s*([\w$]+)\s*(?:\([^)]*\))?[^;{]*\{")
_VARIABLE = re.compile(r"\.visible\s+\.(?:global|const|shared)(?:\s+(?:\.\S+|\d+))*\s+([\w$]+)")
_CLASH = re.compile(r"named '([^']+)': symbol multiply defined")


class _Input(NamedTuple):
    path: str
    form: Form
    contents: bytes
    symbols: frozenset[str] | None  # None for LTO-IR that came without source: only the linker can read it


class _Refused(Exception):
    """The linker's log."""


def build(source: Source, ctx: PassContext, compile: Compile) -> Binary:
    from tilecore_cuda.codegen import pin_lines  # which a warm start never loads

    kernel = Unit("kernel.cu", pin_lines(source.text))
    if not ctx.libraries:
        return binary_of(compile(kernel, Form.CUBIN), source, ctx.target.arch)
    inputs = [_from_source(_KERNEL, kernel, compile), *(_read(library, ctx, compile) for library in ctx.libraries)]
    paths = [library.path for library in ctx.libraries]
    try:
        _refuse_duplicates(inputs, ctx, compile)
        return binary_of(_link(inputs, _link_flags(ctx)), source, ctx.target.arch)
    except _Refused as log:
        raise failure(f"{', '.join(paths)} could not be linked", str(log), paths) from None


def linker() -> Any:
    try:
        from cuda.bindings import nvjitlink

        nvjitlink.version()
    except (ImportError, RuntimeError) as error:
        raise TileError(f"linking needs nvJitLink: `pip install nvidia-nvjitlink` ({error})") from error
    return nvjitlink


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


def _link(inputs: Sequence[_Input], flags: Sequence[str]) -> Output:
    nvjitlink = linker()
    handle = nvjitlink.create(len(flags), list(flags))

    def fetch(what: str) -> bytes:
        buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(handle))
        if buffer:
            getattr(nvjitlink, f"get_{what}")(handle, buffer)
        return bytes(buffer)

    def log(kind: str) -> str:
        return fetch(f"{kind}_log").rstrip(b"\0").decode(errors="replace")

    try:
        for path, form, contents, _ in inputs:
            name = pathlib.Path(path).name
            nvjitlink.add_data(handle, getattr(nvjitlink.InputType, form.name), contents, len(contents), name)
        nvjitlink.complete(handle)
        return Output(fetch("linked_ptx" if "-ptx" in flags else "linked_cubin"), log("info"))
    except nvjitlink.nvJitLinkError as error:
        raise _Refused(log("error") or str(error)) from None
    finally:
        nvjitlink.destroy(handle)


def _refuse_duplicates(inputs: Sequence[_Input], ctx: PassContext, compile: Compile) -> None:
    def clash(symbols: Iterable[str], sealed: Sequence[_Input]) -> str | None:
        """A symbol that the linker finds twice among some LTO-IR and stubs for `symbols`."""
        stubs = "".join(f'extern "C" __device__ void {name}() {{}}\n' for name in symbols)
        probe = _Input("probe", Form.LTOIR, compile(Unit("probe.cu", stubs), Form.LTOIR).contents, None)
        try:
            _link([probe, *sealed], [*_link_flags(ctx), "-ptx"])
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
