"""The trials behind `tilecore doctor`. Each runs in a process of its own, since a backend may crash or hang.

    python -m tilecore.probing FILE [TARGET]

appends a line of JSON to FILE for each finding, and one before each step, so that a death can be put down to a step.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import tilecore
from tilecore import plugins
from tilecore.context import Target
from tilecore.errors import TileError
from tilecore.targets import Backend, kind_of, missing_kinds, resolve_target
from tilecore.tools import run_tool, tool_timeout

_PATIENCE = 120.0  # seconds
_SIZE = 256

Record = Callable[..., None]


def findings(target: str = "") -> dict[str, Any]:
    """What a new process finds out about a kind of target, or else about the plugins.

    If it does not finish, "death" says why, and "step" what it was doing.
    """
    with tempfile.NamedTemporaryFile("r", prefix="tilecore-") as file:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        patience = tool_timeout() if os.environ.get("TILECORE_TOOL_TIMEOUT") else _PATIENCE
        command = [sys.executable, "-P", "-m", __name__, file.name, target]
        try:
            done = run_tool(command, env=environment, timeout=patience)
            how = signal.strsignal(-done.returncode) if done.returncode < 0 else f"status {done.returncode}"
            death = " ".join([f"the process ended ({how})", *done.stderr.strip().splitlines()[-1:]])
        except TileError:
            death = f"it gave no answer in {patience:g} s"
        found = {name: value for line in file for name, value in json.loads(line).items()}
    return found if found.get("step") == "done" else found | {"death": death}


def _reason(error: Exception) -> str:
    return error.message if isinstance(error, TileError) else f"{type(error).__name__}: {error}"


def _survey(record: Record) -> None:
    for plugin in plugins.installed():
        record(step=f"importing {plugin}")
        with contextlib.suppress(Exception):  # the registry says why
            importlib.import_module(plugin.module)
    record(step="asking the plugins for their targets")
    found = plugins.registry()
    states = dict.fromkeys(found.plugins, "") | {plugin: f"disabled: {why}" for plugin, why in found.disabled.items()}
    aliases = {alias for kind in found.targets.unambiguous() for alias in kind.aliases}
    record(
        plugins=[(each.name, f"{each.distribution} {each.version}", state) for each, state in sorted(states.items())],
        targets=sorted(found.targets.keys() - aliases),
        missing=missing_kinds(),
        step="choosing the default target",
    )
    try:
        record(default=str(resolve_target()))
    except Exception as error:
        record(default=f"none: {_reason(error)}")


def _program() -> Any:
    import tilecore.language as T

    def probe(value: T.float32, Out: T.Tensor((_SIZE,), "float32")):  # type: ignore[no-untyped-def, valid-type]
        with T.Kernel(1, threads=32):
            for i in T.Parallel(_SIZE):
                Out[i] = value * 2

    return T.prim_func(probe)


def _in_full(name: str) -> Target:
    """A kind's own architecture or, where only a device could tell that, its simulator's."""
    try:
        return resolve_target(name)
    except TileError:
        if not (simulator := kind_of(name).simulator):
            raise
        return resolve_target(Target(name, resolve_target(simulator).arch))


def _try_target(record: Record, name: str) -> None:
    step, toolchains = "compiles", []
    record(step=step)
    try:
        backend = Backend(_in_full(name))
        record(target=str(backend.target))
        tilecore.disable_cache()
        kernel = tilecore.compile(_program(), 1, backend.target)
        record(compiles="yes", step=(step := "runs"))
        is_right = kernel(1.5).tolist() == [3] * _SIZE
        record(runs="yes" if is_right else "no: a trial kernel gave a wrong result")
    except Exception as error:
        record(**{step: f"no: {_reason(error)}"})
    record(step="toolchains")
    with contextlib.suppress(Exception):  # the compile has said why
        backend = Backend(_in_full(name))
        for tool, toolchain in backend.toolchains().items():
            try:
                state = ", ".join(f"{key} {value}" for key, value in backend.identity(toolchain).items()) or "built in"
            except Exception as error:
                state = f"unavailable: {_reason(error)}"
            toolchains.append((tool, state))
            record(toolchains=toolchains)


def _append(path: str, **found: Any) -> None:
    with open(path, "a") as file:
        file.write(json.dumps(found) + "\n")


def main(path: str, target: str) -> None:
    warnings.simplefilter("ignore")
    record = functools.partial(_append, path)
    if target:
        _try_target(record, target)
    else:
        _survey(record)
    record(step="done")


if __name__ == "__main__":
    main(*sys.argv[1:])
