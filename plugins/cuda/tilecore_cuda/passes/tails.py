"""The last trip of a loop over K, where both operands run past their tensors' ends and so hold zeros.

With K = 200 in tiles of 64, the fourth trip has 8 real columns. It is taken out of the loop, and multiplies only 16.
"""

from __future__ import annotations

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import Body, Copy, For, Gemm, Kernel, Launch, Note, Region, Stmt, Var, build, static, visit
from tilecore_cuda.passes.feeding import Plan, plan_feeds
from tilecore_cuda.passes.partitions import STEP_BITS
from tilecore_passes import prefetch
from tilecore_passes.options import NO_UNSWITCHING


@attrs.frozen
class TrimTails:
    """Split off the last trip of a loop of loads and products, if it has less to multiply than the others."""

    name = "trim-tails"
    phase = Phase.SCHEDULE
    after = ("fold-clears",)
    before = ("pair-blocks", "persist-blocks", "specialize-warps")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []

        def trimmed(launch: Launch) -> Launch:
            loops = [loop for loop in visit.find(launch.body, For) if _trimmed(loop)]
            result = attrs.evolve(launch, body=visit.rewrite(launch.body, _trimmed)) if loops else launch
            # Only a producer goes on loading ahead past the end of a loop.
            if not loops or not isinstance(plan_feeds(kernel, result, ctx), Plan):
                return launch
            notes.extend(
                Note(self.name, "the last trip multiplies only what lies within the tensors", x.loc) for x in loops
            )
            return result

        return kernel if ctx[NO_UNSWITCHING] else visit.map_launches(kernel, trimmed).noting(notes)


def _trimmed(loop: Stmt) -> Body | None:
    if not isinstance(loop, For) or not loop.stages or (last := (static(loop.extent) or 0) - 1) < 2:
        return None
    if not all(
        isinstance(stmt, Gemm) or (isinstance(stmt, Copy) and prefetch.loaded_buffer(stmt)) for stmt in loop.body
    ):
        return None
    at_end: dict[Var, object] = {loop.var: build.const(last, loop.var.dtype)}
    whole = visit.substitute(loop.body, at_end)
    tail = tuple(_shortened(stmt, whole[:at]) if isinstance(stmt, Gemm) else stmt for at, stmt in enumerate(whole))
    return None if tail == whole else (attrs.evolve(loop, extent=build.sub(loop.extent, 1)), *tail)


def _shortened(gemm: Gemm, before: Body) -> Gemm:
    axes, step = (int(not gemm.transpose_a), int(gemm.transpose_b)), STEP_BITS // gemm.a.buffer.dtype.bits
    real = max(_real_length(tile, axis, before) for tile, axis in zip((gemm.a, gemm.b), axes, strict=True))
    depth = build.const(max(-(-real // step), 1) * step)
    if depth.value >= gemm.mnk[2]:
        return gemm
    a, b = (
        attrs.evolve(tile, shape=tuple(depth if at == axis else n for at, n in enumerate(tile.shape)))
        for tile, axis in zip((gemm.a, gemm.b), axes, strict=True)
    )
    return attrs.evolve(gemm, a=a, b=b)


def _real_length(tile: Region, axis: int, before: Body) -> int:
    """How far along an axis a tile may hold anything but zeros."""
    copies = [stmt for stmt in before if isinstance(stmt, Copy) and stmt.dst.buffer.root is tile.buffer.root]
    if not copies or copies[-1].dst != tile or copies[-1].src.buffer.dtype != tile.buffer.dtype:
        return tile.dims[axis]
    source = copies[-1].src
    length, start = (static(each[source.axes[axis]]) for each in (source.buffer.shape, source.starts))
    return tile.dims[axis] if length is None or start is None else length - start
