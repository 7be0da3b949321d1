"""Exports, pickles and tuning records that earlier releases wrote open, and run."""

import pathlib
import pickle
import platform

import numpy as np
import pytest
from machines import Machine

import tilecore
from tilecore import explain, ir
from tilecore.targets import resolve_target
from tilecore.testing import interpret
from tilecore.tuning import records

STORED = pathlib.Path(__file__).parent / "v0_1_0/stored"
X = np.arange(100, dtype="float32")
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def run(kernel, *args):
    target = kernel.target
    if (target.kind == "cpu" and platform.machine() != "x86_64") or (
        target.kind == "cuda" and resolve_target("cuda") != target
    ):
        pytest.skip("the file was compiled for another processor")
    given = [Machine(str(target)).put(arg) for arg in args]
    return kernel(*given).tolist()


def check_affine(kernel):
    assert run(kernel, X, 2.0) == (2 * X + 1).tolist()


def value(name):
    return pickle.loads(pickle.loads((STORED / "values.pickle").read_bytes())[name])


@pytest.mark.parametrize("target", ["cpu:sse2", "cuda:sm_90a"])
def test_an_export_describes_itself(target):
    kernel = tilecore.load(STORED / f"matmul-{target.partition(':')[0]}-v1.tile")
    assert repr(kernel) == f"<kernel matmul(A, B, scale, C) for {target}>"
    assert kernel.out_idx == (3,) and kernel.params[1].shape == (256, 128)
    assert "B: float16[256, 128]" in explain.as_text(kernel)


@pytest.mark.parametrize("name", ["cpu", "interp", "cuda-sim-sm_80", "cuda-sim-sm_90a", CUDA])
def test_an_export_runs(name):
    kernel, random = tilecore.load(STORED / f"matmul-{name}-v1.tile"), np.random.default_rng(0)
    for rows in (300, 1, 128, 70) if name in ("cpu", "cuda") else (130,):  # the fourth call takes the native launcher
        a, b = (random.integers(-3, 4, shape).astype("float16") for shape in ((rows, 256), (256, 128)))
        assert run(kernel, a, b, 0.5) == (a.astype("float32") @ b.astype("float32") / 2).tolist()


@pytest.mark.parametrize("kind", ["cpu", "interp", "cuda-sim", CUDA])
def test_a_pickled_kernel_runs(kind):
    check_affine(pickle.loads((STORED / f"affine-{kind}.pickle").read_bytes()))


def test_a_pickled_kernel_for_a_gpu_opens_without_one():
    kernel = pickle.loads((STORED / "affine-cuda.pickle").read_bytes())
    assert (kernel.label, str(kernel.target), kernel.binary[:4]) == ("mine", "cuda:sm_90a", b"\x7fELF")


def test_pickled_results_of_the_tools_work():
    result = value("tuning result")
    assert result.config == result.kernel.config == {"block": 32} and "positive" in result.kernel.trials[2].skipped
    check_affine(result.kernel)
    check_affine(value("profiler").func)
    assert value("profiler").tensor_supply_type is tilecore.profiler.TensorSupplyType.One


def test_pickled_parts_of_a_kernel_work():
    check_affine(tilecore.CompiledKernel(*value("artifact and report")))
    assert [(param.name, param.is_scalar) for param in value("params")] == [("X", False), ("scale", True), ("Y", False)]
    assert (value("error").message, value("error").loc) == ("too long", ir.Loc("kernels.py", 3))


def test_pickled_programs_and_options_compile():
    check_affine(tilecore.compile(value("traced"), 2, value("target"), value("pass configs")))
    check_affine(tilecore.compile(value("traced"), 2, pipeline=value("pipeline")))
    assert interpret(value("scheduled"), X, 2.0)["Y"].tolist() == (2 * X + 1).tolist()
    assert value("context")[tilecore.context.FAST_MATH] is True


@pytest.mark.parametrize(
    ("name", "best", "skipped", "reason"),
    [("record_v1", 1, 0, "it did not"), ("affine-record", 0, 2, "an on-chip buffer's extents")],
)
def test_a_tuning_record_opens(name, best, skipped, reason):
    record = records.parse((STORED / f"{name}.json").read_bytes())
    assert record.best == best and record.trials[skipped].skipped.startswith(reason)


def test_the_operators_of_a_saved_program_are_defined():
    """One, for the interpreter, which multiplies a vector by a scalar that it takes as a tensor."""
    torch = pytest.importorskip("torch")
    tilecore.torch_ops.saving.define_operators((STORED.parents[1] / "operators-v1.json").read_bytes())
    assert torch.ops.tilecore.stored_scale_t1(torch.ones(3), torch.tensor(2.0)).tolist() == [2] * 3


def test_an_export_of_format_2_keeps_its_checks():
    """It adds one to each element of a strided `X`, and promises that their number is even."""
    kernel, x = tilecore.load(STORED.parents[1] / "increment-cpu-v2.tile"), np.zeros(8, "int32")
    if platform.machine() != "x86_64":
        pytest.skip("the file was compiled for another processor")
    kernel(x[::2])
    assert x.tolist() == [1, 0] * 4
    for wrong, reason in ((x[:3], "promises"), (np.lib.stride_tricks.as_strided(x, (2,), (0,)), "its own address")):
        with pytest.raises(tilecore.errors.ArgumentError, match=reason):
            kernel(wrong)
