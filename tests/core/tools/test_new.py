"""`tilecore new`: the projects that it writes install, and their own tests pass and can fail."""

import ast
import importlib
import os
import subprocess
import sys

import pytest

from tilecore.cli import main
from tilecore.skeletons import LONGEST_NAME

OFFLINE = ["--quiet", "--no-index", "--no-build-isolation", "--no-deps", "--no-cache-dir", "--no-compile"]


def python(*arguments, status=0, **options):
    done = subprocess.run([sys.executable, "-B", "-m", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_both_projects_install_and_their_tests_pass_until_they_are_broken(tmp_path, monkeypatch):
    assert "cd FoldScales" in python("tilecore", "new", "pass", "FoldScales")
    assert main(["new", "backend", "my_chip"]) == 0
    python("pip", "install", *OFFLINE, "--target", "site", "./FoldScales", "./my_chip")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert "18 passed" in python("pytest", "FoldScales/tests", "my_chip/tests")
    for module, right, wrong in (("fold_scales", "build.add", "build.sub"), ("my_chip", "0 <= index", "0 < index")):
        file = tmp_path / "site" / f"tilecore_{module}.py"
        file.write_text(file.read_text().replace(right, wrong))
    assert "3 failed" in python("pytest", "FoldScales/tests", "my_chip/tests", "-k", "fold or gather", status=1)


@pytest.mark.parametrize("kind", ["pass", "backend"])
def test_a_project_is_ruff_clean_and_imports_only_public_names(kind, tmp_path):
    pytest.importorskip("ruff")
    for name in ("class", "z" * LONGEST_NAME):
        assert main(["new", kind, name]) == 0
        python("ruff", "check", "--select", "E,F,W,I,B,UP,SIM,C4,RUF,PIE,RET", cwd=name)
        python("ruff", "format", "--check", cwd=name)
    for node in (node for file in tmp_path.glob("class/**/*.py") for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.ImportFrom):
            module = importlib.import_module(node.module)
            for alias in node.names:
                assert alias.name in module.__all__ or importlib.import_module(f"{node.module}.{alias.name}").__all__


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("fold_scales", "fold-scales"),
        ("tilecore-CSE2", "cse2"),
        ("None", "none"),
        ("numpy", "numpy"),
        ("to-3d", "to-3d"),
    ],
)
def test_a_name_is_normalised(typed, name, tmp_path):
    assert main(["new", "pass", typed]) == 0
    source = (tmp_path / typed / f"tilecore_{name.replace('-', '_')}.py").read_text()
    exec(source, module := {"__name__": __name__})
    assert [one.name for one in module["tilecore_passes"](None)] == [name]


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        *(
            (typed, "cannot be a name")
            for typed in ("", "2x", "a/b", "..", "a b", "a--b", "a\n", "é", "\u212a", "z" * 41)
        ),
        ("tilecore-2x", "cannot be a name"),
        ("Simplify", "a pass of the target"),
        ("convert_branches", "a pass of the target 'cuda"),
        ("CPU", "a target"),
        ("auto", "tilecore itself"),
        ("passes", "the plugin 'passes'"),
        ("native", "the module tilecore_native"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(typed, reason, tmp_path, capsys):
    assert main(["new", "backend", typed]) == 1
    assert reason in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_what_exists_is_left_alone(tmp_path, capsys):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    for name in ("folder", "file", "link"):
        assert main(["new", "pass", name]) == 1 and "already exists" in capsys.readouterr().err
    assert len(list(tmp_path.rglob("*"))) == 3 and (tmp_path / "file").read_text() == "mine"
