"""From indices to flat addresses, which is the last step to the Machine level."""

from __future__ import annotations

import functools

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import Address, Atomic, Buffer, Expr, Kernel, Launch, Level, Load, Scope, Stmt, Store, build, visit
from tilecore.ir.dtypes import DType
from tilecore.ir.simplify import Facts
from tilecore_passes.analysis.addresses import offset, span, swizzled
from tilecore_passes.analysis.dead_code import without_dead_code
from tilecore_passes.rewriting.simplification import simplified

__all__ = ["FlattenBuffers"]


@attrs.frozen
class FlattenBuffers:
    """Reach every buffer through a view with one axis, spelling out strides and swizzles."""

    name = "flatten-buffers"
    phase = Phase.LOWER
    after = ("guard-bounds",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        result, needs = visit.map_launches(kernel, lambda launch: _flattened(kernel, launch)), dict(kernel.alignments)
        for view in visit.buffers([stmt for launch in result.launches for stmt in launch.body]):
            if view.root in kernel.params and view.dtype.bytes > needs.get(view.root, view.root.dtype.bytes):
                needs[view.root] = view.dtype.bytes  # a view of wider elements must start on one of them
        return attrs.evolve(result, level=Level.MACHINE, alignments=kernel.alignments | needs)


def _flattened(kernel: Kernel, launch: Launch) -> Launch:
    @functools.cache
    def flat(root: Buffer, dtype: DType) -> Buffer:
        if len(root.shape) == 1 and root.strides is None and dtype == root.dtype:
            return root
        count = (
            build.floordiv(build.mul(span(root), root.dtype.bits), dtype.bits) if dtype != root.dtype else span(root)
        )
        return Buffer(root.name, (count,), dtype, root.scope, base=root, loc=root.loc)

    def place(buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        if buffer.scope is Scope.LOCAL and not buffer.shape and not buffer.base:
            return buffer, ()
        position, swizzle = offset(buffer, indices), launch.swizzles.get(buffer.root)
        return flat(buffer.root, buffer.dtype), (swizzled(position, swizzle, buffer.dtype) if swizzle else position,)

    def read(expr: Expr) -> Expr | None:
        return type(expr)(*place(expr.buffer, expr.indices)) if isinstance(expr, Load | Address) else None

    def write(stmt: Stmt) -> Stmt | None:
        if not isinstance(stmt, Store | Atomic):
            return None
        buffer, indices = place(stmt.buffer, stmt.indices)
        return attrs.evolve(stmt, buffer=buffer, indices=indices)

    result = attrs.evolve(launch, body=visit.rewrite(visit.rewrite_exprs(launch.body, read), write))
    return attrs.evolve(result, body=without_dead_code(simplified(result.body, Facts.of(kernel, result))))
