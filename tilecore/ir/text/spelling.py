"""Writing values: expressions, tiles, declarations, and any other node from its fields."""

from __future__ import annotations

import collections
import enum
import json
import math
import numbers
import re
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import attrs

from tilecore.errors import Loc
from tilecore.ir import build
from tilecore.ir.dtypes import BOOL, FLOAT32, INT32, DType
from tilecore.ir.expr import Address, Buffer, Const, Expr, Load, Node, Op, Region, Var
from tilecore.ir.fields import fits, hints
from tilecore.ir.layout import Digit
from tilecore.ir.text import syntax
from tilecore.ir.text.syntax import ANYTHING, COMPARISON, EXPRESSIONS, INFIX, Slot

__all__: list[str] = []

# A shared expression of more nodes than this is spelt out once, as `($1 := ...)`: a graph may be exponential as a tree.
_LONG = 200


def word(name: str) -> str:
    """A name as it is, or in backquotes if it is not one plain word."""
    if re.fullmatch(syntax.WORD, name) and name not in syntax.VALUE_WORDS and name not in ("and", "or"):
        return name
    return "`" + json.dumps(name)[1:-1].replace("`", r"\u0060") + "`"


def _number(value: float) -> str:
    if not isinstance(value, float) or not math.isnan(value) or struct.pack("d", value) == struct.pack("d", math.nan):
        return repr(value)
    return f"nan('{struct.pack('>d', value).hex()}')"


def _is_default(value: object, field: attrs.Attribute[Any]) -> bool:
    same = type(value) is type(field.default) and value == field.default
    return same and (not isinstance(value, float) or repr(value) == repr(field.default))


