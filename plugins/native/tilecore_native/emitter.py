"""Writing a launcher's LLVM IR: straight-line code, in which any failed check hands the call to Python.

Operands are strings such as "%v3" or "128". Every number is an i64, and so is every address that comes from
Python. Host expressions have the meaning that `host` gives them, because an overflow fails a check.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import struct
from collections.abc import Iterator
from typing import Any

from tilecore.forking import IS_FREE_THREADED
from tilecore.ir import Buffer, Const, Expr, Op, Var
from tilecore.ir.dtypes import FLOAT32, FLOAT64, INT64
from tilecore_native.host import is_exact

__all__ = ["Emitter", "NotNative", "address_of", "pointer"]

_PLAIN = {"and": "and", "or": "or", "bit_and": "and", "bit_or": "or", "bit_xor": "xor"}
_COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "slt", "le": "sle"}
_FLOAT_COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


class NotNative(Exception):
    """The call needs something that only the portable path does."""


def address_of(function: Any) -> int:
    """The address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def pointer(address: int) -> str:
    return f"inttoptr (i64 {address} to ptr)"


class Emitter:
    """The body of one function, which has a block named `fallback`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.slots: list[str] = []  # the entry block's allocations
        self.kept: list[Any] = []  # the objects whose addresses the code holds
        #: A word for each parameter, size and scratch buffer: an address, an integer, or a float's bits.
        self.words: dict[Buffer | Var, str] = {}
        self.stream = "null"
        self._values: dict[Expr, str] = {}
        self._numbers = itertools.count()
        self._locks: list[str] = []  # those that the code holds at this point

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def slot(self, nbytes: int = 8, alignment: int = 8) -> str:
        """A pointer to stack memory."""
        name = f"%v{next(self._numbers)}"
        self.slots.append(f"{name} = alloca [{nbytes} x i8], align {alignment}")
        return name

    def constant(self, value: Any) -> str:
        """A pointer to a Python object."""
        self.kept.append(value)
        return pointer(id(value))

    def memory(self, buffer: ctypes.Array[Any]) -> str:
        """A pointer to the contents of a ctypes array."""
        self.kept.append(buffer)
        return pointer(ctypes.addressof(buffer))

    def at(self, base: str, offset: int) -> str:
        return self.let(f"getelementptr i8, ptr {base}, i64 {offset}") if offset else base

    def load(self, kind: str, base: str, offset: int = 0) -> str:
        return self.let(f"load {kind}, ptr {self.at(base, offset)}")

    def store(self, kind: str, value: object, base: str, offset: int = 0) -> None:
        self.do(f"store {kind} {value}, ptr {self.at(base, offset)}")

    def copy(self, destination: str, source: str, nbytes: int) -> None:
        self.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {destination}, ptr {source}, i64 {nbytes}, i1 false)")

    def call(self, kind: str, address: int, *args: str) -> str:
        """Call a C function. Each argument is a type and an operand."""
        instruction = f"call {kind} {pointer(address)}({', '.join(args)})"
        if kind != "void":
            return self.let(instruction)
        self.do(instruction)
        return ""

    def python(self, kind: str, name: str, *args: str) -> str:
        """Call a function of Python's C API."""
        return self.call(kind, address_of(getattr(ctypes.pythonapi, name)), *args)

    def require(self, condition: str) -> None:
        """Go on only if an i1 is true. Nothing may have been launched, and the GIL must be held."""
        for lock in self._locks:
            with self.when(self.let(f"xor i1 {condition}, true")):
                self._unlock(lock)
        label = f"b{next(self._numbers)}"
        self.do(f"br i1 {condition}, label %{label}, label %fallback\n{label}:")

    def expect(self, relation: str, kind: str, a: object, b: object) -> None:
        self.require(self.let(f"icmp {relation} {kind} {a}, {b}"))

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        """Code that runs only if an i1 is true. What it computes is not visible after it."""
        inside, after, known = f"b{next(self._numbers)}", f"b{next(self._numbers)}", dict(self._values)
        self.do(f"br i1 {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.do(f"br label %{after}\n{after}:")
        self._values = known

    @contextlib.contextmanager
    def without_gil(self) -> Iterator[None]:
        state = self.python("ptr", "PyEval_SaveThread")
        yield
        self.python("void", "PyEval_RestoreThread", f"ptr {state}")

    @contextlib.contextmanager
    def kept_memory(self, *sizes: int) -> Iterator[list[str]]:
        """Pointers to blocks of so many bytes, for code that calls no Python. No other thread uses them meanwhile.

        They hold zeros, or else what an earlier call left. The GIL guards them where there is one. Otherwise a lock
        does, and a thread that finds it taken gets zeros on its own stack, so that none ever waits.
        """
        words = [-(-size // 8) for size in sizes]
        if not IS_FREE_THREADED:
            yield [self.memory((ctypes.c_uint64 * count)()) for count in words]
            return
        *starts, end = itertools.accumulate(words, initial=1)  # the lock comes first
        shared, own = self.memory((ctypes.c_uint64 * end)()), self.slot(8 * end)
        is_taken = self.let(f"icmp ne i64 {self.let(f'atomicrmw xchg ptr {shared}, i64 1 acquire')}, 0")
        with self.when(is_taken):
            self.do(f"call void @llvm.memset.p0.i64(ptr {own}, i8 0, i64 {8 * end}, i1 false)")
        self._locks.append(memory := self.let(f"select i1 {is_taken}, ptr {own}, ptr {shared}"))
        yield [self.at(memory, 8 * start) for start in starts]
        self._unlock(self._locks.pop())

    def _unlock(self, lock: str) -> None:
        self.do(f"store atomic i64 0, ptr {lock} release, align 8")

    def word(self, param: Buffer | Var) -> str:
        return self.words[param.root if isinstance(param, Buffer) else param]

    def holds(self, condition: Expr) -> str:
        """A boolean host expression, as an i1."""
        return self.let(f"icmp ne i64 {self.value(condition)}, 0")

    def value(self, expr: Expr) -> str:
        """An integer or boolean host expression."""
        if expr.dtype.is_float:
            raise NotNative
        match expr:
            case Var():
                return self.words[expr]
            case Const(number) if number < 1 << 63:
                return str(number)
            case Op(name, (a, b)) if a.dtype.is_float and name in _FLOAT_COMPARISONS:
                holds = self.let(f"fcmp {_FLOAT_COMPARISONS[name]} double {self._double(a)}, {self._double(b)}")
                return self.let(f"zext i1 {holds} to i64")
            case Op():
                if expr not in self._values:
                    self._values[expr] = self._apply(expr, *map(self.value, expr.args))
                return self._values[expr]
        raise NotNative

    def _double(self, expr: Expr) -> str:
        """A float parameter or constant."""
        match expr:
            case Const(number):
                return f"0x{struct.pack('>d', number).hex()}"
            case Var() if expr.dtype == FLOAT64:
                return self.let(f"bitcast i64 {self.words[expr]} to double")
            case Var() if expr.dtype == FLOAT32:
                single = self.let(f"bitcast i32 {self.let(f'trunc i64 {self.words[expr]} to i32')} to float")
                return self.let(f"fpext float {single} to double")
        raise NotNative

    def _apply(self, op: Op, *args: str) -> str:
        """An operation that would wrap in its own type fails a check, so that Python gives it its meaning."""
        result = self._unbounded(op.name, *args)
        if not is_exact(op) and op.dtype != INT64:
            low, high = op.dtype.limits
            self.expect("sge", "i64", result, low)
            self.expect("sle", "i64", result, min(high, INT64.limits[1]))
        return result

    def _unbounded(self, operation: str, *args: str) -> str:
        match operation, *args:
            case "cast", a:
                return a
            case "add" | "sub" | "mul", a, b:
                return self._checked(operation, a, b)
            case "truncdiv" | "truncmod", a, b:
                self.expect("sgt", "i64", b, 0)
                return self.let(f"{'sdiv' if operation == 'truncdiv' else 'srem'} i64 {a}, {b}")
            case "floordiv", a, b:
                borrow = self.let(f"ashr i64 {self._unbounded('truncmod', a, b)}, 63")
                return self.let(f"add i64 {self._unbounded('truncdiv', a, b)}, {borrow}")
            case "floormod", a, b:
                return self._checked("sub", a, self._checked("mul", self._unbounded("floordiv", a, b), b))
            case "shl" | "shr", a, b:
                self.expect("ult", "i64", b, 63)
                if operation == "shr":
                    return self.let(f"ashr i64 {a}, {b}")
                return self._checked("mul", a, self.let(f"shl i64 1, {b}"))
            case "min" | "max", a, b:
                first = self.let(f"icmp {'slt' if operation == 'min' else 'sgt'} i64 {a}, {b}")
                return self.let(f"select i1 {first}, i64 {a}, i64 {b}")
            case "select", condition, a, b:
                return self.let(f"select i1 {self.let(f'icmp ne i64 {condition}, 0')}, i64 {a}, i64 {b}")
            case "not", a:
                return self.let(f"xor i64 {a}, 1")
            case "neg", a:
                return self._checked("sub", "0", a)
            case name, a, b if name in _PLAIN:
                return self.let(f"{_PLAIN[name]} i64 {a}, {b}")
            case name, a, b if name in _COMPARISONS:
                return self.let(f"zext i1 {self.let(f'icmp {_COMPARISONS[name]} i64 {a}, {b}')} to i64")
        raise NotNative

    def _checked(self, name: str, a: str, b: str) -> str:
        pair = self.let(f"call {{i64, i1}} @llvm.s{name}.with.overflow.i64(i64 {a}, i64 {b})")
        result = self.let(f"extractvalue {{i64, i1}} {pair}, 0")
        self.expect("eq", "i1", self.let(f"extractvalue {{i64, i1}} {pair}, 1"), 0)
        return result
