"""Statements that the CUDA passes hand to each other at the Scheduled level. All are lowered before code is printed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import attrs

from tilecore.ir import (
    Address,
    Alloc,
    Arrive,
    Atomic,
    Body,
    Buffer,
    Copy,
    Effect,
    Expr,
    For,
    If,
    Inert,
    Launch,
    Layout,
    Load,
    LoopKind,
    Mode,
    Parallel,
    Plain,
    Region,
    Scope,
    Stmt,
    Store,
    Sync,
    TileOp,
    Timing,
    Var,
    build,
    elements,
    int_of,
    reads,
    visit,
    writes,
)
from tilecore.ir.dtypes import INT32
from tilecore_cuda import isa
from tilecore_cuda.analysis.partitions import Partition

T = TypeVar("T")


@attrs.frozen
class MulticastCopy(Copy):
    """A copy that all blocks of a cluster make, from the same place and at the same point of the program."""

    def expand(self) -> Body:
        return (Copy(**attrs.asdict(self, recurse=False)),)


def rank_in_cluster(launch: Launch) -> Expr:
    """A block's number within its cluster. The first axis varies fastest."""
    digits = (build.floormod(block, size) for block, size in zip(launch.blocks, launch.cluster, strict=False))
    return build.total(build.mul(digit, math.prod(launch.cluster[:axis])) for axis, digit in enumerate(digits))


def is_bulk(load: Stmt) -> bool:
    """Whether a producer hands a load to the copy engine."""
    return isinstance(load, Copy) and load.bulk


@attrs.frozen
class BulkLoad(TileOp):
    """Start a copy into shared memory. It holds back the present phase of `barrier` until it has landed.

    If `paired`, every block of the cluster makes this same copy; each then fetches its share for all. Unless
    `announces`, the barrier has been told of the bytes already. Of the blocks in the mask `ranks`, the first loads for
    all. The first of `every` so many threads makes a load, or else only the group's first.
    """

    copy: Copy
    barrier: Address
    paired: bool = False
    announces: bool = True
    ranks: int = 0
    every: int | None = None

    @property
    def sees_threads(self) -> bool:  # type: ignore[override]
        """Each of several leaders has operands of its own."""
        return self.every is not None

    def effects(self) -> tuple[Effect, ...]:
        return Effect(Mode.READ, self.copy.src, Timing.BEGINS), Effect(Mode.WRITE, self.copy.dst, Timing.BEGINS)


@attrs.frozen
class Reserve(Plain):
    """From here on, another block may write a shared buffer."""

    buffer: Buffer

    def effects(self) -> tuple[Effect, ...]:
        return (Effect(Mode.WRITE, build.whole(self.buffer), Timing.BEGINS),)

    def expand(self) -> Body:
        return ()


@attrs.frozen
class Emit(Inert, Plain):
    """The value that an iteration of a `StagedStore`'s loop gives its element.

    In a `CoalescedStore`, it also says which element of the tensor that is, and whether it is stored.
    """

    value: Expr
    indices: tuple[Expr, ...] = ()
    guard: Expr = build.TRUE


