"""Statements that a range of threads carries out together, on whole tiles.

Their scalar operands have one value for the whole range. The exception is `Copy`, `Fill` and `Reduce` when
they name a local buffer or stand inside a `Parallel`: the frontend writes those out as serial loops.

No scalar operand reads memory that the operation writes, so it may be evaluated again for each element. The frontend
names any that would, and a pass must not put its value back.
"""

from __future__ import annotations

import enum

import attrs

from tilecore.ir import build
from tilecore.ir.dtypes import INT32, DType
from tilecore.ir.elements import counters, load, store
from tilecore.ir.expr import Buffer, Expr, Region, Scope, Var, static
from tilecore.ir.layout import Layout
from tilecore.ir.stmt import (
    BINDING,
    Alloc,
    Atomic,
    Body,
    Effect,
    For,
    If,
    Level,
    LoopKind,
    Mode,
    Plain,
    Stmt,
    Store,
    reads,
    writes,
)

__all__ = ["Composite", "Copy", "Fill", "Gemm", "Parallel", "Reduce", "Scan", "TileOp", "WarpPolicy"]


@attrs.frozen
class TileOp(Stmt):
    """Base of operations on whole tiles."""

    levels = Level.TILE | Level.SCHEDULED
    collective = True
    leaves_control = False


@attrs.frozen
class Composite(TileOp, Plain):
    """Base of tile operations that `expand` defines.

    A pipeline expands each before its first pass, unless a lowering rule takes it, or the target's
    `TargetKind.composites` names its class.
    """

    def expand(self) -> Body:
        raise NotImplementedError(f"{type(self).__name__} must define `expand`")


@attrs.frozen
class Parallel(TileOp, Plain):
    """Run the body once for each index tuple, in no order. It holds no collective statement.

    `layout` says which threads run each iteration. Replicas repeat an iteration's writes to their own
    locals; its other effects happen once. `width` hints how many neighbours should go to one thread.
    """

    vars: tuple[Var, ...] = attrs.field(metadata=BINDING)
    extents: tuple[Expr, ...]
    body: Body
    layout: Layout | None = None
    width: int | None = None

    def effects(self) -> tuple[Effect, ...]:
        return ()


@attrs.frozen
class Copy(TileOp, Plain):
    """Set each element of `dst` to the element of `src` at the same position, converted.

    The tiles have as many axes as each other. Positions past the end of `src`, like elements outside a
    tensor, read as zero; elements outside a tensor are not written. All of `src` is read before `dst` is
    written. With `combine`, each element is an `Atomic` update, and positions past `src` are left alone.
    `bulk=False` keeps it from a bulk copy engine; `layout` and `width` are as for `Parallel`.
    """

    src: Region
    dst: Region
    combine: str | None = None
    bulk: bool = True
    layout: Layout | None = None
    width: int | None = None

    def effects(self) -> tuple[Effect, ...]:
        return (*reads(self.src), Effect(Mode.UPDATE if self.combine else Mode.WRITE, self.dst))

    def as_loop(self) -> Parallel:
        """The loop that does the same, provided that the two tiles do not overlap."""
        position = counters(self.dst.shape)
        limits = zip(position, self.src.shape, self.dst.shape, strict=True)
        inside = build.all_of(build.lt(at, have) for at, have, want in limits if not _covers(have, want))
        value = build.cast(load(self.src, position), self.dst.buffer.dtype)
        element: Stmt
        if self.combine is None:
            element = attrs.evolve(store(self.dst, position, build.select(inside, value, 0)), loc=self.loc)
        else:
            element = Atomic(self.combine, self.dst.buffer, build.element(self.dst, position), value, loc=self.loc)
            element = element if inside is build.TRUE else If(inside, (element,), loc=self.loc)
        return Parallel(position, self.dst.shape, (element,), self.layout, self.width, loc=self.loc)

    def expand(self) -> Body | None:
        if self.src.buffer.root is not self.dst.buffer.root:
            return (self.as_loop(),)
        if not self.src.is_static:
            return None
        held = _scratch(self.src)
        return Alloc(held.buffer), Copy(self.src, held), attrs.evolve(self, src=held)


def _covers(have: Expr, want: Expr) -> bool:
    first, second = static(have), static(want)
    return have is want or (first is not None and second is not None and first >= second)


def _scratch(like: Region, dtype: DType | None = None) -> Region:
    """A new shared tile of the same shape."""
    source = like.buffer
    return build.whole(Buffer(f"{source.name}_held", like.shape, dtype or source.dtype, Scope.SHARED, loc=source.loc))


@attrs.frozen
class Fill(TileOp, Plain):
    """Set each element of `dst` to `value`."""

    dst: Region
    value: Expr

    def effects(self) -> tuple[Effect, ...]:
        return writes(self.dst)

    def as_loop(self) -> Parallel:
        """The loop that does the same."""
        position = counters(self.dst.shape)
        element = attrs.evolve(store(self.dst, position, self.value), loc=self.loc)
        return Parallel(position, self.dst.shape, (element,), loc=self.loc)

    def expand(self) -> Body:
        return (self.as_loop(),)


class WarpPolicy(enum.Enum):
    """A hint on how to divide a GEMM's result among warps."""

    SQUARE = "square"
    FULL_ROW = "full_row"
    FULL_COL = "full_col"


