"""Cutting text into tokens, and a cursor over them.

Each logical line begins with a token of the kind "line", whose text is its indentation. As in Python, a line goes on
while a bracket is open, and `#` begins a comment.
"""

from __future__ import annotations

import bisect
import json
import re
from typing import NamedTuple, NoReturn

from tilecore.errors import Loc, ParseError
from tilecore.ir.text.syntax import WORD

__all__: list[str] = []

MAX_CHARACTERS = 16 << 20
MAX_BRACKETS = 200

_TOKEN = re.compile(
    rf"""[^\S\n]*+(?:\#[^\n]*+)?(?:
      (?P<line>\n[^\S\n]*+)
    | (?P<string>b?(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"))
    | (?P<word>{WORD})
    | (?P<number>[0-9]++(?:\.[0-9]*+)?(?:[eE][-+]?[0-9]++)?)
    | (?P<quoted>`(?:[^`\\\n]|\\.)*+`)
    | (?P<label>\$\w+)
    | (?P<symbol>\+:|:=|->|//|<<|>>|[=!<>]=|[-+*/%&|^<>=:,.@()\[\]{{}}])
    | (?P<other>.)
    )""",
    re.VERBOSE,
)
_CLOSING = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    kind: str
    text: str
    offset: int

    def __str__(self) -> str:
        return "the end of the line" if self.kind == "line" else repr(self.text[:40])

    @property
    def is_name(self) -> bool:
        return self.kind in ("word", "quoted")


class Cursor:
    def __init__(self, text: str, file: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise ParseError(f"the text is longer than the limit of {MAX_CHARACTERS:,} characters", Loc(file, 1))
        self.file, self.position = file, 0
        self.source = "\n" + re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")) + "\n"
        self._breaks = [found.start() for found in re.finditer("\n", self.source)]
        self.tokens = self._cut()
        #: The position of the token that ends the text. It reads as a line with no indentation.
        self.end = len(self.tokens) - 1

    def _cut(self) -> list[Token]:
        tokens: list[Token] = []
        opened: list[Token] = []
        for found in _TOKEN.finditer(self.source):
            kind = str(found.lastgroup)
            token = Token(kind, found[kind], found.start(kind))
            if kind == "line":
                if not opened:  # it replaces a blank line's token, but for the place where errors point
                    offset = tokens.pop().offset if tokens and tokens[-1].kind == "line" else token.offset
                    tokens.append(Token(kind, token.text[1:].expandtabs(), offset))
                continue
            if kind == "other":
                self.fail("this quote is never closed" if token.text in "'\"`" else f"unexpected {token}", token)
            if token.text in _CLOSING:
                opened.append(token)
                if len(opened) > MAX_BRACKETS:
                    self.fail(f"brackets are nested deeper than the limit of {MAX_BRACKETS}", token)
            elif token.text in (")", "]", "}"):
                if not opened:
                    self.fail(f"{token} closes nothing", token)
                if _CLOSING[(last := opened.pop()).text] != token.text:
                    self.fail(f"{token} does not close the {last} of line {self.loc(last).line}", token)
            tokens.append(token)
        if opened:
            self.fail(f"{opened[-1]} is never closed", opened[-1])
        return tokens

    def loc(self, token: Token) -> Loc:
        return Loc(self.file, max(bisect.bisect_left(self._breaks, token.offset), 1))

    def fail(self, message: str, token: Token | None = None) -> NoReturn:
        token = token or self.peek()
        loc = self.loc(token)
        start, stop = self._breaks[loc.line - 1 : loc.line + 1]
        raise ParseError(message, loc, max(token.offset - start, 1), self.source[start + 1 : stop]) from None

    def peek(self, ahead: int = 0) -> Token:
        return self.tokens[min(self.position + ahead, self.end)]

    def take(self) -> Token:
        token = self.peek()
        self.position = min(self.position + 1, self.end)
        return token

    def accept(self, text: str) -> bool:
        if found := self.peek().text == text:
            self.position += 1
        return found

    def expect(self, *texts: str) -> None:
        for text in texts:
            if not self.accept(text):
                self.fail(f"expected {text!r}, and found {self.peek()}")

    def name(self, what: str = "a name") -> str:
        token = self.take()
        if not token.is_name:
            self.fail(f"expected {what}, and found {token}", token)
        try:
            return token.text if token.kind == "word" else str(json.loads(f'"{token.text[1:-1]}"'))
        except ValueError:
            self.fail("a name in backquotes has the escapes of a JSON string", token)
