"""The quick, seeded run, and tests that the comparison can fail."""

import random
import re

import attrs
import pytest

from tilecore import ir

from . import campaign, trial
from .generator import generate
from .respell import RULES, respell, respelled
from .shrink import shrink, shrink_case
from .trial import Setup, judge, reproducer, varied
from .worker import Worker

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


def require_agreement(source, setup):
    verdict = judge(source, setup)
    needs_hopper = "T.alloc_barrier" in source and setup.target not in ("cuda", "cuda-sim:sm_90a")
    if verdict.failed or (verdict.kind == "unsupported" and not needs_hopper):
        source, setup = shrink_case(source, setup, lambda *case: judge(*case).cause == verdict.cause)
        pytest.fail(reproducer(source, setup, judge(source, setup)), pytrace=False)


@pytest.mark.parametrize("switching", [False, True])
def test_random_programs_agree_with_the_oracle(target, switching):
    for number in range(10):
        chooser = random.Random(f"{target} {switching} {number}")
        require_agreement(generate(chooser), varied(chooser, target) if switching else Setup(target))


def test_a_random_program_beyond_tilelang_agrees_with_the_oracle(target):
    require_agreement(generate(random.Random(f"{target} 0"), "beyond"), Setup(target))


LAST_OF_MANY = """\
import tilecore.language as T
VALUES = {"n": 2**31 - 1}
RANGES = {"X": (1, 4)}
n = T.dynamic("n")
@T.prim_func
def main(X: T.StridedTensor((n,), (0,), "int8"), Y: T.Tensor((8,), "int8")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(8):
            Y[i] = X[n - 8 + i]
"""


def test_an_index_may_be_in_range_though_a_part_of_its_sum_is_not(target):
    require_agreement(LAST_OF_MANY, Setup(target))


def test_a_respelled_program_has_the_same_meaning():
    used = set()
    for seed in range(20):
        chooser = random.Random(seed)
        plain = generate(chooser)
        other, respellings = respell(plain, chooser)
        assert other == respelled(plain, respellings) != plain
        assert trial.reference(other).differences(trial.reference(plain)) == [], respellings
        used |= {respelling.rule for respelling in respellings}
    assert used == set(RULES)


def test_respelled_programs_have_the_same_canonical_form():
    choosers = map(random.Random, range(40))
    sources = ((chooser, generate(chooser)) for chooser in choosers)
    cases = ((source, trial.in_another_spelling(chooser, source)) for chooser, source in sources)
    assert not [verdict for case in cases if (verdict := judge(*case)).failed]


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


@pytest.mark.parametrize("element", [-1, 8, 9, 38])
def test_a_write_beside_a_tensor_or_between_its_rows_is_found(element):
    source = PROGRAM.replace('Y: T.Tensor((32,), "float32")', 'Y: T.StridedTensor((4, 8), (10, 1), "float32")')
    got = trial.run(source, Setup("interp"))
    assert got.differences(trial.reference(source)) == []
    got.memories["Y"][got.tensors["Y"].offset + 4 * element] = 0
    assert "around Y" in got.differences(trial.reference(source))[0]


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
    counts = capsys.readouterr().out.partition("0 failed. Runs:")[2]
    assert "agrees" in counts and sum(map(int, re.findall(r"\d+", counts))) == 3
    broken, path = PROGRAM.replace("T.copy(X, s)", "pass"), tmp_path / "failure.py"
    path.write_text(reproducer(broken, Setup("interp"), judge(broken, Setup("interp"))))
    assert campaign.main([str(path)]) == 1
    assert "s is read before it is written" in capsys.readouterr().out
