"""Wide accesses. A vectorised loop keeps its scalar arithmetic, and moves its memory accesses out into vectors.

    for lane in vectorized(8):                   move(a, A[base], 8)
        B[base + lane] = A[base + lane] * 2  ->  for lane in unrolled(8): b[lane] = a[lane] * 2
                                                 move(B[base], b, 8)

A vector is as wide as the known alignment allows; the tensor's own address is checked at each call. A call
that fails the check gets a version in which that tensor is `Kernel.unaligned`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs

from tilecore.analysis import (
    Access,
    Conflicts,
    Definitions,
    Footprint,
    Site,
    accesses,
    conjuncts,
    rewrite_at,
    rewrite_within,
)
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Address,
    Alloc,
    Atomic,
    Body,
    Buffer,
    Expr,
    For,
    If,
    Kernel,
    Launch,
    Let,
    Load,
    LoopKind,
    Mode,
    Move,
    Op,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    int_of,
    static,
    visit,
)
from tilecore.ir.dtypes import INT32, DType
from tilecore.ir.linear import Linear
from tilecore.ir.simplify import Facts
from tilecore_passes.analysis.addresses import VECTOR_BITS, as_index, in_bounds
from tilecore_passes.options import NO_VECTORS
from tilecore_passes.rewriting.held_elements import is_read_first, revisited_elements, with_stand_in
from tilecore_passes.rewriting.long_formulas import cut_at_names

__all__ = ["Vectorize"]


_MOST_LANES = 64


@attrs.frozen
class Vectorize:
    """Load and store neighbouring elements at once, where they are provably contiguous and aligned."""

    name = "vectorize"
    phase = Phase.LOWER
    after = ("lower-parallel",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        if ctx[NO_VECTORS]:
            return kernel
        alignments = dict(kernel.alignments)
        result = visit.map_launch_bodies(kernel, lambda launch: _Vectorizer(self, kernel, launch, alignments).run())
        return attrs.evolve(result, alignments=kernel.alignments | alignments)

    def update_width(self, op: str, dtype: DType) -> int:
        """How many elements of a tensor `wide_update` can take. A backend with such instructions overrides both."""
        return 1

    def wide_update(self, dst: Address, src: Address, count: int) -> Stmt:
        raise NotImplementedError


class _Run(NamedTuple):
    """Neighbouring elements along a buffer's last axis, from `start`. They are reached only if `condition` holds."""

    buffer: Buffer
    start: tuple[Expr, ...]
    length: int
    condition: Expr = build.TRUE

    def at(self, step: Expr | int) -> tuple[Expr, ...]:
        return (*self.start[:-1], build.add(self.start[-1], step))


def _conditional_loads(expr: Expr, condition: Expr, seen: set[tuple[Expr, Expr]]) -> Iterator[tuple[Load, Expr]]:
    """Each load, with the condition under which it is evaluated."""
    if expr.pure or (expr, condition) in seen:
        return
    seen.add((expr, condition))
    conditions = [condition] * len(expr.operands)
    if isinstance(expr, Op) and expr.name in ("select", "and", "or"):
        holds, fails = (build.all_of([condition, test]) for test in (expr.args[0], build.negate(expr.args[0])))
        conditions[1:] = {"select": [holds, fails], "and": [holds], "or": [fails]}[expr.name]
    for operand, inner in zip(expr.operands, conditions, strict=True):
        yield from _conditional_loads(operand, inner, seen)
    if isinstance(expr, Load):
        yield expr, condition


