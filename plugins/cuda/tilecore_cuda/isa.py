"""The NVIDIA instructions of the Machine level. Each is one PTX instruction, with PTX's meaning.

The generator prints them and the simulator runs them, beside the core's per-thread statements. At this level
every buffer in a `Load`, `Store` or `Address` has one axis, and swizzles are spelt out in the index. A
register operand is the address of consecutive 32-bit words in a local buffer. Element types are those of
the operands' buffers. `Commit` and `Wait` stand for the group instructions of `cp.async` ("load"), bulk
stores ("store", waiting for the reads) and `wgmma` ("mma").
"""

from __future__ import annotations

from typing import Literal

import attrs

from tilecore.ir import (
    BINDING,
    Address,
    Arrive,
    Body,
    Buffer,
    Effect,
    Expr,
    Inert,
    Mode,
    Node,
    Plain,
    Stmt,
    Timing,
    Var,
    build,
)
from tilecore_cuda.plan import TensorMap as TensorMap


@attrs.frozen
class Instruction(Stmt):
    """Base of the statements here. Control goes on after each, and passes may assume nothing else of it."""

    leaves_control = False


def _use(mode: Mode, place: Address | Buffer, timing: Timing = Timing.NOW) -> Effect:
    return Effect(mode, build.whole(place if isinstance(place, Buffer) else place.buffer), timing)


@attrs.frozen
class CpAsync(Plain):
    """Start copying 4, 8 or 16 bytes from global to shared memory; zeros where `guard` is false."""

    dst: Address
    src: Address
    nbytes: int
    guard: Expr = build.TRUE

    def effects(self) -> tuple[Effect, ...]:
        return _use(Mode.READ, self.src, Timing.BEGINS), _use(Mode.WRITE, self.dst, Timing.BEGINS)


@attrs.frozen
class PrefetchLine(Plain):
    """`prefetch.global.L2`: start bringing the line that holds an element into the cache."""

    place: Address

    def effects(self) -> tuple[Effect, ...]:
        return (_use(Mode.READ, self.place),)

    def expand(self) -> Body:
        return ()


@attrs.frozen
class MatrixMove(Plain):
    """`ldmatrix` or `stmatrix` of `count` (1, 2 or 4) 8x8 matrices of 16-bit items. Each lane gives a `row`."""

    store: bool
    registers: Address
    row: Address
    count: int
    transposed: bool = False

    def effects(self) -> tuple[Effect, ...]:
        src, dst = (self.registers, self.row) if self.store else (self.row, self.registers)
        return _use(Mode.READ, src), _use(Mode.WRITE, dst)


@attrs.frozen
class PackPair(Plain):
    """Convert two float32 values to two neighbouring 16-bit or 8-bit floats of a local buffer, as `cast` does."""

    dst: Address
    low: Expr
    high: Expr

    def effects(self) -> tuple[Effect, ...]:
        return (_use(Mode.WRITE, self.dst),)


@attrs.frozen
class AtomicAddVector(Plain):
    """Add `count` consecutive floats of a local buffer to global memory, each of them atomically."""

    dst: Address
    src: Address
    count: int

    def effects(self) -> tuple[Effect, ...]:
        return _use(Mode.READ, self.src), _use(Mode.UPDATE, self.dst)


@attrs.frozen
class Mma(Instruction):
    """`mma.sync` m16n8, row by column, over 32 bytes of K: `acc += a @ b`. float32 operands are read as TF32."""

    acc: Address
    a: Address
    b: Address

    def effects(self) -> tuple[Effect, ...]:
        return (*(_use(Mode.READ, x) for x in (self.a, self.b, self.acc)), _use(Mode.WRITE, self.acc))


@attrs.frozen
class MatrixDescriptor(Node):
    """A `wgmma` operand in shared memory, at `advance` bytes past the unswizzled address `start`.

    `advance` is constant once loops are unrolled. `leading` and `stride` are the descriptor's two offsets,
    in bytes; `swizzle` is 32, 64 or 128; `transposed` marks an MN-major operand.
    """

    start: Address
    advance: Expr
    leading: int
    stride: int
    swizzle: int
    transposed: bool = False


@attrs.frozen
class Wgmma(Instruction):
    """`wgmma.mma_async` m64, over 32 bytes of K: `acc = a @ b`, plus `acc` where `accumulate` holds."""

    acc: Address
    a: Address | MatrixDescriptor
    b: MatrixDescriptor
    n: int
    accumulate: Expr

    def effects(self) -> tuple[Effect, ...]:
        read = (self.a if isinstance(self.a, Address) else self.a.start, self.b.start, self.acc)
        return (*(_use(Mode.READ, x, Timing.BEGINS) for x in read), _use(Mode.WRITE, self.acc, Timing.BEGINS))


@attrs.frozen
class PinRegisters(Plain):
    """No instruction: keeps the C++ compiler from moving uses of a local buffer across this point."""

    buffer: Buffer

    def effects(self) -> tuple[Effect, ...]:
        return _use(Mode.READ, self.buffer), _use(Mode.WRITE, self.buffer)

    def expand(self) -> Body:
        return ()


