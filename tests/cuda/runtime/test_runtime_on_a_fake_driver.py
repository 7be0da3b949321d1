"""What the CUDA runtime asks of the driver, from Python and from the native launcher alike."""

import gc
import itertools
import multiprocessing
import os
import struct
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import attrs
import fake_gpu
import pytest
from fake_gpu import GREEN_STREAM, Array, CuPyArray, Guest, Plain, counter, launches
from native.handmade import signature, size, tensor, went_native

import tilecore
import tilecore.language as T
from tilecore import unaligned
from tilecore.backend import Artifact, Binary, Source
from tilecore.context import Target
from tilecore.errors import ArgumentError, TileError
from tilecore.ir import build
from tilecore.targets import resolve_target
from tilecore_cuda import runtime
from tilecore_cuda.isa import TensorMap
from tilecore_cuda.plan import LaunchPlan
from tilecore_cuda.runtime import contexts, driver
from tilecore_native import arrays

n = size("n")
X, Y = tensor("X", (n, 8)), tensor("Y", (n, 8))


def plan(symbol, args, grid=(n,), when=build.TRUE, shared=0, **options):
    return LaunchPlan(symbol, tuple(args), build.shape_of(grid), 128, shared, when, **options)


def load(calling, *plans, cubin=None):
    cubin = cubin or " ".join(each.symbol for each in plans).encode()
    return runtime.load(Artifact(Target("cuda", "sm_90a"), calling, Source("", plans), Binary(cubin)))


def both_ways(kernel, *args):
    """The launches of a call, which must be the same in Python and in native code."""
    kernel(*args)
    portable = launches()
    assert went_native(kernel, *args)
    assert launches()[-len(portable) :] == portable
    return portable


def the_device_is_usable_and_knows_its_architecture():
    assert runtime.is_usable() and runtime.device_arch() == "sm_90a"
    with contexts.using(1):
        assert runtime.device_arch() == "sm_80"


def a_gpu_that_is_of_no_use_leaves_the_cpu_as_the_default_and_says_why():
    with mock.patch.dict(os.environ, TILECORE_TARGET=""):
        assert resolve_target().kind == "cuda"
        obstacles = {
            "does not compile for the architecture 'sm_70'": {"device_arch": lambda: "sm_70"},
            "older than CUDA 12": {"version": lambda: 11080, "start": driver.start.__wrapped__},
        }
        for reason, changes in obstacles.items():
            with mock.patch.multiple(driver, **changes), pytest.warns(RuntimeWarning, match=reason):
                assert resolve_target().kind == "cpu"


def the_scratch_of_foreign_arrays_is_taken_and_freed_in_their_stream():
    class Foreign(Plain):
        __dlpack_c_exchange_api__ = Array.__dlpack_c_exchange_api__

    kernel = load(signature(X, scratch=[Y]), plan("k_ww", (X, Y)))
    for stream in range(16, 21):
        x, fake_gpu.streams[0] = Foreign((stream, 8)), stream
        kernel(x)
        assert [counter(name).value for name in ("bytes_taken", "taken_on", "freed_on")] == [
            32 * stream,
            stream,
            stream,
        ]
        assert launches()[0]["args"] == [x.address, 4096]


def a_launch_gets_its_grid_arguments_and_stream():
    gain, count = size("gain", "float32"), size("count", "int64")
    grid = (build.ceildiv(n, 2), 3)
    kernel = load(signature(X, gain, count), plan("k_whwh", (X, gain, count, n), grid, shared=100_000))
    x, fake_gpu.streams[0] = Array((5, 8)), 0xABCDEF0123
    [launch] = both_ways(kernel, x, 1.5, -2)
    assert launch == {
        "name": "k_whwh", "device": 0, "stream": 0xABCDEF0123, "shared": 100_000, "grid": [3, 3, 1],
        "block": [128, 1, 1], "args": [x.address, *struct.unpack("I", struct.pack("f", 1.5)), 2**64 - 2, 5],
    }  # fmt: skip
    fake_gpu.streams[0] = 16
    kernel(Array((9, 8)), 0.0, 0)
    assert [(each["stream"], each["grid"][0]) for each in launches()] == [(16, 5)]


