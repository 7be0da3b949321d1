"""CUTLASS, which TileLang puts on every program's include path."""

from __future__ import annotations

import importlib.util
import itertools
import pathlib
import re
from typing import Any

from tilecore.errors import TileError
from tilecore.options import TOOLCHAIN, CompileOptions

_INCLUDE = re.compile(rb"^\s*#\s*include\s*[<\"](cute|cutlass)/", re.MULTILINE)


def with_cutlass(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with nvcc and CUTLASS's folder if a header that `-include` names needs them. NVRTC will not do."""
    flags = CompileOptions(compile_flags=options.get("compile_flags")).compile_flags
    headers = (pathlib.Path(name) for flag, name in itertools.pairwise(flags) if flag == "-include")
    if not (header := next((path for path in headers if path.is_file() and _INCLUDE.search(path.read_bytes())), None)):
        return options
    configs = {TOOLCHAIN.key: "nvcc", **(options.get("pass_configs") or {})}
    if package := importlib.util.find_spec("cutlass_library"):
        flags += (f"-I{pathlib.Path(str(package.origin)).parent / 'source' / 'include'}",)
    elif not any(flag.startswith("-I") for flag in flags):
        raise TileError(f"{header} includes CUTLASS: `pip install nvidia-cutlass`, or name its folder with -I")
    return {**options, "pass_configs": configs, "compile_flags": flags}
