"""Whole programs: a kernel is a signature and a sequence of launches."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, Literal, TypeVar

import attrs

from tilecore.errors import Loc
from tilecore.ir import build
from tilecore.ir.equality import alike
from tilecore.ir.expr import Buffer, Expr, Node, Var
from tilecore.ir.layout import Layout, Swizzle
from tilecore.ir.stmt import BINDING, Body, Level

__all__ = ["BlockOrder", "Decision", "FrozenMap", "History", "K", "Kernel", "Launch", "Note", "Schedule", "V"]

K = TypeVar("K")
V = TypeVar("V")


class FrozenMap(Mapping[K, V], Generic[K, V]):
    """An immutable, hashable mapping that keeps its order."""

    __slots__ = ("_items",)

    def __init__(self, items: Mapping[K, V] | Iterable[tuple[K, V]] = ()) -> None:
        self._items: dict[K, V] = dict(items)

    def __getitem__(self, key: K) -> V:
        return self._items[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __or__(self, other: Mapping[K, V]) -> FrozenMap[K, V]:
        return FrozenMap({**self._items, **other})

    def __repr__(self) -> str:
        return f"FrozenMap({self._items})"


@attrs.frozen
class Note(Node):
    """A choice that the compiler made, or a fast path that it declined, for the kernel's author to read."""

    source: str  # the pass's name
    message: str
    loc: Loc | None = None
    #: Whether the kernel may be wrong. Each compile then also raises it as a `KernelWarning`.
    is_warning: bool = False

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" + (f" ({self.loc})" if self.loc else "")


@attrs.frozen
class BlockOrder(Node):
    """A hint: start blocks in panels of `panel` rows (or columns) of the grid's first two axes."""

    panel: int
    along: Literal["row", "column"] = "row"


@attrs.frozen
class Decision(Node):
    """One choice in a launch's schedule. It names buffers and loop variables, never positions in the code.

    A decision changes nothing by itself: a later pass checks that it is still legal, and applies it.
    """

    loc: Loc | None = attrs.field(default=None, eq=False, kw_only=True, repr=False)


D = TypeVar("D", bound=Decision)


@attrs.frozen
class Schedule(Node):
    """How a launch will be carried out. It prints as one line for each decision."""

    decisions: tuple[Decision, ...] = ()

    def find(self, kind: type[D]) -> list[D]:
        return [decision for decision in self.decisions if isinstance(decision, kind)]

    def __str__(self) -> str:
        return "\n".join(map(str, self.decisions))


@attrs.frozen
class Launch(Node):
    """A grid of blocks, run in no order, each of `threads` threads.

    `grid` and `when` are host expressions: pure, over the kernel's scalar parameters and sizes. The launch
    is skipped unless `when` holds, and when an extent is zero or less. `resident`, if set, is one more host
    value: how many of these blocks the device runs at once, a multiple of the cluster's size.
    """

    name: str
    grid: tuple[Expr, ...]
    blocks: tuple[Var, ...] = attrs.field(metadata=BINDING)
    threads: int
    thread: Var = attrs.field(metadata=BINDING)
    body: Body
    when: Expr = build.TRUE
    resident: Var | None = attrs.field(default=None, metadata=BINDING)
    cluster: tuple[int, ...] = ()  # blocks in a cluster, along each axis of the grid
    order: BlockOrder | None = None
    min_blocks: int | None = None  # a hint: leave room for this many blocks on a multiprocessor
    sources: tuple[str, ...] = ()  # CUDA source that the program brings
    #: By root buffer. At the Tile level, only the layouts that the user pinned.
    layouts: FrozenMap[Buffer, Layout] = FrozenMap()
    swizzles: FrozenMap[Buffer, Swizzle] = FrozenMap()
    #: The byte offset of each shared root buffer in the block's one allocation, once that is decided.
    placement: FrozenMap[Buffer, int] = FrozenMap()
    schedule: Schedule = Schedule()
    loc: Loc | None = attrs.field(default=None, eq=False, kw_only=True, repr=False)

    @property
    def shared_bytes(self) -> int:
        return max((offset + buffer.nbytes for buffer, offset in self.placement.items()), default=0)


@attrs.frozen
class History(Node):
    """The passes that a kernel has been through, in order, and their target. A compile goes on from there."""

    target: str
    passes: tuple[str, ...]


@attrs.frozen(auto_detect=True, unsafe_hash=True)
class Kernel(Node):
    """A traced function.

    A parameter is a global buffer or a scalar. Any other variable in a parameter's shape or strides is a
    size, read from the arguments at each call; it is never negative. Passes leave `params`, `outputs` and
    those buffers as they are: lowered code reaches a tensor through a view of it. Tensors are taken not to
    overlap, unless they are only read or `in_place` pairs them.

    Two kernels are equal if they differ only in which objects their variables and buffers are, and in the names of
    those that are not parameters. Sets and dictionaries still hold such twins apart, so that a table keyed by kernel
    never gives one the other's buffers.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    launches: tuple[Launch, ...]
    outputs: tuple[int, ...] = ()  # the parameters that a call allocates, in the order that it returns them
    scratch: tuple[Buffer, ...] = ()  # global buffers that live for one call, uninitialised
    #: The bytes that a tensor's address must be a multiple of, where that is more than its element's size.
    alignments: FrozenMap[Buffer, int] = FrozenMap()
    level: Level = Level.TILE
    notes: tuple[Note, ...] = ()
    #: (written, read) parameters that a call may pass one array for. Each element is read before it is written.
    in_place: tuple[tuple[Buffer, Buffer], ...] = ()
    #: The `pass_configs` that the program sets for itself. The driver reads them; passes read their context.
    configs: FrozenMap[str, object] = FrozenMap()
    #: The parameters that passes should add no `alignments` for. One that does so anyway only has more calls refused.
    unaligned: tuple[Buffer, ...] = attrs.field(default=(), kw_only=True)
    history: History | None = attrs.field(default=None, eq=False, kw_only=True, repr=False)
    loc: Loc | None = attrs.field(default=None, eq=False, kw_only=True, repr=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Kernel):
            return NotImplemented
        names = ([param.name for param in kernel.params] for kernel in (self, other))
        return self is other or (operator.eq(*names) and alike(self, other))

    @property
    def sizes(self) -> tuple[Var, ...]:
        """The sizes that a call reads from its arguments, by name."""
        tensors = [param for param in self.params if isinstance(param, Buffer)]
        found = {var for t in tensors for extent in t.shape + (t.strides or ()) for var in extent.free}
        return tuple(sorted(found.difference(self.params), key=lambda var: var.name))

    def noting(self, notes: Iterable[Note]) -> Kernel:
        return attrs.evolve(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))
