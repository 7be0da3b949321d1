"""Errors, and the source locations that they point at."""

from __future__ import annotations

import linecache

import attrs

__all__ = [
    "AlignmentError", "ArgumentError", "CheckError", "GradientWarning", "InternalError", "KernelWarning", "Loc",
    "ParseError", "TileError", "TuningWarning", "UnsupportedError",
]  # fmt: skip


@attrs.frozen
class Loc:
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def quote(self) -> str:
        """The location, followed by the line's text where that can still be read."""
        text = linecache.getline(self.file, self.line).strip()
        return f"{self}\n    {text}" if text else str(self)


class TileError(Exception):
    """Base of every error that a user can cause."""

    def __init__(self, message: str, loc: Loc | None = None) -> None:
        super().__init__(message, loc)
        self.message = message
        self.loc = loc

    def __str__(self) -> str:
        return self.message if self.loc is None else f"{self.message}\n  at {self.loc.quote()}"


class UnsupportedError(TileError):
    """A legal program uses something that its target cannot do."""


class ParseError(TileError):
    """Text is not valid IR. `loc` and `column`, which counts from one, say where; `source` is that line."""

    def __init__(self, message: str, loc: Loc | None = None, column: int = 1, source: str = "") -> None:
        super().__init__(message, loc)
        self.column, self.source = column, source

    @property
    def line(self) -> int:
        return self.loc.line if self.loc else 0

    def __str__(self) -> str:
        start = max(self.column - 60, 0)
        excerpt = "".join(each if each.isprintable() else " " for each in self.source[start : start + 116])
        return f"{self.loc}:{self.column}: {self.message}\n    {excerpt}\n    {' ' * (self.column - 1 - start)}^"


class ArgumentError(TileError):
    """A call's arguments do not fit the kernel."""


class AlignmentError(ArgumentError):
    """Some arrays start on addresses that the compiled code cannot take, though other code could."""

    #: Which of the call's arguments they are.
    positions: frozenset[int] = frozenset()


class CheckError(TileError):
    """A checking target caught a running kernel in a mistake, such as a race."""


class KernelWarning(UserWarning):
    """A kernel compiles, but may give wrong results, as where threads may race."""


class GradientWarning(UserWarning):
    """Autograd wants a gradient through a kernel that has none, and takes the kernel's results for constants."""


class TuningWarning(UserWarning):
    """A tuned function runs a configuration that no search chose for its arguments, or cannot keep a record."""


class InternalError(Exception):
    """A fault of the compiler or of a plugin, never of the kernel's author."""
