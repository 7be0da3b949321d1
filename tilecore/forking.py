"""Surviving `os.fork()`. A child has only the thread that forked, so any lock that another thread held stays held.

Our own locks are a `ProcessLock`, which is new in each child. Locks that we cannot renew, such as those of Python's
imports and of LLVM, must be free at the fork: it waits for the other threads to leave their `postponed` blocks and
to finish any import that tilecore began, and takes each lock that was given to `hold_during_fork`.
"""

from __future__ import annotations

import _imp
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

__all__ = ["ProcessLock", "hold_during_fork", "postponed"]

IS_FREE_THREADED = "t" in getattr(sys, "abiflags", "")  # whether this build of Python can run with no GIL

_PATIENCE = 5.0  # seconds, after which a fork goes ahead: the other thread may be waiting for the one that forks
_CACHED_PROPERTY = functools.cached_property.__get__.__code__

_entrance = threading.Lock()
_busy: dict[int, threading.Event] = {}  # by thread, an event that is set when it leaves its block
_locks: list[AbstractContextManager[Any]] = []
_held = contextlib.ExitStack()


class ProcessLock:
    """`with lock.held():` excludes the other threads of this process. It may be nested."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def held(self) -> AbstractContextManager[Any]:
        return self._by_process.setdefault(os.getpid(), threading.RLock())


def hold_during_fork(lock: AbstractContextManager[Any]) -> None:
    """Have each fork take a lock first, and release it in both processes."""
    _locks.append(lock)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Make other threads' forks wait for the end of this block, which may import modules or call a compiler."""
    if (thread := threading.get_ident()) in _busy:
        yield
        return
    done = threading.Event()
    try:
        with _entrance:
            _busy[thread] = done
        yield
    finally:
        _busy.pop(thread, None)
        done.set()


def _holds_a_lock_of_pythons(frame: FrameType | None) -> bool:
    """Whether a thread is within an import or a `cached_property`, on tilecore's behalf."""
    is_locked = is_ours = False
    while frame:
        is_locked |= frame.f_code.co_name == "_find_and_load" or frame.f_code is _CACHED_PROPERTY
        is_ours |= str(frame.f_globals.get("__name__")).startswith("tilecore")
        frame = frame.f_back
    return is_locked and is_ours


def _another_thread_imports() -> bool:
    own = threading.get_ident()
    if IS_FREE_THREADED:  # a running thread's frames change as they are read, so any module's lock counts
        locks = [reference() for reference in list(sys.modules["_frozen_importlib"]._module_locks.values())]
        return any(lock is not None and lock.owner != own for lock in locks)
    return any(_holds_a_lock_of_pythons(frame) for thread, frame in sys._current_frames().items() if thread != own)


def _stop_imports(deadline: float) -> None:
    """Take the lock that every import begins with, at a moment when no other thread is in the midst of one."""
    while True:
        with contextlib.ExitStack() as attempt:
            _imp.acquire_lock()
            attempt.callback(_imp.release_lock)
            if time.monotonic() > deadline or not _another_thread_imports():
                _held.push(attempt.pop_all())
                return
        time.sleep(0.002)


def _before_fork() -> None:
    _held.enter_context(_entrance)
    deadline = time.monotonic() + _PATIENCE
    for thread, done in list(_busy.items()):
        if thread != threading.get_ident():
            done.wait(deadline - time.monotonic())
    _stop_imports(deadline)
    for lock in _locks:
        _held.enter_context(lock)


def _after_fork() -> None:
    _held.pop_all().close()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
    os.register_at_fork(after_in_child=_busy.clear)
