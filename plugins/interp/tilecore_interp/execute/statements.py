"""The statements that each lane carries out for itself."""

from __future__ import annotations

import numpy as np

from tilecore import ir
from tilecore.errors import CheckError
from tilecore.ir import build
from tilecore.ir.semantics import Array
from tilecore_interp.execute.lanes import Lanes
from tilecore_interp.state import values
from tilecore_interp.state.access import Access
from tilecore_interp.state.races import RaceScope
from tilecore_interp.state.values import Value


def let(stmt: ir.Let, lanes: Lanes) -> None:
    lanes.bind(stmt.var, lanes.value(stmt.value))


def alloc(stmt: ir.Alloc, lanes: Lanes) -> None:
    window = lanes.window(stmt.buffer)
    if stmt.init is not None:
        lanes.access(stmt.buffer, (build.ZERO,) * len(window.shape), writing=True).write(lanes.value(stmt.init))
    elif not lanes.block.call.checks.uninitialised:
        return
    elif window.thread_pitch:
        share = window.storage.units // lanes.block.threads
        window.storage.forget(lanes.thread[:, None].astype(np.int64) * share + np.arange(share))
    elif lanes.frame.parent is None and lanes.count == len(lanes.step.role):
        window.storage.forget()  # not for stragglers: the threads ahead of them may have filled it


def make_tensor(stmt: ir.MakeTensor, lanes: Lanes) -> None:
    addresses = lanes.defined(stmt.address, f"is the address of {stmt.buffer.name}").astype(np.uint64)
    if (misaligned := addresses % stmt.buffer.dtype.bytes != 0).any():
        address = int(addresses[misaligned][0])
        raise CheckError(f"{stmt.buffer.name} holds {stmt.buffer.dtype}, so it cannot lie at {address:#x}", stmt.loc)
    lanes.bind(stmt.buffer, Value(addresses))


def store(stmt: ir.Store, lanes: Lanes) -> None:
    frame, call = lanes.frame, lanes.block.call
    among_threads = bool(lanes.step.racy) and frame.parent is None and lanes.count > 1 and call.checks.races
    if among_threads:
        if stmt.buffer.scope is ir.Scope.FRAGMENT:
            lanes.value(stmt.value)  # each thread reads a copy of its own, so only the writes can disagree
        remedy = "threads run a statement in no order, so let one of them do it, or use an atomic operation"
        frame.race_scope = RaceScope(call.shadow, lanes.step.racy, lanes.block.threads, "thread {}".format, remedy)
    value = lanes.guarded(lanes.value(stmt.value))
    lanes.access(stmt.buffer, stmt.indices, writing=True).write(value)
    if among_threads:
        frame.race_scope = None


def atomic(stmt: ir.Atomic, lanes: Lanes) -> None:
    value = lanes.guarded(lanes.value(stmt.value))
    access = lanes.access(stmt.buffer, stmt.indices, writing=True)
    if isinstance(stmt, ir.CompareAndSwap):
        old = _compare_and_swap(access, lanes.value(stmt.expected), value)
    else:
        old = update(access, stmt.op, value)
    if stmt.result is None:
        return
    if (primary := lanes.primary) is not None and primary.any() and stmt.buffer.scope is not ir.Scope.LOCAL:
        actor = lanes.own(lanes.frame.actor)
        lane_of = np.zeros(actor.max() + 1, np.int64)
        lane_of[actor[primary]] = np.flatnonzero(primary)
        old = old.at(lane_of[actor])
    lanes.bind(stmt.result, old)


