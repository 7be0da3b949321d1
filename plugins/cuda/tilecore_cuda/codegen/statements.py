"""The core's per-thread statements and control flow, in C++."""

from __future__ import annotations

from collections.abc import Sequence

from tilecore import ir
from tilecore.errors import InternalError
from tilecore.ir import Body, Buffer, Expr, Load, LoopKind, Scope, Stmt, build, static, visit
from tilecore.ir.dtypes import BOOL, INT32, UINT32
from tilecore_cuda.codegen.atomics import write_atomic
from tilecore_cuda.codegen.externs import Externs, write_assert, write_print
from tilecore_cuda.codegen.instructions import write_instruction, write_named_barrier
from tilecore_cuda.codegen.scalars import CTYPES, convert, reinterpret, unsigned
from tilecore_cuda.codegen.syntax import Code, call, coerce, conditional, infix, prefix
from tilecore_cuda.codegen.writer import Writer, is_variable, position, stored_type

_VECTORS = {1: "u8", 2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}
_PRAGMAS = {LoopKind.UNROLLED: "#pragma unroll", LoopKind.ROLLED: "#pragma unroll 1"}
_SHUFFLES = {"index": "__shfl_sync", "xor": "__shfl_xor_sync", "up": "__shfl_up_sync", "down": "__shfl_down_sync"}
_VOTES = {"any": "__any_sync", "all": "__all_sync", "ballot": "__ballot_sync"}
#: A variable of more nodes than this is not written out in terms of the thread's index.
_LARGEST_INLINED = 64


def unscoped_locals(body: Body) -> list[Buffer]:
    """The local buffers that are named where no `Alloc` of theirs is in scope."""
    return list(_unscoped(body, frozenset(), {}))


def _unscoped(body: Body, in_scope: frozenset[Buffer], found: dict[Buffer, None]) -> dict[Buffer, None]:
    for stmt in body:
        if isinstance(stmt, ir.Alloc):
            in_scope |= {stmt.buffer.root}
        inner = visit.bodies(stmt)
        for buffer in visit.buffers(visit.map_bodies(stmt, lambda _: ()) if inner else stmt):
            if buffer.scope is Scope.LOCAL and buffer.root not in in_scope:
                found[buffer.root] = None
        for nested in inner:
            _unscoped(nested, in_scope, found)
    return found


def _certain_operands(stmt: Stmt) -> list[Expr]:
    """What a statement evaluates once, ahead of anything else, leaving out what a guard protects."""
    if isinstance(stmt, ir.While):
        return []
    guard = getattr(stmt, "guard", build.TRUE)
    operands = visit.operands(stmt)
    return operands if guard is build.TRUE else [expr for expr in operands if expr.pure or expr is guard]


