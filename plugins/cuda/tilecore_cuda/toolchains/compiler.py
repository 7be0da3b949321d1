"""What the two compilers have in common."""

from __future__ import annotations

import ctypes
import enum
import functools
import re
from collections.abc import Collection
from typing import NamedTuple, Protocol

from tilecore.backend import Binary, Source
from tilecore.errors import TileError
from tilecore.ir import FrozenMap
from tilecore_cuda.chip import Chip
from tilecore_cuda.toolchains.miscompiles import refuse_miscompiled

#: Line information holds a source's full path. A fixed one keeps the working folder out of the binary.
VIRTUAL_FOLDER = "/tilecore"


class Form(enum.Enum):
    """What a compiler is asked for. PTX and LTO-IR are relocatable: they may call functions of other files."""

    CUBIN = enum.auto()
    PTX = enum.auto()
    LTOIR = enum.auto()


class Unit(NamedTuple):
    """A file of CUDA C++. Its `#include "..."` lines are looked up in `folder`, if it has one."""

    name: str
    text: str
    folder: str | None = None


class Output(NamedTuple):
    contents: bytes
    log: str


class Compile(Protocol):
    def __call__(self, unit: Unit, form: Form) -> Output: ...


def c_strings(texts: Collection[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode(errors="surrogateescape") for text in texts))


def fetch(library: ctypes.CDLL, getter: str, handle: ctypes.c_void_p) -> bytes:
    """A result of NVRTC or nvJitLink. Each has one function that gives its size, and one that copies it out."""
    size = ctypes.c_size_t()
    library[f"{getter}Size"](handle, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value + 1)
    if size.value:
        library[getter](handle, buffer)
    return buffer.raw[: size.value]


_FIGURES = {
    "registers": r"[Uu]sed (\d+) registers",
    "stack_bytes": r"(\d+) bytes stack frame",
    "spill_store_bytes": r"(\d+) bytes spill stores",
    "spill_load_bytes": r"(\d+) bytes spill loads",
}
#: Warnings by which ptxas says that it made a kernel slower than it was written.
_SETBACKS = {"serialized_wgmma": "instructions are serialized", "ignored_setmaxnreg": "'setmaxnreg' ignored"}
_UNDEFINED = re.compile(r"(?:Unresolved extern \w+|Undefined reference to) '([^']+)'")


def binary_of(output: Output, source: Source, arch: str) -> Binary:
    """A cubin with ptxas's figures. Of several functions, each figure is the worst."""
    refuse_miscompiled(output.contents, arch)
    found = {name: re.findall(pattern, output.log) for name, pattern in _FIGURES.items()}
    resources = {name: max(map(int, numbers)) for name, numbers in found.items() if numbers}
    resources |= {name: count for name, warning in _SETBACKS.items() if (count := output.log.count(warning))}
    if source.plan:
        fit = functools.partial(Chip.of(arch).blocks_that_fit, registers=resources.get("registers") or 1)
        resources["blocks_per_multiprocessor"] = min(fit(plan.threads, plan.shared_bytes) for plan in source.plan)
    return Binary(output.contents, FrozenMap(resources))


def failure(what: str, log: str, searched: list[str] | None = None) -> TileError:
    """The error for a tool's log. `searched` names the libraries that were linked."""
    if missing := sorted(set(_UNDEFINED.findall(log))):
        where = f"none of {', '.join(searched)}" if searched else "no library, since link_libraries names none"
        hint = 'A function in a .cu file must be declared `extern "C" __device__`.'
        return TileError(f"{', '.join(missing)} is called, but defined in {where}. {hint}")
    lines = [line for line in log.splitlines() if line.strip() and not line.startswith(("ptxas info", "ptxas    "))]
    return TileError("\n".join([f"{what}:", *lines[:40]]))
