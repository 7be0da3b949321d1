"""Checking and timing one compiled candidate. This runs wherever the device is, in a process that may be killed."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
from numpy.typing import NDArray

from tilecore.compiled import CompiledKernel
from tilecore.device import HOST, Device
from tilecore.profiler import arrays, do_bench
from tilecore.profiler.profiler import Tolerance, results_of, written_inputs
from tilecore.targets import Backend
from tilecore.tuning.workers import Failure

_SAMPLES, _ALIGNMENT = 1024, 16


@attrs.frozen
class Method:
    warmup: float = 25
    rep: float = 100
    backend: str = "event"
    tolerance: Tolerance = Tolerance()
    wants_results: bool = False  # for a check that only the caller can run


class Workload(NamedTuple):
    inputs: Sequence[Any]
    expected: Sequence[Any] | None


class Measurement(NamedTuple):
    latency: float
    device: str
    samples: list[NDArray[Any]]  # of each result, to compare candidates with each other
    results: bytes | None


def pack(value: Any) -> bytes:
    """Arrays as bytes, for another process. Plain pickle cannot read back every type of torch tensor."""
    if any(map(arrays.is_torch, _leaves(value))):
        import torch

        torch.save(value, buffer := io.BytesIO())
        return buffer.getvalue()
    return pickle.dumps(value)


def _leaves(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, list | tuple) else [value]


def unpack(data: bytes) -> Any:
    """What `pack` wrote, with each tensor on the current device of its kind."""
    if not data.startswith(b"PK"):  # torch writes a zip file
        return pickle.loads(data)
    import torch

    def place(storage: Any, location: str) -> Any:
        return storage.to(device=torch.device(torch.device(location).type))

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


def time_calls(function: Any, inputs: Sequence[Any], device: Device, method: Method, limit: float) -> float:
    call, backend = functools.partial(function, *inputs), "wall" if device is HOST else method.backend
    return float(do_bench(call, method.warmup, method.rep, backend=backend, return_mode="median", give_up_above=limit))


def _sample(result: Any) -> NDArray[Any]:
    flat = arrays.widened(result).reshape(-1)
    return arrays.on_host(flat[:: max(1, len(flat) // _SAMPLES) | 1]).copy()


def _aligned(value: Any) -> Any:
    """A tensor at an odd offset, moved to an ordinary address. The winner will serve ordinary calls too."""
    if not arrays.is_torch(value) or not value.data_ptr() % _ALIGNMENT or not value.numel():
        return value
    span = 1 + sum((extent - 1) * step for extent, step in zip(value.shape, value.stride(), strict=True))
    return value.detach().as_strided((span,), (1,)).clone().as_strided(value.shape, value.stride())


def measure(kernel: CompiledKernel, workload: Workload, method: Method, limit: float) -> Measurement:
    """A candidate is timed only if its results are right, and only briefly if it takes longer than `limit`."""
    workload = workload._replace(inputs=[_aligned(value) for value in workload.inputs])
    results = results_of(kernel, kernel.signature, workload.inputs)
    samples = [_sample(result) for result in results]
    if workload.expected is not None and (problem := method.tolerance.mismatch(results, workload.expected)):
        raise WrongResult(f"it differs from the reference: {problem}")
    written, device = written_inputs(kernel.signature, workload.inputs), Backend(kernel.target).device
    with arrays.restoring(written):
        latency = time_calls(kernel, workload.inputs, device, method, limit)
    return Measurement(latency, device.describe(), samples, pack(results) if method.wants_results else None)


class WrongResult(Failure):
    """The candidate's results differ from the reference. Unlike other failures, it leaves the process usable."""
