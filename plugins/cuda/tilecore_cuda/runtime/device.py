"""An NVIDIA GPU as the profiler and the tuner see it: arrays, streams and clocks, all through torch."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from tilecore.device import Device, Timer
from tilecore.errors import TileError

_FLUSH_BYTES = 256 << 20  # more than any L2 cache holds


def _torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise TileError("profiling on a GPU needs torch: `pip install torch`") from error


def _event_timer(function: Callable[[], object], torch: Any) -> Timer:
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device="cuda")

    def measure(count: int) -> list[float]:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in pairs:
            flush.zero_()
            start.record()
            function()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in pairs]

    return measure


def _graph_timer(function: Callable[[], object], torch: Any) -> Timer:
    """Replays a captured call, so that the gaps between its launches hold no host time."""
    function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return _event_timer(graph.replay, torch)


def _cupti_timer(function: Callable[[], object], torch: Any) -> Timer:
    """Adds up the time of a call's kernels, as CUPTI reports it. Each call is given the mean."""
    flush = torch.empty(_FLUSH_BYTES // 16, dtype=torch.complex128, device="cuda")

    def measure(count: int) -> list[float]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            for _ in range(count):
                flush.fill_(1)  # of a type that no tile kernel has, so its kernel is known by name
                function()
            torch.cuda.synchronize()
        events = [event for event in trace.key_averages() if "FillFunctor<c10::complex<double>" not in event.key]
        return [sum(event.self_device_time_total for event in events) / count / 1e3] * count

    return measure


_TIMERS = {"event": _event_timer, "cupti": _cupti_timer, "cudagraph": _graph_timer}


class CudaDevice(Device):
    dlpack_type = 2
    torch_type = "cuda"

    def describe(self) -> str:
        if not _torch().cuda.is_available():
            return ""
        gpu = _torch().cuda.get_device_properties(self.current())
        return f"{gpu.name}, {gpu.multi_processor_count} multiprocessors"

    def current(self) -> int:
        return int(_torch().cuda.current_device())

    def start(self, number: int) -> None:
        _torch().cuda.set_device(number)
        _torch().zeros(1, device="cuda")

    def address(self, number: int) -> str:
        return f"cuda:{number} of {os.environ.get('CUDA_VISIBLE_DEVICES')}"

    def random(self, shape: tuple[int, ...], normal: bool) -> Any:
        return (_torch().randn if normal else _torch().rand)(shape, device="cuda")

    def is_in_use(self) -> bool:
        return "torch" in sys.modules and bool(_torch().cuda.is_initialized())

    def is_capturing(self) -> bool:
        return self.is_in_use() and bool(_torch().cuda.is_current_stream_capturing())

    def synchronize(self) -> None:
        _torch().cuda.synchronize()

    def timer(self, function: Callable[[], object], method: str) -> Timer:
        return _TIMERS[method](function, _torch()) if method in _TIMERS else super().timer(function, method)