class Statements:
    def __init__(self, out: Writer, externs: Externs) -> None:
        self.out = out
        self.externs = externs
        self.declared: set[Buffer] = set()

    def function_body(self, body: Body) -> None:
        for buffer in unscoped_locals(body):
            self._declare(buffer)
        self._body(body)

    def _body(self, body: Body) -> None:
        outer, loc, taken = set(self.declared), self.out.loc, 0
        for stmt in body:
            self.out.loc = stmt.loc or loc
            self.out.share(_certain_operands(stmt))
            if isinstance(stmt, ir.Threads):
                taken = self._threads(stmt, taken)
            else:
                self._statement(stmt)
                taken = 0
        self.declared, self.out.loc = outer, loc

    def _statement(self, stmt: Stmt) -> None:
        out = self.out
        match stmt:
            case ir.Let(var, value):
                self._let(var, value)
            case ir.Alloc(buffer, init):
                if buffer.scope is Scope.LOCAL and buffer.root not in self.declared:
                    self._declare(buffer.root)
                if init is not None:
                    self._store(buffer, (), init)
            case ir.MakeTensor(buffer, address):
                out.line(
                    f"{out.name(buffer.root)} = {coerce(stored_type(buffer.root.dtype) + '*', out.expr(address))};"
                )
            case ir.Store(buffer, indices, value):
                self._store(buffer, indices, value)
            case ir.Atomic(op, buffer, indices, value, result) if buffer.scope is Scope.LOCAL:
                old = result or ir.Var("old", buffer.dtype)
                out.declare(old, out.expr(Load(buffer, indices)))
                self._store(buffer, indices, value if op == "exchange" else build.op(op, old, value))
            case ir.Atomic():
                write_atomic(out, stmt)
            case ir.Move():
                self._move(stmt)
            case ir.If():
                self._if(stmt, "if")
            case ir.For():
                self._for(stmt)
            case ir.While():
                self._while(stmt)
            case ir.Jump(kind):
                out.line(f"{kind};")
            case ir.Sync() | ir.SyncWarp() | ir.Shuffle() | ir.Vote():
                self._between_threads(stmt)
            case ir.CallExtern():
                self.externs.write_call(out, stmt)
            case ir.Assume(condition):
                if condition.pure:
                    out.line(f"__builtin_assume({out.index(condition)});")
            case ir.Assert():
                write_assert(out, stmt)
            case ir.Print():
                write_print(out, stmt)
            case _:
                write_instruction(out, stmt)

    def _let(self, var: ir.Var, value: Expr) -> None:
        out = self.out
        out.declare(var, out.expr(value))
        if value.pure and value.dtype.is_integer:
            inlined = visit.substitute(value, {free: out.by_thread[free] for free in value.free & out.by_thread.keys()})
            if out.launch.thread in inlined.free and inlined.size <= _LARGEST_INLINED:
                out.by_thread[var] = inlined

    def _declare(self, buffer: Buffer) -> None:
        self.declared.add(buffer)
        declaration = f"{stored_type(buffer.dtype)} {self.out.name(buffer)}"
        if not is_variable(buffer):
            declaration = f"alignas(16) {declaration}[{max(1, buffer.nbytes // buffer.dtype.bytes)}]"
        self.out.line(f"{declaration};")

    def _store(self, buffer: Buffer, indices: tuple[Expr, ...], value: Expr) -> None:
        out = self.out
        if buffer.dtype.bits >= 8:
            out.line(f"{out.element(buffer, indices)} = {out.expr(value)};")
            return
        function = "store_nibble" if buffer.scope is Scope.LOCAL else "store_nibble_atomically"
        out.line(f"{call(function, out.start(buffer), out.index(position(buffer, indices)), out.expr(value))};")

    def _move(self, stmt: ir.Move) -> None:
        out, dtype = self.out, stmt.dst.buffer.dtype
        if stmt.count == 1:
            value = build.select(stmt.guard, Load(stmt.src.buffer, stmt.src.indices), _all_bits_zero(dtype))
            self._store(stmt.dst.buffer, stmt.dst.indices, value)
            return
        nbytes = stmt.count * dtype.bits // 8
        if nbytes not in _VECTORS and nbytes % 16:
            raise InternalError(f"no instruction moves {stmt.count} {dtype} elements at once")
        vector = _VECTORS[min(nbytes, 16)]
        for piece in range(max(1, nbytes // 16)):
            dst, src = (out.pointer(place, vector) for place in (stmt.dst, stmt.src))
            dst, src = (infix(pointer, "+", piece) if piece else pointer for pointer in (dst, src))
            src = prefix("*", src)
            if stmt.guard is not build.TRUE:
                src = conditional(out.expr(stmt.guard), src, Code(f"{vector}{{}}"))
            is_wide = stmt.dst.buffer.scope is Scope.GLOBAL and nbytes >= 8
            out.line(f"{call(f'store_{vector}', dst, src)};" if is_wide else f"{prefix('*', dst)} = {src};")

    def _if(self, stmt: ir.If, keyword: str) -> None:
        with self.out.block(f"{keyword} ({self.out.expr(stmt.condition)})"):
            self._body(stmt.then)
        match stmt.otherwise:
            case (ir.If() as other,) if not self.out.would_share(other.condition):
                self.out.share(())
                self._if(other, "else if")
            case (_, *_):
                with self.out.block("else"):
                    self._body(stmt.otherwise)

    def _for(self, stmt: ir.For) -> None:
        out, var = self.out, stmt.var
        extent = out.index(stmt.extent)
        if not stmt.extent.pure:
            extent = out.temporary(stmt.extent.dtype, extent, "extent")
        if stmt.kind in _PRAGMAS:
            out.line(_PRAGMAS[stmt.kind])
        counter = out.name(var)
        with out.block(f"for ({CTYPES[var.dtype]} {counter} = 0; {infix(Code(counter), '<', extent)}; ++{counter})"):
            self._body(stmt.body)

    def _while(self, stmt: ir.While) -> None:
        out = self.out
        simple = not out.would_share(stmt.condition)
        with out.block(f"while ({out.expr(stmt.condition) if simple else 'true'})"):
            if not simple:
                out.share([stmt.condition])
                out.line(f"if ({prefix('!', out.expr(stmt.condition))}) break;")
            self._body(stmt.body)

    def _threads(self, stmt: ir.Threads, taken: int) -> int:
        """Print a role. `taken` has a bit for each thread of the chain of roles just before it; so has the result."""
        out, total = self.out, self.out.launch.threads
        mine = (1 << stmt.count) - 1 << stmt.first
        taken = 0 if taken & mine else taken
        end = stmt.first + stmt.count
        index, unit = (out.launch.thread, 1) if (stmt.first | end | total) % 32 else (out.warp, 32)
        bounds = [build.le(stmt.first // unit, index)] if stmt.first else []
        bounds += [build.lt(index, end // unit)] if end < total else []
        condition = build.eq(index, stmt.first // unit) if stmt.count == unit else build.all_of(bounds)
        head = f"{'else ' if taken else ''}if ({out.expr(condition)})"
        if taken | mine == (1 << total) - 1:
            head = "else" if taken else ""
        with out.block(head):
            self._body(stmt.body)
        return taken | mine

    def _between_threads(self, stmt: ir.Sync | ir.SyncWarp | ir.Shuffle | ir.Vote) -> None:
        out = self.out
        if isinstance(stmt, ir.Sync):
            if stmt.barrier is None or (static(stmt.barrier) == 0 and stmt.count is None):
                out.line("__syncthreads();")
            else:
                write_named_barrier(out, "sync", stmt.barrier, stmt.count or out.launch.threads)
            return
        mask = Code("~0u") if stmt.mask is None else out.expr(stmt.mask)
        if isinstance(stmt, ir.SyncWarp):
            out.line(f"__syncwarp({mask});")
        elif isinstance(stmt, ir.Shuffle):
            lane = [out.index(build.cast(stmt.lane, INT32)), *([Code(str(stmt.width))] if stmt.width != 32 else [])]
            out.declare(stmt.result, self._shuffle(_SHUFFLES[stmt.kind], mask, stmt.value, lane))
        elif stmt.kind == "match":
            dtype = stmt.value.dtype
            bits = reinterpret(out.expr(stmt.value), dtype, unsigned(dtype))
            out.declare(stmt.result, call("__match_any_sync", mask, coerce("u32", bits) if dtype.bits < 32 else bits))
        else:
            out.declare(
                stmt.result, call(_VOTES[stmt.kind], mask, convert(out.expr(stmt.value), stmt.value.dtype, BOOL))
            )

    def _shuffle(self, function: str, mask: Code, value: Expr, lane: Sequence[Code]) -> Code:
        if value.dtype.bits >= 32:
            return call(function, mask, self.out.expr(value), *lane)
        return coerce(CTYPES[value.dtype], call(function, mask, coerce(CTYPES[UINT32], self.out.expr(value)), *lane))


def _all_bits_zero(dtype: ir.DType) -> Expr:
    return build.const(2.0**-127 if dtype == "float8_e8m0fnu" else 0, dtype)
