"""Scans of a shared tile, as per-thread code."""

from __future__ import annotations

import math

from tilecore.analysis import ThreadGroup
from tilecore.ir import WARP, Body, Buffer, Expr, For, If, Let, Load, Scope, Shuffle, Stmt, Store, Var, build
from tilecore.ir.dtypes import INT32
from tilecore.ir.lines import neutral

__all__ = ["scan_in_place"]


def scan_in_place(op: str, tile: Buffer, axis: int, reverse: bool, thread: Var, group: ThreadGroup) -> Body:
    """A warp takes each line, 32 elements at a time; where lines are many or short, a thread does."""
    length, others = tile.dims[axis], tile.dims[:axis] + tile.dims[axis + 1 :]
    lines = math.prod(others)
    width = WARP if group.is_whole_warps and length > 8 and 4 * lines <= group.size else 1
    rank, batch, chunk = build.sub(thread, group.first), Var("batch", INT32), Var("chunk", INT32)
    lane = build.floormod(rank, width)
    line = build.add(build.mul(batch, group.size // width), build.floordiv(rank, width))
    step = build.add(build.mul(chunk, width), lane)
    outer = build.unflatten(line, others)
    indices = (*outer[:axis], build.sub(length - 1, step) if reverse else step, *outer[axis:])
    inside = build.all_of([build.lt(line, lines), build.lt(step, length)])
    carry, identity = Buffer("carry", (), tile.dtype, Scope.LOCAL), neutral(op, tile.dtype)
    body: list[Stmt] = []

    def bind(value: Expr) -> Var:
        body.append(Let(var := Var("running", tile.dtype), value))
        return var

    running = bind(build.select(inside, Load(tile, indices), identity))
    for distance in (1 << power for power in range(width.bit_length() - 1)):
        body.append(Shuffle(earlier := Var("earlier", tile.dtype), "up", running, build.const(distance)))
        running = bind(build.select(build.le(distance, lane), build.op(op, earlier, running), running))
    last = running = bind(build.op(op, Load(carry, ()), running))
    body.append(If(inside, (Store(tile, indices, running),)))
    if width > 1:
        body.append(Shuffle(last := Var("last", tile.dtype), "index", running, build.const(width - 1)))
    chunks = For(chunk, build.const(-(-length // width)), (*body, Store(carry, (), last)))
    return (For(batch, build.const(-(-lines * width // group.size)), (Store(carry, (), identity), chunks)),)
