"""An NPU as the profiler and the tuner see it: arrays, streams and clocks, all through torch_npu."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from tilecore.device import Device, Timer
from tilecore.errors import TileError
from tilecore_ascend import DLPACK_DEVICE

_FLUSH_BYTES = 256 << 20  # an A2's L2 cache holds up to 192 MiB


def import_torch() -> Any:
    """torch, to which importing torch_npu adds `torch.npu` and the device type "npu"."""
    try:
        importlib.import_module("torch_npu")
    except ImportError as error:
        raise TileError(
            f"using an NPU needs torch_npu, which cannot be imported: {error}. Install it, and source CANN's "
            'set_env.sh. The target "ascend-sim:a2" needs no device.'
        ) from error
    return importlib.import_module("torch")


class NpuDevice(Device):
    dlpack_type = DLPACK_DEVICE
    torch_type = "npu"

    def describe(self) -> str:
        try:
            npu = import_torch().npu
        except TileError:
            return ""
        if not npu.is_available():
            return ""
        chip = npu.get_device_properties(npu.current_device())
        return f"{chip.name}, {getattr(chip, 'cube_core_num', 'unknown')} cube cores"

    def software(self) -> dict[str, str]:
        torch, torch_npu = import_torch(), sys.modules["torch_npu"]
        versions = {"torch": str(torch.__version__), "torch_npu": str(torch_npu.__version__)}
        return versions | {"CANN": torch.npu.utils.get_cann_version("CANN")}

    def current(self) -> int:
        return int(import_torch().npu.current_device())

    def start(self, number: int) -> None:
        torch = import_torch()
        torch.npu.set_device(number)
        torch.zeros(1, device="npu")

    def address(self, number: int) -> str:
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").split(",")
        return f"npu:{(number < len(visible) and visible[number].strip()) or number}"

    def random(self, shape: tuple[int, ...], normal: bool) -> Any:
        torch = import_torch()
        return (torch.randn if normal else torch.rand)(shape, device="npu")

    def is_in_use(self) -> bool:
        return bool(sys.modules.get("torch_npu") and import_torch().npu.is_initialized())

    def is_capturing(self) -> bool:
        return self.is_in_use() and bool(import_torch().npu.is_current_stream_capturing())

    def synchronize(self) -> None:
        import_torch().npu.synchronize()

    def timer(self, function: Callable[[], object], method: str) -> Timer:
        """Every method but "wall" times between two events, after clearing the L2 cache."""
        if method == "wall":
            return super().timer(function, method)
        torch = import_torch()
        flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device="npu")

        def time_calls(count: int) -> list[float]:
            marks = [torch.npu.Event(enable_timing=True) for _ in range(2 * count)]
            spans = list(zip(marks[:count], marks[count:], strict=True))
            for before, after in spans:
                flush.zero_()
                before.record()
                function()
                after.record()
            self.synchronize()
            return [before.elapsed_time(after) for before, after in spans]

        return time_calls
