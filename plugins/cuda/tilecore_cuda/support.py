"""Whether a GPU can run a lowered launch. The generator asks, for the simulator too."""

from __future__ import annotations

import math

from tilecore.context import PassContext
from tilecore.errors import TileError, UnsupportedError
from tilecore.ir import Address, Commit, Launch, Move, Scope, Stmt, Wait, visit
from tilecore_cuda import isa
from tilecore_cuda.chip import LARGEST_CLUSTER, chip

_SINCE_HOPPER = (
    isa.BarrierExpect,
    isa.ClusterBarrier,
    isa.TmaLoad,
    isa.TmaStore,
    isa.WaitUntilStored,
    isa.Wgmma,
    isa.StoreToPeer,
)


def _least_arch(stmt: Stmt) -> int:
    match stmt:
        case isa.Mma(_, a) if a.buffer.dtype.is_float and a.buffer.dtype != "float16":
            return 89 if a.buffer.dtype.bits == 8 else 80
        case Commit("store" | "mma") | Wait("store" | "mma") | isa.Fence("wgmma") | isa.MatrixMove(store=True):
            return 90
        case isa.BarrierArrive(_, expect, peer) if expect is not None or peer is not None:
            return 90
    if isinstance(stmt, _SINCE_HOPPER):
        return 90
    return 80 if isinstance(stmt, isa.CpAsync | isa.BarrierOp | Commit | Wait) else 0


def _wide_accesses(stmt: Stmt) -> list[tuple[Address, int]]:
    """The addresses of an instruction that need more than their element's alignment, with what they need."""
    match stmt:
        case Move(dst, src, count):
            return [(place, max(count * place.buffer.dtype.bits // 8, 1)) for place in (dst, src)]
        case isa.CpAsync(dst=place, nbytes=size):
            return [(place, size)]
        case isa.MatrixMove(row=place):
            return [(place, 16)]
        case isa.TmaLoad(dst=place) | isa.TmaStore(src=place):
            return [(place, 128)]
    return []


def require_support(launch: Launch, ctx: PassContext) -> None:
    """Refuse a launch that needs a later generation than the target, a cluster that none has, or other offsets."""
    number, blocks = chip(ctx).number, math.prod(launch.cluster)
    if blocks > LARGEST_CLUSTER:
        raise UnsupportedError(f"a cluster has at most {LARGEST_CLUSTER} blocks, and this one has {blocks}", launch.loc)
    if blocks > 1 and number < 90:
        raise UnsupportedError(f"a cluster needs sm_90 or later, and the target is {ctx.target}", launch.loc)
    for buffer in visit.buffers(launch.body):
        if buffer.scope is Scope.SHARED and buffer.root not in launch.placement:
            message = f"no pass has placed `{buffer.root.name}` in shared memory, as merge-shared-memory does"
            raise TileError(message, buffer.root.loc or launch.loc)
    for stmt in visit.walk(launch.body):
        for place, size in _wide_accesses(stmt):
            if (offset := launch.placement.get(root := place.buffer.root, 0)) % size:
                message = f"`{root.name}` was placed at byte {offset}, and this access needs a multiple of {size}"
                raise TileError(message, stmt.loc or launch.loc)
        if number < (least := _least_arch(stmt)):
            message = f"{type(stmt).__name__} needs sm_{least} or later, and the target is {ctx.target}"
            raise UnsupportedError(message, stmt.loc or launch.loc)
