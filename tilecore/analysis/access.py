"""The elements that code touches.

for k in range(4):
    if k < n:                     ->    a write of `a` at (8 * k + i,), guarded by `k < n`,
        fill(a[8 * k +: 8], 0)          where `k` counts to 4 and `i` to 8
"""

from __future__ import annotations

from collections.abc import Iterator, Set

import attrs

from tilecore.analysis.definitions import Definitions, conjuncts
from tilecore.analysis.footprint import Code, Footprint
from tilecore.analysis.walk import ThreadGroup
from tilecore.ir import (
    Address,
    Async,
    Atomic,
    Buffer,
    Copy,
    Effect,
    Expr,
    For,
    If,
    Loc,
    MakeTensor,
    Mode,
    Parallel,
    Stmt,
    Timing,
    Var,
    build,
    visit,
)
from tilecore.ir.dtypes import INT32
from tilecore.memo import unique

__all__ = ["Access", "accesses", "own_accesses"]


@attrs.frozen(cache_hash=True)
class Access:
    """A use of memory. Each thread of `group` makes it for each value of the `counters` where the `guard` holds."""

    #: None stands for any tensor or shared buffer.
    buffer: Buffer | None
    mode: Mode
    #: None stands for any element.
    indices: tuple[Expr, ...] | None = None
    #: Variables that run from zero up to an extent as the access repeats: a tile's axes, and the loops around it.
    counters: tuple[tuple[Var, Expr], ...] = ()
    #: The variables that may have other values where this access is compared with another. The counters are among them.
    varying: frozenset[Var] = frozenset()
    guard: tuple[Expr, ...] = ()
    #: None stands for the whole block.
    group: ThreadGroup | None = None
    #: Whether the group makes it together, so that any of its threads may touch any of its elements.
    collective: bool = False
    #: How an atomic update combines, if updates of that kind give the same result in any order.
    op: str | None = None
    timing: Timing = Timing.NOW
    loc: Loc | None = attrs.field(default=None, eq=False)

    @property
    def root(self) -> Buffer | None:
        return self.buffer and self.buffer.root

    def ranging_over(self, variables: Set[Var]) -> Access:
        """This access, where some more variables may have had other values, as in an earlier iteration."""
        exprs = (*(self.indices or ()), *self.guard, *(extent for _, extent in self.counters))
        used = {var for expr in exprs for var in expr.free if var in variables}
        return self if used <= self.varying else attrs.evolve(self, varying=self.varying | used)


def own_accesses(stmt: Stmt, group: ThreadGroup | None = None, names: Definitions | None = None) -> list[Access]:
    """What a statement touches, apart from the statements within it. Its indices have their `names` resolved."""
    operands = visit.operands(stmt)
    # A statement that is given an address may reach beyond the element there.
    is_exact = not any(isinstance(operand, Address) for operand in operands)
    op = stmt.op if isinstance(stmt, Atomic) else stmt.combine if isinstance(stmt, Copy) else None
    found = []
    for effect in visit.own_effects(stmt):
        if (region := effect.region) is None:
            found += [] if isinstance(stmt, MakeTensor) else _undeclared(stmt, effect, group)
            continue
        position = tuple(Var("i", extent.dtype) for extent in region.shape)
        indices = build.element(region, position) if region.axes else region.starts
        if names:
            indices = tuple(map(names.resolve, indices))
        access = Access(
            region.buffer,
            effect.mode,
            indices if is_exact else None,
            counters=tuple(zip(position, region.shape, strict=True)),
            varying=frozenset(position),
            group=group,
            collective=bool(region.axes) or (stmt.collective and effect.mode is not Mode.READ),
            op=op if effect.mode is Mode.UPDATE and op not in ("exchange", "compare_and_swap") else None,
            timing=effect.timing,
            loc=stmt.loc,
        )
        found.append(access)
    return found


def _undeclared(stmt: Stmt, effect: Effect, group: ThreadGroup | None) -> list[Access]:
    return [Access(buffer, effect.mode, group=group, timing=effect.timing) for buffer in (None, *visit.buffers(stmt))]


def accesses(
    code: Code, group: ThreadGroup | None = None, names: Definitions | None = None, thread: Var | None = None
) -> list[Access]:
    """All that some code touches, without repeats. By default, the names that it binds itself are resolved.

    Given `thread`, a parallel loop or copy that has a layout is seen as that thread's share of it.
    """
    stmts = (code,) if isinstance(code, Stmt) else tuple(code)
    collector = _Collector(names or Definitions.of(stmts), thread)
    return list(dict.fromkeys(access for stmt in stmts for access in collector.collect(stmt, group)))


@unique
def _register(count: int) -> Var:
    """One counter serves all loops with this many slots, so that loops which are alike make equal accesses."""
    return Var("register", INT32)


@attrs.frozen
class _Collector:
    names: Definitions
    thread: Var | None

    def collect(self, stmt: Stmt, group: ThreadGroup | None) -> Iterator[Access]:
        if isinstance(stmt, Copy) and stmt.layout and self.thread:
            stmt = stmt.as_loop()
        yield from own_accesses(stmt, group, self.names)
        for body in visit.bodies(stmt):
            inside = group and group.inside(stmt)
            for access in (access for inner in body for access in self.collect(inner, inside)):
                outside = self.around(access, stmt, is_then=body is getattr(stmt, "then", None))
                yield outside.ranging_over(Footprint.of(stmt).bound)

    def around(self, access: Access, stmt: Stmt, is_then: bool) -> Access:
        """An access in one of a statement's bodies, as it looks from outside."""
        match stmt:
            case If(condition, then, otherwise) if then is not otherwise:
                condition = self.names.resolve(condition)
                more = conjuncts(condition) if is_then else [build.negate(condition)]
                return attrs.evolve(access, guard=(*access.guard, *more))
            case Async():
                return attrs.evolve(access, timing=Timing.BEGINS, indices=None)
            case For(var, extent):
                return attrs.evolve(access, counters=(*access.counters, (var, self.names.resolve(extent))))
            case Parallel() if stmt.layout and self.thread:
                return _share(access, stmt, self.thread)
            case Parallel(variables, extents):
                counters = zip(variables, map(self.names.resolve, extents), strict=True)
                return attrs.evolve(access, counters=(*access.counters, *counters), collective=True)
        return access


def _share(access: Access, loop: Parallel, thread: Var) -> Access:
    layout = loop.layout
    assert layout is not None
    register = _register(layout.register_count)
    position = layout.indices(thread, register)
    active = [ThreadGroup.of(layout).includes(thread), *map(build.lt, position, layout.shape)]
    if access.mode is not Mode.READ:
        active.append(layout.is_first_replica(thread))
    values = {var: build.cast(index, var.dtype) for var, index in zip(loop.vars, position, strict=True)}
    indices, guard, counters = visit.substitute((access.indices, access.guard, access.counters), values)
    return attrs.evolve(
        access,
        indices=indices,
        guard=(*guard, *active),
        counters=(*counters, (register, build.const(layout.register_count))),
        varying=access.varying | {register},
    )
