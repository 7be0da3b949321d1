"""The user's `compile_flags`, which are in nvcc's spelling, as options for Bisheng or for a host's compiler.

`--define-macro N=4 -Xcompiler -Wall -use_fast_math` is read as `-DN=4 -Wall`, with a warning about the last.
"""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Iterator

from tilecore.context import PassContext
from tilecore.errors import TileError

#: The options that take a value: each spelling, and the prefix that Clang joins the value to.
_PREFIXES = {
    spelling: prefix
    for prefix, spellings in {
        "-D": "-D --define-macro",
        "-U": "-U --undefine-macro",
        "-I": "-I --include-path -isystem --system-include",
        "-include": "-include --pre-include",
        "-O": "--optimize",
        "-std=": "-std --std",
        "": "-Xcompiler --compiler-options",
    }.items()
    for spelling in spellings.split()
}
_PREPROCESSOR = ("-D", "-U", "-I", "-include")
_NVIDIA_WITH_VALUE = re.compile(
    r"-Xptxas|--?(ptxas-options|maxrregcount|diag-suppress|arch|gpu-architecture|gencode|generate-code|code|gpu-code"
    r"|fmad|ftz|prec-div|prec-sqrt)"
)
_NVIDIA = re.compile(
    r"-G|--?(use_fast_math|lineinfo|generate-line-info|device-debug|restrict|extra-device-vectorization"
    r"|expt-.*|extended-lambda)"
)
_CLANG_WITH_VALUE = ("-mllvm", "-Xclang")


def _options(flags: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """The words of each option. Paths become absolute, since a compiler runs in a folder of its own."""
    words = iter(flags)
    for word in words:
        name, equals, value = word.partition("=")
        if name not in (*_PREFIXES, *_CLANG_WITH_VALUE) and not _NVIDIA_WITH_VALUE.fullmatch(name):
            if not word.startswith("-I"):
                yield (word,)
                continue
            name, value = "-I", word[2:]
        elif not equals and not (value := next(words, "")):
            raise TileError(f"the compile flag {name} needs a value")
        if (prefix := _PREFIXES.get(name)) is None:
            yield name, value
            continue
        for part in value.split(",") if prefix in ("", "-I") else [value]:
            is_path = prefix == "-I" or (prefix == "-include" and os.path.exists(part))
            yield (prefix + (os.path.abspath(part) if is_path else part),)


def user_flags(ctx: PassContext, tool: str, *, preprocessor_only: bool = False) -> tuple[str, ...]:
    """What `tool` is given. One warning names all that it is not: NVIDIA's own options, and `link_libraries`."""
    kept: list[str] = []
    ignored: list[str] = []
    for option in _options(ctx.flags):
        is_nvidias = _NVIDIA.fullmatch(option[0]) or _NVIDIA_WITH_VALUE.fullmatch(option[0])
        is_kept = option[0].startswith(_PREPROCESSOR) if preprocessor_only else not is_nvidias
        (kept if is_kept else ignored).extend(option)
    if ignored := ignored + [library.path for library in ctx.libraries]:
        warnings.warn(f"{tool} has no use for `{' '.join(ignored)}`, so {ctx.target} ignores that", stacklevel=1)
    return tuple(kept)
