"""Where a package's files are, what they hold, and whether they have changed since this process loaded them."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Set
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from tilecore import loading

_STANDARD_FOLDER = os.path.dirname(os.__file__)


def is_standard(module: str, path: str) -> bool:
    """Whether a module at a path is the standard library's, and not a file of the user's that hides one of those."""
    is_named = module.partition(".")[0] in sys.stdlib_module_names
    return is_named and (path.startswith(_STANDARD_FOLDER) or "lib-dynload" in path or not os.path.exists(path))


class ListedPath:
    """Stands in for `PathFinder` where thousands of names are tried. It lists each folder of `sys.path` once."""

    def __init__(self) -> None:
        self._stems: dict[str, Set[str] | None] = {}  # None for an archive, or a hook's own entry
        for entry in (entry for entry in sys.path.copy() if isinstance(entry, str)):
            try:
                self._stems[entry] = {name.partition(".")[0] for name in os.listdir(entry or ".")}
            except OSError:
                self._stems[entry] = None

    def find_spec(self, name: str, path: None) -> ModuleSpec | None:
        entries = [entry for entry, stems in self._stems.items() if stems is None or name in stems]
        return PathFinder.find_spec(name, entries)


def places(name: str, finders: Iterable[Any] = ()) -> list[str]:
    """The folders or the file of a module, without importing it. `finders` stand in for `sys.meta_path`."""
    loaded = getattr(sys.modules.get(name), "__dict__", {})
    if loaded.get("__path__") or loaded.get("__file__"):
        return list(loaded.get("__path__") or [loaded["__file__"]])
    for finder in finders or list(sys.meta_path):
        try:
            spec = finder.find_spec(name, None)
        except Exception:  # an import would fail too, and a name that is only mentioned may never be imported
            continue
        if spec:
            return list(spec.submodule_search_locations or ([spec.origin] if spec.has_location else []))
    return []


def files(path: str, name: str, skipped: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """The name and path of a file, or of each one under a folder. `skipped` has the real paths of folders to omit."""
    if os.path.isfile(path):
        yield name, path
    elif os.access(path, os.R_OK | os.X_OK):
        yield from _files_under(os.path.realpath(path), name, skipped)


def _files_under(folder: str, name: str, skipped: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if folder in skipped:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return
    for entry in entries:
        if entry.name != "__pycache__" and entry.name[0] != ".":
            if entry.is_file():
                yield f"{name}/{entry.name}", entry.path
            else:  # a link may lead back to a folder above
                inner = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                yield from _files_under(inner, f"{name}/{entry.name}", (*skipped, folder))


def contents(path: str) -> bytes:
    """Every process reads hundreds of small files here, which `open` would make half as slow again."""
    chunks, descriptor = [], os.open(path, os.O_RDONLY)
    try:
        while chunk := os.read(descriptor, 1 << 16):
            chunks.append(chunk)
    finally:
        os.close(descriptor)
    return b"".join(chunks)


def is_recent(changed: float) -> bool:
    """Whether a file that changed at this time may differ from what this process has loaded from it."""
    return loading.IMPORTED_AT < changed <= time.time()


class Packages:
    """Top-level packages that are read once a process, and again only if a module is reloaded after an edit."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)
        self._digest = ""
        self._seen: tuple[int, list[tuple[Any, Any]]] = 0, []  # the size of `sys.modules`; each module and its spec

    def _modules(self) -> list[Any]:
        return [module for name, module in sys.modules.copy().items() if name.partition(".")[0] in self.names]

    def are_edited(self) -> bool:
        paths = (getattr(module, "__file__", None) for module in self._modules())
        try:
            return any(is_recent(os.stat(path).st_mtime) for path in paths if path)
        except OSError:
            return True

    def digest(self) -> str:
        """A digest of their files, wherever they are installed."""
        count, specs = self._seen
        if count != len(sys.modules) or any(getattr(module, "__spec__", None) is not spec for module, spec in specs):
            self._seen = len(sys.modules), [(module, getattr(module, "__spec__", None)) for module in self._modules()]
            if not self._digest or self.are_edited():
                self._digest = self._read()
        return self._digest or self._read()  # another thread may still be reading

    def _read(self) -> str:
        digest = hashlib.sha256()
        for package in sorted(self.names):
            for name, path in (found for place in places(package) for found in files(place, package)):
                try:
                    data = contents(path)
                except OSError:
                    continue
                digest.update(b"%s\0%d\0" % (os.fsencode(name), len(data)))
                digest.update(data)
        return digest.hexdigest()


@functools.cache
def packages(names: frozenset[str]) -> Packages:
    return Packages(names)
