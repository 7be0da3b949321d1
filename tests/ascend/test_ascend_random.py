"""Random programs against the interpreter and the device headers. ASCEND_PROGRAMS says how many."""

import os
import random

import pytest
from ascend_kit import SIMULATION, check_headers, simulates_bfloat16
from fuzz.generator import generate
from fuzz.trial import Setup, judge, load, reproducer

COUNT = int(os.environ.get("ASCEND_PROGRAMS", 10))


@pytest.mark.timeout(60 * COUNT)
def test_random_programs_agree_and_few_are_refused(pto):
    setup, refusals = Setup(SIMULATION), []
    for seed in range(COUNT):
        source = generate(random.Random(seed), "ascend")
        simulated = source if simulates_bfloat16() else source.replace("bfloat16", "float16")
        verdict = judge(simulated, setup)
        assert not verdict.failed, reproducer(simulated, setup, verdict)
        if verdict.kind == "unsupported":
            refusals.append(f"seed {seed}: {verdict.detail}")
        else:
            check_headers(load(source)["main"])
    print(f"{COUNT - len(refusals)} of {COUNT} programs agree, and the others are refused", *refusals, sep="\n")
    assert len(refusals) <= COUNT // 10
