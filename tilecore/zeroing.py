"""Outputs are allocated uninitialised, but one that the kernel only ever adds to has to start from zero."""

from __future__ import annotations

import attrs

from tilecore import ir
from tilecore.ir import build, visit
from tilecore.ir.dtypes import INT32
from tilecore.running import blamed, without_composites

_THREADS, _ELEMENTS = 128, 2048  # of each block that clears


def is_only_added_to(buffer: ir.Buffer, code: list[ir.Stmt]) -> bool:
    """Whether the statements change a tensor, and only by atomic additions."""
    changes = [
        stmt
        for stmt in code
        for effect in stmt.effects()
        if effect.mode is not ir.Mode.READ and effect.region and effect.region.buffer.root is buffer
    ]
    return bool(changes) and all(
        stmt.op == "add" if isinstance(stmt, ir.Atomic) else isinstance(stmt, ir.Copy) and stmt.combine == "add"
        for stmt in changes
    )


def is_zeroing(launch: ir.Launch, kernel: ir.Kernel) -> bool:
    """Whether `with_sums_cleared` added a launch."""
    return launch.name in (f"{kernel.name}_clear_{index}" for index in kernel.outputs)


def filling_launch(name: str, buffer: ir.Buffer, value: ir.Expr) -> ir.Launch:
    """A launch that sets every element of a contiguous tensor."""
    count = build.product(map(build.widen, buffer.shape))
    flat, block = attrs.evolve(buffer, shape=(count,), base=buffer), ir.Var("block", INT32)
    part = ir.Region(flat, (build.mul(build.widen(block), _ELEMENTS),), (0,), (build.const(_ELEMENTS),))
    body = (ir.Fill(part, value, loc=buffer.loc),)
    grid = (build.cast(build.ceildiv(count, _ELEMENTS), INT32),)
    return ir.Launch(name, grid, (block,), _THREADS, ir.Var("thread", INT32), body, loc=buffer.loc)


def with_sums_cleared(kernel: ir.Kernel) -> ir.Kernel:
    """The kernel, after a launch that zeroes each contiguous output that only `T.atomic_add` changes."""
    if not kernel.outputs:
        return kernel
    with blamed("the expansion of a statement", kernel):
        expanded = without_composites(kernel, kept=("NumpyOp",))
    code = [stmt for launch in expanded.launches for stmt in visit.walk(launch.body)]
    launches, notes = [], []
    for index in kernel.outputs:
        output = kernel.params[index]
        if isinstance(output, ir.Buffer) and not output.strides and is_only_added_to(output, code):
            launches.append(filling_launch(f"{kernel.name}_clear_{index}", output, build.const(0, output.dtype)))
            message = f"the output {output.name} is only added to, so the launch {launches[-1].name} zeroes it first"
            notes.append(ir.Note("zero-outputs", message, output.loc))
    return attrs.evolve(kernel, launches=(*launches, *kernel.launches)).noting(notes) if launches else kernel
