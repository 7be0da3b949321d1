"""Byte offsets for on-chip buffers, such that those with disjoint lifetimes overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tilecore.analysis import Lifetime, ThreadGroup, lifetimes
from tilecore.context import PassContext
from tilecore.ir import WARP, Atomic, Buffer, CallExtern, Launch, Layout, Scope, visit
from tilecore_passes.options import AGGRESSIVE_REUSE, NO_REUSE

__all__ = ["LINE_BYTES", "bytes_needed", "extent", "pack", "pitch", "place", "placement", "shuffled_lanes"]


#: Bulk copies need this alignment, so every buffer that is large enough to be worth one gets it.
LINE_BYTES = 128
#: The widest swizzle repeats after so many bytes. External code may lay out a tile with it.
_SWIZZLE_PERIOD = 1024


def pack(lives: Mapping[Buffer, Lifetime], alignment: Callable[[Buffer], int], reuse: bool = True) -> dict[Buffer, int]:
    """Byte offsets. Without `reuse`, each buffer follows the one before it."""
    if not reuse:
        return _first_fit(list(lives), alignment, lambda a, b: True, backfill=False)
    orders: Iterable[list[Buffer]] = (
        sorted(lives, key=lambda root: (-alignment(root), -root.nbytes)),
        sorted(lives, key=lambda root: (-alignment(root), lives[root].first - lives[root].last)),
    )
    fits = [_first_fit(order, alignment, lambda a, b: lives[a].meets(lives[b]), backfill=True) for order in orders]
    best = min(fits, key=extent)
    return {root: best[root] for root in lives}


def _first_fit(
    order: Sequence[Buffer], alignment: Callable[[Buffer], int], meet: Callable[[Buffer, Buffer], bool], backfill: bool
) -> dict[Buffer, int]:
    offsets: dict[Buffer, int] = {}
    for root in order:
        offset, step = 0, alignment(root)
        for start, end in sorted((at, at + other.nbytes) for other, at in offsets.items() if meet(root, other)):
            if backfill and offset + root.nbytes <= start:
                break
            offset = max(offset, -(-end // step) * step)
        offsets[root] = offset
    return offsets


def extent(offsets: Mapping[Buffer, int]) -> int:
    """The bytes that a packing needs."""
    return max((offset + root.nbytes for root, offset in offsets.items()), default=0)


def place(
    launch: Launch, ctx: PassContext, wanted: Callable[[Buffer], bool], alignment: Callable[[Buffer], int], limit: int
) -> dict[Buffer, int]:
    """Offsets as the user's options ask. Sharing within a loop costs barriers, so it waits until room is short."""
    offsets = pack(lifetimes(launch, wanted, ctx[AGGRESSIVE_REUSE]), alignment, not ctx[NO_REUSE])
    if extent(offsets) > limit and not ctx[NO_REUSE]:
        return pack(lifetimes(launch, wanted), alignment)
    return offsets


def placement(
    launch: Launch, ctx: PassContext, capacity: int, chosen: Callable[[Buffer], bool] = bool
) -> dict[Buffer, int]:
    """The offset of each chosen shared buffer, aligned for its swizzle and for bulk copies."""

    given = {buffer.root for buffer in visit.buffers(visit.find(launch.body, CallExtern))}

    def alignment(root: Buffer) -> int:
        if root in given and root.nbytes % _SWIZZLE_PERIOD == 0:
            return _SWIZZLE_PERIOD
        swizzle = launch.swizzles.get(root)
        return max(swizzle.alignment if swizzle else 16, LINE_BYTES if root.nbytes >= LINE_BYTES else 16)

    return place(launch, ctx, lambda root: root.scope is Scope.SHARED and chosen(root), alignment, capacity)


def bytes_needed(launch: Launch, ctx: PassContext, capacity: int, chosen: Callable[[Buffer], bool] = bool) -> int:
    """The shared memory that the chosen buffers take together, with the tables that reductions will add."""
    reduced = {update.buffer for update in visit.find(launch.body, Atomic) if update.buffer in launch.layouts}
    tables = sum(_table_bytes(root, launch.layouts[root]) for root in reduced)
    return extent(placement(launch, ctx, capacity - tables, chosen)) + tables


def shuffled_lanes(layout: Layout) -> list[int]:
    """For each digit of a layout's threads, how many holders of one element it tells apart within a warp."""
    whole, weight, lanes = ThreadGroup.of(layout).is_whole_warps, 1, []
    for count, stride in layout.threads:
        lanes.append(math.gcd(count, WARP // weight) if whole and not stride and WARP % weight == 0 else 1)
        weight *= count
    return lanes


def _table_bytes(root: Buffer, layout: Layout) -> int:
    """Holders in different warps combine their shares through a table. Narrow floats are summed as float32."""
    lanes = math.prod(shuffled_lanes(layout))
    entries = layout.register_count * math.prod(count for count, _ in layout.threads) // lanes
    return 0 if lanes == layout.replicas else -(-entries * max(root.dtype.bytes, 4) // LINE_BYTES) * LINE_BYTES


def pitch(root: Buffer) -> int:
    """The bytes from one version of a buffer to the next."""
    return -(-root.nbytes // LINE_BYTES) * LINE_BYTES
