"""A kernel as an LLVM module. For each launch there are two functions, and one more calls them all:

    i64 tilecore.entry(ptr context, ptr words)                   sizes each grid, and hands it to the pool
    i64 tilecore.taskN(ptr words, ptr arena, i64 begin, i64 end)  cuts the arena into tiles
    i64 tilecore.blocksN(ptr words, i64 begin, i64 end, tiles...) runs a range of blocks

The tiles are parameters so that LLVM knows that they overlap nothing. Each result is zero, or a failure's number.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Set

from tilecore.backend import Source
from tilecore.context import PassContext
from tilecore.errors import Loc
from tilecore.ir import Address, Body, Buffer, Expr, For, Kernel, Launch, Load, Scope, Var, While, build, visit
from tilecore.ir.dtypes import FLOAT64, INT64
from tilecore.ir.linear import Linear
from tilecore.ir.simplify import Facts
from tilecore_cpu.codegen.assembly import Function, Module, Value, constant, register_type
from tilecore_cpu.codegen.frames import MARGIN, Frame, memory_type
from tilecore_cpu.codegen.statements import Writer
from tilecore_cpu.interface import ENTRY, Plan
from tilecore_cpu.machine import machine_of
from tilecore_cpu.nodes import Lanes, Multiply
from tilecore_cpu.runtime import pool

_WORDS = Value("%words", "ptr")
_RANGE = ["i64 %begin", "i64 %end"]
_LARGEST_ON_STACK = 1024  # bytes
_UNKNOWN_ITERATIONS = 1 << 15  # of a loop of unknown length: enough that its launch is never taken for a small one


def generate(kernel: Kernel, ctx: PassContext) -> Source:
    machine = machine_of(ctx.target.arch)
    module = Module(machine)
    params = (*kernel.params, *kernel.sizes, *kernel.scratch)
    failures: list[tuple[str, Loc | None]] = []
    entry = _frame(Function(module, ENTRY, "i64", ["ptr %context", str(_WORDS)], exported=True), params)
    arena_bytes = 0
    for number, launch in enumerate(kernel.launches):
        tiles, on_stack = _storage(launch)
        blocks = _blocks(module, f"tilecore.blocks{number}", params, launch, tiles, on_stack)
        with blocks.function.counting(Value("%end", "i64"), Value("%begin", "i64")) as block:
            _bind_block(blocks, launch, block)
            Writer(blocks, failures).body(launch.body)
        blocks.function.line("ret i64 0")
        task = Function(module, f"tilecore.task{number}", "i64", [str(_WORDS), "ptr %arena", *_RANGE])
        size = _write_task(task, blocks.function, tiles)
        _write_launch(entry, launch, task, size, Facts.of(kernel, launch))
        arena_bytes = max(arena_bytes, size)
    entry.function.line("ret i64 0")
    plan = Plan(params, tuple(failures), machine.family, machine.features, arena_bytes)
    return Source(f"; {kernel.name!r}\n{module}", plan.stored())


def _frame(function: Function, params: tuple[Buffer | Var, ...]) -> Frame:
    """A frame in which the call's tensors and scalars are known."""
    frame = Frame(function)
    for number, param in enumerate(params):
        word = function.offset(_WORDS, "i64", number)
        if isinstance(param, Buffer):
            frame.pointers[param] = function.emit(f"load ptr, {word}", "ptr")
        else:
            value = function.load(word, memory_type(param.dtype))
            frame.vars[param] = function.convert("trunc", value, register_type(param.dtype))
    return frame


def _storage(launch: Launch) -> tuple[list[Buffer], list[Buffer]]:
    """The on-chip roots that go in the arena, and the small ones, indexed by constants, that can be registers."""
    roots = list(dict.fromkeys(b.root for b in visit.buffers(launch.body) if b.scope is not Scope.GLOBAL))
    small = {root for root in roots if root.scope is Scope.LOCAL and 0 < root.nbytes <= _LARGEST_ON_STACK}
    counts = {stmt.lane: stmt.count for stmt in visit.find(launch.body, Lanes)}
    for stmt in visit.walk(launch.body):
        inner = visit.subexpressions(visit.operands(stmt))
        small.difference_update(expr.buffer.root for expr in inner if isinstance(expr, Address))
        for region in (effect.region for effect in visit.own_effects(stmt)):
            if region and region.buffer.root in small:
                offset = Linear.of(region.starts[0])
                count = next((n for lane, n in counts.items() if offset.terms == {lane: 1}), int(not offset.terms))
                end = (offset.constant + count) * region.buffer.dtype.bytes
                if region.shape or not count or offset.constant < 0 or end > region.buffer.root.nbytes:
                    small.remove(region.buffer.root)
    return [root for root in roots if root not in small], [root for root in roots if root in small]


