"""What the profiler and the tuner need of a kind of hardware: arrays, a clock, and a way to wait for its work.

`Device` itself is the host. A plugin for other hardware hands over a subclass through `tilecore_devices`, and it serves
every target that lists its DLPack type in `TargetKind.devices`.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import platform
import sys
import time
from collections.abc import Callable
from typing import Any

__all__ = ["HOST", "Device", "Timer", "processors"]

#: Makes a given number of calls, and returns the milliseconds that each took.
Timer = Callable[[int], list[float]]


def processors() -> int:
    """How many processors this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Device:
    """A kind of device. The tuner sends it to other processes, so it must pickle."""

    dlpack_type = 1
    #: The type of `torch.device` that its arrays have.
    torch_type = "cpu"

    def describe(self) -> str:
        """What a time depends on, of the current device, such as its model. Empty if the machine has none."""
        model = platform.machine()
        with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
            model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), model)
        return f"{model}, {os.environ.get('TILECORE_NUM_THREADS') or processors()} threads"

    def software(self) -> dict[str, str]:
        """The versions of the libraries and drivers that it is reached through, by name, for a report."""
        return {}

    def current(self) -> int:
        """The number of the current device."""
        return 0

    def start(self, number: int) -> None:
        """Make a device current, and pay now for whatever its first use costs."""

    def address(self, number: int) -> str:
        """Text that is equal in two processes of one machine if they mean the same device."""
        return f"{self.torch_type}:{number}"

    def random(self, shape: tuple[int, ...], normal: bool) -> Any:
        """Floats on the current device, standard normal or else uniform in [0, 1), as a torch or NumPy array."""
        if torch := sys.modules.get("torch"):
            return (torch.randn if normal else torch.rand)(shape, device=self.torch_type)
        import numpy as np

        return (np.random.standard_normal if normal else np.random.random_sample)(shape)

    def from_host(self, array: Any) -> Any:
        """A NumPy array's values, as an array that kernels on the current device take."""
        if self.torch_type == "cpu":
            return array
        return importlib.import_module("torch").from_numpy(array).to(self.torch_type)

    def to_host(self, array: Any) -> Any:
        """An array's values in NumPy, once the work that writes them is over."""
        import numpy as np

        return np.asarray(array if self.torch_type == "cpu" else array.cpu())

    def is_in_use(self) -> bool:
        """Whether this process may have given it work. `do_bench` then times on it. Asking must not start it."""
        return False

    def is_capturing(self) -> bool:
        """Whether the current stream is being recorded as a graph. The tuner then runs nothing of its own."""
        return False

    def synchronize(self) -> None:
        """Wait until the current device has finished the work in all its streams."""

    def timer(self, function: Callable[[], object], method: str) -> Timer:
        """A timer of calls that put work in the current stream. `method` is the `backend` of `do_bench`.

        This one serves every method: it reads the host's clock, up to the end of the device's work.
        """

        def time_one_call() -> float:
            start = time.perf_counter()
            function()
            self.synchronize()
            return (time.perf_counter() - start) * 1e3

        return lambda count: [time_one_call() for _ in range(count)]


HOST = Device()
