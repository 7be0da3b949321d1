"""The few things that the standard library does in one way on POSIX systems and in another on Windows."""

from __future__ import annotations

import importlib
import os
import signal
import stat
import subprocess
from typing import IO, Any

#: Opening a named pipe with this flag does not wait for a writer. Windows has none in its folders.
NO_WAITING = getattr(os, "O_NONBLOCK", 0)


def _has_users() -> bool:
    """On Windows a file's status shows neither its owner nor who may write it, and a user's folders are private."""
    return hasattr(os, "geteuid")


def is_own(status: os.stat_result) -> bool:
    return not _has_users() or status.st_uid == os.geteuid()


def others_may_write(status: os.stat_result) -> bool:
    return _has_users() and bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def lock(file: IO[Any], against_threads: bool) -> None:
    """Wait until no other process has locked a file, and hold it until it is closed. Raises `OSError`.

    A lock that also keeps out this process's other threads passes to a forked child, and any other does not.
    """
    if hasattr(os, "lockf"):
        import fcntl

        (fcntl.flock if against_threads else fcntl.lockf)(file, fcntl.LOCK_EX)
    else:
        msvcrt = importlib.import_module("msvcrt")
        file.seek(0)
        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)  # it gives up after ten seconds


def kill_with_its_children(process: subprocess.Popen[Any]) -> None:
    """Kill a process that leads a session. On Windows, its children go on."""
    if hasattr(os, "killpg"):
        os.killpg(process.pid, signal.SIGKILL)
    else:
        process.kill()
