"""Quotients rounded up, and the iteration counts of loops, by formulas that cannot overflow.

`(n + 127) // 128` wraps when `n` is within 127 of 2**31. It is used where the trace's ranges rule that out;
elsewhere the quotient is `-(-n // 128)`.
"""

from __future__ import annotations

from tilecore import ir
from tilecore.ir import build
from tilecore.ir.bounds import Bounds
from tilecore.ir.dtypes import INT32, INT64
from tilecore.ir.linear import INDEX_TYPES, Linear
from tilecore.language import builder as tracer
from tilecore.language.regions import difference


def bounds() -> Bounds:
    """What is known of the integers at this point of the trace."""
    builder = tracer.active()
    return builder.bounds if builder else Bounds()


def ceildiv(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """`a / b` rounded up, for a positive `b`."""
    if a.dtype not in INDEX_TYPES:
        return build.add(build.floordiv(a, b), build.cast(build.ne(build.floormod(a, b), 0), a.dtype))
    if bounds().range(a)[1] + bounds().range(b)[1] - 1 <= a.dtype.limits[1] or ir.static(b) == 1:
        return build.ceildiv(a, b)
    quotient, (least, most) = build.op("neg", build.floordiv(build.op("neg", a), b)), a.dtype.limits
    if bounds().range(a)[0] > least:
        return quotient
    # The least integer is its own negation, which gives this quotient the wrong sign.
    right = build.op("truncdiv", build.const(least, a.dtype), b)
    return build.minimum(quotient, build.select(build.eq(a, least), right, most))


def _steps(low: ir.Expr, high: ir.Expr, step: ir.Expr) -> ir.Expr:
    """How many steps of a positive size it takes to reach `high` from `low`. It may be negative for none."""
    span, gap = difference(high, low), Linear.of(high) - Linear.of(low)
    if not gap.terms and isinstance(step, ir.Const):
        return build.const(-(-gap.constant // ir.int_of(step)))
    if high.dtype == INT64 or bounds().cannot_overflow(build.sub(high, low)):
        return ceildiv(build.cast(span, step.dtype), step)
    if ir.static(step) == 1:  # a count of 2**31 or more is past the limit for int32 bounds
        is_above = bounds().range(high)[0] - bounds().range(low)[1] >= INT32.limits[0]
        return span if is_above else build.sub(build.maximum(high, low), low)
    wide = build.ceildiv(build.sub(build.cast(high, INT64), build.cast(low, INT64)), build.cast(step, INT64))
    return build.cast(build.maximum(wide, 0), INT32)


def iterations(start: ir.Expr, stop: ir.Expr, step: ir.Expr) -> ir.Expr:
    """`len(range(start, stop, step))`, for bounds of one type. It may be negative where the loop does not run."""
    count = build.select(build.lt(0, step), _steps(start, stop, step), _steps(stop, start, build.op("neg", step)))
    count = count if ir.static(count) is None else build.const(ir.int_of(count))
    return build.ZERO if (ir.static(count) or 0) < 0 else count
