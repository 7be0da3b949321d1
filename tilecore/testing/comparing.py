"""Running one program in two ways, and comparing all that it returns and writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilecore.compiled import CompiledKernel
from tilecore.compiler import compile, lower
from tilecore.context import Pass
from tilecore.errors import UnsupportedError
from tilecore.ir import Kernel, Level
from tilecore.ir.verify import verify
from tilecore.options import CompileOptions
from tilecore.pipeline import Pipeline
from tilecore.targets import TargetLike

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
    """Run a `T.prim_func`, or Tile or Scheduled IR, on copies of NumPy arguments. Gives each tensor by name."""
    level = func.level if isinstance(func, Kernel) else Level.TILE
    if level is Level.MACHINE:
        raise UnsupportedError("Machine IR cannot be interpreted; compare the results of its backend instead")
    return results_of(compile(func, out_idx, "interp", pipeline=None if level is Level.TILE else Pipeline(())), args)


def check_pass(
    under_test: Pass,
    func: Any,
    *args: Any,
    out_idx: int | Sequence[int] | None = None,
    target: TargetLike = "interp",
    after: str | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    tolerance: float = 0,
) -> Kernel:
    """Assert that a pass leaves valid IR and keeps a program's results. Returns that IR, for further checks.

    The pass gets the program as it was traced, or as the target's pipeline leaves it after the pass `after`.
    """
    earlier = Pipeline.default(target).until(after) if after else Pipeline(())
    before = lower(func, target, out_idx=out_idx, pass_configs=pass_configs, pipeline=earlier)
    changed = Pipeline([under_test]).run(before, CompileOptions(None, target, pass_configs).context())
    verify(changed)
    assert_same(interpret(changed, *args), interpret(before, *args), f"the pass {under_test.name!r}", tolerance)
    return changed
