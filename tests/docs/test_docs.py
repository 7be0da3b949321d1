"""The manual is run. docs/contributing.md says how its code blocks are marked."""

import os
import pathlib
import re
import shlex
import subprocess
import sys
from typing import NamedTuple

import pytest

import tilecore
import tilecore.language as T
from tilecore import hooks
from tilecore.options import TOOLCHAIN, declared_options
from tilecore.plugins import intrinsics

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(
    r"^(?:<!-- (needs|file|from|printed)(?:: (\S+))? -->\n+)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL
)
SHELLS = ("sh", "bash", "shell", "console")


class Block(NamedTuple):
    mark: str
    argument: str
    language: str
    text: str


def blocks(page):
    return [Block(*found) for found in FENCE.findall(page.read_text())]


def commands(block):
    lines = block.text.replace("\\\n", " ").splitlines() if block.language in SHELLS else []
    if block.language == "console":
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    return [shlex.split(line, comments=True) for line in lines]


def run(arguments, folder, **env):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
    return done.stdout


def cases():
    for page in PAGES:
        yield pytest.param(page, False, id=page.name)
        if any(block[:2] == ("needs", "gpu") for block in blocks(page)):
            yield pytest.param(page, True, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "on_gpu"), list(cases()))
def test_the_code_of_a_page_runs(page, on_gpu, tmp_path):
    script, own_commands = [], []
    for block in blocks(page):
        if block.mark == "from":
            assert block.text in (ROOT / block.argument).read_text(), f"the excerpt of {block.argument} is stale"
        elif block.mark == "file":
            (tmp_path / block.argument).write_text(block.text)
        elif block.mark == "needs" and not (on_gpu and block.argument == "gpu"):
            compile(block.text if block.language == "python" else "", page.name, "exec")
        elif block.language == "python":
            script.append(block.text)
        else:
            own_commands += [c for c in commands(block) if c[:1] == ["tilecore"] or c[1:3] == ["-m", "tilecore"]]
    if not script and not own_commands:
        pytest.skip("the page has no code to run")
    (tmp_path / "page.py").write_text("\n".join(script))
    env = {"TILECORE_CACHE_DIR": str(tmp_path / "cache")} | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    output = run(["page.py"], tmp_path, **env)
    quoted = [line for block in blocks(page) if block.mark == "printed" for line in block.text.splitlines()]
    assert [line for line in quoted if line not in output] == []
    for command in own_commands:
        run(["-m", *command[command.index("tilecore") :]], tmp_path, **env)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_points_at_exists(page):
    prose = FENCE.sub("", page.read_text())
    links = [page.parent / link for link in re.findall(r"\]\((?!\w+:)([^)#]+)", prose)]
    used = [command for block in blocks(page) for command in commands(block)]
    paths = [re.match(r"(\./)?(benchmarks|examples|plugins|tests)/[\w./-]*", word) for line in used for word in line]
    assert [path for path in links + [ROOT / found[0] for found in paths if found] if not path.exists()] == []
    targets = {command[1] for command in used if command[:1] == ["make"] and command[1:]}
    assert targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_every_hook_is_documented_with_its_arguments():
    specified = {
        f"{name}({', '.join(hook.__code__.co_varnames)})"
        for name, hook in vars(hooks).items()
        if name.startswith("tilecore_")
    }
    page = (ROOT / "docs/hooks.md").read_text()
    assert set(re.findall(r"^\| `(tilecore_\w+\(.*?)`", page, re.MULTILINE)) == specified


def test_every_option_variable_and_public_name_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    source = "".join(file.read_text() for top in ("tilecore", "plugins") for file in (ROOT / top).rglob("*.py"))
    variables = set(re.findall(r'environ(?:\.get\(|\[)"(TILECORE_\w+)"', source))
    keys = {key for key in (*declared_options(), TOOLCHAIN.key) if key.startswith("tilecore.")}
    assert [name for name in sorted({*variables, *keys, *tilecore.__all__}) if name not in manual] == []


def test_the_language_reference_has_every_name_and_no_other():
    prose = FENCE.sub("", (ROOT / "docs/language.md").read_text())
    assert set(re.findall(r"\bT\.(\w+)", prose)) == {*T.__all__, *intrinsics()}
