"""Giving a backward loop a launch of its own, so that its iterations can be dealt out afresh.

    for block:                          for block: Scaled[block] = f(dOut[block]); Sum[block] = 0
        g = f(dOut[block])
        for k:                    ->    for block, k:
            dq += g * K[k]                  Sum[block] += Scaled[block] * K[k]
            dK[k] += g * Q[block]           dK[k] += Scaled[block] * Q[block]
        dQ[block] += dq
                                        for block: dQ[block] += Sum[block]

That is legal if the loop carries only sums. In the middle nest, `block` and `k` are on an equal footing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set

import attrs

from tilecore import ir
from tilecore.ir import Buffer, Const, Expr, Load, Var, build, visit
from tilecore.ir.linear import Linear
from tilecore_autodiff.graph import indexing
from tilecore_autodiff.graph.building import Builder
from tilecore_autodiff.graph.overlaps import writes_in
from tilecore_autodiff.graph.simplifying import simplified
from tilecore_autodiff.graph.spilling import spill_place
from tilecore_autodiff.graph.steps import Call, Gemm, Loop, Map, Nest, Reduce, Scatter, Step, Steps, Take, Write
from tilecore_autodiff.graph.traversal import definitions, holds, walk, without_writes
from tilecore_autodiff.graph.uses import Uses
from tilecore_autodiff.graph.values import (
    AXES,
    UNBOUNDED,
    at,
    element,
    is_positive,
    is_regular,
    is_tensor,
    loads_in,
    on_first_axes,
    uncast,
    volume,
)


def split(nest: Nest, host: Set[Var]) -> Iterator[Nest]:
    """Nests that do the same when they run in order, in which the loops that gain by it have become counters."""
    place = next((k for k, step in enumerate(nest.body) if isinstance(step, Loop) and _gains(nest, step)), None)
    if place is None:
        yield nest
        return
    loop = nest.body[place]
    assert isinstance(loop, Loop)
    loop, test = _unguarded(loop)
    invariant, loop = ((), loop) if _is_wrapper(loop) else hoisted(loop)
    before, after = (*nest.body[:place], *invariant), nest.body[place + 1 :]
    first, inner, last = (Builder(loop.loc) for _ in range(3))
    first.extend(before)
    spills = _Spills(nest, before, first)
    spills.fetch(loop.captured | {load.buffer for load in loop.loads}, inner, again=False)
    spills.fetch(frozenset().union(*(step.inputs for step in after)), last, again=True)
    inner.extend(Map(carry.param, build.const(0, carry.param.dtype)) for carry in loop.carries)
    inner.extend(loop.body)
    for carry in loop.carries:
        total = spills.store(carry.init, f"{carry.out.name}_sum")
        inner.add(Write("add", carry.out.dims, build.TRUE, total.indices, element(carry.next), total.buffer))
        last.add(Map(carry.out, total))
    last.extend(after)
    extent = visit.rewrite_exprs(loop.extent, spills.inlined)
    middle = _with_counter(attrs.evolve(nest, body=inner.steps), loop, extent, test, host)
    yield simplified(attrs.evolve(nest, body=first.steps))
    yield from split(middle, host) if _is_wrapper(loop) else [middle]
    yield from split(simplified(attrs.evolve(nest, body=last.steps)), host)


def _is_wrapper(loop: Loop) -> bool:
    """Whether a loop only repeats or guards a block's work, as that of a persistent grid does."""
    return not loop.carries and loop.bound is not UNBOUNDED and holds(loop.body, Loop)


