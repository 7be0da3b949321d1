"""How values change when a number is added to each element of one of them.

If `m[i]` grows by `d[i]`, then `x[i, j] - m[i]` is *shifted* by `-d[i]`, its exponential is *scaled* by `exp(-d[i])`,
and so is a sum of those along `j`. The quotient of two such sums does not change at all. This is dimensional analysis,
and it proves that a softmax does not depend on the maximum that it subtracts, whatever its spelling.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Literal, TypeVar

import attrs

from tilecore.ir import Buffer, Const, Expr, Load, Op, build
from tilecore.ir.visit import subexpressions
from tilecore_autodiff.graph.algebra import is_constant, is_infinite
from tilecore_autodiff.graph.indexing import moves
from tilecore_autodiff.graph.steps import Gemm, Loop, Map, Reduce, Step, Write
from tilecore_autodiff.graph.values import AXES, Indices, at, position

K = TypeVar("K")
#: A sum of products: for each tuple of factors that are not constants, its coefficient.
Polynomial = Mapping[tuple[Expr, ...], float]

_LOGARITHMS = {"exp": 1.0, "exp2": math.log(2), "log": 1.0, "log2": 1 / math.log(2)}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "abs": 1.0}


@attrs.frozen
class Response:
    """A value grows by `sum(rate * d)` ("shift"), or by the factor `exp` of that ("scale").

    Each key of `rates` names a `d`, its element, and the run-time factors of the rate. "zero" is a value that is zero
    whatever the `d`s are, and so agrees with any scale.
    """

    kind: Literal["shift", "scale", "zero"]
    rates: Mapping[tuple[Hashable, Indices, tuple[Expr, ...]], float] = attrs.Factory(dict)

    def times(self, factor: float, others: tuple[Expr, ...] = ()) -> Response:
        rates = {(d, where, product(own + others)): rate * factor for (d, where, own), rate in self.rates.items()}
        return attrs.evolve(self, rates=rates)

    def at(self, indices: Indices) -> Response:
        moved = {(d, tuple(at(i, indices) for i in where), own): rate for (d, where, own), rate in self.rates.items()}
        return attrs.evolve(self, rates=moved)

    def uses(self, axis: int) -> bool:
        return any(AXES[axis] in index.free for _, where, _ in self.rates for index in where)

    def may_be(self, kind: str) -> bool:
        return self.kind == kind or not self.rates


FIXED, ZERO = Response("shift"), Response("zero")


def shift_of(name: Hashable, value: Buffer) -> Response:
    """The response of the value to which the `d` of this name is added."""
    return Response("shift", {(name, position(value.dims), ()): 1.0})


def product(factors: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(sorted(factors, key=id))


def sum_of(first: Mapping[K, float], second: Mapping[K, float], tolerance: float) -> dict[K, float]:
    """Two sums, added. Terms that cancel but for the rounding of their constants are dropped."""
    total = {key: first.get(key, 0) + second.get(key, 0) for key in {**first, **second}}
    return {key: rate for key, rate in total.items() if abs(rate) > tolerance * abs(first.get(key, 0))}


def tolerance_of(value: Buffer) -> float:
    return 1e-14 if value.dtype == "float64" else 1e-6


def _factors(expr: Expr) -> tuple[float, tuple[Expr, ...]]:
    """A product's constant, and its other factors."""
    match expr:
        case Const(value):
            return value, ()
        case Op("mul", args):
            (a, first), (b, second) = map(_factors, args)
            return a * b, first + second
    return 1, (expr,)


def _is_negligible(expr: Expr) -> bool:
    """Whether a constant is so small that it only guards a division by zero, in any type."""
    return isinstance(expr, Const) and 0 <= expr.value < 2e-20


def if_finite(test: Expr) -> bool | None:
    """What a test for infinity gives for a finite number. None if it is no such test."""
    match test:
        case Op("isinf" | "isfinite" as name):
            return name == "isfinite"
        case Op("not", (inner,)):
            return None if (result := if_finite(inner)) is None else not result
        case Op("eq" | "ne" | "lt" | "le" as name, (a, b)) if is_infinite(a) != is_infinite(b):
            return build.op(name, *(x if is_infinite(x) else build.const(0, x.dtype) for x in (a, b))) is build.TRUE
    return None


