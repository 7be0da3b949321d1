"""A test bench: a process that holds the device and the inputs, and is restarted after a candidate crashes or hangs."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import platform
import threading
from collections.abc import Iterator

from tilecore import cache, system
from tilecore.compiled import CompiledKernel
from tilecore.context import Target
from tilecore.forking import ProcessLock
from tilecore.targets import Backend
from tilecore.tuning import measuring
from tilecore.tuning.candidates import Candidate
from tilecore.tuning.measuring import Measurement, Method, Workload, WrongResult
from tilecore.tuning.workers import Failure, Worker

_SETUP_TIMEOUT = 600.0  # for importing torch and receiving the inputs, which do not count against a candidate's timeout
_loaded: list[Workload] = []  # in a bench's own process
#: In an executor's process, with the devices that each sees. A forked child must not talk to its parent's.
_shared: dict[tuple[int, Target], tuple[dict[str, str], Bench]] = {}
_sharing = ProcessLock()


def _load(data: bytes) -> None:
    _loaded.clear()
    _loaded.append(measuring.unpack(data))


def _measure(kernel: CompiledKernel, method: Method, limit: float) -> Measurement:
    return measuring.measure(kernel, _loaded[0], method, limit)


@contextlib.contextmanager
def _alone(address: str) -> Iterator[None]:
    """Keep this user's other searches from timing on the same device meanwhile."""
    name = hashlib.sha256(f"{platform.node()} {address}".encode())
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path = os.path.join(cache.private_folder("tuning"), f"{name.hexdigest()[:16]}.lock")
            system.lock(stack.enter_context(open(path, "w")), against_threads=True)
        yield


class Bench:
    """`number` says which of the target's devices to use."""

    def __init__(self, target: Target, number: int = 0) -> None:
        self._device, self._number = Backend(target).device, number
        self._worker, self._lock = Worker(), threading.Lock()
        self._holding: bytes | None = None

    def _prepare(self, workload: bytes) -> None:
        """Start the device and send it a packed `Workload`, unless that is done."""
        if workload != self._holding:
            self._worker.call(_SETUP_TIMEOUT, self._device.start, self._number)
            self._worker.call(_SETUP_TIMEOUT, _load, workload)
            self._holding = workload

    def warm_up(self) -> None:
        with self._lock, contextlib.suppress(Failure):
            self._worker.call(_SETUP_TIMEOUT, self._device.start, self._number)

    def measure(
        self, kernel: CompiledKernel, workload: bytes, method: Method, timeout: float, limit: float
    ) -> Measurement:
        with self._lock, _alone(self._device.address(self._number)):
            try:
                self._prepare(workload)
                return self._worker.call(timeout, _measure, kernel, method, limit)
            except Failure as failure:
                if not isinstance(failure, WrongResult):  # after a fault, a GPU refuses all further work
                    self.close()
                raise

    def close(self) -> None:
        self._holding = None
        self._worker.close()


def _shared_bench(target: Target) -> Bench:
    """A scheduler such as Ray names each task's devices in the environment, which a bench inherits as it starts."""
    visible = {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
    with _sharing.held():
        seen, bench = _shared.get(key := (os.getpid(), target), (None, None))
        if bench is None or seen != visible:
            if bench:
                bench.close()  # another task may have been given its device
            _shared[key] = visible, (bench := Bench(target))
        return bench


def run_trial(candidate: Candidate, workload: bytes, method: Method, timeout: float) -> Measurement | Failure:
    """The task that an executor is given: compile, check and time, on whichever machine it runs."""
    try:
        kernel = candidate.compile()
        return _shared_bench(kernel.target).measure(kernel, workload, method, timeout, math.inf)
    except Exception as error:
        return Failure.of(error)
