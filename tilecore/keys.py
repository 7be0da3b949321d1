"""Cache keys: a digest of everything that can change what a compile produces."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import os
import sys
import time
import types
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import attrs

from tilecore import loading
from tilecore.backend import Toolchain
from tilecore.context import PassContext
from tilecore.ir import Kernel, Node, serialize
from tilecore.pipeline import Pipeline
from tilecore.plugins import registry
from tilecore.targets import Backend


class _OpaqueError(Exception):
    """A value cannot be told from another that behaves differently."""


class Key(NamedTuple):
    digest: str
    packages: tuple[str, ...]  # whose source it covers
    paths: tuple[str, ...] = ()  # the program's files and libraries, whose folders it leaves out
    obstacle: str = ""  # why the compile cannot be cached, if so; the digest then matches no other

    def is_current(self) -> bool:
        """Whether the code that is running is still the source that was hashed.

        After an edit it may be older or newer, and its results would poison the cache for other processes.
        """
        loaded = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in self.packages]
        try:
            times = [os.stat(path).st_mtime for module in loaded if (path := getattr(module, "__file__", None))]
        except OSError:
            return False
        return not any(loading.IMPORTED_AT < changed <= time.time() for changed in times)


def _files(path: str, name: str) -> Iterator[tuple[str, str]]:
    """The name and path of a file, or of each one under a folder."""
    if os.path.isfile(path):
        yield name, path
    elif os.path.isdir(path):
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if entry.name != "__pycache__" and not entry.name.startswith("."):
                inner = f"{name}/{entry.name}"
                yield from [(inner, entry.path)] if entry.is_file() else _files(entry.path, inner)


def _places(package: str) -> list[str]:
    if module := sys.modules.get(package):
        return list(vars(module).get("__path__") or [vars(module).get("__file__") or ""])
    from importlib.util import find_spec

    spec = find_spec(package)
    return list(spec.submodule_search_locations or [spec.origin or ""]) if spec else []


def _file_digest(path: str) -> bytes:
    """Every process reads hundreds of small files here, which `open` would make half as slow again."""
    digest, descriptor = hashlib.sha256(), os.open(path, os.O_RDONLY)
    try:
        while chunk := os.read(descriptor, 1 << 16):
            digest.update(chunk)
    finally:
        os.close(descriptor)
    return digest.digest()


@functools.cache
def source_digest(package: str) -> str:
    """A digest of a top-level package's files, wherever they are installed. Empty if it has none."""
    digest, files = hashlib.sha256(), [found for place in _places(package) for found in _files(place, package)]
    for name, path in files:
        with contextlib.suppress(OSError):
            digest.update(b"%s\0%s" % (os.fsencode(name), _file_digest(path)))
    return digest.hexdigest() if files else ""


def _definition(value: Any, packages: set[str]) -> str:
    """The qualified name of a class or function. Adds its package, whose source the key must then cover."""
    package = value.__module__.partition(".")[0]
    name = f"{value.__module__}.{value.__qualname__}"
    if "<" in name or getattr(value, "__closure__", None):
        raise _OpaqueError(f"{name} is not defined at the top level of a module")
    if package not in sys.stdlib_module_names:
        module = sys.modules.get(value.__module__)
        home = getattr(module, value.__qualname__.partition(".")[0], None)
        if home is None or not source_digest(package):
            raise _OpaqueError(f"the source of {name} cannot be found")
        packages.add(package)
    return name


def _is_plain_object(value: object) -> bool:
    """Whether all of its state is in attributes, and none in a structure of an extension module."""
    constructor: object = type(value).__new__
    return constructor is object.__new__ and type(value) is not object


def _describe(value: Any, packages: set[str]) -> Any:
    """A value as nested lists of strings, equal only for values that behave alike. Adds the packages that define it."""
    if type(value) in (type(None), bool, int, float, str, bytes):
        return repr(value)
    if isinstance(value, type | types.FunctionType):
        return _definition(value, packages)
    parts: Iterable[Any]
    if isinstance(value, Node):
        parts = [serialize.dumps(value)]
    elif isinstance(value, enum.Enum | str | os.PathLike):
        parts = [repr(value)]
    elif isinstance(value, Set):
        parts = sorted(repr(_describe(item, packages)) for item in value)
    elif isinstance(value, tuple | list | Mapping):
        parts = value.items() if isinstance(value, Mapping) else value
    elif attrs.has(type(value)):
        parts = attrs.astuple(value, recurse=False)
    elif _is_plain_object(value):
        parts = [object.__getstate__(value)]  # its dictionary and its slots
    else:
        raise _OpaqueError(f"the state of a {type(value).__name__} cannot be read")
    return [[_definition(kind, packages) for kind in type(value).__mro__], *(_describe(p, packages) for p in parts)]


def cache_key(kernel: Kernel, ctx: PassContext, pipeline: Pipeline | None, toolchain: Toolchain) -> Key:
    """The key of a compile. `pipeline` is None for the default, which the plugins' source decides."""
    backend, packages = Backend(ctx.target), set(registry().packages)
    contributed = registry().ask("tilecore_cache_key", backend.owner, failed=NotImplemented, ctx=ctx)
    fields = [
        sys.version_info[:2],
        str(ctx.target),
        ctx.flags,
        [(os.path.basename(library.path), hashlib.sha256(library.contents).hexdigest()) for library in ctx.libraries],
        (toolchain.name, sorted(backend.identity(toolchain).items()), tuple(toolchain.flags(ctx))),
        [(plugin.name, plugin.module) for plugin in registry().plugins],
    ]
    try:
        for plugin, answer in contributed.items():
            if answer is NotImplemented:
                raise _OpaqueError(f"{plugin} gave no cache key")
            fields.append((plugin.name, sorted(answer.items())))
        fields.append(_describe(ctx.options, packages))
        fields.append(_describe((pipeline.names, pipeline.passes), packages) if pipeline else "default")
    except (_OpaqueError, RecursionError) as error:
        return Key(os.urandom(32).hex(), (), obstacle=str(error))
    covered = tuple(sorted(packages))
    files: dict[str, str] = {}  # a program keeps its key when it moves, since only its files' own names count
    program = serialize.dumps(
        kernel, file_name=lambda path: files.setdefault(path, f"{len(files)} {os.path.basename(path)}")
    )
    text = f"{fields!r}\n{[source_digest(package) for package in covered]}\n{program}"
    paths = (*files, *(library.path for library in ctx.libraries))
    return Key(hashlib.sha256(text.encode()).hexdigest(), covered, paths)
