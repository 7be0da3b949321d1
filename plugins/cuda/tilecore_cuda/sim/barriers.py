"""Barriers of every kind, and fences.

A statement that may wait is a `Wait`: the values on which threads must agree to wait together, and a function
that makes them arrive and says what they then wait for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilecore import ir
from tilecore.errors import CheckError
from tilecore.ir import WARP, Loc, Stmt, build
from tilecore.ir.semantics import Array
from tilecore_cuda import isa
from tilecore_cuda.sim.clocks import GLOBAL_PROXY, SHARED_PROXY
from tilecore_cuda.sim.expressions import Expressions
from tilecore_cuda.sim.poison import Chunks
from tilecore_cuda.sim.races import READ, Site
from tilecore_cuda.sim.registers import Registers
from tilecore_cuda.sim.state import Action, Block, Evaluate, Gathering, Mbarrier, ThreadGroup, Waiting, name_threads
from tilecore_cuda.sim.warps import require_whole

_REGISTER_FILE = 65536


class Wait(NamedTuple):
    operands: list[Evaluate]
    arrive: Callable[..., Waiting]


def _gathering(open_ones: dict[Any, Gathering], name: str, count: int, blocks: list[Block] | None = None) -> Gathering:
    if name not in open_ones or open_ones[name].is_complete():
        open_ones[name] = Gathering(name, count, blocks)
    return open_ones[name]


def _arrive_by_number(block: Block, threads: Array, number: int, count: int | None, loc: Loc | None) -> Gathering:
    """The hardware counts whole warps."""
    if not 0 <= number < 16:
        raise CheckError(f"there is no barrier {number}: they are numbered from 0 to 15", loc)
    if count is None:
        gathering = _gathering(block.gatherings, f"barrier {number}", len(block.live), [block])
        gathering.arrive(block, threads, len(threads))
        return gathering
    warps, count = np.unique(threads // WARP), -(-count // WARP) * WARP
    gathering, who = (
        _gathering(block.gatherings, f"barrier {number}", count),
        f"{name_threads(threads)} of {block.name}",
    )
    if np.count_nonzero(np.isin(block.live.nonzero()[0] // WARP, warps)) != len(threads):
        raise CheckError(f"deadlock: {who} reach barrier {number} without the rest of their warp", loc)
    if gathering.count != count or gathering.missing() < WARP * len(warps):
        state = f"{gathering.arrived} of {gathering.count} threads have arrived"
        raise CheckError(f"{who} reach barrier {number} as one for {count} threads, where {state}", loc)
    gathering.arrive(block, threads, WARP * len(warps))
    return gathering


def _sync(code: Expressions, stmt: ir.Sync) -> Wait:
    loc = code.loc

    def arrive(group: ThreadGroup, number: int) -> Waiting:
        return _arrive_by_number(group.block, group.threads, number, stmt.count, loc).awaited(group, loc)

    return Wait([code.value(stmt.barrier or build.ZERO)], arrive)


def _named_arrive(code: Expressions, stmt: ir.Arrive | isa.NamedArrive) -> Action:
    barrier, loc = code.value(stmt.barrier), code.loc

    def arrive(group: ThreadGroup) -> None:
        for chosen, (number,) in group.agreeing(barrier(group)):
            _arrive_by_number(group.block, group.among(chosen), number, stmt.count, loc)

    return arrive


def _cluster_arrive(code: Expressions, _: isa.ClusterBarrier) -> Action:
    loc = code.loc

    def arrive(group: ThreadGroup) -> None:
        block, cluster = group.block, group.block.cluster
        gathering = _gathering(cluster[0].gatherings, "the cluster's barrier", len(cluster) * len(block.live), cluster)
        if block.cluster_arrivals[group.lanes].any():
            raise CheckError(
                f"{name_threads(group.threads)} arrive at the cluster's barrier twice without waiting", loc
            )
        gathering.arrive(block, group.threads, len(group.threads))
        block.cluster_arrivals[group.lanes] = gathering

    return arrive


def _cluster_wait(code: Expressions, _: isa.ClusterBarrier) -> Wait:
    loc = code.loc

    def wait(group: ThreadGroup, _: int) -> Waiting:
        gathering: Gathering | None = group.block.cluster_arrivals[group.threads[0]]
        if gathering is None:
            who = f"{name_threads(group.threads)} of {group.block.name}"
            raise CheckError(f"deadlock: {who} wait at the cluster's barrier without having arrived", loc)
        group.block.cluster_arrivals[group.lanes] = None
        return gathering.awaited(group, loc)

    return Wait([lambda group: np.array(list(map(id, group.block.cluster_arrivals[group.lanes])))], wait)


def _grid_sync(code: Expressions, _: isa.GridSync) -> Wait:
    loc = code.loc

    def arrive(group: ThreadGroup) -> Waiting:
        grid = group.block.grid
        gathering = _gathering(grid.gatherings, "the grid's barrier", int(np.prod(grid.shape)) * grid.threads)
        gathering.arrive(group.block, group.threads, len(group.threads))
        return gathering.awaited(group, loc, on_other_blocks=True)

    return Wait([], arrive)


def _set_max_registers(code: Expressions, stmt: isa.SetMaxRegisters) -> Wait:
    """A block begins with all the registers that its launch bounds allow, and can only move them about."""
    launch, loc = code.launch, code.loc
    warpgroups = -(-launch.threads // 128)
    initial = min(_REGISTER_FILE // (launch.min_blocks or 1) // launch.threads // 8 * 8, 256)

    def ask(group: ThreadGroup, warpgroup: int) -> Waiting:
        require_whole(group, 128, "setmaxnreg", loc)
        held = group.block.register_limits.get(warpgroup)  # until then, ptxas decides, up to `initial`
        if stmt.count < (held or 0) if stmt.increase else stmt.count > (held or initial):
            action = f"{'raise' if stmt.increase else 'lower'} {held or initial} registers to {stmt.count}"
            raise CheckError(f"undefined on the hardware: setmaxnreg cannot {action}", loc)

        def is_over() -> bool:
            limits = group.block.register_limits | {warpgroup: stmt.count}
            if stmt.increase and sum(limits.get(each, initial) for each in range(warpgroups)) > initial * warpgroups:
                return False
            group.block.register_limits = limits
            return True

        return Waiting(is_over, lambda: f"setmaxnreg, for {stmt.count} registers that nobody gives up", loc)

    return Wait([lambda group: group.threads >> 7], ask)


def _slot(target: Block, threads: Array, index: int, site: Site) -> tuple[Any, Array, int]:
    memory = target.memory[site.buffer.root]
    return memory, memory.locate(np.full(len(threads), index), 1, threads, site), memory.offset + 8 * index


def find_mbarrier(block: Block, target: Block, threads: Array, index: int, site: Site) -> Mbarrier:
    """The barrier in `target` that threads of `block` use. Its initialisation must happen before."""
    memory, chunks, address = _slot(target, threads, index, site)
    memory.note(READ, chunks, 64, block.order.actor(threads), site)
    if address not in target.mbarriers:
        who = f"{name_threads(threads)} of {block.name}"
        raise CheckError(
            f"{who} use the mbarrier {site.name}[{index}] of {target.name} while it is uninitialised", site.loc
        )
    return target.mbarriers[address]


def visit_peer(block: Block, rank: int, threads: Array | None, loc: Loc | None) -> Block:
    """Another block of the cluster, which must outlive what these threads do to it now."""
    if not 0 <= rank < len(block.cluster):
        raise CheckError(f"out of bounds: a cluster of {len(block.cluster)} blocks has no rank {rank}", loc)
    peer = block.cluster[rank]
    if threads is not None and peer is not block:
        peer.visits.append((block.order.actor(threads), loc))
    return peer


def _init(code: Expressions, stmt: isa.BarrierInit) -> Action:
    (_, index, site), count = code.place(stmt.barrier), code.value(stmt.count)

    def init(group: ThreadGroup) -> None:
        block = group.block
        for chosen, (slot, arrivals) in group.agreeing(index(group), count(group)):
            if not 0 < arrivals < 1 << 20:
                raise CheckError(f"the mbarrier {site.name}[{slot}] cannot count {arrivals} arrivals", site.loc)
            threads = group.among(chosen)
            memory, chunks, address = _slot(block, threads, slot, site)
            word = np.full((len(threads), 1), block.grid.timeline.tick()).view(np.uint8)  # unlike any other write
            memory.write(chunks, 64, Chunks(word), block.order.actor(threads), site)
            old = block.mbarriers.get(address)
            agent = old.agent if old else block.grid.threads + -(-block.grid.threads // 128) + len(block.mbarriers)
            block.mbarriers[address] = Mbarrier(block, agent, arrivals, f"the mbarrier {site.name}[{slot}]")

    return init


def _unsigned(nbytes: int) -> int:
    return nbytes % 2**32


def _arrive(code: Expressions, stmt: isa.BarrierArrive) -> Action:
    _, index, site = code.place(stmt.barrier)
    expect, peer = code.value(stmt.expect or build.ZERO), code.value(stmt.peer or build.ZERO)

    def arrive(group: ThreadGroup) -> None:
        block = group.block
        for chosen, (slot, nbytes, rank) in group.agreeing(index(group), expect(group), peer(group)):
            threads = group.among(chosen)
            target = block if stmt.peer is None else visit_peer(block, rank, threads, site.loc)
            find_mbarrier(block, target, threads, slot, site).arrive(block, threads, _unsigned(nbytes), site.loc)

    return arrive


def _expect(code: Expressions, stmt: isa.BarrierExpect) -> Action:
    (_, index, site), expect = code.place(stmt.barrier), code.value(stmt.nbytes)

    def announce(group: ThreadGroup) -> None:
        for chosen, (slot, nbytes) in group.agreeing(index(group), expect(group)):
            threads = group.among(chosen)
            find_mbarrier(group.block, group.block, threads, slot, site).announce(
                _unsigned(nbytes) * len(threads), site.loc
            )

    return announce


def _arrive_after_loads(code: Expressions, stmt: isa.BarrierArriveAfterLoads) -> Action:
    _, index, site = code.place(stmt.barrier)

    def arrive(group: ThreadGroup) -> None:
        block = group.block
        for chosen, (slot,) in group.agreeing(index(group)):
            threads = group.among(chosen)
            barrier = find_mbarrier(block, block, threads, slot, site)
            block.queues["load"].finish(threads, -1, barrier.ending())
            barrier.clock = block.order.stamped(barrier.clock, barrier.agent)
            block.signalled = block.order.stamped(block.signalled, barrier.agent)
            barrier.arrive(block, threads, 0, site.loc)

    return arrive


def _barrier_wait(code: Expressions, stmt: isa.BarrierWait) -> Wait:
    _, index, site = code.place(stmt.barrier)

    def wait(group: ThreadGroup, slot: int, parity: int) -> Waiting:
        if parity not in (0, 1):
            raise CheckError(f"a wait at {site.name}[{slot}] has the parity {parity}, which is not 0 or 1", site.loc)
        barrier = find_mbarrier(group.block, group.block, group.threads, slot, site)

        def is_over() -> bool:
            if barrier.phase & 1 == parity and not (barrier.pending == 0 and barrier.land()):
                return False
            group.block.order.acquire(group.threads, barrier.completed)
            if group.block.grid.checks_races:
                barrier.waits.append((group.threads, group.block.grid.timeline.now, site.loc))
            return True

        return Waiting(is_over, lambda: f"{barrier}, for parity {parity}", site.loc)

    return Wait([index, code.value(stmt.parity)], wait)


def _fence(code: Expressions, stmt: isa.Fence) -> Action:
    loc = code.loc

    def fence(group: ThreadGroup) -> None:
        block = group.block
        match stmt.kind:
            case "proxy" | "proxy_global":
                block.order.fence(group.threads, SHARED_PROXY if stmt.kind == "proxy" else GLOBAL_PROXY)
            case "device":
                block.has_fenced = True
            case "wgmma":
                require_whole(group, WARP, "wgmma.fence", loc)
                for registers in block.memory.values():
                    if isinstance(registers, Registers) and registers.unfenced is not None:
                        registers.unfenced[group.lanes] = False

    return fence


def may_wait(stmt: Stmt) -> bool:
    return type(stmt) in WAITS and stmt != isa.ClusterBarrier("arrive")


WAITS: dict[type, Callable[[Expressions, Any], Wait]] = {
    ir.Sync: _sync,
    isa.BarrierWait: _barrier_wait,
    isa.ClusterBarrier: _cluster_wait,
    isa.GridSync: _grid_sync,
    isa.SetMaxRegisters: _set_max_registers,
}
ACTIONS: dict[type, Callable[[Expressions, Any], Action]] = {
    ir.Arrive: _named_arrive,
    isa.NamedArrive: _named_arrive,
    isa.ClusterBarrier: _cluster_arrive,
    isa.BarrierInit: _init,
    isa.BarrierArrive: _arrive,
    isa.BarrierExpect: _expect,
    isa.BarrierArriveAfterLoads: _arrive_after_loads,
    isa.Fence: _fence,
}
