"""What becomes of `Async` at the Machine level: `cp.async`, or work that is done at once."""

from __future__ import annotations

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import Async, Body, Commit, Kernel, Launch, Move, Scope, Stmt, Wait, visit
from tilecore_cuda import isa
from tilecore_cuda.chip import chip


@attrs.frozen
class LowerAsync:
    """Use `cp.async` for the vectors of an asynchronous load. Whatever has no such instruction is done at once."""

    name = "lower-async"
    phase = Phase.LOWER
    after = ("vectorize",)
    before = ("guard-bounds",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        has_cp_async, alignments = chip(ctx).number >= 80, dict(kernel.alignments)
        result = visit.map_launch_bodies(kernel, lambda launch: _lowered(launch, has_cp_async))
        for copy in (copy for launch in kernel.launches for copy in visit.find(launch.body, isa.CpAsync)):
            if (root := copy.src.buffer.root) in kernel.params:
                alignments[root] = max(alignments.get(root, 1), copy.nbytes)
        return attrs.evolve(result, alignments=kernel.alignments | alignments)


def _start(stmt: Stmt) -> Stmt | None:
    match stmt:
        case Move(dst, src, count, guard) if (src.buffer.scope, dst.buffer.scope) == (Scope.GLOBAL, Scope.SHARED):
            bits = count * dst.buffer.dtype.bits
            return isa.CpAsync(dst, src, bits // 8, guard) if bits in (32, 64, 128) else None
    return None


def _lowered(launch: Launch, has_cp_async: bool) -> Body:
    def unwrap(stmt: Stmt) -> visit.Replacement:
        match stmt:
            case Async(queue, body):
                return visit.rewrite(body, _start) if queue == "load" and has_cp_async else body
            case isa.CpAsync(dst, src, nbytes, guard) if not has_cp_async and dst.buffer.dtype == src.buffer.dtype:
                return Move(dst, src, nbytes * 8 // dst.buffer.dtype.bits, guard)
        return None

    body = visit.rewrite(launch.body, unwrap)
    kinds = {type(stmt) for stmt in visit.walk(body)}
    used = {"load": isa.CpAsync in kinds, "store": isa.TmaStore in kinds, "mma": isa.Wgmma in kinds}

    def tidy(stmt: Stmt) -> visit.Replacement:
        if isinstance(stmt, isa.WaitUntilStored) and not used["store"]:
            return ()
        if isinstance(stmt, Commit | Wait) and not used[stmt.queue] and not (launch.sources and has_cp_async):
            return ()
        return Wait(stmt.queue, stmt.pending) if isinstance(stmt, Wait) else None

    return visit.rewrite(body, tidy)
