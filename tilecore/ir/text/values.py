"""Reading values: expressions, tiles, declarations, and any other node from its fields."""

from __future__ import annotations

import ast
import contextlib
import difflib
import enum
import math
import struct
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn, TypeVar

import attrs

from tilecore.errors import Loc, ParseError
from tilecore.ir import build, fields
from tilecore.ir.dtypes import BOOL, DTYPES, FLOAT32, INT32, DType
from tilecore.ir.expr import Address, Buffer, Const, Expr, Load, Memory, Node, Op, Region, Scope, Var
from tilecore.ir.kernel import FrozenMap
from tilecore.ir.layout import Digit
from tilecore.ir.ops import OPS
from tilecore.ir.text import syntax
from tilecore.ir.text.scopes import Scopes
from tilecore.ir.text.syntax import ANYTHING, COMPARISON, EXPRESSIONS, Slot
from tilecore.ir.text.tokens import Cursor, Token

__all__: list[str] = []

T = TypeVar("T")

MAX_DIGITS = 100
#: Of an expression: how deep it is, and how many nodes it has as a tree.
MAX_DEPTH, MAX_SIZE = 256, 1 << 24

_OPERATORS = {symbol: (name, strength) for name, (symbol, strength) in syntax.INFIX.items()}
_SCOPES = {scope.value: scope for scope in Scope}


