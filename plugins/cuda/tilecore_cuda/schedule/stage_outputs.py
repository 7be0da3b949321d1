"""The epilogue: accumulators go out to tensors through shared memory, a piece at a time.

Each warp writes 16 rows of up to 128 bytes to a small buffer of its own, and starts a bulk store of it while it fills
another. No warp waits for any other, and the block goes on without waiting for the stores to land. The stored value
may be any formula. A guarded store goes this way on each tile that its guard leaves whole.

Where the copy engine cannot reach the elements, as for scattered or unaligned rows, the warp reads its buffer back
along the rows and stores them itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import attrs

from tilecore.analysis import (
    Aliases,
    Conflicts,
    Definitions,
    Footprint,
    Liveness,
    Site,
    may_return,
    orders_roles,
    overwrites,
    own_accesses,
    walk_at,
)
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Atomic,
    Body,
    Buffer,
    Copy,
    Decision,
    DType,
    Expr,
    For,
    If,
    Kernel,
    Launch,
    Let,
    Mode,
    Note,
    Parallel,
    Region,
    Scope,
    Stmt,
    Store,
    Threads,
    Var,
    Wait,
    While,
    build,
    elements,
    int_of,
    static,
    visit,
)
from tilecore.ir.linear import Linear
from tilecore_cuda import isa
from tilecore_cuda.analysis.costs import spare_bytes
from tilecore_cuda.analysis.partitions import Partition
from tilecore_cuda.analysis.swizzles import NARROWEST_SWIZZLE, WIDEST_SWIZZLE, widest_swizzle
from tilecore_cuda.analysis.tma import can_combine, starts_within, why_not_bulk
from tilecore_cuda.chip import SLOT_BYTES, chip, uses_bulk_copies
from tilecore_cuda.nodes import CoalescedStore, Emit, StagedStore
from tilecore_cuda.options import NO_STAGING
from tilecore_cuda.schedule.fission import one_loop_for_each_write
from tilecore_passes.analysis.addresses import VECTOR_BITS, as_index
from tilecore_passes.analysis.prefetch import loaded_buffer
from tilecore_passes.analysis.shared_memory import bytes_needed, pitch
from tilecore_passes.analysis.tiles import ElementLoop, throughout, tile_of
from tilecore_passes.remarks import Declined

_ROWS, _DEPTH = 16, 2


@attrs.frozen
class Epilogue(Decision):
    """The accumulators that go to this tensor are staged, in rows of at most `width` bytes."""

    tensor: Buffer
    by_threads: bool = False
    width: int = WIDEST_SWIZZLE

    @staticmethod
    def of(store: StagedStore, width: int = WIDEST_SWIZZLE) -> Epilogue:
        return Epilogue(store.dst.buffer, isinstance(store, CoalescedStore), width, loc=store.loc)

    def __str__(self) -> str:
        return f"`{self.tensor.name}` is stored {'along its rows' if self.by_threads else 'by TMA'}, in pieces"


@attrs.frozen
class StageOutputs:
    """Store accumulators in small pieces, in the place of any shared tile that the program staged them in."""

    name = "stage-outputs"
    phase = Phase.SCHEDULE

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        return visit.map_launches(kernel, lambda launch: with_epilogues(kernel, launch, ctx, notes)).noting(notes)


def plan_epilogues(kernel: Kernel, launch: Launch, ctx: PassContext, notes: list[Note]) -> list[Epilogue]:
    """The tensors whose stores can be staged. The others get notes."""
    if ctx[NO_STAGING] or not any(map(Partition.of, launch.layouts.values())):
        return []
    width = WIDEST_SWIZZLE
    stager = _Stager(kernel, launch, ctx, lambda tensor: width, notes)
    result = stager.run()
    if result is not launch and spare_bytes(result, ctx) < 0:
        narrower = _Stager(kernel, launch, ctx, lambda tensor: WIDEST_SWIZZLE // 2, []).run()
        if spare_bytes(narrower, ctx) >= 0:
            width, result = WIDEST_SWIZZLE // 2, narrower
    stores = visit.find(result.body, StagedStore)
    if stores and not _has_room(launch, result, stager.in_loops, ctx):
        why = Declined("shared memory has no room to stage it", "use smaller tiles or fewer stages")
        notes += [_declined(why, store.dst.buffer, store) for store in stores]
        return []
    return list(dict.fromkeys(Epilogue.of(store, width) for store in stores))


def with_epilogues(kernel: Kernel, launch: Launch, ctx: PassContext, notes: list[Note]) -> Launch:
    widths = {decision.tensor: decision.width for decision in launch.schedule.find(Epilogue)}
    result = _Stager(kernel, launch, ctx, widths.get, notes).run() if widths else launch
    notes += [Note(StageOutputs.name, str(Epilogue.of(s)), s.loc) for s in visit.find(result.body, StagedStore)]
    return result


def _declined(why: Declined, tensor: Buffer, stmt: Stmt) -> Note:
    return why.note(StageOutputs.name, f"`{tensor.name}` is stored as written", stmt.loc)


def _has_room(old: Launch, new: Launch, in_loops: bool, ctx: PassContext) -> bool:
    """Staging within a loop competes with that loop's stages. After it, the two share their bytes."""
    capacity = chip(ctx).shared_bytes
    before, after = (bytes_needed(launch, ctx, capacity) for launch in (old, new))
    loops = [loop for loop in visit.find(old.body, For) if loop.stages and in_loops]
    stages = {root: loop.stages for loop in loops for stmt in visit.walk(loop) if (root := loaded_buffer(stmt))}
    versions = sum((pitch(root) + SLOT_BYTES) * (count - 1) for root, count in stages.items())
    return after <= before or after + versions <= capacity


