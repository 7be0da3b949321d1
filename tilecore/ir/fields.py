"""What a node's fields may hold, by their annotations. One whose annotation cannot be read takes anything."""

from __future__ import annotations

import functools
import numbers
import re
import types
import typing
from collections.abc import Mapping
from typing import Any

import attrs

__all__: list[str] = []

_NUMBERS: dict[Any, type] = {bool: numbers.Integral, int: numbers.Integral, float: numbers.Real}


@functools.cache
def _hints(cls: type) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(cls)
    except (NameError, TypeError, AttributeError):  # it names a local class, or one imported only for type checkers
        hints = _hints(cls.__mro__[1]) if attrs.has(cls.__mro__[1]) else {}
    return {field.name: hints.get(field.name, Any) for field in attrs.fields(cls)}


def hints(cls: type) -> Mapping[str, Any]:
    """The type of each of a class's fields."""
    return _hints(cls)


def fits(value: Any, hint: Any) -> bool:
    """Whether a value has a type. The parts of a tuple or a mapping count, and those of a node do not."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in args)
    if origin is typing.Literal:
        return value in args
    if origin is tuple and isinstance(value, tuple):
        kinds = args[:1] * len(value) if args[1:] == (...,) else args
        return len(kinds) == len(value) and all(map(fits, value, kinds))
    if isinstance(value, Mapping) and len(args) == 2:
        return all(fits(key, args[0]) and fits(item, args[1]) for key, item in value.items())
    cls = origin or hint
    return cls is Any or not isinstance(cls, type) or _is_protocol(cls) or isinstance(value, _NUMBERS.get(cls, cls))


def _is_protocol(cls: type) -> bool:
    return typing.Protocol in cls.__bases__


@functools.cache
def classes_in(hint: Any) -> tuple[type, ...]:
    """The classes that a type mentions at any depth: `tuple[Expr, ...] | None` gives tuple, Expr and NoneType."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return tuple(map(type, args))
    inner = tuple(cls for each in args if not isinstance(each, list) for cls in classes_in(each))
    own = object if hint is Any else origin or hint
    return (own, *inner) if isinstance(own, type) and own is not types.UnionType and not _is_protocol(own) else inner


def describe(hint: Any) -> str:
    """A type as its author would write it."""
    return re.sub(r"\b(\w+\.)+(?=\w)", "", hint.__name__ if isinstance(hint, type) else str(hint))
