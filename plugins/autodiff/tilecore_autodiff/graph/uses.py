"""Which counters each value depends on."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from tilecore.ir import Buffer, Expr, Var
from tilecore_autodiff.graph.steps import Nest, Take, Write
from tilecore_autodiff.graph.traversal import holds
from tilecore_autodiff.graph.values import loads_in


@attrs.frozen
class Uses:
    """The variables behind each value of a nest's body, through any other values."""

    by_value: Mapping[Buffer, frozenset[Var]]

    @staticmethod
    def of(nest: Nest) -> Uses:
        found: dict[Buffer, frozenset[Var]] = {}
        for step in nest.body:
            # Blocks that take from one element get different numbers.
            own = step.free.union(var for var, _ in nest.counters if holds([step], Take))
            found |= dict.fromkeys(step.outs, own.union(*(found.get(value, ()) for value in step.inputs)))
        return Uses(found)

    def in_formula(self, expr: Expr) -> frozenset[Var]:
        return expr.free.union(*(self.by_value.get(load.buffer, ()) for load in loads_in(expr)))

    def in_place(self, write: Write) -> frozenset[Var]:
        """The variables that decide where a write goes."""
        return frozenset().union(*map(self.in_formula, write.indices))
