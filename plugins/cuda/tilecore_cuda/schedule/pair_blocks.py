"""Cluster multicast: neighbouring blocks that make the same load each fetch a share of it for all.

It pays only where a tile's rows straddle cache lines, and so cost the L2 cache more.
"""

from __future__ import annotations

import math

import attrs

from tilecore.analysis import Site, rewrite_at
from tilecore.context import PassContext, Phase
from tilecore.ir import Buffer, Copy, Decision, Kernel, Launch, Note, Stmt, Var, build, static, visit
from tilecore.ir.simplify import Facts
from tilecore_cuda.chip import chip
from tilecore_cuda.nodes import MulticastCopy
from tilecore_cuda.options import MULTIPROCESSORS, NO_MULTICAST
from tilecore_cuda.schedule.grid import Rasterization, are_independent, are_of_equal_length, with_one_axis
from tilecore_cuda.schedule.producer import LoadPlan, plan_loads
from tilecore_passes.analysis.prefetch import Span
from tilecore_passes.analysis.shared_memory import LINE_BYTES
from tilecore_passes.analysis.slicing import Slice


@attrs.frozen
class Multicast(Decision):
    """Clusters of `size` neighbours along the grid's axis of the index `axis` share the loads of these buffers."""

    buffers: tuple[Buffer, ...]
    axis: Var
    size: int

    def __str__(self) -> str:
        names = ", ".join(f"`{root.name}`" for root in self.buffers)
        return f"{names} {'are' if len(self.buffers) > 1 else 'is'} multicast to {self.size} blocks"


@attrs.frozen
class PairBlocks:
    """Let neighbouring blocks share a load by multicast."""

    name = "pair-blocks"
    phase = Phase.SCHEDULE
    before = ("persist-blocks", "order-blocks")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        return visit.map_launches(kernel, lambda launch: _with_multicast(kernel, launch, ctx, notes)).noting(notes)


def plan_multicast(kernel: Kernel, launch: Launch, loads: LoadPlan, ctx: PassContext) -> Multicast | None:
    """The axis along which the most bytes that straddle cache lines can be shared."""
    roots = {span.root for span in loads.spans if span.stages and isinstance(span.load, Copy) and _straddles(span.load)}
    if ctx[NO_MULTICAST] or not roots or not chip(ctx).copies_across_clusters:
        return None
    shared = {
        axis: spans for axis in launch.blocks if (spans := _shareable(kernel, launch, loads, ctx, roots, axis, 2))
    }
    if not shared:
        return None
    axis = max(shared, key=lambda axis: sum(span.root.nbytes for span in shared[axis]))
    buffers = tuple(dict.fromkeys(span.root for span in shared[axis]))
    return Multicast(buffers, axis, _cluster_size(launch, axis, ctx[MULTIPROCESSORS]), loc=shared[axis][0].load.loc)


def _with_multicast(kernel: Kernel, launch: Launch, ctx: PassContext, notes: list[Note]) -> Launch:
    decision = next((each for each in launch.schedule.find(Multicast) if each.axis in launch.blocks), None)
    if decision is None or not isinstance(loads := plan_loads(kernel, launch, ctx), LoadPlan):
        return launch
    spans = _shareable(kernel, launch, loads, ctx, set(decision.buffers), decision.axis, decision.size)
    if not spans:
        return launch
    positions, order = {span.position for span in spans}, Rasterization.of(launch)

    def mark(stmt: Stmt, site: Site) -> Stmt | None:
        return MulticastCopy(**attrs.asdict(stmt, recurse=False)) if site.position in positions else None

    notes += [Note(PairBlocks.name, str(each), each.loc) for each in (decision, order) if each]
    marked = attrs.evolve(launch, body=rewrite_at(launch.body, Site.of(kernel, launch), mark))
    return with_one_axis(marked, order, launch.blocks.index(decision.axis), decision.size)


def _shareable(
    kernel: Kernel, launch: Launch, loads: LoadPlan, ctx: PassContext, roots: set[Buffer], axis: Var, size: int
) -> list[Span]:
    """The bulk loads of some buffers that `size` neighbours along an axis all make, at the same points."""
    if launch.cluster or not are_independent(launch, ctx) or not are_of_equal_length(launch, loads):
        return []
    if Facts.of(kernel, launch).divisor(launch.grid[launch.blocks.index(axis)]) % size:
        return []
    without_axis = Slice(launch.body, [launch.thread, axis], loads.code.is_stable, with_locals=True)
    bulk = (span for span in loads.spans if span.root in roots and span not in loads.by_threads)
    return [span for span in bulk if all(map(without_axis.knows, visit.operands(span.load)))]


def _cluster_size(launch: Launch, axis: Var, wave: int) -> int:
    """Four, unless the multiprocessors that such clusters leave idle would cost the grid another wave."""
    count, extent = static(build.product(launch.grid)), static(launch.grid[launch.blocks.index(axis)])
    usable = wave * 10 // 11 // 4 * 4  # a cluster lies within one group of multiprocessors: 120 of an H100's 132
    if count is None or extent is None or extent % 4 or usable <= 0:
        return 2
    return 4 if math.ceil(count / usable) == math.ceil(count / wave) else 2


def _straddles(copy: Copy) -> bool:
    tensor, axes = copy.src.buffer, copy.src.axes
    pitch = static(build.strides_of(tensor)[axes[-2]]) if len(axes) > 1 else None
    return pitch is not None and pitch * tensor.dtype.bytes % LINE_BYTES != 0
