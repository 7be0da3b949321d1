import itertools
import json
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from core.tuning.tunable import N, doubling

import tilecore
import tilecore.language as T
from tilecore.device import Device
from tilecore.targets import resolve_target
from tilecore.tuning import AutoTuner, bench, measuring, records, search, set_autotune_inputs
from tilecore.tuning.bench import Bench
from tilecore.tuning.ray import RayExecutor
from tilecore.tuning.workers import ProcessLost, Worker

SLOW, FAST = {"spin": 20_000}, {"spin": 0}


@pytest.fixture(autouse=True)
def searches(tmp_path, monkeypatch):
    """The searches that were really run. Each test has records of its own."""
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(tmp_path))
    started, real = [], search.Search._trials
    monkeypatch.setattr(search.Search, "_trials", lambda self: started.append(self) or real(self))
    return started


def tuned(configs, function=doubling, target="cpu", **settings):
    decorate = tilecore.autotune(configs=configs, warmup=0, rep=1, **settings)
    return decorate(tilecore.jit(function, out_idx=[1], target=target))


def twice(x):
    return x * 2


def test_the_fastest_right_configuration_wins_and_the_rest_say_why(capsys):
    configs = [SLOW, {"factor": 3}, {"factor": 0}, {"pass_configs": {"no.such.key": 1}}, FAST]
    kernel = tuned(configs, ref_prog=twice)()
    assert kernel.config == FAST and kernel.latency > 0 and kernel.ref_latency > 0
    assert (kernel(np.ones(N, "float32")) == 2).all()
    words = ["", "differs from the reference", "factor of zero", "no.such.key", ""]
    assert all(
        word in t.skipped and bool(word) == (t.latency is None) for word, t in zip(words, kernel.trials, strict=True)
    )
    assert "spin=20000" in capsys.readouterr().err
    assert pickle.loads(pickle.dumps(kernel)).config == FAST


def test_a_candidate_that_hangs_or_crashes_is_skipped(tmp_path):
    library = tmp_path / "crash.ll"
    library.write_text("declare void @abort()\ndefine float @crash() {\ncall void @abort()\nret float 0.0\n}")

    def program(spin=0, crashes=False):
        @T.prim_func
        def crashing(X: T.Tensor((N,), "float32"), Y: T.Tensor((N,), "float32")):
            with T.Kernel(1, threads=1):
                Y[0] = X[0] + T.call_extern("float32", "crash")

        return crashing if crashes else doubling(spin)

    function = tilecore.jit(program, out_idx=[1], target="cpu", link_libraries=[library])
    with set_autotune_inputs(np.ones(N, "float32")):
        kernel = tilecore.autotune(configs=[{"spin": -1}, {"crashes": True}, FAST], rep=1, timeout=8)(function)()
    assert [trial.skipped for trial in kernel.trials] == ["it did not finish in 8 s", "its process ended: Aborted", ""]


def test_without_a_reference_a_lone_dissenter_loses():
    kernel = tuned([SLOW, {"factor": 3}, {"spin": 20_001}])()
    assert "spin" in kernel.config and "differ from those of most" in kernel.trials[1].skipped


def test_no_working_configuration_is_an_error_with_the_reasons():
    with pytest.raises(tilecore.TileError, match=r"(?s)none of the 2 .*factor of zero.*no good"):
        tuned([{"factor": 0}, FAST], ref_prog=twice, manual_check_prog=lambda got, want: int("no good"))()


def test_records_are_reused_until_something_that_matters_changes(searches, monkeypatch, tmp_path):
    first = tuned([SLOW, FAST])
    assert first() is first() and tuned([SLOW, FAST])().trials == first().trials and len(searches) == 1

    [path] = (tmp_path / "tuning").glob("*.json")
    for damage in ("{", json.dumps(json.loads(path.read_text()) | {"version": 2})):
        path.write_text(damage)
        tuned([SLOW, FAST])()
    assert len(searches) == 3

    def key(*args, configs=(SLOW, FAST), **settings):
        keys = []
        with monkeypatch.context() as patch:
            found = records.Record(first().trials)
            patch.setattr(records.Shelf, "read", lambda shelf, *where: keys.append(shelf._paths(*where)[0]) or found)
            patch.setattr(search.Search, "_is_usable", lambda *_: True)
            tuned(configs, **settings)(**dict(args))
        return keys[0]

    variants = [key(), key(("n", 128)), key(("factor", 3)), key(configs=[FAST, SLOW]), key(target="interp")]
    variants += [key(ref_prog=twice), key(ref_prog=lambda x: x + x), key(ref_prog=twice, atol=1)]
    monkeypatch.setattr(Device, "describe", lambda device: "another machine")
    assert len({*variants, key()}) == len(variants) + 1


