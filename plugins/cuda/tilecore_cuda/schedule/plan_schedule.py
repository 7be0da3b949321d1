"""The planner. Its decisions depend on each other, so it tries each on a draft of the launch before it makes the next.

For a plain matmul the schedule prints as:

    `C` is stored by TMA, in pieces, under the next tile's GEMMs
    blocks start in panels of 16
    the grid is persistent
    `a`, `b`: loaded by a producer warpgroup, in 4 stages
    the GEMMs of each iteration of `step` start before those of the one before have ended
"""

from __future__ import annotations

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import Decision, Gemm, Kernel, Launch, Note, Schedule, visit
from tilecore_cuda.analysis.registers import is_small_grid
from tilecore_cuda.chip import chip, uses_wgmma
from tilecore_cuda.options import NO_MORE_STAGES
from tilecore_cuda.schedule.defer_stores import plan_deferral
from tilecore_cuda.schedule.grid import are_independent
from tilecore_cuda.schedule.order_blocks import plan_order
from tilecore_cuda.schedule.overlap_products import plan_overlaps
from tilecore_cuda.schedule.pair_blocks import plan_multicast
from tilecore_cuda.schedule.persist_blocks import plan_persistence, with_persistence
from tilecore_cuda.schedule.producer import LoadPlan, plan_loads, why_too_few_blocks
from tilecore_cuda.schedule.shares import Split
from tilecore_cuda.schedule.specialize_warps import SpecializeWarps, plan_rings
from tilecore_cuda.schedule.split_k import plan_split, with_split
from tilecore_cuda.schedule.stage_outputs import plan_epilogues, with_epilogues
from tilecore_cuda.schedule.trim_tails import plan_tails, with_tails_trimmed
from tilecore_passes.remarks import Declined
from tilecore_passes.transforms.pipeline_loads import plan_prefetches, with_prefetches

#: In a small grid, a loop that has no GEMM to hide its loads under may have this much for its stages.
_SPARE_BYTES = 64 << 10


@attrs.frozen
class PlanSchedule:
    """Decide how each launch is fed, ordered, overlapped and stored. The code is left as it is.

    Folding a triangular grid halves its pieces of work, so only one of at least `least_folded` blocks is folded.
    """

    name = "plan-schedule"
    phase = Phase.SCHEDULE

    least_folded: int = 1536

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []

        def planned(launch: Launch) -> Launch:
            planner = _Planner(kernel, launch, ctx, self.least_folded)
            if no_room := planner.run():
                planner = _Planner(kernel, launch, ctx, self.least_folded)
                planner.run(no_room)
            notes.extend(planner.notes)
            return attrs.evolve(launch, schedule=planner.draft.schedule)

        return visit.map_launches(kernel, planned).noting(notes)


class _Planner:
    def __init__(self, kernel: Kernel, launch: Launch, ctx: PassContext, least_folded: int) -> None:
        self.kernel, self.ctx, self.least_folded = kernel, ctx, least_folded
        self.draft = attrs.evolve(launch, schedule=Schedule())
        #: Why fast paths were declined. The passes that apply the decisions announce those.
        self.notes: list[Note] = []

    def decide(self, *decisions: Decision | None) -> None:
        schedule = Schedule((*self.draft.schedule.decisions, *filter(None, decisions)))
        self.draft = attrs.evolve(self.draft, schedule=schedule)

    def run(self, no_producer: Declined | None = None) -> Declined | None:
        """Make every decision. If the producer's buffers turn out to take too much room, stop and say so."""
        kernel, ctx, notes = self.kernel, self.ctx, self.notes
        self.decide(*plan_epilogues(kernel, self.draft, ctx, notes))
        self.draft = with_epilogues(kernel, self.draft, ctx, [])
        if split := plan_split(kernel, self.draft, ctx, notes):
            self.decide(split, plan_order(self.draft, ctx))
            self.draft = found.launch if (found := with_split(kernel, self.draft, ctx, [])) else self.draft
        loads = no_producer or self.with_producer()
        if isinstance(loads, LoadPlan):
            if (rings := plan_rings(kernel, self.draft, ctx)) is None:
                return Declined("there is too little shared memory", "use smaller tiles")
            if crowded := why_too_few_blocks(self.draft, rings[1], loads, ctx):
                return crowded
            self.draft = rings[1]
            self.decide(*rings[0])
        else:
            notes += [loads.note(SpecializeWarps.name, "no producer warps", self.draft.loc)] if loads else []
            self.decide(self.order())
        waits = is_small_grid(self.draft, ctx) and not visit.find(self.draft.body, Gemm) and not ctx[NO_MORE_STAGES]
        spare = _SPARE_BYTES if waits and are_independent(self.draft, ctx) else 0  # else all blocks must fit at once
        prefetches = plan_prefetches(kernel, self.draft, ctx, chip(ctx).shared_bytes, notes, spare)
        self.decide(*prefetches)
        if uses_wgmma(ctx) and visit.find(self.draft.body, Gemm):
            self.draft = with_prefetches(kernel, self.draft, prefetches, [])
            self.decide(*plan_overlaps(kernel, self.draft, ctx, notes))
            self.decide(plan_deferral(kernel, self.draft, ctx, notes))
        return None

    def order(self) -> Decision | None:
        """A split grid has been numbered already."""
        return None if self.draft.schedule.find(Split) else plan_order(self.draft, self.ctx)

    def with_producer(self) -> LoadPlan | Declined | None:
        """If the launch is to have a producer, make the decisions that pay only with one."""
        kernel, ctx, untrimmed = self.kernel, self.ctx, self.draft
        self.decide(*plan_tails(self.draft, ctx))
        self.draft = with_tails_trimmed(self.draft, [])
        loads = plan_loads(kernel, self.draft, ctx)
        if not isinstance(loads, LoadPlan):
            self.draft = untrimmed
            return loads
        multicast = plan_multicast(kernel, self.draft, loads, ctx)
        persistence = plan_persistence(self.draft, loads, ctx, self.least_folded, self.notes)
        is_folded = persistence is not None and persistence.folded is not None
        self.decide(None if is_folded else self.order(), multicast, persistence)
        self.draft = with_persistence(self.draft, ctx, [])
        return loads
