"""The derivative of one formula, with respect to each element and scalar that it reads.

A gradient that passes a `select` takes its condition along as a guard, and is not multiplied by zero. So the side that
was not chosen may be infinite, or may load from outside a tile, as it may in the forward pass.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Set

from tilecore.ir import Buffer, Const, Expr, Load, Op, Var, build, visit
from tilecore.ir.build import add, mul, op, select, sub
from tilecore_autodiff.graph.algebra import is_infinite
from tilecore_autodiff.graph.values import wide

#: Conditions that must all hold, in the order in which they may be evaluated.
Guard = tuple[Expr, ...]

#: A subexpression that is reached under more guards than this gets one gradient for them all.
_MOST_GUARDS = 4
_PRODUCTS = ("mul", "div", "fma")
_UNBOUNDED = (*_PRODUCTS, "add", "sub", "neg", "cast", "select")


def _over(a: Expr | float, b: Expr) -> Expr:
    return op("div", a, b)


def _div(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """By the reciprocal, which a row shares if the divisor is broadcast."""
    share = mul(g, _over(1, b))
    return share, op("neg", mul(share, mul(a, _over(1, b))))


def _pow(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    by_base = select(build.eq(b, 0), 0, mul(g, mul(b, op("pow", a, sub(b, 1)))))
    return by_base, select(build.eq(a, 0), 0, mul(g, mul(y, op("log", a))))


def _atan2(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    share = _over(g, add(mul(a, a), mul(b, b)))
    return mul(share, b), op("neg", mul(share, a))


def sign(x: Expr) -> Expr:
    return sub(build.cast(build.lt(0, x), x.dtype), build.cast(build.lt(x, 0), x.dtype))


#: Each operand's gradient, from the result's gradient `g`, the result `y` and the operands.
RULES: Mapping[str, Callable[..., tuple[Expr, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, op("neg", g)),
    "mul": lambda g, y, a, b: (mul(g, b), mul(g, a)),
    "div": _div,
    "fma": lambda g, y, a, b, c: (mul(g, b), mul(g, a), g),
    "neg": lambda g, y, x: (op("neg", g),),
    "abs": lambda g, y, x: (mul(g, sign(x)),),
    "cast": lambda g, y, x: (g,),
    "copysign": lambda g, y, a, b: (mul(g, mul(sign(a), op("copysign", 1, b))),),
    "fmod": lambda g, y, a, b: (g, op("neg", mul(g, op("trunc", _over(a, b))))),
    "sqrt": lambda g, y, x: (_over(mul(g, 0.5), y),),
    "rsqrt": lambda g, y, x: (mul(mul(g, mul(y, mul(y, y))), -0.5),),
    "exp": lambda g, y, x: (mul(g, y),),
    "exp2": lambda g, y, x: (mul(mul(g, y), math.log(2)),),
    "expm1": lambda g, y, x: (mul(g, add(y, 1)),),
    "log": lambda g, y, x: (_over(g, x),),
    "log2": lambda g, y, x: (mul(_over(g, x), 1 / math.log(2)),),
    "log10": lambda g, y, x: (mul(_over(g, x), 1 / math.log(10)),),
    "log1p": lambda g, y, x: (_over(g, add(x, 1)),),
    "sin": lambda g, y, x: (mul(g, op("cos", x)),),
    "cos": lambda g, y, x: (op("neg", mul(g, op("sin", x))),),
    "tan": lambda g, y, x: (mul(g, add(mul(y, y), 1)),),
    "sinh": lambda g, y, x: (mul(g, op("cosh", x)),),
    "cosh": lambda g, y, x: (mul(g, op("sinh", x)),),
    "tanh": lambda g, y, x: (mul(g, sub(1, mul(y, y))),),
    "asin": lambda g, y, x: (mul(g, op("rsqrt", sub(1, mul(x, x)))),),
    "acos": lambda g, y, x: (op("neg", mul(g, op("rsqrt", sub(1, mul(x, x))))),),
    "atan": lambda g, y, x: (_over(g, add(mul(x, x), 1)),),
    "erf": lambda g, y, x: (mul(mul(g, op("exp", op("neg", mul(x, x)))), 2 / math.sqrt(math.pi)),),
    "pow": _pow,
    "atan2": _atan2,
    # These are constant between their steps. A bitcast gets here only from an integer: `check_bits` refuses the rest.
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "bitcast"), lambda g, y, x: ()),
}


def is_active(expr: Expr, is_source: Callable[[Load | Var], bool]) -> bool:
    """Whether a gradient can pass from an expression to one of the sources."""
    floats = visit.subexpressions([expr], lambda each: each.dtype.is_float)
    return any(isinstance(each, Load | Var) and is_source(each) for each in floats)


def may_be_infinite(expr: Expr, masked: Set[Buffer]) -> bool:
    """Whether a formula passes on an infinite constant, or an element of one of the `masked` values."""
    parts = visit.subexpressions([expr], lambda part: not isinstance(part, Op) or part.name in _UNBOUNDED)
    return any(is_infinite(part) or (isinstance(part, Load) and part.buffer in masked) for part in parts)


def _shares(expr: Op, g: Expr, known: Mapping[Expr, Expr]) -> Iterator[tuple[Expr, Guard, Expr]]:
    """Each operand, with the condition under which it gets a gradient, and that gradient."""

    def widened(x: Expr) -> Expr:
        return build.cast(known.get(x, x), g.dtype)

    match expr:
        case Op("select", (test, a, b)):
            yield from ((a, (test,), g), (b, (build.negate(test),), g))
        case Op("max" | "min" | "nan_max" | "nan_min" as name, (a, b)):
            # A tie is shared, as in `torch.maximum`. A constant takes all of one, as in `torch.relu`.
            for own, other in (a, b), (b, a):
                low, high = (other, own) if name.endswith("max") else (own, other)
                if isinstance(other, Const):
                    yield own, (build.lt(low, high),), g
                else:
                    wins = op("or", build.le(low, high), op("isnan", other))
                    yield own, (wins,), select(build.eq(a, b), mul(g, 0.5), g)
        case Op("div", (top, Op("add", (Const(1), Op("exp", (x,))) | (Op("exp", (x,)), Const(1))) as below)):
            # A sigmoid. The chain rule would multiply an infinite exponential by zero.
            y = _over(1, widened(below))
            yield from ((top, (), mul(g, y)), (x, (), mul(mul(g, widened(expr)), sub(y, 1))))
        case Op(name, args):
            shares = RULES[name.removeprefix("ieee_")](g, widened(expr), *map(widened, args))
            yield from ((arg, (), share) for arg, share in zip(args, shares, strict=False))


def pullback(
    expr: Expr, gradient: Expr, is_source: Callable[[Load | Var], bool], known: Mapping[Expr, Expr], masked: Set[Buffer]
) -> Iterator[tuple[Load | Var, Expr, Expr]]:
    """Each source that a formula reads, with a guard, and what it gets where that holds.

    `gradient` is the formula's own, and `known` has cheaper ways to get some of its subexpressions. The `masked`
    values may hold infinities. A factor of theirs gets nothing from an element whose gradient is zero.
    """
    order = visit.subexpressions([expr], lambda each: each.dtype.is_float)
    active: set[Expr] = set()
    for each in order:
        if is_source(each) if isinstance(each, Load | Var) else not active.isdisjoint(each.operands):
            active.add(each)
    pending: dict[Expr, dict[Guard, Expr]] = {expr: {(): gradient}}
    for each in (each for each in reversed(order) if each in active and each in pending):
        for guard, g in _merged(pending[each], 1 if isinstance(each, Load | Var) else _MOST_GUARDS).items():
            if isinstance(each, Load | Var):
                yield each, build.all_of(guard), g
                continue
            assert isinstance(each, Op)
            for operand, tests, share in _shares(each, g, known):
                if operand in active:
                    shares, share = pending.setdefault(operand, {}), build.cast(share, wide(operand.dtype))
                    key = guard + tests
                    others = [arg for arg in each.args[:2] if arg is not operand and each.name in _PRODUCTS]
                    if any(may_be_infinite(other, masked) for other in others):
                        share = select(build.eq(g, 0), 0, share)
                    shares[key] = add(shares[key], share) if key in shares else share


def _merged(shares: dict[Guard, Expr], most: int) -> dict[Guard, Expr]:
    """Gradients under opposite conditions become one. So do all of them, if they are still too many."""
    for guard in sorted(shares, key=len, reverse=True):
        opposite = (*guard[:-1], build.negate(guard[-1])) if guard else None
        if guard in shares and opposite in shares:
            both = select(guard[-1], shares.pop(guard), shares.pop(opposite))
            shares[guard[:-1]] = add(shares[guard[:-1]], both) if guard[:-1] in shares else both
            return _merged(shares, most)
    if len(shares) <= most:
        return shares
    tests = [build.all_of(guard) for guard in shares]
    total = functools.reduce(add, (select(test, g, 0) for test, g in zip(tests, shares.values(), strict=True)))
    return {(functools.reduce(functools.partial(op, "or"), tests),): total}
