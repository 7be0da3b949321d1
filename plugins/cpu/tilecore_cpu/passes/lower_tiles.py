"""Tile operations as parallel loops. `lowering/packing.py` writes those of a GEMM."""

from __future__ import annotations

import math

import attrs

from tilecore.analysis import Conflicts, Footprint, Site, rewrite_at, rewrite_within
from tilecore.context import PassContext, Phase
from tilecore.errors import UnsupportedError
from tilecore.ir import (
    Atomic,
    Body,
    Copy,
    Expr,
    Fill,
    For,
    Gemm,
    If,
    Kernel,
    Launch,
    Parallel,
    Reduce,
    Region,
    Scan,
    Scope,
    Stmt,
    Threads,
    Var,
    build,
    elements,
    visit,
)
from tilecore.ir.dtypes import FLOAT32, INT32
from tilecore.ir.simplify import Facts
from tilecore_cpu.lowering.packing import packed
from tilecore_cpu.lowering.tiles import loop_over, step_of, tile_like
from tilecore_cpu.machine import Machine, machine_of
from tilecore_passes.rewriting.overlapping_copies import split_if_overlapping


@attrs.frozen
class LowerTiles:
    """Write copies, fills, reductions and scans as parallel loops, and a GEMM as packing loops and a `Multiply`."""

    name = "cpu-lower-tiles"
    phase = Phase.LOWER
    after = ("cpu-prepare",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: _lowered(kernel, launch, machine_of(ctx.target.arch)))


def _lowered(kernel: Kernel, launch: Launch, machine: Machine) -> Body:
    ahead: dict[int, tuple[Region, ...]] = {}
    conflicts, has_roles = Conflicts(kernel, launch), bool(visit.find(launch.body, Threads))

    def rule(stmt: Stmt, site: Site) -> visit.Replacement:
        match stmt:
            case Copy() if steps := split_if_overlapping(stmt, conflicts.under(site.facts)):
                return rewrite_at(steps, site, rule)
            case Copy() | Fill():
                return _copy(stmt)
            case Reduce():
                return _reduction(stmt)
            case Scan():
                return _scan(stmt, machine)
            case Gemm(a, b, c):
                if launch.threads > 1 and any(tile.buffer.scope is Scope.LOCAL for tile in (a, b, c)):
                    raise UnsupportedError("T.gemm needs shared tiles or fragments, and not locals", stmt.loc)
                around = visit.bodies(site.enclosing[-1])[site.position[-2]] if site.enclosing else launch.body
                depth = None if has_roles else _depth(stmt, around[: site.position[-1]], site.facts)
                return packed(stmt, machine, ahead.get(id(stmt), ()), depth)
            case For():
                ahead.update(_upcoming(stmt))
                return rewrite_within(stmt, site, rule)
        return None

    return rewrite_at(launch.body, Site.of(kernel, launch), rule)


def _copy(stmt: Copy | Fill) -> Body:
    return (attrs.evolve(stmt.as_loop(), layout=None),)


def _reduction(stmt: Reduce) -> Body:
    """Updates of one place, which the vectoriser keeps in registers. Narrow floats are summed in float32."""
    dtype = stmt.dst.buffer.dtype
    wide = FLOAT32 if dtype.is_float and dtype.bits < 32 else INT32 if dtype.bits < 8 else dtype
    total = tile_like(stmt.dst, stmt.op, wide)

    def update(*position: Var) -> Stmt:
        value = build.cast(build.cast(elements.load(stmt.src, position), dtype), wide)
        if stmt.absolute and dtype.kind in ("int", "float"):
            value = build.op("abs", value)
        return Atomic(stmt.op, total.buffer, position[: stmt.axis] + position[stmt.axis + 1 :], value)

    def start(*position: Var) -> Stmt:
        value = build.identity(stmt.op, dtype) if stmt.clear else elements.load(stmt.dst, position)
        return elements.store(total, position, value)

    return loop_over(total.shape, start), loop_over(stmt.src.shape, update), *_copy(Copy(total, stmt.dst))


