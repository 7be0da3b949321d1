"""Timing a callable: on a GPU's own clock through torch, or else on the host's."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from tilecore.errors import TileError

Timer = Callable[[int], list[float]]  # from a number of calls to the milliseconds of each

_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
}
_FLUSH_BYTES = 256 << 20  # more than any L2 cache holds
_FIRST_CALLS = 5
_SETTLING_CALLS, _SETTLING_SECONDS = 2, 0.2


def _wall_timer(function: Callable[[], object], torch: Any) -> Timer:
    def once() -> float:
        start = time.perf_counter()
        function()
        if torch:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    return lambda count: [once() for _ in range(count)]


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


_TIMERS = {"event": _event_timer, "cupti": _cupti_timer, "cudagraph": _graph_timer, "wall": _wall_timer}


def gpu_in_use() -> Any:
    """torch, if this process has put it to work on a GPU."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def _choice(name: str, value: str, choices: dict[str, Any]) -> Any:
    if value not in choices:
        raise TileError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[value]


def _quantile(ordered: list[float], share: float) -> float:
    if not 0 <= share <= 1:
        raise TileError(f"a quantile must be from 0 to 1, not {share!r}")
    below, part = divmod(share * (len(ordered) - 1), 1)
    return ordered[int(below)] * (1 - part) + ordered[math.ceil(below + part)] * part


def _settle(function: Callable[[], object]) -> None:
    """A kernel's first call loads it, and its third builds a launcher: a cost that only a slow kernel can hide."""
    function()
    deadline = time.perf_counter() + _SETTLING_SECONDS
    for _ in range(_SETTLING_CALLS):
        if time.perf_counter() < deadline:
            function()


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    backend: str = "event",
    return_mode: str = "mean",
    *,
    give_up_above: float = math.inf,
) -> Any:
    """The time of one call, or a list of its `quantiles`. It warms up for `warmup` ms and measures for `rep` ms.

    On a GPU the L2 cache is flushed before each call, unless `backend` is "wall". With no GPU in use, every
    backend reads the host's clock. If the first few calls all take over `give_up_above`, only they are measured.
    """
    summarize, make_timer = _choice("return_mode", return_mode, _SUMMARIES), _choice("backend", backend, _TIMERS)
    _settle(fn)
    torch = gpu_in_use()
    measure = (make_timer if torch else _wall_timer)(fn, torch)
    # The budget is spent by the clock on the wall, flushes included: a short kernel would otherwise take seconds.
    rough = _event_timer(fn, torch) if torch and backend == "cupti" else measure
    start = time.perf_counter()
    times = rough(1)
    if times[0] < rep:
        start, times = time.perf_counter(), rough(_FIRST_CALLS)
    pace = max((time.perf_counter() - start) * 1e3 / len(times), 1e-3)
    if min(times) <= give_up_above:
        rough(_n_warmup or int(warmup / pace))
        times = measure(_n_repeat or max(len(times), int(rep / pace)))
    if quantiles is None:
        return summarize(times)
    values = [_quantile(sorted(times), share) for share in quantiles]
    return values[0] if len(values) == 1 else values
