"""GEMMs in the form that tensor cores take best.

They read only their left operand from registers, and only untransposed. The gradient of `p @ v` with respect to `v` is
`p.T @ g`, so if `p` is computed on the spot, it is better to compute `p.T` in its place.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Set

import attrs

from tilecore.ir import Buffer, Expr, Load, build, visit
from tilecore_autodiff.graph.algebra import is_constant, terms_of
from tilecore_autodiff.graph.building import Builder
from tilecore_autodiff.graph.simplifying import pruned, users
from tilecore_autodiff.graph.steps import Gemm, Loop, Map, Reduce, Step, Steps, Write, is_plain_load
from tilecore_autodiff.graph.traversal import connected, definitions, rewrite
from tilecore_autodiff.graph.values import Shape, at, element, new_value, position, uncast, whole


def oriented(body: Steps) -> Steps:
    """The steps, with each group of computed tiles transposed if more GEMMs then find it as a plain left operand."""
    for place in (place for place, step in enumerate(body) if isinstance(step, Gemm)):
        gemms = {k: step for k, step in enumerate(body) if isinstance(step, Gemm)}
        group = _group(body, gemms[place].a)
        lefts = [gemm.transpose_a for gemm in gemms.values() if gemm.a in group]
        body = _transposed(body, group) if 2 * sum(lefts) > len(lefts) else body
    return body


def _group(body: Steps, value: Buffer) -> set[Buffer]:
    """A computed tile and those that meet it element by element, if all of them can be transposed."""
    steps = {step.out: step for step in body if isinstance(step, Map | Gemm) and len(step.shape) == 2}
    ties = [(out, step.c) for out, step in steps.items() if isinstance(step, Gemm) and step.c]
    ties += [(out, x.buffer) for out, step in steps.items() for x in step.loads if x.indices == position(step.shape)]
    group = connected(value, ties) if not is_plain_load(steps.get(value)) else set()
    fixed = [step for step in body if not isinstance(step, Map | Gemm | Reduce)]
    is_free = all(group.isdisjoint(step.inputs if isinstance(step, Loop) else step.operands) for step in fixed)
    return group if is_free and group <= steps.keys() else set()


def _transposed(body: Steps, group: Set[Buffer]) -> Steps:
    fresh = {value: new_value(value.name, value.dims[::-1], value.dtype) for value in group}

    def turned(expr: Expr) -> Expr | None:
        return Load(expr.buffer, expr.indices[::-1]) if isinstance(expr, Load) and expr.buffer in group else None

    def rule(old: Step) -> Step:
        step = old.with_formulas(lambda expr: visit.rewrite_exprs(expr, turned))
        match step:
            case Map(out, value) if out in group:
                return attrs.evolve(step, value=at(value, position(out.dims[::-1])[::-1]))
            case Reduce(src=src, axis=axis) if src in group:
                return attrs.evolve(step, axis=1 - axis)
            case Gemm(out, a, b, _, flip_a, flip_b):
                flip_a, flip_b = flip_a != (a in group), flip_b != (b in group)
                if out in group:
                    return attrs.evolve(step, a=b, b=a, transpose_a=not flip_b, transpose_b=not flip_a)
                return attrs.evolve(step, transpose_a=flip_a, transpose_b=flip_b)
        return step

    return visit.substitute(tuple(map(rule, body)), fresh)


def _with_sum_named(step: Step) -> Steps | None:
    """A write of a sum of whole values, as a value and its write."""
    terms = terms_of(total := uncast(step.value)) if isinstance(step, Write) else []
    if not isinstance(step, Write) or len(terms) < 2 or not all(whole(term, step.lanes) for term in terms):
        return None
    out = Builder(step.loc)
    out.add(attrs.evolve(step, value=build.cast(element(out.map("sum", step.lanes, total)), step.value.dtype)))
    return out.steps


def accumulating(body: Steps) -> Steps:
    """The steps, with `x + sum` as a GEMM or a loop that starts from `x`, wherever nothing else reads the sum."""
    body = rewrite(body, _with_sum_named)
    readers, known = users(body), definitions(body)

    def chain(term: Expr, here: Mapping[Buffer, Step], shape: Shape) -> list[Gemm]:
        """The GEMMs whose sum a term is, first to last, or none."""
        found, value = list[Gemm](), whole(term, shape)
        while value and isinstance(gemm := here.get(value), Gemm) and len(readers[value]) == 1:
            found.insert(0, gemm)
            value = gemm.c
        return found if value is None else []

    def into_gemms(step: Map, here: Mapping[Buffer, Step], out: Builder) -> None:
        terms = terms_of(step.value)
        chains = {term: found for term in terms if terms.count(term) == 1 and (found := chain(term, here, step.shape))}
        rest = [term for term in terms if term not in chains]
        if not chains or len(terms) < 2 or not all(whole(term, step.shape) for term in rest):
            return out.extend([step])
        total = out.map(step.out.name, step.shape, functools.reduce(build.add, rest, build.cast(0, step.out.dtype)))
        for gemm in (gemm for each in chains.values() for gemm in each):
            total = out.add(attrs.evolve(gemm, out=attrs.evolve(step.out), c=total)).out
        return out.extend([Map(step.out, element(total), loc=step.loc)])

    def into_loop(loop: Loop, later: list[Step]) -> Loop:
        carries, unmade = list(loop.carries), {out for step in (loop, *later) for out in step.outs}
        for k, carry in enumerate(carries):
            start, (user, *others) = known.get(carry.init), readers[carry.out] or [None]
            if not (carry.is_sum and isinstance(start, Map) and is_constant(start.value, 0) and not others):
                continue
            terms = terms_of(user.value) if isinstance(user, Map) and user in later else []
            first = whole(terms[0], carry.out.dims) if terms[1:] == [element(carry.out)] else None
            if isinstance(user, Map) and first and first not in unmade and user.shape == first.dims:
                carries[k] = attrs.evolve(carry, init=first)
                later[later.index(user)] = attrs.evolve(user, value=terms[1])
        return attrs.evolve(loop, carries=tuple(carries), body=folded(loop.body))

    def folded(steps: Steps) -> Steps:
        out, later, here = Builder(), list(steps), {value: step for step in steps for value in step.outs}
        while later:
            step = later.pop(0)
            out.loc = step.loc
            if isinstance(step, Map):
                into_gemms(step, here, out)
            else:
                out.extend([into_loop(step, later) if isinstance(step, Loop) else step])
        return out.steps

    return pruned(folded(body))
