"""The statements that never wait, as closures over a strand."""

from __future__ import annotations

import numpy as np

from tilecore import ir
from tilecore.errors import CheckError, UnsupportedError
from tilecore.ir import Address, Body, Buffer, Expr, Scope, Stmt, Var, build
from tilecore.ir.dtypes import INT64
from tilecore_cuda import isa
from tilecore_cuda.sim import atomics, barriers, copies, products, warps
from tilecore_cuda.sim.batches import Batch, width
from tilecore_cuda.sim.expressions import Expressions, Place, to_chunks
from tilecore_cuda.sim.memory import UNWRITTEN, Chunks
from tilecore_cuda.sim.state import Action, Evaluate, Strand, name_threads

_INSTRUCTIONS = atomics.ACTIONS | barriers.ACTIONS | copies.ACTIONS | products.ACTIONS | warps.ACTIONS
#: Fewer iterations than this are quicker one by one.
_NARROWEST_BATCH = 4


def sequence(code: Expressions, body: Body) -> Action:
    """Statements in order. What they bind stays in scope."""
    outer, actions = code.loc, []
    for stmt in body:
        code.loc = stmt.loc or outer
        if action := _statement(code, stmt):
            actions.append(action)
    code.loc = outer

    def run(strand: Strand) -> None:
        for action in actions:
            strand.doubt = strand.taint
            action(strand)

    return run


def role_condition(role: ir.Threads, thread: Var) -> Expr:
    return build.all_of([build.le(role.first, thread), build.lt(thread, role.first + role.count)])


def _nested(code: Expressions, body: Body) -> Action:
    depth = len(code.scope)
    action = sequence(code, body)
    del code.scope[depth:]
    return action


def _statement(code: Expressions, stmt: Stmt) -> Action | None:
    match stmt:
        case ir.Let(var, value):
            evaluate, assign = code.value(value), code.bind(var, not code.is_certain(value))
            return lambda strand: assign(strand, evaluate(strand))
        case ir.Alloc(buffer, init):
            return _forget(buffer) if init is None else _store(code, buffer, (), init)
        case ir.MakeTensor():
            return _make_tensor(code, stmt)
        case ir.Store(buffer, indices, value):
            return _store(code, buffer, indices, value)
        case ir.Move():
            return _move(code, stmt)
        case ir.If(condition, then, otherwise):
            return _branch(code, condition, then, otherwise)
        case ir.Threads(body=body):
            return _branch(code, role_condition(stmt, code.launch.thread), body, ())
        case ir.For():
            return _loop(code, stmt)
        case ir.Assume(condition):
            return _require(code, condition, "an assumption does not hold")
        case ir.Assert(condition, message):
            return _require(code, condition, f"assertion failed: {message}")
        case ir.Print():
            return _print(code, stmt)
        case isa.PackPair(dst, low, high):
            dtype = dst.buffer.dtype
            return _pack(code.place(dst), [code.value(build.cast(half, dtype)) for half in (low, high)])
        case isa.PinRegisters() | isa.DependentLaunch():  # launches run one after another
            return None
    if type(stmt) not in _INSTRUCTIONS:
        raise UnsupportedError(f"the target 'cuda-sim' cannot run a {type(stmt).__name__} statement", code.loc)
    return _INSTRUCTIONS[type(stmt)](code, stmt)


def _forget(buffer: Buffer) -> Action | None:
    def forget(strand: Strand) -> None:
        rows = strand.lanes if strand.turns is None else np.bincount(strand.threads).nonzero()[0]
        strand.block.memory[buffer.root].doubt[rows] = UNWRITTEN

    return forget if buffer.scope is Scope.LOCAL else None


def _make_tensor(code: Expressions, stmt: ir.MakeTensor) -> Action:
    root = stmt.buffer.root
    steps = zip(root.shape, build.strides_of(root), strict=True)
    last = build.total(build.mul(build.cast(build.sub(extent, 1), INT64), step) for extent, step in steps)
    nbytes = build.maximum(build.ceildiv(build.mul(build.add(last, 1), root.dtype.bits), 8), 0)
    variables = code.made[root] = Var("address", INT64), Var("nbytes", INT64)
    values = build.bitcast(stmt.address, INT64), build.cast(nbytes, INT64)
    return sequence(code, tuple(map(ir.Let, variables, values)))


