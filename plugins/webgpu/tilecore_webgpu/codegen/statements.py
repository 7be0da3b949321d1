"""The statements of a launch. Unrolled loops are written out."""

from __future__ import annotations

import functools

from tilecore import ir
from tilecore.analysis import leaves_loop
from tilecore.context import PassContext
from tilecore.errors import UnsupportedError
from tilecore.ir import WARP, Const, Expr, Launch, LoopKind, Scope, Stmt, Var, build, static
from tilecore.ir.dtypes import INT32, UINT32
from tilecore_passes.printing import Code, call, infix
from tilecore_webgpu import options
from tilecore_webgpu.codegen import scalars
from tilecore_webgpu.codegen.atomics import write_atomic
from tilecore_webgpu.codegen.writer import Writer
from tilecore_webgpu.nodes import Accumulate, AnyThread, StorageSync, Window
from tilecore_webgpu.plan import LOG_HEADER_WORDS, Message


class Statements(Writer):
    def __init__(self, launch: Launch, ctx: PassContext) -> None:
        super().__init__(launch, ctx)
        self.messages: dict[Message, None] = {}
        #: For each pointer parameter, the bytes in its array.
        self.lengths: dict[Var, Var] = {}

    def statement(self, stmt: Stmt) -> None:
        self.printed.clear()
        match stmt:
            case ir.Let(var, value) if isinstance(known := self.folded(value), Const):
                self.constants[var] = known
            case ir.If(condition, then, otherwise) if isinstance(known := self.folded(condition), Const):
                if taken := then if known.value else otherwise:  # the other arm may have indices that WGSL refuses
                    self.nested("", taken)
            case ir.For(var, Const() as extent, body, LoopKind.UNROLLED) if not leaves_loop(body):
                for number in range(ir.int_of(extent)):
                    self.constants[var] = build.const(number, var.dtype)
                    self.body(body)
            case ir.While(condition, body):
                with self.block("loop"):
                    self.body((ir.If(build.negate(condition), (ir.Jump("break"),)), *body))
            case _:
                super().statement(stmt)

    def loop_head(self, loop: ir.For) -> str:
        count = self.expr(build.cast(loop.extent, loop.var.dtype))
        count = count if isinstance(loop.extent, Const) else self.temporary(loop.var.dtype, count, "count")
        if loop.kind is LoopKind.ROLLED and options.has(self.ctx, options.SOFTWARE):  # or the driver would unroll it
            count = infix(count, "+", call(self.type_name(loop.var.dtype), "params.zero"))
        self.constants.pop(loop.var, None)
        self.bound[loop.var] = name = Code(self.names.fresh(loop.var.name))
        return f"for (var {name}: {self.type_name(loop.var.dtype)} = 0; {name} < {count}; {name}++)"

    def other(self, stmt: Stmt) -> None:
        match stmt:
            case ir.Alloc(buffer, init) if init is not None:
                self.store(buffer, (), self.expr(init))
            case ir.Alloc() | ir.Assume():
                pass
            case Accumulate(buffer, indices, value):
                was_strict, self.is_strict = self.is_strict, False
                self.store(buffer, indices, self.expr(value))
                self.is_strict = was_strict
            case ir.Store(buffer, indices, value):
                self.store(buffer, indices, self.expr(value))
            case ir.Atomic() if stmt.buffer.scope is Scope.LOCAL:
                self.body(stmt.as_load_and_store())
            case ir.Atomic():
                write_atomic(self, stmt)
            case ir.Move():
                self.move(stmt)
            case ir.Sync(None):
                if isinstance(stmt, StorageSync):
                    self.line("storageBarrier();")
                self.line("workgroupBarrier();")
            case ir.Shuffle():
                self.shuffle(stmt)
            case ir.Vote(result, "ballot" | "match" as kind, value, None):
                words = [self.named(word) for word in scalars.to_words(self.expr(value), value.dtype)]
                lanes = (call("lanes_holding", "1" if kind == "ballot" else x, x, self.thread) for x in words)
                self.declare(result, functools.reduce(lambda a, b: infix(a, "&", b), lanes))
            case AnyThread(result, value):
                self.declare(result, call("any_thread", self.expr(value), self.thread))
            case Window():
                self.check_window(stmt)
            case ir.Assert(condition, message):
                with self.block(f"if ({self.expr(build.negate(condition))})"):
                    self.fail(Message("assert", ((message, None),), self.loc))
            case ir.Print(parts):
                self.print(parts)
            case _:
                raise UnsupportedError(f"WGSL has no form for {type(stmt).__name__}", self.loc)

    @property
    def thread(self) -> Code:
        return self.expr(build.cast(self.launch.thread, UINT32))

    def move(self, move: ir.Move) -> None:
        """Everything is read before anything is written."""
        dtype, guard, each = move.src.buffer.dtype, self.folded(move.guard), move.src.buffer.dtype.bits
        src, dst = (self.pinned(self.folded(build.cast(x.indices[0], INT32))) for x in (move.src, move.dst))
        test = None if guard is build.TRUE else self.named(self.expr(guard), "inside")
        is_packed = move.count * each >= 32
        if is_packed and not self.is_variable(move.src.buffer):
            array, first, _ = self.locate(move.src.buffer, (src,))
            words = self.load_words(array, first, move.count * each // 32)
            words = [self.named(call("select", scalars.ZERO, word, test), "word") if test else word for word in words]
            values = self.unpacked(words, dtype)
        else:
            values = [self.load(move.src.buffer, (build.add(src, step),)) for step in range(move.count)]
            zero = scalars.from_words([scalars.ZERO] * max(dtype.bits // 32, 1), dtype)
            values = [call("select", zero, value, test) if test else value for value in values]
            words = []
        if is_packed and not self.is_variable(move.dst.buffer):
            array, first, _ = self.locate(move.dst.buffer, (dst,))
            self.store_words(array, first, words or self.packed(values, dtype))
        else:
            for step, value in enumerate(values):
                self.store(move.dst.buffer, (build.add(dst, step),), value)

    def unpacked(self, words: list[Code], dtype: ir.DType) -> list[Code]:
        self.type_name(dtype)
        if dtype.bits >= 32:
            count = dtype.bits // 32
            return [scalars.from_words(words[at : at + count], dtype) for at in range(0, len(words), count)]
        shifts = [build.const(shift, UINT32) for shift in range(0, 32, dtype.bits)]
        return [scalars.from_bits(self.field(word, shift, dtype.bits), dtype) for word in words for shift in shifts]

    def packed(self, values: list[Code], dtype: ir.DType) -> list[Code]:
        words = [word for value in values for word in scalars.to_words(value, dtype)]
        count = max(32 // dtype.bits, 1)
        shifted = [infix(x, "<<", at % count * dtype.bits) if at % count else x for at, x in enumerate(words)]
        groups = (shifted[at : at + count] for at in range(0, len(shifted), count))
        return [functools.reduce(lambda a, b: infix(a, "|", b), group) for group in groups]

    def shuffle(self, stmt: ir.Shuffle) -> None:
        thread, width = self.launch.thread, stmt.width
        operand = build.op("bit_and", build.cast(self.folded(stmt.lane), INT32), WARP - 1)
        lane, reach = build.op("bit_and", thread, width - 1), width
        if stmt.kind == "index":
            source = build.add(build.sub(thread, lane), build.op("bit_and", operand, width - 1))
        elif stmt.kind == "up":
            source = build.select(build.le(operand, lane), build.sub(thread, operand), thread)
        elif stmt.kind == "down":
            source = build.select(build.lt(build.add(lane, operand), width), build.add(thread, operand), thread)
        elif (distance := static(operand)) is not None and distance < width:
            source, reach = build.xor(thread, operand), 1 << distance.bit_length()
        else:  # a lane may read from an earlier part of its warp, but not from a later one
            other, end = build.xor(thread, operand), build.add(build.sub(thread, lane), width)
            source, reach = build.select(build.lt(other, end), other, thread), WARP
        args = self.thread, self.named(self.expr(build.cast(source, UINT32)), "source")
        words = scalars.to_words(self.expr(stmt.value), stmt.value.dtype)
        if self.uses(options.SUBGROUPS):
            found = [call("shuffle_in_subgroup", word, *args, reach, "lanes") for word in words]
        else:
            found = [call("shuffle_in_memory", word, *args) for word in words]
        self.declare(stmt.result, scalars.from_words(found, stmt.value.dtype))

    def check_window(self, window: Window) -> None:
        """Only the array that was passed for a pointer is on the device, so a tensor must lie within that."""
        if isinstance(window.within, Var) and window.within in self.arrays.tensors:
            length, offset = self.lengths[window.within], build.cast(window.offset, UINT32)
            fits = [build.le(offset, length), build.le(build.cast(window.nbytes, UINT32), build.sub(length, offset))]
            fits.append(build.eq(build.floormod(offset, window.buffer.dtype.bytes), 0))
            message = (
                f"`{window.buffer.name}` must lie, aligned, within the array that was passed for {window.within.name}"
            )
            self.statement(ir.Assert(build.all_of(fits), message))

    def number_of(self, message: Message) -> int:
        self.messages[message] = None
        return list(self.messages).index(message)

    def fail(self, message: Message) -> None:
        """A shader cannot be stopped. It notes the first failure, which the call raises once the launch has ended."""
        with self.block("if (atomicLoad(&messages[0]) == 0)"):
            self.line(f"atomicStore(&messages[0], {self.number_of(message) + 1});")

    def print(self, parts: tuple[str | Expr, ...]) -> None:
        form = tuple((part, None) if isinstance(part, str) else ("", part.dtype) for part in parts)
        values = (part for part in parts if isinstance(part, Expr))
        words = [scalars.unsigned(self.number_of(Message("print", form, self.loc)))]
        words += [word for value in values for word in scalars.to_words(self.expr(value), value.dtype)]
        first = self.named(Code(f"{LOG_HEADER_WORDS} + atomicAdd(&messages[1], {len(words)})"), "record")
        with self.block(f"if ({first} + {len(words)} <= arrayLength(&messages))"):
            for step, word in enumerate(words):
                self.line(f"atomicStore(&messages[{first} + {step}], {word});")
