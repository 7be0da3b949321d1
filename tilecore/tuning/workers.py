"""Processes that can be killed. Unlike those of `multiprocessing`, they do not import the user's script again."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tilecore import cache
from tilecore.errors import TileError

R = TypeVar("R")

_START = "import sys; sys.path[:] = sys.argv[2:]; from tilecore.tuning.workers import serve; serve(int(sys.argv[1]))"


class Failure(Exception):
    """Why a piece of work gave no result."""

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        if isinstance(error, Failure):
            return error
        text = str(error) if isinstance(error, TileError) else f"{type(error).__name__}: {error}"
        is_short = re.search(r"out.?of.?memory|no space left", text, re.IGNORECASE)
        return (Passing if is_short or isinstance(error, MemoryError | OSError) else cls)(text)


class Passing(Failure):
    """The machine may be the cause, as when its memory was full, so another try may succeed."""


class ProcessLost(Passing):
    """The work timed out or its process ended."""


class Worker:
    """One process, started at once, and again whenever it has had to be ended. It does not outlive this object."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection[Any, Any]] | None = self._start()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection[Any, Any]]:
        ours, theirs = multiprocessing.Pipe()
        environment = os.environ | ({} if cache.is_enabled() else {"TILECORE_CACHE_SIZE": "0"})
        with theirs:
            command = [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._end = weakref.finalize(self, _kill, process, ours)
        return process, ours

    def call(self, timeout: float, function: Callable[..., R], *args: Any) -> R:
        """Run a function that the process can import. Whatever goes wrong is a `Failure`."""
        process, connection = self._running = self._running or self._start()
        try:
            connection.send_bytes(pickle.dumps((function, args)))
            if not connection.poll(timeout):
                self.close()
                raise ProcessLost(f"it did not finish in {timeout:g} s")
            result: R | Failure = connection.recv()
        except (EOFError, OSError):
            self.close()
            code = process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"status {code}"
            raise ProcessLost(f"its process ended: {cause}") from None
        if isinstance(result, Failure):
            raise result
        return result

    def close(self) -> None:
        self._running = None
        self._end()


def _kill(process: subprocess.Popen[bytes], connection: Connection[Any, Any]) -> None:
    """After a fork, the child only closes its copy of the pipe: `Popen` signals no process that it cannot wait for."""
    process.kill()
    process.wait()
    connection.close()


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve(descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    connection: Connection[Any, Any] = Connection(descriptor)
    while True:
        try:
            message = connection.recv_bytes()
        except (EOFError, OSError):
            return
        try:
            function, args = pickle.loads(message)
            connection.send(function(*args))
        except Exception as error:
            connection.send(Failure.of(error))
