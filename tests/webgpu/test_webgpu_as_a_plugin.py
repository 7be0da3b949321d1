"""The backend passes the conformance suite and a share of the random programs, with only what any plugin may use."""

import ast
import importlib
import pathlib
import random
import subprocess
import sys

import pytest
from fuzz.generator import generate
from fuzz.trial import build, judge, reproducer, varied

from tilecore.dependencies import imports_of
from tilecore.testing import CASES, check_case

ROOT = pathlib.Path(__file__).parents[2]
PUBLIC = ("backend", "context", "device", "errors", "hooks", "ir", "analysis", "forking")


@pytest.mark.parametrize("name", CASES)
def test_conformance(webgpu, name):
    assert check_case(name, "webgpu")


@pytest.mark.parametrize("number", range(8))
def test_a_random_program_agrees_with_the_oracle(webgpu, number):
    chooser = random.Random(f"webgpu {number}")
    sources = iter(lambda: generate(chooser, "beyond" if number == 7 else "full"), None)
    source, setup = next(text for text in sources if "MAY_BE_REFUSED" not in text), varied(chooser, "webgpu")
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


def test_a_cache_key_need_not_guess_what_it_imports():
    """An import by a computed name would have every compile, for any target, search for each string of that file."""
    for path in (ROOT / "plugins/webgpu/tilecore_webgpu").rglob("*.py"):
        assert imports_of(source := path.read_text()) == imports_of(source, guessing=False), path


def test_nothing_else_names_it():
    folders = [ROOT / "tilecore", *(path for path in (ROOT / "plugins").iterdir() if path.name != "webgpu")]
    texts = {path: path.read_text().lower() for folder in folders for path in folder.rglob("*.py")}
    assert [path for path, text in texts.items() if any(word in text for word in ("webgpu", "wgpu", "wgsl"))] == []


WITHOUT_POSIX = """
import os, sys, types
import numpy as np, subprocess, wgpu.backends.wgpu_native

locked = []
sys.modules.update(fcntl=None, resource=None, pwd=None)
sys.modules["msvcrt"] = types.SimpleNamespace(LK_LOCK=1, locking=lambda *given: locked.append(given))
for name in "fork register_at_fork geteuid getuid lockf killpg uname sched_getaffinity O_NONBLOCK".split():
    delattr(os, name)

import tilecore, tilecore.language as T


@T.prim_func
def main(X: T.Tensor((8,), "int32"), Y: T.Tensor((8,), "int32")):
    with T.Kernel(1, threads=32):
        Y[:] = X[:] * 3


kernels = [tilecore.compile(main, 1, "webgpu") for _ in range(2)]
print(kernels[1](np.arange(8, dtype="int32")).sum(), kernels[1].report.cache_hit, len(locked))
"""


def test_a_kernel_is_compiled_cached_and_run_without_posix(webgpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(tmp_path / "cache"))
    (script := tmp_path / "program.py").write_text(WITHOUT_POSIX)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["84", "True", "1"], done.stderr
