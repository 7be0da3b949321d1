"""Activity analysis: which values and tensors depend on the inputs whose gradients are wanted."""

from __future__ import annotations

from collections.abc import Iterable

from tilecore import ir
from tilecore.ir import Buffer, Expr, Load, Var, visit
from tilecore_autodiff.errors import NotDifferentiableError
from tilecore_autodiff.graph.steps import Loop, Map, Step, Steps, Write
from tilecore_autodiff.graph.traversal import walk
from tilecore_autodiff.reverse import formulas


class Activity:
    """The active values, root tensors and scalar parameters. `spread` adds those that some steps make active."""

    def __init__(self, sources: Iterable[Buffer | Var]) -> None:
        self._active = set(sources)

    def __contains__(self, item: Buffer | Var | Load) -> bool:
        return (item.buffer.root if isinstance(item, Load) else item) in self._active

    def add(self, values: Iterable[Buffer]) -> None:
        self._active.update(values)

    def reaches(self, expr: Expr) -> bool:
        return formulas.is_active(expr, self.__contains__)

    def spread(self, body: Steps) -> None:
        count = None
        while count != (count := len(self._active)):
            for step in walk(body):
                self._active.update(each for each in self._made_active(step) if each.dtype.is_float)

    def _made_active(self, step: Step) -> Iterable[Buffer]:
        if isinstance(step, Loop):
            return [v for c in step.carries if c.init in self or c.next in self for v in (c.param, c.out)]
        if isinstance(step, Map) and step.detached:
            return ()
        if any(operand in self for operand in step.operands) or any(map(self.reaches, step.formulas)):
            return [step.tensor.root] if isinstance(step, Write) else step.outs
        return ()

    def check_bits(self, name: str, body: Steps) -> None:
        """Refuse steps that use the bits of an active float, whose gradient would be lost without a trace."""
        for step in walk(body):
            views = [load.buffer for load in step.loads] + ([step.tensor] if isinstance(step, Write) else [])
            is_viewed = any(view.dtype != view.root.dtype and view.root in self for view in views)
            casts = [x for x in visit.subexpressions(step.formulas) if isinstance(x, ir.Op) and x.name == "bitcast"]
            if is_viewed or any(self.reaches(cast.args[0]) for cast in casts):
                message = f"{name} cannot be differentiated: this uses the bits of a float, which have no derivative"
                raise NotDifferentiableError(message, step.loc)
