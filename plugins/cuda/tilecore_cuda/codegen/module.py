"""A kernel as one translation unit: a function for each launch, and the plan by which to launch it."""

from __future__ import annotations

import re

from tilecore import ir
from tilecore.backend import Source
from tilecore.context import FAST_MATH, PassContext
from tilecore.errors import InternalError
from tilecore.ir import Buffer, Kernel, Launch, Level, Mode, Scope, Stmt, Var, visit
from tilecore_cuda import isa
from tilecore_cuda.analysis.registers import is_small_grid
from tilecore_cuda.codegen.externs import Externs
from tilecore_cuda.codegen.instructions import is_idle, map_name
from tilecore_cuda.codegen.known import is_printable
from tilecore_cuda.codegen.library import Library
from tilecore_cuda.codegen.scalars import CTYPES, Arithmetic
from tilecore_cuda.codegen.statements import Statements
from tilecore_cuda.codegen.writer import Writer, stored_type
from tilecore_cuda.plan import LaunchPlan
from tilecore_cuda.support import require_support
from tilecore_passes.printing import Code, call, identifier

_OPENING = "namespace tilecore {"
#: The toolchain compares plain loads in pairs, to merge them. With more than so many, that is most of its time.
_MANY_LOADS = 256
_DIRECTIVE = re.compile(r"#line (\d+)")


def generate(kernel: Kernel, ctx: PassContext) -> Source:
    """Print a Machine-level kernel. The plan is a tuple of `LaunchPlan`."""
    if kernel.level is not Level.MACHINE:
        raise InternalError(f"the CUDA generator was given a kernel at the {kernel.level.name} level")
    kernel = visit.map_launch_bodies(kernel, lambda launch: visit.expanded(launch.body, is_printable))
    arithmetic = Arithmetic(Library(), int(re.sub(r"\D", "", ctx.target.arch)), ctx[FAST_MATH])
    externs = Externs([text for launch in kernel.launches for text in launch.sources], bool(ctx.libraries))
    functions, plans = [], []
    for number, launch in enumerate(kernel.launches):
        require_support(launch, ctx)
        symbol = f"{identifier(kernel.name)}_kernel{number or ''}"
        text, plan = _function(Statements(kernel, launch, arithmetic, externs, ctx), symbol)
        functions.append(text)
        plans.append(plan)
    code = "\n\n".join(functions)
    parts = [*externs.preamble(), _OPENING, "#define DEVICE static __device__ __forceinline__"]
    parts += arithmetic.library.needed_by(code + " u8")
    if any(launch.placement for launch in kernel.launches):
        parts.append("extern __shared__ __align__(1024) u8 shared[];")
    return Source("\n".join([*parts, "", code, "}  // namespace tilecore", ""]), tuple(plans))


def pin_lines(text: str) -> str:
    """Repeat each `#line` of the generated code ahead of every line that it covers, for a compiler to count by."""
    foreign, opening, generated = text.rpartition(_OPENING + "\n")
    lines: list[str] = []
    directive = ""
    for line in generated.split("\n") if opening else ():
        if found := _DIRECTIVE.match(line):
            directive = found[0]
        elif directive and not lines[-1].startswith("#line"):
            lines.append(directive)
        lines.append(line)
    return foreign + opening + "\n".join(lines) if opening else text


def _function(out: Statements, symbol: str) -> tuple[str, LaunchPlan]:
    launch = out.launch
    stmts = list(visit.walk(launch.body))
    made = {stmt.buffer.root: None for stmt in stmts if isinstance(stmt, ir.MakeTensor)}
    roots = list(dict.fromkeys(buffer.root for buffer in visit.buffers(launch.body)))
    tensors = [root for root in roots if root.scope is Scope.GLOBAL and root not in made]
    maps = list(dict.fromkeys(s.map for s in stmts if isinstance(s, isa.TmaLoad | isa.TmaStore | isa.NameTensorMap)))
    scalars = _host_values(launch, stmts)
    constant = _only_read(stmts, tensors)
    params = [_pointer_parameter(out, tensor, tensor in constant) for tensor in tensors]
    params += [f"const {CTYPES[var.dtype]} {out.name(var)}" for var in scalars]
    params += [f"const __grid_constant__ TensorMap {map_name(out, tensor_map)}" for tensor_map in maps]

    out.constant = constant
    out.has_many_loads = sum(isinstance(s, ir.Move) and s.src.buffer.root in constant for s in stmts) > _MANY_LOADS
    out.function_body()
    body = out.take_lines()
    _write_prologue(out, [root for root in roots if root.scope is Scope.SHARED or root in made], "\n".join(body))
    bounds = _attributes(launch, stmts, out.ctx)
    head = f'extern "C" __global__ void {bounds}\n{symbol}(' + ",\n    ".join(params) + ") {"
    plan = LaunchPlan(
        symbol,
        (*tensors, *scalars, *maps),
        launch.grid,
        launch.threads,
        launch.shared_bytes,
        launch.when,
        launch.resident,
        launch.cluster,
        cooperative=any(isinstance(stmt, isa.GridSync) for stmt in stmts),
        dependent=any(stmt == isa.DependentLaunch("wait") and not is_idle(out, stmt) for stmt in stmts),
    )
    return "\n".join([head, *out.take_lines(), *body, "}"]), plan


