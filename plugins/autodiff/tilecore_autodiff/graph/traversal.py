"""Walking, rewriting and copying a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from tilecore.ir import Buffer, Var
from tilecore_autodiff.graph.steps import Loop, Step, Steps, Write

T = TypeVar("T")


def walk(body: Iterable[Step]) -> Iterator[Step]:
    """Every step, each before those within it."""
    for step in body:
        yield step
        if isinstance(step, Loop):
            yield from walk(step.body)


def walk_within(body: Iterable[Step], loops: tuple[Loop, ...] = ()) -> Iterator[tuple[Step, tuple[Loop, ...]]]:
    """Every step, with the loops around it."""
    for step in body:
        yield step, loops
        if isinstance(step, Loop):
            yield from walk_within(step.body, (*loops, step))


def holds(body: Iterable[Step], *kinds: type[Step]) -> bool:
    return any(isinstance(step, kinds) for step in walk(body))


def rewrite(body: Steps, rule: Callable[[Step], Iterable[Step] | None]) -> Steps:
    """Rewrite every step, inner ones first. The rule returns steps, or None to decline."""
    result: list[Step] = []
    for old in body:
        step = attrs.evolve(old, body=rewrite(old.body, rule)) if isinstance(old, Loop) else old
        new = rule(step)
        result += [step] if new is None else new
    return tuple(result)


def without_writes(body: Steps) -> Steps:
    return rewrite(body, lambda step: () if isinstance(step, Write) else None)


def twins(body: Iterable[Step]) -> dict[Any, Any]:
    """A fresh value or variable for each that some steps define. `visit.substitute` then makes a copy of them."""
    fresh: dict[Any, Any] = {}
    for step in walk(body):
        fresh |= {out: attrs.evolve(out) for out in step.outs}
        if isinstance(step, Loop):
            fresh |= {carry.param: attrs.evolve(carry.param) for carry in step.carries}
            fresh[step.var] = Var(step.var.name, step.var.dtype)
    return fresh


def definitions(body: Iterable[Step]) -> dict[Buffer, Step]:
    return {out: step for step in walk(body) for out in step.outs}


def connected(start: T, ties: Sequence[tuple[T, T]]) -> set[T]:
    """All that some ties link to one thing."""
    found = {start}
    while more := {end for tie in ties if not found.isdisjoint(tie) for end in tie} - found:
        found |= more
    return found