def launch_attributes_and_residency_reach_the_driver():
    room = size("room")
    first = plan("a_h", (room,), (room,), resident=room, cluster=(2,), dependent=True)
    second = plan("b_h", (room,), (build.minimum(room, 1000),), shared=200_000, resident=room, cooperative=True)
    a, b = both_ways(load(signature(X), first, second), Array((5, 8)))
    assert (a["grid"], a["args"], a["cluster"], a["dependent"]) == ([120, 1, 1], [120], [2, 1, 1], 1)
    assert (b["grid"], b["args"], b["cooperative"], "cluster" in b) == ([264, 1, 1], [264], 1, False)


def a_launch_is_skipped_by_its_condition_or_an_empty_grid():
    odd = build.eq(build.floormod(n, 2), 1)
    kernel = load(signature(X), plan("odd_", (), when=odd), plan("some_", (), (build.sub(n, 2),)))
    for _ in range(3):
        for rows, expected in {0: [], 1: ["odd_"], 2: [], 3: ["odd_", "some_"], 4: ["some_"]}.items():
            kernel(Array((rows, 8)))
            assert [each["name"] for each in launches()] == expected


def a_descriptor_is_reused_only_for_the_same_address_and_shape():
    m = size("m")
    A = tensor("A", (n, m), "float16")
    spec = TensorMap(A, (m, n), (build.mul(m, 2),), (64, 32), 128)
    kernel, a = load(signature(A), plan("k_m", (spec,), (1,))), Array((4, 64), "float16")
    [launch] = both_ways(kernel, a)
    assert launch["args"] == [["float16", a.address, 128, [64, 0, 64], [4, 128, 32]]]
    before = counter("encodings").value
    kernel(a)
    assert counter("encodings").value == before

    b, a.host = Array((4, 64), "float16"), a.host.reshape(8, 32)
    for array, axes in ((a, [[32, 0, 64], [8, 64, 32]]), (b, [[64, 0, 64], [4, 128, 32]])):
        kernel(array)
        assert launches()[-1]["args"] == [["float16", array.address, 128, *axes]]
    for _ in range(2):
        with pytest.raises(TileError, match=r"describing A .* strides of \(6,\) bytes"):
            kernel(Array((4, 3), "float16"))
    kernel(Array((1, 3), "float16"))
    kernel(Array((0, 64), "float16"))
    assert [each["args"][0][3:] for each in launches()] == [[[3, 0, 64], [1, 16, 32]], [[1, 0, 64], [1, 16, 32]]]


