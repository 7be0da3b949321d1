"""Questions about integer indices: which position reaches an element, how large a count can be, where a loop begins."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from tilecore import ir
from tilecore.analysis import conjuncts
from tilecore.ir import Const, Expr, Op, Var, build, visit
from tilecore.ir.dtypes import INT32
from tilecore.ir.linear import INDEX_TYPES, Linear
from tilecore.ir.simplify import Facts
from tilecore_autodiff.graph.values import AXES, UNBOUNDED, Counters, Indices, Shape, position

#: A count whose range ends above this is taken to be limited by its type alone.
_LARGEST_RANGE = 1 << 16


def linear(index: Expr) -> Linear:
    """An index as a sum, in which widening hides no term. Its terms may be of several types."""
    own = Linear.of(index)
    total = Linear({}, own.constant)
    for term, factor in own.terms.items():
        widens = isinstance(term, Op) and term.name == "cast" and term.args[0].dtype == INT32 != term.dtype
        total += (linear(term.operands[0]) if widens and term.dtype in INDEX_TYPES else Linear({term: 1})) * factor
    return total


def summed(total: Linear, dtype: ir.DType = INT32) -> Expr:
    """The expression of a sum, with its terms converted to one type."""
    parts = (Linear({build.cast(term, dtype): factor}, 0, dtype) for term, factor in total.terms.items())
    return functools.reduce(Linear.__add__, parts, Linear({}, total.constant, dtype)).expr()


def moves(expr: Expr) -> bool:
    """Whether an expression differs between the positions of a step."""
    return not expr.free.isdisjoint(AXES)


def unused_axes(indices: Indices, shape: Shape) -> list[int]:
    """The axes along which a step's positions all have the same indices."""
    used = {var for index in indices for var in index.free}
    return [axis for axis, extent in enumerate(shape) if extent > 1 and AXES[axis] not in used]


def invert(indices: Indices, lanes: Shape, target: Shape) -> tuple[dict[Expr, Expr], Expr] | None:
    """Which position of `lanes` has `indices` equal to a position of `target`, and whether any has.

    `(8 * k + i,)` over 8 lanes gives `i - 8 * k` for `i`, if that lies in 0 to 7. It is None unless the axes are digits
    of the indices. An axis that no index uses is left out.
    """
    found: dict[Expr, Expr] = {}
    tests: list[Expr] = []
    for index, wanted in zip(indices, position(target), strict=True):
        digits, offset = linear(index).split(lambda term, _: moves(term))
        if any(term not in AXES or term in found for term in digits.terms):
            return None
        extents = {term: lanes[AXES.index(term)] for term in digits.terms}
        lowest = sum(factor * (extents[term] - 1) for term, factor in digits.terms.items() if factor < 0)
        rest, room = build.sub(wanted, summed(offset.plus(lowest))), None
        for term, factor in sorted(digits.terms.items(), key=lambda item: -abs(item[1])):
            if room is not None and abs(factor) * extents[term] > room:
                return None
            digit, rest, room = build.floordiv(rest, abs(factor)), build.floormod(rest, abs(factor)), abs(factor)
            found[term] = digit if factor > 0 else build.sub(extents[term] - 1, digit)
            tests += [build.le(0, digit), build.lt(digit, extents[term])]
        tests.append(build.eq(rest, 0))
    return found, build.all_of(tests)


def region_of(load: ir.Load, shape: Shape) -> ir.Region | None:
    """The tile that an access covers as a step runs over `shape`, without its axes of one element, if it is a box."""
    starts, axes, order = list[Expr](), list[int](), list[Expr]()
    for axis, index in enumerate(load.indices):
        digits, offset = linear(index).split(lambda term, _: moves(term))
        if list(digits.terms.values()) not in ([], [1]):
            return None
        starts.append(summed(offset, index.dtype) if digits.terms else index)
        axes += [axis] if digits.terms else []
        order += digits.terms
    if not order or order != [index for index in position(shape) if index is not build.ZERO]:
        return None
    return ir.Region(load.buffer, tuple(starts), tuple(axes), build.shape_of(n for n in shape if n > 1))


