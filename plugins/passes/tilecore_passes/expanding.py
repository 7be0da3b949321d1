"""Reduce the tile operations to those that layout inference knows: loops and copies of constant shape, and products."""

from __future__ import annotations

import math

import attrs

from tilecore.context import PassContext, Phase
from tilecore.errors import UnsupportedError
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
    Load,
    Op,
    Parallel,
    Reduce,
    Region,
    Scan,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    static,
    visit,
)
from tilecore.ir.dtypes import INT32, DType
from tilecore_passes import tile_ops
from tilecore_passes.roles import rescoped
from tilecore_passes.scans import scan_in_place
from tilecore_passes.walking import Site, rewrite_at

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
    def again(body: Body, site: Site) -> Body:
        return rewrite_at(body, site._replace(facts=site.facts.binding(body)), rule)

    def rule(stmt: Stmt, site: Site) -> visit.Replacement:
        for lower in ctx.lowering_rules:
            if (replacement := lower(stmt, ctx)) is not None:
                return again(visit.as_body(replacement, stmt), site)
        match stmt:
            case Reduce():
                return _reduction(stmt)
            case Scan(op, src, dst, axis, reverse):
                line = _scratch(dst, dst.buffer.dtype, Scope.SHARED, "scan")
                scan = scan_in_place(op, line.buffer, axis, reverse, launch.thread, site.team)
                return (Alloc(line.buffer), Copy(src, line), *scan, Copy(line, dst))
            case Copy() if steps := apart(stmt, site):
                return again(steps, site)
            case Copy(_, dst) | Fill(dst) if not dst.is_static:
                return _with_constant_extents(tile_ops.expand(stmt), site)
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
    position, kept = tile_ops.counters(stmt.src.shape), tile_ops.counters(stmt.dst.shape)
    value = build.cast(tile_ops.load(stmt.src, position), dtype)
    if stmt.absolute and dtype.kind in ("int", "float"):
        value = build.op("abs", value)
    update = Atomic(stmt.op, total.buffer, position[: stmt.axis] + position[stmt.axis + 1 :], value)
    result: Expr = tile_ops.load(total, kept)
    if not stmt.clear:
        result = build.op(stmt.op, tile_ops.load(stmt.dst, kept), result)
    return (
        Fill(total, build.identity(stmt.op, dtype)),
        Parallel(position, stmt.src.shape, (update,)),
        Parallel(kept, stmt.dst.shape, (tile_ops.store(stmt.dst, kept, result),)),
    )


def apart(copy: Copy, site: Site) -> Body:
    """A copy that may overlap itself, as two that do not. It is empty for any other copy."""
    if not _may_overlap(copy.src, copy.dst, site):
        return ()
    held = _holder(copy, site)
    return Copy(copy.src, held), attrs.evolve(copy, src=attrs.evolve(held, shape=copy.src.shape))


def _may_overlap(src: Region, dst: Region, site: Site) -> bool:
    if src.buffer is not dst.buffer:
        return src.buffer.root is dst.buffer.root
    lengths = [dict(zip(region.axes, region.shape, strict=True)) for region in (src, dst)]
    for axis, (a, b) in enumerate(zip(src.starts, dst.starts, strict=True)):
        a_end, b_end = build.add(a, lengths[0].get(axis, 1)), build.add(b, lengths[1].get(axis, 1))
        if site.facts.proves(build.le(a_end, b)) or site.facts.proves(build.le(b_end, a)):
            return False
    return src != dst


def _holder(copy: Copy, site: Site) -> Region:
    """Registers that can hold all of a copy's source."""
    bounds = [max(site.facts.range(extent)[1], 1) for extent in copy.src.shape]
    if math.prod(bounds) > 16 * _MOST_PADDED_ITERATIONS:
        raise UnsupportedError(
            f"this copy within `{copy.src.buffer.name}` may overlap itself, and its size has no small bound; "
            "copy through a tile of constant size",
            copy.loc,
        )
    bounded = attrs.evolve(copy.src, shape=build.shape_of(bounds))
    return _scratch(bounded, copy.src.buffer.dtype, Scope.FRAGMENT, "held")


def _with_constant_extents(loop: Parallel, site: Site) -> Parallel:
    bounds = [max(site.facts.range(extent)[1], 1) for extent in loop.extents]
    # A variable that every iteration uses as an on-chip index cannot pass that axis's end.
    for stmt in loop.body:
        if isinstance(stmt, Store):
            certain = [(stmt.buffer, stmt.indices)]
            value = stmt.value.args[0] if isinstance(stmt.value, Op) and stmt.value.name == "cast" else stmt.value
            certain += [(value.buffer, value.indices)] if isinstance(value, Load) else []
            for buffer, indices in certain:
                for axis, var in enumerate(loop.vars):
                    if buffer.scope is not Scope.GLOBAL and var in indices:
                        bounds[axis] = min(bounds[axis], buffer.dims[indices.index(var)])
    if math.prod(bounds) <= _MOST_PADDED_ITERATIONS:
        inside = build.all_of(build.lt(v, n) for v, n in zip(loop.vars, loop.extents, strict=True) if static(n) is None)
        return attrs.evolve(loop, extents=build.shape_of(bounds), body=(If(inside, loop.body),), layout=None)
    extents = [build.maximum(extent, 0) for extent in loop.extents]
    count, threads = build.product(extents), site.team.size
    lane, trip = Var("lane", INT32), Var("trip", count.dtype)
    indices = build.unflatten(build.add(build.mul(trip, threads), lane), extents)
    body = visit.substitute(loop.body, {v: build.cast(i, v.dtype) for v, i in zip(loop.vars, indices, strict=True)})
    trips = For(trip, build.ceildiv(build.sub(count, lane), threads), body)
    return Parallel((lane,), (build.const(threads),), (trips,), loc=loop.loc)
