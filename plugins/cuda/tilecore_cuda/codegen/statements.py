"""The core's per-thread statements and control flow, in C++."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilecore import ir
from tilecore.analysis import Footprint
from tilecore.context import PassContext
from tilecore.errors import InternalError
from tilecore.ir import Body, Buffer, Expr, Kernel, Launch, Load, LoopKind, Scope, Stmt, build, static, visit
from tilecore.ir.dtypes import BOOL, INT32, UINT32
from tilecore_cuda import isa
from tilecore_cuda.analysis.early_loads import early_loads
from tilecore_cuda.codegen.atomics import write_atomic
from tilecore_cuda.codegen.externs import Externs, write_assert, write_print
from tilecore_cuda.codegen.instructions import write_instruction, write_named_barrier
from tilecore_cuda.codegen.scalars import CTYPES, Arithmetic, convert, reinterpret, unsigned
from tilecore_cuda.codegen.writer import Writer, is_harmless, is_variable, position, stored_type
from tilecore_passes.printing import Code, call, coerce, conditional, infix, prefix

_VECTORS = {1: "u8", 2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}
_PRAGMAS = {LoopKind.UNROLLED: "#pragma unroll", LoopKind.ROLLED: "#pragma unroll 1"}
_SHUFFLES = {"index": "__shfl_sync", "xor": "__shfl_xor_sync", "up": "__shfl_up_sync", "down": "__shfl_down_sync"}
_VOTES = {"any": "__any_sync", "all": "__all_sync", "ballot": "__ballot_sync"}
#: A variable of more nodes than this is not written out in terms of the thread's index.
_LARGEST_INLINED = 64
#: Twice the registers that a thread can have, and how many copies of a body are still unrolled over such an array.
_SPILLING_BYTES, _MOST_SPILLING_COPIES = 2048, 64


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


def _updated_first(body: Body) -> set[Buffer]:
    """The local buffers whose first use is like `total[i] += x`.

    That reads an undefined value. Published kernels do it, and pass where the register happens to hold zero.
    """
    seen: set[Buffer | None] = set()
    found = set()
    for stmt in visit.walk(body):
        if isinstance(stmt, ir.Alloc) and stmt.init is None:
            continue
        uses = Footprint.own(stmt)
        if isinstance(stmt, ir.Store) and stmt.buffer.root not in seen and stmt.buffer.root in uses.read:
            found.add(stmt.buffer.root)
        seen |= uses.touched
    return found


def _certain_operands(stmt: Stmt) -> list[Expr]:
    """What a statement evaluates once, ahead of anything else, leaving out what a guard protects."""
    if isinstance(stmt, ir.While):
        return []
    guard = getattr(stmt, "guard", build.TRUE)
    operands = visit.operands(stmt)
    return operands if guard is build.TRUE else [expr for expr in operands if expr.pure or expr is guard]


def _only_spills(loop: ir.For) -> bool:
    """Whether a long unrolled loop works on an array far too large for registers. ptxas can take minutes over one."""

    def copies(stmt: Stmt) -> int:
        own = static(stmt.extent) if isinstance(stmt, ir.For) and stmt.kind is LoopKind.UNROLLED else 1
        return (own or 1) * max(map(copies, itertools.chain(*visit.bodies(stmt))), default=1)

    arrays = (root for root in Footprint.of(loop).touched if root and root.scope is Scope.LOCAL)
    is_large = loop.kind is LoopKind.UNROLLED and any(array.nbytes >= _SPILLING_BYTES for array in arrays)
    return is_large and copies(loop) > _MOST_SPILLING_COPIES


def _gathers_alone(role: ir.Threads) -> bool:
    """Whether a role is one thread with a loop of TMA loads whose coordinates it reads from memory. It elects itself.

    TMA takes its operands from the warp's uniform registers. Unless ptxas knows that one lane is running alone, it puts
    each such instruction in a loop over the lanes, and moves no load past that. It does not learn so from
    `thread == 256`, but it does from `elect.sync`, which always chooses the lane of a mask that has only one.
    Other producers gain little by it, and some lose. So does an election in every iteration, or ahead of a store.
    """
    loops = [stmt for stmt in visit.walk(role) if isinstance(stmt, ir.For | ir.While)] if role.count == 1 else []
    read: set[ir.Var] = set()
    for let in visit.find(loops, ir.Let):
        if not let.value.pure or let.value.free & read:
            read.add(let.var)
    return any(not at.pure or at.free & read for load in visit.find(loops, isa.TmaLoad) for at in load.coordinates)


class Statements(Writer):
    def __init__(self, kernel: Kernel, launch: Launch, arithmetic: Arithmetic, externs: Externs, ctx: PassContext):
        super().__init__(kernel, launch, arithmetic, ctx)
        self.externs = externs
        self.declared: set[Buffer] = set()
        #: The tensors that nothing writes while the launch runs.
        self.constant: set[Buffer] = set()
        #: Whether to load their vectors by an instruction that the toolchain does not analyse.
        self.has_many_loads = False
        self.has_spare_registers = not visit.find(launch.body, isa.SetMaxRegisters)
        #: A branch while a `wgmma` runs could make ptxas serialise them.
        self._may_end_blocks = not visit.find(launch.body, isa.Wgmma)
        self._updated_first = _updated_first(launch.body)
        #: A bit for each thread that the chain of roles just printed has taken.
        self._taken = 0

    def function_body(self) -> None:
        for buffer in unscoped_locals(self.launch.body):
            self._declare(buffer)
        self.body(self.launch.body)

    def body(self, body: Body) -> None:
        outer, self._taken = set(self.declared), 0
        ends = sorted(position + 1 for position in early_loads(body)) if self._may_end_blocks else []
        for start, end in itertools.pairwise([0, *ends, len(body)]):
            super().body(body[start:end])
            if end in ends:
                self.line("end_basic_block();")
        self.declared = outer

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, ir.Atomic) and stmt.buffer.scope is Scope.LOCAL:
            self.body(stmt.as_load_and_store())
            return
        self.share(_certain_operands(stmt))
        if isinstance(stmt, ir.While) and self.would_share(stmt.condition):
            with self.block("while (true)"):
                self.share([stmt.condition])
                self.line(f"if ({prefix('!', self.expr(stmt.condition))}) break;")
                self.body(stmt.body)
        else:
            super().statement(stmt)
        if isinstance(stmt, ir.Let):
            self._remember(stmt.var, stmt.value)
        if not isinstance(stmt, ir.Threads):
            self._taken = 0

    def other(self, stmt: Stmt) -> None:
        match stmt:
            case ir.Alloc(buffer, init):
                if buffer.scope is Scope.LOCAL and buffer.root not in self.declared:
                    self._declare(buffer.root)
                if init is not None:
                    self._store(buffer, (), init)
            case ir.MakeTensor(buffer, address):
                pointer = coerce(stored_type(buffer.root.dtype) + "*", self.expr(address))
                self.line(f"{self.name(buffer.root)} = {pointer};")
            case ir.Store(buffer, indices, value):
                self._store(buffer, indices, value)
            case ir.Atomic():
                write_atomic(self, stmt)
            case ir.Move():
                self._move(stmt)
            case ir.Threads():
                self._threads(stmt)
            case ir.Sync() | ir.SyncWarp() | ir.Shuffle() | ir.Vote():
                self._between_threads(stmt)
            case ir.CallExtern():
                self.externs.write_call(self, stmt)
            case isa.NameTensorMap() | isa.NameElement() | isa.NameRegisters():
                self.externs.name_handle(self, stmt)
            case ir.Assume(condition):
                if condition.pure:
                    self.line(f"__builtin_assume({self.index(condition)});")
            case ir.Assert():
                write_assert(self, stmt)
            case ir.Print():
                write_print(self, stmt)
            case _:
                write_instruction(self, stmt)

    def _remember(self, var: ir.Var, value: Expr) -> None:
        """Note how a name depends on the thread's index, for `at_first_lane`."""
        if value.pure and value.dtype.is_integer:
            inlined = visit.substitute(
                value, {free: self.by_thread[free] for free in value.free & self.by_thread.keys()}
            )
            if self.launch.thread in inlined.free and inlined.size <= _LARGEST_INLINED:
                self.by_thread[var] = inlined

    def _declare(self, buffer: Buffer) -> None:
        self.declared.add(buffer)
        declaration = f"{stored_type(buffer.dtype)} {self.name(buffer)}"
        if not is_variable(buffer):
            declaration = f"alignas(16) {declaration}[{max(1, buffer.nbytes // buffer.dtype.bytes)}]"
        self.line(f"{declaration}{'{}' if buffer in self._updated_first else ''};")

    def _store(self, buffer: Buffer, indices: tuple[Expr, ...], value: Expr) -> None:
        if buffer.dtype.bits >= 8:
            self.line(f"{self.element(buffer, indices)} = {self.expr(value)};")
            return
        function = "store_nibble" if buffer.scope is Scope.LOCAL else "store_nibble_atomically"
        self.line(f"{call(function, self.start(buffer), self.index(position(buffer, indices)), self.expr(value))};")

    def _move(self, stmt: ir.Move) -> None:
        dtype = stmt.dst.buffer.dtype
        is_constant = stmt.src.buffer.root in self.constant
        can_move_up = is_constant and self.has_spare_registers and all(map(is_harmless, stmt.src.indices))
        is_predicated = can_move_up and stmt.guard is not build.TRUE
        if stmt.count == 1 and not (is_predicated and dtype.bits >= 8):
            value = build.select(stmt.guard, Load(stmt.src.buffer, stmt.src.indices), _all_bits_zero(dtype))
            self._store(stmt.dst.buffer, stmt.dst.indices, value)
            return
        nbytes = stmt.count * dtype.bits // 8
        if nbytes not in _VECTORS and nbytes % 16:
            raise InternalError(f"no instruction moves {stmt.count} {dtype} elements at once")
        vector = _VECTORS[min(nbytes, 16)]
        for piece in range(max(1, nbytes // 16)):
            dst, src = (self.pointer(place, vector) for place in (stmt.dst, stmt.src))
            dst, src = (infix(pointer, "+", piece) if piece else pointer for pointer in (dst, src))
            if is_predicated:  # around a plain load the toolchain puts a branch, which later loads cannot pass
                src = call(f"load_{vector}_if", self.expr(stmt.guard), src)
            else:
                src = call("__ldg", src) if is_constant and self.has_many_loads else prefix("*", src)
                if stmt.guard is not build.TRUE:
                    src = conditional(self.expr(stmt.guard), src, Code(f"{vector}{{}}"))
            is_wide = stmt.dst.buffer.scope is Scope.GLOBAL and nbytes >= 8
            self.line(f"{call(f'store_{vector}', dst, src)};" if is_wide else f"{prefix('*', dst)} = {src};")

    def otherwise(self, body: Body) -> None:
        match body:
            case (ir.If(condition, then, otherwise),) if not self.would_share(condition):
                self.share(())
                self.nested(f"else if ({self.expr(condition)})", then)
                self.otherwise(otherwise)
            case _:
                super().otherwise(body)

    def loop_head(self, loop: ir.For) -> str:
        extent = self.index(loop.extent)
        if not loop.extent.pure:
            extent = self.temporary(loop.extent.dtype, extent, "extent")
        kind = LoopKind.ROLLED if _only_spills(loop) and not self.early_reads.accumulators else loop.kind
        if kind in _PRAGMAS:
            self.line(_PRAGMAS[kind])
        counter = self.name(loop.var)
        return f"for ({CTYPES[loop.var.dtype]} {counter} = 0; {infix(Code(counter), '<', extent)}; ++{counter})"

    def _threads(self, stmt: ir.Threads) -> None:
        """Print a role, as an `else` of the roles just before it if it shares no thread with them."""
        total = self.launch.threads
        mine = (1 << stmt.count) - 1 << stmt.first
        taken = 0 if self._taken & mine else self._taken
        end = stmt.first + stmt.count
        index, unit = (self.launch.thread, 1) if (stmt.first | end | total) % ir.WARP else (self.warp, ir.WARP)
        bounds = [build.le(stmt.first // unit, index)] if stmt.first else []
        bounds += [build.lt(index, end // unit)] if end < total else []
        condition = build.eq(index, stmt.first // unit) if stmt.count == unit else build.all_of(bounds)
        test = self.expr(condition)
        if _gathers_alone(stmt):
            test = infix(test, "&&", call("elect", Code(f"{1 << stmt.first % ir.WARP}u")))
        head = f"{'else ' if taken else ''}if ({test})"
        if taken | mine == (1 << total) - 1:
            head = "else" if taken else ""
        self.nested(head, stmt.body)
        self._taken = taken | mine

    def _between_threads(self, stmt: ir.Sync | ir.SyncWarp | ir.Shuffle | ir.Vote) -> None:
        if isinstance(stmt, ir.Sync):
            if stmt.barrier is None or (static(stmt.barrier) == 0 and stmt.count is None):
                self.line("__syncthreads();")
            else:
                write_named_barrier(self, "sync", stmt.barrier, stmt.count or self.launch.threads)
            return
        mask = Code("~0u") if stmt.mask is None else self.expr(stmt.mask)
        if isinstance(stmt, ir.SyncWarp):
            self.line(f"__syncwarp({mask});")
        elif isinstance(stmt, ir.Shuffle):
            lane = [
                self.index(build.cast(stmt.lane, INT32)),
                *([Code(str(stmt.width))] if stmt.width != ir.WARP else []),
            ]
            self.declare(stmt.result, self._shuffle(_SHUFFLES[stmt.kind], mask, stmt.value, lane))
        elif stmt.kind == "match":
            dtype = stmt.value.dtype
            bits = reinterpret(self.expr(stmt.value), dtype, unsigned(dtype))
            self.declare(stmt.result, call("__match_any_sync", mask, coerce("u32", bits) if dtype.bits < 32 else bits))
        else:
            self.declare(
                stmt.result, call(_VOTES[stmt.kind], mask, convert(self.expr(stmt.value), stmt.value.dtype, BOOL))
            )

    def _shuffle(self, function: str, mask: Code, value: Expr, lane: Sequence[Code]) -> Code:
        if value.dtype.bits >= 32:
            return call(function, mask, self.expr(value), *lane)
        return coerce(CTYPES[value.dtype], call(function, mask, coerce(CTYPES[UINT32], self.expr(value)), *lane))


def _all_bits_zero(dtype: ir.DType) -> Expr:
    return build.const(2.0**-127 if dtype == "float8_e8m0fnu" else 0, dtype)
