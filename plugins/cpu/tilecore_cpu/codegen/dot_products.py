"""Instructions that multiply the narrow elements within each 32-bit lane, and add the products to that lane's total."""

from __future__ import annotations

from tilecore.ir import DType
from tilecore.ir.dtypes import BFLOAT16
from tilecore_cpu.codegen.assembly import Function, Value, constant, zeros

_PAIR_PRODUCTS = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}

#: Flips the sign bit of four bytes, which adds 128 to a signed one and makes it unsigned.
BIAS = constant(0x80808080 - (1 << 32), "i32")


def needs_bias(fn: Function, types: tuple[DType, DType]) -> bool:
    """Whether the instruction wants an unsigned factor where both are signed, as VNNI's does."""
    return fn.module.machine.has_vnni and types == ("int8", "int8")


def accumulate(fn: Function, total: Value, a: Value, b: Value, types: tuple[DType, DType]) -> Value:
    """`total` plus the dot product within each lane of `a` and `b`, which are 32-bit words of elements of `types`.

    The three are vectors of at least 16 bytes and at most one register. Integer sums wrap, and never saturate.
    """
    machine, bits = fn.module.machine, 32 * total.lanes
    kinds = tuple(dtype.kind for dtype in types)
    if types[0] == BFLOAT16:
        halves = [_viewed(fn, each, "bfloat", 2) for each in (a, b)]
        return fn.call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", [total, *halves], "float", total.lanes)
    if types[0].bits == 16:
        return _add_pairs(fn, total, _viewed(fn, a, "i16", 2), _viewed(fn, b, "i16", 2))
    if needs_bias(fn, types):
        unsigned, bias = (DType("uint8"), types[1]), fn.splat(BIAS, total.lanes)
        excess = accumulate(fn, zeros("i32", total.lanes), bias, b, unsigned)
        return fn.binary("sub", accumulate(fn, total, fn.binary("xor", a, bias), b, unsigned), excess)
    if machine.has_vnni and kinds[0] != kinds[1]:
        quads = [_viewed(fn, each, "i8", 4) for each in ((a, b) if kinds[0] == "uint" else (b, a))]
        return fn.call(f"llvm.x86.avx512.vpdpbusd.{bits}", [total, *quads], "i32", total.lanes)
    if "dotprod" in machine.features and kinds[0] == kinds[1]:
        name = "sdot" if kinds[0] == "int" else "udot"
        return fn.call(f"llvm.aarch64.neon.{name}", [total, *(_viewed(fn, x, "i8", 4) for x in (a, b))], "i32", 4)
    for is_odd in (False, True):
        total = _add_pairs(fn, total, *(_bytes(fn, x, kind, is_odd) for x, kind in zip((a, b), kinds, strict=True)))
    return total


def _viewed(fn: Function, words: Value, element: str, count: int) -> Value:
    return fn.emit(f"bitcast {words} to <{count * words.lanes} x {element}>", element, count * words.lanes)


def _bytes(fn: Function, words: Value, kind: str, is_odd: bool) -> Value:
    """Every other byte, widened to 16 bits where it lies."""
    halves = _viewed(fn, words, "i16", 2)
    return fn.binary("ashr" if kind == "int" else "lshr", halves if is_odd else fn.binary("shl", halves, 8), 8)


def _add_pairs(fn: Function, total: Value, a: Value, b: Value) -> Value:
    if fn.module.machine.family == "x86_64":
        return fn.binary("add", total, fn.call(f"llvm.x86.{_PAIR_PRODUCTS[total.lanes]}", [a, b], "i32", total.lanes))
    products = fn.binary("mul", fn.convert("sext", a, "i32"), fn.convert("sext", b, "i32"))
    for first in (0, 1):
        total = fn.binary("add", total, fn.shuffle(products, range(first, products.lanes, 2)))
    return total
