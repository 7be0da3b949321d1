"""Statements that each thread runs for itself, and control flow.

Every statement is run by a range of threads: all of the launch's, unless it stands in a `Threads`.
Up to the Scheduled level, the threads of a range behave as if in lockstep: each statement's writes are
seen by the next statement, whichever thread reads them. At the Machine level only `Sync` and its like
order threads.

A variable is visible from the statement that binds it to the end of the enclosing body. A buffer is
visible throughout its launch.
"""

from __future__ import annotations

import enum
from typing import Any, ClassVar, Literal, Self

import attrs

from tilecore.errors import Loc
from tilecore.ir import build
from tilecore.ir.dtypes import DTYPES
from tilecore.ir.expr import Address, Buffer, Expr, Load, Node, Region, Var

__all__ = [
    "BINDING", "WARP", "Alloc", "Assert", "Assume", "Atomic", "Body", "CallExtern", "CompareAndSwap", "Effect", "For",
    "If", "Inert", "Jump", "Let", "Level", "LoopKind", "MakeTensor", "Mode", "Move", "Plain", "Print", "Shuffle",
    "Stmt", "Store", "Sync", "SyncWarp", "Threads", "Timing", "Vote", "While", "reads", "writes",
]  # fmt: skip

#: The lanes of a warp, as the language defines it on every target.
WARP = 32


class Level(enum.Flag):
    TILE = enum.auto()
    SCHEDULED = enum.auto()
    MACHINE = enum.auto()


class Mode(enum.Enum):
    READ = "read"
    WRITE = "write"
    UPDATE = "update"  # an atomic read and write: two of them need no order


class Timing(enum.Enum):
    NOW = "now"
    BEGINS = "begins"  # starts here, and may go on until the wait that names it
    ENDS = "ends"  # began earlier, and is over after this statement


@attrs.frozen
class Effect:
    """A statement's use of memory. With no region, it may touch anything."""

    mode: Mode
    region: Region | None
    timing: Timing = Timing.NOW


def reads(*regions: Region) -> tuple[Effect, ...]:
    return tuple(Effect(Mode.READ, region) for region in regions)


def writes(*regions: Region) -> tuple[Effect, ...]:
    return tuple(Effect(Mode.WRITE, region) for region in regions)


#: The metadata of a field that holds the variable, or variables, that its statement binds.
BINDING = {"binding": True}


