"""Loop fission for a formula of very many loads.

A vectorised loop loads all its operands first. Past a few hundred they no longer fit in registers, and the register
allocator's memory grows with their square. The frontend names the parts of a long formula, so it is cut at those names.
"""

from __future__ import annotations

from collections.abc import Callable

from tilecore.ir import Alloc, Body, Buffer, Expr, For, Let, Load, Scope, Stmt, Store, visit

__all__ = ["cut_at_names"]

#: A part ends once it has so many loads. A loop with at most twice as many stays whole.
_LOADS = 96


def cut_at_names(loop: For, may_come_first: Callable[[Load], bool]) -> tuple[list[Alloc], list[Body]] | None:
    """Arrays for each lane's named values, and the bodies of loops that do the same as this one when run in turn.

    Only the names at the start of the body are moved, and only while their loads may be made before the loop.
    """
    if len(visit.loads(operand for stmt in loop.body for operand in visit.operands(stmt))) <= 2 * _LOADS:
        return None
    carried: dict[Expr, Load] = {}
    parts: list[Body] = []
    part: list[Stmt] = []
    count = 0
    for stmt in loop.body[:-1]:
        if not isinstance(stmt, Let) or not all(map(may_come_first, loads := visit.loads([stmt.value]))):
            break
        array = Buffer(stmt.var.name, (loop.extent,), stmt.var.dtype, Scope.LOCAL)
        part.append(Store(array, (loop.var,), visit.substitute(stmt.value, carried), loc=stmt.loc))
        carried[stmt.var] = Load(array, (loop.var,))
        if (count := count + len(loads)) >= _LOADS:
            parts.append(tuple(part))
            part, count = [], 0
    if not parts:
        return None
    rest = (*part, *visit.substitute(loop.body[len(carried) :], carried))
    return [Alloc(element.buffer) for element in carried.values()], [*parts, rest]
