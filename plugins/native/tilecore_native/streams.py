"""Ordering a launch on a GPU with the work of the other libraries whose arrays it takes.

A call launches in the current stream of its first array's library. Take a torch tensor under stream 16, and then a CuPy
array under stream 24: the launch goes to 16, CuPy is told so as DLPack asks, and 24 is noted. The runtime then makes 16
wait for 24 before the launch, and 24 wait for 16 after it. A library that names no stream, such as JAX, is told too,
and its memory is held until the launch has ended.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilecore_native import arrays, dlpack
from tilecore_native.arrays import FOREIGN, Array, Device

__all__: list[str] = []


class Streams:
    """Reads the arrays of one call. It gathers the `other_streams` and the `borrowed` of its `Call`."""

    def __init__(self, is_capturing: Callable[[Device, int], bool]) -> None:
        self.others: dict[int, None] = {}
        self.borrowed: list[object] = []
        self._is_capturing = is_capturing
        self._first: tuple[arrays.Library, Any] | None = None

    def read(self, value: Any) -> Array:
        library = arrays.library_of(value)
        host, first = self._first = self._first or (library, value)
        if library is host and library is not FOREIGN:
            return library.read(value)
        kind, number = value.__dlpack_device__()
        if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            return library.read(value)
        device = Device(dlpack.CUDA, number)
        launch = own = host.stream(device, first) or dlpack.LEGACY_STREAM
        if is_named := library is not FOREIGN or bool(dlpack.exchange_of(type(value))):
            own = library.stream(device, value) or dlpack.LEGACY_STREAM
            if own == launch:
                return library.read(value, launch)
        # No wait may cross the edge of a capture. Whoever replays a graph sees to it that its inputs are ready.
        is_captured = launch != dlpack.LEGACY_STREAM and self._is_capturing(device, launch)
        if own != launch and self._is_capturing(device, own) == is_captured:
            self.others[own] = None
        elif own != launch and not is_captured:
            raise BufferError(
                "its library is capturing a graph, which would miss a launch in the stream of the first array's "
                "library; make the captured stream current in both"
            )
        array = library.read(value, None if is_captured else launch)
        if not is_named and not is_captured:
            self.borrowed.append(array.owner)
        return array
