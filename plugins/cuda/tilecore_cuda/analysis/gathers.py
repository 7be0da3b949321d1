"""How a producer can make a load whose rows come from anywhere: by a bulk copy for each page, or by `cp.async`."""

from __future__ import annotations

import math

from tilecore.ir import (
    Copy,
    Expr,
    Kernel,
    Launch,
    Load,
    Op,
    Parallel,
    Region,
    Scope,
    Store,
    Var,
    build,
    int_of,
    static,
    visit,
)
from tilecore.ir.linear import Linear
from tilecore.ir.simplify import Facts
from tilecore_cuda.analysis.tma import ALIGNMENT, plan_boxes
from tilecore_passes.analysis.addresses import as_index
from tilecore_passes.analysis.tiles import ElementLoop

#: One thread issues every page's copy, so many small ones are better left to `cp.async`.
_MOST_PAGES, _FEWEST_ROWS = 16, 8


def _moved(loop: Parallel) -> tuple[Store, Expr] | None:
    """A loop's one store, and its value with no names, if it puts each iteration's element in a shared tile."""
    parts = ElementLoop.of(loop)
    if parts is None or parts.guard is not build.TRUE or not isinstance(store := parts.write, Store):
        return None
    value = store.value
    for name in reversed(parts.names):
        value = visit.substitute(value, {name.var: name.value})
    return (store, value) if store.indices == loop.vars else None


def as_pages(loop: Parallel, kernel: Kernel, launch: Launch, facts: Facts) -> tuple[Copy, ...] | None:
    """Bulk copies that do what a loop does, if its rows come in runs, as in `K[16 * Pages[i // 16] + i % 16, j]`."""
    found = _moved(loop)
    if found is None or len(loop.vars) != 2 or not isinstance(load := found[1], Load):
        return None
    tile, (row, column), (rows, columns) = found[0].buffer, loop.vars, map(int_of, loop.extents)
    divisions = (e for e in visit.subexpressions(load.indices) if isinstance(e, Op) and e.name == "floordiv")
    length = math.gcd(rows, *(static(each.args[1]) or 1 for each in divisions if row in each.free))
    if length < _FEWEST_ROWS or rows > _MOST_PAGES * length:
        return None
    within, shape = Var("row", row.dtype), build.shape_of([length, columns])
    inside, copies = facts.counting(within, length), []
    for top in range(0, rows, length):
        indices = visit.substitute(load.indices, {row: build.add(within, top)})
        source = _region(load, tuple(inside.simplify(as_index(index)) for index in indices), (within, column), shape)
        if source is None:
            return None
        copy = Copy(source, Region(tile, (build.const(top), build.ZERO), (0, 1), shape), loc=loop.loc)
        if isinstance(plan_boxes(copy, kernel, launch, facts), str):
            return None
        copies.append(copy)
    return tuple(copies)


def _region(load: Load, indices: tuple[Expr, ...], steps: tuple[Expr, ...], shape: tuple[Expr, ...]) -> Region | None:
    """The elements that some variables reach, if each steps by one along an axis. The corner may read memory."""
    starts, axes = list(indices), []
    for var in steps:
        if (axis := next((at for at, index in enumerate(indices) if var in index.free), None)) is None:
            return None
        starts[axis] = (Linear.of(starts[axis]) - Linear.of(build.cast(var, starts[axis].dtype))).expr()
        axes.append(axis)
    is_fixed = all(start.free.isdisjoint(steps) for start in starts) and axes == sorted({*axes})
    return Region(load.buffer, tuple(starts), tuple(axes), shape) if is_fixed else None


def moves_vectors(load: Copy | Parallel, kernel: Kernel, facts: Facts) -> bool:
    """Whether a load only moves aligned 16-byte runs of a tensor, or zeros in their place, as `cp.async` can."""
    loop = load.as_loop() if isinstance(load, Copy) else load
    if (found := _moved(loop)) is None or not loop.vars:
        return False
    value, column = found[1], loop.vars[-1]
    if isinstance(value, Op) and value.name == "select" and value.args[2] is build.const(0, value.dtype):
        value = value if column in value.args[0].free else value.args[1]
    if not isinstance(value, Load) or value.buffer.scope is not Scope.GLOBAL or not value.indices:
        return False
    (*outer, last), (*pitches, step) = map(as_index, value.indices), build.strides_of(value.buffer)
    start = (Linear.of(last) - Linear.of(build.cast(column, last.dtype))).expr()
    if value.buffer.root in kernel.unaligned or static(step) != 1:
        return False
    if any(column in index.free for index in (*outer, start)):
        return False
    lengths = start, loop.extents[-1], value.buffer.shape[-1], *pitches
    return all(facts.divisor(each) * value.dtype.bits % (8 * ALIGNMENT) == 0 for each in lengths)
