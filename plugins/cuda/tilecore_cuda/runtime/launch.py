"""A kernel's launches, in order. All are prepared before the first starts, so a refused call has done nothing."""

from __future__ import annotations

from typing import NoReturn

from tilecore.backend import Artifact
from tilecore_cuda.runtime import driver
from tilecore_cuda.runtime.function import Function
from tilecore_native.binding import Call
from tilecore_native.emitter import Emitter, address_of


class CudaLauncher:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._loaded: dict[int, list[Function]] = {}

    def run(self, call: Call) -> None:
        device, stream = call.device.number, call.library.stream(call.device, call.example)
        with driver.using(device):
            if device not in self._loaded:
                self._loaded[device] = [Function(self._artifact, plan, device) for plan in self._artifact.source.plan]
            for launch in [function.prepare(call.values, stream) for function in self._loaded[device]]:
                if launch and (status := launch()):
                    self.fail(status)

    def emit(self, code: Emitter, call: Call) -> str:
        functions, context = driver.library(), int(driver.context(call.device.number))
        current, status = code.slot(), code.slot()
        # A thread that has not used the device is rare, and the portable path knows how to visit a context.
        code.expect("eq", "i32", code.call("i32", address_of(functions.cuCtxGetCurrent), f"ptr {current}"), 0)
        code.expect("eq", "i64", code.load("i64", current), context)
        launches = [function.emit_preparation(code) for function in self._loaded[call.device.number]]
        code.store("i32", 0, status)
        with code.without_gil():
            for runs, launch in launches:
                succeeded = code.let(f"icmp eq i32 {code.load('i32', status)}, 0")
                with code.when(code.let(f"and i1 {runs}, {succeeded}")):
                    code.store("i32", launch(), status)
        return code.let(f"zext i32 {code.load('i32', status)} to i64")

    def fail(self, status: int) -> NoReturn:
        raise driver.error(status, f"launching {self._artifact.signature.name}")
