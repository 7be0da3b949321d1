"""Reading a kernel: its header, its launches and their statements."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

from tilecore.errors import Loc
from tilecore.ir.expr import Buffer, Load, Var
from tilecore.ir.kernel import Decision, FrozenMap, History, Kernel, Launch, Note, Schedule
from tilecore.ir.layout import Layout, Swizzle
from tilecore.ir.stmt import Alloc, Body, If, Jump, Let, Level, Stmt, Store
from tilecore.ir.text import syntax
from tilecore.ir.text.classes import find_class
from tilecore.ir.text.tokens import Token
from tilecore.ir.text.values import ValueReader
from tilecore.ir.tiles import Parallel

__all__: list[str] = []

N = TypeVar("N", Var, Buffer)

MAX_NESTING = 100

_LEVELS = {str(level.name).lower(): level for level in Level}
#: The lines of a launch that give a buffer's entry in a table: the table's field, and the type of an entry.
_TABLES = {"layout": ("layouts", Layout), "swizzle": ("swizzles", Swizzle), "offset": ("placement", int)}
_KERNEL_LINES = ("launch", "declare", "scratch", "aligned", "unaligned", "in_place", "config", "note", "history")

_Declared = list[tuple[str, Var | Buffer]]


class Reader(ValueReader):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.verbs = self.known_verbs()
        self.indents = [0]
        #: Where each statement and launch begins, and where the kernel does, by their `id`.
        self.starts: dict[int, Token] = {}

    def known_verbs(self) -> dict[str, type[Stmt]]:
        return {syntax.verb_of(name): cls for name, cls in self.classes.items() if issubclass(cls, Stmt)}

    def declared(self, kind: type[N], found: tuple[str, Var | Buffer], start: Token, binds: bool = True) -> N:
        name, node = found
        if not isinstance(node, kind):
            self.fail(f"{name} must be {'a variable' if kind is Var else 'a buffer, with a scope and a shape'}", start)
        self.unbound.pop(name, None)
        return self.scopes.declare(name, node, binds)  # type: ignore[return-value]

    def end_of_line(self, start: Token) -> Loc:
        """The location that the line gives, or else its own."""
        loc = self.loc(start)
        if self.accept("@"):
            file = self.typed(str)
            self.expect(":")
            loc = Loc(file, self.typed(int))
        if self.peek().kind != "line":
            self.fail(f"expected the end of the line, and found {self.peek()}")
        return loc

    def lines(self) -> Iterator[Token]:
        """The first token of each line of an indented block."""
        indent = len(self.peek().text)
        if indent <= self.indents[-1]:
            self.fail("expected an indented block; an empty one is `pass`")
        self.indents.append(indent)
        if len(self.indents) > MAX_NESTING:
            self.fail(f"blocks are nested deeper than the limit of {MAX_NESTING}", self.peek(1))
        while len(self.peek().text) == indent:
            self.take()
            if self.peek(1).kind != "line" or not self.accept("pass"):
                yield self.peek()
        if len(self.peek().text) not in self.indents:
            self.fail("this indentation matches that of no enclosing block", self.peek(1))
        self.indents.pop()

    def body(self) -> Body:
        with self.scopes.block():
            return tuple([self.statement(start) for start in self.lines()])

    def further_block(self) -> Token | None:
        """Pass a line such as `else:`, if that comes next, and give its word."""
        line, word, colon, end = map(self.peek, range(4))
        if (len(line.text), word.kind, colon.text, end.kind) != (self.indents[-1], "word", ":", "line"):
            return None
        self.position += 3
        return word

    def statement(self, start: Token) -> Stmt:
        stmt = self.any_statement(start)
        self.starts[id(stmt)] = start
        return stmt

    def any_statement(self, start: Token) -> Stmt:
        after = self.peek(1)
        if after.text == "[":
            element = self.value()
            if not isinstance(element, Load):
                self.fail("only one element can be stored to; use `copy` or `fill` for a tile", start)
            self.expect("=")
            return Store(element.buffer, element.indices, self.expr(), loc=self.end_of_line(start))
        if start.text == "else" and self.peek(2).kind == "line":
            self.fail("this `else` follows no `if`")
        if after.text in (":", ",", "="):
            names = self.binders()
            self.expect("=")
            if len(names) > 1 or (self.peek().text in self.verbs and self.peek(1).text == "("):
                return self.from_fields(start, names)
            value = self.expr()
            if after.text == "=":
                names = [(names[0][0], Var(names[0][0], value.dtype))]
            return Let(self.declared(Var, names[0], start), value, loc=self.end_of_line(start))
        if start.text in ("break", "continue", "return"):
            return Jump(self.take().text, loc=self.end_of_line(start))  # type: ignore[arg-type]
        if self.accept("alloc"):
            found, init = self.declaration(), self.expr() if self.accept("=") else None
            return Alloc(self.declared(Buffer, found, start), init, loc=self.end_of_line(start))
        if self.accept("if"):
            condition = self.expr()
            self.expect(":")
            loc, then, word = self.end_of_line(start), self.body(), self.further_block()
            if word and word.text != "else":
                self.fail(f"expected 'else', and found {word}", word)
            return If(condition, then, self.body() if word else (), loc=loc)
        if not self.accept("for"):
            return self.from_fields(start, [])
        names = self.binders()
        self.expect("in")
        return self.from_fields(start, names)

    def binders(self) -> _Declared:
        found = [self.declaration(is_optional=True)]
        while self.accept(","):
            found.append(self.declaration(is_optional=True))
        return found

    def from_fields(self, start: Token, names: _Declared) -> Stmt:
        verb = self.take()
        cls = self.verbs.get(verb.text) or self.unknown("statement", verb, self.verbs)
        form = syntax.form_of(cls)
        if names and (not form.binder or (len(names) > 1 and not form.binds_several)):
            self.fail(f"{verb.text} binds {'one variable' if form.binder else 'nothing'}", start)
        self.expect("(")
        has_block = self.has_block()
        apart = (form.binder if names else None, form.body if has_block else None)
        values = self.parallel_arguments() if cls is Parallel else self.arguments(cls, apart)
        if has_block and not form.body:
            self.fail(f"{verb.text} has no body")
        self.accept(":")
        values["loc"] = self.end_of_line(start)

        def bind() -> None:
            if names and form.binder:
                variables = tuple(self.declared(Var, each, start) for each in names)
                values[form.binder] = variables if form.binds_several else variables[0]

        if not has_block:
            bind()
        with self.scopes.block():
            if has_block and form.body:
                bind()
                values[form.body] = self.body()
            while word := self.further_block():
                if word.text in values or word.text not in form.fields:
                    self.fail(f"{verb.text} has no further block named {word.text}", word)
                values[word.text] = self.body()
        return self.construct(cls, values, verb)

    def has_block(self) -> bool:
        """Whether a colon follows the arguments that have begun."""
        ahead, depth = 0, 1
        while depth:
            depth += (self.peek(ahead).text == "(") - (self.peek(ahead).text == ")")
            ahead += 1
        return self.peek(ahead).text == ":"

    def parallel_arguments(self) -> dict[str, Any]:
        extents = []
        while self.peek().text != ")" and self.peek(1).text != "=":
            extents.append(self.expr())
            if self.peek().text != ")":
                self.expect(",")
        return {"vars": (), "extents": tuple(extents), **self.arguments(Parallel, ("vars", "extents", "body"))}

    def launch(self, start: Token) -> Launch:
        name = self.name("the launch's name")
        self.expect("(")
        values = {"name": name, **self.arguments(Launch, syntax.LAUNCH_FIELDS_APART)}

        def index() -> Var:
            token = self.peek()
            return self.declared(Var, self.declaration(is_optional=True), token)

        self.expect("as", "blocks", "(")
        values["blocks"] = tuple(self.separated(index, ")"))
        self.expect(",", "thread")
        values["thread"] = index()
        if self.accept(","):
            self.expect("resident")
            values["resident"] = index()
        self.expect(":")
        values["loc"] = self.end_of_line(start)
        tables: dict[str, dict[Buffer, Any]] = {field: {} for field, _ in _TABLES.values()}
        body, decisions = [], []
        for first in self.lines():
            if not self.peek(1).is_name or first.text not in ("view", "schedule", *_TABLES):
                body.append(self.statement(first))
                continue
            if self.take().text == "view":
                self.declared(Buffer, self.declaration(), first)
            elif first.text == "schedule":
                decisions.append(self.typed(Decision))
            else:
                (field, hint), buffer = _TABLES[first.text], self.typed(Buffer)
                self.expect("=")
                tables[field][buffer] = self.typed(hint)
            self.end_of_line(first)
        values |= {field: FrozenMap(table) for field, table in tables.items()}
        launch = self.construct(Launch, values | {"body": tuple(body), "schedule": Schedule(tuple(decisions))}, start)
        self.starts[id(launch)] = start
        return launch

    def preamble(self) -> None:
        """The version, and the classes that come from plugins."""
        self.take()
        if [self.peek(k).text for k in range(3)] != ["tilecore", "ir", str(syntax.VERSION)]:
            self.fail(f"the text must begin with `tilecore ir {syntax.VERSION}`")
        self.position += 3
        self.end_of_line(self.peek())
        while (start := self.peek(1)).text == "from":
            self.position += 2
            module = self.name("a module")
            while self.accept("."):
                module += "." + self.name("a module")
            self.expect("import")
            self.imported(module)
            while self.accept(","):
                self.imported(module)
            self.end_of_line(start)
        self.take()
        self.verbs = self.known_verbs()

    def imported(self, module: str) -> None:
        token, name = self.peek(), self.name("a class")
        alias = self.name() if self.accept("as") else name
        if alias in self.classes or not syntax.RESERVED.isdisjoint((alias, syntax.verb_of(alias))):
            self.fail(f"{alias} has a meaning already; give the class another name with `as`", token)
        try:
            self.classes[alias] = find_class(module, name)
        except LookupError as error:
            self.fail(str(error), token)

    def parameter(self) -> Var | Buffer:
        token, (name, node) = self.peek(), self.declaration()
        if self.scopes.find(name) in self.parameters:
            self.fail(f"two parameters are named {name}", token)
        self.parameters.append(self.scopes.declare(name, node))
        return self.parameters[-1]

    def output(self) -> int:
        token, tensor = self.peek(), self.typed(Buffer)
        return self.parameters.index(tensor) if tensor in self.parameters else self.fail("expected a parameter", token)

    def kernel(self) -> Kernel:
        self.preamble()
        start = self.take()
        if start.text not in _LEVELS:
            self.fail(f"expected `tile kernel`, `scheduled kernel` or `machine kernel`, and found {start}", start)
        self.expect("kernel")
        name, self.parameters = self.name("the kernel's name"), list[Var | Buffer]()
        self.expect("(")
        params, outputs = tuple(self.separated(self.parameter, ")")), list[int]()
        while self.accept("," if outputs else "->"):
            outputs.append(self.output())
        self.expect(":")
        loc, found = self.end_of_line(start), {word: list[Any]() for word in _KERNEL_LINES}
        for first in self.lines():
            if first.text not in found:
                self.unknown("line of a kernel", first, found)
            found[first.text].append(self.kernel_line(self.take()))
        if self.position != self.end:
            self.fail("a text holds one kernel, and nothing after it", self.peek(1))
        for token in self.unbound.values():
            self.unknown("name", token, self.scopes.first.keys() - self.unbound.keys())
        kernel = Kernel(
            *(name, params, tuple(found["launch"]), tuple(outputs), tuple(found["scratch"])),
            *(FrozenMap(found["aligned"]), _LEVELS[start.text], tuple(found["note"]), tuple(found["in_place"])),
            configs=FrozenMap(found["config"]),
            unaligned=tuple(found["unaligned"]),
            history=next(reversed(found["history"]), None),
            loc=loc,
        )
        self.starts[id(kernel)] = start
        return kernel

    def kernel_line(self, first: Token) -> Any:
        if first.text == "launch":
            self.scopes.bound = {param for param in self.parameters if isinstance(param, Var)}
            with self.scopes.block():
                return self.launch(first)
        match first.text:
            case "declare":
                value: Any = self.scopes.declare(*self.declaration(), binds=False)
            case "scratch":
                value = self.declared(Buffer, self.declaration(), first)
            case "unaligned" | "note" | "history":
                value = self.typed({"unaligned": Buffer, "note": Note, "history": History}[first.text])
            case _:
                pairs = {"aligned": (Buffer, "=", int), "in_place": (Buffer, ",", Buffer), "config": (str, "=", Any)}
                left, mark, right = pairs[first.text]
                key = self.typed(left)
                self.expect(mark)
                value = key, self.typed(right)
        self.end_of_line(first)
        return value
