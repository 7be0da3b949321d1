"""Atomic updates, and the order that they give to other accesses.

An update passes on what its threads know if it says so, or if their block has run a device-wide fence. One whose
result is used learns what has been passed on at its address. That is how counters and locks are written in CUDA.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilecore import ir
from tilecore.ir import Address, Scope, semantics
from tilecore.ir.semantics import Array, numpy_dtype
from tilecore_cuda import isa
from tilecore_cuda.sim.clocks import Actor
from tilecore_cuda.sim.expressions import Expressions, from_chunks, to_chunks
from tilecore_cuda.sim.memory import Chunks, Memory
from tilecore_cuda.sim.races import UPDATE, Site
from tilecore_cuda.sim.state import Action, Strand


def _combined(op: str, old: Chunks, operand: Chunks, site: Site) -> Chunks:
    if op == "exchange":
        return operand
    dtype = site.buffer.dtype
    values = semantics.apply(op, [x.data.view(numpy_dtype(dtype)) for x in (old, operand)], dtype, dtype)
    new = Chunks(values.view(np.uint8))
    for doubt in (old.doubt, operand.doubt):
        new = new.doubting(None if doubt is None else doubt.max(1))
    return new


def update(memory: Memory, op: str, elements: Array, operand: Chunks, actor: Actor, site: Site) -> Chunks:
    """Combine values into elements, in order, and return what each found there."""
    bits = site.buffer.dtype.bits
    memory.note(UPDATE, elements, bits, actor, site)
    order = elements.argsort(kind="stable")
    turns = np.arange(len(order)) - elements[order].searchsorted(elements[order])
    found, doubt = np.empty_like(operand.data), np.zeros_like(operand.data)
    for turn in range(turns.max(initial=-1) + 1):
        rows = order[turns == turn]
        old = memory.peek(elements[rows], bits, site)
        memory.poke(elements[rows], bits, _combined(op, old, operand.arranged(_taking(rows)), site), site)
        found[rows], doubt[rows] = old.data, 0 if old.doubt is None else old.doubt
    return Chunks(found, doubt if doubt.any() else None)


def _taking(rows: Array) -> Callable[[Array], Array]:
    return lambda array: array[rows]


def _synchronize(strand: Strand, memory: Memory, elements: Array, releases: bool, acquires: bool) -> None:
    order, released = strand.block.order, strand.block.grid.released
    if releases or (acquires and released):
        for element in np.unique(elements).tolist():
            threads, clock = strand.threads[elements == element], released.get((memory, element), {})
            if releases:
                released[memory, element] = order.release(threads, clock)
            if acquires:
                order.acquire(threads, clock)


def _atomic(code: Expressions, stmt: ir.Atomic) -> Action:
    place, evaluate = code.place(Address(stmt.buffer, stmt.indices)), code.value(stmt.value)
    assign = code.bind(stmt.result) if stmt.result else None
    dtype, site = stmt.buffer.dtype, place.site
    releases = stmt.order in ("release", "acq_rel", "seq_cst")
    acquires = stmt.result is not None or stmt.order in ("acquire", "acq_rel", "seq_cst")

    def atomic(strand: Strand) -> None:
        memory, index = place.storage(strand), place.element(strand)
        operand = to_chunks(strand, evaluate(strand), dtype)
        if stmt.buffer.scope is Scope.LOCAL:
            old = place.load(strand, 1)
            place.store(strand, 1, _combined(stmt.op, old, operand, site))
        else:
            elements = memory.locate(strand.each(index), 1, strand.threads, site)
            _synchronize(strand, memory, elements, False, acquires)
            old = update(memory, stmt.op, elements, operand, strand.actor(), site)
            _synchronize(strand, memory, elements, releases or strand.block.has_fenced, False)
            changed = not np.array_equal(old.data, memory.peek(elements, dtype.bits, site).data)
            strand.block.grid.timeline.changes += changed
        if assign:
            assign(strand, from_chunks(strand, old, dtype))

    return atomic


def _add_vector(code: Expressions, stmt: isa.AtomicAddVector) -> Action:
    dst, src, count = code.place(stmt.dst), code.place(stmt.src), stmt.count

    def add(strand: Strand) -> None:
        memory = dst.storage(strand)
        chunks = memory.locate(strand.each(dst.element(strand)), count, strand.threads, dst.site)
        elements = (chunks[:, None] * count + np.arange(count)).reshape(-1)
        operand = src.load(strand, count).doubting(strand.doubt).arranged(lambda x: x.reshape(len(elements), -1))
        update(memory, "add", elements, operand, strand.block.order.actor(strand.threads.repeat(count)), dst.site)

    return add


ACTIONS: dict[type, Callable[[Expressions, Any], Action]] = {ir.Atomic: _atomic, isa.AtomicAddVector: _add_vector}
