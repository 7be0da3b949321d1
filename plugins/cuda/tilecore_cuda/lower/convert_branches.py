"""If-conversion: short branches in loops that load from tensors become straight code.

The toolchain moves no load past a branch, so each iteration would wait for its own load before the next could begin.

    if 0 <= h:                        move(X[h], loaded, guard=0 <= h)
        total = total + X[h]    ->    total = select(0 <= h, total + loaded, total)
"""

from __future__ import annotations

import functools

import attrs

from tilecore.analysis import Aliases, Footprint
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Address,
    Alloc,
    Body,
    Buffer,
    Const,
    Expr,
    For,
    If,
    Kernel,
    Launch,
    Let,
    Load,
    Move,
    Op,
    Scope,
    Stmt,
    Store,
    Var,
    While,
    build,
    visit,
)
from tilecore_cuda.analysis.registers import blocks_for_each_multiprocessor
from tilecore_cuda.options import NO_IF_CONVERSION

#: Every thread runs both sides of a converted branch, so they may hold only so many statements and expression nodes.
_MOST_STATEMENTS, _MOST_NODES = 16, 256
#: With more threads than this on a multiprocessor, other warps fill the waits, and the extra work is a loss.
_MOST_THREADS = 1024
#: The operations that take an instruction or two, and divisions, which do if the divisor is a constant.
_DIVISIONS = frozenset({"floordiv", "floormod", "truncdiv", "truncmod"})
_CHEAP = frozenset(
    {"add", "sub", "mul", "fma", "neg", "abs", "min", "max", "nan_min", "nan_max", "isnan", "cast", "bitcast"}
    | {"bit_and", "bit_or", "bit_xor", "bit_not", "shl", "shr", "eq", "ne", "lt", "le", "and", "or", "not", "select"}
)


@attrs.frozen
class ConvertBranches:
    """In a small grid's loops, turn branches that only update a thread's variables into selects and guarded loads."""

    name = "convert-branches"
    phase = Phase.FINISH
    after = ("flatten-buffers",)
    before = ("lower-division",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        def converted(launch: Launch) -> Body:
            if blocks_for_each_multiprocessor(launch, ctx) * launch.threads > _MOST_THREADS:
                return launch.body
            return _Converter(Aliases(kernel, launch)).body(launch.body, is_in_loop=False)

        return kernel if ctx[NO_IF_CONVERSION] else visit.map_launch_bodies(kernel, converted)


def _is_register(buffer: Buffer, indices: tuple[Expr, ...]) -> bool:
    """Whether an element may be read and written back on a path where the program leaves it alone."""
    if buffer.scope is not Scope.LOCAL or buffer.dtype.bits < 8:
        return False
    return all(isinstance(i, Const) and 0 <= i.value < n for i, n in zip(indices, buffer.dims, strict=True))


def _only_sets_registers(stmt: Stmt) -> bool:
    return isinstance(stmt, If | Let) or (isinstance(stmt, Store) and _is_register(stmt.buffer, stmt.indices))


@attrs.frozen
class _Converter:
    aliases: Aliases

    def body(self, body: Body, is_in_loop: bool) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if is_in_loop and isinstance(stmt, If) and self._can_speculate(stmt):
                code: list[Stmt] = []
                _predicate((stmt,), build.TRUE, code)
                result += visit.as_body(code, stmt)
            else:
                loads = is_in_loop or (isinstance(stmt, For | While) and self._waits_for_loads(stmt))
                result.append(visit.map_bodies(stmt, functools.partial(self.body, is_in_loop=loads)))
        return tuple(result)

    def _waits_for_loads(self, loop: Stmt) -> bool:
        """Whether nothing but branches keeps a loop's loads from being in flight together."""
        uses = Footprint.of(loop)
        loads = any(root and self.aliases.is_read_only(root) for root in uses.read)
        return loads and not (uses.orders_memory or uses.observable or uses.leaves_control)

    def _can_speculate(self, branch: If) -> bool:
        stmts = list(visit.walk(branch))
        if len(stmts) > _MOST_STATEMENTS or not all(map(_only_sets_registers, stmts)):
            return False
        operands = [operand for stmt in stmts for operand in visit.operands(stmt)]
        is_small = sum(operand.size for operand in operands) <= _MOST_NODES
        return is_small and all(map(self._is_harmless, visit.subexpressions(operands)))

    def _is_harmless(self, expr: Expr) -> bool:
        match expr:
            case Load(buffer, indices) if buffer.scope is Scope.GLOBAL:
                return buffer.dtype.bits >= 8 and self.aliases.is_read_only(buffer.root)
            case Load(buffer, indices):
                return _is_register(buffer, indices)
            case Op(name, (_, Const(divisor))) if name in _DIVISIONS:
                return divisor > 0
            case Op(name):
                return name in _CHEAP
        return isinstance(expr, Var | Const)


def _predicate(body: Body, guard: Expr, code: list[Stmt]) -> None:
    """Append straight code that does what `body` does where `guard` holds, and changes nothing elsewhere."""
    for stmt in body:
        own: list[Stmt] = []
        match stmt:
            case Let(var, value):
                own.append(Let(var, _speculated(value, guard, own)))
            case Store(buffer, indices, value):
                new = _speculated(value, guard, own)
                own.append(Store(buffer, indices, build.select(guard, _named(new, own), Load(buffer, indices))))
            case If(condition, then, otherwise):
                holds = _named(_speculated(condition, guard, own), own)
                _predicate(then, _both(guard, holds, own), own)
                _predicate(otherwise, _both(guard, build.negate(holds), own) if otherwise else build.FALSE, own)
        code += visit.as_body(own, stmt)


def _speculated(expr: Expr, guard: Expr, code: list[Stmt]) -> Expr:
    """An expression with the same value where `guard` holds. Its loads from tensors are appended to `code`."""
    if not any(load.buffer.scope is Scope.GLOBAL for load in visit.loads([expr])):
        return expr
    if isinstance(expr, Op) and expr.name in ("select", "and", "or"):
        first, *sides = expr.args
        holds = _named(_speculated(first, guard, code), code)
        needs = (build.negate(holds),) if expr.name == "or" else (holds, build.negate(holds))
        values = [_speculated(x, _both(guard, need, code), code) for x, need in zip(sides, needs, strict=False)]
        return visit.with_operands(expr, (holds, *values))
    operands = tuple(_speculated(operand, guard, code) for operand in expr.operands)
    if not isinstance(expr, Load):
        return visit.with_operands(expr, operands)
    place = Address(expr.buffer, tuple(index if index.pure else _named(index, code) for index in operands))
    loaded = Buffer("loaded", (), expr.dtype, Scope.LOCAL)
    code += [Alloc(loaded), Move(Address(loaded, ()), place, 1, guard)]
    return Load(loaded, ())


def _both(a: Expr, b: Expr, code: list[Stmt]) -> Expr:
    return b if a is build.TRUE else _named(build.op("bit_and", a, b), code)


def _named(value: Expr, code: list[Stmt]) -> Expr:
    """A variable that holds the value as it is now."""
    if isinstance(value, Var | Const):
        return value
    code.append(Let(var := Var("holds" if value.dtype.kind == "bool" else "value", value.dtype), value))
    return var
