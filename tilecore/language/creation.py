"""New tiles: `T.arange`, `T.zeros` and `T.full`."""

from __future__ import annotations

from typing import Any

from tilecore.errors import TileError
from tilecore.ir import build
from tilecore.ir.formulas import Formula
from tilecore.language import regions, subscripts, values
from tilecore.language.allocation import alloc_fragment
from tilecore.language.arrays import Array
from tilecore.language.tiles import Elements, Tile


def arange(start: Any, stop: Any = None, step: int = 1) -> Tile:
    """The integers of a `range`, whose length must be known when the kernel is compiled."""
    first, last = (values.index(x, "a bound of T.arange") for x in ((0, start) if stop is None else (start, stop)))
    if not (step := values.integer(step, "the step of T.arange")):
        raise TileError("the step of T.arange cannot be zero")
    distance = regions.difference(*((last, first) if step > 0 else (first, last)))
    count = -(-subscripts.constant_length(distance, "this T.arange") // abs(step))
    return Tile(Formula.of((count,), lambda at: build.add(first, build.mul(at[0], step))))


def full(shape: Any, value: Any, dtype: Any = None) -> Array:
    """A new fragment that holds a scalar, or a tile broadcast. By default it has that value's type."""
    fragment = alloc_fragment(
        shape, dtype or (value.read() if isinstance(value, Elements) else values.expr(value)).dtype
    )
    fragment.follows_numpy = True
    fragment[...] = value
    return fragment


def zeros(shape: Any, dtype: Any = "float32") -> Array:
    """A new fragment of zeros."""
    return full(shape, 0, dtype)
