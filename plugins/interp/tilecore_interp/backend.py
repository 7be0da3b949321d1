"""The interpreter as a backend. Its source is the printed IR, and its plan is the kernel itself."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from tilecore import ir
from tilecore.backend import Binary, Source
from tilecore.context import Option, PassContext
from tilecore.errors import TileError, UnsupportedError
from tilecore.ir import visit

KIND = "interp"
PASSES = ("sanitize", "lower-var-init", "find-roles", "privatize-fragments", "assign-threads")

CHECKS = Option("tilecore.interp.checks", True, "Report races and uninitialised values while interpreting.")
NO_RACE_CHECK = Option("tl.disable_data_race_check", False, "Do not report data races.")

_CORE_STATEMENTS = frozenset(
    value for value in vars(ir).values() if isinstance(value, type) and not issubclass(value, ir.Composite)
)


@attrs.frozen
class Checks(ir.Node):
    """Which mistakes to look for. On-chip bounds, assertions and deadlocks are always checked."""

    races: bool = True
    uninitialised: bool = True


def resolve_arch(arch: str) -> str:
    if arch:
        raise TileError(f"the target {KIND!r} has no architectures, so it cannot be '{KIND}:{arch}'")
    return arch


def _is_known(stmt: ir.Stmt) -> bool:
    return type(stmt) in _CORE_STATEMENTS or isinstance(stmt, ir.NumpyOp)


def _runnable(launch: ir.Launch) -> ir.Launch:
    """The launch in the core's statements alone, and without its schedule. Refuses what has no such form."""
    if launch.sources:
        raise UnsupportedError(f"the target {KIND!r} cannot run CUDA source (prelude, import_source)", launch.loc)
    body = visit.expanded(launch.body, _is_known)
    for stmt in visit.walk(body):
        if isinstance(stmt, ir.CallExtern):
            raise UnsupportedError(f"the target {KIND!r} cannot run call_extern (of {stmt.name})", stmt.loc)
        if not _is_known(stmt):
            name, package = type(stmt).__name__, type(stmt).__module__.partition(".")[0]
            raise UnsupportedError(f"the target {KIND!r} cannot run {name}, a statement of {package}", stmt.loc)
    return attrs.evolve(launch, body=body, schedule=ir.Schedule())


def generate(kernel: ir.Kernel, ctx: PassContext) -> Source:
    from tilecore.ir.printer import show

    kernel = visit.map_launches(kernel, _runnable)
    return Source(show(kernel), plan=(kernel, Checks(ctx[CHECKS] and not ctx[NO_RACE_CHECK], ctx[CHECKS])))


@attrs.frozen
class NoToolchain:
    """There is nothing to build."""

    name = "none"

    def identity(self) -> Mapping[str, str]:
        return {}

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        return ()

    def build(self, source: Source, ctx: PassContext) -> Binary:
        return Binary(source.text.encode())
