"""Values, and the doubt that follows them from uninitialised memory to wherever they go.

Reading an element that was never written is no mistake: padding is read all the time. The value is only marked
as doubtful, and so is all that is computed from it. The mistake is for doubt to be left in a result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilecore.errors import CheckError, Loc
from tilecore.ir import DType, semantics
from tilecore.ir.semantics import Array

DOUBT = np.dtype("int16")


class Value(NamedTuple):
    """An array. `doubt`, of the same shape, holds each element's number in `Origins`, or zero if it is sound."""

    data: Array
    doubt: Array | None = None

    def map(self, change: Callable[[Array], Array]) -> Value:
        """Rearrange the elements."""
        return Value(change(self.data), None if self.doubt is None else change(self.doubt))

    def at(self, index: Array | slice) -> Value:
        return Value(self.data[index], None if self.doubt is None else self.doubt[index])

    def broadcast(self, shape: tuple[int, ...]) -> Value:
        return self if self.data.shape == shape else self.map(lambda array: np.broadcast_to(array, shape))

    def doubting(self, *doubts: Array | None) -> Value:
        """The same data, with more doubt."""
        found = [doubt for doubt in (self.doubt, *doubts) if doubt is not None]
        if not found:
            return self
        data, doubt = np.broadcast_arrays(self.data, functools.reduce(np.maximum, found))
        return Value(data, doubt if doubt.any() else None)

    def updated(self, index: Array | slice, part: Value) -> Value:
        """A copy with some elements replaced."""
        data = self.data.copy()
        data[index] = part.data
        if self.doubt is None and part.doubt is None:
            return Value(data)
        doubt = np.zeros(data.shape, DOUBT) if self.doubt is None else self.doubt.copy()
        doubt[index] = 0 if part.doubt is None else part.doubt
        return Value(data, doubt)


def scalar(number: float, dtype: DType) -> Value:
    """One value for all lanes."""
    return Value(np.array([number]).astype(semantics.numpy_dtype(dtype)))


def apply(name: str, args: Sequence[Value], source: DType, result: DType) -> Value:
    value = Value(semantics.apply(name, [arg.data for arg in args], source, result))
    doubts = [arg.doubt for arg in args if arg.doubt is not None]
    if doubts and name == "select":
        condition, *sides = args
        doubt = np.where(condition.data, *(DOUBT.type(0) if side.doubt is None else side.doubt for side in sides))
        return value.doubting(condition.doubt, doubt)
    if doubts and name == "bit_and":  # a sure zero masks the other side
        doubt = functools.reduce(np.maximum, doubts)
        for arg in args:
            doubt = np.where((arg.data == 0) & (arg.doubt is None or arg.doubt == 0), DOUBT.type(0), doubt)
        return value.doubting(doubt)
    return value.doubting(*doubts) if doubts else value


def convert(value: Value, source: DType, result: DType) -> Value:
    return Value(semantics.cast(value.data, source, result), value.doubt)


def combine(combiner: str, old: Value, new: Value, dtype: DType) -> Value:
    return new if combiner == "exchange" else apply(combiner, (old, new), dtype, dtype)


def where(loc: Loc | None) -> str:
    return loc.quote() if loc else "an unknown line"


class Origin(NamedTuple):
    """Where doubt began and, once it has been stored in a tensor, where that happened."""

    cause: str
    loc: Loc | None
    stored_at: Loc | None = None

    def error(self, consequence: str, loc: Loc | None) -> CheckError:
        return CheckError(f"{self.cause}\n  at {where(self.loc)}\nand the value {consequence}", loc)


class Origins:
    """Numbers the origins of doubt, from one."""

    def __init__(self) -> None:
        self._numbers: dict[Origin, int] = {}

    def number(self, origin: Origin) -> int:
        if origin not in self._numbers and len(self._numbers) == np.iinfo(DOUBT).max:
            return len(self._numbers)
        return self._numbers.setdefault(origin, len(self._numbers) + 1)

    def __getitem__(self, number: int) -> Origin:
        return list(self._numbers)[number - 1]

    def stored(self, doubt: Array, loc: Loc | None) -> Array:
        """The same doubt, remembering that it was stored in a tensor at `loc`."""
        numbers, which = np.unique(doubt, return_inverse=True)
        renumbered = [self.number(self[n]._replace(stored_at=loc)) if n else 0 for n in numbers]
        return np.array(renumbered, DOUBT)[which]

    def require_sound(self, value: Value, consequence: str, loc: Loc | None) -> Array:
        if value.doubt is not None and value.doubt.any():
            raise self[int(value.doubt.max())].error(consequence, loc)
        return value.data
