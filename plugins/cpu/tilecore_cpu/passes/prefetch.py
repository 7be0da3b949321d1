"""Keep memory busy while a block computes.

A block that reads a row, works on it and writes it uses the memory system in two short bursts. So the loop that does
the most arithmetic also fetches, element by element, what loops of its shape will touch next: this block's, if they
come later, and otherwise the next block's. A loop that is alone in its shape fetches a few rows ahead if it has
several, since the processor's own prefetcher cannot follow a tile from row to row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Set

import attrs

from tilecore.analysis import Footprint
from tilecore.context import PassContext, Phase
from tilecore.ir import Address, Body, Expr, Kernel, Launch, Parallel, Scope, Var, build, int_of, static, visit
from tilecore.ir.linear import Linear
from tilecore_cpu.lowering.ordering import ordered_accesses
from tilecore_cpu.lowering.vector_axes import work_of
from tilecore_cpu.nodes import Prefetch

_SIZES = range(256, 1 << 15)  # iterations: fewer gain nothing, and more would not stay in the cache
_AHEAD = 256  # elements


@attrs.frozen
class PrefetchRows:
    """Add prefetches of the rows that the block, or the next block, will touch."""

    name = "cpu-prefetch"
    phase = Phase.LOWER

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: _prefetching(kernel, launch))


def _prefetching(kernel: Kernel, launch: Launch) -> Body:
    body, inner = list(launch.body), Footprint.of(launch.body).bound
    loops = {at: stmt for at, stmt in enumerate(body) if isinstance(stmt, Parallel) and _size(stmt) in _SIZES}
    following = {block: build.add(block, 1) for block in launch.blocks[:1]}
    fetches: dict[int, dict[Prefetch, None]] = {}
    busiest_first: dict[tuple[Expr, ...], list[int]] = {}
    for at in sorted(loops, key=lambda at: -work_of(loops[at].body)):
        busiest_first.setdefault(loops[at].extents, []).append(at)
    for at, loop in loops.items():
        host = next((other for other in busiest_first[loop.extents] if other != at), at)
        if host == at and _size(loop) == static(loop.extents[-1]):
            continue
        renamed = dict(zip(loop.vars, loops[host].vars, strict=True)) | (following if at <= host else {})
        if (
            host == at
            and following
            and 0 < (rows := _AHEAD // (static(loop.extents[-1]) or 1)) < int_of(loop.extents[-2])
        ):
            row, [block] = build.add(loop.vars[-2], max(rows, 2)), following
            beyond = build.cast(build.floordiv(row, loop.extents[-2]), block.dtype)
            renamed = {loop.vars[-2]: build.floormod(row, loop.extents[-2]), block: build.add(block, beyond)}
        for address in _streams(loop, inner):
            if address.buffer.root in kernel.params and not address.free.isdisjoint(following):
                fetches.setdefault(host, {})[Prefetch(visit.substitute(address, renamed), loc=loop.loc)] = None
    for host, found in fetches.items():
        body[host] = attrs.evolve(loops[host], body=(*found, *loops[host].body))
    return tuple(body)


def _size(loop: Parallel) -> int:
    return math.prod(static(extent) or 0 for extent in loop.extents)


def _streams(loop: Parallel, inner: Set[Var]) -> Iterator[Address]:
    """The elements of tensors that the loop's last axis runs through in order, and that need no `inner` name."""
    for access in ordered_accesses(loop):
        buffer, indices = access.buffer, access.indices
        if buffer and indices and buffer.scope is Scope.GLOBAL and static(build.strides_of(buffer)[-1]) == 1:
            address = Address(buffer, indices)
            if (
                address.pure
                and inner.isdisjoint(address.free.difference(loop.vars))
                and Linear.of(indices[-1]).terms.get(loop.vars[-1]) == 1
            ):
                yield address
