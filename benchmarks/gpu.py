"""Time tile programs on a GPU, beside the vendor's library and whichever peers are named.

    python benchmarks/gpu.py --peers tilelang,triton
    python benchmarks/gpu.py --suite everyday --suite model --peers tilelang --rounds 3
    python benchmarks/gpu.py --suite consumer --imitate sm_120 --peers tilelang
    python benchmarks/gpu.py --suite rows --peers triton
    python benchmarks/gpu.py --only 'attention|example' --all
    python benchmarks/gpu.py --only matmul --set tl.disable_wgmma=true --without merge-shared-memory

Every result is checked against a float32 reference before it is timed. Contenders take turns, the L2 cache is
flushed before each launch, and each figure is the median for the contender's best configuration. A ratio is the
vendor's time over the contender's, so above 1 is faster. The examples' ratios are to the first peer, or tilecore.
In the model suite, the vendor is `torch.compile` of the plain formula.
"""

import argparse
import collections
import contextlib
import json
import re
import statistics
from dataclasses import replace

from contenders import Contender, imitating, in_worker, precompile
from pool import process_pool
from suites import ROWS, SUITE_OF, SUITES, TRITON_PEERS

from tilecore.device import processors
from tilecore.targets import resolve_target
from tilecore.tuning.workers import Failure, Worker

SETUP_SECONDS = 120


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--suite", action="append", choices=SUITES, help="may be repeated; the default is headline")
    add("--only", default="", metavar="REGEX", help="the rows to run")
    add("--peers", default="", metavar="NAMES", help="any of tilelang,triton")
    add("--set", action="append", default=[], metavar="KEY=JSON,...", help="also time tilecore with these options")
    add("--without", action="append", default=[], metavar="PASS,...", help="also time it without these passes")
    add("--expressions", action="store_true", help="also time each program as tile_programs.py writes it")
    add("--imitate", metavar="ARCH", help="run the code that a GPU without wgmma would get, such as sm_120")
    add("--configs", type=int, metavar="N", help="try only a row's first N configurations")
    add("--rounds", type=int, default=7, metavar="N", help="how many turns each contender is timed for")
    add("--all", action="store_true", help="show every configuration, and not only the best")
    add("--compile-only", metavar="ARCH", help="compile for this architecture and stop; needs no GPU")
    add("--timeout", type=float, default=20, help="seconds after which a first launch is taken to hang")
    add("--json", metavar="FILE")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def choose_contenders(args, peers):
    arch = args.compile_only or resolve_target("cuda").arch
    settings = [[pair.split("=") for pair in text.split(",")] for text in args.set]
    peers = [peer for peer in peers if peer != "triton"]
    as_they_are = [Contender(compiler, arch) for compiler in ("tilecore", *peers)]
    ours, *theirs = imitating(args.imitate, arch, peers) if args.imitate else as_they_are
    options = [(*ours.options, *((key, json.loads(text)) for key, text in pairs)) for pairs in settings]
    return [
        ours,
        *(replace(ours, options=each, label=text) for each, text in zip(options, args.set, strict=True)),
        *(replace(ours, without=tuple(text.split(",")), label=f"-{text}") for text in args.without),
        *([replace(ours, module="tile_programs", label="expressions")] if args.expressions else []),
        *theirs,
    ]


def show(name, times, figures, flops, moved, baseline, everything):
    """Print a row, and return each contender's best."""
    best = {}
    for (who, config), us in sorted(times.items(), key=lambda item: item[1]):
        best.setdefault(who, {"us": us, "config": config})
    standard = next(best[who]["us"] for who in ("vendor", baseline, *best) if who in best) if best else None
    for (who, config), us in sorted(times.items(), key=lambda item: (item[0][0], item[1])):
        best[who]["ratio"] = standard / best[who]["us"]
        if everything or config == best[who]["config"]:
            rate = f"{flops / us / 1e6:.0f} TFLOP/s" if flops else f"{moved / us / 1e6:.2f} TB/s"
            rate = "host time" if name == "launch" else "" if ROWS[name].is_example else rate
            detail = f"{config or ''} {summary(figures.get((who, config), {}))}"
            print(f"{name:36}{who:13}{us:9.1f} us {rate:>12} {standard / us:6.2f}x  {detail}".rstrip(), flush=True)
    return best


def summary(figures):
    shown = ("registers", "spill_store_bytes", "serialized_wgmma", "ignored_setmaxnreg")
    return " ".join(f"{name}={figures[name]}" for name in shown if figures.get(name))


def admit(name, entries, worker, timeout):
    """Check each entry. One that fails or hangs may have ruined the GPU's context, so the rest start again."""
    worker.call(SETUP_SECONDS, in_worker, "begin", name)
    faults = []
    for who, config in entries:
        try:
            if problem := worker.call(timeout, in_worker, "enter", who, config):
                faults.append((str(who), config, problem, False))
        except Failure as failure:
            worker.close()
            others = [entry for entry in entries if entry != (who, config)]
            return [(str(who), config, f"failed: {failure}"[:300], False), *admit(name, others, worker, timeout)]
    return faults


