"""Prints lowered kernels as PTO C++, for the chip and the simulation alike."""

from __future__ import annotations

from tilecore import ir
from tilecore.backend import Source
from tilecore.context import PassContext
from tilecore.errors import InternalError
from tilecore.ir import Body, Buffer, Expr, Kernel, Launch, Scope, Stmt, Var, build, static, visit
from tilecore.ir.dtypes import BFLOAT16
from tilecore_ascend import isa
from tilecore_ascend.chip import Core, Space
from tilecore_ascend.codegen.expressions import Expressions, element_type, new_names, stored, value_type
from tilecore_ascend.isa import Tile, Window
from tilecore_ascend.plan import Plan
from tilecore_passes.printing import Code, Line, Printer, call, quote

_GUARDS = {
    Core.CUBE: ("TC_CUBE", "tc::on_cube()"),
    Core.VECTOR: ("TC_VECTOR", "tc::on_vector() && get_subblockid() == 0"),
    Core.SECOND_VECTOR: ("TC_VECTOR", "tc::on_vector() && get_subblockid() == 1"),
}


def generate(kernel: Kernel, ctx: PassContext) -> Source:
    code = [stmt for launch in kernel.launches for stmt in launch.body]
    buffers = visit.buffers(code)
    used = {buffer.root for buffer in buffers}
    candidates = (*kernel.params, *kernel.sizes, *kernel.scratch)
    params = tuple(param for param in candidates if isinstance(param, Var) or param in used)
    functions: dict[str, list[str]] = {}
    entries = [f"tc_{new_names().fresh(kernel.name)}{number}" for number in range(len(kernel.launches))]
    kernels = [
        _LaunchPrinter(launch, functions).kernel(entry, params)
        for entry, launch in zip(entries, kernel.launches, strict=True)
    ]

    head = ['#include "tilecore_pto.h"']
    values = visit.subexpressions(expr for stmt in visit.walk(code) for expr in visit.operands(stmt))
    if BFLOAT16 in {buffer.dtype for buffer in buffers} | {value.dtype for value in values}:
        head.append("TC_USES_BFLOAT16")
    if functions:
        head += ["", "#if TC_VECTOR", *(line for lines in functions.values() for line in lines), "#endif"]
    lines = [Line(line) for line in head]
    lines += [line for each in kernels for line in (Line(""), *each)]
    lines += [Line(line) for line in _host_function(entries, params)]
    return Source("".join(f"{text}\n" for text, _ in lines), Plan(params, tuple(loc for _, loc in lines)))


def _host_function(entries: list[str], params: tuple[Buffer | Var, ...]) -> list[str]:
    arguments = "".join(
        f",\n            (uint8_t *)words[{number}]"
        if isinstance(param, Buffer)
        else f",\n            tc::argument<{value_type(param.dtype)}>(words[{number}])"
        for number, param in enumerate(params)
    )
    return [
        "",
        'extern "C" int32_t tc_launch(void *stream, uint32_t cores, const uint64_t *words) {',
        "  uint64_t flags = 0;",
        "  if (int32_t status = tc::find_flags(&flags)) return status;",
        *(line for e in entries for line in f"  TC_LAUNCH({e}, cores, stream, flags, cores{arguments});".split("\n")),
        "  return 0;",
        "}",
    ]


