"""A happens-before check of one run's trace.

Each pipe of each core has a vector clock: how many of every pipe's instructions are sure to have finished before
its next one starts. A flag carries its source's clock to its target. Two accesses to the same bytes, one a write,
must be ordered, even on one pipe. This is our reading of the hardware, and shares nothing with the pass that
places the flags.

An access counts from its first byte to its last. Where both vector cores work, they run different blocks, and
races between blocks are left to the interpreter, as are those between AI cores.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_CORES = ("the cube core", "the first vector core", "the second vector core")
_PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")
_FIRST_RESERVED_EVENT = 6
_MOST_SIGNALS = 15  # that a counter between cores can hold

_Lane = tuple[int, str]  # a core and a pipe
_Clock = dict[_Lane, int]


class Fault(Exception):
    """A mistake at a line of the generated text."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message, line)
        self.message, self.line = message, line


class Tensor(NamedTuple):
    start: int
    end: int
    name: str


def _merge(clock: _Clock, other: Mapping[_Lane, int]) -> None:
    for lane, time in other.items():
        if time > clock.get(lane, 0):
            clock[lane] = time


def _describe(lane: _Lane) -> str:
    return f"pipe {lane[1]} of {_CORES[lane[0]]}"


class _AiCore:
    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self.issued: _Clock = collections.defaultdict(int)
        self.finished: dict[_Lane, _Clock] = collections.defaultdict(dict)
        self.raised: dict[tuple[_Lane, str, str], tuple[_Clock, int]] = {}
        self.signals: dict[tuple[int, int, str], collections.deque[tuple[_Clock, int]]] = collections.defaultdict(
            collections.deque
        )
        self.at_work: dict[int, int] = {}  # the last line of each core that has not since waited for all its pipes
        self.lanes: dict[int, _Lane] = {}  # of each core's current instruction
        #: By memory, and by lane and whether it wrote: the time and line of the last access to each span, oldest first.
        self.history: dict[object, dict[tuple[_Lane, bool], dict[tuple[int, int], tuple[int, int]]]] = {}

    def issue(self, lane: _Lane, line: int) -> None:
        if lane[1] == "S":  # it works in order
            self.barrier(lane, line)
        self.issued[lane] += 1
        self.lanes[lane[0]] = lane

    def barrier(self, lane: _Lane, line: int) -> None:
        if lane[1] == "ALL":
            del self.at_work[lane[0]]
        self.finished[lane][lane] = self.issued[lane]

    def _published(self, lane: _Lane) -> _Clock:
        return {**self.finished[lane], lane: self.issued[lane]}

    def _learn(self, lane: _Lane, clock: _Clock) -> None:
        """What the scalar pipe has waited for comes before all that it goes on to issue."""
        scalar = lane[0], "S"
        _merge(self.finished[lane], clock)
        if lane == scalar:
            others = {other: time for other, time in clock.items() if other != scalar}
            for pipe in _PIPES:
                _merge(self.finished[lane[0], pipe], others)

    def set(self, lane: _Lane, line: int, target: str, event: str) -> None:
        if int(event) >= _FIRST_RESERVED_EVENT:
            raise Fault(f"event {event} is reserved for Huawei's own code", line)
        if (lane, target, event) in self.raised:
            raise Fault(f"a flag from {_describe(lane)} to {target} is set twice", line)
        self.raised[lane, target, event] = self._published(lane), line

    def wait(self, lane: _Lane, line: int, target: str, event: str) -> None:
        if (lane, target, event) not in self.raised:
            raise Fault(f"deadlock: {target} waits for a flag that {_describe(lane)} has not set", line)
        self._learn((lane[0], target), self.raised.pop((lane, target, event))[0])

    def signal(self, lane: _Lane, line: int, event: str) -> None:
        for other in (0,) if lane[0] else (1, 2):
            queue = self.signals[lane[0], other, event]
            queue.append((self._published(lane), line))
            if len(queue) > _MOST_SIGNALS:
                raise Fault(f"{_CORES[lane[0]]} may signal more than {_MOST_SIGNALS} times ahead of the waits", line)

    def receive(self, lane: _Lane, line: int, event: str) -> None:
        for other in (0,) if lane[0] else (1, 2):
            if not self.signals[other, lane[0], event]:
                raise Fault(f"deadlock: {_CORES[lane[0]]} waits for a signal that {_CORES[other]} has not sent", line)
            self._learn(lane, self.signals[other, lane[0], event].popleft()[0])

    def access(self, core: int, line: int, writes: bool, memory: str, start: int, end: int) -> None:
        lane = self.lanes[core]
        name = self._tensor(start, end, line) if memory == "global" else memory
        history = self.history.setdefault((name,) if memory == "global" else (name, core), {})
        for (other, wrote), spans in history.items():
            if not (writes or wrote) or {core, other[0]} == {1, 2}:
                continue
            known = self.finished[lane].get(other, 0)
            for (low, high), (time, earlier) in reversed(spans.items()):
                if time <= known:
                    break
                if low < end and start < high and (other, time) != (lane, self.issued[lane]):
                    raise Fault(
                        f"race in {name}: {_describe(lane)} {'writes' if writes else 'reads'} what {_describe(other)} "
                        f"may still be {'writing' if wrote else 'reading'} since line {earlier}",
                        line,
                    )
        spans = history.setdefault((lane, writes), {})
        spans.pop((start, end), None)
        spans[start, end] = self.issued[lane], line

    def _tensor(self, start: int, end: int, line: int) -> str:
        tensor = self.tensors[bisect.bisect(self.tensors, start, key=lambda tensor: tensor.start) - 1]
        if not tensor.start <= start < end <= tensor.end:
            raise Fault(f"an access lies outside the tensor {tensor.name}", line)
        return tensor.name

    def end(self) -> None:
        for _, line in (*self.raised.values(), *(signal for queue in self.signals.values() for signal in queue)):
            raise Fault("a flag is still set when the kernel ends", line)
        for core, line in self.at_work.items():
            raise Fault(f"{_CORES[core]} ends without waiting for all its pipes", line)


def check(trace: Iterable[str], tensors: list[Tensor]) -> None:
    """Raise `Fault` at the first mistake. `tensors` are in the order of their addresses."""
    state = _AiCore(tensors)
    for record in trace:
        core, pipe, line, action, *rest = record.split()
        if action in ("read", "write"):
            state.access(int(core), int(line), action == "write", rest[0], int(rest[1]), int(rest[2]))
        elif action == "end":
            state.end()
            state = _AiCore(tensors)
        else:
            state.at_work[int(core)] = int(line)
            getattr(state, action)((int(core), pipe), int(line), *rest)
