"""Per-thread code as parallel loops over the threads, in a block of one thread.

Statements that do not depend on the thread run once. The others gather into loops, and a loop ends wherever one thread
may touch what another wrote, which keeps the threads in lockstep. What outlives a loop moves to an array:

    x = X[t]                     for t in parallel:  x = X[t];  xs[t] = x;  S[t] = x
    S[t] = x                     for t in parallel:  Y[t] = xs[t] + S[127 - t]
    Y[t] = x + S[127 - t]

A branch or loop that threads disagree on stays inside one such loop if it can. Otherwise it is taken if any thread
takes it, and the loops within it run under its condition.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

import attrs

from tilecore import ir
from tilecore.analysis import Access, Conflicts, Footprint, ThreadGroup, Uniformity
from tilecore.context import PassContext, Phase
from tilecore.ir import Body, Buffer, Expr, FrozenMap, Kernel, Launch, Load, Mode, Scope, Stmt, Var, build, visit
from tilecore.ir.dtypes import BOOL, INT32, INT64
from tilecore_cpu.lowering import warps
from tilecore_cpu.lowering.ordering import ordered_accesses, own_ordered_accesses
from tilecore_cpu.lowering.replication import private_locals, replicated
from tilecore_cpu.lowering.thread_runs import has_runs
from tilecore_cpu.lowering.variables import assign, variable
from tilecore_cpu.nodes import Multiply
from tilecore_passes.analysis.dead_code import without_dead_code
from tilecore_passes.rewriting.loops import serially
from tilecore_passes.rewriting.scopes import rescoped

# A longer loop goes around the loop over threads, since neighbouring threads tend to read neighbouring elements.
_MOST_ACCESSES = 48  # in one loop over threads, which bounds the cost of comparing them
_SHORT_LOOP = 32


@attrs.frozen
class LowerThreads:
    """Leave the block one thread, which runs the others' code in parallel loops."""

    name = "cpu-lower-threads"
    phase = Phase.LOWER
    after = ("cpu-lower-tiles",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launches(kernel, lambda launch: _lowered(kernel, launch))


@attrs.frozen
class _Each(ir.Inert, ir.Plain):
    """The body, for each thread."""

    body: Body


@attrs.frozen
class _Among(ir.Inert, ir.Plain):
    """The body, for the threads that meet a condition, of which there is at least one."""

    condition: Expr
    body: Body


def _lowered(kernel: Kernel, launch: Launch) -> Launch:
    lowering = _Lowering(kernel, launch)
    body = lowering.body(launch.body, build.TRUE, ThreadGroup(0, launch.threads))
    body = _with_arrays(body, launch, lowering.locals)

    def as_loop(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, _Each):
            thread = Var(launch.thread.name, launch.thread.dtype)
            return ir.Parallel(
                (thread,), (build.const(launch.threads),), visit.substitute(stmt.body, {launch.thread: thread})
            )
        return None

    body = without_dead_code(visit.rewrite(body, as_loop))
    fragments = dict.fromkeys(buffer.root for buffer in visit.buffers(body) if buffer.scope is Scope.FRAGMENT)
    body = rescoped(body, list(fragments), Scope.SHARED)
    return attrs.evolve(launch, body=body, threads=1, layouts=FrozenMap(), swizzles=FrozenMap())


class _Lowering:
    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.thread, self.threads, self.pinned = launch.thread, launch.threads, bool(launch.layouts)
        found = Uniformity.of(launch)
        self.vars, self.locals = set(found.vars), set(found.locals)
        self.varies = Uniformity(self.vars, self.locals).varies
        self.conflicts = Conflicts(kernel, launch)

    def body(self, body: Body, live: Expr, role: ThreadGroup) -> Body:
        """Lower code that the threads where `live` holds run."""
        result: list[Stmt] = []
        group: list[Stmt] = []
        touched: list[Access] = []

        def close() -> None:
            if group:
                result.append(_Each(tuple(group) if live is build.TRUE else (ir.If(live, tuple(group)),)))
            group.clear()
            touched.clear()

        pending = collections.deque(body)
        while pending:
            stmt = pending.popleft()
            if self._fits_in_loop(stmt):
                own = self._shared(ordered_accesses(stmt))
                if len(touched) > _MOST_ACCESSES or not self._same_thread(touched, own, [*group, stmt]):
                    close()
                self.vars.update(() if visit.bodies(stmt) else visit.bound(stmt))
                group.append(stmt)
                touched += own
            elif (steps := self._steps(stmt, role)) is not None:
                steps = visit.as_body(steps, stmt)
                self.conflicts = self.conflicts.under(self.conflicts.facts.binding(steps))
                pending.extendleft(reversed(steps))
            else:
                if not isinstance(stmt, ir.Let | ir.Alloc) or any(
                    self.conflicts.pairs(touched, ordered_accesses(stmt))
                ):
                    close()
                result += self._once(stmt, live, role)
        close()
        return tuple(result)

    def _shared(self, found: Iterable[Access]) -> list[Access]:
        return [access for access in found if access.root not in self.locals]

    def _same_thread(self, first: list[Access], second: list[Access], code: list[Stmt]) -> bool:
        """Whether two lists of accesses, made within some code, can only meet in one thread."""
        if not any(self.conflicts.pairs(first, second)):
            return True
        return not self.conflicts.across_iterations(first, second, [self.thread], Footprint.of(code).bound | self.vars)

    def _is_per_thread(self, stmt: Stmt) -> bool:
        """Whether a statement, leaving its bodies aside, must run for each thread."""
        if stmt.sees_threads and not isinstance(stmt, ir.Threads):
            return True
        if isinstance(stmt, ir.Alloc | ir.Store) and stmt.buffer in self.locals:
            return True
        if isinstance(stmt, ir.Store) and stmt.buffer.root in self.locals:
            return True
        return (isinstance(stmt, ir.Let) and stmt.var in self.vars) or any(map(self.varies, visit.operands(stmt)))

    def _fits_in_loop(self, stmt: Stmt) -> bool:
        """Whether each thread can run all of a statement before the next thread begins it."""
        inner = list(visit.walk(stmt))
        if any(each.collective or isinstance(each, ir.Shuffle | ir.Vote | ir.Threads | _Among) for each in inner):
            return False
        if not any(map(self._is_per_thread, inner)):
            return False
        if isinstance(stmt, ir.MakeTensor):
            return stmt.address.pure
        if any(isinstance(x, ir.For) and not self._is_per_thread(x) and has_runs(x, self.thread) for x in inner):
            return False  # `cpu-transpose-runs` wants that loop outside
        short = isinstance(stmt, ir.For) and 0 < (ir.static(stmt.extent) or 0) <= _SHORT_LOOP
        if isinstance(stmt, ir.For | ir.While) and not short and not self._is_per_thread(stmt):
            return False
        repeats = any(isinstance(each, ir.For | ir.While) for each in inner)
        earlier: list[Access] = []
        for each in inner:
            read = self._shared(Access(x.buffer, Mode.READ, x.indices) for x in visit.loads(visit.operands(each)))
            own = self._shared(own_ordered_accesses(each))
            changes = [access for access in own if access.buffer and access.mode is not Mode.READ]
            if isinstance(each, ir.Store | ir.Atomic) and not self._same_thread(read, changes, [stmt]):
                return False
            if len(earlier) > 4 * _MOST_ACCESSES:
                return False
            if not self._same_thread(earlier + own if repeats else earlier, own, [stmt]):
                return False
            earlier += own
        return True

    def _once(self, stmt: Stmt, live: Expr, role: ThreadGroup) -> Body:
        match stmt:
            case _Among(condition, body):
                return self.body(body, build.all_of([live, condition]), role)
            case ir.Threads(first, count, body):
                inside = self.conflicts.facts.simplify(ThreadGroup(first, count).includes(self.thread))
                return self.body(body, build.all_of([live, inside]), ThreadGroup(first, count))
            case ir.Parallel():
                return self._in_safe_order(attrs.evolve(stmt, layout=None), self.pinned or stmt.layout is not None)
        return (visit.map_bodies(stmt, lambda inner: self.body(inner, live, role)),)

    def _in_safe_order(self, loop: ir.Parallel, pinned: bool) -> Body:
        """Iterations that one thread runs may build on each other, so only an axis that is proved apart stays parallel.

        A program can count on that for a fragment, whose element has one owner, and wherever it pins a layout.
        """
        private, inner = private_locals(loop.body), Footprint.of(loop.body).bound
        named = [(access.buffer.root, access) for access in ordered_accesses(loop) if access.buffer]
        read = {root for root, access in named if access.mode is Mode.READ and root not in private}
        found = [access for root, access in named if root in read and (pinned or root.scope is Scope.FRAGMENT)]
        axes = {var: extent for var, extent in zip(loop.vars, loop.extents, strict=True) if ir.static(extent) != 1}
        if not axes or not self.conflicts.across_iterations(found, found, axes, inner):
            return (loop,)
        apart = [var for var in axes if not self.conflicts.across_iterations(found, found, [var], inner)][-1:]
        rest = tuple(var for var in loop.vars if var not in apart)
        body = (ir.Parallel((apart[0],), (axes[apart[0]],), loop.body, loc=loop.loc),) if apart else loop.body
        return serially(ir.Parallel(rest, tuple(axes.get(var, build.ONE) for var in rest), body, loc=loop.loc))

    def _steps(self, stmt: Stmt, role: ThreadGroup) -> Body | None:
        """A statement that threads run differently, but cannot run one after another, in simpler ones."""
        if isinstance(stmt, ir.Parallel):
            return self._shared_out(stmt, role) if self._shows_threads(stmt) else None
        if isinstance(stmt, _Among) or not self._is_per_thread(stmt):
            return None
        match stmt:
            case ir.Shuffle():
                return warps.shuffle(stmt, self.thread, self.threads)
            case ir.Vote():
                steps = warps.vote(stmt, self.thread, self.threads)
                self.locals.update(private_locals(steps))
                return steps
            case ir.If(condition, then, otherwise):
                taken, steps = self._held(condition)
                for chosen, body in ((taken, then), (build.negate(taken), otherwise)):
                    anyone, poll = self._combined("bit_or", chosen)
                    steps += (*poll, ir.If(anyone, (_Among(chosen, body),))) if body else ()
                return steps
            case ir.For(var, extent, body):
                own, steps = self._held(build.cast(extent, INT64))
                (longest, poll), counter = self._combined("max", own), Var(var.name, var.dtype)
                iteration = ir.If(build.lt(build.cast(counter, INT64), own), visit.substitute(body, {var: counter}))
                return *steps, *poll, ir.For(counter, longest, (iteration,))
            case ir.While(condition, body):
                going, start = variable("going", BOOL, condition)
                self.locals.add(going.buffer)
                anyone, poll = self._combined("bit_or", going)
                iteration = ir.If(going, (*body, assign(going, condition)))
                return *start, *poll, ir.While(anyone, (iteration, *poll[1:]))
            case Multiply():
                agreed = {
                    expr: variable("operand", expr.dtype, expr, Scope.SHARED)
                    for expr in visit.operands(stmt)
                    if self.varies(expr)
                }
                once = visit.map_operands(stmt, lambda expr: agreed[expr][0] if expr in agreed else expr)
                return *(step for _, declaration in agreed.values() for step in declaration), once
        held = {expr: self._held(expr) for expr in visit.operands(stmt)}
        return *(step for _, steps in held.values() for step in steps), visit.map_operands(stmt, lambda x: held[x][0])

    def _held(self, expr: Expr) -> tuple[Expr, Body]:
        """An expression that keeps its present value."""
        var = Var("held", expr.dtype)
        return (expr, ()) if expr.pure else (var, (ir.Let(var, expr),))

    def _combined(self, op: str, value: Expr) -> tuple[Expr, Body]:
        total, declaration = variable("overall", value.dtype, 0, Scope.SHARED)
        return total, (*declaration, ir.Atomic(op, total.buffer, (), value))

    def _shows_threads(self, loop: ir.Parallel) -> bool:
        """Whether it matters which thread runs an iteration."""
        outer = {buffer.root for buffer in visit.buffers(loop)}.difference(private_locals(loop.body))
        if not self.locals.isdisjoint(outer) or not self.vars.isdisjoint(visit.free_vars(loop)):
            return True
        return any(isinstance(stmt, ir.Shuffle | ir.Vote) for stmt in visit.walk(loop))

    def _shared_out(self, loop: ir.Parallel, role: ThreadGroup) -> Body:
        """Each thread runs its own iterations: by the layout, or else taking turns."""
        body, layout, round_ = loop.body, loop.layout, Var("round", INT32)
        held = [self._held(build.maximum(build.cast(extent, INT32), 0)) for extent in loop.extents]
        extents = [extent for extent, _ in held]
        if layout is None:
            rounds = build.ceildiv(build.product(extents), role.size)
            position = build.add(build.mul(round_, role.size), build.sub(self.thread, role.first))
            indices = build.unflatten(position, extents)
            inside = [build.lt(position, build.product(extents))]
        else:
            rounds, indices = build.const(layout.register_count), layout.indices(self.thread, round_)
            inside = [
                ThreadGroup(layout.first, layout.thread_count).includes(self.thread),
                *map(build.lt, indices, extents),
            ]
            if layout.replicas > 1:
                body = self._once_among_replicas(body, layout)
        simplify = self.conflicts.facts.counting(round_, rounds).simplify
        values = {var: build.cast(simplify(index), var.dtype) for var, index in zip(loop.vars, indices, strict=True)}
        body, condition = visit.substitute(body, values), simplify(build.all_of(inside))
        body = body if condition is build.TRUE else (ir.If(condition, body),)
        return *(step for _, steps in held for step in steps), ir.For(round_, rounds, body)

    def _once_among_replicas(self, body: Body, layout: ir.Layout) -> Body:
        """The first replica makes an iteration's changes to all but locals, and passes on what atomics return."""
        first = layout.is_first_replica(self.thread)
        leader = layout.owner_of(layout.indices(self.thread, build.ZERO))

        def rule(stmt: Stmt) -> visit.Replacement:
            if isinstance(stmt, ir.Atomic) and stmt.result:
                old, olds = Var("old", stmt.result.dtype), _array(stmt.result, self.threads)
                update = attrs.evolve(stmt, result=old), ir.Store(olds, (self.thread,), old)
                return ir.If(first, update), ir.Let(stmt.result, Load(olds, (leader,)))
            local = isinstance(stmt, ir.Store) and stmt.buffer.scope is Scope.LOCAL
            return ir.If(first, (stmt,)) if isinstance(stmt, ir.Store | ir.Atomic | ir.Print) and not local else None

        return visit.rewrite(body, rule)


def _array(var: Var, threads: int) -> Buffer:
    return Buffer(var.name, (build.const(threads),), var.dtype, Scope.SHARED)


def _with_arrays(body: Body, launch: Launch, varying: set[Buffer]) -> Body:
    """Move each thread's values, locals and made tensors to where every loop that uses them can reach them."""
    loops, thread = visit.find(body, _Each), launch.thread
    bound = Footprint.of(loops).bound
    arrays = {var: _array(var, launch.threads) for loop in loops for var in visit.free_vars(loop) & bound}
    made = {stmt.buffer: stmt for stmt in visit.find(loops, ir.MakeTensor)}
    arrays.update(
        {var: _array(var, launch.threads) for s in made.values() for var in s.address.free & bound - {*arrays}}
    )
    users = collections.Counter(root for loop in loops for root in dict.fromkeys(b.root for b in visit.buffers(loop)))
    confined = {root for loop in loops for root in private_locals(loop.body) if users[root] == 1 and root in varying}

    def save(stmt: Stmt) -> visit.Replacement:
        if isinstance(stmt, ir.Alloc) and stmt.buffer not in confined:
            return ()
        saved = [ir.Store(arrays[var], (thread,), var) for var in visit.bound(stmt) if var in arrays]
        return (stmt, *saved) if saved else None

    def rule(loop: Stmt) -> Stmt | None:
        if not isinstance(loop, _Each):
            return None
        own = {stmt.buffer for stmt in visit.find(loop, ir.MakeTensor)}
        roots = dict.fromkeys(buffer.root for buffer in visit.buffers(loop))
        code = (*(made[root] for root in roots if root in made and root not in own), *loop.body)
        restored = {var: Load(arrays[var], (thread,)) for var in visit.free_vars(code) if var in arrays}
        return _Each(visit.rewrite(visit.substitute(code, restored), save))

    spread = [root for root in users if root in varying and root not in confined]
    return replicated(visit.rewrite(body, rule), spread, thread, launch.threads, Scope.SHARED)
