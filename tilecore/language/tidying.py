"""What a careful author would do with the temporaries of tile expressions, once a launch's whole body is known."""

from __future__ import annotations

import collections

import attrs

from tilecore import ir
from tilecore.analysis import Footprint
from tilecore.ir import visit


def with_fragments_reused(body: ir.Body, made: set[ir.Buffer]) -> ir.Body:
    """Compute a temporary in place of one that its loop is the last to read: `p = T.exp(s)` overwrites `s`."""
    uses = collections.Counter(root for stmt in visit.walk(body) for root in Footprint.own(stmt).touched)
    operands = visit.subexpressions(operand for stmt in visit.walk(body) for operand in visit.operands(stmt))
    made = made - {view.root for view in visit.buffers(body) if view.base}
    made -= {expr.buffer for expr in operands if isinstance(expr, ir.Address)}
    homes: dict[ir.Buffer, ir.Buffer] = {}
    for part in (body, *(inner for stmt in visit.walk(body) for inner in visit.bodies(stmt))):
        allocated = {stmt.buffer for stmt in part if isinstance(stmt, ir.Alloc)} & made
        left = collections.Counter(
            root for s in visit.walk(part if allocated else ()) for root in Footprint.own(s).touched
        )
        own = {buffer for buffer in allocated if left[buffer] == uses[buffer]}  # nothing outside this body uses them
        for before, stmt in zip(part, part[1:] if own else (), strict=False):
            left.subtract(root for each in visit.walk(stmt) for root in Footprint.own(each).touched)
            match before, stmt:
                case ir.Alloc(new), ir.Parallel(body=(ir.Store(buffer) as store,)) if new is buffer and new in own:
                    dying = (old for old in _read_in_place(store) if old in own and not left[old])
                    if (old := next(dying, None)) is not None:
                        homes[new] = homes.get(old, old)
    return visit.substitute(
        visit.rewrite(body, lambda s: () if isinstance(s, ir.Alloc) and s.buffer in homes else None), homes
    )


def _read_in_place(store: ir.Store) -> list[ir.Buffer]:
    """The buffers, like the one stored to, of which a store reads just the element at its own indices."""
    new, loads = store.buffer, visit.loads([store.value])
    elsewhere = {load.buffer for load in loads if load.indices != store.indices}
    buffers = (load.buffer for load in loads if load.buffer not in elsewhere)
    return [old for old in buffers if (old.shape, old.dtype, old.scope) == (new.shape, new.dtype, new.scope)]


def with_loads_hoisted(loop: ir.Stmt, staged: set[ir.Buffer]) -> ir.Body | None:
    """Load once, before a loop, an operand that is the same in each iteration, as attention's queries are."""
    if not isinstance(loop, ir.For) or (uses := Footprint.of(loop)).writes(ir.Scope.GLOBAL) or uses.orders_memory:
        return None

    def is_invariant(copy: ir.Copy) -> bool:
        operands = visit.operands(copy)
        is_known = copy.src.buffer.root not in uses.declared
        return is_known and all(each.pure and uses.bound.isdisjoint(each.free) for each in operands)

    moved = {s.dst.buffer for s in loop.body if isinstance(s, ir.Copy) and s.dst.buffer in staged and is_invariant(s)}

    def is_moved(stmt: ir.Stmt) -> bool:
        return (stmt.buffer if isinstance(stmt, ir.Alloc) else isinstance(stmt, ir.Copy) and stmt.dst.buffer) in moved

    rest = tuple(stmt for stmt in loop.body if not is_moved(stmt))
    return (*filter(is_moved, loop.body), attrs.evolve(loop, body=rest)) if moved else None
