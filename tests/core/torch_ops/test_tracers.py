"""Every kind of kernel under every tracer. Each graph is run on other values than it was traced with."""

import collections
import dataclasses
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
from core.torch_ops.torch_kernels import Vector, accumulator, affine_function, n, scaler

import tilecore
import tilecore.language as T
from tilecore.errors import GradientWarning

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
CONFIGS = [{"block": 32}, {"block": 64}]
GAIN = 2


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Gain(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    @tilecore.jit
    def kernel(self, X: Vector):
        Out = T.empty((n,), "float32")
        with T.Kernel(n, threads=32) as i:
            Out[i] = X[i] * (self.gain if self.training else GAIN)
        return Out

    def forward(self, x):
        return self.kernel(x)


@tilecore.jit(out_idx=1)
def lazy_shift(width, amount):
    @T.prim_func
    def shift(X: T.Tensor((n, width), "float32"), Y: T.Tensor((n, width), "float32")):
        with T.Kernel(n, threads=32) as row:
            for j in T.Parallel(width):
                Y[row, j] = X[row, j] + amount

    return shift


@tilecore.jit
def signs(X: Vector):
    Same, Opposite = T.empty((n,), "float32"), T.empty((n,), "float32")
    with T.Kernel(n, threads=32) as i:
        Same[i], Opposite[i] = X[i], -X[i]
    return Same, Opposite


def model_of_every_kind(tmp_path):
    """A function of a matrix with 8 columns, and what it should give."""
    scaler().export(tmp_path / "scale.tile")
    loaded, accumulate, affine, gain = tilecore.load(tmp_path / "scale.tile"), accumulator(), affine_function(), Gain(3)

    def model(x):
        a = affine(x, 2.0, x[0], T.float16).float() + affine(x, 1.0, kind=T.dtype(x.dtype))
        b = lazy_shift(x.shape[1], 5)(x) * T.ceildiv(x.shape[0], 3) * T.max(x.shape[0], 4)
        pair = signs(x.view(-1))
        total = loaded(pair[1], 4)
        accumulate(gain(pair[0]), total)
        return a + b + total.view_as(x) + isinstance(pair, tuple)

    return model, lambda x: 2 * x + x[0] + (x + 5) * -(-len(x) // 3) * max(len(x), 4) + 1


def export(function, x, strict):
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(Call(function), (x,), dynamic_shapes=shapes, strict=strict)


@pytest.fixture(params=["dynamo", "make_fx", "export", "strict export"])
def trace(request, compiled):
    """From a function and an example, to a function that takes any number of rows and may not trace again."""

    def with_dynamo(function, x):
        (traced := compiled(function, dynamic=True))(x)
        return torch.compiler.set_stance("fail_on_recompile")(lambda x: traced(x))

    return {
        "dynamo": with_dynamo,
        "make_fx": lambda function, x: make_fx(function, tracing_mode="symbolic")(x),
        "export": lambda function, x: export(function, x, strict=False).module(),
        "strict export": lambda function, x: export(function, x, strict=True).module(),
    }[request.param]


def whole(*shape, device):
    return torch.randint(-9, 9, shape, device=device).float()


def test_every_kind_of_kernel_is_recorded(device, trace, tmp_path, request):
    if "strict" in request.node.name and torch.__version__ < "2.11":
        pytest.skip("its strict export refuses a module's attribute that is a descriptor, such as a jit method")
    model, reference = model_of_every_kind(tmp_path)
    traced = trace(model, whole(5, 8, device=device))
    for x in whole(5, 8, device=device), whole(11, 8, device=device):
        torch.testing.assert_close((traced(x), model(x)), (reference(x),) * 2)


def test_the_tensors_choose_the_target_and_nothing_else_is_recorded(device, trace, monkeypatch):
    monkeypatch.delenv("TILECORE_TARGET")
    affine, x = affine_function(), whole(5, 8, device=device)
    traced = trace(lambda x: affine(x, 2.0), x)
    torch.testing.assert_close(traced(x + 1), 2 * x + 2)
    graph = make_fx(lambda x: affine(x, 3.0, block=16), tracing_mode="fake")(x).graph
    assert [node.op for node in graph.nodes] == ["placeholder", "call_function", "output"]


def test_fake_tensors_and_real_ones_under_make_fx(device, tmp_path):
    model, reference = model_of_every_kind(tmp_path)
    x, y = whole(5, 8, device=device), whole(5, 8, device=device)
    for mode in ("real", "fake"):
        torch.testing.assert_close(make_fx(model, tracing_mode=mode)(x)(y), reference(y))
    with torch._subclasses.FakeTensorMode():
        fake = model(torch.empty(7, 8, device=device))
    assert (fake.shape, fake.device.type) == ((7, 8), device)


def test_a_tuned_function_is_traced_untuned_and_searches_on_real_tensors(device, trace):
    seen = []

    def reference(x, factor):
        seen.append(type(x))
        return x * factor

    tuned = tilecore.autotune(configs=CONFIGS, ref_prog=reference, warmup=0, rep=1, quiet=True)(affine_function())
    traced = trace(lambda x: tuned(x, 3.0) + tuned(x, 1.0, block=16), whole(5, 8, device=device))
    for x in whole(6, 8, device=device), whole(7, 8, device=device):
        torch.testing.assert_close(traced(x), x * 4)
    assert set(seen) == {torch.Tensor}


def test_a_tuned_lazy_function_searches_outside_the_graph(device):
    tuned = tilecore.autotune(configs=[{"amount": 1}], warmup=0, rep=1, quiet=True)(lazy_shift)
    x = whole(5, 8, device=device)
    with tilecore.tuning.set_autotune_inputs(x):
        graph = make_fx(lambda x: tuned(x.shape[1])(x), tracing_mode="symbolic")(x)
    assert sum("tilecore" in str(node.target) for node in graph.graph.nodes) == 1
    torch.testing.assert_close(graph(x * 2), x * 2 + 1)


def test_tuned_candidates_must_look_alike_to_be_traced(device):
    tuned = tilecore.autotune(configs=[{"kind": "float16"}, {"kind": "float32"}])(affine_function())
    with pytest.raises(tilecore.TileError, match="take, write or return different tensors"):
        make_fx(lambda x: tuned(x, 1.0), tracing_mode="fake")(whole(5, 8, device=device))


def test_a_change_of_the_state_that_a_kernel_read_traces_again(device, compiled, monkeypatch):
    module, x = Gain(3), torch.ones(8, device=device)
    traced = compiled(module)
    assert traced(x)[0] == 3
    module.gain = 4
    assert traced(x)[0] == 4
    module.eval()
    assert traced(x)[0] == 2
    monkeypatch.setitem(globals(), "GAIN", 7)
    assert traced(x)[0] == 7
    module.train()
    assert traced(x)[0] == 4
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [traced.train(mode)(x)[0] for mode in (False, True)] == [7, 4]
    assert compiled(Gain(5))(x)[0] == 5


def test_state_that_the_traced_code_assigns_is_not_read_stale(device, compiled):
    module, x = Gain(3), torch.ones(8, device=device)

    def step(x):
        module.gain = 6
        return module(x)

    with pytest.raises(Exception, match="a kernel reads `gain`"):
        compiled(step)(x)
    assert compiled(step, fullgraph=False)(x)[0] == 6


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Limits:
    low: float
    high: float = 9


class Plain:
    low, high = 0, 1

    def __init__(self, low):
        self.low = low


@tilecore.jit
def clamp(X: Vector, limits, then=None):
    Out = T.empty((n,), "float32")
    with T.Kernel(n, threads=32) as i:
        value = T.clamp(X[i], limits.low, limits.high)
        Out[i] = then(value) if then else value
    return Out


def test_compile_time_objects_and_functions(device, compiled):
    x, plain = torch.arange(-5.0, 5, device=device), Plain(-1)

    def step(x, low, then):
        return clamp(x, Pair(low, 2)) + clamp(x, Limits(low), then) + clamp(x, plain)

    traced = compiled(step)
    for low, then in (-2, lambda v: v * 2), (-3, lambda v: v * 2), (-3, lambda v: -v):
        torch.testing.assert_close(traced(x, low, then), x.clamp(low, 2) + then(x.clamp(low, 9)) + x.clamp(-1, 1))


def test_an_object_that_the_traced_code_makes_is_not_read_blank(device, compiled):
    x = torch.arange(-5.0, 5, device=device)
    torch.testing.assert_close(compiled(lambda x: clamp(x, Plain(-1)), fullgraph=False)(x), x.clamp(-1, 1))


def test_a_type_that_is_an_argument_of_the_traced_function(device, compiled):
    traced, x = compiled(lambda x, kind: x.to(T.dtype(kind).as_torch())), torch.ones(8, device=device)
    kinds = T.float16, T.int32, torch.float64, "half"
    assert [traced(x, kind).dtype for kind in kinds] == [torch.float16, torch.int32, torch.float64, torch.float16]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_call_from_a_frame_that_dynamo_skips(device, compiled):
    kernel, x = scaler(), torch.ones(8, device=device)
    skipped = torch.compiler.disable(lambda x: kernel(x, 2.0), recursive=False)
    traced = compiled(lambda x: skipped(x + 1) + 1, fullgraph=False)
    assert [traced(x)[0] for _ in range(5)] == [5] * 5


def test_a_gpus_program_is_traced_without_one(monkeypatch):
    monkeypatch.setenv("TILECORE_TARGET", "cuda:sm_90a")
    with torch._subclasses.FakeTensorMode():
        assert affine_function()(torch.empty(4, 8, device="cuda"), 2.0).is_cuda


def test_a_lazy_function_returns_its_real_kernel(device, compiled):
    x = whole(5, 8, device=device)
    kernel, y = compiled(lambda x: (lazy_shift(8, 1), x + 1))(x)
    assert kernel is lazy_shift(8, 1) and torch.equal(kernel(x), y)


def test_a_compiled_kernel_returns_a_list_and_an_eager_function_a_tuple(device, compiled):
    x = torch.ones(8, device=device)
    kernel = signs.compile(x)

    def step(x):
        return signs(x), kernel(x)

    assert [*map(type, step(x)), *map(type, compiled(step)(x))] == [tuple, list] * 2


@tilecore.jit
def mix(X: Vector, factor: T.float32, shift: T.int32, negate: T.bool):
    Out = T.empty((n,), "float32")
    with T.Kernel(n, threads=32) as i:
        Out[i] = T.if_then_else(negate, -X[i], X[i]) * factor + shift
    return Out


@pytest.mark.parametrize("form", ["python", "tensor", "numpy"])
def test_run_time_scalars_do_not_trace_again(device, compiled, form):
    convert = {"python": lambda v: v, "tensor": torch.tensor, "numpy": lambda v: np.asarray(v)[()]}[form]
    traced, x = compiled(lambda *args: mix(*args)), torch.ones(8, device=device)
    for step in range(2, 9):
        scalars = [convert(step / 4), convert(step), convert(step % 2 == 0) if form == "tensor" else True]
        with torch.compiler.set_stance("default" if step < 4 else "fail_on_recompile"):
            got = traced(x, *scalars)
        assert got[0] == mix(x, *scalars)[0] == (-1 if scalars[2] else 1) * step / 4 + step


def test_a_scalar_that_the_graph_computes(device, trace):
    def step(x):
        return mix(x, x.sum(), x.argmax(), False) + mix(x, 1 / x.shape[0], x.shape[0], False)

    traced, x = trace(step, whole(5, device=device)), whole(8, device=device)
    torch.testing.assert_close(traced(x), x * x.sum() + x.argmax() + x / 8 + 8)


def test_an_output_whose_size_is_in_a_tensor(device, compiled):
    @T.prim_func
    def count(size: n, Out: Vector):
        with T.Kernel(n, threads=32) as i:
            Out[i] = i

    kernel = tilecore.compile(count, out_idx=1)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        traced = compiled(lambda size: kernel(size).sum())
        assert [traced(torch.tensor(size)).item() for size in (3, 5)] == [3, 10]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_kernel_that_only_asserts_is_not_dead_code(backend):
    @tilecore.jit(target="cpu")
    def check(X: Vector):
        with T.Kernel(n, threads=32) as i:
            T.device_assert(X[i] > 0, "not positive")

    torch.compiler.reset()
    traced = torch.compile(lambda x: check(x) or x, fullgraph=True, backend=backend)
    traced(torch.ones(8))
    with pytest.raises(tilecore.TileError, match="not positive"):
        traced(torch.zeros(8))


def test_a_missing_gradient_warns_once_for_a_function_and_is_a_constant(device, compiled):
    affine, weight = affine_function(), torch.ones(4, 8, device=device, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.export.export(Call(lambda w: affine(w, 2.0)), (weight,))
        with torch.no_grad():
            compiled(lambda w: affine(w, 2.0))(weight)
        assert GradientWarning not in [each.category for each in caught]
        compiled(lambda w: (w * affine(w, 2.0)).sum())(weight).backward()
        affine(weight, 2.0, block=64)
    assert [each.category for each in caught].count(GradientWarning) == 1 and (weight.grad == 2).all()


def test_opcheck_accepts_each_form_of_operator(device):
    x = whole(4, 8, device=device)
    calls = [(affine_function().compile(x, 2.0, x[0]), (x, 2.0, x[0])), (signs.compile(x[0]), (x[0],))]
    for kernel, args in [*calls, (accumulator(), (x[0], x[1].clone())), (mix.compile(x[0]), (x[0], 2.0, 3, True))]:
        assert set(torch.library.opcheck(tilecore.torch_ops.operator_of(kernel), args).values()) == {"SUCCESS"}


def test_a_saved_program_runs_in_a_process_that_has_no_source(device, tmp_path):
    model, reference = model_of_every_kind(tmp_path)
    tuned, x = tilecore.autotune(configs=CONFIGS, rep=1, quiet=True)(affine_function()), whole(5, 8, device=device)
    program = export(lambda x: model(x) + tuned(x, x[0, 0]), x, strict=False).run_decompositions()
    with pytest.raises(tilecore.TileError, match="run the program before saving it"):
        tilecore.torch_ops.save_program(program, tmp_path / "model.pt2")
    program.module()(x)
    tilecore.torch_ops.save_program(program, tmp_path / "model.pt2")
    x = whole(9, 8, device=device)
    torch.save((x, reference(x) + x * x[0, 0]), tmp_path / "case.pt")
    code = """if True:
        import tilecore, torch
        x, expected = torch.load("case.pt")
        torch.testing.assert_close(tilecore.torch_ops.load_program("model.pt2").module()(x), expected)
    """
    environment = os.environ | {"TILECORE_CACHE_SIZE": "0"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True, timeout=200)
    for name in ("scale.tile", "absent"):
        with pytest.raises(tilecore.TileError, match="cannot load"):
            tilecore.torch_ops.load_program(tmp_path / name)
