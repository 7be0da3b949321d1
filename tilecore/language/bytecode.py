"""What a function's code says about it: the names that it uses, and whether another text compiles to it."""

from __future__ import annotations
import __future__

import dis
import functools
import itertools
import re
import types
from collections.abc import Container, Iterator
from typing import Any

import attrs

#: What can be asked of an array without reading its elements.
_METADATA = frozenset(
    ("shape", "dtype", "ndim", "device", "size", "stride", "strides", "numel", "dim", "itemsize", "element_size")
)
_NAMING = frozenset((*dis.hasname, *dis.haslocal, *dis.hasfree))
_IMMEDIATE = [dis.opmap[name] for name in ("BINARY_OP", "LOAD_SMALL_INT") if name in dis.opmap]  # the second from 3.14
_WITH_MEANINGFUL_ARGUMENT = _NAMING | {*dis.hasconst, *dis.hascompare, *_IMMEDIATE}


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    """A code object and all those defined within it."""
    found = [code]
    for outer in found:
        found += [item for item in outer.co_consts if isinstance(item, types.CodeType)]
    return found


def postpones_annotations(code: types.CodeType) -> bool:
    return bool(code.co_flags & __future__.annotations.compiler_flag)


@attrs.define
class Uses:
    """The names in some code, by how it uses them."""

    globals: set[str] = attrs.Factory(set)
    attributes: set[str] = attrs.Factory(set)
    modules: set[str] = attrs.Factory(set)  # that it imports
    assigned: set[str] = attrs.Factory(set)  # globals and attributes that it stores to
    strings: set[str] = attrs.Factory(set)  # constants that could name an attribute
    #: Variables and attributes whose value it uses for more than a test against None or a look at an array's shape.
    consumed: set[str] = attrs.Factory(set)

    def update(self, other: Uses) -> None:
        for mine, theirs in zip(attrs.astuple(self, recurse=False), attrs.astuple(other, recurse=False), strict=True):
            mine.update(theirs)

    def __len__(self) -> int:
        return sum(map(len, attrs.astuple(self, recurse=False)))


def _is_consumed_by(following: dis.Instruction) -> bool:
    if following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return following.argval not in _METADATA
    return not following.opname.endswith("_NONE") and (following.opname, following.argval) != ("LOAD_CONST", None)


@functools.lru_cache(maxsize=1024)
def uses_of(code: types.CodeType) -> Uses:
    """The names that a function, and those defined within it, use. The result is shared: do not change it."""
    uses = Uses()
    for part in nested_code(code):
        for this, following in itertools.pairwise(dis.get_instructions(part)):
            if this.opcode not in _NAMING:
                continue
            verb, _, place = this.opname.partition("_")
            names = this.argval if isinstance(this.argval, tuple) else (this.argval,)
            if this.opname == "IMPORT_NAME":
                uses.modules.update(names)
            elif this.opcode in dis.hasname:
                (uses.globals if place in ("GLOBAL", "NAME") else uses.attributes).update(names)
                uses.assigned.update(names if verb == "STORE" else ())
            if "LOAD" in this.opname and this.opname != "LOAD_CLOSURE":
                uses.consumed.update(names if _is_consumed_by(following) else names[:-1])
        constants = [item for each in part.co_consts for item in (each if isinstance(each, tuple) else (each,))]
        strings = [item for item in constants if isinstance(item, str)]
        uses.strings.update(filter(str.isidentifier, strings))
        if postpones_annotations(part):  # the annotations of the functions that it defines are among its strings
            mentioned = {name for text in strings if "(" in text or "[" in text for name in re.findall(r"\w+", text)}
            uses.update(Uses(globals=mentioned, attributes=mentioned))
    return uses


def _landmarks(code: types.CodeType, skipped_lines: Container[int]) -> Iterator[tuple[Any, ...]]:
    for part in nested_code(code):
        for instruction in dis.get_instructions(part):
            where = instruction.positions
            if where is None or where.lineno is None or where.lineno in skipped_lines:
                continue
            yield (where,)
            argument = instruction.argval
            if instruction.opname.startswith("UNARY"):
                yield where, instruction.opname
            elif instruction.opcode in _WITH_MEANINGFUL_ARGUMENT and not isinstance(argument, types.CodeType | None):
                yield where, argument if isinstance(argument, frozenset) else repr(argument)


def come_from_one_text(a: types.CodeType, b: types.CodeType, skipped_lines: Container[int] = ()) -> bool:
    """Whether two code objects have the same names, constants and operators at the same lines and columns.

    One text does not always give equal code: a notebook compiles it apart from its imports, pytest rewrites its
    assertions (pass their lines as `skipped_lines`), and a stored `.pyc` may be from another build of Python.
    """
    return a == b or set(_landmarks(a, skipped_lines)) == set(_landmarks(b, skipped_lines))
