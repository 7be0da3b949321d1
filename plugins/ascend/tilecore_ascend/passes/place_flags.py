"""Order the pipes with flags and barriers, from the statements' effects alone.

A data-flow analysis knows, at each point and for each pipe, which statements may still be unfinished as far as
that pipe can tell. A statement that conflicts with one of those is a hazard. It gets a flag, set right after the
earlier statement and awaited right before the later, so that the pipes overlap all they may:

    set(V -> MTE2)                       the hazard that goes round the loop needs a first set
    for ...:
        wait(V -> MTE2);  TLOAD(x);   set(MTE2 -> V)
        wait(MTE2 -> V);  TEXP(y, x); set(V -> MTE2)
    wait(V -> MTE2)                      and a last wait

Flags that others have made needless are then dropped. The two cores of a mixed kernel are still one program here,
and the same rule orders them.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs

from tilecore import ir
from tilecore.analysis import Aliases, Footprint, leaves_loop
from tilecore.context import PassContext, Phase
from tilecore.ir import Body, Buffer, Kernel, Launch, Scope, Stmt, static, visit
from tilecore_ascend import isa
from tilecore_ascend.chip import EVENTS, Core, Pipe

_PIPES = list(Pipe)
_SCALAR = {Core.VECTOR: Pipe.SCALAR, Core.CUBE: Pipe.CUBE_SCALAR}
#: The first event of a pool is for flags that are awaited at once, as PTO's own are. Between cores an event is a
#: counter that either core may raise, so each pipe has its own, whose signals arrive in order.
_LOCAL_EVENTS = range(EVENTS)
_CROSS_EVENTS = {Pipe.FIX: range(3), Pipe.CUBE_LOAD: range(3, 6), Pipe.STORE: range(6, 9), Pipe.LOAD: range(9, 11)}


@attrs.frozen
class PlaceFlags:
    """Order every two accesses that conflict, whichever pipes and cores make them."""

    name = "ascend-place-flags"
    phase = Phase.FINISH

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: _Program(launch, Aliases(kernel, launch)).ordered())


@attrs.define(eq=False)
class _Item:
    """A statement, where it stands, and what has been put around it. Sets of items are sums of their `bit`s."""

    stmt: Stmt
    pipe: Pipe
    parent: _Item | None
    siblings: list[_Item] = attrs.field(repr=False)
    bit: int
    blocks: list[list[_Item]] = attrs.Factory(list)
    conflicts: int = 0
    has_barrier: bool = False
    waits: list[_Order] = attrs.Factory(list)
    sets: list[_Order] = attrs.Factory(list)
    carried: list[_Order] = attrs.Factory(list)  # for a loop: the flags that go from one iteration to the next

    @property
    def lineage(self) -> list[_Item]:
        return [*self.parent.lineage, self] if self.parent else [self]

    @property
    def is_loop(self) -> bool:
        return bool(self.blocks) and isinstance(self.stmt, ir.For | ir.While)


@attrs.define(eq=False)
class _Order:
    """A flag. With no `producer`, it is set just before it is awaited, which is right in any control flow."""

    source: Pipe
    target: Pipe
    consumer: _Item
    producer: _Item | None = None
    loop: _Item | None = None
    event: int = 0

    def lists(self) -> list[list[_Order]]:
        around = [self.producer.sets] if self.producer else []
        return [self.consumer.waits, *around, *([self.loop.carried] if self.loop else [])]

    def attach(self) -> None:
        for orders in self.lists():
            orders.append(self)

    def detach(self) -> None:
        for orders in self.lists():
            orders.remove(self)

    @property
    def pool(self) -> tuple[object, range]:
        if self.source.core is self.target.core:
            return (self.source, self.target), _LOCAL_EVENTS
        return self.source, _CROSS_EVENTS[self.source]


#: What each pipe, and each raised flag, may not have seen finish. None where control never arrives.
_State = dict[Pipe | _Order, int] | None


def _join(a: _State, b: _State) -> _State:
    if a is None or b is None:
        return b if a is None else a
    return {key: unfinished | b[key] for key, unfinished in a.items()}


class _Flow:
    """Runs the analysis, and tells `found` of each item that conflicts with unfinished ones."""

    def __init__(self, on_pipe: Mapping[Pipe, int], found: Callable[[_Item, int], None], round_loops: bool) -> None:
        self.on_pipe, self.found, self.round_loops = on_pipe, found, round_loops
        self.returning: dict[_Item, _State] = {}  # what comes back to each loop's head
        self.jumps: list[dict[str, _State]] = []

    def run(self, items: list[_Item]) -> None:
        before = None
        while before != (before := dict(self.returning)):
            self._block(items, dict.fromkeys(_PIPES, 0))

    def _block(self, items: list[_Item], state: _State) -> _State:
        for item in items:
            if state is None:
                break
            for order in item.waits:
                if order.producer is None:
                    self._set(order, state)
                self._wait(order, state)
            if item.conflicts:
                self._issue(item, state)
            state = self._within(item, state)
            if state is not None:
                for order in item.sets:
                    self._set(order, state)
        return state

    def _set(self, order: _Order, state: dict[Pipe | _Order, int]) -> None:
        state[order] = state[order.source] & ~self.on_pipe[order.source]
        if order.source.core is not order.target.core:
            state[order] &= ~self.on_pipe[_SCALAR[order.source.core]]  # scalar accesses to tensors are over at once

    def _wait(self, order: _Order, state: dict[Pipe | _Order, int]) -> None:
        unfinished = state.pop(order)
        state[order.target] &= unfinished
        if order.target is _SCALAR[order.target.core]:  # which issues all that follows on its core
            for pipe in _PIPES:
                if pipe.core is order.target.core:
                    state[pipe] &= unfinished | self.on_pipe[order.target]

    def _issue(self, item: _Item, state: dict[Pipe | _Order, int]) -> None:
        own = self.on_pipe[item.pipe]
        if item.pipe is Pipe.SCALAR or item.has_barrier:
            state[item.pipe] &= ~own
        if hazards := state[item.pipe] & item.conflicts:
            self.found(item, hazards)
            state[item.pipe] &= ~own if item.has_barrier else -1
        for key in state:
            state[key] |= item.bit

    def _within(self, item: _Item, state: dict[Pipe | _Order, int]) -> _State:
        if isinstance(item.stmt, ir.Jump):
            self.jumps[-1][item.stmt.kind] = _join(self.jumps[-1].get(item.stmt.kind), state)
            return None
        if item.is_loop:
            return self._loop(item, state)
        if not item.blocks:
            return state
        then, otherwise = item.blocks
        return _join(self._block(then, dict(state)), self._block(otherwise, state))

    def _loop(self, loop: _Item, state: dict[Pipe | _Order, int]) -> _State:
        for order in loop.carried:
            self._set(order, state)
        self.jumps.append({})
        end = self._block(loop.blocks[0], _join(dict(state), self.returning.get(loop)))
        jumps = self.jumps.pop()
        end = _join(end, jumps.get("continue"))
        if self.round_loops and end is not None:
            self.returning[loop] = _join(self.returning.get(loop), dict(end))
        always_runs = isinstance(loop.stmt, ir.For) and (static(loop.stmt.extent) or 0) > 0
        after = _join(_join(end, jumps.get("break")), None if always_runs else state)
        if after is not None:
            for order in loop.carried:
                self._wait(order, after)
        return after


class _Hazard(Exception):
    def __init__(self, consumer: _Item, producers: int) -> None:
        self.consumer, self.producers = consumer, producers


class _Program:
    def __init__(self, launch: Launch, aliases: Aliases) -> None:
        self.items: list[_Item] = []
        self.top = self._read(launch.body, None)
        self.on_pipe = {pipe: sum(item.bit for item in self.items if item.pipe is pipe) for pipe in Pipe}
        self.orders: list[_Order] = []
        _find_conflicts(self.items, aliases)

    def _read(self, body: Body, parent: _Item | None) -> list[_Item]:
        block: list[_Item] = []
        for stmt in body:
            item = _Item(stmt, isa.pipe_of(stmt), parent, block, 1 << len(self.items))
            block.append(item)
            self.items.append(item)
            if leaves_loop((stmt,)) or any(isa.pipe_of(inner) is not Pipe.SCALAR for inner in visit.walk(stmt)):
                bodies = [stmt.then, stmt.otherwise] if isinstance(stmt, ir.If) else visit.bodies(stmt)
                item.blocks = [self._read(inner, item) for inner in bodies]
        return block

    def ordered(self) -> Body:
        self._add_flags(round_loops=False)
        while True:
            self._add_flags(round_loops=True)
            self._drop_needless_flags()
            if self._number_events():
                break
        for round_loops in (False, True):
            _Flow(self.on_pipe, lambda item, _: setattr(item, "has_barrier", True), round_loops).run(self.top)
        return tuple(_write(self.top))

    def _first_hazard(self, round_loops: bool) -> _Hazard | None:
        def stop(item: _Item, hazards: int) -> None:
            if hazards & ~self.on_pipe[item.pipe]:
                raise _Hazard(item, hazards & ~self.on_pipe[item.pipe])

        try:
            _Flow(self.on_pipe, stop, round_loops).run(self.top)
        except _Hazard as hazard:
            return hazard
        return None

    def _add_flags(self, round_loops: bool) -> None:
        while hazard := self._first_hazard(round_loops):
            # The latest producer's flag may well cover the others.
            latest = self.items[hazard.producers.bit_length() - 1]
            self.orders.append(_order(latest, hazard.consumer))
            self.orders[-1].attach()

    def _drop_needless_flags(self) -> None:
        for order in list(self.orders):
            places = [(orders, orders.index(order)) for orders in order.lists()]
            order.detach()
            if self._first_hazard(round_loops=True) is None:
                self.orders.remove(order)
            else:
                for orders, position in places:
                    orders.insert(position, order)

    def _number_events(self) -> bool:
        """Give each flag an event that is free while it may be raised. If one gets none, it is awaited at once."""
        steps = list(_steps(self.top))
        last = {order: position for position, order in enumerate(steps)}
        free: dict[object, collections.deque[int]] = {}
        numbered = set()
        for position, order in enumerate(steps):
            key, events = order.pool
            spare = free.setdefault(key, collections.deque(events[1:]))
            if order.producer is None:
                order.event = events[0]
            elif order not in numbered and not spare:
                order.detach()
                order.producer = order.loop = None
                order.attach()
                return False
            elif order not in numbered:
                numbered.add(order)
                order.event = spare.popleft()
            elif position == last[order]:
                spare.append(order.event)
        return True


def _find_conflicts(items: list[_Item], aliases: Aliases) -> None:
    """Give each item those that it must wait for: they touch the same bytes as it does, and one of the two writes.

    A pair of tensors that a call passes one array for needs no flag: a load whose value matters precedes the store.
    """
    readers: dict[Buffer, int] = collections.defaultdict(int)
    writers: dict[Buffer, int] = collections.defaultdict(int)
    uses = {item: Footprint.own(item.stmt) if item.blocks else Footprint.of(item.stmt) for item in items}

    def beyond_the_stack(roots: Iterable[Buffer | None]) -> list[Buffer]:
        return [root for root in roots if root and root.scope is not Scope.LOCAL]

    for item, used in uses.items():
        for users, roots in ((readers, used.read), (writers, used.written)):
            for root in beyond_the_stack(roots):
                users[root] |= item.bit
    for item, used in uses.items():
        for root in beyond_the_stack(used.touched):
            for other in aliases.overlapping(root):
                item.conflicts |= writers[other] | (readers[other] if root in used.written else 0)


def _order(producer: _Item, consumer: _Item) -> _Order:
    """The flag for a hazard. It goes around the two items' ancestors in the innermost body that holds both."""
    source, target = producer.pipe, consumer.pipe
    if source.core is not target.core:
        source, target = Pipe.STORE if source is Pipe.SCALAR else source, _SCALAR[target.core]
    if producer in consumer.lineage[:-1]:
        return _Order(source, target, consumer)
    pairs = zip(producer.lineage, consumer.lineage, strict=False)
    first, second = [(a, b) for a, b in pairs if a.siblings is b.siblings][-1]
    block = first.siblings
    if first.bit < second.bit:
        between = block[block.index(first) + 1 : block.index(second)]
        is_sure = not leaves_loop(tuple(item.stmt for item in (first, *between)))
        return _Order(source, target, second, first if is_sure else None)
    loop = [item for item in first.lineage[:-1] if item.is_loop][-1]
    if leaves_loop(visit.bodies(loop.stmt)[0]):
        return _Order(source, target, second)
    return _Order(source, target, second, first, loop)


