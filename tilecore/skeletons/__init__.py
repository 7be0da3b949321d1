"""`tilecore new`: a plugin's project, written from the templates in this folder."""

from __future__ import annotations

import contextlib
import pathlib
import re
import string
from importlib.util import find_spec

import tilecore
from tilecore.errors import TileError
from tilecore.plugins import registry
from tilecore.targets import Backend, missing_kinds, resolve_target

LONGEST_NAME = 40


def normalised(typed: str) -> str:
    """A name as passes and targets spell theirs: `FoldScales`, `fold_scales` and `tilecore-fold-scales` are one."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|_", "-", typed).lower().removeprefix("tilecore-")
    if not (typed.isascii() and re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name)) or len(name) > LONGEST_NAME:
        raise TileError(
            f"{typed!r} cannot be a name. Begin with a letter, and use up to {LONGEST_NAME} ASCII letters and digits, "
            "with a hyphen or an underscore between words. The folder is made in the current one"
        )
    return name


def _holder_of(name: str, module: str) -> str | None:
    """What already has a name, if anything does."""
    if name in ("auto", "tilecore", *registry().targets, *missing_kinds()):
        return "tilecore itself" if name in ("auto", "tilecore") else "a target"
    for plugin in (*registry().plugins, *registry().disabled):
        if plugin.name == name:
            return f"the {plugin}"
    for kind in registry().targets.unambiguous():
        with contextlib.suppress(TileError):  # this machine may have no architecture to give it
            if name in Backend(resolve_target(kind.name)).passes():
                return f"a pass of the target {kind.name!r}"
    return f"the module {module}" if find_spec(module) else None


def write(kind: str, typed: str) -> pathlib.Path:
    """Write the project of a "pass" or a "backend" into a new folder named `typed`, and return that."""
    name, folder = normalised(typed), pathlib.Path(typed)
    module = f"tilecore_{name.replace('-', '_')}"
    if holder := _holder_of(name, module):
        raise TileError(f"the name {name!r} is taken by {holder}; choose another")
    values = {
        "kind": kind,
        "name": name,
        "module": module,
        "Class": name.title().replace("-", "") + "Pass",
        "release": tilecore.__version__.rpartition(".")[0],
    }
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": f"{kind}.md",
        f"{module}.py": f"{kind}.py",
        f"tests/test_{module.removeprefix('tilecore_')}.py": f"test_{kind}.py",
    }
    try:
        folder.mkdir()
        (folder / "tests").mkdir()
        for path, template in templates.items():
            text = pathlib.Path(__file__).with_name(f"{template}.in").read_text(encoding="utf-8")
            (folder / path).write_text(string.Template(text).substitute(values), encoding="utf-8")
    except FileExistsError:
        raise TileError(f"{folder} already exists; choose another name, or move it away") from None
    except OSError as error:
        raise TileError(f"{folder} cannot be written: {error}") from None
    return folder
