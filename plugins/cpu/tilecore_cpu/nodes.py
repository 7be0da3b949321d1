"""The statements that this backend adds to the IR."""

from __future__ import annotations

import attrs

from tilecore.ir import (
    BINDING,
    Address,
    Body,
    Buffer,
    DType,
    Effect,
    Expr,
    Inert,
    Level,
    Plain,
    Region,
    Var,
    build,
    reads,
    writes,
)


@attrs.frozen
class Lanes(Inert, Plain):
    """Run the body in lockstep for each value of `lane` below `count`, a power of two: one vector's work."""

    levels = Level.MACHINE

    lane: Var = attrs.field(metadata=BINDING)
    count: int
    body: Body


@attrs.frozen
class Prefetch(Inert, Plain):
    """Begin to bring an element of a tensor into the cache. It may lie outside the tensor."""

    address: Address


@attrs.frozen
class Transpose(Plain):
    """Transpose a square on-chip buffer in place. Its side is a power of two."""

    buffer: Buffer

    def effects(self) -> tuple[Effect, ...]:
        return reads(build.whole(self.buffer)) + writes(build.whole(self.buffer))


@attrs.frozen
class Multiply(Plain):
    """`c += a @ b`, or `c = a @ b` where `clear` holds.

    `b` is packed in panels of columns: its element (k, n) lies at `[n // width, k, n % width]`. The rows of `c` are
    contiguous. All three have one type, unless `narrow` gives others for `a` and `b`. Then k counts 32-bit words
    of neighbouring elements, and `b` is a buffer of such words. `ahead` are tiles of tensors that will be read next, to
    fetch into the cache meanwhile; they may lie outside their tensors.

    Only the first `rows` and `columns` of `c` need be right, and both factors are zero from k = `depth` on.
    """

    collective = True

    a: Region
    transpose_a: bool
    b: Buffer
    c: Region
    clear: Expr
    narrow: tuple[DType, DType] | None = None
    ahead: tuple[Region, ...] = ()
    rows: Expr | None = None
    columns: Expr | None = None
    depth: Expr | None = None

    def effects(self) -> tuple[Effect, ...]:
        return reads(self.a, build.whole(self.b), self.c) + writes(self.c)
