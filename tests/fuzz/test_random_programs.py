"""The quick, seeded run, and tests that the comparison can fail."""

import random

import attrs
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tilecore import ir

from . import campaign, trial
from .generator import generate, programs
from .shrink import shrink
from .trial import Setup, judge, reproducer, varied
from .worker import Worker

quick = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # `shrink` knows about statements, and so needs far fewer runs
    suppress_health_check=list(HealthCheck),
    report_multiple_bugs=False,
)

PROGRAM = """\
import tilecore.language as T
VALUES = {}
RANGES = {"X": (5, 9)}
@T.prim_func
def main(X: T.Tensor((32,), "float32"), Y: T.Tensor((32,), "float32"), Z: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32) as b:
        s = T.alloc_shared((32,), "float32")
        T.copy(X, s)
        if b == 0:
            T.fill(Y, 7)
        T.copy(s, Z)
"""


@pytest.mark.parametrize("switching", [False, True])
def test_random_programs_agree_with_the_interpreter(target, switching):
    @quick
    @given(programs(), st.randoms(use_true_random=False))
    def agrees(source, chooser):
        setup = varied(chooser, target) if switching else Setup(target)
        verdict = judge(source, setup)
        if verdict.kind != "agrees":
            source = shrink(source, lambda smaller: judge(smaller, setup).cause == verdict.cause)
            pytest.fail(reproducer(source, setup, judge(source, setup)), pytrace=False)

    agrees()


def test_the_tile_profile_has_no_per_thread_code():
    for seed in range(20):
        source = generate(random.Random(seed), "tiles")
        assert "get_thread_binding" not in source and "atomic" not in source
        assert judge(source, Setup("interp")).kind == "agrees", source


@pytest.fixture
def faulty():
    """A setup whose pipeline loses every fill."""

    @attrs.frozen
    class DropFills:
        name = "drop-fills"

        def __call__(self, kernel, ctx):
            def drop(stmt):
                return () if isinstance(stmt, ir.Fill) else None

            return ir.visit.map_launch_bodies(kernel, lambda launch: ir.visit.rewrite(launch.body, drop))

    class Faulty(Setup):
        def options(self):
            options = super().options()
            return options | {"pipeline": options["pipeline"].insert_after("lower-var-init", DropFills())}

    return Faulty("interp")


def test_a_wrong_result_is_found_and_cut_down_to_its_cause(faulty):
    verdict = judge(PROGRAM, faulty)
    assert verdict.kind == "mismatch" and "32 of 32 elements of Y" in verdict.detail
    smaller = shrink(PROGRAM, lambda source: judge(source, faulty).cause == verdict.cause)
    assert smaller.rstrip().endswith("as b:\n        T.fill(Y, 7)") and "X" not in smaller


def test_a_write_beside_a_tensor_is_found():
    got, want = (trial.run(PROGRAM, Setup("interp"))[1] for _ in range(2))
    assert got.difference(want) is None
    got.bytes[trial.MARGIN + 32 * 4] = 0
    assert "around Y" in got.difference(want)


def test_a_worker_outlives_a_crash_and_a_hang():
    worker, setup = Worker(timeout=60), Setup("interp")
    try:
        assert worker.judge("import os; os._exit(3)", setup) == trial.Verdict(
            "crash", "the process ended with status 3"
        )
        assert worker.judge(PROGRAM, setup).kind == "agrees"
        worker.timeout = 0.2
        assert worker.judge("import time; time.sleep(600)", setup).kind == "hang"
    finally:
        worker.stop()


def test_the_long_mode_counts_its_runs_and_replays_a_saved_failure(tmp_path, capsys):
    assert campaign.main(["--count=3", "--target=interp", "--variations=0", "--workers=1", f"--out={tmp_path}"]) == 0
    assert "interp: 3 agrees" in capsys.readouterr().out
    broken, path = PROGRAM.replace("T.copy(X, s)", "pass"), tmp_path / "failure.py"
    path.write_text(reproducer(broken, Setup("interp"), judge(broken, Setup("interp"))))
    assert campaign.main([str(path)]) == 1
    assert "s is read before it is written" in capsys.readouterr().out
