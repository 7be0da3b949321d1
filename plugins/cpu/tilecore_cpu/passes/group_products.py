"""Let each iteration of a sum of byte products take four terms, as a dot-product instruction does.

for k in parallel(K):  total += w[k] * x[k]

for q in parallel(K // 4):  total += w[4 * q] * x[4 * q] + ... + w[4 * q + 3] * x[4 * q + 3]
"""

from __future__ import annotations

import attrs

from tilecore.analysis import Footprint, Site, rewrite_at
from tilecore.context import PassContext, Phase
from tilecore.ir import Atomic, Expr, Kernel, Let, Parallel, Scope, Stmt, Var, build, visit
from tilecore.ir.linear import Linear
from tilecore_cpu.lowering.byte_products import GROUP, factors
from tilecore_cpu.nodes import Prefetch


@attrs.frozen
class GroupProducts:
    """Unroll by four the loops that only sum products of neighbouring bytes."""

    name = "cpu-group-products"
    phase = Phase.LOWER
    after = ("cpu-fuse-loops",)
    before = ("cpu-guard",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(
            kernel, lambda launch: rewrite_at(launch.body, Site.of(kernel, launch), _grouped)
        )


def _grouped(loop: Stmt, site: Site) -> Stmt | None:
    if not isinstance(loop, Parallel) or not loop.vars or not any(isinstance(stmt, Atomic) for stmt in loop.body):
        return None
    var, written = loop.vars[-1], Footprint.of(loop).written
    members = [{var: build.add(build.mul(var, GROUP), at)} for at in range(GROUP)]
    names: dict[Var, Expr] = {}
    body: list[Stmt] = []
    for old in loop.body:
        stmt = visit.substitute(old, names)
        if any(load.buffer.root in written for load in visit.loads(visit.operands(stmt))):
            return None
        if isinstance(stmt, Let) and stmt.value.size < 64:
            names[stmt.var] = stmt.value
        elif isinstance(stmt, Prefetch):
            body.append(visit.substitute(stmt, members[0]))
        elif isinstance(stmt, Atomic) and _sums_bytes(stmt, var):
            body.append(attrs.evolve(stmt, value=build.total(visit.substitute(stmt.value, each) for each in members)))
        else:
            return None
    if site.facts.divisor(loop.extents[-1]) % GROUP:
        return None
    return attrs.evolve(loop, extents=(*loop.extents[:-1], build.floordiv(loop.extents[-1], GROUP)), body=tuple(body))


def _sums_bytes(update: Atomic, var: Var) -> bool:
    """Whether an update adds, to a place on chip that `var` does not move, the product of bytes that it runs along."""
    is_sum = update.op == "add" and update.result is None and update.buffer.scope is not Scope.GLOBAL
    if not is_sum or any(var in index.free for index in update.indices) or not (pair := factors(update.value)):
        return False
    return all(load.indices and Linear.of(load.indices[-1]).terms.get(var) == 1 for load in pair)
