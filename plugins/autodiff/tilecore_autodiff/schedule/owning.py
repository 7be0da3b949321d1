"""Which block owns which gradient: the choice of a nest's grid and loops.

A counter that a write's indices do not use sends many additions to one element. If that counter becomes a loop within
the block, they add up in registers and are stored once. In a matmul, `dA[row, k]` does not use `col`, and `dB[k, col]`
does not use `row`; they share no product, so each gets a launch with its own loop. Gradients that do share a product
stay together. The larger side then chooses, and the others are added atomically.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import TypeGuard

import attrs

from tilecore import ir
from tilecore.analysis import conjuncts
from tilecore.ir import Buffer, Expr, Var, build, visit
from tilecore.ir.dtypes import INT32
from tilecore_autodiff.graph import indexing
from tilecore_autodiff.graph.building import Builder
from tilecore_autodiff.graph.overlaps import writes_in
from tilecore_autodiff.graph.simplifying import has_effect, pruned, simplified
from tilecore_autodiff.graph.steps import Carry, Gemm, Loop, Nest, Reduce, Step, Steps, Take, Write
from tilecore_autodiff.graph.traversal import definitions, holds, rewrite, twins, walk, without_writes
from tilecore_autodiff.graph.uses import Uses
from tilecore_autodiff.graph.values import UNBOUNDED, element, new_value, volume
from tilecore_autodiff.schedule.splitting import hoisted

#: The blocks that keep a large GPU busy, when each is limited by memory.
ENOUGH_BLOCKS = 528
#: With no GEMM, a gradient is worth a loop if it is at least this share of the largest tile.
_LEAST_SHARE = 1 / 64


@attrs.frozen
class Ownership:
    """A plan for one launch: these counters of the nest become loops, innermost first."""

    nest: Nest
    loops: tuple[Var, ...]

    @functools.cached_property
    def owned(self) -> list[Write]:
        """The writes that add up in registers."""
        uses = Uses.of(self.nest)
        return [step for step in self.nest.body if _adds(step) and uses.in_place(step).isdisjoint(self.loops)]


def _adds(step: Step) -> TypeGuard[Write]:
    return isinstance(step, Write) and step.op == "add"


def plan_ownership(nest: Nest) -> Iterator[Ownership]:
    """A plan for each launch that a nest becomes."""
    forced = [var for var, extent in nest.counters if extent is UNBOUNDED]
    if holds(nest.body, Take):
        yield Ownership(nest, tuple(forced))
        return
    for part in [nest] if forced else _independent_parts(nest):
        uses, weights = Uses.of(part), collections.Counter[tuple[Var, ...]]()
        counters = [var for var, extent in part.counters if ir.static(extent) != 1]
        for write in filter(_adds, part.body):
            weights[tuple(var for var in counters if var not in uses.in_place(write))] += volume(write.lanes)
        largest = max((volume(step.shape) for step in walk(part.body)), default=1)
        choices = [loops for loops, weight in weights.items() if loops and weight >= largest * _LEAST_SHARE]
        choices = [loops for loops in choices if set(forced) <= set(loops)]

        def gain(loops: tuple[Var, ...]) -> tuple[int, int]:
            kept = sum(weight for absent, weight in weights.items() if set(loops) <= set(absent))  # noqa: B023
            return kept, len(loops)

        yield Ownership(part, max(choices, key=gain, default=tuple(forced)))


def _independent_parts(nest: Nest) -> list[Nest]:
    """Loop fission: the nest's effects in groups that share no GEMM. Those that need none join the first."""
    groups: list[tuple[set[Step], list[Step]]] = []
    pure = [step for step in nest.body if not has_effect(step)]
    effects = [step for step in nest.body if has_effect(step)]
    if not all(map(_adds, effects)):
        return [nest]
    for effect in effects:
        products, members = {step for step in pruned((*pure, effect)) if holds([step], Gemm)}, [effect]
        for group in [group for group in groups if not products.isdisjoint(group[0]) or not (products or group[0])]:
            groups.remove(group)
            products, members = products | group[0], members + group[1]
        groups.append((products, members))
    parts = [tuple(step for step in nest.body if step in members or step not in effects) for _, members in groups]
    return [attrs.evolve(nest, body=pruned(body)) for body in parts]


