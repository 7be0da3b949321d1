"""Checks that a kernel is well formed at its level. A failure is a fault of whoever built the IR."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence, Set
from typing import Any

import attrs

from tilecore.errors import InternalError, Loc
from tilecore.ir import fields, visit
from tilecore.ir.combining import Combiner, ReduceBy, ScanBy
from tilecore.ir.dtypes import BOOL, DType
from tilecore.ir.expr import Address, Buffer, Const, Expr, Load, Node, Op, Region, Scope, Var, static
from tilecore.ir.kernel import Kernel, Launch
from tilecore.ir.layout import Layout
from tilecore.ir.lines import without
from tilecore.ir.ops import COMBINERS, OPS
from tilecore.ir.printer import show
from tilecore.ir.reductions import ArgReduce, RaggedReduce, RaggedScan
from tilecore.ir.sorting import Sort, TopK
from tilecore.ir.stmt import (
    Alloc,
    Assert,
    Assume,
    Atomic,
    Body,
    CompareAndSwap,
    For,
    If,
    Jump,
    Let,
    Level,
    MakeTensor,
    Move,
    Stmt,
    Store,
    Threads,
    While,
)
from tilecore.ir.tiles import Copy, Fill, Gemm, Parallel, Reduce, Scan

__all__ = ["VerifyError", "verify"]


class VerifyError(InternalError):
    """IR breaks a rule that passes and backends rely on."""

    def __init__(self, rule: str, culprit: Stmt | Launch | None = None) -> None:
        super().__init__(rule, *([culprit] if culprit else []))
        self.rule, self.culprit = rule, culprit

    def __str__(self) -> str:
        if not isinstance(self.culprit, Stmt):
            return str(self.args[0])
        where = f"\n  at {self.culprit.loc.quote()}" if self.culprit.loc else ""
        return f"{self.args[0]}\n  in `{show(self.culprit).splitlines()[0]}`{where}"


def _require(holds: object, rule: str, *culprits: object) -> None:
    if not holds:
        raise VerifyError(rule + "".join(f": {show(culprit)}" for culprit in culprits))


def _check_types(node: Node) -> None:
    """The fields of the core's nodes hold what their annotations say. A plugin's annotations bind nobody."""
    hints = fields.hints(type(node)) if type(node).__module__.startswith("tilecore.ir.") else {}
    for field in attrs.fields(type(node)):
        value, hint = getattr(node, field.name), hints.get(field.name, Any)
        _require(
            not isinstance(value, list | dict | set),
            f"a node's fields must be immutable, unlike {type(node).__name__}.{field.name}",
        )
        if not fields.fits(value, hint):
            rule = f"{type(node).__name__}.{field.name} must be {fields.describe(hint)}, unlike {value!r:.100}"
            raise VerifyError(rule)
        if isinstance(value, Region | Layout | Buffer):
            _check_types(value)


@visit.memoised
def _is_well_typed(stmt: Stmt) -> bool:
    try:
        _check_types(stmt)
    except VerifyError as error:
        raise VerifyError(f"{error.rule}{f' (at {stmt.loc})' if isinstance(stmt.loc, Loc) else ''}") from None
    return all(_is_well_typed(inner) for body in visit.bodies(stmt) for inner in body)


def _check_indices(buffer: Buffer, indices: tuple[Expr, ...]) -> None:
    _require(len(indices) == len(buffer.shape), "an access needs an index for each axis", buffer)
    _require(all(index.dtype.is_integer for index in indices), "an index must be an integer", indices)


def _check_op(op: Op) -> None:
    _require(op.name in OPS and len(op.args) == OPS[op.name].arity, "no such operation", op)
    info, args = OPS[op.name], op.args
    if op.name == "select":
        _require(args[0].dtype == BOOL, "a condition must be a bool", op)
        args = args[1:]
    source = args[0].dtype
    _require(all(arg.dtype == source for arg in args), "the operands' types must agree", op)
    _require(source.kind in info.kinds, f"{op.name} does not take {source}", op)
    if op.name == "bitcast":
        _require(op.dtype.bits == source.bits, "a bitcast must keep the number of bits", op)
    elif op.name != "cast":
        _require(op.dtype == (BOOL if info.predicate else source), f"the result cannot be {op.dtype}", op)


def _check_expr(expr: Expr) -> None:
    _require(isinstance(expr.dtype, DType), f"a type must be a DType, not {expr.dtype!r}", expr)
    match expr:
        case Op():
            _check_op(expr)
        case Load(buffer, indices) | Address(buffer, indices):
            _check_indices(buffer, indices)
        case Const(value, dtype) if dtype.is_float:
            _require(type(value) is float, "a floating constant must hold a float", expr)
        case Const(value, dtype):
            _require(type(value) is int and dtype.limits[0] <= value <= dtype.limits[1], "a constant must fit", expr)


def _check_region(region: Region) -> None:
    _check_indices(region.buffer, region.starts)
    _require(all(extent.dtype.is_integer for extent in region.shape), "an extent must be an integer", region)
    axes = list(region.axes)
    ascending = axes == sorted(set(axes)) and all(0 <= axis < len(region.starts) for axis in axes)
    _require(ascending and len(axes) == len(region.shape), "a tile needs an ascending axis for each extent", region)


def _check_on_chip(*regions: Region) -> None:
    for region in regions:
        _require(region.buffer.scope is not Scope.GLOBAL and region.is_static, "the tile must be on chip", region)


def _check_layout(layout: Layout, threads: int) -> None:
    """Sorted by stride, the digits spell each position once just when each stride is the product below it."""
    span = 1
    for extent, stride in sorted((d for d in layout.threads + layout.registers if d.stride), key=lambda d: abs(d[1])):
        _require(stride == span, "a layout must spell each position exactly once", layout)
        span *= extent
    _require(span == math.prod(layout.padded), "a layout must cover its padded shape", layout)
    fits = len(layout.padded) == len(layout.shape) and all(map(int.__ge__, layout.padded, layout.shape))
    _require(fits, "padding can only lengthen axes", layout)
    _require(0 <= layout.first <= threads - layout.thread_count, "a layout must stay within the launch", layout)


def _check_gemm(gemm: Gemm) -> None:
    _check_on_chip(gemm.a, gemm.b, gemm.c)
    _require(all(len(tile.shape) == 2 for tile in (gemm.a, gemm.b, gemm.c)), "a product's tiles have two axes")
    m, n, k = gemm.mnk
    expected = ((k, m) if gemm.transpose_a else (m, k), (n, k) if gemm.transpose_b else (k, n))
    _require((gemm.a.dims, gemm.b.dims) == expected, "the shapes of a product must agree")
    _require(gemm.clear.dtype == BOOL, "a condition must be a bool")


def _check_lines(axis: int, tiles: Sequence[Region], results: Sequence[Region] = ()) -> None:
    """On-chip tiles of one shape, and results that lack one of their axes. Run-time extents are taken to agree."""
    shape = tiles[0].shape
    _require(0 <= axis < len(shape), f"the tile has no axis {axis}", tiles[0])
    for tile, wanted in (*((tile, shape) for tile in tiles), *((tile, without(shape, axis)) for tile in results)):
        _check_region(tile)
        _require(tile.buffer.scope is not Scope.GLOBAL, "the tile must be on chip", tile)
        _require(list(map(static, tile.shape)) == list(map(static, wanted)), "the tiles' shapes must agree", tile)


def _check_combiner(combiner: Combiner, tiles: Sequence[Region], captured: Sequence[Expr]) -> None:
    _check_types(combiner)
    for side in (combiner.left, combiner.right, combiner.results):
        _require([x.dtype for x in side] == [tile.buffer.dtype for tile in tiles], "a combiner has its tiles' types")
    _require([x.dtype for x in captured] == [x.dtype for x in combiner.captured], "each captured scalar needs a value")
    own = (*combiner.left, *combiner.right, *combiner.captured)
    _require(len(set(own)) == len(own), "a combiner's variables are distinct")
    for result in combiner.results:
        _require(result.pure and result.free <= set(own), "a combiner uses only its own variables", result)
    for expr in visit.subexpressions(combiner.results):
        _check_expr(expr)


def _check_sort(src: Region, values: Region, indices: Region | None, axis: int) -> None:
    results = [values, *filter(None, [indices])]
    _check_on_chip(src, *results)
    _check_lines(axis, results)
    fits = len(src.dims) == len(values.dims) and without(src.dims, axis) == without(values.dims, axis)
    _require(fits and 0 < values.dims[axis] <= src.dims[axis], "a sort's results are the first of each line")
    _require(indices is None or indices.buffer.dtype.is_integer, "an index must be an integer", indices)


def _check_operands(stmt: Stmt) -> None:
    match stmt:
        case Let(var, value):
            _require(var.dtype == value.dtype, f"a variable of {var.dtype} cannot be bound to {value.dtype}")
        case Alloc(buffer, init):
            _require(buffer.scope is not Scope.GLOBAL and not buffer.base, "only on-chip roots are allocated")
            _require(init is None or init.dtype == buffer.dtype, "an initialiser must have the buffer's type")
        case Store(buffer, indices, value) | Atomic(_, buffer, indices, value):
            _check_indices(buffer, indices)
            _require(value.dtype == buffer.dtype, f"{value.dtype} cannot be stored to {buffer.dtype}")
        case Move(dst, src, count):
            _require(dst.buffer.dtype == src.buffer.dtype and count > 0, "a move copies elements of one type")
        case If(condition) | While(condition) | Assume(condition) | Assert(condition):
            _require(condition.dtype == BOOL, "a condition must be a bool")
        case For(var, extent):
            _require(var.dtype.is_integer and extent.dtype.is_integer, "a loop counts in integers")
        case Parallel(variables, extents):
            _require(len(variables) == len(extents), "a parallel loop needs a variable for each extent")
            _require(all(each.dtype.is_integer for each in (*variables, *extents)), "a loop counts in integers")
        case Copy(src, dst):
            _require(len(src.shape) == len(dst.shape), "a copy's tiles have as many axes as each other")
        case Fill(dst, value):
            _require(value.dtype == dst.buffer.dtype, f"{value.dtype} cannot be stored to {dst.buffer.dtype}")
        case Gemm():
            _check_gemm(stmt)
        case Reduce(_, src, dst, axis):
            _check_on_chip(src, dst)
            rest = src.dims[:axis] + src.dims[axis + 1 :]
            _require(0 <= axis < len(src.shape) and dst.dims == rest, "a reduction's result lacks just its axis")
        case Scan(_, src, dst, axis):
            _check_on_chip(src, dst)
            _require(0 <= axis < len(src.shape) and dst.dims == src.dims, "a scan's tiles have one shape")
        case ArgReduce(_, src, dst, axis) | RaggedReduce(_, src, dst, axis):
            _check_lines(axis, [src], [dst])
            _require(isinstance(stmt, RaggedReduce) or dst.buffer.dtype.is_integer, "an index must be an integer", dst)
        case RaggedScan(_, src, dst, axis):
            _check_lines(axis, [src, dst])
        case ReduceBy(srcs, dsts, axis, combiner, captured):
            _require(len(srcs) == len(dsts) > 0, "a reduction has a result for each of its tiles")
            _check_lines(axis, srcs, dsts)
            _check_combiner(combiner, dsts, captured)
        case ScanBy(tiles, axis, combiner, captured):
            _require(tiles, "a scan has tiles")
            _check_lines(axis, tiles)
            _check_combiner(combiner, tiles, captured)
        case Sort(tile, axis, _, indices):
            _check_sort(tile, tile, indices, axis)
        case TopK(src, values, indices, axis):
            _check_sort(src, values, indices, axis)
    if isinstance(stmt, Atomic) and stmt.result:
        _require(stmt.result.dtype == stmt.buffer.dtype, "an update's result has the buffer's type")
    match stmt:
        case CompareAndSwap(op, buffer, result=result, expected=expected):
            _require(op == "compare_and_swap" and result, "a compare-and-swap has that as its `op`, and a result")
            _require(expected.dtype == buffer.dtype, f"{expected.dtype} cannot be compared with {buffer.dtype}")
        case Reduce(op) | Scan(op) | RaggedReduce(op) | RaggedScan(op) | Atomic(op) | Copy(combine=str(op)):
            _require(op in COMBINERS or (op == "exchange" and isinstance(stmt, Atomic)), f"cannot combine by {op}")


@attrs.frozen
class _Place:
    """What surrounds a statement."""

    threads: range
    in_loop: bool = False
    in_parallel: bool = False


class _LaunchChecker:
    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.level, self.launch = kernel.level, launch
        self.host = {*(param for param in kernel.params if isinstance(param, Var)), *kernel.sizes}
        self.host.update([launch.resident] if launch.resident else [])
        self.tensors = {*kernel.params, *kernel.scratch, *(s.buffer for s in visit.find(launch.body, MakeTensor))}
        self.bound = set(self.host)
        self.checked: set[Expr] = set()

    def check(self) -> None:
        launch = self.launch
        _require(len(launch.grid) == len(launch.blocks), "a launch needs a block index for each extent")
        _require(launch.threads > 0, "a launch needs at least one thread")
        _require(launch.when.dtype == BOOL, "a launch's `when` must be a bool")
        _require(
            all(each.dtype.is_integer for each in (*launch.grid, *launch.blocks, launch.thread)),
            "a grid counts in integers",
        )
        self.exprs((*launch.grid, launch.when), self.host)
        _require(all(expr.pure for expr in (*launch.grid, launch.when)), "a host expression cannot load")
        for buffer in visit.buffers(launch.body):
            self.buffer(buffer)
        for buffer, layout in launch.layouts.items():
            _require(not buffer.base, "layouts belong to root buffers", buffer)
            _check_layout(layout, launch.threads)
        for buffer, offset in launch.placement.items():
            _require(buffer.scope is Scope.SHARED and not buffer.base, "only shared roots are placed", buffer)
            _require(offset >= 0, f"the offset {offset} is negative", buffer)
            _require(offset % buffer.dtype.bytes == 0, f"the offset {offset} is misaligned", buffer)
            if (swizzle := launch.swizzles.get(buffer)) and offset % swizzle.alignment:
                _require(False, f"its swizzle needs an alignment of {swizzle.alignment} bytes, unlike {offset}", buffer)
        for buffer, swizzle in launch.swizzles.items():
            _require(swizzle.width in (32, 64, 128), "a swizzle is 32, 64 or 128 bytes wide", buffer)
        self.body(launch.body, self.host | self.bind([*launch.blocks, launch.thread]), _Place(range(launch.threads)))

    def buffer(self, buffer: Buffer) -> None:
        _require(not buffer.root.base, "a base is never itself a view", buffer)
        _require(buffer.strides is None or len(buffer.strides) == len(buffer.shape), "each axis has a stride", buffer)
        _require(buffer.scope is buffer.root.scope, "a view has the scope of its base", buffer)
        if buffer.scope is Scope.GLOBAL:
            _require(buffer.root in self.tensors, "a tensor must be a parameter, scratch or made", buffer)
            return
        sizes = map(static, (*buffer.shape, *(buffer.strides or ())))
        _require(all(size is not None and size >= 0 for size in sizes), "an on-chip shape is constant", buffer)
        if self.level is Level.MACHINE:
            _require(buffer.scope is not Scope.FRAGMENT, "the Machine level has no fragments", buffer)
        if buffer.scope is Scope.SHARED and self.launch.placement:
            _require(buffer.root in self.launch.placement, "a shared buffer has no place", buffer)

    def bind(self, variables: Iterable[Var]) -> set[Var]:
        fresh = set()
        for var in variables:
            _require(var not in self.bound, "a variable is bound twice", var)
            self.bound.add(var)
            fresh.add(var)
        return fresh

    def exprs(self, roots: Iterable[Expr], visible: Set[Var]) -> None:
        for root in roots:
            if not root.free <= visible:
                names = ", ".join(sorted(var.name for var in root.free - visible))
                raise VerifyError(f"{names} is used where it is not bound")
            for expr in visit.subexpressions([root], lambda expr: expr not in self.checked):
                _check_expr(expr)
                self.checked.add(expr)

    def body(self, body: Body, outer: Set[Var], place: _Place) -> None:
        visible = set(outer)
        for stmt in body:
            try:
                inner = self.statement(stmt, visible, place)
                bound = self.bind(visit.bound(stmt))
            except VerifyError as error:
                raise VerifyError(error.rule, stmt) from None
            nested = visit.bodies(stmt)
            for part in nested:
                self.body(part, visible | bound, inner)
            if not nested and not hasattr(stmt, "body"):
                visible |= bound

    def statement(self, stmt: Stmt, visible: Set[Var], place: _Place) -> _Place:
        """Check a statement apart from its bodies, and return the place of those."""
        _require(self.level in stmt.levels, f"{type(stmt).__name__} is not legal at the {self.level.name} level")
        _require(not (stmt.collective and place.in_parallel), "a parallel loop holds no collective statement")
        for value in attrs.astuple(stmt, recurse=False):
            if isinstance(value, Region):
                _check_region(value)
            elif isinstance(value, Layout):
                _check_layout(value, self.launch.threads)
        self.exprs(visit.operands(stmt), visible)
        _check_operands(stmt)
        match stmt:
            case For() | While():
                return attrs.evolve(place, in_loop=True)
            case Parallel():
                return attrs.evolve(place, in_loop=False, in_parallel=True)
            case Threads(first, count):
                inside = count > 0 and first in place.threads and first + count - 1 in place.threads
                _require(inside, "a role must lie within the threads around it")
                return attrs.evolve(place, threads=range(first, first + count))
            case Jump(kind):
                _require(kind == "return" or place.in_loop, f"`{kind}` needs a serial loop around it")
        return place


def verify(kernel: Kernel) -> None:
    """Raise `VerifyError` at the first broken rule."""
    for node in (kernel, *kernel.launches):
        _check_types(node)
    for launch in kernel.launches:
        all(map(_is_well_typed, launch.body))
    _require(len(set(kernel.params)) == len(kernel.params), "parameters must be distinct")
    for tensor in (*kernel.params, *kernel.scratch):
        _require(isinstance(tensor, Var) or tensor.scope is Scope.GLOBAL, "a parameter must be global", tensor)
    for index in kernel.outputs:
        is_tensor = 0 <= index < len(kernel.params) and isinstance(kernel.params[index], Buffer)
        _require(is_tensor, f"output {index} is not a tensor parameter")
    for launch in kernel.launches:
        try:
            _LaunchChecker(kernel, launch).check()
        except VerifyError as error:
            raise VerifyError(error.rule, error.culprit or launch) from None
