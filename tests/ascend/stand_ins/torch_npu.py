"""Two NPUs, after torch_npu's source of August 2026. Their clock counts a quarter of a millisecond for a launch."""

import contextlib
import enum
from types import SimpleNamespace as Namespace

import torch

__version__ = "0.1.stand-in"
Format = enum.IntEnum("Format", {"NCHW": 0, "ND": 2, "NC1HWC0": 3, "NDHWC": 27, "FRACTAL_NZ": 29, "NCDHW": 30})
Format.__str__ = lambda self: self.name


def get_npu_format(tensor):
    return Format(tensor.npu_format)


class Event:
    def __init__(self, enable_timing=False):
        self.enable_timing = enable_timing

    def record(self):
        self.time = torch.npu.queued

    def elapsed_time(self, end):
        if not (self.enable_timing and end.enable_timing and end.time <= torch.npu.finished):
            raise RuntimeError("both events must have timing enabled, and be completed")
        return end.time - self.time


class Stream:
    @property
    def npu_stream(self):
        """Reading it is what sends torch_npu's own queued work ahead, so a launch must read it each time."""
        torch.npu.work(0.25)
        return torch.npu.streams[torch.npu.current]


class Npu:
    Event, current_stream = Event, Stream
    utils = Namespace(get_cann_version=lambda module: "9.stand-in")

    def __init__(self):
        self.current, self.streams, self.names = 0, [500, 501], ["Ascend910B4", "Ascend910_9391"]
        self.initialized, self.capturing, self.queued, self.finished = False, False, 0, 0

    def work(self, milliseconds):
        self.queued += milliseconds

    def synchronize(self):
        self.finished = self.queued

    def is_available(self):
        return True

    def is_initialized(self):
        return self.initialized

    def is_current_stream_capturing(self):
        return self.capturing

    def current_device(self):
        self.initialized = True
        return self.current

    def set_device(self, number):
        if number not in (0, 1):
            raise RuntimeError("Invalid device ID")
        self.current = number

    def get_device_properties(self, number):
        return Namespace(name=self.names[number], cube_core_num=(20, 24)[number])

    @contextlib.contextmanager
    def device(self, number):
        before, self.current = self.current, number
        try:
            yield
        finally:
            self.current = before


torch.npu = Npu()
