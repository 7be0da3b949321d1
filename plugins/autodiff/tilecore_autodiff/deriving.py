"""A whole kernel's derivative: its launches are differentiated last to first, and meet in the tensors' gradients."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence, Set

import attrs

from tilecore import ir
from tilecore.analysis import Definitions, Footprint
from tilecore.ir import Buffer, Expr, Var, build, visit
from tilecore.ir.dtypes import INT32
from tilecore.ir.simplify import Facts
from tilecore_autodiff.forward.lifting import Lifter
from tilecore_autodiff.forward.preparing import independent_loops, prepared
from tilecore_autodiff.forward.records import Records, with_outputs_reused
from tilecore_autodiff.forward.telescoping import telescoped
from tilecore_autodiff.graph import indexing
from tilecore_autodiff.graph.building import Builder
from tilecore_autodiff.graph.overlaps import writes_in
from tilecore_autodiff.graph.simplifying import simplified
from tilecore_autodiff.graph.steps import Nest, Step, Write
from tilecore_autodiff.graph.traversal import rewrite, walk_within
from tilecore_autodiff.graph.values import is_tensor, over, wide
from tilecore_autodiff.reverse.activity import Activity
from tilecore_autodiff.reverse.sweep import Setting, backward
from tilecore_autodiff.schedule import planning
from tilecore_autodiff.schedule.storing import flat_pass, with_storage


@attrs.frozen
class Derivative:
    """The launches of both passes, and the tensors that they add to the kernel's."""

    #: The kernel's own launches, which also fill the `records`.
    forward: tuple[ir.Launch, ...]
    backward: tuple[ir.Launch, ...]
    records: tuple[Buffer, ...]
    #: The gradients that come in, by result, and those that go out, by input.
    incoming: Mapping[Buffer, Buffer]
    outgoing: Mapping[Buffer | Var, Buffer]
    #: The inputs that no result depends on in a way that has a derivative.
    unreached: tuple[Buffer | Var, ...]


def tensors_of(launches: Iterable[ir.Launch]) -> list[Buffer]:
    """The root tensors that some launches use, in order of appearance."""
    return list(dict.fromkeys(b.root for launch in launches for b in visit.buffers(launch.body) if is_tensor(b)))


def size_facts(kernel: ir.Kernel) -> Facts:
    return Facts().assuming(build.all_of(build.le(0, size) for size in kernel.sizes))


def gradient_like(of: Buffer | Var, dtype: ir.DType | None = None, suffix: str = "") -> Buffer:
    shape = of.shape if isinstance(of, Buffer) else (build.ONE,)
    return Buffer(f"d{of.name}{suffix}", shape, dtype or of.dtype, ir.Scope.GLOBAL, loc=getattr(of, "loc", None))


def derive(kernel: ir.Kernel, wrt: Sequence[Buffer | Var], results: Sequence[Buffer], shared_bytes: int) -> Derivative:
    """The derivative of some results with respect to some inputs, for blocks that have so much shared memory."""
    given, host = size_facts(kernel), {*kernel.sizes, *(param for param in kernel.params if isinstance(param, Var))}
    uses = [Footprint.of(launch.body) for launch in kernel.launches]
    changing = [
        {root for later in uses[k:] for root in later.written if root and is_tensor(root)} for k in range(len(uses))
    ]
    names = {param.name for param in (*kernel.params, *kernel.scratch)}
    lifted = [_lift(kernel, launch, own, host, names) for launch, own in zip(kernel.launches, changing, strict=True)]
    may_hold_bits = [
        root for each in uses for root in each.read if root and is_tensor(root) and not root.dtype.is_float
    ]
    nests = _leading_to([*results, *may_hold_bits], [nest for nest, _ in lifted])
    active = Activity(wrt)
    for k, (_, records) in enumerate(lifted):
        nests[k] = simplified(telescoped(records.with_results_saved(nests[k])))
        active.spread(nests[k].body)
        active.check_bits(kernel.name, nests[k].body)

    read = {root for nest in nests for step in nest.body for root in step.inputs}
    cleared = _cleared(nests, active, wrt, changing)
    writes = collections.Counter(placed.write.tensor.root for placed in writes_in(nests))
    intact = {result for result in results if writes[result] == 1 and result not in cleared and result.dtype.bits >= 16}
    nests = [with_outputs_reused(nest, intact) for nest in nests]
    incoming = {result: gradient_like(result, suffix="_out" if result in wrt else "") for result in results}
    outgoing = {each: gradient_like(each) for each in wrt}
    inner = [t for t in tensors_of(kernel.launches) if t in active and (t in read or t in cleared) and t not in wrt]
    totals: dict[Buffer | Var, Buffer] = {t: gradient_like(t, wide(t.dtype), "_sum") for t in (*wrt, *inner)}
    gradients: dict[Buffer | Var, Buffer] = {**{t: g for t, g in incoming.items() if t in active}, **totals}

    parts = [flat_pass(totals[t], g, "add", given) for t, g in incoming.items() if t in totals]
    for k, nest in reversed(list(enumerate(nests))):
        final = set(changing[k]).difference(*changing[k + 1 :])
        lift = functools.partial(_lift_rule, kernel.launches[k], nest, host)
        setting = Setting(kernel.name, active, gradients, cleared, final, _is_ragged(nest), lift)
        parts += planning.scheduled(
            simplified(attrs.evolve(nest, body=backward(nest.body, setting))), host, shared_bytes
        )
    reached = {placed.write.tensor.root for placed in writes_in(parts)}
    parts = with_storage(parts, {total: outgoing.get(t) for t, total in totals.items()}, given)
    launches = tuple(planning.launches(parts, f"{kernel.name}_backward", shared_bytes))

    used = set(tensors_of(launches))
    forward = tuple(records.recording(used) or own for (_, records), own in zip(lifted, kernel.launches, strict=True))
    kept = tuple(tensor for _, records in lifted for tensor in records.tensors if tensor in used)
    return Derivative(forward, launches, kept, incoming, outgoing, tuple(t for t in wrt if totals[t] not in reached))


