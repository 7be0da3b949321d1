"""Every thread of a block must reach each barrier, shuffle and vote, so control flow around them becomes predicates.

    if t < 64:                 taken = t < 64
        S[t] = x               if taken: S[t] = x
        sync()          ->     sync()
        y = S[63 - t]          y = S[63 - t]
        Y[t] = y               if taken: Y[t] = y

No expression can trap in WGSL, so a name is simply computed by all. A loop whose count differs between threads goes on
while any thread is in it, and a jump that only some threads take clears a flag. Roles run one after another.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import attrs

from tilecore.analysis import ThreadGroup, Uniformity, leaves_loop, may_return
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Alloc,
    Assume,
    Atomic,
    Body,
    Buffer,
    Expr,
    For,
    If,
    Jump,
    Kernel,
    Launch,
    Let,
    Load,
    LoopKind,
    MakeTensor,
    Scope,
    Shuffle,
    Stmt,
    Store,
    Sync,
    SyncWarp,
    Threads,
    Var,
    Vote,
    While,
    build,
    visit,
)
from tilecore.ir.dtypes import BOOL, UINT32
from tilecore_webgpu.nodes import AnyThread


@attrs.frozen
class Converge:
    """Bring all of a block's threads to each barrier, shuffle and vote, with predicates in the place of branches."""

    name = "webgpu-converge"
    phase = Phase.FINISH
    before = ("lower-division",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, _converged)


def _converged(launch: Launch) -> Body:
    def plainer(stmt: Stmt) -> visit.Replacement:
        if isinstance(stmt, Threads):
            return If(ThreadGroup(stmt.first, stmt.count).includes(launch.thread), stmt.body)
        return Sync() if isinstance(stmt, Sync | SyncWarp) else None

    body = visit.rewrite(launch.body, plainer)
    if not any(map(_meets, body)):
        return body
    uniformity = Uniformity.of(attrs.evolve(launch, body=body))
    if not _returns_apart(body, uniformity):
        return tuple(_Predicator(uniformity, None).body(body, build.TRUE, None))
    alive = _flag("alive")
    return Store(alive.buffer, (), build.TRUE), *_Predicator(uniformity, alive).body(body, alive, None)


def _meets(stmt: Stmt) -> bool:
    return any(isinstance(each, Sync | Shuffle | Vote) for each in visit.walk(stmt))


def _returns_apart(body: Body, uniformity: Uniformity) -> bool:
    inner = (stmt for stmt in body if may_return(stmt))
    return any(uniformity.diverges(x) or any(_returns_apart(b, uniformity) for b in visit.bodies(x)) for x in inner)


def _flag(name: str) -> Load:
    return Load(Buffer(name, (), BOOL, Scope.LOCAL), ())


class _Loop(NamedTuple):
    """The flags of a predicated loop: whether a thread is still in it, and whether it is still in this iteration."""

    looping: Load
    iterating: Load


