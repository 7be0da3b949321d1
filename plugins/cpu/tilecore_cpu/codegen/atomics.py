"""Atomic updates. Only a tensor can be reached by another processor, so those on chip are plain loads and stores."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilecore.ir import Atomic, CompareAndSwap, Load, Scope, build
from tilecore_cpu.codegen.assembly import Value, constant, type_of
from tilecore_cpu.codegen.frames import Frame, memory_type

_ORDERS = {"relaxed": "monotonic"}
_OPCODES = {"add": "add", "exchange": "xchg", "bit_and": "and", "bit_or": "or", "bit_xor": "xor"}


def update(stmt: Atomic, frame: Frame) -> Value | None:
    """Make the update of each lane that is on, and return the old values if they are wanted."""
    fn, dtype, [offset] = frame.function, stmt.buffer.dtype, stmt.indices
    (pointer, first), value = frame.address(stmt.buffer, offset), frame.value(stmt.value)
    if isinstance(stmt, CompareAndSwap):
        expected, swap = frame.value(stmt.expected), functools.partial(_compare_and_swap, stmt, frame)
        return (
            _each_lane(stmt, frame, swap, pointer, expected, value) if frame.lanes else swap(pointer, expected, value)
        )
    one = functools.partial(_one, stmt, frame)
    if not frame.lanes:
        return one(pointer, value)
    if first and stmt.buffer.scope is not Scope.GLOBAL:
        old = frame.value(Load(stmt.buffer, stmt.indices))
        frame.store(stmt.buffer, offset, frame.arithmetic.combine(stmt.op, dtype, old, value))
        return old
    if stmt.result is None and not pointer.lanes and stmt.op != "exchange":
        _one(stmt, frame, pointer, _across_lanes(stmt, frame, value))
        return None
    group = min(frame.machine.atomic_bytes // dtype.bytes, frame.lanes)
    if stmt.result or not first or frame.active or group == 1:
        return _each_lane(stmt, frame, one, pointer, value)
    aligned, apart, done = fn.labels("aligned", "apart", "done")
    phase = fn.binary("and", fn.convert("ptrtoint", first, "i64"), group * dtype.bytes - 1)
    fn.branch(fn.binary("icmp eq", phase, 0), aligned, apart)
    for start in range(0, frame.lanes, group):
        part = fn.shuffle(fn.splat(value, frame.lanes), range(start, start + group))
        _exchange(stmt, frame, fn.offset(first, memory_type(dtype), start), part)
    fn.go(done, apart)
    _each_lane(stmt, frame, one, pointer, value)
    fn.go(done)
    return None


def _across_lanes(stmt: Atomic, frame: Frame, value: Value) -> Value:
    fn, dtype, total = frame.function, stmt.buffer.dtype, frame.function.splat(value, frame.lanes)
    if frame.active:
        total = fn.select(frame.active, total, frame.value(build.identity(stmt.op, dtype)))
    while half := total.lanes // 2:
        parts = fn.shuffle(total, range(half)), fn.shuffle(total, range(half, 2 * half))
        total = frame.arithmetic.combine(stmt.op, dtype, *parts)
    return fn.extract(total, constant(0))


def _each_lane(stmt: Atomic, frame: Frame, one: Callable[..., Value], *operands: Value) -> Value | None:
    fn, element = frame.function, memory_type(stmt.buffer.dtype)
    olds = fn.slot(element, frame.lanes) if stmt.result else None
    with fn.each_lane(frame.active, frame.lanes) as lane:
        old = one(*(fn.extract(operand, lane) for operand in operands))
        if olds:
            fn.store(fn.offset(olds, element, lane), frame.to_memory(old))
    return olds and frame.from_memory(fn.load(olds, element, frame.lanes), stmt.buffer.dtype)


def _updated(stmt: Atomic, frame: Frame, old: Value, value: Value) -> Value:
    dtype = stmt.buffer.dtype
    return frame.to_memory(frame.arithmetic.combine(stmt.op, dtype, frame.from_memory(old, dtype), value))


def _one(stmt: Atomic, frame: Frame, pointer: Value, value: Value) -> Value:
    fn, dtype = frame.function, stmt.buffer.dtype
    if stmt.buffer.scope is not Scope.GLOBAL:
        old = fn.load(pointer, memory_type(dtype))
        fn.store(pointer, _updated(stmt, frame, old, value))
    elif dtype.is_integer and stmt.op in _OPCODES:
        order = _ORDERS.get(stmt.order, stmt.order)
        old = fn.emit(f"atomicrmw {_OPCODES[stmt.op]} {pointer}, {value} {order}", memory_type(dtype))
    else:
        old = _exchange(stmt, frame, pointer, value)
    return frame.from_memory(old, dtype)


def _compare_and_swap(stmt: CompareAndSwap, frame: Frame, pointer: Value, expected: Value, value: Value) -> Value:
    fn, dtype = frame.function, stmt.buffer.dtype
    word, order = f"i{dtype.bits}", _ORDERS.get(stmt.order, stmt.order)
    expected, value = (fn.emit(f"bitcast {frame.to_memory(each)} to {word}", word) for each in (expected, value))
    if stmt.buffer.scope is Scope.GLOBAL:
        failure = {"release": "monotonic", "acq_rel": "acquire"}.get(order, order)
        pair = fn.emit(f"cmpxchg {pointer}, {expected}, {value} {order} {failure}", f"{{{word}, i1}}")
        old = fn.emit(f"extractvalue {pair}, 0", word)
    else:
        old = fn.load(pointer, word)
        fn.store(pointer, fn.select(fn.binary("icmp eq", old, expected), value, old))
    return frame.from_memory(fn.emit(f"bitcast {old} to {memory_type(dtype)}", memory_type(dtype)), dtype)


def _exchange(stmt: Atomic, frame: Frame, pointer: Value, value: Value) -> Value:
    """Update an element, or a few neighbours, by comparing and exchanging. Returns what they held."""
    fn, element, size = frame.function, memory_type(stmt.buffer.dtype), stmt.buffer.dtype.bytes * (value.lanes or 1)
    word, order = f"i{8 * size}", _ORDERS.get(stmt.order, stmt.order)
    # The first load is only a guess, so it does no harm if another processor tears it.
    with fn.loop(fn.emit(f"load volatile {word}, {pointer}, align {size}", word)) as loop:
        [expected] = loop.state
        old = fn.emit(f"bitcast {expected} to {type_of(element, value.lanes)}", element, value.lanes)
        new = fn.emit(f"bitcast {_updated(stmt, frame, old, value)} to {word}", word)
        pair = fn.emit(f"cmpxchg {pointer}, {expected}, {new} {order} monotonic, align {size}", f"{{{word}, i1}}")
        loop.state[0] = fn.emit(f"extractvalue {pair}, 0", word)
        loop.require(fn.binary("xor", fn.emit(f"extractvalue {pair}, 1", "i1"), -1))
    return old
