"""Candidates: traced here, where the user's function is, and compiled in other processes."""

from __future__ import annotations

import contextlib
import hashlib
import os
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs

from tilecore import building, compiler
from tilecore.backend import Signature
from tilecore.compiled import CompiledKernel
from tilecore.device import processors
from tilecore.ir import Kernel, MakeTensor, visit
from tilecore.keys import cache_key
from tilecore.options import TOOLCHAIN, CompileOptions
from tilecore.targets import Backend
from tilecore.tuning.workers import Failure, Worker


@attrs.frozen
class Candidate:
    """A traced kernel, with options whose target is resolved."""

    kernel: Kernel
    options: CompileOptions

    def compile(self) -> CompiledKernel:
        return compiler.compile_with(self.kernel, self.options)

    def signature(self) -> Signature:
        """How it is called, without compiling it."""
        recipe = compiler.recipe_of(self.kernel, self.options)
        return building.signature_of(recipe, recipe.kernel)

    def key(self) -> str:
        """Its key in the compile cache."""
        recipe = compiler.recipe_of(self.kernel, self.options)
        toolchain = Backend(recipe.ctx.target).toolchain(recipe.ctx[TOOLCHAIN])
        return cache_key(recipe.kernel, recipe.ctx, recipe.pipeline, toolchain).digest

    def outline(self) -> object:
        """What it computes and under which options, with nothing that depends on where it or tilecore is installed."""
        options, ctx = self.options, self.options.context()
        flags = [flag for flag in ctx.flags if os.sep not in flag]
        libraries = sorted(hashlib.sha256(library.contents).hexdigest() for library in ctx.libraries)
        passes = options.pipeline and options.pipeline.names
        switches = sorted((key, value) for key, value in options.pass_configs.items() if isinstance(value, int | float))
        return str(self.kernel), options.out_idx, str(ctx.target), switches, flags, libraries, passes

    def by_name(self, inputs: Sequence[Any] | None) -> dict[str, Any]:
        """A call's arguments, by their parameters' names."""
        count = len(self.kernel.params)
        outputs = {*self.kernel.outputs, *(index % count for index in self.options.out_idx)}
        names = [param.name for index, param in enumerate(self.kernel.params) if index not in outputs]
        return dict(zip(names, inputs or (), strict=False))

    @property
    def follows_addresses(self) -> bool:
        """Whether its arguments hold addresses, which mean nothing in another process."""
        return any(visit.find(launch.body, MakeTensor) for launch in self.kernel.launches)


def compile_all(
    candidates: Sequence[Candidate], timeout: float, done: Callable[[], object]
) -> list[CompiledKernel | Failure]:
    """Compile on every processor. Passes are Python, so threads would take turns."""
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def compile_one(candidate: Candidate) -> CompiledKernel | Failure:
        worker = idle.get()
        try:
            if candidate.options.pipeline:  # its passes may be defined where no other process can import them
                return candidate.compile()
            return worker.call(timeout, Candidate.compile, candidate)
        except Exception as error:
            return Failure.of(error)
        finally:
            idle.put(worker)
            done()

    count = max(1, min(processors(), len(candidates)))
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(count))
        for _ in range(count):
            idle.put(stack.enter_context(contextlib.closing(Worker())))
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        return list(threads.map(compile_one, candidates))
