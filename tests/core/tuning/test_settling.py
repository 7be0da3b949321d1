"""Buckets of dynamic sizes, folders of records, and what a call does when it may not search.

Searches run on an executor that makes the times up.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import Future

import numpy as np
import pytest

import tilecore
import tilecore.language as T
from tilecore.device import HOST, Device
from tilecore.errors import TuningWarning
from tilecore.tuning.measuring import Measurement
from tilecore.tuning.workers import Failure, Passing

pytestmark = pytest.mark.filterwarnings("error::tilecore.errors.TuningWarning")
CONFIGS = [{"block": 64}, {"block": 32}]


class Clock:
    """An executor for which the second configuration is the faster. `errors` fail the next tasks."""

    def __init__(self):
        self.tasks, self.errors = 0, []

    def submit(self, *task):
        self.tasks += 1
        future = Future()
        if self.errors and (error := self.errors.pop(0)):
            future.set_result(error) if isinstance(error, Failure) else future.set_exception(error)
        else:
            future.set_result(Measurement(1.0 + self.tasks % 2, HOST.describe(), [], None))
        return future

    @property
    def searches(self):
        return self.tasks // 2


@pytest.fixture
def clock(tmp_path, monkeypatch):
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(tmp_path / "cache"))
    return Clock()


def scale(X, factor: T.float32, block=None, whole=False, error=0):
    rows, width = T.dynamic("rows"), T.const("width")
    X: T.Tensor((rows, width), X.dtype)
    Out = T.empty((rows, width), X.dtype)
    with T.Kernel(T.ceildiv(rows, block), threads=32) as part:
        if whole:
            T.assume(rows % block == 0)
        for i, j in T.Parallel(block, width):
            Out[part * block + i, j] = X[part * block + i, j] * factor + error
    return Out


def tuned(clock, configs=CONFIGS, target="cpu", **settings):
    """Each is as a new process would have it."""
    decorate = tilecore.autotune(configs=configs, executor=clock, quiet=True, warmup=0, rep=1, **settings)
    return decorate(tilecore.jit(scale, target=target))


def best(function, rows, width=4, dtype="float32", factor=2.0):
    x = np.ones((rows, width), dtype)
    assert (function(x, factor) == factor).all()
    return function.compile(x, factor).config["block"]


def test_a_growing_size_searches_once_for_each_power_of_two(clock):
    function = tuned(clock)
    assert {best(function, rows, factor=rows) for rows in range(33, 257)} == {32} and clock.searches == 3
    assert best(tuned(clock), 200, factor=5) == 32 and clock.searches == 3


def test_a_constant_size_or_a_type_is_no_bucket(clock):
    function = tuned(clock)
    best(function, 100, 5), best(function, 100, 6), best(function, 100, 6, "float16"), best(function, 101, 5)
    assert clock.searches == 3


def test_a_winner_is_not_given_a_size_that_it_refuses(clock):
    configs = [{"block": 64}, {"block": 32, "whole": True}]
    function = tuned(clock, configs)
    assert best(function, 128) == 32
    clock.errors = [None, Failure("T.assume promises")]
    assert [best(function, rows) for rows in (100, 96, 101)] == [64, 32, 64] and clock.searches == 2


def test_committed_records_serve_a_program_that_has_moved_and_changed_its_lines(clock, tmp_path):
    program = """
import pathlib, sys, warnings, numpy as np, tilecore, tilecore.language as T
warnings.simplefilter("error")
@tilecore.autotune(
    configs=[{"error": 1}, {"error": 0}], ref_prog=lambda x: x, records=pathlib.Path(__file__).parent / "tuned", rep=1
)
@tilecore.jit(target="cpu")
def duplicate(X: T.Tensor((T.dynamic("n"),), "float32"), error=None):
    Out = T.empty(X.shape, "float32")
    with T.Kernel(X.shape[0]) as i:
        Out[i] = X[i] + error
    return Out
