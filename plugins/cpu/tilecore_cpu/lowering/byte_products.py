"""Sums of products of bytes, which a processor multiplies and adds four at a time."""

from __future__ import annotations

from typing import NamedTuple

from tilecore.ir import Expr, Load, Op
from tilecore.ir.dtypes import INT32
from tilecore.ir.linear import Linear

GROUP = 4  # bytes in a lane


class Quad(NamedTuple):
    """The dot product of the four neighbours from `a` on with the four from `b` on, and its four terms."""

    a: Load
    b: Load
    terms: tuple[Expr, ...]


def factors(term: Expr) -> tuple[Load, Load] | None:
    """The two loads of `int32(a[i]) * int32(b[j])`, if they are of bytes."""
    match term:
        case Op("mul", (Op("cast", (Load() as a,)), Op("cast", (Load() as b,)))) if term.dtype == INT32:
            return (a, b) if {a.dtype, b.dtype} <= {"int8", "uint8"} else None
    return None


def quads(total: Linear) -> list[Quad]:
    """The groups among a sum's terms. Each load's one index is its offset."""
    found: dict[tuple[object, ...], tuple[Expr, Load, Load]] = {}
    for term, scale in total.terms.items():
        if scale == 1 and (pair := factors(term)) and all(load.indices[0].pure for load in pair):
            found[_key(*pair, 0)] = term, *pair
    result = []
    for _, a, b in sorted(found.values(), key=lambda each: Linear.of(each[1].indices[0]).constant):
        keys = [_key(a, b, step) for step in range(GROUP)]
        if all(key in found for key in keys):
            result.append(Quad(a, b, tuple(found.pop(key)[0] for key in keys)))
    return result


def _key(a: Load, b: Load, step: int) -> tuple[object, ...]:
    offsets = [Linear.of(load.indices[0]) for load in (a, b)]
    return a.buffer, b.buffer, *((frozenset(offset.terms.items()), offset.constant + step) for offset in offsets)
