"""Checking and timing one row. It runs in a process of its own, which a faulty kernel may take down."""

import statistics
import time
from functools import partial

import torch
import workloads
from rows import ROWS

ROUNDS, LAUNCHES, HOST_LAUNCHES = 7, 7, 500


def device_us(launchers):
    flush = torch.empty(1 << 28, dtype=torch.int8, device="cuda")
    samples = {key: [] for key in launchers}
    for _ in range(ROUNDS):
        for key, launch in launchers.items():
            time.sleep(0.05)  # keeps one contender's power draw off the next one's clock
            events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(LAUNCHES)]
            for start, end in events:
                flush.zero_()
                start.record()
                launch()
                end.record()
            torch.cuda.synchronize()
            samples[key] += [start.elapsed_time(end) * 1e3 for start, end in events]
    return {key: statistics.median(times) for key, times in samples.items()}


def host_us(launchers):
    samples = {key: [] for key in launchers}
    for _ in range(ROUNDS):
        for key, launch in launchers.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(HOST_LAUNCHES):
                launch()
            samples[key].append((time.perf_counter() - start) / HOST_LAUNCHES * 1e6)
    return {key: statistics.median(times) for key, times in samples.items()}


def relative_error(work, launch):
    for output in work.outputs:
        output.fill_(work.blank)
    launch()
    pairs = zip(work.outputs, work.expected, strict=True)
    return torch.stack([(got.float() - wanted).norm() / wanted.norm() for got, wanted in pairs]).max().item()


class Race:
    """A row's workload, and the contenders that have got it right so far."""

    def __init__(self, name):
        torch.manual_seed(0)
        self.name, self.work = name, workloads.of(ROWS[name])
        self.tensors = [*self.work.inputs, *self.work.outputs]
        self.launchers = {}
        if self.work.vendor:
            self.work.vendor()
            self.launchers["vendor", None] = self.work.vendor

    def enter(self, key, launch):
        error = relative_error(self.work, launch)
        if not error < 1e-2:
            return f"is WRONG: relative error {error:.3g}"
        self.launchers[key] = launch
        return None


_current = []


def device_name():
    return torch.cuda.get_device_name()


def begin(name):
    _current.clear()
    _current.append(Race(name))


def enter(contender, config):
    """Run one configuration. Returns what is wrong with its result, if anything."""
    [race] = _current
    return race.enter((str(contender), config), partial(contender.compile(race.name, config), *race.tensors))


def enter_triton():
    import triton_peer

    [race] = _current
    launchers = getattr(triton_peer, ROWS[race.name].kind)(*race.tensors, *race.work.triton_args)
    return [race.enter(("triton", index), launch) for index, launch in enumerate(launchers)]


def finish():
    """Times by (contender, configuration), and the row's operations and bytes."""
    [race] = _current
    times = (host_us if race.name == "launch" else device_us)(race.launchers)
    return times, race.work.flops, sum(tensor.nbytes for tensor in race.tensors)
