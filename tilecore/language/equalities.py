"""What the integer names and variables of a trace are known to equal, by value numbering over straight-line code.

After `v = T.alloc_var("int32", 16 * k)` and `end = v + 16`, the slice `s[16 * k : end]` has 16 elements. Each value
that a variable takes gets a symbol, and a name or a symbol remembers its definition in terms of earlier ones.
"""

from __future__ import annotations

from tilecore import ir
from tilecore.ir import visit
from tilecore.ir.linear import Linear

#: How many definitions deep `length` looks.
_DEPTH = 8


def _is_variable(buffer: ir.Buffer) -> bool:
    return buffer.scope is ir.Scope.LOCAL and not buffer.shape and buffer.base is None and buffer.dtype.is_integer


class Equalities:
    """The builder tells it of each statement, in order."""

    def __init__(self) -> None:
        self._definitions: dict[ir.Var, ir.Expr] = {}
        self._symbols: dict[ir.Buffer, ir.Var] = {}  # for what each variable holds now

    def forget_variables(self) -> None:
        """Control can reach this point by several paths."""
        self._symbols.clear()

    def note(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Let(var, value):
                self._define(var, value)
            case ir.Store(buffer, _, value) | ir.Alloc(buffer, ir.Expr() as value) if _is_variable(buffer):
                self._define(symbol := ir.Var(buffer.name, buffer.dtype), value)
                self._symbols[buffer] = symbol
            case _ if self._symbols:
                for effect in (effect for effect in visit.effects(stmt) if effect.mode is not ir.Mode.READ):
                    if effect.region is None:
                        self.forget_variables()
                    else:
                        self._symbols.pop(effect.region.buffer.root, None)

    def length(self, expr: ir.Expr) -> ir.Expr:
        """The constant that a length equals here, if it is positive, or else the expression itself."""
        known = self._numbered(expr)
        for _ in range(_DEPTH):
            definitions = {var: self._definitions[var] for var in known.free if var in self._definitions}
            known = Linear.of(visit.substitute(known, definitions)).expr()
        return known if (ir.static(known) or 0) > 0 else expr

    def _define(self, var: ir.Var, value: ir.Expr) -> None:
        if var.dtype.is_integer and (numbered := self._numbered(value)).pure:
            self._definitions[var] = numbered

    def _numbered(self, expr: ir.Expr) -> ir.Expr:
        loads = [load for load in visit.loads([expr]) if _is_variable(load.buffer)]
        fresh = {load: ir.Var(load.buffer.name, load.dtype) for load in loads}
        return visit.substitute(expr, {load: self._symbols.setdefault(load.buffer, fresh[load]) for load in loads})