def threads_that_share_a_kernel_each_get_their_own_descriptor():
    A = tensor("A", (n, 64), "float16")
    spec = TensorMap(A, (build.const(64), n), (build.const(128),), (64, 32), 128)
    kernel = load(signature(A), plan("k_mww", (spec, A, n), (1,)))
    assert went_native(kernel, Array((2, 64), "float16"))

    def launch_many(rows):
        fake_gpu.make_current(0)
        own = [Array((rows + more, 64), "float16") for more in (0, 8)]
        for step in range(400):
            kernel(own[step // 2 % 2])

    counter("racing").value = 1
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(launch_many, range(2, 6)))
    finally:
        counter("racing").value = 0


def outputs_and_scratch_are_allocated_on_the_device_of_the_inputs():
    scratch = tensor("S", (n,))
    kernel = load(signature(X, Y, outputs=[1], scratch=[scratch]), plan("k_www", (X, Y, scratch)))
    for device in (0, 1, 0, 1) * 3:
        y = kernel(Array((3, 8), device=device))
        [launch] = launches()
        assert (y.device, y.host.shape, launch["device"], launch["args"][1]) == (device, (3, 8), device, y.address)
        assert len(set(launch["args"])) == 3 and driver.current_device() == 0
    assert went_native(kernel, Array((3, 8)))


def a_new_thread_launches_and_keeps_no_context():
    kernel, x = load(signature(X), plan("k_w", (X,))), Array((3, 8))
    expected = both_ways(kernel, x)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(kernel, x).result()
        assert thread.submit(lambda: int(driver.call("cuCtxGetCurrent"))).result() == 0
    assert launches() == expected


def an_array_without_the_c_interface_takes_the_default_stream():
    kernel, x = load(signature(X), plan("k_w", (X,))), Plain((3, 8))
    assert not went_native(kernel, x)
    assert {(each["stream"], *each["args"]) for each in launches()} == {(0, x.address)}


def steps():
    """What the driver was asked for, less repeats: a launch's stream, or (a stream that waits, the one waited for)."""
    found = ((each["stream"], each["for"]) if "for" in each else each["stream"] for each in launches())
    assert counter("events").value == 0
    return [step for step, _ in itertools.groupby(found)]


def a_producer_is_told_the_stream_of_the_launch():
    kernel = load(signature(X, Y), plan("k_ww", (X, Y)))
    for fake_gpu.streams[0], told in [(0, 1), (2, 2), (16, 16)] * 3:
        kernel(Array((3, 8)), y := Plain((3, 8)))
        assert y.told == [told]
    kernel(x := Plain((3, 8)), y := Plain((3, 8)))
    assert x.told == y.told == [1]


def memory_that_no_stream_guards_is_held_until_the_launch_has_ended():
    kernel, y, freed = load(signature(X, Y), plan("k_ww", (X, Y))), Plain((3, 8)), threading.Event()
    weakref.finalize(y.host, freed.set)
    counter("busy").value = 1
    try:
        kernel(Array((3, 8)), y)
        del y
        assert not freed.wait(0.05)
    finally:
        counter("busy").value = 0
    assert any(freed.wait(0.01) for _ in range(6000))  # with no GIL, the thread that made an object frees it


def a_launch_stands_between_the_work_of_another_librarys_stream():
    kernel = load(signature(X, Y, written=[Y]), plan("k_ww", (X, Y)))
    # The two libraries' streams, and what must happen.
    cases = [(16, 24, [(16, 24), 16, (24, 16)]), (0, 24, [(1, 24), 0, (24, 1)]), (16, 0, [(16, 1), 16, (1, 16)])]
    cases += [(16, 16, [16]), (0, 0, [0]), (2, 0, [(2, 1), 2, (1, 2)])]
    for kind in (CuPyArray, Guest):
        for fake_gpu.streams[0], kind.stream, expected in cases * 3:  # by the end, in native code too
            kernel(Array((3, 8)), kind((3, 8)))
            assert steps() == expected
    fake_gpu.streams[0], CuPyArray.stream = GREEN_STREAM, 24
    kernel(CuPyArray((3, 8)), Array((3, 8)))
    assert steps() == [(24, GREEN_STREAM), 24, (GREEN_STREAM, 24)]


def libraries_that_share_a_stream_stay_in_native_code():
    kernel = load(signature(X, Y), plan("k_ww", (X, Y)))
    fake_gpu.streams[0] = Guest.stream = 16
    assert went_native(kernel, Array((3, 8)), Guest((3, 8))) and steps() == [16]


def outputs_that_another_library_makes_are_ordered_in_its_stream():
    kernel, fake_gpu.streams[0] = load(signature(X, Y, outputs=[1]), plan("k_ww", (X, Y))), 16
    with mock.patch.object(arrays, "default_library", lambda device: arrays.library_of(Array((1,)))):
        kernel(Plain((3, 8)))
    assert steps() == [(1, 16), 0, (16, 1)]


def a_capture_waits_for_no_stream_outside_it():
    kernel = load(signature(X, Y), plan("k_ww", (X, Y)))
    for kind in (CuPyArray, Guest, Plain) * 4:
        with fake_gpu.capture(77):
            kernel(Array((3, 8)), y := kind((3, 8)))
        assert steps() == [77] and 77 not in y.told


def a_call_that_would_miss_another_librarys_capture_is_refused():
    kernel = load(signature(X, Y), plan("k_ww", (X, Y)))
    for kind in (CuPyArray, Guest, Plain):
        with fake_gpu.capture(77), pytest.raises(ArgumentError, match=r"argument Y: .* capturing a graph"):
            kernel(kind((3, 8)), Array((3, 8)))
    assert steps() == []


def a_refused_call_launches_nothing():
    kernel = load(signature(X, Y), plan("a_", ()), plan("b_", (), (1, n)))
    both_ways(kernel, Array((3, 8)), Array((3, 8)))
    refusals = {
        "Y: expected an array on cuda:0, as X is, got one on cuda:1": (Array((3, 8)), Array((3, 8), device=1)),
        "X: expected an array on a CUDA device, got one on cpu": (Array((3, 8)).host, Array((3, 8))),
        "Y: expected dtype float32, got int32": (Array((3, 8)), Array((3, 8), "int32")),
        r"grid of \(1, 70000, 1\) blocks exceeds": (Array((70000, 8)), Array((70000, 8))),
    }
    for message, args in refusals.items():
        with pytest.raises(ArgumentError, match=message):
            kernel(*args)
    assert launches() == []


def the_drivers_refusals_are_explained():
    with pytest.raises(TileError, match=r'compiled for sm_90a, but cuda:1 needs the target "cuda:sm_80"'):
        load(signature(X), plan("k_", ()), cubin=b"hopper only")(Array((1, 8), device=1))
    with pytest.raises(TileError, match="needs 300000 bytes of shared memory; cuda:0 has 232448"):
        load(signature(X), plan("k_", (), shared=300_000))(Array((1, 8)))
    kernel = load(signature(X), plan("k_", ()))
    for _ in range(2):
        counter("launch_status").value = 700
        with pytest.raises(TileError, match=r"launching main failed: fake text \(FAKE_NAME\)"):
            kernel(Array((1, 8)))
        counter("launch_status").value = 0
        assert went_native(kernel, Array((1, 8)))


def a_call_stays_in_the_callers_context_and_fits_its_grid_to_it():
    room, x = size("room"), Array((5, 8))
    plans = plan("a_", (), (room,), resident=room), plan("b_", (), (room,), resident=room, cluster=(4,))
    kernel = load(signature(X), *plans)
    # The current context and stream; the green context that must run the launches, and their grids.
    cases = [(0, 0, None, [264, 240]), (2, 0, 0, [32, 32]), (3, 0, 1, [64, 64]), (0, GREEN_STREAM + 1, 1, [64, 64])]
    cases += [(2, GREEN_STREAM, 0, [32, 32]), (2, 16, None, [264, 240]), (0, 16, None, [264, 240])]
    for context, fake_gpu.streams[0], green, grids in cases * 2:  # the second time, every native launcher exists
        fake_gpu.make_current(context)
        found = both_ways(kernel, x)
        assert [(each.get("green"), each["grid"][0]) for each in found] == [(green, grid) for grid in grids]
        assert driver.call("cuCtxGetCurrent") == fake_gpu.driver().context_at(context)

    fake_gpu.make_current(2)
    fake_gpu.streams[0], counter("green_sizes").value = 0, 8  # another green context, with the same handle
    assert both_ways(kernel, x)[0]["grid"][0] == 16
    counter("green_sizes").value = 16
    kernel(Array((5, 8), device=1))
    assert {(each["device"], each.get("green")) for each in launches()} == {(1, None)}


def a_driver_from_before_green_contexts_serves():
    counter("version").value, fake_gpu.streams[0] = 12020, 16
    driver.version.cache_clear()
    try:
        assert both_ways(load(signature(X), plan("k_", ())), Array((5, 8)))[0]["stream"] == 16
    finally:
        counter("version").value = 13000
        driver.version.cache_clear()


def a_grid_that_synchronises_is_refused_where_it_cannot_all_run():
    kernel = load(signature(X), plan("first_", ()), plan("sync_", (), (n, 2), cooperative=True))
    both_ways(kernel, Array((132, 8)))
    fake_gpu.make_current(2)
    both_ways(kernel, Array((16, 8)))
    with pytest.raises(ArgumentError, match=r"all 34 blocks .* only 32 fit on the 16 multiprocessors of a green"):
        kernel(Array((17, 8)))
    assert launches() == []


def an_empty_tensor_met_under_capture_gets_zeros_in_the_stream():
    A, B = (tensor(name, (n, 64), "float16") for name in "AB")
    maps = [TensorMap(each, (build.const(64), n), (build.const(128),), (64, 32), 128) for each in (A, B)]
    kernel = load(signature(A, B, written=[B]), plan("k_mm", maps, (1,)))
    with fake_gpu.capture(77):
        kernel(Array((0, 64), "float16"), Array((0, 64), "float16"))
    [launch] = launches()
    assert counter("zeroed_on").value == 77 and launch["args"][1][1] - launch["args"][0][1] == 128


def libraries_after_a_load():
    gc.collect()
    load(signature(X), plan("k_", ()), cubin=b"probe")(Array((1, 8)))
    return counter("libraries").value


def the_code_of_dead_kernels_is_unloaded():
    before, x = libraries_after_a_load(), Array((3, 8))
    kernels = [load(signature(X), plan("k_", ()), cubin=b"%d" % (number // 2)) for number in range(10)]
    assert all(went_native(kernel, x) for kernel in kernels)
    assert libraries_after_a_load() == before + 5
    del kernels[1:]
    assert libraries_after_a_load() == before + 1
    assert went_native(kernels[0], x)


def captured_code_stays_and_nothing_is_unloaded_under_capture():
    before, x = libraries_after_a_load(), Array((3, 8))
    fresh, warm, dying = (load(signature(X), plan("k_", ()), cubin=name) for name in (b"fresh", b"warm", b"dying"))
    fake_gpu.streams[0] = 77
    assert went_native(warm, x) and went_native(dying, x)
    with fake_gpu.capture(77):
        del dying
        gc.collect()
        fresh(x), warm(x)
        with mock.patch.object(contexts.Place, "of", side_effect=AssertionError):
            warm(x)  # it is pinned, so native code takes the call
    del fresh, warm
    assert libraries_after_a_load() == before + 2


def kernels_that_share_a_cubin_keep_their_shared_memory():
    large, small = (load(signature(X), plan("k_", (), shared=size), cubin=b"same") for size in (200_000, 60_000))
    for kernel in (large, small, large):
        kernel(Array((1, 8)))
    assert [each["shared"] for each in launches()] == [200_000, 60_000, 200_000]


def odd_views_reach_their_version_in_native_code_and_others_stay():
    @T.prim_func
    def main(X: T.Tensor((512,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(512):
                X[i] = X[i] + 1

    def compiled(recipe):  # the fake reads a function's parameters from its name
        kernel, name = real(recipe), "odd_w" if recipe.kernel.unaligned else "even_w"
        source = Source("", (attrs.evolve(kernel.artifact.source.plan[0], symbol=name),))
        artifact = attrs.evolve(kernel.artifact, source=source, binary=Binary(name.encode()))
        return tilecore.CompiledKernel(artifact, kernel.report, recipe)

    real, even, odd = unaligned.cached_or_built, Array((512,)), Array((513,))
    odd.host = odd.host[1:]
    with mock.patch.object(unaligned, "cached_or_built", compiled):
        kernel = compiled(tilecore.compile(main, target="cuda:sm_90a").recipe)
        for array, name in [(odd, "odd_w"), (even, "even_w")] * 2:
            assert went_native(kernel, array) or went_native(kernel, array)  # a version counts its own calls
            assert {(each["name"], *each["args"]) for each in launches()} == {(name, array.host.ctypes.data)}


def run(case):
    fake_gpu.make_current(0)
    fake_gpu.streams[0] = CuPyArray.stream = Guest.stream = 0
    launches()
    try:
        case()
    except pytest.fail.Exception as failure:
        raise AssertionError(str(failure)) from None


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    """A process of its own has the fake, so that no other test believes in a GPU."""
    if not (library := fake_gpu.build(tmp_path_factory.mktemp("driver"))):
        pytest.skip("needs a C compiler and cuda.h")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), fake_gpu.install, (library,)) as pool:
        yield pool


@pytest.mark.parametrize(
    "case",
    [
        the_device_is_usable_and_knows_its_architecture,
        a_gpu_that_is_of_no_use_leaves_the_cpu_as_the_default_and_says_why,
        a_launch_gets_its_grid_arguments_and_stream,
        launch_attributes_and_residency_reach_the_driver,
        a_launch_is_skipped_by_its_condition_or_an_empty_grid,
        a_descriptor_is_reused_only_for_the_same_address_and_shape,
        threads_that_share_a_kernel_each_get_their_own_descriptor,
        outputs_and_scratch_are_allocated_on_the_device_of_the_inputs,
        the_scratch_of_foreign_arrays_is_taken_and_freed_in_their_stream,
        a_new_thread_launches_and_keeps_no_context,
        an_array_without_the_c_interface_takes_the_default_stream,
        a_producer_is_told_the_stream_of_the_launch,
        memory_that_no_stream_guards_is_held_until_the_launch_has_ended,
        a_launch_stands_between_the_work_of_another_librarys_stream,
        libraries_that_share_a_stream_stay_in_native_code,
        outputs_that_another_library_makes_are_ordered_in_its_stream,
        a_capture_waits_for_no_stream_outside_it,
        a_call_that_would_miss_another_librarys_capture_is_refused,
        a_refused_call_launches_nothing,
        the_drivers_refusals_are_explained,
        a_call_stays_in_the_callers_context_and_fits_its_grid_to_it,
        a_driver_from_before_green_contexts_serves,
        a_grid_that_synchronises_is_refused_where_it_cannot_all_run,
        an_empty_tensor_met_under_capture_gets_zeros_in_the_stream,
        the_code_of_dead_kernels_is_unloaded,
        captured_code_stays_and_nothing_is_unloaded_under_capture,
        kernels_that_share_a_cubin_keep_their_shared_memory,
        odd_views_reach_their_version_in_native_code_and_others_stay,
    ],
)
def test_that(process, case):
    process.submit(run, case).result()
