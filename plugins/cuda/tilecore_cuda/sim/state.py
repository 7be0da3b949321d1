"""A running launch: its blocks, their barriers, and the thread groups within each."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from tilecore.errors import CheckError
from tilecore.ir import Buffer, Loc, Var
from tilecore.ir.semantics import Array, numpy_dtype
from tilecore_cuda.sim.clocks import ORDINARY, Actor, Clock, Order, Timeline, join
from tilecore_cuda.sim.poison import PoisonOrigins
from tilecore_cuda.sim.races import Log, Site

#: An array with an item for each thread of a thread group, or a scalar if all agree. A scalar of type int32, int64 or
#: bool is Python's, and any other is NumPy's.
Value = Any
Evaluate = Callable[["ThreadGroup"], Value]
Action = Callable[["ThreadGroup"], None]

_MOST_BYTES = 2**20 - 1  # the range of an mbarrier's transaction count


class Waiting(NamedTuple):
    """Why a thread group cannot go on. `is_over` is asked until it says yes, and may act on that answer."""

    is_over: Callable[[], bool]
    describe: Callable[[], str]
    loc: Loc | None
    #: Whether a block that has not begun could end the wait.
    on_other_blocks: bool = False


@attrs.define(eq=False)
class Grid:
    """What all the blocks of a launch share."""

    shape: tuple[int, ...]
    threads: int
    host: dict[Any, Any]  # the call's scalars, sizes and arrays
    tensors: dict[Any, Any]  # each a `memory.Memory`
    origins: PoisonOrigins
    checks_races: bool
    timeline: Timeline = attrs.Factory(Timeline)
    gatherings: dict[Any, Gathering] = attrs.Factory(dict)
    #: What has been released at each address that an atomic update has touched.
    released: dict[tuple[object, int], Clock] = attrs.Factory(dict)

    def name_block(self, number: int) -> str:
        place = [int(i) for i in np.unravel_index(number, self.shape, order="F")] if self.shape else [0]
        return f"block {place[0] if len(place) == 1 else tuple(place)}"

    def new_log(self) -> Log | None:
        return Log(self.name_block) if self.checks_races else None


@attrs.define(eq=False)
class Work:
    """Asynchronous work of some threads, each in the commit group of that number."""

    threads: Array
    commit_groups: Array
    #: Given a mask over the original threads, and the actor's fields that say when and by whom it ended.
    finish: Callable[[Array, dict[str, int]], None]
    left: Array


class Queue:
    """The groups of `cp.async`, of bulk stores or of `wgmma` that each thread has open."""

    def __init__(self, threads: int) -> None:
        self.committed = np.zeros(threads, np.int64)
        self.work: list[Work] = []

    def add(self, threads: Array, finish: Callable[[Array, dict[str, int]], None]) -> None:
        self.work.append(Work(threads, self.committed[threads], finish, np.ones(len(threads), bool)))

    def finish(self, threads: Array, pending: int, ending: dict[str, int]) -> None:
        """Finish all but these threads' latest `pending` closed groups; with -1, the open group too."""
        limits = np.full(len(self.committed), -1)
        limits[threads] = self.committed[threads] - pending
        for work in self.work:
            due = work.left & (work.commit_groups < limits[work.threads])
            if np.count_nonzero(due):
                work.left = work.left & ~due
                work.finish(due, ending)
        self.work = [work for work in self.work if np.count_nonzero(work.left)]


class Block:
    def __init__(self, grid: Grid, number: int, agents: int, cluster: list[Block]) -> None:
        self.grid = grid
        self.number = number
        self.cluster = cluster  # by rank
        self.order = Order(grid.timeline, number, grid.threads, agents)
        self.memory: dict[Buffer, Any] = dict(grid.tensors)
        self.logs: list[Log] = []
        self.groups: list[ThreadGroup] = []
        self.live = np.ones(grid.threads, bool)
        self.queues: dict[str, Queue] = collections.defaultdict(lambda: Queue(grid.threads))
        self.gatherings: dict[Any, Gathering] = {}
        self.mbarriers: dict[int, Mbarrier] = {}
        #: What the threads that have ended knew and did.
        self.ended: Clock = {}
        #: The `cp.async` copies that were signalled at an mbarrier, of which a later wait also tells.
        self.signalled: Clock = {}
        self.has_fenced = False
        #: Each thread's latest arrival at the cluster's barrier.
        self.cluster_arrivals = np.full(grid.threads, None)
        #: Uses of its shared memory by other blocks, which it must outlive: who, when and where.
        self.visits: list[tuple[Actor, Loc | None]] = []
        #: By warpgroup, the registers that `setmaxnreg` has left to each thread.
        self.register_limits: dict[int, int] = {}
        #: For each `while` loop, the state in which some threads ended an iteration since it was last entered.
        self.spins: dict[int, dict[bytes, Any]] = {}

    @property
    def name(self) -> str:
        return self.grid.name_block(self.number)


