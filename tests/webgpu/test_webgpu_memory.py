"""Elements that share a word, atomics, pointers, and the limits on grids, bindings and loops."""

import numpy as np
import pytest
from machines import ints, same
from pass_kit import small

import tilecore
import tilecore.language as T
from tilecore.errors import ArgumentError, UnsupportedError
from tilecore_webgpu import to_device


@pytest.mark.parametrize("dtype", ["int8", "float16", "bool"])
def test_blocks_write_neighbours_within_a_word(webgpu, dtype):
    @T.prim_func
    def main(X: T.Tensor((301,), dtype), Y: T.Tensor((301,), dtype)):
        with T.Kernel(3, threads=128) as block:
            tile = T.alloc_shared((99,), dtype)
            for i in T.Parallel(99):
                tile[i] = X[3 * i + block]
            for i in T.Parallel(99):
                Y[3 * i + block + 1] = tile[98 - i]

    x, y = ints(301, dtype), ints(303, dtype, seed=1)
    want = y.copy()
    want[2:299] = x[:297].reshape(99, 3)[::-1].ravel()
    webgpu.run(main, x, y[1:302])
    same(y, want)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
def test_elements_of_four_bits(webgpu, dtype):
    @T.prim_func
    def main(X: T.Tensor((64,), dtype), Wide: T.Tensor((64,), "float32"), Y: T.Tensor((64,), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                Wide[i] = X[i]
                Y[63 - i] = T.cast(X[i], "float32") * 0.75

    x = np.arange(0, 256, 8, dtype="uint8") + np.arange(32, dtype="uint8") % 8
    for got, want in zip(webgpu.run(main, x, out_idx=[1, 2]), tilecore.compile(main, [1, 2], "interp")(x), strict=True):
        same(got, want)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "uint32", "int64", "float64"])
def test_atomics_that_wgsl_lacks(webgpu, dtype):
    @T.prim_func
    def main(X: T.Tensor((4, 48), dtype), Sum: T.Tensor((3,), dtype), Max: T.Tensor((3,), dtype)):
        with T.Kernel(4, threads=64) as block:
            table = T.alloc_shared((3,), dtype)
            T.clear(table)
            for i in T.Parallel(48):
                T.atomic_add(table[i % 3], X[block, i])
                T.atomic_max(Max[i % 3], X[block, i])
            T.atomic_add(Sum, table)

    x = ints((4, 48), dtype, 0, 3)
    x[2, 7] = 9
    _, total, peak = webgpu.run(main, x, *(np.zeros(3, x.dtype) for _ in range(2)))
    same(total, x.astype("float64").reshape(-1, 3).sum(0))
    same(peak, [2, 9, 2])


def test_an_adapter_that_may_not_store_part_of_a_vector_gets_words(webgpu):
    def body(X, Y, n, tx):
        tile = T.alloc_shared((256,), "int32")
        T.copy(X, tile)
        tile[tx * 3] = n
        T.copy(tile, Y)

    kernel = tilecore.compile(small(body, length=256), target="webgpu:portable")
    x, y = ints(256, "int32"), np.zeros(256, "int32")
    kernel(x, y, 77)
    x[:96:3] = 77
    same(y, x)
    assert "tile_: array<u32, 256>" in kernel.get_kernel_source() and "X_: array<vec4u>" in kernel.get_kernel_source()


@T.prim_func
def through_pointers(source: T.ptr, result: T.ptr, first: T.int32):
    with T.Kernel(1, threads=32):
        whole = T.make_tensor(source, (4, 16), "float16")
        row = T.make_tensor(T.address_of(whole[first, 0]), (16,), "float16")
        Y = T.make_tensor(result, (16,), "float32")
        for i in T.Parallel(16):
            Y[i] = row[i] + whole[0, i]


def test_a_pointer_is_the_array_that_was_passed_for_it(webgpu):
    kernel, x, y = webgpu.build(through_pointers), ints((4, 16), "float16"), np.zeros(16, "float32")
    kernel(x, y, 3)
    same(y, x[3] + x[0])
    kernel(to_device(x), held := to_device(y), 1)
    same(held.numpy(), x[1] + x[0])
    with pytest.raises(tilecore.TileError, match=r"(?s)must lie, aligned, within.* source.*make_tensor"):
        kernel(x[:2], y, 1)
    with pytest.raises(ArgumentError, match="an array, since WebGPU has no addresses"):
        kernel(x.ctypes.data, y, 1)
    with pytest.raises(ArgumentError, match="shares no memory with"):
        kernel(x, x.view("float32"), 1)


def test_a_table_of_pointers_is_refused():
    @T.prim_func
    def main(Table: T.Tensor((2,), "int64")):
        with T.Kernel(2, threads=32) as block:
            T.clear(T.make_tensor(Table[block], (32,), "float32"))

    with pytest.raises(UnsupportedError, match=r"(?s)has no addresses.*make_tensor"):
        tilecore.compile(main, target="webgpu:portable")


