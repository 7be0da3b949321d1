"""A small writer of LLVM IR text. Text is several times quicker to make and parse than `llvmlite.ir` objects."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tilecore.ir import DType
from tilecore_cpu.machine import Machine

_FLOATS = {"float": 4, "double": 8}


class Value(NamedTuple):
    """A register or constant. With `lanes` of zero it is a scalar, which stands for the same value in every lane."""

    name: str
    element: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def register_type(dtype: DType) -> str:
    """How a value is held. A float narrower than 32 bits is held as its bits, and a four-bit type in a byte."""
    if dtype.is_float and dtype.bits >= 32:
        return "float" if dtype.bits == 32 else "double"
    return "i1" if dtype.kind == "bool" else f"i{8 * dtype.bytes}"


def size_of(element: str) -> int:
    return _FLOATS.get(element) or (int(element[1:]) + 7) // 8


def constant(number: float, element: str = "i64") -> Value:
    if element in _FLOATS:
        return Value(f"0x{struct.pack('>d', number).hex()}", element)
    return Value(str(int(number)), element)


def constants(numbers: Iterable[int | str], element: str = "i32") -> Value:
    items = [f"{element} {number}" for number in numbers]
    return Value(f"<{', '.join(items)}>", element, len(items))


def zeros(element: str, lanes: int) -> Value:
    return Value("zeroinitializer", element, lanes)


class Module:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}
        self._data: dict[str, str] = {}

    def data(self, initializer: str) -> Value:
        """The address of a constant."""
        return Value(self._data.setdefault(initializer, f"@tilecore.data{len(self._data)}"), "ptr")

    def string(self, text: str) -> Value:
        raw = text.encode(errors="replace") + b"\0"
        escaped = "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in raw)
        return self.data(f'[{len(raw)} x i8] c"{escaped}"')

    def __str__(self) -> str:
        data = [f"{name} = private constant {initializer}, align 64" for initializer, name in self._data.items()]
        parts = ["\n".join(data), *map(str, self.functions), "\n".join(self.declarations.values())]
        tuning = f'"target-features"="{self.machine.flags}" "tune-cpu"="{self.machine.tuning}"'
        attributes = f'attributes #0 = {{ nounwind noinline {tuning} "prefer-vector-width"="512" }}\n'
        return "\n\n".join([f'target triple = "{self.machine.triple}"', *filter(None, parts), attributes])


class Function:
    """A function being written. Operands of different widths meet as vectors."""

    def __init__(self, module: Module, name: str, result: str, params: Sequence[str], exported: bool = False) -> None:
        self.module, self.name = module, name
        linkage = "" if exported else "internal "
        self._header = f"define {linkage}{result} @{name}({', '.join(params)}) #0 {{"
        self._numbers = itertools.count()
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self.block = "entry"
        module.functions.append(self)

    def __str__(self) -> str:
        return "\n".join([self._header, "entry:", *self._prologue, *self._lines, "}"])

    def fresh(self, element: str, lanes: int = 0) -> Value:
        return Value(f"%v{next(self._numbers)}", element, lanes)

    def line(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def emit(self, text: str, element: str, lanes: int = 0) -> Value:
        result = self.fresh(element, lanes)
        self.line(f"{result.name} = {text}")
        return result

    # Values.

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes or not lanes:
            return value
        if value.is_constant:
            return Value(f"splat ({value})", value.element, lanes)
        first = self.emit(f"insertelement <1 x {value.element}> poison, {value}, i64 0", value.element, 1)
        return self.emit(f"shufflevector {first}, {first.type} poison, {zeros('i32', lanes)}", value.element, lanes)

    def matched(self, *values: Value) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.splat(value, lanes) for value in values]

    def binary(self, opcode: str, a: Value, b: Value | int) -> Value:
        a, b = self.matched(a, constant(b, a.element) if isinstance(b, int) else b)
        return self.emit(f"{opcode} {a}, {b.name}", "i1" if "cmp" in opcode else a.element, a.lanes)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        a, b = self.matched(self.splat(if_true, condition.lanes), if_false)
        return self.emit(f"select {condition}, {a}, {b}", a.element, a.lanes)

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        return self.emit(f"{opcode} {value} to {type_of(element, value.lanes)}", element, value.lanes)

    def resize(self, value: Value, element: str, signed: bool) -> Value:
        """An integer of another width."""
        narrower = int(element[1:]) < int(value.element[1:])
        return self.convert("trunc" if narrower else "sext" if signed else "zext", value, element)

    def shuffle(self, a: Value, order: Iterable[int | str], b: Value | None = None) -> Value:
        picks = constants(order)
        return self.emit(f"shufflevector {a}, {b or a.type + ' poison'}, {picks}", a.element, picks.lanes)

    def concatenated(self, parts: Sequence[Value]) -> Value:
        """One vector of several of equal length, whose number is a power of two."""
        while len(parts) > 1:
            parts = [self.shuffle(a, range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def extract(self, value: Value, lane: Value) -> Value:
        return self.emit(f"extractelement {value}, {lane}", value.element) if value.lanes else value

    def any(self, mask: Value) -> Value:
        return self.emit(f"call i1 @llvm.vector.reduce.or({mask})", "i1") if mask.lanes else mask

    def call(self, name: str, args: Iterable[object], element: str = "void", lanes: int = 0) -> Value:
        text = f"call {type_of(element, lanes)} @{name}({', '.join(map(str, args))})"
        if element != "void":
            return self.emit(text, element, lanes)
        self.line(text)
        return Value("", element)

    def intrinsic(self, name: str, *args: Value) -> Value:
        """Call one of LLVM's functions whose operands and result have one type."""
        operands = self.matched(*args)
        return self.call(f"llvm.{name}", operands, operands[0].element, operands[0].lanes)

    def external(self, name: str, args: Sequence[Value], element: str) -> Value:
        """Call a function of the C library."""
        self.module.declarations[name] = f"declare {element} @{name}({', '.join(arg.type for arg in args)})"
        return self.call(name, args, element)

    # Memory.

    def slot(self, element: str, lanes: int = 0) -> Value:
        """Room on the stack for a value, zero at first."""
        pointer, kind = self.fresh("ptr"), type_of(element, lanes)
        self._prologue.append(f"  {pointer.name} = alloca {kind}, align 64")
        self._prologue.append(f"  store {kind} zeroinitializer, {pointer}, align 64")
        return pointer

    def offset(self, pointer: Value, element: str, count: Value | int) -> Value:
        if isinstance(count, int) and not count:
            return pointer
        index = constant(count) if isinstance(count, int) else count
        return self.emit(f"getelementptr {element}, {pointer}, {index}", "ptr", max(pointer.lanes, index.lanes))

    def load(self, pointer: Value, element: str, lanes: int = 0, mask: Value | None = None) -> Value:
        """Read consecutive elements, or one through each of a vector of pointers. Masked lanes are zero."""
        if mask is None and not pointer.lanes:
            return self.emit(f"load {type_of(element, lanes)}, {pointer}, align {size_of(element)}", element, lanes)
        name, place, mask = self._masked("gather" if pointer.lanes else "load", pointer, element, lanes, mask)
        return self.call(name, [place, mask, zeros(element, lanes)], element, lanes)

    def store(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        if mask is None and not pointer.lanes:
            self.line(f"store {value}, {pointer}, align {size_of(value.element)}")
        else:
            kind = "scatter" if pointer.lanes else "store"
            if mask and kind == "store" and value.element not in _FLOATS and self.module.machine.has_avx512:
                mask = self._opaque(self.splat(mask, value.lanes))
            name, place, mask = self._masked(kind, pointer, value.element, value.lanes, mask)
            self.call(name, [value, place, mask])

    def _opaque(self, mask: Value) -> Value:
        """Hide a mask from LLVM 22, which makes two mistakes with what it knows of one.

        If a narrowing store has one lane on, it writes that lane unnarrowed. And under AVX2, if it splits a load and
        one half has no lane on, it reads all of that half.
        """
        word = f"i{mask.lanes}"
        bits = self.resize(self.emit(f"bitcast {mask} to {word}", word), "i64", signed=False)
        hidden = self.emit(f'call i64 asm "", "=r,0"({bits}) nounwind willreturn memory(none)', "i64")
        return self.emit(f"bitcast {self.resize(hidden, word, signed=False)} to {mask.type}", "i1", mask.lanes)

    def prefetch(self, pointer: Value, level: int) -> None:
        """Ask for a line to be brought into the first or the second level of the cache."""
        self.call("llvm.prefetch", [pointer, "i32 0", f"i32 {4 - level}", "i32 1"])

    def _masked(
        self, kind: str, pointer: Value, element: str, lanes: int, mask: Value | None
    ) -> tuple[str, str, Value]:
        place = f"{pointer.type} align {size_of(element)} {pointer.name}"
        machine, lanes_on = self.module.machine, self.splat(mask or constant(1, "i1"), lanes)
        is_split = "avx2" in machine.features and lanes * size_of(element) > machine.vector_bytes
        # AVX2 has masked moves only for elements of 4 and 8 bytes.
        if mask and is_split and not machine.has_avx512 and size_of(element) >= 4:
            lanes_on = self._opaque(lanes_on)
        return f"llvm.masked.{kind}", place, lanes_on

    # Control flow.

    def labels(self, *roles: str) -> list[str]:
        number = next(self._numbers)
        return [f"{role}{number}" for role in roles]

    def start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    def branch(self, condition: Value, if_true: str, if_false: str) -> None:
        """End the block, and go on writing at `if_true`."""
        self.line(f"br {condition}, label %{if_true}, label %{if_false}")
        self.start(if_true)

    def go(self, label: str, resume: str | None = None) -> None:
        """End the block with a jump, and go on writing at `resume`, or else where it leads."""
        self.line(f"br label %{label}")
        self.start(resume or label)

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, done = self.labels("then", "done")
        self.branch(condition, then, done)
        yield
        self.go(done)

    @contextlib.contextmanager
    def loop(self, *initial: Value) -> Iterator[Loop]:
        """Repeat the body until `Loop.require` fails. The body replaces the items of `Loop.state`."""
        head, done = self.labels("loop", "done")
        before, carried = self.block, [self.fresh(value.element, value.lanes) for value in initial]
        self.go(head)
        top, loop = len(self._lines), Loop(self, list(carried), done)
        yield loop
        self._lines[top:top] = [
            f"  {now.name} = phi {now.type} [{first.name}, %{before}], [{later.name}, %{self.block}]"
            for now, first, later in zip(carried, initial, loop.state, strict=True)
        ]
        self.go(head, done)
        loop.state[:] = carried

    def return_unless_zero(self, status: Value) -> None:
        failed, passed = self.labels("failed", "passed")
        self.branch(self.binary("icmp ne", status, 0), failed, passed)
        self.line(f"ret {status}")
        self.start(passed)

    @contextlib.contextmanager
    def counting(self, stop: Value | int, start: Value | None = None) -> Iterator[Value]:
        limit = constant(stop) if isinstance(stop, int) else stop
        # Told less, LLVM searches the conditions of all the loops before this one for what it needs to know.
        is_exact = start is None and limit.name.isdigit()
        with self.loop(start or constant(0, limit.element)) as loop:
            [counter] = loop.state
            loop.require(self.binary("icmp ne" if is_exact else "icmp slt", counter, limit))
            yield counter
            loop.state[0] = self.binary("add nuw nsw" if is_exact else "add nsw", counter, 1)

    @contextlib.contextmanager
    def each_lane(self, mask: Value | None, lanes: int) -> Iterator[Value]:
        """Run the body for the number of each lane that is on, in order."""
        if not lanes:
            yield constant(0)
        elif mask is None:
            with self.counting(lanes) as lane:
                yield lane
        else:
            with self.loop(self.emit(f"bitcast {mask} to i{lanes}", f"i{lanes}")) as loop:
                [left] = loop.state
                loop.require(self.binary("icmp ne", left, 0))
                yield self.resize(self.call("llvm.cttz", [left, "i1 true"], left.element), "i64", signed=False)
                loop.state[0] = self.binary("and", left, self.binary("sub", left, 1))


class Loop(NamedTuple):
    function: Function
    state: list[Value]
    exit: str

    def require(self, condition: Value) -> None:
        [body] = self.function.labels("body")
        self.function.branch(condition, body, self.exit)
