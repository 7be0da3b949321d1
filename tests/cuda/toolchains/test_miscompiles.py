"""Forms that ptxas has compiled wrongly. The generator avoids them, and a cubin that shows one is refused."""

import functools
import re
import struct

import numpy as np
import pytest
from gemm_programs import matmul
from machines import Machine, ints, same

import tilecore
import tilecore.language as T
from tilecore_cuda.toolchains.compiler import Form, Unit
from tilecore_cuda.toolchains.miscompiles import instructions, refuse_miscompiled
from tilecore_cuda.toolchains.nvrtc_calls import compile_unit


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


@T.prim_func
def stepping(
    Q: T.Tensor((32, 64), "float16"),
    K: T.Tensor((48, 189), "float16"),
    Sums: T.Tensor((64, 64), "float32"),
    Y: T.Tensor((32, 64), "float32"),
):
    """Each iteration has a stage of its own, so the loop steps through `k`, at the start of shared memory."""
    with T.Kernel(1, threads=64):
        q, p, k = (T.alloc_shared((rows, 64), "float16") for rows in (32, 32, 64))
        logits, mixed, outer = (T.alloc_fragment((rows, 64), "float32") for rows in (32, 32, 64))
        weights = T.alloc_fragment((32, 64), "float16")
        T.copy(Q, q)
        T.clear(mixed)
        for step in T.Pipelined(3, num_stages=3):
            T.copy(K[0, step * 64], k)
            T.gemm(q, k, logits, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(32, 64):
                weights[i, j] = T.cast(logits[i, j], "int32") % 9 - 4
            T.gemm(weights, k, mixed, policy=T.GemmWarpPolicy.FullRow)
            T.copy(weights, p)
            T.gemm(p, q, outer, transpose_A=True, clear_accum=True)
            T.atomic_add(Sums, outer)
        T.copy(mixed, Y)


def built(source, form):
    flags = ["--gpu-architecture=sm_90a", "--device-as-default-execution-space", "--std=c++17"]
    return compile_unit(flags, Unit("kernel.cu", source), form).contents


def steps_the_address_of_shared_memory(source):
    ptx = built(source, Form.PTX).decode()
    addresses = re.findall(r"cvta\.to\.shared\.u64\s+(%\w+)|mov\.u\d\d\s+(%\w+), \w*shared\w*;", ptx)
    held = {name for pair in addresses for name in pair if name}
    held |= {narrow for narrow, wide in re.findall(r"cvt\.u32\.u64\s+(%\w+), (%\w+);", ptx) if wide in held}
    return not held.isdisjoint(re.findall(r"add\.s32\s+(%\w+), \1,", ptx))


def test_no_loop_steps_the_register_that_holds_the_address_of_shared_memory():
    source = tilecore.compile(stepping, target="cuda:sm_90a").get_kernel_source()
    assert not steps_the_address_of_shared_memory(source)
    assert steps_the_address_of_shared_memory(re.sub(r'asm volatile\("" :.*\(address\)\);', "", source))


@pytest.mark.gpu
def test_that_loop_runs_right():
    q, k = ints((32, 64), "float16", -4, 5), ints((48, 189), "float16", -4, 5, seed=1)
    arrays = q, k, np.zeros((64, 64), "float32"), np.zeros((32, 64), "float32")
    found, expected = (Machine(target).run(stepping, *map(np.copy, arrays)) for target in ("cuda", "interp"))
    same(found[2], expected[2])
    same(found[3], expected[3])


def padded_fp8(dtype, scope):
    """Half of `a`'s registers lie beyond `A`."""

    @T.prim_func
    def main(A: T.Tensor((16, 16), dtype), B: T.Tensor((16, 32), dtype), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=32):
            a, b, c = scope((16, 32), dtype), T.alloc_shared((16, 32), dtype), T.alloc_fragment((16, 16), "float32")
            T.copy(A[0:16, 0:32], a)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    return main


def widens_a_constant(cubin):
    """Whether some `F2FP` has an immediate operand. These kernels have no constant but zero, which has a register."""
    return any(low & 0xFFF == 0x83E for low, _ in instructions(cubin))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100"])
def test_ptxas_sees_no_constant_among_fp8_operands(dtype, arch):
    kernel = tilecore.compile(padded_fp8(dtype, T.alloc_fragment), target=f"cuda:{arch}")
    assert "Opaque<4>(" in kernel.get_kernel_source() and "Opaque<2>(" not in kernel.get_kernel_source()
    assert not widens_a_constant(kernel.binary)


@pytest.mark.parametrize(("arch", "scope"), [("sm_90a", T.alloc_shared), ("sm_89", T.alloc_fragment)])
def test_other_fp8_operands_cost_nothing_more(arch, scope):
    assert "Opaque" not in tilecore.compile(padded_fp8("float8_e5m2", scope), target=f"cuda:{arch}").get_kernel_source()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_the_padding_of_an_fp8_operand_adds_nothing(dtype):
    a, b = ints((16, 16), dtype), ints((16, 32), dtype, seed=1)
    found = Machine("cuda").run(padded_fp8(dtype, T.alloc_fragment), a, b, out_idx=2)
    same(found, a.astype("float32") @ b[:, :16].astype("float32").T)


def after_a_gemm(accumulator, narrow, use, *without):
    """A GEMM whose loop ends with a step in flight. Its result is rounded, and then `use`d element by element."""

    @T.prim_func
    def main(A: T.Tensor((64, 256), "float16"), B: T.Tensor((168, 256), "float16"), C: T.Tensor((64, 168), narrow)):
        with T.Kernel(2, threads=128) as column:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((96, 64), "float16")
            c, rounded = T.alloc_fragment((64, 96), accumulator), T.alloc_fragment((64, 96), narrow)
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(B[column * 96, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, rounded)
            for i, j in T.Parallel(64, 96):
                if use != "every other" or j % 2 == 0:
                    C[i, column * 96 + j] = T.max(rounded[i, j], 0) if use == "relu" else rounded[i, j]

    configs = {"tilecore.cuda.disable_staged_stores": True}
    pipeline = functools.reduce(tilecore.Pipeline.without, without, tilecore.Pipeline.default("cuda:sm_90a"))
    return tilecore.compile(main, target="cuda:sm_90a", pass_configs=configs, pipeline=pipeline)


#: The programs in which ptxas joins 16-bit operations, and how each then reads its accumulator.
EARLY_READS = {
    ("float32", "float16", "all", "pack-pairs"): r"to_f16\(copy_of\(",
    ("float32", "bfloat16", "all", "pack-pairs"): r"to_bf16\(copy_of\(",
    ("float32", "float16", "every other"): r"pack_f16\(copy_of\(\w+\), copy_of\(",
    ("float16", "float16", "relu"): r"half_of_copy\(c_",
}


@pytest.mark.parametrize("case", EARLY_READS, ids=" ".join)
def test_sixteen_bit_operations_read_a_copy_of_an_accumulator(case):
    kernel = after_a_gemm(*case)
    assert re.search(EARLY_READS[case], kernel.get_kernel_source())
    assert not kernel.artifact.binary.resources.get("serialized_wgmma")


def test_pairs_that_are_stored_whole_need_no_copy():
    source = tilecore.compile(matmul(out="float16"), target="cuda:sm_90a").get_kernel_source()
    assert "wgmma" in source and "pack_f16(" in source and "copy_of(" not in source


@pytest.mark.gpu
@pytest.mark.parametrize("case", EARLY_READS, ids=" ".join)
def test_an_accumulator_is_read_only_after_its_wait(case):
    gpu, a, b = Machine("cuda"), ints((64, 256), "float16", -1, 2), ints((168, 256), "float16", -1, 2, seed=1)
    found, expected = gpu.put(ints((64, 168), case[1], 0, 1)), a.astype("float32") @ b.astype("float32").T
    after_a_gemm(*case)(gpu.put(a), gpu.put(b), found)
    expected[:, 1::2] *= case[2] != "every other"
    assert (gpu.get(found).astype("float32") == (expected.clip(0) if case[2] == "relu" else expected)).all()


def test_the_watchdog_has_the_instruction_of_a_trap_without_its_dead_end():
    def traps(source):
        """Each `BPT`, without its predicate and its scheduling bits."""
        found = instructions(built(source, Form.CUBIN))
        return {(low & ~0xF000, high % 2**40) for low, high in found if low & 0xFFF == 0x95C}

    watched = tilecore.compile(matmul(), target="cuda:sm_90a", pass_configs={"tilecore.cuda.watchdog": True})
    source = watched.get_kernel_source()
    assert not re.search(rb"\btrap;", built(source, Form.PTX))
    assert len(traps(source)) == 1 and traps(source) == traps(source.replace("__brkpt()", "__trap()"))
