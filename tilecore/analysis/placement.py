"""Whether shared buffers that lie on the same bytes are ever needed at the same time."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tilecore.analysis.footprint import Footprint
from tilecore.analysis.lifetimes import lifetimes
from tilecore.analysis.liveness import Liveness
from tilecore.analysis.walk import Path, Position, nested_bodies
from tilecore.ir import Async, Body, Buffer, For, If, Launch, Threads, Timing, Wait, While, visit

__all__ = ["clashes"]


def clashes(launch: Launch) -> Iterator[tuple[Buffer, Buffer]]:
    """Each pair of placed buffers that share a byte, unless it is proved that they take turns."""
    offsets = launch.placement
    lives = functools.cache(lambda: lifetimes(launch, offsets.__contains__))
    earlier: list[Buffer] = []
    for buffer in sorted((each for each in offsets if each.nbytes), key=offsets.__getitem__):
        earlier = [other for other in earlier if offsets[other] + other.nbytes > offsets[buffer]]
        for other in earlier:
            are_used = other.memory is buffer.memory and other in lives() and buffer in lives()
            if are_used and lives()[other].meets(lives()[buffer]) and not _take_turns(launch.body, other, buffer):
                yield other, buffer
        earlier.append(buffer)


def _take_turns(body: Body, first: Buffer, second: Buffer) -> bool:
    """A lifetime is one interval. Two buffers may still take turns within theirs, if each is filled anew."""
    nested = (inner for stmt in visit.walk(body) for inner in visit.bodies(stmt))
    if visit.find(body, Threads) or not all(_is_awaited(each, {first, second}) for each in (body, *nested)):
        return False
    body = visit.rewrite(body, lambda s: s.body if isinstance(s, Async) else () if isinstance(s, Wait) else None)
    liveness = Liveness(body)
    for position, touched in _steps(body, ()):
        for used, other in ((first, second), (second, first)):
            is_live = liveness.is_live_before(other, position) or liveness.is_live_after(other, position)
            if (used in touched or None in touched) and (is_live or other in touched):
                return False
    return True


def _is_awaited(body: Body, pair: set[Buffer]) -> bool:
    """Whether each asynchronous use of the pair in a body is over before the next use, and before the body ends."""
    queue = None
    for stmt in body:
        if isinstance(stmt, Wait):
            queue = None if (stmt.queue, stmt.pending) == (queue, 0) else queue
        elif not pair.isdisjoint(Footprint.of(stmt).touched):
            if queue or any(effect.timing is Timing.BEGINS for effect in stmt.effects()):
                return False
            queue = stmt.queue if isinstance(stmt, Async) else None
    return queue is None


def _steps(body: Body, path: Path) -> Iterator[tuple[Position, frozenset[Buffer | None]]]:
    """What each statement touches. Only serial control flow is looked into."""
    for at, stmt in enumerate(body):
        is_serial = isinstance(stmt, For | While | If)
        yield (*path, at), (Footprint.own(stmt) if is_serial else Footprint.of(stmt)).touched
        for inner_path, inner in nested_bodies(path, at, stmt) if is_serial else ():
            yield from _steps(inner, inner_path)
