"""The reductions and scans of tile expressions: their axes and types, and the temporaries that they need."""

from __future__ import annotations

import math
from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build
from tilecore.ir.dtypes import BOOL, FLOAT32, INT32
from tilecore.ir.formulas import Formula, Shape, new_tile
from tilecore.language import temporaries, values
from tilecore.language.builder import current


def _axes(shape: Shape, dims: Any) -> list[int]:
    given = range(len(shape)) if dims is None else dims if isinstance(dims, tuple | list) else (dims,)
    axes = [values.integer(dim, "`dim`") for dim in given]
    if not all(-len(shape) <= axis < len(shape) for axis in axes) or len({a % len(shape) for a in axes}) < len(axes):
        raise TileError(f"`dim` is {dims}, but the tile has shape {shape}")
    return sorted((axis % len(shape) for axis in axes), reverse=True)


def _sum_types(dtype: ir.DType) -> tuple[ir.DType, ir.DType]:
    """The type in which elements are summed, and that of the result."""
    working = dtype if dtype.bits >= 32 else FLOAT32 if dtype.is_float else INT32
    return working, dtype if dtype.is_float and dtype.bits == 16 else working


def reduced(op: str, formula: Formula, dims: Any, keepdim: bool) -> Formula:
    axes, emit = _axes(formula.shape, dims), temporaries.emitter(current().here)
    shape = tuple(1 if k in axes else extent for k, extent in enumerate(formula.shape) if keepdim or k not in axes)
    working, result = _sum_types(formula.dtype)
    if op in ("argmax", "argmin"):
        if isinstance(dims, tuple | list):
            raise TileError(f"{op} takes one `dim`, or none")
        line, axis = (formula.reshaped((math.prod(formula.shape),)), 0) if dims is None else (formula, axes[0])
        source, rest = line.on_chip(emit), line.shape[:axis] + line.shape[axis + 1 :]
        emit(ir.ArgReduce("max" if op == "argmax" else "min", source, found := new_tile(op, rest, INT32, emit), axis))
        return Formula.reading(found).reshaped(shape)
    if op in ("any", "all"):
        formula = Formula(formula.shape, values.condition(formula.element))
        op, working, result = "max" if op == "any" else "min", INT32, BOOL
    elif op in ("max", "min"):
        result = formula.dtype
    elif op == "mean" and not working.is_float:
        working = result = FLOAT32
    total = formula.cast(working)
    for axis in axes:
        total = total.reduced("add" if op == "mean" else op, axis, emit)
    if op == "mean":
        total = Formula(total.shape, build.op("div", total.element, math.prod(formula.shape[k] for k in axes)))
    return total.cast(result).reshaped(shape)


def running_sums(formula: Formula, dim: Any) -> Formula:
    (axis,), (working, result) = _axes(formula.shape, [dim]), _sum_types(formula.dtype)
    return formula.cast(working).scanned("add", axis, temporaries.emitter(current().here)).cast(result)
