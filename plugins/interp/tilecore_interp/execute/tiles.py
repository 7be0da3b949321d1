"""The operations on whole tiles."""

from __future__ import annotations

import numpy as np

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, semantics
from tilecore.ir.dtypes import DTYPES, FLOAT32, FLOAT64, INT64
from tilecore_interp.execute.lanes import Lanes
from tilecore_interp.execute.statements import update
from tilecore_interp.state import values
from tilecore_interp.state.values import Value


def _read(lanes: Lanes, region: ir.Region, dtype: ir.DType, shape: tuple[int, ...] | None = None) -> Value:
    return values.convert(lanes.tile(region, shape).read(), region.buffer.dtype, dtype)


def _write(lanes: Lanes, region: ir.Region, value: Value) -> None:
    lanes.tile(region).write(lanes.guarded(value, together=True))


def copy(stmt: ir.Copy, lanes: Lanes) -> None:
    shape = lanes.shape_of(stmt.dst)
    common = tuple(map(min, shape, lanes.shape_of(stmt.src)))
    value = _read(lanes, stmt.src, stmt.dst.buffer.dtype, common)
    if stmt.combine:
        update(lanes.tile(stmt.dst, common), stmt.combine, lanes.guarded(value, together=True))
        return
    if common != shape:
        padding = [(0, whole - part) for whole, part in zip(shape, common, strict=True)]
        value = value.map(lambda array: np.pad(array.view(f"u{array.itemsize}"), padding).view(array.dtype))
    _write(lanes, stmt.dst, value)


def fill(stmt: ir.Fill, lanes: Lanes) -> None:
    _write(lanes, stmt.dst, lanes.uniform(stmt.value))


def gemm(stmt: ir.Gemm, lanes: Lanes) -> None:
    dtype = stmt.c.buffer.dtype
    if dtype.is_float:
        wide = factors = FLOAT64 if dtype == FLOAT64 else FLOAT32
    else:  # NumPy multiplies floats far faster, and sums of such short products are exact in float64
        wide, factors = INT64, FLOAT64 if stmt.a.buffer.dtype.bits + stmt.b.buffer.dtype.bits <= 32 else INT64
    a, b = _read(lanes, stmt.a, factors), _read(lanes, stmt.b, factors)
    a, b = a.map(np.transpose) if stmt.transpose_a else a, b.map(np.transpose) if stmt.transpose_b else b
    with np.errstate(all="ignore"):
        total = Value(semantics.cast(a.data @ b.data, factors, wide)).poisoned(
            None if a.poison is None else a.poison.max(axis=1, keepdims=True),
            None if b.poison is None else b.poison.max(axis=0, keepdims=True),
        )
    if not lanes.integer(stmt.clear):
        total = values.combine("add", _read(lanes, stmt.c, wide), total, wide)
    _write(lanes, stmt.c, values.convert(total, wide, dtype))


def reduce(stmt: ir.Reduce, lanes: Lanes) -> None:
    dtype = stmt.dst.buffer.dtype
    rest = _read(lanes, stmt.src, dtype).map(lambda array: np.moveaxis(array, stmt.axis, 0))
    if stmt.absolute:
        rest = values.apply("abs", (rest,), dtype, dtype)
    total = lanes.value(build.identity(stmt.op, dtype)) if stmt.clear else _read(lanes, stmt.dst, dtype)
    while count := len(rest.data):
        half = count // 2
        if count % 2:
            total = values.combine(stmt.op, total, rest.at(slice(count - 1, count)), dtype)
        rest = values.combine(stmt.op, rest.at(slice(half)), rest.at(slice(half, 2 * half)), dtype)
    _write(lanes, stmt.dst, total.map(lambda array: array[0] if array.ndim > 1 else array))


def scan(stmt: ir.Scan, lanes: Lanes) -> None:
    dtype, direction = stmt.dst.buffer.dtype, slice(None, None, -1 if stmt.reverse else 1)
    running = _read(lanes, stmt.src, dtype).map(lambda array: np.moveaxis(array, stmt.axis, 0)[direction])
    reach = 1
    while reach < len(running.data):
        later = slice(reach, None)
        running = running.updated(later, values.combine(stmt.op, running.at(slice(-reach)), running.at(later), dtype))
        reach *= 2
    _write(lanes, stmt.dst, running.map(lambda array: np.moveaxis(array[direction], 0, stmt.axis)))


def call_reference(stmt: ir.NumpyOp, lanes: Lanes) -> None:
    """Nothing says which elements a result depends on, so an uninitialised one poisons them all."""

    def read(operand: ir.Region | ir.Expr) -> Value:
        if isinstance(operand, ir.Region):
            return _read(lanes, operand, stmt.working_type(operand.buffer.dtype)).map(lambda a: a.reshape(operand.dims))
        value = values.convert(lanes.uniform(operand), operand.dtype, stmt.working_type(operand.dtype))
        return value.map(lambda array: array.reshape(()))

    given = {name: read(operand) for name, operand in stmt.operands.items()}
    with np.errstate(all="ignore"):
        returned = stmt.call({name: value.data.copy() for name, value in given.items()})
    poisons = [value.poison.max() for value in given.values() if value.poison is not None]
    for tile, part in stmt.paired(returned):
        array = np.broadcast_to(part, tile.dims or (1,))
        if array.dtype.name not in DTYPES:
            raise TileError(f"the reference of {type(stmt).__name__} returns {array.dtype}", stmt.loc)
        _write(
            lanes, tile, values.convert(Value(array), DTYPES[array.dtype.name], tile.buffer.dtype).poisoned(*poisons)
        )
