"""Which positions, iterations and blocks may reach the same element of a tensor. The core's conflict query decides."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

import attrs

from tilecore import ir
from tilecore.analysis import Access, Conflicts, conjuncts
from tilecore.ir import Buffer, Var, build
from tilecore.ir.dtypes import INT32
from tilecore_autodiff.graph import indexing
from tilecore_autodiff.graph.steps import Loop, Nest, Write
from tilecore_autodiff.graph.traversal import walk_within
from tilecore_autodiff.graph.values import AXES, Counters, volume


@attrs.frozen
class Placed:
    """A write, with the nest and the loops around it."""

    write: Write
    nest: Nest
    loops: tuple[Loop, ...]

    @property
    def counters(self) -> Counters:
        """Everything that counts as it repeats: the grid, the loops and its own axes."""
        lanes = [(axis, build.lift(n)) for axis, n in zip(AXES, self.write.lanes, strict=False) if n > 1]
        loops = [(loop.var, loop.bound) for loop in self.loops if not loop.is_branch]
        return *self.nest.counters, *loops, *lanes

    @property
    def is_injective(self) -> bool:
        """Whether it reaches no element twice."""
        pinned = set()
        branches = [loop.extent.operands[0] for loop in self.loops if loop.is_branch and loop.extent.operands]
        for test in conjuncts(build.all_of([self.write.guard, *(each for each in branches if each.dtype == "bool")])):
            match test:
                case ir.Op("eq", (Var() as var, ir.Const())):
                    pinned.add(var)
        return self.write.is_exact or not any(self.meets(self, [var]) for var, _ in self.counters if var not in pinned)

    @property
    def covers(self) -> bool:
        """Whether it reaches every element."""
        write = self.write
        given = self.nest.given
        return write.is_exact or (
            self._is_whole and indexing.covers(write.indices, self.counters, write.tensor.shape, given)
        )

    @property
    def count(self) -> int:
        """A number of elements that it surely reaches, if it reaches none twice."""
        write, nest = self.write, self.nest
        facts = functools.reduce(lambda known, counter: known.counting(*counter), self.counters, nest.given)
        tests = [
            test
            for i, n in zip(write.indices, write.tensor.shape, strict=True)
            for test in (build.le(0, i), build.lt(i, n))
        ]
        return (
            volume(ir.static(n) or 0 for _, n in self.counters)
            if self._is_whole and all(map(facts.proves, tests))
            else 0
        )

    @property
    def _is_whole(self) -> bool:
        is_guarded = not (self.write.guard is self.nest.when is self.nest.condition is build.TRUE)
        return not is_guarded and all(loop.extent is loop.bound for loop in self.loops)

    def meets(self, other: Placed, apart: Iterable[Var] = ()) -> bool:
        """Whether two writes may reach one element, with different values of one of the variables `apart`, if any."""
        launch = ir.Launch("", (), (), 1, Var("thread", INT32), ())
        facts = self.nest.facts if self.nest is other.nest else self.nest.given
        conflicts = Conflicts(ir.Kernel("", (self.write.tensor.root,), ()), launch, facts)
        return conflicts.may_conflict(self._access(), other._access(), apart=list(apart))

    def _access(self) -> Access:
        varying = frozenset(var for var, _ in self.counters)
        return Access(self.write.tensor, ir.Mode.WRITE, self.write.indices, self.counters, varying)


def writes_in(nests: Iterable[Nest], root: Buffer | None = None) -> Iterator[Placed]:
    """The writes of some nests in order: all of them, or those to one tensor."""
    for nest in nests:
        for step, loops in walk_within(nest.body):
            if isinstance(step, Write) and root in (None, step.tensor.root):
                yield Placed(step, nest, loops)
