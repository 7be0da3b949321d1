"""Small fragments that are really per-thread arrays become local buffers."""

from __future__ import annotations

import collections
import math

import attrs

from tilecore.analysis import Footprint, ThreadGroup, Uniformity
from tilecore.context import PassContext, Phase
from tilecore.ir import Alloc, Body, Buffer, Copy, Fill, Kernel, Launch, Parallel, Scope, Stmt, Store, visit
from tilecore_passes.rewriting.loops import serially
from tilecore_passes.rewriting.scopes import SMALL_FRAGMENT, rescoped

__all__ = ["PrivatizeFragments"]


@attrs.frozen
class PrivatizeFragments:
    """Give each thread its own copy of a small fragment that only per-thread code computes with."""

    name = "privatize-fragments"
    phase = Phase.PREPARE
    after = ("find-roles",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launches(kernel, _privatized)


def _privatized(launch: Launch) -> Launch:
    roots = _candidates(launch)
    if not roots:
        return launch
    private = rescoped(launch.body, roots, Scope.LOCAL)

    def serial(stmt: Stmt) -> Body | None:
        if isinstance(stmt, Copy | Fill) and stmt.dst.buffer.scope is Scope.LOCAL:
            return serially(stmt.as_loop())
        return None

    return attrs.evolve(launch, body=visit.rewrite(private, serial))


def _candidates(launch: Launch) -> list[Buffer]:
    """Fragments that are only filled whole, read, and stored to by all threads at an index that they agree on."""
    fragments = [b for b in visit.buffers(launch.body) if b.scope is Scope.FRAGMENT]
    if not fragments:
        return []
    uniformity = Uniformity.of(launch)
    refused: set[Buffer] = {*launch.layouts, *_handed_on(launch)}
    scalar: set[Buffer] = set()

    def scan(body: Body, in_loop: bool) -> None:
        for stmt in body:
            for load in visit.loads(visit.operands(stmt)):
                (refused if any(map(uniformity.varies, load.indices)) else scalar).add(load.buffer.root)
            roots = [effect.region.buffer.root for effect in stmt.effects() if effect.region]
            if isinstance(stmt, Store) and not in_loop and not any(map(uniformity.varies, stmt.indices)):
                scalar.update(roots)
            elif isinstance(stmt, Copy) and stmt.src.buffer.scope is not Scope.FRAGMENT and not stmt.combine:
                pass
            elif not isinstance(stmt, Fill | Alloc):
                refused.update(roots)
            for inner in visit.bodies(stmt):
                scan(inner, in_loop or isinstance(stmt, Parallel))

    scan(launch.body, False)
    return [b for b in fragments if b in scalar and b not in refused and math.prod(b.dims) <= SMALL_FRAGMENT]


def _handed_on(launch: Launch) -> set[Buffer]:
    """Buffers that only tile operations write, once in a role, for other threads to read.

    That is so if a wider group's tile operation reads one, or if none of the role's own threads ever does.
    """
    writers: dict[Buffer | None, set[ThreadGroup]] = collections.defaultdict(set)
    readers: dict[Buffer | None, set[tuple[ThreadGroup, bool]]] = collections.defaultdict(set)

    def scan(body: Body, group: ThreadGroup) -> None:
        for stmt in body:
            uses = Footprint.of(stmt) if stmt.collective else Footprint.own(stmt)
            for root in uses.written:
                writers[root].add(group)
            for root in uses.read:
                readers[root].add((group, stmt.collective))
            for inner in () if stmt.collective else visit.bodies(stmt):
                scan(inner, group.inside(stmt))

    def is_for_others(role: ThreadGroup, reads: set[tuple[ThreadGroup, bool]]) -> bool:
        is_apart = not any(role.overlaps(group) for group, _ in reads)
        return is_apart or any(is_tile and wider != role and wider.covers(role) for wider, is_tile in reads)

    scan(launch.body, ThreadGroup(0, launch.threads))
    stored = {store.buffer.root for store in visit.find(launch.body, Store)}
    return {
        root
        for root, reads in readers.items()
        if root and root not in stored and any(is_for_others(role, reads) for role in writers[root])
    }
