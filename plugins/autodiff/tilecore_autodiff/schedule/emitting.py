"""From a graph back to statements.

Each value gets a buffer: a fragment, unless a GEMM or an irregular index needs it in shared memory. A step writes over
an operand that nothing reads later, so a loop's accumulator stays one buffer, as it would if written by hand.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Set

import attrs

from tilecore import ir
from tilecore.ir import Body, Buffer, Const, Expr, Load, Scope, Stmt, Var, build, elements, lines, visit
from tilecore.ir.dtypes import BOOL, INT32
from tilecore_autodiff.graph import indexing
from tilecore_autodiff.graph.steps import (
    Call,
    Gemm,
    Loop,
    Map,
    Nest,
    Reduce,
    Scatter,
    Step,
    Steps,
    Take,
    Write,
    is_plain_load,
)
from tilecore_autodiff.graph.traversal import definitions, holds, walk
from tilecore_autodiff.graph.values import (
    AXES,
    Shape,
    element,
    is_positive,
    is_regular,
    is_tensor,
    position,
    uncast,
    whole,
)

#: The most blocks along the second and third axes of a CUDA grid.
_LONGEST_OUTER_AXIS = 65535


def launch_of(nest: Nest, name: str, restages: bool = False) -> ir.Launch:
    """The launch for a nest. It may use new tensors for checkpoints.

    If it `restages`, each GEMM's operands go to shared memory just before it, into buffers that all of them use. That
    is slower, and takes the least room.
    """
    counters = [(var, extent) for var, extent in nest.counters if ir.static(extent) != 1]
    groups = [[each] for each in counters[:2]] + ([counters[2:]] if counters[2:] else [])
    if not groups or any(nest.given.range(build.product(n for _, n in g))[1] > _LONGEST_OUTER_AXIS for g in groups[1:]):
        groups = [counters]
    grid = tuple(
        build.cast(build.product(build.maximum(n, 0) if len(g) > 1 else n for _, n in g), INT32) for g in groups
    )
    blocks = tuple(Var(group[0][0].name if len(group) == 1 else "block", INT32) for group in groups)
    indices: dict[Expr, Expr] = {var: build.ZERO for var, _ in nest.counters}
    for block, group in zip(blocks, groups, strict=True):
        indices |= zip(
            (var for var, _ in group[::-1]), build.unflatten(block, [n for _, n in group[::-1]]), strict=True
        )
    emitter = _Emitter(nest.body, build.flatten(blocks[::-1], grid[::-1]), build.product(grid), restages)
    body = lines.when(nest.condition, emitter.body(nest.body, ()))
    body = (*(ir.Alloc(buffer, loc=nest.loc) for buffer in emitter.buffers), *visit.substitute(body, indices))
    grid = tuple(map(nest.given.simplify, grid))
    return ir.Launch(
        name, grid, blocks, nest.threads, Var("thread", INT32), visit.duplicate(body), nest.when, loc=nest.loc
    )


def _is_scalar_code(step: Step) -> bool:
    """Whether each thread evaluates a step's formulas for itself, outside any parallel loop."""
    return isinstance(step, Loop | Call) or (isinstance(step, Map) and not step.shape and not step.out.dtype.is_float)


def _wants_shared(step: Step) -> dict[Buffer, bool]:
    """For each value that a step itself reads, whether it must be in shared memory."""
    wants = dict.fromkeys(step.operands, isinstance(step, Scatter))
    if isinstance(step, Gemm):
        wants |= {step.a: step.transpose_a or step.a is step.b, step.b: True}
    for load in (load for load in step.loads if load.buffer.scope is Scope.FRAGMENT):
        is_irregular = _is_scalar_code(step) or not is_regular(load, step.shape)
        wants[load.buffer] = wants.get(load.buffer, False) or is_irregular
    return wants


