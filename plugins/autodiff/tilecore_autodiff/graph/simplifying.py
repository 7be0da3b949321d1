"""Dead-code elimination, common subexpressions and inlining, on a graph.

They are what classifies a loop's carried values. The gradient of a plain sum is the same in every iteration, so the
backward loop stops carrying it, and nothing reads the sum's checkpoints, so they are never made.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Set
from typing import Any

import attrs

from tilecore import ir
from tilecore.analysis import conjuncts
from tilecore.ir import Buffer, Const, Expr, Load, Op, build, visit
from tilecore.ir.simplify import Facts
from tilecore_autodiff.graph import algebra
from tilecore_autodiff.graph.indexing import moves
from tilecore_autodiff.graph.steps import (
    Gemm,
    Loop,
    Map,
    Nest,
    Recall,
    Reduce,
    Scatter,
    Step,
    Steps,
    Take,
    Write,
    is_plain_load,
)
from tilecore_autodiff.graph.traversal import holds, walk
from tilecore_autodiff.graph.values import at, element, is_regular, is_tensor, loads_in, over, uncast, volume, whole

#: The nodes of the largest formula that is inlined into another, and of one that is repeated wherever it is used.
_LARGEST_FORMULA, _CHEAP_FORMULA = 120, 32


def has_effect(step: Step) -> bool:
    return any(isinstance(each, Write) or (isinstance(each, Take) and each.clears) for each in walk([step]))


def pruned(body: Steps, needed: Iterable[Buffer] = ()) -> Steps:
    """The steps that have an effect, or that lead to one or to the `needed` values."""
    live, kept = set(needed), []
    for step in reversed(body):
        if has_effect(step) or not live.isdisjoint(step.outs):
            kept.append(_pruned_loop(step, live) if isinstance(step, Loop) else step)
            live |= kept[-1].inputs
    return tuple(reversed(kept))


def _pruned_loop(loop: Loop, live: Set[Buffer]) -> Loop:
    carried = {carry.param for carry in loop.carries if carry.out in live or carry.history in live}
    while True:
        results = [carry.next for carry in loop.carries if carry.param in carried] + [*filter(None, [loop.proceed])]
        body = pruned(loop.body, results)
        read = set(results).union(*(step.inputs for step in body))
        more = {carry.param for carry in loop.carries if carry.param in read} - carried
        if not more:
            return attrs.evolve(loop, carries=tuple(c for c in loop.carries if c.param in carried), body=body)
        carried |= more


def simplified(nest: Nest) -> Nest:
    body, facts = pruned(nest.body), nest.facts
    for inlines in (False, True):  # what is computed twice must be found before either copy is inlined
        while body != (body := pruned(_Sweep(body if inlines else ()).run(body, facts, {}))):
            pass
    return attrs.evolve(nest, body=body)


def users(body: Steps) -> dict[Buffer, list[Step | None]]:
    """The steps that read each value. None stands for a use in an inner loop, or as a loop's result."""
    found: dict[Buffer, list[Step | None]] = collections.defaultdict(list)
    for step in body:
        for value in step.inputs:
            found[value].append(None if isinstance(step, Loop) else step)
        if isinstance(step, Loop):
            for value, inner in users(step.body).items():
                found[value] += inner
            for value in step.results:
                found[value].append(None)
    return found


def is_mask(step: Step) -> bool:
    """Whether a step only replaces some of a value's elements by a constant, which a GPU skips for most tiles."""
    match step:
        case Map(out, Op("select", (test, a, b))) if moves(test) and not any(x.dtype.is_float for x in loads_in(test)):
            return isinstance(b if whole(a, out.dims) else a if whole(b, out.dims) else None, Const)
    return False


def _is_cheap(step: Map) -> bool:
    """Whether a formula costs no more than a load of its result."""
    value, inner = step.value, uncast(step.value)
    if isinstance(inner, Load) and inner.buffer.scope is ir.Scope.FRAGMENT:
        return all(index.pure for index in inner.indices) and value.size <= _CHEAP_FORMULA
    is_index = not value.dtype.is_float and (value.pure or not moves(value)) and all(map(is_tensor, step.inputs))
    return isinstance(value, Const) or (is_index and value.size <= _CHEAP_FORMULA)


