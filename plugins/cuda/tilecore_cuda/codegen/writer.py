"""Expressions and addresses in CUDA C++. `statements` adds the statements."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Iterable

from tilecore import ir
from tilecore.context import PassContext
from tilecore.errors import InternalError
from tilecore.ir import Address, Buffer, Const, DType, Expr, Kernel, Launch, Load, Op, Scope, Var, build, static, visit
from tilecore.ir.dtypes import INT32, INT64
from tilecore.ir.linear import Linear
from tilecore.ir.simplify import Facts
from tilecore_cuda import isa
from tilecore_cuda.analysis.early_reads import EarlyReads
from tilecore_cuda.codegen.scalars import CTYPES, Arithmetic, convert, literal, wrap
from tilecore_passes.printing import ATOM, Code, Names, Printer, call, coerce, infix, prefix, quote

_LAZY = ("select", "and", "or")
_DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod")
#: The table leaves these unspecified on an operand that has overflowed.
_FORGIVING = (*_DIVISIONS, "lt", "le")
#: A repeated subexpression of more nodes than this gets a name.
_WORTH_NAMING = 8


def position(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    """How many elements past a buffer's start an element lies."""
    if len(indices) > 1:
        raise InternalError(f"`{buffer.name}` has {len(indices)} axes at the Machine level")
    if not indices:
        return build.ZERO
    return build.mul(indices[0], buffer.strides[0]) if buffer.strides else indices[0]


def stored_type(dtype: DType) -> str:
    """The type that a pointer to elements points at."""
    return "u8" if dtype.bits < 8 else CTYPES[dtype]


def is_variable(buffer: Buffer) -> bool:
    return buffer.scope is Scope.LOCAL and not buffer.shape and buffer.dtype.bits >= 8


