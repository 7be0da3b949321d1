"""What an expression means at a point in a launch, in terms of the values of a graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Set
from typing import Any, NoReturn

from tilecore import ir
from tilecore.analysis import Uniformity
from tilecore.ir import Buffer, Expr, Load, Stmt, Var, build, visit
from tilecore.ir.dtypes import INT32
from tilecore.ir.simplify import Facts
from tilecore_autodiff.errors import NotDifferentiableError
from tilecore_autodiff.forward import statements
from tilecore_autodiff.forward.records import Records
from tilecore_autodiff.graph.building import Builder
from tilecore_autodiff.graph.steps import Recall
from tilecore_autodiff.graph.values import (
    UNBOUNDED,
    Counters,
    Indices,
    Shape,
    is_tensor,
    new_value,
    position,
    squeezed,
)

Lanes = tuple[tuple[Var, int], ...]


class Place:
    """A point in a launch: its lanes and its guard, and the value that each buffer holds there. Steps go to `out`.

    Loads of the `changing` tensors go through `records`, and the `independent` loops become lanes. `counters` are the
    variables of the grid and of the loops so far, and `host` those that the host knows.
    """

    def __init__(self, out: Builder, launch: ir.Launch, facts: Facts, host: Set[Var], counters: Counters) -> None:
        self.out, self.facts, self.host, self.counters = out, facts, host, counters
        self.values: dict[Buffer, Buffer] = {}
        self.names: dict[Expr, Expr] = {}
        self.changing: Set[Buffer] = frozenset()
        self.independent: Set[Var] = frozenset()
        self.records = Records(launch)
        self._launch, self._threads = launch, ((launch.thread, launch.threads),)
        self._varying = Uniformity.of(launch).locals
        self._unknowable: set[Buffer | Var] = {*statements.bound_to_threads(launch, self._varying)}
        self._owners: dict[Buffer, Lanes] = {}  # the lanes that each have a local array of their own
        self._lanes: Lanes = ()
        self._is_parallel = False
        self._guard: Expr = build.TRUE
        self._scope: Counters = tuple(zip(launch.blocks, launch.grid, strict=True))  # as the program names them
        self._stmt: Stmt | None = None

    def refuse(self, reason: str) -> NoReturn:
        raise NotDifferentiableError(f"{self._launch.name} cannot be differentiated: {reason}", self.out.loc)

    @contextlib.contextmanager
    def _within(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        yield
        vars(self).update(before)

    def _within_lane(self, lane: Var, size: int, named: tuple[Var, Expr]) -> contextlib.AbstractContextManager[None]:
        lanes, facts = (*self._lanes, *squeezed([(lane, size)], (size,))), self.facts.counting(lane, size)
        return self._within(_lanes=lanes, facts=facts, _scope=(*self._scope, named))

    def _value(self, root: Buffer) -> Buffer:
        if root in self.values:
            return self.values[root]
        return self.out.zeros(
            root.name, shape_of(self._owners.get(root, ())) + squeezed(root.dims, root.dims), root.dtype
        )

    def _place(self, buffer: Buffer, indices: Indices) -> Indices:
        """An element of an on-chip buffer, or of a view of one, as indices of its root's value."""
        root = buffer.root
        if buffer.dtype != root.dtype:
            self.refuse(f"`{root.name}` is written as another type, and its bits have no derivative")
        indices = tuple(build.cast(index, INT32) for index in indices)
        if buffer is not root:
            flat = build.total(map(build.mul, indices, build.strides_of(buffer)))
            indices = build.unflatten(flat, root.shape)
        return *(var for var, _ in self._owners.get(root, ())), *squeezed(indices, root.dims)

    def _is_unknowable(self, expr: Expr) -> bool:
        """Whether an integer comes from variables that are bound to threads, and from no data."""
        parts = visit.subexpressions([expr]) if self._unknowable and not expr.dtype.is_float else []
        sources = {
            part.buffer.root if isinstance(part, Load) else part for part in parts if isinstance(part, Load | Var)
        }
        others = sources - self._unknowable
        return others != sources and all(isinstance(x, Var) and self.names.get(x, x).pure for x in others)

    def resolve(self, expr: Expr) -> Expr:
        """An expression in terms of values. The lanes' variables stay in it."""

        @functools.cache
        def resolved(old: Expr) -> Expr:
            if self._is_unknowable(old):
                return self.recorded(old, varies=not self._is_parallel)
            if isinstance(old, ir.Address):
                self.refuse("an address has no derivative")
            if isinstance(old, Load) and not is_tensor(old.buffer) and old.dtype != old.buffer.root.dtype:
                return resolved(statements.reinterpreted(old.buffer, old.indices))
            args = tuple(map(resolved, old.operands))
            if not isinstance(old, Load):
                return self.names.get(old) or visit.with_operands(old, args)
            if old.buffer.root in self._unknowable:
                return self.recorded(old, varies=not self._is_parallel)
            if not is_tensor(old.buffer):
                return Load(self._value(old.buffer.root), self._place(old.buffer, args))
            return self._recalled(old, args) if old.buffer.root in self.changing else Load(old.buffer, args)

        return resolved(expr)

    def _lanes_of(self, *exprs: Expr) -> Lanes:
        """The lanes over which a statement with these resolved operands runs."""
        sees_thread = any(self._launch.thread in expr.free for expr in (self._guard, *exprs))
        if sees_thread and self._is_parallel:
            self.refuse("this depends on which thread runs an iteration of `T.Parallel`")
        return self._threads + self._lanes if sees_thread else self._lanes

    def _each(self) -> Lanes:
        """The lanes that each run a scalar statement here, even if they all do the same."""
        return self._lanes if self._is_parallel else self._threads + self._lanes

    def _held(self, name: str, value: Expr, lanes: Lanes) -> Load:
        """A formula as a value over some lanes."""
        held = self.out.map(name, shape_of(lanes), on_axes(build.select(self._guard, value, 0), lanes))
        return Load(held, tuple(var for var, _ in lanes))

    def recorded(self, value: Expr, varies: bool, after: bool = False) -> Expr:
        """What an expression of the program's came to here in the forward pass, which must keep a record of it."""
        scope = self._scope + (((self._launch.thread, build.lift(self._launch.threads)),) if varies else ())
        if any(bound is UNBOUNDED for _, bound in scope) or not self.records.has(self._stmt):
            self.refuse(
                "this value must be kept for the backward pass, but a loop around it has no known bound; "
                "give it one, as in `range(T.min(count, limit))`"
            )
        assert self._stmt is not None
        return self.resolve(self.records.tape(self._stmt, value, scope, after))

    def _recalled(self, load: Load, indices: Indices) -> Expr:
        lanes = self._lanes_of(*indices)
        value = self.recorded(load, varies=lanes != self._lanes)
        if not load.dtype.is_float:
            return value
        out = new_value(load.buffer.name, shape_of(lanes), load.dtype)
        self.out.add(Recall(out, on_axes(value, lanes), load.buffer, on_axes(indices, lanes)))
        return Load(out, tuple(var for var, _ in lanes))


def shape_of(lanes: Lanes) -> Shape:
    return tuple(extent for _, extent in lanes)


def on_axes(node: Any, lanes: Lanes) -> Any:
    """Expressions of some lanes' variables, as formulas of the axes."""
    return visit.substitute(node, {var: axis for (var, _), axis in zip(lanes, position(shape_of(lanes)), strict=True)})
