"""Finding the text of a function, in a file or in a notebook's cell.

The file may have been replaced since Python read it, so text is used only if it compiles to the function's code.
"""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import linecache
import os
import types
import warnings
from collections.abc import Iterator
from typing import Any

import attrs

from tilecore.errors import Loc, TileError
from tilecore.forking import ProcessLock
from tilecore.language import bytecode
from tilecore.memo import Memo

_PARSING = ProcessLock()


def parse(text: str, file: str = "<unknown>", mode: str = "exec") -> Any:
    """`ast.parse`, which early releases of Python 3.11 and 3.12 cannot do in two threads at once."""
    with _PARSING.held():
        return ast.parse(text, file, mode)


class SourceError(TileError):
    """A function's text cannot be read, or is no longer the text that Python ran."""


@attrs.frozen(cache_hash=True, slots=False)
class Source:
    """A function's text, padded to stand at its own lines."""

    text: str
    loc: Loc
    class_name: str | None
    flags: int
    enclosing_locals: frozenset[str]  # the variables of the functions around it
    file: File = attrs.field(eq=False)

    def parse(self) -> ast.FunctionDef:
        node = parse(self.text, self.loc.file).body[0]
        node = node.body[0] if isinstance(node, ast.If) else node
        if not isinstance(node, ast.FunctionDef):
            raise SourceError("a kernel or a macro is a function written with a plain `def`", self.loc)
        return node

    @functools.cached_property
    def annotated_names(self) -> frozenset[str]:
        """The variables and attributes in the annotations within the body, which Python leaves out of the code."""
        annotations = (node.annotation for node in ast.walk(self.parse()) if isinstance(node, ast.AnnAssign))
        parts = [part for annotation in annotations for part in ast.walk(annotation)]
        names = {part.id for part in parts if isinstance(part, ast.Name)}
        return frozenset(names | {part.attr for part in parts if isinstance(part, ast.Attribute)})

    @functools.cached_property
    def parameters(self) -> dict[str, Loc]:
        """Where each parameter is declared."""
        declared = (node for node in ast.walk(self.parse().args) if isinstance(node, ast.arg))
        return {node.arg: Loc(self.loc.file, node.lineno) for node in declared}


class File:
    """One version of a file's text, and what it compiles to."""

    def __init__(self, text: str, flags: int) -> None:
        self.text = text
        #: By name and first line: a function's code, and the variables of the functions around it.
        self.definitions: dict[tuple[str, int], tuple[types.CodeType, frozenset[str]]] = {}
        try:
            # Python warned when it read the file. Two threads in `catch_warnings` could leave all warnings off.
            with _PARSING.held(), warnings.catch_warnings(action="ignore"):
                module = compile(text, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        except (SyntaxError, ValueError):
            return
        pending = [(module, frozenset[str]())]
        for code, around in pending:
            self.definitions[code.co_name, code.co_firstlineno] = code, around
            inner = around.union(code.co_varnames, code.co_cellvars)
            pending += [(item, inner) for item in code.co_consts if isinstance(item, types.CodeType)]

    @functools.cached_property
    def assertion_lines(self) -> set[int]:
        found = (node for node in ast.walk(parse(self.text)) if isinstance(node, ast.Assert))
        return {line for node in found for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)}

    def defines(self, function: Any) -> bool:
        code = function.__code__
        own, _ = self.definitions.get((code.co_name, code.co_firstlineno), (None, None))
        if own is None or own == code:
            return own is not None
        is_instrumented = "@pytest_ar" in function.__globals__
        return bytecode.come_from_one_text(own, code, self.assertion_lines if is_instrumented else ())


_file = functools.lru_cache(maxsize=8)(File)

#: By the `id` of a code object, which each entry holds so that the `id` is not used again.
_SOURCES: Memo[int, tuple[types.CodeType, Source]] = Memo()
_PROVEN: Memo[int, tuple[types.CodeType, File]] = Memo()


def _versions(function: Any) -> Iterator[list[str]]:
    """The lines of a function's file as they are now, and as they were when last read."""
    name = function.__code__.co_filename
    remembered = linecache.getlines(name, function.__globals__)
    if os.path.isfile(name):
        yield linecache.updatecache(name, function.__globals__)
    yield remembered


def _proven_file(function: Any, flags: int, loc: Loc) -> File:
    """The text that a function was compiled from."""
    code = function.__code__
    if known := _PROVEN.get(id(code)):
        return known[1]
    texts = ["".join(lines) for lines in _versions(function) if lines]
    if not texts:
        raise SourceError(
            f"the source of `{code.co_name}` cannot be read; define kernels with `def`, in a file or a notebook", loc
        )
    for file in (_file(text, flags) for text in texts):
        if file.defines(function):
            record_text(code, file)
            return file
    raise SourceError(
        f"the source in {loc.file} has changed since `{code.co_name}` was defined; reload it, or start again", loc
    )


def source_of(function: Any) -> Source:
    code = getattr(function, "__code__", None)
    if code is None or code.co_name == "<lambda>":
        raise SourceError(f"expected a function written with `def`, but got {function!r}")
    if known := _SOURCES.get(id(code)):
        return known[1]
    loc, flags = Loc(code.co_filename, code.co_firstlineno), code.co_flags & __future__.annotations.compiler_flag
    file = _proven_file(function, flags, loc)
    lines = inspect.getblock([f"{line}\n" for line in file.text.split("\n")[loc.line - 1 :]])
    padding = "\n" * (loc.line - 2) + "if 1:\n" if lines[0][:1].isspace() else "\n" * (loc.line - 1)
    scopes = code.co_qualname.split(".")[:-1]
    classes = [name for name, after in zip(scopes, [*scopes[1:], ""], strict=False) if "<locals>" not in (name, after)]
    _, around = file.definitions[code.co_name, loc.line]
    source = Source(padding + "".join(lines), loc, classes[-1] if classes else None, flags, around, file)
    return _SOURCES.add(id(code), (code, source))[1]


def record_text(code: types.CodeType, file: File) -> None:
    """Remember the text of the functions within some code, which may be traced long after the file has changed."""
    for inner in bytecode.nested_code(code)[1:]:
        if inner.co_name.isidentifier():
            _PROVEN.add(id(inner), (inner, file))