class _Memoised(Node):
    """A node with room for what has been worked out about it. That is no field, so copies and files leave it out."""

    __slots__ = ("_memo",)
    _memo: dict[object, Any]

    def __new__(cls, *args: Any, **named: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_memo", {})
        return self


@attrs.frozen
class Stmt(_Memoised):
    """Base of all statements, a plugin's included.

    Passes learn what a statement means from its `effects`, its traits (the class variables) and its `expand`.
    """

    levels: ClassVar[Level] = Level.TILE | Level.SCHEDULED | Level.MACHINE
    #: Whether the threads of the range carry it out together, and so must all reach it.
    collective: ClassVar[bool] = False
    #: Whether it may wait for other threads, or let waiting ones go on.
    synchronizes: ClassVar[bool] = False
    #: Whether it does something that `effects` cannot say, such as printing, stopping the kernel or fencing memory.
    #: It is then never dropped or repeated, and keeps its order with others of its kind.
    observable: ClassVar[bool] = True
    #: Whether control may go elsewhere than to the next statement.
    leaves_control: ClassVar[bool] = True
    #: Whether every asynchronous MMA must have ended before it runs, as before a function call.
    serializes_mma: ClassVar[bool] = True
    #: Whether its meaning depends on how many threads run it, or on which.
    sees_threads: ClassVar[bool] = True

    loc: Loc | None = attrs.field(default=None, eq=False, kw_only=True, repr=False)

    def effects(self) -> tuple[Effect, ...]:
        """What it reads and writes, leaving aside `Load`s and nested statements. Undeclared means everything."""
        return (Effect(Mode.WRITE, None),)

    def expand(self) -> Body | None:
        """Simpler statements that mean the same, for whoever does not know this one. None if it is a primitive."""
        return None


Body = tuple[Stmt, ...]


@attrs.frozen
class Plain(Stmt):
    """Base of statements that do nothing but what their `effects` and their bodies say. It clears every trait."""

    observable: ClassVar[bool] = False
    leaves_control: ClassVar[bool] = False
    serializes_mma: ClassVar[bool] = False
    sees_threads: ClassVar[bool] = False


@attrs.frozen
class Inert(Stmt):
    """Base of statements that touch no memory of their own accord."""

    def effects(self) -> tuple[Effect, ...]:
        return ()


@attrs.frozen
class Let(Inert, Plain):
    var: Var = attrs.field(metadata=BINDING)
    value: Expr


@attrs.frozen
class Alloc(Plain):
    """From here an on-chip buffer holds nothing or, for a variable, `init`: each time control arrives."""

    buffer: Buffer
    init: Expr | None = None

    def effects(self) -> tuple[Effect, ...]:
        return () if self.init is None else writes(build.whole(self.buffer))


@attrs.frozen
class MakeTensor(Plain):
    """From here a global buffer lies at a run-time address."""

    buffer: Buffer
    address: Expr


@attrs.frozen
class Store(Plain):
    """Above the Machine level, a store to a global element outside any axis is dropped."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    def effects(self) -> tuple[Effect, ...]:
        return writes(build.point(self.buffer, self.indices))


@attrs.frozen
class Atomic(Plain):
    """Combine a value into an element indivisibly, by one of `ops.COMBINERS` or by "exchange".

    `result` receives the old value (zero outside a tensor). On a fragment it is a reducer's update.
    """

    sees_threads = True  # outside a `Parallel`, each thread makes the update

    op: str
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    result: Var | None = attrs.field(default=None, metadata=BINDING)
    order: Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"] = "relaxed"

    def effects(self) -> tuple[Effect, ...]:
        region = build.point(self.buffer, self.indices)
        return (Effect(Mode.UPDATE, region), *(reads(region) if self.result else ()))

    def as_load_and_store(self) -> Body:
        """The statements that do the same where no other thread can reach the element meanwhile."""
        old = self.result or Var("old", self.buffer.dtype)
        new = self.value if self.op == "exchange" else build.op(self.op, old, self.value)
        load = Let(old, Load(self.buffer, self.indices), loc=self.loc)
        return load, Store(self.buffer, self.indices, new, loc=self.loc)


@attrs.frozen
class CompareAndSwap(Atomic):
    """Store `value` indivisibly, if the element has the bits of `expected`. `result` always receives the old value.

    Its `op` is "compare_and_swap", which no `Atomic` has, so a backend that does not know it cannot mistake it.
    """

    expected: Expr = attrs.field(kw_only=True)

    def as_load_and_store(self) -> Body:
        old, dtype = self.result or Var("old", self.buffer.dtype), self.buffer.dtype
        bits = DTYPES[f"uint{dtype.bits}"] if dtype.is_float else dtype
        is_expected = build.eq(build.bitcast(old, bits), build.bitcast(self.expected, bits))
        store = Store(self.buffer, self.indices, build.select(is_expected, self.value, old), loc=self.loc)
        return Let(old, Load(self.buffer, self.indices), loc=self.loc), store


@attrs.frozen
class Move(Plain):
    """Copy `count` consecutive elements of one type at once. Each address is aligned to the bytes moved.

    It has no bounds of its own. Where `guard` is false, nothing is read and zeros are written.
    """

    dst: Address
    src: Address
    count: int
    guard: Expr = build.TRUE

    def effects(self) -> tuple[Effect, ...]:
        return reads(build.whole(self.src.buffer)) + writes(build.whole(self.dst.buffer))


@attrs.frozen
class If(Inert, Plain):
    condition: Expr
    then: Body
    otherwise: Body = ()


class LoopKind(enum.Enum):
    """A hint. Every kind of `For` gives the serial result."""

    SERIAL = "serial"
    UNROLLED = "unrolled"
    VECTORIZED = "vectorized"
    ROLLED = "rolled"  # must not be unrolled


@attrs.frozen
class For(Inert, Plain):
    """Count `var` from zero up to `extent`, which is evaluated once. `stages` permits prefetching."""

    var: Var = attrs.field(metadata=BINDING)
    extent: Expr
    body: Body
    kind: LoopKind = LoopKind.SERIAL
    stages: int = 0


@attrs.frozen
class While(Inert, Plain):
    condition: Expr
    body: Body


@attrs.frozen
class Jump(Inert, Plain):
    """Leave the innermost `For` or `While`, begin its next iteration, or end the thread."""

    leaves_control = True

    kind: Literal["break", "continue", "return"]


@attrs.frozen
class Threads(Inert, Plain):
    """A role: only threads `first` to `first + count - 1` of the launch run the body. The rest go on.

    A `producer` only fills channels, each of which is emptied by the role that follows it.
    """

    sees_threads = True

    first: int
    count: int
    body: Body
    producer: bool = False


@attrs.frozen
class Sync(Inert, Plain):
    """Wait for all of the launch's live threads or, at a numbered barrier, for `count` threads."""

    synchronizes = True

    barrier: Expr | None = None
    count: int | None = None


@attrs.frozen
class Arrive(Inert, Plain):
    """Count towards the `count` threads of a numbered `Sync`, and go on without waiting."""

    synchronizes = True
    sees_threads = True

    barrier: Expr
    count: int


@attrs.frozen
class SyncWarp(Inert, Plain):
    """Wait for the lanes of `mask`, or for the whole warp."""

    synchronizes = True
    sees_threads = True

    mask: Expr | None = None


@attrs.frozen
class Shuffle(Inert, Plain):
    """Read `value` from another lane of the 32-lane warp, as CUDA's `__shfl_*_sync` do."""

    sees_threads = True

    result: Var = attrs.field(metadata=BINDING)
    kind: Literal["index", "xor", "up", "down"]
    value: Expr
    lane: Expr
    width: int = WARP
    mask: Expr | None = None  # None: the whole warp


@attrs.frozen
class Vote(Inert, Plain):
    """Poll the warp. "any" and "all" give a bool; "ballot" and "match" (lanes of equal value) a uint32."""

    sees_threads = True

    result: Var = attrs.field(metadata=BINDING)
    kind: Literal["any", "all", "ballot", "match"]
    value: Expr
    mask: Expr | None = None


@attrs.frozen
class CallExtern(Stmt):
    """Call a linked function. It may read and write the buffers whose addresses it is given."""

    leaves_control = False

    name: str
    args: tuple[Expr, ...]
    result: Var | None = attrs.field(default=None, metadata=BINDING)

    def effects(self) -> tuple[Effect, ...]:
        if any(arg.dtype == "handle" and not isinstance(arg, Address) for arg in self.args):
            return super().effects()
        regions = [build.whole(arg.buffer) for arg in self.args if isinstance(arg, Address)]
        return reads(*regions) + writes(*regions)


@attrs.frozen
class Assume(Inert, Plain):
    """A promise that holds for the rest of the enclosing body."""

    condition: Expr


@attrs.frozen
class Assert(Inert):
    """Stop the whole kernel with `message`, unless `condition` holds."""

    leaves_control = False
    sees_threads = False

    condition: Expr
    message: str


@attrs.frozen
class Print(Inert):
    """Each thread that gets here prints one line: the parts, joined."""

    leaves_control = False

    parts: tuple[str | Expr, ...]