def _repeats(site: Site) -> bool:
    return any(isinstance(outer, For | While) for outer in site.enclosing)


def _loops_between(earlier: Site, later: Site) -> list[Var]:
    """The counters of which one has changed, if what stands earlier runs later. None are known under a `while`."""
    common = [a for a, b in zip(earlier.enclosing, later.enclosing, strict=False) if a is b]
    return [] if any(isinstance(s, While) for s in common) else [s.var for s in common if isinstance(s, For)]


def _needs_guard(loop: Parallel, parts: ElementLoop) -> bool:
    """Whether a value may read outside an on-chip buffer where the guard fails. A staged value is always computed."""
    values = [parts.write.value, *(name.value for name in parts.names)]
    on_chip = (load for load in visit.loads(values) if load.buffer.scope is not Scope.GLOBAL)
    extents: dict[Expr, Expr] = dict(zip(loop.vars, loop.extents, strict=True))
    axes = (pair for load in on_chip for pair in zip(load.indices, load.buffer.shape, strict=True))
    return parts.guard is not build.TRUE and not all(extents.get(index) is length for index, length in axes)


def _with_variables_named(loop: Stmt) -> tuple[Body, Stmt]:
    """The variables that a loop only reads are read ahead of it, so that its indices and guards read no memory."""
    uses = Footprint.of(loop)
    loads = visit.loads(operand for stmt in visit.walk(loop) for operand in visit.operands(stmt))
    fixed = (x for x in loads if x.buffer.scope is Scope.LOCAL and not x.indices and x.buffer.root not in uses.written)
    names = {} if None in uses.written else {x: Var(x.buffer.name, x.dtype) for x in fixed}
    return tuple(Let(var, x, loc=loop.loc) for x, var in names.items()), visit.substitute(loop, names)


