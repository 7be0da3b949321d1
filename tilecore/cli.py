"""The `tilecore` command."""

from __future__ import annotations

import argparse
import inspect
import platform
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence

import tilecore
from tilecore import cache
from tilecore.errors import InternalError, TileError
from tilecore.options import declared_options
from tilecore.pipeline import Pipeline
from tilecore.plugins import PluginWarning, registry
from tilecore.targets import Backend, install_hint, missing_kinds, resolve_target
from tilecore.text import aligned, size_of


def _section(title: str, rows: Iterable[Sequence[str]]) -> None:
    print(title, *(f"  {line}" for line in aligned(rows)), "", sep="\n")


def _describe_target(name: str) -> Iterator[tuple[str, str]]:
    try:
        backend = Backend(resolve_target(name))
        toolchains = backend.toolchains()
        usable = backend.kind.is_usable()
    except (TileError, InternalError) as error:
        yield name, str(error)
        return
    yield str(backend.target), "can run here" if usable else "cannot run here: no device or driver for it was found"
    for tool in toolchains:
        try:
            state = ", ".join(f"{key} {value}" for key, value in backend.identity(toolchains[tool]).items())
        except TileError as error:
            yield "", f"toolchain {tool}: unavailable: {error}"
        else:
            yield "", f"toolchain {tool}: {textwrap.shorten(state, 100, placeholder=' ...') or 'built in'}"


def doctor(_: argparse.Namespace) -> int:
    """List the plugins, targets and toolchains, and say how to get what is missing."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PluginWarning)
        found = registry()
    print(f"tilecore {tilecore.__version__}, Python {platform.python_version()}, {sys.platform}\n")
    states = dict.fromkeys(found.plugins, "") | {plugin: f"disabled: {why}" for plugin, why in found.disabled.items()}
    _section("Plugins", ((p.name, f"{p.distribution} {p.version}", state) for p, state in sorted(states.items())))
    aliases = {alias for kind in found.targets.unambiguous() for alias in kind.aliases}
    rows = [row for name in sorted(found.targets.keys() - aliases) for row in _describe_target(name)]
    _section("Targets", rows + [(kind, f"not installed. {install_hint(kind)}") for kind in missing_kinds()])
    print(f"Default target: {resolve_target()}\nCache: {cache.root()}")
    return 1 if found.disabled else 0


def passes(arguments: argparse.Namespace) -> int:
    """List a target's passes in the order that they run, then the other installed passes, and the options."""
    backend = Backend(resolve_target(arguments.target))
    offers, default = backend.passes(), Pipeline.default(backend.target).names

    def row(name: str) -> tuple[str, ...]:
        summary = (inspect.getdoc(offers[name]) or "").partition("\n")[0]
        phase = getattr(getattr(offers[name], "phase", None), "name", "")
        return name, phase.lower(), offers.origin(name).distribution, summary

    _section(f"The pipeline of {backend.target}", map(row, default))
    if others := sorted(offers.keys() - default):
        _section("Also available", map(row, others))
    options = sorted(declared_options().unambiguous(), key=lambda option: option.key)
    _section("Options that plugins declare", ((option.key, repr(option.default), option.help) for option in options))
    return 0


def manage_cache(arguments: argparse.Namespace) -> int:
    """Show the cache's folder and size, or remove its kernels."""
    if arguments.action == "clear":
        cache.clear()
    entries = cache.entries()
    size = f"{size_of(sum(entry.size for entry in entries))} of {size_of(cache.limit())}"
    print(*aligned([("folder", cache.root()), ("kernels", str(len(entries))), ("size", size)]), sep="\n")
    if entries and arguments.action == "clear":
        raise TileError("some entries could not be removed")
    return 0


def run(arguments: argparse.Namespace) -> int:
    """Run a script in which `import tilelang` gives tilecore."""
    from tilecore import compat

    compat.run(arguments.script, arguments.target, arguments.arguments)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tilecore", description="A compiler for tile kernels.")
    parser.add_argument("--version", action="version", version=f"tilecore {tilecore.__version__}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = {}
    for name, command in {"doctor": doctor, "passes": passes, "cache": manage_cache, "run": run}.items():
        commands[name] = choices.add_parser(name, help=command.__doc__, description=command.__doc__)
        commands[name].set_defaults(command=command)
    commands["passes"].add_argument("target", nargs="?", help="such as cpu or cuda:sm_90a")
    commands["cache"].add_argument("action", choices=("info", "clear"))
    commands["run"].add_argument("--target", help="compile every kernel for this target, whichever it names")
    commands["run"].add_argument("script")
    commands["run"].add_argument("arguments", nargs=argparse.REMAINDER, default=[], help="passed to the script")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except TileError as error:
        if arguments.command is run and sys.argv[0] == arguments.script:
            raise  # the traceback shows where in the script
        print(f"tilecore: {error}", file=sys.stderr)
        return 1
