"""Happens-before, as vector clocks.

Time is one counter for the launch. An agent is whatever finishes accesses: a thread, a warpgroup's tensor core
or an mbarrier. A clock says, for each agent, up to what time its accesses are known to be over. Thread 3 writes
at time 7 and arrives at a barrier at time 9; whoever then passes the barrier has 9 for thread 3, and 7 <= 9.

A clock has three planes. The first is as above. The others say up to what time a thread's ordinary writes have
also been through a proxy fence, for shared and for global memory, without which TMA and `wgmma` may miss them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilecore.ir.semantics import Array

ORDINARY, SHARED_PROXY, GLOBAL_PROXY = range(3)
NEVER = 2**31 - 1

#: By block, an array of times by plane and agent. Neither the dictionary nor its arrays are ever changed.
Clock = dict[int, Array]


def join(a: Clock, b: Clock) -> Clock:
    """What two clocks know together. It is `b` itself if `a` adds nothing."""
    news = {}
    for block, times in a.items():
        known = b.get(block)
        if known is None:
            news[block] = times
        elif known is not times and np.count_nonzero(times > known):
            news[block] = np.maximum(times, known)
    return b | news if news else b


class Knowledge(NamedTuple):
    """What the threads of a block know at one time: thread `t` has `clocks[which[t]]`."""

    which: Array
    clocks: tuple[Clock, ...]

    def held_by(self, threads: Array) -> list[int]:
        if len(self.clocks) == 1:
            return [0]
        found: list[int] = np.bincount(self.which[threads]).nonzero()[0].tolist()
        return found

    def changed(self, threads: Array, change: Callable[[Clock], Clock]) -> Knowledge:
        clocks, moved = list(self.clocks), np.zeros(len(self.clocks), np.intp)
        places = {id(clock): place for place, clock in enumerate(clocks)}
        for old in self.held_by(threads):
            new = change(clocks[old])
            moved[old] = places.setdefault(id(new), len(clocks))
            if moved[old] == len(clocks):
                clocks.append(new)
        which = self.which.copy()
        which[threads] = moved[which[threads]]
        used = np.bincount(which) > 0
        return Knowledge((used.cumsum() - 1)[which], tuple(clocks[place] for place in used.nonzero()[0]))


class Actor(NamedTuple):
    """Who makes some accesses, knowing what, and when. An asynchronous one ends later than it begins."""

    block: int
    threads: Array  # one for each access, or one for all
    knowledge: Knowledge
    begin: int
    end: int
    #: The block and the agent whose time tells that the accesses are over; -1 for the thread itself.
    home: int
    agent: int = -1
    #: The plane in which ordinary writes must be known, and when the thread last fenced its own in that plane.
    proxy: int = ORDINARY
    fenced: int = 0


class Timeline:
    """A launch's time, and a count of the writes that a spinning thread could have noticed."""

    now = 1
    changes = 0

    def tick(self) -> int:
        """End the present moment, and return it."""
        self.now += 1
        return self.now - 1


class Order:
    """The clocks of one block's threads."""

    def __init__(self, timeline: Timeline, block: int, threads: int, agents: int) -> None:
        self.timeline = timeline
        self.block = block
        self.knowledge = Knowledge(np.zeros(threads, np.intp), ({},))
        self._blank = np.zeros((3, agents), np.int32)
        self._fenced: Array | None = None

    def actor(self, threads: Array) -> Actor:
        now = self.timeline.now
        return Actor(self.block, threads, self.knowledge, now, now, self.block)

    def issuer(self, threads: Array, proxy: int = ORDINARY) -> Actor:
        """An actor for work that begins now. It never ends, until somebody says when."""
        fenced = 0 if self._fenced is None or proxy == ORDINARY else int(self._fenced[proxy, threads].min())
        return Actor(self.block, threads, self.knowledge, self.timeline.tick(), NEVER, self.block, -1, proxy, fenced)

    def stamped(self, clock: Clock, agents: Array | int) -> Clock:
        """The clock, also knowing all that some of this block's agents have finished by now."""
        times = clock.get(self.block, self._blank).copy()
        times[ORDINARY, agents] = self.timeline.tick()
        return clock | {self.block: times}

    def release(self, threads: Array, clock: Clock) -> Clock:
        """The clock, also knowing what these threads know and have done."""
        for held in self.knowledge.held_by(threads):
            clock = join(clock, self.knowledge.clocks[held])
        clock = self.stamped(clock, threads)
        if self._fenced is not None:
            times = clock[self.block]
            times[:, threads] = np.maximum(times[:, threads], self._fenced[:, threads])
        return clock

    def acquire(self, threads: Array, clock: Clock) -> None:
        if clock:
            self.knowledge = self.knowledge.changed(threads, lambda known: join(known, clock))

    def fence(self, threads: Array, proxy: int) -> None:
        def through(clock: Clock) -> Clock:
            planes = [ORDINARY if plane == proxy else plane for plane in range(3)]
            return {block: times[planes] for block, times in clock.items()}

        if self._fenced is None:
            self._fenced = self._blank.copy()
        self._fenced[proxy, threads] = self.timeline.tick()
        self.knowledge = self.knowledge.changed(threads, through)
