"""A view at an odd offset gets a version of the kernel that can take it."""

import itertools
import pickle

import numpy as np
import pytest
from gemm_programs import attention, matmul
from machines import ints, normal, programs, same, softmax

import tilecore
import tilecore.language as T
from tilecore import building
from tilecore.errors import ArgumentError

n = T.dynamic("n")


def shifted(machine, array, by=1):
    """A view with an array's contents, so many elements past an aligned address."""
    spare = np.zeros(array.size + 64, array.dtype)
    start = by if machine.is_gpu else -spare.ctypes.data % 16 // array.itemsize + by
    spare[start : start + array.size] = array.ravel()
    return machine.put(spare)[start : start + array.size].reshape(array.shape)


@pytest.fixture
def builds(monkeypatch):
    """The names of the unaligned tensors of each kernel that is built, in an empty cache."""
    seen, real = [], building.build

    def build(recipe, *rest):
        seen.append(" ".join(tensor.name for tensor in recipe.kernel.unaligned))
        return real(recipe, *rest)

    monkeypatch.setenv("TILECORE_CACHE_SIZE", "0")
    monkeypatch.setattr(building, "build", build)
    return seen


@T.prim_func
def add(X: T.Tensor((n, 64), "float16"), Y: T.Tensor((n, 64), "float16"), Out: T.Tensor((n, 64), "float16")):
    with T.Kernel(T.ceildiv(n, 8), threads=64) as block:
        for i, j in T.Parallel(8, 64):
            Out[block * 8 + i, j] = X[block * 8 + i, j] + Y[block * 8 + i, j]


def check_add(machine, kernel, offsets):
    x, y = ints((9, 64), "float16"), ints((9, 64), "float16", seed=1)
    args = [shifted(machine, array, by) for array, by in zip((x, y, 0 * x), offsets, strict=True)]
    kernel(*args)
    same(machine.get(args[2]), x + y)


def test_any_offsets_are_right_again_and_again(machine):
    kernel = machine.build(add)
    for offsets in [(1, 0, 0), (0, 0, 0), (4, 0, 0), (2, 0, 3)] * 5:  # in Python, and then in native code
        check_add(machine, kernel, offsets)


def test_each_version_is_compiled_once_and_there_are_few(hopper, builds):
    kernel = hopper.build(add)
    for offsets in [*itertools.product((0, 1), repeat=3)] * 2:
        check_add(hopper, kernel, offsets)
    assert builds == ["", "Out", "Y", "Y Out", "X", "X Y Out"]


def test_a_version_keeps_wide_accesses_to_the_other_tensors():
    kernel = tilecore.compile(add, target="cuda:sm_90a")
    aligned = [{tensor.name for tensor in each.signature.alignments} for each in (kernel, kernel.unaligned("Y"))]
    assert aligned == [{"X", "Y", "Out"}, {"X", "Out"}] and not kernel.unaligned().signature.alignments
    with pytest.raises(tilecore.TileError, match="no input tensor 'Z'"):
        kernel.unaligned("Z")


@pytest.mark.parametrize("offsets", [(1, 0, 0), (0, 3, 0), (0, 0, 1), (4, 1, 2)])
@pytest.mark.parametrize("options", [{}, {"tilecore.cuda.split_k": 2}], ids=["whole", "split"])
def test_a_matmul(hopper, offsets, options):
    a, b, flags = ints((128, 128), "float16"), ints((128, 128), "float16", seed=1), np.zeros(64, "int32")
    args = [shifted(hopper, array, by) for array, by in zip((a, b, 0 * a), offsets, strict=True)]
    hopper.build(matmul(out="float16"), pass_configs=options)(*args, hopper.put(flags), 0)
    same(hopper.get(args[2]), a.astype("float32") @ b.T)


@pytest.mark.parametrize("offsets", [(1, 0, 0), (0, 0, 5), (1, 1, 1)])
def test_an_attention(machine, offsets):
    q, k, v = (ints((rows, 32), "float16", -2, 3, seed) for seed, rows in enumerate((64, 128, 128)))
    args = [shifted(machine, array, by) for array, by in zip((q, k, v), offsets, strict=True)]
    got = machine.build(attention(), [3])(*args, machine.put(np.zeros(64, "int32")), 4)
    same(machine.get(got), np.maximum(q.astype("float32") @ k.T, 0) @ v)


def test_a_flash_attention(hopper):
    q, k, v = (normal((1, 1, 128, 64), "float16", seed) for seed in range(3))
    kernel = hopper.build(programs.attention(T, 1, 1, 128, 64, "float16", False, (64, 64), 2, 128), [3])
    got = hopper.get(kernel(*(shifted(hopper, array) for array in (q, k, v))))
    q, k, v = (array.reshape(128, 64).astype("float32") for array in (q, k, v))
    np.testing.assert_allclose(got.reshape(128, 64), softmax(q @ k.T / 8) @ v, atol=1e-2)


