"""Barriers that a program manages itself: mbarriers, and the one-sided half of a numbered barrier."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, visit
from tilecore.ir.dtypes import INT32
from tilecore.language.intrinsic import Array, address, allocate, emit, expr, integer, launch
from tilecore_cuda import isa
from tilecore_cuda.language.async_scope import start_early

_MOST_ARRIVALS = (1 << 20) - 1


class _Barriers(Array):
    def scope(self) -> str:
        return "shared.barrier"


def _counts() -> dict[ir.Buffer, list[int]]:
    """The arrival counts of the launch's mbarriers."""
    counts: dict[ir.Buffer, list[int]] = launch().memory.setdefault(alloc_barrier, {})
    return counts


def alloc_barrier(arrive_count: Any) -> Array:
    """An array of mbarriers, one for each arrival count. They are initialised once, when the block begins."""
    given = arrive_count if isinstance(arrive_count, Sequence) else [arrive_count]
    counts = [integer(count, "an arrival count") for count in given]
    if not counts or not all(0 < count <= _MOST_ARRIVALS for count in counts):
        raise TileError(f"an mbarrier counts 1 to {_MOST_ARRIVALS} arrivals, not {arrive_count}")
    barriers, opened, known = allocate((len(counts),), "uint64", "shared"), launch(), _counts()
    if not known:
        opened.finishers.append(lambda body: _initialise_barriers(body, opened.header, known))
    known[barriers.buffer] = counts
    return _Barriers(barriers.buffer)


def _initialise_barriers(body: ir.Body, header: ir.Launch, counts: dict[ir.Buffer, list[int]]) -> ir.Body:
    allocs = [alloc for alloc in visit.find(body, ir.Alloc) if alloc.buffer in counts]
    inits = [
        isa.BarrierInit(ir.Address(alloc.buffer, (build.const(slot),)), build.const(count), loc=alloc.loc)
        for alloc in allocs
        for slot, count in enumerate(counts[alloc.buffer])
    ]
    by_one_thread = ir.If(build.eq(header.thread, 0), (*inits, isa.Fence("barrier_init")))
    barrier = (isa.ClusterBarrier("arrive"), isa.ClusterBarrier("wait")) if header.cluster else (ir.Sync(),)
    rest = visit.rewrite(body, lambda stmt: () if stmt in allocs else None)
    return (*allocs, *visit.as_body((by_one_thread, *barrier), allocs[0]), *rest) if allocs else body


def mbarrier_at(given: Any) -> ir.Address:
    """The mbarrier that an element names. A whole array stands for its only one."""
    place = address(given)
    if place.buffer not in _counts():
        raise TileError(f"`{place.buffer.name}` was not made by T.alloc_barrier")
    count, slot = len(_counts()[place.buffer]), ir.static(place.indices[0])
    if isinstance(given, Array) and count > 1:
        raise TileError(f"`{place.buffer.name}` holds {count} mbarriers; index it to say which")
    if slot is not None and not 0 <= slot < count:
        raise TileError(f"`{place.buffer.name}` holds {count} mbarriers, so it has no number {slot}")
    return place


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """Count one arrival for each thread that gets here; with `cta_id`, in the cluster's block of that rank."""
    if cta_id is not None and not launch().header.cluster:
        raise TileError("only a block of a T.ClusterKernel can arrive at another block's mbarrier")
    emit(isa.BarrierArrive(mbarrier_at(mbarrier), peer=None if cta_id is None else expr(cta_id, INT32)))


def mbarrier_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Make the present phase also wait for `tx` bytes, for each thread that gets here."""
    emit(isa.BarrierExpect(mbarrier_at(mbarrier), expr(tx, INT32)))


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    """`mbarrier_expect_tx`, and then `mbarrier_arrive`."""
    emit(isa.BarrierArrive(mbarrier_at(mbarrier), expect=expr(tx, INT32)))


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Wait until the phase of this parity is complete. The first phase has parity 0."""
    emit(isa.BarrierWait(mbarrier_at(mbarrier), build.op("bit_and", expr(parity, INT32), 1)))


def cp_async_barrier_noinc(barrier: Any) -> None:
    """Count one arrival for each thread that gets here, once its asynchronous loads so far have landed."""
    if start_early not in launch().finishers:
        launch().finishers.append(start_early)
    emit(isa.BarrierArriveAfterLoads(mbarrier_at(barrier)))


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    """Count towards `T.sync_threads(barrier_id, thread_count)`, without waiting."""
    number, count = expr(barrier_id, INT32), integer(thread_count, "thread_count")
    if not 0 <= (ir.static(number) or 0) < 16:
        raise TileError(f"barrier_id is 0 to 15, not {barrier_id}")
    if count < 1 or count % ir.WARP:
        raise TileError(f"thread_count must be a positive multiple of {ir.WARP}, not {count}")
    emit(isa.NamedArrive(number, count))


NAMES: dict[str, object] = {
    "alloc_barrier": alloc_barrier,
    "alloc_cluster_barrier": alloc_barrier,
    "barrier_arrive": mbarrier_arrive,
    "barrier_wait": mbarrier_wait_parity,
    "cp_async_barrier_noinc": cp_async_barrier_noinc,
    "mbarrier_arrive": mbarrier_arrive,
    "mbarrier_arrive_expect_tx": mbarrier_arrive_expect_tx,
    "mbarrier_expect_tx": mbarrier_expect_tx,
    "mbarrier_wait_parity": mbarrier_wait_parity,
    "named_barrier_arrive": named_barrier_arrive,
}
