"""Vectorise threads that each sum along a row of their own, and keep the order of each one's sum.

    for k in range(K):                               for group, part:
        for t in parallel(128):                          for t, v in parallel(32, 32):
            total[t] += W[t, k] * X[t, k]                    terms[t, v] = W[.., v] * X[.., v]      # along the rows
                                                         for t in parallel(32):
                                                             total[t] += terms[t, 0];  total[t] += terms[t, 1];  ...

The generator loads four neighbours of each lane at once, and transposes them in registers. A loop whose only run is
one of 32-bit elements needs no tile of terms, and is just unrolled. One that carries nothing becomes parallel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from tilecore.analysis import Conflicts, Footprint, Site, rewrite_at
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Address,
    Body,
    Buffer,
    Expr,
    For,
    Kernel,
    Launch,
    Load,
    Note,
    Op,
    Parallel,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    static,
    visit,
)
from tilecore.ir.dtypes import FLOAT32, INT32
from tilecore.ir.linear import Linear
from tilecore.ir.simplify import Facts
from tilecore_cpu.lowering.bounds import inside
from tilecore_cpu.lowering.formulas import roots_read
from tilecore_cpu.lowering.ordering import ordered_accesses
from tilecore_cpu.lowering.thread_runs import QUAD, runs_of
from tilecore_cpu.lowering.tiles import loop_over
from tilecore_cpu.machine import machine_of
from tilecore_cpu.nodes import Prefetch
from tilecore_passes.rewriting.simplification import simplified

_PART = 32  # iterations whose terms are computed at a time
_LONGEST_BODY = 8  # statements, which are repeated up to sixteen times
_NOTE = "each thread reads neighbours in turn here, so its elements are transposed; `T.Parallel` would not need that"


@attrs.frozen
class TransposeRuns:
    """Read in vectors the rows along which threads run, and transpose what was read."""

    name = "cpu-transpose-runs"
    phase = Phase.LOWER
    after = ("cpu-fuse-loops",)
    before = ("cpu-guard",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        lanes = machine_of(ctx.target.arch).lanes
        return visit.map_launch_bodies(kernel, lambda launch: _transposed(kernel, launch, lanes, notes)).noting(notes)


def _transposed(kernel: Kernel, launch: Launch, lanes: int, notes: list[Note]) -> Body:
    def rule(stmt: Stmt, site: Site) -> Body | None:
        loops: list[For] = []
        while isinstance(stmt, For) and len(stmt.body) == 1 and stmt.extent.pure:
            loops.append(stmt)
            [stmt] = stmt.body
        if not loops or not isinstance(stmt, Parallel) or len(stmt.vars) != 1 or not static(stmt.extents[0]):
            return None
        *outer, loop = loops
        [thread], own = stmt.vars, Footprint.of(stmt.body)
        if {loop.var.dtype, loop.extent.dtype, thread.dtype} != {INT32} or (static(loop.extent) or QUAD) < QUAD:
            return None
        if len(list(visit.walk(stmt.body))) > _LONGEST_BODY or not (runs := runs_of(stmt.body, loop.var, thread)):
            return None
        conflicts, found = Conflicts(kernel, launch, site.facts), ordered_accesses(stmt.body)
        if both := _as_one_loop(loop, stmt, conflicts):
            return _within(outer, (both,))
        if conflicts.across_iterations(found, found, [thread], own.bound | {each.var for each in loops}):
            return None
        notes.append(Note(TransposeRuns.name, _NOTE, loop.loc))
        body = visit.rewrite_exprs(stmt.body, lambda expr: _carried_first(expr, own))
        streamed = [run for run in runs if not run.free.isdisjoint(launch.blocks)]
        threads = attrs.evolve(stmt, body=body)
        return _Nest(outer, loop, threads, _terms(body, runs, conflicts), streamed).rewritten(lanes)

    body = rewrite_at(launch.body, Site.of(kernel, launch), rule)
    return body if body == launch.body else simplified(body, Facts.of(kernel, attrs.evolve(launch, body=body)))


def _as_one_loop(loop: For, threads: Parallel, conflicts: Conflicts) -> Parallel | None:
    """Both loops as one, if no iteration depends on another. A thread's team and its place there get an axis each."""
    [thread], count = threads.vars, static(threads.extents[0]) or 0
    exprs = visit.subexpressions(operand for stmt in visit.walk(threads.body) for operand in visit.operands(stmt))
    moduli = (static(x.args[1]) for x in exprs if isinstance(x, Op) and x.name == "floormod" and x.args[0] is thread)
    size = next((modulus for modulus in moduli if modulus and modulus > 0 and count % modulus == 0), count)
    team, member = Var("team", INT32), Var("member", INT32)
    body = visit.substitute(threads.body, {thread: build.add(build.mul(team, size), member)})
    both = Parallel((team, member, loop.var), build.shape_of((count // size, size, loop.extent)), body, loc=loop.loc)
    facts = conflicts.facts.binding(both)
    body = simplified(body, facts)
    found = ordered_accesses(body)
    is_carried = conflicts.under(facts).across_iterations(found, found, both.vars, Footprint.of(body).bound)
    return None if is_carried else attrs.evolve(both, body=body)


def _carried_first(expr: Expr, loop: Footprint) -> Expr | None:
    """An integer sum with the terms that do not depend on earlier iterations gathered in its second operand."""
    if not (isinstance(expr, Op) and expr.name == "add" and expr.dtype == INT32) or expr.pure:
        return None
    carried, free = Linear.of(expr).split(lambda term, _: not loop.written.isdisjoint(roots_read(term)))
    return build.add(carried.expr(), free.expr()) if carried.terms else None


def _terms(body: Body, runs: Sequence[Load], conflicts: Conflicts) -> list[Expr]:
    """The largest expressions that hold a run, and that may be computed before the loop's iterations begin."""
    if len(runs) == 1 and runs[0].dtype.bits == 32:
        return []
    own, aliases = Footprint.of(body), conflicts.aliases

    def can_move(load: Load) -> bool:
        root = load.buffer.root
        is_safe = root.scope is Scope.GLOBAL or inside(load.buffer, load.indices, conflicts.facts) is build.TRUE
        return is_safe and not any(aliases.may_write(own, each) for each in (root, *aliases.partners(root)))

    def search(expr: Expr) -> Iterator[Expr]:
        loads = visit.loads([expr])
        if set(runs).isdisjoint(loads):
            return
        fits = expr.dtype.bits <= 32 and expr.dtype.kind != "bool"
        if fits and own.bound.isdisjoint(expr.free) and all(map(can_move, loads)):
            yield expr
        else:
            yield from (term for operand in expr.operands for term in search(operand))

    return list(dict.fromkeys(x for stmt in visit.walk(body) for each in visit.operands(stmt) for x in search(each)))


class _Schedule(NamedTuple):
    together: int  # threads that run all of the loops before the next ones begin
    unroll: int
    ahead: int  # bytes to prefetch further along a run


@attrs.frozen
class _Nest:
    """Serial loops around a loop over threads. The threads run along memory with the variable of `loop`."""

    outer: Sequence[For]
    loop: For
    threads: Parallel
    terms: Sequence[Expr]
    #: The runs that differ from block to block, and so are not in the cache already.
    streamed: Sequence[Load]

    def _schedule(self, lanes: int) -> _Schedule:
        """The figures were found by timing gemvs."""
        if (static(self.loop.extent) or _PART) < _PART:  # neighbouring threads share a row, so a warp reads it in order
            return _Schedule(32, 8, 4096)
        rows = (run.buffer for run in self.streamed if len(run.indices) > 1)
        if any((static(build.strides_of(x)[-2]) or 0) * x.dtype.bytes % 1024 == 0 for x in rows):
            return _Schedule(lanes, 16, 0)  # these rows compete for a few sets of the cache, so finish each line
        return _Schedule(64, 8, 128)

    def _at(self, thread: Expr, iteration: Expr) -> dict[Var, Expr]:
        return {self.threads.vars[0]: thread, self.loop.var: iteration}

    def rewritten(self, lanes: int) -> Body:
        schedule, threads, extent = self._schedule(lanes), static(self.threads.extents[0]) or 0, self.loop.extent
        size = min(_PART, 1 << (static(extent) or _PART).bit_length() - 1)
        together = math.gcd(threads, schedule.together)
        count = math.gcd(together, lanes) if size < _PART else together  # so that a short run's terms stay in registers
        group, vector, part, rest = (Var(name, INT32) for name in ("group", "vector", "part", "rest"))
        first = build.add(build.mul(group, together), build.mul(vector, count))
        parts = build.floordiv(build.maximum(extent, 0), size)
        done = build.mul(parts, size)

        def remaining(t: Expr) -> Body:
            return visit.substitute(self.threads.body, self._at(build.add(first, t), build.add(done, rest)))

        steps = (
            For(part, parts, self._part(first, count, build.mul(part, size), size, schedule)),
            For(rest, build.sub(extent, done), (loop_over((count,), remaining),)),
        )
        body = _within(self.outer, (For(vector, build.const(together // count), steps),))
        return (For(group, build.const(threads // together), body),)

    def _part(self, first: Expr, count: int, start: Expr, size: int, schedule: _Schedule) -> Body:
        """`size` iterations from `start` on, for `count` threads from `first` on."""
        tiles = {term: _tile(term, count, size) for term in self.terms}
        round_, unroll = Var("round", INT32), min(schedule.unroll, size)

        def stage(t: Expr, v: Expr) -> Body:
            where = self._at(build.add(first, t), build.add(start, v))
            return tuple(Store(to, (t, v), build.cast(visit.substitute(x, where), to.dtype)) for x, to in tiles.items())

        def unrolled(t: Expr) -> Body:
            code: list[Stmt] = []
            for step in range(unroll):
                v = build.add(build.mul(round_, unroll), step)
                loads = {term: build.cast(Load(tile, (t, v)), term.dtype) for term, tile in tiles.items()}
                fetches = [_prefetch(run, schedule.ahead) for run in self.streamed if schedule.ahead and not step]
                own = *fetches, *visit.duplicate(visit.substitute(self.threads.body, loads))
                code += visit.substitute(own, self._at(build.add(first, t), build.add(start, v)))
            return tuple(code)

        rounds = For(round_, build.const(size // unroll), (loop_over((count,), unrolled),))
        return (loop_over((count, size), stage), rounds) if tiles else (rounds,)


def _within(loops: Sequence[For], body: Body) -> Body:
    for loop in reversed(loops):
        body = (attrs.evolve(loop, body=body),)
    return body


def _prefetch(run: Load, distance: int) -> Stmt:
    *row, at = run.indices
    return Prefetch(Address(run.buffer, (*row, build.add(at, distance * 8 // run.dtype.bits))))


def _tile(term: Expr, threads: int, size: int) -> Buffer:
    dtype = term.dtype if term.dtype.bits == 32 else FLOAT32 if term.dtype.is_float else INT32
    return Buffer("terms", build.shape_of((threads, size)), dtype, Scope.SHARED)
