"""Hands the shared passes and their options to the core."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tilecore.context import Option, Pass, Target
from tilecore.hooks import hookimpl
from tilecore_passes import options

TILECORE_API = 1


@hookimpl
def tilecore_options() -> Iterable[Option[Any]]:
    return options.ALL


@hookimpl
def tilecore_passes(target: Target) -> Iterable[Pass]:
    from tilecore_passes import (
        alignment,
        barriers,
        copying,
        expanding,
        flattening,
        guards,
        masks,
        per_thread,
        reductions,
        roles,
        running_sums,
        simplifying,
        variables,
    )
    from tilecore_passes.layouts import inference

    return (
        variables.LowerVarInit(),
        simplifying.Simplify(),
        copying.FindCopies(),
        roles.FindRoles(),
        roles.PrivatizeFragments(),
        expanding.ExpandOperations(),
        alignment.SplitByAlignment(),
        inference.InferLayouts(),
        inference.AssignThreads(),
        masks.SplitMasks(),
        masks.FoldClears(),
        running_sums.DeferReductions(),
        reductions.LowerReductions(),
        barriers.PlaceBarriers(),
        per_thread.LowerParallel(),
        guards.GuardBounds(),
        flattening.FlattenBuffers(),
        flattening.LowerDivision(),
    )
