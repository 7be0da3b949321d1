"""Traces the function that a program gives to `T.reduce` or `T.scan`, once, into an `ir.Combiner`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, visit
from tilecore.language import values
from tilecore.language.builder import Kind, current
from tilecore.language.values import Value

Traced = tuple[ir.Combiner, tuple[ir.Expr, ...]]
_Known = dict[ir.Expr, ir.Expr]


def trace(function: Callable[..., Any], dtypes: Sequence[ir.DType], as_tuples: bool) -> Traced:
    """The combiner of operands of these types, and the values of the run-time scalars that it captures."""
    builder = current()
    loc, block = builder.loc, builder.open(Kind.BRANCH)
    left, right = (tuple(ir.Var(name, dtype) for dtype in dtypes) for name in ("left", "right"))
    builder.declare(*left, *right)
    returned = function(*(tuple(map(Value, side)) if as_tuples else Value(side[0]) for side in (left, right)))
    builder.loc = loc
    results = _results(returned, dtypes, as_tuples)
    builder.require_visible(*results)
    known: _Known = {}
    _evaluate(builder.close(block), known, own := set[ir.Buffer]())
    own_vars, captured = {*left, *right}, dict[ir.Expr, ir.Var]()
    results = [_resolved(result, known, own) for result in results]
    parts = visit.subexpressions(results, lambda part: not own_vars.isdisjoint(part.free))
    for part in parts:
        if isinstance(part, ir.Load | ir.Address):
            raise TileError(f"a combining function cannot index `{part.buffer.name}` by its operands")
    for part in (*results, *(operand for each in parts for operand in each.operands)):
        if own_vars.isdisjoint(part.free) and not isinstance(part, ir.Const):
            captured.setdefault(part, ir.Var("captured", part.dtype))
    closed = visit.substitute(tuple(results), captured)
    return ir.Combiner(left, right, closed, tuple(captured.values())), tuple(captured)


def _results(returned: Any, dtypes: Sequence[ir.DType], as_tuples: bool) -> list[ir.Expr]:
    """What the function returned, converted. A float, an integer and a bool cannot stand for each other."""
    given = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(given) != len(dtypes) or not all(map(values.is_scalar, given)):
        wanted = f"a tuple of {len(dtypes)} scalars, one for each tile" if as_tuples else "one scalar"
        found = f"{len(given)} values" if len(given) != len(dtypes) else values.describe(returned)
        raise TileError(f"the combining function must return {wanted}, but returns {found}")
    for number, (value, dtype) in enumerate(zip(given, dtypes, strict=True)):
        have = values.expr(value).dtype
        is_alike = (have.is_float, have.is_integer) == (dtype.is_float, dtype.is_integer)
        if not is_alike and type(value) is not int:
            which = f" as result {number}" if as_tuples else ""
            raise TileError(f"the combining function returns {have}{which}, but its tile holds {dtype}")
    return [values.expr(value, dtype) for value, dtype in zip(given, dtypes, strict=True)]


def _resolved(expr: ir.Expr, known: _Known, own: set[ir.Buffer], loc: ir.Loc | None = None) -> ir.Expr:
    for load in visit.loads([expr]):
        if load.buffer in own and load not in known:
            raise TileError(f"the combining function may read `{load.buffer.name}` before it has a value", loc)
    return visit.substitute(expr, known)


def _evaluate(body: ir.Body, known: _Known, own: set[ir.Buffer]) -> None:
    """Put in `known` the value of each name, and of the function's `own` variables. A branch becomes a choice."""
    for stmt in body:
        match stmt:
            case ir.Let(var, value):
                known[var] = _resolved(value, known, own, stmt.loc)
            case ir.Alloc(buffer, init) if buffer.scope is ir.Scope.LOCAL and not buffer.shape:
                own.add(buffer)
                known.update({} if init is None else {ir.Load(buffer, ()): _resolved(init, known, own, stmt.loc)})
            case ir.Store(buffer, _, value) if buffer in own:
                known[ir.Load(buffer, ())] = _resolved(value, known, own, stmt.loc)
            case ir.If(condition, then, otherwise):
                test, yes, no = _resolved(condition, known, own, stmt.loc), dict(known), dict(known)
                _evaluate(then, yes, own)
                _evaluate(otherwise, no, own)
                known.update((name, build.select(test, value, no[name])) for name, value in yes.items() if name in no)
            case ir.For() | ir.While():
                raise TileError("a combining function cannot hold a run-time loop; loop over a list instead", stmt.loc)
            case _:
                raise TileError(
                    "a combining function may only compute its results, and this has a side effect", stmt.loc
                )