class _Emitter:
    def __init__(self, body: Steps, block: Expr, blocks: Expr, restages: bool) -> None:
        #: The on-chip buffers that the statements use.
        self.buffers: list[Buffer] = []
        self._block, self._blocks, self._restages = block, blocks, restages
        self._stages: dict[Hashable, Buffer] = {}
        self._defined = definitions(body)
        self._read = {value for step in walk(body) for value in step.inputs}
        self._wants: dict[Buffer, set[bool]] = collections.defaultdict(set)
        for step in walk(body):
            for value, is_shared in _wants_shared(step).items():
                is_operand = isinstance(step, Gemm) and value is step.a and is_plain_load(self._defined.get(value))
                if not (restages and isinstance(step, Gemm) and value is not step.c):
                    self._wants[value].add(is_shared or is_operand)
        self._results = {value for step in walk(body) if isinstance(step, Loop) for value in step.results}
        self._homes: dict[Buffer, Buffer] = {}
        self._copies: dict[Buffer, Buffer] = {}  # in shared memory, of values whose homes are fragments
        self._out: list[Stmt] = []

    # Buffers

    def _allocate(self, value: Buffer, scope: Scope) -> Buffer:
        self.buffers.append(Buffer(value.name, value.shape or (build.ONE,), value.dtype, scope))
        return self.buffers[-1]

    def _constant(self, value: Buffer) -> Const | None:
        step = self._defined.get(value)
        return step.value if isinstance(step, Map) and isinstance(step.value, Const) else None

    def _tile(self, value: Buffer, is_shared: bool = False) -> ir.Region:
        if self._constant(value):
            home = self._allocate(value, Scope.SHARED if is_shared else Scope.FRAGMENT)
            self._assign(home, value)
        else:
            home = self._copies.get(value, self._homes[value]) if is_shared else self._homes[value]
        return build.whole(home) if value.dims else build.point(home, (build.ZERO,))

    def _is_reloaded(self, step: Step | None) -> bool:
        return self._restages and step is not None and is_plain_load(step) and all(map(is_tensor, step.inputs))

    def _operand(self, value: Buffer, side: str, is_shared: bool) -> ir.Region:
        step = self._defined.get(value)
        if not self._restages or not (is_shared or self._is_reloaded(step)):
            return self._tile(value, is_shared)
        key = side, value.shape, value.dtype
        stage = self._stages[key] = self._stages.get(key) or self._allocate(
            attrs.evolve(value, name=side), Scope.SHARED
        )
        if isinstance(step, Map) and self._is_reloaded(step):
            self._compute(step, stage)
        else:
            self._assign(stage, value)
        return build.whole(stage)

    def _move(self, home: Buffer, source: Buffer) -> None:
        if source is not home and Scope.LOCAL in (home.scope, source.scope):
            store = ir.Store(home, (build.ZERO,), Load(source, (build.ZERO,)))
            self._out.append(store if home.scope is Scope.LOCAL else lines.loop((1,), lambda _: [store]))
        elif source is not home:
            self._out.append(ir.Copy(build.whole(source), build.whole(home)))

    def _assign(self, home: Buffer, value: Buffer) -> None:
        if (constant := self._constant(value)) is None:
            self._move(home, self._homes[value])
        elif home.scope is Scope.LOCAL:
            self._out.append(ir.Store(home, (build.ZERO,), constant))
        else:
            self._out.append(ir.Fill(build.whole(home), constant))

    def _started(self, value: Buffer, scope: Scope, dead: Set[Buffer], like: Buffer | None = None) -> Buffer:
        """A buffer that holds a value and may be changed: its own, if that is not needed again."""
        if value in dead and value in self._homes and self._homes[value].scope is scope:
            return self._homes[value]
        home = self._allocate(like or value, scope)
        self._assign(home, value)
        return home

    def _publish(self, value: Buffer) -> None:
        if True in self._wants[value] and value in self._homes and self._homes[value].scope is Scope.FRAGMENT:
            self._copies[value] = self._allocate(value, Scope.SHARED)
            self._move(self._copies[value], self._homes[value])

    # Formulas

    def _lowered(self, step: Step, expr: Expr) -> Expr:
        wants = _wants_shared(step)

        def rule(load: Expr) -> Expr | None:
            if not isinstance(load, Load) or is_tensor(load.buffer):
                return None
            if load.buffer.scope is Scope.LOCAL:  # a checkpoint
                return Load(self._homes[load.buffer], (self._block, *load.indices))
            constant = self._constant(load.buffer)
            return constant or elements.load(self._tile(load.buffer, wants[load.buffer]), load.indices)

        return visit.rewrite_exprs(expr, rule)

    def _each(self, step: Step, shape: Shape, exprs: Iterable[Expr], make: Callable[..., Iterable[Stmt]]) -> None:
        """Add a parallel loop over a shape, whose body `make` builds from some formulas."""
        lowered = [self._lowered(step, expr) for expr in exprs]
        where = elements.counters(build.shape_of(shape or (1,)))
        axes = dict(zip(AXES, where, strict=False))
        names, lowered = _with_names(lowered, shape)
        body = visit.substitute((*names, *make(*lowered)), axes)
        self._out.append(ir.Parallel(where, build.shape_of(shape or (1,)), body))

    # Steps

    def body(self, body: Steps, results: Iterable[Buffer], params: Iterable[Buffer] = (), stages: int = 0) -> Body:
        outer, self._out = self._out, []
        last_use = {value: place for place, step in enumerate(body) for value in step.inputs}
        own = {*params, *(out for step in body for out in step.outs)}.difference(results)
        for value in params:
            self._publish(value)
        for place, step in enumerate(body):
            first = len(self._out)
            self._step(step, {value for value in step.inputs & own if last_use[value] == place}, stages)
            for value in step.outs:
                self._publish(value)
            self._out[first:] = visit.as_body(self._out[first:], ir.Stmt(loc=step.loc))
        emitted, self._out = tuple(self._out), outer
        return emitted

    def _step(self, step: Step, dead: Set[Buffer], stages: int) -> None:
        match step:
            case Map(out) if not self._constant(out):
                self._map(step, dead, stages)
            case Reduce(out, op, src, axis):
                self._homes[out] = self._allocate(out, Scope.FRAGMENT)
                self._out.append(ir.Reduce(op, self._tile(src), self._tile(out), axis))
            case Gemm(out, a, b, c):
                tiles = self._operand(a, "left", _wants_shared(step)[a]), self._operand(b, "right", True)
                home = self._started(c, Scope.FRAGMENT, dead - {a, b}) if c else self._allocate(out, Scope.FRAGMENT)
                self._homes[out], clear = home, build.const(c is None)
                gemm = ir.Gemm(*tiles, build.whole(home), step.transpose_a, step.transpose_b, clear, step.policy)
                self._out.append(ir.PreciseGemm(gemm, step.precision) if step.precision else gemm)  # type: ignore[arg-type]
            case Call():
                self._call(step)
            case Scatter(op, lanes, _, indices, _, out, base):
                is_read = any(load.buffer is base for load in step.loads)
                self._homes[out] = self._started(base, Scope.SHARED, set() if is_read else dead)
                is_alone = bool(indexing.invert(indices, lanes, base.dims)) and not indexing.unused_axes(indices, lanes)
                self._update(step, self._homes[out], is_alone)
            case Write():
                self._write(step)
            case Take():
                self._take(step)
            case Loop():
                self._loop(step, dead, stages)

    def _map(self, step: Map, dead: Set[Buffer], stages: int) -> None:
        out = step.out
        if _is_scalar_code(step):
            self._homes[out] = self._allocate(out, Scope.LOCAL)
            self._out.append(ir.Store(self._homes[out], (build.ZERO,), self._lowered(step, step.value)))
            return
        if self._is_reloaded(step) and not self._wants[out] and out not in self._results:
            return  # only GEMMs read it, and each loads it again
        is_prefetched = bool(stages) and is_plain_load(step) and not isinstance(step.value, ir.Op)
        scope = Scope.SHARED if is_prefetched or self._wants[out] == {True} else Scope.FRAGMENT
        spare = [
            self._homes[x.buffer]
            for x in step.loads
            if x.buffer in dead and x.buffer in self._homes and (x.buffer.shape, x.dtype) == (out.shape, out.dtype)
            if all(other is element(x.buffer) for other in step.loads if other.buffer is x.buffer)
        ]
        spare = [home for home in spare if home.scope is scope is Scope.FRAGMENT]
        self._homes[out] = min(spare, key=self.buffers.index) if spare else self._allocate(out, scope)
        self._compute(step, self._homes[out])

    def _compute(self, step: Map, home: Buffer) -> None:
        out = step.out
        load = self._lowered(step, uncast(step.value)) if is_plain_load(step) else None
        if isinstance(load, Load) and (tile := indexing.region_of(load, out.dims)):
            self._out.append(ir.Copy(tile, _squeezed(home)))
        else:
            self._each(step, out.dims, [step.value], lambda value: [ir.Store(home, position(home.dims), value)])

    def _update(self, step: Scatter | Write, buffer: Buffer, is_alone: bool) -> None:
        def update(guard: Expr, value: Expr, *indices: Expr) -> Body:
            indices = indices or (build.ZERO,) * len(buffer.shape)
            if step.op != "set" and not is_alone:
                return lines.when(guard, [ir.Atomic(step.op, buffer, indices, value)])
            new = value if step.op == "set" else build.op(step.op, Load(buffer, indices), value)
            return lines.when(guard, [ir.Store(buffer, indices, new)])

        self._each(step, step.lanes, [step.guard, step.value, *step.indices], update)

    def _write(self, step: Write) -> None:
        home = self._homes.get(source) if (source := whole(uncast(step.value), step.lanes)) else None
        indices = tuple(self._lowered(step, index) for index in step.indices)
        is_direct = step.guard is build.TRUE and all(
            is_tensor(x.buffer) or not x.indices for x in visit.loads(step.indices)
        )
        tile = indexing.region_of(Load(step.tensor, indices), step.lanes) if is_direct else None
        if home and tile and (step.op == "set" or not step.exclusive):
            self._out.append(ir.Copy(_squeezed(home), tile, None if step.op == "set" else step.op))
        else:
            self._update(step, step.tensor, step.exclusive)

    def _take(self, step: Take) -> None:
        out, zero = step.out, build.const(0, step.out.dtype)
        home = self._homes[out] = self._allocate(out, Scope.FRAGMENT)
        where, old = position(out.dims or (1,)), Var("old", out.dtype)

        def take(guard: Expr, *indices: Expr) -> Body:
            read = (
                ir.Atomic("exchange", step.tensor, indices, zero, old)
                if step.clears
                else ir.Let(old, Load(step.tensor, indices))
            )
            return ir.Store(home, where, zero), *lines.when(guard, [read, ir.Store(home, where, old)])

        self._each(step, out.dims, [step.guard, *step.indices], take)

    def _call(self, step: Call) -> None:
        buffers = {name: self._tile(value).buffer for name, value in step.reads}
        for name, value in step.writes:
            old = dict(step.reads).get(name)
            home = self._started(old, Scope.FRAGMENT, set()) if old else self._allocate(value, Scope.FRAGMENT)
            buffers[name] = self._homes[value] = home
        self._out.append(step.stmt(buffers, tuple(self._lowered(step, scalar) for scalar in step.scalars)))

    def _scope_of(self, value: Buffer) -> Scope:
        """Where a loop best keeps a value that it carries."""
        step = self._defined.get(value)
        if value.dims and isinstance(step, Loop):
            return self._scope_of(next(carry.next for carry in step.carries if carry.out is value))
        if not value.dims and not value.dtype.is_float:
            return Scope.LOCAL
        return Scope.SHARED if isinstance(step, Scatter) else Scope.FRAGMENT

    def _loop(self, loop: Loop, dead: Set[Buffer], stages: int) -> None:
        count, extent = Var("count", INT32), self._lowered(loop, loop.extent)
        if not extent.pure and loop.reverse:
            self._out.append(ir.Let(count, extent))
            extent = count
        saves: list[Stmt] = []
        for carry in loop.carries:
            is_spare = carry.init not in loop.captured and loop.operands.count(carry.init) == 1
            home = self._started(carry.init, self._scope_of(carry.next), dead if is_spare else set(), carry.param)
            self._homes[carry.param] = self._homes[carry.out] = home
            if carry.history in self._read:
                saves.append(self._checkpoint(carry.history, home, loop.var))
        stages = stages if loop.is_branch else loop.stages if holds(loop.body, Gemm) and not loop.reverse else 0
        body = self.body(loop.body, loop.results, [carry.param for carry in loop.carries], stages)
        outer, self._out = self._out, [*saves, *body]
        stops = Var("stops", BOOL)
        if loop.proceed:
            self._out.append(ir.Let(stops, build.negate(elements.load(self._tile(loop.proceed), ()))))
        homes = [self._homes[carry.param] for carry in loop.carries]
        for carry, home in zip(loop.carries, homes, strict=True):  # all are read before any is written
            if self._homes.get(carry.next) in homes and self._homes[carry.next] is not home:
                self._copies[carry.out] = self._started(carry.next, home.scope, set())
        for carry, home in zip(loop.carries, homes, strict=True):
            held = self._copies.pop(carry.out, None)
            if held:
                self._move(home, held)
            else:
                self._assign(home, carry.next)
        if loop.proceed:
            self._out.append(ir.If(stops, (ir.Jump("break"),)))
        body, self._out = tuple(self._out), outer
        if loop.is_branch:
            self._out.append(ir.If(is_positive(extent), visit.substitute(body, {loop.var: build.ZERO})))
        else:
            backwards = {loop.var: build.sub(build.sub(extent, 1), loop.var)} if loop.reverse else {}
            self._out.append(ir.For(loop.var, extent, visit.substitute(body, backwards), stages=stages))

    def _checkpoint(self, history: Buffer, home: Buffer, var: Var) -> Stmt:
        tensor = Buffer(history.name, (self._blocks, *history.shape), history.dtype, Scope.GLOBAL)
        self._homes[history], rank = tensor, len(history.shape) - 1
        return lines.loop(home.dims, lambda at: [ir.Store(tensor, (self._block, var, *at[:rank]), Load(home, at))])


