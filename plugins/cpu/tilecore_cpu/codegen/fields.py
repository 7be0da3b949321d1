"""Bit fields of packed words, such as four-bit weights, extracted in 32-bit lanes however the program spells it.

    int32(W[k // 2]) >> k % 2 * 4 & 15          broadcast(word) >> (0, 4, 8, 12, 16, 20, 24, 28) & 15

Where neighbouring lanes load the same element, each gets the whole word that holds it. Shifts, masks and conversions
then only change which bit of that word each bit of the value is. A value that is a run of those bits takes two
instructions, where shuffling bytes and shifting each by its own count takes seven or more.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilecore.ir import DType, Expr, Op
from tilecore_cpu.codegen.assembly import Function, Value, constants

#: For each bit of a value, from the lowest, which bit of the word it is. None: it is zero.
Bits = tuple[int | None, ...]


class Field(NamedTuple):
    words: Value
    bits: tuple[Bits, ...]  # by lane


def loaded(fn: Function, first: Value, dtype: DType, offsets: Sequence[int]) -> Field | None:
    """The elements at these offsets from `first`, if lanes share them and they fill whole words with no gap."""
    count = len(set(offsets))
    if not dtype.is_integer or dtype.bits > 32 or count == len(offsets) or count * dtype.bits % 32:
        return None
    if set(offsets) != set(range(count)):
        return None
    size = min(fn.module.machine.lanes, len(offsets))
    parts = []
    for start in range(0, len(offsets), size):
        words = [offset * dtype.bits // 32 for offset in offsets[start : start + size]]
        low, high = min(words), max(words)
        place = fn.offset(first, "i8", 4 * low)
        vector = fn.emit(f"load <{high - low + 1} x i32>, {place}, align 1", "i32", high - low + 1)
        parts.append(fn.shuffle(vector, (word - low for word in words)))
    starts = (offset * dtype.bits % 32 for offset in offsets)
    return Field(fn.concatenated(parts), tuple(tuple(range(start, start + dtype.bits)) for start in starts))


def _resized(bits: Bits, width: int, is_signed: bool) -> Bits:
    return (*bits, *[bits[-1] if is_signed else None] * width)[:width]


def _rule(name: str, dtype: DType, number: int) -> Callable[[Bits], Bits] | None:
    """What an operation whose second operand is a number does to the bits of the first."""
    if name in ("mul", "floordiv", "floormod"):
        if number <= 0 or number.bit_count() != 1:
            return None
        name = {"mul": "shl", "floordiv": "shr", "floormod": "bit_and"}[name]
        number = number - 1 if name == "bit_and" else number.bit_length() - 1
    count = number % dtype.bits
    match name:
        case "shl":
            return lambda bits: (*[None] * count, *bits)[: dtype.bits]
        case "shr":
            return lambda bits: _resized(bits[count:], dtype.bits, dtype.kind == "int")
        case "bit_and":
            return lambda bits: tuple(bit if number >> at & 1 else None for at, bit in enumerate(bits))
    return None


def applied(op: Op, fields: Sequence[Field | None], by_lane: Callable[[Expr], list[int] | None]) -> Field | None:
    """An integer operation on fields. `by_lane` gives an operand's values, if only the lane decides them."""
    match op.name, fields:
        case "cast" | "bitcast", [Field(words, bits)]:
            is_signed = op.args[0].dtype.kind == "int"
            return Field(words, tuple(_resized(each, op.dtype.bits, is_signed) for each in bits))
        case "select", [_, Field(words, ones), Field(same, others)] if same == words and (picks := by_lane(op.args[0])):
            return Field(words, tuple(a if pick else b for pick, a, b in zip(picks, ones, others, strict=True)))
        case _, [Field(words, bits), None] if op.dtype.bits >= 8 and (numbers := by_lane(op.args[1])):
            rules = list(map(functools.partial(_rule, op.name, op.dtype), numbers))
            if None not in rules:
                return Field(words, tuple(rule(each) for rule, each in zip(rules, bits, strict=True) if rule))
    return None


def extracted(fn: Function, field: Field, dtype: DType) -> Value | None:
    """The value in 32 bits, if in every lane it is a run of equally many bits, extended alike."""
    runs = [_run(_resized(bits, 32, dtype.kind == "int")) for bits in field.bits]
    shapes = {run and run[1:] for run in runs}
    if len(shapes) > 1 or not (shape := shapes.pop()):
        return None
    (width, is_signed), starts = shape, [run[0] for run in runs if run]
    if is_signed:
        raised = fn.binary("shl", field.words, constants(32 - width - start for start in starts))
        return fn.binary("ashr", raised, 32 - width)
    return fn.binary("and", fn.binary("lshr", field.words, constants(starts)), (1 << width) - 1)


def _run(bits: Bits) -> tuple[int, int, bool] | None:
    """The first bit, the width, and whether the sign is extended."""
    if (start := bits[0]) is None:
        return None
    width = next((at for at, bit in enumerate(bits) if bit != start + at), 32)
    above = set(bits[width:])
    return (start, width, above != {None}) if above in (set(), {None}, {start + width - 1}) else None
