"""The one adapter that a process uses, and the few things that the runtime asks of it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray

from tilecore import forking
from tilecore.errors import TileError
from tilecore_webgpu import options

#: A buffer's size is a multiple of this, so that it can be bound as an array of vectors.
_GRAIN = 16
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_LOCK = forking.ProcessLock()


class Dispatch(NamedTuple):
    pipeline: Any
    bindings: Any
    grid: tuple[int, ...]


class Adapter:
    def __init__(self, found: Any) -> None:
        self._found, self._process = found, os.getpid()
        self.info: dict[str, Any] = dict(found.info)
        self.limits: dict[str, int] = dict(found.limits)
        self._features = [feature for feature in options.WGPU_FEATURES if feature in found.features]
        traits = {
            options.COMPONENT_STORES: self.info["backend_type"] == "Vulkan",
            options.LONG_LOOPS: "llvmpipe" not in self.info["device"],
            options.SOFTWARE: self.info["adapter_type"] == "CPU",
        }
        #: What a compile is told.
        self.options: dict[str, Any] = {
            options.FEATURES.key: " ".join(sorted([*self._features, *filter(traits.__getitem__, traits)])),
            options.WORKGROUP_BYTES.key: self.limits["max-compute-workgroup-storage-size"],
            options.THREADS.key: min(
                self.limits[f"max-compute-{x}"] for x in ("invocations-per-workgroup", "workgroup-size-x")
            ),
            options.BINDINGS.key: self.limits["max-storage-buffers-per-shader-stage"],
        }
        #: The most bytes in a tensor. Offsets are signed 32-bit numbers.
        self.largest = (
            min(self.limits["max-storage-buffer-binding-size"], self.limits["max-buffer-size"], 1 << 31) & -_GRAIN
        )
        self._device: Any = None
        self._recordings: list[list[Dispatch]] = []

    @property
    def is_started(self) -> bool:
        return self._device is not None

    @contextlib.contextmanager
    def _using(self) -> Iterator[Any]:
        """The device, for one thread at a time. Compiling needs only the description, so this waits for first use."""
        if os.getpid() != self._process:
            raise TileError("a forked process cannot use its parent's WebGPU adapter; start processes with 'spawn'")
        with _LOCK.held():
            if self._device is None:
                self._device = self._found.request_device_sync(
                    required_features=self._features, required_limits=self.limits
                )
            try:
                yield self._device
            except wgpu.GPUError as error:
                if not isinstance(error, wgpu.GPUOutOfMemoryError) and not re.search(r"\blost\b|of memory", str(error)):
                    raise
                raise TileError(f"{self.info['device']} cannot go on: {' '.join(str(error).split())}") from error

    def allocate(self, nbytes: int) -> Any:
        """A buffer of zeros."""
        with self._using() as device:
            return device.create_buffer(size=max(-(-nbytes // _GRAIN), 1) * _GRAIN, usage=_USAGE)

    def upload(self, data: NDArray[np.uint8]) -> Any:
        buffer, whole = self.allocate(len(data)), len(data) & -4
        with self._using() as device:
            if whole:
                device.queue.write_buffer(buffer, 0, data[:whole])
            if whole < len(data):
                device.queue.write_buffer(buffer, whole, data[whole:].tobytes().ljust(4, b"\0"))
        return buffer

    def download(self, buffer: Any, nbytes: int) -> NDArray[np.uint8]:
        """A buffer's first bytes, once the work before has ended."""
        with self._using() as device:
            return np.frombuffer(device.queue.read_buffer(buffer, 0, max(nbytes + -nbytes % 4, 4)), np.uint8, nbytes)

    def copy(self, source: Any, destination: Any) -> None:
        with self._using() as device:
            encoder = device.create_command_encoder()
            encoder.copy_buffer_to_buffer(source, 0, destination, 0, min(source.size, destination.size))
            device.queue.submit([encoder.finish()])

    def pipeline(self, text: str, written: Sequence[bool]) -> tuple[Any, Any]:
        """A compiled shader, and the layout of its bindings: a uniform buffer, and then storage buffers."""
        kinds = ["uniform", *("storage" if is_written else "read-only-storage" for is_written in written)]
        entries = [{"binding": at, "visibility": "COMPUTE", "buffer": {"type": kind}} for at, kind in enumerate(kinds)]
        with self._using() as device:
            layout = device.create_bind_group_layout(entries=entries)
            stage = {"module": device.create_shader_module(code=text), "entry_point": "main"}
            whole = device.create_pipeline_layout(bind_group_layouts=[layout])
            return device.create_compute_pipeline(layout=whole, compute=stage), layout

    def bind(self, layout: Any, uniforms: bytes, buffers: Sequence[Any]) -> Any:
        with self._using() as device:
            first = device.create_buffer_with_data(data=uniforms + bytes(-len(uniforms) % _GRAIN), usage="UNIFORM")
            entries = [{"binding": at, "resource": {"buffer": buffer}} for at, buffer in enumerate([first, *buffers])]
            return device.create_bind_group(layout=layout, entries=entries)

    def encode(self, dispatches: Sequence[Dispatch]) -> Any:
        """Commands that run dispatches in order, each seeing what those before it wrote."""
        with self._using() as device:
            for recording in self._recordings:
                recording += dispatches
            encoder, previous = device.create_command_encoder(), None
            work = encoder.begin_compute_pass()
            for dispatch in dispatches:
                if dispatch is not previous:
                    work.set_pipeline(dispatch.pipeline)
                    work.set_bind_group(0, dispatch.bindings)
                work.dispatch_workgroups(*(previous := dispatch).grid)
            work.end()
            return encoder.finish()

    def submit(self, commands: Any) -> None:
        with self._using() as device:
            device.queue.submit([commands])

    def synchronize(self) -> None:
        self.download(self._marker, 4)

    @functools.cached_property
    def _marker(self) -> Any:
        return self.allocate(4)

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Dispatch]]:
        """Collects the dispatches that are made meanwhile."""
        found: list[Dispatch] = []
        self._recordings.append(found)
        try:
            yield found
        finally:
            self._recordings.pop()


_adapters: list[Adapter] = []


def adapter() -> Adapter:
    """The adapter that wgpu takes for the fastest, or the one that WGPUPY_WGPU_ADAPTER_NAME names."""
    if _adapters:
        return _adapters[0]
    with forking.postponed(), _LOCK.held():
        if not _adapters:
            try:
                _adapters.append(Adapter(wgpu.gpu.request_adapter_sync(power_preference="high-performance")))
            except (RuntimeError, ValueError) as error:
                raise TileError(
                    "WebGPU has no adapter here: install the GPU's driver or Mesa's lavapipe, or only compile, for "
                    f"'{options.KIND}:{options.PORTABLE}'. wgpu says: {' '.join(str(error).split())}"
                ) from error
        return _adapters[0]


def is_in_use() -> bool:
    return any(found.is_started for found in _adapters)


def version() -> str:
    return str(wgpu.__version__)
