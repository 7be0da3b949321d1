"""A miss of the cache: from a recipe, through the passes, the generator and the toolchain, to an artifact."""

from __future__ import annotations

import attrs

from tilecore import preconditions
from tilecore.backend import Artifact, Signature, Source, Toolchain
from tilecore.bundle import Report, SharedBuffer
from tilecore.compiled import Recipe
from tilecore.errors import UnsupportedError
from tilecore.ir import Address, Atomic, Buffer, Composite, Kernel, Let, Level, Mode, Note, Stmt, Store, visit
from tilecore.keys import Key
from tilecore.running import is_foreign, reproducible
from tilecore.targets import Backend
from tilecore.zeroing import is_only_added_to


def _only_accumulates(tensor: Buffer, code: list[Stmt]) -> bool:
    """Whether a tensor is added to atomically and never read, which is right even where its elements overlap."""
    read = (effect.region for effect in visit.effects(code) if effect.mode is Mode.READ)
    is_read = any(region is None or region.buffer.root is tensor for region in read)
    return not is_read and is_only_added_to(tensor, list(visit.walk(code)))


def pointed_at(stmt: Stmt) -> set[Buffer]:
    """The buffers whose address a statement takes, unless it is an instruction that declares what it does there."""
    taken = {expr.buffer.root for expr in visit.subexpressions(visit.operands(stmt)) if isinstance(expr, Address)}
    regions = [effect.region for effect in stmt.effects()]
    if isinstance(stmt, Let | Store | Atomic) or None in regions:
        return taken
    if not regions and not visit.bound(stmt):  # a hint, such as a prefetch
        return set()
    return taken - {region.buffer.root for region in regions if region}


def signature_of(recipe: Recipe, lowered: Kernel) -> Signature:
    """How the lowered kernel is called.

    The default passes keep what the traced kernel reads and writes. Others, such as one that adds a counter, may not.
    """
    kernels = (recipe.kernel, lowered) if recipe.pipeline else (recipe.kernel,)
    code = [stmt for kernel in kernels for launch in kernel.launches for stmt in launch.body]
    used = {buffer.root for buffer in visit.buffers(code)}
    if recipe.kernel.level is not Level.TILE:  # its instructions may reach a tensor through a descriptor
        used.update(param for param in lowered.params if isinstance(param, Buffer))
    written: set[Buffer] = set()
    undeclared: list[Stmt] = []
    for stmt in visit.walk(code):
        for effect in stmt.effects():
            if effect.region is None:
                undeclared.append(stmt)
            elif effect.mode is not Mode.READ:
                written.add(effect.region.buffer)
    if undeclared:  # they may write whatever they name, and whatever a pointer can reach
        written.update(visit.buffers(undeclared), *map(pointed_at, visit.walk(code)))

    def among(buffers: set[Buffer]) -> tuple[Buffer, ...]:
        return tuple(param for param in lowered.params if isinstance(param, Buffer) and param in buffers)

    conditions = (*preconditions.promises(recipe.kernel), *preconditions.size_limits(lowered))
    changed = among({buffer.root for buffer in written})
    return Signature(
        *(lowered.name, lowered.params, lowered.outputs, lowered.scratch, lowered.alignments),
        used=among(used),
        written=changed,
        in_place=lowered.in_place,
        preconditions=tuple(dict.fromkeys(conditions)),
        non_overlapping=tuple(tensor for tensor in changed if tensor.strides and not _only_accumulates(tensor, code)),
    )


def _generated(recipe: Recipe) -> tuple[Kernel, Source]:
    lowered = preconditions.with_exact_grids(recipe.lower())
    with reproducible(lowered, recipe.ctx, None):
        return lowered, Backend(recipe.ctx.target).generator()(lowered, recipe.ctx)


def _generated_somehow(recipe: Recipe) -> tuple[Kernel, Source]:
    """A plugin's statement is left for a pass to lower. If none does, its expansion may need all the passes itself."""
    try:
        return _generated(recipe)
    except UnsupportedError:

        def is_known(stmt: Stmt) -> bool:
            return isinstance(stmt, Composite) or not is_foreign(stmt)

        simpler = visit.map_launch_bodies(recipe.kernel, lambda launch: visit.expanded(launch.body, is_known))
        if simpler is recipe.kernel:
            raise
    return _generated(attrs.evolve(recipe, kernel=simpler))


def build(recipe: Recipe, toolchain: Toolchain, key: Key) -> tuple[Artifact, Report]:
    ctx, (lowered, source) = recipe.ctx, _generated_somehow(recipe)
    artifact = Artifact(ctx.target, signature_of(recipe, lowered), source, toolchain.build(source, ctx))
    uncached = (Note("cache", f"this kernel is compiled every time, because {key.obstacle}"),) if key.obstacle else ()
    return artifact, Report(
        cache_key=key.digest,
        cache_hit=False,
        flags=tuple(toolchain.flags(ctx)),
        link_libraries=tuple(library.path for library in ctx.libraries),
        shared_bytes=max((launch.shared_bytes for launch in lowered.launches), default=0),
        shared_buffers=tuple(
            SharedBuffer(buffer.name, offset, buffer.nbytes, number)
            for number, launch in enumerate(lowered.launches)
            for buffer, offset in launch.placement.items()
        ),
        notes=lowered.notes + uncached,
    )
