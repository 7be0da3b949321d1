import copy
import pathlib
import runpy

import pytest

import tilecore
import tilecore.language as T

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
n = T.dynamic("n")


@T.prim_func
def accumulate(X: T.Tensor((n,), "float32"), scale: T.float32, Total: T.Tensor((n,), "float32")):
    with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
        for i in T.Parallel(32):
            Total[block * 32 + i] += X[block * 32 + i] * scale


@T.prim_func
def spans(
    Starts: T.Tensor((n + 1,), "int32"),
    Unused: T.Tensor((4,), "float32"),
    shift: T.int32,
    Lengths: T.Tensor((n,), "int32"),
    Twice: T.Tensor((n, 2), "float16"),
):
    with T.Kernel(n, threads=32) as k:
        Lengths[k] = Starts[k + 1] - Starts[k] + shift
        for j in T.Parallel(2):
            Twice[k, j] = Starts[k]


def test_a_write_to_an_argument_is_kept_and_ordered(device, compiled):
    kernel = tilecore.compile(accumulate)

    def step(x, total):
        before = total * 1
        kernel(x, 2.0, total)
        scratch = torch.ones_like(x)
        kernel(total, 0.5, scratch)
        return before, scratch + 1

    x, total = torch.arange(40.0, device=device), torch.ones(40, device=device)
    before, after = compiled(step)(x, total)
    torch.testing.assert_close((before, total, after), (torch.ones_like(x), 2 * x + 1, x + 2.5))


def test_outputs_take_their_shapes_from_symbolic_sizes(device, compiled):
    kernel = tilecore.compile(spans, out_idx=[3, 4])

    def step(starts):
        lengths, twice = kernel(starts, None, starts.shape[0])
        return lengths * twice.shape[0], twice.sum(1)

    traced = compiled(step, dynamic=True)
    for count in (5, 9, 12):
        starts = torch.arange(count, dtype=torch.int32, device=device) ** 2
        with torch.compiler.set_stance("default" if count == 5 else "fail_on_recompile"):
            torch.testing.assert_close(traced(starts), step(starts))


def test_torchs_own_checker_accepts_the_operators(device):
    def operator(kernel):
        assert kernel.func is kernel.func
        return getattr(torch.ops.tilecore, f"{kernel.signature.name}_{kernel.report.cache_key[:24]}")

    x, starts = torch.arange(40.0, device=device), torch.arange(6, dtype=torch.int32, device=device)
    mutating = operator(tilecore.compile(accumulate))
    assert [argument.is_write for argument in mutating.default._schema.arguments] == [False, False, True]
    torch.library.opcheck(mutating, (x, 2.0, x + 1))
    torch.library.opcheck(operator(tilecore.compile(spans, out_idx=[3, 4])), (starts, None, 3))


def test_each_kernel_of_a_module_is_its_own_operator(device, compiled):
    class Layer(torch.nn.Module):
        def __init__(self, amount):
            super().__init__()
            self.kernel = adder(amount)

        def forward(self, x):
            return self.kernel(x)

    x = torch.zeros(8, device=device)
    for amount in (1, 2):
        torch.testing.assert_close(compiled(copy.deepcopy(Layer(amount)))(x), x + amount)


@tilecore.jit(out_idx=1)
def adder(amount, size=8):
    @T.prim_func
    def add(X: T.Tensor((size,), "float32"), Y: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(size):
                Y[i] = X[i] + amount

    return add


@tilecore.jit
def row_sums(X, scale=1):
    width = T.const("width")
    X: T.Tensor((n, width), "float32")
    Y = T.empty((n,), "float32")
    with T.Kernel(n, threads=32) as row:
        total = T.alloc_var("float32")
        for j in T.serial(width):
            total += X[row, j]
        Y[row] = total * scale
    return Y


def test_a_lazy_function_may_be_called_while_tracing(device, compiled):
    traced = compiled(lambda x: adder(2, size=x.shape[0])(adder(1, x.shape[0])(x)))
    for size in (8, 16, 24):
        x = torch.rand(size, device=device)
        torch.testing.assert_close(traced(x), x + 3)


def test_a_lazy_function_is_tuned_while_tracing(device, compiled):
    tuned = tilecore.autotune(configs=[{"size": 8}], warmup=0, rep=1, quiet=True)(adder)
    x = torch.rand(8, device=device)
    torch.testing.assert_close(compiled(lambda x: tuned(3)(x))(x), x + 3)


def test_another_function_in_the_same_place_is_traced_again(device, compiled):
    traced, x = compiled(lambda function, x: function(1)(x)), torch.zeros(8, device=device)
    torch.testing.assert_close(traced(adder, x), x + 1)
    torch.testing.assert_close(traced(tilecore.jit(lambda amount: adder.get_tir(amount + 1), out_idx=1), x), x + 2)


def test_an_eager_function_specialises_only_its_constant_sizes(device, compiled):
    traced = compiled(lambda x: row_sums(x + 1, scale=2) + row_sums(x), dynamic=True)
    for shape, may_compile in (((3, 4), True), ((6, 4), False), ((6, 7), True)):
        x = torch.rand(shape, device=device)
        with torch.compiler.set_stance("default" if may_compile else "fail_on_recompile"):
            torch.testing.assert_close(traced(x), (3 * x + 2).sum(1))


def test_the_fused_operation_trains(device):
    example = runpy.run_path(str(pathlib.Path(__file__).parents[3] / "examples" / "train_swiglu.py"))
    example["check_gradients"]()
    losses = example["train"](backend="inductor" if device == "cuda" else "aot_eager")
    assert losses[-1] < losses[0] / 20


@pytest.mark.gpu
def test_a_kernel_runs_in_inductors_cuda_graphs():
    kernel = tilecore.compile(adder.get_tir(1), out_idx=1, target="cuda")
    traced = torch.compile(lambda x: kernel(x * 2) * 3, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.rand(8, device="cuda")
        torch.testing.assert_close(traced(x), (x * 2 + 1) * 3)
