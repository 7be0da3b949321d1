"""The code that a third party's pass, plugin or IR class can run, found without running any.

The unit is a top-level package or a single file. Each unit's files are hashed, and the units that they import follow.
Imports are found in the text, so one inside a function counts before it has run. A match in a string or a comment
counts too, which can cost a miss but never a wrong hit. A file is read again only when `os.stat` shows a change.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import re
import sys
import time
import types
from collections.abc import Iterable, Iterator, Mapping, Set
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from tilecore import cache, sources

Globals = Mapping[str, Any]

LARGE_FILES, LARGE_BYTES = 150, 4 << 20  # an installed package beyond either is identified by its release
LARGE_DATA = 16 << 20  # a file beyond this that is not code is identified by its size and time
_SHIMMED = ("distutils", "pip")  # setuptools acts on a mere search for these, and may import itself
_CODE = (".py", ".pyc", ".so", ".pyd")

_FROM = re.compile(r"from[ \t]+([\w.]+)[ \t]+import\b[ \t]*(\([^)]*|[\w \t,]*)")
_IMPORT = re.compile(
    r"(?:^|[;:])[ \t]*import[ \t]+((?:[\w.]+(?: +as +\w+)?[ \t]*(?:,[ \t]*|(?=[;#]|$)))+)", re.MULTILINE
)
_CALL = re.compile(r"""(?:import_module|__import__)(?:\(\s*(?:name\s*=\s*)?["'](\w[\w.]*)["']\s*[,)]|\(| as )""")
_STRING = re.compile(r"""["'](\w[\w.]*)(?=["'{%:])""")


class UnreadableError(Exception):
    """Code that may run has no file to read."""


def imports_of(source: str, guessing: bool = True) -> frozenset[str]:
    """The dotted names that Python source may import. If it computes one, `guessing` adds all of its strings."""
    source = source.replace("\r", "\n").replace("\\\n\n", " ").replace("\\\n", " ")
    names = {f"{module}.{name}" for module, rest in _FROM.findall(source) for name in ("", *re.findall(r"\w+", rest))}
    lines = "\n".join(line for line in source.split("\n") if "import" in line)
    names.update(part.split()[0] for found in _IMPORT.findall(lines) for part in found.split(",") if part.strip())
    called = _CALL.findall(source) if "import_module" in lines or "__import__" in lines else []
    names.update(_STRING.findall(source) if guessing and not all(called) else filter(None, called))
    return frozenset(name.rstrip(".") for name in names if not name.startswith((".", "__main__")))


class _File(NamedTuple):
    stamp: tuple[int, ...]  # empty if it was read so soon after a change that another could leave the same times
    digest: str
    imports: frozenset[str]
    is_edited: bool  # whether this process may hold another version of it


_FILES: dict[tuple[str, bool], _File] = {}


def _has_old_bytecode(path: str, status: os.stat_result) -> bool:
    """Whether Python takes bytecode from before an edit, as it does if the size and the whole second are the same."""
    from importlib.util import cache_from_source

    try:
        with open(cache_from_source(path), "rb") as file:
            header, written = file.read(16), os.fstat(file.fileno()).st_mtime_ns
    except OSError:
        return False
    expected = b"".join((number % 2**32).to_bytes(4, "little") for number in (0, int(status.st_mtime), status.st_size))
    return header[4:] == expected and written < status.st_mtime_ns


def _read(path: str, is_script: bool, guessing: bool) -> _File:
    status, known = os.stat(path), _FILES.get((path, guessing))
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if known and known.stamp == stamp:
        return known
    is_settled = time.time() - status.st_ctime > 2
    is_bulk = status.st_size > LARGE_DATA and not path.endswith(_CODE)
    data = repr(stamp[1:3]).encode() if is_bulk else sources.contents(path)
    digest, is_source = hashlib.sha256(data).hexdigest(), path.endswith(".py") or is_script
    is_edited = sources.is_recent(status.st_mtime) or (is_source and _has_old_bytecode(path, status))
    if known and known.digest == digest:
        found = known._replace(stamp=stamp if is_settled else ())
    else:
        imports = imports_of(data.decode("utf-8-sig", "replace") if is_source else "", guessing)
        found = _File(stamp if is_settled else (), digest, imports, is_edited or known is not None)
    _FILES[path, guessing] = found
    return found


@functools.lru_cache(maxsize=32)
def _records(folder: str, changed: int) -> dict[str, str]:
    """The path of the installer's list of files for each distribution in a folder, as it was at a time."""
    names = sorted(name for name in os.listdir(folder) if name.endswith(".dist-info"))
    return {name: path for name in names if os.path.isfile(path := os.path.join(folder, name, "RECORD"))}


@functools.lru_cache(maxsize=1024)
def _release_at(folder: str, package: str, changed: int) -> str | None:
    records, start = _records(folder, changed), b"\n" + os.fsencode(package) + b"/"
    own = [name for name in records if name.lower().startswith(f"{package.lower()}-")]
    owners, rows = [], []
    for name in own if own and os.path.exists(os.path.join(folder, package, "__init__.py")) else records:
        if start in (record := b"\n" + sources.contents(records[name])):
            owners.append(name)
            rows += re.findall(re.escape(start) + rb"([^\r\n]*(?<!\.pyc),[^,\r\n]*,(\d+))", record)
    if len(rows) <= LARGE_FILES and sum(int(size) for _, size in rows) <= LARGE_BYTES:
        return "" if owners else None
    return f"{owners} {hashlib.sha256(b' '.join(sorted(row for row, _ in rows))).hexdigest()}"


def _release(place: str) -> str | None:
    """A large installed package's version and recorded hashes. It is "" for a small one, and None for any other."""
    folder, package = os.path.split(os.path.abspath(place))
    if os.path.basename(folder) in ("site-packages", "dist-packages") and os.path.isfile(place):
        return ""
    try:
        return _release_at(folder, package, os.stat(folder).st_mtime_ns) if os.path.isdir(place) else None
    except OSError:
        return None


def _is_within(path: str, place: str) -> bool:
    return path == place or path.startswith(place + os.sep)


def _homes(value: object, depth: int = 2) -> Iterator[Globals]:
    """The globals of the modules that define a value, or the values that it wraps or holds. It runs no user code."""
    kind = type(value)
    inner: Iterable[object] = ()
    if issubclass(kind, types.ModuleType):
        yield object.__getattribute__(value, "__dict__")
    elif type(value) is types.FunctionType:
        yield value.__globals__
        inner = vars(value).values()  # among them `__wrapped__`
    elif issubclass(kind, type):
        members = vars(value)
        module = sys.modules.get(name) if isinstance(name := members.get("__module__"), str) else None
        inner, depth = [module] if module else members.values(), depth or 1
    elif type(value) is types.MethodType or type(value) is functools.partial:
        inner = [value.__func__] if isinstance(value, types.MethodType) else [value.func, *value.args]
    elif type(value) is dict:
        inner = value.values()
    elif type(value) is list or type(value) is tuple:
        inner = value
    elif kind.__module__ == "functools":
        inner = [getattr(value, "__wrapped__", None)]
    elif kind.__module__ != "builtins":
        inner = [kind]
    for item in list(itertools.islice(inner, 256)) if depth else ():
        if type(item) is not type(value) or not issubclass(kind, type):
            yield from _homes(item, depth - 1)


class Survey:
    """All that some modules and top-level packages depend on, as it is on disk now.

    `modules` are given by their globals. The packages `whole` are read however large, and those `known` are left out.
    """

    def __init__(self, modules: Iterable[Globals], whole: Set[str], known: Set[str]) -> None:
        self.is_edited = False  # whether the code that is running may differ from what was hashed
        self._whole, self._known, self._cache = whole, known, os.path.realpath(cache.root())
        self._parts: set[tuple[str, str]] = set()
        self._places: dict[str, list[str]] = {}
        self._finders = [sources.ListedPath() if finder is PathFinder else finder for finder in sys.meta_path]
        self._visited: set[str] = set()
        self._wanted, self._asked = set(whole), set[str]()
        self._own: set[str] = set()  # the packages that were read
        self._homes: dict[int, Globals] = {}
        defining = list(modules)
        self._holders = defining.copy()  # modules whose globals have yet to be searched
        for module in defining:
            self._add_module(module, installed_too=True)
        for value in (value for module in defining for value in list(module.values())):
            if issubclass(type(value), types.ModuleType | types.FunctionType | type):
                for home in _homes(value):
                    self._add_module(home, installed_too=True)
        self._follow()
        self.digest = hashlib.sha256(repr(sorted(self._parts)).encode()).hexdigest()

    def _follow(self) -> None:
        """Add what is imported, and what loaded modules hold that no import explains, until nothing is new."""
        while self._wanted or self._own or self._holders:
            while self._wanted:
                self._add_import(self._wanted.pop())
            loaded = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] in self._own]
            holders = [*self._holders, *(home for module in loaded for home in _homes(module))]
            self._own, self._holders = set(), []
            values = {id(item): item for held in holders for name, item in list(held.items()) if name[:2] != "__"}
            for value in values.values():
                for home in _homes(value):
                    self._add_module(home, installed_too=False)

    def _places_of(self, package: str) -> list[str]:
        if package not in self._places:
            found = [] if package in self._known or package in _SHIMMED else sources.places(package, self._finders)
            self._places[package] = [place for place in found if not sources.is_standard(package, place)]
        return self._places[package]

    def _add_import(self, name: str) -> None:
        package, *rest = name.split(".")
        found = self._places_of(package)
        if package not in self._asked:
            self._asked.add(package)
            if any(os.sep in place for place in found) and not any(map(os.path.exists, found)):
                raise UnreadableError(f"the source of {package} cannot be read")
            for place in found:
                if self._add_place(place, package):
                    self._own.add(package)
        if rest and not all(map(os.path.exists, found)):  # an editable install's finder places this namespace's parts
            finders = [finder for finder in sys.meta_path if finder is not PathFinder]
            for part in list(itertools.accumulate((package, *rest), "{}.{}".format))[1:]:
                for place in sources.places(part, finders):
                    if not any(_is_within(place, other) for other in self._visited) and self._add_place(place, part):
                        self._own.add(package)

    def _add_module(self, module: Globals, installed_too: bool) -> None:
        if id(module) in self._homes:
            return
        self._homes[id(module)] = module
        path, package = module.get("__file__"), str(module.get("__package__") or module.get("__name__"))
        package = package.partition(".")[0]
        if package in self._known or not isinstance(path, str) or sources.is_standard(package, path):
            return
        for place in self._places_of(package):
            if not os.path.exists(place):  # it stands for an editable install's finder
                self._wanted.add(str(module.get("__name__")))
            elif _is_within(path, place):
                if installed_too or _release(place) is None:
                    self._wanted.add(package)
                return
        if os.path.isfile(path) and (installed_too or not re.search(r"[/\\](site|dist)-packages[/\\]", path)):
            self._add_place(os.path.dirname(path) if "__path__" in module else path, os.path.basename(path))
            self._holders.append(module)  # it was loaded by path

    def _add_place(self, place: str, name: str) -> bool:
        """Add a file or a folder. Returns whether it was read, as a large library is not."""
        self._visited.add(place)
        release = None if name in self._whole else _release(place)
        if release:
            self._parts.add((name, release))
            return False
        listed = list(sources.files(place, name, (self._cache,)))
        if not any(path == place or path.endswith(_CODE) for _, path in listed):
            return False  # any folder on `sys.path` can pass for a namespace package
        for label, path in listed:
            with contextlib.suppress(OSError):
                file = _read(path, is_script=path == place and not path.endswith(_CODE), guessing=release is None)
                self._parts.add((label, file.digest))
                self._wanted |= file.imports - self._asked
                self.is_edited |= file.is_edited
        return True
