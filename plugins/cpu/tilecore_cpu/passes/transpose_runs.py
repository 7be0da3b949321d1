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

from collections.abc import Iterator, Sequence

import attrs

from tilecore.analysis import Aliases, Conflicts, Footprint, Site, rewrite_at
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Body,
    Buffer,
    Expr,
    For,
    Kernel,
    Launch,
    Let,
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
from tilecore.ir.dtypes import INT32
from tilecore.ir.linear import Linear
from tilecore.ir.simplify import Facts
from tilecore_cpu.lowering.bounds import inside
from tilecore_cpu.lowering.byte_products import GROUP, factors
from tilecore_cpu.lowering.formulas import roots_read
from tilecore_cpu.lowering.ordering import ordered_accesses
from tilecore_cpu.lowering.thread_runs import QUAD, runs_of
from tilecore_cpu.lowering.transposition import Nest, within
from tilecore_cpu.machine import machine_of
from tilecore_passes.rewriting.simplification import simplified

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
    aliases = Aliases(kernel, launch)

    def rule(stmt: Stmt, site: Site) -> Body | None:
        loops: list[For] = []
        while isinstance(stmt, For) and stmt.extent.pure and (inner := _only_statement(stmt.body, aliases)):
            loops.append(stmt)
            stmt = inner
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
            return within(outer, (both,))
        if conflicts.across_iterations(found, found, [thread], own.bound | {each.var for each in loops}):
            return None
        notes.append(Note(TransposeRuns.name, _NOTE, loop.loc))
        loop, body = _by_groups(loop, stmt.body)
        body, runs = visit.rewrite_exprs(body, lambda x: _carried_first(x, own)), runs_of(body, loop.var, thread)
        streamed = [run for run in runs if not run.free.isdisjoint(launch.blocks)]
        threads = attrs.evolve(stmt, body=body)
        return Nest(outer, loop, threads, _terms(body, runs, conflicts), streamed, lanes).rewritten()

    body = rewrite_at(launch.body, Site.of(kernel, launch), rule)
    return body if body == launch.body else simplified(body, Facts.of(kernel, attrs.evolve(launch, body=body)))


def _only_statement(body: Body, aliases: Aliases) -> Stmt | None:
    """A body as one statement. What all threads read alike is named before their loop, and here moves into it."""
    if len(body) < 2 or not isinstance(body[-1], Parallel):
        return body[0] if len(body) == 1 else None
    *names, stmt = body
    own = Footprint.of(stmt)
    for name in reversed(names):
        if not (isinstance(name, Let) and isinstance(name.value, Load)):
            return None
        if any(_may_change(root, own, aliases) for root in roots_read(name.value)):
            return None
        stmt = visit.substitute(stmt, {name.var: name.value})
    return stmt


def _may_change(root: Buffer, writer: Footprint, aliases: Aliases) -> bool:
    return any(aliases.may_write(writer, each) for each in (root, *aliases.partners(root)))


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


def _by_groups(loop: For, body: Body) -> tuple[For, Body]:
    """A loop that sums products of bytes into a place takes four at a time, as a dot-product instruction does."""
    steps = static(loop.extent) or 0
    match body:
        case (Let(name, Op("add", (Load() as place, term))), Store(buffer, indices, value) as store) if (
            value is name and place is Load(buffer, indices) and steps % GROUP == 0 and steps >= GROUP * QUAD
        ):
            if factors(term) and loop.var not in place.free and buffer.root not in roots_read(term):
                members = ({loop.var: build.add(build.mul(loop.var, GROUP), at)} for at in range(GROUP))
                total = build.add(place, build.total(visit.substitute(term, each) for each in members))
                grouped = attrs.evolve(loop, extent=build.const(steps // GROUP))
                return grouped, (attrs.evolve(store, value=total),)
    return loop, body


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
        return is_safe and not _may_change(root, own, aliases)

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