class Shifts:
    """The responses of values, given those of a few. A value that is not listed is fixed, and None is "unknown".

    `aliases` is given where a shift may be infinite, as from a running maximum's start to its end. A formula in it has
    that response wherever it stands.
    """

    def __init__(
        self, given: Mapping[Buffer, Response], tolerance: float, aliases: Mapping[Expr, Response] | None = None
    ) -> None:
        self.responses: dict[Buffer, Response | None] = dict(given)
        #: Whether a write, or a loop's count, changes.
        self.escapes = False
        #: Whether a scaled value is compared, as with zero.
        self.compares = False
        #: Whether a value may change that the forward pass has saved.
        self.changes_saved = False
        self._given, self._tolerance, self._is_finite = given, tolerance, aliases is None
        self._formulas: dict[Expr, Response | None] = dict(aliases or {})

    def of(self, value: Buffer) -> Response | None:
        return self.responses.get(value, FIXED)

    def is_fixed(self, value: Buffer) -> bool:
        return (response := self.of(value)) is not None and not response.rates

    def follow(self, body: Iterable[Step]) -> Shifts:
        for step in body:
            if isinstance(step, Loop):
                self._loop(step)
            elif isinstance(step, Write):
                self.escapes |= not self._are_fixed(step.formulas)
            else:
                response = self._step(step)
                self.responses |= {out: response for out in step.outs if out not in self._given}
        return self

    def _are_fixed(self, exprs: Iterable[Expr]) -> bool:
        return all((response := self.formula(expr)) is not None and not response.rates for expr in exprs)

    def agreed(self, a: Response | None, b: Response | None) -> Response | None:
        """The response that two values share."""
        if a is None or b is None:
            return None
        if ZERO in (a, b):
            other = b if a == ZERO else a
            return other if other.may_be("scale") else None
        is_same = not sum_of(a.rates, b.times(-1).rates, self._tolerance) and b.may_be(a.kind)
        return a if is_same else None

    def _joined(self, kind: Literal["shift", "scale"], a: Response | None, b: Response | None) -> Response | None:
        if a is None or b is None or not (a.may_be(kind) and b.may_be(kind)):
            return None
        return Response(kind, sum_of(a.rates, b.rates, self._tolerance))

    def _step(self, step: Step) -> Response | None:
        match step:
            case Map(_, value, True):  # no result depends on a detached value, though what is saved on the way may
                self.changes_saved |= not self._are_fixed([value])
                return FIXED
            case Map(_, value):
                return self.formula(value)
            case Reduce(out, op, src, axis) if (inner := self.of(src)) and inner.rates:
                commutes = op in ("max", "min") or (op == "add" and inner.kind == "scale")
                rest = position(out.dims)
                return inner.at((*rest[:axis], build.ZERO, *rest[axis:])) if commutes and not inner.uses(axis) else None
            case Gemm(out, a, b, c) if (left := self.of(a)) and (right := self.of(b)):
                if left.uses(0 if step.transpose_a else 1) or right.uses(1 if step.transpose_b else 0):
                    return None
                row, column = position(out.dims)
                both = self._joined("scale", left.at((row, row)), right.at((column, column)))
                return self.agreed(both, self.of(c) if c else ZERO)
        return FIXED if all(map(self.is_fixed, step.inputs)) else None

    def _loop(self, loop: Loop) -> None:
        """A carried value must respond in one way throughout. One that starts at zero does as it does after a turn."""
        states = {carry.param: self.of(carry.init) for carry in loop.carries}
        for _ in range(2 * len(states) + 1):
            trial = Shifts(self._given, self._tolerance, None if self._is_finite else {})
            trial.responses = self.responses | states
            trial.follow(loop.body)
            new = {carry.param: self.agreed(states[carry.param], trial.of(carry.next)) for carry in loop.carries}
            if states == (states := new):
                break
        is_steady = self._are_fixed(loop.formulas) and (not loop.proceed or trial.is_fixed(loop.proceed))
        self.compares |= trial.compares
        self.escapes |= trial.escapes or not is_steady
        saved = [states[carry.param] for carry in loop.carries if carry.known]
        self.changes_saved |= trial.changes_saved or any(each is None or each.rates for each in saved)
        outs = {carry.out: states[carry.param] if is_steady else None for carry in loop.carries}
        self.responses |= {out: response for out, response in outs.items() if out not in self._given}

    def formula(self, expr: Expr) -> Response | None:
        if expr not in self._formulas:
            self._formulas[expr] = self._formula(expr)
        return self._formulas[expr]

    def _formula(self, expr: Expr) -> Response | None:
        if isinstance(expr, Load):
            response = self.of(expr.buffer)
            return response.at(expr.indices) if response and self._are_fixed(expr.indices) else None
        if not isinstance(expr, Op):
            return ZERO if is_constant(expr, 0) and expr.dtype.is_float else FIXED
        if expr.name == "select" and (guarded := self._guarded(*expr.args)):
            return guarded
        known = [response for arg in expr.args if (response := self.formula(arg))]
        if len(known) < len(expr.args):
            return None
        floats = [response for arg, response in zip(expr.args, known, strict=True) if arg.dtype.is_float]
        if expr.name in ("cast", "neg", "add", "sub", "select") and floats and all(each == ZERO for each in floats):
            return ZERO
        if (expr.name == "mul" and ZERO in known) or (expr.name == "div" and known[0] == ZERO):
            return ZERO
        return self._operation(expr, known) if any(each.rates for each in known) else FIXED

    def _operation(self, expr: Op, known: list[Response]) -> Response | None:
        name, a, b = expr.name.removeprefix("ieee_"), known[0], known[-1]
        if if_finite(expr) is not None:
            return FIXED if self._is_finite else None
        match name:
            case "add" | "max" if "scale" in (a.kind, b.kind) and any(map(_is_negligible, expr.args)):
                return a if a.rates else b
            case "fma":
                return self.formula(build.add(build.mul(expr.args[0], expr.args[1]), expr.args[2]))
            case "cast" if expr.dtype.is_float:
                return a
            case "neg":
                return a.times(-1) if a.kind == "shift" else a
            case "add" | "sub":
                return self._joined("shift", a, b.times(-1 if name == "sub" else 1)) or self.agreed(a, b)
            case "mul" | "div":
                return self._joined("scale", a, b.times(-1 if name == "div" else 1)) or self._stretched(expr, a, b)
            case "exp" | "exp2" if a.kind == "shift":
                return attrs.evolve(a.times(_LOGARITHMS[name]), kind="scale")
            case "log" | "log2" if a.kind == "scale":
                return attrs.evolve(a.times(_LOGARITHMS[name]), kind="shift")
            case "sqrt" | "rsqrt" | "abs" if a.kind == "scale":
                return a.times(_POWERS[name])
            case "max" | "min":
                return self.agreed(a, b)
            case "eq" | "ne" | "lt" | "le":
                self.compares |= "scale" in (a.kind, b.kind)
                return FIXED if self.agreed(a, b) else None
            case "select" if not a.rates and any(map(is_infinite, expr.args[1:])):
                return b if is_infinite(expr.args[1]) else known[1]
            case "select" if not a.rates:
                return self.agreed(known[1], b)
        return None

    def _stretched(self, expr: Op, a: Response, b: Response) -> Response | None:
        """A shifted value times, or over, a number that is the same throughout the step."""
        is_division = expr.name.endswith("div")
        if (a.rates and b.rates) or (is_division and b.rates):
            return None
        shifted, factor = (a, expr.args[1]) if a.rates else (b, expr.args[0])
        return (
            None if moves(factor) else shifted.times(*_factors(build.op("div", 1, factor) if is_division else factor))
        )

    def _guarded(self, test: Expr, then: Expr, otherwise: Expr) -> Response | None:
        """A choice by whether a shifted value is infinite. That guards rows with no terms, so the other side counts."""
        if (holds := if_finite(test)) is None:
            return None
        tested = [self.formula(x) for x in subexpressions([test]) if x.dtype.is_float]
        usual, rare = (then, otherwise) if holds else (otherwise, then)
        response = self.formula(usual)
        is_guard = any(each and each.rates and each.kind == "shift" for each in tested) and response and response.rates
        return response if is_guard and (isinstance(rare, Const) or self.agreed(response, self.formula(rare))) else None
