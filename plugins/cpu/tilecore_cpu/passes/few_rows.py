"""Give a GEMM a second form for when few of its rows exist, as when a language model decodes one token.

    if M - 128 * row > 36:   the loop as it was written
    else:                    dot products over all of k, straight from the tensors

A loop whose steps only fill tiles and multiply them is replaced whole. Any other GEMM is replaced alone, with the
statements that fill its operands. The few may also be the result's columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from tilecore.analysis import Aliases, Footprint, Liveness, Path, Position, Uniformity, rewrite_bodies
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Body,
    Buffer,
    Expr,
    For,
    Gemm,
    If,
    Kernel,
    Launch,
    Let,
    Load,
    Note,
    Region,
    Scope,
    Stmt,
    Threads,
    Var,
    build,
    elements,
    visit,
)
from tilecore.ir.dtypes import INT32
from tilecore.ir.simplify import Facts
from tilecore_cpu.lowering.demand import demanded
from tilecore_cpu.lowering.formulas import Formula, Formulas, defined_by, inlined, roots_read
from tilecore_cpu.lowering.packing import sum_type
from tilecore_cpu.lowering.streaming import Element, Product, any_element
from tilecore_cpu.lowering.tiles import loop_over
from tilecore_cpu.machine import Machine, machine_of
from tilecore_passes.rewriting.simplification import simplified

_NARROWEST = 8  # columns and depth: a smaller GEMM costs little whichever way it is done
_WINDOW = 8  # statements above a GEMM that are searched for those that fill its operands


@attrs.frozen
class FewRows:
    """Where a GEMM may have few rows, test for that, and multiply them without packing the other operand."""

    name = "cpu-few-rows"
    phase = Phase.LOWER
    after = ("cpu-prepare",)
    before = ("cpu-lower-tiles",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []

        def versioned(launch: Launch) -> Body:
            if not visit.find(launch.body, Gemm) or visit.find(launch.body, Threads):
                return launch.body
            return _Versioning(kernel, launch, machine_of(ctx.target.arch), notes).body()

        return visit.map_launch_bodies(kernel, versioned).noting(notes)


@attrs.frozen
class _Plan:
    gemm: Gemm
    product: Product
    is_turned: bool  # whether the few are the result's columns
    most_rows: int
    clear: Expr


class _Versioning:
    def __init__(self, kernel: Kernel, launch: Launch, machine: Machine, notes: list[Note]) -> None:
        self.launch, self.machine, self.notes = launch, machine, notes
        self.facts, self.aliases = Facts.of(kernel, launch), Aliases(kernel, launch)
        self.limits, self.liveness = demanded(kernel, launch), Liveness(launch.body, allocations_clear=False)
        self.varies = Uniformity.of(launch).varies

    def body(self) -> Body:
        loops: dict[Position, list[_Plan]] = {}

        def find_loops(path: Path, body: Body) -> Body:
            for at, stmt in enumerate(body):
                if isinstance(stmt, For) and (plans := self._for_loop(stmt, (*path, at))):
                    loops[*path, at] = plans
            return body

        def replace(path: Path, body: Body) -> Iterator[Stmt]:
            parts: list[Body] = [(stmt,) for stmt in body]
            for at, stmt in enumerate(body if path[:-1] not in loops else ()):
                if plans := loops.get((*path, at)):
                    parts[at] = self._versions((stmt,), plans)
                elif isinstance(stmt, Gemm):
                    self._replace_alone(parts, stmt, (*path, at))
            return (stmt for part in parts for stmt in part)

        rewrite_bodies(self.launch.body, find_loops)
        return rewrite_bodies(self.launch.body, replace)

    def _for_loop(self, loop: For, position: Position) -> list[_Plan] | None:
        """Plans for the GEMMs of a loop whose steps only fill tiles and multiply them."""
        own, results = Footprint.of(loop), [stmt.c.buffer.root for stmt in loop.body if isinstance(stmt, Gemm)]
        if not results or len(set(results)) < len(results) or loop.extent.dtype != INT32 or not loop.extent.pure:
            return None
        known: dict[Buffer, Formula] = {}
        names: dict[Var, Expr] = {}
        plans = []
        for at, written in enumerate(loop.body):
            stmt = visit.substitute(written, names)
            if isinstance(stmt, Gemm):
                plan = self._planned(stmt, known, (*position, 0, at), loop)
                if plan is None or not own.written.isdisjoint(_inputs(plan)) or not _is_invariant(plan, own):
                    return None
                plans.append(plan)
            elif isinstance(stmt, Let) and own.written.isdisjoint(roots_read(stmt.value)):
                names[stmt.var] = stmt.value
            elif (found := defined_by(stmt, known)) is not None and set(found).isdisjoint(results):
                known.update(found)
            elif not isinstance(stmt, Alloc) or stmt.buffer in results:
                return None
        views = {buffer.root for buffer in visit.buffers(loop) if buffer.base}
        is_kept = any(self.liveness.is_live_after(tile, position) or tile in views for tile in known)
        return None if is_kept or len({plan.product.rows for plan in plans}) > 1 else plans

    def _replace_alone(self, parts: list[Body], gemm: Gemm, position: Position) -> None:
        """Replace a GEMM in the parts of its body. The statements that fill its operands go with it, if they can."""
        at, known, moved = position[-1], dict[Buffer, Formula](), list[int]()
        tiles = {x.buffer for x in (gemm.a, gemm.b) if not self.liveness.is_live_after(x.buffer.root, position)}
        for earlier in reversed(range(max(at - _WINDOW, 0), at)):
            found = defined_by(parts[earlier][0], {}) if len(parts[earlier]) == 1 else None
            if found and tiles.issuperset(found):
                tiles.difference_update(found)
                between = [stmt for part in parts[earlier + 1 : at] for stmt in part]
                if self.aliases.commute(parts[earlier], between):
                    known.update(found)
                    moved.insert(0, earlier)
        plan = self._planned(gemm, known, position, None)
        if plan and _inputs(plan).isdisjoint((gemm.c.buffer.root, *known)):
            parts[at] = self._versions((*(parts[earlier][0] for earlier in moved), gemm), [plan])
            for earlier in moved:
                parts[earlier] = ()

    def _planned(self, gemm: Gemm, known: Formulas, position: Position, loop: For | None) -> _Plan | None:
        """How to compute a GEMM, through all the steps of `loop`, if it may have few enough rows or columns."""
        limits = self.limits.get(position, (None, None))
        sizes = [limit or size for limit, size in zip(limits, gemm.c.shape, strict=True)]
        least = [self.facts.range(size)[0] for size in sizes]
        is_turned, depth = least[1] < least[0], gemm.mnk[2]
        columns, clear = gemm.c.dims[not is_turned], gemm.clear
        if loop is not None and clear is not build.FALSE:
            if clear not in (build.eq(loop.var, 0), build.eq(0, loop.var)):
                return None
            clear = build.lt(0, loop.extent)
        is_local = any(tile.buffer.scope is Scope.LOCAL for tile in (gemm.a, gemm.b, gemm.c))
        if min(columns, depth) < _NARROWEST or not gemm.c.dims[is_turned] or is_local:
            return None

        def element(tile: Region, k_first: bool) -> Element:
            def value(across: Expr, step: Expr, k: Expr) -> Expr:
                across_tile, k_tile = Var("across", INT32), Var("k", INT32)
                load = elements.load(tile, (k_tile, across_tile) if k_first else (across_tile, k_tile))
                steps = {loop.var: build.cast(step, loop.var.dtype)} if loop else {}
                return visit.substitute(inlined(load, known), {across_tile: across, k_tile: k, **steps})

            return value

        a, b = element(gemm.a, gemm.transpose_a), element(gemm.b, not gemm.transpose_b)
        if any(self.varies(any_element(operand)) for operand in (a, b)):
            return None  # it matters which thread computes an element
        few, many, along_k = (b, a, not gemm.transpose_a) if is_turned else (a, b, gemm.transpose_b)
        steps = loop.extent if loop else build.ONE
        most_steps = max(int(self.facts.range(steps)[1]), 1)
        product = Product(few, many, along_k, sizes[is_turned], columns, steps, most_steps, depth, sum_type(gemm))
        most_rows = min(product.most_rows(self.machine), gemm.c.dims[is_turned])
        return _Plan(gemm, product, is_turned, most_rows, clear) if least[is_turned] <= most_rows else None

    def _versions(self, written: Body, plans: Sequence[_Plan]) -> Body:
        rows, most = plans[0].product.rows, min(plan.most_rows for plan in plans)
        count, few = Var("rows", INT32), list[Stmt]()
        for plan in plans:
            few += _streamed(attrs.evolve(plan, product=attrs.evolve(plan.product, rows=count)), most, self.machine)
            side = "columns" if plan.is_turned else "rows"
            message = f"with {most} {side} or fewer, this GEMM reads its other operand in place, and does not pack it"
            self.notes.append(Note(FewRows.name, message, plan.gemm.loc))
        # The count's range tells later passes that it indexes the new tiles safely.
        named = Let(count, build.maximum(build.minimum(rows, most), 1))
        code = _with_invariant_loads_named(tuple(few))
        code = simplified(code, self.facts.binding((named, *code)))
        code = code if self.facts.range(rows)[1] <= most else (If(build.lt(most, rows), written, code),)
        return visit.as_body((named, *code), plans[0].gemm)


def _with_invariant_loads_named(code: Body) -> Body:
    """Load first what gives one value throughout, such as an expert's number, so that addresses are plain sums."""
    own, names = Footprint.of(code), dict[Expr, Var]()
    for load in visit.loads(operand for stmt in visit.walk(code) for operand in visit.operands(stmt)):
        is_safe = load.buffer.scope is Scope.GLOBAL or (load.buffer.scope is Scope.LOCAL and not load.free)
        if is_safe and own.bound.isdisjoint(load.free) and own.written.isdisjoint(roots_read(load)):
            names[load] = Var(load.buffer.name, load.dtype)
    return *(Let(var, load) for load, var in names.items()), *visit.substitute(code, names)


def _inputs(plan: _Plan) -> set[Buffer]:
    return roots_read(any_element(plan.product.few)) | roots_read(any_element(plan.product.many))


def _is_invariant(plan: _Plan, loop: Footprint) -> bool:
    """Whether the result's place, and how much of it is needed, are the same in each step."""
    exprs = (*plan.gemm.c.starts, plan.product.rows)
    return all(loop.bound.isdisjoint(x.free) and loop.written.isdisjoint(roots_read(x)) for x in exprs)


def _streamed(plan: _Plan, most_rows: int, machine: Machine) -> Body:
    c, product = plan.gemm.c, plan.product
    code, sums = product.computed(c.buffer.name, most_rows, machine)

    def add(m: Expr, n: Expr) -> Stmt:
        position, total = (n, m) if plan.is_turned else (m, n), Load(sums, (m, n))
        grown = build.add(build.cast(elements.load(c, position), sums.dtype), total)
        return elements.store(c, position, build.select(plan.clear, total, grown))

    return *code, loop_over((product.rows, product.columns), add)
