"""Versions of a kernel for views at odd offsets.

A kernel is compiled for tensors that start on 16 bytes, and its signature lists those for which that matters. When a
call brings one that does not, the same recipe is compiled again with that tensor in `Kernel.unaligned`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import attrs

from tilecore import forking
from tilecore.building import pointed_at
from tilecore.compiled import CompiledKernel, Recipe
from tilecore.compiler import cached_or_built
from tilecore.errors import AlignmentError, ArgumentError, TileError, UnsupportedError
from tilecore.ir import Buffer, visit

#: After so many versions for particular tensors, one that takes them all at any address serves the other calls.
_MOST_VERSIONS = 4
_EXPORTED = (
    "A kernel that was loaded or unpickled cannot compile a version for such views: export `kernel.unaligned()`, "
    "which takes any"
)


def _inputs(recipe: Recipe) -> dict[int, Buffer]:
    """The tensors that a call passes, by their positions among its arguments."""
    passed = (param for index, param in enumerate(recipe.kernel.params) if index not in recipe.kernel.outputs)
    return {position: param for position, param in enumerate(passed) if isinstance(param, Buffer)}


def _exposed(recipe: Recipe) -> set[Buffer]:
    """The tensors whose address the program takes. What it then does may rest on their alignment."""
    return {root for launch in recipe.kernel.launches for stmt in visit.walk(launch.body) for root in pointed_at(stmt)}


@forking.postponed()
def _compiled(recipe: Recipe, tensors: Collection[Buffer]) -> CompiledKernel:
    loose = tuple(tensor for tensor in _inputs(recipe).values() if tensor in (*tensors, *recipe.kernel.unaligned))
    return cached_or_built(attrs.evolve(recipe, kernel=attrs.evolve(recipe.kernel, unaligned=loose)))


def version(recipe: Recipe | None, names: Collection[str]) -> CompiledKernel:
    """The kernel for the named input tensors at any address or, with no names, for all that can be."""
    if recipe is None:
        raise TileError("a kernel that was loaded or unpickled cannot be compiled again; call this before exporting it")
    tensors = {tensor.name: tensor for tensor in _inputs(recipe).values()}
    for name in names:
        if name not in tensors:
            raise TileError(f"{recipe.kernel.name} has no input tensor {name!r}; it has {', '.join(tensors)}")
    return _compiled(recipe, [tensors[name] for name in names] or {*tensors.values()} - _exposed(recipe))


class Versions:
    """Those of one kernel. Given the error of a misaligned call, it returns the runtime's callable that takes it."""

    def __init__(self, recipe: Recipe | None) -> None:
        self._recipe, self._lock = recipe, forking.ProcessLock()
        self._known: dict[frozenset[int], CompiledKernel | str] = {}  # or why there is none
        self._general: CompiledKernel | None = None

    def __call__(self, error: AlignmentError) -> Callable[..., Any]:
        if (found := self._known.get(error.positions)) is None:
            with forking.postponed(), self._lock.held():
                found = self._known.get(error.positions) or self._make(error.positions)
                self._known[error.positions] = found
        if isinstance(found, str):
            raise ArgumentError(f"{error.message}. {found}", error.loc) from None
        return found.entry()

    def _make(self, positions: frozenset[int]) -> CompiledKernel | str:
        if (recipe := self._recipe) is None:
            return _EXPORTED
        tensors = [tensor for position, tensor in _inputs(recipe).items() if position in positions]
        for tensor in tensors:
            if tensor in recipe.kernel.unaligned:
                return f"The program's own instructions, or a pass, need {tensor.name} aligned"
            if tensor in _exposed(recipe):
                return f"The program takes the address of {tensor.name}, and may rely on its alignment"
        if len(self._known) >= _MOST_VERSIONS:
            with contextlib.suppress(UnsupportedError):  # some other tensor may be unable to do without
                self._general = self._general or version(recipe, ())
                return self._general
        try:
            return _compiled(recipe, tensors)
        except UnsupportedError as error:
            return f"No version of the kernel can take it: {error.message}" + (f" ({error.loc})" if error.loc else "")
