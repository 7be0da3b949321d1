"""`differentiable` under autograd, `torch.compile` and `torch.func`."""

import pickle

import pytest

import tilecore
import tilecore.language as T
from tilecore.errors import TileError
from tilecore_autodiff import differentiable, programs

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "error::tilecore.errors.GradientWarning")
n = T.dynamic("n")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return request.param


@differentiable
@tilecore.jit
def pooled(X, W, rate: T.float32, Bias=None, chunk=16):
    """Two results, of which one is a loop's."""
    X: T.Tensor((n, 32), "float32")
    W: T.Tensor((32,), "float32")
    Bias: T.Tensor((n,), "float32") | None
    Y, Sums = T.empty((n,), "float32"), T.empty((n,), "float32")
    with T.Kernel(n, threads=32) as row:
        total = T.zeros(1)
        for k in range(32 // chunk):
            total += (X[row, k * chunk : (k + 1) * chunk] * W[k * chunk : (k + 1) * chunk]).sum(keepdim=True)
        Y[row], Sums[row] = T.tanh(total[0] * rate) + (0 if Bias is None else Bias[row]), total[0]
    return Y, Sums


def formula(x, w, rate, Bias=0):
    return (x @ w * rate).tanh() + Bias, x @ w


def leaves(device, rows=5):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 32), (32,))]


def assert_same_gradients(function, reference, *inputs):
    results, wanted = [each(*inputs) for each in (function, reference)], [each for each in inputs if each.requires_grad]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), wanted) for each in results), rtol=1e-4, atol=1e-4)


def test_an_unused_result_an_optional_tensor_and_a_scalar(device):
    assert_same_gradients(
        lambda *given: pooled(*given, 0.1)[0], lambda *given: formula(*given, 0.1)[0], *leaves(device)
    )
    rate, bias = torch.tensor(0.1, requires_grad=True), torch.randn(5, device=device, requires_grad=True)
    assert_same_gradients(
        lambda *given: sum(pooled(*given)), lambda *given: sum(formula(*given)), *leaves(device), rate, bias
    )


def test_only_the_gradients_that_are_needed_are_derived(device, monkeypatch):
    derived, original = [], programs.derivative_of
    monkeypatch.setattr(programs, "derivative_of", lambda *given: derived.append(given[1]) or original(*given))
    function, (x, w) = differentiable(pooled), leaves(device)
    function(x.detach(), w.detach(), 0.1)
    for _ in range(2):
        function(x.detach(), w, 0.1)[1].sum().backward()
    assert [[param.name for param in wrt] for wrt in derived] == [["W"]]
    torch.testing.assert_close(w.grad, 2 * x.sum(0))


def test_under_torch_compile_with_sizes_that_change(device):
    def step(x, w):
        return pooled(x * 2, w, 0.1)[0].square()

    compiled = torch.compile(
        step, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for rows in (5, 9):
        assert_same_gradients(compiled, lambda x, w: formula(x * 2, w, 0.1)[0].square(), *leaves(device, rows))


def test_under_function_transforms(device):
    x, w = (each.detach() for each in leaves(device))
    found, wanted = (
        torch.func.grad(lambda *given, f=f: f(*given, 0.1)[0].sum(), (0, 1))(x, w) for f in (pooled, formula)
    )
    torch.testing.assert_close(found, wanted)


def test_a_second_derivative_is_an_error_and_not_zero(device):
    x, w = leaves(device)
    (d_x,) = torch.autograd.grad(pooled(x, w, 0.1)[0].sum(), x, create_graph=True)
    with pytest.raises(TileError, match="no second derivative"):
        (d_x.square().sum() + x.sum()).backward()


def scaling():
    @T.prim_func
    def main(W: T.Tensor((32,), "float32"), State: T.Tensor((32,), "float32"), Old: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            Old[:] = State
            State[:] *= W

    return main


@pytest.mark.parametrize("kind", ["pickled", "lazy and compiled"])
def test_a_kernel_that_writes_its_argument(device, kind):
    lazy = differentiable(tilecore.jit(out_idx=2, target=device)(scaling), of="State")
    tilecore.compile(scaling(), 2, device)  # so that the forward pass comes from the cache, with other buffers
    kernel = pickle.loads(pickle.dumps(lazy()))

    def step(w, start):
        state = start + 1
        old = (kernel if kind == "pickled" else lazy())(w, state)
        return state * old

    step = step if kind == "pickled" else torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same_gradients(
        step, lambda w, start: (start + 1) * w * (start + 1).detach(), *(leaves(device)[1] for _ in range(2))
    )


def test_one_tensor_for_an_input_and_an_output(device):
    @T.prim_func
    def sine(X: T.Tensor((32,), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            Y[:] = T.sin(X)

    kernel = differentiable(tilecore.compile(sine, target=device))
    assert_same_gradients(lambda x: kernel(y := x * 2, y) or y, lambda x: (x * 2).sin(), leaves(device)[1])


def test_it_takes_only_what_has_a_program():
    with pytest.raises(TileError, match="compile it"):
        differentiable(scaling())
    with pytest.raises(TileError, match="no program"):
        differentiable(pickle.loads(pickle.dumps(tilecore.compile(scaling(), 2, "interp"))))


@pytest.mark.parametrize("width", [1, 10])
@pytest.mark.parametrize("is_maximum", [False, True])
def test_an_atomic_update_by_a_tile_counts_once_however_small_the_tile(is_maximum, width):
    @differentiable
    @tilecore.jit
    def combined(X: T.Tensor((4, width), "float32")):
        Y = T.empty(width, "float32")
        with T.Kernel(1):
            T.fill(Y, 0)
        with T.Kernel(4) as block:
            (T.atomic_max if is_maximum else T.atomic_add)(Y[0:width], T.exp(X[block, :]))
        return Y

    x = torch.randn(4, width, requires_grad=True)
    assert_same_gradients(combined, lambda x: x.exp().amax(0) if is_maximum else x.exp().sum(0), x)