def _blocks(
    module: Module,
    name: str,
    params: tuple[Buffer | Var, ...],
    launch: Launch,
    tiles: list[Buffer],
    on_stack: list[Buffer],
) -> Frame:
    names = [f"%tile{n}.{re.sub('[^A-Za-z0-9_]', '_', tile.name)}" for n, tile in enumerate(tiles)]
    declared = [f"ptr noalias align 64 {name}" for name in names]
    frame = _frame(Function(module, name, "i64", [str(_WORDS), *_RANGE, *declared]), params)
    frame.pointers.update((tile, Value(name, "ptr")) for tile, name in zip(tiles, names, strict=True))
    for root in on_stack:
        count = root.nbytes // root.dtype.bytes
        frame.pointers[root] = frame.function.slot(memory_type(root.dtype), count if count > 1 else 0)
    frame.on_stack.update(on_stack)
    frame.vars[launch.thread] = constant(0, register_type(launch.thread.dtype))
    return frame


def _bind_block(frame: Frame, launch: Launch, number: Value) -> None:
    fn = frame.function
    for var, extent in zip(launch.blocks, launch.grid, strict=True):
        index = number
        if var is not launch.blocks[-1]:
            size = frame.value(build.maximum(build.cast(extent, INT64), 1))
            index, number = fn.binary("urem", number, size), fn.binary("udiv", number, size)
        frame.vars[var] = fn.resize(index, register_type(var.dtype), signed=True)


def _write_task(task: Function, blocks: Function, tiles: list[Buffer]) -> int:
    """Returns the arena's size. The margins also keep tiles of round sizes from meeting in the cache's sets."""
    pointers, end = [], 0
    for tile in tiles:
        pointers.append(task.offset(Value("%arena", "ptr"), "i8", end + MARGIN))
        end += MARGIN + -(-tile.nbytes // 64) * 64
    task.line(f"ret {task.call(blocks.name, [_WORDS, *_RANGE, *pointers], 'i64')}")
    return end and end + MARGIN


def _write_launch(entry: Frame, launch: Launch, task: Function, arena_bytes: int, facts: Facts) -> None:
    fn = entry.function
    entry.forget()
    count = build.product(build.maximum(build.cast(extent, INT64), 0) for extent in launch.grid)
    blocks = entry.value(build.select(launch.when, build.cast(count, INT64), 0))
    cost = entry.value(build.cast(_cost(launch.body, entry.vars.keys(), facts), INT64))
    args = [Value(f"@{task.name}", "ptr"), _WORDS, blocks, constant(arena_bytes), cost]
    fn.return_unless_zero(fn.external(pool.RUN, args, "i64"))


def _cost(body: Body, known: Set[Var], facts: Facts) -> Expr:
    """A guess at the instructions that a block runs, by which the pool tells whether more threads will pay."""
    total = _number(1)
    for stmt in body:
        inner = functools.reduce(build.maximum, (_cost(part, known, facts) for part in visit.bodies(stmt)), _number(0))
        match stmt:
            case For(_, extent) if extent.pure and extent.free <= known:
                inner = build.mul(inner, build.maximum(build.cast(extent, FLOAT64), 0))
            case For(_, extent):
                inner = build.mul(inner, min(max(facts.range(extent)[1], 0), _UNKNOWN_ITERATIONS))
            case While():
                inner = build.mul(inner, _UNKNOWN_ITERATIONS)
            case Lanes(_, count):
                inner = build.mul(inner, -(-count // 16))
            case Multiply(b=b, c=c):
                inner = _number(math.prod(c.dims) * b.dims[1] // 16)
        exprs = visit.subexpressions(visit.operands(stmt))
        own = sum(isinstance(expr, Load) or expr.dtype.is_float for expr in exprs)
        total = build.add(total, build.add(inner, own))
    return total


def _number(value: int) -> Expr:
    return build.const(value, FLOAT64)