class ValueReader(Cursor):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.classes: dict[str, type] = dict(syntax.CORE_CLASSES)
        self.scopes = Scopes()
        #: The first use of each name that has yet to be bound.
        self.unbound: dict[str, Token] = {}
        self._depths: dict[Expr, int] = {}
        self._labelled: dict[int, tuple[Any, int]] = {}
        self._open: set[int] = set()
        self._definitions = self._find_definitions()

    def _find_definitions(self) -> dict[tuple[bool, str], int]:
        """Where each name is first declared and each label defined, so that either can be used before that."""
        found: dict[tuple[bool, str], int] = {}
        braces = 0
        for position, token in enumerate(self.tokens[:-2]):
            braces += (token.text == "{") - (token.text == "}")
            mark, after = self.tokens[position + 1 : position + 3]
            if token.kind == "label" and mark.text == ":=":
                if found.setdefault((True, token.text), position) != position:
                    self.fail(f"{token.text} is defined twice", token)
            elif token.is_name and mark.text == ":" and after.kind == "word" and not braces:
                found.setdefault((False, token.text), position)
        return found

    @contextlib.contextmanager
    def _at(self, position: int, use: Token) -> Iterator[None]:
        if position in self._open:
            self.fail(f"{use.text} is defined in terms of itself", use)
        self._open.add(position)
        resume, self.position = self.position, position
        yield
        self.position = resume
        self._open.remove(position)

    def unknown(self, what: str, token: Token, known: Collection[str]) -> NoReturn:
        near = difflib.get_close_matches(token.text[:100], sorted(known)[:2000], n=1)
        self.fail(f"unknown {what} {token}" + (f". Did you mean {near[0]!r}?" if near else ""), token)

    def separated(self, item: Callable[[], T], closing: str) -> list[T]:
        """Items with commas between them, up to and including a closing bracket."""
        items = []
        while not self.accept(closing):
            items.append(item())
            if not self.accept(",") and self.peek().text != closing:
                self.fail(f"expected ',' or {closing!r}, and found {self.peek()}")
        return items

    def value(self, slot: Slot = ANYTHING) -> Any:
        start, value = self.peek(), self._infix(slot, 0)
        if type(value) in (bool, int, float) and slot.means_constant(value):
            return self._operand(value, start)
        if isinstance(value, Buffer | Load) and slot.means_region(value):
            return build.whole(value) if isinstance(value, Buffer) else build.point(value.buffer, value.indices)
        return value

    def typed(self, hint: Any) -> Any:
        """A value that must have a type."""
        start, value = self.peek(), self.value(Slot(fields.classes_in(hint)))
        if not fields.fits(value, hint):
            self.fail(f"expected a value of type {fields.describe(hint)}", start)
        return value

    def expr(self) -> Expr:
        start = self.peek()
        return self._operand(self._infix(EXPRESSIONS, 0), start)

    def _operand(self, value: Any, start: Token) -> Expr:
        if type(value) in (bool, int, float):
            return self._constant(value, {bool: BOOL, int: INT32, float: FLOAT32}[type(value)], start)
        if not isinstance(value, Expr):
            hint = f"; an element of it is {start.text}[...]" if isinstance(value, Buffer) else ""
            self.fail(f"expected a scalar expression{hint}", start)
        return value

    def _constant(self, number: float, dtype: DType, start: Token) -> Const:
        if dtype.is_float:
            return Const(float(number), dtype) if not math.isfinite(number) else build.const(float(number), dtype)
        if isinstance(number, float) or not dtype.limits[0] <= number <= dtype.limits[1]:
            self.fail(f"{number} is not a value of {dtype}; a constant of another type is written `int64(1)`", start)
        return Const(int(number), dtype)

    def _limited(self, expr: Expr, start: Token) -> Expr:
        depth = self._depths[expr] = 1 + max((self._depths.get(each, 1) for each in expr.operands), default=0)
        if depth > MAX_DEPTH or expr.size > MAX_SIZE:
            self.fail(f"an expression may be {MAX_DEPTH} deep, and have {MAX_SIZE:,} nodes; name a part of it", start)
        return expr

    def _operation(self, name: str, args: tuple[Expr, ...], token: Token) -> Expr:
        if (dtype := syntax.result_type(name, args)) is None:
            self.fail(f"the operands of {name} must number {OPS[name].arity}, not {len(args)}", token)
        return self._limited(Op(name, args, dtype), token)

    def _infix(self, slot: Slot, least: int) -> Any:
        start, left, last = self.peek(), self._atom(slot), 0
        while (token := self.peek()).text in _OPERATORS and _OPERATORS[token.text][1] >= least:
            name, strength = _OPERATORS[self.take().text]
            if strength == last == COMPARISON:
                self.fail("comparisons do not chain; join them with `and`", token)
            left, start, last = self._operand(left, start), self.peek(), strength
            left = self._operation(name, (left, self._operand(self._infix(EXPRESSIONS, strength + 1), start)), token)
        if token.text in (">", ">="):
            self.fail(f"the IR has no {token}; exchange the operands, and use {token.text.replace('>', '<')!r}")
        return left

    def _atom(self, slot: Slot) -> Any:
        if self.peek().is_name:
            return self._named(slot)
        token = self.take()
        match token.kind, token.text:
            case "number" | "string", _:
                return self._literal(token)
            case "label", _:
                return self._label(token)
            case _, "-" if self.peek().kind == "number" or self.peek().text == "inf":
                return -self._atom(slot)
            case _, "&":
                if not isinstance(element := self._named(ANYTHING), Load):
                    self.fail("`&` takes the address of an element", token)
                return self._limited(Address(element.buffer, element.indices), token)
            case _, "(" if self.peek(1).text == ":=" and self.peek().kind == "label":
                value = self._label(self.peek())
                self.position = self._labelled[self.position][1]
                self.expect(")")
                return value
            case _, "(":
                items = self.separated(lambda: self._item(slot), ")")
                return items[0] if len(items) == 1 and self.tokens[self.position - 2].text != "," else tuple(items)
            case _, "{":
                return FrozenMap(self.separated(lambda: self._entry(slot), "}"))
        return self.fail(f"expected a value, and found {token}", token)

    def _literal(self, token: Token) -> Any:
        if token.kind == "number":
            if len(token.text) > MAX_DIGITS:
                self.fail(f"a number may have {MAX_DIGITS} digits", token)
            return int(token.text) if token.text.isdigit() else float(token.text)
        try:
            with warnings.catch_warnings(action="error"):
                return ast.literal_eval(token.text)
        except (SyntaxError, ValueError):
            self.fail("a string has the escapes of Python's", token)

    def _item(self, slot: Slot) -> Any:
        start, value = self.peek(), self.value(slot)
        if not self.accept(":"):
            return value
        if type(value) is not int:
            self.fail("a layout's digit is `extent:stride`, in integers", start)
        return Digit(value, self.typed(int))

    def _entry(self, slot: Slot) -> tuple[Any, Any]:
        key = self.value(slot)
        self.expect(":")
        return key, self.value(slot)

    def _label(self, use: Token) -> Any:
        if (position := self._definitions.get((True, use.text))) is None:
            self.fail(f"{use.text} is never defined, as `({use.text} := ...)` would", use)
        if position not in self._labelled:
            with self._at(position, use):
                self.position += 2
                value = self.value()
                if not isinstance(value, Node) or type(value).__eq__ is not object.__eq__:
                    self.fail("only an expression, or a node that compares by identity, has a label", use)
                self._labelled[position] = value, self.position
        return self._labelled[position][0]

    def _named(self, slot: Slot) -> Any:
        token, name = self.peek(), self.name()
        if token.kind == "word":
            if self.accept("("):
                return self._call(name, token)
            if self.accept("."):
                return self._member(self._class(token, enum.Enum), self.take(), str)
            if name in syntax.VALUE_WORDS:
                return syntax.VALUE_WORDS[name]
            if slot.enumeration:
                return self._member(slot.enumeration, token, str.lower)
        node = self._lookup(name, token)
        if not self.accept("["):
            return node
        if not isinstance(node, Buffer):
            buffers = [name for name, known in self.scopes.first.items() if isinstance(known, Buffer)]
            self.unknown("buffer", token, buffers)
        spans = self.separated(lambda: (self.expr(), self.expr() if self.accept("+:") else None), "]")
        starts, extents = tuple(start for start, _ in spans), {k: n for k, (_, n) in enumerate(spans) if n}
        if extents:
            return Region(node, starts, tuple(extents), tuple(extents.values()))
        return self._limited(Load(node, starts), token)

    def _lookup(self, name: str, token: Token) -> Var | Buffer:
        if found := self.scopes.find(name):
            return found
        if (position := self._definitions.get((False, token.text))) is None:
            self.unbound.setdefault(name, token)  # a later loop may bind it
            return self.scopes.first.setdefault(name, Var(name, INT32))
        with self._at(position, token):
            return self.scopes.first.setdefault(name, self.declaration()[1])

    def _class(self, token: Token, base: type[T]) -> type[T]:
        choices = {name: cls for name, cls in self.classes.items() if issubclass(cls, base)}
        return choices.get(token.text) or self.unknown("class", token, choices)

    def _member(self, cls: type[enum.Enum], token: Token, spelt: Callable[[str], str]) -> enum.Enum:
        members = {spelt(name): member for name, member in cls.__members__.items()}
        return members[token.text] if token.text in members else self.unknown(cls.__name__, token, members)

    def _call(self, name: str, token: Token) -> Any:
        if name in OPS and name not in ("cast", "bitcast"):
            return self._operation(name, tuple(self.separated(self.expr, ")")), token)
        cls = self.classes.get(name)
        if cls and issubclass(cls, Node):
            node = self.construct(cls, self.arguments(cls), token)
            return self._limited(node, token) if isinstance(node, Expr) else node
        if not cls and name not in (*DTYPES, "cast", "bitcast", "nan", "Loc"):
            self.unknown("function", token, {*OPS, *DTYPES, *self.classes})
        match name, *self.separated(self.value, ")"):
            case _, bool() | int() | float() as number if name in DTYPES:
                return self._constant(number, DTYPES[name], token)
            case _, Expr() as value if name in DTYPES:
                return self._limited(Op("cast", (value,), DTYPES[name]), token)
            case "cast" | "bitcast", value, DType() as dtype:
                return self._limited(Op(name, (self._operand(value, token),), dtype), token)
            case "nan", str(bits):
                return self.guarded(lambda: struct.unpack(">d", bytes.fromhex(bits))[0], token)
            case "Loc", str(file), int(line):
                return Loc(file, line)
            case _, value if cls:
                return self.guarded(lambda: cls(value), token)
        return self.fail(f"{name} does not take these arguments", token)

    def guarded(self, make: Callable[[], T], token: Token) -> T:
        """Call a constructor, which may refuse its arguments in any way."""
        try:
            return make()
        except ParseError:
            raise
        except Exception as error:
            self.fail(f"{token.text} cannot be built: {error}", token)

    def arguments(self, cls: type, apart: Collection[str | None] = ()) -> dict[str, Any]:
        """The fields of a class, up to and including the closing bracket."""
        form, found = syntax.form_of(cls), dict[str, Any]()
        names = [name for name, field in form.fields.items() if name not in apart and not syntax.is_annotation(field)]

        def argument() -> None:
            token = self.peek()
            if self.peek(1).text == "=":
                name = self.name() if token.text in names else self.unknown(f"field of {cls.__name__}", token, names)
                self.expect("=")
            elif list(found) == names[: len(found)] != names:
                name = names[len(found)]
            else:
                self.fail(f"expected the name of a field of {cls.__name__}: {', '.join(names) or 'it has none'}")
            if name in found:
                self.fail(f"{name} is given twice", token)
            if (self.peek().text, self.peek(1).text) == ("exactly", "("):
                self.position += 1
                found[name] = self.value()
            else:
                found[name] = self.typed(fields.hints(cls)[name])

        self.separated(argument, ")")
        return found

    def construct(self, cls: type[T], values: dict[str, Any], token: Token) -> T:
        own = syntax.form_of(cls).fields
        if missing := [name for name, field in own.items() if field.default is attrs.NOTHING and name not in values]:
            self.fail(f"{token.text} needs {' and '.join(missing)}", token)
        return self.guarded(lambda: cls(**{str(own[name].alias): value for name, value in values.items()}), token)

    def declaration(self, is_optional: bool = False) -> tuple[str, Var | Buffer]:
        """`name: type`, as a new variable or buffer. If the type `is_optional`, it is int32 by default."""
        start, name = self.peek(), self.name()
        if is_optional and (self.peek().text, self.peek(1).kind) != (":", "word"):
            return name, Var(name, INT32)
        self.expect(":")
        if self.peek(1).text == "(":
            return name, self.typed(Var | Buffer)
        scope, word = _SCOPES[self.take().text] if self.peek().text in _SCOPES else None, self.take()
        dtype = DTYPES.get(word.text) or self.unknown("type", word, [*DTYPES, *(() if scope else _SCOPES)])
        if scope is None:
            return name, Var(name, dtype)
        self.expect("[")
        shape = tuple(self.separated(self.expr, "]"))
        memory = self.value() if self.accept("in") else None
        strides = self.typed(tuple[Expr, ...]) if self.accept("strides") else None
        base = None
        if self.accept("view"):
            self.expect("of")
            base = self.typed(Buffer)
        if not isinstance(memory, Memory | None):
            self.fail(f"what follows `in` must be a plugin's memory, in the declaration of {name}", start)
        return name, Buffer(name, shape, dtype, scope, strides, base, memory=memory, loc=self.loc(start))
