"""Expressions as closures over a strand. Their meanings are those of `ir.semantics`, with short cuts for speed."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tilecore.errors import InternalError, UnsupportedError
from tilecore.ir import (
    Address,
    Buffer,
    Const,
    DType,
    Expr,
    For,
    Launch,
    Load,
    Loc,
    Op,
    Scope,
    Var,
    build,
    int_of,
    semantics,
    static,
)
from tilecore.ir.dtypes import BOOL, FLOAT32, FLOAT64, HANDLE, INT32, INT64, UINT8
from tilecore.ir.semantics import Array, numpy_dtype
from tilecore_cuda.codegen.writer import position
from tilecore_cuda.sim.memory import Chunks, Memory
from tilecore_cuda.sim.races import Site
from tilecore_cuda.sim.state import Evaluate, Strand, Value
from tilecore_native.views import ArrayView

_PYTHON_TYPES = (INT32, INT64, BOOL)
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}
_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_ON_FLOATS: dict[str, Callable[..., Any]] = (
    _RING | _COMPARISONS | {"div": operator.truediv, "min": np.fmin, "max": np.fmax}
)
_ON_INTEGERS = _RING | _COMPARISONS | {"bit_and": operator.and_, "bit_or": operator.or_, "bit_xor": operator.xor}
_BY_CONSTANT: dict[str, Callable[[Any, int], Any]] = {
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "truncdiv": lambda a, b: (a + (a < 0) * (b - 1) if type(a) is int else a - np.fmod(a, b)) // b,
    "truncmod": lambda a, b: (a % b if a >= 0 else -(-a % b)) if type(a) is int else np.fmod(a, b),
}
_SHIFTS = {"shl": operator.lshift, "shr": operator.rshift}
#: An expression of more nodes than this remembers its value, so that a graph is not evaluated as a tree.
_WORTH_REMEMBERING = 48
_LARGEST_TABLE = 1 << 15


def scalar(number: Any, dtype: DType) -> Value:
    """A number in the form that a strand holds it."""
    array = np.asarray(number).astype(numpy_dtype(dtype), copy=False)
    return array.item() if dtype in _PYTHON_TYPES else array[()]


def to_chunks(strand: Strand, value: Value, dtype: DType) -> Chunks:
    """A value as each thread's bytes, under the statement's doubts."""
    array = np.empty(len(strand.threads), numpy_dtype(dtype))
    array[:] = value
    data = array.view(np.uint8).reshape(len(array), -1)
    return Chunks(data & 15 if dtype.bits == 4 else data).doubting(strand.doubt)


def from_chunks(strand: Strand, chunks: Chunks, dtype: DType) -> Array:
    if chunks.doubt is not None:
        strand.suspect(chunks.doubt.max(1))
    return chunks.data.view(numpy_dtype(dtype))[:, 0]


class Place(NamedTuple):
    """An address: how to find a buffer's storage, and the element's position in it."""

    storage: Callable[[Strand], Any]
    element: Evaluate
    site: Site

    def load(self, strand: Strand, count: int) -> Chunks:
        chunks: Chunks = self.storage(strand).load(strand, self.element(strand), count, self.site)
        return chunks

    def store(self, strand: Strand, count: int, values: Chunks) -> None:
        self.storage(strand).store(strand, self.element(strand), count, values, self.site)


class Expressions:
    """Compiles the expressions of one launch, and knows which variables are in scope."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.loc: Loc | None = None
        self.scope: list[Var] = []
        #: For a variable that may be in doubt, the one that holds its doubt.
        self._doubts: dict[Var, Var] = {}
        #: For a tensor at a run-time address, the variables that hold its address and its bytes.
        self.made: dict[Buffer, tuple[Var, Var]] = {}
        #: The variables that count from zero to a constant.
        self._extents = {launch.thread: launch.threads}
        self._closures: dict[tuple[Expr, Loc | None], Evaluate] = {}

    def value(self, expr: Expr) -> Evaluate:
        evaluate = self._closure(expr)
        if expr.size <= _WORTH_REMEMBERING:
            return evaluate

        def afresh(strand: Strand) -> Value:
            strand.known = {}
            return evaluate(strand)

        return afresh

    def place(self, address: Address | Load) -> Place:
        index = self.value(position(address.buffer, address.indices))
        return Place(self._storage(address.buffer.root), index, Site(address.buffer, self.loc))

    def bind(self, var: Var, doubtful: bool = True) -> Callable[[Strand, Value], None]:
        """Bring a variable into scope. The result sets it, under the statement's doubts."""
        self.scope.append(var)
        if not doubtful:
            return lambda strand, value: strand.values.__setitem__(var, value)
        doubt = self._doubts[var] = Var("doubt", UINT8)
        self.scope.append(doubt)

        def assign(strand: Strand, value: Value) -> None:
            strand.values[var] = value
            strand.values[doubt] = 0 if strand.doubt is None else strand.doubt

        return assign

    @contextlib.contextmanager
    def counting(self, loop: For) -> Iterator[None]:
        """Within a loop that runs straight through."""
        if (static(loop.extent) or 0) > 0 and loop.var.dtype == INT32:
            self._extents[loop.var] = int_of(loop.extent)
        yield
        self._extents.pop(loop.var, None)

    def is_certain(self, expr: Expr) -> bool:
        return expr.pure and not any(var in self._doubts for var in expr.free)

    def _storage(self, root: Buffer) -> Callable[[Strand], Any]:
        if root not in self.made:
            return lambda strand: strand.block.memory[root]
        (address, nbytes), loc = self.made[root], self.loc

        def at_address(strand: Strand) -> Memory:
            (differ, where), *_ = strand.agreeing(strand.values[address], strand.values[nbytes])
            if differ is not None:
                raise UnsupportedError("the target 'cuda-sim' cannot make a different tensor in each thread", loc)
            grid, key = strand.block.grid, tuple(where)
            if key not in grid.tensors:
                data = ArrayView(key[0], (key[1] if key[0] else 0,), (1,), UINT8).raw()
                memory = grid.tensors[key] = Memory(data, key[0] & -key[0], grid.doubts)
                memory.is_result, memory.log = True, grid.new_log()
            return grid.tensors[key]

        return at_address

    def _closure(self, expr: Expr) -> Evaluate:
        key = expr, None if expr.pure else self.loc
        if key not in self._closures:
            evaluate = self._compile(expr)
            self._closures[key] = _remembering(expr, evaluate) if expr.size > _WORTH_REMEMBERING else evaluate
        return self._closures[key]

    def _compile(self, expr: Expr) -> Evaluate:
        if isinstance(expr, Op) and expr.pure and expr.dtype != HANDLE and (looked_up := self._tabulated(expr)):
            return looked_up
        match expr:
            case Const(number, dtype):
                constant = scalar(number, dtype)
                return lambda _: constant
            case Var():
                return self._variable(expr)
            case Load():
                return self._load(expr)
            case Address():
                return self._address(expr)
            case Op("and", (a, b)):
                return self._select(a, b, build.FALSE)
            case Op("or", (a, b)):
                return self._select(a, build.TRUE, b)
            case Op("select", args):
                return self._select(*args)
            case Op("bit_and", args) if not any(isinstance(arg, Const) for arg in args):
                return _masking([self._closure(arg) for arg in args])
            case Op(_, args):
                operands = [self._closure(arg) for arg in args]
                return _short_cut(expr, operands) or _by_table(expr, operands)
        raise InternalError(f"the simulator does not know {type(expr).__name__}")

    def _tabulated(self, expr: Expr) -> Evaluate | None:
        """What depends only on the thread and on the counters of short loops is worked out once."""
        thread = self.launch.thread
        if thread not in expr.free or not expr.free <= self._extents.keys():
            return None
        counters = [var for var in self._extents if var in expr.free and var is not thread]
        shape = [self._extents[var] for var in (*counters, thread)]
        if math.prod(shape) > _LARGEST_TABLE:
            return None
        grid = dict(zip((*counters, thread), np.indices(shape, sparse=True), strict=True))
        table = np.broadcast_to(semantics.evaluate(expr, grid), shape).reshape(-1, shape[-1])

        def look_up(strand: Strand) -> Value:
            row: Any = 0
            for var, extent in zip(counters, shape, strict=False):
                row = row * extent + strand.values[var]
            return table.take(row * shape[-1] + strand.threads) if type(row) is np.ndarray else table[row][strand.lanes]

        return look_up

    def _variable(self, var: Var) -> Evaluate:
        if var not in self._doubts:
            return lambda strand: strand.values[var]
        doubt = self._doubts[var]

        def read(strand: Strand) -> Value:
            if type(found := strand.values[doubt]) is np.ndarray:
                strand.suspect(found)
            return strand.values[var]

        return read

    def _load(self, load: Load) -> Evaluate:
        storage, site, dtype = self._storage(load.buffer.root), Site(load.buffer, self.loc), load.dtype
        index = self._closure(position(load.buffer, load.indices))

        def from_memory(strand: Strand) -> Value:
            at = index(strand)
            values = from_chunks(strand, storage(strand).load(strand, at, 1, site), dtype)
            return values if type(at) is np.ndarray else scalar(values[0], dtype)

        def from_registers(strand: Strand) -> Value:
            registers, at = storage(strand), index(strand)
            values = registers.get(strand, at, site)
            return from_chunks(strand, registers.load(strand, at, 1, site), dtype) if values is None else values

        return from_registers if load.buffer.scope is Scope.LOCAL else from_memory

    def _address(self, address: Address) -> Evaluate:
        if address.buffer.scope is not Scope.GLOBAL:
            raise UnsupportedError("the target 'cuda-sim' cannot take the address of on-chip memory", self.loc)
        storage, index, _ = self.place(address)
        bits = address.buffer.dtype.bits
        return lambda s: (storage(s).data.ctypes.data + s.each(index(s)).astype(np.int64) * bits // 8).astype(np.uint64)

    def _select(self, condition: Expr, if_true: Expr, if_false: Expr) -> Evaluate:
        test, first, second = (self._closure(expr) for expr in (condition, if_true, if_false))
        eager, dtype = self.is_certain(if_true) and self.is_certain(if_false), numpy_dtype(if_true.dtype)

        def select(strand: Strand) -> Value:
            holds = test(strand)
            count = np.count_nonzero(holds) if type(holds) is np.ndarray else holds * len(strand.threads)
            if count in (0, len(strand.threads)):
                return first(strand) if count else second(strand)
            if eager:
                return np.asarray(np.where(holds, first(strand), second(strand)), dtype)
            result = np.empty(len(holds), dtype)
            for chosen, side in ((holds, first), (~holds, second)):
                part = strand.part(chosen)
                result[chosen] = side(part)
                if part.doubt is not None:
                    doubt = np.zeros(len(holds), np.uint8)
                    doubt[chosen] = part.doubt
                    strand.suspect(doubt)
            return result

        return select


def _remembering(expr: Expr, evaluate: Evaluate) -> Evaluate:
    def once(strand: Strand) -> Value:
        known = strand.known
        if expr not in known:
            known[expr] = evaluate(strand)
        return known[expr]

    return once


def _masking(operands: list[Evaluate]) -> Evaluate:
    """A bitwise and, in which a sure zero masks any doubt of the other side."""

    def apply(strand: Strand) -> Value:
        before, values = strand.doubt, []
        doubts: list[Array | None] = []
        for operand in operands:
            strand.doubt = None
            values.append(operand(strand))
            doubts.append(strand.doubt)
        strand.doubt = before
        for doubt, other, other_doubt in zip(doubts, values[::-1], doubts[::-1], strict=True):
            if doubt is not None:
                is_masked = (other == 0) & (other_doubt is None or other_doubt == 0)
                strand.suspect(np.where(is_masked, np.uint8(0), doubt))
        result: Value = values[0] & values[1]
        return result

    return apply


def _by_table(op: Op, operands: list[Evaluate]) -> Evaluate:
    name, source, result, held = op.name, op.args[-1].dtype, op.dtype, numpy_dtype(op.args[-1].dtype)

    def apply(strand: Strand) -> Value:
        array = semantics.apply(name, [np.asarray(operand(strand), held) for operand in operands], source, result)
        return array if array.ndim else scalar(array, result)

    return apply


def _short_cut(op: Op, operands: list[Evaluate]) -> Evaluate | None:
    """The operations on which NumPy's and Python's own operators agree with the table."""
    name, source, a, b = op.name, op.args[-1].dtype, operands[0], operands[-1]
    if source in (FLOAT32, FLOAT64) and name in _ON_FLOATS:
        on_floats = _ON_FLOATS[name]
        return lambda strand: on_floats(a(strand), b(strand))
    if source not in (INT32, INT64):
        return None
    if name == "cast" and op.dtype == INT64:
        return lambda strand: x if type(x := a(strand)) is int else x.astype(np.int64)
    by = static(op.args[-1]) or 0
    function = _ON_INTEGERS.get(name) or (_BY_CONSTANT if by > 0 else {}).get(name)
    function = function or (_SHIFTS if 0 < by < source.bits else {}).get(name)
    if function is None:
        return None
    low, high = source.limits

    def apply(strand: Strand) -> Value:
        result = function(a(strand), b(strand))
        return (result - low) % (high - low + 1) + low if type(result) is int and not low <= result <= high else result

    return apply
