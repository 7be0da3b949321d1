"""Green contexts, graph capture and unloading, on a real GPU."""

import contextlib
import gc

import pytest
from gemm_programs import matmul
from native.handmade import went_native

import tilecore
import tilecore.language as T
from tilecore.errors import ArgumentError

pytestmark = pytest.mark.gpu

n = T.dynamic("n")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def green():
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    pytest.importorskip("torch").zeros(1, device="cuda")
    return contexts.GreenContext.create(num_sms=16, device_id=0)


@pytest.fixture(params=["context", "stream"])
def partition(request, torch, green):
    """The two ways to work in a green context: make it current, or use a stream of it."""
    if request.param == "stream" and not hasattr(green, "Stream"):
        pytest.skip("needs a torch with streams of green contexts")

    @contextlib.contextmanager
    def entered():
        torch.cuda.synchronize()
        with contextlib.ExitStack() as stack:
            if request.param == "stream":
                stack.enter_context(torch.cuda.stream(green.Stream()))
            else:
                green.set_context()
                stack.callback(green.pop_context)
            yield
            torch.cuda.current_stream().synchronize()

    return entered


def adder(constant, **options):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 256), threads=128) as block:
            for i in T.Parallel(256):
                Y[block * 256 + i] = X[block * 256 + i] + constant

    return tilecore.compile(main, [1], "cuda", options)


@pytest.mark.parametrize("earlier_calls", [0, 5])
def test_a_launch_follows_the_work_ahead_of_it_in_a_green_context(torch, partition, earlier_calls):
    kernel, x = adder(100 + earlier_calls), torch.zeros(1000, device="cuda")
    for _ in range(earlier_calls):
        kernel(x)
    with partition():
        for step in range(1, 7):  # in Python, and then in native code
            torch.cuda._sleep(50_000_000)
            x.fill_(step)
            assert (kernel(x) == step + 100 + earlier_calls).all()
        assert went_native(kernel, x)
    assert (kernel(x) == 106 + earlier_calls).all()


@pytest.mark.parametrize(
    ("rows", "depth", "steps"), [(256, 8192, None), (9216, 8192, None), (18432, 8192, 3), (4096, 520, None)]
)
def test_grids_planned_for_the_whole_device_are_right_on_a_part(torch, partition, rows, depth, steps):
    """Split-K, stream-K, a tile queue, and rows that straddle cache lines, which clusters load."""
    count = steps and (lambda s: s.Flags[s.row % 64] + steps)
    program = matmul(rows, 512, depth, tile=(128, 256, 64), threads=256, count=count)
    kernel = tilecore.compile(program, [2], "cuda:sm_90a")
    a, b = (torch.randint(-2, 3, (size, depth), device="cuda").half() for size in (rows, 512))
    flags = torch.arange(64, device="cuda").int()
    expected = kernel(a, b, flags, 0)  # of small integers, so exact in any order
    with partition():
        assert all(torch.equal(kernel(a, b, flags, 0), expected) for _ in range(5))


def test_a_grid_that_synchronises_runs_or_is_refused(torch, partition):
    @T.prim_func
    def main(X: T.Tensor((n,), "int32"), Y: T.Tensor((n,), "int32")):
        with T.Kernel(n, threads=1024) as block:
            if T.get_thread_binding() == 0:
                X[block] = block + 1
            T.sync_grid()
            if T.get_thread_binding() == 0:
                Y[block] = X[n - 1 - block]

    kernel = tilecore.compile(main, [1], "cuda")

    def is_right(blocks):
        return kernel(torch.zeros(blocks, dtype=torch.int32, device="cuda")).tolist() == list(range(blocks, 0, -1))

    assert all(is_right(64) for _ in range(5))
    with partition():
        assert all(is_right(16) for _ in range(5))
        with pytest.raises(ArgumentError, match="multiprocessors of a green context"):
            is_right(64)


@pytest.mark.parametrize("earlier_calls", [0, 5])
def test_an_empty_tensor_is_first_met_under_capture(torch, earlier_calls):
    @T.prim_func
    def main(A: T.Tensor((n, 128), "float16"), C: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 128), "float16"), T.alloc_fragment((128, 128), "float32")
            T.fill(c, earlier_calls)
            for step in T.Pipelined(2, num_stages=2):  # it loads even from an empty tensor
                T.copy(A[step * 64, 0], a)
                T.gemm(a, a, c, transpose_A=True)
            T.copy(c, C)

    kernel, graph = tilecore.compile(main, [1], "cuda"), torch.cuda.CUDAGraph()
    full = torch.ones(128, 128, device="cuda").half()
    for _ in range(earlier_calls):
        kernel(full)
    with torch.cuda.graph(graph):
        torch.full((256,), 60, dtype=torch.uint8, device="cuda")  # leaves rubbish in the memory that comes next
        c = kernel(full[:0])
    for _ in range(2):
        c.fill_(-1)
        graph.replay()
        assert (c == earlier_calls).all()


def test_the_first_call_of_a_sanitized_kernel_is_captured(torch):
    kernel, x, graph = adder(7, **{"tilecore.sanitize": True}), torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kernel(x)
    graph.replay()
    assert (y == 8).all()


@pytest.mark.parametrize(("rows", "steps"), [(256, None), (18432, 3)])
def test_graphs_with_workspaces_replay_side_by_side(torch, rows, steps):
    count = steps and (lambda s: s.Flags[s.row % 64] + steps)
    program = matmul(rows, 512, 8192, tile=(128, 256, 64), threads=256, count=count)
    kernel, flags = tilecore.compile(program, [2], "cuda:sm_90a"), torch.arange(64, device="cuda").int()
    b, *inputs = (torch.randint(-2, 3, (size, 8192), device="cuda").half() for size in (512, rows, rows, rows))
    graphs, streams, results = [torch.cuda.CUDAGraph() for _ in inputs], [torch.cuda.Stream() for _ in inputs], []
    for graph, a in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            results.append(kernel(a, b, flags, 0))
    expected = [kernel(a, b, flags, 0) for a in inputs]
    torch.cuda.synchronize()
    for _ in range(10):
        for graph, stream, result in zip(graphs, streams, results, strict=True):
            with torch.cuda.stream(stream):
                result.zero_()
                graph.replay()
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


def test_unloading_spares_queued_launches_and_graphs(torch):
    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    captured, dying, first_under_capture, queued, last = (adder(200 + number) for number in range(5))
    assert went_native(captured, x) and went_native(dying, x)
    with torch.cuda.graph(graph):
        del dying
        gc.collect()
        y = first_under_capture(captured(x))
    torch.cuda._sleep(2_000_000_000)
    z = queued(x)
    del captured, first_under_capture, queued
    gc.collect()
    assert (last(x) == 205).all() and (z == 204).all()
    graph.replay()
    assert (y == 403).all()
