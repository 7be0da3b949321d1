"""Compare-and-swap, exchange, and the atomic updates of bits."""

import numpy as np
import pytest
from machines import ints, same

import tilecore.language as T


@pytest.mark.parametrize(("dtype", "where"), [("int64", "tensor"), ("float16", "tensor"), ("float32", "shared")])
def test_one_swap_wins_each_element(machine, dtype, where):
    @T.prim_func
    def main(Slots: T.Tensor((5,), dtype), Found: T.Tensor((40,), dtype)):
        with T.Kernel(1, threads=32):
            slots = Slots if where == "tensor" else T.alloc_shared(5, dtype)
            if where == "shared":
                T.copy(Slots, slots)
            for i in T.Parallel(40):
                Found[i] = T.atomic_cas(slots[i % 5], 0, i + 1)
            if where == "shared":
                T.copy(slots, Slots)

    before = np.array([0, 77, 0, 0, -0.0], dtype)
    slots, found = machine.run(main, before.copy(), np.zeros(40, dtype))
    for slot, (start, end) in enumerate(zip(before, slots, strict=True)):
        if start.tobytes() != bytes(start.itemsize):  # minus zero is not the zero that was expected
            assert end.tobytes() == start.tobytes()
        else:
            assert end % 5 == (slot + 1) % 5
        same(found[slot::5], np.where(np.arange(slot, 40, 5) + 1 == end, start, end))


def test_a_lock_and_a_loop_of_swaps(machine):
    @T.prim_func
    def main(Lock: T.Tensor((1,), "int32"), Log: T.Tensor((7,), "int32"), Product: T.Tensor((1,), "float32")):
        with T.Kernel(6, threads=32) as block:
            if T.get_thread_binding() == 0:
                while T.atomic_cas(Lock[0], 0, 1, memory_order="acquire") != 0:
                    pass
                Log[0] += 1
                Log[Log[0]] = block
                T.atomic_exchange(Lock[0], 0, memory_order="release")
            if T.get_thread_binding() < 3:
                guess = T.alloc_var("float32", 1)
                while True:
                    found = T.atomic_cas(Product[0], guess, guess * 2)
                    if found == guess:
                        break
                    guess = found

    lock, log, product = machine.run(main, np.zeros(1, "int32"), np.zeros(7, "int32"), np.ones(1, "float32"))
    assert (lock[0], log[0], sorted(log[1:]), product[0]) == (0, 6, [*range(6)], 2**18)


def test_tiles_and_old_values(machine):
    @T.prim_func
    def main(X: T.Tensor((3, 40), "int32"), Y: T.Tensor((4, 40), "int32"), Old: T.Tensor((3, 4), "int32")):
        with T.Kernel(3, threads=64) as block:
            x = T.alloc_shared(40, "int32")
            T.copy(X[block, :], x)
            T.atomic_and(Y[0, :], x)
            T.atomic_xor(Y[1, :], x)
            if block == 0:
                T.atomic_cas(Y[2, :], 1, x)
            for i in T.Parallel(4):
                Old[block, i] = T.atomic_exchange(Y[3, i * 13 + 1], block + 10)

    x, before = ints((3, 40), "int32", -99, 99), ints((4, 40), "int32", -1, 3)
    _, y, old = machine.run(main, x, before.copy(), np.zeros((3, 4), "int32"))
    same(y[0], before[0] & np.bitwise_and.reduce(x))
    same(y[1], before[1] ^ np.bitwise_xor.reduce(x))
    same(y[2], np.where(before[2] == 1, x[0], before[2]))
    for i in range(3):
        assert sorted([*old[:, i], y[3, i * 13 + 1]]) == [before[3, i * 13 + 1], 10, 11, 12]
    same(old[:, 3], [0, 0, 0])  # outside the tensor
