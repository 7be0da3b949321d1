"""Reduce a program to what WebGPU has, and refuse the rest while its lines are still the user's own."""

from __future__ import annotations

import itertools

import attrs

from tilecore import ir
from tilecore.analysis import Aliases, Conflicts, Footprint, Site, Uniformity, accesses, walk_at
from tilecore.context import PassContext, Phase
from tilecore.errors import UnsupportedError
from tilecore.ir import FrozenMap, Kernel, Launch, Mode, Scope, Stmt, static, visit
from tilecore_passes.printing import Printed
from tilecore_passes.rewriting.synchronous import synchronous
from tilecore_webgpu.options import THREADS

_CORE = frozenset(value for value in vars(ir).values() if isinstance(value, type))


@attrs.frozen
class Prepare:
    """Make asynchronous work synchronous, and every barrier the block's. Refuse what WebGPU cannot do."""

    name = "webgpu-prepare"
    phase = Phase.PREPARE
    after = ("find-roles",)
    before = ("expand-operations",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launches(kernel, lambda launch: _prepared(kernel, launch, ctx))


def _is_known(stmt: Stmt) -> bool:
    return type(stmt) in _CORE or (isinstance(stmt, Printed) and "wgsl" in stmt.languages)


def _prepared(kernel: Kernel, launch: Launch, ctx: PassContext) -> Launch:
    if launch.sources:
        raise UnsupportedError("WebGPU cannot run CUDA source (prelude, import_source)", launch.loc)
    if launch.threads > ctx[THREADS]:
        message = f"a block on {ctx.target} has at most {ctx[THREADS]} threads, and this one has {launch.threads}"
        raise UnsupportedError(message, launch.loc)
    _refuse_paired_barriers(kernel, launch)
    body = visit.rewrite(launch.body, lambda stmt: ir.Sync() if isinstance(stmt, ir.SyncWarp) else None)
    result = attrs.evolve(launch, body=synchronous(body, ctx, _is_known), swizzles=FrozenMap())
    for stmt, site in walk_at(result.body, Site.of(kernel, result)):
        if reason := _obstacle(stmt, site):
            raise UnsupportedError(f"WebGPU cannot run {reason}", stmt.loc)
    _refuse_signals(kernel, result)
    body = visit.rewrite(result.body, lambda stmt: ir.Sync() if isinstance(stmt, ir.Sync) else None)
    return attrs.evolve(result, body=body)


def _obstacle(stmt: Stmt, site: Site) -> str | None:
    if isinstance(stmt, ir.CallExtern):
        return f"call_extern (of {stmt.name})"
    if isinstance(stmt, ir.Arrive) or (isinstance(stmt, ir.Sync) and stmt.count not in (None, site.group.size)):
        return "a numbered barrier between some of a block's threads: it has one barrier, for all of them"
    if not _is_known(stmt):
        return f"{type(stmt).__name__}, a statement of {type(stmt).__module__.partition('.')[0]}"
    return None


def _refuse_paired_barriers(kernel: Kernel, launch: Launch) -> None:
    """Branches that different threads take run one after another here, so one cannot wait for a later one."""
    if ir.Sync() not in visit.walk(launch.body):
        return
    uniformity, aliases = Uniformity.of(launch), Aliases(kernel, launch)
    branches = [x for x in visit.walk(launch.body) if isinstance(x, ir.If | ir.Threads) and uniformity.diverges(x)]
    arms = [(branch, body) for branch in branches for body in visit.bodies(branch)]
    for (branch, first), (other, second) in itertools.combinations(arms, 2):
        barrier = next((stmt for stmt in visit.walk(first) if stmt == ir.Sync()), None)
        if barrier is None or any(stmt is other for stmt in visit.walk(first)):
            continue
        are_apart = branch is other or (isinstance(branch, ir.Threads) and isinstance(other, ir.Threads))
        may_feed = are_apart and Footprint.of(second).writes(Scope.SHARED, Scope.GLOBAL)
        if ir.Sync() in visit.walk(second) or (may_feed and aliases.share_data(first, second)):
            raise UnsupportedError(
                "WebGPU cannot have some of a block's threads wait for others that are in another branch; put one "
                "T.sync_threads() where all of them pass",
                barrier.loc,
            )


def _refuse_signals(kernel: Kernel, launch: Launch) -> None:
    """WGSL's atomics are relaxed. A stronger order matters only if a block may read what another has written."""
    ordered = [x for x in visit.find(launch.body, ir.Atomic) if x.order != "relaxed" and x.buffer.scope is Scope.GLOBAL]
    if not ordered or all(static(extent) == 1 for extent in launch.grid):
        return
    conflicts = Conflicts(kernel, launch)
    found = [access for access in accesses(launch.body) if access.root and access.root.scope is Scope.GLOBAL]
    flags = {atomic.buffer.root for atomic in ordered}
    plain = {load.buffer.root for stmt in visit.walk(launch.body) for load in visit.loads(visit.operands(stmt))}
    reads = [
        access for access in found if access.mode is Mode.READ and (access.root in plain or flags != {access.root})
    ]
    for read, write in conflicts.pairs(reads, [access for access in found if access.mode is not Mode.READ]):
        if read.root and conflicts.across_blocks(read, write):
            raise UnsupportedError(
                f"WebGPU has only relaxed atomics, so it cannot order one block's writes to `{read.root.name}` before "
                "another's reads; read them in a second T.Kernel",
                ordered[0].loc,
            )
