"""`setmaxnreg`: the producer gives up the registers that it does not need, and the consumers take them."""

from __future__ import annotations

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import Kernel, Launch, Note, Threads, visit
from tilecore_cuda import isa
from tilecore_cuda.analysis.registers import (
    PRODUCER_SHARES,
    blocks_at_once,
    consumer_share,
    registers_at_launch,
    registers_needed,
)
from tilecore_cuda.chip import chip


@attrs.frozen
class BalanceRegisters:
    """Fit as many blocks on a multiprocessor as their tiles allow, and pass the producer's registers to the rest."""

    name = "balance-registers"
    phase = Phase.SCHEDULE

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []

        def balanced(launch: Launch) -> Launch:
            roles = {stmt.producer: stmt for stmt in launch.body if isinstance(stmt, Threads)}
            if len(roles) < 2 or chip(ctx).number < 90:
                return launch
            producer, rest = roles[True], roles[False]
            blocks = blocks_at_once(launch, rest.count, ctx)
            needed, start = registers_needed(launch), registers_at_launch(rest.count, blocks)
            is_one_thread = len(producer.body) == 1 and isinstance(producer.body[0], Threads)
            wanted = [own for own in PRODUCER_SHARES if own <= 40 or not is_one_thread]
            own = next((own for own in wanted if consumer_share(rest.count, blocks, own) >= needed + 16), wanted[-1])
            share = consumer_share(rest.count, blocks, own)
            if share > start:
                notes.append(
                    Note(self.name, f"the producer keeps {own} registers, and the rest get {share}", launch.loc)
                )
                producer = attrs.evolve(producer, body=(isa.SetMaxRegisters(own, increase=False), *producer.body))
                rest = attrs.evolve(rest, body=(isa.SetMaxRegisters(share, increase=True), *rest.body))
            body = (producer if stmt is roles[True] else rest if stmt is roles[False] else stmt for stmt in launch.body)
            return attrs.evolve(launch, body=tuple(body), min_blocks=blocks)

        return visit.map_launches(kernel, balanced).noting(notes)
