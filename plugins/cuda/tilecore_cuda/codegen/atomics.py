"""Atomic updates: one instruction where the hardware has it, and otherwise a compare-and-swap loop."""

from __future__ import annotations

from tilecore.ir import Address, Atomic, CompareAndSwap, Scope, build
from tilecore.ir.dtypes import BFLOAT16, FLOAT16
from tilecore_cuda.codegen.scalars import CTYPES, ptx_type, reinterpret, unsigned
from tilecore_cuda.codegen.writer import Writer, position
from tilecore_passes.printing import Code, call, coerce, conditional, infix

_BUILTINS = {
    "add": "atomicAdd", "min": "atomicMin", "max": "atomicMax", "exchange": "atomicExch",
    "bit_and": "atomicAnd", "bit_or": "atomicOr", "bit_xor": "atomicXor",
}  # fmt: skip
_FENCES_BEFORE = {"release": "acq_rel", "acq_rel": "acq_rel", "seq_cst": "sc"}
_FENCES_AFTER = ("acquire", "acq_rel", "seq_cst")


def write_atomic(out: Writer, stmt: Atomic) -> None:
    reach = "cta" if stmt.buffer.scope is Scope.SHARED else "gpu"
    if stmt.order in _FENCES_BEFORE:
        out.line(f'asm volatile("fence.{_FENCES_BEFORE[stmt.order]}.{reach};" ::: "memory");')
    update = _instruction(out, stmt) or _loop(out, stmt)
    if stmt.result:
        out.declare(stmt.result, update)
    else:
        out.line(f"{update};")
    if stmt.order in _FENCES_AFTER:
        out.line(f'asm volatile("fence.acq_rel.{reach};" ::: "memory");')


def _instruction(out: Writer, stmt: Atomic) -> Code | None:
    dtype, place = stmt.buffer.dtype, Address(stmt.buffer, stmt.indices)
    if isinstance(stmt, CompareAndSwap) and dtype.bits >= 32:
        bits = unsigned(dtype)
        operands = (reinterpret(out.expr(operand), dtype, bits) for operand in (stmt.expected, stmt.value))
        return reinterpret(call("atomicCAS", out.pointer(place, CTYPES[bits]), *operands), bits, dtype)
    if stmt.op == "add" and (dtype == FLOAT16 or (dtype == BFLOAT16 and out.arithmetic.arch >= 90)):
        return call(_define_half_add(out, stmt), out.pointer(place), out.expr(stmt.value))
    if dtype.bits < 32 or stmt.op not in _BUILTINS or (dtype.is_float and stmt.op in ("min", "max")):
        return None
    # Only a sum of floats and an ordering of integers need more than the bits.
    held = dtype if stmt.op in ("min", "max") or (stmt.op == "add" and dtype.is_float) else unsigned(dtype)
    old = call(_BUILTINS[stmt.op], out.pointer(place, CTYPES[held]), reinterpret(out.expr(stmt.value), dtype, held))
    return reinterpret(old, held, dtype) if stmt.result else old


def _define_half_add(out: Writer, stmt: Atomic) -> str:
    half = ptx_type(stmt.buffer.dtype)
    if stmt.result:
        return out.library.define(
            f"DEVICE {half} fetch_add_{half}({half}* place, {half} x) {{\n"
            f'  asm volatile("atom.add.noftz.{half} %0, [%1], %0;" : "+h"(x) : "l"(place) : "memory"); return x;\n}}'
        )
    return out.library.define(
        f"DEVICE void atomic_add_{half}({half}* place, {half} x) {{\n"
        f'  asm volatile("red.add.noftz.{half} [%0], %1;" :: "l"(place), "h"(x) : "memory");\n}}'
    )


def _loop(out: Writer, stmt: Atomic) -> Code:
    dtype, bits = stmt.buffer.dtype, unsigned(stmt.buffer.dtype)
    new = out.temporary(dtype, out.expr(stmt.value), "operand")
    if isinstance(stmt, CompareAndSwap):
        expected = reinterpret(out.temporary(dtype, out.expr(stmt.expected), "expected"), dtype, bits)
        found = coerce(CTYPES[bits], Code("old"))
        new = conditional(infix(found, "==", expected), new, reinterpret(found, bits, dtype))
    elif stmt.op != "exchange":
        new = out.arithmetic.apply(
            stmt.op, [reinterpret(coerce(CTYPES[bits], Code("old")), bits, dtype), new], dtype, dtype
        )
    word = "u64" if dtype.bits == 64 else "u32"
    change = f"[&]({word} old) -> {word} {{ return {reinterpret(new, dtype, bits)}; }}"
    bit = build.mul(build.op("bit_and", position(stmt.buffer, stmt.indices), 1), 4 if dtype.bits == 4 else 0)
    place = out.pointer(Address(stmt.buffer, stmt.indices), "u8")
    old = call(f"atomic_update<{word}, {dtype.bits}>", place, out.index(bit), change)
    return reinterpret(coerce(CTYPES[bits], old), bits, dtype) if stmt.result else old
