"""What the chip cannot do, and simpler forms for the rest of the language."""

from __future__ import annotations

import functools
from typing import NoReturn

import attrs

from tilecore import ir
from tilecore.analysis import Conflicts, Site, rewrite_at
from tilecore.context import PassContext, Phase
from tilecore.errors import UnsupportedError
from tilecore.ir import Body, Buffer, Expr, Kernel, Launch, Region, Scope, Stmt, Var, build, elements, visit
from tilecore_ascend import chip, maths
from tilecore_ascend.lowering.threads import without_threads
from tilecore_passes.rewriting.overlapping_copies import split_if_overlapping
from tilecore_passes.rewriting.synchronous import synchronous

_STATEMENTS = (
    *(ir.Let, ir.Alloc, ir.Store, ir.Atomic, ir.If, ir.For, ir.While, ir.Jump, ir.Assume, ir.Assert),
    *(ir.Parallel, ir.Copy, ir.Fill, ir.Gemm, ir.Reduce, ir.Scan),
)
_AS_TILES = "Write it with T.Parallel, T.copy and T.reduce_*"
_REFUSALS: dict[type[Stmt], tuple[str, str]] = {
    ir.Shuffle: ("a warp shuffle: the chip has no warps", _AS_TILES),
    ir.Vote: ("a warp vote: the chip has no warps", _AS_TILES),
    ir.Threads: ("code for a range of threads: the chip has no threads", _AS_TILES),
    ir.MakeTensor: ("T.make_tensor", "Pass the tensor as a parameter"),
    ir.CallExtern: ("T.call_extern", "Write the function as a T.macro"),
    ir.Print: ("T.print", 'Run the kernel on the target "interp" to print from it'),
}


@attrs.frozen
class Prepare:
    """Refuse what the chip cannot do, and write threads, reductions and scans as parallel loops."""

    name = "ascend-prepare"
    phase = Phase.OPTIMIZE

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        for param in kernel.params:
            _check_dtype(param.dtype, param.name, getattr(param, "loc", None) or kernel.loc, ctx)
        return visit.map_launch_bodies(kernel, lambda launch: _prepare(kernel, launch, ctx))


def _refuse(what: str, remedy: str, loc: ir.Loc | None, ctx: PassContext) -> NoReturn:
    raise UnsupportedError(f"{ctx.target} cannot run {what}. {remedy}.", loc)


def _check_dtype(dtype: ir.DType, holder: str, loc: ir.Loc | None, ctx: PassContext) -> None:
    if dtype not in chip.DTYPES:
        remedy = f"Use one of {', '.join(chip.DTYPES)}"
        _refuse(f"a kernel with {dtype} ({holder}): the chip has no such type", remedy, loc, ctx)


def _prepare(kernel: Kernel, launch: Launch, ctx: PassContext) -> Body:
    if launch.sources or launch.cluster:
        _refuse("CUDA source or clusters", "Leave them out for this target", launch.loc, ctx)
    body = synchronous(launch.body, ctx, lambda stmt: isinstance(stmt, _STATEMENTS))
    body = visit.rewrite(body, lambda stmt: () if isinstance(stmt, ir.Sync) else None)
    for stmt in visit.walk(body):
        _check_statement(stmt, ctx)
    body = without_threads(attrs.evolve(launch, body=body), ctx)
    launch = attrs.evolve(launch, body=visit.rewrite(body, _name_operands))
    return visit.rewrite(
        rewrite_at(
            launch.body, Site.of(kernel, launch), functools.partial(_separate_operands, Conflicts(kernel, launch))
        ),
        _spell_out,
    )


