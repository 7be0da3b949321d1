"""The long mode: many programs, on several targets, in several processes."""

import argparse
import collections
import concurrent.futures
import os
import pathlib
import random
import threading
import time

from .generator import PROFILES, generate
from .respell import respell
from .shrink import shrink_case
from .trial import CANONICAL, Setup, in_another_spelling, judge, load, reproducer, varied
from .worker import Worker

TARGETS = ("interp", "cpu", "cuda-sim:sm_90a", "cuda-sim:sm_80")


def _arguments(argv):
    parser = argparse.ArgumentParser("python -m tests.fuzz", description="Compare targets with the oracle.")
    parser.add_argument("files", nargs="*", type=pathlib.Path, help="saved failures to run again, and nothing else")
    parser.add_argument("--count", type=int, default=100, help="how many programs (default: 100)")
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed; the others count on from it")
    targets = f"repeat it for several (default: {', '.join(TARGETS)}); `{CANONICAL}` compares two spellings' IR"
    parser.add_argument("--target", action="append", help=targets)
    parser.add_argument("--profile", choices=PROFILES, default="full", help="what programs may hold")
    parser.add_argument("--only", action="append", metavar="STEP", help="take no other steps of the profile than these")
    parser.add_argument("--without", action="append", default=[], metavar="STEP", help="never take these steps")
    parser.add_argument("--variations", type=int, default=0, help="further runs with optimisations switched")
    parser.add_argument("--once", action="store_true", help="run each program once: targets and variations take turns")
    parser.add_argument("--verbose", action="store_true", help="count verdicts by target, and the compiler's choices")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=float, default=120, help="the seconds that one run, or shrinking, may take")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start nothing after this long")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures of each cause to shrink")
    parser.add_argument("--out", type=pathlib.Path, default="build/fuzz", help="the folder for failing programs")
    return parser.parse_args(argv)


class Campaign:
    def __init__(self, options):
        self.options, self.start = options, time.monotonic()
        self.deadline = self.start + 60 * options.minutes
        self.seeds, self.lock = iter(range(options.seed, options.seed + options.count)), threading.Lock()
        self.programs, self.verdicts, self.choices = 0, collections.Counter(), collections.Counter()
        self.profile = PROFILES[options.profile].keeping(
            lambda step: step in (options.only or [step]) and step not in options.without
        )
        self.failures = collections.defaultdict(list)

    def work(self):
        worker = Worker(self.options.timeout)
        try:
            with self.lock:
                while time.monotonic() < self.deadline and (seed := next(self.seeds, None)) is not None:
                    self.try_program(seed, worker)
        finally:
            worker.stop()

    def judge(self, worker, source, setup):
        """Threads give way only here. Python 3.11 can fail to parse in two threads at once."""
        self.lock.release()
        try:
            return worker.judge(source, setup)
        finally:
            self.lock.acquire()

    def setups(self, seed, source):
        """For each target, its first setup and its variations. Half the time, the first is a variation too."""
        found = []
        for target in self.options.target or TARGETS:
            chooser = random.Random(f"{seed} {target}")
            if target == CANONICAL:
                found.append([in_another_spelling(chooser, source)])
                continue
            first = varied(chooser, target) if chooser.random() < 0.5 else Setup(target)
            found.append([first, *(varied(chooser, target) for _ in range(self.options.variations))])
        if self.options.once:
            turn, target = divmod(seed, len(found))
            return [[found[target][turn % len(found[target])]]]
        return found

    def try_program(self, seed, worker):
        source = generate(random.Random(seed), self.profile)
        if seed % 3 == 0 and CANONICAL not in (self.options.target or TARGETS):
            source, _ = respell(source, random.Random(seed))
        for setups in self.setups(seed, source):
            for setup in dict.fromkeys(setups):
                verdict = self.judge(worker, source, setup)
                self.verdicts[setup.target, verdict.kind] += 1
                self.choices.update(verdict.choices)
                if verdict.failed:
                    self.record(seed, source, setup, verdict, worker)
                    break
            if verdict.failed:
                break
        self.programs += 1

    def record(self, seed, source, setup, verdict, worker):
        deadline = min(self.deadline, time.monotonic() + self.options.timeout)

        def still_fails(source, setup):
            return time.monotonic() < deadline and self.judge(worker, source, setup).cause == verdict.cause

        alike = self.failures[setup.target, verdict.cause]
        alike.append(seed)
        if len(alike) <= self.options.shrink and verdict.kind != "hang":
            source, setup = shrink_case(source, setup, still_fails)
            verdict = self.judge(worker, source, setup)
        path = self.options.out / f"{seed}-{setup.target.replace(':', '-')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(reproducer(source, setup, verdict))
        print(f"{path}: {verdict.cause}", flush=True)

    def details(self):
        choices = (f"{count:>7} {choice}" for choice, count in self.choices.most_common())
        counts = (f"{target}: {count} {kind}" for (target, kind), count in sorted(self.verdicts.items()))
        causes = (f"{len(seeds)} on {t}, such as {seeds[:3]}: {cause}" for (t, cause), seeds in self.failures.items())
        return "\n".join(["Runs in which the compiler noted each choice:", *choices, *counts, *causes])

    def summary(self):
        kinds = collections.Counter()
        for (_, kind), count in self.verdicts.items():
            kinds[kind] += count
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        targets, failures = ", ".join(self.options.target or TARGETS), sum(map(len, self.failures.values()))
        return (
            f"{self.programs} programs from seed {self.options.seed} on {targets} "
            f"in {time.monotonic() - self.start:.0f} s, {failures} failed. Runs: {counts}"
        )


def replay(path, targets):
    source = path.read_text()
    setups = [Setup(target) for target in targets] if targets else [Setup(*load(source)["SETUP"])]
    verdicts = [judge(source, setup) for setup in setups]
    for setup, verdict in zip(setups, verdicts, strict=True):
        print(f"{path} on {setup.target}: {verdict.kind}\n{verdict.detail}".rstrip())
    return any(verdict.failed for verdict in verdicts)


def main(argv=None):
    """Returns the exit status: 1 if anything failed."""
    options = _arguments(argv)
    if options.files:
        os.environ.setdefault("TILECORE_VERIFY", "1")
        return int(sum(replay(path, options.target) for path in options.files) > 0)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    campaign = Campaign(options)
    with concurrent.futures.ThreadPoolExecutor(options.workers) as pool:
        try:
            for future in [pool.submit(campaign.work) for _ in range(options.workers)]:
                future.result()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        finally:
            campaign.deadline = 0
    if options.verbose:
        print(campaign.details())
    print(campaign.summary())
    return int(bool(campaign.failures))
