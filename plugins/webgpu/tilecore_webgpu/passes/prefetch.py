"""Software pipelining through registers. WebGPU has no asynchronous copies, and little room for stages.

                                       copy(A[0], next)
for k in pipelined(n):                 for k in range(n):
    copy(A[k], a)            ->            copy(next, a)
    gemm(a, b, c)                          if k + 1 < n: copy(A[k + 1], next)
                                           gemm(a, b, c)
"""

from __future__ import annotations

import attrs

from tilecore.analysis import Aliases, Footprint, Uniformity, leaves_loop
from tilecore.context import PassContext, Phase
from tilecore.ir import Body, Buffer, Copy, Expr, For, If, Kernel, Launch, Layout, Note, Scope, Stmt, build, visit
from tilecore_passes.options import NO_PIPELINING
from tilecore_passes.remarks import Declined

#: How many of a thread's registers the next tiles may take.
PREFETCH_REGISTERS = 48


@attrs.frozen
class Prefetch:
    """Have each thread hold its share of a pipelined loop's next tiles, in the place of stages in shared memory."""

    name = "webgpu-prefetch"
    phase = Phase.SCHEDULE

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        if ctx[NO_PIPELINING]:
            return kernel
        notes: list[Note] = []
        return visit.map_launches(kernel, lambda launch: self._pipelined(kernel, launch, notes)).noting(notes)

    def _pipelined(self, kernel: Kernel, launch: Launch, notes: list[Note]) -> Launch:
        aliases, uniformity, layouts = Aliases(kernel, launch), Uniformity.of(launch), dict[Buffer, Layout]()

        def rule(loop: Stmt) -> Body | None:
            if not isinstance(loop, For) or loop.stages < 2:
                return None
            held: dict[int, Copy] = {}
            room = PREFETCH_REGISTERS
            for at, load in enumerate(loop.body):
                if not _is_load(load) or not isinstance(load, Copy) or load.layout is None:
                    continue
                why = _obstacle(loop, load, aliases, uniformity)
                if not why and load.layout.register_count > room:
                    why = Declined("a thread's share would take too many registers", "use smaller tiles")
                if why:
                    notes.append(why.note(self.name, f"`{load.dst.buffer.name}` is not loaded ahead", load.loc))
                    continue
                tile, room = load.dst.buffer, room - load.layout.register_count
                fragment = Buffer(f"{tile.name}_next", load.dst.shape, tile.dtype, Scope.FRAGMENT, loc=tile.loc)
                held[at], layouts[fragment] = attrs.evolve(load, dst=build.whole(fragment)), load.layout
                message = f"`{tile.name}` is loaded one iteration ahead, into registers, in the place of stages"
                notes.append(Note(self.name, message, loop.loc))
            return _skewed(loop, held) if held else None

        body = visit.rewrite(launch.body, rule)
        return attrs.evolve(launch, body=body, layouts=launch.layouts | layouts) if layouts else launch


def _is_load(stmt: Stmt) -> bool:
    if not isinstance(stmt, Copy) or stmt.combine:
        return False
    return (stmt.src.buffer.scope, stmt.dst.buffer.scope) == (Scope.GLOBAL, Scope.SHARED)


def _obstacle(loop: For, load: Copy, aliases: Aliases, uniformity: Uniformity) -> Declined | None:
    inner, uses = Footprint.of(loop.body), Footprint.of(load)
    if leaves_loop(loop.body) or uniformity.diverges(loop):
        return Declined("the loop may end early, or differs between threads", "work out its count before it")
    read = {*uses.read, *(each.buffer.root for each in visit.loads([loop.extent]))}
    changes = (not root or root in inner.declared or aliases.may_write(inner, root) for root in read)
    if any(changes) or not uses.used.isdisjoint(inner.bound):
        return Declined("it depends on what the loop computes", "give it an address that follows from the counter")
    return None


def _skewed(loop: For, held: dict[int, Copy]) -> Body:
    def fetch(iteration: Expr, loads: list[Copy]) -> Stmt:
        return If(build.lt(iteration, loop.extent), visit.substitute(tuple(loads), {loop.var: iteration}))

    body: list[Stmt] = []
    emptied: list[Copy] = []
    for at, stmt in enumerate(loop.body):
        if at in held and isinstance(stmt, Copy):
            emptied.append(held[at])
            stmt = attrs.evolve(stmt, src=held[at].dst)
        body.append(stmt)
        if emptied and at + 1 not in held:
            body.append(fetch(build.add(loop.var, 1), emptied))
            emptied = []
    return fetch(build.const(0, loop.var.dtype), list(held.values())), attrs.evolve(loop, body=tuple(body), stages=0)
