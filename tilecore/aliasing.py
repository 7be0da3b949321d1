"""Which tensors a call may pass one array for, although the compiler takes them to be apart.

`Y[i] = f(X[i])` may run in place: each element is read and then written, once, and nothing else reaches it.
`Y[i] = X[n - 1 - i]` may not, so a call that passes one array for both gets a copy of it as `X`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tilecore.ir import (
    Body,
    Buffer,
    Expr,
    For,
    Kernel,
    Let,
    Mode,
    Parallel,
    Region,
    Scope,
    Stmt,
    Var,
    While,
    build,
    static,
    visit,
)
from tilecore.ir.linear import Linear

Counters = Mapping[Var, float]  # how many values each enclosing block, thread or loop variable takes


class _Access(NamedTuple):
    mode: Mode
    region: Region | None
    counters: Counters


def in_place_pairs(kernel: Kernel) -> tuple[tuple[Buffer, Buffer], ...]:
    """Each (written, read) pair of parameters that may be one array. The kernel is as it was traced."""
    if len(kernel.launches) != 1 or _shares_elements(kernel.launches[0].body):
        return ()
    [launch] = kernel.launches
    blocks = {var: _count(extent) for var, extent in zip(launch.blocks, launch.grid, strict=True)}
    accesses = list(_accesses(launch.body, blocks, {launch.thread: launch.threads}, {}))
    writes = [index for index, access in enumerate(accesses) if access.mode is not Mode.READ]
    if len(writes) != 1:
        return ()
    mode, place, counters = accesses[writes[0]]
    if mode is not Mode.WRITE or place is None or not _is_one_to_one(place, counters, {*kernel.params, *kernel.sizes}):
        return ()
    written = place.buffer

    def is_read_only_there_and_first(tensor: Buffer) -> bool:
        reads = [(i, each) for i, each in enumerate(accesses) if each.region and each.region.buffer.root is tensor]
        there = _Access(Mode.READ, Region(tensor, place.starts, place.axes, place.shape), counters)
        return all(index < writes[0] and each == there for index, each in reads)

    return tuple(
        (written, tensor)
        for tensor in kernel.params
        if isinstance(tensor, Buffer) and tensor is not written and written in kernel.params
        if (tensor.shape, tensor.strides, tensor.dtype.bits) == (written.shape, written.strides, written.dtype.bits)
        if is_read_only_there_and_first(tensor)
    )


def _count(extent: Expr) -> float:
    return math.inf if (value := static(extent)) is None else value


def _shares_elements(body: Body) -> bool:
    """Whether a fragment's element may be held by several threads, each of which would load it for itself."""
    loads = visit.loads(expr for stmt in visit.walk(body) for expr in visit.operands(stmt))
    fragments = [load for load in loads if load.buffer.scope is Scope.FRAGMENT and math.prod(load.buffer.dims) > 1]
    return any(not isinstance(index, Var) for load in fragments for index in load.indices)


def _accesses(body: Body, counters: Counters, thread: Counters, names: dict[Var, Expr]) -> Iterator[_Access]:
    """The uses of global memory, in order. `thread` is empty where a statement is not run by each thread."""
    for stmt in body:
        for effect in visit.own_effects(stmt):
            if effect.region is None or effect.region.buffer.scope is Scope.GLOBAL:
                region = effect.region and visit.substitute(effect.region, names)
                yield _Access(effect.mode, region, counters if stmt.collective else {**counters, **thread})
        if isinstance(stmt, Let) and stmt.value.pure:
            names[stmt.var] = visit.substitute(stmt.value, names)
        for inner in visit.bodies(stmt):
            yield from _accesses(inner, {**counters, **_own(stmt)}, {} if isinstance(stmt, Parallel) else thread, names)


def _own(stmt: Stmt) -> Counters:
    match stmt:
        case Parallel(variables, extents):
            return dict(zip(variables, map(_count, extents), strict=True))
        case For(var, extent):
            return {var: _count(extent)}
        case While():
            return {Var("iteration", build.ZERO.dtype): math.inf}
    return {}


def _is_one_to_one(region: Region, counters: Counters, fixed: set[Buffer | Var]) -> bool:
    """Whether no element is reached twice: along each axis, the counters are digits of the index."""
    unseen = {var for var, count in counters.items() if count > 1}
    spans = dict(zip(region.axes, map(_count, region.shape), strict=True))
    for axis, start in enumerate(region.starts):
        reach = spans.get(axis, 1)
        for term, step in sorted(Linear.of(start).terms.items(), key=lambda item: abs(item[1])):
            if isinstance(term, Var) and term in counters and (abs(step) >= reach or counters[term] == 1):
                reach += abs(step) * (counters[term] - 1)
                unseen.discard(term)
            elif not (term.pure and term.free <= fixed):
                return False
    return not unseen
