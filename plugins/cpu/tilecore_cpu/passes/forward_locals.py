"""Drop the local arrays through which a thread only passes values on, as it must on a GPU to load them as a vector.

    for v in range(4):  w[v] = W[4 * t + v]
    for v in range(4):  total += w[v]              for v in range(4):  total += W[4 * t + v]

Later passes then see that the threads together read one row in order.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Set

import attrs

from tilecore.analysis import Conflicts, Footprint, Uniformity, rewrite_bodies
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Body,
    Buffer,
    For,
    Kernel,
    Launch,
    Let,
    Load,
    Scope,
    Stmt,
    Store,
    Threads,
    static,
    visit,
)
from tilecore.ir.simplify import Facts
from tilecore_cpu.lowering.formulas import Formula, defined_by, inlined, roots_hidden, roots_read
from tilecore_cpu.lowering.ordering import ordered_accesses
from tilecore_passes.analysis.dead_code import without_dead_code
from tilecore_passes.rewriting.simplification import simplified


@attrs.frozen
class ForwardLocals:
    """Replace the loads of a local array by the formula that filled it, where few loads read each element."""

    name = "cpu-forward-locals"
    phase = Phase.LOWER
    after = ("cpu-prepare",)
    before = ("cpu-lower-threads",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: _forwarded(kernel, launch))


def _forwarded(kernel: Kernel, launch: Launch) -> Body:
    """Try to do without all the arrays, and then again without those that are still read."""
    arrays = _passed_through(launch.body)
    while arrays:
        body = _without(arrays, launch, Conflicts(kernel, launch))
        if arrays.isdisjoint(read := Footprint.of(body).read):
            return without_dead_code(simplified(body, Facts.of(kernel, attrs.evolve(launch, body=body))))
        arrays = arrays - read
    return launch.body


def _without(arrays: Set[Buffer], launch: Launch, conflicts: Conflicts) -> Body:
    body = rewrite_bodies(launch.body, lambda _, code: _inlining(code, arrays, launch, conflicts))
    body = visit.rewrite(body, lambda stmt: () if isinstance(stmt, Store | Alloc) and stmt.buffer in arrays else None)
    return without_dead_code(body)


def _passed_through(body: Body) -> set[Buffer]:
    """The local arrays whose elements are read at most twice, or else once for each field that they may hold."""
    writes, reads = collections.Counter[Buffer](), collections.Counter[Buffer]()

    def count(code: Body, times: int) -> None:
        for stmt in code:
            for load in visit.loads(visit.operands(stmt)):
                reads[load.buffer] += times
            if (
                isinstance(stmt, Store)
                and stmt.buffer.scope is Scope.LOCAL
                and stmt.buffer.nbytes > stmt.buffer.dtype.bytes
            ):
                writes[stmt.buffer] += times
            for inner in visit.bodies(stmt):
                count(inner, times * (static(stmt.extent) or 1024) if isinstance(stmt, For) else times)

    count(body, 1)
    if not writes or visit.find(body, Threads):
        return set()
    fields, hidden = {x: x.dtype.bits // 4 if x.dtype.is_integer else 1 for x in writes}, roots_hidden(body)
    return {x for x in writes if reads[x] <= writes[x] * max(fields[x], 2) and x.root not in hidden}


def _inlining(body: Body, arrays: Set[Buffer], launch: Launch, conflicts: Conflicts) -> Iterator[Stmt]:
    aliases, known = conflicts.aliases, dict[Buffer, Formula]()
    for stmt in body:
        own = Footprint.of(stmt)
        found = defined_by(stmt, known) if isinstance(stmt, For) and arrays & own.written else None
        changed = own.written | own.declared
        known = {
            x: formula for x, formula in known.items() if changed.isdisjoint((None, x, *roots_read(formula.value)))
        }
        new = visit.rewrite_exprs(stmt, lambda x: inlined(x, known) if isinstance(x, Load) else None) if known else stmt  # noqa: B023
        # A call may pass one array for an input and an output, and counts on the reads coming first.
        shadowed = {root for x in own.written if x for root in aliases.partners(x)}
        if stale := [x for x, formula in known.items() if shadowed & roots_read(formula.value)]:
            new = new if _is_elementwise(new, launch, conflicts) else stmt
            known = {x: formula for x, formula in known.items() if x not in stale}
        yield new
        for array, formula in (found or {}).items():
            inputs = roots_read(formula.value)
            if array in arrays and all(x.scope is Scope.LOCAL or aliases.is_read_only(x) for x in inputs):
                known[array] = formula


def _is_elementwise(loop: Stmt, launch: Launch, conflicts: Conflicts) -> bool:
    """Whether a loop ends in its one store, and none of its iterations, in any thread, reads what another stores."""
    if not isinstance(loop, For) or not all(isinstance(stmt, Let) for stmt in loop.body[:-1]):
        return False
    found, inner = ordered_accesses(loop), Footprint.of(launch.body).bound - {loop.var}
    is_store = bool(loop.body) and isinstance(loop.body[-1], Store)
    outer = Footprint.of(loop.body).bound | Uniformity.of(launch).vars & inner
    return is_store and not conflicts.across_iterations(found, found, [launch.thread, loop.var], outer)
