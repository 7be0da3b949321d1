"""The steps of scheduling, in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set

import attrs

from tilecore import ir
from tilecore.ir import Var, visit
from tilecore_autodiff.graph.simplifying import simplified
from tilecore_autodiff.graph.steps import Gemm, Loop, Nest, Step, Steps
from tilecore_autodiff.graph.traversal import holds, rewrite, walk
from tilecore_autodiff.graph.values import is_tensor, volume
from tilecore_autodiff.schedule import masks, ordering, owning, products, retiling, splitting
from tilecore_autodiff.schedule.emitting import launch_of

#: With no GEMM, the elements of the largest tile that a thread should hold, and the most threads that this may ask for.
ELEMENTS_PER_THREAD, MOST_THREADS = 16, 512


def scheduled(nest: Nest, host: Set[Var], shared_bytes: int) -> Iterator[Nest]:
    """Nests that do the same as a backward one when they run in order, and faster."""
    for part in splitting.split(nest, host):
        for plan in owning.plan_ownership(retiling.with_small_tiles(part)) if part.body else ():
            plan = owning.Ownership(attrs.evolve(plan.nest, body=products.oriented(plan.nest.body)), plan.loops)
            yield _with_threads(owning.with_loops(owning.in_strips(retiling.retiled(plan, shared_bytes * 7 // 8))))


def _with_threads(nest: Nest) -> Nest:
    """A backward pass holds more tiles than its forward pass did, so it may need more threads to hold them."""
    largest, threads = max((volume(step.shape) for step in walk(nest.body)), default=1), nest.threads
    while not holds(nest.body, Gemm) and largest > threads * ELEMENTS_PER_THREAD and threads * 2 <= MOST_THREADS:
        threads *= 2
    return attrs.evolve(nest, threads=threads)


def launches(nests: Iterable[Nest], name: str, shared_bytes: int) -> Iterator[ir.Launch]:
    """The launches for some nests that have been scheduled, in blocks that have so much shared memory."""
    for number, nest in enumerate(nest for nest in map(_polished, nests) if nest.body):
        # A backend adds buffers of its own, and more of them to code that was not tiled for it.
        room = shared_bytes if nest.stages else shared_bytes * 3 // 5
        unstaged = rewrite(nest.body, lambda s: [attrs.evolve(s, stages=0)] if isinstance(s, Loop) else None)
        for body, restages in (nest.body, False), (unstaged, False), (unstaged, True):
            if _shared_bytes(launch := launch_of(attrs.evolve(nest, body=body), f"{name}_{number}", restages)) <= room:
                break
        yield launch


def _hoisted(step: Step) -> Steps | None:
    if not isinstance(step, Loop) or step.is_branch or not holds(step.body, Gemm):
        return None
    invariant, loop = splitting.hoisted(step, broadcasts=False)
    return *invariant, loop


def _polished(nest: Nest) -> Nest:
    nest = simplified(attrs.evolve(nest, body=masks.without_idle_masks(rewrite(simplified(nest).body, _hoisted))))
    nest = simplified(attrs.evolve(nest, body=products.accumulating(nest.body)))
    return attrs.evolve(nest, body=ordering.ordered(ordering.with_loads_named(nest.body), nest.threads))


def _shared_bytes(launch: ir.Launch) -> int:
    """A bound on what a launch needs, with a stage of each tile that a loop may prefetch."""
    sizes = {buffer: buffer.nbytes for buffer in visit.buffers(launch.body) if buffer.scope is ir.Scope.SHARED}
    for loop in visit.find(launch.body, ir.For):
        loaded = [copy.dst.buffer for copy in visit.find(loop, ir.Copy) if is_tensor(copy.src.buffer)]
        sizes |= {buffer: buffer.nbytes * loop.stages for buffer in loaded if buffer in sizes and loop.stages}
    return sum(sizes.values())
