"""Which calls share a search: those whose dynamic sizes round up to the same powers of two.

For `X: T.Tensor((n, 64))`, shapes (5000, 64) and (8192, 64) are both in the bucket (8192,). If only some candidates
promise `n % 128 == 0`, the bucket also says whether that holds, since such a candidate refuses the other calls.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilecore import next_power_of_2, preconditions
from tilecore.ir import Buffer, Expr, Kernel, Var, build, static, visit
from tilecore.language.eager import strides_of
from tilecore.profiler import arrays


def _numbers(tensor: Buffer, array: Any) -> Iterator[tuple[Expr, int]]:
    """Each extent and stride that a tensor declares, with the array's value for it."""
    yield from zip(tensor.shape, array.shape, strict=False)
    if tensor.strides and (hasattr(array, "stride") or hasattr(array, "strides")):
        yield from zip(tensor.strides, strides_of(array), strict=False)


def _promises(kernel: Kernel) -> dict[str, Expr]:
    """A kernel's promises about its dynamic sizes alone, by their text."""
    conditions = (promise.condition for promise in preconditions.promises(kernel))
    return {str(each): each for each in conditions if each.free.isdisjoint(kernel.params)}


class Buckets:
    """Sorts the calls of some candidates. A call is given as its arguments, by their parameters' names."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._tensors = [param for param in kernels[0].params if isinstance(param, Buffer)]
        promises = [_promises(kernel) for kernel in kernels]
        everyone = {text: condition for each in promises for text, condition in each.items()}
        self._disputed = [everyone[text] for text in sorted(everyone) if any(text not in each for each in promises)]

    def _pairs(self, call: Mapping[str, Any]) -> list[tuple[Expr, int]]:
        given = [(tensor, call[tensor.name]) for tensor in self._tensors if arrays.is_array(call.get(tensor.name))]
        return [pair for tensor, array in given for pair in _numbers(tensor, array)]

    def _holds(self, condition: Expr, call: Mapping[str, Any]) -> bool | None:
        """None if the condition has a size that is not, by itself, an extent or a stride."""
        sizes = {var: build.const(int(value), var.dtype) for var, value in self._pairs(call) if isinstance(var, Var)}
        return visit.substitute(condition, sizes) is build.TRUE if condition.free <= sizes.keys() else None

    def fixed(self, call: Mapping[str, Any]) -> tuple[int, ...]:
        """The call's values for the extents and strides that are compiled in."""
        return tuple(value for declared, value in self._pairs(call) if static(declared) is not None)

    def of(self, call: Mapping[str, Any]) -> tuple[int, ...]:
        """The call's dynamic extents and strides, rounded up, and then 1 or 0 for each promise that only some make."""
        values = [int(value) for declared, value in self._pairs(call) if static(declared) is None]
        verdicts = [self._holds(condition, call) for condition in self._disputed]
        if None in verdicts:
            return tuple(values)
        return *(value and next_power_of_2(value) for value in values), *(int(bool(each)) for each in verdicts)

    def admits(self, kernel: Kernel, call: Mapping[str, Any]) -> bool:
        """Whether the call keeps a candidate's promises, as far as can be told."""
        return all(self._holds(condition, call) is not False for condition in _promises(kernel).values())
