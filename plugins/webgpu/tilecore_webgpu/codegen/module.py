"""A WGSL module for each launch: its bindings, the library's functions that it calls, and its entry point."""

from __future__ import annotations

import re

from tilecore.backend import Source
from tilecore.context import PassContext
from tilecore.errors import UnsupportedError
from tilecore.ir import Kernel, Launch, Var, visit
from tilecore.ir.dtypes import HANDLE, UINT32
from tilecore_passes.printing import Code, call, identifier
from tilecore_webgpu import options
from tilecore_webgpu.codegen import library, scalars
from tilecore_webgpu.codegen.statements import Statements
from tilecore_webgpu.codegen.writer import local_length
from tilecore_webgpu.nodes import VECTOR_BYTES, exchange_bytes
from tilecore_webgpu.plan import VERSION, Message, Plan, Shader, words_of

_ENTRY = """\
@compute @workgroup_size(THREADS)
fn main(
  @builtin(workgroup_id) group: vec3u,
  @builtin(num_workgroups) groups: vec3u,
{inputs}
) {{
{setup}
  run(group, groups, thread % THREADS, lanes);
{finish}}}
"""
_PLAIN = {"inputs": "  @builtin(local_invocation_index) thread: u32,", "setup": "  let lanes = 1u;"}
#: WebGPU does not say which threads form a subgroup. So if all subgroups are full, threads are numbered by them.
_BY_SUBGROUPS = {
    "inputs": """\
  @builtin(local_invocation_index) index: u32,
  @builtin(subgroup_id) subgroup: u32,
  @builtin(num_subgroups) subgroups: u32,
  @builtin(subgroup_invocation_id) lane: u32,
  @builtin(subgroup_size) width: u32,""",
    "setup": """\
  let are_full = subgroups * width == THREADS;
  let lanes = select(1u, width, are_full);
  let thread = select(index, subgroup * width + lane, are_full);""",
}
#: Once a driver has spent a thread's allowance of iterations, each further loop of that thread ends after its first.
_LOOP_CHECK = """\
  var mark = params.zero + 1;
  for (var round = params.zero; round < 3; round++) {{ mark = mark * mark + 1; }}
  if mark != 26 {{ atomicStore(&messages[0], {number}); }}
"""


def generate(kernel: Kernel, ctx: PassContext) -> Source:
    text, shaders = "", []
    for launch in kernel.launches:
        text += "\n" if text else ""
        module, shader = _module(kernel, launch, ctx, len(text))
        text += module
        shaders.append(shader)
    return Source(text, Plan(tuple(shaders), VERSION))


def _begin(out: Statements, parameters: list[Var]) -> list[str]:
    """Name the indices and the scalars, and declare the locals. Returns the uniform words that the scalars take."""
    launch, fields = out.launch, []
    out.declare(launch.thread, scalars.cast(Code("thread"), UINT32, launch.thread.dtype))
    for block, axis in zip(launch.blocks, "xyz", strict=False):
        out.declare(block, scalars.cast(Code(f"group.{axis} + params.first.{axis}", 9), UINT32, block.dtype))
    if out.arrays.slab:
        number = "group.x + groups.x * (group.y + groups.y * group.z)"
        out.declare(out.arrays.slab_start, Code(f"{call('i32', number)} * {out.arrays.spilled_bytes // VECTOR_BYTES}"))
    for var in parameters:
        if var.dtype == HANDLE:
            out.lengths[var] = var = Var(f"{var.name}_bytes", UINT32)
        words = [out.names.fresh(var.name) for _ in range(words_of(var.dtype))]
        out.declare(var, scalars.from_words([Code(f"params.{word}") for word in words], var.dtype))
        fields += words
    for root, array in out.arrays.locals.items():
        out.loc = root.loc or launch.loc
        kind = array.type_name if array else out.type_name(root.dtype)
        out.line(
            f"var {out.name(root)}: {f'array<{kind}, {local_length(root)}>' if root.shape and not array else kind};"
        )
    out.loc = launch.loc
    return fields


def _module(kernel: Kernel, launch: Launch, ctx: PassContext, start: int) -> tuple[str, Shader]:
    out = Statements(launch, ctx)
    arrays, free = out.arrays, visit.free_vars(launch.body)
    parameters = [x for x in (*kernel.params, *kernel.sizes) if isinstance(x, Var) and x in free]
    fields = _begin(out, parameters)
    out.body(launch.body)
    body = "\n".join(line.text for line in out.lines)
    entry = _BY_SUBGROUPS if options.SUBGROUPS in out.features else _PLAIN
    finish = ""
    has_loops = re.search(r"^ *(for \(|loop \{)", "\n".join([body, *library.needed_by(body)]), re.MULTILINE)
    if has_loops and not out.uses(options.LONG_LOOPS):
        finish = _LOOP_CHECK.format(number=out.number_of(Message("loops", (), launch.loc)) + 1)

    bindings = [(x.name, x.type_name, x.is_written) for x in (*arrays.tensors.values(), arrays.slab) if x]
    bindings += [("messages", "array<atomic<u32>>", True)] if out.messages else []
    exchange = exchange_bytes(launch, launch.body)
    head = [
        f"// {identifier(launch.name)}",
        f"const THREADS = {launch.threads}u;",
        f"struct Params {{ {', '.join(['first: vec3u', *(f'{field}: u32' for field in ('zero', *fields))])} }}",
        "@group(0) @binding(0) var<uniform> params: Params;",
        *(
            f"@group(0) @binding({number}) var<storage, {'read_write' if is_written else 'read'}> {name}: {kind};"
            for number, (name, kind, is_written) in enumerate(bindings, 1)
        ),
        *(f"var<workgroup> {array.name}: {array.type_name};" for array in arrays.workgroup),
        *([f"var<workgroup> exchange: array<u32, {exchange // 4}>;"] if exchange else []),
    ]
    run = f"fn run(group: vec3u, groups: vec3u, thread: u32, lanes: u32) {{\n{body}\n}}"
    text = "\n\n".join(["\n".join(head), *library.needed_by(body), run, _ENTRY.format(**entry, finish=finish)])
    shader = Shader(
        *(start, start + len(text), launch.when, launch.grid, tuple(parameters)),
        tensors=tuple((tensor, array.is_written) for tensor, array in arrays.tensors.items()),
        spilled_bytes=arrays.spilled_bytes,
        messages=tuple(out.messages),
        features=tuple(sorted(out.features)),
        threads=launch.threads,
        workgroup_bytes=exchange + sum(-(-(array.nbytes or 0) // 16) * 16 for array in arrays.workgroup),
        loc=launch.loc,
    )
    if reason := shader.misfit({option.key: ctx[option] for option in options.ALL}):
        raise UnsupportedError(f"`{launch.name}` cannot run on {ctx.target}: {reason}", launch.loc)
    return text, shader
