"""Accumulators go out to tensors through the copy engine, a piece at a time.

Each warp writes 16 rows of up to 128 bytes to a small buffer of its own, and starts a bulk store of it while it fills
another. No warp waits for any other, and the block goes on without waiting for the stores to land.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Address,
    Alloc,
    Atomic,
    Body,
    Buffer,
    Commit,
    Copy,
    Effect,
    Expr,
    For,
    If,
    Kernel,
    Launch,
    Mode,
    Note,
    Parallel,
    Region,
    Scope,
    Stmt,
    Store,
    Swizzle,
    SyncWarp,
    Threads,
    TileOp,
    Timing,
    Var,
    Wait,
    While,
    build,
    visit,
)
from tilecore.ir.linear import Linear
from tilecore_cuda import isa
from tilecore_cuda.chip import chip, uses_bulk_copies
from tilecore_cuda.options import NO_STAGING
from tilecore_cuda.passes.boxes import Boxes, can_combine, why_not_bulk
from tilecore_cuda.passes.feeding import Plan, plan_feeds, returns_early
from tilecore_cuda.passes.partitions import Partition
from tilecore_cuda.passes.products import unrolled
from tilecore_passes import tile_ops
from tilecore_passes.guards import as_index
from tilecore_passes.lifetimes import overwrites
from tilecore_passes.shared_memory import bytes_needed
from tilecore_passes.uniformity import Uniformity
from tilecore_passes.walking import WARP, Site, Uses, orders_roles

_ROWS, _WIDEST, _NARROWEST, _DEPTH = 16, 128, 32, 2


@attrs.frozen
class StagedStore(TileOp):
    """A loop in an accumulator's layout that sets or adds to each element of `dst`, by way of `staging`.

    That buffer's axes are the turn, the warp, the row and the column. If `alternates`, its turns go on in order from
    those of the store before. Nothing else in the launch uses the tensor, so the loop's one statement is an atomic
    update, which needs no order. Only the `pieces` in a range are stored.
    """

    body: Body
    dst: Region
    staging: Buffer
    alternates: bool
    pieces: tuple[Expr, Expr] | None = None

    @property
    def loop(self) -> Parallel:
        (loop,) = self.body
        assert isinstance(loop, Parallel)
        return loop

    @property
    def write(self) -> Atomic:
        (write,) = self.loop.body
        assert isinstance(write, Atomic)
        return write

    @property
    def piece_count(self) -> int:
        return math.prod(self.dst.dims) // math.prod(self.staging.dims[1:])

    def effects(self) -> tuple[Effect, ...]:
        return (Effect(Mode.UPDATE, build.whole(self.staging), Timing.BEGINS),)


@attrs.frozen
class StageOutputs:
    """Store accumulators with the copy engine, in the place of any shared tile that the program staged them in."""

    name = "stage-outputs"
    phase = Phase.SCHEDULE
    after = ("split-masks",)
    before = ("pair-blocks", "order-blocks", "persist-blocks")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        if ctx[NO_STAGING] or not uses_bulk_copies(ctx):
            return kernel
        notes: list[Note] = []
        return visit.map_launches(kernel, lambda launch: self._staged(kernel, launch, ctx, notes)).noting(notes)

    def _staged(self, kernel: Kernel, launch: Launch, ctx: PassContext, notes: list[Note]) -> Launch:
        if not any(map(Partition.of, launch.layouts.values())) or returns_early(launch):
            return launch
        if any(isinstance(stmt, Threads) or orders_roles(stmt) for stmt in visit.walk(launch.body)):
            return launch
        stager = _Stager(kernel, launch)
        body = tuple(stager.staged(launch.body, Site.of(kernel, launch), repeated=False))
        stores = visit.find(body, StagedStore)
        if not stores:
            return launch
        if any(store.piece_count % _DEPTH for store in stores):
            body = visit.rewrite(
                body, lambda s: attrs.evolve(s, alternates=False) if isinstance(s, StagedStore) else None
            )
        swizzles = {b: Swizzle(_ROWS, width, width) for (_, width, _), b in stager.buffers.items()}
        body = (*map(Alloc, swizzles), *body, Wait("store", 0, loc=stores[-1].loc))
        result = attrs.evolve(launch, body=body, swizzles=launch.swizzles | swizzles)
        if not self._has_room(kernel, launch, result, stager.in_loops, ctx):
            notes.append(
                Note(self.name, "results are stored as written: shared memory has no room to stage them", stores[0].loc)
            )
            return launch
        notes += [Note(self.name, f"`{s.dst.buffer.name}` is stored by TMA, in pieces", s.loc) for s in stores]
        return result

    @staticmethod
    def _has_room(kernel: Kernel, old: Launch, new: Launch, in_loops: bool, ctx: PassContext) -> bool:
        """Staging within a loop competes with that loop's stages. After it, the two share their bytes."""
        capacity = chip(ctx).shared_bytes
        before, after = (bytes_needed(launch, ctx, capacity) for launch in (old, new))
        plan = plan_feeds(kernel, old, ctx) if in_loops and after > before else None
        versions = plan.nbytes - sum(feed.slot_bytes for feed in plan.feeds) if isinstance(plan, Plan) else 0
        return after <= before or after + versions <= capacity