def run_row(name, compiled, worker, args, peers):
    """Returns each contender's best, and the faults as (contender, configuration, what happened, is it excusable)."""
    figures = {(str(who), config): each for (who, config), each in compiled.items()}
    faults = [(*key, each["error"][-300:], each["refused"]) for key, each in figures.items() if "error" in each]
    entries, best = [key for key, each in compiled.items() if "error" not in each], {}
    if args.compile_only:
        for who, config in entries:
            print(f"{name:36}{who!s:13}{config} {summary(compiled[who, config])}", flush=True)
        return best, faults
    try:
        faults += admit(name, entries, worker, args.timeout)
        if "triton" in peers and ROWS[name].module in TRITON_PEERS:
            problems = worker.call(SETUP_SECONDS, in_worker, "enter_triton")
            faults += [("triton", index, problem, False) for index, problem in enumerate(problems) if problem]
        times, *sizes = worker.call(SETUP_SECONDS, in_worker, "finish", args.rounds)
    except Failure as failure:
        worker.close()
        return best, [*faults, ("the row", None, f"failed: {failure}", False)]
    best = show(name, times, figures, *sizes, next(iter(peers), "tilecore"), args.all)
    idle = {who for who, _ in figures} - best.keys()
    return best, [*faults, *((who, None, "no configuration ran", False) for who in sorted(idle))]


def group_of(name):
    """The geometric mean that a row counts towards, if any."""
    if SUITE_OF[name] != "headline":
        return SUITE_OF[name]
    return "examples" if ROWS[name].is_example else "matmul, attention" if re.match("mat|att", name) else None


def show_means(results):
    ratios = collections.defaultdict(dict)
    for name, best in results.items():
        for who in best.keys() - {"vendor"} if group_of(name) else ():
            ratios[group_of(name), who][name] = best[who]["ratio"]
    for (group, who), found in sorted(ratios.items()):
        line = f"geometric mean of {len(found)} {group} rows: {who} {statistics.geometric_mean(found.values()):.3f}x"
        ours = ratios.get((group, "tilecore"), {})
        if found.keys() < ours.keys():
            line += f" (tilecore {statistics.geometric_mean(ours[name] for name in found):.3f}x on these)"
        print(line)


def slowest_first(name):
    return ROWS[name].function not in ("sort", "topk"), -ROWS[name].shape[1]


def compile_all(names, contenders, worker, args):
    """Fill the disk caches, while the measuring process starts. Returns the device, and each row's `precompile`s."""
    formulas = [name for name in names if SUITE_OF[name] == "model" and not args.compile_only]
    has_triton = "triton" in args.peers.split(",") and not args.compile_only
    with process_pool(processors()) as submit:
        for name in sorted((name for name in names if SUITE_OF[name] == "rows" and has_triton), key=slowest_first):
            submit(in_worker, "compile_triton", name)
        for name in formulas[1:]:  # one that fails here is compiled again, and reported, when its row begins
            submit(in_worker, "compile_formula", name)
        pairs = {name: [(w, c) for w in contenders for c in ROWS[name].configs[: args.configs]] for name in names}
        jobs = {name: {(w, c): submit(precompile, w, name, c) for w, c in pairs[name]} for name in names}
        device = args.compile_only or worker.call(SETUP_SECONDS, in_worker, "wake", {w.compiler for w in contenders})
        for name in formulas[:1]:  # a process's first formula is slow even from the cache
            with contextlib.suppress(Failure):
                worker.call(SETUP_SECONDS, in_worker, "compile_formula", name)
    return device, {name: {pair: outcome(job) for pair, job in jobs[name].items()} for name in names}


def outcome(job):
    try:
        return job.result()
    except Failure as failure:
        return {"error": f"failed: {failure}", "refused": False}


def main():
    args = parse_arguments()
    peers = [peer for peer in args.peers.split(",") if peer]
    names = [name for name in ROWS if SUITE_OF[name] in (args.suite or ["headline"]) and re.search(args.only, name)]
    with contextlib.closing(Worker()) as worker:
        device, compiled = compile_all(names, choose_contenders(args, peers), worker, args)
        print(device, flush=True)
        results, faults = {}, []
        for name in names:
            results[name], found = run_row(name, compiled[name], worker, args, peers)
            for who, config, message, excusable in found:
                print(f"  {name}: {who} {config or ''} {message}", flush=True)
                faults += [] if excusable else [[who, name, f"{config} {message}"]]
    show_means(results)
    if args.json:
        with open(args.json, "w") as file:
            json.dump({"device": device, "results": results, "faults": faults}, file, indent=1)
    if any(who.partition("-")[0] not in peers for who, *_ in faults):
        raise SystemExit("tilecore crashed or gave a wrong result")


if __name__ == "__main__":
    main()