def _steps(items: list[_Item]) -> Iterator[_Order]:
    """Each flag, once for each place where it is written."""
    for item in items:
        yield from (*item.waits, *item.carried)
        for block in item.blocks:
            yield from _steps(block)
        yield from (*item.carried, *item.sets)


def _write(items: list[_Item]) -> Iterator[Stmt]:
    for item in items:
        stmt = item.stmt

        def flags(kind: type[isa.Flag], *orders: _Order, loc: ir.Loc | None = stmt.loc) -> list[Stmt]:
            return [kind(order.source, order.target, order.event, loc=loc) for order in orders]

        for order in item.waits:
            yield from flags(isa.SetFlag, *([] if order.producer else [order])) + flags(isa.WaitFlag, order)
        if item.has_barrier:
            yield isa.Barrier(item.pipe, loc=stmt.loc)
        yield from flags(isa.SetFlag, *item.carried)
        bodies = [tuple(_write(block)) for block in item.blocks]
        if len(bodies) == 2 and all(bodies) and isinstance(bodies[0][0], isa.Barrier) and bodies[0][0] == bodies[1][0]:
            yield bodies[0][0]  # both branches begin with it
            bodies = [body[1:] for body in bodies]
        parts: dict[str, Any] = dict(
            zip(("then", "otherwise") if len(bodies) == 2 else ("body",), bodies, strict=False)
        )
        yield attrs.evolve(stmt, **parts)
        yield from flags(isa.WaitFlag, *item.carried) + flags(isa.SetFlag, *item.sets)
