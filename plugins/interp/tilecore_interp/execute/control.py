"""Control flow: moving lanes from step to step.

Of the lanes that can move, those at the lowest step go first, which keeps a block in lockstep. Lanes that must
wait (at a barrier, for a channel, for the rest of their role, or in a loop that spins) stay where they are while
others go on. That is all that roles need in order to make progress side by side.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilecore import ir
from tilecore.errors import CheckError
from tilecore.ir.dtypes import INT64
from tilecore.ir.semantics import Array
from tilecore_interp.execute import parallel, statements, tiles, warps
from tilecore_interp.execute.lanes import Lanes
from tilecore_interp.execute.program import Action, Step
from tilecore_interp.state import values
from tilecore_interp.state.frames import Block, Frame
from tilecore_interp.state.values import Value, where

#: Where lanes go from a step, as pairs of a step and an index of lanes. Empty if they all have to wait.
Moves = list[tuple[int, Array | None]]

STATEMENTS: dict[type[ir.Stmt], Callable[[Any, Lanes], None]] = {
    ir.Let: statements.let,
    ir.Alloc: statements.alloc,
    ir.MakeTensor: statements.make_tensor,
    ir.Store: statements.store,
    ir.Atomic: statements.atomic,
    ir.CompareAndSwap: statements.atomic,
    ir.Move: statements.move,
    ir.Assert: statements.check,
    ir.Assume: statements.check,
    ir.Print: statements.print_,
    ir.Shuffle: warps.shuffle,
    ir.Vote: warps.vote,
    ir.Copy: tiles.copy,
    ir.Fill: tiles.fill,
    ir.Gemm: tiles.gemm,
    ir.Reduce: tiles.reduce,
    ir.Scan: tiles.scan,
}


class Runner:
    """Runs the lanes of a frame through a list of steps."""

    def __init__(self, steps: list[Step], frame: Frame) -> None:
        self.steps, self.frame = steps, frame
        #: The lanes at each step; None stands for all of the frame's.
        self.waiting: dict[int, Array | None] = {0: None} if steps else {}

    def run(self) -> bool:
        """Go on until every lane has ended or is stuck. Returns whether any moved."""
        moved = False
        while any(self._try(at) for at in sorted(self.waiting)):
            moved = True
        return moved

    @property
    def spins(self) -> bool:
        """Whether some lanes wait for memory to change."""
        return any(self.steps[at].action is Action.AGAIN for at in self.waiting)

    def deadlock(self) -> CheckError:
        lines = [f"deadlock in block {self.frame.block.number[0]}:"]
        for at, index in sorted(self.waiting.items()):
            lanes = Lanes(self.frame, index, self.steps[at])
            lines.append(f"{_threads(lanes.thread)} {_awaited(lanes)}\n  at {where(lanes.loc)}")
        return CheckError("\n".join(lines))

    def _try(self, at: int) -> bool:
        moves = self._take(at, Lanes(self.frame, self.waiting[at], self.steps[at]))
        if moves:
            del self.waiting[at]
        for target, index in moves:
            if target == len(self.steps):
                if self.frame.parent is None:
                    self.frame.block.alive[slice(None) if index is None else index] = False
                continue
            if index is not None and (there := self.waiting.get(target)) is not None:
                index = np.union1d(index, there)
            self.waiting[target] = None if index is None or len(index) == len(self.frame.thread) else index
        return bool(moves)

    def _take(self, at: int, lanes: Lanes) -> Moves:
        step, ledger = lanes.step, lanes.block.call.ledger
        stmt: Any = step.stmt
        match step.action:
            case Action.DO:
                return self._do(at, lanes)
            case Action.BRANCH:
                return _split(lanes, _decide(stmt, lanes), at + 1, step.target)
            case Action.BEGIN:
                extent = lanes.defined(stmt.extent, "decides how often a loop runs")
                lanes.bind((stmt.var, "extent"), Value(extent))
                lanes.bind(stmt.var, values.scalar(0, stmt.var.dtype))
                return _split(lanes, extent > 0, at + 1, step.target)
            case Action.REPEAT:
                counter = lanes.lookup(stmt.var).data + 1
                lanes.bind(stmt.var, Value(counter))
                return _split(lanes, counter < lanes.lookup((stmt.var, "extent")).data, step.target, at + 1)
            case Action.TEST:
                lanes.bind(step, values.scalar(ledger.changes, INT64))
                return _split(
                    lanes, lanes.defined(stmt.condition, "decides how often a loop runs"), at + 1, step.target
                )
            case Action.AGAIN if (lanes.lookup(self.steps[step.target]).data == ledger.changes).all():
                return []  # nothing has changed since the iteration began, so the next would go the same way
            case Action.ENTER:
                inside = (lanes.thread >= stmt.first) & (lanes.thread < stmt.first + stmt.count)
                return _split(lanes, inside, at + 1, step.target)
            case Action.RETURN:
                lanes.block.alive[lanes.thread] = False
                return [(len(self.steps), lanes.index)]
            case Action.FILLED:
                if lanes.count < len(step.role):
                    return []
                lanes.block.filled.add((stmt.channel, lanes.integer(stmt.ticket)))
                return [(at + 1, lanes.index)]
        return [(step.target, lanes.index)]

    def _do(self, at: int, lanes: Lanes) -> Moves:
        stmt = lanes.step.stmt
        if stmt.collective and lanes.count < len(lanes.step.role):
            return []
        if perform := STATEMENTS.get(type(stmt)):
            perform(stmt, lanes)
        elif isinstance(stmt, ir.NumpyOp):
            tiles.call_reference(stmt, lanes)
        elif isinstance(stmt, ir.Parallel):
            for frame in parallel.frames(stmt, lanes):
                runner = Runner(lanes.step.body, frame)
                runner.run()
                if runner.waiting:
                    raise runner.deadlock()
            return _split(lanes, lanes.block.alive[lanes.thread], at + 1, len(self.steps))
        elif isinstance(stmt, ir.Handover):
            if not _hand_over(stmt, lanes):
                return []
        elif isinstance(stmt, ir.Arrive):
            _arrive(stmt, lanes)
        elif isinstance(stmt, ir.Sync) and self.frame.parent is None:
            released = _synchronize(stmt, lanes)
            return _split(lanes, released, at + 1, at) if released.any() else []
        return [(at + 1, lanes.index)]


def _split(lanes: Lanes, condition: Array, if_true: int, if_false: int) -> Moves:
    taken = np.count_nonzero(condition)
    if taken in (0, len(condition)):
        return [(if_true if taken else if_false, lanes.index)]
    return [(if_true, lanes.where(condition)), (if_false, lanes.where(~condition))]


def _decide(stmt: ir.If, lanes: Lanes) -> Array:
    """Which lanes take a branch. With a poisoned condition, they take the first that is not empty, and poison it."""
    condition = lanes.value(stmt.condition)
    if condition.poison is not None or lanes.step in lanes.frame.poisoned_branches:
        lanes.bind(lanes.step, condition)
    if condition.poison is None:
        return condition.data
    if ir.visit.find(stmt, ir.Jump):
        return lanes.defined(stmt.condition, "decides whether a loop or a thread goes on")
    lanes.frame.poisoned_branches |= {lanes.step}
    return np.where(condition.poison != 0, bool(stmt.then), condition.data)


def _hand_over(stmt: ir.Handover, lanes: Lanes) -> bool:
    block, channel, ticket = lanes.block, stmt.channel, lanes.integer(stmt.ticket)
    if isinstance(stmt, ir.Produce):
        return ticket < channel.stages or (channel, ticket - channel.stages) in block.emptied
    if isinstance(stmt, ir.Receive):
        return (channel, ticket) in block.filled
    block.emptied.add((channel, ticket))
    return True


def _synchronize(stmt: ir.Sync, lanes: Lanes) -> Array:
    """Arrive at a barrier, unless already there, and return which lanes may leave it."""
    block, thread = lanes.block, lanes.thread
    numbers = lanes.each(stmt.barrier or ir.build.ZERO, "chooses a barrier")
    block.barrier[thread] = np.where(block.released[thread], -1, numbers)
    for number in np.unique(numbers).tolist():
        _complete(block, number, stmt.count or int(np.count_nonzero(block.alive)))
    released: Array = block.released[thread]
    block.released[thread] = False
    return released


def _arrive(stmt: ir.Arrive, lanes: Lanes) -> None:
    numbers = lanes.each(stmt.barrier, "chooses a barrier").tolist()
    lanes.block.arrivals.update(numbers)
    for number in set(numbers):
        _complete(lanes.block, number, stmt.count)


def _complete(block: Block, number: int, needed: int) -> None:
    """Release a barrier's waiting threads, each time that `needed` threads have arrived."""
    waiting = np.flatnonzero(block.barrier == number)
    complete = (len(waiting) + block.arrivals[number]) // needed * needed
    passed = min(block.arrivals[number], complete)
    block.arrivals[number] -= passed
    freed = waiting[: complete - passed]
    block.barrier[freed], block.released[freed] = -1, True


def _threads(thread: Array) -> str:
    numbers = np.unique(thread)
    if len(numbers) == 1:
        return f"thread {numbers[0]} waits"
    gaps = f" ({len(numbers)} of them)" if len(numbers) <= numbers[-1] - numbers[0] else ""
    return f"threads {numbers[0]} to {numbers[-1]}{gaps} wait"


def _awaited(lanes: Lanes) -> str:
    stmt, role = lanes.step.stmt, lanes.step.role
    if stmt.collective and lanes.count < len(role):
        return f"for the rest of threads {role[0]} to {role[-1]}, which must all reach a tile operation"
    if isinstance(stmt, ir.Handover):
        state = "released" if isinstance(stmt, ir.Produce) else "filled"
        return f"for the slot of ticket {lanes.integer(stmt.ticket)} of {stmt.channel.name} to be {state}"
    if isinstance(stmt, ir.Sync):
        return f"at a barrier for {stmt.count or np.count_nonzero(lanes.block.alive)} threads"
    return "in a loop that changes nothing"