def _host_values(launch: Launch, stmts: list[Stmt]) -> list[Var]:
    """The launch's free variables, in order of appearance."""
    operands = [operand for stmt in stmts for operand in visit.operands(stmt)]
    operands += [step for buffer in visit.buffers(launch.body) for step in buffer.strides or ()]
    bound = {launch.thread, *launch.blocks, *(var for stmt in stmts for var in visit.bound(stmt))}
    found = visit.subexpressions(operands, lambda expr: not expr.free <= bound)
    return [expr for expr in found if isinstance(expr, Var)]


def _only_read(stmts: list[Stmt], tensors: list[Buffer]) -> set[Buffer]:
    """The tensors that nothing can write while the launch runs, and that may be read through the constant path."""
    found = set(tensors)
    for stmt in stmts:
        for effect in stmt.effects():
            if effect.region is None:
                return set()
            if effect.mode is not Mode.READ:
                found.discard(effect.region.buffer.root)
    return found


def _pointer_parameter(out: Writer, tensor: Buffer, constant: bool) -> str:
    ctype, name = stored_type(tensor.dtype), out.name(tensor)
    return f"const {ctype}* __restrict__ {name}" if constant else f"{ctype}* {name}"


def _attributes(launch: Launch, stmts: list[Stmt], ctx: PassContext) -> str:
    # Told nothing, ptxas trades registers for occupancy, which suits all but tensor-core kernels and small grids.
    wants_registers = any(isinstance(stmt, isa.Mma | isa.Wgmma | isa.SetMaxRegisters) for stmt in stmts)
    blocks = launch.min_blocks or wants_registers or is_small_grid(launch, ctx)
    return str(call("__launch_bounds__", launch.threads, *([int(blocks)] if blocks else [])))


def _write_prologue(out: Writer, pointers: list[Buffer], body: str) -> None:
    """Define whichever of the launch's indices and buffers the body mentions."""
    launch, mentioned = out.launch, set(re.findall(r"\w+", body))
    indices = {launch.thread: "threadIdx.x", out.warp: "__shfl_sync(~0u, threadIdx.x >> 5, 0)"}
    indices |= {block: f"blockIdx.{axis}" for block, axis in zip(launch.blocks, "xyz", strict=False)}
    for var, value in indices.items():
        if out.name(var) in mentioned:
            out.declare(var, Code(value))
    # Told nothing, the toolchain keeps the bounds of padded loops as branches around their loads. Around `wgmma`,
    # telling it only disturbs the order of instructions.
    if out.name(launch.thread) in mentioned and not visit.find(launch.body, isa.Wgmma):
        out.line(f"__builtin_assume(threadIdx.x < {launch.threads});")
    if "shared_base" in mentioned:
        # ptxas 13.0 and 13.1 take the register that gets this address for a constant, even if a loop then steps it
        # through a buffer. The object keeps the address live to the kernel's end, so a loop needs its own register.
        out.line("const SharedBase shared_start(shared);")
        out.line("const u32 shared_base = shared_start.address;")
    for buffer in pointers:
        pointer, name = f"{stored_type(buffer.dtype)}*", out.name(buffer)
        if buffer.scope is Scope.GLOBAL:
            out.line(f"{pointer} {name};")
        elif name in mentioned:
            out.line(f"{pointer} const {name} = ({pointer})(shared + {launch.placement[buffer]});")
