"""One search: from configurations to the record of what became of each."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import threading
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import attrs
import numpy as np

from tilecore.compiled import CompiledKernel
from tilecore.errors import TileError, TuningWarning
from tilecore.profiler import arrays
from tilecore.profiler.profiler import Tolerance, results_of, written_inputs
from tilecore.targets import Backend
from tilecore.tuning import display, measuring, records
from tilecore.tuning.bench import Bench, run_trial
from tilecore.tuning.buckets import Buckets
from tilecore.tuning.candidates import Candidate, compile_all
from tilecore.tuning.measuring import Measurement, Method
from tilecore.tuning.records import Record, Trial
from tilecore.tuning.settings import Settings
from tilecore.tuning.workers import Failure, Passing
from tilecore.tuning.workloads import Prepared, Workloads, describe

Config = Mapping[str, Any]
#: From a configuration to its candidate, and to the inputs for it if the caller has any.
Trace = Callable[[Config], tuple[Candidate, Sequence[Any] | None]]

_AGREEMENT = 0.1  # the relative distance within which two candidates' results are the same


class Verdict(NamedTuple):
    best: int
    record: Record | None  # None if no search on these sizes chose it
    #: Whether it was given during a graph's capture, with no check or search, and so holds only while that lasts.
    is_provisional: bool = False


class Search:
    def __init__(self, name: str, configs: Sequence[Config], trace: Trace, settings: Settings) -> None:
        self._name, self._settings = name, settings.in_environment()
        self._labels = [", ".join(f"{key}={value!r}" for key, value in config.items()) for config in configs]
        self._candidates: dict[int, Candidate] = {}
        self._inputs: dict[int, Sequence[Any] | None] = {}
        self._outcomes: dict[int, Measurement | Failure] = {}
        outlines: list[object] = []
        for index, config in enumerate(configs):
            try:
                candidate, inputs = trace(config)
                outlines.append(candidate.outline())
                self._candidates[index], self._inputs[index] = candidate, inputs
            except Exception as error:
                self._outcomes[index] = Failure.of(error)
        if not self._candidates:
            raise self._nothing_works(
                [Trial(self._labels[index], skipped=str(why)) for index, why in self._outcomes.items()]
            )

        self.candidates, first = list(self._candidates.values()), next(iter(self._candidates))
        self.program = records.digest(self._labels, outlines)
        self.buckets = Buckets([candidate.kernel for candidate in self.candidates])
        self._call = self._candidates[first].by_name(self._inputs[first])
        self._target = target = self._candidates[first].options.resolved_target()
        self.device = Backend(target).device
        reference = None if settings.skip_check else settings.ref_prog
        manual = bool(reference and settings.manual_check_prog)
        tolerance = Tolerance(settings.atol, settings.rtol, settings.max_mismatched_ratio)
        self._method = Method(settings.warmup, settings.rep, settings.backend, tolerance, wants_results=manual)
        self._workloads = Workloads(target, settings.supply_type, settings.supply_prog, reference, manual)

    @functools.cached_property
    def _device_name(self) -> str:
        return self.device.describe()

    def run(self) -> Verdict:
        """The winner of an earlier search like this one, or else of a new one or, where none may run, a fallback."""
        shelf = records.Shelf(self._name, self.program, self._labels, self._build(), self._settings.records)
        sizes, is_capturing = self.buckets.of(self._call), self.device.is_capturing()
        may_search = self._settings.on_miss == "search" and not is_capturing
        earlier = shelf.read(sizes, self._device_name)
        if earlier and (earlier.is_final or not may_search) and self._is_usable(earlier.best):
            if may_search and shelf.folder:  # it may have come from the cache
                shelf.write(earlier)
            return Verdict(earlier.best, earlier, is_capturing)
        if may_search:
            record = attrs.evolve(self._search(is_second=earlier is not None and not earlier.is_final), sizes=sizes)
            shelf.write(record)
            return Verdict(record.best, record)
        state = "a tuning record whose winner fails" if earlier else "no tuning record"
        where = f" in {shelf.folder}" if shelf.folder else ""
        bucket = f" for sizes up to {sizes}" if sizes else ""
        reason = "searching is off" if self._settings.on_miss != "search" else "no search can run during graph capture"
        miss = f"`{self._name}` has {state}{where}{bucket} on {self._device_name or 'this machine'}, and {reason}"
        if self._settings.on_miss == "error":
            raise TileError(miss)
        return Verdict(self._fall_back(shelf.nearest(sizes, self._device_name), miss), None, is_capturing)

    def _fall_back(self, nearest: Record | None, miss: str) -> int:
        """The fastest usable configuration of the nearest record or, with no record, the first usable one."""
        for index in nearest.ranking if nearest else self._candidates:
            if self._is_usable(index):
                source = "the fastest in the nearest record" if nearest else "the first that works"
                warnings.warn(f"{miss}. It runs {self._labels[index]}, {source}", TuningWarning, stacklevel=1)
                return index
        raise TileError(f"{miss}. No configuration {'of the nearest record ' if nearest else ''}works for this call")

    def _search(self, is_second: bool) -> Record:
        with display.progress_bar(self._settings.quiet) as self._progress:
            if self._settings.executor and not any(c.follows_addresses for c in self._candidates.values()):
                self._run_remotely(self._settings.executor)
                self._settle_device()
            else:
                self._run_here(list(self._candidates))
        trials = self._trials()
        if not self._settings.quiet:
            display.show_results(self._name, trials)
        if all(trial.latency is None for trial in trials):
            raise self._nothing_works(trials)
        may_differ = any(isinstance(outcome, Passing) for outcome in self._outcomes.values())
        record = Record(tuple(trials), is_final=is_second or not may_differ)
        return attrs.evolve(record, ref_latency=self._time_reference(record.best))

    def _is_usable(self, index: int) -> bool:
        """Whether a candidate that was not measured here compiles, takes the call and agrees with the reference.

        A record's name covers neither the compiler nor all that the reference reads.
        """
        if index not in self._candidates or not self.buckets.admits(self._candidates[index].kernel, self._call):
            return False
        try:
            kernel = self._candidates[index].compile()
        except TileError:
            return False
        if self._settings.skip_check or not self._settings.ref_prog or self.device.is_capturing():
            return True
        prepared = self._prepared(index)
        with contextlib.suppress(Exception):  # a refused call, or the verdict of the user's own check
            results = results_of(kernel, kernel.signature, prepared.inputs)
            if check := self._settings.manual_check_prog:
                check(results, prepared.expected)
                return True
            return prepared.expected is None or not self._method.tolerance.mismatch(results, prepared.expected)
        return False

    def _nothing_works(self, trials: Sequence[Trial]) -> TileError:
        examples = {trial.skipped: trial.config for trial in trials}
        lines = [f"{config}: {reason}" for reason, config in examples.items()]
        return TileError("\n".join([f"none of the {len(trials)} configurations of {self._name} works", *lines[:8]]))

    def _build(self) -> str:
        """A digest of each candidate's key in the compile cache, and of how candidates are checked and timed."""
        settings, keys = self._settings, list[str]()
        for candidate in self.candidates:
            with contextlib.suppress(TileError):  # its compile will say why
                keys.append(candidate.key())
        programs = [_fingerprint(f) for f in (settings.ref_prog, settings.supply_prog, settings.manual_check_prog)]
        return records.digest(keys, self._method, settings.skip_check, settings.supply_type, settings.timeout, programs)

    def _prepared(self, index: int) -> Prepared:
        return self._workloads.get(self._candidates[index].signature(), self._inputs[index])

    def _step(self, doing: str, total: int) -> Callable[..., object]:
        task = self._progress.add_task(f"{doing} {self._name}", total=total)
        return lambda *_: self._progress.advance(task)

    def _run_here(self, indices: list[int]) -> None:
        number = self.device.current() if self._device_name else 0
        with contextlib.closing(Bench(self._target, number)) as bench:
            threading.Thread(target=bench.warm_up, daemon=True).start()
            candidates = [self._candidates[index] for index in indices]
            kernels = compile_all(candidates, self._settings.timeout, self._step("compiling", len(indices)))
            advance = self._step("timing", len(indices))
            for index, kernel in zip(indices, kernels, strict=True):
                self._outcomes[index] = kernel if isinstance(kernel, Failure) else self._measure(bench, index, kernel)
                advance()

    def _measure(self, bench: Bench, index: int, kernel: CompiledKernel) -> Measurement | Failure:
        prepared, settings = self._prepared(index), self._settings
        times = [each.latency for each in self._measured().values() if each.device == self._device_name]
        limit = min(times) * settings.early_stop_factor if times and settings.early_stop else math.inf
        try:
            if self._candidates[index].follows_addresses:
                measured = measuring.measure(kernel, prepared.workload, self._method, limit)
            else:
                measured = bench.measure(kernel, prepared.packed, self._method, settings.timeout, limit)
            return self._checked_by_user(index, measured)
        except Exception as error:
            return Failure.of(error)

    def _checked_by_user(self, index: int, outcome: Measurement | Failure) -> Measurement | Failure:
        """An outcome, after the user's own check of its results, if there is one."""
        if isinstance(outcome, Failure) or outcome.results is None or not self._settings.manual_check_prog:
            return outcome
        try:
            self._settings.manual_check_prog(measuring.unpack(outcome.results), self._prepared(index).expected)
        except Exception as error:
            return Failure(f"it differs from the reference: {error}")
        return outcome._replace(results=None)

    def _run_remotely(self, executor: Executor) -> None:
        advance = self._step("tuning", len(self._candidates))
        futures: dict[int, Future[Measurement | Failure]] = {}
        for index, candidate in self._candidates.items():
            task = (candidate, self._prepared(index).packed, self._method, self._settings.timeout)
            futures[index] = executor.submit(run_trial, *task)
            futures[index].add_done_callback(advance)
        for index, future in futures.items():
            error = future.exception()  # the executor's own, since a task returns its candidate's
            outcome = Passing(str(Failure.of(error))) if error else future.result()
            self._outcomes[index] = self._checked_by_user(index, outcome)

    def _measured(self) -> dict[int, Measurement]:
        return {index: each for index, each in self._outcomes.items() if isinstance(each, Measurement)}

    def _settle_device(self) -> None:
        """If several kinds of device took part, this machine's among them, time here what the others timed."""
        devices = {each.device for each in self._measured().values()}
        if len(devices) > 1 and self._device_name in devices:
            self._run_here([index for index, each in self._measured().items() if each.device != self._device_name])

    def _trials(self) -> list[Trial]:
        measured = self._measured()
        devices = collections.Counter(each.device for each in measured.values())
        unchecked = not self._settings.skip_check and not self._settings.ref_prog
        outliers = _outliers(measured) if unchecked else set()
        trials = []
        for index, label in enumerate(self._labels):
            if isinstance(outcome := self._outcomes[index], Failure):
                trials.append(Trial(label, skipped=str(outcome)))
            elif index in outliers:
                trials.append(Trial(label, outcome.device, skipped="its results differ from those of most others"))
            elif outcome.device != (chosen := devices.most_common(1)[0][0]):
                reason = f"its {outcome.latency:.4g} ms cannot be compared with the times on {chosen}"
                trials.append(Trial(label, outcome.device, skipped=reason))
            else:
                trials.append(Trial(label, outcome.device, outcome.latency))
        return trials

    def _time_reference(self, best: int) -> float | None:
        if not self._settings.ref_prog or self._measured()[best].device != self._device_name:
            return None
        inputs = self._prepared(best).inputs
        with arrays.restoring(written_inputs(self._candidates[best].signature(), inputs)):
            return measuring.time_calls(self._settings.ref_prog, inputs, self.device, self._method, math.inf)


