"""Running one program in two ways, and comparing all that it returns and writes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilecore.compiled import CompiledKernel
from tilecore.compiler import compile, lower
from tilecore.context import Pass, PassContext, Target
from tilecore.errors import CheckError, UnsupportedError
from tilecore.ir import Kernel, Level
from tilecore.options import CompileOptions
from tilecore.pipeline import Pipeline
from tilecore.targets import Backend, TargetLike, is_on_host, kind_of
from tilecore.verifying import check

Results = dict[str, Any]
Transfer = Callable[[Any], Any]


def results_of(
    kernel: CompiledKernel, args: Sequence[Any], to_device: Transfer = np.asarray, to_host: Transfer = np.asarray
) -> Results:
    """Call a kernel on copies of NumPy arguments. Gives each tensor afterwards, outputs included, by name."""
    copies = [to_device(arg.copy(order="K")) if isinstance(arg, np.ndarray) else arg for arg in args]
    returned = kernel(*copies)
    outputs = dict(zip(kernel.out_idx, returned if len(kernel.out_idx) > 1 else [returned], strict=False))
    inputs = iter(copies)
    values = [(param, outputs[k] if k in outputs else next(inputs)) for k, param in enumerate(kernel.params)]
    return {param.name: to_host(value) for param, value in values if not param.is_scalar and value is not None}


def assert_same(got: Results, want: Results, culprit: str, tolerance: float = 0) -> None:
    """Floats may differ by `tolerance`, relative or absolute. Anything else must be equal."""
    for name, expected in want.items():
        message = f"{culprit} gives a different {name}"
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(got[name], expected, err_msg=message, strict=True)
        else:
            wide = got[name].astype("float64"), expected.astype("float64")
            np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance, err_msg=message, strict=True)


def interpret(func: Any, *args: Any, out_idx: int | Sequence[int] | None = None) -> Results:
    """Run a `T.prim_func`, or Tile or Scheduled IR, on copies of NumPy arguments. Gives each tensor by name.

    A plugin's statement runs as its expansion. One that has none is an `UnsupportedError`, as Machine IR is.
    """
    level = func.level if isinstance(func, Kernel) else Level.TILE
    if level is Level.MACHINE:
        raise UnsupportedError("Machine IR cannot be interpreted; compare the results of its backend instead")
    return results_of(compile(func, out_idx, "interp", pipeline=None if level is Level.TILE else Pipeline(())), args)


def on_host(target: Target) -> Target:
    """The target itself if the host can run it, or else its simulator."""
    kind = kind_of(target.kind)
    if kind.simulator:
        return Target(kind.simulator, target.arch)
    if is_on_host(kind):
        return target
    raise UnsupportedError(
        f"the interpreter cannot run this IR, and the target {kind.name!r} names no simulator; "
        f"give a target that runs on the host, or upgrade {Backend(target).owner.distribution}"
    )


def check_pass(
    under_test: Pass,
    func: Any,
    *args: Any,
    out_idx: int | Sequence[int] | None = None,
    target: TargetLike = "interp",
    after: str | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    tolerance: float = 0,
    pipeline: Pipeline | None = None,
) -> Kernel:
    """Assert that a pass leaves valid IR and keeps a program's results. Returns that IR, for further checks.

    The pass gets the program as it was traced, or as it is after the pass `after` of `pipeline` or of the target.
    The interpreter runs the IR before and after it. Where it cannot, the rest of the pipeline lowers both, and
    they run on the target or its simulator. A pass of the pipeline's own is then compared with the interpreted
    program, since the pipeline cannot do without it. Scheduled IR is also finished and simulated, because the
    interpreter's threads keep in step, and its buffers never share memory.
    """
    target = pipeline.target if pipeline and pipeline.target else target
    default, ctx = pipeline or Pipeline.default(target), CompileOptions(None, target, pass_configs).context()
    earlier = default.until(after) if after else Pipeline(())
    before = lower(func, target, out_idx=out_idx, pass_configs=pass_configs, pipeline=earlier)
    changed = Pipeline([under_test]).run(before, ctx)
    check(changed, culprit := f"the pass {under_test.name!r}", before)
    later = default.passes[len(earlier.passes) :]
    rest = Pipeline(one for one in later if one.name != under_test.name)

    def finish_and_run(kernel: Kernel) -> Results:
        is_allocator = kernel is changed and _is_placed(changed) and not _is_placed(before)
        passes = _without_allocator(rest, before, ctx) if is_allocator else rest
        return results_of(compile(kernel, None, on_host(ctx.target), pass_configs, pipeline=passes), args)

    try:
        want, got = interpret(before, *args), _blaming(culprit, lambda: interpret(changed, *args))
    except UnsupportedError:
        want = finish_and_run(before) if rest.passes == later else interpret(func, *args, out_idx=out_idx)
        got = _blaming(culprit, lambda: finish_and_run(changed))
    else:
        assert_same(got, want, culprit, tolerance)
        if changed.level is Level.SCHEDULED and changed != before and rest.passes:
            with contextlib.suppress(UnsupportedError):
                _blaming(culprit, lambda: finish_and_run(changed))
        return changed
    assert_same(got, want, culprit, tolerance)
    return changed


def _is_placed(kernel: Kernel) -> bool:
    return any(launch.placement for launch in kernel.launches)


def _without_allocator(rest: Pipeline, kernel: Kernel, ctx: PassContext) -> Pipeline:
    """If the next pass that changes a kernel places its buffers, leave it out, or it would hide another placement."""
    for one in rest.passes:
        if (after := Pipeline([one]).run(kernel, ctx)).launches != kernel.launches:
            return rest.without(one.name) if _is_placed(after) else rest
    return rest


def _blaming(culprit: str, run: Callable[[], Results]) -> Results:
    try:
        return run()
    except CheckError as error:
        raise CheckError(f"after {culprit}: {error.message}", error.loc) from None