class Writer(Printer):
    language = "cuda"

    def __init__(self, kernel: Kernel, launch: Launch, arithmetic: Arithmetic, ctx: PassContext) -> None:
        super().__init__(Names(), depth=1)
        self._kernel = kernel
        self.launch = launch
        self.arithmetic = arithmetic
        self.library = arithmetic.library
        self.ctx = ctx
        #: The number of the thread's warp, in a form that ptxas knows to be the same in all of its lanes.
        self.warp = Var("warp", INT32)
        #: The pure variables that depend on the thread's index, written in terms of it.
        self.by_thread: dict[Expr, Expr] = {}
        self.early_reads = EarlyReads.of(launch)
        self._named: dict[Expr, Code] = {}

    def take_lines(self) -> list[str]:
        """The lines so far. A `#line` marks each change of source line."""
        result, last = [], None
        for text, loc in self.lines:
            if loc and loc != last and text.strip() != "}":
                # With no folder, so that the cubin stays true when the program moves. NVRTC would not escape a quote.
                file = quote(os.path.basename(loc.file).replace('"', "'"))
                result.append(f"#line {loc.line}" + ("" if last and last.file == loc.file else f" {file}"))
                last = loc
            result.append(text)
        self.lines = []
        return result

    def type_name(self, dtype: DType) -> str:
        return CTYPES[dtype]

    def share(self, roots: Iterable[Expr]) -> None:
        """Begin a statement: name the subexpressions that it repeats, so that its text is as small as its graph.

        One that might not be evaluated, and that reads memory or divides, becomes a function instead of a value.
        """
        self._named = {}
        roots = list(roots)
        repeated = _repeated(roots)
        certain = _certain(roots) if repeated else set()
        for expr in repeated:
            if expr in certain or is_harmless(expr):
                self._named[expr] = self.temporary(expr.dtype, self.expr(expr))
            else:
                name = self.names.fresh("t")
                self.line(f"const auto {name} = [&]() -> {CTYPES[expr.dtype]} {{ return {self.expr(expr)}; }};")
                self._named[expr] = call(name)

    def would_share(self, expr: Expr) -> bool:
        return bool(_repeated([expr]))

    def expr(self, expr: Expr, wraps: bool = True) -> Code:
        """An expression. Unless `wraps`, its value is taken not to overflow."""
        if expr in self._named:
            return self._named[expr]
        match expr:
            case Var():
                return Code(self.name(expr))
            case Const():
                return literal(expr)
            case Op() if (negated := self._negated(expr)) is not None:
                return call("negate", self.expr(negated, wraps))
            case Op("max", (Const(0), x) | (x, Const(0))) if x.dtype == INT32 and self._is_clamped(x):
                return call("at_least_zero", self.expr(x, wraps))
            case Op(_, (x,), dtype) if self.early_reads.rounds(expr):
                return convert(call("copy_of", self.expr(x)), x.dtype, dtype)
            case Load(buffer, indices) if self.early_reads.reads_half(expr):
                half = call("half_of_copy", self.start(buffer), self.index(position(buffer, indices)))
                return coerce(CTYPES[buffer.dtype], half)
            case Op(name, args, dtype):
                wraps = wraps or self._may_overflow_midway(expr)
                inner = wraps and name not in _FORGIVING
                operands = [self.expr(arg, inner) for arg in args]
                return self.arithmetic.apply(name, operands, args[-1].dtype, dtype, wraps and self._may_overflow(expr))
            case Load(buffer, indices) if buffer.dtype.bits < 8:
                nibble = call("load_nibble", self.start(buffer), self.index(position(buffer, indices)))
                return wrap(nibble, buffer.dtype) if buffer.dtype.kind == "int" else nibble
            case Load(buffer, indices):
                return self.element(buffer, indices)
            case Address():
                return coerce("u64", self.pointer(expr))
        raise InternalError(f"the CUDA generator does not know {type(expr).__name__}")

    @functools.cached_property
    def _facts(self) -> Facts:
        return Facts.of(self._kernel, self.launch)

    @functools.cached_property
    def written_without_ldmatrix(self) -> set[Buffer]:
        stmts = (stmt for stmt in visit.walk(self.launch.body) if not isinstance(stmt, isa.MatrixMove))
        effects = (effect for stmt in stmts for effect in stmt.effects() if effect.mode is not ir.Mode.READ)
        return {effect.region.buffer.root for effect in effects if effect.region}

    @functools.cached_property
    def _unrolled(self) -> set[Var]:
        return {loop.var for loop in visit.find(self.launch.body, ir.For) if loop.kind is ir.LoopKind.UNROLLED}

    @functools.cached_property
    def _may_be_unrolled(self) -> set[Var]:
        """The counters of the innermost serial loops of constant length."""
        loops = (loop for loop in visit.find(self.launch.body, ir.For) if loop.kind is ir.LoopKind.SERIAL)
        return {loop.var for loop in loops if static(loop.extent) and not visit.find(loop.body, ir.For)}

    def _negated(self, op: Op) -> Expr | None:
        """The `x` of a run-time `-x`, which is printed as `~x + 1` in PTX.

        When ptxas (13.0 to 13.5) recomputes a loop's bound within the loop, it can put a `neg` before the
        instructions that make its operand. What unrolling makes constant is left alone, since it may index registers.
        """
        if op.dtype not in (INT32, INT64):
            return None
        match op.name, *op.args:
            case ("neg", Expr() as x) | ("sub", Const(0), Expr() as x):
                leaves = {part for part in visit.subexpressions([x]) if not isinstance(part, Op | Const)}
                return None if leaves <= self._unrolled else x
        return None

    def _is_clamped(self, expr: Expr) -> bool:
        """Whether a value is a minimum or a maximum. ptxas can fuse one wrongly with a clamp at zero."""
        value = self._definitions.get(expr, expr)
        return isinstance(value, Op) and value.name in ("min", "max")

    @functools.cached_property
    def _definitions(self) -> dict[Expr, Expr]:
        return {let.var: let.value for let in visit.find(self.launch.body, ir.Let)}

    def _may_overflow(self, op: Op) -> bool:
        if op.dtype not in (INT32, INT64) or op.name.removeprefix("ieee_") not in ("add", "sub", "mul", "neg"):
            return False
        return not set(op.dtype.limits).isdisjoint(self._facts.range(op))

    def _may_overflow_midway(self, op: Op) -> bool:
        """Whether a sum may be in range though a part of it is not, as `n + i - 4` is. Passes reorder terms."""
        if op.name not in ("add", "sub") or not any(isinstance(x, Op) and self._may_overflow(x) for x in op.args):
            return False
        form = Linear.of(op)
        ends = [end * factor for term, factor in form.terms.items() for end in self._facts.range(term)]
        return min(form.constant, 0, *ends) < 0 < max(form.constant, 0, *ends)

    def index(self, expr: Expr) -> Code:
        return self.expr(expr, wraps=False)

    def start(self, buffer: Buffer) -> Code:
        """A pointer to a buffer's first element."""
        root = buffer.root
        start = Code(self.name(root))
        if is_variable(root):
            start = prefix("&", start)
        ctype = stored_type(buffer.dtype)
        return start if ctype == stored_type(root.dtype) else coerce(f"{ctype}*", start)

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Code:
        """An element of a byte or more, to read or to assign."""
        if is_variable(buffer.root) and buffer.dtype == buffer.root.dtype:
            return Code(self.name(buffer.root))
        start, index = self.start(buffer), position(buffer, indices)
        if buffer.scope is Scope.SHARED and not index.free.isdisjoint(self._may_be_unrolled):
            # Within one sum, the toolchain may miss that the unrolled copies differ by constant offsets.
            steps, rest = Linear.of(index).split(lambda term, factor: term in self._may_be_unrolled and factor > 0)
            if steps.terms and rest.terms and self._facts.range(rest.expr())[0] >= 0:
                start, index = infix(start, "+", self.index(rest.expr())), steps.expr()
        return Code(f"{start.within(ATOM)}[{self.index(index)}]")

    def pointer(self, address: Address, ctype: str | None = None) -> Code:
        buffer = address.buffer
        offset = position(buffer, address.indices)
        if buffer.dtype.bits < 8:
            offset = build.op("shr", offset, 1)
        pointer = self.start(buffer)
        if static(offset) != 0:
            pointer = infix(pointer, "+", self.index(offset))
        return pointer if ctype in (None, stored_type(buffer.dtype)) else coerce(f"{ctype}*", pointer)

    def shared_address(self, address: Address) -> Code:
        """An address in the 32-bit shared window."""
        buffer = address.buffer
        offset = position(buffer, address.indices)
        offset = build.op("shr", offset, 1) if buffer.dtype.bits < 8 else build.mul(offset, buffer.dtype.bytes)
        offset = build.add(self.launch.placement[buffer.root], build.cast(offset, INT32))
        return Code("shared_base") if static(offset) == 0 else infix(Code("shared_base"), "+", self.index(offset))

    def at_first_lane(self, expr: Expr) -> Expr:
        """An expression that is the same across a warp, rewritten so that ptxas can tell."""
        if self.launch.threads % ir.WARP:
            return expr
        return visit.substitute(
            visit.substitute(expr, self.by_thread), {self.launch.thread: build.mul(self.warp, ir.WARP)}
        )


def _repeated(roots: list[Expr]) -> list[Expr]:
    large = visit.subexpressions(roots, lambda expr: expr.size > _WORTH_NAMING)
    uses = collections.Counter([*roots, *(operand for expr in large for operand in expr.operands)])
    return [expr for expr in large if uses[expr] > 1 and not isinstance(expr, Address)]


def _certain(roots: list[Expr]) -> set[Expr]:
    """The subexpressions that are evaluated whatever the conditions."""
    found, stack = set(), list(roots)
    while stack:
        if (expr := stack.pop()) not in found:
            found.add(expr)
            stack += expr.operands[:1] if isinstance(expr, Op) and expr.name in _LAZY else expr.operands
    return found


def is_harmless(expr: Expr) -> bool:
    """Whether an expression may be evaluated where the program would not have."""
    parts = visit.subexpressions([expr])
    return expr.pure and not any(isinstance(e, Op) and e.name in _DIVISIONS and not static(e.args[1]) for e in parts)
