"""Where Huawei's toolkit and PTO headers are, and what they hold. The headers are never shipped with tilecore."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from pathlib import Path

from tilecore.errors import TileError

#: tilecore's own prelude, and its support for the simulation and the header check.
OWN = Path(__file__).parents[1] / "include"
_USUAL_TOOLKIT = "/usr/local/Ascend/ascend-toolkit/latest"
_REMEDY = (
    "Set PTO_INCLUDE_DIR to the `include` folder of a checkout of https://github.com/hw-native-sys/pto-isa, or "
    "ASCEND_HOME_PATH to a CANN toolkit that has such headers. tilecore is tested with those from 19 March 2026 "
    "(version 9.0.0; for the simulation, from 14 May) to 21 August 2026 (9.1.0). CANN 8.5's are too old."
)
#: The headers state no version, so they are known by what they declare. Of all that kernels use, these came last.
_INSTRUCTIONS = {
    "TASSIGN<Address>": r"template <[^>]*size_t \w+,[^>]*>[^{};]*\bTASSIGN\(",
    "TSEL with a scratch tile": r"\bTSEL\((?:[^,(){};]*,){5}",
}
_IN_EVERY_RELEASE = r"\bTASSIGN\("
#: Older simulations assert that a slice reaches the end of its tile, and copy that far.
_WHOLE_SLICES_ONLY = r"idxRow == dst\.GetValidRow"


def toolkit() -> Path:
    return Path(os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME") or _USUAL_TOOLKIT)


def pto() -> Path:
    """The folder that holds `pto/pto-inst.hpp`."""
    folder = Path(os.environ.get("PTO_INCLUDE_DIR") or toolkit() / "include").absolute()
    if not (folder / "pto/pto-inst.hpp").is_file():
        raise TileError(f"Huawei's PTO headers are not in {folder}, which has no pto/pto-inst.hpp. {_REMEDY}")
    return folder


@functools.cache
def _holds(folder: Path, pattern: str, names: str = "*.hpp") -> bool:
    """Whether the text of any header of these names matches. The common headers are read first."""
    paths = sorted(folder.rglob(names), key=lambda path: path.parent.name != "common")
    return any(re.search(pattern, path.read_text("utf-8", "replace")) for path in paths)


def require_recent(*, simulation: bool = False) -> None:
    """Refuse headers that are too old for the generated text, and say what they lack."""
    missing = [name for name, pattern in _INSTRUCTIONS.items() if not _holds(pto() / "pto", pattern)]
    if missing and not _holds(pto() / "pto", _IN_EVERY_RELEASE):
        return  # Headers of a form that we do not know are the compiler's to judge.
    if simulation and _holds(pto() / "pto/cpu", _WHOLE_SLICES_ONLY, "TExtract.hpp"):
        missing.append("a simulation of TEXTRACT for any slice")
    if missing:
        raise TileError(f"the PTO headers in {pto()} are too old: they lack {' and '.join(missing)}. {_REMEDY}")


@functools.cache
def _digest(folder: Path) -> str:
    total = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        contents = path.read_bytes()
        total.update(f"{path.relative_to(folder)} {len(contents)}\n".encode() + contents)
    return total.hexdigest()


def identity() -> dict[str, str]:
    """Digests of the headers, wherever they lie. Each folder is read once a process."""
    return {"pto_headers": _digest(pto() / "pto"), "prelude": _digest(OWN)}
