"""In a persistent grid, a tile's results go out while the next tile's products run.

They are rounded into spare registers, which is all that the tensor cores wait for. Each of the next tile's first trips
then stores one piece.
"""

from __future__ import annotations

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Atomic,
    Body,
    Buffer,
    Commit,
    Expr,
    For,
    If,
    Kernel,
    Launch,
    Let,
    Load,
    Note,
    Parallel,
    Scope,
    Stmt,
    Store,
    Threads,
    Var,
    Wait,
    build,
    visit,
)
from tilecore_cuda.options import NO_LATE_STORES
from tilecore_cuda.passes.registers import blocks_at_once, consumer_share, registers_needed
from tilecore_cuda.passes.staging import StagedStore
from tilecore_passes.uniformity import leaves_loop


@attrs.frozen
class DeferStores:
    """Store each tile of a persistent grid during the first trips of the next, if there are registers to hold it."""

    name = "defer-stores"
    phase = Phase.SCHEDULE
    after = ("overlap-products",)
    before = ("balance-registers",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []

        def deferred(launch: Launch) -> Launch:
            match launch.body:
                case (*head, Threads(body=(*before, For(body=(*_, StagedStore() as store)) as turns, end)) as role):
                    found = _deferred(turns, store) if launch.resident else None
                case _:
                    return launch
            if found is None:
                return launch
            code, held = found
            body = (*head, attrs.evolve(role, body=(*before, *code, end)))
            assert store.loop.layout is not None
            result = attrs.evolve(launch, body=body, layouts=launch.layouts | {held: store.loop.layout})
            if registers_needed(result) > consumer_share(role.count, blocks_at_once(launch, role.count, ctx)):
                return launch
            notes.append(
                Note(self.name, f"`{store.dst.buffer.name}` is stored under the next tile's products", store.loc)
            )
            return result

        return kernel if ctx[NO_LATE_STORES] else visit.map_launches(kernel, deferred).noting(notes)


def _deferred(turns: For, store: StagedStore) -> tuple[Body, Buffer] | None:
    body, loop, write = list(turns.body[:-1]), store.loop, store.write
    at = next((at for at, stmt in enumerate(body) if isinstance(stmt, For) and Commit("mma") in stmt.body), None)
    if at is None or visit.find(body, StagedStore):
        return None
    steps = body[at]
    assert isinstance(steps, For)
    if not steps.extent.pure or leaves_loop(steps.body):
        return None
    held = Buffer(f"{write.buffer.name}_held", loop.extents, write.buffer.dtype, Scope.FRAGMENT)
    places = [Buffer("corner", (), start.dtype, Scope.LOCAL) for start in store.dst.starts]

    def stored(first: Expr, stop: Expr) -> Stmt:
        """Some pieces of the tile before."""
        starts = tuple(Var("corner", place.dtype) for place in places)
        dst = attrs.evolve(store.dst, starts=starts)
        update = Atomic(write.op, write.buffer, build.element(dst, loop.vars), Load(held, loop.vars), loc=write.loc)
        late = attrs.evolve(store, body=(attrs.evolve(loop, body=(update,)),), dst=dst, pieces=(first, stop))
        lets = (Let(start, Load(place, ())) for start, place in zip(starts, places, strict=True))
        return If(build.lt(first, store.piece_count), visit.duplicate((*lets, late)))

    has_past, count = build.lt(0, turns.var), build.const(store.piece_count)
    inner = list(steps.body)
    lags = isinstance(wait := visit.find(inner, Wait)[-1], Wait) and wait.pending > 0
    spot = len(inner) if lags else max(k for k, stmt in enumerate(inner) if isinstance(stmt, Commit)) + 1
    inner.insert(spot, If(has_past, (stored(steps.var, build.add(steps.var, 1)),)))
    rest = If(has_past, (stored(build.maximum(steps.extent, 0), count),))
    body[at : at + 1] = attrs.evolve(steps, body=tuple(inner)), rest
    body.append(Parallel(loop.vars, loop.extents, (Store(held, loop.vars, write.value),), loop.layout, loc=store.loc))
    body += [Store(place, (), start) for place, start in zip(places, store.dst.starts, strict=True)]
    last = If(build.lt(0, turns.extent), (stored(build.ZERO, count),))
    code = (*map(Alloc, (held, *places)), attrs.evolve(turns, body=tuple(body)), last)
    return visit.as_body(code, store), held