class _Inherited(dict[Any, Value]):
    """The variables of part of a thread group, cut from the whole's when first asked for."""

    __slots__ = ("chosen", "whole")
    chosen: Array
    whole: dict[Any, Value]

    def __missing__(self, var: Var) -> Value:
        value = self.whole[var]
        value = self[var] = value[self.chosen] if type(value) is np.ndarray else value
        return value


class ThreadGroup:
    """Threads of one block that have not diverged. In a batch, each appears once for each of its `iterations`."""

    def __init__(
        self, block: Block, threads: Array, values: dict[Any, Value], position: int = 0, iterations: Array | None = None
    ) -> None:
        self.block = block
        self.threads = threads  # ascending, within an iteration
        self.iterations = iterations
        first, last = int(threads[0]), int(threads[-1])
        #: The same threads, as the quickest index.
        self.lanes: Any = slice(first, last + 1) if iterations is None and last - first + 1 == len(threads) else threads
        self.values = values
        self.position = position
        self.waiting: Waiting | None = None
        #: Whether it has given up waiting for the rest of its warp.
        self.stray = False
        #: For each thread, the poison of what the present statement has read, and that of the branches that led to it.
        self.poison: Array | None = None
        self.taint: Array | None = None
        #: The large subexpressions that the present expression has already worked out.
        self.known: dict[Any, Value] = {}

    def actor(self) -> Actor:
        return self.block.order.actor(self.threads)

    def each(self, value: Value) -> Array:
        """A value as an array."""
        return value if type(value) is np.ndarray else np.full(len(self.threads), value)

    def add_poison(self, poison: Array) -> None:
        self.poison = poison if self.poison is None else np.maximum(self.poison, poison)

    def part(self, chosen: Array) -> ThreadGroup:
        """Some of the threads, for the length of one statement, under the poison so far."""
        values = _Inherited()
        values.chosen, values.whole = chosen, self.values
        iterations = None if self.iterations is None else self.iterations[chosen]
        part = ThreadGroup(self.block, self.threads[chosen], values, self.position, iterations)
        if self.poison is not None:
            part.poison = part.taint = self.poison[chosen]
        return part

    def repeated(self, counter: Var, times: int) -> ThreadGroup:
        """Each thread once for each value of a counter, in the order in which a loop would take them."""
        counts, chosen = np.divmod(np.arange(times * len(self.threads), dtype=np.int32), len(self.threads))
        iterations = counts
        if self.iterations is not None:
            iterations = self.iterations[chosen] * times + counts
            order = iterations.argsort(kind="stable")
            counts, chosen, iterations = counts[order], chosen[order], iterations[order]
        part = self.part(chosen)
        part.iterations, part.lanes, part.values[counter] = iterations, part.threads, counts
        return part

    def split(self, chosen: Array, scope: Iterable[Var]) -> ThreadGroup:
        """Some of the threads, to go their own way with these variables."""
        part = self.part(chosen)
        return ThreadGroup(self.block, part.threads, {var: part.values[var] for var in scope}, self.position)

    def agreeing(self, *values: Value) -> Iterator[tuple[Array | None, list[int]]]:
        """For each distinct combination of integer values: who has it (None for all), and what it is."""
        varying = [value for value in values if type(value) is np.ndarray]
        if not any(np.count_nonzero(value != value[0]) for value in varying):
            yield None, [int(value[0] if type(value) is np.ndarray else value) for value in values]
            return
        columns = np.stack([self.each(value).astype(np.int64) for value in values], 1)
        left = np.ones(len(columns), bool)
        while left.any():
            numbers = columns[left.argmax()]
            chosen = (columns == numbers).all(1)
            left &= ~chosen
            yield chosen, numbers.tolist()

    def among(self, chosen: Array | None) -> Array:
        return self.threads if chosen is None else self.threads[chosen]


def merge(groups: Sequence[ThreadGroup], scope: Iterable[Var]) -> ThreadGroup:
    threads = np.concatenate([group.threads for group in groups])
    order, values = threads.argsort(), {}
    for var in scope:
        parts = [group.values[var] for group in groups]
        if all(type(part) is not np.ndarray and (part is parts[0] or _same(part, parts[0])) for part in parts):
            values[var] = parts[0]
        else:
            arrays = [group.each(part) for group, part in zip(groups, parts, strict=True)]
            values[var] = np.concatenate(arrays, dtype=numpy_dtype(var.dtype), casting="unsafe")[order]
    return ThreadGroup(groups[0].block, threads[order], values, groups[0].position)


