import copy
import os
import pickle
import subprocess
import sys

import attrs
import numpy as np
import pytest

import tilecore
import tilecore.language as T
from tilecore.testing import programs

n = T.dynamic("n")


@T.prim_func
def affine(X: T.Tensor((n,), "float32"), scale: T.float32, Y: T.Tensor((n,), "float32")):
    with T.Kernel(T.ceildiv(n, 64), threads=32) as block:
        for i in T.Parallel(64):
            Y[block * 64 + i] = X[block * 64 + i] * scale + 1


def check_affine(kernel):
    x = np.arange(100, dtype="float32")
    if kernel.target.kind == "cuda":
        got = kernel(pytest.importorskip("torch").from_numpy(x).cuda(), 2.0).cpu().numpy()
    else:
        got = kernel(x, 2.0)
    np.testing.assert_array_equal(got, 2 * x + 1)


def test_an_exported_kernel_runs_with_no_toolchain_and_no_source(target, tmp_path):
    case = programs.pipelined_matmul()
    tilecore.compile(case.func, case.out_idx, target).export(tmp_path / "matmul.tile")
    np.savez(tmp_path / "inputs.npz", *case.calls[-1])
    code = """if True:
        import sys, numpy as np
        for name in ("tilecore_cuda.toolchains", "tilecore.language", "tilecore.compiler"):
            sys.modules[name] = None
        import tilecore
        kernel = tilecore.load("matmul.tile")
        a, b = np.load("inputs.npz").values()
        if kernel.target.kind == "cuda":
            import torch
            c = kernel(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()).cpu().numpy()
        else:
            c = kernel(a, b)
        np.testing.assert_array_equal(c, a.astype("float32") @ b.astype("float32"))
    """
    env = os.environ | {"TILECORE_CACHE_DIR": str(tmp_path / "empty"), "PATH": ""}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_loaded_kernel_describes_itself_as_the_original_does(tmp_path):
    kernel = tilecore.compile(affine, 2, "cpu")
    kernel.export(tmp_path / "affine.tile")
    loaded = tilecore.load(tmp_path / "affine.tile")
    assert loaded.report == attrs.evolve(kernel.report, cache_hit=False)
    assert (loaded.binary, loaded.get_kernel_source()) == (kernel.binary, kernel.get_kernel_source())
    assert (repr(loaded), repr(loaded.params)) == ("<kernel affine(X, scale, Y) for cpu>", repr(kernel.params))
    assert [path.name for path in tmp_path.iterdir()] == ["affine.tile"]


@pytest.mark.parametrize("duplicate", [lambda kernel: pickle.loads(pickle.dumps(kernel)), copy.copy, copy.deepcopy])
def test_a_kernel_pickles_and_copies_after_it_has_run(target, duplicate):
    kernel = tilecore.compile(affine, 2, target)
    check_affine(kernel)
    kernel.config = {"block": 64}
    twin = duplicate(kernel)
    check_affine(twin)
    assert twin is not kernel and twin.config == {"block": 64}


@pytest.mark.parametrize(
    ("damage", "advice"),
    [
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:30], "damaged"),
        (lambda data: data.replace(b"affine", b"affinE", 1), "damaged"),
        (lambda data: b"", "not an exported tilecore kernel"),
        (lambda data: data[:8] + b"\x09" + data[9:], "format 9.*upgrade tilecore"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, damage, advice):
    path = tmp_path / "affine.tile"
    tilecore.compile(affine, 2, "interp").export(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tilecore.TileError, match=f"cannot load .*affine.tile: .*{advice}"):
        tilecore.load(path)


def test_a_missing_file_or_folder_is_named(tmp_path):
    with pytest.raises(tilecore.TileError, match=r"cannot load .*absent: No such file"):
        tilecore.load(tmp_path / "absent")
    with pytest.raises(tilecore.TileError, match=r"cannot write .*absent/k: No such file"):
        tilecore.compile(affine, 2, "interp").export(tmp_path / "absent" / "k")


def test_a_file_whose_plugin_is_missing_says_so(site, tmp_path):
    tilecore.compile(affine, 2, "toy").export(tmp_path / "toy.tile")
    code = f"import tilecore; tilecore.load({str(tmp_path / 'toy.tile')!r})"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": ""}, capture_output=True)
    assert b"its target, 'toy', is not installed" in done.stderr


def test_host_arrays_are_refused_by_a_kernel_for_a_gpu(tmp_path):
    tilecore.compile(affine, 2, "cuda:sm_80").export(tmp_path / "affine.tile")
    with pytest.raises(tilecore.TileError, match=r"CUDA|NVIDIA"):
        tilecore.load(tmp_path / "affine.tile")(np.zeros(4, "float32"), 1.0)


@pytest.mark.gpu
def test_a_kernel_for_another_gpu_is_refused(tmp_path):
    other = "sm_80" if tilecore.compile(affine, 2, "cuda").target.arch == "sm_90a" else "sm_90a"
    tilecore.compile(affine, 2, f"cuda:{other}").export(tmp_path / "affine.tile")
    with pytest.raises(tilecore.TileError, match=other):
        check_affine(tilecore.load(tmp_path / "affine.tile"))


@pytest.mark.gpu
def test_cupy_arrays_go_in_and_come_out():
    cupy = pytest.importorskip("cupy")
    kernel, x = tilecore.compile(affine, 2, "cuda"), cupy.arange(100, dtype="float32")
    with cupy.cuda.Stream(non_blocking=False):
        y = kernel(x + 1, 2.0)
        assert isinstance(y, cupy.ndarray)
        np.testing.assert_array_equal(y.get(), 2 * np.arange(100) + 3)


def test_a_path_is_written_as_open_would_write_it(tmp_path):
    kernel, file = tilecore.compile(affine, 2, "interp"), tmp_path / "v1"
    file.touch(0o640)
    (tmp_path / "current").symlink_to("v1")
    kernel.export(tmp_path / "current")
    check_affine(tilecore.load(file))
    assert (tmp_path / "current").is_symlink() and file.stat().st_mode & 0o777 == 0o640
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        kernel.export(f"/dev/fd/{writing}")
        os.close(writing)
        assert pipe.read() == file.read_bytes()