def _unguarded(loop: Loop) -> tuple[Loop, Expr]:
    """A loop whose whole body is a branch on tensors and indices, without that branch, and the condition."""
    match loop.body:
        case (Loop(var, extent, _, carries, body) as branch,) if branch.is_branch and not loop.is_branch:
            sums = {(carry.init, carry.out): carry for carry in carries if carry.is_sum}
            inner = [sums.get((carry.param, carry.next)) for carry in loop.carries]
            if all(inner) and len(inner) == len(carries) and all(is_tensor(load.buffer) for load in branch.loads):
                ends = [
                    attrs.evolve(a, param=b.param, next=b.next) for a, b in zip(loop.carries, inner, strict=True) if b
                ]
                return attrs.evolve(
                    loop, carries=tuple(ends), body=visit.substitute(body, {var: build.ZERO})
                ), is_positive(extent)
    return loop, build.TRUE


def _gains(nest: Nest, loop: Loop) -> bool:
    histories = {c.history for step in walk(nest.body) if isinstance(step, Loop) for c in step.carries}
    is_unordered = all(carry.is_sum for carry in loop.carries) and (loop.is_branch or not holds(loop.body, Take))
    if not is_unordered or not histories.isdisjoint([*loop.inputs, *loop.outs]) or loop.proceed:
        return False
    if loop.is_branch and not _is_wrapper(loop):
        return False
    writes = list(writes_in([attrs.evolve(nest, body=(loop,))]))
    used = [{var for index in each.write.indices for var in index.free} for each in writes]
    is_shared = any(var not in own and ir.static(n) != 1 for own in used for var, n in nest.counters)
    return holds(loop.body, Gemm) or (is_shared and loop.bound is not UNBOUNDED and any(w.write.lanes for w in writes))


def hoisted(loop: Loop, broadcasts: bool = True) -> tuple[Steps, Loop]:
    """Loop-invariant code motion: the steps and the broadcast parts of formulas that can run first, and the rest."""
    inner: set[Buffer | Var] = {loop.var, *(carry.param for carry in loop.carries), *definitions(loop.body)}
    out, kept = Builder(loop.loc), list[Step]()

    def is_invariant(inputs: Set[Buffer | Var], loads: list[Load], shape: tuple[int, ...]) -> bool:
        return inner.isdisjoint(inputs) and all(is_tensor(x.buffer) or is_regular(x, shape) for x in loads)

    def without_broadcasts(expr: Expr, shape: tuple[int, ...]) -> Expr:
        if not isinstance(expr, ir.Op):
            return expr
        axes, loads = [k for k, axis in enumerate(AXES) if axis in expr.free], list(loads_in(expr))
        dims = tuple(shape[k] for k in axes)
        is_small = expr.dtype.is_float and loads and axes and volume(dims) < volume(shape) and expr.name != "cast"
        if is_small and is_invariant(expr.free | {load.buffer for load in loads}, loads, shape):
            own = on_first_axes(expr, axes)
            return Load(out.map(loads[0].buffer.name, dims, own), tuple(AXES[k] for k in axes))
        return visit.with_operands(expr, tuple(without_broadcasts(arg, shape) for arg in expr.args))

    for step in loop.body:
        if isinstance(step, Map | Reduce | Gemm) and is_invariant(step.inputs | step.free, step.loads, step.shape):
            inner.remove(out.add(step).out)
        elif broadcasts and isinstance(step, Map) and step.value.size < 256:
            kept.append(attrs.evolve(step, value=without_broadcasts(step.value, step.shape)))
        else:
            kept.append(step)
    return out.steps, attrs.evolve(loop, body=tuple(kept))