print(duplicate(np.ones(int(sys.argv[1]), "float32")).max())
"""

    def run(place, size, **environment):
        command, environment = [sys.executable, tmp_path / place / "app.py", size], os.environ | environment
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=200).stdout

    (tmp_path / "built").mkdir()
    (tmp_path / "built/app.py").write_text(program)
    assert run("built", "100") == b"1.0\n"
    shutil.move(tmp_path / "built", tmp_path / "deployed")
    (tmp_path / "deployed/app.py").write_text(f"# A new line.\n{program}")
    assert run("deployed", "120", TILECORE_TUNING_ON_MISS="error", TILECORE_CACHE_SIZE="0") == b"1.0\n"
    [record] = (tmp_path / "deployed/tuned").iterdir()
    assert record.name.startswith("duplicate-") and json.loads(record.read_text())["sizes"] == [128]


def test_a_record_in_the_cache_is_copied_to_the_folder_and_outlives_the_build(clock, tmp_path, monkeypatch):
    best(tuned(clock), 100)
    monkeypatch.setenv("TILECORE_TUNING_DIR", str(tmp_path / "team"))
    best(tuned(clock), 100)
    monkeypatch.setattr(tilecore.tuning.candidates.Candidate, "key", lambda candidate: "another release")
    assert best(tuned(clock), 100) == 32 and clock.searches == 1
    monkeypatch.delenv("TILECORE_TUNING_DIR")
    assert best(tuned(clock), 100) == 32 and clock.searches == 2


def test_with_searching_off_a_miss_falls_back_or_fails(clock, tmp_path, monkeypatch):
    with pytest.warns(TuningWarning, match=r"no tuning record for sizes up to \(128,\).*block=64, the first that"):
        assert best(tuned(clock, on_miss="fallback"), 100) == 64
    best(tuned(clock), 100)
    clock.errors = [None, Failure("too slow")]
    best(tuned(clock), 4000)
    function = tuned(clock, on_miss="fallback")
    with pytest.warns(TuningWarning, match="the fastest in the nearest record") as caught:
        assert [best(function, rows) for rows in (100, 200, 201, 9000)] == [32, 32, 32, 64]
    assert len(caught) == 2
    monkeypatch.setattr(Device, "describe", lambda device: "another machine")
    with pytest.warns(TuningWarning, match="on another machine"):
        assert best(tuned(clock, on_miss="fallback"), 100) == 32
    monkeypatch.setenv("TILECORE_TUNING_ON_MISS", "error")
    with pytest.raises(tilecore.TileError, match=r"`scale` has no tuning record .* searching is off"):
        best(tuned(clock), 100)
    assert clock.searches == 2


def test_neither_a_record_nor_a_fallback_is_trusted_over_the_reference(clock, tmp_path):
    configs, settings = [{"block": 64}, {"block": 32, "error": 1}], {"ref_prog": lambda x, factor: x * factor}
    assert tuned(clock, configs, records=tmp_path).compile(np.ones((9, 4), "float32"), 2.0).config["error"] == 1
    with pytest.warns(TuningWarning, match="a tuning record whose winner fails"):
        assert best(tuned(clock, configs, records=tmp_path, on_miss="fallback", **settings), 9) == 64
    with pytest.warns(TuningWarning, match="the first that works"):
        assert best(tuned(clock, configs[::-1], on_miss="fallback", **settings), 9) == 64
    with pytest.raises(tilecore.TileError, match="No configuration works"):
        best(tuned(clock, configs[1:], on_miss="fallback", **settings), 9)


def test_nothing_is_searched_or_checked_during_capture_but_it_is_afterwards(clock, monkeypatch):
    references = []
    function = tuned(clock, ref_prog=lambda x, factor: references.append(x) or x * factor)
    with monkeypatch.context() as patch, pytest.warns(TuningWarning, match="during graph capture") as caught:
        patch.setattr(Device, "is_capturing", lambda device: True)
        assert [best(function, rows) for rows in (100, 100, 101)] == [64] * 3
    assert (len(caught), clock.searches, references) == (1, 0, [])
    assert [best(function, rows) for rows in (100, 101)] == [32] * 2 and clock.searches == 1


@pytest.mark.gpu
def test_a_real_capture_starts_no_search(clock):
    torch, x = pytest.importorskip("torch"), pytest.importorskip("torch").ones(100, 4, device="cuda")
    function = tuned(clock, target="cuda", ref_prog=lambda x, factor: x * factor)
    function(x, 2.0, block=64)
    with pytest.warns(TuningWarning, match="during graph capture"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(x, 2.0)
    x.fill_(3)
    graph.replay()
    assert (y == 6).all() and not clock.tasks


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA out of memory"), OSError(28, "full")])
def test_a_lack_of_memory_or_disk_may_pass(error):
    assert isinstance(Failure.of(error), Passing) and not isinstance(Failure.of(ValueError("wrong")), Passing)


def test_a_candidate_that_its_executor_lost_is_tried_again_unless_searching_is_off(clock):
    clock.errors = [None, RuntimeError("the node was preempted")]
    assert [best(tuned(clock), 9), best(tuned(clock, on_miss="error"), 9)] == [64, 64] and clock.searches == 1
    assert [best(tuned(clock), 9), best(tuned(clock), 9)] == [32, 32] and clock.searches == 2


def test_a_folder_that_cannot_be_written_warns(clock, tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.warns(TuningWarning, match="cannot keep a tuning record"):
        assert best(tuned(clock, records=tmp_path / "file"), 9) == 32


def test_mistaken_settings_are_refused(clock, monkeypatch):
    for settings, message in ({"on_miss": "off"}, "on_miss must be"), ({"records": 3}, "path of a folder"):
        with pytest.raises(tilecore.TileError, match=message):
            tuned(clock, **settings)
    monkeypatch.setenv("TILECORE_TUNING_ON_MISS", "0")
    with pytest.raises(tilecore.TileError, match="TILECORE_TUNING_ON_MISS must be"):
        best(tuned(clock), 9)
