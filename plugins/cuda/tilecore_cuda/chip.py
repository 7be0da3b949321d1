"""What each generation of GPU has."""

from __future__ import annotations

import re

import attrs

from tilecore.context import PassContext
from tilecore.errors import TileError
from tilecore_cuda.options import NO_BULK, NO_WGMMA

WARPGROUP = 128
MOST_THREADS = 1024
REGISTERS = 65536
LARGEST_CLUSTER = 16

#: A multiprocessor's warps, blocks and kilobytes of shared memory, by compute capability.
_ROOM = {75: (32, 16, 64), 80: (64, 32, 164), 86: (48, 16, 100), 87: (48, 16, 164), 89: (48, 24, 100)}
_ROOM |= {90: (64, 32, 228), 100: (64, 32, 228), 103: (64, 32, 228), 110: (48, 24, 228)}
_ROOM |= {120: (48, 24, 100), 121: (48, 24, 100)}


@attrs.frozen
class Chip:
    arch: str
    number: int
    warps: int
    blocks: int
    shared_kilobytes: int

    @staticmethod
    def of(arch: str) -> Chip:
        found = re.fullmatch(r"sm_(\d+)[af]?", arch)
        if not found or int(found[1]) not in _ROOM:
            known = ", ".join(f"sm_{number}{'a' * (number == 90)}" for number in _ROOM)
            raise TileError(f"tilecore does not compile for the architecture {arch!r}; it knows {known}")
        return Chip(arch, int(found[1]), *_ROOM[int(found[1])])

    @property
    def copies_across_clusters(self) -> bool:
        """Whether a bulk load may name a cluster's memory at no cost.

        On sm_120 and sm_121 that is a call into the driver, which then sets gigabytes of device memory aside.
        """
        return 90 <= self.number < 120

    @property
    def emulates_fp8_mma(self) -> bool:
        """Whether ptxas turns an `mma.sync` of fp8 into conversions and two of float16."""
        return 90 <= self.number < 120

    @property
    def _reserved_bytes(self) -> int:
        """What the driver keeps of a multiprocessor's shared memory for each block."""
        return 1024 if self.number >= 80 else 0

    @property
    def shared_bytes(self) -> int:
        """The most that one block may have."""
        return self.shared_kilobytes * 1024 - self._reserved_bytes

    def blocks_that_fit(self, threads: int, shared_bytes: int, registers: int = 1) -> int:
        """How many blocks run at once on a multiprocessor. Each quarter of it has its own registers."""
        warps = min(self.warps, REGISTERS // 4 // (-(-registers // 8) * 8 * 32) * 4)
        by_shared = self.shared_kilobytes * 1024 // max(shared_bytes + self._reserved_bytes, 1)
        return min(self.blocks, warps // -(-threads // 32), by_shared)


def chip(ctx: PassContext) -> Chip:
    return Chip.of(ctx.target.arch)


def uses_wgmma(ctx: PassContext) -> bool:
    return ctx.target.arch == "sm_90a" and not ctx[NO_WGMMA]


def uses_bulk_copies(ctx: PassContext) -> bool:
    return chip(ctx).number >= 90 and not ctx[NO_BULK]


#: The shared memory that the two mbarriers of a channel's slot take.
SLOT_BYTES = 16
