"""From the Tile level to loops over lanes. The pass `cpu-fuse-loops` is in `fuse_loops.py`, and so on. In order:

prepare        no jumps, barriers or asynchrony; index arithmetic inlined
forward_locals arrays that only pass values on are dropped
few_rows       a GEMM gets a second form, for when few of its rows exist
lower_tiles    tile operations become parallel loops, and a GEMM becomes `Multiply`
lower_threads  per-thread code becomes parallel loops too, in a block of one thread
fuse_loops     neighbouring loops are fused, and dead stores to intermediate tiles are dropped
trim_tiles     GEMMs and their loops stop at the last row that is needed
transpose_runs threads that each run along a row read it in vectors
group_products sums of products of bytes take four terms at a time
guard          accesses to tensors get their bounds checks
prefetch       a block's busiest loop prefetches the rows that come next
vectorize      parallel loops become `Lanes`, and indices become offsets
"""

from tilecore.context import Pass
from tilecore_cpu.passes.few_rows import FewRows
from tilecore_cpu.passes.forward_locals import ForwardLocals
from tilecore_cpu.passes.fuse_loops import FuseLoops
from tilecore_cpu.passes.group_products import GroupProducts
from tilecore_cpu.passes.guard import Guard
from tilecore_cpu.passes.lower_threads import LowerThreads
from tilecore_cpu.passes.lower_tiles import LowerTiles
from tilecore_cpu.passes.prefetch import PrefetchRows
from tilecore_cpu.passes.prepare import Prepare
from tilecore_cpu.passes.transpose_runs import TransposeRuns
from tilecore_cpu.passes.trim_tiles import TrimTiles
from tilecore_cpu.passes.vectorize import Vectorize

PASSES: tuple[Pass, ...] = (
    Prepare(), ForwardLocals(), FewRows(), LowerTiles(), LowerThreads(), FuseLoops(), TrimTiles(),
    TransposeRuns(), GroupProducts(), Guard(), PrefetchRows(), Vectorize(),
)  # fmt: skip
