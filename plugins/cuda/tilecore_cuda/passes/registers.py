"""How registers are divided between a producer and the threads that it feeds."""

from __future__ import annotations

import math

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import Buffer, Gemm, Kernel, Launch, Note, Produce, Scope, Threads, visit
from tilecore_cuda import isa
from tilecore_cuda.chip import REGISTERS, WARPGROUP, chip
from tilecore_cuda.passes.channels import SLOT_BYTES
from tilecore_cuda.passes.partitions import Partition
from tilecore_passes.lifetimes import lifetimes
from tilecore_passes.shared_memory import bytes_needed

#: What a thread needs besides its tiles, for addresses and values in flight.
_OVERHEAD = 40
_MOST, _PRODUCER_SHARES = 240, (72, 56, 40, 24)


def _words(launch: Launch, fragment: Buffer) -> int:
    """Until a fragment has a layout, it is taken to be spread evenly."""
    layout = launch.layouts.get(fragment)
    count = layout.register_count if layout else math.prod(fragment.dims) // launch.threads
    return -(-count * fragment.dtype.bits // 32)


def registers_needed(launch: Launch) -> int:
    """An estimate, from the fragments that hold values at the same time."""
    lives = lifetimes(launch, lambda root: root.scope is Scope.FRAGMENT)
    words = {root: _words(launch, root) for root in lives}
    live = (
        sum(words[root] for root, other in lives.items() if other.first <= own.first <= other.last)
        for own in lives.values()
    )
    return max(live, default=0) + _OVERHEAD


def _at_launch(consumers: int, blocks: int) -> int:
    """What each thread starts with. A multiprocessor's registers lie in four quarters, and a warp's in one."""
    warps = -(-blocks * (consumers + WARPGROUP) // WARPGROUP)
    return min(REGISTERS // WARPGROUP // warps // 8 * 8, 248)


def consumer_share(consumers: int, blocks: int, producer: int = _PRODUCER_SHARES[-1]) -> int:
    """The most registers that each consumer can have, if a multiprocessor is to hold this many blocks."""
    each = _at_launch(consumers, blocks)
    if consumers % WARPGROUP or each <= producer:
        return each
    return max(min((each + (each - producer) * WARPGROUP // consumers) // 8 * 8, _MOST), each)


def blocks_by_registers(launch: Launch, consumers: int) -> int:
    """ptxas also wants the accumulator of any one instruction to fit in what a thread starts with."""
    needed, gemms = registers_needed(launch), visit.find(launch.body, Gemm)
    ways = [(gemm.mnk[1], Partition.of(launch.layouts.get(gemm.c.buffer))) for gemm in gemms]
    at_once = max((min(n // way.columns, 256) // 2 for n, way in ways if way), default=0) + _OVERHEAD
    fits = (
        n for n in range(4, 1, -1) if consumer_share(consumers, n) >= needed and _at_launch(consumers, n) >= at_once
    )
    return next(fits, 1)


def blocks_at_once(launch: Launch, consumers: int, ctx: PassContext) -> int:
    """How many blocks of a launch with a producer should share a multiprocessor."""
    slots = sum(channel.stages for channel in {stmt.channel for stmt in visit.find(launch.body, Produce)})
    shared = bytes_needed(launch, ctx, chip(ctx).shared_bytes) + SLOT_BYTES * (slots + 1)
    room = min(chip(ctx).blocks_that_fit(launch.threads, shared), blocks_by_registers(launch, consumers))
    return launch.min_blocks or max(room, 1)


@attrs.frozen
class BalanceRegisters:
    """Fit as many blocks on a multiprocessor as their tiles allow, and pass the producer's registers to the rest."""

    name = "balance-registers"
    phase = Phase.SCHEDULE
    after = ("overlap-products",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []

        def balanced(launch: Launch) -> Launch:
            match launch.body:
                case (*before, Threads(producer=True) as producer, Threads() as rest) if ctx.target.arch == "sm_90a":
                    blocks = blocks_at_once(launch, rest.count, ctx)
                case _:
                    return launch
            needed, start = registers_needed(launch), _at_launch(rest.count, blocks)
            is_one_thread = len(producer.body) == 1 and isinstance(producer.body[0], Threads)
            wanted = [own for own in _PRODUCER_SHARES if own <= 40 or not is_one_thread]
            own = next((own for own in wanted if consumer_share(rest.count, blocks, own) >= needed + 16), wanted[-1])
            share = consumer_share(rest.count, blocks, own)
            if share > start:
                notes.append(
                    Note(self.name, f"the producer keeps {own} registers, and the rest get {share}", launch.loc)
                )
                producer = attrs.evolve(producer, body=(isa.SetMaxRegisters(own, increase=False), *producer.body))
                rest = attrs.evolve(rest, body=(isa.SetMaxRegisters(share, increase=True), *rest.body))
            return attrs.evolve(launch, body=(*before, producer, rest), min_blocks=blocks)

        return visit.map_launches(kernel, balanced).noting(notes)
