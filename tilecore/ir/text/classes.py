"""Finding the class that a `from ... import` line names. Only a module of an installed plugin is ever imported."""

from __future__ import annotations

import enum
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from tilecore import loading
from tilecore.ir.expr import Node

__all__: list[str] = []


def _subclasses(cls: type) -> Iterator[type]:
    each: type
    for each in type.__subclasses__(cls):
        yield each
        yield from _subclasses(each)


def find_class(module: str, name: str) -> type:
    """A class of nodes, or an enumeration. Raises `LookupError` with the reason if there is none."""
    parts = module.split(".")
    is_plugins = parts[0] in loading.plugins.registry().packages and not any(part.startswith("__") for part in parts)
    if module not in sys.modules and is_plugins:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise LookupError(f"{module} cannot be imported: {error}") from None
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, Node | enum.Enum):
        return found
    known = (*_subclasses(Node), *_subclasses(enum.Enum))  # it may be local to a function, or its module unlisted
    if named := [cls for cls in known if (cls.__module__, cls.__qualname__) == (module, name)]:
        return named[-1]
    if module in sys.modules:
        raise LookupError(f"{module} has no class of IR values named {name}")
    raise LookupError(f"{module} belongs to no installed plugin; install the plugin, or import the module first")
