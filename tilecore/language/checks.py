"""Promises, assertions and printing."""

from __future__ import annotations

from typing import Any

from tilecore import ir
from tilecore.ir import build
from tilecore.language import arrays, elementwise, loops, values
from tilecore.language.arrays import Array, Slice
from tilecore.language.builder import emit
from tilecore.language.tiles import Expression


def assume(condition: Any) -> None:
    """Promise that a condition holds from here to the end of the enclosing body."""
    if (test := values.condition(condition)) is not build.TRUE:
        emit(ir.Assume(test))


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stop the kernel, with a message, if a condition fails at run time."""
    if (test := values.condition(condition)) is not build.TRUE:
        emit(ir.Assert(test, str(msg) or str(test)))


def print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Print a scalar from every thread that gets here, or each element of a buffer once."""
    label = f"{msg}: " if msg else ""
    obj = Array(arrays.region(obj).buffer) if isinstance(obj, Expression) else obj
    if obj is None or isinstance(obj, str):
        emit(ir.Print((f"{label}{obj}" if obj else msg,)))
    elif not isinstance(obj, Array | Slice):
        emit(ir.Print((label, values.expr(obj))))
    else:
        tile = arrays.region(obj)
        position, finish = (loops.grid if elementwise.is_per_thread(tile) else loops.Parallel)(*obj.shape).begin()
        element = obj[position]
        indices = [part for index in element.indices for part in (", ", index)][1:]
        emit(ir.Print((f"{label}{tile.buffer.name}[", *indices, "] = ", element.expr)))
        finish()
