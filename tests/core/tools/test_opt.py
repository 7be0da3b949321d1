"""`tilecore opt`, as people use it. tests/passes/test_on_text.py uses it on the passes."""

import subprocess
import sys

import pytest

from tilecore import ir
from tilecore.cli import main

PROGRAM = """
import tilecore.language as T
print("importing")

@T.prim_func
def halve(X: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(64):
            half = X[i] * 0.5
            X[i] = half
"""
PLUGIN = """
    from tilecore import ir

    @attrs.frozen
    class Widen:
        name = "widen"
        phase = tilecore.Phase.OPTIMIZE
        by: int = 32
        def __call__(self, kernel, ctx):
            return ir.visit.map_launches(kernel, lambda launch: attrs.evolve(launch, threads=launch.threads + self.by))

    @tilecore.hookimpl
    def tilecore_passes(target):
        return [Widen()]
"""


def opt(*arguments, text=None):
    command = [sys.executable, "-m", "tilecore", "opt", *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_text_flows_from_a_program_through_passes_to_source(site, tmp_path):
    site.install("widening", PLUGIN)
    (tmp_path / "program.py").write_text(PROGRAM)
    traced = opt(f"{tmp_path}/program.py:halve", "--locations")
    assert f"half: float32 = X[i] * 0.5  @ '{tmp_path}/program.py':9" in traced
    passes = "forward-names,widen, widen(by=64),widening:Widen(by=128)"
    edited = opt("-", "--target", "cuda:sm_80", "--passes", passes, text=traced)
    assert "X[i] = X[i] * 0.5" in edited and ir.parse(edited).launches[0].threads == 256
    lowered = opt("-", "--until", "lower-parallel", text=edited)
    assert "parallel(" not in lowered
    assert "__launch_bounds__(256" in opt("-", "--compile", text=lowered)


KERNEL = "tilecore ir 1\ntile kernel k():\n    launch k(grid=(), threads=32) as blocks (), thread t:\n        sync()\n"


@pytest.mark.parametrize(
    ("contents", "arguments", "message"),
    [
        (KERNEL, ["--passes", "simplfy"], "Did you mean 'simplify'"),
        (KERNEL, ["--passes", "simplify(depth=2)"], "cannot be given those options"),
        (KERNEL, ["--passes", "simplify(open('x'))"], "name=literal"),
        (KERNEL, ["--passes", "simplify("], "takes a list"),
        (KERNEL, ["--passes", "nowhere:Pass"], "cannot import nowhere"),
        (KERNEL, ["--set", "tl.enable_fast_math"], "KEY=JSON"),
        (KERNEL.replace("sync", "sink"), [], "k.tir:4:9: unknown statement 'sink'"),
        (KERNEL.encode("utf-16"), [], "not UTF-8"),
        ("", [], "k.tir:1:1: the text must begin"),
        (None, [], "No such file"),
    ],
)
def test_a_mistake_gets_one_plain_error(contents, arguments, message, tmp_path, capsys):
    if contents is not None:
        (tmp_path / "k.tir").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    assert main(["opt", str(tmp_path / "k.tir"), "--target", "cpu", *arguments]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