def _same(a: Value, b: Value) -> bool:
    return a.tobytes() == b.tobytes() if isinstance(a, np.generic) else bool(a == b)


def name_threads(threads: Array) -> str:
    """Such as "threads 0-31, 64"."""
    threads = np.unique(threads)
    runs = np.split(threads, (np.diff(threads) != 1).nonzero()[0] + 1)
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    listed = ", ".join(spans if len(spans) <= 4 else [*spans[:4], "..."])
    return f"threads {listed}" if len(threads) > 1 else f"thread {listed}"


class Gathering:
    """One use of a barrier that counts threads. Those of `blocks` that have ended need not come."""

    def __init__(self, name: str, count: int, blocks: list[Block] | None = None) -> None:
        self.name, self.count, self.blocks = name, count, blocks or []
        self.arrived = 0
        self.clock: Clock = {}
        self._complete = False

    def arrive(self, block: Block, threads: Array, count: int) -> None:
        self.arrived += count
        self.clock = block.order.release(threads, self.clock)

    def missing(self) -> int:
        return self.count - self.arrived - sum(int(np.count_nonzero(~block.live)) for block in self.blocks)

    def is_complete(self) -> bool:
        if not self._complete and self.missing() <= 0:
            self._complete = True
            for block in self.blocks:
                self.clock = join(block.ended, self.clock)
        return self._complete

    def awaited(self, group: ThreadGroup, loc: Loc | None, on_other_blocks: bool = False) -> Waiting:
        def is_over() -> bool:
            if self.is_complete():
                group.block.order.acquire(group.threads, self.clock)
            return self._complete

        return Waiting(is_over, lambda: f"{self.name}, for {self.missing()} more threads", loc, on_other_blocks)


class Mbarrier:
    """A phase is complete when `count` arrivals have been made and every byte announced has landed."""

    def __init__(self, block: Block, agent: int, count: int, name: str) -> None:
        self.block, self.agent, self.count, self.name = block, agent, count, name
        self.phase, self.pending, self.bytes = 0, count, 0
        self.clock: Clock = {}
        self.completed: Clock = {}  # the clock of the last complete phase
        #: The waits that have ended during this phase: by whom, when and where.
        self.waits: list[tuple[Array, int, Loc | None]] = []
        #: Copies in flight: how to land each, given the actor's fields that say when; its bytes; its target.
        self.transfers: collections.deque[tuple[Callable[[dict[str, Any]], None], int, Site]] = collections.deque()

    def ending(self) -> dict[str, Any]:
        return {"end": self.block.grid.timeline.now, "home": self.block.number, "agent": self.agent}

    def arrive(self, block: Block, threads: Array, nbytes: int, loc: Loc | None) -> None:
        while len(threads):
            if not self.pending and not self.land():
                raise CheckError(f"{name_threads(threads)} of {block.name} arrive at {self} once too often", loc)
            now, threads = threads[: self.pending], threads[self.pending :]
            self.clock = block.order.release(now, self.clock)
            self.pending -= len(now)
            self.announce(nbytes * len(now), loc)

    def announce(self, nbytes: int, loc: Loc | None) -> None:
        self.bytes += nbytes
        if abs(self.bytes) > _MOST_BYTES:
            raise CheckError(f"{self} is out of range: it counts at most {_MOST_BYTES} bytes", loc)
        if self.pending == self.bytes == 0:
            self._check_waits()
            self.phase, self.pending, self.completed = self.phase + 1, self.count, self.clock

    def _check_waits(self) -> None:
        """A wait names its phase by parity, so it must end before the next phase does, however late its thread runs."""
        waits, self.waits = self.waits, []
        known = self.clock.get(self.block.number)
        for threads, time, loc in waits:
            late = threads if known is None else threads[known[ORDINARY, threads] < time]
            if len(late):
                raise CheckError(
                    f"race: {name_threads(late)} of {self.block.name} may miss a phase of {self.name} and wait "
                    "forever, since the next phase can end without them. Let only the threads wait that it depends on",
                    loc,
                )

    def land(self) -> bool:
        """Land copies until the phase is complete, and say whether it is."""
        phase = self.phase
        while self.transfers and self.phase == phase:
            land, nbytes, site = self.transfers.popleft()
            land(self.ending())
            self.clock = self.block.order.stamped(self.clock, self.agent)
            self.announce(-nbytes, site.loc)
        return self.phase != phase

    def __str__(self) -> str:
        return f"{self.name} (phase {self.phase} lacks {self.pending} of {self.count} arrivals and {self.bytes} bytes)"
