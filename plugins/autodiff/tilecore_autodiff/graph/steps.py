"""A block's work in static single assignment form.

A *value* is an on-chip tile that one step defines and nothing changes. Any load of one can therefore be moved, repeated
or inlined, and the backward sweep finds every value that it needs still there. Steps index by the shared `AXES`:

    T.copy(X[8 * b, 0], x)                  x   = Map(X[8 * b + i, j])
    for i, j in T.Parallel(8, 64):    ->    x_1 = Map(x[i, j] * W[j])
        x[i, j] *= W[j]                     s   = Reduce("add", x_1, axis=1)
    T.reduce_sum(x, s, dim=1)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import attrs

from tilecore import ir
from tilecore.ir import Buffer, Expr, Load, Var, build
from tilecore.ir.simplify import Facts
from tilecore_autodiff.graph.values import (
    AXES,
    Counters,
    Indices,
    Shape,
    is_tensor,
    loads_in,
    uncast,
)


@attrs.frozen
class Step(ir.Node):
    """Base of the steps. Each has its results in `outs`, and evaluates `formulas` at each position of `shape`."""

    loc: ir.Loc | None = attrs.field(default=None, eq=False, kw_only=True, repr=False)

    @property
    def outs(self) -> tuple[Buffer, ...]:
        return (self.out,)  # type: ignore[attr-defined]

    @property
    def shape(self) -> Shape:
        return self.outs[0].dims

    @property
    def operands(self) -> tuple[Buffer, ...]:
        """The values that it takes whole."""
        return ()

    @property
    def formulas(self) -> tuple[Expr, ...]:
        fields = (getattr(self, name, ()) for name in _FORMULA_FIELDS)
        return tuple(expr for field in fields for expr in (field if isinstance(field, tuple) else (field,)))

    @property
    def loads(self) -> list[Load]:
        return list(dict.fromkeys(load for expr in self.formulas for load in loads_in(expr)))

    @property
    def inputs(self) -> frozenset[Buffer]:
        """The values and root tensors that it reads."""
        return frozenset([*self.operands, *(load.buffer.root for load in self.loads)])

    @property
    def free(self) -> frozenset[Var]:
        return frozenset(var for expr in self.formulas for var in expr.free).difference(AXES)

    def with_formulas(self, change: Callable[[Expr], Expr]) -> Self:
        old = {name: getattr(self, name) for name in _FORMULA_FIELDS if hasattr(self, name)}
        new: dict[str, Any] = {
            name: tuple(map(change, it)) if isinstance(it, tuple) else change(it) for name, it in old.items()
        }
        return self if new == old else attrs.evolve(self, **new)


_FORMULA_FIELDS = ("value", "guard", "indices", "extent", "scalars")


@attrs.frozen
class Map(Step):
    """`out[i, j] = value`. No gradient passes one that is `detached`."""

    out: Buffer
    value: Expr
    detached: bool = False


@attrs.frozen
class Recall(Step):
    """What `source[indices]` held when the forward pass read it, which `value` reads from a record."""

    out: Buffer
    value: Expr
    source: Buffer
    indices: Indices

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return (self.source.root,)


@attrs.frozen
class Reduce(Step):
    out: Buffer
    op: str
    src: Buffer
    axis: int

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return (self.src,)


@attrs.frozen
class Gemm(Step):
    """`out = a @ b + c`. `precision` is that of `ir.PreciseGemm`, or empty."""

    out: Buffer
    a: Buffer
    b: Buffer
    c: Buffer | None
    transpose_a: bool = False
    transpose_b: bool = False
    policy: ir.WarpPolicy = ir.WarpPolicy.FULL_ROW
    precision: str = ""

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return (self.a, self.b, self.c) if self.c else (self.a, self.b)


@attrs.frozen
class Call(Step):
    """Any other tile statement. Its `Region` fields are whole values, by name, and `scalars` are its `Expr` fields."""

    stmt: Callable[[Mapping[str, Buffer], Indices], ir.Stmt]
    reads: tuple[tuple[str, Buffer], ...]
    writes: tuple[tuple[str, Buffer], ...]
    scalars: Indices = ()

    @property
    def outs(self) -> tuple[Buffer, ...]:
        return tuple(value for _, value in self.writes)

    @property
    def shape(self) -> Shape:
        return ()

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return tuple(value for _, value in self.reads)


@attrs.frozen
class Update(Step):
    """Base of the steps that combine `value` into the element at `indices`, at each position where `guard` holds.

    `op` is "set", or one of `ops.COMBINERS`.
    """

    op: str
    lanes: Shape
    guard: Expr
    indices: Indices
    value: Expr

    @property
    def shape(self) -> Shape:
        return self.lanes


@attrs.frozen
class Scatter(Update):
    """`out` is `base`, updated."""

    out: Buffer
    base: Buffer

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return (self.base,)


@attrs.frozen
class Write(Update):
    """An update of a tensor. One that is not "set" is atomic, unless it is `exclusive`."""

    tensor: Buffer
    exclusive: bool = False
    #: Whether it is known to reach every element exactly once, which its indices may no longer show.
    is_exact: bool = False

    @property
    def outs(self) -> tuple[Buffer, ...]:
        return ()


@attrs.frozen
class Take(Step):
    """A read of a tensor that the launch changes, so it keeps its place. It gives zero where `guard` fails.

    If it `clears`, it leaves zero behind, indivisibly: of several readers of an element, one gets the number.
    """

    out: Buffer
    tensor: Buffer
    guard: Expr
    indices: Indices
    clears: bool

    @property
    def inputs(self) -> frozenset[Buffer]:
        return super().inputs | {self.tensor.root}


@attrs.frozen
class Carry(ir.Node):
    """A value that a loop carries: `init` on entry, `param` within an iteration, `next` after it, `out` at the end."""

    init: Buffer
    param: Buffer
    next: Buffer
    out: Buffer
    #: The checkpoints: `history[k]` is `param` in iteration `k`.
    history: Buffer | None = None
    #: A formula for `out` in terms of what the forward pass saved.
    known: Expr | None = None
    #: Whether `param` is only added to, and read by nothing else.
    is_sum: bool = False


@attrs.frozen
class Loop(Step):
    """A serial loop of at most `bound` iterations. A branch is a loop whose `bound` is one.

    With `proceed`, it ends after the first iteration in which that value is false.
    """

    var: Var
    extent: Expr
    bound: Expr
    carries: tuple[Carry, ...]
    body: Steps
    stages: int = 0
    reverse: bool = False
    proceed: Buffer | None = None

    @property
    def outs(self) -> tuple[Buffer, ...]:
        return tuple(value for carry in self.carries for value in (carry.out, carry.history) if value)

    @property
    def shape(self) -> Shape:
        return ()

    @property
    def is_branch(self) -> bool:
        return ir.static(self.bound) == 1

    @property
    def results(self) -> tuple[Buffer, ...]:
        """What an iteration hands on."""
        return *(carry.next for carry in self.carries), *([self.proceed] if self.proceed else [])

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return tuple(carry.init for carry in self.carries)

    @functools.cached_property
    def captured(self) -> frozenset[Buffer]:
        """The values and tensors from outside that the body reads."""
        inner = {*(carry.param for carry in self.carries), *(out for step in self.body for out in step.outs)}
        return frozenset(self.results).union(*(step.inputs for step in self.body)) - inner

    @property
    def inputs(self) -> frozenset[Buffer]:
        known = [load.buffer.root for carry in self.carries if carry.known for load in loads_in(carry.known)]
        return super().inputs | self.captured | frozenset(known)

    @property
    def free(self) -> frozenset[Var]:
        return super().free.union(*(step.free for step in self.body)) - {self.var}

    def facts(self, outer: Facts) -> Facts:
        """What holds in the body."""
        return outer.counting(self.var, self.extent if self.extent.pure else self.bound)


Steps = tuple[Step, ...]


@attrs.frozen
class Nest:
    """A launch: `body` runs once for each value of the `counters` that meets the `condition`, in no order."""

    counters: Counters
    body: Steps
    threads: int
    #: What is known of the sizes and of the scalar parameters.
    given: Facts
    when: Expr = build.TRUE
    condition: Expr = build.TRUE
    #: Not zero if the first counter was a loop: how far ahead its loads could run.
    stages: int = 0
    loc: ir.Loc | None = None

    @property
    def facts(self) -> Facts:
        return functools.reduce(lambda facts, counter: facts.counting(*counter), self.counters, self.given)


def is_plain_load(step: Step | None) -> bool:
    """Whether a step only fetches a tile of a tensor, and perhaps converts it."""
    if not isinstance(step, Map) or not isinstance(load := uncast(step.value), Load):
        return False
    return is_tensor(load.buffer) and all(is_tensor(each) or not each.shape for each in step.inputs)
