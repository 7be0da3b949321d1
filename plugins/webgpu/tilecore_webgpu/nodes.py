"""The backend's own additions to the IR."""

from __future__ import annotations

import math
from collections.abc import Iterable

import attrs

from tilecore.ir import (
    WARP,
    Buffer,
    Expr,
    Launch,
    MakeTensor,
    Memory,
    Scope,
    Shuffle,
    Stmt,
    Store,
    Sync,
    Var,
    Vote,
    visit,
)
from tilecore.ir.stmt import BINDING, Inert, Plain

#: The widest cell of an array. Tiles are placed at multiples of it.
VECTOR_BYTES = 16


class Spill(Memory):
    """Where a shared tile lies if workgroup memory has no room: in the block's part of one storage buffer."""

    STORAGE = "storage"


@attrs.frozen
class AnyThread(Inert, Plain):
    """Whether `value` holds in any thread of the block. All of them must arrive."""

    synchronizes = True
    sees_threads = True

    result: Var = attrs.field(metadata=BINDING)
    value: Expr


@attrs.frozen
class StorageSync(Sync):
    """A barrier that orders accesses to storage buffers too. A plain one orders only workgroup memory."""


@attrs.frozen
class Accumulate(Store):
    """A step of a GEMM. Its sums have no fixed order, so the driver may regroup them."""


@attrs.frozen
class Window(MakeTensor):
    """A tensor that takes `nbytes` from `offset` on, in a pointer's array or in another tensor."""

    within: Buffer | Var
    offset: Expr
    nbytes: Expr


def is_in_registers(root: Buffer) -> bool:
    """Whether a buffer is a thread's own, and small enough that a driver may keep it out of memory."""
    return root.scope is Scope.LOCAL and math.prod(root.dims) <= 256


def exchange_bytes(launch: Launch, code: Iterable[Stmt]) -> int:
    """The workgroup memory through which the code's shuffles and votes pass their words."""
    kinds = {type(stmt) for stmt in visit.walk(code)}
    return 4 * -(-launch.threads // WARP) * WARP if kinds & {Shuffle, Vote} else 16 if AnyThread in kinds else 0