def _fingerprint(function: Any) -> object:
    """A value that changes when a user's function is edited, and not when it is moved."""
    if isinstance(function, functools.partial):
        values = (*function.args, *function.keywords.values())
        return _fingerprint(function.func), [_fingerprint(v) if callable(v) else describe(v) for v in values]
    code = function if isinstance(function, types.CodeType) else getattr(function, "__code__", None)
    if code is None:
        return getattr(function, "__qualname__", type(function).__qualname__)
    inner = [_fingerprint(item) for item in code.co_consts if isinstance(item, types.CodeType)]
    constants = [sorted(map(repr, item)) if isinstance(item, frozenset) else item for item in code.co_consts]
    return code.co_code, code.co_names, [item for item in constants if not isinstance(item, types.CodeType)], inner


def _agree(a: Measurement, b: Measurement) -> bool:
    """Whether two candidates' sampled results are close. Those of different shapes, such as workspaces, are skipped."""
    pairs = [(x, y) for x, y in zip(a.samples, b.samples, strict=False) if x.shape == y.shape]
    with np.errstate(all="ignore"):
        return all(
            np.array_equal(finite := np.isfinite(x), np.isfinite(y))
            and np.linalg.norm(x[finite] - y[finite]) <= _AGREEMENT * np.linalg.norm(y[finite])
            for x, y in pairs
        )


def _outliers(measured: Mapping[int, Measurement]) -> set[int]:
    """The candidates that disagree with a result on which more than half agree. It stands in for a reference."""
    for example in measured.values():
        others = {index for index, each in measured.items() if not _agree(each, example)}
        if 2 * len(others) < len(measured):
            return others
    return set()
