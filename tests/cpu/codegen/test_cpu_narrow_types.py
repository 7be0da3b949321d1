"""Bit fields of packed words, and the dot-product instructions."""

import numpy as np
import pytest
from cpu_kit import matmul, run
from machines import ints, same

import tilecore
import tilecore.language as T


def source(func, target):
    return tilecore.compile(func, -1, target).get_kernel_source()


def unpacking(dtype, share, unpack, count):
    @T.prim_func
    def main(W: T.Tensor((3, count // share), dtype), Y: T.Tensor((3, count), "float32")):
        with T.Kernel(3) as row:
            for k in T.Parallel(count):
                Y[row, k] = unpack(W[row, k // share], k % share)

    return main


SPELLINGS = {
    "shift and mask": ("uint8", 2, lambda word, at: T.cast(word, "int32") >> at * 4 & 15),
    "high half first": ("int8", 2, lambda word, at: (word >> 4 - at * 4 & 15) - 8),
    "a choice": ("uint8", 2, lambda word, at: T.if_then_else(at == 0, word % 16, word // 16)),
    "signed by shifts": ("int32", 8, lambda word, at: word << 28 - 4 * at >> 28),
    "two bits": ("uint8", 4, lambda word, at: T.cast(word >> T.cast(2 * at, "uint8"), "int8") & 3),
    "one bit": ("uint16", 16, lambda word, at: T.cast(word, "uint32") >> T.cast(at, "uint32") & 1),
    "three bits in four": ("uint32", 8, lambda word, at: word >> T.cast(at * 4 + 1, "uint32") & 7),
    "the sign comes along": ("int8", 2, lambda word, at: T.cast(word, "int32") >> at * 4),
    "no run of bits": ("uint8", 2, lambda word, at: T.cast(word, "int32") >> at * 3 & 0b10101),
    "the whole element": ("int16", 2, lambda word, at: word),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_a_field(arch, spelling):
    dtype, share, unpack = SPELLINGS[spelling]
    func = unpacking(dtype, share, unpack, 208)
    words = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3, 208 // share), dtype)
    same(run(func, arch, words), run(func, "interp", words))


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_four_bit_elements_are_cut_from_words(arch, dtype):
    func, packed = unpacking(dtype, 1, lambda word, at: word, 256), ints((3, 128), "uint8", 0, 256)
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(3, 256).astype(int)
    same(run(func, arch, packed), codes if dtype == "uint4" else (codes ^ 8) - 8)
    assert "load <1 x i32>" in source(func, "cpu:avx2")


def byte_gemv(types, length, by_dp4a):
    @T.prim_func
    def main(W: T.Tensor((5, length), types[0]), X: T.Tensor((length,), types[1]), Y: T.Tensor((5,), "int32")):
        with T.Kernel(1):
            products = T.alloc_fragment((5, length // 4 if by_dp4a else length), "int32")
            for i, j in T.Parallel(*products.shape):
                if by_dp4a:
                    products[i, j] = 0
                    T.dp4a(W[i, 4 * j], X[4 * j], products[i, j])
                else:
                    products[i, j] = T.cast(W[i, j], "int32") * T.cast(X[j], "int32")
            Y[:] = products[:, :].sum(1)

    return main


BYTES = [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8")]


def extreme(shape, dtype, seed):
    """Mostly the values at which a saturating instruction would go wrong."""
    return np.random.default_rng(seed).choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 77], shape).astype(dtype)


@pytest.mark.parametrize(("types", "by_dp4a"), [*((each, False) for each in BYTES), (BYTES[0], True)])
def test_sums_of_byte_products(arch, types, by_dp4a):
    w, x = extreme((5, 620), types[0], 0), extreme(620, types[1], 1)
    same(run(byte_gemv(types, 620, by_dp4a), arch, w, x), w.astype(int) @ x.astype(int))


@pytest.mark.parametrize("by_dp4a", [False, True])
@pytest.mark.parametrize(
    ("target", "instruction"),
    [("avx2", "pmadd.wd"), ("avxvnni", "vpdpbusd.256"), ("avx512bf16", "vpdpbusd.512"), ("dotprod", "sdot")],
)
def test_they_use_the_targets_instruction(target, instruction, by_dp4a):
    assert instruction in source(byte_gemv(BYTES[0], 256, by_dp4a), f"cpu:{target}")


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("avxvnni", "int8", "vpdpbusd.256"),
        ("avx512bf16", "int8", "vpdpbusd.512"),
        ("avx512bf16", "bfloat16", "dpbf16ps.512"),
        ("dotprod", "uint8", "udot"),
    ],
)
def test_so_do_gemms(target, dtype, instruction):
    total = "float32" if dtype == "bfloat16" else "int32"
    assert instruction in source(matmul((64,) * 3, (32,) * 3, dtype, total), f"cpu:{target}")


@pytest.mark.parametrize(
    ("types", "flips"),
    [
        *zip(BYTES, [(0, 0), (0, 1), (1, 0), (1, 1)], strict=True),
        (("bfloat16",) * 2, (0, 0)),
        (("bfloat16",) * 2, (1, 1)),
    ],
)
def test_gemms_of_narrow_types_with_a_partial_group(arch, types, flips):
    shapes, total = (
        [(53, 27)[:: 1 - 2 * flips[0]], (27, 50)[:: 1 - 2 * flips[1]]],
        "int32" if types in BYTES else "float32",
    )

    @T.prim_func
    def main(A: T.Tensor(shapes[0], types[0]), B: T.Tensor(shapes[1], types[1]), C: T.Tensor((53, 50), total)):
        with T.Kernel(1):
            a, b = (T.alloc_shared(shape, dtype) for shape, dtype in zip(shapes, types, strict=True))
            c = T.alloc_fragment((53, 50), total)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, bool(flips[0]), bool(flips[1]), clear_accum=True)
            T.copy(c, C)

    a, b = (extreme(s, t, 0) if total == "int32" else ints(s, t, -99, 99) for s, t in zip(shapes, types, strict=True))
    same(run(main, arch, a, b), (a.T if flips[0] else a).astype(int) @ (b.T if flips[1] else b).astype(int))


@pytest.mark.parametrize(("size", "dtype"), [(16, "float32"), (16, "bfloat16"), (11, "int8"), (4, "int32")])
def test_a_small_table_is_looked_up_in_registers(arch, size, dtype):
    @T.prim_func
    def main(Table: T.Tensor((size,), dtype), Codes: T.Tensor((203,), "int32"), Y: T.Tensor((203,), dtype)):
        with T.Kernel(1):
            for k in T.Parallel(203):
                Y[k] = Table[Codes[k]]

    table, codes = ints((size,), dtype, -99, 99), ints((203,), "int32", -3, 20)
    same(run(main, arch, table, codes), np.where((codes >= 0) & (codes < size), table[codes % size], 0))
    assert "gather" not in source(main, "cpu:avx2")
