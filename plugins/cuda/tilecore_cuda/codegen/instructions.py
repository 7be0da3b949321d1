"""The instructions of `isa` as inline PTX. One with operands is wrapped in a function named after its form."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tilecore.errors import InternalError, UnsupportedError
from tilecore.ir import WARP, Address, Arrive, Commit, DType, Expr, Stmt, Wait, build, static
from tilecore.ir.dtypes import FLOAT32, INT32
from tilecore_cuda import isa
from tilecore_cuda.chip import chip
from tilecore_cuda.codegen.scalars import CTYPES, convert, ptx_type
from tilecore_cuda.codegen.writer import Writer
from tilecore_cuda.options import WATCHDOG
from tilecore_passes.printing import Code, call, conditional, infix, prefix

#: Of a TMA box, whose far side must still fit in 32 bits.
FARTHEST_COORDINATE = 2**31 - 512

_FENCES = {
    "wgmma": "wgmma.fence.sync.aligned",
    "proxy": "fence.proxy.async.shared::cta",
    "proxy_global": "fence.proxy.async.global",
    "barrier_init": "fence.mbarrier_init.release.cluster",
}
_COMMITS = {"load": "cp.async.commit_group", "store": "cp.async.bulk.commit_group"}
_COMMITS["mma"] = "wgmma.commit_group.sync.aligned"
_WAITS = {"load": "cp.async.wait_group", "store": "cp.async.bulk.wait_group.read"}
_WAITS["mma"] = "wgmma.wait_group.sync.aligned"
_SWIZZLE_MODES = {0: 0, 128: 1, 64: 2, 32: 3}
_LETTERS = {"u32": "r", "int": "r", "float": "f", "u16": "h"}


class Operand(NamedTuple):
    """An argument of an instruction's function: one value, or some `registers` at a pointer."""

    ctype: str
    value: Code
    registers: int = 0
    access: str = ""  # "=" if the instruction writes it, "+" if it also reads it


def _emit(out: Writer, name: str, ptx: str, *, memory: bool = True, **operands: Operand) -> None:
    """Call a function that holds `ptx`, in which `$x` stands for operand `x`. Written operands come first."""
    written: list[str] = []
    read: list[str] = []
    params, numbers = [], itertools.count()
    for key, (ctype, _, count, access) in operands.items():
        places = [f"{key}[{i}]" for i in range(count)] or [key]
        slots = ", ".join(f"%{next(numbers)}" for _ in places)
        ptx = ptx.replace(f"${key}", f"{{{slots}}}" if count else slots)
        (written if access else read).extend(f'"{access}{_LETTERS.get(ctype, "l")}"({place})' for place in places)
        params.append(f"{ctype}{'*' if count else ''} {key}")
    clauses = [f": {', '.join(written)}".rstrip(), f": {', '.join(read)}", *([': "memory"'] if memory else [])]
    strings = [f'"{piece}"' for piece in textwrap.wrap(ptx, 110, drop_whitespace=False, break_long_words=False)]
    body = "\n    ".join(strings + textwrap.wrap(" ".join(clauses), 112))
    out.library.define(f"DEVICE void {name}({', '.join(params)}) {{\n  asm volatile({body});\n}}")
    out.line(f"{call(name, *(operand.value for operand in operands.values()))};")


def _plain(out: Writer, ptx: str) -> None:
    out.line(f'asm volatile("{ptx};" ::: "memory");')


def _shared(out: Writer, address: Address) -> Operand:
    return Operand("u32", out.shared_address(address))


def _word(out: Writer, value: Expr) -> Operand:
    return Operand("u32", out.index(value))


def _registers(out: Writer, address: Address, count: int, access: str = "", floats: bool = False) -> Operand:
    ctype = "float" if floats and address.buffer.dtype == FLOAT32 else "u32"
    return Operand(ctype, out.pointer(address, ctype), count, access)


def is_idle(out: Writer, stmt: Stmt) -> bool:
    """Whether a statement only serves hardware that the target lacks."""
    for_hopper = isinstance(stmt, isa.Fence) and stmt.kind in ("proxy", "proxy_global", "barrier_init")
    return out.arithmetic.arch < 90 and (for_hopper or isinstance(stmt, isa.DependentLaunch | isa.SetMaxRegisters))


