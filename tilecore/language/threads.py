"""What single threads do: barriers, shuffles, votes, atomics, checks and printing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import attrs

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, ops
from tilecore.ir.dtypes import BOOL, INT32, UINT32
from tilecore.language import arrays, copies, loops, values
from tilecore.language.arrays import Array, Element, Slice
from tilecore.language.builder import current, emit
from tilecore.language.launch import WARP
from tilecore.language.values import Value

FULL_MASK = 0xFFFFFFFF

_ORDERS: dict[str | None, Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"]] = {
    None: "relaxed",
    "relaxed": "relaxed",
    "consume": "acquire",
    "acquire": "acquire",
    "release": "release",
    "acq_rel": "acq_rel",
    "seq_cst": "seq_cst",
}


def result_of(make: Callable[[ir.Var], ir.Stmt], dtype: ir.DType, hint: str = "result") -> Value:
    """Emit a statement that binds a variable, and return that variable."""
    var = current().fresh(hint, dtype)
    emit(make(var))
    return Value(var)


def _mask(given: Any) -> ir.Expr | None:
    mask = values.expr(FULL_MASK if given is None else given, UINT32)
    return None if ir.static(mask) == FULL_MASK else mask


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """Wait for the block's threads or, at a numbered barrier, for `arrive_count` of them."""
    count = None if arrive_count is None else values.integer(arrive_count, "arrive_count")
    if count is not None and (count < 1 or count % WARP):
        raise TileError(f"arrive_count must be a positive multiple of {WARP}, not {count}")
    barrier = (
        None
        if barrier_id is None and count is None
        else values.expr(barrier_id if barrier_id is not None else 0, INT32)
    )
    if barrier is not None and not 0 <= (ir.static(barrier) or 0) < 16:
        raise TileError(f"barrier_id is 0 to 15, not {barrier_id}")
    emit(ir.Sync(barrier, count))


def sync_warp(mask: Any = None) -> None:
    """Wait for the lanes of the warp."""
    emit(ir.SyncWarp(_mask(mask)))


def thread_return() -> None:
    """End the calling thread."""
    if current().in_parallel:
        raise TileError("a thread cannot end inside T.Parallel, where it may have other iterations to run")
    emit(ir.Jump("return"))


def _shuffle(kind: Literal["index", "xor", "up", "down"], value: Any, lane: Any, width: Any, mask: Any) -> Value:
    sent, span = values.expr(value), values.integer(width, "`width`")
    if span not in (1, 2, 4, 8, 16, 32):
        raise TileError(f"a shuffle's width is a power of two up to {WARP}, not {span}")
    source = build.cast(values.index(lane, "a lane"), INT32)
    return result_of(lambda var: ir.Shuffle(var, kind, sent, source, span, _mask(mask)), sent.dtype, "shuffled")


def shfl_sync(value: Any, srcLane: Any, width: int = WARP, mask: Any = FULL_MASK) -> Value:
    """`value`, as lane `srcLane` of the caller's group of `width` lanes has it."""
    return _shuffle("index", value, srcLane, width, mask)


def shfl_xor(value: Any, delta: Any, width: int = WARP, mask: Any = FULL_MASK) -> Value:
    """`value`, as lane `lane ^ delta` has it."""
    return _shuffle("xor", value, delta, width, mask)


def shfl_down(value: Any, delta: Any, width: int = WARP, mask: Any = FULL_MASK) -> Value:
    """`value`, as lane `lane + delta` has it; the caller's own past the end of its group."""
    return _shuffle("down", value, delta, width, mask)


def shfl_up(value: Any, delta: Any, width: int = WARP, mask: Any = FULL_MASK) -> Value:
    """`value`, as lane `lane - delta` has it; the caller's own before the start of its group."""
    return _shuffle("up", value, delta, width, mask)


def _warp_reduction(op: str) -> Callable[[Any], Value]:
    def function(value: Any) -> Value:
        """Combine a value over the 32 lanes of the warp. Every lane gets the result."""
        total = Value(values.expr(value))
        for delta in (16, 8, 4, 2, 1):
            total = Value(current().let(total.expr, "partial"))
            total = values.apply(op, total, shfl_xor(total, delta))
        return total

    return function


warp_reduce_sum, warp_reduce_max, warp_reduce_min = map(_warp_reduction, ("add", "max", "min"))
warp_reduce_bitand, warp_reduce_bitor = map(_warp_reduction, ("bit_and", "bit_or"))


def any_sync(predicate: Any, mask: Any = FULL_MASK) -> Value:
    """Whether the predicate holds in any lane."""
    return result_of(lambda var: ir.Vote(var, "any", values.condition(predicate), _mask(mask)), BOOL)


