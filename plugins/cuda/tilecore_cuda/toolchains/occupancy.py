"""How many blocks fit on a multiprocessor, worked out with no device. It is for reports: launches ask the driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilecore import cdiv

if TYPE_CHECKING:
    from tilecore_cuda.plan import LaunchPlan

#: A multiprocessor's warps, blocks and kilobytes of shared memory, by compute capability.
_ROOM = {80: (64, 32, 164), 86: (48, 16, 100), 87: (48, 16, 164), 89: (48, 24, 100), 90: (64, 32, 228)}
_ROOM |= {100: (64, 32, 228), 103: (64, 32, 228), 120: (48, 24, 100), 121: (48, 24, 100)}
_QUARTERS, _QUARTER_REGISTERS, _RESERVED_SHARED = 4, 16384, 1024


def occupancy(arch: str, plans: Sequence[LaunchPlan], registers: int) -> dict[str, int]:
    """The figure for the most crowded launch, or none for an architecture that is not known."""
    room = _ROOM.get(int(arch.removeprefix("sm_").rstrip("af")))
    if room is None or not plans:
        return {}
    most_warps, most_blocks, kilobytes = room
    warp_registers = cdiv(max(registers, 1), 8) * 8 * 32
    warps = min(most_warps, _QUARTER_REGISTERS // warp_registers * _QUARTERS)
    by_warps = warps // max(cdiv(plan.threads, 32) for plan in plans)
    by_shared = kilobytes * 1024 // (max(plan.shared_bytes for plan in plans) + _RESERVED_SHARED)
    return {"blocks_per_multiprocessor": min(most_blocks, by_warps, by_shared)}
