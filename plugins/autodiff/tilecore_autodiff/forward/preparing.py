"""Statements that have no place in a graph, rewritten into those that have. The result means the same.

for k in range(n):                  going = True
    if done: break          ->      for k in range(n):
    work()                              if going:
                                            if done: going = False
                                            if going: work()
"""

from __future__ import annotations

from collections.abc import Mapping, Set

import attrs

from tilecore import ir
from tilecore.analysis import Conflicts, Footprint, Liveness, Site, accesses, leaves_loop, may_return, walk_at
from tilecore.context import PassContext, Target
from tilecore.ir import Body, Buffer, Expr, Scope, Stmt, Var, build, visit
from tilecore.ir.dtypes import BOOL
from tilecore_autodiff.errors import NotDifferentiableError
from tilecore_passes.transforms.privatize_fragments import PrivatizeFragments

_SYNCHRONISATION = "synchronisation that is written by hand has no reverse; the compiler places barriers by itself"
_PLAIN = ir.Store | ir.Let | ir.If | ir.For | ir.Parallel | ir.Copy | ir.Fill
_MOST_LANES = 1024


def prepared(kernel: ir.Kernel, launch: ir.Launch, changing: Set[Buffer]) -> ir.Launch:
    """The launch with no jumps, and with variables of their own for its parallel loops.

    Each statement is a new object, so that its `id` names its place. Those that read the `changing` tensors are
    scalar. Raises `NotDifferentiableError` for a statement that can never be differentiated.
    """
    for stmt in visit.walk(launch.body):
        if reason := _objection(stmt):
            raise NotDifferentiableError(f"{kernel.name} cannot be differentiated: {reason}", stmt.loc)

    def is_kept(stmt: Stmt) -> bool:
        if isinstance(stmt, ir.Copy) and stmt.combine not in (None, "add"):  # each of its updates may be recorded
            return False
        reads = [effect.region for effect in visit.own_effects(stmt) if effect.mode is ir.Mode.READ]
        is_lifted = not stmt.collective or isinstance(stmt, ir.Gemm | ir.Reduce) or hasattr(stmt, "pullback")
        return is_lifted or all(region and region.buffer.root not in changing for region in reads)

    # As on every target, a small fragment that only scalar code uses is a local array.
    (launch,) = PrivatizeFragments()(attrs.evolve(kernel, launches=(launch,)), PassContext(Target("interp"))).launches

    body = visit.rewrite(launch.body, lambda stmt: stmt.body if isinstance(stmt, ir.Async) else None)
    body = visit.rewrite(body, lambda stmt: () if isinstance(stmt, ir.Commit | ir.Wait) else None)
    body = _privatized(kernel, attrs.evolve(launch, body=visit.expanded(body, is_kept)))
    if may_return(body):
        alive = _flag("alive")
        body = ir.Alloc(alive, build.TRUE), *_without_jumps(body, {"return": (alive,)})
    else:
        body = _without_jumps(body, {})
    return attrs.evolve(launch, body=visit.rewrite(body, attrs.evolve))


def independent_loops(kernel: ir.Kernel, launch: ir.Launch) -> set[Var]:
    """The variables of the short serial loops that fill a tile piece by piece, in an order that does not matter."""
    conflicts, found = Conflicts(kernel, launch), set[Var]()
    for loop in visit.find(launch.body, ir.For):
        uses, inner = Footprint.of(loop), accesses(loop.body)
        is_short = 1 < (ir.static(loop.extent) or 0) <= _MOST_LANES and not loop.stages
        is_plain = all(isinstance(stmt, _PLAIN) and not getattr(stmt, "combine", None) for stmt in visit.walk(loop))
        fills = uses.writes(Scope.LOCAL, Scope.SHARED, Scope.FRAGMENT) and not uses.writes(Scope.GLOBAL)
        varying = Footprint.of(loop.body).bound | {launch.thread}
        if is_short and is_plain and fills and not conflicts.across_iterations(inner, inner, [loop.var], varying):
            found.add(loop.var)
    return found


def _objection(stmt: Stmt) -> str | None:
    match stmt:
        case ir.CallExtern(name):
            return f"nothing is known of the external function `{name}`"
        case ir.MakeTensor():
            return "a tensor that is made from an address has no gradient; pass it as a `T.Tensor`"
        case ir.CompareAndSwap():
            return _SYNCHRONISATION
        case ir.Atomic(order=order) if order != "relaxed":
            return _SYNCHRONISATION
        case ir.Sync(None) | ir.SyncWarp() | ir.Commit() | ir.Wait():
            return None
    return _SYNCHRONISATION if stmt.synchronizes else None


