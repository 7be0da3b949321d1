"""Compiler options. Users write nvcc's many spellings; each becomes one long form that both compilers know.

`-I inc -Xptxas -v,-O2 -use_fast_math` is read as `-Iinc --ptxas-options=-v --ptxas-options=-O2 --use_fast_math`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import attrs

from tilecore.context import PassContext
from tilecore.errors import TileError
from tilecore_cuda.chip import Chip
from tilecore_cuda.options import BINARY_ARCH, REGISTER_USAGE_LEVEL

#: The options that take a value: each spelling, and the prefix that the value is joined to.
_WITH_VALUE = {
    spelling: prefix
    for prefix, spellings in {
        "-D": ("-D", "--define-macro"),
        "-U": ("-U", "--undefine-macro"),
        "-I": ("-I", "--include-path", "-isystem", "--system-include"),
        "-O": ("-O", "--optimize"),
        "--pre-include=": ("-include", "--pre-include"),
        "--std=": ("-std", "--std"),
        "--maxrregcount=": ("-maxrregcount", "--maxrregcount"),
        "--ptxas-options=": ("-Xptxas", "--ptxas-options"),
        "--compiler-options=": ("-Xcompiler", "--compiler-options"),
        "--diag-suppress=": ("-diag-suppress", "--diag-suppress"),
        "--gpu-architecture=": ("-arch", "--gpu-architecture", "-gencode", "--generate-code", "-code", "--gpu-code"),
        **{f"--{name}=": (f"-{name}", f"--{name}") for name in ("fmad", "ftz", "prec-div", "prec-sqrt")},
    }.items()
    for spelling in spellings
}
_SYNONYMS = {
    "-use_fast_math": "--use_fast_math",
    "-lineinfo": "--generate-line-info",
    "-G": "--device-debug",
    "-g": "--debug",
    "-restrict": "--restrict",
    "-extra-device-vectorization": "--extra-device-vectorization",
    "-expt-relaxed-constexpr": "--expt-relaxed-constexpr",
    "-expt-extended-lambda": "--extended-lambda",
    "--expt-extended-lambda": "--extended-lambda",
    "-extended-lambda": "--extended-lambda",
}
#: What concerns host code, which a kernel has none of. The target alone names the architecture.
_IRRELEVANT = re.compile(r"-O\d|-W.*|-fPIC|--debug|--compiler-options=.*|--gpu-architecture=.*")
_LISTS = ("--ptxas-options=", "--diag-suppress=", "-I")


def normalize(flags: Iterable[str]) -> Iterator[str]:
    """Each option as one word in its long form."""
    words = iter(flags)
    for word in words:
        name, equals, value = word.partition("=")
        if name not in _WITH_VALUE:
            yield _SYNONYMS.get(word, word)
            continue
        if not equals and not (value := next(words, "")):
            raise TileError(f"the compile flag {name} needs a value")
        prefix = _WITH_VALUE[name]
        yield from (prefix + part for part in (value.split(",") if prefix in _LISTS else [value]))


def _setting(flag: str) -> str:
    """What a flag sets. Of two flags that set one thing, the later wins; compilers refuse to be told twice."""
    if flag.startswith("--ptxas-options="):
        return "=".join(flag.replace("=--verbose", "=-v").split("=")[:2])
    if flag.startswith(("-D", "-U")):
        return "-D" + flag[2:].partition("=")[0]
    return flag if flag.startswith(("-I", "--pre-include=", "--diag-suppress=")) else flag.partition("=")[0]


def for_binary(ctx: PassContext, release: str) -> PassContext:
    """The context with the architecture that a compiler of some release of CUDA, such as "12.8", is to build for.

    From sm_100 on, `setmaxnreg` needs a suffix. With "f" the binary still runs on later chips of its family, as one
    with no suffix does, but that came with CUDA 12.9.
    """
    chip = Chip.of(ctx[BINARY_ARCH] or ctx.target.arch)
    is_bare = chip.arch[-1].isdigit()
    suffix = "" if chip.number < 90 or not is_bare else "a" if chip.number == 90 or release.startswith("12.8") else "f"
    return attrs.evolve(ctx, target=attrs.evolve(ctx.target, arch=chip.arch + suffix))


def device_flags(ctx: PassContext) -> tuple[str, ...]:
    """The options for either compiler, but for the architecture. Fast math has none: the generator prints it."""
    flags = ["--std=c++17", "--generate-line-info", "--ptxas-options=-v"]
    if (level := ctx[REGISTER_USAGE_LEVEL]) != REGISTER_USAGE_LEVEL.default:
        flags.append(f"--ptxas-options=--register-usage-level={level}")
    flags += [flag for flag in normalize(ctx.flags) if not _IRRELEVANT.fullmatch(flag)]
    return tuple({_setting(flag): flag for flag in flags}.values())


def values_of(prefix: str, flags: Iterable[str]) -> list[str]:
    return [flag.removeprefix(prefix) for flag in flags if flag.startswith(prefix)]