def _store(code: Expressions, buffer: Buffer, indices: tuple[Expr, ...], value: Expr) -> Action:
    (storage, index, site), evaluate, dtype = code.place(Address(buffer, indices)), code.value(value), buffer.dtype

    def to_memory(strand: Strand) -> None:
        at = index(strand)
        storage(strand).store(strand, at, 1, to_chunks(strand, evaluate(strand), dtype), site)

    def to_registers(strand: Strand) -> None:
        registers, at, result = storage(strand), index(strand), evaluate(strand)
        if strand.doubt is not None or not registers.set(strand, at, result, site):
            registers.store(strand, at, 1, to_chunks(strand, result, dtype), site)

    return to_registers if buffer.scope is Scope.LOCAL and dtype.bits >= 8 else to_memory


def _pack(place: Place, halves: list[Evaluate]) -> Action:
    dtype = place.site.buffer.dtype

    def pack(strand: Strand) -> None:
        values = []
        for evaluate in halves:
            strand.doubt = strand.taint
            values.append(to_chunks(strand, evaluate(strand), dtype))
        data, doubt = np.hstack([half.data for half in values]), None
        if any(half.doubt is not None for half in values):
            doubt = np.hstack([0 * half.data if half.doubt is None else half.doubt for half in values])
        if dtype.bits == 4:
            data, doubt = data[:, :1] | data[:, 1:] << 4, None if doubt is None else doubt.max(1, keepdims=True)
        place.store(strand, 2, Chunks(data, doubt))

    return pack


def _move(code: Expressions, stmt: ir.Move) -> Action:
    bits = stmt.dst.buffer.dtype.bits
    if stmt.count * bits > 128:
        step = 128 // bits
        places = [[_past(end, at) for end in (stmt.dst, stmt.src)] for at in range(0, stmt.count, step)]
        return sequence(code, tuple(ir.Move(dst, src, step, stmt.guard) for dst, src in places))
    dst, src, guard, count = code.place(stmt.dst), code.place(stmt.src), code.value(stmt.guard), stmt.count

    def move(strand: Strand) -> None:
        holds = guard(strand)
        if holds is True or np.all(holds):
            values = src.load(strand, count)
        else:
            values = Chunks(np.zeros((len(strand.threads), max(count * bits // 8, 1)), np.uint8))
            if np.any(holds):
                values = values.overlaid(holds, src.load(strand.part(holds), count))
        dst.store(strand, count, values.doubting(strand.doubt))

    return move


def _past(address: Address, elements: int) -> Address:
    return Address(address.buffer, (build.add(address.indices[0], elements),))


def _branch(code: Expressions, condition: Expr, then: Body, otherwise: Body) -> Action:
    test, first, second = code.value(condition), _nested(code, then), _nested(code, otherwise)

    def branch(strand: Strand) -> None:
        holds, total = test(strand), len(strand.threads)
        count = np.count_nonzero(holds) if type(holds) is np.ndarray else holds * total
        if count in (0, total) and strand.doubt is strand.taint:
            (first if count else second)(strand)
            return
        holds = strand.each(holds)
        if count:
            first(strand.part(holds))
        if otherwise and count < total:
            second(strand.part(~holds))

    return branch


def _loop(code: Expressions, stmt: ir.For) -> Action:
    var, extent = stmt.var, code.value(stmt.extent)
    with code.counting(stmt):
        body = _nested(code, stmt.body)
    is_batch = isinstance(stmt, Batch)
    is_wide = is_batch and width(stmt) >= _NARROWEST_BATCH
    held = None if var.dtype in ("int32", "int64") else np.dtype(var.dtype).type

    def loop(strand: Strand) -> None:
        trips, done = extent(strand), 0
        if is_wide or (is_batch and strand.turns is not None):
            body(strand.repeated(var, trips))
            return
        uniform = type(trips) is int and strand.doubt is strand.taint
        for stop in (trips,) if uniform else np.unique(trips).tolist():
            part = strand if uniform else strand.part(strand.each(trips) >= stop)
            for count in range(done, stop):
                part.values[var] = held(count) if held else count
                body(part)
            done = max(done, stop)

    return loop


def _require(code: Expressions, condition: Expr, message: str) -> Action:
    test, loc = code.value(condition), code.loc

    def require(strand: Strand) -> None:
        if not np.all(holds := test(strand)):
            failing = name_threads(strand.threads[~strand.each(holds)])
            raise CheckError(f"{message} (in {failing} of {strand.block.name})", loc)

    return require


def _print(code: Expressions, stmt: ir.Print) -> Action:
    parts = [part if isinstance(part, str) else (code.value(part), part.dtype.is_float) for part in stmt.parts]

    def show(strand: Strand) -> None:
        columns = []
        for part in parts:
            if isinstance(part, str):
                columns.append([part] * len(strand.threads))
            else:
                columns.append([f"{float(x):f}" if part[1] else str(int(x)) for x in strand.each(part[0](strand))])
        for line in zip(*columns, strict=True):
            print("".join(line))

    return show
