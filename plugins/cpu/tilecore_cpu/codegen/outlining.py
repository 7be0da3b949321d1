"""Outlining: a body of very many loops becomes calls to functions that hold a few each.

LLVM analyses a loop under the conditions of all the loops before it, so its time is quadratic in a function's loops.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tilecore.ir import Body, For, MakeTensor, Scope, Stmt, While, visit
from tilecore_cpu.codegen.assembly import Function, Value
from tilecore_cpu.codegen.frames import Frame

#: A body with at most twice so many loops stays whole, and an outlined part has about so many.
_LOOPS = 32


@visit.memoised
def _count_loops(stmt: Stmt) -> int:
    return isinstance(stmt, For | While) + sum(_count_loops(inner) for body in visit.bodies(stmt) for inner in body)


def parts(body: Body) -> Iterator[tuple[Body, bool]]:
    """Cut a body into consecutive parts, and say of each whether to outline it. Those bind nothing for later ones."""
    start = loops = 0
    for position, stmt in enumerate(body if sum(map(_count_loops, body)) > 2 * _LOOPS else ()):
        count = _count_loops(stmt)
        binds = not visit.bodies(stmt) and visit.bound(stmt)
        if binds or count > _LOOPS or visit.find(stmt, MakeTensor):
            yield body[start:position], loops > 0
            yield (stmt,), False
            start, loops = position + 1, 0
        elif (loops := loops + count) >= _LOOPS:
            yield body[start : position + 1], True
            start, loops = position + 1, 0
    yield body[start:], False


@contextlib.contextmanager
def outlined(frame: Frame, part: Body) -> Iterator[Frame]:
    """The frame of a new function, in which to write `part`. The frame's own function then calls it."""
    caller, buffers = frame.function, visit.buffers(part)
    roots = dict.fromkeys(buffer.root for buffer in buffers)
    sizes = {var for buffer in buffers for size in (*buffer.shape, *(buffer.strides or ())) for var in size.free}
    free = visit.free_vars(part) | (sizes & frame.vars.keys())
    args = {var: value for var, value in frame.vars.items() if var in free and not value.is_constant}
    variables = {var: Value(f"%value{n}", value.element, value.lanes) for n, (var, value) in enumerate(args.items())}
    pointers = {root: Value(f"%buffer{n}", "ptr") for n, root in enumerate(roots)}
    params = [*map(str, variables.values())]
    for root, pointer in pointers.items():
        params.append(str(pointer) if root.scope is Scope.GLOBAL else f"ptr noalias align 64 {pointer.name}")
    inner = Frame(Function(caller.module, f"tilecore.part{len(caller.module.functions)}", "i64", params))
    inner.vars = {var: frame.vars[var] for var in free} | variables
    inner.pointers, inner.on_stack = pointers, frame.on_stack
    yield inner
    inner.function.line("ret i64 0")
    given = [*args.values(), *(frame.pointers[root] for root in roots)]
    caller.return_unless_zero(caller.call(inner.function.name, given, "i64"))
