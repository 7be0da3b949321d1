"""Packed pairs of floats. A pair is two scalars, and an array of pairs has one more axis, so every target runs them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

import tilecore.language as T
from tilecore.errors import TileError
from tilecore.language.intrinsic import Array, Value, allocate


def _lanewise(name: str, function: Callable[..., Any]) -> Callable[..., Pair]:
    def apply(*operands: Any) -> Pair:
        if not all(isinstance(operand, Pair) for operand in operands):
            raise TileError(f"{name} takes packed pairs, such as T.bfloat16x2(a, b)")
        return Pair(*map(function, *operands))

    apply.__doc__ = f"Apply `{name.removesuffix('2')}` to both halves of packed pairs."
    return apply


class Pair(NamedTuple):
    x: Value
    y: Value

    # A tuple's own operators would join or repeat it.
    __add__ = __radd__ = _lanewise("+", operator.add)  # type: ignore[misc, assignment]
    __mul__ = __rmul__ = _lanewise("*", operator.mul)  # type: ignore[misc, assignment]
    __sub__ = _lanewise("-", operator.sub)  # type: ignore[misc]


class Pairs(Array):
    """An on-chip array of pairs."""

    @property
    def shape(self) -> tuple[Any, ...]:
        return super().shape[:-1]

    def _halves(self, key: Any) -> list[Any]:
        indices = key if isinstance(key, tuple) else (key,)
        if any(isinstance(index, slice) for index in indices):
            raise TileError(f"`{self.name}` holds packed pairs, so it cannot be sliced; take a T.view of it")
        return [Array.__getitem__(self, (*indices, half)) for half in range(2)]

    def __getitem__(self, key: Any) -> Pair:
        return Pair(*self._halves(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(value, Pair):
            raise TileError(f"an element of `{self.name}` is a packed pair")
        for place, half in zip(self._halves(key), value, strict=True):
            place.store(half)


@attrs.frozen
class PairType:
    """The type of a pair, which makes one when called."""

    half: str

    def __call__(self, x: Any, y: Any) -> Pair:
        return Pair(T.cast(x, self.half), T.cast(y, self.half))

    def allocate(self, shape: tuple[Any, ...], scope: str) -> Pairs:
        return Pairs(allocate((*shape, 2), self.half, scope).buffer)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "abs2": T.abs,
    "add2": operator.add,
    "fma2": T.fma,
    "max2": T.max,
    "min2": T.min,
    "mul2": operator.mul,
    "sub2": operator.sub,
}

NAMES: dict[str, object] = {
    **{f"{half}x2": PairType(half) for half in ("float16", "bfloat16", "float32")},
    **{name: _lanewise(name, function) for name, function in _OPERATIONS.items()},
}
