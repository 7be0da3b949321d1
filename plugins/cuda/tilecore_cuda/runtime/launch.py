"""A kernel's launches, in order. All are prepared before the first starts, so a refused call has done nothing."""

from __future__ import annotations

import functools
from typing import NoReturn

from tilecore.backend import Artifact
from tilecore.errors import TileError
from tilecore.ir.dtypes import UINT8
from tilecore_cuda.runtime import contexts, driver, events, libraries, tensor_maps
from tilecore_cuda.runtime.contexts import Place
from tilecore_cuda.runtime.function import Function
from tilecore_native import arrays, dlpack
from tilecore_native.binding import Call
from tilecore_native.emitter import Emitter

_NEWEST_CUDA = 13000


class CudaLauncher:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._loaded: dict[Place, tuple[libraries.Library, list[Function]]] = {}

    def run(self, call: Call) -> Place:
        device, stream = call.device.number, call.library.stream(call.device, call.example)
        with contexts.using(device):
            place = Place.of(device, stream)
            library, functions = self._loaded.get(place) or self._loaded.setdefault(place, self._load(place, stream))
            if contexts.is_capturing(stream):
                library.pin()
            zeros = functools.cache(lambda: _zeros(call, stream))  # and it keeps them until the launches are queued
            launches = [function.prepare(call.values, stream, lambda: zeros()[0]) for function in functions]
            for other in call.other_streams:
                events.wait(device, stream or dlpack.LEGACY_STREAM, other)
            for launch in launches:
                if launch and (status := launch()):
                    self.fail(status)
            for other in call.other_streams:  # its library may next read a result, or reuse an argument's memory
                events.wait(device, other, stream or dlpack.LEGACY_STREAM)
            if call.borrowed:
                events.keep_alive(device, stream, call.borrowed)
        return place

    def _load(self, place: Place, stream: int) -> tuple[libraries.Library, list[Function]]:
        artifact, device = self._artifact, place.device
        try:
            with contexts.apart_from_captures():
                library = libraries.load(artifact.binary.contents, stream)
                with place.entered():
                    return library, [Function(artifact, plan, library, place) for plan in artifact.source.plan]
        except driver.DriverError as error:
            if (arch := driver.device_arch(device)) == artifact.target.arch:
                if driver.version() < _NEWEST_CUDA:
                    error.add_note("If CUDA 13 built this kernel, this driver is too old: build it with CUDA 12.")
                raise
            advice = f'was compiled for {artifact.target.arch}, but cuda:{device} needs the target "cuda:{arch}"'
            raise TileError(f"{artifact.signature.name} {advice}") from error

    def emit(self, code: Emitter, call: Call) -> str:
        with contexts.using(call.device.number):
            place = Place.of(call.device.number, call.library.stream(call.device, call.example))
        (library, functions), status = self._loaded[place], code.slot()
        place.emit_check(code, code.memory(library.is_pinned))
        launches = [function.emit_preparation(code) for function in functions]
        code.store("i32", 0, status)
        with code.without_gil():
            for runs, launch in launches:
                succeeded = code.let(f"icmp eq i32 {code.load('i32', status)}, 0")
                with code.when(code.let(f"and i1 {runs}, {succeeded}")):
                    code.store("i32", launch(), status)
        return code.let(f"zext i32 {code.load('i32', status)} to i64")

    def fail(self, status: int) -> NoReturn:
        raise driver.error(status, f"launching {self._artifact.signature.name}")


def _zeros(call: Call, stream: int) -> tuple[int, object]:
    """The address and owner of the zeros that stand for empty tensors. They come from where a call's scratch does."""
    size = tensor_maps.STAND_IN_BYTES
    if call.library is arrays.FOREIGN:
        address, owner = contexts.allocate(size, call.device.number, stream)
    else:
        owner = call.library.allocator(UINT8, call.device, size)((size,))
        address = call.library.read(owner).address
    driver.call("cuMemsetD8Async", address, 0, size, stream)
    return address, owner
