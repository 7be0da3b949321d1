"""The backend's own passes, each in the file of its name. `plugin.py` lists them among the shared ones, in order."""

from tilecore.context import Pass
from tilecore_passes.transforms.vectorize import Vectorize
from tilecore_webgpu.passes.arrange_operands import ArrangeOperands
from tilecore_webgpu.passes.bypass_staging import BypassStaging
from tilecore_webgpu.passes.converge import Converge
from tilecore_webgpu.passes.lower_gemm import LowerGemm
from tilecore_webgpu.passes.narrow_indices import NarrowIndices
from tilecore_webgpu.passes.order_storage import OrderStorage
from tilecore_webgpu.passes.place_memory import PlaceMemory
from tilecore_webgpu.passes.prefetch import Prefetch
from tilecore_webgpu.passes.prepare import Prepare
from tilecore_webgpu.passes.resolve_pointers import ResolvePointers
from tilecore_webgpu.passes.split_tiles import SplitTiles
from tilecore_webgpu.passes.unroll_loops import UnrollLoops

PASSES: tuple[Pass, ...] = (
    Prepare(), BypassStaging(), SplitTiles(), Prefetch(), ArrangeOperands(), PlaceMemory(), LowerGemm(), Vectorize(),
    ResolvePointers(), Converge(), OrderStorage(), UnrollLoops(), NarrowIndices(),
)  # fmt: skip
