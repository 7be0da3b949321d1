"""What a CUDA build depends on besides its compiler: the linker, LLVM, and the user's own headers."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from tilecore.context import PassContext
from tilecore_cuda.toolchains import toolkit
from tilecore_cuda.toolchains.flags import normalize, values_of

if TYPE_CHECKING:
    import pathlib

_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl")
_QUOTED_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


def cache_key(ctx: PassContext) -> Mapping[str, str]:
    """The fields for the `tilecore_cache_key` hook. A kernel with no library and no include path has none."""
    fields = {}
    suffixes = {os.path.splitext(library.path)[1] for library in ctx.libraries}
    if suffixes:
        fields["nvjitlink"] = toolkit.linker_builds()
    if suffixes & {".ll", ".bc"}:
        import llvmlite

        fields["llvmlite"] = llvmlite.__version__
    if (ctx.flags or suffixes) and (headers := _headers(ctx)):
        fields["headers"] = _digest(headers)
    return fields


def _digest(paths: Iterable[pathlib.Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(path.name.encode(errors="replace") + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _headers(ctx: PassContext) -> list[pathlib.Path]:
    """The headers under each `-I` folder, and whatever a `.cu` library or a pre-included file includes by name."""
    import pathlib

    flags = list(normalize(ctx.flags))
    found = {
        path.resolve()
        for folder in values_of("-I", flags)
        for path in pathlib.Path(folder).rglob("*")
        if path.suffix in _HEADER_SUFFIXES and path.is_file()
    }
    sources = [library.path for library in ctx.libraries if library.path.endswith(".cu")]
    pending = [pathlib.Path(name) for name in (*sources, *values_of("--pre-include=", flags))]
    followed: set[pathlib.Path] = set()
    while pending:
        path = pending.pop().resolve()
        if path.is_file() and path not in followed:
            followed.add(path)
            names = _QUOTED_INCLUDE.findall(path.read_bytes())
            pending += [path.parent / name.decode(errors="replace") for name in names]
    return sorted(found | followed)
