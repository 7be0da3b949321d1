"""What the forward pass keeps for the backward pass, and the statements that make it do so.

There are two kinds. The results of a loop are saved, since they cost the whole loop to compute again. And what cannot
be computed again, such as an element that is later overwritten, goes on a tape. Either is stored only if the finished
backward pass reads it.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Set

import attrs

from tilecore import ir
from tilecore.ir import Body, Buffer, Expr, Load, Stmt, build, elements, visit
from tilecore_autodiff.graph.algebra import simplified
from tilecore_autodiff.graph.indexing import region_of
from tilecore_autodiff.graph.spilling import spill_place
from tilecore_autodiff.graph.steps import Loop, Map, Nest, Step, Steps, Write
from tilecore_autodiff.graph.values import UNBOUNDED, Counters, Shape, at, over, squeezed, uncast


class Records:
    """The tensors that one launch could fill. `origins` has the program's expression for each counter of its graph."""

    def __init__(self, launch: ir.Launch) -> None:
        self.origins: dict[Expr, Expr] = {}
        self.names: set[str] = set()
        self._launch, self._places = launch, set(map(id, visit.walk(launch.body)))
        self._offers: dict[Buffer, tuple[Stmt, Buffer]] = {}
        self._stores: dict[tuple[int, bool], list[tuple[Buffer, Stmt]]] = collections.defaultdict(list)

    @property
    def tensors(self) -> list[Buffer]:
        return [tensor for stores in self._stores.values() for tensor, _ in stores]

    def _unused(self, stem: str) -> str:
        """A name that no other parameter has, since the backward program's are found by name."""
        name = next(name for k in itertools.count(1) if (name := f"{stem}{k if k > 1 else ''}") not in self.names)
        self.names.add(name)
        return name

    def has(self, stmt: Stmt | None) -> bool:
        """Whether a statement is the launch's own, and not part of an expansion."""
        return id(stmt) in self._places

    def tape(self, stmt: Stmt, value: Expr, scope: Counters, after: bool) -> Load:
        """The element of a new tensor that gets `value` before or after a statement, each time that it runs."""
        indices, shape = zip(*scope or [(build.ZERO, build.ONE)], strict=True)
        name = value.buffer.name if isinstance(value, Load) else "value"
        tensor = Buffer(self._unused(f"{name}_tape"), shape, value.dtype, ir.Scope.GLOBAL, loc=stmt.loc)
        store: Stmt = ir.Store(tensor, indices, value, loc=stmt.loc)
        if not any(isinstance(each, ir.Parallel) and _holds(each, stmt) for each in visit.walk(self._launch.body)):
            store = (
                store
                if self._launch.thread in indices
                else ir.Parallel(elements.counters((build.ONE,)), (build.ONE,), (store,))
            )
        self._stores[id(stmt), after].append((tensor, store))
        return Load(tensor, indices)

    def offer(self, out: Buffer, loop: Stmt, buffer: Buffer) -> None:
        """Say that a buffer holds the value `out` when a loop ends."""
        if self.has(loop):
            self._offers[out] = loop, buffer

    def with_results_saved(self, nest: Nest) -> Nest:
        """The nest, in which each loop's results are `known`, unless a loop around it carries something."""

        def saved(body: Steps, counters: Counters) -> Steps:
            return tuple(loop_saved(step, counters) if isinstance(step, Loop) else step for step in body)

        def loop_saved(loop: Loop, counters: Counters) -> Step:
            carries = [attrs.evolve(c, known=self._save(c.out, counters, nest)) for c in loop.carries]
            if loop.is_branch:
                body = saved(loop.body, counters)
            elif not loop.carries and loop.bound is not UNBOUNDED and loop.var in self.origins:
                body = saved(loop.body, (*counters, (loop.var, loop.bound)))
            else:
                body = loop.body
            return attrs.evolve(loop, carries=tuple(carries), body=body)

        return attrs.evolve(nest, body=saved(nest.body, nest.counters))

    def _save(self, out: Buffer, counters: Counters, nest: Nest) -> Expr | None:
        if out not in self._offers or out.dtype.bits < 8:
            return None
        loop, buffer = self._offers[out]
        place = spill_place(self._unused(f"{buffer.name}_saved"), out, counters, nest.body)
        own = visit.substitute(place, self.origins)
        if buffer.dims == out.dims and (tile := region_of(own, out.dims)):
            store: Stmt = ir.Copy(build.whole(buffer), tile, loc=loop.loc)
        else:
            where = elements.counters(buffer.shape)
            indices = tuple(at(index, squeezed(where, buffer.dims)) for index in own.indices)
            one = ir.Store(place.buffer, indices, Load(buffer, where))
            store = ir.Parallel(where, buffer.shape, (one,), loc=loop.loc) if where else one
        self._stores[id(loop), True].append((place.buffer, store))
        return place

    def recording(self, wanted: Set[Buffer]) -> ir.Launch | None:
        """The launch with the statements that fill the wanted tensors, or None if it has none of them."""
        stores: Mapping[tuple[int, bool], list[Stmt]] = collections.defaultdict(
            list, {place: [store for tensor, store in each if tensor in wanted] for place, each in self._stores.items()}
        )

        def added(body: Body) -> Body:
            parts = ((*stores[id(s), False], visit.map_bodies(s, added), *stores[id(s), True]) for s in body)
            return tuple(stmt for part in parts for stmt in part)

        return attrs.evolve(self._launch, body=added(self._launch.body)) if any(stores.values()) else None


def with_outputs_reused(nest: Nest, outputs: Set[Buffer]) -> Nest:
    """The nest, where a loop's result that goes straight to one of the `outputs` is read back from there."""
    formulas: dict[Buffer, Expr] = {}
    reused: dict[tuple[Expr | None, Shape], Expr] = {}

    def inlined(expr: Expr) -> Expr | None:
        return at(formulas[expr.buffer], expr.indices) if isinstance(expr, Load) and expr.buffer in formulas else None

    for step in nest.body:
        if isinstance(step, Loop):
            formulas |= {carry.out: carry.known for carry in step.carries if carry.known}
        elif isinstance(step, Map) and (formula := visit.rewrite_exprs(step.value, inlined)).size < 128:
            formulas[step.out] = formula
        elif isinstance(step, Write) and step.tensor in outputs and step.guard is build.TRUE and step.op == "set":
            value = uncast(simplified(visit.rewrite_exprs(step.value, inlined), over(nest.facts, step.lanes)))
            if all(index.pure for index in step.indices):
                reused[value, step.lanes] = build.cast(Load(step.tensor, step.indices), value.dtype)

    def rule(step: Step) -> Step:
        if not isinstance(step, Loop):
            return step
        own = [(c.known and simplified(c.known, over(nest.facts, c.out.dims)), c.out.dims) for c in step.carries]
        carries = (
            attrs.evolve(c, known=reused[k]) if k in reused else c for c, k in zip(step.carries, own, strict=True)
        )
        return attrs.evolve(step, carries=tuple(carries))

    return attrs.evolve(nest, body=tuple(map(rule, nest.body)))


def _holds(outer: Stmt, stmt: Stmt) -> bool:
    return any(each is stmt for body in visit.bodies(outer) for each in visit.walk(body))