class _Names(dict[Any, str]):
    """A distinct name for each key."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: collections.Counter[str] = collections.Counter()

    def give(self, key: Any, wanted: str) -> str:
        if key not in self:
            name = wanted
            while name in self._taken:
                self._counts[wanted] += 1
                name = f"{wanted}_{self._counts[wanted]}"
            self._taken.add(name)
            self[key] = name
        return self[key]


class Speller:
    def __init__(self) -> None:
        self.names, self.labels = _Names(), _Names()
        #: The word for each class from outside the core.
        self.imported: dict[type, str] = {}
        self.declared: set[Var | Buffer] = set()

    def name(self, node: Var | Buffer) -> str:
        return word(self.names.give(node, node.name))

    def class_name(self, cls: type) -> str:
        if syntax.CORE_CLASSES.get(cls.__name__) is cls:
            return cls.__name__
        if cls not in self.imported:
            used = syntax.RESERVED.union(self.imported.values(), map(syntax.verb_of, self.imported.values()))
            stem = cls.__name__ if re.fullmatch(syntax.WORD, cls.__name__) else "Node"
            choices = (f"{stem}_{count}" if count else stem for count in range(len(used)))
            self.imported[cls] = next(name for name in choices if used.isdisjoint((name, syntax.verb_of(name))))
        return self.imported[cls]

    def values(self, values: Iterable[Any], slot: Slot = EXPRESSIONS) -> str:
        return ", ".join(self.value(value, slot) for value in values)

    def value(self, value: Any, slot: Slot = EXPRESSIONS) -> str:
        match value:
            case Const(number, dtype) if not slot.means_constant(bool(number) if dtype == BOOL else number):
                return f"{dtype}({_number(number)})"
            case Expr():
                return self.expr(value)
            case Buffer():
                return self.name(value)
            case Region() if type(value) is Region and (text := self.region(value, slot)):
                return text
            case Node():
                return self.labelled(value) if type(value).__eq__ is object.__eq__ else self.call(value)
            case Digit(extent, stride):
                return f"{extent}:{stride}"
            case tuple():
                return f"({self.values(value, slot)}{',' if len(value) == 1 else ''})"
            case Mapping():
                return "{" + ", ".join(f"{self.value(k, slot)}: {self.value(v, slot)}" for k, v in value.items()) + "}"
            case enum.Enum():
                return self.member(value, slot)
            case Loc(file, line):
                return f"Loc({file!r}, {line})"
            case DType():
                return str(value)
            case numbers.Real() if not isinstance(value, bool):  # NumPy's numbers too
                return _number(int(value) if isinstance(value, numbers.Integral) else float(value))
        return repr(value)

    def member(self, member: enum.Enum, slot: Slot) -> str:
        cls, name = type(member), str(member.name)
        if not re.fullmatch(syntax.WORD, name) or cls.__members__.get(name) is not member:
            return f"{self.class_name(cls)}({self.value(member.value, ANYTHING)})"
        is_bare = slot.enumeration is cls and name.lower().upper() == name and name.lower() not in syntax.VALUE_WORDS
        return name.lower() if is_bare else f"{self.class_name(cls)}.{name}"

    def labelled(self, node: Node) -> str:
        """A node in full where it is first written, and its label after that."""
        if node in self.labels:
            return f"${self.labels[node]}"
        name = "" if isinstance(node, Op) else str(getattr(node, "name", ""))
        label = self.labels.give(node, name if re.fullmatch(syntax.WORD, name) else str(len(self.labels) + 1))
        return f"(${label} := {self.spell(node, 0) if isinstance(node, Expr) else self.call(node)})"

    def expr(self, expr: Expr, within: int = 0) -> str:
        if not isinstance(expr, Expr):  # invalid IR is printed too, for the verifier's messages
            return self.value(expr, ANYTHING)
        is_short = isinstance(expr, Var) or (expr.size <= _LONG and type(expr) in (Const, Op, Load, Address))
        return self.spell(expr, within) if is_short else self.labelled(expr)

    def spell(self, expr: Expr, within: int) -> str:
        match expr:
            case Var():
                return self.name(expr)
            case Const(value, dtype):
                if dtype == BOOL:
                    return str(bool(value))
                return _number(value) if dtype in (INT32, FLOAT32) else f"{dtype}({_number(value)})"
            case Load(buffer, indices):
                return f"{self.name(buffer)}[{self.values(indices)}]"
            case Address(buffer, indices):
                return f"&{self.name(buffer)}[{self.values(indices)}]"
            case Op("cast", (arg,), dtype) if not isinstance(arg, Const):
                return f"{dtype}({self.expr(arg)})"
            case Op("cast" | "bitcast" as name, (arg,), dtype):
                return f"{name}({self.expr(arg)}, {dtype})"
            case Op(name, (a, b) as args, dtype) if name in INFIX and dtype == syntax.result_type(name, args):
                symbol, strength = INFIX[name]
                text = f"{self.expr(a, strength + (strength == COMPARISON))} {symbol} {self.expr(b, strength + 1)}"
                return f"({text})" if strength < within else text
            case Op(name, args, dtype) if dtype == syntax.result_type(name, args):
                return f"{name}({self.values(args)})"
        return self.call(expr)

    def region(self, region: Region, slot: Slot) -> str | None:
        """None for a tile that has no short form here."""
        buffer, starts, axes = region.buffer, region.starts, list(region.axes)
        if region == build.whole(buffer) and slot.means_region(buffer):
            return self.name(buffer)
        if axes != [axis for axis in range(len(starts)) if axis in axes] or len(axes) != len(region.shape):
            return None
        if not axes and not slot.means_region(Load(buffer, ())):
            return None
        extents = dict(zip(axes, region.shape, strict=True))
        spans = (self.expr(s) + (f" +: {self.expr(extents[k])}" if k in extents else "") for k, s in enumerate(starts))
        return f"{self.name(buffer)}[{', '.join(spans)}]"

    def declaration(self, node: Var | Buffer) -> str:
        self.declared.add(node)
        name = self.name(node)
        if type(node) not in (Var, Buffer):
            return f"{name}: {self.call(node)}"
        if isinstance(node, Var):
            return f"{name}: {node.dtype}"
        text = f"{name}: {node.scope.value} {node.dtype}[{self.values(node.shape)}]"
        if node.memory:
            text += f" in {self.value(node.memory)}"
        if node.strides is not None:
            text += f" strides {self.value(node.strides)}"
        return f"{text} view of {self.name(node.base)}" if node.base else text

    def binders(self, variables: Iterable[Var]) -> str:
        """Variables where they are bound. The type is left out if it is int32."""
        variables = tuple(variables)
        self.declared.update(variables)
        return ", ".join(
            self.name(v) if type(v) is Var and v.dtype == INT32 else self.declaration(v) for v in variables
        )

    def call(self, node: Node) -> str:
        return f"{self.class_name(type(node))}({', '.join(self.arguments(node))})"

    def arguments(self, node: Node, apart: Collection[str | None] = (), below: Collection[str] = ()) -> Iterator[str]:
        """A node's fields, but for those written `apart` from the call, or in blocks `below` it.

        Leading expressions, tiles and strings go without their names.
        """
        form, positional = syntax.form_of(type(node)), True
        for name, field in form.fields.items():
            if name in apart or syntax.is_annotation(field):
                continue
            value = getattr(node, name)
            positional &= field.default is attrs.NOTHING and isinstance(value, Node | str)
            if name not in below and not _is_default(value, field):
                is_typed = fits(value, hints(type(node))[name])
                text = self.value(value, form.slots[name]) if is_typed else f"exactly({self.value(value, ANYTHING)})"
                yield text if positional else f"{name}={text}"