@attrs.frozen
class StagedStore(TileOp):
    """Start storing a tile by way of `staging` and the copy engine. With `combine`, update each element atomically.

    The body is one parallel loop in an accumulator's layout, which ends in an `Emit`. The axes of `staging` are the
    turn, the warp, the row and the column. If `transposed`, the last two change places, as do those of `dst`. If
    `alternates`, its turns go on in order from those of the store before. Only the `pieces` in a range are stored.
    The tile lands at some time before the block ends.
    """

    serializes_mma = False

    body: Body
    dst: Region
    staging: Buffer
    combine: str | None = None
    alternates: bool = True
    pieces: tuple[Expr, Expr] | None = None
    transposed: bool = False

    @property
    def loop(self) -> Parallel:
        (loop,) = self.body
        assert isinstance(loop, Parallel)
        return loop

    @property
    def emit(self) -> Emit:
        emit = self.loop.body[-1]
        assert isinstance(emit, Emit)
        return emit

    @property
    def piece_shape(self) -> tuple[int, int]:
        """The rows and columns of the loop that each warp stores at a time."""
        rows, columns = self.oriented(*self.staging.dims[2:])
        return rows, columns

    @property
    def piece_count(self) -> int:
        return math.prod(map(int_of, self.loop.extents)) // math.prod(self.staging.dims[1:])

    def oriented(self, row: T, column: T) -> tuple[T, T]:
        """A position in the loop, as one in `dst` or in the staging buffer."""
        return (column, row) if self.transposed else (row, column)

    def writing(self, write: Callable[[Expr], Stmt]) -> Body:
        """The loop's body, with a statement that is made from the value in the place of the `Emit`."""
        return (*self.loop.body[:-1], *visit.as_body(write(self.emit.value), self.emit))

    def write(self, value: Expr) -> Stmt:
        """What an iteration of the loop does with its value."""
        tensor, element = self.dst.buffer, build.element(self.dst, self.oriented(*self.loop.vars))
        return Atomic(self.combine, tensor, element, value) if self.combine else Store(tensor, element, value)

    def effects(self) -> tuple[Effect, ...]:
        regions = build.whole(self.staging), self.dst
        return tuple(Effect(Mode.UPDATE if self.combine else Mode.WRITE, region, Timing.BEGINS) for region in regions)

    def expand(self) -> Body:
        loop, way = self.loop, Partition.of(self.loop.layout)
        assert way is not None
        (i, j), (rows, width), share = loop.vars, self.piece_shape, int_of(loop.extents[1]) // way.columns
        across = build.floordiv(build.floormod(j, share), width)
        piece = build.flatten((build.floordiv(i, rows * way.rows), across), (1, share // width))
        first, stop = self.pieces or (build.ZERO, build.const(self.piece_count))
        is_chosen = build.all_of([build.le(first, piece), build.lt(piece, stop)])
        return (attrs.evolve(loop, body=(If(is_chosen, self.writing(self.write)),)),)


@attrs.frozen
class CoalescedStore(StagedStore):
    """A staged store that the threads make themselves, each taking `vector` neighbours from the staging buffer.

    It needs no alignment, and its rows may go anywhere. `dst` covers every element that it may store.
    """

    vector: int = 1

    def write(self, value: Expr) -> Stmt:
        return If(self.emit.guard, (Store(self.dst.buffer, self.emit.indices, value),))


@attrs.frozen
class CombineParts(TileOp, Plain):
    """Meet the other parts of a split tile. `finishes` is set in the last to arrive, whose `sums` become the totals.

    Each part has a row of each of the `partials`. `counters[slot]` starts from zero, once the launch before has ended.
    """

    sums: tuple[Buffer, ...]
    layouts: tuple[Layout, ...]
    partials: tuple[Buffer, ...]
    counters: Buffer
    slot: Expr
    part: Expr
    parts: int
    finishes: Buffer

    def effects(self) -> tuple[Effect, ...]:
        regions = [build.whole(buffer) for buffer in (*self.sums, *self.partials, self.counters)]
        return (*reads(*regions), *writes(*regions, build.whole(self.finishes)))

    def expand(self) -> Body:
        ticket, last = Var("ticket", INT32), Buffer("is_last", (build.ONE,), INT32, Scope.SHARED)
        arrive = Atomic("add", self.counters, (self.slot,), build.ONE, ticket, "acq_rel")
        tell = Store(last, (build.ZERO,), build.cast(build.eq(ticket, self.parts - 1), INT32))
        return (
            Alloc(last),
            *self._each_sum(self.part, lambda own, left: Store(left.buffer, left.indices, own)),
            isa.DependentLaunch("wait"),
            Sync(),
            Parallel((Var("one", INT32),), (build.ONE,), (arrive, tell), Layout((1,), (), ())),
            Sync(),
            Store(self.finishes, (), build.eq(Load(last, (build.ZERO,)), 1)),
            If(Load(self.finishes, ()), self._totals()),
        )

    def _totals(self) -> Body:
        """Two parts add up alike whichever comes first. More are summed from zero, in their order."""

        def add(own: Load, left: Load) -> Stmt:
            return Store(own.buffer, own.indices, build.add(own, left))

        if self.parts == 2:
            return self._each_sum(build.sub(1, self.part), add)
        clear = self._each_sum(self.part, lambda own, _: Store(own.buffer, own.indices, build.const(0, own.dtype)))
        other = Var("part", INT32)
        return (*clear, For(other, build.const(self.parts), self._each_sum(other, add), LoopKind.ROLLED))

    def _each_sum(self, part: Expr, update: Callable[[Load, Load], Stmt]) -> Body:
        """A loop over each accumulator, given its element and that element's place in a part's row.

        Two registers of a thread lie together, and then those of the next thread, so a warp moves whole lines.
        """
        loops = []
        for root, layout, partials in zip(self.sums, self.layouts, self.partials, strict=True):
            position = elements.counters(root.shape)
            group, within = build.unflatten(layout.register_of(position), (1, 2))
            owner = build.sub(layout.owner_of(position), layout.first)
            place = build.flatten((group, owner, within), (1, layout.thread_count, 2))
            left = Load(partials, (build.flatten((self.slot, part), (1, self.parts)), place))
            loops.append(Parallel(position, root.shape, (update(Load(root, position), left),), layout))
        return tuple(loops)


def with_parts_combined(launch: Launch) -> Launch:
    """The launch with `CombineParts` written out. Its fences keep shared buffers from taking turns within a loop."""
    if not visit.find(launch.body, CombineParts):
        return launch
    return attrs.evolve(launch, body=visit.expanded(launch.body, lambda stmt: not isinstance(stmt, CombineParts)))


@attrs.frozen
class AwaitTurn(Sync):
    """Wait until another warpgroup has issued its GEMMs. It is a hint, and orders no data."""

    def expand(self) -> Body:
        return ()


@attrs.frozen
class PassTurn(Arrive):
    """Let the next warpgroup issue its GEMMs."""

    def expand(self) -> Body:
        return ()


@attrs.frozen
class EndBasicBlock(Inert, Plain):
    """Keep ptxas from moving a later wait for `wgmma` up past this point. It is a hint, and orders no data."""

    collective = True
    synchronizes = True

    def expand(self) -> Body:
        return ()
