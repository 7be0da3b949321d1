"""Identities of floating-point formulas. A backward pass may regroup what a forward pass must leave as written."""

from __future__ import annotations

import math

from tilecore.analysis import conjuncts
from tilecore.ir import Const, Expr, Op, build, visit
from tilecore.ir.simplify import Facts


def is_constant(expr: Expr, value: float) -> bool:
    return isinstance(expr, Const) and expr.value == value


def is_infinite(expr: Expr) -> bool:
    return isinstance(expr, Const) and math.isinf(expr.value)


def terms_of(expr: Expr) -> list[Expr]:
    """What a sum adds up."""
    return (
        [term for arg in expr.args for term in terms_of(arg)] if isinstance(expr, Op) and expr.name == "add" else [expr]
    )


def simplified(expr: Expr, facts: Facts) -> Expr:
    return visit.rewrite_exprs(facts.simplify(expr), _identity)


def _identity(expr: Expr) -> Expr | None:
    match expr:
        case Op("or", (a, Op("not", (b,)))) if a is b:
            return build.TRUE
        case Op("select", (_, a, b)) if a is b:
            return a
        case Op("select", (test, Op("select", (inner, a, _)), b)) if set(conjuncts(inner)) <= set(conjuncts(test)):
            return build.select(test, a, b)
        case Op("select", (test, a, Op("select", (inner, _, b)))) if inner is test:
            return build.select(test, a, b)
        case Op("select", (Op("not", (test,)), a, Op("select", (inner, b, _)))) if inner is test:
            return build.select(test, b, a)
        case _ if not expr.dtype.is_float:
            return None
        case Op("add", (Const(0), x)) | Op("add" | "sub", (x, Const(0))):
            return x
        case Op("mul", (Const(1), x)) | Op("mul" | "div", (x, Const(1))) | Op("neg", (Op("neg", (x,)),)):
            return x
        case Op("mul", (Const(0) as zero, _)) | Op("mul", (_, Const(0) as zero)) | Op("div", (Const(0) as zero, _)):
            return zero
        case Op("mul", (Op("mul", (x, Const() as a)), Const() as b)) if expr.dtype.bits >= 32:
            return build.mul(x, build.mul(a, b))
        case Op("max" | "min" as name, (Const(end), x)) if end == (-math.inf if name == "max" else math.inf):
            return x
        case Op("cast", (Op("cast", (x,)) as inner,)) if x.dtype.is_float and inner.dtype.bits > x.dtype.bits >= 16:
            return build.cast(x, expr.dtype) if inner.dtype.is_float else None
    return None