def covers(indices: Indices, counters: Counters, shape: Sequence[Expr], facts: Facts) -> bool:
    """Whether the indices reach every element of a tensor as the counters run through all their values."""
    extents = dict[Expr, Expr](counters)
    for index, size in zip(indices, shape, strict=True):
        total, span = linear(index), build.lift(1)
        for term, factor in sorted(total.terms.items(), key=lambda item: item[1]):
            if term not in extents or ir.static(span) != factor:
                return False
            span = build.mul(extents.pop(term), factor)
        if total.constant or not facts.is_not_negative(linear(facts.simplify(span)) - linear(size)):
            return False
    return all(facts.proves(build.lt(0, extent)) for extent in extents.values())


def greatest(count: Expr, counters: Counters, host: Collection[Var], facts: Facts) -> Expr:
    """A bound on a count that the host can evaluate, whatever the counters and the data are, or else `UNBOUNDED`."""
    extents = dict[Expr, Expr](counters)

    def end(expr: Expr, upper: bool) -> Expr | None:
        if expr.pure and expr.free <= set(host):
            return build.cast(expr, INT32)
        if extents.get(expr, UNBOUNDED) is not UNBOUNDED:
            return build.cast(build.sub(extents[expr], 1), INT32) if upper else build.ZERO
        total = linear(expr)
        if expr not in total.terms:
            ends = [(end(term, upper == (factor > 0)), factor) for term, factor in total.terms.items()]
            known = [build.mul(value, factor) for value, factor in ends if value is not None]
            return build.total([*known, total.constant]) if len(known) == len(ends) else None
        match expr:
            case Op("floordiv", (inner, Const(int(by)))) if by > 0 and (value := end(inner, upper)):
                return build.floordiv(value, by)
            case Op("min" | "max" | "select" as name, args):
                known = [value for arg in args[-2:] if (value := end(arg, upper))]
                outer = "max" if upper else "min"
                if len(known) == 2 or (known and name not in (outer, "select")):
                    return build.op(outer if name == "select" else name, known[0], known[-1])
        low, high = facts.range(expr)
        return build.const(high if upper else low) if abs(high if upper else low) <= _LARGEST_RANGE else None

    found = end(count, True)
    return UNBOUNDED if found is None else facts.simplify(build.maximum(found, 0))


def solve(condition: Expr, var: Var) -> tuple[list[Expr], list[Expr], list[Expr]]:
    """A condition as bounds on a variable: what it is at least, what it is less than, and the tests that remain.

    `k < (128 * b + 191) // 64` gives `b >= (64 * k - 127 + 127) // 128`.
    """
    lows: list[Expr] = []
    highs: list[Expr] = []
    rest: list[Expr] = []

    def not_negative(goal: Linear) -> None:
        inner, others = goal.split(lambda term, _: var in term.free)
        match [*inner.terms.items()]:
            case [(Var(), factor)] if factor > 0:
                lows.append(build.floordiv(summed((others * -1).plus(factor - 1)), factor))
            case [(Var(), factor)]:
                highs.append(build.add(build.floordiv(summed(others), -factor), 1))
            case [(Op("floordiv", (x, Const(int(by)))), factor)] if by > 0:
                limit = linear(build.floordiv(summed(others), abs(factor))) * by
                not_negative(limit + linear(x) if factor > 0 else (limit - linear(x)).plus(by - 1))
            case [(Op("min" | "max" as name, args), factor)] if (name == "min") == (factor > 0):
                for arg in args:
                    not_negative(others + linear(arg) * factor)
            case _:
                rest.append(build.le(0, summed(goal)))

    for test in conjuncts(condition):
        match test:
            case Op("lt" | "le" as name, (a, b)) if a.dtype == INT32 and var in test.free:
                not_negative((linear(b) - linear(a)).plus(-(name == "lt")))
            case _:
                rest.append(test)
    return lows, highs, rest


def divisors(exprs: Sequence[Expr], counters: Counters, facts: Facts) -> Mapping[Var, int]:
    """For each counter that is taken apart by `//` or `%`, the greatest such divisor that also divides its extent."""
    extents, found = dict(counters), dict[Var, int]()
    for expr in visit.subexpressions(exprs):
        match expr:
            case Op("floordiv" | "floormod" | "truncdiv" | "truncmod", (Var() as var, Const(int(by)))) if by > 1:
                if var in extents and facts.divisor(extents[var]) % by == 0 and ir.static(extents[var]) != by:
                    found[var] = max(found.get(var, 1), by)
    return found
