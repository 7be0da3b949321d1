"""Ordering a launch with other libraries' work, through events. The caller never waits.

Each function needs a context of the device to be current.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from collections.abc import Iterable

from tilecore_cuda.runtime import contexts, driver
from tilecore_cuda.runtime.contexts import Place

_SLEEPS, _UNTIMED = 1, 2  # of `CUevent_flags`

_kept: queue.SimpleQueue[tuple[int, int, list[object]]] = queue.SimpleQueue()


def _recorded(device: int, stream: int, flags: int) -> int:
    """A new event, after the work that a stream has so far."""
    with Place.of(device, stream).entered():  # an event can be recorded only in its own context
        event = int(driver.call("cuEventCreate", flags))
    driver.call("cuEventRecord", event, stream)
    return event


def wait(device: int, stream: int, other: int) -> None:
    """Make a stream wait for the work that another has so far."""
    event = _recorded(device, other, _UNTIMED)
    try:
        driver.call("cuStreamWaitEvent", stream, event, 0)
    finally:
        driver.call("cuEventDestroy_v2", event)


def keep_alive(device: int, stream: int, owners: Iterable[object]) -> None:
    """Hold on to some objects until a stream has done the work that it has so far."""
    _kept.put((device, _recorded(device, stream, _UNTIMED | _SLEEPS), list(owners)))
    _start_releasing()


@functools.cache
def _start_releasing() -> None:
    def release() -> None:
        while True:
            _outlive(*_kept.get())

    threading.Thread(target=release, name="tilecore-release", daemon=True).start()


def _outlive(device: int, event: int, owners: list[object]) -> None:
    """Let go of objects once an event has come. A fault of the launch is left for the program's next call."""
    with contextlib.suppress(driver.DriverError), contexts.using(device), contexts.apart_from_captures():
        driver.function("cuEventSynchronize")(event)
        owners.clear()  # here, where freeing their memory ends no capture
        driver.call("cuEventDestroy_v2", event)