def _check_statement(stmt: Stmt, ctx: PassContext) -> None:
    if not isinstance(stmt, _STATEMENTS):
        unknown = (f"the statement {type(stmt).__name__}", "Use a portable operation in its place")
        _refuse(*_REFUSALS.get(type(stmt), unknown), stmt.loc, ctx)
    if isinstance(stmt, ir.CompareAndSwap):
        _refuse("T.atomic_cas: the chip has no such instruction", "Let one block own each element", stmt.loc, ctx)
    if isinstance(stmt, ir.For | ir.While | ir.Parallel) and ir.Jump("return") in visit.find(stmt, ir.Jump):
        _refuse("T.thread_return within a loop", "Leave the loop with `break`", stmt.loc, ctx)
    for effect in stmt.effects():
        if effect.region is not None:
            _check_dtype(effect.region.buffer.dtype, effect.region.buffer.name, stmt.loc, ctx)
            if effect.mode is ir.Mode.UPDATE and effect.region.buffer.scope is Scope.GLOBAL:
                _check_atomic(stmt, effect.region.buffer, ctx)
    for expr in visit.subexpressions(visit.operands(stmt)):
        _check_dtype(expr.dtype, "a value", stmt.loc, ctx)
        if isinstance(expr, ir.Op) and not maths.is_available(expr):
            _refuse(f"{expr.name}: the chip cannot round it correctly", "Write out the arithmetic", stmt.loc, ctx)


def _check_atomic(stmt: Stmt, tensor: Buffer, ctx: PassContext) -> None:
    match stmt:
        case ir.Atomic("add", result=None) | ir.Copy(combine="add") if tensor.dtype in chip.ATOMIC_DTYPES:
            return
    limit = f"PTO only adds to a tensor of {', '.join(chip.ATOMIC_DTYPES)}, and returns nothing"
    remedy = "Store each block's result, and combine them in a second T.Kernel"
    _refuse(f"this atomic update of {tensor.name}: {limit}", remedy, stmt.loc, ctx)


def _name_operands(stmt: Stmt) -> visit.Replacement:
    """A tile operation reads its scalar operands once, before it writes anything."""
    if not stmt.collective:
        return None
    names = {operand: Var("value", operand.dtype) for operand in visit.operands(stmt) if not operand.pure}
    lets = [ir.Let(var, operand) for operand, var in names.items()]
    return (*lets, visit.map_operands(stmt, lambda operand: names.get(operand, operand)))


def _separate_operands(conflicts: Conflicts, stmt: Stmt, site: Site) -> visit.Replacement:
    """A tile operation reads all of its sources before it writes. Where they may overlap, copy the source first."""
    match stmt:
        case ir.Copy():
            return split_if_overlapping(stmt, conflicts.under(site.facts)) or None
        case ir.Reduce(_, src, dst) | ir.Scan(_, src, dst) if src != dst and src.buffer.root is dst.buffer.root:
            held = build.whole(Buffer(f"{src.buffer.name}_held", src.shape, src.buffer.dtype, Scope.SHARED))
            return ir.Copy(src, held), attrs.evolve(stmt, src=held)
    return None


def _spell_out(stmt: Stmt) -> visit.Replacement:
    match stmt:
        case ir.Reduce(op, src, dst, axis, clear, absolute):
            position = elements.counters(src.shape)
            value = build.cast(elements.load(src, position), dst.buffer.dtype)
            if absolute and value.dtype.kind in ("int", "float"):
                value = build.op("abs", value)
            update = ir.Atomic(op, dst.buffer, build.element(dst, position[:axis] + position[axis + 1 :]), value)
            start = (ir.Fill(dst, build.identity(op, dst.buffer.dtype)),) if clear else ()
            return (*start, ir.Parallel(position, src.shape, (update,)))
        case ir.Scan():
            return _scan(stmt)
        case ir.While(condition, body) if not condition.pure:
            return ir.While(build.TRUE, (ir.If(build.negate(condition), (ir.Jump("break"),)), *body))
    return None


def _scan(scan: ir.Scan) -> Stmt:
    others = scan.dst.shape[: scan.axis] + scan.dst.shape[scan.axis + 1 :]
    across, step, last = elements.counters(others), Var("step", ir.dtypes.INT32), scan.dst.dims[scan.axis] - 1

    def at(count: Expr) -> tuple[Expr, ...]:
        return (*across[: scan.axis], build.sub(last, count) if scan.reverse else count, *across[scan.axis :])

    def element(region: Region, count: Expr) -> Expr:
        return build.cast(elements.load(region, at(count)), scan.dst.buffer.dtype)

    following = build.add(step, 1)
    first = elements.store(scan.dst, at(build.ZERO), element(scan.src, build.ZERO))
    running = build.op(scan.op, element(scan.dst, step), element(scan.src, following))
    rest = ir.For(step, build.const(last), (elements.store(scan.dst, at(following), running),))
    return ir.Parallel(across, others, (first, rest))
