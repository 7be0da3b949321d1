"""Machine code that ptxas is known to produce only by mistake.

From 12.8 to 13.3 at least, it fuses `r = max(0, min(x, a))` and `r == a` into one `VIMNMX.RELU`, whose predicate says
something else: which of `x` and `a` is less. The generator avoids that form where it sees it. A program can still reach
it through variables, or in its own C++.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from tilecore.errors import TileError
from tilecore_cuda.chip import Chip

#: The architectures that have the instruction. It is two 64-bit words.
_AFFECTED = range(90, 110)
_OPCODE_MASK, _VIMNMX = 0x1FF, 0x048
#: In the second word: the bit that clamps at zero, and the predicates written, which are all ones for none.
_RELU, _PREDICATES = 1 << 12, 0x3F << 17
_EXECUTABLE = 4  # of an ELF section's flags


def instructions(cubin: bytes) -> Iterator[tuple[int, ...]]:
    table, size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    for header in range(table, table + size * count, size):
        flags, start, length = struct.unpack_from("<8xQ8xQQ", cubin, header)
        if flags & _EXECUTABLE:
            yield from struct.iter_unpack("<QQ", cubin[start : start + length])


def refuse_miscompiled(cubin: bytes, arch: str) -> None:
    for low, high in instructions(cubin) if Chip.of(arch).number in _AFFECTED else ():
        if low & _OPCODE_MASK == _VIMNMX and high & _RELU and high & _PREDICATES != _PREDICATES:
            raise TileError(
                "this release of ptxas compiles the kernel wrongly: it mistakes a test for equality of an integer that "
                "is clamped at zero, such as `max(0, min(n, 64)) == 64`. Write the clamp in one expression, "
                "test the value before it is clamped, or use NVRTC 13.5 or later"
            )