def _squeezed(buffer: Buffer) -> ir.Region:
    """All of a buffer, without its axes of one element."""
    axes = tuple(axis for axis, extent in enumerate(buffer.dims) if extent > 1)
    return ir.Region(buffer, (build.ZERO,) * len(buffer.shape), axes, tuple(buffer.shape[axis] for axis in axes))


def _is_own(load: Load, shape: Shape) -> bool:
    return is_regular(Load(attrs.evolve(load.buffer, scope=Scope.FRAGMENT), load.indices), shape)


def _with_names(exprs: list[Expr], shape: Shape) -> tuple[list[Stmt], list[Expr]]:
    """Names for the parts that some formulas use twice, if they are safe to evaluate anywhere, and the formulas."""
    parts = visit.subexpressions(exprs)
    uses = collections.Counter(operand for part in parts for operand in part.operands)
    names, known, unsafe = list[Stmt](), dict[Expr, Expr](), set[Expr]()
    for part in parts:
        may_stray = isinstance(part, Load) and not is_tensor(part.buffer) and not _is_own(part, shape)
        if may_stray or not unsafe.isdisjoint(part.operands):
            unsafe.add(part)
        known[part] = visit.with_operands(part, tuple(known[operand] for operand in part.operands))
        if uses[part] > 1 and part.dtype.is_float and isinstance(part, ir.Op) and part not in unsafe:
            names.append(ir.Let(var := Var("part", part.dtype), known[part]))
            known[part] = var
    return names, [known[expr] for expr in exprs]
