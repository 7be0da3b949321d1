import os
import re
import subprocess
import sys

import pytest
import toy

import tilecore
from tilecore import probing
from tilecore.cli import main

TROUBLED = """
    import os, time
    KINDS = "crashes", "hangs", "raises"

    class Crashing(toy.Echo):
        def build(self, source, ctx):
            os.kill(os.getpid(), 9)

    @tilecore.hookimpl
    def tilecore_targets():
        return [tilecore.TargetKind(name, ()) for name in KINDS]

    @tilecore.hookimpl
    def tilecore_generator(target):
        return toy.generate if target.kind in KINDS else None

    @tilecore.hookimpl
    def tilecore_toolchains(target):
        return [Crashing() if target.kind == "crashes" else toy.Echo()] if target.kind in KINDS else []

    @tilecore.hookimpl
    def tilecore_runtime(target):
        return {"hangs": lambda artifact: time.sleep(1000), "raises": lambda artifact: 1 / 0}.get(target.kind)
"""


def doctor(capsys, monkeypatch, targets, status=0):
    """What it prints. Each trial takes a process, so only some targets get one."""
    real = probing.findings
    monkeypatch.setattr(probing, "findings", lambda name="": real(name) if name else real() | {"targets": targets})
    assert main(["doctor"]) == status
    return " ".join(capsys.readouterr().out.split())


def test_doctor_tries_to_compile_and_to_run(site, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("BISHENG_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "plaything" not in probing.findings()["targets"]
    words = doctor(capsys, monkeypatch, ["ascend", "cpu", "cuda"])
    assert "toy toy-dist 1.0" in words and "Default target: cpu" in words
    assert "cpu compiles: yes runs: yes toolchain llvm: llvm" in words
    assert "cuda:sm_90a compiles: yes runs: no: no NVIDIA" in words
    assert re.search(r"ascend:a2 compiles: no: .* runs: no: .* toolchain bisheng: unavailable: cannot find", words)


def test_doctor_explains_what_is_broken(site, capsys, monkeypatch):
    site.install("old", "TILECORE_API = 0")
    monkeypatch.setenv("TOY_VERSION", "broken")
    words = doctor(capsys, monkeypatch, ["toy"], status=1)
    assert "disabled: it was written for plugin API 0" in words
    assert "toy compiles: no: the toy toolchain does not answer runs: no" in words


def test_doctor_outlives_a_backend(site, capsys, monkeypatch):
    site.install("troubled", TROUBLED)
    monkeypatch.setenv("TILECORE_TOOL_TIMEOUT", "6")
    words = doctor(capsys, monkeypatch, ["hangs", "crashes", "raises"])
    assert "crashes compiles: no: the process ended (Killed) runs: no" in words
    assert "hangs compiles: yes runs: no: it gave no answer in 6 s" in words
    assert "raises compiles: yes runs: no: ZeroDivisionError" in words


def test_doctor_names_a_plugin_that_ends_the_process(site, capsys):
    site.install("fatal", "import os; os._exit(0)")
    assert main(["doctor"]) == 1
    assert "importing plugin 'fatal' of fatal-dist 1.0 failed: the process ended" in capsys.readouterr().err


def test_passes_lists_the_pipeline_in_order_and_then_the_rest(site, capsys):
    assert main(["passes", "toy"]) == 0
    default, others, options = capsys.readouterr().out.strip().split("\n\n")
    assert [line.split()[0] for line in default.splitlines()[1:]] == ["b", "a", "c", "late"]
    assert "late  finish    toy-dist  Leave a note." in default and "spare" in others and "toy.level" in options


def test_a_mistake_is_one_line_and_a_failing_status(capsys):
    assert main(["passes", "cdua"]) == main(["run", "absent.py"]) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert "Did you mean 'cuda'" in first and "no script absent.py" in second
    with pytest.raises(SystemExit, match="2"):
        main(["cache"])


def test_cache_info_and_clear(site, capsys, tmp_path):
    for value in (1, 2):
        tilecore.compile(toy.fill(value), target="toy")
    (tmp_path / "cache" / "mine.txt").touch()
    counts = []
    for action in ("info", "clear", "info"):
        assert main(["cache", action]) == 0
        counts.append(capsys.readouterr().out.splitlines()[1].split())
    assert counts == [["kernels", "2"], ["kernels", "0"], ["kernels", "0"]]
    assert (tmp_path / "cache" / "mine.txt").exists()


def test_run_gives_a_tilelang_script_its_arguments_and_forces_the_target(tmp_path):
    (tmp_path / "neighbour.py").write_text("SIZE = 4")
    (tmp_path / "script.py").write_text("""
import sys, neighbour, tilelang, tilelang.language as T

@T.prim_func
def ones(Out: T.Tensor((neighbour.SIZE,), "int32")):
    with T.Kernel(1):
        T.fill(Out, 1)

if __name__ == "__main__":
    print(tilelang.compile(ones, out_idx=0, target="cuda")().tolist(), sys.argv[1:])
    sys.exit(3)
""")
    command = [sys.executable, "-m", "tilecore", "run", "--target", "interp", tmp_path / "script.py", "--target", "x"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=os.sep)
    assert (done.returncode, done.stdout) == (3, "[1, 1, 1, 1] ['--target', 'x']\n"), done.stderr
