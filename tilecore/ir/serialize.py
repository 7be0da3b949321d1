"""IR values as canonical JSON: values that are built alike give the same text, in any process.

None, booleans, integers and strings stand for themselves. Anything else is a list that begins with a tag:

    ["t", 1, 2]               a tuple                 ["f", "3ff0000000000000"]   a float's bits
    ["m", key, value, ...]    a frozen map            ["d", "int32"]              an element type
    ["b", "00ff"]             bytes                   ["l", "add.py", 7]          a location
    ["e", class, value]       an enum's member        ["n", class, field, ...]    a node
    ["r", 3]                  entry 3 of "shared"

A node that compares by identity, as every expression and buffer does, is written once, in "shared". `class`
is a position in "classes", which gives each class's module, name and fields. Fields are matched by name, so
old text still loads after a class gains a field with a default.
"""

from __future__ import annotations

import enum
import functools
import importlib
import json
import struct
import sys
from collections.abc import Callable, Collection
from typing import Any

import attrs

from tilecore.errors import InternalError, Loc
from tilecore.ir.dtypes import DTYPES, DType
from tilecore.ir.expr import Node
from tilecore.ir.kernel import FrozenMap
from tilecore.ir.layout import Digit

__all__ = ["DecodeError", "dumps", "loads"]

_PLAIN = frozenset((type(None), bool, int, str))


class DecodeError(ValueError):
    """Text is malformed, or names a class that is not available."""


@functools.cache
def _fields(cls: type) -> dict[str, str]:
    """The constructor's keyword for each attribute that it sets."""
    return {field.name: field.alias for field in attrs.fields(cls) if field.init} if attrs.has(cls) else {}


class _Encoder:
    def __init__(self, file_name: Callable[[str], str]) -> None:
        self.file_name = file_name
        self.classes: dict[type, int] = {}
        self.positions: dict[Node, int] = {}
        self.shared: list[Any] = []

    def number(self, cls: type) -> int:
        return self.classes.setdefault(cls, len(self.classes))

    def encode(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls in _PLAIN:
            return value
        if cls is tuple or cls is Digit:
            return ["t", *map(self.encode, value)]
        if not isinstance(value, Node):
            return self.encode_leaf(value)
        by_identity = cls.__eq__ is object.__eq__
        if by_identity and value in self.positions:
            return ["r", self.positions[value]]
        encoded = ["n", self.number(cls), *map(self.encode, [getattr(value, name) for name in _fields(cls)])]
        if not by_identity:
            return encoded
        self.positions[value] = len(self.shared)
        self.shared.append(encoded)
        return ["r", self.positions[value]]

    def encode_leaf(self, value: Any) -> Any:
        match value:
            case DType():
                return ["d", value]
            case Loc(file, line):
                return ["l", self.file_name(file), line]
            case enum.Enum():
                return ["e", self.number(type(value)), self.encode(value.value)]
            case float():
                return ["f", struct.pack(">d", value).hex()]
            case bytes():
                return ["b", value.hex()]
            case FrozenMap():
                return ["m", *(self.encode(part) for item in value.items() for part in item)]
        raise InternalError(f"a {type(value).__qualname__} is not an IR value, and cannot be stored: {value!r}")


def dumps(value: Any, *, file_name: Callable[[str], str] = str, on_class: Callable[[type], object] = id) -> str:
    """Write nodes, tuples, frozen maps, enums, numbers, strings and bytes, nested in any way.

    `file_name` gives what is written for the file of each location. `on_class` is called with each class that is named.
    """
    encoder = _Encoder(file_name)
    encoded = encoder.encode(value)
    for cls in encoder.classes:
        on_class(cls)
    classes = [[cls.__module__, cls.__qualname__, *_fields(cls).values()] for cls in encoder.classes]
    document = {"classes": classes, "shared": encoder.shared, "value": encoded}
    return json.dumps(document, separators=(",", ":"), check_circular=False)


def _find_class(module: str, name: str, packages: Collection[str]) -> type:
    if module not in sys.modules and module.partition(".")[0] not in packages:
        raise DecodeError(f"{module}.{name} belongs to no plugin that is installed")
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = vars(found).get(part)
    if not (isinstance(found, type) and issubclass(found, Node | enum.Enum)):
        raise DecodeError(f"{module}.{name} is not a class of IR values")
    return found


class _Decoder:
    def __init__(self, document: Any, packages: Collection[str], edit: Callable[[str], str]) -> None:
        self.edit = edit
        self.classes = [(_find_class(module, name, packages), fields) for module, name, *fields in document["classes"]]
        self.shared: list[Any] = []
        for encoded in document["shared"]:
            self.shared.append(self.decode(encoded))

    def decode(self, encoded: Any) -> Any:
        if type(encoded) in _PLAIN:
            return self.edit(encoded) if type(encoded) is str else encoded
        match encoded:
            case ["r", position]:
                return self.shared[position]
            case ["t", *items]:
                return tuple(map(self.decode, items))
            case ["n", number, *values] if issubclass(self.classes[number][0], Node):
                cls, fields = self.classes[number]
                return cls(**dict(zip(fields, map(self.decode, values), strict=True)))
            case ["e", number, value] if issubclass(self.classes[number][0], enum.Enum):
                return self.classes[number][0](self.decode(value))
            case ["d", name]:
                return DTYPES[name]
            case ["l", file, line]:
                return Loc(self.edit(file), line)
            case ["f", bits]:
                return struct.unpack(">d", bytes.fromhex(bits))[0]
            case ["b", digits]:
                return bytes.fromhex(digits)
            case ["m", *parts]:
                return FrozenMap(zip(map(self.decode, parts[::2]), map(self.decode, parts[1::2]), strict=True))
        raise DecodeError(f"malformed value: {str(encoded)[:80]}")


def loads(text: str | bytes, packages: Collection[str] = (), *, edit: Callable[[str], str] = str) -> Any:
    """Read what `dumps` wrote. It builds only nodes and enums, and imports modules only from `packages`.

    Each string, and the file of each location, passes through `edit`.
    """
    try:
        document = json.loads(text)
        return _Decoder(document, packages, edit).decode(document["value"])
    except DecodeError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ImportError, struct.error) as error:
        raise DecodeError(f"{type(error).__name__}: {error}") from error
