"""Masks of gradients that are zero there anyway.

After `p = exp(x if keep else -inf)`, the gradient of `x` is `g * p if keep else 0`. Where `keep` fails, `p` is zero
already, so the second mask can go.
"""

from __future__ import annotations

import functools
import math

from tilecore.ir import Const, Expr, Load, Op
from tilecore_autodiff.graph.steps import Map, Step, Steps
from tilecore_autodiff.graph.traversal import definitions, rewrite
from tilecore_autodiff.graph.values import element


def without_idle_masks(body: Steps) -> Steps:
    """The steps, without each mask that puts zeros where its operand has them, given that other factors are finite."""
    defined = definitions(body)

    @functools.cache
    def limit(expr: Expr, test: Expr, shape: tuple[int, ...]) -> float | None:
        """Zero or an infinity, if a formula is that wherever the test fails."""
        match expr:
            case Const(value):
                return value if value == 0 or math.isinf(value) else None
            case Load(buffer) if isinstance(step := defined.get(buffer), Map) and step.shape == shape:
                return limit(step.value, test, shape) if expr is element(buffer) else None
            case Op("select", (condition, a, b)):
                otherwise = limit(b, test, shape)
                return otherwise if condition is test or otherwise == limit(a, test, shape) else None
            case Op("cast", (x,)):
                return limit(x, test, shape)
            case Op("exp" | "exp2", (x,)):
                return 0 if limit(x, test, shape) == -math.inf else None
            case Op("add" | "sub", (a, b)):
                first = limit(a, test, shape)
                return first if first and limit(b, test, shape) is None else None
            case Op("mul", (x, Const(factor))) if math.isfinite(factor) and factor:
                return None if (first := limit(x, test, shape)) is None else first * factor
            case Op("mul", (a, b)):
                return 0 if 0 in (limit(a, test, shape), limit(b, test, shape)) else None
        return None

    def rule(step: Step) -> list[Step] | None:
        match step:
            case Map(out, Op("select", (test, Load() as kept, Const(0)))):
                return [Map(out, kept, loc=step.loc)] if limit(kept, test, out.dims) == 0 else None
        return None

    return rewrite(body, rule)
