"""Checking what a pass leaves. Other people's passes are checked by default, and tilecore's own on request."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilecore.analysis import Footprint
from tilecore.analysis.placement import clashes
from tilecore.ir import Buffer, Kernel, Launch, Level, visit
from tilecore.ir.verify import VerifyError, verify


def check(kernel: Kernel, culprit: str, before: Kernel | None = None) -> None:
    """Raise a `VerifyError` that names `culprit`, which turned `before` into `kernel`, if that is invalid."""
    try:
        verify(kernel)
        if before:
            _check_change(before, kernel)
    except VerifyError as error:
        raise VerifyError(f"{culprit} left invalid IR: {error}") from None


def _check_change(before: Kernel, after: Kernel) -> None:
    if after.level.value < before.level.value:
        raise VerifyError(f"a kernel at the {before.level.name} level cannot go back to {after.level.name}")
    for launch in after.launches:
        earlier = next((each for each in before.launches if each.name == launch.name), None)
        if pair := next(_new_clashes(earlier, launch, after.level), None):
            first, second = (_placed(buffer, launch) for buffer in pair)
            raise VerifyError(f"{first} and {second} overlap, but their lifetimes are not disjoint")


def _new_clashes(before: Launch | None, after: Launch, level: Level) -> Iterator[tuple[Buffer, Buffer]]:
    """Lowering hides some of the order that made a placement safe, so only what the pass itself did counts.

    That is to move a buffer, or to move a use of one in among the uses of another.
    """
    offsets = {(buffer.name, offset) for buffer, offset in before.placement.items()} if before else set()
    moved = {buffer for buffer, offset in after.placement.items() if (buffer.name, offset) not in offsets}
    if not moved and (level is Level.MACHINE or not after.placement):
        return
    known = {_names(pair) for pair in clashes(before)} if before else set()
    for pair in clashes(after):
        if _names(pair) not in known and (moved.intersection(pair) or _are_interleaved(after, *pair)):
            yield pair


def _are_interleaved(launch: Launch, *pair: Buffer) -> bool:
    order = [root for stmt in visit.walk(launch.body) for root in pair if root in Footprint.own(stmt).touched]
    return len(list(itertools.groupby(order))) > 2


def _names(pair: tuple[Buffer, Buffer]) -> frozenset[str]:
    return frozenset(buffer.name for buffer in pair)


def _placed(buffer: Buffer, launch: Launch) -> str:
    start = launch.placement[buffer]
    origin = f", from {buffer.loc}" if buffer.loc else ""
    return f"`{buffer.name}` (bytes {start} to {start + buffer.nbytes - 1}{origin})"
