"""What every test gets: a private cache, the verifier, the `gpu` marker, and targets to run on."""

import functools
import gc
import os
import pathlib
import re
import tempfile

import pytest
from ascend.fetch_headers import FOLDER as PTO_HEADERS
from machines import Machine

from tilecore.plugins import registry

HOST_TARGETS = ["interp", "cpu", "cuda-sim:sm_90a", "cuda-sim:sm_80"]


@functools.cache
def has_gpu():
    return "cuda" in registry().targets and registry().targets["cuda"].is_usable()


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run what tests/thorough.txt lists")
    parser.addoption("--target", action="append", help="what the `target` fixture yields; repeat it for several")


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="tilecore-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ["TILECORE_CACHE_DIR"] = cache.name
    os.environ.setdefault("TILECORE_VERIFY", "1")
    for name in ("TILECORE_TARGET", "TILECORE_CACHE_SIZE"):
        os.environ.pop(name, None)
    # At Python 3.11's own threshold, the collector takes a tenth of the tests' time.
    gc.set_threshold(20_000, 10, 10)


def pytest_generate_tests(metafunc):
    own = (name for mark in metafunc.definition.iter_markers("parametrize") for name in parametrized(mark))
    if "target" in metafunc.fixturenames and "target" not in own:
        targets = metafunc.config.getoption("--target") or ([*HOST_TARGETS, "cuda"] if has_gpu() else HOST_TARGETS)
        marks = {target: [pytest.mark.gpu] if target.partition(":")[0] == "cuda" else [] for target in targets}
        metafunc.parametrize("target", [pytest.param(target, marks=marks[target]) for target in targets])


def pytest_collection_modifyitems(config, items):
    """Naming targets asks for every test on them."""
    if config.getoption("--thorough") or config.getoption("--target"):
        return
    lines = pathlib.Path(__file__).with_name("thorough.txt").read_text("utf-8").splitlines()
    patterns = [re.escape(line).replace(r"\*", ".*") for line in lines if line and not line.startswith("#")]
    listed = re.compile("|".join(patterns))
    for item in items:
        if listed.search(item.nodeid) and not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="runs with --thorough"))


def parametrized(mark):
    names = mark.args[0]
    return names.replace(",", " ").split() if isinstance(names, str) else names


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def machine(target):
    return Machine(target)


@pytest.fixture(params=["cuda-sim:sm_90a", pytest.param("cuda:sm_90a", marks=pytest.mark.gpu)])
def hopper(request):
    return Machine(request.param)


@pytest.fixture
def pto(monkeypatch):
    """Huawei's headers: those that PTO_INCLUDE_DIR names, or else the pinned ones."""
    if not os.environ.get("PTO_INCLUDE_DIR"):
        if not PTO_HEADERS.is_dir():
            pytest.skip("needs the PTO headers, which tests/ascend/fetch_headers.py downloads")
        monkeypatch.setenv("PTO_INCLUDE_DIR", str(PTO_HEADERS))
