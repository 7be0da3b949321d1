"""The programs of the GPU benchmark's larger suites, at small sizes on the CPU, against the benchmark's references."""

import dataclasses
import importlib
import pathlib
from functools import partial

import pytest

import tilecore

FOLDER = pathlib.Path(__file__).parents[2] / "benchmarks"
torch = pytest.importorskip("torch")

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(FOLDER)
    suites, on_the_host = importlib.import_module("suites"), importlib.import_module("host.rows")


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    torch.manual_seed(0)


def small(name):
    row = dataclasses.replace(suites.ROWS[name], shape=suites.ROWS[name].small)
    return row, suites.workloads(name).of(row)


NAMES = [
    *suites.SUITES["everyday"],
    *suites.SUITES["model"],
    *(name for name in suites.SUITES["rows"] if "128" in name),
]


@pytest.mark.parametrize("name", NAMES)
def test_the_program_matches_its_reference(name):
    row, work = small(name)
    kernel = tilecore.compile(row.program("tilecore", row.configs[0]), target="cpu")
    launch = partial(kernel, *work.tensors)
    assert work.check(launch) is None
    assert work.check(launch) is None, "a check must undo what the launch before it updated"
    assert "WRONG" in work.check(lambda: None)


def test_no_two_rows_have_one_name():
    assert len(suites.ROWS) == sum(len(rows) for rows in suites.SUITES.values())


@pytest.mark.parametrize("name", [name for name in on_the_host.ROWS if "gemv" in name and "4096" not in name])
def test_a_gemv_of_the_cpus_benchmark_is_right_and_gathers_nothing(name):
    program, inputs, formula = on_the_host.ROWS[name]()
    kernel = tilecore.compile(program, -1, "cpu")
    torch.testing.assert_close(kernel(*inputs).float(), formula(), rtol=1e-3, atol=1e-3)
    assert "gather" not in kernel.get_kernel_source()
