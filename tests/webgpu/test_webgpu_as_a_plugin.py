"""The backend passes the conformance suite and a share of the random programs, with only what any plugin may use."""

import ast
import importlib
import pathlib
import random

import pytest
from fuzz.generator import generate
from fuzz.trial import build, judge, reproducer, varied

from tilecore.testing import CASES, check_case

ROOT = pathlib.Path(__file__).parents[2]
PUBLIC = ("backend", "context", "device", "errors", "hooks", "ir", "analysis", "forking")


@pytest.mark.parametrize("name", CASES)
def test_conformance(webgpu, name):
    assert check_case(name, "webgpu")


@pytest.mark.parametrize("number", range(8))
def test_a_random_program_agrees_with_the_oracle(webgpu, number):
    chooser = random.Random(f"webgpu {number}")
    source, setup = generate(chooser, "beyond" if number == 7 else "full"), varied(chooser, "webgpu")
    build(source, setup)  # an adapter that lacks a feature says so here
    verdict = judge(source, setup)
    assert verdict.kind == "agrees", reproducer(source, setup, verdict)


def test_only_public_names_are_imported():
    private = []
    for path in (ROOT / "plugins/webgpu/tilecore_webgpu").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                private += [alias.name for alias in node.names if alias.name.startswith("tilecore")]
            elif (
                isinstance(node, ast.ImportFrom) and node.module.startswith("tilecore") and "webgpu" not in node.module
            ):
                private += [f"{node.module}.{x.name}" for x in node.names if not is_public(node.module, x.name)]
    assert private == []


def is_public(module, name):
    parts = f"{module}.{name}".split(".")
    if any(part.startswith("_") for part in parts) or (parts[0] == "tilecore" and parts[1] not in PUBLIC):
        return False
    found = importlib.import_module(module)
    return name in found.__all__ or (hasattr(found, "__path__") and importlib.import_module(f"{module}.{name}"))


def test_nothing_else_names_it():
    folders = [ROOT / "tilecore", *(path for path in (ROOT / "plugins").iterdir() if path.name != "webgpu")]
    texts = {path: path.read_text().lower() for folder in folders for path in folder.rglob("*.py")}
    assert [path for path, text in texts.items() if any(word in text for word in ("webgpu", "wgpu", "wgsl"))] == []
