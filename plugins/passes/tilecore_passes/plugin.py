"""Hands the shared passes and their options to the core."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tilecore.context import Option, Pass, Target
from tilecore.hooks import hookimpl

TILECORE_API = 1


@hookimpl
def tilecore_options() -> Iterable[Option[Any]]:
    from tilecore_passes import lifetimes

    return lifetimes.NO_REUSE, lifetimes.AGGRESSIVE_REUSE


@hookimpl
def tilecore_passes(target: Target) -> Iterable[Pass]:
    from tilecore_passes import (
        barriers,
        expanding,
        flattening,
        guards,
        per_thread,
        reductions,
        roles,
        simplifying,
        variables,
    )
    from tilecore_passes.layouts import inference

    return (
        variables.LowerVarInit(),
        simplifying.Simplify(),
        roles.FindRoles(),
        roles.PrivatizeFragments(),
        expanding.ExpandOperations(),
        inference.InferLayouts(),
        inference.AssignThreads(),
        reductions.LowerReductions(),
        barriers.PlaceBarriers(),
        per_thread.LowerParallel(),
        guards.GuardBounds(),
        flattening.FlattenBuffers(),
        flattening.LowerDivision(),
    )