@attrs.frozen
class Fence(Inert, Instruction):
    """`wgmma.fence`, `fence.proxy.async` (shared or global), `fence.mbarrier_init` or a device-wide `fence`."""

    kind: Literal["wgmma", "proxy", "proxy_global", "barrier_init", "device"]

    def expand(self) -> Body | None:
        """Only a device-wide fence means anything where every access takes the same route to memory."""
        return None if self.kind == "device" else ()


@attrs.frozen
class NameTensorMap(Instruction):
    """Bind a handle to a descriptor. What external code does with it is unknown, so its effects are undeclared."""

    result: Var = attrs.field(metadata=BINDING)
    map: TensorMap


@attrs.frozen
class NameElement(Instruction):
    """Bind a handle to an element, which external code takes by reference."""

    result: Var = attrs.field(metadata=BINDING)
    place: Address


@attrs.frozen
class NameRegisters(Instruction):
    """Bind a handle to a thread's own elements of a fragment, for external code."""

    collective = True

    result: Var = attrs.field(metadata=BINDING)
    fragment: Buffer

    def effects(self) -> tuple[Effect, ...]:
        return _use(Mode.READ, self.fragment), _use(Mode.WRITE, self.fragment)


@attrs.frozen
class TmaLoad(Instruction):
    """Start loading a box to the unswizzled address `dst`. Its bytes are counted off at `barrier`.

    With `multicast`, a mask of ranks, the box and the count go to the same addresses in each of those blocks.
    """

    map: TensorMap
    coordinates: tuple[Expr, ...]
    dst: Address
    barrier: Address
    multicast: int = 0

    def effects(self) -> tuple[Effect, ...]:
        return _use(Mode.READ, self.map.tensor, Timing.BEGINS), _use(Mode.WRITE, self.dst, Timing.BEGINS)


@attrs.frozen
class TmaStore(Instruction):
    """Start storing a box, in the "store" queue; with `combine`, as `cp.reduce.async.bulk.tensor`."""

    map: TensorMap
    coordinates: tuple[Expr, ...]
    src: Address
    combine: str | None = None

    def effects(self) -> tuple[Effect, ...]:
        mode = Mode.UPDATE if self.combine else Mode.WRITE
        return _use(Mode.READ, self.src, Timing.BEGINS), _use(mode, self.map.tensor, Timing.BEGINS)


@attrs.frozen
class StoreToPeer(Instruction):
    """Store 4, 8 or 16 bytes of registers to shared memory in the block of rank `peer`.

    With a `barrier` it is `st.async`, and its bytes are counted off at that block's barrier.
    """

    dst: Address
    src: Address
    nbytes: int
    peer: Expr
    barrier: Address | None = None

    def effects(self) -> tuple[Effect, ...]:
        return _use(Mode.READ, self.src), _use(Mode.WRITE, self.dst, Timing.BEGINS)


@attrs.frozen
class BarrierOp(Inert, Instruction):
    """Base of the instructions on an mbarrier, which is an element of a shared uint64 buffer."""

    synchronizes = True

    barrier: Address


@attrs.frozen
class BarrierInit(BarrierOp):
    count: Expr


@attrs.frozen
class BarrierArrive(BarrierOp):
    """Arrive, having first announced `expect` more bytes; or arrive at the barrier of the block of rank `peer`."""

    expect: Expr | None = None
    peer: Expr | None = None


@attrs.frozen
class BarrierExpect(BarrierOp):
    """Announce more bytes, without arriving."""

    nbytes: Expr


@attrs.frozen
class BarrierArriveAfterLoads(BarrierOp):
    """`cp.async.mbarrier.arrive.noinc`: arrive once the thread's earlier `cp.async` copies have landed."""


@attrs.frozen
class BarrierWait(BarrierOp):
    """Wait until the phase of this parity is complete."""

    parity: Expr


@attrs.frozen
class NamedArrive(Inert, Instruction):
    """`bar.arrive`: count towards a numbered `Sync` without waiting."""

    synchronizes = True

    barrier: Expr
    count: int

    def expand(self) -> Body:
        return (Arrive(self.barrier, self.count),)


@attrs.frozen
class ClusterBarrier(Inert, Instruction):
    """One half of the barrier for all threads of a cluster. Clusters are consecutive blocks; x varies fastest."""

    synchronizes = True

    half: Literal["arrive", "wait"]


@attrs.frozen
class GridSync(Instruction):
    """Wait for every thread of the grid. It makes the launch cooperative."""

    collective = True
    synchronizes = True


@attrs.frozen
class DependentLaunch(Instruction):
    """`griddepcontrol`. A launch that waits may start before the one ahead of it in the stream has ended."""

    action: Literal["wait", "trigger"]

    def expand(self) -> Body:
        """Elsewhere, a launch begins only once the one ahead has ended."""
        return ()


@attrs.frozen
class SetMaxRegisters(Inert, Instruction):
    """`setmaxnreg`, by a whole warpgroup."""

    count: int
    increase: bool

    def expand(self) -> Body:
        return ()


@attrs.frozen
class WaitUntilStored(Instruction):
    """`cp.async.bulk.wait_group` without `.read`: all but `pending` groups of stores have reached their tensors."""

    pending: int
    tensors: tuple[Buffer, ...] = ()  # those that the stores may write, if that is known

    def effects(self) -> tuple[Effect, ...]:
        return tuple(_use(Mode.WRITE, tensor, Timing.ENDS) for tensor in self.tensors) or super().effects()

    def expand(self) -> Body:
        return ()
