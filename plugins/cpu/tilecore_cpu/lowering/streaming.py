"""A GEMM of a few rows by a large matrix, as loops that read that matrix once, where it lies.

To pack an element for the microkernel costs about as much as eight multiplications by it. So a few rows are packed
instead, and the matrix's elements are computed in registers as they are needed, conversions and unpacking included.
"""

from __future__ import annotations

from collections.abc import Callable

import attrs

from tilecore.ir import (
    Address,
    Atomic,
    Body,
    Buffer,
    DType,
    Expr,
    Fill,
    For,
    If,
    Load,
    Op,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    visit,
)
from tilecore.ir.dtypes import INT32
from tilecore_cpu.lowering.tiles import loop_over
from tilecore_cpu.machine import Machine
from tilecore_cpu.nodes import Prefetch

_STREAMS = 4  # lines of the matrix that are read side by side
_LONGEST = 4096  # elements along k that are packed at a time
_AHEAD = 16  # how many lines ahead to prefetch, where k numbers the lines

#: An element of an operand, from its row or column, the step of the loop around the GEMM, and k within that step.
Element = Callable[[Expr, Expr, Expr], Expr]


def any_element(element: Element) -> Expr:
    """An operand's element at no place in particular, which shows its type and what it reads."""
    return element(*(Var(name, INT32) for name in ("across", "step", "k")))


@attrs.frozen
class Product:
    """`sums[m, n]`: the sum over `steps` steps, and `depth` values of k in each, of `few(m) * many(n)`."""

    few: Element
    many: Element
    #: Whether neighbours along k are neighbours in the matrix's memory.
    runs_along_k: bool
    rows: Expr
    columns: int
    steps: Expr
    most_steps: int
    depth: int
    dtype: DType

    def most_rows(self, machine: Machine) -> int:
        """Up to how many rows this beats packing. Each group of rows computes the matrix's elements again."""
        work = sum(isinstance(x, Op) for x in visit.subexpressions([any_element(self.many)], lambda x: not x.pure))
        if not self.runs_along_k:
            return 1 if work > 1 else 2
        summed = min(self.most_steps * self.depth, _LONGEST)  # each sum ends by adding a vector's lanes together
        return max(min(_tallest(machine) * (16 // (1 + work)), summed // machine.lanes // 2), 1)

    def computed(self, name: str, most_rows: int, machine: Machine) -> tuple[Body, Buffer]:
        """Code for at least one row and at most `most_rows`, and the buffer in which it leaves the sums."""
        tallest = min(_tallest(machine), most_rows)
        together = min(self.most_steps, max(_LONGEST // self.depth, 1))
        chunk = Var("chunk", INT32)
        first = build.mul(chunk, together)
        length = build.mul(build.minimum(build.sub(self.steps, first), together), self.depth)

        def along(element: Element) -> Callable[[Expr, Expr], Expr]:
            return lambda at, k: element(
                at, build.add(first, build.floordiv(k, self.depth)), build.floormod(k, self.depth)
            )

        narrow = any_element(self.few).dtype
        kept = narrow if self.dtype == INT32 and narrow.bits == 8 else self.dtype  # for the dot-product instructions
        few = _tile(f"{name}_factors", (most_rows, together * self.depth + machine.lanes), kept)
        sums = _tile(f"{name}_sums", (most_rows + tallest, self.columns), self.dtype)
        pack = loop_over((self.rows, length), lambda m, k: Store(few, (m, k), build.cast(along(self.few)(m, k), kept)))
        loops = _Loops(self, few, along(self.many), sums, length)
        if not self.runs_along_k:
            work: Stmt = loops.scaled_lines()
        elif tallest == 1:
            work = loops.dots(1)
        else:
            work = If(build.le(self.rows, 1), (loops.dots(1),), (loops.dots(tallest),))
        used = attrs.evolve(build.whole(sums), shape=(build.add(self.rows, tallest - 1), sums.shape[1]))
        return (
            Fill(used, build.const(0, self.dtype)),
            For(chunk, build.ceildiv(self.steps, together), (pack, work)),
        ), sums


def _tallest(machine: Machine) -> int:
    """The rows whose sums fit in registers, beside their factors."""
    return 6 if machine.registers == 32 else 3


def _tile(name: str, shape: tuple[int, int], dtype: DType) -> Buffer:
    return Buffer(name, build.shape_of(shape), dtype, Scope.SHARED)


def _dividing(size: int) -> int:
    return next(count for count in range(_STREAMS, 0, -1) if size % count == 0)


def _prefetches(value: Expr, var: Expr) -> list[Stmt]:
    """Prefetches of the elements of tensors that a value reads as `var` advances."""
    loads = [
        x for x in visit.loads([value]) if x.buffer.scope is Scope.GLOBAL and x.indices and var in x.indices[-1].free
    ]
    return [Prefetch(address) for x in loads if (address := Address(x.buffer, x.indices)).pure]


@attrs.frozen
class _Loops:
    product: Product
    few: Buffer
    many: Callable[[Expr, Expr], Expr]
    sums: Buffer
    length: Expr

    def _term(self, m: Expr, n: Expr, k: Expr) -> Expr:
        return build.mul(*(build.cast(x, self.sums.dtype) for x in (Load(self.few, (m, k)), self.many(n, k))))

    def dots(self, height: int) -> Stmt:
        """Dot products of `height` rows with a few lines. Those lie far apart, so that each begins a long stream."""
        rows, line, group = self.product.rows, Var("line", INT32), Var("group", INT32)
        apart = self.product.columns // _dividing(self.product.columns)
        ns = [build.add(line, first) for first in range(0, self.product.columns, apart)]
        ms = [build.add(build.mul(group, height), extra) for extra in range(height)]
        last = build.sub(rows, 1)

        def updates(k: Expr) -> tuple[Stmt, ...]:
            ahead = [fetch for n in ns for fetch in _prefetches(self.many(build.add(n, 1), k), k)]
            terms = [Atomic("add", self.sums, (m, n), self._term(build.minimum(m, last), n, k)) for n in ns for m in ms]
            return *ahead, *terms

        groups = build.ONE if height == 1 else build.ceildiv(rows, height)
        return For(line, build.const(apart), (For(group, groups, (loop_over((self.length,), updates),)),))

    def scaled_lines(self) -> Stmt:
        """Add a few lines at a time, each times an element of the row, to the row's sums."""
        count, part, m = _dividing(self.product.depth), Var("part", INT32), Var("row", INT32)
        ks = [build.add(build.mul(part, count), extra) for extra in range(count)]

        def update(n: Expr) -> tuple[Stmt, ...]:
            ahead = [fetch for k in ks for fetch in _prefetches(self.many(n, build.add(k, _AHEAD)), n)]
            total = build.total([Load(self.sums, (m, n)), *(self._term(m, n, k) for k in ks)])
            return *ahead, Store(self.sums, (m, n), total)

        rows = For(m, self.product.rows, (loop_over((self.product.columns,), update),))
        return For(part, build.floordiv(self.length, count), (rows,))
