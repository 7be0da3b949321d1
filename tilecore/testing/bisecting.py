"""Finding the pass that changes a program's results.

The IR after each pass is interpreted where it can be. That cannot show a missing barrier or two buffers on one byte,
and late IR cannot be interpreted at all. So the IR after a pass that is not the target's own is also finished by the
target's own passes, and run on the host.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from tilecore.compiler import compile, recipe_of
from tilecore.context import Pass
from tilecore.errors import CheckError, InternalError, TileError
from tilecore.ir import Kernel
from tilecore.options import CompileOptions
from tilecore.pipeline import Pipeline, Step
from tilecore.running import lower_composites, with_rules, without_composites
from tilecore.targets import TargetLike
from tilecore.testing.comparing import Results, interpret, on_host, results_of

#: Rounding is never taken to explain an error above this share of a tensor's largest magnitude.
_MOST_NOISE = 2.0**-5


def bisect(
    program: Any,
    *inputs: Any,
    out_idx: int | Sequence[int] | None = None,
    pipeline: Pipeline | None = None,
    target: TargetLike = None,
    pass_configs: Mapping[Any, Any] | None = None,
    tolerance: float | None = None,
) -> str | None:
    """The name of the first pass that changes a program's results on NumPy inputs, or None if none does.

    A pass also counts if it fails, leaves invalid IR, or leaves code in which the interpreter or a simulator finds a
    fault, such as a race. `tolerance` is relative to each tensor's largest magnitude. By default it is a few times the
    rounding error of the target's own pipeline. If a plugin's operation is lowered wrongly before the first pass, the
    answer describes the rule or the expansion.
    """
    return Bisection(program, inputs, CompileOptions(out_idx, target, pass_configs, pipeline=pipeline), tolerance).run()


def _error(got: Any, want: Any) -> float:
    """The largest difference, as a share of the largest finite magnitude. Integers must be equal."""
    if want.dtype.kind in "biu":
        return 0 if np.array_equal(got, want) else np.inf
    got, want = got.astype("float64"), want.astype("float64")
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return np.inf
    return float(np.abs(got[finite] - want[finite]).max(initial=0) / (np.abs(want[finite]).max(initial=0) or 1))


def _unit(dtype: np.dtype[Any]) -> float:
    import ml_dtypes

    return 0 if dtype.kind in "biu" or "int" in dtype.name else float(ml_dtypes.finfo(dtype).eps)


class Bisection:
    def __init__(self, program: Any, inputs: Sequence[Any], options: CompileOptions, tolerance: float | None) -> None:
        self.tolerance, self.target = tolerance, options.resolved_target()
        self.default = Pipeline.default(self.target)
        self.pipeline = options.pipeline or self.default
        self.traced = recipe_of(program, options).kernel
        self.configs = self.traced.configs | options.pass_configs
        self.ctx = attrs.evolve(options, target=self.target, pass_configs=self.configs).context()
        # Outputs are passed in as zeros, so that what a kernel leaves unwritten is the same in each run.
        shapes, given = interpret(self.traced, *inputs), iter(inputs)
        params = enumerate(self.traced.params)
        self.args = [np.zeros_like(shapes[p.name]) if k in self.traced.outputs else next(given) for k, p in params]
        self.want = self.interpreted(self.traced) if self.traced.outputs else shapes

    def interpreted(self, kernel: Kernel) -> Results:
        return interpret(attrs.evolve(kernel, outputs=(), history=None), *self.args)

    def finished(self, kernel: Kernel, passes: Iterable[Pass]) -> Results:
        kernel, host = attrs.evolve(kernel, outputs=()), on_host(self.target)
        return results_of(compile(kernel, None, host, self.configs, pipeline=Pipeline(passes)), self.args)

    @functools.cached_property
    def limits(self) -> dict[str, float]:
        if self.tolerance is not None:
            return dict.fromkeys(self.want, self.tolerance)
        got = self.want
        with contextlib.suppress(TileError, InternalError):
            got = self.finished(without_composites(self.traced), self.default.passes)
        noise = {name: _error(got[name], want) for name, want in self.want.items()}
        return {name: min(4 * noise[name], _MOST_NOISE) + 4 * _unit(want.dtype) for name, want in self.want.items()}

    def is_wrong(self, kernel: Kernel, passes: Iterable[Pass] | None = None) -> bool | None:
        """Whether a kernel is wrong when interpreted, or when finished by some passes. None if it cannot be run so."""
        try:
            got = self.interpreted(kernel) if passes is None else self.finished(kernel, passes)
        except Exception as error:  # a generator, too, may crash on what a pass has left
            return None if isinstance(error, TileError) and not isinstance(error, CheckError) else True
        return any(_error(got[name], want) > self.limits[name] for name, want in self.want.items())

    def own_passes_after(self, position: int) -> Iterator[Pass]:
        """The rest of the pipeline, with the target's own passes in the place of any that stand in for them."""
        names, rest = self.default.names, self.pipeline.passes[position + 1 :]
        last = max((names.index(name) for name in self.pipeline.names[: position + 1] if name in names), default=-1)
        is_replaced = False
        for one in (*rest, None):
            if one is not None and one.name not in names:
                is_replaced = True
                continue
            at = names.index(one.name) if one else len(names)
            gap = self.default.passes[last + 1 : at] if is_replaced else ()
            yield from (each for each in gap if each.name not in self.pipeline.names)
            yield from self.default.passes[at : at + 1]
            last, is_replaced = at, False

    def run(self) -> str | None:
        try:
            start, authors = lower_composites(self.traced, with_rules(self.ctx))
        except InternalError as error:
            return str(error).partition(" failed on ")[0]
        if authors and self.is_wrong(start):
            return " or ".join(authors)
        steps: list[Step] = []
        refusal = None
        try:
            with contextlib.suppress(InternalError):
                self.pipeline.run(self.traced, self.ctx, steps.append)
        except TileError as error:  # it may be owed to an earlier pass
            refusal = error
        failed = self.pipeline.names[len(steps)] if len(steps) < len(self.pipeline.passes) else None
        last = steps[-1].after if steps else self.traced
        ends_wrong = functools.cache(lambda: bool(failed or self.is_wrong(last, ())))
        is_own_right = functools.cache(lambda: self.is_wrong(self.traced, self.default.passes) is False)
        unseen = []
        for position, step in enumerate(steps):
            if step.after is step.before and self.pipeline.passes[position] in self.default.passes:
                continue
            verdict = self.is_wrong(step.after)
            if self.pipeline.passes[position] in self.default.passes:
                if verdict and ends_wrong():
                    return step.name
                unseen += [position] if verdict is None else []
            elif verdict or (
                self.is_whole
                and is_own_right()
                and self.is_wrong(step.after, self.own_passes_after(position)) is not False
            ):
                return step.name
        if refusal:
            raise refusal
        if failed or not self.is_whole or not ends_wrong():
            return failed
        return self.among_own(steps, unseen)

    @property
    def is_whole(self) -> bool:
        """Whether the pipeline goes all the way to the generator, as one made from `Pipeline.default` does."""
        return self.pipeline.target is not None

    def among_own(self, steps: list[Step], unseen: list[int]) -> str:
        """The results are wrong, and no run has shown where. Look for a pass without which they are right."""
        changed = [position for position, step in enumerate(steps) if step.after is not step.before]
        for position in reversed(changed):
            if self.is_wrong(steps[position].before, self.pipeline.passes[position + 1 :]) is False:
                return steps[position].name
        if missing := [name for name in self.default.names if name not in self.pipeline.names]:
            raise TileError(f"the results are wrong, but no pass changes them. The pipeline lacks {', '.join(missing)}")
        suspects = "".join(f"{steps[position].name}, " for position in unseen)
        raise InternalError(f"the results are wrong. The fault is in one of: {suspects}the generator and the toolchain")
