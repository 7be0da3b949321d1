"""Atomic updates. WGSL has them for whole integers. Any other is a loop that swaps in the updated word."""

from __future__ import annotations

from tilecore.ir import Atomic, CompareAndSwap, Expr, Var, build
from tilecore.ir.dtypes import DTYPES
from tilecore_passes.printing import Code, call
from tilecore_webgpu.codegen import scalars
from tilecore_webgpu.codegen.writer import Writer

_BUILT_IN = {
    "add": "atomicAdd", "min": "atomicMin", "max": "atomicMax", "bit_and": "atomicAnd", "bit_or": "atomicOr",
    "bit_xor": "atomicXor", "exchange": "atomicExchange",
}  # fmt: skip


def write_atomic(out: Writer, stmt: Atomic) -> None:
    dtype, (array, word, shift) = stmt.buffer.dtype, out.locate(stmt.buffer, stmt.indices)
    cell = f"&{out.cell(array, word)[0]}"
    if dtype.bits >= 32 and out.type_name(dtype) == array.atomic and stmt.op in _BUILT_IN:
        update = call(_BUILT_IN[stmt.op], cell, out.expr(stmt.value))
        if stmt.result:
            out.declare(stmt.result, update)
        else:
            out.line(f"{update};")
        return
    old, value, expected = (Var(name, dtype) for name in ("old", "value", "expected"))
    out.declare(value, out.expr(stmt.value))
    if isinstance(stmt, CompareAndSwap):
        out.declare(expected, out.expr(stmt.expected))
    pointer, lowest = out.named(Code(cell), "cell"), out.named(out.expr(shift), "shift")
    held, plain = out.names.fresh("held"), f"u{32 * array.width}"
    bits = scalars.bitcast(Code(held), array.atomic, plain)
    element = scalars.from_bits(call("extractBits", bits, lowest, dtype.bits) if dtype.bits < 32 else bits, dtype)
    out.line(f"var {held} = atomicLoad({pointer});")
    with out.block("loop"):
        out.declare(old, element)
        new = scalars.to_bits(out.expr(_updated(stmt, old, value, expected)), dtype)
        new = call("insertBits", bits, new, lowest, dtype.bits) if dtype.bits < 32 else new
        swap = call("atomicCompareExchangeWeak", pointer, held, scalars.bitcast(new, plain, array.atomic))
        outcome = out.named(swap, "outcome")
        out.line(f"if {outcome}.exchanged {{ break; }}")
        out.line(f"{held} = {outcome}.old_value;")
    if stmt.result:
        out.declare(stmt.result, element)


def _updated(stmt: Atomic, old: Var, value: Var, expected: Var) -> Expr:
    if isinstance(stmt, CompareAndSwap):
        bits = DTYPES[f"uint{old.dtype.bits}"] if old.dtype.is_float else old.dtype
        return build.select(build.eq(build.bitcast(old, bits), build.bitcast(expected, bits)), value, old)
    return value if stmt.op == "exchange" else build.op(stmt.op, old, value)
