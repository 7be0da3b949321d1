"""GEMMs on register tiles: each thread sums a few rows by a few columns of the result.

For 128 x 128 results on 256 threads, a thread has 8 x 8 of them, as two runs of four along each axis. One step along K
then costs it four vector loads for 64 multiply-adds, and neighbouring threads load neighbouring vectors.

`register_tiles` is a layout rule, and the pass follows whatever layout the result was given. Cooperative matrices would
be one more rule and one more pass, ahead of these.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import attrs

from tilecore.analysis import ThreadGroup
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Body,
    Buffer,
    Digit,
    Expr,
    For,
    Gemm,
    Kernel,
    Launch,
    Layout,
    Load,
    LoopKind,
    Parallel,
    Region,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    elements,
    visit,
)
from tilecore.ir.dtypes import FLOAT32, INT32, DType
from tilecore_passes.layouts.construction import remap
from tilecore_passes.layouts.demands import Demands
from tilecore_webgpu.nodes import Accumulate, is_in_registers
from tilecore_webgpu.options import SOFTWARE, has

_VECTOR = 4


def _share(extent: int, threads: int) -> tuple[int, int]:
    """How many elements of an axis each of its threads holds, and how many of those are neighbours."""
    count = -(-extent // threads)
    return count, math.gcd(count, _VECTOR)


def _cost(gemm: Gemm, down: int, across: int) -> float:
    """A thread's work, in multiply-adds. A load costs about four, and one more for each element."""
    m, n, k = gemm.mnk
    shares = _share(m, down), _share(n, across)
    return k * (shares[0][0] * shares[1][0] + sum(4 * count / run + count for count, run in shares))


