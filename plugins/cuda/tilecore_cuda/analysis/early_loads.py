"""Loads that a kernel starts before a barrier, and needs only after it.

ptxas moves a load down towards its first use, past barriers too. A block that reads two rows and reduces the first then
waits for memory twice. It moves no load out of its basic block, so the generator ends one after such loads.
"""

from __future__ import annotations

from tilecore.analysis import Footprint
from tilecore.ir import Alloc, Body, Buffer, For, If, Let, Load, Move, Op, Scope, Stmt, Store, Sync, visit


def early_loads(body: Body) -> set[int]:
    """For each barrier of a body, the position of the last load into registers that nothing has read by then."""
    if not any(isinstance(stmt, Sync) for stmt in body):
        return set()
    waiting: dict[Buffer, int] = {}
    found: set[int] = set()
    for position, stmt in enumerate(body):
        if isinstance(stmt, Sync):
            found.update([max(waiting.values())] if waiting else [])
            waiting.clear()
        elif (only_loads := _only_loads(stmt)) or waiting:
            own = Footprint.of(stmt)
            if only_loads and any(root and root.scope is Scope.GLOBAL for root in own.read):
                waiting |= {root: position for root in own.written if root}
            waiting = {root: filled for root, filled in waiting.items() if root not in own.read}
    return found


def _only_loads(stmt: Stmt) -> bool:
    """Whether a statement does nothing but fill registers with elements."""
    match stmt:
        case Move(dst=place):
            return place.buffer.scope is Scope.LOCAL and stmt.src.buffer.scope is Scope.GLOBAL
        case Store(array, _, Load() | Op("cast", (Load(),))):
            return array.scope is Scope.LOCAL
        case For() | If():
            parts = (each for inner in visit.bodies(stmt) for each in inner)
            return all(isinstance(each, Alloc | Let) or _only_loads(each) for each in parts)
    return False
