"""The driver: from a traced function, through the cache or the passes and the toolchain, to a kernel to call."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from tilecore import bundle, cache, forking
from tilecore.compiled import CompiledKernel, Recipe
from tilecore.errors import KernelWarning, TileError
from tilecore.ir import Buffer, Kernel, Level
from tilecore.keys import cache_key
from tilecore.options import TOOLCHAIN, CompileOptions
from tilecore.pipeline import Pipeline
from tilecore.targets import Backend, TargetLike
from tilecore.zeroing import with_sums_cleared


def _traced(func: Any) -> Kernel:
    kernel = func if isinstance(func, Kernel) else getattr(func, "kernel", None)
    if not isinstance(kernel, Kernel):
        hint = "; a jit function has its own `.compile(...)`" if hasattr(func, "get_tir") else ""
        raise TileError(f"expected a function decorated with @T.prim_func, not {func!r}{hint}")
    return kernel


def _with_outputs(kernel: Kernel, indices: tuple[int, ...]) -> Kernel:
    if not indices:
        return kernel
    if kernel.outputs:
        raise TileError(f"{kernel.name} declares its own outputs, so it takes no out_idx", kernel.loc)
    count = len(kernel.params)
    for index in indices:
        if not -count <= index < count:
            raise TileError(f"out_idx has {index}, but {kernel.name} has {count} parameters", kernel.loc)
        if not isinstance(kernel.params[index], Buffer):
            raise TileError(f"out_idx names {kernel.params[index].name}, which is not a tensor", kernel.loc)
    outputs = tuple(index % count for index in indices)
    if len(set(outputs)) < len(outputs):
        raise TileError(f"out_idx names a parameter twice: {list(indices)}", kernel.loc)
    return attrs.evolve(kernel, outputs=outputs)


def recipe_of(func: Any, options: CompileOptions) -> Recipe:
    kernel = with_sums_cleared(_with_outputs(_traced(func), options.out_idx))
    if kernel.configs:
        options = attrs.evolve(options, pass_configs=kernel.configs | options.pass_configs)
    if kernel.history and kernel.level is not Level.TILE and not (options.target or options.pipeline):
        options = attrs.evolve(options, target=kernel.history.target)
    ctx, pipeline = options.context(), options.pipeline
    is_default = pipeline is None or pipeline.passes == Pipeline.default(ctx.target).passes
    return Recipe(kernel, ctx, None if is_default else pipeline)


@forking.postponed()
def compile_with(func: Any, options: CompileOptions) -> CompiledKernel:
    """`compile`, for options that are already frozen."""
    kernel = cached_or_built(recipe_of(func, options))
    for note in kernel.report.notes:
        if note.is_warning:
            file, line = (note.loc.file, note.loc.line) if note.loc else ("<kernel>", 0)
            warnings.warn_explicit(note.message, KernelWarning, file, line)
    return kernel


def cached_or_built(recipe: Recipe) -> CompiledKernel:
    toolchain = Backend(recipe.ctx.target).toolchain(recipe.ctx[TOOLCHAIN])
    key = cache_key(recipe.kernel, recipe.ctx, recipe.pipeline, toolchain)
    caching = cache.is_enabled() and not key.obstacle
    if caching and (data := cache.read(key.digest)):
        with contextlib.suppress(bundle.BundleError):
            artifact, report = bundle.unpack(data, key.paths)
            if report.cache_key == key.digest:
                return CompiledKernel(artifact, attrs.evolve(report, cache_hit=True), recipe)
    from tilecore.building import build  # which a hit never loads

    artifact, report = build(recipe, toolchain, key)
    if caching and key.is_current():
        cache.write(key.digest, bundle.pack(artifact, report, key.paths))
    return CompiledKernel(artifact, report, recipe)


def compile(
    func: Any,
    out_idx: int | Sequence[int] | None = None,
    target: TargetLike = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    link_libraries: Iterable[str | os.PathLike[str]] | None = None,
    pipeline: Pipeline | None = None,
    *,
    execution_backend: object = None,
    target_host: object = None,
    verbose: object = None,
    debug_root_path: object = None,
) -> CompiledKernel:
    """Compile a `T.prim_func`. It needs no device: the kernel is loaded at its first call.

    `out_idx` picks the parameters that a call allocates and returns. `compile_flags` are in nvcc's spelling.
    The keywords after `pipeline` are TileLang's, and have no effect.
    """
    return compile_with(func, CompileOptions(out_idx, target, pass_configs, compile_flags, link_libraries, pipeline))


def lower(func: Any, target: TargetLike = None, *, until: str | None = None, **options: Any) -> Kernel:
    """The IR after a target's passes, or after the one named `until`. It takes the options of `compile`."""
    return recipe_of(func, CompileOptions(target=target, **options)).lower(until=until)
