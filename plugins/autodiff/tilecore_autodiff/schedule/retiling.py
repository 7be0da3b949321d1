"""Tile sizes for a backward launch. The forward's suited other loops and fewer accumulators.

The axes of a nest's steps fall into *dimensions*, which loads, reductions and GEMMs tie together. One that a counter
steps through, as in `128 * block + i`, can be given another extent: with 64, the counter counts twice as far and the
index is `64 * block + i`. A sum along it is then a partial sum, which is right if all that follows only adds it up.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs

from tilecore import ir
from tilecore.ir import Buffer, Expr, Load, Op, Var, build, visit
from tilecore.ir.dtypes import INT32
from tilecore.ir.linear import INDEX_TYPES, Linear
from tilecore_autodiff.graph import indexing
from tilecore_autodiff.graph.algebra import terms_of
from tilecore_autodiff.graph.simplifying import simplified
from tilecore_autodiff.graph.spilling import tilings
from tilecore_autodiff.graph.steps import Gemm, Map, Nest, Reduce, Step, Write, is_plain_load
from tilecore_autodiff.graph.traversal import connected, holds
from tilecore_autodiff.graph.values import AXES, UNBOUNDED, is_regular, is_tensor, new_value, volume, whole
from tilecore_autodiff.schedule.owning import Ownership

#: An axis of a value, or of a write.
Axis = tuple[Buffer | Write, int]

#: A block of two warpgroups, the 32-bit registers that its tiles may take, and the blocks in one wave of a large GPU.
_THREADS, _REGISTERS, _WAVE = 256, 224 * 256, 132
#: The elements of a tile that is only streamed through a block.
SMALL_TILE = 4096


def _holder(step: Step) -> Buffer | Write:
    return step if isinstance(step, Write) else step.outs[0]


def _ties(step: Step) -> Iterator[tuple[Axis, Axis]]:
    """The pairs of axes that a step needs to be of one extent."""
    match step:
        case Gemm(out, a, b, c):
            m, n = int(step.transpose_a), int(not step.transpose_b)
            yield from (((out, 0), (a, m)), ((out, 1), (b, n)), ((a, 1 - m), (b, 1 - n)))
            yield from (((out, k), (c, k)) for k in range(2) if c)
        case Reduce(out, _, src, axis):
            yield from (((out, k), (src, k + (k >= axis))) for k in range(len(out.dims)))
    for load in (load for load in step.loads if not is_tensor(load.buffer)):
        pairs = enumerate(load.indices)
        yield from (((_holder(step), AXES.index(index)), (load.buffer, k)) for k, index in pairs if index in AXES)


def dimension(nest: Nest, axis: Axis) -> set[Axis]:
    """The axes that are tied to one."""
    ties, first = [tie for step in nest.body for tie in _ties(step)], dict[tuple[Var, int], Axis]()
    for var, step, k in tilings(nest.body, nest.counters):
        ties.append((first.setdefault((var, step.shape[k]), (_holder(step), k)), (_holder(step), k)))
    return connected(axis, ties)


def _own_axes(step: Step, axes: set[Axis]) -> list[int]:
    return [k for k in range(len(step.shape)) if (_holder(step), k) in axes]


def _counter(nest: Nest, axes: set[Axis]) -> Var | None:
    """The counter that steps through a dimension."""
    return next((var for var, step, k in tilings(nest.body, nest.counters) if (_holder(step), k) in axes), None)


def _is_sum_of(expr: Expr, partial: set[Buffer]) -> bool:
    """Whether a formula of partial sums adds up to the formula of their totals."""

    def is_free(part: Expr) -> bool:
        return partial.isdisjoint(load.buffer for load in visit.loads([part]))

    match expr:
        case Load(buffer, indices):
            return buffer in partial and all(map(is_free, indices))
        case Op("add" | "sub" | "neg" | "cast", args):
            return expr.dtype.is_float and all(_is_sum_of(arg, partial) for arg in args)
        case Op("mul", (a, b)) if is_free(a):
            return _is_sum_of(b, partial)
        case Op("mul" | "div", (a, b)):
            return is_free(b) and _is_sum_of(a, partial)
        case Op("select", (test, a, b)):
            return is_free(test) and _is_sum_of(a, partial) and _is_sum_of(b, partial)
    return isinstance(expr, ir.Const) and expr.value == 0


def _can_cut(nest: Nest, axes: set[Axis]) -> bool:
    """Whether each step treats the elements along a dimension alike, and every write either has it or adds it up."""
    partial: set[Buffer] = set()
    for step in nest.body:
        own = _own_axes(step, axes) if isinstance(step, Map | Reduce | Gemm | Write) else None
        if own is None or len(own) > 1 or not all(is_tensor(x.buffer) or is_regular(x, step.shape) for x in step.loads):
            return False
        uses_partial = not partial.isdisjoint(step.inputs)
        if isinstance(step, Gemm | Reduce):
            contracts = not own and any(
                (operand, k) in axes for operand in step.operands for k in range(len(operand.dims))
            )
            if isinstance(step, Gemm):
                is_right = partial.isdisjoint([step.a, step.b]) and (not step.c or (step.c in partial) == contracts)
            else:
                is_right = step.op == "add" or not (contracts or uses_partial)
            uses_partial |= contracts
        else:
            assert isinstance(step, Map | Write)
            is_right = not uses_partial or (_is_sum_of(step.value, partial) and not own)
        if isinstance(step, Write):
            is_right = is_right and (bool(own) or (uses_partial and step.op == "add"))
            is_right &= partial.isdisjoint(x.buffer for x in visit.loads([step.guard, *step.indices]))
        if not is_right:
            return False
        partial.update(step.outs if uses_partial else ())
    return True


class _NotWhole(Exception):
    """Something depends on the old tiles' borders, so they cannot be merged."""


