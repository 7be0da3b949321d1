"""Loads and stores whose lanes lie in a fixed pattern, as a few whole vectors and shuffles.

With four lanes at offsets 0, 2, 4 and 6, and vectors of four elements, one run holds elements 0 to 3 and the other 3 to
6. No run passes the least or the greatest offset, so none reads outside the tensor.
"""

from __future__ import annotations

from typing import NamedTuple

from tilecore.ir import Expr
from tilecore_cpu.codegen.assembly import Function, Value, constants


class Run(NamedTuple):
    start: int
    length: int
    places: dict[int, int]  # by lane, its element's position in the run


def by_lane(expr: Expr, lanes: int) -> list[int]:
    """The values of an expression that depends on the lane alone."""
    import numpy as np

    from tilecore.ir import semantics

    values = semantics.evaluate(expr, dict.fromkeys(expr.free, np.arange(lanes, dtype="int32")))
    return list(map(int, np.broadcast_to(values, lanes)))


def covering(offsets: list[int], longest: int) -> list[Run]:
    """The runs for these offsets of the lanes, or none if there would be too many to pay."""
    left, end, lanes = dict(enumerate(offsets)), max(offsets) + 1, len(offsets)
    length, found = min(longest, 1 << (end - min(offsets)).bit_length() - 1), []
    while left:
        start = min(*left.values(), end - length)
        found.append(Run(start, length, {lane: at - start for lane, at in left.items() if at < start + length}))
        left = {lane: at for lane, at in left.items() if at >= start + length}
    return found if 2 * len(found) <= lanes else []


def load(fn: Function, first: Value, element: str, lanes: int, found: list[Run]) -> Value:
    def picked(run: Run) -> Value:
        vector = fn.load(fn.offset(first, element, run.start), element, run.length)
        return fn.shuffle(vector, (run.places.get(lane, "poison") for lane in range(lanes)))

    result = picked(found[0])
    for run in found[1:]:
        result = fn.shuffle(result, (lane + lanes * (lane in run.places) for lane in range(lanes)), picked(run))
    return result


def store(fn: Function, first: Value, value: Value, active: Value | None, found: list[Run]) -> None:
    """The lanes must have different elements."""
    for run in found:
        owners = {at: lane for lane, at in run.places.items()}
        order = [owners.get(at, 0) for at in range(run.length)]
        mask = constants((int(at in owners) for at in range(run.length)), "i1")
        mask = fn.binary("and", mask, fn.shuffle(active, order)) if active else mask
        fn.store(fn.offset(first, value.element, run.start), fn.shuffle(value, order), mask)


def are_distinct(found: list[Run]) -> bool:
    return all(len(set(run.places.values())) == len(run.places) for run in found)


def transposed(fn: Function, places: list[Value], element: str, column: int) -> Value:
    """One of the four 32-bit elements at each lane's place. LLVM shares all but the last step among the four.

    No shuffle crosses a register's 16-byte parts, so each is one cheap instruction.
    """
    size, parts = min(len(places), fn.module.machine.lanes), []
    corners = range(0, size, 4)
    for start in range(0, len(places), size):
        rows = [fn.concatenated([fn.load(places[start + at + row], element, 4) for at in corners]) for row in range(4)]
        pairs = [at + column // 2 * 2 + step for at in corners for step in (0, size, 1, size + 1)]
        low, high = fn.shuffle(rows[0], pairs, rows[1]), fn.shuffle(rows[2], pairs, rows[3])
        parts.append(fn.shuffle(low, (at + column % 2 * 2 + x for at in corners for x in (0, 1, size, size + 1)), high))
    return fn.concatenated(parts)
