"""What the printer and the parser agree on: the words of the text form, and how a class's fields become arguments."""

from __future__ import annotations

import enum
import functools
import re
from typing import Any, NamedTuple

import attrs

from tilecore.ir import (
    combining,
    composites,
    expr,
    kernel,
    layout,
    precision,
    reductions,
    schedule,
    sorting,
    stmt,
    tiles,
)
from tilecore.ir.dtypes import BOOL, DTYPES, DType
from tilecore.ir.expr import Buffer, Const, Expr, Load, Node, Region, Var
from tilecore.ir.fields import classes_in, hints
from tilecore.ir.ops import OPS
from tilecore.ir.stmt import Stmt

__all__: list[str] = []

VERSION = 1
WORD = r"[^\W\d]\w*"

#: Each infix operation's symbol, and how tightly it binds.
INFIX = {
    "or": ("or", 1), "and": ("and", 2), "eq": ("==", 3), "ne": ("!=", 3), "lt": ("<", 3), "le": ("<=", 3),
    "bit_or": ("|", 4), "bit_xor": ("^", 5), "bit_and": ("&", 6), "shl": ("<<", 7), "shr": (">>", 7),
    "add": ("+", 8), "sub": ("-", 8), "mul": ("*", 9), "div": ("/", 9), "floordiv": ("//", 9), "floormod": ("%", 9),
}  # fmt: skip
COMPARISON = 3

#: The words that stand for a value. A variable with such a name is written in backquotes.
VALUE_WORDS: dict[str, Any] = {"True": True, "False": False, "None": None, **DTYPES}
VALUE_WORDS |= {word: float(word) for word in ("inf", "nan")}

#: The classes that need no `from ... import`.
CORE_CLASSES: dict[str, type] = {
    name: value
    for module in (combining, composites, expr, kernel, layout, precision, reductions, schedule, sorting, stmt, tiles)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, Node | enum.Enum) and name in module.__all__
}


def verb_of(name: str) -> str:
    """What a statement is called, given its class's name: `SyncWarp` is `sync_warp`."""
    return "range" if name == "For" else re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()


#: The words that a plugin's class, or its verb, must keep clear of.
RESERVED = frozenset({*VALUE_WORDS, *OPS, *CORE_CLASSES, *map(verb_of, CORE_CLASSES), "Loc", "exactly", "for", "else"})


def result_type(name: str, args: tuple[Expr, ...]) -> DType | None:
    """The type that an operation has if the text does not say. None if it must be said."""
    if name not in OPS or name in ("cast", "bitcast") or len(args) != OPS[name].arity:
        return None
    return BOOL if OPS[name].predicate else args[-1].dtype


class Slot(NamedTuple):
    """What a field's type lets the text leave unsaid. In `range(8)` the 8 is a constant, and in `stages=2` an int."""

    classes: tuple[type, ...] = (object,)

    def takes(self, cls: type) -> bool:
        return issubclass(cls, self.classes)

    def means_constant(self, number: float) -> bool:
        return self.takes(Const) and not self.takes(type(number))

    def means_region(self, value: Buffer | Load) -> bool:
        """Whether a buffer stands for all of itself, or an element for a tile with no axes."""
        return self.takes(Region) and not self.takes(type(value))

    @property
    def enumeration(self) -> type[enum.Enum] | None:
        """The class whose members a bare word names."""
        found = {cls for cls in self.classes if issubclass(cls, enum.Enum)}
        return found.pop() if len(found) == 1 and not self.takes(Var) and not self.takes(Buffer) else None


ANYTHING, EXPRESSIONS, OPERANDS = Slot(), Slot((Expr,)), Slot((Expr, Region))

#: The fields of a launch that are not among its arguments.
LAUNCH_FIELDS_APART = ("name", "blocks", "thread", "resident", "body", "layouts", "swizzles", "placement", "schedule")


class Form(NamedTuple):
    """A class's fields, as `for binder in verb(arguments): body` shows them."""

    fields: dict[str, attrs.Attribute[Any]]
    slots: dict[str, Slot]
    binder: str | None
    body: str | None

    @property
    def binds_several(self) -> bool:
        return self.binder is not None and tuple in self.slots[self.binder].classes


@functools.cache
def _form(cls: type) -> Form:
    fields = {field.name: field for field in attrs.fields(cls) if field.init}
    slots = {name: Slot(classes_in(hints(cls)[name])) for name in fields}
    binders = [name for name, field in fields.items() if field.metadata.get("binding")]
    bodies = [name for name, slot in slots.items() if {tuple, Stmt} <= set(slot.classes)]
    body = "body" if "body" in fields else next(iter(bodies), None)
    return Form(fields, slots, binders[0] if len(binders) == 1 else None, body)


def form_of(cls: type) -> Form:
    return _form(cls)


def is_annotation(field: attrs.Attribute[Any]) -> bool:
    """Whether a field is the source location that every statement may have."""
    return field.name == "loc" and field.kw_only