def resized(plan: Ownership, axis: Axis, size: int) -> Ownership:
    """The plan with another extent for the dimension of an axis. It is the same plan if that cannot be done."""
    nest, axes = plan.nest, dimension(plan.nest, axis)
    old = (axis[0].lanes if isinstance(axis[0], Write) else axis[0].dims)[axis[1]]
    if size == old or max(size, old) % min(size, old) or not _can_cut(nest, axes):
        return plan
    var, loops = _counter(nest, axes) or Var("part", INT32), plan.loops
    if var not in dict(nest.counters):
        is_summed = not any((write, k) in axes for write in plan.owned for k in range(len(write.lanes)))
        loops = (var, *loops) if loops and is_summed else loops
        nest = attrs.evolve(nest, counters=((var, build.ONE), *nest.counters))
    extent = dict(nest.counters)[var]
    if size > old and (extent is UNBOUNDED or var in nest.condition.free or nest.given.divisor(extent) % (size // old)):
        return plan

    def rewritten(expr: Expr, own: Var | None) -> Expr:
        if var not in expr.free and own not in expr.free:
            return expr
        if isinstance(expr, Load) and not is_tensor(expr.buffer):
            return expr
        total = indexing.linear(expr)
        if expr.dtype not in INDEX_TYPES or (expr in total.terms and expr not in (var, own)):
            return visit.with_operands(expr, tuple(rewritten(operand, own) for operand in expr.operands))
        along, across = total.terms.get(own, 0) if own else 0, total.terms.get(var, 0)
        if size > old and across != along * old:
            raise _NotWhole
        parts = [Linear({rewritten(t, own): n}) for t, n in total.terms.items() if t not in (var, own)]
        parts.append(Linear({var: size, own: 1}) * along if own else Linear({}))
        parts.append(Linear({build.floordiv(var, max(old // size, 1)): 1}) * (across - along * old))
        return indexing.summed(sum(parts, Linear({}, total.constant)), expr.dtype)

    def reshaped(holder: Buffer | Write, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(size if (holder, k) in axes else n for k, n in enumerate(shape))

    body, fresh = list[Step](), dict[Buffer, Buffer]()
    try:
        for step in nest.body:
            own = next((AXES[k] for k in _own_axes(step, axes)), None)
            new = step.with_formulas(lambda expr: rewritten(expr, own))  # noqa: B023
            body.append(attrs.evolve(new, lanes=reshaped(_holder(step), new.lanes)) if isinstance(new, Write) else new)
            fresh |= {out: new_value(out.name, reshaped(out, out.dims), out.dtype) for out in step.outs}
    except _NotWhole:
        return plan
    count = extent if extent is UNBOUNDED else nest.given.simplify(build.floordiv(build.mul(extent, old), size))
    counters = tuple((each, count if each is var else n) for each, n in nest.counters)
    condition = visit.substitute(nest.condition, {var: build.floordiv(var, max(old // size, 1))})
    nest = attrs.evolve(nest, counters=counters, condition=condition, body=visit.substitute(tuple(body), fresh))
    return Ownership(simplified(nest), loops)


def _axes_by_role(plan: Ownership) -> Mapping[str, Axis]:
    """The rows and columns of the largest owned tile, and the dimension that it is summed along."""
    found: dict[str, Axis] = {}
    if tiles := [write for write in plan.owned if len(write.lanes) == 2]:
        largest = max(tiles, key=lambda write: volume(write.lanes))
        found |= {"rows": (largest, 0), "columns": (largest, 1)}
    for gemm in (step for step in plan.nest.body if isinstance(step, Gemm)):
        depth = gemm.a, int(not gemm.transpose_a)
        is_owned = any(whole(term, w.lanes) is gemm.out for w in plan.owned for term in terms_of(w.value))
        if is_owned or _counter(plan.nest, dimension(plan.nest, depth)) in plan.loops:
            found.setdefault("depth", depth)
    return found


def _registers(plan: Ownership) -> int:
    """An estimate: the result of every GEMM at once."""
    return sum(step.out.nbytes // 4 for step in plan.nest.body if isinstance(step, Gemm) and not step.c)


def _shared(plan: Ownership, stages: int) -> int:
    """An estimate of the bytes of shared memory: each operand that is loaded, in stages if the loop loads it."""
    body, total = plan.nest.body, 0
    gemms = [step for step in body if isinstance(step, Gemm)]
    for step in (step for step in body if any(gemm.a in step.outs or gemm.b in step.outs for gemm in gemms)):
        is_staged = is_plain_load(step) and not step.free.isdisjoint(plan.loops)
        is_shared = is_plain_load(step) or sum(step.outs[0] in gemm.operands for gemm in gemms) > 1
        is_shared |= any(gemm.b in step.outs for gemm in gemms)
        total += step.outs[0].nbytes * (stages if is_staged else is_shared)
    return total


def with_small_tiles(nest: Nest) -> Nest:
    """A nest with no GEMM, with fewer rows in a block if its tiles are as large as those of GEMMs."""
    tiles = [step for step in nest.body if isinstance(step, Write) and len(step.lanes) == 2]
    if not tiles or holds(nest.body, Gemm):
        return nest
    largest = max(tiles, key=lambda write: volume(write.lanes))
    rows = max(SMALL_TILE // largest.lanes[1], 2)
    rows = 1 << rows.bit_length() - 1
    return resized(Ownership(nest, ()), (largest, 0), rows).nest if rows < largest.lanes[0] else nest


def retiled(plan: Ownership, shared_bytes: int) -> Ownership:
    """A nest of GEMMs with the tiles, threads and stages that suit a GPU's tensor cores, as far as they fit."""
    gemms = [step for step in plan.nest.body if isinstance(step, Gemm)]
    if not gemms or not plan.loops:
        return plan

    def with_size(own: Ownership, role: str, size: int) -> Ownership:
        axis = _axes_by_role(own).get(role)
        return resized(own, axis, size) if axis else own

    def blocks(own: Ownership) -> int:
        return volume(ir.static(n) or _WAVE for var, n in own.nest.counters if var not in own.loops)

    def fits(own: Ownership) -> bool:
        return _registers(own) <= _REGISTERS and _shared(own, 2) <= shared_bytes

    depth = 128 // gemms[0].a.dtype.bytes
    plan = with_size(with_size(plan, "depth", depth), "rows", 128)
    if len(gemms) == 1 or all(is_plain_load(s) for s in plan.nest.body if any(g.a in s.outs for g in gemms)):
        plan = with_size(plan, "columns", 128)
        wider = with_size(plan, "columns", 256)
        plan = wider if fits(wider) and blocks(wider) >= _WAVE - 4 else plan
    for role, size in ("depth", depth // 2), ("rows", 64), ("columns", 64), ("depth", 16), ("rows", 32):
        plan = plan if fits(plan) else with_size(plan, role, size)
    most = 4 if _registers(plan) == sum(volume(write.lanes) for write in plan.owned) else 2
    stages = max((n for n in range(2, most + 1) if _shared(plan, n) <= shared_bytes), default=1)
    tallest = max(step.out.dims[0] for step in plan.nest.body if isinstance(step, Gemm))
    threads = _THREADS if tallest >= 128 or _registers(plan) > _REGISTERS // 2 else min(plan.nest.threads, 128)
    return Ownership(attrs.evolve(plan.nest, threads=threads, stages=stages), plan.loops)
