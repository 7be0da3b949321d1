"""Which loops are written out. WGSL has no way to ask for unrolling, and registers need constant indices.

A CPU's driver takes seconds to compile a few hundred accesses to memory, so there a loop that has any stays a loop.
"""

from __future__ import annotations

import attrs

from tilecore.analysis import Footprint, leaves_loop
from tilecore.context import PassContext, Phase
from tilecore.ir import Body, For, Kernel, LoopKind, Shuffle, Stmt, static, visit
from tilecore_webgpu.nodes import is_in_registers
from tilecore_webgpu.options import SOFTWARE, has


@attrs.frozen
class UnrollLoops:
    """Mark as unrolled just the loops that the generator is to write out."""

    name = "webgpu-unroll-loops"
    phase = Phase.FINISH
    after = ("webgpu-converge",)

    #: A loop stays a loop if it would come to more statements than this.
    statements: int = 4096

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        def rule(loop: Stmt) -> Stmt | None:
            if not isinstance(loop, For) or loop.kind not in (LoopKind.UNROLLED, LoopKind.VECTORIZED):
                return None
            count = static(loop.extent) or 0
            is_costly = visit.find(loop, Shuffle) or not all(
                root and is_in_registers(root) for root in Footprint.of(loop).touched
            )
            if not 0 < count * _size(loop.body) <= self.statements or leaves_loop(loop.body):
                return attrs.evolve(loop, kind=LoopKind.SERIAL)
            stays = count > 1 and is_costly and has(ctx, SOFTWARE)
            return attrs.evolve(loop, kind=LoopKind.ROLLED if stays else LoopKind.UNROLLED)

        return visit.map_launch_bodies(kernel, lambda launch: visit.rewrite(launch.body, rule))


def _size(body: Body) -> int:
    """How many statements a body is printed as."""
    total = 0
    for stmt in body:
        copies = static(stmt.extent) if isinstance(stmt, For) and stmt.kind is LoopKind.UNROLLED else 1
        total += (copies or 1) * sum(map(_size, visit.bodies(stmt))) or 1
    return total