class _Sweep:
    """One pass over a graph. Formulas that `counted` uses once are inlined."""

    def __init__(self, counted: Steps) -> None:
        self._users = users(counted)
        self._renamed: dict[Any, Any] = {}
        self._inlined: dict[Buffer, Expr] = {}
        self._tables: dict[Buffer, Expr] = {}  # integers from a tensor, of which a single one is read from there
        self._over = functools.cache(over)

    def run(self, body: Steps, facts: Facts, outer: dict[Any, Buffer]) -> Steps:
        seen, result = dict(outer), list[Step]()
        has_gemm = any(isinstance(step, Gemm) for step in body)
        for old in body:
            if isinstance(old, Loop):
                result += self._loop(old, facts, seen)
                continue
            step = self._reduced(self._rewritten(old, facts))
            if isinstance(step, Map | Reduce | Gemm):
                key = attrs.evolve(step, out=None), step.out.dims, step.out.dtype  # type: ignore[arg-type]
                if same := seen.get(key) or (
                    whole(step.value, step.shape) if isinstance(step, Map) and not step.detached else None
                ):
                    self._renamed[step.out] = same
                    continue
                seen[key] = step.out
            if isinstance(step, Map) and not step.detached and self._should_inline(step, has_gemm):
                self._inlined[step.out] = step.value
            if isinstance(step, Map) and is_plain_load(step) and not step.out.dtype.is_float:
                self._tables[step.out] = step.value
            if isinstance(step, Write):
                _append_write(result, _without_bounds_tests(step, facts))
            else:
                result.append(step)
        return tuple(result)

    def _rewritten(self, step: Step, facts: Facts) -> Step:
        def inlined(expr: Expr) -> Expr | None:
            if not isinstance(expr, Load):
                return None
            formula = self._inlined.get(expr.buffer) or (None if moves(expr) else self._tables.get(expr.buffer))
            return formula and at(formula, expr.indices)

        if not self._renamed.keys().isdisjoint(step.inputs):
            step = visit.substitute(step, self._renamed)
        within = self._over(facts, step.shape)
        return step.with_formulas(lambda expr: algebra.simplified(visit.rewrite_exprs(expr, inlined), within))

    def _is_zero(self, value: Buffer | None) -> bool:
        return value in self._inlined and algebra.is_constant(self._inlined[value], 0)

    def _reduced(self, step: Step) -> Step:
        """The step, or a simpler kind that does the same because an operand is zero."""
        match step:
            case Gemm(out, a, b, c) if self._is_zero(a) or self._is_zero(b):
                return Map(out, element(c) if c else build.const(0, out.dtype), loc=step.loc)
            case Gemm(c=c) if self._is_zero(c):
                return attrs.evolve(step, c=None)
            case Reduce(out, "add", src) if self._is_zero(src):
                return Map(out, build.const(0, out.dtype), loc=step.loc)
            case Scatter(op, _, guard, _, value, out, base) if _changes_nothing(op, guard, value):
                return Map(out, element(base), loc=step.loc)
        return step

    def _should_inline(self, step: Map, has_gemm: bool) -> bool:
        if _is_cheap(step):
            return True
        readers = self._users.get(step.out, [])
        if len(readers) != 1 or (user := readers[0]) is None or step.out in user.operands:
            return False
        loads = [load for load in user.loads if load.buffer is step.out]
        if len(loads) != 1 or not is_regular(loads[0], user.shape) or step.value.size > _LARGEST_FORMULA:
            return False
        if has_gemm and (is_mask(step) or is_mask(user)):
            return False
        return is_plain_load(step) or volume(user.shape) <= volume(step.shape)

    def _loop(self, old: Loop, facts: Facts, seen: dict[Any, Buffer]) -> Steps:
        head = self._rewritten(attrs.evolve(old, body=()), facts)
        assert isinstance(head, Loop)
        carries, first = [], dict[Any, Any]()
        for carry in head.carries:
            same = first.setdefault((carry.init, carry.next), carry)
            if carry.history is None and (carry.next in (carry.param, carry.init) or ir.static(head.extent) == 0):
                self._renamed |= {carry.param: carry.init, carry.out: carry.init}
            elif same is not carry and carry.history is None:
                self._renamed |= {carry.param: same.param, carry.out: same.out}
            else:
                carries.append(carry)
        if ir.static(head.extent) == 0 and not carries:
            return ()
        if ir.static(head.extent) == 1 and not any(carry.history for carry in carries):
            self._renamed |= {carry.param: carry.init for carry in carries}
            body = self.run(visit.substitute(old.body, {old.var: build.const(0, old.var.dtype)}), facts, seen)
            self._renamed |= {carry.out: self._renamed.get(carry.next, carry.next) for carry in carries}
            return body
        body = self.run(old.body, head.facts(facts), seen)
        ends, proceed = visit.substitute((tuple(carries), head.proceed), self._renamed)
        is_ordered = holds(body, Take) or not all(carry.is_sum for carry in ends)
        reverse = head.reverse and is_ordered and not head.is_branch
        return (attrs.evolve(head, carries=ends, body=body, proceed=proceed, reverse=reverse),)


def _changes_nothing(op: str, guard: Expr, value: Expr) -> bool:
    return guard is build.FALSE or (op == "add" and algebra.is_constant(value, 0))


def _without_bounds_tests(write: Write, facts: Facts) -> Write:
    """A write without the tests that every element of its tensor passes."""
    pairs = [(index, size) for index, size in zip(write.indices, write.tensor.shape, strict=True) if index.pure]
    if write.guard is build.TRUE or not pairs:
        return write
    inside = build.all_of(test for index, size in pairs for test in (build.le(0, index), build.lt(index, size)))
    known = over(facts, write.lanes).assuming(inside)
    idle = {test: build.TRUE for test in conjuncts(write.guard) if known.proves(test)}
    return attrs.evolve(write, guard=visit.substitute(write.guard, idle), value=visit.substitute(write.value, idle))


def _keeps_its_place(step: Step, root: Buffer) -> bool:
    """Whether a step must stay in order with the writes to a tensor. A `Recall` sends its gradient to the last one."""
    if isinstance(step, Recall):
        return step.source.root is root
    return isinstance(step, Write | Take) and step.tensor.root is root


def _append_write(body: list[Step], write: Write) -> None:
    """Add a write to a body, as one with the last before it if they reach the same elements in the same way."""
    if _changes_nothing(write.op, write.guard, write.value):
        return
    for place, other in reversed(list(enumerate(body))):
        if not any(_keeps_its_place(each, write.tensor.root) for each in walk([other])):
            continue
        if not isinstance(other, Write) or other.op != write.op or write.op not in ("set", "add"):
            break
        if (other.tensor, other.lanes, other.indices) == (write.tensor, write.lanes, write.indices):
            if write.op == "set":
                value = build.select(write.guard, write.value, other.value)
            elif other.guard is write.guard:
                value = build.add(other.value, write.value)
            else:
                value = build.add(*(build.select(each.guard, each.value, 0) for each in (other, write)))
            guard = write.guard if other.guard is write.guard else build.op("or", other.guard, write.guard)
            write = attrs.evolve(write, guard=guard, value=value)
            del body[place]
        if write.op == "set" or other not in body:
            break
    body.append(write)
