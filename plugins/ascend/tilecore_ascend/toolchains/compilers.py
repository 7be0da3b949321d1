"""What the toolchains share: running a C++ compiler, and building its fixed inputs once."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tilecore import cache
from tilecore.errors import TileError
from tilecore.memo import unique
from tilecore.tools import run_tool
from tilecore_ascend.toolchains import headers

_LONGEST_OUTPUT = 6000
_FOLDERS_KEPT = 6


def run(argv: Sequence[str | Path], cwd: Path | None = None) -> str:
    """A compiler's output, or a `TileError` with its complaint."""
    done = run_tool(argv, cwd=cwd)
    if done.returncode:
        command = " ".join([Path(argv[0]).name, *(map(str, argv[1:]) if len(argv) == 2 else ())])
        complaint = (done.stderr + done.stdout).strip()[:_LONGEST_OUTPUT]
        raise TileError(f"`{command}` failed with status {done.returncode}:\n{complaint}")
    return done.stdout


@functools.cache
def version(compiler: str, mark: str = "") -> str:
    """The first line of a compiler's `--version`. Later lines name the folder that it lies in."""
    first = run([compiler, "--version"]).partition("\n")[0].strip()
    if not first or mark not in first:
        wanted = f'a line with "{mark}"' if mark else "a version"
        raise TileError(f"`{compiler} --version` should begin with {wanted}, but gave {first!r}")
    return first


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tilecore-") as folder:
        yield Path(folder)


@unique
def _folder_of_this_process() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tilecore-")


def _home() -> Path:
    with contextlib.suppress(OSError):
        if cache.is_enabled() and os.access(folder := cache.private_folder("ascend"), os.W_OK):
            return Path(folder)
    return Path(_folder_of_this_process().name)


def prebuilt(compiler: str, flags: Sequence[str], build: Callable[[Path], None]) -> Path:
    """A folder that `build` has filled, once for this compiler and these headers. Only the latest few are kept.

    A precompiled header names the files that it was made from, so their folders are part of the key.
    """
    key = repr((version(compiler), flags, headers.identity(), headers.pto(), headers.OWN))
    folder = _home() / hashlib.sha256(key.encode()).hexdigest()[:24]
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as partial:
            build(Path(partial))
            with contextlib.suppress(OSError):  # another process may be doing the same
                os.rename(partial, folder)
                for old in sorted(folder.parent.iterdir(), key=os.path.getmtime)[:-_FOLDERS_KEPT]:
                    shutil.rmtree(old)
    with contextlib.suppress(OSError):
        os.utime(folder)
    return folder