class _Spills:
    """Carries values from the first of the nests, whose steps are `before`, to later ones."""

    def __init__(self, nest: Nest, before: Steps, first: Builder) -> None:
        self._nest, self._before, self._first = nest, without_writes(before), first
        self._defined, self._uses = definitions(before), Uses.of(attrs.evolve(nest, body=before))
        self._places: dict[Buffer, Load] = {}

    def store(self, value: Buffer, name: str, idle: Sequence[Var] = ()) -> Load:
        """Have the first nest put a value in a new tensor, once for all of the `idle` counters. Returns its element."""
        counters = tuple(each for each in self._nest.counters if each[0] not in idle)
        place, is_first = (
            spill_place(name, value, counters, self._nest.body),
            build.all_of(build.eq(v, 0) for v in idle),
        )
        self._first.add(Write("set", value.dims, is_first, place.indices, element(value), place.buffer))
        return place

    def _formula(self, value: Buffer) -> Expr:
        """How a later nest gets a value: as the first did, if that is a load or a constant."""
        step = self._defined[value]
        is_simple = isinstance(step, Map) and (isinstance(uncast(step.value), Load | Const) or not value.dims)
        if is_simple and isinstance(step, Map) and all(map(is_tensor, step.inputs)):
            return step.value
        if value not in self._places:
            used = self._uses.by_value[value] | self._nest.condition.free
            idle = [var for var, _ in self._nest.counters if var not in used]
            self._places[value] = self.store(value, f"{value.name}_kept", idle)
        return self._places[value]

    def inlined(self, expr: Expr) -> Expr | None:
        if not isinstance(expr, Load) or is_tensor(expr.buffer):
            return None
        return at(self._formula(expr.buffer), expr.indices)

    def fetch(self, values: Set[Buffer], out: Builder, again: bool) -> None:
        """Define some values in a later nest. It computes them `again`, if asked, unless that takes much."""
        needed, steps = set(values), list[Step]()
        for step in reversed(self._before):
            wanted = [value for value in step.outs if value in needed]
            is_light = isinstance(step, Map | Reduce | Scatter | Call) or any(v.scope is ir.Scope.LOCAL for v in wanted)
            if wanted and again and is_light:
                steps.append(step)
                needed |= step.inputs
            else:
                steps += (Map(value, self._formula(value), loc=step.loc) for value in wanted)
        out.extend(reversed(steps))


def _with_counter(nest: Nest, loop: Loop, extent: Expr, test: Expr, host: Set[Var]) -> Nest:
    """The nest with a loop's variable as one more counter.

    A loop from a start that depends on the block, as over a sliding window, is made to count from zero, so that one
    value of the counter means one tile of the tensors.
    """
    if loop.is_branch:
        body = visit.substitute(nest.body, {loop.var: build.ZERO})
        return simplified(attrs.evolve(nest, body=body, condition=build.all_of([nest.condition, is_positive(extent)])))
    start = _start(nest, loop.var)
    match extent:
        case ir.Op("max", (count, Const(0)) | (Const(0), count)):
            extent = count
    end = nest.facts.simplify(build.add(start, extent))
    bound = indexing.greatest(end, nest.counters, host, nest.facts)
    if loop.bound is not UNBOUNDED and bound is UNBOUNDED:
        start, end, bound = build.ZERO, extent, loop.bound
    body, test = visit.substitute((nest.body, test), {loop.var: build.sub(loop.var, start)})
    nest = attrs.evolve(nest, counters=((loop.var, bound), *nest.counters), body=body, stages=max(loop.stages, 1))
    tests = [nest.condition, build.le(start, loop.var), *([] if end is bound else [build.lt(loop.var, end)]), test]
    return simplified(attrs.evolve(nest, condition=nest.facts.simplify(build.all_of(tests))))


def _start(nest: Nest, var: Var) -> Expr:
    """What the first write that moves with a loop adds to its variable, if that is never negative."""
    blocks = {counter for counter, _ in nest.counters}
    for placed in writes_in([nest]):
        inner = {var, *AXES, *(loop.var for loop in placed.loops)}
        for terms in (indexing.linear(index).terms for index in placed.write.indices):
            step = terms.get(var, 0)
            outer = {t: n for t, n in terms.items() if t.pure and t.free & blocks and not t.free & inner}
            if step > 0 and outer and all(factor % step == 0 for factor in outer.values()):
                start = indexing.summed(Linear(outer) // step)
                return start if nest.facts.proves(build.le(0, start)) else build.ZERO
    return build.ZERO