def in_strips(plan: Ownership) -> Ownership:
    """Strip mining. If the loops would leave too few blocks, the longest is shared among more.

    A loop of GEMMs is left whole: a GPU's backend splits that by itself.
    """
    nest, extents = plan.nest, dict(plan.nest.counters)
    bounded = [var for var in plan.loops if extents[var] is not UNBOUNDED]
    if not bounded or holds(nest.body, Gemm):
        return plan
    blocks = volume(ir.static(extent) or 1 for var, extent in nest.counters if var not in plan.loops)
    var = max(bounded, key=lambda each: ir.static(extents[each]) or 2**31)
    strips = ENOUGH_BLOCKS // max(blocks, 1)
    if strips < 2:
        return plan
    length = nest.given.simplify(build.maximum(build.ceildiv(extents[var], strips), 1))
    count = nest.given.simplify(build.ceildiv(extents[var], length)) if ir.static(length) else build.lift(strips)
    strip, step = Var(f"{var.name}_strip", INT32), Var(var.name, INT32)
    old = build.add(build.mul(strip, length), step)
    counters = [
        each for own, n in nest.counters for each in ([(strip, count), (step, length)] if own is var else [(own, n)])
    ]
    condition = build.all_of([visit.substitute(nest.condition, {var: old}), build.lt(old, extents[var])])
    exact = [each.write for each in writes_in([nest]) if each.covers and each.is_injective]
    body = rewrite(
        nest.body, lambda s: [attrs.evolve(s, is_exact=True)] if isinstance(s, Write) and s in exact else None
    )
    nest = attrs.evolve(nest, counters=tuple(counters), body=visit.substitute(body, {var: old}))
    nest = attrs.evolve(nest, condition=nest.facts.simplify(condition))
    return Ownership(nest, tuple(step if own is var else own for own in plan.loops))


def with_loops(plan: Ownership) -> Nest:
    """The nest with the plan's loops in its body, and fewer counters."""
    if not plan.loops:
        return plan.nest
    nest, uses, known = plan.nest, Uses.of(plan.nest), definitions(plan.nest.body)
    inner, after, shares = Builder(), Builder(), dict[Buffer, Buffer]()
    inner.extend(step for step in nest.body if step not in plan.owned)
    for write in plan.owned:
        inner.loc = after.loc = write.loc
        kept = build.all_of(test for test in conjuncts(write.guard) if uses.in_formula(test).isdisjoint(plan.loops))
        source = known.get(write.value.buffer) if isinstance(write.value, ir.Load) else None
        is_sum = isinstance(source, Reduce) and source.op == "add" and write.value is element(source.out)
        if is_sum and isinstance(source, Reduce) and kept is write.guard and not holds(nest.body, Gemm):
            total = shares[inner.map(write.tensor.name, source.src.dims, element(source.src))] = attrs.evolve(
                source.src
            )
            value = after.add(attrs.evolve(source, out=attrs.evolve(source.out), src=total)).out  # once, at the end
        else:
            share = write.value if kept is write.guard else build.select(write.guard, write.value, 0)
            value = shares[inner.map(write.tensor.name, write.lanes, share)] = new_value(
                "sum", write.lanes, share.dtype
            )
        after.add(attrs.evolve(write, guard=kept, value=element(value)))
    body, totals, condition = _in_loops(plan, inner.steps, list(shares))
    places = pruned(without_writes(nest.body), [value for step in after.steps for value in step.inputs])
    body += visit.substitute((*places, *after.steps), twins(places) | dict(zip(shares.values(), totals, strict=True)))
    counters = tuple(each for each in nest.counters if each[0] not in plan.loops)
    return simplified(attrs.evolve(nest, counters=counters, condition=condition, body=body))


def _in_loops(plan: Ownership, body: Steps, shares: list[Buffer]) -> tuple[Steps, list[Buffer], Expr]:
    """The plan's loops around some steps, the sums of the shares over them, and what is left of the nest's condition.

    The condition bounds the loops where it can, so that a causal block visits only the tiles that reach it.
    """
    nest, extents = plan.nest, dict(plan.nest.counters)
    condition, stages = nest.condition, nest.stages if holds(body, Gemm) else 0
    for var in plan.loops:
        lows, highs, rest = indexing.solve(condition, var)
        condition = build.all_of(test for test in rest if var not in test.free)
        inside = build.all_of(test for test in rest if var in test.free)
        outer = attrs.evolve(nest, counters=tuple(each for each in nest.counters if each[0] is not var)).facts
        first = outer.simplify(functools.reduce(build.maximum, lows, build.lift(0)))
        ends = highs if extents[var] is UNBOUNDED and highs else [*highs, extents[var]]
        count = outer.simplify(build.sub(functools.reduce(build.minimum, ends), first))
        body, inside = visit.substitute((body, inside), {var: build.add(first, var)})
        invariant, loop = hoisted(Loop(var, count, extents[var], (), body, stages), broadcasts=False)
        body, stages = loop.body, 0
        if inside is not build.TRUE:
            body, shares = _summing(Loop(Var("taken", INT32), build.cast(inside, INT32), build.ONE, (), body), shares)
        body, shares = _summing(attrs.evolve(loop, body=body), shares)
        body = (*invariant, *body)
    return body, shares, condition


def _summing(loop: Loop, shares: Sequence[Buffer]) -> tuple[Steps, list[Buffer]]:
    """A loop that also adds up some values of its body, and the values that get the sums."""
    loc = next((step.loc for step in loop.body if step.loc), None)
    out, inner, carries = Builder(loc), Builder(loc), list[Carry]()
    for share in shares:
        param = attrs.evolve(share)
        after = inner.map(share.name, share.dims, build.add(element(param), element(share)))
        init = out.zeros(share.name, share.dims, share.dtype)
        carries.append(Carry(init, param, after, attrs.evolve(share), is_sum=True))
    out.add(attrs.evolve(loop, carries=tuple(carries), body=loop.body + inner.steps))
    return out.steps, [carry.out for carry in carries]