def test_naming_a_tuned_parameter_skips_the_search(searches):
    kernel = tuned([{"spin": 1, "factor": 5}])(factor=3)
    assert (kernel(np.ones(N, "float32")) == 3).all() and not searches


def test_an_eager_function_runs_the_winner_once_on_the_callers_arrays(searches):
    @tilecore.autotune(configs=lambda A, step: [{"block": 32}, {"block": 64}], rep=1, warmup=0)
    @tilecore.jit(target="cpu")
    def bump(A, step: T.float32, block=None):
        M = T.const("M")
        A: T.Tensor((M,), T.float32)
        with T.Kernel(T.ceildiv(M, block), threads=32) as b:
            for i in T.Parallel(block):
                A[b * block + i] += step

    a = np.zeros(100, "float32")
    bump(a, 1.0)
    bump(a, 2.0)
    assert (a == 3).all() and len(searches) == 1


def test_some_parameters_may_change_without_a_search(searches):
    function = tuned([FAST], do_not_specialize=["n"])
    assert [function(n=n).params[0].shape for n in (64, 128)] == [(64,), (128,)] and len(searches) == 1


def test_the_builder_gives_the_same_result():
    tuner = AutoTuner.from_kernel(doubling, [SLOW, FAST]).set_compile_args(out_idx=[-1], target="cpu")
    result = tuner.set_profile_args(supply_prog=lambda params: [np.ones(params[0].shape, "float32")]).run(rep=1)
    assert result.config == FAST and result.kernel.latency == result.latency


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"configs": []}, "one or more"),
        ({"configs": [FAST], "ref_prg": twice}, "ref_prog"),
        ({"configs": [1]}, "dicts"),
    ],
)
def test_mistaken_settings_are_refused(mistake, message):
    with pytest.raises(tilecore.TileError, match=message):
        tuned(**mistake)


def test_any_executor_serves():
    with ThreadPoolExecutor(2) as pool:
        kernel = tuned([SLOW, {"factor": 3}, FAST], ref_prog=twice, executor=pool)()
    assert kernel.config == FAST and "differs" in kernel.trials[1].skipped


