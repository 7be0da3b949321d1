"""The passes that the plugin hands over. `plugin.py` lists them, with the shared ones, in the order that they run."""

from __future__ import annotations

from tilecore.context import Pass
from tilecore_cuda.chip import SLOT_BYTES, Chip
from tilecore_cuda.lower.convert_branches import ConvertBranches
from tilecore_cuda.lower.lower_async import LowerAsync
from tilecore_cuda.lower.lower_bulk_copies import LowerBulkCopies
from tilecore_cuda.lower.lower_channels import LowerChannels
from tilecore_cuda.lower.lower_products import LowerProducts
from tilecore_cuda.lower.lower_splits import LowerSplits
from tilecore_cuda.lower.pack_pairs import PackPairs
from tilecore_cuda.lower.place_fences import PlaceFences
from tilecore_cuda.lower.prefetch_rows import PrefetchRows
from tilecore_cuda.lower.unroll_loops import UnrollLoops
from tilecore_cuda.lower.use_matrix_moves import UseMatrixMoves
from tilecore_cuda.lower.vectorize import VectorizeUpdates
from tilecore_cuda.prepare.bypass_staging import BypassStaging
from tilecore_cuda.prepare.choose_swizzles import ChooseSwizzles
from tilecore_cuda.prepare.hoist_assertions import HoistAssertions
from tilecore_cuda.prepare.join_copies import JoinCopies
from tilecore_cuda.prepare.join_roles import JoinRoles
from tilecore_cuda.prepare.orient_products import OrientProducts
from tilecore_cuda.prepare.pad_products import PadProducts
from tilecore_cuda.prepare.regroup_tiles import RegroupTiles
from tilecore_cuda.prepare.settle_async import SettleAsync
from tilecore_cuda.prepare.stage_inputs import StageInputs
from tilecore_cuda.prepare.widen_blocks import WidenBlocks
from tilecore_cuda.schedule.balance_registers import BalanceRegisters
from tilecore_cuda.schedule.defer_stores import DeferStores
from tilecore_cuda.schedule.order_blocks import OrderBlocks
from tilecore_cuda.schedule.overlap_products import OverlapProducts
from tilecore_cuda.schedule.pair_blocks import PairBlocks
from tilecore_cuda.schedule.persist_blocks import PersistBlocks
from tilecore_cuda.schedule.plan_schedule import PlanSchedule
from tilecore_cuda.schedule.queue_tiles import QueueTiles
from tilecore_cuda.schedule.specialize_warps import SpecializeWarps
from tilecore_cuda.schedule.split_k import SplitK
from tilecore_cuda.schedule.stage_outputs import StageOutputs
from tilecore_cuda.schedule.trim_tails import TrimTails
from tilecore_passes.transforms.merge_shared_memory import MergeSharedMemory
from tilecore_passes.transforms.pipeline_loads import PipelineLoads


def passes_for(chip: Chip) -> tuple[Pass, ...]:
    return (
        *(HoistAssertions(), JoinCopies(), StageInputs(), OrientProducts(), RegroupTiles(), WidenBlocks()),
        *(PadProducts(), BypassStaging(), ChooseSwizzles(), SettleAsync(), JoinRoles()),
        *(PlanSchedule(), StageOutputs(), SplitK(), TrimTails(), PairBlocks(), PersistBlocks(), OrderBlocks()),
        *(SpecializeWarps(), PipelineLoads(chip.shared_bytes), OverlapProducts(), DeferStores(), QueueTiles()),
        *(LowerSplits(), BalanceRegisters(), MergeSharedMemory(chip.shared_bytes, SLOT_BYTES), PlaceFences()),
        *(PrefetchRows(), LowerChannels(), LowerBulkCopies(), LowerProducts(), UseMatrixMoves()),
        *(VectorizeUpdates(chip.number), UnrollLoops(), LowerAsync(), ConvertBranches(), PackPairs()),
    )