def write_instruction(out: Writer, stmt: Stmt) -> None:
    if is_idle(out, stmt):
        return
    match stmt:
        case isa.CpAsync():
            _cp_async(out, stmt)
        case isa.PrefetchLine(place):
            _emit(
                out,
                "prefetch_line",
                "prefetch.global.L2 [$p];",
                memory=False,
                p=Operand("const void*", out.pointer(place, "void")),
            )
        case isa.MatrixMove():
            _matrix_move(out, stmt)
        case isa.PackPair(dst, low, high):
            dtype = dst.buffer.dtype
            halves = [convert(out.expr(x), x.dtype, FLOAT32) for x in (low, high)]
            halves = [call("copy_of", half) for half in halves] if out.early_reads.may_split(stmt) else halves
            pair = call(f"pack_{CTYPES[dtype]}", *halves)
            out.line(f"{prefix('*', out.pointer(dst, f'u{2 * dtype.bits}'))} = {pair};")
        case isa.AtomicAddVector():
            _atomic_add_vector(out, stmt)
        case isa.Mma():
            _mma(out, stmt)
        case isa.Wgmma():
            _wgmma(out, stmt)
        case isa.PinRegisters(buffer):
            function, ctype = ("pin_floats", "float") if buffer.dtype == FLOAT32 else ("pin_words", "u32")
            start = out.pointer(Address(buffer, ()), ctype)
            out.line(f"{function}<{buffer.nbytes // 4}>({start});")
        case isa.TmaLoad() | isa.TmaStore():
            _tma(out, stmt)
        case isa.StoreToPeer():
            _store_to_peer(out, stmt)
        case isa.BarrierOp():
            _barrier(out, stmt)
        case _:
            _control(out, stmt)


def _control(out: Writer, stmt: Stmt) -> None:
    match stmt:
        case Commit(queue):
            _plain(out, _COMMITS[queue])
        case Wait(queue, pending):
            _plain(out, f"{_WAITS[queue]} {pending}")
        case isa.WaitUntilStored(pending):
            _plain(out, f"cp.async.bulk.wait_group {pending}")
        case isa.Fence("device"):
            out.line("__threadfence();")
        case isa.Fence(kind):
            _plain(out, _FENCES[kind])
        case isa.NamedArrive(barrier, count) | Arrive(barrier, count):
            write_named_barrier(out, "arrive", barrier, count)
        case isa.ClusterBarrier(half):
            _plain(out, f"barrier.cluster.{half}")
        case isa.GridSync():
            out.line("grid_sync();")
        case isa.DependentLaunch(action):
            _plain(out, f"griddepcontrol.{'wait' if action == 'wait' else 'launch_dependents'}")
        case isa.SetMaxRegisters(count, increase):
            _plain(out, f"setmaxnreg.{'inc' if increase else 'dec'}.sync.aligned.u32 {count}")
        case _:
            raise UnsupportedError(f"the CUDA generator cannot print a {type(stmt).__name__} statement", stmt.loc)