def _flag(name: str) -> Buffer:
    return Buffer(name, (), BOOL, Scope.LOCAL)


def _all_set(flags: tuple[Buffer, ...]) -> Expr:
    return build.all_of(ir.Load(flag, ()) for flag in flags)


def _without_jumps(body: Body, flags: Mapping[str, tuple[Buffer, ...]]) -> Body:
    """Each jump clears the flags of its kind, and what follows it runs only while they are set."""
    result: list[Stmt] = []
    for place, stmt in enumerate(body):
        match stmt:
            case ir.Jump(kind):
                return *result, *(ir.Store(flag, (), build.FALSE, loc=stmt.loc) for flag in flags[kind])
            case ir.For() | ir.While():
                result += visit.as_body(_loop_without_jumps(stmt, flags.get("return", ())), stmt)
            case _:
                result.append(visit.map_bodies(stmt, lambda inner: _without_jumps(inner, flags)))
        tests = (flags["return"] if may_return(stmt) else ()) + (flags["continue"] if leaves_loop((stmt,)) else ())
        if tests:
            return *result, ir.If(_all_set(tests), _without_jumps(body[place + 1 :], flags), loc=stmt.loc)
    return tuple(result)


def _loop_without_jumps(loop: ir.For | ir.While, alive: tuple[Buffer, ...]) -> Body:
    going, this_time = _flag("going"), _flag("this_time")
    jumps = leaves_loop(loop.body)
    body = _without_jumps(loop.body, {"return": alive, "break": (going, this_time), "continue": (this_time,)})
    body = (ir.Alloc(this_time, build.TRUE), *body) if jumps else body
    test = _all_set(((going,) if jumps else ()) + (alive if may_return(loop) else ()))
    if isinstance(loop, ir.While):  # its condition becomes a variable, which the lifter can read before an iteration
        again = ir.Store(going, (), build.all_of([test, loop.condition]))
        return ir.Alloc(going, loop.condition), ir.While(ir.Load(going, ()), (*body, again))
    if test is build.TRUE:
        return (attrs.evolve(loop, body=body),)
    return ir.Alloc(going, build.TRUE), attrs.evolve(loop, body=(ir.If(test, body),), stages=0)


def _privatized(kernel: ir.Kernel, launch: ir.Launch) -> Body:
    """The body, in which each parallel loop allocates the local arrays that it only uses within an iteration."""
    liveness, private = Liveness(launch.body), dict[int, list[Buffer]]()
    outside = Footprint.of(visit.rewrite(launch.body, lambda stmt: () if isinstance(stmt, ir.Parallel) else None))
    loops = [Footprint.of(loop) for loop in visit.find(launch.body, ir.Parallel)]
    for stmt, site in walk_at(launch.body, Site.of(kernel, launch)):
        uses = Footprint.of(stmt)
        if not isinstance(stmt, ir.Parallel) or any(isinstance(outer, ir.Parallel) for outer in site.enclosing):
            continue
        written = [root for root in visit.buffers(stmt) if root.scope is Scope.LOCAL and root in uses.written]
        for root in (root for root in written if root not in uses.declared):
            is_read_first = Liveness(stmt.body).is_live_before(root, (0,))
            is_read_later = root in outside.read and liveness.is_live_after(root, site.position)
            is_only_here = root not in outside.touched and sum(root in each.touched for each in loops) == 1
            if is_only_here or not (is_read_first or is_read_later):
                private.setdefault(id(stmt), []).append(root)
            elif root.dtype.is_float:
                raise NotDifferentiableError(
                    f"{kernel.name} cannot be differentiated: `{root.name}` is carried through this parallel loop, so "
                    "its value depends on which thread runs each iteration; use a reducer, or a loop over the thread's "
                    "own elements",
                    stmt.loc,
                )

    def renamed(body: Body) -> Body:
        return tuple(own(stmt) if id(stmt) in private else visit.map_bodies(stmt, renamed) for stmt in body)

    def own(loop: Stmt) -> Stmt:
        fresh = {root: attrs.evolve(root) for root in private[id(loop)]}
        return visit.map_bodies(loop, lambda body: (*map(ir.Alloc, fresh.values()), *visit.substitute(body, fresh)))

    return renamed(launch.body)
