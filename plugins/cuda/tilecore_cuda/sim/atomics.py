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
from tilecore_cuda.sim.clocks import ORDINARY, Actor
from tilecore_cuda.sim.expressions import Expressions, from_chunks, to_chunks
from tilecore_cuda.sim.memory import Memory
from tilecore_cuda.sim.poison import Chunks
from tilecore_cuda.sim.races import UPDATE, Site
from tilecore_cuda.sim.state import Action, ThreadGroup


def _flushed(values: Array) -> Array:
    """float32 values, with zeros of the same sign in the place of subnormal ones."""
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), values), values)


def _combined(op: str, old: Chunks, operand: Chunks, site: Site, flushes: bool = False) -> Chunks:
    if op == "exchange":
        return operand
    dtype = site.buffer.dtype
    args = [x.data.view(numpy_dtype(dtype)) for x in (old, operand)]
    values = _flushed(np.add(*map(_flushed, args))) if flushes else semantics.apply(op, args, dtype, dtype)
    new = Chunks(values.view(np.uint8))
    for poison in (old.poison, operand.poison):
        new = new.poisoned(None if poison is None else poison.max(1))
    return new


def _swapped(old: Chunks, expected: Chunks, operand: Chunks) -> Chunks:
    new = Chunks(np.where((old.data == expected.data).all(1, keepdims=True), operand.data, old.data))
    for poison in (old.poison, expected.poison, operand.poison):
        new = new.poisoned(None if poison is None else poison.max(1))
    return new


def update(
    memory: Memory, op: str, elements: Array, operand: Chunks, actor: Actor, site: Site, expected: Chunks | None = None
) -> Chunks:
    """Combine values into elements, in order, and return what each found there. A compare-and-swap has `expected`."""
    bits = site.buffer.dtype.bits
    # `atom` and `red` flush subnormal float32 values in global memory. TMA, which acts through a proxy, does not.
    flushes = (op, site.buffer.dtype, site.buffer.scope, actor.proxy) == ("add", "float32", Scope.GLOBAL, ORDINARY)
    memory.note(UPDATE, elements, bits, actor, site)
    order = elements.argsort(kind="stable")
    turns = np.arange(len(order)) - elements[order].searchsorted(elements[order])
    found, poison = np.empty_like(operand.data), np.zeros_like(operand.data)
    for turn in range(turns.max(initial=-1) + 1):
        rows = order[turns == turn]
        old, new = memory.peek(elements[rows], bits, site), operand.arranged(_taking(rows))
        if expected is None:
            new = _combined(op, old, new, site, flushes)
        else:
            new = _swapped(old, expected.arranged(_taking(rows)), new)
        memory.poke(elements[rows], bits, new, site)
        found[rows], poison[rows] = old.data, 0 if old.poison is None else old.poison
    return Chunks(found, poison if poison.any() else None)


def _taking(rows: Array) -> Callable[[Array], Array]:
    return lambda array: array[rows]


def _synchronize(group: ThreadGroup, memory: Memory, elements: Array, releases: bool, acquires: bool) -> None:
    order, released = group.block.order, group.block.grid.released
    if releases or (acquires and released):
        for element in np.unique(elements).tolist():
            threads, clock = group.threads[elements == element], released.get((memory, element), {})
            if releases:
                released[memory, element] = order.release(threads, clock)
            if acquires:
                order.acquire(threads, clock)


def _atomic(code: Expressions, stmt: ir.Atomic) -> Action:
    place, evaluate = code.place(Address(stmt.buffer, stmt.indices)), code.value(stmt.value)
    assign = code.bind(stmt.result) if stmt.result else None
    compare = code.value(stmt.expected) if isinstance(stmt, ir.CompareAndSwap) else None
    dtype, site = stmt.buffer.dtype, place.site
    releases = stmt.order in ("release", "acq_rel", "seq_cst")
    acquires = stmt.result is not None or stmt.order in ("acquire", "acq_rel", "seq_cst")

    def atomic(group: ThreadGroup) -> None:
        memory, index = place.storage(group), place.element(group)
        operand = to_chunks(group, evaluate(group), dtype)
        expected = to_chunks(group, compare(group), dtype) if compare else None
        if stmt.buffer.scope is Scope.LOCAL:
            old = place.load(group, 1)
            new = _combined(stmt.op, old, operand, site) if expected is None else _swapped(old, expected, operand)
            place.store(group, 1, new)
        else:
            elements = memory.locate(group.each(index), 1, group.threads, site)
            _synchronize(group, memory, elements, False, acquires)
            old = update(memory, stmt.op, elements, operand, group.actor(), site, expected)
            _synchronize(group, memory, elements, releases or group.block.has_fenced, False)
            changed = not np.array_equal(old.data, memory.peek(elements, dtype.bits, site).data)
            group.block.grid.timeline.changes += changed
        if assign:
            assign(group, from_chunks(group, old, dtype))

    return atomic


def _add_vector(code: Expressions, stmt: isa.AtomicAddVector) -> Action:
    dst, src, count = code.place(stmt.dst), code.place(stmt.src), stmt.count

    def add(group: ThreadGroup) -> None:
        memory = dst.storage(group)
        chunks = memory.locate(group.each(dst.element(group)), count, group.threads, dst.site)
        elements = (chunks[:, None] * count + np.arange(count)).reshape(-1)
        operand = src.load(group, count).poisoned(group.poison).arranged(lambda x: x.reshape(len(elements), -1))
        update(memory, "add", elements, operand, group.block.order.actor(group.threads.repeat(count)), dst.site)

    return add


ACTIONS: dict[type, Callable[[Expressions, Any], Action]] = {
    ir.Atomic: _atomic,
    ir.CompareAndSwap: _atomic,
    isa.AtomicAddVector: _add_vector,
}
