"""`differentiable`, which loads torch only once it has a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tilecore
from tilecore.errors import TileError
from tilecore_autodiff.programs import Names


def _recorder(of: Names, kernel: tilecore.CompiledKernel) -> Callable[..., Any]:
    from tilecore_autodiff.autograd import Recorder

    return Recorder(of, kernel)


def differentiable(kernel: Any = None, *, of: Names = None) -> Any:
    """A copy of a compiled kernel or of a `jit` function, whose results torch's autograd can differentiate.

    The backward kernel is derived at the first call that needs it, for just the inputs that require gradients. `of`
    names the results that have gradients, by default all floating-point ones. Given only `of`, it is a decorator.
    """
    if kernel is None:
        return functools.partial(differentiable, of=of)
    if not hasattr(kernel, "with_autograd"):
        is_tuned = hasattr(kernel, "register_backward")
        hint = (
            "; get one with its `.compile(...)`" if is_tuned else "; compile it" if hasattr(kernel, "launches") else ""
        )
        raise TileError(f"expected a compiled kernel or a jit function, not a {type(kernel).__name__}{hint}")
    return kernel.with_autograd(functools.partial(_recorder, of))
