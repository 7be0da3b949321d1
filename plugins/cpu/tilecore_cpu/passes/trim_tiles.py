"""Compute only the part of a tile that exists, so that a GEMM on 129 rows costs 129 rows and not 256."""

from __future__ import annotations

import attrs

from tilecore.analysis import Aliases, Footprint, Site, rewrite_at
from tilecore.context import PassContext, Phase
from tilecore.ir import Body, Kernel, Launch, Note, Parallel, Stmt, build, static, visit
from tilecore_cpu.lowering import vector_axes
from tilecore_cpu.lowering.demand import demanded
from tilecore_cpu.machine import machine_of
from tilecore_cpu.nodes import Multiply

#: The microkernel rounds its rows up to a whole group. Stale bytes there may be subnormals, which are slow to multiply.
_SPARE_ROWS = 5


@attrs.frozen
class TrimTiles:
    """Stop GEMMs, and the loops around them, at the last row and column that can reach a result."""

    name = "cpu-trim-tiles"
    phase = Phase.LOWER
    after = ("cpu-fuse-loops",)
    before = ("cpu-guard",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        lanes = machine_of(ctx.target.arch).lanes
        return visit.map_launch_bodies(kernel, lambda launch: _trimmed(kernel, launch, lanes, notes)).noting(notes)


def _trimmed(kernel: Kernel, launch: Launch, lanes: int, notes: list[Note]) -> Body:
    factors = {stmt.a.buffer for stmt in visit.find(launch.body, Multiply)}
    if not factors:
        return launch.body
    limits, aliases = demanded(kernel, launch), Aliases(kernel, launch)

    def rule(stmt: Stmt, site: Site) -> Stmt | None:
        found = limits.get(site.position, ())
        if isinstance(stmt, Multiply) and any(found):
            parts = " and ".join(name for name, limit in zip(("rows", "columns"), found, strict=True) if limit)
            notes.append(Note(TrimTiles.name, f"this GEMM stops at the last {parts} that are needed", stmt.loc))
            return attrs.evolve(stmt, rows=found[0], columns=found[1])
        # The last axis stays whole: its vectors are cheap, and a constant length is what makes them so.
        if not isinstance(stmt, Parallel) or not any(found[:-1]):
            return None
        if (static(stmt.extents[-1]) or 0) < lanes or vector_axes.transposed(stmt, lanes, site.facts, aliases):
            return stmt
        spare = 0 if factors.isdisjoint(Footprint.of(stmt).written) else _SPARE_ROWS
        pairs = zip(found[:-1], stmt.extents, strict=False)
        outer = (
            build.cast(build.minimum(build.add(limit, spare), static(extent) or 0), extent.dtype) if limit else extent
            for limit, extent in pairs
        )
        return attrs.evolve(stmt, extents=(*outer, stmt.extents[-1]))

    return rewrite_at(launch.body, Site.of(kernel, launch), rule)
