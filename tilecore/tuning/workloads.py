"""What candidates are run on: inputs, and the results that the reference gives for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from tilecore.backend import Signature
from tilecore.compiled import Param
from tilecore.context import Target
from tilecore.profiler import TensorSupplyType, arrays
from tilecore.profiler.profiler import results_of
from tilecore.profiler.supply import make_inputs
from tilecore.tuning import measuring
from tilecore.tuning.measuring import Workload


def describe(value: Any) -> Any:
    """What a time may depend on, of an argument: for an array, all but its contents."""
    if not arrays.is_array(value):
        return value
    if arrays.is_torch(value):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(value.shape), getattr(value, "strides", None), value.dtype, str(getattr(value, "device", ""))


@attrs.frozen(slots=False)
class Prepared:
    inputs: Sequence[Any]
    expected: Sequence[Any] | None
    checked_by_caller: bool

    @property
    def workload(self) -> Workload:
        return Workload(list(self.inputs), None if self.checked_by_caller else self.expected)

    @functools.cached_property
    def packed(self) -> bytes:
        return measuring.pack(self.workload)


@attrs.define
class Workloads:
    """Candidates share a workload while their parameters are the same. A split-K workspace may not be."""

    target: Target
    supply_type: TensorSupplyType
    supply_prog: Callable[[list[Param]], Sequence[Any]] | None
    reference: Callable[..., Any] | None
    checked_by_caller: bool
    _last: tuple[str, Prepared] | None = None

    def get(self, signature: Signature, given: Sequence[Any] | None) -> Prepared:
        """`given` are the arguments of the call that started the search, if it had any."""
        params = [Param.of(param) for param in signature.inputs]
        key = repr((params, given and [*map(describe, given)]))
        if self._last is None or self._last[0] != key:
            if given is not None:
                inputs = given
            elif self.supply_prog:
                inputs = self.supply_prog(params)
            else:
                inputs = make_inputs(signature, self.supply_type, self.target, {})
            expected = self.reference and results_of(self.reference, signature, inputs)
            self._last = key, Prepared(inputs, expected or None, self.checked_by_caller)
        return self._last[1]
