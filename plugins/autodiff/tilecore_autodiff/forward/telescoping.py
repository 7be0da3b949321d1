"""Sums that are rescaled as they go, as in an online softmax, rewritten as plain sums.

    for k:                                            for k: m = max(m, x[k])
        new = max(m, x[k])                      ->    for k: s = s + exp(x[k] - m)
        s = s * exp(m - new) + exp(x[k] - new)
        m = new

If each iteration turns a sum scaled by `exp(-old)` into one scaled by `exp(-new)`, the values of `m` along the way
cancel, and the last may stand for them all. If nothing that is written depends on that one either, it is a constant to
the derivative, and the first loop is never run backwards. `shifts.py` proves both.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence, Set
from typing import Any

import attrs

from tilecore.ir import Buffer, Const, Expr, Load, Op, build, visit
from tilecore_autodiff.forward.shifts import (
    ZERO,
    Polynomial,
    Response,
    Shifts,
    if_finite,
    product,
    shift_of,
    sum_of,
    tolerance_of,
)
from tilecore_autodiff.graph.algebra import is_constant
from tilecore_autodiff.graph.building import Builder
from tilecore_autodiff.graph.simplifying import pruned
from tilecore_autodiff.graph.steps import Carry, Loop, Map, Nest, Reduce, Step, Steps
from tilecore_autodiff.graph.traversal import definitions, rewrite, twins, without_writes
from tilecore_autodiff.graph.values import at, element, is_tensor, loads_in, position


@attrs.frozen
class Telescope:
    """A plan for one loop: the carried value that is subtracted, and how each sum responds to it, by `param`."""

    peak: Carry
    sums: Mapping[Buffer, Response]


def telescoped(nest: Nest) -> Nest:
    """The nest with plain sums in the place of rescaled ones, and with no derivative through a maximum that cancels."""
    return attrs.evolve(nest, body=_body(nest.body, (), definitions(nest.body)))


def _body(body: Steps, results: Sequence[Buffer], known: Mapping[Buffer, Step]) -> Steps:
    """From the last step to the first, so that a loop which another goes on from sees that one as plain sums."""
    rest: Steps = ()
    zeros = {
        value: ZERO
        for value, step in known.items()
        if isinstance(step, Map) and value.dtype.is_float and is_constant(step.value, 0)
    }
    for step in reversed(body):
        out = Builder(step.loc)
        if isinstance(step, Loop):
            loop = attrs.evolve(step, body=_body(step.body, step.results, known))
            while plan := next(filter(None, (plan_telescope(loop, carry, zeros) for carry in loop.carries)), None):
                sums = {carry.out: plan.sums[carry.param] for carry in loop.carries if carry.param in plan.sums}
                after = _cancelled({plan.peak.out: shift_of("old", plan.peak.out), **sums, **zeros}, rest, results)
                loop = _apply(out, loop, plan, after, known)
            out.add(loop)
        elif _is_extreme(step) and _cancelled({step.outs[0]: shift_of("d", step.outs[0]), **zeros}, rest, results):
            inner = attrs.evolve(step.outs[0])
            out.extend([visit.substitute(step, {step.outs[0]: inner})])
            out.add(Map(step.outs[0], element(inner), detached=True))
        else:
            out.extend([step])
        rest = out.steps + rest
    return rest


def _is_extreme(step: Step) -> bool:
    name = step.op if isinstance(step, Reduce) else getattr(step.value, "name", "") if isinstance(step, Map) else ""
    return name in ("max", "min") and step.outs[0].dtype.is_float


def _cancelled(given: Mapping[Buffer, Response], rest: Steps, results: Sequence[Buffer]) -> Shifts | None:
    """The responses of the rest of a body, if nothing that leaves it responds."""
    shifts = Shifts(given, tolerance_of(next(iter(given)))).follow(rest)
    return shifts if not shifts.escapes and all(map(shifts.is_fixed, results)) else None


def _formula_of(value: Buffer, body: Steps) -> Expr | None:
    step = next((step for step in body if value in step.outs), None)
    return step.value if isinstance(step, Map) and isinstance(step.value, Op) else None


def plan_telescope(loop: Loop, peak: Carry, zeros: Mapping[Buffer, Response]) -> Telescope | None:
    """The sums of a loop that are rescaled by one carried value, if nothing else depends on that."""
    others = [carry for carry in loop.carries if carry is not peak]
    if not peak.param.dtype.is_float or loop.proceed or not any(peak.next in step.outs for step in loop.body):
        return None
    given = {peak.param: shift_of("old", peak.param), peak.next: shift_of("new", peak.param)}
    aliases = {formula: given[peak.next]} if (formula := _formula_of(peak.next, loop.body)) else {}

    def follow(states: Mapping[Buffer, Response]) -> Shifts:
        return Shifts({**zeros, **given, **states}, tolerance_of(peak.param), aliases).follow(loop.body)

    def before(response: Response) -> Response:
        return attrs.evolve(response, rates={("old", *key[1:]): rate for key, rate in response.rates.items()})

    guess = follow({carry.param: ZERO for carry in others if carry.param.dtype.is_float})
    after = {carry.param: response for carry in others if (response := guess.of(carry.next)) and response.rates}
    shifts = follow({param: before(response) for param, response in after.items()})
    inner = {*definitions(loop.body), *(carry.param for carry in loop.carries)}
    for carry in others:
        if (response := after.get(carry.param)) is None:
            if not shifts.is_fixed(carry.next):
                return None
            continue
        factors = [factor for _, _, own in response.rates for factor in own]
        varies = any(loop.var in f.free or not inner.isdisjoint(x.buffer for x in loads_in(f)) for f in factors)
        is_of_new = response.kind == "scale" and [key[0] for key in response.rates] == ["new"]
        if varies or not is_of_new or not shifts.agreed(response, shifts.of(carry.next)):
            return None
    sums = {param: before(response) for param, response in after.items()}
    return Telescope(peak, sums) if sums and not (shifts.escapes or shifts.changes_saved) else None


def _exponent(response: Response, gap: Expr) -> Expr:
    """The logarithm of the factor by which a sum changes when the peak grows by `gap`, a formula of the peak's axes."""
    (((_, where, factors), rate),) = response.rates.items()
    return functools.reduce(build.mul, (build.cast(f, gap.dtype) for f in factors), build.mul(at(gap, where), rate))


