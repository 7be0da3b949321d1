"""Choose layouts. What is pinned or demanded comes first, then what follows from it, then what coalesces best.

The choices may conflict. `Solution.conflicts` lists the accesses that cannot be made in registers, and `solve` then
starts again from the loops that make them. Given

    copy(X[0:4, 0:4096], x)
    for i in range(4):
        for j in parallel(4096): ... x[i, j] ...

the copy alone would give each row of `x` to a warp of its own. Starting from the loop gives each thread whole columns.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tilecore.analysis import ThreadGroup
from tilecore.ir import Buffer, Layout, Mode, Scope
from tilecore_passes.analysis.addresses import VECTOR_BITS
from tilecore_passes.layouts import ownership
from tilecore_passes.layouts.construction import coalesced, replicated
from tilecore_passes.layouts.parallel_loops import Element, ParallelLoop

__all__ = ["Solution", "solve"]


_MOST_ATTEMPTS = 4
_SHORT_LOOP = 8
#: So many neighbours, loaded one by each thread, fill whole sectors.
_LONG_ROW = 32
#: A narrower load into shared memory cannot be asynchronous.
_ASYNC_BITS = 32
#: To avoid conflicts, a thread's fragments may always grow to this many bytes.
_ROOMY_BYTES = 1280


def solve(loops: Sequence[ParallelLoop], fixed: Mapping[Buffer, Layout]) -> Solution:
    """The solution that sends the fewest elements through shared memory, of a few that take about as many registers."""
    best = Solution(loops, fixed)
    if any(loop.visible for loop in loops):
        return best  # every target must then choose the same threads
    room, tried = max(best.bytes_per_thread * 5 // 4, _ROOMY_BYTES), set[ParallelLoop]()
    while len(tried) < _MOST_ATTEMPTS:
        avoidable = (loop for loop in loops if any(access.buffer not in fixed for access in best.conflicts(loop)))
        if (seed := max((loop for loop in avoidable if loop not in tried), key=best.traffic, default=None)) is None:
            break
        tried.add(seed)
        other = Solution(loops, fixed, (*best.seeds, seed))
        if other.total_traffic < best.total_traffic and other.bytes_per_thread <= room:
            best = other
    return best


class Solution:
    """The `seeds` are the loops that choose their layouts first."""

    def __init__(
        self, loops: Sequence[ParallelLoop], fixed: Mapping[Buffer, Layout], seeds: Sequence[ParallelLoop] = ()
    ) -> None:
        self.seeds = seeds
        self.fragments: dict[Buffer, Layout] = dict(fixed)
        self.loops: dict[ParallelLoop, Layout] = {}
        self._all = loops
        # A reducer takes its layout from a loop that updates it, where no update need leave its thread.
        self._reducers = {a.buffer for loop in loops for a in loop.fragments if a.mode is Mode.UPDATE and a.indices}
        self._derived: dict[tuple[ParallelLoop, Element], Layout | None] = {}
        self._allowed: dict[tuple[ParallelLoop, Layout, Element], bool] = {}
        for loop in loops:
            if (pinned := loop.parallel.layout) and pinned.shape == loop.shape and self._suits(loop, pinned):
                self._assign(loop, pinned)
        for loop in seeds:
            if loop not in self.loops:
                self._assign(loop, self._following(loop) or self._free(loop))
        waiting = sorted((loop for loop in loops if loop not in self.loops), key=self._urgency)
        while waiting:
            choices = ((loop, layout) for loop in waiting if (layout := self._following(loop)))
            loop, layout = next(choices, None) or (waiting[0], self._free(waiting[0]))
            waiting.remove(loop)
            self._assign(loop, layout)

    def conflicts(self, loop: ParallelLoop, layout: Layout | None = None) -> list[Element]:
        """The accesses to fragments of known layout that the loop's threads do not hold."""
        layout = layout or self.loops[loop]
        known = [access for access in loop.fragments if access.buffer in self.fragments]
        for access in known:
            if (loop, layout, access) not in self._allowed:
                held = self.fragments[access.buffer]
                self._allowed[loop, layout, access] = ownership.allows(loop, layout, access, held)
        return [access for access in known if not self._allowed[loop, layout, access]]

    def traffic(self, loop: ParallelLoop, layout: Layout | None = None) -> int:
        """How many elements a loop's conflicts send through shared memory."""
        return sum(math.prod(a.buffer.dims) * (1 if a.mode is Mode.READ else 2) for a in self.conflicts(loop, layout))

    @property
    def total_traffic(self) -> int:
        """Each use of a fragment that cannot stay in registers counts too."""
        uses = (a.buffer for loop in self._all for a in loop.fragments if self._leaves_registers(loop, a))
        return sum(map(self.traffic, self._all)) + sum(math.prod(buffer.dims) for buffer in uses)

    def _leaves_registers(self, loop: ParallelLoop, access: Element) -> bool:
        """Whether a fragment has no layout, or each thread holds all of it and picks other elements than the next."""
        if (held := self.fragments.get(access.buffer)) is None:
            return True
        return held.replicas == held.thread_count and self.loops[loop].register_count < loop.reach(access)

    @property
    def bytes_per_thread(self) -> int:
        return sum(layout.register_count * root.dtype.bytes for root, layout in self.fragments.items())

    def _urgency(self, loop: ParallelLoop) -> tuple[int, ...]:
        """Loops with fragments go first: those of the narrowest role, and among them the largest."""
        return not loop.fragments, loop.group.size, -loop.size, -len(loop.memory)

    def _suits(self, loop: ParallelLoop, layout: Layout) -> bool:
        return loop.group.covers(ThreadGroup.of(layout)) and not (loop.unrepeatable and layout.replicas > 1)

    def _assign(self, loop: ParallelLoop, layout: Layout) -> None:
        self.loops[loop] = layout
        for access in loop.fragments:
            if access.buffer in self.fragments or (access.buffer in self._reducers and access.mode is not Mode.UPDATE):
                continue
            held = ownership.fragment_layout(loop, layout, access)
            if held and ownership.allows(loop, layout, access, held):
                self.fragments[access.buffer] = held

    def _cheapest(self, loop: ParallelLoop, layouts: Iterable[Layout]) -> Layout | None:
        """The first of the layouts that send the fewest elements through shared memory."""
        suitable = (layout for layout in dict.fromkeys(layouts) if self._suits(loop, layout))
        return min(suitable, key=functools.partial(self.traffic, loop), default=None)

    def _following(self, loop: ParallelLoop) -> Layout | None:
        known = [access for access in loop.fragments if access.buffer in self.fragments]
        candidates = []
        for access in sorted(known, key=lambda a: (a.mode is not Mode.WRITE, self.fragments[a.buffer].replicas)):
            held = self.fragments[access.buffer]
            # Reading what every thread holds says nothing about where the loop should run.
            if access.mode is Mode.WRITE or held.replicas < held.thread_count:
                if (loop, access) not in self._derived:
                    self._derived[loop, access] = ownership.loop_layout(loop, access, held)
                candidates.append(self._derived[loop, access])
        if not loop.visible and self._picks_from_replicas(loop):
            candidates.append(replicated(loop.shape, loop.group))
        return self._cheapest(loop, filter(None, candidates))

    def _free(self, loop: ParallelLoop) -> Layout:
        """Loops that may pass values to each other in registers get the same layout if they have the same shape."""
        peers = [loop]
        if loop.fragments or loop.visible:
            alike = (other for other in self._all if (other.size, other.group) == (loop.size, loop.group))
            peers = [other for other in alike if other.fragments or other.visible]
        fresh = _coalesced(loop, peers)
        taken = [self.loops[peer] for peer in peers if peer in self.loops and peer.shape == loop.shape]
        whole = [layout for layout in taken if layout.replicas == 1 and ThreadGroup.of(layout) == loop.group]
        alone = Layout(loop.shape, (), replicated(loop.shape, loop.group).registers, first=loop.group.first)
        return self._cheapest(loop, [*whole[:1], fresh] if loop.visible else [fresh, *whole]) or alone

    def _picks_from_replicas(self, loop: ParallelLoop) -> bool:
        """Whether sharing out a short loop would index each thread's registers by its number, and so spill them."""
        held = (self.fragments.get(a.buffer) for a in loop.fragments if a.mode is Mode.READ and loop.depends(a))
        return loop.size <= _SHORT_LOOP and any(each and each.replicas == each.thread_count for each in held)


