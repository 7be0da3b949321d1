"""Reverse-mode differentiation of one block's graph.

The backward graph is the forward one without its writes, and then each step's rule, last step first. A read of a
tensor becomes an addition to its gradient, and a write becomes a read. A loop becomes a loop that counts down, which
runs the body again from a checkpoint and then sweeps it. All of that is always right. Simplification then drops what
is not needed, which for most kernels is every checkpoint and most of the forward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set

import attrs

from tilecore import ir
from tilecore.ir import Buffer, Expr, Load, Var, build, visit
from tilecore.ir.dtypes import BFLOAT16, INT32
from tilecore.ir.lines import without
from tilecore_autodiff.errors import NotDifferentiableError
from tilecore_autodiff.graph import indexing
from tilecore_autodiff.graph.building import Builder
from tilecore_autodiff.graph.steps import (
    Call,
    Carry,
    Gemm,
    Loop,
    Map,
    Recall,
    Reduce,
    Scatter,
    Step,
    Steps,
    Take,
    Write,
    is_plain_load,
)
from tilecore_autodiff.graph.traversal import definitions, holds, rewrite, twins, without_writes
from tilecore_autodiff.graph.values import UNBOUNDED, Indices, Shape, element, is_tensor, new_value, position, wide
from tilecore_autodiff.reverse import formulas
from tilecore_autodiff.reverse.activity import Activity

_EXTREMES = ("max", "min", "nan_max", "nan_min")


@attrs.frozen
class Setting:
    """What the sweep of a launch needs to know of the program around it."""

    name: str
    active: Activity
    #: The tensor that holds the gradient of each root tensor and scalar parameter, where one is wanted.
    gradients: Mapping[Buffer | Var, Buffer]
    #: The root tensors whose gradients a write must clear, since what it overwrote has a gradient of its own.
    cleared: Set[Buffer]
    #: The root tensors that no later write changes, so that the backward pass can read this launch's result.
    final: Set[Buffer]
    #: Whether tiles reach past the data. What is computed there may be NaN, and must not spread by a zero gradient.
    is_ragged: bool
    #: Adds the steps for statements that use some values as buffers. Returns the value that each buffer ends with.
    lift: Callable[[Builder, ir.Body, Iterable[Buffer]], Mapping[Buffer, Buffer]]


def backward(body: Steps, setting: Setting) -> Steps:
    """The steps that turn the gradients of the tensors that a block writes into those of the tensors that it reads."""
    sweep = _Sweep(setting, Builder(), {}, {}, set())
    sweep.run(rewrite(body, _with_checkpoints))
    return rewrite(sweep.out.steps, _as_saved)


def _with_checkpoints(step: Step) -> Steps | None:
    if not isinstance(step, Loop) or step.is_branch or step.bound is UNBOUNDED:
        return None

    def history(value: Buffer) -> Buffer:
        return Buffer(f"{value.name}_history", (step.bound, *value.shape), value.dtype, ir.Scope.LOCAL)

    return (attrs.evolve(step, carries=tuple(attrs.evolve(c, history=history(c.param)) for c in step.carries)),)


def _as_saved(step: Step) -> Steps | None:
    """What the forward pass recorded or saved is read, and not computed again."""
    if isinstance(step, Recall | Map):
        return (Map(step.out, step.value, loc=step.loc),)
    if not isinstance(step, Loop):
        return None
    carries = tuple(attrs.evolve(c, out=attrs.evolve(c.out), known=None) if c.known else c for c in step.carries)
    return attrs.evolve(step, carries=carries), *(Map(c.out, c.known, loc=step.loc) for c in step.carries if c.known)


@attrs.frozen
class _Sweep:
    setting: Setting
    out: Builder
    #: The gradient that each value has got so far.
    adjoints: dict[Buffer, Buffer]
    defined: dict[Buffer, Step]
    #: The values in which some elements are made infinite, as hidden scores are.
    masked: set[Buffer]

    def run(self, body: Steps) -> None:
        self.setting.active.spread(body)
        self.defined.update(definitions(body))
        for step in body:
            start = step.c if isinstance(step, Gemm) else step.base if isinstance(step, Scatter) else None
            if start in self.masked or any(formulas.may_be_infinite(expr, self.masked) for expr in step.formulas):
                self.masked.update(step.outs)
            for carry in step.carries if isinstance(step, Loop) else ():
                if carry.init in self.masked:  # as a running maximum starts
                    self.masked.update((carry.param, carry.out))
        self.out.extend(without_writes(body))
        for step in reversed(body):
            self.out.loc = step.loc
            if isinstance(step, Loop):
                if holds(step.body, Write) or not self.adjoints.keys().isdisjoint(step.outs):
                    self._loop(step)
            elif isinstance(step, Write):
                self._write(step)
            elif not self.adjoints.keys().isdisjoint(step.outs):
                self._step(step)

    def _refusal(self, reason: str) -> NotDifferentiableError:
        return NotDifferentiableError(f"{self.setting.name} cannot be differentiated: {reason}", self.out.loc)

    def _adjoint(self, value: Buffer) -> Buffer:
        return self.adjoints.get(value) or self.out.zeros(f"d_{value.name}", value.dims, wide(value.dtype))

    def _gradient_of(self, tensor: Buffer) -> Buffer:
        """The gradient of a tensor, through the same view."""
        root = self.setting.gradients[tensor.root]
        if tensor.base and tensor.base.strides:
            raise self._refusal(f"`{tensor.name}` is a view of a tensor with strides")
        return attrs.evolve(tensor, name=root.name, dtype=root.dtype, base=root) if tensor.base else root

    def _give(self, source: Load | Var, lanes: Shape, guard: Expr, share: Expr) -> None:
        """Add to the gradient of an element or a scalar, at each position of `lanes` where the guard holds."""
        if source not in self.setting.active:
            return
        if isinstance(source, Var):
            self.out.accumulate(self.setting.gradients[source], lanes, guard, (build.ZERO,), share)
        elif is_tensor(source.buffer):
            self.out.accumulate(self._gradient_of(source.buffer), lanes, guard, source.indices, share)
        else:
            old = self._adjoint(source.buffer)
            new = self.out.update(old, "add", lanes, guard, source.indices, build.cast(share, old.dtype))
            self.adjoints[source.buffer] = new

    def _give_all(self, value: Buffer, share: Expr) -> None:
        self._give(element(value), value.dims, build.TRUE, share)

    def _formula(self, expr: Expr, lanes: Shape, guard: Expr, gradient: Expr, result: Buffer | None = None) -> None:
        known = {expr: element(result)} if result else {}
        is_active = self.setting.active.__contains__
        for source, test, share in formulas.pullback(expr, gradient, is_active, known, self.masked):
            if self.setting.is_ragged and not set(visit.loads([share])) <= set(visit.loads([gradient])):
                share = build.select(build.eq(gradient, 0), 0, share)
            self._give(source, lanes, build.all_of([guard, test]), share)

    def _step(self, step: Step) -> None:
        g = element(self._adjoint(step.outs[0]))
        match step:
            case Map(out, value):
                self._formula(value, out.dims, build.TRUE, g, out)
            case Recall(out, _, source, indices):
                self._give(Load(source, indices), out.dims, build.TRUE, g)
            case Reduce():
                self._reduce(step, g.buffer)
            case Gemm():
                self._gemm(step, g.buffer)
            case Scatter():
                self._scatter(step, g.buffer)
            case Call():
                self._call(step)

    def _reduce(self, step: Reduce, adjoint: Buffer) -> None:
        shape, x = step.src.dims, element(step.src)
        share: Expr = Load(adjoint, without(position(shape), step.axis))

        def total(op: str, value: Expr) -> Expr:
            return self.out.reduce(f"d_{step.src.name}", op, shape, build.cast(value, share.dtype), [step.axis])

        if step.op in _EXTREMES:  # equal extremes share it, as in `torch.amax`
            is_chosen = build.eq(x, Load(step.out, without(position(shape), step.axis)))
            share = build.select(is_chosen, build.op("div", share, total("add", is_chosen)), 0)
        elif step.op == "mul":  # the product of the others, with no division by zero
            is_zero = build.eq(x, 0)
            factor = build.cast(build.select(is_zero, 1, x), share.dtype)
            others_have_no_zero = build.eq(total("add", is_zero), build.cast(is_zero, share.dtype))
            share = build.select(
                others_have_no_zero, build.mul(share, build.op("div", total("mul", factor), factor)), 0
            )
        self._give_all(step.src, share)

    def _gemm(self, step: Gemm, adjoint: Buffer) -> None:
        types = {operand.dtype for operand in (step.a, step.b) if operand.dtype.is_float and operand.dtype.bits >= 16}
        dtype = BFLOAT16 if not types else types.pop() if len(types) == 1 else adjoint.dtype

        def operand(value: Buffer) -> Buffer:
            x: Expr = element(value)
            if self.setting.is_ragged and value is not adjoint and not is_plain_load(self.defined.get(value)):
                x = build.select(build.op("isnan", x), 0, x)
            return self.out.map(value.name, value.dims, build.cast(x, dtype))

        g, a, b = operand(adjoint), operand(step.a), operand(step.b)
        flip_a, flip_b = step.transpose_a, step.transpose_b
        products = (
            (step.a, (b, g, None, flip_b, True) if flip_a else (g, b, None, False, not flip_b)),
            (step.b, (g, a, None, True, flip_a) if flip_b else (a, g, None, not flip_a, False)),
        )
        for value, operands in products:
            if value in self.setting.active:
                out = new_value(f"d_{value.name}", value.dims, wide(dtype))
                self._give_all(value, element(self.out.add(Gemm(out, *operands, precision=step.precision)).out))
        if step.c:
            self._give_all(step.c, element(adjoint))

    def _scatter(self, step: Scatter, adjoint: Buffer) -> None:
        lanes, guard, indices = step.lanes, step.guard, step.indices
        own: Expr = Load(adjoint, indices)
        kept: Expr = element(adjoint)

        def tally(start: Expr, op: str, test: Expr, value: Expr) -> Buffer:
            return self.out.update(self.out.map("tally", adjoint.dims, start), op, lanes, test, indices, value)

        if step.op == "set":
            if indexing.invert(indices, lanes, adjoint.dims) and not indexing.unused_axes(indices, lanes):
                kept = element(self.out.update(adjoint, "set", lanes, guard, indices, build.const(0, adjoint.dtype)))
            else:  # of the lanes that store to one element, which must all store the same, one gets its gradient
                lane = build.flatten(position(lanes), lanes)
                last = tally(build.const(-1), "max", guard, lane)
                guard = build.all_of([guard, build.eq(Load(last, indices), lane)])
                kept = build.select(build.lt(element(last), 0), kept, 0)
        elif step.op in _EXTREMES:
            held = self.out.map("update", lanes, build.select(guard, step.value, 0))
            guard = build.all_of([guard, build.eq(element(held), Load(step.out, indices))])
            stays = build.eq(element(step.base), element(step.out))
            ties = tally(build.cast(stays, adjoint.dtype), "add", guard, build.const(1, adjoint.dtype))
            own = build.op("div", own, Load(ties, indices))
            kept = build.select(stays, build.op("div", kept, element(ties)), 0)
        elif step.op != "add":
            raise self._refusal(f"updates by `{step.op}` at indices that are computed have no rule")
        self._formula(step.value, lanes, guard, own)
        self._give_all(step.base, kept)

    def _write(self, step: Write) -> None:
        root, setting = step.tensor.root, self.setting
        clears, guard = step.op == "set" and root in setting.cleared, step.guard
        if root not in setting.gradients or not (clears or setting.active.reaches(step.value)):
            return
        if step.op in _EXTREMES and root in setting.final:
            clears, guard = True, build.all_of([guard, build.eq(step.value, Load(step.tensor, step.indices))])
        elif step.op not in ("set", "add"):
            raise self._refusal(f"an atomic `{step.op}` has a rule only if it is an extreme that nothing later changes")
        gradient = self._gradient_of(step.tensor)
        if root in setting.cleared:
            out = new_value(gradient.name, step.lanes, gradient.dtype)
            adjoint = self.out.add(Take(out, gradient, guard, step.indices, clears)).out
        else:
            adjoint = self.out.map(gradient.name, step.lanes, build.select(guard, Load(gradient, step.indices), 0))
        self._formula(step.value, step.lanes, guard, build.cast(element(adjoint), wide(step.value.dtype)))

    def _call(self, step: Call) -> None:
        if any(map(self.setting.active.reaches, step.scalars)):
            raise self._refusal("a `pullback` gives gradients to tiles alone, but a scalar operand needs one")
        reads, writes = dict(step.reads), dict(step.writes)
        stmt = step.stmt({**writes, **reads}, step.scalars)
        if isinstance(stmt, ir.Scan):

            def reversed_sum(buffers: Mapping[str, Buffer], _: Indices) -> ir.Stmt:
                return ir.Scan(
                    "add", build.whole(buffers["src"]), build.whole(buffers["dst"]), stmt.axis, not stmt.reverse
                )

            adjoint = self.adjoints[writes["dst"]]
            sums = self.out.add(Call(reversed_sum, (("src", adjoint),), (("dst", attrs.evolve(adjoint)),)))
            return self._give_all(reads["src"], element(sums.outs[0]))
        after = {name: self._adjoint(value) for name, value in writes.items() if value.dtype.is_float}
        before = {
            name: new_value(f"d_{v.name}", v.dims, wide(v.dtype)) for name, v in reads.items() if v.dtype.is_float
        }
        tiles = [{name: build.whole(value) for name, value in each.items()} for each in (after, before)]
        rule = visit.as_body(stmt.pullback(*tiles), stmt)  # type: ignore[attr-defined]
        left = self.setting.lift(self.out, rule, (*step.operands, *step.outs, *after.values()))
        for name, value in before.items():
            if value in left:
                self._give_all(reads[name], element(left[value]))
            elif reads[name] in self.setting.active:
                raise self._refusal(f"the `pullback` of {type(stmt).__name__} gives `{name}` no gradient")
        return None

    def _loop(self, loop: Loop) -> None:
        """The backward loop carries the gradient of each carried value, and a sum for each value from outside."""
        active = self.setting.active
        fresh = twins([loop])
        twin: Loop = visit.substitute(loop, fresh)
        inner = _Sweep(self.setting, Builder(loop.loc), {}, self.defined, self.masked)
        for copy, state in zip(twin.carries, self._restored(loop, twin.var, inner.out), strict=True):
            inner.out.add(Map(copy.param, state))
        self.masked.update(fresh[carry.param] for carry in loop.carries if carry.param in self.masked)
        pairs = [(carry, copy) for carry, copy in zip(loop.carries, twin.carries, strict=True) if carry.out in active]
        active.add(copy.param for _, copy in pairs)
        self.defined.update(definitions(inner.out.steps))
        outer = [value for value in self.defined if value in loop.captured and value in active]
        inits = [*(self._adjoint(carry.out) for carry, _ in pairs), *map(self._adjoint, outer)]
        params = [attrs.evolve(init) for init in inits]
        inner.adjoints.update(zip(outer, params[len(pairs) :], strict=True))
        active.spread(twin.body)
        for (_, copy), param in zip(pairs, params, strict=False):
            inner._give_all(copy.next, element(param))
        inner.run(twin.body)
        nexts = [inner._adjoint(value) for value in (*(copy.param for _, copy in pairs), *outer)]
        carries = [
            Carry(init, param, after, attrs.evolve(init), is_sum=place >= len(pairs))
            for place, (init, param, after) in enumerate(zip(inits, params, nexts, strict=True))
        ]
        self.out.loc = loop.loc
        self.out.add(
            Loop(twin.var, loop.extent, loop.bound, tuple(carries), inner.out.steps, loop.stages, reverse=True)
        )
        self.adjoints.update(zip(outer, (carry.out for carry in carries[len(pairs) :]), strict=True))
        for (carry, _), own in zip(pairs, carries, strict=False):
            self._give_all(carry.init, element(own.out))

    @staticmethod
    def _restored(loop: Loop, var: Var, out: Builder) -> list[Expr]:
        """What a loop carried into iteration `var`. One with no bound has no checkpoints, so it runs again."""
        if loop.is_branch:
            return [element(carry.init) for carry in loop.carries]
        if loop.bound is not UNBOUNDED:
            return [Load(c.history, (var, *position(c.param.dims))) for c in loop.carries if c.history]
        unknown = tuple(attrs.evolve(carry, known=None) for carry in loop.carries)
        again = without_writes((attrs.evolve(loop, extent=build.cast(var, INT32), carries=unknown),))
        fresh = twins(again)
        out.extend(visit.substitute(again, fresh))
        return [element(fresh[carry.out]) for carry in loop.carries]
