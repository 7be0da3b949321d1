"""What the lanes of a warp do together: shuffles, votes, `__syncwarp`, `ldmatrix` and `stmatrix`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilecore import ir
from tilecore.errors import CheckError
from tilecore.ir import Expr, Loc, build
from tilecore.ir.dtypes import BOOL, INT32, UINT32
from tilecore.ir.semantics import Array, numpy_dtype
from tilecore_cuda import isa
from tilecore_cuda.sim.expressions import Expressions, to_chunks
from tilecore_cuda.sim.state import Action, Evaluate, Strand, name_threads


def require_whole(strand: Strand, size: int, instruction: str, loc: Loc | None) -> None:
    """An `.aligned` instruction is run by all of a warp, or of a warpgroup, or by none of it."""
    threads = strand.threads
    if type(strand.lanes) is slice and strand.lanes.start % size == strand.lanes.stop % size == 0:
        return
    if strand.turns is not None:
        threads = threads[strand.turns == strand.turns[0]]
    partial = threads[np.bincount(threads // size)[threads // size] < size]
    if len(partial):
        unit = "warp" if size == 32 else "warpgroup"
        message = (
            f"{instruction} needs a whole {unit}, but of theirs only {name_threads(partial)} of {strand.block.name}"
        )
        raise CheckError(f"deadlock: {message} get there", loc)


def _by_warp(threads: Array, values: Array | bool) -> Array:
    """For each warp, a bit for each of these lanes whose value is true."""
    bits = np.bincount(threads >> 5, (1 << (threads & 31)) * values, 32)
    return bits.astype(np.int64)


def _participants(code: Expressions, mask: Expr | None, instruction: str) -> Evaluate:
    """For each thread, the lanes that it meets. Every live lane that a mask names must be present."""
    named, loc = code.value(build.const(-1, UINT32) if mask is None else build.cast(mask, UINT32)), code.loc

    def participants(strand: Strand) -> Array:
        threads, lanes = strand.threads, strand.each(named(strand)).astype(np.int64)
        if len(threads) == len(strand.block.live) and mask is None and len(threads) % 32 == 0:
            return lanes
        present, live = (_by_warp(some, True)[threads >> 5] for some in (threads, strand.block.live.nonzero()[0]))
        if (stuck := (lanes & live & ~present != 0) | (lanes >> (threads & 31) & 1 == 0)).any():
            who = f"{name_threads(threads[stuck])} of {strand.block.name}"
            raise CheckError(f"deadlock: at a {instruction}, {who} do not meet the lanes that its mask names", loc)
        result: Array = lanes & present
        return result

    return participants


def _sync_warp(code: Expressions, stmt: ir.SyncWarp) -> Action:
    participants = _participants(code, stmt.mask, "sync_warp")

    def sync(strand: Strand) -> None:
        order = strand.block.order
        for chosen, _ in strand.agreeing(strand.threads >> 5, participants(strand)):
            order.acquire(strand.among(chosen), order.release(strand.among(chosen), {}))

    return sync


def _shuffle(code: Expressions, stmt: ir.Shuffle) -> Action:
    participants = _participants(code, stmt.mask, "shuffle")
    value, operand = code.value(stmt.value), code.value(build.cast(stmt.lane, INT32))
    assign, width, held = code.bind(stmt.result), stmt.width, numpy_dtype(stmt.result.dtype)
    origin = f"the value of a lane that takes no part in the shuffle at {code.loc.quote() if code.loc else '?'}"

    def shuffle(strand: Strand) -> None:
        threads, lane = strand.threads, strand.threads & 31
        values, doubt, by = strand.each(value(strand)), strand.doubt, operand(strand) & 31
        first = lane & -width
        source = {"index": first | by & width - 1, "xor": lane ^ by, "up": lane - by, "down": lane + by}[stmt.kind]
        source = np.where(source >= first if stmt.kind == "up" else source < first + width, source, lane)
        rows = threads.searchsorted(threads - lane + source).clip(max=len(threads) - 1)
        strand.doubt = None if doubt is None else doubt[rows]
        if (absent := participants(strand) >> source & 1 == 0).any():
            strand.suspect(absent * np.uint8(strand.block.grid.doubts.number(origin)))
        assign(strand, values[rows].astype(held, copy=False))

    return shuffle


def _vote(code: Expressions, stmt: ir.Vote) -> Action:
    participants = _participants(code, stmt.mask, "vote")
    value = code.value(stmt.value if stmt.kind == "match" else build.cast(stmt.value, BOOL))
    assign, held = code.bind(stmt.result), numpy_dtype(stmt.result.dtype)

    def vote(strand: Strand) -> None:
        threads, lanes, values = strand.threads, participants(strand), value(strand)
        if stmt.kind == "match":
            data = to_chunks(strand, values, stmt.value.dtype).data
            alike = (data[:, None] == data).all(2) & (threads[:, None] >> 5 == threads >> 5)
            ballot = alike @ (1 << (threads & 31)) & lanes
        else:
            ballot = _by_warp(threads, values)[threads >> 5] & lanes
        if strand.doubt is not None:
            worst = np.zeros(32, np.uint8)
            np.maximum.at(worst, threads >> 5, strand.doubt)
            strand.doubt = worst[threads >> 5]
        assign(strand, (ballot == lanes if stmt.kind == "all" else ballot).astype(held))

    return vote


def _matrix_move(code: Expressions, stmt: isa.MatrixMove) -> Action:
    """Lanes `8j` to `8j + 7` give the rows of matrix `j`. Lane `4r + c` holds items `2c` and `2c + 1` of row `r`."""
    registers, (storage, index, site), count = code.place(stmt.registers), code.place(stmt.row), stmt.count
    held, in_row = 32 * count // stmt.registers.buffer.dtype.bits, 128 // stmt.row.buffer.dtype.bits
    # A lane's register is one chunk of a row, or two if transposed. The access counts as that lane's own.
    bits, lane = 16 if stmt.transposed else 32, np.arange(32)[:, None, None]
    row, chunk = (lane % 4 * 2 + np.arange(2), lane // 4) if stmt.transposed else (lane // 4, lane % 4)
    row = row + 8 * np.arange(count)[:, None]

    def move(strand: Strand) -> None:
        require_whole(strand, 32, "stmatrix" if stmt.store else "ldmatrix", site.loc)
        memory, giving = storage(strand), strand.threads & 31 < 8 * count
        rows = memory.locate(strand.each(index(strand))[giving], in_row, strand.threads[giving], site)
        chunks = (rows.reshape(-1, 8 * count)[:, row] * (128 // bits) + chunk).ravel()
        actor = strand.block.order.actor(strand.threads.repeat(count * 32 // bits))
        if stmt.store:
            values = registers.load(strand, held)
            memory.write(chunks, bits, values.arranged(lambda x: x.reshape(-1, bits // 8)), actor, site)
        else:
            values = memory.read(chunks, bits, actor, site)
            registers.store(strand, held, values.arranged(lambda x: x.reshape(-1, 4 * count)))

    return move


ACTIONS: dict[type, Callable[[Expressions, Any], Action]] = {
    ir.SyncWarp: _sync_warp,
    ir.Shuffle: _shuffle,
    ir.Vote: _vote,
    isa.MatrixMove: _matrix_move,
}
