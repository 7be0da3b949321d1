"""`tilecore opt`: read a kernel, run passes on it, and print it."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import importlib
import inspect
import json
import os
import re
import sys
from typing import Any

import attrs

from tilecore import ir
from tilecore.compiler import compile, lower
from tilecore.context import Pass, Phase, Target
from tilecore.errors import InternalError, TileError
from tilecore.ir.printer import show
from tilecore.ir.text.tokens import MAX_CHARACTERS
from tilecore.ir.verify import VerifyError
from tilecore.pipeline import Pipeline, offered
from tilecore.plugins import suggest
from tilecore.running import is_foreign
from tilecore.targets import resolve_target

#: A pass in a list: its name, and any options in brackets.
_PASS = re.compile(r"""\s*([^,()]+?)\s*(?:\(((?:'[^']*'|"[^"]*"|[^'"])*?)\))?\s*(?:,|$)""")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="IR as text; - for standard input; or FILE.py:NAME for a T.prim_func")
    add("--passes", default="", help="such as a,b or 'a(limit=4)'; MODULE:CLASS or FILE.py:CLASS if not installed")
    add("--until", metavar="PASS", help="first run the target's own passes up to and including this one")
    add("--target", help="the default is the one in the text's history, or else the default target")
    add("--set", action="append", default=[], metavar="KEY=JSON", help="an entry of pass_configs; may be repeated")
    add("--locations", action="store_true", help="print each statement's file and line")
    add("--compile", action="store_true", help="then finish the compile, and print the generated source")


def run(arguments: argparse.Namespace) -> None:
    kernel = _read(arguments.file)
    target = resolve_target(arguments.target or (kernel.history.target if kernel.history else None))
    kernel = attrs.evolve(kernel, configs=kernel.configs | dict(map(_setting, arguments.set)))
    passes = _passes(arguments.passes, target)
    if arguments.until:
        kernel = lower(kernel, target, until=arguments.until)
    try:
        for one in passes:  # one at a time, so that any order goes, and a pass may be named twice
            kernel = lower(kernel, target, pipeline=Pipeline([one], target))
    except VerifyError as error:  # a traceback would show only the verifier
        raise TileError(str(error)) from None
    except InternalError as error:
        if kernel.level is not ir.Level.TILE or is_foreign(one) or getattr(one, "phase", 0) <= Phase.LAYOUT:
            raise
        advice = "It may need the passes before it, which --until runs"
        raise TileError(f"{str(error).splitlines()[0]}. {advice}") from None
    print(
        compile(kernel, target=target).get_kernel_source()
        if arguments.compile
        else show(kernel, locations=arguments.locations)
    )


def _setting(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        return key, json.loads(value)
    except ValueError:
        raise TileError(f"--set takes KEY=JSON, such as tl.enable_fast_math=true, not {text!r}") from None


def _read(path: str) -> ir.Kernel:
    if re.fullmatch(r".+\.py(:\w+)?", path):
        if not isinstance(kernel := _defined(path), ir.Kernel):
            raise TileError(f"{path} is not a T.prim_func")
        return kernel
    try:
        with open(0 if path == "-" else path, encoding="utf-8-sig", closefd=path != "-") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise TileError(f"cannot read {path}: {reason}") from None
    return ir.parse(text, "<stdin>" if path == "-" else path)


def _defined(place: str) -> Any:
    """The value that `MODULE:NAME` or `FILE.py:NAME` names. It imports that module."""
    home, colon, name = place.rpartition(":")
    if not colon:
        raise TileError(f"name what to take from {place}, as in {place}:main")
    if home.endswith(".py"):
        if not os.path.isfile(home):
            raise TileError(f"cannot read {home}: there is no such file")
        folder, home = os.path.split(os.path.abspath(home.removesuffix(".py")))
        sys.path.insert(0, folder)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            module = importlib.import_module(home)
    except ModuleNotFoundError as error:
        raise TileError(f"cannot import {home}: {error}") from None
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise TileError(f"{home} defines no {name}.{suggest(name, vars(module))}") from None


def _passes(text: str, target: Target) -> list[Pass]:
    found, position = list[Any](), 0
    while text[position:].strip():
        if not (item := _PASS.match(text, position)):
            raise TileError(f"--passes takes a list such as a,b(limit=4), and cannot read {text[position:]!r}")
        name, options, position = item[1], _options(item[2] or ""), item.end()
        one: Any = _defined(name) if ":" in name else next(offered(target, [name]))
        try:
            found.append(one(**options) if inspect.isclass(one) else attrs.evolve(one, **options) if options else one)
        except (TypeError, attrs.exceptions.NotAnAttrsClassError) as error:
            raise TileError(f"the pass {name!r} cannot be given those options: {error}") from None
    return found


def _options(text: str) -> dict[str, Any]:
    with contextlib.suppress(SyntaxError, ValueError):
        match ast.parse(f"f({text})", mode="eval").body:
            case ast.Call(ast.Name(), [], keywords):
                return {str(each.arg): ast.literal_eval(each.value) for each in keywords}
    raise TileError(f"a pass's options are written name=literal, unlike {text!r}")
