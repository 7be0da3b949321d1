"""WGSL has no addresses. A tensor that is made at one becomes an offset into the argument that it came from."""

from __future__ import annotations

from typing import NamedTuple

import attrs

from tilecore.context import PassContext, Phase
from tilecore.errors import UnsupportedError
from tilecore.ir import Address, Body, Buffer, Expr, Kernel, Launch, Let, MakeTensor, Op, Scope, Stmt, Var, build, visit
from tilecore.ir.dtypes import HANDLE, INT32
from tilecore_passes.analysis.addresses import span
from tilecore_webgpu.nodes import Window
from tilecore_webgpu.passes.narrow_indices import low_word


@attrs.frozen
class ResolvePointers:
    """Follow the address of each `T.make_tensor` back to a pointer parameter or a tensor."""

    name = "webgpu-resolve-pointers"
    phase = Phase.FINISH
    before = ("webgpu-converge",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: _resolved(kernel, launch))


class _Pointer(NamedTuple):
    base: Expr  # a parameter, or the address of a tensor's first element
    offset: Expr  # in bytes

    def plus(self, count: Expr) -> _Pointer:
        return self._replace(offset=build.add(self.offset, count))


def _resolved(kernel: Kernel, launch: Launch) -> Body:
    if not visit.find(launch.body, MakeTensor):
        return launch.body
    handles = (param for param in kernel.params if isinstance(param, Var) and param.dtype == HANDLE)
    known: dict[Expr | Buffer, _Pointer] = {param: _Pointer(param, build.ZERO) for param in handles}

    def trace(value: Expr) -> _Pointer | None:
        match value:
            case Address(buffer, indices) if buffer.scope is Scope.GLOBAL and buffer.dtype.bits >= 8:
                start = known.get(buffer.root) or _Pointer(Address(buffer, (build.ZERO,)), build.ZERO)
                return start.plus(build.mul(low_word(indices[0]), buffer.dtype.bytes))
            case Op("cast" | "bitcast", (inner,)) if value.dtype.bits == 64 and not value.dtype.is_float:
                return trace(inner)
            case Op("add", (a, b)) if (left := trace(a)) or (right := trace(b)):
                return left.plus(low_word(b)) if left else right and right.plus(low_word(a))
            case Op("sub", (a, b)) if (left := trace(a)) and not trace(b):
                return left.plus(build.op("neg", low_word(b)))
            case Op("select", (condition, a, b)) if (left := trace(a)) and (right := trace(b)):
                is_one = left.base is right.base
                return _Pointer(left.base, build.select(condition, left.offset, right.offset)) if is_one else None
        return known.get(value)

    def rule(stmt: Stmt) -> Body | None:
        if isinstance(stmt, Let) and (pointer := trace(stmt.value)):
            known[stmt.var] = pointer._replace(offset=(offset := Var(stmt.var.name, INT32)))
            return (Let(offset, pointer.offset),)
        if not isinstance(stmt, MakeTensor):
            return None
        if not (pointer := trace(stmt.address)):
            raise UnsupportedError(
                f"WebGPU has no addresses, so `{stmt.buffer.name}` must be made within one T.ptr parameter or tensor",
                stmt.loc,
            )
        known[stmt.buffer] = pointer._replace(offset=(offset := Var(f"{stmt.buffer.name}_offset", INT32)))
        within = pointer.base.buffer.root if isinstance(pointer.base, Address) else pointer.base
        assert isinstance(within, Buffer | Var)
        count, dtype = low_word(span(stmt.buffer)), stmt.buffer.dtype
        nbytes = build.mul(count, dtype.bytes) if dtype.bits >= 8 else build.ceildiv(count, 2)
        return Let(offset, pointer.offset), Window(stmt.buffer, pointer.base, within, offset, nbytes)

    return visit.rewrite(launch.body, rule)
