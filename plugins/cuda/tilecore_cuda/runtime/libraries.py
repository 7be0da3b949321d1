"""Loaded cubins. The driver loads a library into each context that uses it, so one serves all devices and contexts.

A library lives as long as some kernel holds it, or for good once a graph has captured it. The collector may find it
dead at any moment, even within a capture, where unloading is an error. So it is unloaded when the next one is loaded.
"""

from __future__ import annotations

import ctypes
import weakref

from tilecore import forking
from tilecore_cuda.runtime import contexts, driver

_MAX_DYNAMIC_SHARED_SIZE_BYTES, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14  # of `CUfunction_attribute`

_lock = forking.ProcessLock()
_live: weakref.WeakValueDictionary[bytes, Library] = weakref.WeakValueDictionary()
_pinned: set[Library] = set()
_dead: list[int] = []


class Library:
    def __init__(self, cubin: bytes) -> None:
        self._handle = driver.call("cuLibraryLoadData", cubin, None, None, 0, None, None, 0)
        self._shared_bytes: dict[tuple[int, int], int] = {}  # what each kernel is allowed, on each device
        self.is_pinned = (ctypes.c_bool * 1)()  # native code reads it
        weakref.finalize(self, _dead.append, self._handle)

    def pin(self) -> None:
        """Never unload it: a graph holds its code, and may outlive every kernel."""
        _pinned.add(self)
        self.is_pinned[0] = True

    def kernel(self, symbol: str) -> int:
        """The `CUkernel` of a function, which can be launched in any context."""
        return int(driver.call("cuLibraryGetKernel", self._handle, symbol.encode()))

    def allow(self, kernel: int, device: int, shared_bytes: int, large_clusters: bool) -> None:
        """Raise a kernel's limits, in every context of a device."""
        settings = {_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: 1} if large_clusters else {}
        with _lock.held():
            most = settings[_MAX_DYNAMIC_SHARED_SIZE_BYTES] = max(
                shared_bytes, self._shared_bytes.get((kernel, device), 0)
            )
            for which, value in settings.items():
                driver.call("cuKernelSetAttribute", which, value, kernel, driver.call("cuDeviceGet", device))
            self._shared_bytes[kernel, device] = most


def load(cubin: bytes, stream: int) -> Library:
    """The library of a cubin, for a call in a stream. Kernels with equal cubins share one."""
    with _lock.held():
        while _dead and not contexts.is_capturing(stream):
            driver.function("cuLibraryUnload")(_dead.pop())
        return _live.get(cubin) or _live.setdefault(cubin, Library(cubin))
