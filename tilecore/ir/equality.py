"""Equality up to renaming: two values are alike if their variables and buffers can be paired off one to one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from tilecore.ir.expr import Buffer, Const, Node, Var

__all__: list[str] = []


def alike(first: Any, second: Any) -> bool:
    """Compare two IR values. The names of variables and buffers do not count, nor does any field with `eq=False`."""
    partners: tuple[dict[Node, Node], dict[Node, Node]] = {}, {}
    pending = [(first, second)]
    while pending:
        a, b = pending.pop()
        if isinstance(a, tuple) and isinstance(b, tuple):
            if len(a) != len(b):
                return False
            pending += zip(a, b, strict=True)
        elif isinstance(a, Mapping) and isinstance(b, Mapping):
            pending.append((tuple(a.items()), tuple(b.items())))
        elif not isinstance(a, Node) or isinstance(a, Const):
            if a != b and not (a != a and b != b):  # the second case is two NaNs
                return False
        elif type(a) is not type(b):
            return False
        elif type(a).__eq__ is object.__eq__ and (a in partners[0] or b in partners[1]):
            if partners[0].get(a) is not b:
                return False
        else:
            if type(a).__eq__ is object.__eq__:
                partners[0][a], partners[1][b] = b, a
            ignored = ("name", "loc") if isinstance(a, Var | Buffer) else ()
            names = [f.name for f in attrs.fields(type(a)) if f.init and f.eq and f.name not in ignored]
            pending += [(getattr(a, name), getattr(b, name)) for name in names]
    return True
