"""Which block runs where, and when. A program's blocks have no order, so each choice here is free.

Blocks that run at the same time should share their loads through the L2 cache. They are numbered in *panels*: down a
few rows of the grid, then across. With panels of two rows, a grid of three rows and three columns runs in the order

    0 2 4
    1 3 5
    6 7 8
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Assume,
    Atomic,
    Copy,
    Expr,
    For,
    Kernel,
    Launch,
    Let,
    LoopKind,
    Note,
    Scope,
    Stmt,
    Var,
    Wait,
    While,
    build,
    int_of,
    static,
    visit,
)
from tilecore.ir.dtypes import INT32, INT64
from tilecore.ir.simplify import Facts
from tilecore_cuda import isa
from tilecore_cuda.chip import WARPGROUP, chip
from tilecore_cuda.options import NO_MULTICAST, NO_PERSISTENCE, NO_REORDERING
from tilecore_cuda.passes.channels import PairedCopy
from tilecore_cuda.passes.feeding import Plan, plan_feeds, returns_early
from tilecore_cuda.passes.foreign import sees_grid
from tilecore_cuda.passes.registers import blocks_by_registers
from tilecore_passes import prefetch
from tilecore_passes.prefetch import Replay
from tilecore_passes.shared_memory import LINE_BYTES, bytes_needed

#: The multiprocessors of an H100 SXM, and those that clusters of four can fill. Only speed depends on them.
_WAVE, _WAVE_IN_FOURS = 132, 120
#: Blocks of unequal length are sorted this many rows of the grid at a time, so that their loads stay in the cache.
_SORTED_ROWS = 16
_LONGEST_OUTER_AXIS = 65535


@attrs.frozen
class _Order:
    """Panels of `height` places along the axes `down`, which cross the axis `across`, backwards if `reverse`."""

    down: tuple[int, ...]
    across: int
    height: int
    reverse: bool = False


def _spelt_out(launch: Launch) -> dict[Var, Expr]:
    values: dict[Var, Expr] = {}
    for let in visit.find(launch.body, Let):
        if let.value.pure and let.var.dtype.is_integer and (value := visit.substitute(let.value, values)).size < 256:
            values[let.var] = value
    return values


def _looped_loads(launch: Launch) -> list[tuple[Stmt, int, frozenset[Var]]]:
    """Each load in a loop, with its bytes and the block indices that it depends on."""
    values = _spelt_out(launch)
    inside = {id(stmt): stmt for loop in visit.find(launch.body, For) for stmt in visit.walk(loop.body)}
    found = []
    for stmt in inside.values():
        if root := prefetch.loaded_buffer(stmt):
            operands = visit.substitute(tuple(x for each in visit.walk(stmt) for x in visit.operands(each)), values)
            found.append((stmt, root.nbytes, frozenset(launch.blocks) & {v for x in operands for v in x.free}))
    return found


def _slope(launch: Launch) -> tuple[int, list[int]] | None:
    """The one axis of the grid along which the pipelined loops vary, and their trips at five even steps along it."""
    values = _spelt_out(launch)
    extents = [visit.substitute(loop.extent, values) for loop in visit.find(launch.body, For) if loop.stages]
    extents = [extent for extent in extents if extent.free & {*launch.blocks}]
    axes = [axis for axis, block in enumerate(launch.blocks) if any(block in extent.free for extent in extents)]
    if len(axes) != 1 or not all(extent.pure for extent in extents):
        return None
    block, trips = launch.blocks[axes[0]], build.total(build.cast(extent, INT64) for extent in extents)
    sizes = {var: build.const(1 << 14, var.dtype) for var in trips.free | launch.grid[axes[0]].free}
    last = static(visit.substitute(build.sub(launch.grid[axes[0]], 1), sizes)) or 0
    places = (build.const(last * step // 4, block.dtype) for step in range(5))
    samples = [static(visit.substitute(trips, sizes | {block: place})) or 0 for place in places]
    return (axes[0], samples) if samples[0] != samples[-1] else None


def _longest_first(launch: Launch) -> _Order | None:
    if (slope := _slope(launch)) is None:
        return None
    axis, samples = slope
    others = tuple(other for other in range(len(launch.grid)) if other != axis)
    return _Order(others, axis, _SORTED_ROWS, reverse=samples[-1] > samples[0])


def _panels(launch: Launch) -> _Order | None:
    """Panels whose rows and columns load about as many bytes as each other; failing that, the program's hint."""
    if len(launch.grid) < 2:
        return None
    x, y = launch.blocks[:2]
    loads = _looped_loads(launch)
    by_column, by_row = (sum(size for _, size, on in loads if on & {x, y} == {own}) for own in (x, y))
    if by_column and by_row:
        return _Order((1,), 0, 1 << round(math.log2(_WAVE * by_column / by_row + 4) / 2))
    if launch.order is None:
        return None
    return _Order((1,), 0, launch.order.panel) if launch.order.along == "row" else _Order((0,), 1, launch.order.panel)