def _apply(out: Builder, loop: Loop, plan: Telescope, after: Shifts | None, known: Mapping[Buffer, Step]) -> Loop:
    """Add what finds the final peak to `out`. Returns the loop of plain sums.

    `after` is None if what follows the loop depends on the final peak.
    """
    peak = plan.peak
    finder = pruned(without_writes((loop,)), [peak.out])
    fresh = twins(finder)
    out.extend(visit.substitute(finder, fresh))
    carries = [carry for carry in loop.carries if carry is not peak]
    final: Expr = element(fresh[peak.out])
    if after and peak.known:
        final = peak.known
        if not after.changes_saved:
            final, carries = _normalised(plan, final, carries, {} if after.compares else known)
    out.add(Map(peak.out, final, detached=after is not None))
    for place, carry in enumerate(carries):
        start = known.get(carry.init)
        if carry.param in plan.sums and not (isinstance(start, Map) and is_constant(start.value, 0)):
            finite = build.select(build.op("isinf", element(peak.out)), 0, element(peak.out))
            gap = build.sub(finite, element(peak.init))
            factor = build.cast(build.op("exp", _exponent(plan.sums[carry.param], gap)), carry.init.dtype)
            init = out.map(carry.init.name, carry.init.dims, build.mul(element(carry.init), factor))
            carries[place] = attrs.evolve(carry, init=init)
    renamed: dict[Any, Any] = {peak.param: peak.out, peak.next: peak.out}
    formula = _formula_of(peak.next, loop.body)
    spare = attrs.evolve(peak.next)
    body = tuple(_redefined(step, peak.next, spare) for step in loop.body)
    body = visit.substitute(body, renamed | ({formula: element(peak.out)} if formula else {}))
    cancel = _Cancellation({**known, **definitions(body)}, peak.out)
    body = rewrite(body, lambda step: [step.with_formulas(lambda expr: visit.rewrite_exprs(expr, cancel))])
    ends = visit.substitute(tuple(carries), renamed)
    return attrs.evolve(loop, carries=ends, body=pruned(body, [carry.next for carry in ends]))


def _redefined(step: Step, old: Buffer, new: Buffer) -> Step:
    return visit.substitute(step, {old: new}) if old in step.outs else step