def write_named_barrier(out: Writer, action: str, barrier: Expr, count: int) -> None:
    whole_warps = build.const(-(-count // WARP) * WARP)  # the hardware counts a partial warp as a whole one
    _emit(out, f"bar_{action}", f"bar.{action} $id, $count;", id=_word(out, barrier), count=_word(out, whole_warps))


def _cp_async(out: Writer, stmt: isa.CpAsync) -> None:
    size = stmt.nbytes
    ptx = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B [$dst], [$src], {size}"
    dst, src = _shared(out, stmt.dst), Operand("const void*", out.pointer(stmt.src))
    if static(stmt.guard) == 1:
        _emit(out, f"cp_async_{size}", f"{ptx};", dst=dst, src=src)
        return
    guard = out.expr(stmt.guard)
    if not all(index.pure for index in stmt.src.indices):  # the guard protects the loads in the index too
        src = Operand("const void*", conditional(guard, src.value, out.start(stmt.src.buffer)))
    count = Operand("u32", conditional(guard, Code(str(size)), Code("0")))
    _emit(out, f"cp_async_{size}_or_zeros", f"{ptx}, $count;", dst=dst, src=src, count=count)


def _matrix_move(out: Writer, stmt: isa.MatrixMove) -> None:
    opcode, form = "stmatrix" if stmt.store else "ldmatrix", f"x{stmt.count}{'.trans' if stmt.transposed else ''}"
    ptx = f"{opcode}.sync.aligned.m8n8.{form}.shared.b16 {'[$row], $words' if stmt.store else '$words, [$row]'};"
    words = _registers(out, stmt.registers, stmt.count, "" if stmt.store else "=")
    _emit(out, f"{opcode}_{form.replace('.', '_')}", ptx, words=words, row=_shared(out, stmt.row))


def _atomic_add_vector(out: Writer, stmt: isa.AtomicAddVector) -> None:
    dtype = stmt.dst.buffer.dtype
    words = stmt.count * dtype.bits // 32
    kind = "f32" if dtype == FLOAT32 else f"{ptx_type(dtype)}x2"
    opcode = f"red.global.add{'' if dtype == FLOAT32 else '.noftz'}"
    if out.arithmetic.arch < 90 and (words > 1 or kind == "bf16x2"):
        raise InternalError(f"no instruction before sm_90 adds {stmt.count} {dtype} values at once")
    dst, src = Operand("void*", out.pointer(stmt.dst)), _registers(out, stmt.src, words, floats=True)
    if words == 1:
        src = Operand(src.ctype, prefix("*", src.value))
    vector = f".v{words}" if words > 1 else ""
    _emit(out, f"atomic_add_{words}_{kind}", f"{opcode}{vector}.{kind} [$dst], $src;", dst=dst, src=src)


def _mma_types(dtypes: Iterable[DType]) -> list[str]:
    """The accumulator's type, then the operands'."""
    acc, *operands = dtypes
    return [ptx_type(acc), *("tf32" if dtype == FLOAT32 else ptx_type(dtype) for dtype in operands)]


def _mma(out: Writer, stmt: isa.Mma) -> None:
    types = _mma_types(x.buffer.dtype for x in (stmt.acc, stmt.a, stmt.b))
    bits, form = stmt.a.buffer.dtype.bits, f"row.col.{'.'.join(types)}.{types[0]}"
    acc = _registers(out, stmt.acc, stmt.acc.buffer.dtype.bytes, "+", floats=True)
    a, b = _mma_operand(out, stmt.a, 4), _mma_operand(out, stmt.b, 2)
    if out.arithmetic.arch >= 80:
        ptx = f"mma.sync.aligned.m16n8k{256 // bits}.{form} $d, $a, $b, $d;"
    else:
        ptx = " ".join(_turing_mma(form, bits, acc.registers))
    _emit(out, f"mma_{'_'.join(types)}", ptx, memory=False, d=acc, a=a, b=b)


def _mma_operand(out: Writer, address: Address, count: int) -> Operand:
    """Where ptxas widens fp8 to float16 itself, it gives a wrong upper half to a register that it finds to be constant.

    Padding makes such registers. What `ldmatrix` loads is never one.
    """
    operand, buffer = _registers(out, address, count), address.buffer
    is_widened = buffer.dtype.is_float and buffer.dtype.bits == 8 and chip(out.ctx).emulates_fp8_mma
    if is_widened and buffer.root in out.written_without_ldmatrix:
        return operand._replace(value=call(f"Opaque<{count}>", operand.value))
    return operand


def _turing_mma(form: str, bits: int, sums: int) -> Iterator[str]:
    """The same product by sm_75's instructions, which take half of K and, for bytes, half of the rows.

    A's registers hold the upper and the lower eight rows of K's first half, and then those of its second. `%0` is the
    accumulator's first register, and A's and B's follow it.
    """
    for half in range(2):
        upper, lower, b = sums + 2 * half, sums + 2 * half + 1, f"{{%{sums + 4 + half}}}"
        if bits == 16:
            yield f"mma.sync.aligned.m16n8k8.{form} $d, {{%{upper}, %{lower}}}, {b}, $d;"
        else:
            for a, d in (upper, "{%0, %1}"), (lower, "{%2, %3}"):
                yield f"mma.sync.aligned.m8n8k16.{form} {d}, {{%{a}}}, {b}, {d};"


def _descriptor(out: Writer, operand: isa.MatrixDescriptor) -> tuple[Operand, str]:
    """A descriptor's low word, which varies, and the text of its high word."""
    start = out.at_first_lane(operand.start)
    assert isinstance(start, Address)
    low = call("descriptor", out.shared_address(start), operand.leading)
    if static(operand.advance) != 0:
        low = infix(low, "+", out.index(build.op("shr", build.cast(out.at_first_lane(operand.advance), INT32), 4)))
    return Operand("u32", low), f"{operand.stride >> 4 | _SWIZZLE_MODES[operand.swizzle] << 30:#x}"


def _wgmma(out: Writer, stmt: isa.Wgmma) -> None:
    in_shared = [x for x in (stmt.a, stmt.b) if isinstance(x, isa.MatrixDescriptor)]
    first = stmt.a if isinstance(stmt.a, Address) else stmt.a.start
    dtype, acc_type = first.buffer.dtype, stmt.acc.buffer.dtype
    types = _mma_types((acc_type, dtype, stmt.b.start.buffer.dtype))
    operands = {"d": _registers(out, stmt.acc, stmt.n * acc_type.bytes // 8, "+", floats=True)}
    setup, form = ".reg .pred p; setp.ne.b32 p, $keep, 0;", [f"n{stmt.n}", *types]
    for key, operand in (("a", stmt.a), ("b", stmt.b)):
        if isinstance(operand, Address):
            operands[key] = _registers(out, operand, 4)
            form.append("registers")
            continue
        operands[key], high = _descriptor(out, operand)
        setup += f" .reg .b64 {key}; mov.b64 {key}, {{${key}, {high}}};"
        form.append(f"{'t' if operand.transposed else 'n'}{operand.swizzle}s{operand.stride}")
    # Floats take a scale for each operand, and 16-bit ones a flag for each that may be transposed.
    scales = ["1", "1"] if dtype.is_float else []
    flags = ["p", *scales, *(str(int(x.transposed)) for x in in_shared if dtype.bits == 16)]
    opcode = f"wgmma.mma_async.sync.aligned.m64n{stmt.n}k{256 // dtype.bits}.{'.'.join(types)}"
    ptx = f"{{ {setup} {opcode} $d, {'a' if len(in_shared) == 2 else '$a'}, b, {', '.join(flags)}; }}"
    _emit(out, f"wgmma_{'_'.join(form)}", ptx, memory=False, **operands, keep=_word(out, stmt.accumulate))


def _coordinates(out: Writer, coordinates: Sequence[Expr]) -> dict[str, Operand]:
    """An int64 coordinate is clamped, so that one far outside the tensor cannot wrap into it."""
    limit = FARTHEST_COORDINATE
    narrow = [
        x if x.dtype == INT32 else build.cast(build.maximum(build.minimum(x, limit), -limit), INT32)
        for x in coordinates
    ]
    return {f"x{axis}": Operand("int", out.index(x)) for axis, x in enumerate(narrow)}


def _tma(out: Writer, stmt: isa.TmaLoad | isa.TmaStore) -> None:
    rank = f"{len(stmt.coordinates)}d"
    box = {"map": Operand("const TensorMap*", prefix("&", Code(map_name(out, stmt.map))))}
    box |= _coordinates(out, stmt.coordinates)
    tile = f"[$map, {{{', '.join(f'${key}' for key in box if key != 'map')}}}]"
    if isinstance(stmt, isa.TmaStore):
        action = (stmt.combine or "store").removeprefix("bit_")
        opcode = f"cp.reduce.async.bulk.tensor.{rank}.global.shared::cta.{action}"
        opcode = opcode if stmt.combine else f"cp.async.bulk.tensor.{rank}.global.shared::cta"
        _emit(
            out,
            f"tma_{action}_{rank}",
            f"{opcode}.bulk_group {tile}, [$src];",
            memory=True,
            **box,
            src=_shared(out, stmt.src),
        )
        return
    space = "cluster" if stmt.multicast or chip(out.ctx).copies_across_clusters else "cta"
    opcode = f"cp.async.bulk.tensor.{rank}.shared::{space}.global.mbarrier::complete_tx::bytes"
    operands = {"dst": _shared(out, stmt.dst), **box, "barrier": _shared(out, stmt.barrier)}
    if stmt.multicast:
        ptx = f"{opcode}.multicast::cluster [$dst], {tile}, [$barrier], $ranks;"
        _emit(
            out, f"tma_multicast_{rank}", ptx, memory=True, **operands, ranks=Operand("u16", Code(str(stmt.multicast)))
        )
    else:
        _emit(out, f"tma_load_{rank}", f"{opcode} [$dst], {tile}, [$barrier];", memory=True, **operands)


def _store_to_peer(out: Writer, stmt: isa.StoreToPeer) -> None:
    words = stmt.nbytes // 4
    src = _registers(out, stmt.src, words)
    operands = {"src": src if words > 1 else Operand("u32", prefix("*", src.value))}
    operands |= {"dst": _shared(out, stmt.dst), "peer": _word(out, stmt.peer)}
    setup = ".reg .b32 there; mapa.shared::cluster.u32 there, $dst, $peer;"
    shape = f".v{words}.b32" if words > 1 else ".b32"
    name, ptx = "store", f"st.shared::cluster{shape} [there], $src;"
    if stmt.barrier:
        operands["barrier"] = _shared(out, stmt.barrier)
        setup += " .reg .b32 counter; mapa.shared::cluster.u32 counter, $barrier, $peer;"
        name, ptx = "send", f"st.async.shared::cluster.mbarrier::complete_tx::bytes{shape} [there], $src, [counter];"
    _emit(out, f"{name}_{stmt.nbytes}_to_peer", f"{{ {setup} {ptx} }}", memory=True, **operands)


def map_name(out: Writer, tensor_map: isa.TensorMap) -> str:
    return out.names.of(tensor_map, f"{tensor_map.tensor.root.name}_map")


def _barrier(out: Writer, stmt: isa.BarrierOp) -> None:
    at = _shared(out, stmt.barrier)
    match stmt:
        case isa.BarrierInit(_, count):
            _emit(out, "mbarrier_init", "mbarrier.init.shared.b64 [$at], $count;", at=at, count=_word(out, count))
        case isa.BarrierArrive(_, expect, peer):
            operands = {"at": at} | ({} if expect is None else {"bytes": _word(out, expect)})
            name, tail = ("arrive", "") if expect is None else ("arrive.expect_tx", ", $bytes")
            ptx = f"mbarrier.{name}.shared.b64 _, [$at]{tail};"
            if peer is not None:
                remote = ".reg .b32 there; mapa.shared::cluster.u32 there, $at, $peer;"
                ptx = f"{{ {remote} mbarrier.{name}.shared::cluster.b64 _, [there]{tail}; }}"
                name, operands["peer"] = f"{name}.at_peer", _word(out, peer)
            _emit(out, f"mbarrier_{name.replace('.', '_')}", ptx, memory=True, **operands)
        case isa.BarrierExpect(_, nbytes):
            ptx = "mbarrier.expect_tx.relaxed.cta.shared.b64 [$at], $bytes;"
            _emit(out, "mbarrier_expect_tx", ptx, at=at, bytes=_word(out, nbytes))
        case isa.BarrierArriveAfterLoads():
            _emit(out, "mbarrier_arrive_after_loads", "cp.async.mbarrier.arrive.noinc.shared.b64 [$at];", at=at)
        case isa.BarrierWait(_, parity):
            function = "mbarrier_wait_or_trap" if out.ctx[WATCHDOG] else "mbarrier_wait"
            out.line(f"{call(function, at.value, out.index(parity))};")