def test_atomic_updates_and_a_call_in_place(machine):
    @T.prim_func
    def main(X: T.Tensor((4, 256), "float32"), Y: T.Tensor((4, 256), "float32"), Sum: T.Tensor((256,), "float32")):
        with T.Kernel(4, threads=64) as row:
            for j in T.Parallel(256):
                T.atomic_add(Sum[j], X[row, j])
            for j in T.Parallel(256):
                Y[row, j] = X[row, j] * 2

    x = ints((4, 256), "float32")
    both, total = shifted(machine, x), shifted(machine, 0 * x[0], 3)
    machine.build(main)(both, both, total)
    same(machine.get(both), 2 * x)
    same(machine.get(total), x.sum(0))


def test_a_window_of_columns_with_run_time_strides(machine):
    pitch = T.dynamic("pitch")

    @T.prim_func
    def main(X: T.StridedTensor((n, 64), (pitch, 1), "float32"), Out: T.Tensor((n, 64), "float32")):
        with T.Kernel(T.ceildiv(n, 16), threads=64) as block:
            tile = T.alloc_shared((16, 64), "float32")
            T.copy(X[block * 16, 0], tile)
            T.copy(tile, Out[block * 16, 0])

    kernel = machine.build(main, [1])
    for width, first in itertools.product((72, 67), (0, 1)):
        x = ints((20, width), "float32")
        same(machine.get(kernel(machine.put(x)[:, first : first + 64])), x[:, first : first + 64])


def test_an_offset_does_not_change_which_thread_runs_an_iteration(machine):
    @T.prim_func
    def main(X: T.Tensor((512,), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(512):
                X[i] = X[i] + T.get_thread_binding()

    kernel, (aligned, odd) = machine.build(main), (shifted(machine, np.zeros(512, "int32"), by) for by in (0, 1))
    kernel(aligned), kernel(odd)
    same(machine.get(odd), machine.get(aligned))


def test_a_view_of_wider_elements_keeps_its_need(hopper):
    @T.prim_func
    def main(X: T.Tensor((256,), "int8"), Out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            words = T.view(X, (64,), "int32")
            for i in T.Parallel(64):
                Out[i] = words[i]

    kernel, x = hopper.build(main, [1]), ints((256,), "int8")
    same(hopper.get(kernel(shifted(hopper, x, 4))), x.view("int32"))
    with pytest.raises(ArgumentError, match=r"multiple of 4 bytes.* need X aligned"):
        kernel(shifted(hopper, x, 1))


def test_a_copy_that_the_program_gives_to_tma_is_refused_with_its_line(hopper, builds):
    @T.prim_func
    def main(X: T.Tensor((64, 64), "float16"), Out: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile, ready = T.alloc_shared((64, 64), "float16"), T.alloc_barrier(128)
            T.tma_copy(X, tile, barrier=ready)
            T.barrier_arrive(ready)
            T.barrier_wait(ready, 0)
            T.copy(tile, Out)

    kernel = hopper.build(main, [1])
    for _ in range(2):
        with pytest.raises(ArgumentError, match=r"pass a copy.*T\.tma_copy cannot.*test_odd_offsets\.py:\d+"):
            kernel(shifted(hopper, ints((64, 64), "float16")))
    assert builds == ["", "X"]


def test_an_exported_kernel_says_how_to_take_such_views(hopper):
    kernel = hopper.build(add)
    with pytest.raises(ArgumentError, match=r"argument Y: .*2 bytes past.*export `kernel.unaligned\(\)`"):
        check_add(hopper, pickle.loads(pickle.dumps(kernel)), (0, 1, 0))
    check_add(hopper, pickle.loads(pickle.dumps(kernel.unaligned())), (3, 1, 2))


def test_a_tuned_function_is_first_called_with_such_a_view(hopper):
    torch = pytest.importorskip("torch")

    @tilecore.autotune(configs=[{"threads": 32}, {"threads": 64}], warmup=1, rep=1)
    @tilecore.jit(target=hopper.target)
    def double(X: T.Tensor((256,), "float32"), threads=32):
        Out = T.empty((256,), "float32")
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(256):
                Out[i] = X[i] * 2
        return Out

    x = torch.arange(257.0, device="cuda" if hopper.is_gpu else "cpu")[1:]
    assert torch.equal(double(x), x * 2)


def test_an_address_within_an_element_is_refused():
    x = np.zeros(8 * 128 + 1, "uint8")[1:].view("float16").reshape(8, 64)
    with pytest.raises(ArgumentError, match="multiple of 2 bytes"):
        tilecore.compile(add, [2], "cuda-sim")(x, x)