@attrs.frozen
class Gemm(TileOp, Plain):
    """`c += a @ b`, or `c = a @ b` where `clear` holds, summed in `c`'s type in any order.

    All three are on-chip tiles with two axes and constant shapes. A GPU may multiply float32 as TF32.
    """

    a: Region
    b: Region
    c: Region
    transpose_a: bool = False
    transpose_b: bool = False
    clear: Expr = build.FALSE
    policy: WarpPolicy = WarpPolicy.SQUARE

    @property
    def mnk(self) -> tuple[int, int, int]:
        m, n = self.c.dims
        return m, n, self.a.dims[0 if self.transpose_a else 1]

    def effects(self) -> tuple[Effect, ...]:
        return reads(self.a, self.b, *(() if self.clear is build.TRUE else (self.c,))) + writes(self.c)

    def step(self, i: Expr, j: Expr, k: Expr) -> Store:
        """Add one term to one element of the result."""
        a = load(self.a, (k, i) if self.transpose_a else (i, k))
        b = load(self.b, (j, k) if self.transpose_b else (k, j))
        term = build.mul(build.cast(a, self.c.buffer.dtype), build.cast(b, self.c.buffer.dtype))
        return store(self.c, (i, j), build.add(load(self.c, (i, j)), term))

    def as_loop(self) -> Parallel:
        """The loop that does the same, provided that the result overlaps neither operand."""
        i, j = position = counters(self.c.shape)
        k = Var("k", INT32)
        clear = If(self.clear, (store(self.c, position, build.const(0, self.c.buffer.dtype)),))
        terms = For(k, build.const(self.mnk[2]), (self.step(i, j, k),))
        return Parallel(position, self.c.shape, (clear, terms), loc=self.loc)

    def as_steps(self) -> Body:
        """The same as one parallel loop for each step along K, which lets a thread reuse what it loads."""
        k, first, each = Var("k", INT32), counters(self.c.shape), counters(self.c.shape)
        clear = If(self.clear, (store(self.c, first, build.const(0, self.c.buffer.dtype)),))
        cleared = () if self.clear is build.FALSE else (Parallel(first, self.c.shape, (clear,), loc=self.loc),)
        step = Parallel(each, self.c.shape, (self.step(each[0], each[1], k),), loc=self.loc)
        return (*cleared, For(k, build.const(self.mnk[2]), (step,), LoopKind.ROLLED, loc=self.loc))

    def expand(self) -> Body:
        if self.c.buffer.root not in (self.a.buffer.root, self.b.buffer.root):
            return (self.as_loop(),)
        a, b = _scratch(self.a), _scratch(self.b)
        return Alloc(a.buffer), Alloc(b.buffer), Copy(self.a, a), Copy(self.b, b), attrs.evolve(self, a=a, b=b)


@attrs.frozen
class Reduce(TileOp, Plain):
    """Combine `src` along `axis`, in any order, by one of `ops.COMBINERS`. `dst` lacks that axis.

    Both are on-chip tiles of constant shape. Elements convert to `dst`'s type, and then lose their sign if
    `absolute`. The result starts from `build.identity` if `clear`, and otherwise from `dst`'s old value.
    """

    op: str
    src: Region
    dst: Region
    axis: int
    clear: bool = True
    absolute: bool = False

    def effects(self) -> tuple[Effect, ...]:
        return reads(self.src, *(() if self.clear else (self.dst,))) + writes(self.dst)

    def expand(self) -> Body:
        dtype = self.dst.buffer.dtype
        total, kept, k = _scratch(self.dst), counters(self.dst.shape), Var("k", INT32)
        value = build.cast(load(self.src, (*kept[: self.axis], k, *kept[self.axis :])), dtype)
        if self.absolute and dtype.kind in ("int", "float"):
            value = build.op("abs", value)
        line = For(k, self.src.shape[self.axis], (store(total, kept, build.op(self.op, load(total, kept), value)),))
        start = Fill(total, build.identity(self.op, dtype)) if self.clear else Copy(self.dst, total)
        return Alloc(total.buffer), start, Parallel(kept, self.dst.shape, (line,)), Copy(total, self.dst)


@attrs.frozen
class Scan(TileOp, Plain):
    """An inclusive scan along `axis`, in `dst`'s type, between on-chip tiles of one constant shape."""

    op: str
    src: Region
    dst: Region
    axis: int
    reverse: bool = False

    def effects(self) -> tuple[Effect, ...]:
        return reads(self.src) + writes(self.dst)

    def expand(self) -> Body:
        total, length, k = _scratch(self.dst), self.dst.dims[self.axis], Var("k", INT32)
        others = self.dst.shape[: self.axis] + self.dst.shape[self.axis + 1 :]
        kept = counters(others)
        steps = (build.sub(length - 1, k), build.sub(length - 2, k)) if self.reverse else (k, build.add(k, 1))
        previous, own = ((*kept[: self.axis], step, *kept[self.axis :]) for step in steps)
        update = store(total, own, build.op(self.op, load(total, previous), load(total, own)))
        line = For(k, build.const(length - 1), (update,))
        return Alloc(total.buffer), Copy(self.src, total), Parallel(kept, others, (line,)), Copy(total, self.dst)
