"""Reduce the tile operations to those that layout inference knows: loops and copies of constant shape, and GEMMs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import attrs

from tilecore.analysis import Conflicts, Footprint, Site, rewrite_at
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Address,
    Alloc,
    Atomic,
    Body,
    Buffer,
    Copy,
    Expr,
    Fill,
    For,
    FrozenMap,
    If,
    Kernel,
    Launch,
    LineComposite,
    Load,
    Op,
    Parallel,
    Reduce,
    ReduceBy,
    Region,
    Scan,
    ScanBy,
    Scope,
    Stmt,
    Store,
    TopK,
    Var,
    build,
    elements,
    static,
    visit,
)
from tilecore.ir.dtypes import INT32, DType
from tilecore.ir.linear import Linear
from tilecore_passes.rewriting.overlapping_copies import split_if_overlapping
from tilecore_passes.rewriting.register_combining import combine_in_registers
from tilecore_passes.rewriting.register_scans import scan_in_registers
from tilecore_passes.rewriting.register_sorts import sort_in_registers
from tilecore_passes.rewriting.scans import scan_in_place
from tilecore_passes.rewriting.scopes import rescoped
from tilecore_passes.rewriting.sorts import PackedKeys, narrowed

__all__ = ["ExpandOperations"]


#: A loop whose extents vary is run at their bounds, under a condition, if that is at most this many iterations.
_MOST_PADDED_ITERATIONS = 1 << 16


@attrs.frozen
class ExpandOperations:
    """Apply plugins' lowering rules, and write reductions, scans and loops of varying extent in simpler terms."""

    name = "expand-operations"
    phase = Phase.PREPARE
    after = ("find-roles", "privatize-fragments")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launches(kernel, lambda launch: _expanded(kernel, _without_recast_fragments(launch), ctx))


def _without_recast_fragments(launch: Launch) -> Launch:
    """A fragment whose bits are regrouped, or whose address is taken, has no elements to share out among threads."""
    stmts = list(visit.walk(launch.body))
    views = [view for view in visit.buffers(launch.body) if view.dtype.bits != view.root.dtype.bits]
    views += [stmt.buffer for stmt in stmts if isinstance(stmt, Atomic) and stmt.buffer.dtype != stmt.buffer.root.dtype]
    views += [operand.buffer for stmt in stmts for operand in visit.operands(stmt) if isinstance(operand, Address)]
    roots = list(dict.fromkeys(view.root for view in views if view.scope is Scope.FRAGMENT))
    if not roots:
        return launch
    pins = FrozenMap((root, layout) for root, layout in launch.layouts.items() if root not in roots)
    return attrs.evolve(launch, body=rescoped(launch.body, roots, Scope.SHARED), layouts=pins)


def _expanded(kernel: Kernel, launch: Launch, ctx: PassContext) -> Launch:
    conflicts = Conflicts(kernel, launch)

    def again(body: Body, site: Site) -> Body:
        return rewrite_at(body, site.binding(body), rule)

    def rule(stmt: Stmt, site: Site) -> visit.Replacement:
        for lower in ctx.lowering_rules:
            if (replacement := lower(stmt, ctx)) is not None:
                return again(visit.as_body(replacement, stmt), site)
        match stmt:
            case Reduce(op, src, dst) | Scan(op, src, dst) if not math.prod(src.dims):
                is_cleared = isinstance(stmt, Reduce) and stmt.clear
                return again((Fill(dst, build.identity(op, dst.buffer.dtype)),), site) if is_cleared else ()
            case Reduce():
                return _reduction(stmt)
            case Scan() if steps := scan_in_registers(stmt, launch, site.group):
                return steps
            case Scan(op, src, dst, axis, reverse):
                line = _scratch(dst, dst.buffer.dtype, Scope.SHARED, "scan")
                scan = scan_in_place(op, line.buffer, axis, reverse, launch.thread, site.group)
                return (Alloc(line.buffer), Copy(src, line), *scan, Copy(line, dst))
            case TopK() if steps := narrowed(stmt, site.group.size):
                return again(visit.as_body(steps, stmt), site)
            case TopK() if steps := sort_in_registers(stmt, launch.thread, site.group):
                return steps
            case TopK():
                return stmt.by_network(stmt.keys(PackedKeys))
            case ReduceBy() | ScanBy() if steps := combine_in_registers(stmt, launch.thread, site.group):
                return steps
            case LineComposite():
                return again(visit.as_body(stmt.expand(), stmt), site)
            case Copy() if steps := split_if_overlapping(stmt, conflicts.under(site.facts)):
                return again(steps, site)
            case Copy(_, dst) | Fill(dst) if not dst.is_static:
                return _with_constant_extents(stmt.as_loop(), site)
            case Copy(_, dst) | Fill(dst) if not math.prod(dst.dims):
                return ()
            case Parallel(_, extents) if any(static(extent) is None for extent in extents):
                return _with_constant_extents(stmt, site)
        return None

    return attrs.evolve(launch, body=rewrite_at(launch.body, Site.of(kernel, launch), rule))


