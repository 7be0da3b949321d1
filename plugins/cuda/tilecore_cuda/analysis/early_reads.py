"""Which reads of a `wgmma`'s accumulator ptxas could move ahead of their wait.

ptxas joins two 16-bit operations into one instruction, and may put that where their operands were made: just after the
`wgmma`. It then serialises every `wgmma` or, if it does not notice, computes with unfinished sums. It leaves 32-bit
instructions where they are, so the generator has those operations read a copy that such an instruction makes.
"""

from __future__ import annotations

from typing import NamedTuple

from tilecore.ir import Buffer, Expr, For, Launch, Load, Op, Scope, Stmt, Store, static, visit
from tilecore.ir.dtypes import FLOAT32
from tilecore.ir.linear import Linear
from tilecore_cuda import isa


class EarlyReads(NamedTuple):
    accumulators: frozenset[Buffer]
    #: The buffers of which some statement reads single elements, other than to gather pairs for one wide instruction.
    taken_apart: frozenset[Buffer]

    @staticmethod
    def of(launch: Launch) -> EarlyReads:
        accumulators = frozenset(stmt.acc.buffer.root for stmt in visit.find(launch.body, isa.Wgmma))
        if not accumulators:
            return EarlyReads(accumulators, frozenset())
        stmts = list(visit.walk(launch.body))
        loaded = {load.buffer.root for stmt in stmts for load in visit.loads(visit.operands(stmt))}
        whole = {store for stmt in stmts if (store := _copy_of_pairs(stmt)) and store.buffer.root not in loaded}
        loads = (load for stmt in stmts if stmt not in whole for load in visit.loads(visit.operands(stmt)))
        return EarlyReads(accumulators, frozenset(load.buffer.root for load in loads))

    def rounds(self, expr: Expr) -> bool:
        """Whether it rounds one float32, which may have come from an accumulator by way of other names."""
        is_cast = isinstance(expr, Op) and expr.name == "cast" and expr.args[0].dtype == FLOAT32
        return bool(self.accumulators) and is_cast and expr.dtype.is_float and expr.dtype.bits < 32

    def reads_half(self, expr: Expr) -> bool:
        """Whether it is a 16-bit element of an accumulator."""
        return isinstance(expr, Load) and expr.buffer.root in self.accumulators and expr.dtype.bits == 16

    def may_split(self, pair: isa.PackPair) -> bool:
        """Whether one half of a rounded pair may go unused. ptxas then takes the other for a 16-bit operation."""
        return pair.dst.buffer.root in self.taken_apart


def _copy_of_pairs(loop: Stmt) -> Store | None:
    """The store of a loop such as `for r in range(8): words[r] = held[8 * k + r]`, which keeps pairs together."""
    match loop:
        case For(counter, extent, (Store(words, (place,), Load(_, (index,))) as store,)) if place is counter:
            start = Linear.of(index) - Linear.of(counter)
            is_even = not any(n % 2 for n in (static(extent) or 1, start.constant, *start.terms.values()))
            return store if is_even and counter not in start.expr().free and words.scope is Scope.LOCAL else None
    return None