class _Move(NamedTuple):
    """An access to memory, which is contiguous along `axis` of the loop that is being laid out."""

    loop: ParallelLoop
    access: Element
    axis: int


def _moves(loop: ParallelLoop, peers: Sequence[ParallelLoop]) -> Iterator[_Move]:
    for peer in peers:
        if peer.memory and (axes := peer.axes_in(loop)):
            for access in peer.memory:
                if (axis := peer.inner_axis(access)) is not None and loop.shape[axes[axis]] > 1:
                    yield _Move(peer, access, axes[axis])


def _coalesced(loop: ParallelLoop, peers: Sequence[ParallelLoop]) -> Layout:
    """The layout that suits the accesses to memory of a loop and its peers, the largest first."""
    moves = list(_moves(loop, peers))
    weights = {axis: 0 for axis in reversed(range(len(loop.shape))) if loop.shape[axis] > 1}
    for peer, access, axis in moves:
        buffer = access.buffer
        weights[axis] += peer.reach(access) * buffer.dtype.bits * (4 if buffer.scope is Scope.GLOBAL else 1)
    inner = max(weights, key=weights.__getitem__, default=0)
    bits = [move.access.buffer.dtype.bits for move in moves if move.axis == inner] or [32]
    width = min(VECTOR_BITS // min(bits), 2 * VECTOR_BITS // max(bits), 16)
    tiles = [m for m in moves if m.access.buffer.scope is Scope.GLOBAL and m.loop.reach(m.access) == loop.size]
    # Where no tensor's rows allow vectors, neighbouring threads should take neighbouring elements.
    width = max((peer.row_divisor(access, width) for peer, access, axis in tiles if axis == inner), default=width)
    hint = next((peer.parallel.width for peer in peers if peer.parallel.width), None)
    beside = next((move.axis for move in tiles if move.axis != inner), None)
    narrow = _favours_few_threads(loop, peers, inner)
    uses = {(access.buffer.scope, access.mode) for access in (*loop.memory, *loop.fragments)}
    is_load = not loop.visible and uses == {(Scope.GLOBAL, Mode.READ), (Scope.SHARED, Mode.WRITE)}
    turned = next((m for m in moves if m.axis != inner and m.access.mode is Mode.WRITE and m.loop is loop), None)
    if is_load and turned and not hint and loop.shape[inner] >= _LONG_ROW:
        # Stored element by element, the rows of a transposed tile would all fall on a few banks.
        lanes = min(VECTOR_BITS // turned.access.buffer.dtype.bits, 16)
        return coalesced(loop.shape, loop.group, turned.axis, lanes, beside=inner)
    least = _ASYNC_BITS // min(bits) if is_load else 1
    layout = coalesced(loop.shape, loop.group, inner, hint & -hint if hint else width, beside, narrow, least)
    is_wasteful = 4 * math.prod(layout.padded) > 5 * loop.size and width * min(bits) >= VECTOR_BITS
    if is_wasteful and not hint and not any(peer.visible for peer in peers):
        halved = coalesced(loop.shape, loop.group, inner, width // 2, beside, narrow, least)
        return halved if halved.padded == loop.shape else layout
    return layout


def _favours_few_threads(loop: ParallelLoop, peers: Sequence[ParallelLoop], inner: int) -> bool:
    """Whether some loop reduces along an axis, and none reduces or broadcasts across it, which would cost registers."""
    reduces = False
    for peer in peers:
        axes = peer.axes_in(loop) or ()
        along = {var for var, axis in zip(peer.parallel.vars, axes, strict=False) if axis == inner}
        for access in (*peer.fragments, *peer.memory) if along else ():
            if along.isdisjoint(peer.depends(access)):
                reduces |= access.mode is Mode.UPDATE
            elif peer.reach(access) < peer.size:
                return False
    return reduces
