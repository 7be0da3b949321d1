"""Derived gradients beside torch's, for many kinds of forward kernel.

With `--target`, every kernel runs on the targets named. Without it, the slower ones run only on the interpreter and
on a GPU.
"""

import importlib
import runpy

import pytest

pytest.importorskip("torch")
import torch
from autodiff_kit import CASES, ROOT, check

for module in ("attention_cases", "language_cases", "shipped_cases"):
    importlib.import_module(module)

COMPILED = """
    attention split_k_matmul int4_matmul block_scaled_matmul softmax cross_entropy rms_norm top_k
    add_rms_norm_in_place two_pass_norm recurrence_in_a_variable welford_by_thread gemv_by_warps tree_in_shared_memory
    loops_of_loaded_length embedding_and_scatter three_launches state_in_a_tensor rotary_pairs pooling_and_extremes
"""


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        chosen, pairs = metafunc.config.getoption("--target"), []
        for name in CASES:
            usual = ["cpu", "cuda-sim:sm_90a", "cuda"] if name in COMPILED.split() else ["interp", "cuda"]
            marks = {place: [pytest.mark.gpu] if place.partition(":")[0] == "cuda" else [] for place in chosen or usual}
            pairs += [pytest.param(name, place, marks=own) for place, own in marks.items()]
        metafunc.parametrize(("name", "place"), pairs)


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than these small tensors take."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def test_gradients_match_torch(name, place):
    check(CASES[name], place)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_transformer_learns_as_it_does_with_torch(device):
    example = runpy.run_path(str(ROOT / "examples/train_transformer.py"))
    if example["DEVICE"] != device:
        pytest.skip("the example trains on a GPU if there is one")
    losses = example["main"]() if device == "cuda" else example["main"](steps=25, batch=2, length=80)
    assert losses[-1] < losses[0] / 2
