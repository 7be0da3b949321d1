"""Remembering results among threads: a mapping that is bounded and warns when it keeps growing, and a decorator."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from tilecore.forking import ProcessLock

K = TypeVar("K")
V = TypeVar("V")

WARN_AT, LIMIT = 64, 512

_lock = ProcessLock()  # two steps of an `OrderedDict` are not one, and without a GIL it may not guard even one


class RecompileWarning(UserWarning):
    """A function has been compiled, or tuned, for very many different arguments."""


class Memo(collections.OrderedDict[K, V]):
    """Read it with `get`, a dict's own, and write it with `add` and `discard`. Past `LIMIT`, the oldest entry goes.

    `warning`, if given, is issued when the entries first number `WARN_AT`, which replaces "{count}" in it.
    """

    def __init__(self, warning: str = "") -> None:
        super().__init__()
        self._warning = warning

    def add(self, key: K, value: V) -> V:
        """Remember a value and return it, or return the one that another thread has just added for the key."""
        with _lock.held():
            value, warning = self.setdefault(key, value), ""
            if len(self) > LIMIT:
                self.popitem(last=False)
            if len(self) >= WARN_AT:
                warning, self._warning = self._warning, ""
        if warning:
            warnings.warn(warning.replace("{count}", str(WARN_AT)), RecompileWarning, stacklevel=2)
        return value

    def discard(self, key: K) -> None:
        with _lock.held():
            self.pop(key, None)


def unique(function: Callable[..., V]) -> Callable[..., V]:
    """`functools.cache` for results whose identity matters: threads that ask at once all get the first to be made."""
    known: dict[tuple[Any, ...], V] = {}

    @functools.wraps(function)
    def find(*args: Any) -> V:
        return known[args] if args in known else known.setdefault(args, function(*args))

    vars(find)["cache_clear"] = known.clear
    return find
