"""The passes that infer layouts. Inference never rejects a program: what conflicts goes through shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Body,
    Buffer,
    Copy,
    Fill,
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
    static,
    visit,
)
from tilecore_passes import tile_ops
from tilecore_passes.layouts import operands, shapes
from tilecore_passes.layouts.loops import Loop
from tilecore_passes.lifetimes import overwrites
from tilecore_passes.roles import SMALL_FRAGMENT, rescoped
from tilecore_passes.uniformity import Uniformity, leaves_loop
from tilecore_passes.walking import Site, Team, Uses, is_collective, rewrite_at, rewrite_within, walk_at

Loops = dict[tuple[int, Team], Loop]


@attrs.frozen
class InferLayouts:
    """Give every fragment, parallel loop and copy a layout."""

    name = "infer-layouts"
    phase = Phase.LAYOUT

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        result = visit.map_launches(kernel, lambda launch: _inferred(kernel, launch, ctx, notes))
        return attrs.evolve(result, level=Level.SCHEDULED).noting(notes)


@attrs.frozen
class AssignThreads:
    """Say which thread runs each iteration of a parallel loop, wherever the program can tell."""

    name = "assign-threads"
    phase = Phase.LAYOUT

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: _assigned(kernel, launch))


def _assigned(kernel: Kernel, launch: Launch) -> Body:
    def can_tell(loop: Parallel) -> bool:
        return launch.thread in visit.free_vars(loop) or any(b.scope is Scope.LOCAL for b in visit.buffers(loop))

    if not any(map(can_tell, visit.find(launch.body, Parallel))):
        return launch.body
    from tilecore_passes.layouts.solver import Solution

    site = Site.of(kernel, launch)
    loops = _loops(launch, site)
    solution = Solution(list(loops.values()), launch.layouts)

    def rule(stmt: Stmt, site: Site) -> Stmt | None:
        loop = loops.get((id(stmt), site.team))
        if loop and loop.visible and isinstance(stmt, Parallel):
            return attrs.evolve(stmt, layout=solution.loops[loop])
        return None

    return rewrite_at(launch.body, site, rule)


def _loops(launch: Launch, site: Site) -> Loops:
    found: Loops = {}
    for stmt, here in walk_at(launch.body, site):
        if isinstance(stmt, Parallel | Copy | Fill):
            extents = stmt.extents if isinstance(stmt, Parallel) else stmt.dst.shape
            if all(static(extent) for extent in extents):
                found[id(stmt), here.team] = Loop.of(stmt, here, launch.thread)
    return found


def _inferred(kernel: Kernel, launch: Launch, ctx: PassContext, notes: list[Note]) -> Launch:
    from tilecore_passes.layouts.solver import Solution

    while True:
        attempt_notes: list[Note] = []
        ready = operands.meet_demands(launch, Site.of(kernel, launch), ctx, attempt_notes)
        ready = attrs.evolve(ready, body=tile_ops.without_fragment_views(ready.body))
        site = Site.of(kernel, ready)
        loops = _loops(ready, site)
        solution = Solution(list(loops.values()), _replicas(ready, site, loops.values()) | dict(ready.layouts))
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


def _scalar_uses(body: Body, team: Team) -> Iterator[tuple[Buffer, Team]]:
    for stmt in body:
        if not isinstance(stmt, Parallel | Copy | Fill):
            yield from ((load.buffer, team) for load in visit.loads(visit.operands(stmt)))
            yield from [(stmt.buffer, team)] if isinstance(stmt, Store) else []
            for inner in visit.bodies(stmt):
                yield from _scalar_uses(inner, team.inside(stmt))


def _replicas(launch: Launch, site: Site, loops: Iterable[Loop]) -> dict[Buffer, Layout]:
    """Small fragments that every thread reads at the same index are best held by every thread."""
    wanted = list(_scalar_uses(launch.body, site.team))
    teams: dict[Buffer, set[Team]] = {}
    reducers = set()
    for loop in loops:
        for access in loop.fragments:
            teams.setdefault(access.buffer, set()).add(loop.team)
            if access.mode is Mode.UPDATE and loop.depends(access):
                reducers.add(access.buffer)
            elif access.mode is Mode.READ and loop.size > 1 and not loop.depends(access):
                wanted.append((access.buffer, loop.team))
    for buffer, team in wanted:
        teams.setdefault(buffer, set()).add(team)
    return {
        buffer: shapes.replicated(buffer.dims, max(sorted(teams[buffer]), key=lambda team: team.size))
        for buffer, _ in wanted
        if buffer.scope is Scope.FRAGMENT and math.prod(buffer.dims) <= SMALL_FRAGMENT and buffer not in reducers
    }


@attrs.define
class _Repair:
    """Writes the chosen layouts into the statements, and routes each conflict through shared memory."""

    launch: Launch
    held: dict[Buffer, Layout]
    #: For each loop, its layout and the fragments that it cannot reach in registers.
    placed: dict[tuple[int, Team], tuple[Layout, list[Buffer]]]
    notes: list[Note]
    #: Fragments that even a copy cannot serve, which must live in shared memory.
    evicted: list[Buffer] = attrs.Factory(list)
    uniformity: Uniformity = attrs.Factory(lambda self: Uniformity.of(self.launch), takes_self=True)

    def rule(self, stmt: Stmt, site: Site) -> Body | None:
        if isinstance(stmt, Alloc):
            return (stmt,)
        if (id(stmt), site.team) in self.placed:
            layout, conflicts = self.placed[id(stmt), site.team]
            loop = tile_ops.expand(stmt) if isinstance(stmt, Fill) else stmt
            assert isinstance(loop, Parallel | Copy)
            missing = [root for root in _fragments(loop) if root not in self.held]
            return self._staged(attrs.evolve(loop, layout=layout), conflicts + missing, site.team)
        if not is_collective(stmt):
            return self._staged(stmt, [r for r in _fragments(stmt) if not self._serves(r, stmt, site.team)], site.team)
        # What is left of a tile operation, or of control flow around one, is the scalars that it reads first.
        reads = [load.buffer for load in visit.loads(visit.operands(stmt)) if load.buffer.scope is Scope.FRAGMENT]
        remote = [root for root in reads if not self._is_everywhere(root, site.team)]
        self.evicted += remote if isinstance(stmt, While) else []
        copies = self._copies(remote, stmt, site.team)

        def redirect(expr: object) -> Load | None:
            return Load(copies[expr.buffer], expr.indices) if isinstance(expr, Load) and expr.buffer in copies else None

        within = rewrite_within(stmt, site, self.rule)
        redirected = visit.map_operands(within, lambda operand: visit.rewrite_exprs(operand, redirect))
        return (*(self._move(root, copy, root) for root, copy in copies.items()), redirected)

    def _is_everywhere(self, root: Buffer, team: Team) -> bool:
        layout = self.held.get(root)
        return layout is not None and layout.replicas == layout.thread_count and shapes.team_of(layout).covers(team)

    def _serves(self, root: Buffer, stmt: Stmt, team: Team) -> bool:
        """Whether per-thread code can use its thread's own copy, leaving all copies equal."""
        if not self._is_everywhere(root, team):
            return False
        if root not in Uses.of(stmt).written:
            return True
        writers = [each for each in visit.walk(stmt) if root in Uses.of(each).written]
        return shapes.team_of(self.held[root]) == team and all(
            (isinstance(each, Store) or visit.bodies(each))
            and not self.uniformity.diverges(each)
            and not any(map(self.uniformity.varies, visit.operands(each)))
            for each in writers
        )

    def _copies(self, roots: list[Buffer], stmt: Stmt, team: Team) -> dict[Buffer, Buffer]:
        copies = {}
        for root in dict.fromkeys(roots):
            if root not in self.held or not team.covers(shapes.team_of(self.held[root])):
                self.evicted.append(root)
                continue
            copies[root] = operands.temporary(build.whole(root), Scope.SHARED).buffer
            message = f"`{root.name}` goes through shared memory here: other threads hold the elements that this uses"
            self.notes.append(Note(InferLayouts.name, message, stmt.loc))
        return copies

    def _move(self, src: Buffer, dst: Buffer, fragment: Buffer) -> Copy:
        return Copy(build.whole(src), build.whole(dst), layout=self.held[fragment])

    def _staged(self, stmt: Stmt, roots: list[Buffer], team: Team) -> Body:
        if not roots:
            return (stmt,)
        copies, written = self._copies(roots, stmt, team), Uses.of(stmt).written
        if leaves_loop((stmt,)):
            self.evicted += [root for root in copies if root in written]
        before = [self._move(root, copy, root) for root, copy in copies.items() if not overwrites(stmt, root)]
        after = [self._move(copy, root, root) for root, copy in copies.items() if root in written]
        return (*map(Alloc, copies.values()), *before, visit.substitute(stmt, copies), *after)


def _fragments(stmt: Stmt) -> list[Buffer]:
    regions = (effect.region for effect in visit.effects(stmt) if effect.region and effect.timing is not Timing.ENDS)
    return list(dict.fromkeys(region.buffer for region in regions if region.buffer.scope is Scope.FRAGMENT))
