"""Which WGSL array holds each buffer, and what its cells are.

An array has one type, and no pointer can be cast. So memory is declared as words, which any element can be cut from,
and the launch's accesses decide how the words are grouped:

| If the launch                                              | A cell is                          |
|------------------------------------------------------------|------------------------------------|
| updates it atomically, or waits in a loop for it to change | an atomic                          |
| stores less than a word, whose rest may be another's       | an atomic                          |
| does neither                                               | a vector as wide as its widest move |
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import attrs

from tilecore.context import PassContext
from tilecore.errors import Loc, TileError, UnsupportedError
from tilecore.ir import Atomic, Buffer, DType, Expr, Launch, Move, Scope, Store, Var, While, build, visit
from tilecore.ir.dtypes import INT32
from tilecore_passes.printing import Names
from tilecore_webgpu.nodes import VECTOR_BYTES, Spill, Window, is_in_registers
from tilecore_webgpu.options import COMPONENT_STORES, FLOAT_ATOMICS, INT64_ATOMICS, SOFTWARE, has

#: What a thread's large arrays may take as variables. A GPU's driver has a limit, which WebGPU does not tell. WGSL also
#: zeroes every variable, and a CPU's driver takes seconds to compile that.
_MOST_LOCAL_BYTES = 4096


class _Use(NamedTuple):
    root: Buffer
    dtype: DType
    bits: int
    kind: str  # "load", "poll", "store", or an atomic's operation
    loc: Loc | None


@attrs.frozen(eq=False)
class Array:
    name: str
    space: Literal["storage", "workgroup", "function"]
    nbytes: int | None  # None for a binding
    is_written: bool
    #: The words in a cell, and the type within it if it is an atomic.
    width: int = 1
    atomic: str = ""
    feature: str = ""  # what an adapter needs for that

    @property
    def length(self) -> int | None:
        return None if self.nbytes is None else max(-(-self.nbytes // (4 * self.width)), 1)

    @property
    def type_name(self) -> str:
        cell = f"atomic<{self.atomic}>" if self.atomic else "u32" if self.width == 1 else f"vec{self.width}u"
        return f"array<{cell}>" if self.length is None else f"array<{cell}, {self.length}>"


class Place(NamedTuple):
    """A root buffer begins `start` times `unit` bytes into its array."""

    array: Array
    start: Expr = build.ZERO
    unit: int = VECTOR_BYTES


def _uses(launch: Launch) -> Iterator[_Use]:
    for stmt in visit.walk(launch.body):
        polled = visit.loads([stmt.condition]) if isinstance(stmt, While) else []
        for load in visit.loads(visit.operands(stmt)):
            yield _Use(load.buffer.root, load.dtype, load.dtype.bits, "poll" if load in polled else "load", stmt.loc)
        match stmt:
            case Store(buffer) | Atomic(_, buffer):
                kind = stmt.op if isinstance(stmt, Atomic) else "store"
                yield _Use(buffer.root, buffer.dtype, buffer.dtype.bits, kind, stmt.loc)
            case Move(dst, src, count):
                for buffer, kind in ((dst.buffer, "store"), (src.buffer, "load")):
                    yield _Use(buffer.root, buffer.dtype, count * buffer.dtype.bits, kind, stmt.loc)


def _with_cells(array: Array, uses: list[_Use], ctx: PassContext) -> Array:
    stores = [use.bits for use in uses if use.kind == "store"]
    updates = [use for use in uses if use.kind not in ("load", "poll", "store")]
    if wide := [use for use in updates if use.bits == 64]:
        if not has(ctx, INT64_ATOMICS):
            raise UnsupportedError(
                f"a 64-bit atomic needs the feature {INT64_ATOMICS!r}, which {ctx.target} lacks", wide[0].loc
            )
        if narrow := [use for use in uses if use.bits < 64 and use.kind not in ("load", "poll")]:
            message = f"`{narrow[0].root.name}` is written in memory that has 64-bit atomics, which WGSL cannot divide"
            raise UnsupportedError(message, narrow[0].loc)
        signed = all(use.dtype.kind == "int" for use in updates)
        return attrs.evolve(array, width=2, atomic="i64" if signed else "u64", feature=INT64_ATOMICS)
    if min(stores, default=32) < 32:
        return attrs.evolve(array, atomic="u32")
    kinds = {(use.dtype, use.kind) for use in updates}
    if kinds == {("float32", "add")} and array.space == "storage" and has(ctx, FLOAT_ATOMICS):
        return attrs.evolve(array, atomic="f32", feature=FLOAT_ATOMICS)
    if updates or (stores and array.space == "storage" and any(use.kind == "poll" for use in uses)):
        return attrs.evolve(array, atomic="i32" if {dtype for dtype, _ in kinds} == {INT32} else "u32")
    widest = max((use.bits for use in uses), default=32)
    if min(stores, default=widest) == widest:
        return attrs.evolve(array, width=max(widest // 32, 1))
    if has(ctx, COMPONENT_STORES):
        return attrs.evolve(array, width=widest // 32, feature=COMPONENT_STORES)
    return attrs.evolve(array, width=min(stores) // 32)


class Arrays:
    """The arrays of a launch. A local buffer that is only seen as one type has none: it is declared as it is."""

    def __init__(self, launch: Launch, names: Names, ctx: PassContext) -> None:
        self._names, self._ctx = names, ctx
        self._uses: dict[Buffer, list[_Use]] = {}
        for use in _uses(launch):
            self._uses.setdefault(use.root, []).append(use)
        self.places: dict[Buffer, Place] = {}
        self.tensors: dict[Buffer | Var, Array] = {}
        self.workgroup: list[Array] = []
        self.locals: dict[Buffer, Array | None] = {}
        #: The array of spilled tiles, a block's bytes in it, and the block's first vector there.
        self.slab: Array | None = None
        self.spilled_bytes, self.slab_start = 0, Var("slab", INT32)
        self._bind_tensors(launch)
        self._place_tiles(launch)
        self._fill_slab(launch)
        for root, uses in self._uses.items():
            if root.scope is Scope.LOCAL and root not in self.places:
                self.locals[root] = None
                if any(use.dtype != root.dtype for use in uses):
                    self.locals[root] = array = Array(names.of(root, root.name), "function", root.nbytes, True)
                    self.places[root] = Place(array)
            elif root not in self.places:
                raise TileError(
                    f"no pass has placed `{root.name}`, as webgpu-place-memory does", root.loc or launch.loc
                )

    def _array(self, hint: str, roots: list[Buffer], nbytes: int | None = None) -> Array:
        uses = [use for root in roots for use in self._uses.get(root, ())]
        is_written = any(use.kind not in ("load", "poll") for use in uses)
        array = Array(self._names.fresh(hint), "storage" if nbytes is None else "workgroup", nbytes, is_written)
        return _with_cells(array, uses, self._ctx)

    def _bind_tensors(self, launch: Launch) -> None:
        windows = {window.buffer: window for window in visit.find(launch.body, Window)}
        members: dict[Buffer | Var, list[Buffer]] = {}
        for root in self._uses:
            if root.scope is Scope.GLOBAL:
                members.setdefault(windows[root].within if root in windows else root, []).append(root)
        for owner, roots in members.items():
            self.tensors[owner] = array = self._array(owner.name, roots)
            self.places |= {x: Place(array, windows[x].offset, 1) if x in windows else Place(array) for x in roots}

    def _place_tiles(self, launch: Launch) -> None:
        """Tiles that overlap in workgroup memory share an array."""
        offsets = {root: offset for root, offset in launch.placement.items() if root in self._uses}
        if odd := [root for root, offset in offsets.items() if offset % VECTOR_BYTES]:
            raise TileError(f"`{odd[0].name}` must be placed at a multiple of {VECTOR_BYTES} bytes", odd[0].loc)
        groups: list[list[Buffer]] = []

        def end(roots: list[Buffer]) -> int:
            return max(offsets[root] + root.nbytes for root in roots)

        for root in sorted((root for root in offsets if root.memory is not Spill.STORAGE), key=offsets.__getitem__):
            if not groups or offsets[root] >= end(groups[-1]):
                groups.append([])
            groups[-1].append(root)
        for roots in groups:
            first = offsets[roots[0]]
            self.workgroup.append(
                array := self._array("_".join(root.name for root in roots), roots, end(roots) - first)
            )
            self.places |= {x: Place(array, build.const((offsets[x] - first) // VECTOR_BYTES)) for x in roots}

    def _fill_slab(self, launch: Launch) -> None:
        """A block's part of it has the spilled tiles, and then the threads' arrays that are too large for variables."""
        offsets = {x: at for x, at in launch.placement.items() if x.memory is Spill.STORAGE and x in self._uses}
        starts: dict[Buffer, Expr] = {root: build.const(_vectors(offset)) for root, offset in offsets.items()}
        count = max((_vectors(offset + root.nbytes) for root, offset in offsets.items()), default=0)
        room = 0 if has(self._ctx, SOFTWARE) else _MOST_LOCAL_BYTES
        for root in (root for root in self._uses if root.scope is Scope.LOCAL and not is_in_registers(root)):
            if (room := room - math.prod(root.dims) * max(root.dtype.bytes, 4)) < 0:
                starts[root] = build.add(build.mul(launch.thread, _vectors(root.nbytes)), count)
                count += launch.threads * _vectors(root.nbytes)
        if starts:
            self.slab = attrs.evolve(self._array("spilled", list(starts)), is_written=True)
            self.spilled_bytes = count * VECTOR_BYTES
            self.places |= {root: Place(self.slab, build.add(self.slab_start, at)) for root, at in starts.items()}


def _vectors(nbytes: int) -> int:
    return -(-nbytes // VECTOR_BYTES)
