"""Lookups in a table of at most sixteen elements, such as a four-bit format's values, by permuting registers."""

from __future__ import annotations

from tilecore.ir import Buffer, Scope, build, static
from tilecore_cpu.codegen.assembly import Function, Value
from tilecore_cpu.machine import LARGEST_TABLE, Machine


def size_of_table(buffer: Buffer, machine: Machine) -> int:
    """How many elements a buffer has, if it is such a table, and otherwise zero."""
    root = buffer.root
    size = static(build.product(root.shape)) or 0
    is_plain = root.scope is not Scope.LOCAL and root.strides is None and root.dtype == buffer.dtype
    fits = 8 <= root.dtype.bits <= 32 and 2 <= size <= LARGEST_TABLE
    return size if is_plain and fits and "avx2" in machine.features else 0


def looked_up(fn: Function, table: Value, element: str, size: int, indices: Value) -> Value:
    """The element at each index. One that is out of range gives some other element."""
    lanes, count = fn.module.machine.lanes, indices.lanes
    words = fn.load(table, element, size)
    words = fn.convert("bitcast" if element == "float" else "zext", words, "i32")
    registers = [
        fn.shuffle(words, (min(first + at, size - 1) for at in range(lanes))) for first in range(0, size, lanes)
    ]
    name, parts = "llvm.x86.avx512.permvar.si.512" if lanes == 16 else "llvm.x86.avx2.permd", []
    for first in range(0, count, lanes):
        picks = fn.shuffle(fn.resize(indices, "i32", signed=True), (first + at % count for at in range(lanes)))
        found, *upper = (fn.call(name, [register, picks], "i32", lanes) for register in registers)
        parts.append(fn.select(fn.binary("icmp sge", picks, lanes), upper[0], found) if upper else found)
    return fn.convert(
        "bitcast" if element == "float" else "trunc", fn.shuffle(fn.concatenated(parts), range(count)), element
    )
