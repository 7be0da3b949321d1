"""`tilecore conform`: the conformance suite on a real device, with a report for someone who does not have one.

The cases run in another process, which is replaced after each failure: a kernel may crash or hang, and a device that
has faulted refuses all further work. The report grows case by case, so an interrupted run leaves what it found.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

import tilecore
from tilecore import plugins
from tilecore.compiled import CompiledKernel
from tilecore.context import Target
from tilecore.errors import TileError, UnsupportedError
from tilecore.options import CompileOptions
from tilecore.targets import Backend, resolve_target
from tilecore.testing import check_case, programs
from tilecore.text import aligned
from tilecore.tools import tool_timeout
from tilecore.tuning.workers import Failure, Worker

#: One more case than the suite has: the profiler makes inputs on the device and times a kernel there.
_TIMING = "timing"
_LEAST_PATIENCE = 120.0  # seconds, for a step that only imports libraries and asks questions

_Say = Callable[..., None]


def _start(target: Target, number: int) -> None:
    tilecore.disable_cache()
    Backend(target).device.start(number)


def _device_facts(target: Target, number: int) -> dict[str, str]:
    _start(target, number)
    return {"device": Backend(target).device.describe()}


def _software_facts(target: Target, number: int) -> dict[str, str]:
    return Backend(target).device.software()


def _toolchain_facts(target: Target, number: int) -> dict[str, str]:
    backend, ctx = Backend(target), CompileOptions(target=target).context()
    if not backend.toolchains():
        return {}
    tool = backend.toolchain()
    facts = {f"{tool.name} {key}": value for key, value in backend.identity(tool).items()}
    facts[f"{tool.name} flags"] = " ".join(tool.flags(ctx))
    for answer in plugins.registry().ask("tilecore_cache_key", backend.owner, ctx=ctx).values():
        facts.update(answer)
    return facts


def _program(name: str) -> programs.Case:
    return programs.CASES["softmax" if name == _TIMING else name]()


def _compiled(target: Target, name: str) -> CompiledKernel:
    case = _program(name)
    return tilecore.compile(case.func, case.out_idx, target)


def _try_case(target: Target, number: int, name: str) -> str:
    """The outcome of a case that does not fail."""
    _start(target, number)
    if name == _TIMING:
        milliseconds = _compiled(target, name).get_profiler().do_bench(warmup=1, rep=5)
        if not milliseconds > 0:
            raise AssertionError(f"the profiler gives {milliseconds} ms for a call")
        return f"passed ({milliseconds:.3g} ms a call)"
    device = Backend(target).device
    return "passed" if check_case(name, target, to_device=device.from_host, to_host=device.to_host) else "refused"


def _only_compile(target: Target, number: int, name: str) -> str:
    """What a machine with the toolchain and no device can still find out."""
    tilecore.disable_cache()
    try:
        _compiled(target, name)
    except UnsupportedError:
        if _program(name).is_optional:
            return "refused"
        raise
    return "compiled (not run)"


def _source(target: Target, name: str) -> str:
    """The generated text, which needs neither the toolchain nor the device."""
    case = _program(name)
    lowered = tilecore.lower(case.func, target, out_idx=case.out_idx)
    return Backend(target).generator()(lowered, CompileOptions(target=target).context()).text


def _new_file(target: Target, path: str | None) -> TextIO:
    """The file that was named, or else one that overwrites no earlier report."""
    stem = f"tilecore-{target.kind}-report"
    names = (f"{stem}-{number}.txt" if number > 1 else f"{stem}.txt" for number in itertools.count(1))
    path = path or next(name for name in names if not os.path.lexists(name))
    try:
        return open(path, "w", encoding="utf-8")
    except OSError as error:
        raise TileError(f"cannot write the report to {path}: {error.strerror}") from None


def _facts(worker: Worker, target: Target, number: int) -> Iterator[tuple[str, str]]:
    """What the results depend on, by name."""
    yield "target", str(target)
    yield "date", time.strftime("%Y-%m-%d", time.gmtime())
    yield "host", f"Python {platform.python_version()}, {platform.platform()}"
    yield "packages", ", ".join(sorted({f"{each.distribution} {each.version}" for each in plugins.registry().plugins}))
    for part, ask in (("device", _device_facts), ("software", _software_facts), ("toolchain", _toolchain_facts)):
        try:
            yield from worker.call(max(tool_timeout(), _LEAST_PATIENCE), ask, target, number).items()
        except Failure as failure:
            yield f"{part} error", " ".join(str(failure).split())


def _run_case(worker: Worker, trial: Callable[..., str], target: Target, number: int, name: str, say: _Say) -> str:
    """Report one case, and return the first word of its outcome."""
    try:
        outcome = worker.call(tool_timeout(), trial, target, number, name)
    except Failure as failure:
        worker.close()
        reason = str(failure).strip()
        say(f"{name}: FAILED", *(f"    {line}" for line in reason.splitlines()))
        with contextlib.suppress(Failure):  # the compiler itself has failed, as is said above
            text = worker.call(max(tool_timeout(), _LEAST_PATIENCE), _source, target, name)
            say(*(f"    {n:4} | {line}" for n, line in enumerate(text.splitlines(), 1)), aloud=False)
        return "failed"
    say(f"{name}: {outcome}")
    return outcome.split()[0]


def run(target_name: str, cases: Sequence[str], number: int, path: str | None) -> bool:
    """Run the named cases, or all, on the device of that number. Returns whether they ran and none failed."""
    target, known = resolve_target(target_name), (*programs.CASES, _TIMING)
    if unknown := [name for name in cases if name not in known]:
        raise TileError(f"there is no case {unknown[0]!r}. The cases: {', '.join(known)}")
    tool_timeout()  # a bad value is refused before the report is begun
    home = os.path.join(os.path.expanduser("~"), "")
    with _new_file(target, path) as report, contextlib.closing(Worker()) as worker:

        def say(*lines: str, aloud: bool = True) -> None:
            text = "\n".join(lines)
            for file in (report, sys.stdout) if aloud else (report,):
                print(text.replace(home, "~/") if home != "/" else text, file=file, flush=True)

        facts = dict(_facts(worker, target, number))
        say(f"tilecore {tilecore.__version__} conformance report", "", *aligned(facts.items()), "")
        trial = _only_compile if "device error" in facts else _try_case
        names = () if "toolchain error" in facts else cases or known
        counts = collections.Counter(_run_case(worker, trial, target, number, name, say) for name in names)
        say("", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "No case could be tried.")
    print(f"The report is in {report.name}")
    return trial is _try_case and bool(counts) and not counts["failed"]
