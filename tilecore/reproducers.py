"""After an internal error, one file that reproduces it: the IR, the options and the command to run."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import sys
from importlib.metadata import version

import attrs

from tilecore import cache
from tilecore.context import Pass, PassContext
from tilecore.errors import InternalError
from tilecore.ir import Kernel
from tilecore.ir.printer import show
from tilecore.targets import Backend

#: So many of the latest files are kept.
_KEPT = 20


def attach(error: Exception, kernel: Kernel, ctx: PassContext, failed: Pass | None) -> None:
    """Save the IR that a pass failed on, or else a compile, and have the error say where it is."""
    try:
        arguments = ["--target", str(ctx.target), *(["--passes", _spelt(failed, ctx)] if failed else ["--compile"])]
        path = _save(error, attrs.evolve(kernel, configs=ctx.options), arguments)
        advice = f"To reproduce this, run: {_command(path, arguments)}"
        if re.search(r"<locals>|=<", arguments[-1]):  # the pass is local to a function, or a field has no literal
            advice = f"To reproduce this, run the pass on the IR in {path}, which `tilecore.ir.parse` reads."
    except Exception as obstacle:  # the first error is the one that matters
        advice = f"No file that reproduces this could be written: {obstacle}"
    if isinstance(error, InternalError):
        error.args = (f"{error}\n{advice}",)
    else:
        error.add_note(advice)


def _command(path: str, arguments: list[str]) -> str:
    return shlex.join(["python", "-m", "tilecore", "opt", path, *arguments])


def _spelt(one: Pass, ctx: PassContext) -> str:
    """A pass as `tilecore opt` takes it."""
    offered = Backend(ctx.target).passes().get(one.name)
    if offered == one:
        return one.name
    cls = type(one)
    home = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_importable = "." in cls.__module__ or not home
    name = one.name if type(offered) is cls else f"{cls.__module__ if is_importable else home}:{cls.__qualname__}"
    if attrs.has(cls):
        fields = {
            f.alias: getattr(one, f.name) for f in attrs.fields(cls) if f.init and getattr(one, f.name) != f.default
        }
    else:
        fields = getattr(one, "__dict__", {})
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in fields.items())})" if fields else name


def _save(error: Exception, kernel: Kernel, arguments: list[str]) -> str:
    text, folder = show(kernel, locations=True), cache.private_folder("reproducers")
    name = hashlib.sha256(f"{text}{arguments}".encode(errors="replace")).hexdigest()[:12] + ".tir"
    remarks = [f"tilecore {version('tilecore')}", *str(error).splitlines(), _command(name, arguments)]
    lines = [*(f"# {line}" for remark in remarks for line in remark.splitlines()), text, ""]
    cache.write_atomically(path := os.path.join(folder, name), "\n".join(lines).encode(errors="backslashreplace"))
    with contextlib.suppress(OSError):
        for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime)[_KEPT:]:
            os.remove(entry.path)
    return path
