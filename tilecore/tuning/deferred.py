"""A call of a tuned eager function that torch is tracing. It has no data to search on, so the choice waits for some."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from tilecore.backend import Signature
from tilecore.compiled import CompiledKernel, Param
from tilecore.context import Target
from tilecore.errors import TileError
from tilecore.gradients import Gradient
from tilecore.ir import Buffer


def common_signature(signatures: Sequence[Signature]) -> Signature:
    """The signature of a function's candidates, which must look alike to a caller."""

    def outline(signature: Signature) -> str:
        params = signature.params
        tensors = [(p.strides, p in signature.used, p in signature.written) for p in params if isinstance(p, Buffer)]
        return repr(([*map(Param.of, params)], signature.outputs, tensors))

    if len(set(map(outline, signatures))) > 1:
        raise TileError(
            f"the configurations of `{signatures[0].name}` take, write or return different tensors, so torch cannot "
            "trace it before it is tuned; get its kernel with `.compile(...)` beforehand, and call that"
        )
    return signatures[0]


@attrs.define(eq=False)
class Deferred:
    """What all the candidates have in common, and a way to choose among them."""

    signature: Signature
    target: Target
    passed: tuple[str, ...]  # the function's parameters that the kernels take
    digest: str  # of the candidates
    gradient: Gradient
    choose: Callable[[Sequence[Any]], CompiledKernel]
    _latest: CompiledKernel | None = None

    def kernel(self, *args: Any) -> CompiledKernel:
        """The best kernel for a call's real arguments or, given none, the one that ran last."""
        if args or not self.passed:
            self._latest = self.choose(args)
        if self._latest is None:
            raise TileError(f"`{self.signature.name}` is tuned when it first runs, so run the program before saving it")
        return self._latest
