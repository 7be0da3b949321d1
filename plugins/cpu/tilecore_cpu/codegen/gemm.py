"""The GEMM microkernel.

A few rows of one panel of `c` stay in registers for the whole of k. Each step loads the panel's row of `b` and
broadcasts one element of `a` for each row of `c`: with AVX-512, 4 loads and 6 broadcasts feed 24 multiply-adds. The
memory system has little to do meanwhile, so the steps also prefetch the tiles that will be copied next, evenly.
At a tile's edge, the loops stop after the last group of rows, panel and round of steps that is needed.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from tilecore.ir import DType, Region, build, int_of
from tilecore_cpu.codegen import dot_products
from tilecore_cpu.codegen.assembly import Function, Value, constant, constants, register_type, zeros
from tilecore_cpu.codegen.frames import Frame
from tilecore_cpu.lowering.offsets import wide_strides
from tilecore_cpu.machine import CACHE_LINE
from tilecore_cpu.nodes import Multiply

_UNROLL = 4
_MOST_ROWS = 12
_MOST_PREFETCHES = 2  # for one tile, in one round of steps


class _Stream(NamedTuple):
    """A tile to prefetch."""

    start: Value
    pitch: Value  # in bytes
    rows: int
    lines: int  # in a row


def _steps(tile: Region) -> list[int]:
    return [int_of(build.strides_of(tile.buffer)[axis]) for axis in tile.axes]


def multiply(stmt: Multiply, frame: Frame) -> None:
    """Write the GEMM as a function of its own, which so has all the registers, and call it."""
    caller = frame.function
    args = [frame.corner(stmt.a.buffer, stmt.a.starts), frame.pointers[stmt.b]]
    args += [frame.corner(stmt.c.buffer, stmt.c.starts), frame.value(stmt.clear)]
    params = ["ptr noalias %a", "ptr noalias %b", "ptr noalias %c", "i1 %clear"]
    for name, limit in (("rows", stmt.rows), ("columns", stmt.columns), ("depth", stmt.depth)):
        if limit is not None:
            args.append(frame.value(build.widen(limit)))
            params.append(f"i64 %{name}")
    streams = []
    for number, tile in enumerate(stmt.ahead):
        size = tile.buffer.dtype.bytes
        pitch = build.mul(wide_strides(tile.buffer)[tile.axes[0]], size)
        args += [frame.corner(tile.buffer, tile.starts), frame.value(pitch)]
        rows, lines = math.prod(tile.dims[:-1]), -(-tile.dims[-1] * size // CACHE_LINE)
        streams.append(_Stream(Value(f"%next{number}", "ptr"), Value(f"%pitch{number}", "i64"), rows, lines))
        params += map(str, streams[-1][:2])
    function = Function(caller.module, f"tilecore.multiply{len(caller.module.functions)}", "void", params)
    _Microkernel(function, stmt, streams).write()
    caller.call(function.name, args)


class _Microkernel:
    def __init__(self, function: Function, stmt: Multiply, streams: list[_Stream]) -> None:
        self.function, self.machine, self.stmt, self.streams = function, function.module.machine, stmt, streams
        self.element, self.total = register_type(stmt.b.dtype), register_type(stmt.c.buffer.dtype)
        self.lanes = self.machine.vector_bytes // stmt.b.dtype.bytes
        _, self.depth, self.width = stmt.b.dims
        self.row_step, self.depth_step = _steps(stmt.a)[:: -1 if stmt.transpose_a else 1]
        self.row_step //= stmt.b.dtype.bits // stmt.a.buffer.dtype.bits
        self.pitch = _steps(stmt.c)[0]
        #: Whether `a` is made unsigned by adding 128. One more row of sums then gathers the excess.
        self.is_biased = stmt.narrow is not None and dot_products.needs_bias(function, stmt.narrow)
        self.rounds = function.slot("i64")  # how many rounds of steps are done
        self.groups = self._row_groups(stmt.c.dims[0])

    def _row_groups(self, height: int) -> list[tuple[int, int]]:
        """How many groups of how many rows: as few as the registers allow, and of nearly equal size."""
        vectors = self.width // self.lanes
        fused = "fma" in self.machine.features or self.machine.family == "aarch64"
        spare = vectors + (1 if fused and self.stmt.b.dtype.is_float else 2)
        count = -(-height // min((self.machine.registers - spare) // vectors - self.is_biased, _MOST_ROWS))
        rows, longer = divmod(height, count)
        return [(number, size) for number, size in ((longer, rows + 1), (count - longer, rows)) if number]

    def _needed(self, name: str, done: int, size: int, count: int) -> Value:
        """How many of `count` pieces of `size`, which start at `done`, begin below the limit called `name`."""
        if getattr(self.stmt, name) is None:
            return constant(count)
        fn = self.function
        left = fn.intrinsic("smax", fn.binary("add", Value(f"%{name}", "i64"), size - 1 - done), constant(0))
        return fn.intrinsic("smin", fn.binary("udiv", left, size), constant(count))

    def write(self) -> None:
        fn, (whole, rest) = self.function, divmod(self.stmt.c.dims[1], self.width)
        starts = itertools.accumulate((count * rows for count, rows in self.groups), initial=0)
        self.row_runs = [
            (done, rows, self._needed("rows", done, rows, count))
            for (count, rows), done in zip(self.groups, starts, strict=False)
        ]
        self.steps = fn.binary("mul", self._needed("depth", 0, _UNROLL, self.depth // _UNROLL), _UNROLL)
        panels = self._needed("columns", 0, self.width, whole)
        groups = functools.reduce(functools.partial(fn.binary, "add"), (count for _, _, count in self.row_runs))
        rounds = fn.binary("mul", groups, max((whole + bool(rest)) * (self.depth // _UNROLL), 1))
        rounds = fn.intrinsic("smax", rounds, constant(1))
        #: For each stream, the lines to fetch in one round, as a fraction of 2 ** 24.
        self.shares = [
            fn.intrinsic(
                "smin", fn.binary("udiv", constant(each.rows * each.lines << 24), rounds), constant(most << 24)
            )
            for each, most in zip(self.streams, map(self._most_prefetches, self.streams), strict=True)
        ]
        if whole:
            with fn.counting(panels) as panel:
                self._panel(panel, self.width)
        if rest:
            with fn.counting(self._needed("columns", whole * self.width, rest, 1)):
                self._panel(constant(whole), rest)
        fn.line("ret void")

    def _at(self, pointer: Value, index: Value, step: int) -> Value:
        return self.function.offset(pointer, self.element, self.function.binary("mul nsw", index, step))

    def _panel(self, panel: Value, columns: int) -> None:
        fn = self.function
        b = self._at(Value("%b", "ptr"), panel, self.depth * self.width)
        c = self._at(Value("%c", "ptr"), panel, self.width)
        for done, rows, count in self.row_runs:
            with fn.counting(count) as group:
                row = fn.binary("add nsw", fn.binary("mul nsw", group, rows), done)
                self._block(
                    self._at(Value("%a", "ptr"), row, self.row_step), b, self._at(c, row, self.pitch), rows, columns
                )

    def _block(self, a: Value, b: Value, c: Value, rows: int, columns: int) -> None:
        fn, lanes, starts = self.function, self.lanes, range(0, columns, self.lanes)
        tail = constants((int(lane < columns % lanes) for lane in range(lanes)), "i1")
        places = [
            (fn.offset(c, self.total, row * self.pitch + start), tail if start + lanes > columns else None)
            for row in range(rows)
            for start in starts
        ]
        for row, start in itertools.product(range(rows), range(0, columns, CACHE_LINE // self.stmt.b.dtype.bytes)):
            fn.prefetch(fn.offset(c, self.total, row * self.pitch + start), level=1)
        with fn.loop(constant(0), *[zeros(self.total, lanes)] * ((rows + self.is_biased) * len(starts))) as loop:
            k, *sums = loop.state
            loop.require(fn.binary("icmp slt", k, self.steps))
            self._fetch_ahead()
            a_now, b_now = self._at(a, k, self.depth_step), self._at(b, k, self.width)
            for step in range(_UNROLL):
                sums = self._step(a_now, b_now, step, sums, starts)
            loop.state[:] = fn.binary("add nsw", k, _UNROLL), *sums
        sums = loop.state[1:]
        for step in range(self.depth - self.depth % _UNROLL, self.depth):
            sums = self._step(a, b, step, sums, starts)
        if self.is_biased:
            sums = [fn.binary("sub", *pair) for pair in zip(sums, sums[len(places) :] * rows, strict=False)]
        for (place, mask), total in zip(places, sums, strict=True):
            if self.stmt.clear is not build.TRUE:
                grown = fn.binary("add" if self.total[0] == "i" else "fadd", fn.load(place, self.total, lanes), total)
                total = grown if self.stmt.clear is build.FALSE else fn.select(Value("%clear", "i1"), total, grown)
            fn.store(place, total, mask)

    def _step(self, a: Value, b: Value, k: int, sums: list[Value], starts: range) -> list[Value]:
        fn, element, result = self.function, self.element, []
        columns = [fn.load(fn.offset(b, element, k * self.width + start), element, self.lanes) for start in starts]
        rows = len(sums) // len(columns)
        for row in range(rows):
            if self.is_biased and row == rows - 1:
                factor = fn.splat(dot_products.BIAS, self.lanes)
            else:
                factor = fn.load(fn.offset(a, element, row * self.row_step + k * self.depth_step), element)
                factor = fn.splat(factor, self.lanes)
                factor = fn.binary("xor", factor, dot_products.BIAS) if self.is_biased else factor
            totals = sums[row * len(columns) : (row + 1) * len(columns)]
            result += [self._multiply_add(factor, *pair) for pair in zip(columns, totals, strict=True)]
        return result

    def _multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        fn, types = self.function, self.stmt.narrow
        if types is not None:
            return dot_products.accumulate(fn, total, a, b, (DType("uint8"), types[1]) if self.is_biased else types)
        if self.stmt.b.dtype.is_float:
            return fn.intrinsic("fmuladd", a, b, total)
        return fn.binary("add", total, fn.binary("mul", a, b))

    def _most_prefetches(self, stream: _Stream) -> int:
        """The lines that a round fetches at most: its share of a whole tile's, since an edge is seldom met."""
        panels = -(-self.stmt.c.dims[1] // self.width)
        rounds = max(sum(count for count, _ in self.groups) * panels * (self.depth // _UNROLL), 1)
        return min(-(-stream.rows * stream.lines // rounds), _MOST_PREFETCHES)

    def _fetch_ahead(self) -> None:
        """Fetch this round's share of each stream's lines into the second-level cache."""
        fn = self.function
        done = fn.load(self.rounds, "i64")
        fn.store(self.rounds, fn.binary("add", done, 1))
        for stream, share in zip(self.streams, self.shares, strict=True):
            first = fn.binary("lshr", fn.binary("mul", done, share), 24)
            for extra in range(self._most_prefetches(stream)):
                line = fn.binary("add", first, extra)
                down = fn.binary("mul", fn.binary("udiv", line, stream.lines), stream.pitch)
                across = fn.binary("mul", fn.binary("urem", line, stream.lines), CACHE_LINE)
                fn.prefetch(fn.offset(stream.start, "i8", fn.binary("add", down, across)), level=2)
