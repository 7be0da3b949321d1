"""Whether shared buffers that lie on the same bytes are ever needed at the same time."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tilecore.analysis.footprint import Footprint
from tilecore.analysis.lifetimes import lifetimes
from tilecore.analysis.liveness import Liveness
from tilecore.analysis.walk import Path, Position, nested_bodies
from tilecore.ir import Body, Buffer, For, If, Launch, Stmt, Threads, Timing, While, visit

__all__ = ["clashes"]


def clashes(launch: Launch) -> Iterator[tuple[Buffer, Buffer]]:
    """Each pair of placed buffers that share a byte, unless it is proved that they take turns."""
    offsets = launch.placement
    lives, turns = functools.cache(lambda: lifetimes(launch, offsets.__contains__)), _Turns(launch)
    earlier: list[Buffer] = []
    for buffer in sorted((each for each in offsets if each.nbytes), key=offsets.__getitem__):
        earlier = [other for other in earlier if offsets[other] + other.nbytes > offsets[buffer]]
        for other in earlier:
            are_used = other.memory is buffer.memory and other in lives() and buffer in lives()
            if are_used and lives()[other].meets(lives()[buffer]) and not turns.are_taken(other, buffer):
                yield other, buffer
        earlier.append(buffer)


class _Turns:
    """A lifetime is one interval. Two buffers may still take turns within theirs, if each is filled anew."""

    def __init__(self, launch: Launch) -> None:
        self.body = launch.body

    @functools.cached_property
    def liveness(self) -> Liveness | None:
        """None if the order of the statements is not the order of their accesses."""
        is_deferred = any(effect.timing is not Timing.NOW for effect in visit.effects(self.body))
        return None if is_deferred or visit.find(self.body, Threads) else Liveness(self.body)

    def are_taken(self, first: Buffer, second: Buffer) -> bool:
        if self.liveness is None:
            return False
        for position, touched in _steps(self.body, ()):
            for used, other in ((first, second), (second, first)):
                is_live = self.liveness.is_live_before(other, position) or self.liveness.is_live_after(other, position)
                if (used in touched or None in touched) and (is_live or other in touched):
                    return False
        return True


def _steps(body: Body, path: Path) -> Iterator[tuple[Position, frozenset[Buffer | None]]]:
    """What each statement touches. Only serial control flow is looked into."""
    stmt: Stmt
    for at, stmt in enumerate(body):
        is_serial = isinstance(stmt, For | While | If)
        yield (*path, at), (Footprint.own(stmt) if is_serial else Footprint.of(stmt)).touched
        for inner_path, inner in nested_bodies(path, at, stmt) if is_serial else ():
            yield from _steps(inner, inner_path)