class _Vectorizer:
    def __init__(self, options: Vectorize, kernel: Kernel, launch: Launch, alignments: dict[Buffer, int]) -> None:
        self.options, self.kernel, self.launch, self.alignments = options, kernel, launch, alignments
        self.conflicts = Conflicts(kernel, launch)

    def run(self) -> Body:
        return rewrite_at(self.launch.body, Site.of(self.kernel, self.launch), self.rule)

    def rule(self, stmt: Stmt, site: Site) -> Body | None:
        if not isinstance(stmt, For) or not 0 < (static(stmt.extent) or 0) <= _MOST_LANES:
            return None
        if (uses := Footprint.of(stmt)).orders_memory or uses.leaves_control:
            return None
        is_plain = stmt.kind is not LoopKind.ROLLED and all(
            isinstance(each, Let | Store) for each in visit.walk(stmt.body)
        )
        if stmt.kind is not LoopKind.VECTORIZED and not is_plain:
            return None
        loop = rewrite_within(stmt, site, self.rule)
        assert isinstance(loop, For)
        return _Loop(self, loop, site.facts).vectorized()

    def width(self, run: _Run, facts: Facts) -> int:
        """The most elements that each move of a run may take."""
        buffer = run.buffer
        if buffer.scope is Scope.GLOBAL and buffer.root not in (*self.kernel.params, *self.kernel.scratch):
            return 1
        if buffer.root in self.kernel.unaligned:
            return 1
        *outer, last = build.strides_of(buffer)
        rows = [facts.divisor(i) * facts.divisor(step) for i, step in zip(run.start, outer, strict=False)]
        width = math.gcd(run.length, VECTOR_BITS // buffer.dtype.bits, facts.divisor(run.start[-1]), *rows)
        return width if static(last) == 1 else 1

    def address(self, run: _Run, step: Expr, width: int) -> Address:
        root, size = run.buffer.root, width * run.buffer.dtype.bits // 8
        if root.scope is Scope.GLOBAL and size > root.dtype.bytes:
            self.alignments[root] = max(self.alignments.get(root, 1), size)
        return Address(run.buffer, run.at(step))


class _Loop:
    def __init__(self, owner: _Vectorizer, loop: For, facts: Facts) -> None:
        self.owner, self.loop, self.facts = owner, loop, facts
        self.lane, self.lanes = loop.var, int_of(loop.extent)
        self.uses = Footprint.of(loop)
        self.conflicts = owner.conflicts.under(facts)

    def is_invariant(self, expr: Expr) -> bool:
        changes = (self.conflicts.aliases.may_write(self.uses, load.buffer.root) for load in visit.loads([expr]))
        return self.uses.bound.isdisjoint(expr.free) and not any(changes)

    def in_lane(self, expr: Expr, lane: int) -> Expr:
        return self.facts.simplify(visit.substitute(expr, {self.lane: build.const(lane, self.lane.dtype)}))

    def for_all_lanes(self, condition: Expr) -> tuple[Expr, bool] | None:
        """A condition that implies this one in every lane, and whether its failing means failure in every lane."""
        tests, exact = [], True
        for part in conjuncts(condition):
            if self.is_invariant(part):
                tests.append(part)
                continue
            if not (isinstance(part, Op) and part.name in ("lt", "le") and part.args[0].dtype.is_integer):
                return None
            gap = (Linear.of(part.args[1]) - Linear.of(part.args[0])).plus(-(part.name == "lt"))
            moving, rest = gap.split(lambda term, _: not self.is_invariant(term))
            if set(moving.terms) - {self.lane, build.cast(self.lane, gap.dtype)} or len(moving.terms) != 1:
                return None
            (step,) = moving.terms.values()
            tests.append(self.in_lane(part, 0 if step > 0 else self.lanes - 1))
            exact &= abs(step) == 1 and self.facts.divisor(rest.plus(step < 0).expr()) % self.lanes == 0
        return build.all_of(tests), exact

    def again(self, body: Body, facts: Facts) -> Body:
        (loop,) = visit.duplicate((attrs.evolve(self.loop, body=body),))
        assert isinstance(loop, For)
        return _Loop(self.owner, loop, facts.binding(loop)).vectorized() if body else ()

    def scalar(self, body: Body) -> Stmt:
        kind = LoopKind.UNROLLED if self.loop.kind is LoopKind.VECTORIZED else self.loop.kind
        return attrs.evolve(self.loop, body=body, kind=kind)

    def vectorized(self) -> Body:
        body = self.loop.body
        match body:
            case (Let(_, value) as let, *rest) if self.is_invariant(value):
                return (let, *self.again(tuple(rest), self.facts))
            case (If(condition, then, otherwise),) if found := self.for_all_lanes(condition):
                test, exact = found
                other = self.again(otherwise, self.facts) if exact else (self.scalar(body),)
                return (If(test, self.again(then, self.facts.assuming(test)), other),)
            case (Store() as store,) if moves := self.direct(store):
                return moves
        if self.lanes == 1 or None in self.uses.written:
            return (self.scalar(body),)
        if cut := cut_at_names(self.loop, self.may_come_first):
            arrays, parts = cut
            return (*arrays, *(stmt for part in parts for stmt in self.again(part, self.facts)))
        return self.with_element_held() or self.through_registers()

    def split(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[tuple[Expr, ...], Expr] | None:
        """An access as a start that all lanes share, and each lane's step along the last axis."""
        if buffer.scope is Scope.LOCAL or not indices or not all(map(self.is_invariant, indices[:-1])):
            return None
        last = Linear.of(self.facts.simplify(as_index(indices[-1])))
        moving, rest = last.split(lambda term, _: not self.is_invariant(term))
        step = self.facts.simplify(build.cast(moving.expr(), INT32))
        if not step.pure or step.free != {self.lane}:
            return None
        return (*map(as_index, indices[:-1]), rest.expr()), step

    def contiguous(self, buffer: Buffer, indices: tuple[Expr, ...]) -> _Run | None:
        if self.lanes == 1 and indices and buffer.scope is not Scope.LOCAL:
            return _Run(buffer, tuple(self.in_lane(as_index(index), 0) for index in indices), 1)
        found = self.split(buffer, indices)
        return _Run(buffer, found[0], self.lanes) if found and found[1] is build.cast(self.lane, INT32) else None

    def direct(self, store: Store) -> Body | None:
        """Moves from a tensor straight to shared memory, which a backend may make asynchronous."""
        value: Expr = store.value
        condition: Expr = build.TRUE
        if isinstance(value, Op) and value.name == "select" and value.args[2] is build.const(0, value.dtype):
            condition, exact = self.for_all_lanes(value.args[0]) or (build.TRUE, False)
            value = value.args[1]
            if not exact:
                return None
        if not isinstance(value, Load) or (value.buffer.scope, store.buffer.scope) != (Scope.GLOBAL, Scope.SHARED):
            return None
        src, dst = self.contiguous(value.buffer, value.indices), self.contiguous(store.buffer, store.indices)
        if src is None or dst is None:
            return None
        width = min(self.owner.width(src, self.facts), self.owner.width(dst, self.facts))
        return self.moves(dst, src._replace(condition=condition), width) if width * value.dtype.bits >= 32 else None

    def moves(self, dst: _Run, src: _Run, width: int, update: str | None = None) -> Body:
        piece, each = Var("piece", INT32), Var("e", INT32)
        facts = self.facts.counting(piece, dst.length // width)
        step = build.mul(piece, width)
        to, source = self.owner.address(dst, step, width), self.owner.address(src, step, width)
        tensor = dst if dst.buffer.scope is Scope.GLOBAL else src
        inside = in_bounds(tensor.buffer, tensor.at(step), facts)
        wide = self.owner.options.wide_update(to, source, width) if update else Move(to, source, width)
        body: Stmt
        if tensor.buffer.scope is Scope.GLOBAL and facts.divisor(tensor.buffer.shape[-1]) % width:
            # A vector may straddle the tensor's end.
            whole = build.all_of([inside, in_bounds(tensor.buffer, tensor.at(build.add(step, width - 1)), facts)])
            value = build.select(src.condition, Load(src.buffer, src.at(build.add(step, each))), 0)
            at = dst.at(build.add(step, each))
            one = Atomic(update, dst.buffer, at, value) if update else Store(dst.buffer, at, value)
            body = If(
                build.all_of([src.condition, whole]),
                (wide,),
                (For(each, build.const(width), (one,), LoopKind.UNROLLED),),
            )
        elif tensor is dst:
            body = If(inside, (wide,))
        else:
            body = Move(to, source, width, build.all_of([src.condition, inside]))
        return visit.as_body(For(piece, build.const(dst.length // width), (body,), LoopKind.UNROLLED), self.loop)

    def registers(self, run: _Run) -> _Run:
        name, dtype = f"{run.buffer.name}_vector", run.buffer.dtype
        return _Run(Buffer(name, (build.const(run.length),), dtype, Scope.LOCAL), (build.ZERO,), run.length)

    @functools.cached_property
    def accesses(self) -> list[list[Access]]:
        """Those of each statement of the body."""
        return [accesses(stmt, names=Definitions({})) for stmt in self.loop.body]

    @functools.cached_property
    def writes(self) -> list[tuple[int, list[Access]]]:
        """The index of each statement that writes, with its writes."""
        found = ([access for access in own if access.mode is not Mode.READ] for own in self.accesses)
        return [(at, own) for at, own in enumerate(found) if own]

    @functools.cached_property
    def last_uses(self) -> dict[Load, int]:
        """The index of the last statement that makes each load."""
        stmts = ((at, each) for at, stmt in enumerate(self.loop.body) for each in visit.walk(stmt))
        return {load: at for at, stmt in stmts for load in visit.loads(visit.operands(stmt))}

    def may_move(self, access: Access, is_behind: Callable[[int, Access], bool]) -> bool:
        """Whether an access may leave the loop. It may meet only its own lane's accesses that it does not overtake."""
        for at, others in self.writes if access.mode is Mode.READ else enumerate(self.accesses):
            for _, other in self.conflicts.pairs([access], others):
                lanes = [self.lane] if is_behind(at, other) else []
                if self.conflicts.may_conflict(access, other, self.uses.bound, lanes):
                    return False
        return True

    def may_come_first(self, load: Load) -> bool:
        read, last = Access(load.buffer, Mode.READ, load.indices), self.last_uses[load]
        return self.may_move(read, lambda at, _: at > last or (at == last and not visit.bodies(self.loop.body[at])))

    def may_come_last(self, at: int) -> bool:
        """Whether the store or update at an index of the body may be made after the loop."""
        write = next(access for access in self.accesses[at] if access.mode is not Mode.READ)
        return self.may_move(write, lambda other, access: other <= at and (access is write or access.mode is Mode.READ))

    def with_element_held(self) -> Body | None:
        """Keep in a register an element that a lane reads back, stores twice, or stores in both arms of a branch."""
        body = self.loop.body
        for element in revisited_elements(body):
            run = self.contiguous(element.buffer, element.indices)
            if run is None or (width := self.owner.width(run, self.facts)) == 1:
                continue
            held = self.registers(run)
            own = Load(held.buffer, (self.lane,))
            rest = with_stand_in(body, element, own, in_bounds(element.buffer, element.indices, self.facts))
            write, others = Access(element.buffer, Mode.WRITE, element.indices), accesses(rest, names=Definitions({}))
            pairs = self.conflicts.pairs([write], others)
            if not any(self.conflicts.may_conflict(a, b, self.uses.bound) for a, b in pairs):
                load = self.moves(held, run, width) if is_read_first(body, element) else ()
                return (Alloc(held.buffer), *load, *self.again(rest, self.facts), *self.moves(run, held, width))
        return None

    def through_registers(self) -> Body:
        before: list[Stmt] = []
        after: list[Stmt] = []
        replaced: dict[Expr, Expr] = {}
        body = list(self.loop.body)
        for at, stmt in enumerate(self.loop.body):
            if not isinstance(stmt, Store | Atomic) or not (run := self.contiguous(stmt.buffer, stmt.indices)):
                continue
            width, update = self.owner.width(run, self.facts), None
            if isinstance(stmt, Atomic):
                simple, update = stmt.result is None and stmt.buffer.scope is Scope.GLOBAL, stmt.op
                width = min(width, self.owner.options.update_width(stmt.op, stmt.buffer.dtype) if simple else 1)
            if width == 1 or not self.may_come_last(at):
                continue
            held = self.registers(run)
            before.append(Alloc(held.buffer))
            after += self.moves(run, held, width, update)
            body[at] = Store(held.buffer, (self.lane,), stmt.value, loc=stmt.loc)
        for run, places in self.interleaved_runs():
            if (width := self.owner.width(run, self.facts)) > 1:
                held = self.registers(run)
                before.append(Alloc(held.buffer))
                after += self.moves(run, held, width)
                for at, (store, step) in places.items():
                    body[at] = Store(held.buffer, (step,), store.value, loc=store.loc)
        for run, steps in self.loaded_runs():
            if (width := self.owner.width(run, self.facts)) > 1:
                held = self.registers(run)
                before += [Alloc(held.buffer), *self.moves(held, run, width)]
                replaced |= {load: Load(held.buffer, (step,)) for load, step in steps.items()}
        return (*before, self.scalar(visit.substitute(tuple(body), replaced)), *after)

    def interleaved_runs(self) -> Iterator[tuple[_Run, dict[int, tuple[Store, Expr]]]]:
        """Runs that several stores fill between them, as do `y[2 * i]` and `y[2 * i + 1]`; with each one's place."""
        stores = {at: stmt for at, stmt in enumerate(self.loop.body) if isinstance(stmt, Store)}
        stores = {at: store for at, store in stores.items() if not self.contiguous(store.buffer, store.indices)}
        for buffer in dict.fromkeys(store.buffer for store in stores.values()):
            found = {at: self.place(buffer, store.indices) for at, store in stores.items() if store.buffer is buffer}
            places = {at: place for at, place in found.items() if place and self.may_come_last(at)}
            if len(places) < 2 or len({start for start, _ in places.values()}) > 1:
                continue
            steps = sorted(int_of(self.in_lane(step, n)) for _, step in places.values() for n in range(self.lanes))
            if steps == [*range(steps[0], steps[0] + len(steps))]:
                first = _Run(buffer, next(iter(places.values()))[0], 0).at(steps[0])
                own = {at: (stores[at], build.sub(step, steps[0])) for at, (_, step) in places.items()}
                yield _Run(buffer, first, len(steps)), own

    def place(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[tuple[Expr, ...], Expr] | None:
        """As `split`, with any constant moved from the start into the step."""
        if not (found := self.split(buffer, indices)):
            return None
        (*outer, last), step = found
        shift = Linear.of(last).constant
        return (*outer, Linear.of(last).plus(-shift).expr()), build.add(step, shift)

    def loaded_runs(self) -> Iterator[tuple[_Run, dict[Load, Expr]]]:
        """Runs that can be loaded before the loop, which reads all of them; with each load's position in its run."""
        groups: dict[tuple[Buffer, tuple[Expr, ...]], dict[Load, Expr]] = {}
        conditions: dict[Load, set[Expr]] = {}
        for load, condition in self.loads(self.loop.body, build.TRUE):
            if (found := self.place(load.buffer, load.indices)) and self.may_come_first(load):
                groups.setdefault((load.buffer, found[0]), {})[load] = found[1]
                conditions.setdefault(load, set()).add(condition)
        for (buffer, start), group in groups.items():
            steps = {load: {int_of(self.in_lane(step, n)) for n in range(self.lanes)} for load, step in group.items()}
            for loads in _dense_sets(steps):
                reached = set().union(*(steps[load] for load in loads))
                first = _Run(buffer, start, 0).at(min(reached))
                guard = self.guard(buffer, {condition for load in loads for condition in conditions[load]})
                if guard is not None:
                    positions = {load: build.sub(group[load], min(reached)) for load in loads}
                    yield _Run(buffer, first, len(reached), guard), positions

    def guard(self, buffer: Buffer, conditions: set[Expr]) -> Expr | None:
        """When to load a run that is needed under these conditions, if that can be said for all lanes at once."""
        if build.TRUE in conditions:
            return build.TRUE
        found = self.for_all_lanes(*conditions) if len(conditions) == 1 else None
        if found and found[1]:
            return found[0]
        # Reading more than is needed of a tensor that nothing writes can do no harm.
        return build.TRUE if self.conflicts.aliases.is_read_only(buffer.root) else None

    def loads(self, body: Body, condition: Expr) -> Iterator[tuple[Load, Expr]]:
        for stmt in body:
            for operand in visit.operands(stmt):
                yield from _conditional_loads(operand, condition, set())
            if isinstance(stmt, If):
                yield from self.loads(stmt.then, build.all_of([condition, stmt.condition]))
                yield from self.loads(stmt.otherwise, build.all_of([condition, build.negate(stmt.condition)]))


def _dense_sets(steps: dict[Load, set[int]]) -> list[list[Load]]:
    """Sets of loads that between them leave no gaps: `x[2 * i]` goes with `x[2 * i + 1]`."""

    def is_dense(values: set[int]) -> bool:
        return max(values) - min(values) + 1 == len(values)

    alone = [[load] for load, values in steps.items() if is_dense(values)]
    sparse = [load for load, values in steps.items() if not is_dense(values)]
    return alone + ([sparse] if sparse and is_dense(set().union(*(steps[load] for load in sparse))) else [])
