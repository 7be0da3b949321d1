"""A cache that ships: it hits after things move, names the program where it now is, and keeps to its folder."""

import os
import runpy
import shutil
import subprocess
import sys
import warnings

import attrs
import numpy as np
import pytest

import tilecore
from tilecore import bundle
from tilecore.errors import ArgumentError, CheckError

pytestmark = pytest.mark.usefixtures("site")

PROGRAM = """import tilecore.language as T
@T.prim_func
def checked(X: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=64):
        T.device_assert(X[0] > 0, "positive")
        T.fill(X, 3)
@T.prim_func
def uninitialised(X: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=64):
        tile = T.alloc_shared((64,), "float32")
        T.copy(tile, X)
@T.prim_func
def linked(X: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=1):
        X[0] = T.call_extern("float32", "bump", X[0])
@T.prim_func
def racy(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
    with T.Kernel(1, threads=64):
        t = T.get_thread_binding()
        for k in T.serial(X[t]):
            other = Y[63 - t]
            Y[t] = other + k
            T.atomic_add(X[t], other)
"""
BUMP = "define float @bump(float %x) {\n  %y = fadd float %x, 1.0\n  ret float %y\n}\n"


@pytest.fixture
def places(tmp_path):
    """The program's file in two folders."""
    paths = [tmp_path / folder / "app.py" for folder in ("built", "déployed (1)")]
    for path in paths:
        path.parent.mkdir()
        path.write_text(PROGRAM)
        path.with_name("bump.ll").write_text(BUMP)
    return paths


def compiled(path, name, target, **options):
    return tilecore.compile(runpy.run_path(str(path))[name], target=target, **options)


@pytest.mark.parametrize("target", ["cpu", "interp", "cuda-sim:sm_90a"])
def test_errors_from_a_hit_name_the_present_path(places, target):
    old, new = (compiled(path, "checked", target) for path in places)
    assert not old.report.cache_hit and new.report.cache_hit
    with pytest.raises(CheckError, match="positive") as failure:
        new(np.zeros(64, "float32"))
    assert str(failure.value.loc) == f"{places[1]}:5"
    with pytest.raises(ArgumentError) as failure:
        new(np.zeros(3, "float32"))
    assert str(failure.value.loc) == f"{places[1]}:3"


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a", "cuda-sim:sm_90a"])
@pytest.mark.parametrize(("name", "sanitize"), [("checked", 0), ("uninitialised", 1)])
def test_what_comes_from_the_cache_is_what_a_compile_there_gives(places, target, name, sanitize):
    options = {"pass_configs": {"tilecore.sanitize": sanitize}}
    _, moved = (compiled(path, name, target, **options) for path in places)
    assert moved.report.cache_hit == (target == "cpu" or not sanitize)
    tilecore.cache.clear()
    kernels = moved, compiled(places[1], name, target, **options)
    # Without the binaries, in whose comments NVRTC 12.6 counts the calls that the process has compiled.
    headers = {bundle.pack(attrs.evolve(each.artifact, binary=tilecore.Binary(b"")), each.report) for each in kernels}
    assert len(headers) == 1 and os.fsencode(places[0].parent) not in moved.binary


def test_a_warning_from_a_hit_names_the_present_path(places):
    for path in places:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            kernel = compiled(path, "racy", "cuda-sim:sm_90a")
        assert caught[0].filename == str(path) and f"{path}:22" in str(caught[0].message)
    assert kernel.report.cache_hit


def test_a_library_moves_with_its_program(places):
    _, moved = (compiled(path, "linked", "cpu", link_libraries=path.with_name("bump.ll")) for path in places)
    assert moved.report.cache_hit and moved.report.link_libraries == (str(places[1].with_name("bump.ll")),)


def test_shifted_lines_miss(places):
    places[1].write_text("\n" + PROGRAM)
    assert not any(compiled(path, "checked", "cpu").report.cache_hit for path in places)


def test_a_moved_read_only_cache_hits_with_no_toolchain_loaded_and_nothing_else_is_written(places, tmp_path):
    main = """
import sys, tilecore
hits = [tilecore.compile(checked, target=target).report.cache_hit for target in ("cpu", "cuda:sm_90a")]
heavy = "llvmlite.binding", "tilecore_cuda.isa", "tilecore.analysis"
print(*hits, any(map(sys.modules.get, heavy)), "nvrtc" in open("/proc/self/maps").read())
"""
    (home := tmp_path / "home").mkdir()
    caches = [path.with_name("cache") for path in places]

    def run(path, cache):
        path.write_text(PROGRAM + main)
        elsewhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), str(home))
        environment = os.environ | elsewhere | {"TILECORE_CACHE_DIR": str(cache)}
        return subprocess.check_output([sys.executable, path], env=environment, cwd=home, text=True).split()

    assert run(places[0], caches[0]) == ["False", "False", "True", "True"]
    shutil.move(*caches)
    modes = {path: 0o555 if path.is_dir() else 0o444 for path in caches[1].rglob("*")}
    for path, mode in modes.items():
        path.chmod(mode)
    assert run(places[1], caches[1]) == ["True", "True", "False", "False"]
    assert {path: path.stat().st_mode & 0o777 for path in caches[1].rglob("*")} == modes
    assert not list(home.iterdir())