class _LaunchPrinter(Printer):
    language = "pto"

    def __init__(self, launch: Launch, functions: dict[str, list[str]]) -> None:
        super().__init__(new_names())
        self.launch, self.loc = launch, launch.loc
        self.values = Expressions(self.names, isa.written_tensors(launch.body), functions)
        self.operands: dict[Tile | Window, str] = {}

    def type_name(self, dtype: ir.DType) -> str:
        return value_type(dtype)

    def expr(self, expr: Expr) -> Code:
        return self.values(expr)

    def kernel(self, entry: str, params: tuple[Buffer | Var, ...]) -> list[Line]:
        declared = "".join(
            f", __gm__ uint8_t *{name}bytes" if isinstance(param, Buffer) else f", {value_type(param.dtype)} {name}"
            for param, name in zip(params, map(self.name, params), strict=True)
        )
        with self.block(f'extern "C" __global__ AICORE void {entry}(uint64_t flags, uint32_t cores{declared})'):
            for program in self.launch.body:
                if not isinstance(program, isa.OnCore):
                    raise InternalError("the Ascend generator needs the pass ascend-split-cores")
                self.program(program)
        return self.lines

    def program(self, program: isa.OnCore) -> None:
        macro, condition = _GUARDS[program.core]
        worker, workers = "get_block_idx()", "cores"
        if not any(isinstance(other, isa.OnCore) and other.core is Core.CUBE for other in self.launch.body):
            # A block has two vector cores, or one if the library is built for vector cores alone.
            condition, workers = "tc::on_vector()", "cores * get_subblockdim()"
            worker = "get_block_idx() * get_subblockdim() + get_subblockid()"
        assert self.launch.resident is not None
        self.lines.append(Line(f"#if {macro}", self.loc))
        with self.block(f"if ({condition})"):
            self.line("tc::begin(flags);")
            names = self.name(self.launch.blocks[0]), self.name(self.launch.resident)
            self.line(f"const int32_t {names[0]} = {worker}, {names[1]} = {workers};")
            self.declare_buffers(program.body)
            self.body(program.body)
            self.line("pipe_barrier(PIPE_ALL);")
        self.lines.append(Line("#endif", self.loc))

    def declare_buffers(self, body: Body) -> None:
        buffers = visit.buffers(body)
        by_element = {load.buffer for stmt in visit.walk(body) for load in visit.loads(visit.operands(stmt))}
        by_element.update(store.buffer for store in visit.find(body, ir.Store))
        for root in dict.fromkeys(buffer.root for buffer in buffers if buffer.scope is Scope.LOCAL):
            count = max(root.nbytes // root.dtype.bytes, 1)
            self.line(f"alignas(8) {element_type(root.dtype)} {self.name(root)}[{count}] = {{}};")
        for buffer in buffers:
            kind, name, root = element_type(buffer.dtype), self.name(buffer), buffer.root
            if buffer.scope is Scope.GLOBAL:
                first = f"(__gm__ {kind} *){self.name(root)}bytes"
                if isa.space_of(buffer) is Space.WORKSPACE:
                    first += f" + {self.expr(build.mul(self.launch.blocks[0], root.shape[1]))}"
                self.line(f"__gm__ {kind} *{name} = {first};")
            elif buffer.scope is Scope.LOCAL and buffer.base:
                self.line(f"{kind} *{name} = ({kind} *){self.name(root)};")
            elif buffer.scope is Scope.SHARED and buffer in by_element:
                self.line(f"__ubuf__ {kind} *{name} = tc::in_ub<{kind}>({self.launch.placement[root]});")

    def body(self, body: Body) -> None:
        outer = dict(self.operands)
        super().body(body)
        self.operands = outer

    def loop_head(self, loop: ir.For) -> str:
        name, end = self.name(loop.var), self.expr(loop.extent).text
        start = f"{value_type(loop.var.dtype)} {name} = 0"
        if loop.extent.operands or not loop.extent.pure:
            start, end = f"{start}, {name}end = {end}", f"{name}end"
        return f"for ({start}; {name} < {end}; ++{name})"

    def other(self, stmt: Stmt) -> None:
        self.line(f"{self.simple(stmt)};")

    def simple(self, stmt: Stmt) -> str:
        match stmt:
            case ir.Store(buffer, indices, value) if buffer.scope is Scope.LOCAL:
                return f"{self.values.element(buffer, indices)} = {self.operand(value)}"
            case ir.Store(buffer, indices, value) | ir.Atomic("add", buffer, indices, value):
                function = "write" if buffer.scope is Scope.SHARED else "add" if isinstance(stmt, ir.Atomic) else "send"
                return f"tc::{function}({self.values.address(buffer, indices)}, {self.operand(value)})"
            case isa.Instruction(name, _, dst, sources, scratch):
                return call(name, *(self.operand(each) for each in (dst, *sources, scratch) if each is not None)).text
            case ir.Assert(condition, message):
                text = quote(f"assertion failed: {message}")
                return f"TC_ASSERT({self.expr(condition)}, {text})"
            case isa.SetFlag(source, _, event) if stmt.crosses_cores:
                return f"tc::signal_core<PIPE_{source.label}>({event})"
            case isa.WaitFlag(_, _, event) if stmt.crosses_cores:
                return f"tc::wait_core({event})"
            case isa.Flag(source, target, event):
                verb = "set" if isinstance(stmt, isa.SetFlag) else "wait"
                return f"{verb}_flag(PIPE_{source.label}, PIPE_{target.label}, EVENT_ID{event})"
            case isa.Barrier(pipe):
                return f"pipe_barrier(PIPE_{pipe.label})"
        raise InternalError(f"the Ascend generator cannot print {type(stmt).__name__}")

    def operand(self, operand: isa.Operand) -> str:
        """PTO takes tiles and windows by reference, so each is declared where it is first used."""
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Expr):
            return stored(self.expr(operand), operand.dtype).text
        if operand not in self.operands:
            self.operands[operand] = self.names.fresh(
                operand.buffer.name + ("_tile" if isinstance(operand, Tile) else "_window")
            )
            self.line(f"auto {self.operands[operand]} = {self.construct(operand)};")
        return self.operands[operand]

    def construct(self, operand: Tile | Window) -> str:
        valid = ", ".join(self.expr(extent).text for extent in operand.valid)
        if isinstance(operand, Window):
            first = self.values.advanced(operand.buffer, operand.offset)
            return f"tc::window({first}, {valid}, {self.expr(operand.stride)})"
        rows, cols = operand.capacity
        kind = f"tc::{operand.form.value}<{element_type(operand.dtype)}, {rows}, {cols}>"
        address = build.add(operand.offset, self.launch.placement[operand.buffer.root])
        if static(address) is None:
            return f"tc::tile<{kind}>({self.expr(address)}, {valid})"
        return f"tc::tile<{kind}, {static(address)}>({valid})"
