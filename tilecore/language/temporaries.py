"""The buffers and statements that tile expressions add to a launch.

A temporary is written once, by statements that touch nothing else. So they can be put back at the place where a value
was made, as the snapshots of scalars are, and do not count as a change of memory.
"""

from __future__ import annotations

import attrs

from tilecore import ir
from tilecore.errors import Loc, TileError
from tilecore.ir import visit
from tilecore.ir.formulas import AXES, Emit
from tilecore.language import limits
from tilecore.language.builder import Kind, OpenLaunch, Position, current


@attrs.define
class _Record:
    """What a launch's tile expressions need done once its whole body is known."""

    #: The scalars that they use, each with a line that does.
    scalars: dict[ir.Expr, Loc] = attrs.Factory(dict)
    #: The shared tiles that hold a tensor's slice for a GEMM.
    staged: set[ir.Buffer] = attrs.Factory(set)
    #: Every temporary, including those that have since been named.
    made: set[ir.Buffer] = attrs.Factory(set)


def _record() -> _Record:
    launch = current().launch
    if _Record not in launch.memory:
        record = launch.memory[_Record] = _Record()
        launch.finishers.append(lambda body: _finished(body, launch, record))
    return launch.memory[_Record]  # type: ignore[no-any-return]


def require_collective(stmt: ir.Stmt, position: Position) -> None:
    """Refuse a part of a tile expression unless the block's threads can carry it out together."""
    block, _, loc = position
    if not block.is_open:
        raise TileError("this tile was made in a run-time loop or branch that has ended; carry it out in a T.zeros")
    if not any(outer.kind is Kind.LAUNCH for outer in block.outwards()):
        raise TileError("tiles can be computed only inside a `with T.Kernel(...)` block", loc)
    if any(outer.kind is Kind.PARALLEL for outer in block.outwards()):
        raise TileError("a block's threads compute a tile together, so not inside T.Parallel; index its elements", loc)
    exprs = [operand for each in visit.walk(stmt) for operand in visit.operands(each)]
    own = [load for load in visit.loads(exprs) if load.buffer.scope is ir.Scope.LOCAL]
    outer = visit.free_vars(stmt).difference(AXES)
    current().require_visible(*outer)
    current().require_final(exprs, loc)
    for scalar in (*outer, *(load for load in own if load.free <= outer)):
        _record().scalars.setdefault(scalar, loc)


def emitter(position: Position) -> Emit:
    """What places the statements that compute temporaries."""
    builder = current()

    def emit(stmt: ir.Stmt) -> None:
        require_collective(stmt, position)
        if isinstance(stmt, ir.Alloc):
            if (buffer := stmt.buffer).nbytes > limits.MAX_TILE_BYTES:
                message = (
                    f"a tile holds at most {limits.MAX_TILE_BYTES} bytes, and one of shape {buffer.dims} needs more"
                )
                raise TileError(message, position[2])
            object.__setattr__(buffer, "loc", position[2])  # nobody outside the trace has seen it yet
            builder.launch.frozen[buffer] = position[0]
            builder.await_name(buffer)
            _record().made.add(buffer)
        elif isinstance(stmt, ir.Copy) and stmt.src.buffer.scope is ir.Scope.GLOBAL:
            _record().staged.add(stmt.dst.buffer)
        builder.insert(stmt, *position)

    return emit


def _finished(body: ir.Body, launch: OpenLaunch, record: _Record) -> ir.Body:
    from tilecore.analysis import Uniformity  # which a program with no tile expression never loads while it is traced
    from tilecore.language.tidying import with_fragments_reused, with_loads_hoisted

    uniformity = Uniformity.of(attrs.evolve(launch.header, body=body))
    if varying := [loc for scalar, loc in record.scalars.items() if uniformity.varies(scalar)]:
        raise TileError(
            "a block's threads compute a tile together, but this uses a value or an index on which they may differ; "
            "for a thread's own elements, write a loop",
            min(varying, key=lambda loc: loc.line),
        )
    body = with_fragments_reused(body, record.made.difference(launch.header.layouts))
    return visit.rewrite(body, lambda stmt: with_loads_hoisted(stmt, record.staged))
