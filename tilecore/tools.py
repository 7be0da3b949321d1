"""Running other programs: never through a shell, and never without a time limit."""

from __future__ import annotations

import contextlib
import math
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence

from tilecore import system
from tilecore.errors import TileError

__all__ = ["DEFAULT_TIMEOUT", "run_tool", "tool_timeout"]

DEFAULT_TIMEOUT = 300.0


def tool_timeout() -> float:
    """The seconds that a program may take."""
    text = os.environ.get("TILECORE_TOOL_TIMEOUT") or str(DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise TileError(f"TILECORE_TOOL_TIMEOUT must be a positive, finite number of seconds, not {text!r}")


def run_tool(
    argv: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a program and capture its output. The caller checks the exit status.

    `env`, if given, is its whole environment. A program that is missing, or that stalls for `timeout` seconds (by
    default, `tool_timeout()`), is a `TileError`.
    """
    if isinstance(argv, str):
        raise TypeError("run_tool takes a list of arguments, not a command line")
    command, timeout = [os.fspath(part) for part in argv], timeout or tool_timeout()
    try:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that its children can be killed with it
        )
    except OSError as error:
        raise TileError(f"cannot run {command[0]}: {error}") from error
    with process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):
                system.kill_with_its_children(process)
            if isinstance(error, subprocess.TimeoutExpired):
                raise TileError(
                    f"`{shlex.join(command)}` did not finish in {timeout:g} s, and was killed. "
                    "If it is only slow, raise TILECORE_TOOL_TIMEOUT."
                ) from None
            raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