def _scan(stmt: Scan, machine: Machine) -> Body:
    """Each element takes in the finished one that lies a window before it.

    Along the last axis the window is a vector, so each element first gathers its own window, by doubling.
    """
    axis, dims, dtype = stmt.axis, stmt.dst.dims, stmt.dst.buffer.dtype
    length, (line, spare) = dims[axis], (tile_like(stmt.dst, "scan", dtype) for _ in range(2))
    window = machine.lanes if length > 1 and math.prod(dims[axis + 1 :]) == 1 else 1

    def taking_in(distance: int, source: Region, target: Region, start: Expr, count: int) -> Parallel:
        def step(*position: Var) -> Stmt:
            at = build.add(start, position[axis])
            back = build.add(at, distance if stmt.reverse else -distance)
            this, that = ((*position[:axis], index, *position[axis + 1 :]) for index in (at, back))
            own, exists = elements.load(source, this), build.all_of([build.le(0, back), build.lt(back, length)])
            value = build.select(exists, build.op(stmt.op, elements.load(source, that), own), own)
            return If(build.lt(at, length), (elements.store(target, this, value),))

        return loop_over((*dims[:axis], count, *dims[axis + 1 :]), step)

    steps = list(_copy(Copy(stmt.src, line)))
    for doubling in range(max(min(window, length) - 1, 0).bit_length()):
        steps.append(taking_in(1 << doubling, line, spare, build.ZERO, length))
        line, spare = spare, line
    iteration, iterations = Var("step", INT32), -(-length // window) - 1
    start = build.mul(build.sub(iterations - 1, iteration) if stmt.reverse else build.add(iteration, 1), window)
    steps.append(For(iteration, build.const(iterations), (taking_in(window, line, line, start, window),)))
    return *steps, *_copy(Copy(line, stmt.dst))


def _upcoming(loop: For) -> dict[int, tuple[Region, ...]]:
    """For each GEMM in a loop, the tiles of tensors that are copied in between it and the next GEMM."""
    stmts = [each for stmt in loop.body for each in (stmt.then if isinstance(stmt, If) else (stmt,))]
    inner, made = Footprint.of(loop.body).bound, Footprint.of(loop.body).declared

    def source(stmt: Stmt, later: bool) -> list[Region]:
        if not isinstance(stmt, Copy) or stmt.src.buffer.scope is not Scope.GLOBAL or stmt.src.buffer.root in made:
            return []
        tile = stmt.src
        known = all(start.pure and inner.isdisjoint(start.free) for start in tile.starts)
        if not (known and tile.is_static and len(tile.axes) in (1, 2) and all(tile.dims)):
            return []
        if tile.buffer.dtype.bits < 8 or step_of(tile, -1) != 1:
            return []
        return [visit.substitute(tile, {loop.var: build.add(loop.var, 1)}) if later else tile]

    found = {}
    for at, stmt in enumerate(stmts):
        if isinstance(stmt, Gemm):
            tiles: list[Region] = []
            for offset, following in enumerate(stmts[at + 1 :] + stmts[:at], at + 1):
                if isinstance(following, Gemm):
                    break
                tiles += source(following, offset >= len(stmts))
            found[id(stmt)] = tuple(tiles)
    return found


def _depth(gemm: Gemm, before: Body, facts: Facts) -> Expr | None:
    """How far along k the operands reach, if both were just copied from tensors that may end sooner."""

    def reach(tile: Region, axis: int) -> Expr | None:
        writers = (
            at for at in reversed(range(len(before))) if Footprint.of(before[at]).written & {None, tile.buffer.root}
        )
        copy = before[at] if (at := next(writers, None)) is not None else None
        if not isinstance(copy, Copy) or copy.dst != tile or copy.combine or copy.src.buffer.scope is not Scope.GLOBAL:
            return None
        start, end = (each[copy.src.axes[axis]] for each in (copy.src.starts, copy.src.buffer.shape))
        has_zero = "float8_e8m0fnu" not in (tile.buffer.dtype, copy.src.buffer.dtype)
        return build.sub(build.widen(end), build.widen(start)) if start.pure and end.pure and has_zero else None

    a, b, k = reach(gemm.a, int(not gemm.transpose_a)), reach(gemm.b, int(gemm.transpose_b)), gemm.mnk[2]
    if a is None or b is None or facts.range(both := facts.simplify(build.maximum(a, b)))[0] >= k:
        return None
    return build.cast(build.maximum(build.minimum(both, k), 0), INT32)
