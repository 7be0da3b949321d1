"""How many registers a thread needs, and how they can be divided between a producer and its consumers."""

from __future__ import annotations

import math
from collections.abc import Set

from tilecore.analysis import Lifetime, lifetimes
from tilecore.context import PassContext
from tilecore.ir import Buffer, Gemm, Launch, Produce, Scope, build, static, visit
from tilecore_cuda.analysis.partitions import Partition
from tilecore_cuda.chip import REGISTERS, SLOT_BYTES, WARPGROUP, chip
from tilecore_cuda.options import MULTIPROCESSORS
from tilecore_passes.analysis.shared_memory import bytes_needed

#: What a thread needs besides its tiles, for addresses and values in flight.
_OVERHEAD = 40
_MOST = 240
#: The registers that a producer may be left with, most first.
PRODUCER_SHARES = (72, 56, 40, 24)
#: A multiprocessor with no more threads than this has the most registers for each.
_FEW_THREADS = 256


def _words(launch: Launch, fragment: Buffer) -> int:
    """Until a fragment has a layout, it is taken to be spread evenly."""
    layout = launch.layouts.get(fragment)
    count = layout.register_count if layout else math.prod(fragment.dims) // launch.threads
    return -(-count * fragment.dtype.bits // 32)


def registers_needed(launch: Launch, throughout: Set[Buffer | None] = frozenset()) -> int:
    """An estimate, from the fragments that are live at the same time. Some may be taken to be live `throughout`."""
    lives = lifetimes(launch, lambda root: root.scope is Scope.FRAGMENT)
    lives |= {root: Lifetime(0, 1 << 30) for root in lives if root in throughout}
    words = {root: _words(launch, root) for root in lives}
    live = (
        sum(words[root] for root, other in lives.items() if other.first <= own.first <= other.last)
        for own in lives.values()
    )
    return max(live, default=0) + _OVERHEAD


def registers_at_launch(consumers: int, blocks: int) -> int:
    """What each thread starts with. A multiprocessor's registers lie in four quarters, and a warp's in one."""
    warps = -(-blocks * (consumers + WARPGROUP) // WARPGROUP)
    return min(REGISTERS // WARPGROUP // warps // 8 * 8, 248)


def consumer_share(consumers: int, blocks: int, producer: int = PRODUCER_SHARES[-1]) -> int:
    """The most registers that each consumer can have, if a multiprocessor is to hold this many blocks."""
    each = registers_at_launch(consumers, blocks)
    if consumers % WARPGROUP or each <= producer:
        return each
    return max(min((each + (each - producer) * WARPGROUP // consumers) // 8 * 8, _MOST), each)


def blocks_by_registers(launch: Launch, consumers: int) -> int:
    """ptxas also wants the accumulator of any one instruction to fit in what a thread starts with."""
    needed, gemms = registers_needed(launch), visit.find(launch.body, Gemm)
    ways = [(gemm.mnk[1], Partition.of(launch.layouts.get(gemm.c.buffer))) for gemm in gemms]
    at_once = max((min(n // way.columns, 256) // 2 for n, way in ways if way), default=0) + _OVERHEAD
    fits = (
        n
        for n in range(4, 1, -1)
        if consumer_share(consumers, n) >= needed and registers_at_launch(consumers, n) >= at_once
    )
    return next(fits, 1)


def blocks_at_once(launch: Launch, consumers: int, ctx: PassContext) -> int:
    """How many blocks of a launch with a producer should share a multiprocessor."""
    slots = sum(channel.stages for channel in {stmt.channel for stmt in visit.find(launch.body, Produce)})
    shared = bytes_needed(launch, ctx, chip(ctx).shared_bytes) + SLOT_BYTES * (slots + 1)
    room = min(chip(ctx).blocks_that_fit(launch.threads, shared), blocks_by_registers(launch, consumers))
    return launch.min_blocks or max(room, 1)


def is_small_grid(launch: Launch, ctx: PassContext) -> bool:
    """Whether the grid leaves each multiprocessor so few threads that saving registers cannot add any.

    Only a thread's own loads can then hide each other's latency, and each takes registers while it is in flight.
    """
    blocks = blocks_for_each_multiprocessor(launch, ctx)
    return launch.resident is None and (blocks == 1 or blocks * launch.threads <= _FEW_THREADS)


def blocks_for_each_multiprocessor(launch: Launch, ctx: PassContext) -> int:
    """How many blocks of the program fall to the busiest multiprocessor. An unknown extent is taken to be large."""
    grid = visit.substitute(launch.grid, {launch.resident: build.const(1 << 30)})
    return -(-math.prod(static(extent) or 1 << 30 for extent in grid) // max(ctx[MULTIPROCESSORS], 1))
