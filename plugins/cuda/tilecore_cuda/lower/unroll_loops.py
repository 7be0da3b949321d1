"""Unrolling that the toolchain would not do by itself.

- A short loop that divides by a function of its counter, as an FFT's stages do, then divides by constants.
- Where the grid is too small for other warps to hide a load's latency, the loads of many iterations must be in flight
  together. A loop of 512 iterations becomes 16 rounds of 32.
"""

from __future__ import annotations

import attrs

from tilecore.analysis import Footprint
from tilecore.context import PassContext, Phase
from tilecore.ir import Body, For, Kernel, Launch, LoopKind, Op, Scope, Stmt, Var, build, static, visit
from tilecore_cuda.analysis.registers import is_small_grid

#: The most statements that an unrolled loop may come to, and the most iterations that run together.
_MOST_STATEMENTS, _MOST_ITERATIONS = 512, 32


@attrs.frozen
class UnrollLoops:
    """Unroll serial loops that wait for their loads in a small grid, and short ones that divide by their counter."""

    name = "unroll-loops"
    phase = Phase.LOWER
    after = ("vectorize",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        def unrolled(launch: Launch) -> Body:
            is_small = is_small_grid(launch, ctx)
            return visit.rewrite(launch.body, lambda stmt: _unrolled(stmt, is_small))

        return visit.map_launch_bodies(kernel, unrolled)


def _size(body: Body) -> int:
    """How many statements a body has once the toolchain has unrolled what it may."""
    size = 0
    for stmt in body:
        copies = min(static(stmt.extent) or 1, _MOST_ITERATIONS) if isinstance(stmt, For) else 1
        size += copies * sum(map(_size, visit.bodies(stmt))) or 1
    return size


def _unrolled(loop: Stmt, is_small: bool) -> Stmt | None:
    if not isinstance(loop, For) or loop.kind is not LoopKind.SERIAL or not (count := static(loop.extent)):
        return None
    uses, most = Footprint.of(loop), min(_MOST_STATEMENTS // (_size(loop.body) or 1), _MOST_ITERATIONS)
    if uses.leaves_control or uses.observable:
        return None
    if count <= most and _divides_by(loop.var, loop.body):
        return attrs.evolve(loop, kind=LoopKind.UNROLLED)
    waits = any(root and root.scope is Scope.GLOBAL for root in uses.read) and not uses.writes(Scope.GLOBAL)
    if not is_small or not waits or uses.orders_memory:
        return None
    together = max(n for n in range(1, max(most, 1) + 1) if count % n == 0)
    if together == count:
        return attrs.evolve(loop, kind=LoopKind.UNROLLED)
    if together <= 4:  # the toolchain does as much
        return None
    outer, inner = Var("round", loop.var.dtype), Var(loop.var.name, loop.var.dtype)
    body = visit.substitute(loop.body, {loop.var: build.add(build.mul(outer, together), inner)})
    steps = For(inner, build.const(together, inner.dtype), body, LoopKind.UNROLLED, loc=loop.loc)
    return For(outer, build.const(count // together, outer.dtype), (steps,), LoopKind.ROLLED, loc=loop.loc)


def _divides_by(counter: Var, body: Body) -> bool:
    operands = (operand for stmt in visit.walk(body) for operand in visit.operands(stmt))
    divisions = (e for e in visit.subexpressions(operands) if isinstance(e, Op) and e.name in ("floordiv", "floormod"))
    return any(division.args[1].pure and division.args[1].free == {counter} for division in divisions)
