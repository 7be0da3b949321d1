"""Offsets for shared tiles. Those that workgroup memory has no room for spill to a storage buffer.

WGSL has no unions, so tiles on the same bytes become one array, of the one type that serves them all. That can cost a
tile its vectors, so tiles overlap only where they would not fit otherwise.
"""

from __future__ import annotations

import attrs

from tilecore.analysis import lifetimes
from tilecore.context import PassContext, Phase
from tilecore.ir import Alloc, Buffer, FrozenMap, Kernel, Launch, Note, Scope, Stmt, visit
from tilecore_passes.analysis.shared_memory import extent, pack
from tilecore_passes.options import NO_REUSE
from tilecore_passes.remarks import Declined
from tilecore_webgpu.nodes import VECTOR_BYTES, Spill, exchange_bytes
from tilecore_webgpu.options import WORKGROUP_BYTES


@attrs.frozen
class PlaceMemory:
    """Place each shared tile in workgroup memory or, if that is full, in a storage buffer."""

    name = "webgpu-place-memory"
    phase = Phase.MEMORY
    before = ("place-barriers",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        return visit.map_launches(kernel, lambda launch: _placed(launch, ctx, notes)).noting(notes)


def _placed(launch: Launch, ctx: PassContext, notes: list[Note]) -> Launch:
    capacity = ctx[WORKGROUP_BYTES] - exchange_bytes(launch, launch.body)
    lives = lifetimes(launch, lambda root: root.scope is Scope.SHARED)

    def packed(roots: list[Buffer]) -> dict[Buffer, int]:
        own = {root: life for root, life in lives.items() if root in roots}
        apart = pack(own, lambda _: VECTOR_BYTES, reuse=False)
        return apart if extent(apart) <= capacity or ctx[NO_REUSE] else pack(own, lambda _: VECTOR_BYTES)

    kept = list(lives)
    while kept and extent(offsets := packed(kept)) > capacity:
        kept.remove(max(kept, key=lambda root: root.nbytes))
    offsets = offsets if kept else {}
    spilled = {root: attrs.evolve(root, memory=Spill.STORAGE) for root in lives if root not in kept}
    offsets |= {spilled[root]: offset for root, offset in packed(list(spilled)).items()}
    why = Declined(f"a block has {ctx[WORKGROUP_BYTES]} bytes of workgroup memory", "use smaller tiles")
    notes += [why.note(PlaceMemory.name, f"`{x.name}` is kept in device memory, which is slow", x.loc) for x in spilled]

    def without_unused(stmt: Stmt) -> tuple[()] | None:
        return (
            () if isinstance(stmt, Alloc) and stmt.buffer.scope is Scope.SHARED and stmt.buffer not in lives else None
        )

    body = visit.rewrite(launch.body, without_unused)
    views = [view for view in visit.buffers(body) if view.base in spilled]
    moved = {view: attrs.evolve(view, base=spilled[view.root], memory=Spill.STORAGE) for view in views}
    return attrs.evolve(launch, body=visit.substitute(body, spilled | moved), placement=FrozenMap(offsets))
