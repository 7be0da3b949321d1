"""A product of float32 tiles that keeps more than the 10 bits of fraction which tensor cores take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import attrs

from tilecore.ir import build
from tilecore.ir.dtypes import FLOAT32, INT32
from tilecore.ir.expr import Expr, Region, Scope
from tilecore.ir.formulas import Formula, new_tile
from tilecore.ir.stmt import Body, Effect, Stmt
from tilecore.ir.tiles import Composite, Gemm

__all__ = ["PreciseGemm"]

#: The bits of a float32 that TF32 has.
_TF32_BITS = -(1 << 13)


@attrs.frozen
class PreciseGemm(Composite):
    """`gemm`, in plain float32 arithmetic ("ieee"), or as three products in TF32 ("tf32x3").

    For the second, each operand is split into its TF32 part and the rest. `high @ high + high @ low + low @ high` then
    lacks only `low @ low`, which is 2**-20 of a term at most.
    """

    gemm: Gemm
    precision: Literal["ieee", "tf32x3"]

    def effects(self) -> tuple[Effect, ...]:
        return self.gemm.effects()

    def expand(self) -> Body:
        gemm, body = self.gemm, list[Stmt]()

        def part(tile: Region, of: Callable[[Expr], Expr], name: str, scope: Scope = Scope.SHARED) -> Region:
            whole = Formula.reading(tile).cast(FLOAT32)
            return Formula(whole.shape, of(whole.element)).stored(f"{tile.buffer.name}_{name}", body.append, scope)

        if self.precision == "ieee":
            a, b = (
                tile if _is_apart_and_shared(tile, gemm) else part(tile, lambda x: x, "held")
                for tile in (gemm.a, gemm.b)
            )
            return (*body, *attrs.evolve(gemm, a=a, b=b).as_steps())
        scope = Scope.SHARED if gemm.transpose_a else Scope.FRAGMENT
        high_a, low_a = part(gemm.a, _high, "high", scope), part(gemm.a, _low, "low", scope)
        high_b, low_b = part(gemm.b, _high, "high"), part(gemm.b, _low, "low")
        small = new_tile("corrections", gemm.c.dims, FLOAT32, body.append)
        body.append(attrs.evolve(gemm, a=low_a, b=high_b, c=small, clear=build.TRUE))
        body.append(attrs.evolve(gemm, a=high_a, b=low_b, c=small, clear=build.FALSE))
        body.append(attrs.evolve(gemm, a=high_a, b=high_b))
        # An infinite operand makes the corrections NaN, and then the main product has the answer.
        total, correction = (Formula.reading(tile).element for tile in (gemm.c, small))
        correction = build.cast(build.select(build.op("isfinite", correction), correction, 0), total.dtype)
        return (*body, Formula(gemm.c.dims, build.add(total, correction)).loop(gemm.c))


def _is_apart_and_shared(tile: Region, gemm: Gemm) -> bool:
    return tile.buffer.scope is Scope.SHARED and tile.buffer.root is not gemm.c.buffer.root


def _high(x: Expr) -> Expr:
    """A NaN whose payload lies in its low bits alone would become an infinity."""
    truncated = build.bitcast(build.op("bit_and", build.bitcast(x, INT32), _TF32_BITS), FLOAT32)
    return build.select(build.op("isnan", x), float("nan"), truncated)


def _low(x: Expr) -> Expr:
    return build.sub(x, _high(x))
