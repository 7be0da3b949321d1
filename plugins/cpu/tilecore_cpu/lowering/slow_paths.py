"""Notes on the code that will not run at the speed of vectors, each with its line and a remedy."""

from __future__ import annotations

from collections.abc import Iterator

from tilecore.analysis import Site, walk_at
from tilecore.ir import (
    Atomic,
    Buffer,
    CallExtern,
    For,
    Kernel,
    Launch,
    Load,
    Loc,
    Mode,
    Op,
    Parallel,
    Scope,
    Stmt,
    Store,
    Var,
    While,
    build,
    static,
    visit,
)
from tilecore.ir.dtypes import FLOAT64
from tilecore.ir.ops import OPS
from tilecore.ir.simplify import Facts
from tilecore_cpu.lowering.thread_runs import QUAD
from tilecore_cpu.lowering.vector_axes import Reach, narrowest, reaches
from tilecore_cpu.machine import LARGEST_TABLE
from tilecore_cpu.nodes import Multiply

Remark = tuple[str, Loc | None]

_LONG = 64  # iterations of a scalar loop that is worth a remark
_LARGE = 1 << 18  # elements of a tensor that one core takes long over


def of_loop(loop: Parallel, lanes: int, facts: Facts) -> Iterator[Remark]:
    """Remarks on a loop whose last axis becomes the lanes."""
    found = reaches(loop.body, loop.vars[-1], loop.extents[-1], narrowest(loop.extents[-1], lanes), facts)
    scattered = {
        (x.buffer, x.mode) for x, reach in found.items() if reach is Reach.SCATTERED and _matters(x.buffer, loop)
    }
    for stmt in visit.walk(loop.body):
        loc = stmt.loc or loop.loc
        for load in visit.loads(visit.operands(stmt)):
            if (load.buffer, Mode.READ) in scattered and not _is_transposed(load.buffer, loop):
                yield _scattered(load.buffer, "read"), loc
        if isinstance(stmt, Atomic) and stmt.buffer.scope is Scope.GLOBAL and not _adds_a_tile(stmt):
            yield (
                f"each update of `{stmt.buffer.name}` locks its cache line; sum in a tile first, and add that once",
                loc,
            )
        elif isinstance(stmt, Store) and stmt.buffer.dtype.bits < 8:
            yield f"`{stmt.buffer.name}` is written half a byte at a time; join the halves, and store bytes", loc
        elif isinstance(stmt, Store) and (stmt.buffer, Mode.WRITE) in scattered:
            yield _scattered(stmt.buffer, "written"), loc
        elif isinstance(stmt, CallExtern):
            yield f"`{stmt.name}` is called for one element at a time; the language's own functions take vectors", loc
        for op in visit.subexpressions(visit.operands(stmt)):
            if isinstance(op, Op) and op.dtype == FLOAT64 and not OPS[op.name].exact and op.name != "rsqrt":
                yield f"`{op.name}` of float64 calls the C library for each element; that of float32 takes vectors", loc


def _matters(buffer: Buffer | None, loop: Parallel) -> bool:
    """Whether a loop's scattered access to a buffer is slow, and is the user's to change."""
    if buffer is None or buffer.loc is None:  # the compiler's own buffers have no line
        return False
    is_table = 0 < (static(build.product(buffer.shape)) or 0) <= LARGEST_TABLE
    has_few_rows = buffer.scope is not Scope.GLOBAL and not all(map(static, loop.extents))
    return not is_table and not has_few_rows


def _adds_a_tile(update: Atomic) -> bool:
    """Whether an update's value is just an element of a tile, as the remedy would have it."""
    value = update.value.args[0] if isinstance(update.value, Op) and update.value.name == "cast" else update.value
    return isinstance(value, Var) or (isinstance(value, Load) and value.buffer.scope is Scope.SHARED)


def _scattered(buffer: Buffer, how: str) -> str:
    return (
        f"`{buffer.name}` is {how} one element at a time; let its last index grow by one from each iteration, "
        "or thread, to the next, and pack a power of two of fields in a word"
    )


def _is_transposed(buffer: Buffer, loop: Parallel) -> bool:
    """Whether the loop reads 32-bit elements of one row in fours, as `cpu-transpose-runs` leaves it."""
    loads = [x for x in visit.loads(x for stmt in loop.body for x in visit.operands(stmt)) if x.buffer is buffer]
    return (
        buffer.dtype.bits == 32 and bool(loads) and len(loads) % QUAD == 0 and len({x.indices[:-1] for x in loads}) == 1
    )


def of_launch(kernel: Kernel, launch: Launch) -> Iterator[Remark]:
    """Remarks on what stands outside the parallel loops."""
    sizes = [static(build.product(x.shape)) for x in visit.buffers(launch.body) if x.scope is Scope.GLOBAL]
    if static(build.product(launch.grid)) == 1 and any(size and size >= _LARGE for size in sizes):
        yield "this launch has one block, and so runs on one core; give the grid a few blocks for each core", launch.loc
    for stmt, site in walk_at(launch.body, Site.of(kernel, launch)):
        is_long = isinstance(stmt, For) and site.facts.range(stmt.extent)[1] >= _LONG
        if is_long and not any(isinstance(outer, Parallel) for outer in site.enclosing) and _is_scalar(stmt):
            message = "this loop runs without vectors, since an iteration may depend on another"
            yield f"{message}; use `T.Parallel`, a reduction or a scan", stmt.loc


def _is_scalar(loop: Stmt) -> bool:
    inner = [stmt for body in visit.bodies(loop) for stmt in visit.walk(body)]
    return not any(isinstance(stmt, Parallel | Multiply | For | While) for stmt in inner)
