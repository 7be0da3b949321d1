"""The order of a body's steps, and which loads of tensors get a tile of their own."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import attrs

from tilecore.ir import Buffer, Load, visit
from tilecore_autodiff.graph.building import Builder
from tilecore_autodiff.graph.indexing import region_of
from tilecore_autodiff.graph.steps import Gemm, Loop, Map, Step, Steps, Take, Write, is_plain_load
from tilecore_autodiff.graph.traversal import holds
from tilecore_autodiff.graph.values import AXES, is_tensor, on_first_axes, volume

#: What a thread may load ahead of its use, into registers.
_MOST_BYTES_IN_FLIGHT = 256


def with_loads_named(body: Steps, is_pipelined: bool = False) -> Steps:
    """The steps, with a value for each tile of a tensor that several read, or that a pipeline can prefetch."""

    def tile_of(load: Load, step: Step) -> tuple[Load, tuple[int, ...], Load] | None:
        axes = [k for k, axis in enumerate(AXES) if axis in load.free]
        own = on_first_axes(load, axes)
        is_direct = is_tensor(load.buffer) and all(is_tensor(x.buffer) for x in visit.loads(load.indices))
        dims = tuple(step.shape[k] for k in axes)
        return (own, dims, load) if is_direct and region_of(own, dims) else None

    plain: list[Step] = [step for step in body if isinstance(step, Map | Write)]
    tiles = {step: [tile for load in step.loads if (tile := tile_of(load, step))] for step in plain}
    counts = collections.Counter(tile[:2] for each in tiles.values() for tile in each)
    out, named = Builder(), dict[tuple[Load, tuple[int, ...]], Buffer]()
    for step in body:
        if isinstance(step, Loop):
            prefetches = is_pipelined if step.is_branch else bool(step.stages) and not step.reverse
            step = attrs.evolve(step, body=with_loads_named(step.body, prefetches and holds(step.body, Gemm)))
        for own, dims, load in tiles.get(step, ()):
            is_shared = counts[own, dims] > 1 and volume(dims) == volume(step.shape)
            if isinstance(step, Map) and step.value is load and (own, dims) not in named and dims == step.shape:
                named[own, dims] = step.out
            elif is_shared or (is_pipelined and volume(dims) * load.dtype.bytes >= 64):
                out.loc = step.loc
                value = named[own, dims] = named.get((own, dims)) or out.map(load.buffer.name, dims, own)
                step = visit.substitute(step, {load: Load(value, tuple(axis for axis in AXES if axis in load.free))})
        out.extend([step])
    return out.steps


def ordered(body: Steps, threads: int) -> Steps:
    """The steps in an order that hides latency.

    GEMMs go in waves: all that wait for the same number of others start back to back, once their operands are ready.
    Those that only accumulate go last, and run while the others' results are used. With no GEMM, loads go first.
    """
    body = tuple(attrs.evolve(s, body=ordered(s.body, threads)) if isinstance(s, Loop) else s for s in body)
    if holds(body, Take, Loop):
        return body
    makers = {out: place for place, step in enumerate(body) for out in step.outs}
    sources = [sorted(makers[value] for value in step.inputs if value in makers) for step in body]
    gemms = {place: step for place, step in enumerate(body) if isinstance(step, Gemm)}
    loads = [place for place, step in enumerate(body) if is_plain_load(step)]
    waves: list[int] = []
    for place in range(len(body)):
        waves.append(max((waves[source] for source in sources[place]), default=0) + (place in gemms))
    done: dict[int, None] = {}

    def add(places: Iterable[int]) -> None:
        for place in places:
            if place not in done:
                add(sorted(sources[place], key=loads.__contains__))
                done[place] = None

    for wave in sorted({waves[place] for place in gemms}):
        own = [place for place in gemms if waves[place] == wave]
        add(sorted(source for place in own for source in sources[place] if source not in loads))
        add(sorted(own, key=lambda place: gemms[place].c is not None))
    if not gemms and sum(body[place].outs[0].nbytes for place in loads) <= threads * _MOST_BYTES_IN_FLIGHT:
        add(loads)
    add(range(len(body)))
    return tuple(body[place] for place in done)
