"""Conversions for a target that reaches bfloat16 only from float32."""

from __future__ import annotations

from tilecore.ir import Expr, build
from tilecore.ir.dtypes import FLOAT32

__all__ = ["integer_to_odd"]

#: By an integer's width: from a size of 2**first on, so many low bits go. That leaves between 10 and 24.
_CUTS = {32: ((24, 8),), 64: ((24, 14), (38, 28), (52, 40))}


def integer_to_odd(value: Expr) -> Expr:
    """An integer as a float32 that rounds to the same bfloat16: the bits that do not fit become one sticky bit.

    2**25 + 2**17 + 1 lies just above a tie. Its nearest float32 is that tie, which would then round down.
    """
    for first, count in _CUTS.get(value.dtype.bits, ()):
        low = build.const((1 << count) - 1, value.dtype)
        sticky = build.op("bit_or", value, build.add(build.op("bit_and", value, low), low))
        tests = [build.lt(value, 1 << first), *([build.lt(-1 << first, value)] if value.dtype.kind == "int" else [])]
        value = build.select(build.all_of(tests), value, build.op("bit_and", sticky, build.op("bit_not", low)))
    return build.cast(value, FLOAT32)