def register_tiles(stmt: Stmt, group: ThreadGroup, launch: Launch, ctx: PassContext) -> Sequence[Demands] | None:
    """GEMMs with equally many rows share them out alike, so that one's row sums can scale another's results."""
    if not isinstance(stmt, Gemm) or 0 in stmt.mnk:
        return None
    m, n, _ = stmt.mnk
    alike = [stmt, *(gemm for gemm in visit.find(launch.body, Gemm) if gemm.mnk[0] == m and 0 not in gemm.mnk)]
    divisors = (count for count in range(1, group.size + 1) if group.size % count == 0)
    down = min(divisors, key=lambda count: sum(_cost(gemm, count, group.size // count) for gemm in alike[1:] or alike))
    across = group.size // down
    (rows, tall), (columns, wide) = _share(m, down), _share(n, across)
    pitch = columns * across
    threads = Digit(across, wide), Digit(down, tall * pitch)
    registers = (
        *(Digit(wide, 1), Digit(columns // wide, across * wide)),
        *(Digit(tall, pitch), Digit(rows // tall, down * tall * pitch)),
    )
    return [{"c": Layout((m, n), threads, registers, (rows * down, pitch), group.first)}]


@attrs.frozen
class LowerGemm:
    """Have each thread load its rows and columns of each step along K, as vectors, and multiply them in registers."""

    name = "webgpu-lower-gemm"
    phase = Phase.LOWER
    before = ("lower-parallel",)

    #: Steps along K are unrolled up to this many multiply-adds.
    unrolled: int = 2048

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        unrolled = 0 if has(ctx, SOFTWARE) else self.unrolled

        def lowered(launch: Launch) -> Body:
            return visit.rewrite(launch.body, lambda x: _lowered(x, launch, unrolled) if isinstance(x, Gemm) else None)

        return visit.map_launch_bodies(kernel, lowered)


def _loop(name: str, count: int, body: Callable[[Var], Sequence[Stmt]], kind: LoopKind = LoopKind.UNROLLED) -> Stmt:
    var = Var(name, INT32)
    return For(var, build.const(count), tuple(body(var)), kind)


@attrs.frozen
class _Operand:
    """A thread's rows of `a`, or its columns of `b`, for a few steps along K."""

    tile: Region
    k_is_last: bool
    lines: Layout
    held: Buffer

    @staticmethod
    def of(tile: Region, k_is_last: bool, lines: Layout, steps: int, dtype: DType) -> _Operand:
        held = Buffer(f"{tile.buffer.name}_held", build.shape_of((lines.register_count, steps)), dtype, Scope.LOCAL)
        return _Operand(tile, k_is_last, lines, held)

    def fetch(self, thread: Var, first: Expr) -> Stmt:
        """Vectors run along the tile's last axis. An idle slot reads past the tile, which WGSL makes harmless."""
        count, steps = self.held.dims

        def one(register: Expr, step: Expr) -> Body:
            position = (*self.lines.indices(thread, register), build.add(first, step))
            value = elements.load(self.tile, position if self.k_is_last else position[::-1])
            return (Store(self.held, (register, step), build.cast(value, self.held.dtype)),)

        if self.k_is_last:
            return _loop("r", count, lambda r: [_loop("step", steps, lambda s: one(r, s), LoopKind.VECTORIZED)])
        run = math.gcd(count, _VECTOR)

        def vector(r: Var, step: Var) -> Stmt:
            return _loop("lane", run, lambda lane: one(build.add(build.mul(r, run), lane), step), LoopKind.VECTORIZED)

        return _loop("step", steps, lambda step: [_loop("r", count // run, lambda r: [vector(r, step)])])


def _lowered(gemm: Gemm, launch: Launch, unrolled: int) -> Body:
    (m, n, k), layout, dtype = gemm.mnk, launch.layouts[gemm.c.buffer], gemm.c.buffer.dtype
    rows, columns = remap(layout, (0, None), (m,)), remap(layout, (None, 0), (n,))
    if rows is None or columns is None:  # another plugin's layout, which is no product of rows and columns
        return (attrs.evolve(gemm.as_loop(), layout=layout),)
    wide = FLOAT32 if dtype.is_float and dtype.bits < 32 else dtype
    steps = math.gcd(k, _VECTOR) if gemm.transpose_b or not gemm.transpose_a else 1
    a = _Operand.of(gemm.a, not gemm.transpose_a, rows, steps, wide)
    b = _Operand.of(gemm.b, gemm.transpose_b, columns, steps, wide)
    sums = Buffer(f"{gemm.c.buffer.name}_sums", (a.held.shape[0], b.held.shape[0]), wide, Scope.LOCAL)
    # A round loads and multiplies `together` groups of `steps` steps.
    groups, work = k // steps, steps * math.prod(sums.dims)
    together = max(x for x in range(1, groups + 1) if groups % x == 0 and (x == 1 or x * work <= unrolled))

    def one_group(number: Expr) -> Body:
        first = build.mul(number, steps)
        products = _loop("step", steps, lambda step: [_outer_product(sums, a.held, b.held, step)])
        return a.fetch(launch.thread, first), b.fetch(launch.thread, first), products

    def one_round(number: Var) -> Body:
        return (_loop("group", together, lambda x: one_group(build.add(build.mul(number, together), x))),)

    def each_result(make: Callable[[tuple[Var, ...], Load], Stmt]) -> Stmt:
        i, j = position = elements.counters(gemm.c.shape)
        own = Load(sums, (rows.register_of((i,)), columns.register_of((j,))))
        return Parallel(position, gemm.c.shape, (make(position, own),), layout)

    def start(position: tuple[Var, ...], own: Load) -> Stmt:
        return Store(sums, own.indices, build.select(gemm.clear, 0, build.cast(elements.load(gemm.c, position), wide)))

    rounds = _loop("round", groups // together, one_round, LoopKind.ROLLED)
    return each_result(start), rounds, each_result(lambda position, own: elements.store(gemm.c, position, own))


def _outer_product(sums: Buffer, a: Buffer, b: Buffer, step: Var) -> Stmt:
    kind = LoopKind.UNROLLED if is_in_registers(sums) else LoopKind.ROLLED

    def multiply_add(i: Var, j: Var) -> Body:
        x, y, total = Load(a, (i, step)), Load(b, (j, step)), Load(sums, (i, j))
        value = build.op("fma", x, y, total) if sums.dtype.is_float else build.add(total, build.mul(x, y))
        return (Accumulate(sums, (i, j), value),)

    return _loop("i", sums.dims[0], lambda i: [_loop("j", sums.dims[1], lambda j: multiply_add(i, j), kind)], kind)