@pytest.mark.parametrize("grid", [(70_000, 2), (1, 66_000)])
def test_a_grid_past_the_limit_on_an_axis(webgpu, grid):
    @T.prim_func
    def main(Y: T.Tensor(grid, "int32")):
        with T.Kernel(*grid, threads=1) as (x, y):
            Y[x, y] = x * grid[1] + y

    same(webgpu.run(main, out_idx=0).ravel(), np.arange(grid[0] * grid[1]))


def test_blocks_take_turns_with_the_memory_for_spilled_tiles(webgpu, monkeypatch):
    @T.prim_func
    def main(X: T.Tensor((3, 5, 256), "int16"), Y: T.Tensor((3, 5, 256), "int16")):
        with T.Kernel(3, 5, threads=32) as (x, y):
            tile = T.alloc_shared((256,), "int16")
            T.copy(X[x, y, :], tile)
            for i in T.Parallel(256):
                Y[x, y, i] = tile[255 - i]

    monkeypatch.setattr("tilecore_webgpu.runtime.launch._SLAB_BYTES", 7 * 512)
    x = ints((3, 5, 256), "int16", -999, 999)
    same(webgpu.run(main, x, out_idx=1, pass_configs={"tilecore.webgpu.workgroup_bytes": 256}), x[..., ::-1])


@pytest.mark.parametrize("target", ["webgpu", "webgpu:portable"])
def test_a_threads_large_arrays_lie_in_a_buffer(webgpu, target):
    def body(X, Y, n, tx):
        own = T.alloc_local((2000,), "int16")
        for k in range(2000):
            own[k] = k + tx
        Y[tx] = own[X[tx] * n]

    kernel, x, y = (
        tilecore.compile(small(body, blocks=2), target=target),
        np.arange(64, dtype="int32"),
        np.zeros(64, "int32"),
    )
    kernel(x, y, 60)
    same(y[:32], 61 * x[:32])
    assert "array<i32, 2000>" not in kernel.get_kernel_source()


def test_dynamic_sizes_need_no_64_bit_integers(webgpu):
    m, n = T.dynamic("m, n")

    @T.prim_func
    def main(X: T.Tensor((m, n), "float32"), Y: T.Tensor((n, m), "float32")):
        with T.Kernel(T.ceildiv(m, 8), T.ceildiv(n, 8), threads=32) as (row, column):
            for i, j in T.Parallel(8, 8):
                Y[column * 8 + j, row * 8 + i] = X[row * 8 + i, column * 8 + j]

    kernel = tilecore.compile(main, 1, "webgpu:portable")
    for shape in ((13, 21), (16, 8), (0, 5)):
        same(kernel(x := ints(shape, "float32")), x.T)


def test_a_tensor_that_no_binding_can_hold_is_refused(webgpu):
    n = T.dynamic("n", "int64")

    @T.prim_func
    def main(Big: T.Tensor((n,), "int8"), Y: T.Tensor((1,), "int8")):
        with T.Kernel(1, threads=1):
            Y[0] = Big[n - 1]

    vast = np.lib.stride_tricks.as_strided(np.zeros(1, "int8"), ((1 << 31) + 1,), (1,))  # it is never read
    with pytest.raises(ArgumentError, match=r"(?s)Big takes 2147483649 bytes.*can bind at most.*def main"):
        webgpu.run(main, vast, out_idx=1)


def test_more_tensors_than_bindings_are_refused():
    def body(X, Y, n, tx):
        Y[tx] = X[tx]

    with pytest.raises(UnsupportedError, match=r"needs 2 storage buffers.* the limit is 1"):
        tilecore.compile(small(body), target="webgpu:portable", pass_configs={"tilecore.webgpu.bindings": 1})


def test_a_long_loop_runs_to_its_end_or_the_call_says_that_it_did_not(webgpu):
    def body(X, Y, n, tx):
        total = T.alloc_var("int32", init=0)
        for _ in range(n):
            total += X[total % 64]
        Y[tx] = total

    kernel, x, y = webgpu.build(small(body)), np.ones(64, "int32"), np.zeros(64, "int32")
    kernel(x, y, 60_000)
    assert y[0] == 60_000
    try:
        kernel(x, y, 200_000)
    except UnsupportedError as error:
        assert "llvmpipe" in str(error) and "65,535 iterations" in str(error) and y[0] == 60_000
    else:
        assert y[0] == 200_000


def test_prints_and_assertions(webgpu, capsys):
    def body(X, Y, n, tx):
        if tx < 2:
            T.print(T.cast(X[tx], "bfloat16") / 2, msg="half")
        T.device_assert(X[tx] < n, "values are small")
        Y[tx] = X[tx]

    kernel, x, y = webgpu.build(small(body)), np.arange(-3, 61, dtype="int32"), np.zeros(64, "int32")
    kernel(x, y, 99)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and all(
        any("half" in line and text in line for line in lines) for text in ("-1.50", "-1.00")
    )
    with pytest.raises(tilecore.TileError, match=r"(?s)assertion failed: values are small.*T\.device_assert"):
        kernel(x, y, 20)
