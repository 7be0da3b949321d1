"""Checking what a pass leaves. Other people's passes are checked by default, and tilecore's own on request."""

from __future__ import annotations

from tilecore.analysis.placement import clashes
from tilecore.ir import Buffer, Kernel, Launch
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
    found = [(launch, pair) for launch in after.launches if launch.placement for pair in clashes(launch)]
    # Lowering hides some of the order that made a placement safe, so a pair that looked unsafe already does not count.
    known = {_names(pair) for launch in before.launches if found and launch.placement for pair in clashes(launch)}
    for launch, pair in found:
        if _names(pair) not in known:
            first, second = (_placed(buffer, launch) for buffer in pair)
            raise VerifyError(f"{first} and {second} overlap, but their lifetimes are not disjoint")


def _names(pair: tuple[Buffer, Buffer]) -> frozenset[str]:
    return frozenset(buffer.name for buffer in pair)


def _placed(buffer: Buffer, launch: Launch) -> str:
    start = launch.placement[buffer]
    origin = f", from {buffer.loc}" if buffer.loc else ""
    return f"`{buffer.name}` (bytes {start} to {start + buffer.nbytes - 1}{origin})"
