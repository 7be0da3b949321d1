"""ptxas has mistaken `max(0, min(n, 64)) == 64`. The generator avoids the form, and a cubin that has it is refused."""

import struct

import numpy as np
import pytest
from machines import Machine, same

import tilecore
import tilecore.language as T
from tilecore_cuda.toolchains.miscompiles import refuse_miscompiled


def clamping(name_it):
    @T.prim_func
    def main(X: T.Tensor((32,), "int32"), Y: T.Tensor((3, 32), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            most = T.min(X[t], 64)
            rows = T.max(0, most)
            Y[0, t], Y[1, t] = rows, most if name_it else 0
            if rows != 64:
                Y[2, t] = 1

    return main


@pytest.mark.parametrize("name_it", [False, True])
def test_the_clamp_is_hidden_from_ptxas(name_it):
    assert "= at_least_zero(" in tilecore.compile(clamping(name_it), target="cuda:sm_90a").get_kernel_source()


@pytest.mark.gpu
@pytest.mark.parametrize("name_it", [False, True])
def test_it_runs_right(name_it):
    x = np.arange(-40, 88, 4, dtype="int32")
    y = Machine("cuda").run(clamping(name_it), x, np.zeros((3, 32), "int32"))[1]
    same(y[::2], [x.clip(0, 64), x < 64])


@pytest.mark.parametrize(
    ("high", "is_wrong"),
    [(0x004FDA0003801100, True), (0x004FC80003FE1100, False), (0x004FDA0003800100, False)],
    ids=["a clamp with a predicate", "a clamp alone", "a predicate alone"],
)
def test_a_cubin_with_the_fused_instruction_is_refused(high, is_wrong):
    """The first two are what ptxas 13.0 makes. They take the place of the kernel's first instruction."""
    cubin = tilecore.compile(clamping(False), target="cuda:sm_90a").binary
    first = cubin.index(struct.pack("<Q", 0x00000A00FF017B82))
    changed = cubin[:first] + struct.pack("<QQ", 0x0000004000077848, high) + cubin[first + 16 :]
    refuse_miscompiled(changed, "sm_80")
    if is_wrong:
        with pytest.raises(tilecore.TileError, match="compiles the kernel wrongly"):
            refuse_miscompiled(changed, "sm_90a")
    else:
        refuse_miscompiled(changed, "sm_90a")
