"""Layout inference. It never rejects a program: what conflicts goes through shared memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import attrs

from tilecore.analysis import (
    Footprint,
    Position,
    Site,
    ThreadGroup,
    Uniformity,
    is_collective,
    leaves_loop,
    overwrites,
    rewrite_at,
    rewrite_within,
)
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Body,
    Buffer,
    Copy,
    Fill,
    For,
    FrozenMap,
    Kernel,
    Launch,
    Layout,
    Level,
    Load,
    Mode,
    Note,
    Parallel,
    Scope,
    Stmt,
    Store,
    Timing,
    While,
    build,
    visit,
)
from tilecore_passes.analysis.agreement import some_threads_jump
from tilecore_passes.layouts.construction import replicated
from tilecore_passes.layouts.demands import meet_demands, temporary
from tilecore_passes.layouts.parallel_loops import ParallelLoop, parallel_loops
from tilecore_passes.rewriting.loops import without_fragment_views
from tilecore_passes.rewriting.scopes import SMALL_FRAGMENT, rescoped

__all__ = ["InferLayouts"]


#: A copy that is made ahead of a loop takes its shared memory for the whole loop.
_MOST_HOISTED_BYTES = 8192


@attrs.frozen
class InferLayouts:
    """Give every fragment, parallel loop and copy a layout."""

    name = "infer-layouts"
    phase = Phase.LAYOUT

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        result = visit.map_launches(kernel, lambda launch: _inferred(kernel, launch, ctx, notes))
        return attrs.evolve(result, level=Level.SCHEDULED).noting(notes)


def _inferred(kernel: Kernel, launch: Launch, ctx: PassContext, notes: list[Note]) -> Launch:
    from tilecore_passes.layouts.solver import solve  # it needs NumPy

    while True:
        attempt_notes: list[Note] = []
        ready = meet_demands(launch, Site.of(kernel, launch), ctx, attempt_notes)
        ready = attrs.evolve(ready, body=without_fragment_views(ready.body))
        site = Site.of(kernel, ready)
        loops = parallel_loops(ready, site, kernel.unaligned)
        solution = solve(list(loops.values()), _replicas(ready, site, loops.values()) | dict(ready.layouts))
        placed = {
            key: (solution.loops[loop], [a.buffer for a in solution.conflicts(loop)]) for key, loop in loops.items()
        }
        repair = _Repair(ready, solution.fragments, placed, attempt_notes)
        body = rewrite_at(ready.body, site, repair.rule)
        named = set(visit.buffers(launch.body))
        evicted = [root for root in dict.fromkeys(repair.evicted) if root in named]
        if not evicted:
            assert not repair.evicted, "a temporary fragment has no layout"
            notes += attempt_notes
            return attrs.evolve(ready, body=body, layouts=FrozenMap(solution.fragments))
        reason = "no one layout serves its uses"
        notes += [Note(InferLayouts.name, f"`{b.name}` is kept in shared memory: {reason}", b.loc) for b in evicted]
        pins = FrozenMap((root, layout) for root, layout in launch.layouts.items() if root not in evicted)
        launch = attrs.evolve(launch, body=rescoped(launch.body, evicted, Scope.SHARED), layouts=pins)


def _scalar_uses(body: Body, group: ThreadGroup) -> Iterator[tuple[Buffer, ThreadGroup]]:
    for stmt in body:
        if not isinstance(stmt, Parallel | Copy | Fill):
            yield from ((load.buffer, group) for load in visit.loads(visit.operands(stmt)))
            yield from [(stmt.buffer, group)] if isinstance(stmt, Store) else []
            for inner in visit.bodies(stmt):
                yield from _scalar_uses(inner, group.inside(stmt))


def _replicas(launch: Launch, site: Site, loops: Iterable[ParallelLoop]) -> dict[Buffer, Layout]:
    """Small fragments that every thread reads at the same index are best held by every thread."""
    wanted = list(_scalar_uses(launch.body, site.group))
    groups: dict[Buffer, set[ThreadGroup]] = {}
    reducers = set()
    for loop in loops:
        for access in loop.fragments:
            groups.setdefault(access.buffer, set()).add(loop.group)
            if access.mode is Mode.UPDATE and loop.depends(access):
                reducers.add(access.buffer)
            elif access.mode is Mode.READ and loop.size > 1 and not loop.depends(access):
                wanted.append((access.buffer, loop.group))
    for buffer, group in wanted:
        groups.setdefault(buffer, set()).add(group)
    return {
        buffer: replicated(buffer.dims, max(sorted(groups[buffer]), key=lambda group: group.size))
        for buffer, _ in wanted
        if buffer.scope is Scope.FRAGMENT and math.prod(buffer.dims) <= SMALL_FRAGMENT and buffer not in reducers
    }


@attrs.define
class _Repair:
    """Writes the chosen layouts into the statements, and routes each conflict through shared memory."""

    launch: Launch
    held: dict[Buffer, Layout]
    #: For each loop, its layout and the fragments that it cannot reach in registers.
    placed: dict[Position, tuple[Layout, list[Buffer]]]
    notes: list[Note]
    #: Fragments that even a copy cannot serve, which must live in shared memory.
    evicted: list[Buffer] = attrs.Factory(list)
    #: The copies in shared memory that were made ahead of the loops around the present statement.
    hoisted: dict[Buffer, Buffer] = attrs.Factory(dict)
    uniformity: Uniformity = attrs.Factory(lambda self: Uniformity.of(self.launch), takes_self=True)
    #: Whether per-thread code may follow a jump of other threads, which would then not copy their elements for it.
    lacks_threads: bool = attrs.Factory(lambda self: some_threads_jump(self.launch), takes_self=True)

    def rule(self, stmt: Stmt, site: Site) -> Body | None:
        if isinstance(stmt, Alloc):
            return (stmt,)
        if site.position in self.placed:
            layout, conflicts = self.placed[site.position]
            loop = stmt.as_loop() if isinstance(stmt, Fill) else stmt
            assert isinstance(loop, Parallel | Copy)
            missing = [root for root in _fragments(loop) if root not in self.held]
            return self._staged(attrs.evolve(loop, layout=layout), conflicts + missing, site.group)
        if not is_collective(stmt):
            remote = [root for root in _fragments(stmt) if not self._serves(root, stmt, site.group)]
            self.evicted += remote if self.lacks_threads else []
            return self._staged(stmt, remote, site.group)
        # What is left of a tile operation, or of control flow around one, is the scalars that it reads first.
        reads = [load.buffer for load in visit.loads(visit.operands(stmt)) if load.buffer.scope is Scope.FRAGMENT]
        remote = [root for root in reads if not self._is_everywhere(root, site.group)]
        self.evicted += remote if isinstance(stmt, While) else []
        copies = self._copies(remote, stmt, site.group)

        def redirect(expr: object) -> Load | None:
            return Load(copies[expr.buffer], expr.indices) if isinstance(expr, Load) and expr.buffer in copies else None

        outer, early = self.hoisted, self._copies(self._invariant_conflicts(stmt, site), stmt, site.group)
        self.hoisted = outer | early
        within = rewrite_within(stmt, site, self.rule)
        self.hoisted = outer
        redirected = visit.map_operands(within, lambda operand: visit.rewrite_exprs(operand, redirect))
        moves = [(root, copy) for root, copy in (*copies.items(), *early.items()) if root not in outer]
        return (*(self._move(root, copy, root) for root, copy in moves), redirected)

    def _invariant_conflicts(self, loop: Stmt, site: Site) -> list[Buffer]:
        """The small fragments that a serial loop would copy to shared memory, unchanged, in each iteration."""
        if not isinstance(loop, For | While) or self.uniformity.diverges(loop):
            return []
        uses, depth = Footprint.of(loop), len(site.position)
        inside = (roots for position, (_, roots) in self.placed.items() if roots and position[:depth] == site.position)
        return [
            root
            for root in itertools.chain.from_iterable(inside)
            if root.nbytes <= _MOST_HOISTED_BYTES
            and (uses.written | uses.declared).isdisjoint((root, None))
            and site.group.covers(ThreadGroup.of(self.held[root]))
        ]

    def _is_everywhere(self, root: Buffer, group: ThreadGroup) -> bool:
        layout = self.held.get(root)
        return layout is not None and layout.replicas == layout.thread_count and ThreadGroup.of(layout).covers(group)

    def _serves(self, root: Buffer, stmt: Stmt, group: ThreadGroup) -> bool:
        """Whether per-thread code can use its thread's own copy, leaving all copies equal."""
        if not self._is_everywhere(root, group):
            return False
        if root not in Footprint.of(stmt).written:
            return True
        writers = [each for each in visit.walk(stmt) if root in Footprint.of(each).written]
        return ThreadGroup.of(self.held[root]) == group and all(
            (isinstance(each, Store) or visit.bodies(each))
            and not self.uniformity.diverges(each)
            and not any(map(self.uniformity.varies, visit.operands(each)))
            for each in writers
        )

    def _copies(self, roots: list[Buffer], stmt: Stmt, group: ThreadGroup) -> dict[Buffer, Buffer]:
        copies = {}
        for root in dict.fromkeys(roots):
            if root in self.hoisted:
                copies[root] = self.hoisted[root]
                continue
            if root not in self.held or not group.covers(ThreadGroup.of(self.held[root])):
                self.evicted.append(root)
                continue
            copies[root] = temporary(build.whole(root), Scope.SHARED).buffer
            message = f"`{root.name}` goes through shared memory here: other threads hold the elements that this uses"
            self.notes.append(Note(InferLayouts.name, message, stmt.loc))
        return copies

    def _move(self, src: Buffer, dst: Buffer, fragment: Buffer) -> Copy:
        return Copy(build.whole(src), build.whole(dst), layout=self.held[fragment])

    def _staged(self, stmt: Stmt, roots: list[Buffer], group: ThreadGroup) -> Body:
        if not roots:
            return (stmt,)
        copies, written = self._copies(roots, stmt, group), Footprint.of(stmt).written
        if leaves_loop((stmt,)):
            self.evicted += [root for root in copies if root in written]
        fresh = {root: copy for root, copy in copies.items() if root not in self.hoisted}
        before = [self._move(root, copy, root) for root, copy in fresh.items() if not overwrites(stmt, root)]
        after = [self._move(copy, root, root) for root, copy in copies.items() if root in written]
        return (*map(Alloc, fresh.values()), *before, visit.substitute(stmt, copies), *after)


def _fragments(stmt: Stmt) -> list[Buffer]:
    regions = (effect.region for effect in visit.effects(stmt) if effect.region and effect.timing is not Timing.ENDS)
    return list(dict.fromkeys(region.buffer for region in regions if region.buffer.scope is Scope.FRAGMENT))
