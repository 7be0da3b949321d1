"""Refuse what a processor cannot run, and reduce the rest to structured code whose indices are spelt out."""

from __future__ import annotations

import attrs

from tilecore import ir
from tilecore.analysis import Definitions, Uniformity
from tilecore.context import PassContext, Phase
from tilecore.errors import UnsupportedError
from tilecore.ir import Body, Expr, Kernel, Launch, Scope, Stmt, Var, visit
from tilecore.ir.linear import INDEX_TYPES, Linear
from tilecore.ir.simplify import Facts
from tilecore_cpu.lowering.barriers import without_barriers
from tilecore_cpu.lowering.jumps import without_jumps
from tilecore_passes.analysis.dead_code import without_dead_code
from tilecore_passes.rewriting.simplification import simplified
from tilecore_passes.rewriting.synchronous import synchronous

_KEPT = (
    ir.Let, ir.Alloc, ir.MakeTensor, ir.Store, ir.Atomic, ir.If, ir.For, ir.While, ir.Jump, ir.Threads, ir.Shuffle,
    ir.Vote, ir.CallExtern, ir.Assume, ir.Assert, ir.Print, ir.Parallel, ir.Copy, ir.Fill, ir.Gemm, ir.Reduce, ir.Scan,
    ir.Sync, ir.CompareAndSwap,
)  # fmt: skip


@attrs.frozen
class Prepare:
    """Expand plugins' statements, and remove waits, jumps and barriers."""

    name = "cpu-prepare"
    phase = Phase.LOWER

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: _prepared(kernel, launch, ctx))


def _prepared(kernel: Kernel, launch: Launch, ctx: PassContext) -> Body:
    if launch.sources:
        raise UnsupportedError("the target 'cpu' cannot run CUDA source (prelude, import_source)", launch.loc)
    body = visit.rewrite(synchronous(launch.body, ctx, lambda stmt: type(stmt) in _KEPT), _supported)
    _check_made_tensors(attrs.evolve(launch, body=body))
    body = visit.rewrite(without_jumps(body), _naming_loads)
    # With index arithmetic in the place of its names, later passes see which accesses are neighbours.
    body = without_barriers(attrs.evolve(launch, body=without_dead_code(Definitions.of(body).resolve(body))))
    return without_dead_code(simplified(body, Facts.of(kernel, attrs.evolve(launch, body=body))))


def _supported(stmt: Stmt) -> visit.Replacement:
    if isinstance(stmt, ir.Atomic) and stmt.buffer.scope is Scope.LOCAL:
        return stmt.as_load_and_store()
    if type(stmt) not in _KEPT:
        package = type(stmt).__module__.partition(".")[0]
        raise UnsupportedError(f"the target 'cpu' cannot run {type(stmt).__name__}, a statement of {package}", stmt.loc)
    return None


def _check_made_tensors(launch: Launch) -> None:
    if made := visit.find(launch.body, ir.MakeTensor):
        uniformity = Uniformity.of(launch)
        for stmt in made:
            if any(map(uniformity.varies, stmt.buffer.shape + (stmt.buffer.strides or ()))):
                raise UnsupportedError("the target 'cpu' cannot make a tensor whose shape differs by thread", stmt.loc)


def _naming_loads(stmt: Stmt) -> visit.Replacement:
    """`at = Rows[k] * 64 + t` becomes `row = Rows[k]; at = row * 64 + t`, so that `at` can be inlined."""
    if not isinstance(stmt, ir.Let) or stmt.value.pure or stmt.value.dtype not in INDEX_TYPES:
        return None
    total = Linear.of(stmt.value)
    if stmt.value in total.terms:
        return None
    names: dict[Expr, Var] = {term: Var(stmt.var.name, term.dtype) for term in total.terms if not term.pure}
    value = attrs.evolve(total, terms={names.get(term, term): factor for term, factor in total.terms.items()}).expr()
    return *(ir.Let(var, term) for term, var in names.items()), ir.Let(stmt.var, value)
