"""The functions of the `.wgsl` files beside this one. A module gets those that it calls, and those that they call.

Definitions stand between blank lines. One whose name ends in `_$T` serves several types: `isnan_$T` is asked for as
`isnan_f32` or `isnan_f64`.
"""

from __future__ import annotations

import functools
import importlib.resources
import re
import string

_FILES = ("numbers.wgsl", "maths.wgsl", "warps.wgsl")
_WORD = re.compile(r"\b[A-Za-z]\w*[A-Za-z0-9](?=\()")  # a program's own names end in an underscore
_TYPES = {
    "i32": {"U": "u32"},
    "i64": {"U": "u64"},
    "f32": {"U": "u32", "SIGN": "0x80000000u", "INFINITY": "0x7f800000u", "FRACTION": "23u"},
    "f64": {"U": "u64", "SIGN": "0x8000000000000000lu", "INFINITY": "0x7ff0000000000000lu", "FRACTION": "52u"},
}


@functools.cache
def _definitions() -> dict[str, str]:
    texts = (importlib.resources.files(__package__).joinpath(name).read_text("utf-8") for name in _FILES)
    parts = (part.strip() for text in texts for part in text.split("\n\n"))
    return {found[1]: part for part in parts if (found := re.search(r"^(?:fn|struct) ([\w$]+)", part, re.MULTILINE))}


def _definition(name: str) -> str | None:
    stem, _, kind = name.rpartition("_")
    if generic := _definitions().get(f"{stem}_$T"):
        return string.Template(generic).substitute(_TYPES.get(kind, {}), T=kind)
    return _definitions().get(name)


def needed_by(code: str) -> list[str]:
    """The definitions that some code calls, directly or not, in the order of their names."""
    found: dict[str, str | None] = {}
    waiting = [code]
    while waiting:
        for name in set(_WORD.findall(waiting.pop())) - found.keys():
            found[name] = _definition(name)
            waiting += filter(None, [found[name]])
    return [text for _, text in sorted(found.items()) if text]
