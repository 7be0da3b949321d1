"""What an A2 or A3 chip has.

An AI core is one cube core, which multiplies matrices, and two vector cores. They share nothing but global
memory. Each issues its instructions in order to several pipes, which then run independently.

    global --MTE2--> L1 --MTE1--> L0A, L0B --M--> L0C --FIX--> global        a cube core
    global --MTE2--> UB --V, S--> UB --MTE3--> global                        a vector core
"""

from __future__ import annotations

import enum
import math

from tilecore.ir import Buffer, DType, Memory
from tilecore.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, INT32


class Core(enum.Enum):
    CUBE = "cube"
    VECTOR = "vector"
    #: The second vector core. Where the cube core is at work, it only takes its part in cross-core flags.
    SECOND_VECTOR = "second vector"


class Pipe(enum.Enum):
    """A pipe of one core. `label` is its name in PTO."""

    SCALAR = (Core.VECTOR, "S")
    VECTOR = (Core.VECTOR, "V")
    LOAD = (Core.VECTOR, "MTE2")
    STORE = (Core.VECTOR, "MTE3")
    CUBE_SCALAR = (Core.CUBE, "S")
    CUBE_LOAD = (Core.CUBE, "MTE2")
    EXTRACT = (Core.CUBE, "MTE1")
    MATRIX = (Core.CUBE, "M")
    FIX = (Core.CUBE, "FIX")

    def __init__(self, core: Core, label: str) -> None:
        self.core, self.label = core, label


class Space(Memory):
    UB = "UB"
    L1 = "L1"
    L0A = "L0A"
    L0B = "L0B"
    L0C = "L0C"
    WORKSPACE = "workspace"  # global memory that one AI core has to itself

    def footprint(self, buffer: Buffer, spanned: int) -> int:
        if self in (Space.L1, Space.L0C):
            return math.prod(in_fractals(buffer)) * buffer.dtype.bytes
        return round_up(spanned, BLOCK)


KIB = 1024
#: PTO keeps the last 8 KiB of UB's 192 for itself, and the prelude the 256 bytes before those.
CAPACITY = {
    Space.UB: 184 * KIB - 256,
    Space.L1: 512 * KIB,
    Space.L0A: 64 * KIB,
    Space.L0B: 64 * KIB,
    Space.L0C: 128 * KIB,
}
UB_RESERVE = 8 * KIB
STACK_BYTES = 16 * KIB  # for local arrays: half of the stack that the toolchain asks for
MAX_CORES = 24
EVENTS = 6  # for flags between two pipes. The chip has 8, and Huawei's own code reserves the last two

BLOCK = 32  # bytes: every tile, and each of its rows, starts on a multiple
FRACTAL_BYTES = 512  # the same for the cube core's tiles
MAX_ROWS = 240  # a vector instruction repeats at most 255 times
MAX_PITCH = 255 * BLOCK  # bytes between its repeats
MAX_LOAD_STRIDE = 65535  # elements between the rows of a load into L1

DTYPES = (
    *("float32", "float16", "bfloat16", "bool"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)
VECTOR_DTYPES = (FLOAT32, FLOAT16, INT32, INT16)
ATOMIC_DTYPES = (FLOAT32, FLOAT16, BFLOAT16, INT32, INT16, INT8)
#: The cube core's accumulator type for each operand type.
ACCUMULATORS = {FLOAT16: FLOAT32, BFLOAT16: FLOAT32, FLOAT32: FLOAT32, INT8: INT32}


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def lanes(dtype: DType) -> int:
    """The elements in a block."""
    return BLOCK // dtype.bytes


def fractal(dtype: DType) -> int:
    """What both extents of a cube core's operand, or of its result, are padded to a multiple of."""
    return 16 if dtype.is_float else lanes(INT8)


def in_fractals(matrix: Buffer) -> tuple[int, int]:
    """The shape of a cube core's matrix, padded to whole fractals."""
    rows, cols = (round_up(extent, fractal(matrix.dtype)) for extent in matrix.dims)
    return rows, cols