def _compare_and_swap(access: Access, expected: Value, operands: Value) -> Value:
    """What each swap found. Those of one element take turns, and each sees what the one before it left."""
    for race_scope, who in access.conflicts.items():
        race_scope.update(access, who)
    order = np.argsort(access.positions, kind="stable")
    positions, found = access.positions[order], access.peek().at(order)
    expected, operands = (each.map(access.pick).at(order) for each in (expected, operands))
    turns, left = np.arange(len(order)) - positions.searchsorted(positions), found
    dtype, bits = access.window.buffer.dtype, f"u{found.data.itemsize}"
    for turn in range(turns.max(initial=-1) + 1):
        now = np.flatnonzero(turns == turn)
        found = found.updated(now, left.at(now - 1)) if turn else found
        old, wanted = found.at(now), expected.at(now)
        matches = Value(old.data.view(bits) == wanted.data.view(bits)).poisoned(old.poison, wanted.poison)
        left = left.updated(now, values.apply("select", (matches, operands.at(now), old), dtype, dtype))
    back = np.argsort(order)
    access.poke(left.at(back))
    return found.at(back).map(access.spread)


def update(access: Access, combiner: str, operands: Value) -> Value:
    """Combine values into elements, in order, and return what each of them found there.

    Updates are sorted by element, and those of one element are combined by a scan that doubles its reach.
    """
    for race_scope, who in access.conflicts.items():
        race_scope.update(access, who)
    dtype, order = access.window.buffer.dtype, np.argsort(access.positions, kind="stable")
    positions, old, running = access.positions[order], access.peek().at(order), operands.map(access.pick).at(order)
    first = np.diff(positions, prepend=-1) != 0
    running = running.updated(first, values.combine(combiner, old.at(first), running.at(first), dtype))
    reach = 1
    while (later := np.flatnonzero(positions[reach:] == positions[:-reach]) + reach).size:
        running = running.updated(later, values.combine(combiner, running.at(later - reach), running.at(later), dtype))
        reach *= 2
    back = np.argsort(order)
    access.poke(running.at(back))
    rest = np.flatnonzero(~first)
    return old.updated(rest, running.at(rest - 1)).at(back).map(access.spread)


def move(stmt: ir.Move, lanes: Lanes) -> None:
    def run(place: ir.Address, among: Lanes, active: Array | None) -> Access:
        window, positions, inside = among.locate(place.buffer, place.indices)
        if inside is not None or positions.max() + stmt.count > window.storage.units // window.units_each:
            raise CheckError(f"out of bounds: a vector access leaves {place.buffer.name}", stmt.loc)
        conflicts = {race_scope: who[:, None] for race_scope, who in among.conflicts(window).items()}
        positions, shape = positions[:, None] + np.arange(stmt.count), (among.count, stmt.count)
        return Access(window, positions, active, shape, conflicts, among.block.call.ledger, stmt.loc)

    guard = lanes.each(stmt.guard, "guards a vector access") != 0
    value = values.scalar(0, stmt.src.buffer.dtype).broadcast((lanes.count, stmt.count))
    if guard.any():
        value = value.updated(guard, run(stmt.src, Lanes(lanes.frame, lanes.where(guard), lanes.step), None).read())
    primary = None if stmt.dst.buffer.scope is ir.Scope.LOCAL else lanes.primary
    run(stmt.dst, lanes, None if primary is None else primary[:, None]).write(value)


def check(stmt: ir.Assert | ir.Assume, lanes: Lanes) -> None:
    holds = lanes.each(stmt.condition, "is tested by an assertion")
    if not holds.all():
        what = f"assertion failed: {stmt.message}" if isinstance(stmt, ir.Assert) else "T.assume's promise is broken"
        raise CheckError(f"{what} (block {lanes.block.number[0]}, thread {lanes.thread[holds.argmin()]})", stmt.loc)


def print_(stmt: ir.Print, lanes: Lanes) -> None:
    def column(part: str | ir.Expr) -> list[str]:
        if isinstance(part, str):
            return [part] * lanes.count
        data = lanes.value(part).broadcast((lanes.count,)).data
        return [f"{float(item):f}" if part.dtype.is_float else str(int(item)) for item in data]

    columns, primary = [column(part) for part in stmt.parts], lanes.primary
    for lane in range(lanes.count):
        if primary is None or primary[lane]:
            print("".join(texts[lane] for texts in columns))
