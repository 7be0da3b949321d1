"""Arrays on the device, and the tools that work through the hooks."""

import os
import pathlib
import pickle
import re
import runpy

import ml_dtypes
import numpy as np
import pytest
from machines import ints, programs, same
from pass_kit import small

import tilecore
import tilecore.language as T
from tilecore import probing
from tilecore.errors import ArgumentError, UnsupportedError
from tilecore.profiler import do_bench
from tilecore.targets import resolve_target
from tilecore_webgpu import Array, to_device

ROOT = pathlib.Path(__file__).parents[2]


@tilecore.jit
def doubled(X, block=64):
    n = T.dynamic("n")
    X: T.Tensor((n,), X.dtype)
    Y = T.empty((n,), X.dtype)
    with T.Kernel(T.ceildiv(n, block), threads=32) as first:
        for i in T.Parallel(block):
            Y[first * block + i] = 2 * X[first * block + i]
    return Y


def test_arrays_stay_on_the_device_and_choose_the_target(webgpu):
    x = ints(101, "bfloat16")
    result = doubled(doubled(to_device(x)))
    assert isinstance(result, Array) and (result.shape, result.dtype) == ((101,), ml_dtypes.bfloat16)
    same(np.asarray(result), 4 * x)
    assert isinstance(doubled(x), np.ndarray) and resolve_target().kind != "webgpu"


def test_an_array_copies_reshapes_and_pickles(webgpu):
    x = ints((3, 5), "int16")
    held = to_device(x.T)
    kept, flat = held.copy(), held.reshape(-1)
    held[...] = 7
    assert flat.tolist() == [7] * 15
    same(pickle.loads(pickle.dumps(kept)).numpy(), x.T)
    held[...] = kept
    same(flat.numpy(), x.T.ravel())
    assert to_device(np.zeros((0, 3))).numpy().shape == (0, 3) and to_device(np.float32(2)).tolist() == 2
    with pytest.raises(ArgumentError, match="only all of a WebGPU array"):
        held[0] = 1
    with pytest.raises(ArgumentError, match="complex64"):
        to_device(np.zeros(3, "complex64"))


def test_an_array_is_assigned_from_a_tensor_that_numpy_cannot_read(webgpu):
    torch = pytest.importorskip("torch")
    held = to_device(np.zeros((2, 3), "float32"))
    held[...] = torch.arange(6).bfloat16().reshape(3, 2).T
    assert held.tolist() == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("place", [np.copy, to_device])
def test_one_array_as_both_input_and_result(webgpu, place):
    def in_place(X, Y, n, tx):
        Y[tx] = X[tx] + n

    def reversing(X, Y, n, tx):
        Y[tx] = X[63 - tx]

    x = place(start := ints(64, "int32"))
    for body in (in_place, reversing):
        webgpu.build(small(body, threads=64))(x, x, 5)
    same(np.asarray(x), start[::-1] + 5)


def test_a_call_may_mix_the_hosts_arrays_with_the_devices_and_is_checked(webgpu):
    kernel, x = webgpu.build(programs.add(T, 70, "float32", 64, 32), 2), ints(70, "float32")
    same(kernel(to_device(x), x).numpy(), 2 * x)
    with pytest.raises(ArgumentError, match=r"argument B: expected shape \(70,\)"):
        kernel(x, to_device(x[1:]))


def test_torch_tensors_on_the_host(webgpu):
    torch = pytest.importorskip("torch")
    x = torch.arange(71, dtype=torch.bfloat16)[1:]
    kernel = webgpu.build(programs.add(T, 70, "bfloat16", 64, 32), 2)
    assert torch.equal(kernel(x, x), 2 * x)
    same(kernel(to_device(x), x).numpy().astype("float32"), 2 * x.float().numpy())


def test_strided_tensors_leave_their_gaps_alone(webgpu):
    @T.prim_func
    def main(X: T.StridedTensor((4, 3), (6, 1), "int16"), Y: T.StridedTensor((4, 3), (6, 1), "int16")):
        with T.Kernel(1, threads=32):
            T.copy(X, Y)

    whole = ints((4, 6), "int16")
    want = np.tile(whole[:, :3], 2)
    webgpu.run(main, whole[:, :3], whole[:, 3:])
    same(whole, want)


def test_the_adapter_is_in_the_cache_key_and_an_export_checks_it(webgpu, tmp_path):
    def body(X, Y, n, tx):
        tile = T.alloc_shared((1 << 18,), "int32")
        tile[tx] = X[tx]
        Y[tx] = tile[31 - tx]

    roomy = webgpu.build(small(body), pass_configs={"tilecore.webgpu.workgroup_bytes": 1 << 20})
    kernels = [roomy, webgpu.build(small(body)), tilecore.compile(small(body), target="webgpu:portable")]
    assert len({kernel.report.cache_key for kernel in kernels}) == 3
    roomy.export(tmp_path / "roomy.tile")
    with pytest.raises(UnsupportedError, match="needs 1048576 bytes of workgroup memory"):
        tilecore.load(tmp_path / "roomy.tile")(*ints((2, 64), "int32"), 0)


def test_an_export_of_the_first_release_runs(webgpu, capsys):
    """Never make this file again. Its kernel prints a scale, asserts that it is positive, and spills a tile."""
    kernel, x = tilecore.load(ROOT / "tests/released/reverse-webgpu-v1.tile"), ints((3, 8192), "float32")
    same(kernel(x, 2.5), 2.5 * x[:, ::-1])
    assert "2.5" in capsys.readouterr().out
    with pytest.raises(tilecore.TileError, match="the scale is positive"):
        kernel(x, -1)


def test_timing_replays_the_dispatches_of_one_call(webgpu):
    def body(X, Y, n, tx):
        Y[tx] += 1

    kernel, calls, (x, y) = webgpu.build(small(body)), [], (to_device(np.zeros(64, "int32")) for _ in range(2))
    assert do_bench(lambda: calls.append(kernel(x, y, 0)), _n_warmup=1, _n_repeat=50) > 0
    assert len(calls) < 10 and y.tolist()[0] > 50


def test_the_tuner_checks_and_times_candidates(webgpu):
    @tilecore.autotune(configs=[{"chunk": 64}, {"chunk": 128}], ref_prog=lambda a, b: a + b, warmup=1, rep=2)
    @tilecore.jit(out_idx=2, target="webgpu")
    def add(size, chunk=32):
        return programs.add(T, size, "float32", chunk, 32)

    kernel, x = add(300), ints(300, "float32")
    same(kernel(x, x), 2 * x)
    assert kernel.config["chunk"] in (64, 128) and kernel.latency > 0


def test_doctor_and_explain(webgpu, capsys):
    found = probing.findings("webgpu")
    assert (found["compiles"], found["runs"]) == ("yes", "yes")
    webgpu.build(programs.matmul(T, 64, 64, 64, "float16", "float32", False, (32, 32, 16), 2, 64)).explain()
    assert "webgpu-prefetch" in capsys.readouterr().out


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_is_refused_the_adapter(webgpu):
    held = to_device(np.ones(4))
    if not (child := os.fork()):
        try:
            held.numpy()
        except tilecore.TileError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and held.tolist() == [1] * 4


def test_the_code_of_the_manuals_page_runs(webgpu, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/webgpu.md").read_text(), re.MULTILINE | re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    assert "kernel" in runpy.run_path(str(tmp_path / "page.py"))
