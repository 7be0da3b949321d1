"""Shrinking a program while one pass still gets it wrong."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from tilecore import ir
from tilecore.errors import InternalError, TileError
from tilecore.ir import Body, Expr, Kernel, Stmt, build, visit
from tilecore.ir.verify import verify
from tilecore.options import CompileOptions
from tilecore.pipeline import Pipeline
from tilecore.targets import TargetLike
from tilecore.testing.bisecting import Bisection


def reduce(
    program: Any,
    *inputs: Any,
    out_idx: int | Sequence[int] | None = None,
    pipeline: Pipeline | None = None,
    target: TargetLike = None,
    pass_configs: Mapping[Any, Any] | None = None,
    tolerance: float | None = None,
    seconds: float = 120,
) -> Kernel:
    """A smaller program for which `bisect`, given the same arguments, names the same pass.

    It has the same parameters, and its outputs are set already. After `seconds`, the smallest so far is returned.
    """
    options, deadline = CompileOptions(out_idx, target, pass_configs, pipeline=pipeline), time.monotonic() + seconds
    whole = Bisection(program, inputs, options, tolerance)
    if (culprit := whole.run()) is None:
        raise TileError("no pass changes this program's results, so there is nothing to reduce")
    options = attrs.evolve(options, out_idx=None)

    def still_fails(kernel: Kernel) -> bool:
        try:
            verify(kernel)
            return Bisection(attrs.evolve(kernel, outputs=()), whole.args, options, tolerance).run() == culprit
        except (TileError, InternalError):  # the smaller program is itself at fault, as by reading what it never wrote
            return False

    kernel, previous = whole.traced, None
    while kernel is not previous:
        previous = kernel
        for edits in (_without_statements, _with_simpler_statements):
            kernel = _greedily(kernel, edits, still_fails, deadline)
    return kernel


def _greedily(
    kernel: Kernel, edits: Callable[[Body], Iterator[Body]], holds: Callable[[Kernel], bool], deadline: float
) -> Kernel:
    """Keep each edit that holds, and go on from the same place in the list of edits."""
    tried = 0
    while True:
        for candidate in itertools.islice(_kernels(kernel, edits), tried, None):
            if time.monotonic() > deadline:
                return kernel
            if holds(candidate):
                kernel = candidate
                break
            tried += 1
        else:
            return kernel


def _kernels(kernel: Kernel, edits: Callable[[Body], Iterator[Body]]) -> Iterator[Kernel]:
    for at, launch in enumerate(kernel.launches):
        options: list[Iterator[tuple[ir.Launch, ...]]] = [iter([()] if len(kernel.launches) > 1 else [])]
        if any(extent is not build.ONE for extent in launch.grid):
            options.append(iter([(attrs.evolve(launch, grid=(build.ONE,) * len(launch.grid)),)]))
        options.append((attrs.evolve(launch, body=body),) for body in _anywhere(launch.body, edits))
        for launches in itertools.chain(*options):
            yield attrs.evolve(kernel, launches=(*kernel.launches[:at], *launches, *kernel.launches[at + 1 :]))


def _anywhere(body: Body, edits: Callable[[Body], Iterator[Body]]) -> Iterator[Body]:
    """The body with one edit made, to itself or to a body within it."""
    yield from edits(body)
    for at, stmt in enumerate(body):
        for old in visit.bodies(stmt):
            for new in _anywhere(old, edits):
                edited = visit.map_bodies(stmt, lambda inner: new if inner is old else inner)  # noqa: B023
                yield (*body[:at], edited, *body[at + 1 :])


def _without_statements(body: Body) -> Iterator[Body]:
    """Runs of statements dropped, longest and last first. An allocation stays while its buffer is used."""
    length = len(body)
    while length:
        for start in reversed(range(0, len(body), length)):
            rest = (*body[:start], *body[start + length :])
            used = {buffer.root for buffer in visit.buffers(rest)}
            kept = [s for s in body[start : start + length] if isinstance(s, ir.Alloc) and s.buffer in used]
            if len(kept) + len(rest) < len(body):
                yield (*body[:start], *kept, *body[start + length :])
        length //= 2


def _with_simpler_statements(body: Body) -> Iterator[Body]:
    for at, stmt in enumerate(body):
        if isinstance(stmt, ir.Let) and stmt.value.size == 1:
            yield (*body[:at], *visit.substitute(body[at + 1 :], {stmt.var: stmt.value}))
        for simpler in _simpler(stmt):
            yield (*body[:at], *simpler, *body[at + 1 :])


def _simpler(stmt: Stmt) -> Iterator[Body]:
    match stmt:
        case ir.If(_, then, otherwise):
            yield from (then, otherwise)
        case ir.For(var, extent, body):
            yield visit.substitute(body, {var: build.const(0, var.dtype)})
            if (count := ir.static(extent) or 3) > 2:
                yield (attrs.evolve(stmt, extent=build.const(max(count // 2, 2), extent.dtype)),)
        case ir.Copy(src, dst) if src.buffer.scope is not ir.Scope.GLOBAL:  # which frees whatever computed the source
            yield (ir.Fill(dst, build.const(1, dst.buffer.dtype), loc=stmt.loc),)
        case ir.Gemm(c=dst) | ir.Reduce(dst=dst) | ir.Scan(dst=dst):
            yield (ir.Fill(dst, build.const(1, dst.buffer.dtype), loc=stmt.loc),)
    if isinstance(stmt, ir.Let | ir.Store | ir.Atomic | ir.If):
        root = stmt.condition if isinstance(stmt, ir.If) else stmt.value
        for part in reversed(visit.subexpressions([root])):
            for smaller in _smaller(part):
                new = visit.substitute(root, {part: smaller})
                yield (attrs.evolve(stmt, condition=new) if isinstance(stmt, ir.If) else attrs.evolve(stmt, value=new),)


def _smaller(expr: Expr) -> list[Expr]:
    if not isinstance(expr, ir.Op | ir.Load) or expr.dtype == ir.dtypes.HANDLE:
        return []
    operands = [each for each in expr.operands if each.dtype == expr.dtype] if isinstance(expr, ir.Op) else []
    return [build.const(1, expr.dtype), *operands]
