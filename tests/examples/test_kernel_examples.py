"""The kernels in examples/kernels, at small sizes, on every target."""

import importlib
import pathlib

import pytest

FOLDER = pathlib.Path(__file__).parents[2] / "examples" / "kernels"


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py") if path.stem != "checking"))
def test_the_example_matches_its_reference(name, target, monkeypatch):
    pytest.importorskip("torch").manual_seed(0)
    monkeypatch.syspath_prepend(FOLDER)
    importlib.import_module(name).main(target)