def test_times_from_different_devices_are_not_compared():
    class Cluster:
        def __init__(self):
            self.answers = [("big", 5.0), ("small", 1.0), ("big", 4.0)]

        def submit(self, function, *args):
            device, latency = self.answers.pop(0)
            (future := Future()).set_result(measuring.Measurement(latency, device, [], None))
            return future

    kernel = tuned([{"spin": k} for k in range(3)], executor=Cluster())()
    assert kernel.config == {"spin": 2} and [trial.device for trial in kernel.trials] == ["big", "small", "big"]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Two Ray nodes on the loopback interface, named for their numbers of threads, so that their devices differ."""
    # Even with its statistics off, Ray asks cloud metadata services where it is unless this file says, and reports
    # that they are off unless it has no address to report to.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    settings = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
    settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps it from seeking an outer address
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    ray, nodes = pytest.importorskip("ray"), pytest.importorskip("ray.cluster_utils").Cluster()
    try:
        for threads in ("5", "7"):
            with monkeypatch.context() as patch:
                patch.setenv("TILECORE_NUM_THREADS", threads)
                options = {"object_store_memory": 100 << 20, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
                nodes.add_node(num_cpus=1, num_gpus=0, resources={threads: 1}, **options)
        ray.init(nodes.address)
        yield
    finally:
        ray.shutdown()
        nodes.shutdown()


def test_a_search_spreads_over_a_ray_cluster_and_knows_who_measured_what(cluster):
    class TakingTurns(Executor):
        nodes = itertools.cycle([RayExecutor(resources={name: 1}) for name in ("5", "7")])

        def submit(self, *task):
            return next(self.nodes).submit(*task)

    kernel = tuned([SLOW, {"spin": 1}, FAST, {"factor": 3}], ref_prog=twice, executor=TakingTurns())()
    assert [trial.device[-9:] for trial in kernel.trials] == ["5 threads", "7 threads", "5 threads", ""]
    assert kernel.config == FAST
    assert "cannot be compared" in kernel.trials[1].skipped and "differs" in kernel.trials[3].skipped


def test_an_executors_task_times_on_the_devices_that_it_was_given(monkeypatch):
    monkeypatch.setattr(bench, "_shared", {})
    seen = []
    for devices in "0", "0", "3":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
        worker = bench._shared_bench(resolve_target("cpu"))._worker
        seen.append((worker.call(60, os.getenv, "CUDA_VISIBLE_DEVICES"), worker.call(60, os.getpid)))
    worker.close()
    assert seen[0] == seen[1] and [devices for devices, _ in seen] == ["0", "0", "3"]
    with pytest.raises(ProcessLookupError):
        os.kill(seen[0][1], 0)


def test_an_executors_threads_share_one_bench(monkeypatch):
    def slow_to_start(target):
        made.append(target)
        time.sleep(0.1)
        return object()

    made = []
    monkeypatch.setattr(bench, "_shared", {})
    monkeypatch.setattr(bench, "Bench", slow_to_start)
    with ThreadPoolExecutor(4) as pool:
        benches = set(pool.map(bench._shared_bench, [resolve_target("cpu")] * 4))
    assert len(made) == len(benches) == 1


def process_of_the_bench():
    return bench._shared_bench(resolve_target("cpu"))._worker.call(60, os.getpid)


def use_a_bench_across_a_fork():
    own = process_of_the_bench()
    if not (child := os.fork()):
        sys.exit(process_of_the_bench() == own)
    print(os.waitpid(child, 0)[1], process_of_the_bench() == own)


def test_a_forked_executor_has_a_bench_of_its_own_and_each_ends_with_its_owner():
    program = "from core.tuning.test_autotune import use_a_bench_across_a_fork as use; use()"
    command = [sys.executable, "-W", "always::ResourceWarning", "-c", program]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=200)
    assert done.stdout == "0 True\n" and "ResourceWarning" not in done.stderr, done.stderr


def test_a_worker_that_is_dropped_takes_its_process_with_it():
    process = Worker().call(60, os.getpid)
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


@pytest.mark.gpu
def test_a_fault_or_a_hang_on_the_gpu_ends_only_its_candidate():
    def program(spin=0, faults=False):
        @T.prim_func
        def faulting(X: T.Tensor((N,), "float32"), Y: T.Tensor((N,), "float32")):
            with T.Kernel(1, threads=32):
                T.device_assert(X[0] > 100, "out of order")
                Y[0] = X[0]

        return faulting if faults else doubling(spin)

    stalls = {"spin": 200_000_000}  # for many seconds, but not for ever
    kernel = tuned([{"faults": True}, stalls, SLOW, FAST], program, "cuda", ref_prog=twice, timeout=4)()
    assert kernel.config == FAST and [bool(trial.skipped) for trial in kernel.trials] == [True, True, False, False]
    kernel.get_profiler().assert_allclose(twice)


def test_a_candidate_that_timed_out_is_tried_once_more(searches, monkeypatch):
    real, stalled = Bench.measure, [FAST]

    def measure(bench, kernel, *rest):
        if stalled and kernel.report.cache_key == fast.report.cache_key:
            raise ProcessLost("it did not finish")
        return real(bench, kernel, *rest)

    fast = tilecore.compile(doubling(**FAST), 1, "cpu")
    monkeypatch.setattr(Bench, "measure", measure)
    assert [tuned([SLOW, FAST])().config for _ in range(3)] == [SLOW] * 3 and len(searches) == 2
    assert tuned([FAST, SLOW])().config == SLOW
    stalled.clear()
    assert [tuned([FAST, SLOW])().config for _ in range(2)] == [FAST] * 2 and len(searches) == 4


def test_a_recorded_winner_is_checked_against_the_reference(searches):
    def best(factor):
        return tuned([{"factor": 2}, {"factor": 3}], ref_prog=lambda x: x * factor)().config["factor"]

    assert [best(2), best(2), best(3)] == [2, 2, 3] and len(searches) == 2


@pytest.mark.parametrize("latency", [-1.0, float("nan")])
def test_a_record_with_an_impossible_time_is_damaged(latency):
    with pytest.raises(ValueError, match="impossible time"):
        records.parse(json.dumps({"version": 1, "trials": [{"config": "", "latency": latency}], "ref_latency": None}))
