"""What only Inductor gets wrong. On the CPU these graphs hold nothing but kernels, so it has little C++ to build."""

import pytest
from core.torch_ops.torch_kernels import accumulator, affine_function, n, scaler

import tilecore
import tilecore.language as T

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
Cache = T.StridedTensor((n, 8), (T.dynamic("pitch"), 1), "float32")


@tilecore.jit
def append(X: T.Tensor((8,), "float32"), K: Cache, V: Cache, position: T.int32):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(8):
            K[position, i], V[position, i] = X[i], -X[i]


def two_layers(x, k, v, other_k, other_v, position):
    append(x, k, v, position)
    append(x, other_k, other_v, position + 1)


#: A function of (x, *views, position), and the views that it takes of a cache of shape (2, 2, rows, 8).
CASES = {
    "separate inputs": (two_layers, lambda c: (c[0, 0], c[0, 1], c[1, 0], c[1, 1])),
    "interleaved inputs": (append, lambda c: (c.view(-1, 2, 8)[:, 0], c.view(-1, 2, 8)[:, 1])),
    "views made in the graph": (lambda x, c, at: two_layers(x, *c[0].unbind(), c[1, 0], c[1, 1], at), lambda c: (c,)),
    "views of an input that is a view": (lambda x, c, at: append(x, c[0], c[1], at), lambda c: (c[1],)),
    "one of each": (lambda x, k, c, at: append(x, k, c[1], at), lambda c: (c[0, 0], c[1])),
}


@pytest.mark.parametrize("mode", ["static", "dynamic", "inference"])
@pytest.mark.parametrize("case", CASES)
def test_views_of_one_allocation_are_written_where_they_are(device, case, mode):
    function, views = CASES[case]
    with torch.inference_mode(mode == "inference"):
        x, cache, expected = torch.rand(8, device=device), *(torch.zeros(2, 2, 50, 8, device=device) for _ in range(2))
        function(x, *views(expected), 3)
        traced = torch.compile(lambda *args: function(*args), fullgraph=True, dynamic=mode == "dynamic")
        _, [code] = pytest.importorskip("torch._inductor.utils").run_and_get_code(traced, x, *views(cache), 3)
    assert expected.any() and torch.equal(cache, expected)
    assert "torch.ops.tilecore.append" in code and " = empty_strided" not in code.partition("def call(")[2]


def test_a_write_to_a_slice_that_moves_does_not_trace_again(device):
    accumulate, x, memory = accumulator(), torch.ones(8, device=device), torch.zeros(64, device=device)
    traced = torch.compile(lambda x, memory, at: accumulate(x, memory[at : at + 8]), fullgraph=True, dynamic=True)
    for at in (16, 24, 48):
        with torch.compiler.set_stance("default" if at == 16 else "fail_on_recompile"):
            traced(x, memory, at)
    assert memory[::8].tolist() == [0, 0, 1, 1, 0, 0, 1, 0]


def test_a_float_that_changes_does_not_trace_again(device):
    scale, x = scaler(), torch.ones(8, device=device)
    traced = torch.compile(lambda x, factor: scale(x, factor), fullgraph=True)
    for step in range(1, 6):
        with torch.compiler.set_stance("default" if step < 3 else "fail_on_recompile"):
            assert traced(x, step / 4)[0] == step / 4


@pytest.mark.gpu
def test_cuda_graphs_replay_each_kind_of_kernel_with_new_data(monkeypatch):
    monkeypatch.setenv("TILECORE_TARGET", "cuda")
    torch.compiler.reset()
    affine, accumulate, total = affine_function(), accumulator(), torch.zeros(32, device="cuda")
    tuned = tilecore.autotune(configs=[{"block": 32}, {"block": 64}], warmup=1, rep=1, quiet=True)(affine_function())
    torch._dynamo.mark_static_address(total)

    def step(x):
        y = tuned(affine(x + 1, 2.0, x[0]), 3.0)
        accumulate(y.view(-1), total)
        return y - 1

    traced, expected = torch.compile(step, fullgraph=True, mode="reduce-overhead"), torch.zeros(32, device="cuda")
    torch._dynamo.utils.counters.clear()
    for _ in range(5):
        x = torch.rand(4, 8, device="cuda")
        y = (2 * (x + 1) + x[0]) * 3
        expected += y.view(-1)
        torch.testing.assert_close((traced(x), total), (y - 1, expected))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize("convert", [float, lambda value: torch.tensor(value, device="cuda")], ids=["float", "tensor"])
def test_cuda_graphs_do_not_keep_a_scalar_that_changes(monkeypatch, convert):
    monkeypatch.setenv("TILECORE_TARGET", "cuda")
    torch.compiler.reset()
    scale, x = scaler(), torch.ones(8, device="cuda")
    traced = torch.compile(lambda x, factor: scale(x + 1, factor) + 1, fullgraph=True, mode="reduce-overhead")
    assert [traced(x, convert(step / 4))[0].item() for step in range(1, 8)] == [step / 2 + 1 for step in range(1, 8)]
