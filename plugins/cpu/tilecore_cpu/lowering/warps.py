"""Shuffles and votes, as exchanges through shared arrays between threads that run in lockstep."""

from __future__ import annotations

from tilecore.ir import (
    WARP,
    Atomic,
    Body,
    Buffer,
    DType,
    Expr,
    For,
    Let,
    Load,
    Parallel,
    Scope,
    Shuffle,
    Store,
    Var,
    Vote,
    build,
    static,
)
from tilecore.ir.dtypes import BOOL, INT32, UINT32
from tilecore_cpu.lowering.variables import assign, variable


def _board(name: str, size: int, dtype: DType) -> Buffer:
    return Buffer(name, (build.const(size),), dtype, Scope.SHARED)


def _posted(value: Expr, thread: Var, threads: int) -> tuple[Buffer, Store]:
    board = _board("exchanged", -(-threads // WARP) * WARP, value.dtype)
    return board, Store(board, (thread,), value)


def shuffle(stmt: Shuffle, thread: Var, threads: int) -> Body:
    board, post = _posted(stmt.value, thread, threads)
    own, operand = build.floormod(thread, stmt.width), build.floormod(build.cast(stmt.lane, INT32), WARP)
    first = build.mul(build.floordiv(thread, stmt.width), stmt.width)
    if stmt.kind == "index":
        source = build.add(first, build.floormod(operand, stmt.width))
    elif stmt.kind == "xor" and 0 < (mask := static(operand) or 0) < stmt.width:
        # As a sum, so that the part which differs between a vector's lanes is seen to be a fixed pattern.
        bits = [1 << at for at in range(mask.bit_length()) if mask >> at & 1]
        flips = (build.mul(build.floormod(build.floordiv(thread, bit), 2), -2 * bit) for bit in bits)
        source = build.total([thread, mask, *flips])
    else:
        source = build.op({"up": "sub", "down": "add", "xor": "bit_xor"}[stmt.kind], thread, operand)
        inside = build.le(operand, own) if stmt.kind == "up" else build.lt(source, build.add(first, stmt.width))
        source = build.select(inside, source, thread)
    return post, Let(stmt.result, Load(board, (source,)))


def _bit(condition: Expr, lane: Expr) -> Expr:
    return build.op("shl", build.cast(condition, UINT32), build.cast(lane, UINT32))


def _ballot(condition: Expr, mask: Expr | None, thread: Var, threads: int) -> tuple[Expr, Body]:
    """The lanes of this thread's warp that are here, are in the mask and meet a condition."""
    words, each, warp = _board("ballots", -(-threads // WARP), UINT32), Var("warp", INT32), build.floordiv(thread, WARP)
    clear = Parallel((each,), words.shape, (Store(words, (each,), build.const(0, UINT32)),))
    vote = Atomic("bit_or", words, (warp,), _bit(condition, build.floormod(thread, WARP)))
    result = Load(words, (warp,))
    return result if mask is None else build.op("bit_and", result, build.cast(mask, UINT32)), (clear, vote)


def vote(stmt: Vote, thread: Var, threads: int) -> Body:
    if stmt.kind != "match":
        aye = build.cast(stmt.value, BOOL)
        ballot, poll = _ballot(build.negate(aye) if stmt.kind == "all" else aye, stmt.mask, thread, threads)
        result = {"ballot": ballot, "any": build.ne(ballot, 0), "all": build.eq(ballot, 0)}[stmt.kind]
        return *poll, Let(stmt.result, result)
    present, poll = _ballot(build.TRUE, stmt.mask, thread, threads)
    board, post = _posted(build.bitcast(stmt.value, DType(f"uint{stmt.value.dtype.bits}")), thread, threads)
    lane, (alike, declaration) = Var("lane", INT32), variable("alike", UINT32, 0)
    other = Load(board, (build.add(build.mul(build.floordiv(thread, WARP), WARP), lane),))
    compare = assign(alike, build.op("bit_or", alike, _bit(build.eq(other, Load(board, (thread,))), lane)))
    search = For(lane, build.const(WARP), (compare,))
    return *poll, post, *declaration, search, Let(stmt.result, build.op("bit_and", alike, present))