class _Stager:
    """`width_of` gives the longest row that may be staged for a tensor, or None to leave its stores alone."""

    def __init__(
        self,
        kernel: Kernel,
        launch: Launch,
        ctx: PassContext,
        width_of: Callable[[Buffer], int | None],
        notes: list[Note],
    ) -> None:
        aliases = Aliases(kernel, launch)

        def split(stmt: Stmt) -> Body | None:
            if not isinstance(stmt, Copy | Parallel) or not Footprint.of(stmt).writes(Scope.GLOBAL):
                return None
            names, named = _with_variables_named(stmt)
            loops = one_loop_for_each_write(named, aliases) if isinstance(named, Parallel) else None
            return (*names, *(loops or (named,))) if Partition.of(stmt.layout) else None

        self.original, launch = launch, attrs.evolve(launch, body=visit.rewrite(launch.body, split))
        self.kernel, self.launch, self.ctx, self.width_of, self.notes = kernel, launch, ctx, width_of, notes
        self.conflicts, self.names = Conflicts(kernel, launch), Definitions.of(launch.body)
        self.buffers: dict[tuple[object, ...], Buffer] = {}
        self.in_loops = False
        self.is_by_hand = any(isinstance(stmt, Threads) or orders_roles(stmt) for stmt in visit.walk(launch.body))

    @functools.cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.launch.body)

    def run(self) -> Launch:
        launch = self.launch
        body = launch.body if self.is_by_hand else tuple(self.staged(launch.body, Site.of(self.kernel, launch)))
        stores = visit.find(body, StagedStore)
        if not stores:
            return self.original
        if len(self.buffers) > 1 or any(store.piece_count % _DEPTH for store in stores):
            body = visit.rewrite(
                body, lambda s: attrs.evolve(s, alternates=False) if isinstance(s, StagedStore) else None
            )
        swizzles = {buffer: swizzle for buffer in self.buffers.values() if (swizzle := widest_swizzle(buffer))}
        body = (*map(Alloc, self.buffers.values()), *body, Wait("store", 0, loc=stores[-1].loc))
        return attrs.evolve(launch, body=body, swizzles=launch.swizzles | swizzles)

    def staged(self, body: Body, site: Site) -> Iterator[Stmt]:
        is_merged = False
        for (stmt, here), following in zip(site.along(body), (*body, None)[1:], strict=True):
            if is_merged:
                is_merged = False
            elif isinstance(stmt, Copy | Parallel) and Partition.of(stmt.layout):
                loop = stmt.as_loop() if isinstance(stmt, Copy) else stmt
                through = self.forwarded(loop, following, here.after(stmt))
                store = self.store(through, here.after(stmt)) if through else self.store(loop, here)
                is_merged = bool(store and through)
                yield from visit.as_body(store, following if is_merged and following else stmt)
            else:
                yield here.map_bodies(stmt, self.staged)

    def forwarded(self, loop: Parallel, copy: Stmt | None, site: Site) -> Parallel | None:
        """One loop for two statements, if the loop fills a shared tile that only the copy at `site` then reads."""
        if not isinstance(copy, Copy) or not copy.bulk or copy.dst.buffer.scope is not Scope.GLOBAL:
            return None
        tile, parts = copy.src.buffer, ElementLoop.of(loop)
        if (
            tile.scope is not Scope.SHARED
            or not copy.src.is_whole
            or not copy.dst.shape == copy.src.shape == loop.extents
        ):
            return None
        if parts is None or parts.write.indices != build.element(copy.src, loop.vars) or not overwrites(loop, tile):
            return None
        reads_tensor = any(self.conflicts.aliases.may_write(copy, root) for root in Footprint.of(loop).read if root)
        if reads_tensor or self.liveness.is_live_after(tile, site.position):
            return None
        store = elements.store(copy.dst, loop.vars, parts.write.value)
        last = Atomic(copy.combine, store.buffer, store.indices, store.value) if copy.combine else store
        return attrs.evolve(loop, body=(*parts.names, *visit.as_body(last, copy)), loc=copy.loc)

    def store(self, loop: Parallel, site: Site) -> Body | None:
        """What takes the place of a loop that writes a tensor, if it can be staged."""
        written = [root for root in Footprint.of(loop).written if root and root.scope is Scope.GLOBAL]
        if not written:
            return None
        parts = ElementLoop.of(loop)
        if parts is None:
            why = Declined("its loop does more than compute values and store them", "give each store its own loop")
            self.notes += [_declined(why, root, loop) for root in sorted(written, key=lambda root: root.name)]
            return None
        found = self.planned(loop, parts, site) if self.width_of(parts.write.buffer) else None
        if isinstance(found, Declined):
            self.notes.append(_declined(found, parts.write.buffer, loop))
            return None
        return found

    def planned(self, loop: Parallel, parts: ElementLoop, site: Site) -> Body | Declined:
        write, way = parts.write, Partition.of(loop.layout)
        assert way is not None
        row_bytes = int_of(loop.extents[1]) // way.columns * write.buffer.dtype.bits // 8
        width = math.gcd(row_bytes, self.width_of(write.buffer) or 0)
        if way.replicas > 1 or width < NARROWEST_SWIZZLE or write.buffer.dtype.bits < 8:
            return Declined("each warp has too little of a row", "use a wider tile, or fewer threads")
        if may_return(self.launch.body):
            return Declined("a thread may return before its stores have landed", "use `if` in the place of `return`")
        shape = way.rows * way.columns, _ROWS, width // write.buffer.dtype.bytes
        found = self.by_copy_engine(loop, parts, site, shape) if uses_bulk_copies(self.ctx) else None
        if found is None or isinstance(found, Declined):
            if coalesced := self.by_threads(loop, parts, site, shape):
                self.notes += (
                    [found.note(StageOutputs.name, f"`{write.buffer.name}` is stored without TMA", loop.loc)]
                    if found
                    else []
                )
                found = coalesced
            found = found or Declined("its elements do not run along rows", "index the last axis by the last variable")
        if not isinstance(found, Declined):
            self.in_loops |= _repeats(site)
        return found

    def staging(self, dtype: DType, *shape: int) -> Buffer:
        return self.buffers.setdefault((dtype, shape), Buffer("staging", build.shape_of(shape), dtype, Scope.SHARED))

    def by_copy_engine(self, loop: Parallel, parts: ElementLoop, site: Site, shape: tuple[int, ...]) -> Body | Declined:
        write, facts, (warps, rows, columns) = parts.write, site.facts, shape
        tensor, op = write.buffer, write.op if isinstance(write, Atomic) else None
        is_plain = isinstance(write, Store) or (write.result is None and write.order == "relaxed")
        if not is_plain or not can_combine(op, tensor):
            return Declined("the copy engine has no such update", "use a store, or a relaxed `T.atomic_add`")
        indices = tuple(map(as_index, self.names.resolve(write.indices)))
        turned = tile_of(tensor, indices, attrs.evolve(loop, vars=loop.vars[::-1], extents=loop.extents[::-1]))
        dst = turned or tile_of(tensor, indices, loop)
        if dst is None or any(map(self.conflicts.uniformity.varies, dst.starts)):
            return Declined("its elements do not form a tile", "index each axis by at most one loop variable")
        if reason := why_not_bulk(dst, self.kernel, facts, storing=True):
            return Declined(reason, "pad its rows to a multiple of 16 bytes")
        if self.is_used_later(dst, op, site):
            return Declined("the block may use the same elements again", "keep the values on chip for that use")
        whole = facts.simplify(throughout(self.names.resolve(parts.guard), True, loop))
        if whole is build.FALSE or self.conflicts.uniformity.varies(whole):
            return Declined("no one test shows that its guard hides nothing", "compare sums of indices and of scalars")
        staging = self.staging(tensor.dtype, _DEPTH, warps, *((columns, rows) if turned else (rows, columns)))
        # The iteration before may have stored to the same elements, and must land first.
        landed = [isa.WaitUntilStored(0, (tensor.root,))] if _repeats(site) and op is None else []
        values = attrs.evolve(loop, body=(*parts.names, Emit(write.value, loc=write.loc)))
        staged = StagedStore((values,), dst, staging, op, transposed=turned is not None)
        test = build.all_of([whole, starts_within(dst, facts)])
        return (*landed, staged if test is build.TRUE else If(test, (staged,), visit.duplicate((loop,))))

    def by_threads(self, loop: Parallel, parts: ElementLoop, site: Site, shape: tuple[int, ...]) -> Body | None:
        """Other threads than the holders work out each element's place, so that may read only what never changes."""
        write, (_, column), tensor = parts.write, loop.vars, parts.write.buffer
        if not isinstance(write, Store) or not write.indices or _repeats(site) or _needs_guard(loop, parts):
            return None
        indices, guard = write.indices, parts.guard
        for name in reversed(parts.names):
            indices, guard = visit.substitute((indices, guard), {name.var: name.value})
        varying = self.conflicts.uniformity.vars - {*loop.vars}
        if not all(self.conflicts.aliases.is_read_only(x.buffer.root) for x in visit.loads([*indices, guard])):
            return None
        *outer, last = self.names.resolve(indices)
        start = (Linear.of(as_index(last)) - Linear.of(build.cast(column, as_index(last).dtype))).expr()
        *pitches, step = build.strides_of(tensor)
        if static(step) != 1 or any(column in x.free for x in (*outer, start)):
            return None
        if any(not varying.isdisjoint(x.free) for x in (*indices, guard)):
            return None
        if self.is_used_later(tile_of(tensor, (*outer, last), loop) or build.whole(tensor), None, site):
            return None
        vector = math.gcd(VECTOR_BITS // tensor.dtype.bits, *map(site.facts.divisor, (start, *pitches)))
        values = attrs.evolve(loop, body=(*parts.names, Emit(write.value, indices, guard, loc=write.loc)))
        return (CoalescedStore((values,), build.whole(tensor), self.staging(tensor.dtype, 1, *shape), vector=vector),)

    def is_used_later(self, dst: Region, op: str | None, site: Site) -> bool:
        """Whether a statement that may run after the store at a site, other than itself, may touch its elements."""
        *_, own = own_accesses(Copy(dst, dst, op))
        loops = [depth for depth, outer in enumerate(site.enclosing) if isinstance(outer, For | While)]
        # In a loop, what stands before the store runs after it too.
        start = site.position[: 2 * loops[0] + 1] if loops else site.position
        changing = Footprint.of(site.enclosing[loops[0]]).bound if loops else frozenset()
        for stmt, there in walk_at(self.launch.body, Site.of(self.kernel, self.launch)):
            is_own = there.position[: len(site.position)] == site.position
            if there.position < start or (is_own and not loops) or not Footprint.own(stmt).touches(Scope.GLOBAL):
                continue
            inner = {var for outer in there.enclosing for var in visit.bound(outer)} | changing
            others = [a for a in own_accesses(stmt, names=self.names) if not (is_own and a.mode is not Mode.READ)]
            varying = inner | self.conflicts.uniformity.vars
            apart = _loops_between(there, site) if is_own or there.position < site.position else ()
            if any(self.conflicts.may_conflict(a, b, varying, apart) for a, b in self.conflicts.pairs([own], others)):
                return True
        return False
