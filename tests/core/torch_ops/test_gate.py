"""Which calls torch sees. Each case runs on a new kernel, and on one whose native launcher is in front."""

import threading
import warnings
from unittest import mock

import numpy as np
import pytest
from core.torch_ops.torch_kernels import accumulator, scaler, warm

import tilecore
import tilecore.language as T
from tilecore.errors import ArgumentError, GradientWarning
from tilecore.gate import Gate
from tilecore_native import dlpack, torch_state

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
has_launcher = pytest.mark.skipif(not dlpack.exchange_of(torch.Tensor), reason="this torch has no DLPack C interface")


@pytest.fixture(params=["new", "native", "native, on an unknown torch"])
def ready(request, monkeypatch):
    if "unknown" in request.param:
        monkeypatch.setattr(torch_state, "_torch", lambda: None)
    return (lambda kernel, *args: kernel) if request.param == "new" else warm


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **kwargs or {})


def runs_python(kernel, *args):
    with mock.patch.object(Gate, "admits", autospec=True, side_effect=Gate.admits) as admits:
        kernel(*args)
    return admits.called


@has_launcher
def test_an_ordinary_call_runs_no_python(device):
    x, total = torch.ones(2, 8, device=device)
    kernel, weight = warm(accumulator(), x, total), torch.nn.Parameter(x.clone())
    assert not runs_python(kernel, x, total) and torch_state._torch() is not None
    with torch.inference_mode():
        assert not runs_python(kernel, x, total)
    with torch.autocast(device):
        assert not runs_python(kernel, x, total)
    with torch.no_grad():
        assert not runs_python(warm(kernel, weight, total), weight, total)
    with pytest.warns(GradientWarning):
        assert runs_python(kernel, weight, total)
    assert not runs_python(kernel, weight, total)


def test_a_write_advances_the_version_of_that_tensor_alone(device, ready):
    x, memory = torch.ones(8, device=device), torch.zeros(16, device=device)
    kernel = ready(accumulator(), x, memory[8:])
    before = memory._version
    kernel(x, memory[8:])
    assert (x._version, memory._version) == (0, before + 1)
    with pytest.raises(ArgumentError):
        kernel(x, memory)
    with torch.inference_mode():
        kernel(x, memory[8:])
    assert memory._version == before + 2


def test_inference_tensors_are_read_and_written(device, ready):
    with torch.inference_mode():
        x, total = torch.ones(8, device=device), torch.zeros(8, device=device)
        kernel = ready(accumulator(), x, total.clone())
        kernel(x, total)
    kernel(x, total)
    assert total.tolist() == [2] * 8


def test_a_dispatch_mode_sees_one_operator(device, ready):
    x = torch.ones(8, device=device)
    kernel = ready(scaler(), x, 2.0)
    with Recorder() as mode:
        y = kernel(x, 3.0)
    assert mode.seen == [tilecore.torch_ops.operator_of(kernel)] and y.tolist() == [3] * 8


def test_a_mode_is_its_own_threads(device, ready):
    x, seen = torch.ones(8, device=device), []
    kernel = ready(scaler(), x, 2.0)

    def record():
        with Recorder() as mode:
            kernel(x, 2.0)
        seen.extend(mode.seen)

    thread = threading.Thread(target=record)
    thread.start(), thread.join()
    assert len(seen) == 1


def test_the_profiler_shows_the_kernel(device, ready):
    x, total = torch.ones(8, device=device), torch.zeros(8, device=device)
    kernel = ready(accumulator(), x, total.clone())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        kernel(x, total)
    assert [event.name.startswith("tilecore::accumulate") for event in profile.events()].count(True) == 1
    assert total.tolist() == [1] * 8 and total._version == 1


def test_what_torch_cannot_record_is_refused_by_a_tracer_and_run_under_the_profiler(monkeypatch):
    monkeypatch.setenv("TILECORE_TARGET", "cpu")
    kernel, x, total = accumulator(), np.ones(8, "float32"), torch.zeros(8)
    with Recorder(), pytest.raises(ArgumentError, match="argument X: torch must record this call"):
        kernel(x, total)
    with torch.profiler.profile() as profile:
        kernel(x, total)
    assert total.tolist() == [1] * 8 and any("tilecore::accumulate" in event.name for event in profile.events())
    with Recorder():
        assert type(scaler()(x, 2.0)) is np.ndarray


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
def test_the_jit_tracer_records_outputs_and_writes(device, ready):
    x = torch.ones(8, device=device)
    scale, accumulate = ready(scaler(), x, 2.0), ready(accumulator(), x, x * 1)

    def step(x):
        y = scale(x, 2.0)
        accumulate(x, y)
        return y

    assert torch.jit.trace(step, x)(x * 5).tolist() == [15] * 8


def test_vmap_runs_each_row_or_refuses(device, ready):
    rows = torch.arange(24.0, device=device).view(3, 8)
    scale, accumulate = ready(scaler(), rows[0], 2.0), ready(accumulator(), rows[0], rows[0] * 1)
    torch.testing.assert_close(torch.vmap(lambda x: scale(x, 2.0))(rows), rows * 2)
    with pytest.raises(RuntimeError, match="Batching rule not implemented"):
        torch.vmap(accumulate)(rows, rows * 1)


def test_meta_tensors_give_shapes_and_do_not_mix(device):
    assert scaler()(torch.empty(5, device="meta"), 2.0).shape == (5,)
    with pytest.raises(ArgumentError, match="argument Total: expected a tensor on meta"):
        accumulator()(torch.empty(5, device="meta"), torch.ones(5, device=device))


def test_a_subclass_sees_the_operator(device):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    kernel = scaler()
    y = kernel(torch.ones(8, device=device).as_subclass(Watched), 2.0)
    assert tilecore.torch_ops.operator_of(kernel) in seen and type(y) is Watched and y.tolist() == [2] * 8


def test_a_missing_gradient_warns_once_at_the_callers_line_and_is_a_constant(device, ready):
    x = torch.ones(8, device=device)
    kernel = ready(scaler(), x, 2.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x.requires_grad_()
        with torch.no_grad():
            kernel(x, 2.0)
        kernel(x.detach(), 2.0)
        assert not caught
        results = [kernel(x, 2.0) for _ in range(3)]
    assert [(each.category, each.filename) for each in caught] == [(GradientWarning, __file__)]
    assert not any(result.requires_grad for result in results)


@pytest.mark.filterwarnings("error::tilecore.errors.GradientWarning")
def test_a_kernel_with_no_floating_result_misses_no_gradient(device):
    @tilecore.jit
    def signs(X: T.Tensor((8,), "float32")):
        Out = T.empty((8,), "int32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                Out[i] = X[i] > 0
        return Out

    assert signs(torch.ones(8, device=device, requires_grad=True)).tolist() == [1] * 8


def test_a_lost_tangent_warns(device, ready):
    x = torch.ones(8, device=device)
    kernel = ready(scaler(), x, 2.0)
    with torch.autograd.forward_ad.dual_level(), pytest.warns(GradientWarning, match="forward-mode"):
        kernel(torch.autograd.forward_ad.make_dual(x, x), 2.0)
