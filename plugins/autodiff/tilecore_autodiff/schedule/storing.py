"""How each gradient gets its additions: by plain stores if it can, and else by atomic ones to a tensor of zeros.

The sweep adds every share to a tensor of 32 or 64 bits, which is right but costs two more passes: one to clear it and
one to round it. If the first write reaches each element just once, it can store. If no element is added to more than
a few times, the gradient's own type is precise enough.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import attrs

from tilecore import ir
from tilecore.ir import Buffer, Expr, Load, Var, build, visit
from tilecore.ir.dtypes import INT32
from tilecore.ir.simplify import Facts
from tilecore_autodiff.graph.overlaps import Placed, writes_in
from tilecore_autodiff.graph.steps import Nest, Step, Take, Write
from tilecore_autodiff.graph.traversal import holds, rewrite, walk
from tilecore_autodiff.graph.values import AXES, position

_THREADS, _ELEMENTS = 128, 2048  # of a block that passes over a whole tensor
#: The most shares that are added up in a type of 16 bits.
_MOST_ROUNDINGS = 3


def flat_pass(dst: Buffer, src: Buffer | None, op: str, given: Facts) -> Nest:
    """A nest that updates each element of a contiguous tensor by that of another, or else by zero."""
    count = given.simplify(build.product(map(build.widen, dst.shape)))
    count = build.const(known) if (known := ir.static(count)) is not None else count
    block = Var("block", INT32)
    index = (build.add(build.mul(build.cast(block, count.dtype), _ELEMENTS), AXES[0]),)
    flat_dst, flat_src = (t and attrs.evolve(t, shape=(count,), base=t) for t in (dst, src))
    assert flat_dst is not None
    value = build.cast(Load(flat_src, index) if flat_src else 0, dst.dtype)
    grid = ((block, build.cast(build.ceildiv(count, _ELEMENTS), INT32)),)
    return Nest(grid, (Write(op, (_ELEMENTS,), build.TRUE, index, value, flat_dst, loc=dst.loc),), _THREADS, given)


@attrs.frozen
class Storage:
    """A plan for one gradient: the writes that store, those that need no atomic operation, and the passes it needs."""

    stores: Sequence[Write]
    exclusive: Sequence[Write]
    needs_zeros: bool
    is_narrow: bool


def plan_storage(nests: Sequence[Nest], total: Buffer) -> Storage:
    placed = list(writes_in(nests, total))
    readers = [k for k, nest in enumerate(nests) if any(total in step.inputs for step in nest.body)]
    is_read_early = bool(readers) and (not placed or readers[0] <= list(map(id, nests)).index(id(placed[0].nest)))

    def races(a: Placed, b: Placed) -> bool:
        return a.nest is b.nest and bool(a.nest.counters) and a.meets(b, [var for var, _ in a.nest.counters])

    once = [each for each in placed if each.is_injective]
    alone = [a for a in once if not any(races(a, b) for b in placed if b is not a)]
    are_apart = len(once) == len(placed) and not any(a.meets(b) for a, b in itertools.combinations(placed, 2))
    fills = bool(placed) and placed[0] in alone and placed[0].covers and not is_read_early
    stores = placed if are_apart and not readers else placed[:1] if fills else []
    fills |= stores is placed and sum(each.count for each in placed) == ir.static(build.product(total.shape))
    is_narrow = not readers and len(alone) == len(placed) and (are_apart or len(placed) <= _MOST_ROUNDINGS)
    return Storage([each.write for each in stores], [each.write for each in alone], not fills, is_narrow)


def with_storage(nests: Sequence[Nest], totals: Mapping[Buffer, Buffer | None], given: Facts) -> list[Nest]:
    """The nests, between those that clear and round the `totals`. Each total may have a result that it ends up in."""
    first, last = list[Nest](), list[Nest]()
    for total, result in totals.items():
        nests = [_with_points_folded(nest, total) for nest in nests]
        plan = plan_storage(nests, total)
        home = result if result and (plan.is_narrow or result.dtype == total.dtype) else total
        if plan.needs_zeros:
            first.append(flat_pass(home, None, "set", given))
        if result and home is total:
            last.append(flat_pass(result, total, "set", given))
        nests = [_applied(nest, plan, total, home) for nest in nests]
    return [*first, *nests, *last]


def _applied(nest: Nest, plan: Storage, total: Buffer, home: Buffer) -> Nest:
    def rule(step: Step) -> list[Step] | None:
        if not isinstance(step, Write) or step.tensor.root is not total:
            return None
        op, value = "set" if step in plan.stores else "add", build.cast(step.value, home.dtype)
        return [attrs.evolve(step, op=op, value=value, exclusive=step in plan.exclusive)]

    body = rewrite(nest.body, rule)
    tensors = {getattr(step, "tensor", total) for step in walk(body)} | {x.buffer for s in walk(body) for x in s.loads}
    views = {t: attrs.evolve(t, dtype=home.dtype, base=home) for t in tensors if t.base is total}
    return attrs.evolve(nest, body=body if home is total else visit.substitute(body, {total: home, **views}))


def _with_points_folded(nest: Nest, total: Buffer) -> Nest:
    """A write to one element of each row, at a loaded index, becomes a term of a write that covers those rows."""
    placed = [] if holds(nest.body, Take) else list(writes_in([nest], total))
    for dense, sparse in itertools.permutations(placed, 2):
        if not sparse.loops and dense.is_injective and dense.covers and (term := _as_term(sparse, dense)):
            top = dense.loops[0] if dense.loops else dense.write
            body = [step for step in nest.body if step is not sparse.write]
            later = max((k for k, step in enumerate(body) if not sparse.write.inputs.isdisjoint(step.outs)), default=0)
            if later < body.index(top) or not any(not set(top.outs).isdisjoint(s.inputs) for s in body):
                body.insert(max(later, body.index(top)), body.pop(body.index(top)))
                new = attrs.evolve(dense.write, value=build.add(dense.write.value, term))
                steps = rewrite(tuple(body), lambda step: [new] if step is dense.write else None)  # noqa: B023
                return _with_points_folded(attrs.evolve(nest, body=steps), total)
    return nest


def _as_term(sparse: Placed, dense: Placed) -> Expr | None:
    """What one write adds to the element that another is at, if the two agree on the block and on its axes."""
    few, many = sparse.write, dense.write
    pairs = list(zip(few.indices, many.indices, strict=True)) if few.tensor is many.tensor else []
    blocks, axes = {var for var, _ in dense.nest.counters}, dict[Expr, Expr]()
    tests: list[tuple[Expr, Expr]] = []
    for own, other in pairs:
        mine, theirs = ([axis for axis in AXES if axis in index.free] for index in (own, other))
        is_same = (
            own.pure
            and len(mine) == len(theirs)
            and visit.substitute(own, dict(zip(mine, theirs, strict=True))) is other
        )
        if is_same and all(
            few.lanes[AXES.index(a)] == many.lanes[AXES.index(b)] for a, b in zip(mine, theirs, strict=True)
        ):
            axes |= zip(mine, theirs, strict=True)
        elif blocks.isdisjoint(other.free):
            tests.append((own, other))
        else:
            return None
    if not pairs or any(index not in axes and index is not build.ZERO for index in position(few.lanes)):
        return None
    guard, value = visit.substitute((few.guard, few.value), axes)
    same = [build.eq(visit.substitute(own, axes), other) for own, other in tests]
    return build.select(build.all_of([*same, guard]), value, 0)
