"""Launching, timing, tuning and `tilecore conform`, on stand-ins for CANN and torch_npu. No NPU takes part."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ascend_kit import DEVICE
from machines import programs

import tilecore
import tilecore.language as T
from tilecore.cli import main
from tilecore.errors import ArgumentError
from tilecore.profiler import do_bench
from tilecore_ascend.device import NpuDevice
from tilecore_ascend.toolchains import headers

STAND_INS = Path(__file__).parent / "stand_ins"
#: With this for PTO, a C++ compiler sees the host's half of a kernel. A launch only notes its arguments.
HOST_HEADER = """
#include <cstdio>
#include <cstdlib>
#define __global__
#define __gm__
#define AICORE
extern "C" int32_t rtGetC2cCtrlAddr(uint64_t *address, uint32_t *) { return *address = 99, atoi(getenv("STATUS")); }
template <class... Words> void note(Words... words) {
  FILE *file = fopen(getenv("LAUNCHES"), "a");
  (fprintf(file, "%lld ", (long long)words), ...);
  fputs("\\n", file);
  fclose(file);
}
#define TC_LAUNCH(kernel, cores, stream, ...) (kernel(__VA_ARGS__), note(cores, stream, __VA_ARGS__))
"""


@pytest.fixture
def torch(toolkit, tmp_path, monkeypatch):
    """The stand-in torch, here and in the processes that a test starts, with a compiler of the host's half."""
    toolkit.header.write_text(HOST_HEADER)
    includes = f"-I{headers.OWN} -I{toolkit.root}/include"
    toolkit.script(build=f"c++ -std=c++17 -shared -fPIC {includes} kernel.cpp -o kernel.so")
    monkeypatch.setenv("LAUNCHES", str(tmp_path / "launches"))
    monkeypatch.setenv("STATUS", "0")
    monkeypatch.syspath_prepend(STAND_INS)
    for name in ("torch", "torch_npu", "torch._dynamo"):
        monkeypatch.setitem(sys.modules, name, None)  # so that whatever was there, or nothing, is put back
        del sys.modules[name]
    return importlib.import_module("torch_npu").torch


def scaling(block=64):
    n = T.dynamic("n")

    @T.prim_func
    def scale(X: T.Tensor((n,), "float32"), gain: T.float16, Y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block)) as index:
            for i in T.Parallel(block):
                Y[index * block + i] = X[index * block + i] * gain

    return scale


def adding(block=64):
    return programs.add(T, 64, "float32", block, 32)


def test_a_kernel_loads_at_its_first_call_and_launches_on_the_current_stream(torch, tmp_path, monkeypatch):
    kernel = tilecore.compile(scaling(), -1, DEVICE)
    with monkeypatch.context() as without, pytest.raises(tilecore.TileError, match="needs torch_npu"):
        without.setitem(sys.modules, "torch_npu", None)
        kernel(torch.zeros(70, device="npu"), 3.0)

    for device, stream, cores in ((0, 500, 20), (1, 501, 24), (0, 777, 20)):
        torch.npu.streams[device] = stream
        y = kernel(x := torch.zeros(70, device=f"npu:{device}"), -3.0)
        words = list(map(int, (tmp_path / "launches").read_text().splitlines()[-1].split()))
        assert words == [cores, stream, 99, cores, x.data_ptr(), -3, y.data_ptr(), 70]
        assert (y.shape, y.device.index, torch.npu.current) == ((70,), device, 0)

    monkeypatch.setenv("STATUS", "507")
    with pytest.raises(tilecore.TileError, match="status 507"):
        kernel(x, 3.0)


def test_a_tensor_whose_memory_is_not_what_its_strides_say_is_refused(torch):
    kernel = tilecore.compile(adding(), target=DEVICE)

    def call(**changes):
        tensors = [torch.zeros(64, device="npu") for _ in range(3)]
        vars(tensors[1]).update(changes)
        kernel(*tensors)

    for base_format in (0, 2, 30):
        call(npu_format=base_format)
    for changes, complaint in (
        ({"npu_format": 29}, r"argument B.*FRACTAL_NZ.*npu_format_cast\(tensor, 2\)"),
        ({"npu_format": 27}, "private format NDHWC"),
        ({"is_neg": lambda: True}, "opposite signs"),
        ({"data_ptr": lambda: 0}, "no memory"),
        ({"device": torch.device("cpu")}, "not a torch tensor on an NPU"),
        ({"device": torch.device("npu:1")}, "on npu:0, as A is, got one on npu:1"),
    ):
        with pytest.raises(ArgumentError, match=complaint):
            call(**changes)
    assert torch.npu.queued == 3 * 0.25


