"""A running launch: its blocks, and the strands of threads within each."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np

from tilecore.ir import Buffer, Loc, Var
from tilecore.ir.semantics import Array, numpy_dtype
from tilecore_cuda.sim.clocks import Actor, Clock, Order, Timeline
from tilecore_cuda.sim.memory import Doubts, Memory
from tilecore_cuda.sim.races import Log

if TYPE_CHECKING:
    from tilecore_cuda.sim.barriers import Gathering, Mbarrier

#: An array with an item for each thread of a strand, or a scalar if all agree. A scalar of type int32, int64 or
#: bool is Python's, and any other is NumPy's.
Value = Any
Evaluate = Callable[["Strand"], Value]
Action = Callable[["Strand"], None]


class Waiting(NamedTuple):
    """Why a strand cannot go on. `is_over` is asked until it says yes, and may act on that answer."""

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
    tensors: dict[Any, Memory]
    doubts: Doubts
    checks_races: bool
    timeline: Timeline = attrs.Factory(Timeline)
    gatherings: dict[Any, Gathering] = attrs.Factory(dict)
    #: What has been released at each address that an atomic update has touched.
    released: dict[tuple[Memory, int], Clock] = attrs.Factory(dict)

    def name_block(self, number: int) -> str:
        place = [int(i) for i in np.unravel_index(number, self.shape, order="F")] if self.shape else [0]
        return f"block {place[0] if len(place) == 1 else tuple(place)}"

    def new_log(self) -> Log | None:
        return Log(self.name_block) if self.checks_races else None


@attrs.define(eq=False)
class Work:
    """Asynchronous work of some threads, each in the group of that number."""

    threads: Array
    groups: Array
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
            due = work.left & (work.groups < limits[work.threads])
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
        self.strands: list[Strand] = []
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
        #: By `While` loop and threads, how things stood at the end of the last iteration.
        #: For each `while` loop, the state in which some threads ended a trip since it was last entered.
        self.spins: dict[int, dict[bytes, Any]] = {}

    @property
    def name(self) -> str:
        return self.grid.name_block(self.number)


class _Inherited(dict[Any, Value]):
    """The variables of part of a strand, cut from the whole's when first asked for."""

    __slots__ = ("chosen", "whole")
    chosen: Array
    whole: dict[Any, Value]

    def __missing__(self, var: Var) -> Value:
        value = self.whole[var]
        value = self[var] = value[self.chosen] if type(value) is np.ndarray else value
        return value


class Strand:
    """Threads of one block that run each statement together. In a batch, each appears once for each of its `turns`."""

    def __init__(
        self, block: Block, threads: Array, values: dict[Any, Value], position: int = 0, turns: Array | None = None
    ) -> None:
        self.block = block
        self.threads = threads  # ascending, within a turn
        self.turns = turns
        first, last = int(threads[0]), int(threads[-1])
        #: The same threads, as the quickest index.
        self.lanes: Any = slice(first, last + 1) if turns is None and last - first + 1 == len(threads) else threads
        self.values = values
        self.position = position
        self.waiting: Waiting | None = None
        #: Whether it has given up waiting for the rest of its warp.
        self.stray = False
        #: For each thread, a doubt about what the present statement has read, and one about how it got there.
        self.doubt: Array | None = None
        self.taint: Array | None = None
        #: The large subexpressions that the present expression has already worked out.
        self.known: dict[Any, Value] = {}

    def actor(self) -> Actor:
        return self.block.order.actor(self.threads)

    def each(self, value: Value) -> Array:
        """A value as an array."""
        return value if type(value) is np.ndarray else np.full(len(self.threads), value)

    def suspect(self, doubt: Array) -> None:
        self.doubt = doubt if self.doubt is None else np.maximum(self.doubt, doubt)

    def part(self, chosen: Array) -> Strand:
        """Some of the threads, for the length of one statement, under the doubts so far."""
        values = _Inherited()
        values.chosen, values.whole = chosen, self.values
        turns = None if self.turns is None else self.turns[chosen]
        part = Strand(self.block, self.threads[chosen], values, self.position, turns)
        if self.doubt is not None:
            part.doubt = part.taint = self.doubt[chosen]
        return part

    def repeated(self, counter: Var, times: int) -> Strand:
        """Each thread once for each value of a counter, in the order in which a loop would take them."""
        counts, chosen = np.divmod(np.arange(times * len(self.threads), dtype=np.int32), len(self.threads))
        turns = counts
        if self.turns is not None:
            turns = self.turns[chosen] * times + counts
            order = turns.argsort(kind="stable")
            counts, chosen, turns = counts[order], chosen[order], turns[order]
        part = self.part(chosen)
        part.turns, part.lanes, part.values[counter] = turns, part.threads, counts
        return part

    def split(self, chosen: Array, scope: Iterable[Var]) -> Strand:
        """Some of the threads, to go their own way with these variables."""
        part = self.part(chosen)
        return Strand(self.block, part.threads, {var: part.values[var] for var in scope}, self.position)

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


def merge(strands: Sequence[Strand], scope: Iterable[Var]) -> Strand:
    threads = np.concatenate([strand.threads for strand in strands])
    order, values = threads.argsort(), {}
    for var in scope:
        parts = [strand.values[var] for strand in strands]
        if all(type(part) is not np.ndarray and (part is parts[0] or _same(part, parts[0])) for part in parts):
            values[var] = parts[0]
        else:
            arrays = [strand.each(part) for strand, part in zip(strands, parts, strict=True)]
            values[var] = np.concatenate(arrays, dtype=numpy_dtype(var.dtype), casting="unsafe")[order]
    return Strand(strands[0].block, threads[order], values, strands[0].position)


def _same(a: Value, b: Value) -> bool:
    return a.tobytes() == b.tobytes() if isinstance(a, np.generic) else bool(a == b)


def name_threads(threads: Array) -> str:
    """Such as "threads 0-31, 64"."""
    threads = np.unique(threads)
    runs = np.split(threads, (np.diff(threads) != 1).nonzero()[0] + 1)
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"thread{'s' * (len(threads) > 1)} {', '.join(spans[:4])}{', ...' * (len(spans) > 4)}"
