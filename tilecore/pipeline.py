"""Pipelines: which passes run, and in what order."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from tilecore.context import Pass, PassContext, Phase, Target
from tilecore.errors import TileError
from tilecore.ir import Kernel, Level
from tilecore.plugins import PluginWarning, registry, suggest
from tilecore.running import Step, described, is_foreign, passes_done, run_passes, without_composites
from tilecore.targets import Backend, TargetLike, resolve_target

__all__ = ["Pipeline", "Step", "without_composites"]

_SIDES = ("before", "after")


def _constraint(one: Pass, side: str) -> tuple[str, ...]:
    names = getattr(one, side, ())
    return (names,) if isinstance(names, str) else tuple(names)


def _precedes(first: Pass, second: Pass) -> bool:
    return second.name in _constraint(first, "before") or first.name in _constraint(second, "after")


def _phase(one: Any) -> int:
    if not hasattr(one, "phase"):
        raise TileError(f"the pass {one.name!r} has no phase; give it one, or place it with insert_before")
    if not isinstance(one.phase, int):
        raise TileError(f"the phase of the pass {one.name!r} must be a tilecore.Phase, not {one.phase!r}")
    return int(one.phase)


def _ordered(passes: Iterable[Pass]) -> list[Pass]:
    """The passes sorted by phase, then by their `before` and `after`, then in the order given."""
    waiting, done = sorted(passes, key=_phase), []
    while waiting:
        phase = [one for one in waiting if _phase(one) == _phase(waiting[0])]
        ready = next((one for one in phase if not any(_precedes(other, one) for other in phase)), None)
        if ready is None:
            raise TileError(f"`before` and `after` form a cycle among the passes {', '.join(p.name for p in phase)}")
        done.append(ready)
        waiting = [one for one in waiting if one is not ready]
    return done


def offered(target: Target | None, names: Iterable[str]) -> Iterator[Pass]:
    if target is None:
        raise TileError("a pass can be given by name only to a pipeline that began as Pipeline.default(target)")
    offers = Backend(target).passes()
    for name in names:
        if name not in offers:
            nearest = suggest(name, offers)
            raise TileError(f"no plugin offers the pass {name!r} for '{target}'.{nearest}{registry().excuses()}")
        yield offers[name]


def _warn_of_unknown_names(passes: Iterable[Pass], present: Iterable[str], target: Target | None) -> None:
    """A constraint binds only where its pass is in the pipeline, so a misspelt one would never bind."""
    named = [(p, side, name) for p in filter(is_foreign, passes) for side in _SIDES for name in _constraint(p, side)]
    if not named:
        return
    known = {*present, *(name for kind in registry().targets.unambiguous() for name in kind.passes)}
    known.update(Backend(target).passes() if target else ())
    for one, side, name in named:
        if name not in known:
            message = f"{described(one)} is to run {side} {name!r}, but no pass of that name is known."
            warnings.warn(message + suggest(str(name), known), PluginWarning, stacklevel=1)


def _as_tuple(passes: Iterable[Pass]) -> tuple[Pass, ...]:
    return tuple(passes)


@attrs.frozen
class Pipeline:
    """An immutable sequence of passes. Wherever a method takes a pass, it also takes an installed pass's name."""

    passes: tuple[Pass, ...] = attrs.field(converter=_as_tuple)
    target: Target | None = None

    def __attrs_post_init__(self) -> None:
        for position, one in enumerate(self.passes):
            if isinstance(one, type) or not (callable(one) and isinstance(getattr(one, "name", None), str)):
                raise TileError(f"a pass is an instance with a `name` and `__call__(kernel, ctx)`, unlike {one!r}")
            for earlier in self.passes[:position]:
                if earlier.name == one.name:
                    raise TileError(f"the pipeline already has a pass named {one.name!r}")
                if _precedes(one, earlier):
                    raise TileError(f"the pass {one.name!r} must run before {earlier.name!r}")

    @classmethod
    def default(cls, target: TargetLike = None) -> Pipeline:
        """The passes that a target runs unless it is given others."""
        resolved = resolve_target(target)
        return cls(_ordered(offered(resolved, Backend(resolved).kind.passes)), resolved)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(one.name for one in self.passes)

    def __str__(self) -> str:
        return "\n".join(self.names)

    def _position(self, name: str) -> int:
        if name not in self.names:
            nearest = suggest(name, self.names)
            raise TileError(f"the pipeline has no pass {name!r}.{nearest} It has: {', '.join(self.names)}")
        return self.names.index(name)

    def _resolved(self, one: Pass | str) -> Pass:
        return next(offered(self.target, [one])) if isinstance(one, str) else one

    def _spliced(self, start: int, stop: int, *new: Pass | str) -> Pipeline:
        added = tuple(map(self._resolved, new))
        result = attrs.evolve(self, passes=(*self.passes[:start], *added, *self.passes[stop:]))
        _warn_of_unknown_names(added, (*self.names, *result.names), self.target)
        return result

    def insert_before(self, name: str, new: Pass | str) -> Pipeline:
        return self._spliced(self._position(name), self._position(name), new)

    def insert_after(self, name: str, new: Pass | str) -> Pipeline:
        return self._spliced(self._position(name) + 1, self._position(name) + 1, new)

    def replace(self, name: str, new: Pass | str) -> Pipeline:
        return self._spliced(self._position(name), self._position(name) + 1, new)

    def without(self, name: str) -> Pipeline:
        return self._spliced(self._position(name), self._position(name) + 1)

    def until(self, name: str) -> Pipeline:
        """The passes up to and including one."""
        return self._spliced(self._position(name) + 1, len(self.passes))

    def adding(self, new: Pass | str) -> Pipeline:
        """Insert a pass as late in its phase as the constraints allow."""
        one = self._resolved(new)
        later = (getattr(other, "phase", 0) > _phase(one) or _precedes(one, other) for other in self.passes)
        position = next((k for k, is_later in enumerate(later) if is_later), len(self.passes))
        return self._spliced(position, position, one)

    def remaining(self, kernel: Kernel) -> Pipeline:
        """The passes that a kernel still needs, going by its history and its level."""
        done = passes_done(kernel, self.target) if self.target else ()
        missing = [position for position, name in enumerate(self.names) if name not in done]
        if kernel.level is Level.TILE:
            return self._spliced(0, min(missing, default=len(self.passes)))
        if len(missing) < len(self.passes):  # it is too late for an earlier pass that was left out
            return self._spliced(0, max(set(range(len(self.passes))).difference(missing)) + 1)
        least = Phase.SCHEDULE if kernel.level is Level.SCHEDULED else Phase.FINISH
        if kernel.history and any(getattr(one, "phase", 0) >= Phase.SCHEDULE for one in self.passes):
            raise TileError(f"{kernel.name} was lowered for '{kernel.history.target}', not '{self.target}'", kernel.loc)
        return attrs.evolve(self, passes=[one for one in self.passes if getattr(one, "phase", 0) >= least])

    def run(self, kernel: Kernel, ctx: PassContext, observe: Callable[[Step], object] | None = None) -> Kernel:
        """Run each pass. The IR that a third party's pass leaves is verified, as all is under `TILECORE_VERIFY=1`."""
        _warn_of_unknown_names(self.passes, self.names, ctx.target)
        return run_passes(self.passes, kernel, ctx, observe)