def _scratch(like: Region, dtype: DType, scope: Scope, suffix: str) -> Region:
    return build.whole(Buffer(f"{like.buffer.name}_{suffix}", like.shape, dtype, scope, loc=like.buffer.loc))


def _reduction(stmt: Reduce) -> Body:
    """Update a fresh reducer, whose layout is free to follow the source's, and then store or fold in the result."""
    dtype = stmt.dst.buffer.dtype
    total = _scratch(stmt.dst, dtype, Scope.FRAGMENT, stmt.op)
    position, kept = elements.counters(stmt.src.shape), elements.counters(stmt.dst.shape)
    value = build.cast(elements.load(stmt.src, position), dtype)
    if stmt.absolute and dtype.kind in ("int", "float"):
        value = build.op("abs", value)
    update = Atomic(stmt.op, total.buffer, position[: stmt.axis] + position[stmt.axis + 1 :], value)
    result: Expr = elements.load(total, kept)
    if not stmt.clear:
        result = build.op(stmt.op, elements.load(stmt.dst, kept), result)
    return (
        Fill(total, build.identity(stmt.op, dtype)),
        Parallel(position, stmt.src.shape, (update,)),
        Parallel(kept, stmt.dst.shape, (elements.store(stmt.dst, kept, result),)),
    )


def _certain_elements(body: Body) -> Iterator[tuple[Buffer, tuple[Expr, ...]]]:
    """The elements that a body touches whenever it runs."""

    def is_strict(expr: Expr) -> bool:
        return not (isinstance(expr, Op) and expr.name in ("select", "and", "or"))

    for stmt in itertools.takewhile(lambda stmt: not Footprint.of(stmt).leaves_control, body):
        if isinstance(stmt, Store | Atomic):
            yield stmt.buffer, stmt.indices
        exprs = visit.subexpressions(visit.operands(stmt), is_strict)
        yield from ((load.buffer, load.indices) for load in exprs if isinstance(load, Load))


def _with_constant_extents(loop: Parallel, site: Site) -> Parallel:
    bounds = [max(site.facts.range(extent)[1], 1) for extent in loop.extents]
    # A variable that every iteration adds to an on-chip index cannot pass that axis's end.
    for buffer, indices in _certain_elements(loop.body):
        for index, extent in zip(indices, buffer.dims, strict=True) if buffer.scope is not Scope.GLOBAL else ():
            for axis, var in enumerate(loop.vars):
                start = (Linear.of(index) - Linear.of(build.cast(var, index.dtype))).expr()
                if var in index.free and var not in start.free and (least := site.facts.range(start)[0]) >= 0:
                    bounds[axis] = max(min(bounds[axis], extent - least), 1)
    if math.prod(bounds) <= _MOST_PADDED_ITERATIONS:
        inside = build.all_of(build.lt(v, n) for v, n in zip(loop.vars, loop.extents, strict=True) if static(n) is None)
        return attrs.evolve(loop, extents=build.shape_of(bounds), body=(If(inside, loop.body),), layout=None)
    extents = [build.maximum(extent, 0) for extent in loop.extents]
    count, threads = build.product(extents), site.group.size
    lane, iteration = Var("lane", INT32), Var("iteration", count.dtype)
    indices = build.unflatten(build.add(build.mul(iteration, threads), lane), extents)
    body = visit.substitute(loop.body, {v: build.cast(i, v.dtype) for v, i in zip(loop.vars, indices, strict=True)})
    iterations = For(iteration, build.ceildiv(build.sub(count, lane), threads), body)
    return Parallel((lane,), (build.const(threads),), (iterations,), loc=loop.loc)