def _indices(number: Expr, extents: list[Expr], order: _Order | None) -> dict[int, Expr]:
    """The index along each axis of the block that starts as this number."""

    def spread(position: Expr, axes: list[int]) -> dict[int, Expr]:
        return dict(zip(axes[::-1], build.unflatten(position, [extents[a] for a in axes[::-1]]), strict=True))

    if order is None:
        return spread(number, list(range(len(extents))))
    rows, columns = build.product(extents[axis] for axis in order.down), extents[order.across]
    rest = [axis for axis in range(len(extents)) if axis not in (*order.down, order.across)]
    layer, number = build.unflatten(number, (1, build.mul(rows, columns))) if rest else (build.ZERO, number)
    height = build.minimum(order.height, rows)
    panel, within = build.unflatten(number, (1, build.mul(height, columns)))
    top = build.mul(panel, height)
    if static(rows) is None or static(build.floormod(rows, height)) != 0:
        height = build.maximum(build.minimum(height, build.sub(rows, top)), 1)
    column, row = build.unflatten(within, (1, height))
    column = build.sub(build.sub(columns, 1), column) if order.reverse else column
    return spread(layer, rest) | spread(build.add(top, row), list(order.down)) | {order.across: column}


def _bound(values: Mapping[Var, Expr], extents: tuple[Expr, ...]) -> tuple[Stmt, ...]:
    lets = [Let(var, build.cast(value, var.dtype)) for var, value in values.items()]
    ranges = (test for var, n in zip(values, extents, strict=True) for test in (build.le(0, var), build.lt(var, n)))
    return (*lets, Assume(build.all_of(ranges)))