class _Stager:
    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.kernel, self.uniformity = kernel, Uniformity.of(launch)
        self.buffers: dict[tuple[str, int, int], Buffer] = {}
        self.effects = [effect for stmt in visit.walk(launch.body) for effect in visit.own_effects(stmt)]
        self.in_loops = False

    def uses(self, root: Buffer, *modes: Mode) -> int:
        return sum(e.mode in modes and (e.region is None or e.region.buffer.root is root) for e in self.effects)

    def staged(self, body: Body, site: Site, repeated: bool) -> Iterator[Stmt]:
        skipped = False
        for stmt, following in zip(body, (*body[1:], None), strict=True):
            if skipped:
                skipped = False
            elif isinstance(stmt, Copy | Parallel):
                loop = tile_ops.expand(stmt) if isinstance(stmt, Copy) else stmt
                through = self.forwarded(loop, following)
                store = self.store(through or loop, site, repeated)
                skipped = bool(store and through)
                yield from visit.as_body(store, following if skipped and following else stmt)
            else:
                again = repeated or isinstance(stmt, For | While)
                yield visit.map_bodies(stmt, lambda inner: self.staged(inner, site.inside(stmt, inner), again))  # noqa: B023
            site = site.after(stmt)

    def forwarded(self, loop: Parallel, copy: Stmt | None) -> Parallel | None:
        """One loop for two: the first fills a shared tile, and the second is all that reads it."""
        if not isinstance(copy, Copy) or not copy.bulk or copy.src.buffer.scope is not Scope.SHARED:
            return None
        tile = copy.src.buffer
        match loop.body:
            case (Store(value=value),) if overwrites(loop, tile) and copy.src.shape == copy.dst.shape == tile.shape:
                if self.uses(tile, Mode.READ, Mode.UPDATE) > 1 or Uses.of(loop).conflicts(
                    Uses(frozenset(), frozenset([copy.dst.buffer.root]))
                ):
                    return None
                store = tile_ops.store(copy.dst, loop.vars, value)
                last = Atomic(copy.combine, store.buffer, store.indices, store.value) if copy.combine else store
                return attrs.evolve(loop, body=visit.as_body(last, copy))
        return None

    def store(self, loop: Parallel, site: Site, repeated: bool) -> Body | None:
        match loop.body:
            case (Store() | Atomic(result=None, order="relaxed") as write,) if write.buffer.scope is Scope.GLOBAL:
                tensor, op = write.buffer, write.op if isinstance(write, Atomic) else None
            case _:
                return None
        way, dst = Partition.of(loop.layout), _tile(write, loop)
        if way is None or dst is None or way.replicas > 1 or not can_combine(op, tensor):
            return None
        alone = self.uses(tensor.root, Mode.READ, Mode.WRITE) == 0 if op else self.uses(tensor.root, *Mode) == 1
        share = dst.dims[1] // way.columns * tensor.dtype.bytes
        width, warps = math.gcd(share, _WIDEST), way.rows * way.columns
        if not alone or width < _NARROWEST or why_not_bulk(dst, self.kernel, site.facts):
            return None
        if any(self.uniformity.varies(start) for start in dst.starts):
            return None
        shape = build.shape_of([_DEPTH, warps, _ROWS, width // tensor.dtype.bytes])
        staging = self.buffers.setdefault(
            (tensor.dtype, width, warps), Buffer("staging", shape, tensor.dtype, Scope.SHARED)
        )
        self.in_loops |= repeated
        # The trip before may have stored to the same elements, and must land first.
        landed = [isa.WaitUntilStored(0, (tensor.root,))] * (repeated and op is None)
        update = Atomic(op or "exchange", tensor, write.indices, write.value, loc=write.loc)
        staged = StagedStore((attrs.evolve(loop, body=(update,)),), dst, staging, alternates=True)
        within = site.facts.simplify(build.all_of(build.le(0, start) for start in dst.starts))
        if within is build.TRUE:
            return (*landed, staged)
        return (*landed, If(within, (staged,), visit.duplicate((loop,))))  # no bulk store begins ahead of its tensor


def _tile(write: Store | Atomic, loop: Parallel) -> Region | None:
    """The tile that a loop writes, if each of its variables steps along one axis."""
    starts, axes = [as_index(index) for index in write.indices], []
    for var in loop.vars:
        own = [axis for axis, index in enumerate(starts) if var in index.free]
        if len(own) != 1:
            return None
        starts[own[0]] = (Linear.of(starts[own[0]]) - Linear.of(build.cast(var, starts[own[0]].dtype))).expr()
        axes += own
    if axes != sorted(set(axes)) or any(not start.pure or start.free & {*loop.vars} for start in starts):
        return None
    return Region(write.buffer, tuple(starts), tuple(axes), loop.extents)


def lower_staged_store(stmt: StagedStore, thread: Var, maps: dict[object, isa.TensorMap]) -> Stmt:
    loop, write, staging, way = stmt.loop, stmt.write, stmt.staging, Partition.of(stmt.loop.layout)
    assert way is not None
    width, share, band = staging.dims[-1], stmt.dst.dims[1] // way.columns, _ROWS * way.rows
    tensor_map = Boxes(stmt.dst, build.whole(staging), (_ROWS, width), width * staging.dtype.bytes).tensor_map(maps)
    (row, column), leads = way.place(thread), build.eq(build.floormod(thread, WARP), 0)

    def fill(turn: Expr, top: Expr, left: Expr) -> Stmt:
        shape = build.shape_of([band, width * way.columns])
        i, j = position = tile_ops.counters(shape)
        (own_row, r), (own_column, c) = build.unflatten(i, (1, _ROWS)), build.unflatten(j, (1, width))
        element = build.add(top, i), build.total([left, build.mul(own_column, share), c])
        values = {var: build.cast(index, var.dtype) for var, index in zip(loop.vars, element, strict=True)}
        place = (turn, build.flatten((own_column, own_row), (1, way.rows)), r, c)
        store = Store(staging, place, visit.substitute(write.value, values))
        return Parallel(position, shape, (store,), way.accumulator(band, width * way.columns))

    def send(turn: Expr, top: Expr, left: Expr) -> Stmt:
        corner = build.add(top, build.mul(row, _ROWS)), build.add(left, build.mul(column, share))
        source = Address(staging, (turn, build.flatten((column, row), (1, way.rows)), build.ZERO, build.ZERO))
        combine = None if write.op == "exchange" else write.op
        return isa.TmaStore(tensor_map, build.element(stmt.dst, corner)[::-1], source, combine)

    def one_piece(piece: Var) -> Body:
        down, across = build.unflatten(piece, (1, share // width))
        place = build.floormod(piece, _DEPTH), build.mul(down, band), build.mul(across, width)
        in_turn = build.TRUE if stmt.alternates else build.lt(0, piece)
        free = If(leads, (If(in_turn, (Wait("store", _DEPTH - 1),), (Wait("store", 0),)),))
        code = (
            free,
            SyncWarp(),
            fill(*place),
            isa.Fence("proxy"),
            SyncWarp(),
            If(leads, (send(*place), Commit("store"))),
        )
        first, stop = stmt.pieces or (build.ZERO, build.const(stmt.piece_count))
        return (If(build.all_of([build.le(first, piece), build.lt(piece, stop)]), code),)

    return unrolled("piece", stmt.piece_count, one_piece)
