"""Which shared buffers are swizzled, and how widely."""

from __future__ import annotations

import math
from collections.abc import Iterator

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Address,
    Async,
    Buffer,
    Copy,
    Expr,
    For,
    Gemm,
    If,
    Kernel,
    Launch,
    Let,
    Move,
    Parallel,
    Region,
    Scope,
    Swizzle,
    Threads,
    Var,
    While,
    build,
    visit,
)
from tilecore.ir.simplify import Facts
from tilecore_cuda import isa
from tilecore_cuda.passes.partitions import Partition
from tilecore_passes import tile_ops
from tilecore_passes.flattening import offset, swizzled
from tilecore_passes.layouts.loops import accesses
from tilecore_passes.per_thread import at_slot
from tilecore_passes.walking import WARP, Site, walk_at

_WIDEST, _NARROWEST = 128, 32


def row_axis(buffer: Buffer) -> int | None:
    """The axis that steps from one of a buffer's rows to the next."""
    return next((axis for axis in reversed(range(len(buffer.shape) - 1)) if buffer.dims[axis] > 1), None)


def _widest(buffer: Buffer) -> Swizzle | None:
    axis = row_axis(buffer)
    if (
        axis is None
        or buffer.strides
        or buffer.dims[axis] % 8
        or buffer.dims[-1] * buffer.dtype.bits % (8 * _NARROWEST)
    ):
        return None
    row_bytes = buffer.dims[-1] * buffer.dtype.bits // 8
    return Swizzle(buffer.dims[axis], row_bytes, math.gcd(row_bytes, _WIDEST))


def swizzle_of(tile: Region, launch: Launch) -> Swizzle | None:
    """A tile's swizzle, if its buffer has the same rows as the swizzle does."""
    swizzle, own = launch.swizzles.get(tile.buffer.root), _widest(tile.buffer)
    return swizzle if swizzle and own and attrs.evolve(own, width=swizzle.width) == swizzle else None


@attrs.frozen
class ChooseSwizzles:
    """Swizzle the operands of products, and any buffer that a warp would otherwise reach through fewer banks."""

    name = "choose-swizzles"
    phase = Phase.LAYOUT
    after = ("infer-layouts",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launches(kernel, lambda launch: _swizzled(kernel, launch))


def _swizzled(kernel: Kernel, launch: Launch) -> Launch:
    chosen: dict[Buffer, Swizzle] = {}
    exposed: set[Buffer] = set()
    site = Site.of(kernel, launch)
    for stmt, here in walk_at(launch.body, site):
        if not isinstance(stmt, Move | isa.CpAsync):
            operands = visit.subexpressions(visit.operands(stmt))
            exposed.update(expr.buffer.root for expr in operands if isinstance(expr, Address))
        for tile, width in _operands(stmt, launch, here.facts) if isinstance(stmt, Gemm) else ():
            if swizzle := chosen.get(tile.buffer.root) or _widest(tile.buffer):
                narrowed = math.gcd(swizzle.width, 0 if width % _NARROWEST else width)
                chosen[tile.buffer.root] = attrs.evolve(swizzle, width=narrowed)
    savings: dict[Buffer, int] = {}
    for buffer, position in _places(launch, site, {*chosen, *exposed}):
        swizzle = _widest(buffer.root)
        assert swizzle is not None
        turns = (_turns(x, buffer, launch.thread) for x in (position, swizzled(position, swizzle, buffer.dtype)))
        savings[buffer.root] = savings.get(buffer.root, 0) + next(turns) - next(turns)
    chosen |= {root: swizzle for root, saved in savings.items() if saved > 0 and (swizzle := _widest(root))}
    kept = {root: swizzle for root, swizzle in chosen.items() if root not in exposed}
    return attrs.evolve(launch, swizzles=launch.swizzles | kept) if kept else launch


def _operands(gemm: Gemm, launch: Launch, facts: Facts) -> Iterator[tuple[Region, int]]:
    """Each shared operand, with bytes that its swizzle's width must divide: MN-major shares begin on whole boxes."""
    way = Partition.of(launch.layouts.get(gemm.c.buffer))
    shares = (64, gemm.mnk[1] // way.columns) if way else (0, 0)
    for tile, across, share in zip((gemm.a, gemm.b), (gemm.transpose_a, not gemm.transpose_b), shares, strict=True):
        if tile.buffer.scope is Scope.SHARED:
            yield tile, math.gcd(share, facts.divisor(tile.starts[-1])) * tile.buffer.dtype.bytes if across else 0


def _places(launch: Launch, site: Site, settled: set[Buffer]) -> Iterator[tuple[Buffer, Expr]]:
    """For each access that a swizzle would move, the element that a thread reaches first."""
    values: dict[Var, Expr] = {}
    skipped: set[int] = set()
    for stmt, here in walk_at(launch.body, site):
        if id(stmt) in skipped or isinstance(stmt, If | For | While | Threads | Async):
            continue
        if isinstance(stmt, Let) and stmt.value.pure and stmt.var.dtype.is_integer and stmt.value.size < 64:
            values[stmt.var] = visit.substitute(stmt.value, values)
        skipped.update(map(id, visit.walk(stmt)))
        shared = [
            b for b in visit.buffers(stmt) if b.scope is Scope.SHARED and b.root not in settled and _widest(b.root)
        ]
        if not shared:
            continue
        loop = tile_ops.expand(stmt) if isinstance(stmt, Copy) else stmt
        first = at_slot(loop, launch.thread, build.ZERO) if isinstance(loop, Parallel) else {}
        start = {launch.thread: build.add(launch.thread, here.team.first)}
        for buffer, indices, _ in accesses(loop, here.facts):
            if buffer in shared and indices is not None:
                yield buffer, visit.substitute(visit.substitute(offset(buffer, indices), values | first), start)


def _turns(position: Expr, buffer: Buffer, thread: Var) -> int:
    """The most 128-byte lines that a warp needs from one bank, taking unknown values for zero."""
    import numpy as np

    from tilecore.ir import semantics

    position = visit.rewrite_exprs(position, lambda e: None if e.pure else build.const(0, e.dtype))
    given = {var: np.zeros(WARP, np.int64) for var in position.free} | {thread: np.arange(WARP)}
    words = np.unique(np.asarray(semantics.evaluate(position, given), np.int64) * buffer.dtype.bits // 32)
    return int(np.bincount(words % 32).max())
