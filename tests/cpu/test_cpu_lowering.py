"""Each way that the backend has of making code fast, on each vector width, at sizes that leave tails."""

import ctypes
import mmap
import re
import struct

import numpy as np
import pytest
from machines import ints, same

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.errors import CheckError, UnsupportedError
from tilecore.ir.semantics import numpy_dtype
from tilecore_cpu.machine import host
from tilecore_cpu.nodes import Lanes, Prefetch, Transpose


def fenced(array):
    """A copy that ends where memory does, so that reading past it faults."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run(func, target, *arrays):
    return tilecore.compile(func, -1, target)(*map(fenced, arrays))


def lowered(func, until=None):
    return tilecore.lower(func, "cpu:avx512", until=until).launches[0].body


def matmul(shape, tile, dtype, total, flip_a=False, flip_b=False):
    (m, n, k), (bm, bn, bk) = shape, tile

    @T.prim_func
    def main(
        A: T.Tensor((k, m) if flip_a else (m, k), dtype),
        B: T.Tensor((n, k) if flip_b else (k, n), dtype),
        C: T.Tensor((m, n), total),
    ):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm)) as (x, y):
            a = T.alloc_shared((bk, bm) if flip_a else (bm, bk), dtype)
            b = T.alloc_shared((bn, bk) if flip_b else (bk, bn), dtype)
            c = T.alloc_fragment((bm, bn), total)
            for step in T.Pipelined(T.ceildiv(k, bk), num_stages=2):
                T.copy(A[step * bk, y * bm] if flip_a else A[y * bm, step * bk], a)
                T.copy(B[x * bn, step * bk] if flip_b else B[step * bk, x * bn], b)
                T.gemm(a, b, c, flip_a, flip_b, clear_accum=step == 0)
            T.copy(c, C[y * bm, x * bn])

    return main


@pytest.mark.parametrize(
    ("tile", "dtype", "total", "flip_a", "flip_b"),
    [
        ((13, 83, 7), "float32", "float32", False, False),
        ((32, 32, 32), "bfloat16", "float32", True, True),
        ((16, 48, 16), "float16", "float16", False, True),
        ((7, 17, 9), "int8", "int32", False, False),
        ((5, 9, 6), "float64", "float64", True, False),
    ],
)
def test_products_of_any_tile(arch, tile, dtype, total, flip_a, flip_b):
    reach = (-128, 128) if dtype == "int8" else (-3, 4)
    a, b = ints((37, 45), dtype, *reach), ints((45, 91), dtype, *reach, seed=1)
    func = matmul((37, 91, 45), tile, dtype, total, flip_a, flip_b)
    same(run(func, arch, a.T if flip_a else a, b.T if flip_b else b), a.astype("float64") @ b.astype("float64"))


def test_an_operand_goes_from_its_tensor_straight_to_its_packed_form():
    body = lowered(matmul((256,) * 3, (64, 64, 32), "float16", "float32", flip_b=True))
    on_chip = {buffer.root.name for buffer in ir.visit.buffers(body) if buffer.scope is not ir.Scope.GLOBAL}
    assert on_chip == {"a_packed", "b_packed", "b_packed_square", "c"}
    assert ir.visit.find(body, Transpose)


def softmax(rows, width):
    @T.prim_func
    def main(X: T.Tensor((rows, width), "float32"), Y: T.Tensor((rows, width), "float32")):
        with T.Kernel(rows) as row:
            x, (peak, mass) = T.alloc_fragment((1, width), "float32"), (T.alloc_fragment((1,), "float32") for _ in "ab")
            T.copy(X[row, 0], x)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(1, width):
                x[i, j] = T.exp(x[i, j] - peak[i])
            T.reduce_sum(x, mass, dim=1)
            for i, j in T.Parallel(1, width):
                x[i, j] /= mass[i]
            T.copy(x, Y[row, 0])

    return main


@pytest.mark.parametrize("width", [3, 1001])
def test_reductions_leave_out_the_lanes_past_a_rows_end(arch, width):
    x = ints((5, width), "float32", -30, -20)
    np.testing.assert_allclose(run(softmax(5, width), arch, x), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def test_neighbouring_loops_fuse_and_the_busiest_prefetches():
    loops = ir.visit.find(lowered(softmax(8, 1024), until="cpu-prefetch"), ir.Parallel)
    assert [len(ir.visit.find(loop, Prefetch)) for loop in loops] == [0, 2, 0]
    assert [store.buffer.name for store in ir.visit.find(loops[-1], ir.Store)] == ["Y"]


@pytest.mark.parametrize(("rows", "fetches"), [(16, 2), (1, 0)])
def test_a_lone_loop_over_several_rows_prefetches_the_next_blocks_tile(arch, rows, fetches):
    @T.prim_func
    def main(X: T.Tensor((20, 700), "float32"), Y: T.Tensor((20, 700), "float32")):
        with T.Kernel(3, T.ceildiv(20, rows)) as (x, y):
            for i, j in T.Parallel(rows, 256):
                Y[y * rows + i, x * 256 + j] = X[y * rows + i, x * 256 + j] * 2

    assert len(ir.visit.find(lowered(main, until="cpu-prefetch"), Prefetch)) == fetches
    same(run(main, arch, x := ints((20, 700), "float32")), 2 * x)


@pytest.mark.parametrize(("dtype", "step"), [("float32", 2), ("int8", 3), ("float16", 8), ("int64", 4)])
def test_threads_that_stride_touch_only_their_own_elements(arch, dtype, step):
    @T.prim_func
    def main(X: T.Tensor((64 * step - 1,), dtype), Y: T.Tensor((64 * step,), dtype)):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            Y[tx * step] = X[(63 - tx) * step + step - 2]
            if tx % 5 == 1:
                Y[tx * step + 1] = 7

    x, y = ints(64 * step - 1, dtype, -99, 99), fenced(np.full(64 * step, -1, dtype))
    want = y.copy()
    want[::step], want[step + 1 :: 5 * step] = x[step - 2 :: step][::-1], 7
    tilecore.compile(main, target=arch)(fenced(x), y)
    same(y, want)


@pytest.mark.parametrize(("wide", "narrow"), [("float32", "bfloat16"), ("int32", "int8"), ("int64", "int32")])
def test_a_tail_of_one_narrowed_element_writes_only_that(arch, wide, narrow):
    @T.prim_func
    def main(X: T.Tensor((33,), wide), Y: T.Tensor((33,), narrow)):
        with T.Kernel(1):
            tile = T.alloc_fragment((33, 2), wide)
            for i, j in T.Parallel(33, 2):
                tile[i, j] = X[i]
            T.copy(tile[:, 1], Y)

    x, y = ints(33, wide), np.full(40, 99, numpy_dtype(narrow))
    tilecore.compile(main, target=arch)(x, y[:33])
    same(y.astype("float64"), [*x, *[99] * 7])


def test_iterations_on_one_thread_build_on_each_other(arch):
    @T.prim_func
    def main(X: T.Tensor((8, 128), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            x, sums = T.alloc_fragment((8, 128), "float32"), T.alloc_fragment((32,), "float32")
            owners = T.Fragment((8, 128), forward_fn=lambda i, j: (j // 4, i * 4 + j % 4))
            T.annotate_layout({x: owners, sums: T.Fragment((32,), forward_fn=lambda i: (i, 0))})
            T.copy(X, x)
            T.clear(sums)
            for i, j in T.Parallel(8, 128):
                sums[j // 4] += x[i, j]
            T.copy(sums, Y)

    x = ints((8, 128), "float32")
    same(run(main, arch, x), x.reshape(8, 32, 4).sum((0, 2)))


def test_an_offset_that_a_thread_loaded_earlier_may_lead_to_another_threads_element():
    @T.prim_func
    def main(Shifts: T.Tensor((128,), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            tx, tile = T.get_thread_binding(), T.alloc_shared((128,), "int32")
            shift = Shifts[tx]
            T.fill(tile, 5)
            Y[tx] = tile[tx + shift]
            T.sync_threads()
            if Shifts[tx] == 0:
                tile[tx + shift] = 6
            T.sync_threads()
            Y[tx] += tile[tx]

    same(run(main, "cpu", -np.arange(128, dtype="int32")), [11] + [10] * 127)


def test_each_threads_few_neighbours_join_into_whole_vectors():
    @T.prim_func
    def main(X: T.Tensor((512,), "float32"), Y: T.Tensor((512,), "float32")):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            for v in T.vectorized(4):
                Y[4 * tx + v] = X[4 * tx + v] + 1

    [lanes] = ir.visit.find(lowered(main), Lanes)
    assert lanes.count >= 16
    assert "shufflevector" not in tilecore.compile(main, target="cpu:avx512").get_kernel_source()
    same(run(main, "cpu", np.arange(512, dtype="float32")), np.arange(1, 513))


@pytest.mark.parametrize(("shape", "axis", "reverse"), [((3, 70), 1, False), ((2, 37), 1, True), ((9, 5), 0, True)])
def test_scans(arch, shape, axis, reverse):
    @T.prim_func
    def main(X: T.Tensor(shape, "int32"), Y: T.Tensor(shape, "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared(shape, "int32")
            T.copy(X, tile)
            T.cumsum(tile, dim=axis, reverse=reverse)
            T.copy(tile, Y)

    x = ints(shape, "int32", -99, 99)
    same(run(main, arch, x), np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis))


@pytest.mark.parametrize(("dtype", "phase"), [("float32", 0), ("float32", 1), ("float16", 0), ("int32", 2)])
def test_blocks_that_add_tiles_to_one_place_lose_nothing(arch, dtype, phase):
    @T.prim_func
    def main(Y: T.Tensor((100,), dtype)):
        with T.Kernel(2000):
            ones = T.alloc_fragment((128,), dtype)
            T.fill(ones, 1)
            T.atomic_add(Y[0:128], ones)

    y = np.zeros(128, dtype)
    tilecore.compile(main, target=arch)(y[phase : phase + 100])
    same(y, [0] * phase + [2000] * 100 + [0] * (28 - phase))


def relay(last_rounds):
    """Three roles pass values down a line. Each keeps a loaded value across its waits."""

    @T.prim_func
    def main(X: T.Tensor((5, 32), "int32"), N: T.Tensor((1,), "int32"), Y: T.Tensor((5, 32), "int32")):
        with T.Kernel(1, threads=96):
            tx = T.get_thread_binding()
            first, second = T.alloc_shared((32,), "int32"), T.alloc_shared((32,), "int32")
            if tx < 32:
                for k in T.serial(last_rounds):
                    own = X[k, tx]
                    T.sync_threads(3, 64)
                    Y[k, tx] = second[31 - tx] + own
                    T.sync_threads(4, 64)
            elif tx < 64:
                for k in T.serial(N[0]):
                    T.sync_threads(1, 64)
                    held = first[tx - 32]
                    T.sync_threads(2, 64)
                    if k > 0:
                        T.sync_threads(4, 64)
                    second[tx - 32] = 10 * held
                    T.sync_threads(3, 64)
                T.sync_threads(4, 64)
            else:
                k = T.alloc_var("int32", init=0)
                while k < N[0]:
                    T.copy(X[k, :], first)
                    T.sync_threads(1, 64)
                    T.sync_threads(2, 64)
                    k += 1

    return main


def test_roles_that_wait_for_each_other_take_turns():
    x = ints((5, 32), "int32", -99, 99)
    for target in ("interp", "cpu"):
        same(run(relay(5), target, x, np.array([5], "int32")), x + 10 * x[:, ::-1])


def test_roles_that_wait_for_ever_are_an_error():
    with pytest.raises(CheckError, match="deadlock"):
        run(relay(4), "cpu", ints((5, 32), "int32"), np.array([5], "int32"))


def test_scattered_threads_that_meet_from_two_branches_are_refused():
    @T.prim_func
    def main(Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            if tx % 2 == 0:
                T.sync_threads()
                Y[tx] = Y[tx + 1]
            else:
                Y[tx] = 1
                T.sync_threads()

    with pytest.raises(UnsupportedError, match=r"(?s)end the branches before this barrier.*T\.sync_threads"):
        tilecore.compile(main, target="cpu")


@pytest.mark.skipif(host().triple.split("-")[2] != "linux", reason="reads an ELF header")
@pytest.mark.parametrize(
    ("func", "mask", "opcode"),
    [
        (matmul((100, 100, 100), (32, 48, 16), "float16", "float32", flip_b=True), 0xFFC0F400, 0x4F801000),
        (matmul((64, 64, 64), (32, 32, 32), "int8", "int32"), 0xFFE0FC00, 0x4EA09400),
        (softmax(5, 1001), 0xFFE0FC00, 0x4E20CC00),
    ],
    ids=["fmla by element", "mla", "fmla"],
)
def test_code_for_aarch64_assembles_to_vector_instructions(func, mask, opcode):
    binary = tilecore.compile(func, -1, "cpu:neon").binary
    assert (binary[:4], *struct.unpack_from("<H", binary, 18)) == (b"\x7fELF", 183)
    assert np.count_nonzero(np.frombuffer(binary, "<u4", len(binary) // 4) & mask == opcode) >= 8


@pytest.mark.parametrize(
    ("func", "opcodes"),
    [
        (matmul((100, 100, 100), (32, 48, 16), "float16", "float32", flip_b=True), b"\x98\xa8\xb8"),
        (matmul((64, 64, 64), (32, 32, 32), "int8", "int32"), b"\xf5"),
        (softmax(5, 1001), b"\x2c"),
    ],
    ids=["vfmadd", "vpmaddwd", "vscalef"],
)
def test_code_for_avx512_assembles_to_the_widest_instructions_on_any_host(func, opcodes):
    prefix = rb"(?s)\x62..[\x40-\x5f\xc0-\xdf]"  # EVEX, with a length of 512 bits
    assert len(re.findall(prefix + b"[%s]" % opcodes, tilecore.compile(func, -1, "cpu:avx512").binary)) >= 2


def test_code_for_another_processor_is_not_run():
    other = "neon" if host().family == "x86_64" else "avx2"
    with pytest.raises(tilecore.TileError, match=r"compiled for a processor with \w+, which this one lacks"):
        run(softmax(1, 8), f"cpu:{other}", ints((1, 8), "float32"))


def test_an_unknown_architecture_lists_the_known():
    with pytest.raises(tilecore.TileError, match=r"no CPU architecture 'avx3'.*cpu:avx2"):
        tilecore.compile(softmax(1, 8), target="cpu:avx3")