def _normalised(
    plan: Telescope, saved: Expr, carries: list[Carry], known: Mapping[Buffer, Step]
) -> tuple[Expr, list[Carry]]:
    """Another final peak than the saved one, with which a sum of its shape is one, and what the sums then come to.

    Any peak gives the same results. With this one the terms are probabilities, whose gradients do not underflow when
    they are rounded to 16 bits for a GEMM. If `known` shows that the sum is positive, its one is a constant.
    """
    peak = plan.peak.out
    keys = {param: next(iter(response.rates.items())) for param, response in plan.sums.items()}
    sums = [carry for carry in carries if carry.param in keys]
    mass = next((c for c in sums if c.out.dims == peak.dims and keys[c.param][0][1] == position(peak.dims)), None)
    if mass is None or mass.known is None or not all(c.known and c.out.dtype == peak.dtype for c in sums):
        return saved, carries
    (_, _, factors), rate = keys[mass.param]
    if factors or any(own or not math.isclose(other, rate, rel_tol=1e-6) for (_, _, own), other in keys.values()):
        return saved, carries
    total = build.select(build.lt(0, mass.known), mass.known, 1)
    share = build.op("div", 1, total)

    def divided(carry: Carry) -> Carry:
        if carry.known is None or carry.param not in keys:
            return carry
        if carry is mass and _is_positive(element(mass.out), known, set()):
            return attrs.evolve(carry, known=build.const(1, peak.dtype))
        return attrs.evolve(carry, known=build.mul(carry.known, at(share, keys[carry.param][0][1])))

    return build.add(saved, build.mul(build.op("log", total), -1 / rate)), list(map(divided, carries))


def _is_positive(expr: Expr, known: Mapping[Buffer, Step], assumed: Set[Buffer]) -> bool:
    """Whether a formula is made of exponentials and the like, so that it is zero only if it has no terms."""
    match expr:
        case Const(value):
            return value >= 0
        case Op("add" | "mul" | "cast" | "select", args):
            return all(_is_positive(arg, known, assumed) for arg in args[-2:])
        case Load(value) if value not in assumed:
            match known.get(value):
                case Map(_, formula):
                    return _is_positive(formula, known, assumed)
                case Reduce(_, "add", src):
                    return _is_positive(element(src), known, assumed)
                case Loop(carries=carries):
                    own = next(carry for carry in carries if carry.out is value)
                    return all(_is_positive(element(end), known, {*assumed, own.param}) for end in (own.init, own.next))
            return False
    return isinstance(expr, Load) or (isinstance(expr, Op) and expr.name in ("exp", "exp2"))


@attrs.frozen
class _Cancellation:
    """A rule that turns `exp(peak - peak)` into one, in any spelling and through any values."""

    known: Mapping[Buffer, Step]
    peak: Buffer

    def __call__(self, expr: Expr) -> Expr | None:
        match expr:
            case Op("exp" | "exp2", (exponent,)) if not self._polynomial(exponent):
                return build.const(1, expr.dtype)
            case Op("select", (test, Const() as a, Const() as b)) if (holds := self._if_finite(test)) is not None:
                return (a if holds else b) if is_constant(a if holds else b, 1) else None
        return None

    def _if_finite(self, test: Expr) -> bool | None:
        return if_finite(test) if {load.buffer for load in loads_in(test)} == {self.peak} else None

    def _polynomial(self, expr: Expr) -> Polynomial:
        tolerance = tolerance_of(self.peak)
        match expr:
            case Const(value):
                return {(): value} if value else {}
            case Load(buffer, indices) if buffer is not self.peak and not is_tensor(buffer):
                step = self.known.get(buffer)
                if isinstance(step, Map) and step.out.dims == self.peak.dims and not step.detached:
                    return self._polynomial(at(step.value, indices))
            case Op("cast", (inner,)) if inner.dtype.is_float:
                return self._polynomial(inner)
            case Op("neg", (inner,)):
                return {key: -factor for key, factor in self._polynomial(inner).items()}
            case Op("add" | "sub" as name, (a, b)):
                second = self._polynomial(b if name == "add" else build.op("neg", b))
                return sum_of(self._polynomial(a), second, tolerance)
            case Op("div", (a, b)):
                return self._polynomial(build.mul(a, build.op("div", 1, b))) if not is_constant(a, 1) else {(expr,): 1}
            case Op("mul", (a, b)) if expr.size < 64:
                pairs = itertools.product(self._polynomial(a).items(), self._polynomial(b).items())
                terms = ({product(x + y): c * d} for (x, c), (y, d) in pairs)
                return functools.reduce(lambda total, term: sum_of(total, term, tolerance), terms, {})
            case Op("select", (test, a, b)) if (holds := self._if_finite(test)) is not None:
                return self._polynomial(a if holds else b)
        return {(expr,): 1}
