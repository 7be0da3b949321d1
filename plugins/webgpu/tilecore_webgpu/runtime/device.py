"""The adapter as the profiler and the tuner see it. Nothing here loads wgpu until it is needed."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

from tilecore.device import HOST, Device, Timer
from tilecore.errors import TileError
from tilecore_webgpu.options import DLPACK_WEBGPU, KIND

_ADAPTER = "tilecore_webgpu.runtime.adapter"
#: The most dispatches that are submitted together.
_BATCH = 512


def _adapter() -> Any:
    from tilecore_webgpu.runtime.adapter import adapter

    return adapter()


class WebGpuDevice(Device):
    dlpack_type = DLPACK_WEBGPU

    def describe(self) -> str:
        try:
            return f"{_adapter().info['device']} through {_adapter().info['backend_type']}"
        except TileError:
            return ""

    def software(self) -> dict[str, str]:
        from tilecore_webgpu.runtime.adapter import version

        return {"wgpu": version(), "driver": _adapter().info["description"]}

    def start(self, number: int) -> None:
        if number:
            raise TileError("a process has one WebGPU adapter, number 0; WGPUPY_WGPU_ADAPTER_NAME says which")
        self.synchronize()

    def address(self, number: int) -> str:
        return KIND

    def from_host(self, array: Any) -> Any:
        """Kernels take the host's arrays too, and only those can be views."""
        from tilecore_webgpu.runtime.arrays import to_device

        return to_device(array) if array.flags.c_contiguous else array

    def is_in_use(self) -> bool:
        return _ADAPTER in sys.modules and bool(sys.modules[_ADAPTER].is_in_use())

    def synchronize(self) -> None:
        _adapter().synchronize()

    def timer(self, function: Callable[[], object], method: str) -> Timer:
        """Replays the dispatches of one call, back to back, which leaves out Python and copies to and from the host.

        Each call is given the mean. The method "wall", and a function that dispatches nothing, get the host's clock.
        """
        with _adapter().recording() as dispatches:
            function()
        if not dispatches:
            return HOST.timer(function, method)
        if method == "wall":
            return super().timer(function, method)

        def seconds(count: int) -> float:
            commands = _adapter().encode(dispatches * count)
            self.synchronize()
            start = time.perf_counter()
            _adapter().submit(commands)
            self.synchronize()
            return time.perf_counter() - start

        def measure(count: int) -> list[float]:
            batch = max(_BATCH // len(dispatches), 1)
            total = sum(seconds(min(batch, count - done)) for done in range(0, count, batch))
            return [1e3 * total / max(count, 1)] * count

        return measure
