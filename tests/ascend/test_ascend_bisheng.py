"""The toolchain, against a stand-in for CANN. Nothing here shows what the real one does."""

import json
import os
import subprocess
import sys

import pytest
from ascend_kit import DEVICE, JULY, Toolkit
from machines import programs

import tilecore
import tilecore.language as T
from tilecore_ascend.toolchains import bisheng

AUGUST = "2026-08-30T09:00:00+08:00"
ADD = programs.add(T, 64, "float32", 64, 32)


def test_discovery_tries_bisheng_home_then_path_then_the_toolkit(toolkit, tmp_path, monkeypatch):
    home, on_path = (Toolkit(tmp_path / name).root for name in ("home", "path"))
    monkeypatch.setenv("BISHENG_HOME", str(home))
    monkeypatch.setenv("PATH", str(on_path / "bin"))
    for root, variable in ((home, "BISHENG_HOME"), (on_path, "PATH"), (toolkit.root, "ASCEND_HOME_PATH")):
        assert bisheng.Bisheng().find() == str(root / "bin/bisheng")
        monkeypatch.setenv(variable, "" if root is home else str(tmp_path))
    with pytest.raises(tilecore.TileError, match=r"cannot find bisheng.*ascend-sim:a2"):
        bisheng.Bisheng().find()


def test_the_command_builds_a_shared_library_and_the_version_is_asked_once(toolkit):
    kernels = [tilecore.compile(programs.add(T, n, "float32", 64, 32), target=DEVICE) for n in (64, 65)]
    query, command, _ = toolkit.calls
    wanted = {"-xcce", "--cce-aicore-arch=dav-c220", "--shared", f"-I{toolkit.root}/include", "-lruntime"}
    assert query == "--version" and wanted | set(kernels[0].report.flags) <= set(command.split())
    assert kernels[0].binary.decode() == JULY


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("echo 'kernel.cpp:3: error: no such pipe' >&2; exit 1", r"status 1:\nkernel.cpp:3: error: no such pipe"),
        ("true", "wrote no library"),
        ("sleep 60", "did not finish"),
    ],
)
def test_a_failed_build_is_passed_on(toolkit, monkeypatch, script, complaint):
    bisheng.Bisheng().identity()
    toolkit.script(build=script)
    monkeypatch.setenv("TILECORE_TOOL_TIMEOUT", "0.5" if "sleep" in script else "")
    with pytest.raises(tilecore.TileError, match=complaint):
        tilecore.compile(ADD, target=DEVICE)


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("echo no licence >&2; exit 3", r"status 3:\nno licence"),
        ("true", "but gave ''"),
        ("echo gcc 12", "but gave 'gcc 12'"),
        ("sleep 60", "did not finish"),
    ],
)
def test_a_bad_version_query_is_an_error_and_is_tried_again(toolkit, monkeypatch, script, complaint):
    toolkit.script(version=script)
    monkeypatch.setenv("TILECORE_TOOL_TIMEOUT", "0.5" if "sleep" in script else "")
    with pytest.raises(tilecore.TileError, match=f"bisheng --version.*{complaint}"):
        tilecore.compile(ADD, target=DEVICE)
    toolkit.script(version="echo clang version 15")
    monkeypatch.delenv("TILECORE_TOOL_TIMEOUT")
    assert tilecore.compile(ADD, target=DEVICE).binary.decode() == JULY


def test_the_cache_follows_the_build_time_and_the_headers_but_not_the_folder(toolkit, tmp_path):
    newer, moved, patched = Toolkit(tmp_path / "new", AUGUST), Toolkit(tmp_path / "moved"), Toolkit(tmp_path / "patch")
    patched.header.write_text("// changed")

    def compile_afresh(each):
        env = os.environ | {"BISHENG_HOME": str(each.root), "ASCEND_HOME_PATH": str(each.root)}
        env["PYTHONPATH"] = os.pathsep.join(sys.path)
        return json.loads(subprocess.check_output([sys.executable, __file__], env=env, timeout=120))

    results = list(map(compile_afresh, (toolkit, newer, toolkit, moved, patched)))
    assert results == [[False, JULY], [False, AUGUST], [True, JULY], [True, JULY], [False, JULY]]


def test_compile_flags_reach_bisheng_in_its_own_spelling(toolkit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "first.h").touch()
    flags = "-O3 --define-macro N=4 -DM -U X -I a,b -Ic --pre-include first.h --std=c++20 -Xcompiler -Wall,-g"
    own = ["-mllvm", "-cce-aicore-addr-transform", "--cce-auto-sync=off"]
    configs = {"tl.device_compile_flags": ["-DFIRST"]}
    kernel = tilecore.compile(ADD, target=DEVICE, pass_configs=configs, compile_flags=[flags, *own])
    paths = f"-I{tmp_path}/a -I{tmp_path}/b -I{tmp_path}/c -include{tmp_path}/first.h"
    wanted = f"-DFIRST -O3 -DN=4 -DM -UX {paths} -std=c++20 -Wall -g {' '.join(own)}"
    assert f"--shared {wanted} " in toolkit.calls[-1] and " ".join(kernel.report.flags).endswith(wanted)
    with pytest.raises(tilecore.TileError, match="-mllvm needs a value"):
        tilecore.compile(ADD, target=DEVICE, compile_flags="-mllvm")


def test_what_bisheng_has_no_use_for_is_named_even_on_a_cache_hit(toolkit, tmp_path):
    (tmp_path / "lib.bc").touch()
    options = {"compile_flags": "--use_fast_math -Xptxas -O1 -DKEPT -arch=sm_90", "link_libraries": tmp_path / "lib.bc"}
    for is_hit in (False, True):
        with pytest.warns(UserWarning, match="no use for `--use_fast_math -Xptxas -O1 -arch sm_90 .*lib.bc`"):
            report = tilecore.compile(ADD, target=DEVICE, **options).report
        assert (report.cache_hit, report.flags[-2:]) == (is_hit, ("--shared", "-DKEPT"))


if __name__ == "__main__":
    built = tilecore.compile(ADD, target=DEVICE)
    print(json.dumps([built.report.cache_hit, built.binary.decode()]))
