"""The passes that the plugin hands over."""

from __future__ import annotations

from tilecore.context import Pass
from tilecore_cuda.chip import Chip
from tilecore_cuda.passes import (
    blocks,
    bulk,
    channels,
    fences,
    late_stores,
    matrix_moves,
    overlap,
    products,
    queues,
    registers,
    specializing,
    staging,
    swizzles,
    tails,
    vectors,
    widening,
)
from tilecore_passes.pipelining import PipelineLoads
from tilecore_passes.shared_memory import MergeSharedMemory


def passes_for(chip: Chip) -> tuple[Pass, ...]:
    return (
        widening.WidenBlocks(),
        swizzles.ChooseSwizzles(),
        queues.SettleAsync(),
        staging.StageOutputs(),
        tails.TrimTails(),
        blocks.PairBlocks(),
        blocks.OrderBlocks(),
        blocks.PersistBlocks(),
        specializing.SpecializeWarps(),
        PipelineLoads(chip.shared_bytes),
        overlap.OverlapProducts(),
        late_stores.DeferStores(),
        registers.BalanceRegisters(),
        MergeSharedMemory(chip.shared_bytes),
        fences.PlaceFences(),
        channels.LowerChannels(),
        bulk.LowerBulkCopies(),
        products.LowerProducts(),
        matrix_moves.UseMatrixMoves(),
        vectors.VectorizeUpdates(chip.number),
        queues.LowerAsync(),
        vectors.PackPairs(),
    )