def _numbered(launch: Launch, order: _Order | None, paired: int | None = None, size: int = 2) -> Launch:
    """The launch with one axis. Neighbours along the axis `paired` get consecutive numbers."""
    number = Var("block", INT32)
    extents = [build.cast(extent, INT32) for extent in launch.grid]
    if paired is None:
        indices = _indices(number, extents, order)
    else:
        extents[paired] = build.floordiv(extents[paired], size)
        order = order and attrs.evolve(
            order, height=max(order.height // size, 1) if paired in order.down else order.height
        )
        indices = _indices(build.floordiv(number, size), extents, order)
        indices[paired] = build.add(build.mul(indices[paired], size), build.floormod(number, size))
    count = build.product(build.cast(build.maximum(extent, 0), INT64) for extent in launch.grid)
    values = {block: indices[axis] for axis, block in enumerate(launch.blocks)}
    body = (*_bound(values, launch.grid), *launch.body)
    count = build.const(static(count) or 0) if static(count) is not None else count
    return attrs.evolve(
        launch, grid=(count,), blocks=(number,), body=body, order=None, cluster=() if paired is None else (size,)
    )


def _are_independent(launch: Launch, ctx: PassContext) -> bool:
    """Whether no block can be waiting for another, or can tell which number it started as."""
    for stmt in visit.walk(launch.body):
        polls = isinstance(stmt, While) and any(b.scope is Scope.GLOBAL for b in visit.buffers(stmt)) and not stmt.body
        orders = isinstance(stmt, Atomic) and stmt.buffer.scope is Scope.GLOBAL and stmt.order != "relaxed"
        if polls or orders or isinstance(stmt, isa.GridSync) or (isinstance(stmt, Atomic) and stmt.result):
            return False
    return not sees_grid(launch, ctx)


def _are_of_equal_length(launch: Launch, plan: Plan, but_for: int | None = None) -> bool:
    hidden = [block for axis, block in enumerate(launch.blocks) if axis != but_for]
    blind = Replay(launch.body, [launch.thread, *hidden], plan.replay.is_stable, with_locals=True)
    return all(blind.reaches(span.path) for span in plan.spans) and not returns_early(launch)


@attrs.frozen
class PairBlocks:
    """Let neighbouring blocks share a load by multicast, where its rows straddle cache lines and so cost L2 more."""

    name = "pair-blocks"
    phase = Phase.SCHEDULE
    before = ("order-blocks", "persist-blocks", "specialize-warps")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []

        def paired(launch: Launch) -> Launch:
            copies = (stmt for stmt, _, _ in _looped_loads(launch) if isinstance(stmt, Copy))
            roots = {copy.dst.buffer.root for copy in copies if _straddles(copy)}
            if launch.cluster or not roots or not _are_independent(launch, ctx):
                return launch
            plan, facts = plan_feeds(kernel, launch, ctx), Facts.of(kernel, launch)
            if not isinstance(plan, Plan) or not _are_of_equal_length(launch, plan):
                return launch
            bulk = [
                s.load for s in plan.spans if s.root in roots and s not in plan.by_threads and isinstance(s.load, Copy)
            ]
            shared: dict[int, list[Copy]] = {}
            for axis, block in enumerate(launch.blocks):
                blind = Replay(launch.body, [launch.thread, block], plan.replay.is_stable, with_locals=True)
                alike = [copy for copy in bulk if all(map(blind.knows, visit.operands(copy)))]
                shared.update({axis: alike} if alike and facts.divisor(launch.grid[axis]) % 2 == 0 else {})
            if not shared:
                return launch
            axis = max(shared, key=lambda axis: sum(copy.dst.buffer.nbytes for copy in shared[axis]))
            size = _cluster_size(launch, axis)
            notes.extend(
                Note(self.name, f"`{c.dst.buffer.name}` is multicast to {size} blocks", c.loc) for c in shared[axis]
            )

            def mark(stmt: Stmt) -> Stmt | None:
                return PairedCopy(**attrs.asdict(stmt, recurse=False)) if any(stmt is c for c in shared[axis]) else None

            order = None if ctx[NO_REORDERING] else _panels(launch)
            notes.extend([Note(self.name, f"blocks start in panels of {order.height}", launch.loc)] if order else [])
            return _numbered(attrs.evolve(launch, body=visit.rewrite(launch.body, mark)), order, axis, size)

        return kernel if ctx[NO_MULTICAST] else visit.map_launches(kernel, paired).noting(notes)


def _cluster_size(launch: Launch, axis: int) -> int:
    """Four, unless the multiprocessors that such clusters leave idle would cost the grid another wave."""
    count, extent = static(build.product(launch.grid)), static(launch.grid[axis])
    if count is None or extent is None or extent % 4:
        return 2
    return 4 if math.ceil(count / _WAVE_IN_FOURS) == math.ceil(count / _WAVE) else 2


def _straddles(copy: Copy) -> bool:
    tensor, axes = copy.src.buffer, copy.src.axes
    pitch = static(build.strides_of(tensor)[axes[-2]]) if len(axes) > 1 else None
    return pitch is not None and pitch * tensor.dtype.bytes % LINE_BYTES != 0


@attrs.frozen
class OrderBlocks:
    """Start the longest blocks first, or else in panels. A grid too tall for the device gets one axis."""

    name = "order-blocks"
    phase = Phase.SCHEDULE
    after = ("persist-blocks",)
    before = ("specialize-warps",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []

        def ordered(launch: Launch) -> Launch:
            if launch.cluster or launch.resident or sees_grid(launch, ctx):
                return launch
            if not ctx[NO_REORDERING] and _are_independent(launch, ctx):
                if order := _longest_first(launch):
                    notes.append(Note(self.name, "blocks differ in length, so the longest start first", launch.loc))
                elif order := _panels(launch):
                    notes.append(Note(self.name, f"blocks start in panels of {order.height}", launch.loc))
                if order:
                    return _numbered(launch, order)
            facts = Facts.of(kernel, launch)
            is_tall = any(facts.range(extent)[1] > _LONGEST_OUTER_AXIS for extent in launch.grid[1:])
            return _numbered(launch, None) if is_tall or len(launch.grid) > 3 else launch

        return visit.map_launches(kernel, ordered).noting(notes)


@attrs.frozen
class PersistBlocks:
    """Start only as many blocks as run at once, each to do many in turn, so that a producer never stops between.

    Blocks that grow evenly along an axis are *folded*: the longest goes with the shortest, and so on inwards. That
    halves the pieces of work, so it needs `least_folded` blocks.
    """

    name = "persist-blocks"
    phase = Phase.SCHEDULE

    least_folded: int = 1536

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []

        def persistent(launch: Launch) -> Launch:
            plan = plan_feeds(kernel, launch, ctx)
            if not isinstance(plan, Plan) or all(static(extent) == 1 for extent in launch.grid):
                return launch
            axis = None if ctx[NO_REORDERING] else self._folding_axis(launch)
            if reason := _why_not_persistent(launch, plan, axis, ctx):
                notes.append(Note(self.name, f"the grid is not persistent: {reason}", launch.loc))
                return launch
            if axis is not None:
                notes.append(
                    Note(self.name, "the grid is persistent, each long block going with a short one", launch.loc)
                )
                return _persistent(_folded(launch, axis), 2)
            order = None if ctx[NO_REORDERING] else _panels(launch)
            panels = f", in panels of {order.height}" if order else ""
            notes.append(Note(self.name, f"the grid is persistent{panels}", launch.loc))
            return _persistent(launch if len(launch.grid) == 1 else _numbered(launch, order), 1)

        return kernel if ctx[NO_PERSISTENCE] else visit.map_launches(kernel, persistent).noting(notes)

    def _folding_axis(self, launch: Launch) -> int | None:
        if (slope := _slope(launch)) is None or (static(build.product(launch.grid)) or 0) < self.least_folded:
            return None
        axis, samples = slope
        pairs = [a + b for a, b in zip(samples, samples[::-1], strict=True)]
        return axis if int_of(launch.grid[axis]) % 2 == 0 and max(pairs) - min(pairs) <= 2 + max(pairs) // 10 else None


def _why_not_persistent(launch: Launch, plan: Plan, folded: int | None, ctx: PassContext) -> str | None:
    if not _are_independent(launch, ctx) or (launch.cluster and not visit.find(launch.body, PairedCopy)):
        return "its blocks may depend on each other"
    if not _are_of_equal_length(launch, plan, folded):
        return "its blocks may differ in length"
    fed = {span.root for span in plan.spans}
    rest = bytes_needed(launch, ctx, 0, lambda root: root not in fed)
    threads, most = launch.threads + WARPGROUP, blocks_by_registers(launch, launch.threads)
    apart, overlaid = (
        min(chip(ctx).blocks_that_fit(threads, size), most) for size in (plan.nbytes + rest, max(plan.nbytes, rest))
    )
    return "the stages could not share their memory with the other buffers" if apart < max(overlaid, 1) else None


def _folded(launch: Launch, axis: int) -> Launch:
    """The launch with one axis, on which each odd block lies opposite the one before it."""
    old, last = launch.blocks[axis], int_of(launch.grid[axis]) - 1
    place = Var("place", old.dtype)
    half = build.floordiv(place, 2)
    value = build.select(build.eq(build.floormod(place, 2), 0), build.sub(last, half), half)
    blocks = tuple(place if block is old else block for block in launch.blocks)
    others = tuple(other for other in range(len(blocks)) if other != axis)
    return _numbered(attrs.evolve(launch, blocks=blocks, body=(Let(old, value), *launch.body)), _Order(others, axis, 1))


def _persistent(launch: Launch, together: int) -> Launch:
    """Each block takes `together` consecutive blocks of the old grid at a time."""
    (block,), count = launch.blocks, build.floordiv(launch.grid[0], together)
    resident, first, turn = Var("resident", INT32), Var("first", INT32), Var("turn", count.dtype)
    group = build.add(build.mul(build.floordiv(turn, together), resident), first)
    values = {block: build.add(build.mul(group, together), build.floormod(turn, together))}
    turns = build.mul(build.ceildiv(build.sub(count, first), resident), together)
    # The last stores are waited for once, when all turns are over.
    ending = launch.body[-1:] if launch.body[-1] == Wait("store", 0) else ()
    body = (*_bound(values, launch.grid), *launch.body[: len(launch.body) - len(ending)])
    loop = For(turn, turns, body, LoopKind.ROLLED, loc=launch.loc)
    grid = (build.minimum(count, resident),)
    return attrs.evolve(launch, grid=grid, blocks=(first,), resident=resident, body=(loop, *ending))
