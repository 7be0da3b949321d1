"""What the names in a text stand for.

The printer gives each variable and buffer a name of its own, and may use it before its declaration, as a launch's
tables do. People reuse a name, as `i` in loop after loop. So a name that is bound again within a launch, or declared
in another way, is a new one for the rest of its block.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator

import attrs

from tilecore.ir.expr import Buffer, Var

__all__: list[str] = []


def _declared_alike(a: Var | Buffer, b: Var | Buffer) -> bool:
    fields = (field.name for field in attrs.fields(type(a)) if field.init and field.name != "loc")
    return type(a) is type(b) and all(getattr(a, name) == getattr(b, name) for name in fields)


class Scopes:
    def __init__(self) -> None:
        #: The first meaning of each name, which holds wherever no block gives it another.
        self.first: dict[str, Var | Buffer] = {}
        self.bound: set[Var] = set()
        self._visible: collections.ChainMap[str, Var | Buffer] = collections.ChainMap()

    def find(self, name: str) -> Var | Buffer | None:
        return self._visible.get(name) or self.first.get(name)

    def declare(self, name: str, new: Var | Buffer, binds: bool = True) -> Var | Buffer:
        """Make a name stand for `new`, or for the older one that `new` only declares again. Returns which."""
        old = self.find(name)
        node = old if old and old not in self.bound and _declared_alike(old, new) else new
        self.first.setdefault(name, node)
        self._visible[name] = node
        if binds and isinstance(node, Var):
            self.bound.add(node)
        return node

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        self._visible = self._visible.new_child()
        yield
        self._visible = self._visible.parents
