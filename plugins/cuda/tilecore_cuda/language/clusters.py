"""Copies that reach other blocks of a cluster: to a peer's shared memory, or from a tensor to several at once."""

from __future__ import annotations

import math
from typing import Any

import attrs

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import Scope, build, elements
from tilecore.ir.dtypes import INT32
from tilecore.ir.simplify import Facts
from tilecore.language.intrinsic import copy_statement, emit, expr, integer, launch
from tilecore_cuda import isa
from tilecore_cuda.language import barriers, launches
from tilecore_cuda.nodes import BulkLoad, Reserve


def _cluster_size() -> int:
    if not launch().header.cluster:
        raise TileError("only a block of a T.ClusterKernel can copy to other blocks")
    return math.prod(launch().header.cluster)


def _reserve(buffer: ir.Buffer) -> None:
    """Another block may write a buffer at any time, so no other buffer can share its memory."""
    launch().finishers.append(lambda body: (Reserve(buffer.root, loc=buffer.loc), *body))


def multicast(load: BulkLoad, cluster_mask: Any) -> BulkLoad:
    """The load, made by the first block of a mask for all of them."""
    ranks, size = integer(cluster_mask, "cluster_mask"), _cluster_size()
    if not 0 < ranks < 1 << size:
        raise TileError(f"cluster_mask names some of the {size} blocks of the cluster, which {ranks:#b} does not")
    _reserve(load.copy.dst.buffer)
    return attrs.evolve(load, ranks=ranks)


def _once(stmt: ir.Stmt) -> None:
    emit(ir.Parallel(elements.counters((build.ONE,)), (build.ONE,), (stmt,)))


def _to_several(copy: ir.Copy, cluster_mask: Any) -> None:
    if (copy.src.buffer.scope, copy.dst.buffer.scope) != (Scope.GLOBAL, Scope.SHARED):
        raise TileError("T.copy_cluster with `cluster_mask` goes from a tensor to shared memory")
    landed, phase = barriers.mbarrier_at(barriers.alloc_barrier(1)), ir.Buffer("phase", (), INT32, Scope.LOCAL)
    launch().finishers.append(lambda body: (ir.Alloc(phase, build.ZERO), *body))
    load = multicast(BulkLoad(copy, landed), cluster_mask)
    launches.cluster_sync()  # every block has then finished with what the tile held
    emit(load)
    _once(isa.BarrierArrive(landed))
    emit(isa.BarrierWait(landed, ir.Load(phase, ())))
    emit(ir.Store(phase, (), build.xor(ir.Load(phase, ()), 1)))


def _to_peer(copy: ir.Copy, peer: ir.Expr, barrier: ir.Address | None) -> None:
    src, dst, size = copy.src, copy.dst, _cluster_size()
    if dst.buffer.scope is not Scope.SHARED or not (dst.is_static and src.dims == dst.dims and dst.dims):
        raise TileError("T.copy_cluster with `dst_block` goes to a tile of shared memory, from one of the same shape")
    if not 0 <= (ir.static(peer) or 0) < size:
        raise TileError(f"a cluster of {size} blocks has no rank {ir.static(peer)}")
    bits, is_along_rows = dst.buffer.dtype.bits, dst.axes[-1] == len(dst.starts) - 1
    lengths = (dst.dims[-1], dst.buffer.dims[-1], Facts().divisor(dst.starts[-1]))
    width = math.gcd(128 // bits, *lengths) if is_along_rows else 1
    if width * bits < 32:
        raise TileError(f"T.copy_cluster moves words of 4 bytes, and the rows of `{dst.buffer.name}` here are not such")
    _reserve(dst.buffer)
    shape = build.shape_of((*dst.dims[:-1], dst.dims[-1] // width))
    (*outer, piece), lane = (position := elements.counters(shape)), ir.Var("lane", INT32)
    held = ir.Buffer("words", build.shape_of([width]), dst.buffer.dtype, Scope.LOCAL)
    value = build.cast(elements.load(src, (*outer, build.add(build.mul(piece, width), lane))), held.dtype)
    gather = ir.For(lane, build.const(width), (ir.Store(held, (lane,), value),), ir.LoopKind.VECTORIZED)
    there = ir.Address(dst.buffer, build.element(dst, (*outer, build.mul(piece, width))))
    store = isa.StoreToPeer(there, ir.Address(held, (build.ZERO,)), width * bits // 8, peer, barrier)
    emit(ir.Parallel(position, shape, (ir.Alloc(held), gather, store)))
    if barrier:
        _once(isa.BarrierArrive(barrier, build.const(math.prod(dst.dims) * bits // 8), peer))


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Any = None,
    cluster_mask: Any = None,
    remote_barrier: Any = None,
    eviction_policy: Any = None,
    coalesced_width: Any = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """`T.copy` to the block of rank `dst_block`, or for all the blocks of `cluster_mask`.

    The first counts as one arrival at that block's `remote_barrier` once it has landed. With no barrier, it has landed
    after the next `T.cluster_sync`. The second is made by every thread of the cluster, and waits.
    """
    copy = copy_statement(src, dst)
    if (dst_block is None) == (cluster_mask is None) or (dst_block is None and remote_barrier is not None):
        raise TileError("T.copy_cluster takes either `dst_block`, perhaps with `remote_barrier`, or `cluster_mask`")
    if dst_block is None:
        _to_several(copy, cluster_mask)
    else:
        barrier = None if remote_barrier is None else barriers.mbarrier_at(remote_barrier)
        _to_peer(copy, expr(dst_block, INT32), barrier)


NAMES: dict[str, object] = {"copy_cluster": copy_cluster}
