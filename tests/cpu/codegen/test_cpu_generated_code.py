"""The generator's atomics, and its instructions for each family of processors."""

import ctypes
import re
import struct

import numpy as np
import pytest
from cpu_kit import matmul, run, softmax
from machines import ints, same

import tilecore
import tilecore.language as T
from tilecore_cpu.machine import host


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


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize(
    ("order", "acquires", "releases"), [("relaxed", 0, 0), ("acquire", 1, 0), ("release", 0, 1), ("seq_cst", 1, 1)]
)
def test_an_atomic_keeps_its_memory_order_on_aarch64(dtype, order, acquires, releases):
    """Every order is the same instruction on x86-64, so no run there, emulated or not, would show one that was lost."""

    @T.prim_func
    def main(Flags: T.Tensor((2,), dtype)):
        with T.Kernel(4, threads=1):
            Flags[1] = T.atomic_add(Flags[0], 1, memory_order=order, return_prev=True)

    binary = tilecore.compile(main, target="cpu:neon").binary
    words = np.frombuffer(binary, "<u4", len(binary) // 4)
    # Bit 15 makes `ldxr` into `ldaxr`, and `stxr` into `stlxr`.
    loads, stores = (set(words[words & 0xFFE07C00 == opcode] >> 15 & 1) for opcode in (0x88407C00, 0x88007C00))
    assert (loads, stores) == ({acquires}, {releases})


@pytest.mark.skipif(host().family != "aarch64", reason="needs an AArch64 host")
def test_the_host_has_single_instruction_atomics_if_linux_says_so():
    capabilities, atomics = 16, 1 << 8  # AT_HWCAP and HWCAP_ATOMICS
    assert ("lse" in host().features) == bool(ctypes.CDLL(None).getauxval(capabilities) & atomics)


def test_code_for_another_processor_is_not_run():
    other = "neon" if host().family == "x86_64" else "avx2"
    with pytest.raises(tilecore.TileError, match=r"compiled for a processor with \w+, which this one lacks"):
        run(softmax(1, 8), f"cpu:{other}", ints((1, 8), "float32"))


def test_an_unknown_architecture_lists_the_known():
    with pytest.raises(tilecore.TileError, match=r"no CPU architecture 'avx3'.*cpu:avx2"):
        tilecore.compile(softmax(1, 8), target="cpu:avx3")