def all_sync(predicate: Any, mask: Any = FULL_MASK) -> Value:
    """Whether the predicate holds in every lane."""
    return result_of(lambda var: ir.Vote(var, "all", values.condition(predicate), _mask(mask)), BOOL)


def ballot_sync(predicate: Any, mask: Any = FULL_MASK) -> Value:
    """A uint32 with a bit set for each lane in which the predicate holds."""
    return result_of(lambda var: ir.Vote(var, "ballot", values.condition(predicate), _mask(mask)), UINT32)


def match_any_sync(value: Any, mask: Any = FULL_MASK) -> Value:
    """A uint32 with a bit set for each lane that has the same value."""
    return result_of(lambda var: ir.Vote(var, "match", values.expr(value), _mask(mask)), UINT32)


def _atomic(op: str, dst: Any, value: Any, memory_order: str | None, return_prev: bool, bulk: bool = False) -> Any:
    if memory_order not in _ORDERS:
        raise TileError(f"memory_order is one of {', '.join(filter(None, _ORDERS))}, not {memory_order!r}")
    tile = arrays.region(dst)
    buffer = tile.buffer
    if op in ops.OPS and buffer.dtype.kind not in ops.OPS[op].kinds:
        raise TileError(f"`{buffer.name}` holds {buffer.dtype}, which this atomic operation does not take")
    if values.is_scalar(value) and (isinstance(dst, Element) or not isinstance(value, Element)):
        term = values.expr(value, buffer.dtype)
        if not (tile := arrays.squeezed(tile)).shape:
            old = current().fresh("previous", buffer.dtype) if return_prev else None
            emit(ir.Atomic(op, buffer, tile.starts, term, old, _ORDERS[memory_order]))
            return None if old is None else Value(old)
        if not return_prev:
            position, finish = loops.Parallel(*dst.shape).begin()
            _atomic(op, dst[position], value, memory_order, return_prev)
            return finish()
    if return_prev:
        raise TileError("`return_prev` needs a single element, not a tile")
    return copies.issue(attrs.evolve(copies.copy_statement(value, dst, disable_tma=not bulk), combine=op))


def atomic_add(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, use_tma: bool = False
) -> Any:
    """Add to an element, or to each element of a tile, indivisibly."""
    return _atomic("add", dst, value, memory_order, return_prev, use_tma)


def atomic_max(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Raise an element, or each element of a tile, to at least a value, indivisibly."""
    return _atomic("max", dst, value, memory_order, return_prev)


def atomic_min(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Lower an element, or each element of a tile, to at most a value, indivisibly."""
    return _atomic("min", dst, value, memory_order, return_prev)


def atomic_or(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Set bits of an element, or of each element of a tile, indivisibly."""
    return _atomic("bit_or", dst, value, memory_order, return_prev)


def _atomic_vector(count: int) -> Callable[[Element, Element], None]:
    def function(dst: Element, value: Element) -> None:
        """Add consecutive elements, which start at `value`, to those that start at `dst`."""
        lanes = [arrays.region(dst), arrays.region(value)]
        lane, finish = loops.vectorized(count).begin()
        target, source = (Element(Array(x.buffer), (*x.starts[:-1], build.add(x.starts[-1], lane.expr))) for x in lanes)
        atomic_add(target, source)
        finish()

    return function


atomic_addx2, atomic_addx4 = _atomic_vector(2), _atomic_vector(4)


def atomic_load(src: Element, memory_order: str = "seq_cst") -> Any:
    """Read an element that other threads update."""
    return _atomic("add", src, 0, memory_order, return_prev=True)


def atomic_store(dst: Element, src: Any, memory_order: str = "seq_cst") -> None:
    """Write an element that other threads read or update."""
    _atomic("exchange", dst, Value(values.expr(src)), memory_order, return_prev=False)


def assume(condition: Any) -> None:
    """Promise that a condition holds from here to the end of the enclosing body."""
    if (test := values.condition(condition)) is not build.TRUE:
        emit(ir.Assume(test))


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stop the kernel, with a message, if a condition fails at run time."""
    if (test := values.condition(condition)) is not build.TRUE:
        emit(ir.Assert(test, str(msg) or str(test)))


def print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Print a scalar from every thread that gets here, or each element of a buffer once."""
    label = f"{msg}: " if msg else ""
    if obj is None or isinstance(obj, str):
        emit(ir.Print((f"{label}{obj}" if obj else msg,)))
    elif not isinstance(obj, Array | Slice):
        emit(ir.Print((label, values.expr(obj))))
    else:
        tile = arrays.region(obj)
        position, finish = (loops.grid if copies.is_per_thread(tile) else loops.Parallel)(*obj.shape).begin()
        element = obj[position]
        indices = [part for index in element.indices for part in (", ", index)][1:]
        emit(ir.Print((f"{label}{tile.buffer.name}[", *indices, "] = ", element.expr)))
        finish()