class _Predicator:
    def __init__(self, uniformity: Uniformity, alive: Load | None) -> None:
        self.uniformity, self.alive = uniformity, alive

    def varies(self, expr: Expr, active: Expr) -> bool:
        """Idle threads skip stores and take no care over races, so they may load other values than the rest do."""
        return self.uniformity.varies(expr) or (active is not build.TRUE and not expr.pure)

    def body(self, body: Body, active: Expr, loop: _Loop | None) -> Iterator[Stmt]:
        """The code, for the threads in which `active` holds. `loop` is the innermost, if that is predicated."""
        for stmt in body:
            yield from visit.as_body(self.statement(stmt, active, loop), stmt)

    def statement(self, stmt: Stmt, active: Expr, loop: _Loop | None) -> Iterator[Stmt]:
        clears_flag = (self.alive and may_return(stmt)) or (loop and leaves_loop((stmt,)))
        if not (_meets(stmt) or clears_flag or leaves_loop((stmt,))):
            yield from self.alone(stmt, active)
            return
        match stmt:
            case Jump(kind) if clears_flag:
                flags = (self.alive,) if kind == "return" else loop if kind == "break" else (loop and loop.iterating,)
                yield If(active, tuple(Store(flag.buffer, (), build.FALSE) for flag in flags or () if flag))
            case If(condition, then, otherwise) if self.varies(condition, active):
                yield Let(taken := Var("taken", BOOL), condition)
                yield from self.body(then, build.all_of([active, taken]), loop)
                yield from self.body(otherwise, build.all_of([active, build.negate(taken)]), loop)
            case If():
                yield visit.map_bodies(stmt, lambda inner: self.body(inner, active, loop))
            case For() | While() if self.is_ragged(stmt, active):
                yield from self.ragged_loop(stmt, active)
            case For() | While():
                yield visit.map_bodies(stmt, lambda inner: self.body(inner, active, None))
            case Vote():
                yield from _as_ballots(stmt, active)
            case _:
                yield stmt

    def alone(self, stmt: Stmt, active: Expr) -> Iterator[Stmt]:
        """A statement for which no thread needs the others."""
        if isinstance(stmt, Let) and self.varies(stmt.value, active):
            self.uniformity = self.uniformity.with_varying([stmt.var])
        if active is build.TRUE or isinstance(stmt, Let | Alloc):
            yield stmt
        elif isinstance(stmt, Atomic) and stmt.result:
            held, own = Buffer("previous", (), stmt.result.dtype, Scope.LOCAL), Var("previous", stmt.result.dtype)
            yield If(active, (attrs.evolve(stmt, result=own), Store(held, (), own)))
            yield Let(stmt.result, Load(held, ()))
        elif isinstance(stmt, MakeTensor):
            yield stmt
        elif not isinstance(stmt, Assume):
            yield If(active, (stmt,))

    def is_ragged(self, loop: For | While, active: Expr) -> bool:
        if active is build.TRUE:
            return self.uniformity.diverges(loop) or any(map(self.uniformity.varies, visit.operands(loop)))
        return isinstance(loop, While) or self.varies(loop.extent, active) or leaves_loop(loop.body) or may_return(loop)

    def ragged_loop(self, stmt: For | While, active: Expr) -> Iterator[Stmt]:
        loop, alive = _Loop(_flag("looping"), _flag("iterating")), self.alive or build.TRUE
        yield Store(loop.looping.buffer, (), active)
        if isinstance(stmt, For):
            yield Let(count := Var("count", stmt.extent.dtype), stmt.extent)
        going = build.all_of(
            [loop.looping, alive, build.lt(stmt.var, count) if isinstance(stmt, For) else stmt.condition]
        )
        anyone = Var("anyone", BOOL)
        body = (
            Store(loop.looping.buffer, (), going),
            AnyThread(anyone, loop.looping) if _meets(stmt) else Let(anyone, loop.looping),
            If(build.negate(anyone), (Jump("break"),)),
            Store(loop.iterating.buffer, (), loop.looping),
            *self.body(stmt.body, build.all_of([loop.iterating, alive]), loop),
        )
        if isinstance(stmt, For):
            yield For(stmt.var, build.greatest(stmt.var.dtype), body, LoopKind.ROLLED)
        else:
            yield While(build.TRUE, body)


def _as_ballots(vote: Vote, active: Expr) -> Iterator[Stmt]:
    """A vote that all threads make, with no mask, in which only the active ones count."""
    lanes, present = Var("lanes", UINT32), Var("present", UINT32)
    mask = build.const(-1, UINT32) if vote.mask is None else build.cast(vote.mask, UINT32)
    if vote.kind == "match":
        yield from (Vote(lanes, "match", vote.value), Vote(present, "ballot", active))
        mask = build.op("bit_and", mask, present)
    else:
        yield Vote(
            lanes, "ballot", build.all_of([active, build.negate(vote.value) if vote.kind == "all" else vote.value])
        )
    counted = build.op("bit_and", lanes, mask)
    yield Let(vote.result, {"any": build.ne(counted, 0), "all": build.eq(counted, 0)}.get(vote.kind, counted))
