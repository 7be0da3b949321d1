"""Cache keys: a digest of everything that can change what a compile produces."""

from __future__ import annotations

import enum
import hashlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple

import attrs

from tilecore import sources
from tilecore.backend import Toolchain
from tilecore.context import PassContext
from tilecore.ir import Kernel, Node, serialize
from tilecore.pipeline import Pipeline
from tilecore.plugins import registry
from tilecore.targets import Backend


class _OpaqueError(Exception):
    """A value cannot be told from another that behaves differently."""


class _Code:
    """The code that a compile can run: the core's, the plugins', and that of the classes and functions added."""

    def __init__(self) -> None:
        self._first_party = sources.packages(registry().first_party)
        self._whole = set(registry().packages) - self._first_party.names
        foreign = (plugin.module for plugin in registry().plugins if not self._whole.isdisjoint(plugin.packages))
        self._modules = {id(module): vars(module) for module in map(sys.modules.get, foreign) if module}

    def add(self, value: Any) -> str:
        """Cover a class or a function, and return its qualified name."""
        name, module = f"{value.__module__}.{value.__qualname__}", sys.modules.get(value.__module__)
        if "<" in name or getattr(value, "__closure__", None):
            raise _OpaqueError(f"{name} is not defined at the top level of a module")
        path = getattr(module, "__file__", None) or ""
        if not (self._is_first_party(value) or sources.is_standard(value.__module__, path)):
            if not (hasattr(module, value.__qualname__.partition(".")[0]) and os.path.isfile(path)):
                raise _OpaqueError(f"the source of {name} cannot be found")
            self._modules[id(module)] = vars(module)
        return name

    def add_node_class(self, cls: type) -> None:
        if not self._is_first_party(cls):
            self.read_whole(cls)
            for base in cls.__mro__:
                self.add(base)

    def read_whole(self, value: object) -> None:
        """Have the package that defines a value read, even if it is a large installed one."""
        if not self._is_first_party(value):
            self._whole.add(value.__module__.partition(".")[0])

    def _is_first_party(self, value: object) -> bool:
        return value.__module__.partition(".")[0] in self._first_party.names

    def _others(self) -> tuple[str, bool]:
        """A digest of all that is not first-party, and whether any of it has been edited under this process."""
        if not (self._modules or self._whole):
            return "", False
        from tilecore.dependencies import Survey, UnreadableError

        try:
            survey = Survey(self._modules.values(), self._whole, self._first_party.names)
        except UnreadableError as error:
            raise _OpaqueError(str(error)) from None
        return survey.digest, survey.is_edited

    def digests(self) -> tuple[str, str]:
        return self._first_party.digest(), self._others()[0]

    def still_has(self, digests: tuple[str, str]) -> bool:
        try:
            return not self._first_party.are_edited() and self._others() == (digests[1], False)
        except _OpaqueError:
            return False


class Key(NamedTuple):
    digest: str
    #: Whether the code that is running is the source that was hashed, and the compile has brought no more to light.
    #: After an edit it may be older or newer, and its results would poison the cache for other processes.
    is_current: Callable[[], bool]
    paths: tuple[str, ...] = ()  # the program's files and libraries, whose folders it leaves out
    obstacle: str = ""  # why the compile cannot be cached, if so; the digest then matches no other


def _is_plain_object(value: object) -> bool:
    """Whether all of its state is in attributes, and none in a structure of an extension module."""
    constructor: object = type(value).__new__
    return constructor is object.__new__ and type(value) is not object


def _describe(value: Any, code: _Code) -> Any:
    """A value as nested lists of strings, equal only for values that behave alike. `code` gets what defines it."""
    if type(value) in (type(None), bool, int, float, str, bytes):
        return repr(value)
    if isinstance(value, type | types.FunctionType):
        return code.add(value)
    parts: Iterable[Any]
    if isinstance(value, Node):
        parts = [serialize.dumps(value, on_class=code.add_node_class)]
    elif isinstance(value, enum.Enum | str | os.PathLike):
        parts = [repr(value)]
    elif isinstance(value, Set):
        parts = sorted(repr(_describe(item, code)) for item in value)
    elif isinstance(value, tuple | list | Mapping):
        parts = value.items() if isinstance(value, Mapping) else value
    elif attrs.has(type(value)):
        parts = attrs.astuple(value, recurse=False)
    elif _is_plain_object(value):
        parts = [object.__getstate__(value)]  # its dictionary and its slots
    else:
        raise _OpaqueError(f"the state of a {type(value).__name__} cannot be read")
    return [[code.add(kind) for kind in type(value).__mro__], *(_describe(p, code) for p in parts)]


def cache_key(kernel: Kernel, ctx: PassContext, pipeline: Pipeline | None, toolchain: Toolchain) -> Key:
    """The key of a compile. `pipeline` is None for the default, which the plugins' source decides."""
    backend, code = Backend(ctx.target), _Code()
    contributed = registry().ask("tilecore_cache_key", backend.owner, failed=NotImplemented, ctx=ctx)
    fields = [
        sys.version_info[:2],
        str(ctx.target),
        ctx.flags,
        [(os.path.basename(library.path), hashlib.sha256(library.contents).hexdigest()) for library in ctx.libraries],
        (toolchain.name, sorted(backend.identity(toolchain).items()), tuple(toolchain.flags(ctx))),
        [(plugin.name, plugin.module) for plugin in registry().plugins],
    ]
    files: dict[str, str] = {}  # a program keeps its key when it moves, since only its files' own names count
    try:
        for plugin, answer in contributed.items():
            if answer is NotImplemented:
                raise _OpaqueError(f"{plugin} gave no cache key")
            fields.append((plugin.name, sorted(answer.items())))
        fields.append(_describe(ctx.options, code))
        fields.append(_describe((pipeline.names, pipeline.passes), code) if pipeline else "default")
        for one in pipeline.passes if pipeline else ():
            code.read_whole(one)
        program = serialize.dumps(
            kernel,
            file_name=lambda path: files.setdefault(path, f"{len(files)} {os.path.basename(path)}"),
            on_class=code.add_node_class,
        )
        digests = code.digests()
    except (_OpaqueError, RecursionError) as error:
        return Key(os.urandom(32).hex(), lambda: False, obstacle=str(error))
    digest = hashlib.sha256(f"{fields!r}\n{digests}\n{program}".encode()).hexdigest()
    return Key(digest, lambda: code.still_has(digests), (*files, *(library.path for library in ctx.libraries)))