def test_a_chip_with_other_cores_is_named(torch):
    kernel, x = tilecore.compile(scaling(), -1, DEVICE), torch.zeros(70, device="npu")
    for torch.npu.names[0] in ("Ascend310P3", "Ascend910B", "Ascend910ProA", "Ascend950PR_9589"):
        with pytest.raises(tilecore.TileError, match=f"npu:0 is an {torch.npu.names[0]}, and .* A2 and A3"):
            kernel(x, 1.0)
    torch.npu.names[0] = "Ascend910B4-1"
    assert kernel(x, 1.0).shape == (70,)


def test_an_eager_call_with_npu_tensors_chooses_the_target(torch, tmp_path):
    @tilecore.jit
    def clear(X):
        X: T.Tensor((64,), "float32")
        with T.Kernel(1):
            T.clear(X)

    clear(x := torch.zeros(64, device="npu"))
    assert str(x.data_ptr()) in (tmp_path / "launches").read_text().split()


def test_the_profiler_makes_inputs_on_the_npu_and_waits_for_it(torch):
    profiler = tilecore.compile(adding(), -1, DEVICE).get_profiler()
    assert do_bench(lambda: None, warmup=0, rep=0.01) > 0 and not torch.npu.is_initialized()
    assert profiler.run_once(lambda *inputs: [x.device for x in inputs]) == ["npu:0"] * 2
    for method in ("event", "cupti", "cudagraph"):
        assert profiler.do_bench(warmup=0, rep=1, backend=method) == 0.25  # without the flush before each call
    assert profiler.do_bench(warmup=0, rep=1, backend="wall") != 0.25 and torch.npu.finished == torch.npu.queued


TUNING = """
import torch_npu, tilecore, test_ascend_npu

torch_npu.torch.npu.set_device(1)
tuner = tilecore.tuning.AutoTuner.from_kernel(test_ascend_npu.adding, [{"block": 32}])
[trial] = tuner.set_compile_args(out_idx=-1, target="ascend").run(warmup=0, rep=1, quiet=True).kernel.trials
print(trial.device, trial.latency)
"""


def test_the_tuner_times_on_the_current_npu(torch):
    """In a process of its own, so that none of the tuner's outlives the stand-in."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", TUNING], env=env, text=True, timeout=120)
    assert output == "Ascend910_9391, 24 cube cores 0.25\n"


def test_the_device_tells_of_capture_and_names_the_physical_npu(torch, monkeypatch):
    npu = NpuDevice()
    npu.start(0)
    for torch.npu.capturing in (False, True):
        assert npu.is_capturing() == torch.npu.capturing
    for visible, number in (("", 3), ("3", 0), ("2,3", 1)):
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
        assert npu.address(number) == "npu:3"


#: A library whose launch computes, in Huawei's simulation.
SIMULATED = """
#include "tilecore_sim.cpp"
#include "kernel.cpp"
int ready = (tc::sim::global = {"global", nullptr, INT64_MAX}, tc::sim::trace = fopen("/dev/null", "w"), 1);
"""


def test_conform_runs_a_case_on_the_npus_tensors(torch, toolkit, pto, tmp_path):
    (tmp_path / "simulated.cpp").write_text(SIMULATED)
    flags = f"-std=c++2b -D__CPU_SIM -w -pthread -shared -fPIC -I. -I{headers.OWN} -I{headers.pto()}"
    toolkit.script(build=f"c++ {flags} {tmp_path}/simulated.cpp -o kernel.so")
    report = tmp_path / "report"
    assert main(["conform", DEVICE, "--case=two_launches_in_place", "--device=1", f"--output={report}"]) == 0
    for fact in ("Ascend910_9391", "9.stand-in", "clang version 15", "pto_headers", "two_launches_in_place: passed"):
        assert fact in report.read_text()


def test_conform_reports_a_launch_that_computes_nothing_and_a_missing_device(torch, tmp_path):
    report = tmp_path / "report"
    assert main(["conform", DEVICE, "--case=gather", "--case=timing", f"--output={report}"]) == 1
    for fact in ("gather: FAILED", "gives a different Y", "| #include", "timing: passed (0.25 ms a call)"):
        assert fact in report.read_text()
    assert main(["conform", DEVICE, "--case=gather", "--device=2", f"--output={report}"]) == 1
    assert "Invalid device ID" in report.read_text() and "gather: compiled (not run)" in report.read_text()
