"""The `tilecore` command."""

from __future__ import annotations

import argparse
import inspect
import platform
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tilecore
from tilecore import cache, opt, probing
from tilecore.device import processors
from tilecore.errors import TileError
from tilecore.options import declared_options
from tilecore.pipeline import Pipeline
from tilecore.targets import Backend, install_hint, resolve_target
from tilecore.text import aligned, size_of


def _section(title: str, rows: Iterable[Sequence[str]]) -> None:
    print(title, *(f"  {line}" for line in aligned(rows)), "", sep="\n")


def _describe_target(name: str, found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    answers = {found.get("step", "compiles"): f"no: {found['death']}"} if "death" in found else {}
    answers = {"runs": "no: nothing could be compiled to try"} | answers | dict(found)
    yield found.get("target", name), f"compiles: {' '.join(answers['compiles'].split())}"
    yield "", f"runs: {' '.join(answers['runs'].split())}"
    for tool, state in found.get("toolchains", ()):
        brief = state if state.startswith("unavailable") else textwrap.shorten(state, 100, placeholder=" ...")
        yield "", f"toolchain {tool}: {brief}"
    if found.get("step") == "toolchains":
        yield "", f"a toolchain is unavailable: {found['death']}"


def doctor(_: argparse.Namespace) -> int:
    """List the plugins, try to compile and to run a kernel on each target, and say how to get what is missing."""
    print(f"tilecore {tilecore.__version__}, Python {platform.python_version()}, {sys.platform}\n", flush=True)
    survey = probing.findings()
    if "plugins" not in survey:
        raise TileError(f"{survey.get('step', 'starting Python')} failed: {survey['death']}")
    _section("Plugins", survey["plugins"])
    with ThreadPoolExecutor(processors()) as pool:
        trials = zip(survey["targets"], pool.map(probing.findings, survey["targets"]), strict=True)
        rows = [row for name, found in trials for row in _describe_target(name, found)]
    _section("Targets", rows + [(kind, f"not installed. {install_hint(kind)}") for kind in survey["missing"]])
    print(f"Default target: {survey.get('default') or 'none: ' + survey['death']}\nCache: {cache.root()}")
    return 1 if any(state for *_, state in survey["plugins"]) else 0


def conform(arguments: argparse.Namespace) -> int:
    """Run the conformance suite on a target's own device, and write a report to send to its maintainers."""
    from tilecore import conforming

    return 0 if conforming.run(arguments.target, arguments.case, arguments.device, arguments.output) else 1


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


def optimize(arguments: argparse.Namespace) -> int:
    """Read a kernel's IR as text, run the passes named, and print the IR that they leave."""
    opt.run(arguments)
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


def new(arguments: argparse.Namespace) -> int:
    """Start a pass or a backend: write an installable project, with its tests, into a new folder."""
    from tilecore import skeletons

    folder = skeletons.write(arguments.kind, arguments.name)
    print(f'Wrote {folder}. To install and test it:\n  cd {folder}\n  pip install -e ".[test]"\n  pytest')
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tilecore", description="A compiler for tile kernels.")
    parser.add_argument("--version", action="version", version=f"tilecore {tilecore.__version__}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = {}
    functions = {
        "doctor": doctor,
        "conform": conform,
        "passes": passes,
        "opt": optimize,
        "new": new,
        "cache": manage_cache,
        "run": run,
    }
    for name, command in functions.items():
        commands[name] = choices.add_parser(name, help=command.__doc__, description=command.__doc__)
        commands[name].set_defaults(command=command)
    commands["conform"].add_argument("target", help="such as cuda or ascend:a2")
    commands["conform"].add_argument("--case", action="append", default=[], help="run only this case; may be repeated")
    commands["conform"].add_argument("--device", type=int, default=0, help="the device's number (default: 0)")
    commands["conform"].add_argument("--output", help="the report's file (default: a new one in this folder)")
    commands["passes"].add_argument("target", nargs="?", help="such as cpu or cuda:sm_90a")
    opt.add_arguments(commands["opt"])
    commands["cache"].add_argument("action", choices=("info", "clear"))
    commands["run"].add_argument("--target", help="compile every kernel for this target, whichever it names")
    commands["run"].add_argument("script")
    commands["run"].add_argument("arguments", nargs=argparse.REMAINDER, default=[], help="passed to the script")
    commands["new"].add_argument("kind", choices=("pass", "backend"))
    commands["new"].add_argument("name", help="of the pass or the target, and of the folder, such as fold-scales")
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
