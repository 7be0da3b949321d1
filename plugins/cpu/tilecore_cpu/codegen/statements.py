"""The statements of a block. Within `Lanes`, control flow that lanes disagree on narrows the mask."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tilecore.errors import InternalError, Loc, UnsupportedError
from tilecore.ir import (
    Address,
    Assert,
    Atomic,
    Body,
    CallExtern,
    DType,
    Expr,
    For,
    If,
    Let,
    MakeTensor,
    Print,
    Stmt,
    Store,
    While,
    build,
)
from tilecore.ir.dtypes import FLOAT64, INT64
from tilecore_cpu.codegen import atomics, gemm, outlining
from tilecore_cpu.codegen.assembly import Value, constant, constants, register_type
from tilecore_cpu.codegen.frames import Frame, memory_type
from tilecore_cpu.nodes import Lanes, Multiply, Prefetch, Transpose

_FORMATS = {"float": "%f", "int": "%lld", "bool": "%lld", "uint": "%llu", "handle": "%llu"}
_FOREIGN_TYPES = {"handle": "ptr", "float16": "half", "bfloat16": "bfloat"}


class Writer:
    """`failures` collects the assertions' messages. A block that fails returns its failure's number, from one."""

    def __init__(self, frame: Frame, failures: list[tuple[str, Loc | None]]) -> None:
        self.frame, self.function, self.failures = frame, frame.function, failures

    def body(self, body: Body) -> None:
        for part, is_outlined in outlining.parts(body) if self.frame.lane is None else [(body, False)]:
            if is_outlined:
                with outlining.outlined(self.frame, part) as inner:
                    Writer(inner, self.failures).body(part)
                continue
            for stmt in part:
                self.frame.forget()
                self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        frame = self.frame
        match stmt:
            case Let(var, value):
                frame.vars[var] = frame.value(value)
            case Store(buffer, (offset,), value):
                frame.store(buffer, offset, frame.value(value))
            case Atomic(result=result):
                if (old := atomics.update(stmt, frame)) and result:
                    frame.vars[result] = old
            case MakeTensor(buffer, address):
                frame.pointers[buffer] = self.function.convert("inttoptr", frame.value(address), "ptr")
            case Lanes(lane, count, body):
                frame.lane, frame.lanes, frame.vars[lane] = lane, count, constants(range(count))
                frame.expect(body)
                self.body(body)
                frame.lane, frame.lanes = None, 0
            case If():
                self._if(stmt)
            case For():
                self._for(stmt)
            case While():
                self._while(stmt)
            case Multiply():
                gemm.multiply(stmt, frame)
            case Prefetch(Address(buffer, (offset,))):
                frame.prefetch(buffer, offset)
            case Transpose():
                self._transpose(stmt)
            case CallExtern():
                self._call(stmt)
            case Assert():
                self._assert(stmt)
            case Print():
                self._print(stmt)
            case _:
                raise InternalError(f"{type(stmt).__name__} was not lowered for the CPU")

    @contextlib.contextmanager
    def _narrowed(self, mask: Value) -> Iterator[None]:
        outer = self.frame.active
        self.frame.active = mask if mask.lanes else outer
        yield
        self.frame.active = outer

    def _if(self, stmt: If) -> None:
        fn, condition = self.function, self.frame.value(stmt.condition)
        if condition.lanes:
            for body, wanted in ((stmt.then, True), (stmt.otherwise, False)):
                if body:
                    mask = self.frame.masked(condition, wanted)
                    with fn.when(fn.any(mask)), self._narrowed(mask):
                        self.body(body)
            return
        then, otherwise, done = fn.labels("then", "else", "done")
        fn.branch(condition, then, otherwise)
        self.body(stmt.then)
        fn.go(done, otherwise)
        self.body(stmt.otherwise)
        fn.go(done)

    def _for(self, stmt: For) -> None:
        fn, frame, element = self.function, self.frame, register_type(stmt.var.dtype)
        plain = stmt.extent.dtype == stmt.var.dtype and stmt.var.dtype.kind == "int"
        extent = frame.value(stmt.extent if plain else build.cast(stmt.extent, INT64))
        longest = extent
        if extent.lanes:
            needed = fn.select(frame.active, extent, constant(0, extent.element)) if frame.active else extent
            longest = fn.call("llvm.vector.reduce.smax", [needed], extent.element)
        with fn.counting(longest) as counter:
            frame.vars[stmt.var] = fn.resize(counter, element, signed=True)
            with self._narrowed(frame.masked(fn.binary("icmp slt", counter, extent)) if extent.lanes else counter):
                self.body(stmt.body)

    def _while(self, stmt: While) -> None:
        fn, frame = self.function, self.frame
        everyone = frame.active or fn.splat(constant(1, "i1"), frame.lanes)
        with fn.loop(everyone) as loop, self._narrowed(loop.state[0]):
            loop.state[0] = staying = frame.masked(frame.value(stmt.condition))
            loop.require(fn.any(staying))
            with self._narrowed(staying):
                self.body(stmt.body)

    def _transpose(self, stmt: Transpose) -> None:
        """Interleaving the rows of the two halves turns an element's position by one bit."""
        fn, side, element = self.function, stmt.buffer.dims[0], memory_type(stmt.buffer.dtype)
        places = [fn.offset(self.frame.pointers[stmt.buffer], element, row * side) for row in range(side)]
        rows, half = [fn.load(place, element, side) for place in places], side // 2
        orders = [[start + at // 2 + at % 2 * side for at in range(side)] for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [fn.shuffle(rows[at], order, rows[half + at]) for at in range(half) for order in orders]
        for place, row in zip(places, rows, strict=True):
            fn.store(place, row)

    def _assert(self, stmt: Assert) -> None:
        fn, failure = self.function, (f"assertion failed: {stmt.message}", stmt.loc)
        if failure not in self.failures:
            self.failures.append(failure)
        failed, passed = fn.labels("failed", "passed")
        fn.branch(fn.any(self.frame.masked(self.frame.value(stmt.condition), False)), failed, passed)
        fn.line(f"ret i64 {self.failures.index(failure) + 1}")
        fn.start(passed)

    def _print(self, stmt: Print) -> None:
        fn, frame = self.function, self.frame
        text = "".join(p.replace("%", "%%") if isinstance(p, str) else _FORMATS[p.dtype.kind] for p in stmt.parts)
        numbers = [part for part in stmt.parts if isinstance(part, Expr)]
        values = [frame.value(build.cast(number, FLOAT64 if number.dtype.is_float else INT64)) for number in numbers]
        fn.module.declarations["printf"] = "declare i32 @printf(ptr, ...)"
        with fn.each_lane(frame.active, frame.lanes) as lane:
            args = [fn.module.string(text + "\n"), *(fn.extract(value, lane) for value in values)]
            fn.call("printf", args, "i32 (ptr, ...)")
        fn.external("fflush", [Value("null", "ptr")], "i32")

    def _call(self, stmt: CallExtern) -> None:
        fn, frame = self.function, self.frame
        args = [frame.value(arg) for arg in stmt.args]
        returned = _foreign_type(stmt.result.dtype) if stmt.result else "void"
        params = [_foreign_param(arg.dtype) for arg in stmt.args]
        name, declaration = f'"{stmt.name}"', f'declare {returned} @"{stmt.name}"({", ".join(params)})'
        if not stmt.name.isprintable() or set(stmt.name) & set('"\\') or not stmt.name:
            raise UnsupportedError(f"{stmt.name!r} cannot be the name of a linked function", stmt.loc)
        if fn.module.declarations.setdefault(stmt.name, declaration).replace('"', "") != declaration.replace('"', ""):
            raise UnsupportedError(f"{stmt.name} is called elsewhere with other types than these", stmt.loc)
        element = memory_type(stmt.result.dtype) if stmt.result else "i8"
        results = fn.slot(element, frame.lanes)
        with fn.each_lane(frame.active, frame.lanes) as lane:
            passed = []
            for param, arg in zip(params, args, strict=True):
                kind = param.partition(" ")[0]
                value = fn.convert("inttoptr" if kind == "ptr" else "bitcast", fn.extract(arg, lane), kind)
                passed.append(f"{param} {value.name}")
            result = fn.call(name, passed, returned)
            if stmt.result:
                opcode = {"ptr": "ptrtoint", "i1": "zext"}.get(returned, "bitcast")
                fn.store(fn.offset(results, element, lane), fn.convert(opcode, result, element))
        if stmt.result:
            loaded = fn.load(results, element, frame.lanes)
            frame.vars[stmt.result] = fn.convert("trunc", loaded, register_type(stmt.result.dtype))


def _foreign_type(dtype: DType) -> str:
    return _FOREIGN_TYPES.get(dtype) or register_type(dtype)


def _foreign_param(dtype: DType) -> str:
    """C expects its callers to extend short integers."""
    if dtype.bits >= 32 or dtype.is_float:
        return _foreign_type(dtype)
    return _foreign_type(dtype) + (" signext" if dtype.kind == "int" else " zeroext")