def _lift(
    kernel: ir.Kernel, own: ir.Launch, changing: Set[Buffer], host: Set[Var], taken: set[str]
) -> tuple[Nest, Records]:
    """A launch's graph. A block index that is taken apart, as a head is by `h // group`, becomes two counters."""
    launch, given = prepared(kernel, own, changing), size_facts(kernel)
    blocks = tuple((block, build.cast(extent, INT32)) for block, extent in zip(launch.blocks, launch.grid, strict=True))
    operands = [expr for stmt in visit.walk(launch.body) for expr in visit.operands(stmt)]
    divisors = indexing.divisors(Definitions.of(launch.body).resolve(tuple(operands)), blocks, given)
    counters, names, origins = list[tuple[Var, Expr]](), dict[Expr, Expr](), dict[Expr, Expr]()
    for block, extent in blocks:
        by, low, high = divisors.get(block, 1), Var(f"{block.name}_low", INT32), Var(block.name, INT32)
        counters += [(low, build.lift(by))] if by > 1 else []
        counters.append((high, given.simplify(build.floordiv(extent, by))))
        names[block] = build.cast(build.add(build.mul(high, by), low if by > 1 else 0), block.dtype)
        origins[high], origins[low] = (part(build.cast(block, INT32), by) for part in (build.floordiv, build.floormod))
    nest = Nest(tuple(counters), (), launch.threads, given, launch.when, loc=launch.loc)
    lifter = Lifter(Builder(launch.loc), launch, nest.facts, host, nest.counters)
    lifter.changing, lifter.records.names = changing, taken
    lifter.independent = independent_loops(kernel, launch)
    lifter.names.update(names)
    lifter.records.origins.update(origins)
    lifter.lift(launch.body)
    return attrs.evolve(nest, body=lifter.out.steps), lifter.records


def _lift_rule(
    launch: ir.Launch, nest: Nest, host: Set[Var], out: Builder, body: ir.Body, values: Iterable[Buffer]
) -> Mapping[Buffer, Buffer]:
    lifter = Lifter(out, attrs.evolve(launch, body=body), nest.facts, host, nest.counters)
    for buffer in values:
        lifter.write(build.whole(buffer), buffer)
    lifter.lift(body)
    return {buffer: lifter.read(build.whole(buffer)) for buffer in list(lifter.values)}


def _leading_to(results: Iterable[Buffer], nests: Sequence[Nest]) -> list[Nest]:
    """The nests, simplified, without the writes that the results do not depend on."""
    needed, kept = set(results), list[Nest]()
    written = {placed.write.tensor.root for placed in writes_in(nests)}

    def rule(step: Step) -> tuple[()] | None:
        return () if isinstance(step, Write) and step.tensor.root not in needed else None

    for nest in reversed(nests):
        count = None
        while count != (count := len(needed)):
            part = simplified(attrs.evolve(nest, body=rewrite(nest.body, rule)))
            needed.update(root for step in part.body for root in step.inputs & written)
        kept.insert(0, part)
    return kept


def _cleared(
    nests: Sequence[Nest], active: Activity, wrt: Sequence[Buffer | Var], changing: Sequence[Set[Buffer]]
) -> set[Buffer]:
    """The tensors in which an element may hold several active values in turn, or get one from several writers."""
    found = {
        root for nest, own in zip(nests, changing, strict=True) for step in nest.body for root in step.inputs & own
    }
    placed = list(writes_in(nests))
    for k, each in enumerate(placed):
        write, root = each.write, each.write.tensor.root
        is_active = active.reaches(write.value)
        others = [b for b in placed if b is not each and b.write.tensor.root is root and active.reaches(b.write.value)]
        earlier = [b for b in others if b in placed[:k] or (b.nest is each.nest and b.loops and each.loops)]
        overwrites = (is_active and not each.is_injective) or any(map(each.meets, earlier))
        if root in wrt or write.op not in ("set", "add") or (write.op == "set" and overwrites):
            found.add(root)
    return {root for root in found if root in active}


def _is_ragged(nest: Nest) -> bool:
    """Whether some position of a tile may lie outside a tensor, or may not be written."""
    for step, loops in walk_within(nest.body):
        facts = over(functools.reduce(lambda outer, loop: loop.facts(outer), loops, nest.facts), step.shape)
        places = [(load.buffer, load.indices) for load in step.loads if is_tensor(load.buffer)]
        places += [(step.tensor, step.indices)] if isinstance(step, Write) else []
        pairs = [pair for tensor, indices in places for pair in zip(indices, tensor.shape, strict=True)]
        if isinstance(step, Write) and indexing.moves(step.guard):
            return True
        if not all(
            facts.proves(build.lt(index, size)) for index, size in pairs if index.pure or isinstance(step, Write)
        ):
            return True
    return False
