"""`register_backward`, against torch's gradients of the same formulas."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
from core.torch_ops.torch_kernels import Vector, accumulator, affine_function, n, scaler, warm

import tilecore
import tilecore.language as T

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "error::tilecore.errors.GradientWarning")


@pytest.fixture(params=["eager", "compiled"])
def run(request, compiled):
    return compiled if request.param == "compiled" else lambda function: function


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def assert_same_gradients(function, reference, *inputs):
    """`sum` makes autograd pass an expanded gradient."""
    results = [each(*inputs) for each in (function, reference)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), inputs) for result in results))


@T.prim_func
def product(A: Vector, B: Vector, Out: Vector):
    with T.Kernel(n, threads=32) as i:
        Out[i] = A[i] * B[i]


@T.prim_func
def product_backward(A: Vector, B: Vector, DOut: Vector, DA: Vector, DB: Vector):
    with T.Kernel(n, threads=32) as i:
        DA[i], DB[i] = DOut[i] * B[i], DOut[i] * A[i]


def multiplier():
    kernel = tilecore.compile(product, out_idx=2)
    kernel.register_backward(tilecore.compile(product_backward, out_idx=[3, 4]))
    return kernel


def test_by_default_the_backward_takes_the_inputs_and_returns_their_gradients(device, run):
    kernel, (a, b) = multiplier(), leaves(device, 8, 8)
    warm(kernel, a.detach(), b.detach())
    assert_same_gradients(run(lambda a, b: kernel(kernel(a, b), a.sin())), lambda a, b: a * b * a.sin(), a, b)
    assert_same_gradients(run(lambda a: kernel(a, b.detach())), lambda a: a * b.detach(), a)


def test_a_saved_output_and_a_result_that_is_unused_or_an_integer(device, run):
    @tilecore.jit
    def exponential(X: Vector):
        Out, Positive, Twice = T.empty((n,), "float32"), T.empty((n,), "int32"), T.empty((n,), "float32")
        with T.Kernel(n, threads=32) as i:
            Out[i], Positive[i], Twice[i] = T.exp(X[i]), X[i] > 0, X[i] * 2
        return Out, Positive, Twice

    exponential.register_backward(lambda out, d_out, d_twice: out * d_out + 2 * d_twice, saved="Out")
    assert_same_gradients(run(lambda x: exponential(x)[0]), torch.exp, *leaves(device, 8))


def test_an_eager_function_with_an_optional_tensor_and_a_learnt_scalar(device, run):
    def backward(x, factor, bias, block, d_out):
        assert block == 32
        return d_out * factor, (d_out * x).sum(), None if bias is None else d_out.sum(0)

    affine = affine_function()
    affine.register_backward(backward, saved=("X", "factor", "Bias", "block"), wrt=("X", "factor", "Bias"))
    x, factor, bias = leaves(device, (4, 8), (), 8)
    assert_same_gradients(run(lambda *args: affine(*args)), lambda x, f, b: x * f + b, x, factor, bias)
    assert_same_gradients(run(lambda x: affine(x, 3.0)), lambda x: x * 3, x)


def test_a_lazy_function_has_a_lazy_backward(device, run):
    forward = tilecore.jit(lambda unused: product, out_idx=2)
    forward.register_backward(tilecore.jit(lambda unused: product_backward, out_idx=[3, 4]))
    assert_same_gradients(run(lambda a, b: forward(1)(a, b)), torch.mul, *leaves(device, 8, 8))


def test_a_tuned_function(device, run):
    tuned = tilecore.autotune(configs=[{"block": 32}, {"block": 64}], rep=1, warmup=0, quiet=True)(affine_function())
    tuned.register_backward(lambda x, factor, bias, d_out: tuned(d_out, factor))
    assert_same_gradients(run(lambda x: tuned(x, 3.0)), lambda x: x * 3, *leaves(device, (4, 8)))


def test_a_kernel_that_writes_its_arguments(device, run):
    into, accumulate = tilecore.compile(product), accumulator()
    into.register_backward(tilecore.compile(product_backward, out_idx=[3, 4]))
    accumulate.register_backward(lambda d_total: (d_total, d_total), saved=(), wrt=("X", "Total"))

    def step(a, b):
        out = torch.empty_like(a)
        into(a, b, out)
        accumulate(a * a, out)
        return out

    assert_same_gradients(run(step), lambda a, b: a * b + a * a, *leaves(device, 8, 8))


def test_a_backward_that_has_a_backward_gives_second_derivatives(device):
    kernel, [x] = tilecore.compile(product, out_idx=2), leaves(device, 8)
    kernel.register_backward(lambda a, b, d_out: (kernel(d_out, b), kernel(d_out, a)))
    [first] = torch.autograd.grad(kernel(kernel(x, x), x).sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 6 * x)


def test_a_missing_second_derivative_warns_only_when_it_is_taken(device):
    kernel, [x] = multiplier(), leaves(device, 8)
    [first] = torch.autograd.grad(kernel(x, x).sum(), x, create_graph=True)
    with pytest.warns(tilecore.errors.GradientWarning, match="product_backward"):
        (first + x).sum().backward()


def test_function_transforms_and_checkpoints(device):
    kernel, [rows] = multiplier(), leaves(device, (3, 8))
    torch.testing.assert_close(torch.vmap(torch.func.grad(lambda x: kernel(x, x).sum()))(rows), 2 * rows)
    again = pytest.importorskip("torch.utils.checkpoint").checkpoint
    assert_same_gradients(lambda x: again(kernel, x[0], x[1], use_reentrant=False), lambda x: x[0] * x[1], rows)


def test_a_recorded_graph_keeps_the_backward_and_passes_opcheck(device):
    kernel, (a, b) = multiplier(), leaves(device, 8, 8)
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda a, b: kernel(a, b))(a, b)
    assert_same_gradients(graph, torch.mul, a, b)
    assert set(torch.library.opcheck(tilecore.torch_ops.operator_of(kernel), (a, b)).values()) == {"SUCCESS"}


def test_a_backward_belongs_to_its_kernel_and_its_copies(device, compiled):
    straight, reverse, [x] = scaler(), scaler(), leaves(device, 8)
    straight.register_backward(lambda d_out: d_out, saved=())
    reverse.register_backward(torch.neg, saved=())
    traced = compiled(lambda kernel, x: kernel(x, 1.0).sum())
    kernels = straight, reverse, copy.deepcopy(straight), pickle.loads(pickle.dumps(reverse))
    assert [torch.autograd.grad(traced(kernel, x), x)[0][0] for kernel in kernels] == [1, -1, 1, -1]
    straight.register_backward(lambda d_out: d_out * 5, saved=())
    assert torch.autograd.grad(traced(straight, x), x)[0][0] == 5


def test_a_backward_that_is_attached_after_the_warning(device):
    kernel, [x] = scaler(), leaves(device, 8)
    with pytest.warns(tilecore.errors.GradientWarning):
        warm(kernel, x, 2.0)
    kernel.register_backward(lambda x, factor, d_out: d_out * factor)
    assert_same_gradients(lambda x: kernel(x, 2.0), lambda x: x * 2, x)


AFFINE = affine_function()


def test_a_kernel_inside_an_autograd_function_misses_no_gradient(device, run):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return AFFINE(x, 2.0)

        @staticmethod
        def backward(ctx, d_out):
            return AFFINE(d_out.contiguous(), 2.0)

    assert_same_gradients(run(lambda x: Double.apply(x)), lambda x: x * 2, *leaves(device, (4, 8)))


def test_a_write_to_a_saved_input_is_reported(device):
    a, [b] = torch.ones(8, device=device), leaves(device, 8)
    loss = multiplier()(a, b).sum()
    accumulator()(b.detach(), a)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_mistakes_are_named(device):
    kernel = tilecore.compile(product, out_idx=2)
    with pytest.raises(tilecore.TileError, match="saved names `C`, but for product it may name Out, A, B"):
        kernel.register_backward(print, saved=("A", "C"))
    with pytest.raises(tilecore.TileError, match="wrt names `Out`"):
        kernel.register_backward(print, wrt="Out")
    with pytest.raises(tilecore.TileError, match="compile it first"):
        kernel.register_backward(product_backward)
    kernel.register_backward(lambda a, b, d_out: d_out)
    with pytest.raises(tilecore.TileError, match="must return the gradients of A, B, not 1"):
        kernel(*leaves(device, 8, 8)).sum().backward()


def test_torchs_cache_on_disk_does_not_outlive_a_backward():
    """The second process must use its own factor, and have the operators that only tracing would have met."""
    code = """if True:
        import sys, torch
        from core.torch_ops.torch_kernels import accumulator, scaler
        forward, backward, x = scaler(), scaler(), torch.ones(8, requires_grad=True)
        forward.register_backward(lambda d_out: backward(d_out, float(sys.argv[1])), saved=())
        torch.compile(lambda x: forward(x, 1.0), fullgraph=True)(x).backward(torch.ones(8))
        assert x.grad[0] == float(sys.argv[1]), x.grad
        accumulate, memory = accumulator(), torch.zeros(2, 2, 8)
        torch.compile(lambda x, layer: accumulate(x, layer[1]), fullgraph=True)(x.detach(), memory[1])
        assert memory.sum(2).tolist() == [[0, 0], [0, 8]]
    """
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "TILECORE_TARGET": "cpu"}
    for factor in "23":
        subprocess.run([sys.executable, "-c", code, factor], env=os.environ | paths, check=True, timeout=250)


@pytest.mark.parametrize("kind", ["compiled", "eager", "lazy"])
def test_a_substitute_takes_just_the_calls_that_need_a_gradient(device, run, kind):
    @tilecore.jit
    def eager(A: Vector, B: Vector):
        Out = T.empty((n,), "float32")
        with T.Kernel(n, threads=32) as i:
            Out[i] = A[i] * B[i]
        return Out

    def make(kernel):
        assert isinstance(kernel, tilecore.CompiledKernel)
        return lambda a, b: a * b + 1

    plain = {"compiled": tilecore.compile(product, 2), "eager": eager, "lazy": tilecore.jit(out_idx=2)(lambda: product)}
    twin = plain[kind].with_autograd(make)
    function, (a, b) = run(lambda a, b: (twin() if kind == "lazy" else twin)(a, b)), leaves(device, 5, 5)
    assert_same_gradients(function, lambda a, b: a * b + 1, a, b)
    torch.testing.assert_close(function(a.detach(), b.detach()), a.detach() * b.detach())
    assert plain["compiled"].gradient.backward is None
