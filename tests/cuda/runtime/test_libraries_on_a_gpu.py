"""Calls that mix the arrays of several libraries, each with a stream of its own, on a real GPU."""

import pytest

import tilecore
import tilecore.language as T
from tilecore.errors import ArgumentError

pytestmark = pytest.mark.gpu

N = 1024
LONG = 50_000_000  # cycles


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def adder(out_idx=None):
    @T.prim_func
    def main(X: T.Tensor((N,), "float32"), W: T.Tensor((N,), "float32"), Y: T.Tensor((N,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(N):
                Y[i] = X[i] + W[i]

    return tilecore.compile(main, out_idx, "cuda")


@pytest.mark.parametrize("default", ["neither", "torch", "cupy"])
@pytest.mark.parametrize(("first", "second"), [("torch", "cupy"), ("cupy", "torch")])
def test_a_launch_follows_one_librarys_work_and_precedes_its_next(torch, cupy, first, second, default):
    of_torch = torch.cuda.default_stream() if default == "torch" else torch.cuda.Stream()
    of_cupy = cupy.cuda.Stream.null if default == "cupy" else cupy.cuda.Stream(non_blocking=True)
    as_torchs = torch.cuda.default_stream() if default == "cupy" else torch.cuda.ExternalStream(of_cupy.ptr)
    streams, views = {"torch": of_torch, "cupy": as_torchs}, {"torch": lambda tensor: tensor, "cupy": cupy.asarray}
    kernel, (x, w, y) = adder(), (torch.zeros(N, device="cuda") for _ in "xwy")
    args = views[first](x), views[second](w), views[second](y)
    for step in range(1, 9):
        late, library = (x, first) if step % 2 else (w, second)
        x.zero_(), w.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[library]):
            torch.cuda._sleep(LONG)
            late.fill_(step)
        with torch.cuda.stream(of_torch), of_cupy:
            kernel(*args)
        with torch.cuda.stream(streams[second]):
            assert (y == step).all()


def test_a_graph_captures_a_call_with_an_array_of_a_library_that_is_not_capturing(torch, cupy):
    kernel, (x, w), graph = adder([2]), (torch.ones(N, device="cuda") for _ in "xw"), torch.cuda.CUDAGraph()
    weights = cupy.asarray(w)
    with torch.cuda.graph(graph):
        y = kernel(x, weights)
        with pytest.raises(ArgumentError, match=r"argument W: .* capturing a graph"):
            kernel(weights, x)
    w.fill_(5)
    graph.replay()
    assert (y == 6).all()


def test_jax_arrays_are_waited_for_and_get_finished_outputs(torch, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")

    @jax.jit
    def slowly(unit, value):
        product = unit
        for _ in range(20):
            product = product @ unit
        return product.sum(0)[:N] * value

    kernel, unit, x = adder([2]), jax.numpy.eye(4096), torch.zeros(N, device="cuda")
    torch.cuda.synchronize()
    for step in range(1, 6):
        with torch.cuda.stream(torch.cuda.Stream()):
            x.fill_(1)
            w = slowly(unit, float(step))
            assert (kernel(x, w) == step + 1).all()
            torch.cuda._sleep(LONG)
            x.fill_(step)
            y = kernel(w, x)
            assert isinstance(y, jax.Array) and (y == 2 * step).all()
            torch.cuda._sleep(LONG)
            y = kernel(x, w + 1)  # JAX would give this temporary's memory to the next array
            for _ in range(4):
                (w + 100).block_until_ready()
            assert (y == 2 * step + 1).all()
