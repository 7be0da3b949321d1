"""Where a call runs: the caller's context and stream, and the multiprocessors that those may use.

A stream runs its work in the context that made it. The default streams belong to whichever context is current, so
stream 0 of a green context is not stream 0 of the primary one, and a launch must never swap one context for the other.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from tilecore_cuda.runtime import driver
from tilecore_native.emitter import Emitter, address_of

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2  # these and 0 name a stream of the current context
_GREEN_CONTEXTS = 12050  # the release from which a stream names its green context
_RELAXED_CAPTURE = 2
# `CUdevResource`: its 32-bit words, with room to spare, and the one that counts multiprocessors.
_RESOURCE_WORDS, _COUNT_WORD, _SM_RESOURCE = 64, 24, 1


@functools.cache
def primary(device: int) -> int:
    """A device's primary context, which torch and CuPy use too."""
    driver.start()
    return int(driver.call("cuDevicePrimaryCtxRetain", driver.call("cuDeviceGet", device)))


@contextlib.contextmanager
def _pushed(context: int) -> Iterator[None]:
    driver.call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        driver.call("cuCtxPopCurrent_v2")


def using(device: int) -> contextlib.AbstractContextManager[None]:
    """Work on a device: in the caller's context if that is one of the device's, and else in the primary one."""
    is_there = driver.call("cuCtxGetCurrent") and driver.call("cuCtxGetDevice") == device
    return contextlib.nullcontext() if is_there else _pushed(primary(device))


def is_capturing(stream: int) -> bool:
    return stream > _LEGACY_STREAM and bool(driver.call("cuStreamIsCapturing", stream))


def is_capturing_on(device: int, stream: int) -> bool:
    """`is_capturing`, in a thread that may have no context."""
    with using(device):
        return is_capturing(stream)


@contextlib.contextmanager
def apart_from_captures() -> Iterator[None]:
    """Make calls that no stream orders. The driver would otherwise end any capture that is under way, in any thread."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def _owners(stream: int) -> tuple[int, int]:
    """A stream's ordinary context, and its green context or else zero."""
    if driver.version() < _GREEN_CONTEXTS:
        return driver.call("cuStreamGetCtx", stream), 0
    context, green = driver.call("cuStreamGetCtx_v2", stream)
    return context, green


class Place(NamedTuple):
    """What a launch depends on, of the thread's current context and of its stream."""

    device: int
    current: int
    context: int  # the stream's; for a green context, the primary one
    green: int  # the stream's green context, or zero
    multiprocessors: int
    is_primary: bool  # whether the primary context is both the current one and the stream's
    has_default_stream: bool  # whether the current context's default stream is known to be in this place

    @classmethod
    def of(cls, device: int, stream: int) -> Place:
        """The place of a stream. A context of its device must be current."""
        current, is_default = driver.call("cuCtxGetCurrent"), stream <= _PER_THREAD_STREAM
        own = (primary(device), 0)
        context, green = own if is_default and current == own[0] else _owners(0 if is_default else stream)
        count = driver.attribute(device, driver.Attribute.MULTIPROCESSOR_COUNT)
        if green:
            resource = (ctypes.c_uint32 * _RESOURCE_WORDS)()
            driver.call("cuGreenCtxGetDevResource", green, resource, _SM_RESOURCE)
            count = resource[_COUNT_WORD]
        is_primary = (context, green) == own and current == context
        return cls(device, current, context, green, count, is_primary, is_default or is_primary)

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Make the stream's own context current."""
        return _pushed(driver.call("cuCtxFromGreenCtx", self.green) if self.green else self.context)

    def emit_check(self, code: Emitter, is_pinned: str) -> None:
        """Native code that goes on only in this place, and under capture only if the byte at `is_pinned` is set.

        A default stream cannot be captured, so a call in one asks the driver for nothing but the current context.
        """

        def ask(name: str, *args: str) -> None:
            code.expect("eq", "i32", code.call("i32", address_of(driver.function(name)), *args), 0)

        first, second, stream = code.slot(), code.slot(), f"ptr {code.stream}"
        ask("cuCtxGetCurrent", f"ptr {first}")
        code.expect("eq", "i64", code.load("i64", first), self.current)
        is_named = code.let(f"icmp ugt i64 {code.let(f'ptrtoint {stream} to i64')}, {_LEGACY_STREAM}")
        if not self.has_default_stream:
            code.require(is_named)
        with code.when(is_named):
            if driver.version() < _GREEN_CONTEXTS:
                ask("cuStreamGetCtx", stream, f"ptr {first}")
            else:
                ask("cuStreamGetCtx_v2", stream, f"ptr {first}", f"ptr {second}")
                code.expect("eq", "i64", code.load("i64", second), self.green)
            code.expect("eq", "i64", code.load("i64", first), self.context)
            with code.when(code.let(f"icmp eq i8 {code.load('i8', is_pinned)}, 0")):
                ask("cuStreamIsCapturing", stream, f"ptr {first}")
                code.expect("eq", "i32", code.load("i32", first), 0)
        if self.green:  # a later green context may have the handle of one that was destroyed
            with code.kept_memory(4 * _RESOURCE_WORDS) as [resource]:
                ask("cuGreenCtxGetDevResource", f"i64 {self.green}", f"ptr {resource}", f"i32 {_SM_RESOURCE}")
                code.expect("eq", "i32", code.load("i32", resource, 4 * _COUNT_WORD), self.multiprocessors)


class _Allocation:
    """Memory that is given back once this object is gone."""


def allocate(size: int, device: int, stream: int) -> tuple[int, object]:
    """The address and owner of memory that is taken and freed in a stream's order, which a graph can capture."""

    def free() -> None:
        with using(device):
            driver.function("cuMemFreeAsync")(address, stream)

    with using(device):
        address, owner = driver.call("cuMemAllocAsync", max(size, 1), stream), _Allocation()
    weakref.finalize(owner, free)
    return address, owner
