"""Checking and timing one row. It runs in a process of its own, which a faulty kernel may take down."""

import contextlib
import importlib
import statistics
import time
from dataclasses import replace
from functools import partial

import torch
from suites import ROWS, SUITE_OF, TRITON_PEERS, workloads

DEVICE = "cuda"
LAUNCHES, HOST_LAUNCHES = 7, 500
LEAD_CYCLES = 3_000_000  # the GPU spins for longer than the host needs to call autograd or a compiled formula


def device_us(launchers, rounds, lead):
    flush = torch.empty(1 << 28, dtype=torch.int8, device=DEVICE)
    samples = {key: [] for key in launchers}
    for _ in range(rounds):
        for key, launch in launchers.items():
            time.sleep(0.05)  # keeps one contender's power draw off the next one's clock
            events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(LAUNCHES)]
            for start, end in events:
                flush.zero_()
                if lead:
                    torch.cuda._sleep(LEAD_CYCLES)
                start.record()
                launch()
                end.record()
            torch.cuda.synchronize()
            samples[key] += [start.elapsed_time(end) * 1e3 for start, end in events]
    return {key: statistics.median(times) for key, times in samples.items()}


def host_us(launchers, rounds):
    samples = {key: [] for key in launchers}
    for _ in range(rounds):
        for key, launch in launchers.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(HOST_LAUNCHES):
                launch()
            samples[key].append((time.perf_counter() - start) / HOST_LAUNCHES * 1e6)
    return {key: statistics.median(times) for key, times in samples.items()}


class Race:
    """A row's workload, and the contenders that have got it right so far."""

    def __init__(self, name):
        torch.manual_seed(0)
        with torch.device(DEVICE):
            self.name, self.work = name, workloads(name).of(ROWS[name])
        self.launchers = {}
        if self.work.vendor:
            self.work.vendor()
            self.launchers["vendor", None] = self.work.vendor

    def enter(self, key, launch):
        try:
            problem = self.work.check(launch)
        except Exception as error:
            torch.cuda.synchronize()  # raises if the context is ruined, and only then must the process start again
            return f"failed: {type(error).__name__}: {error}"[:300]
        if not problem:
            self.launchers[key] = launch
        return problem


_current = []


def wake(compilers):
    """Do the slow imports and start the GPU. Returns its name."""
    for compiler in compilers:
        with contextlib.suppress(ImportError):  # each row reports a peer that is missing
            importlib.import_module(f"{compiler}.language")
    torch.zeros(1, device=DEVICE)
    return torch.cuda.get_device_name()


def compile_formula(name):
    """Fill torch.compile's disk cache for a row of the model suite."""
    suite = workloads(name)
    with torch.device(DEVICE):
        case = suite.case_of(ROWS[name])
    torch.cuda.empty_cache()  # many processes share the GPU's memory
    suite.compiled(case)()
    del case
    torch.cuda.empty_cache()


def begin(name):
    _current.clear()
    _current.append(Race(name))


def enter(contender, config):
    """Run one configuration. Returns what is wrong with its result, if anything."""
    [race] = _current
    return race.enter((str(contender), config), partial(contender.compile(race.name, config), *race.work.tensors))


def triton_launchers(row, *args):
    return getattr(importlib.import_module(TRITON_PEERS[row.module]), row.function)(*args)


def compile_triton(name):
    """Fill Triton's disk cache for a row of the suite `rows`, whose kernels do not depend on the matrix's height."""
    row = replace(ROWS[name], shape=(256, ROWS[name].shape[1]))
    with torch.device(DEVICE):
        tensors = [
            torch.zeros(p.dims, dtype=getattr(torch, p.dtype)) for p in row.program("tilecore", row.configs[0]).params
        ]
    for launch in triton_launchers(row, *tensors):
        launch()


def enter_triton():
    [race] = _current
    launchers = triton_launchers(ROWS[race.name], *race.work.tensors, *race.work.triton_args)
    return [race.enter(("triton", index), launch) for index, launch in enumerate(launchers)]


def finish(rounds):
    """Times by (contender, configuration), and the row's operations and bytes."""
    [race] = _current
    if race.name == "launch":
        times = host_us(race.launchers, rounds)
    else:
        times = device_us(race.launchers, rounds, lead=SUITE_OF[race.name] in ("everyday", "model", "rows"))
    return times, race.work.flops, race.work.moved or sum(tensor.nbytes for tensor in race.work.tensors)
