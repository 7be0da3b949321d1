"""Tile operations that a function of NumPy arrays defines."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import attrs

from tilecore.errors import TileError
from tilecore.ir.dtypes import DTYPES, FLOAT32, DType
from tilecore.ir.expr import Expr, Region
from tilecore.ir.stmt import Body, Effect, reads, writes
from tilecore.ir.tiles import Composite

__all__ = ["NumpyOp"]


@attrs.frozen
class NumpyOp(Composite):
    """Base of tile operations whose meaning is their `reference` method.

    That method's parameters are named after the fields that it reads: a `Region` arrives as an array, and an `Expr` as
    one with no axes. It returns an array for each field in `results`, which is broadcast, converted and stored once all
    have been computed. The interpreter calls it with real arrays. For other targets it is traced into loops and
    reductions, which is the statement's expansion.
    """

    #: The names of the `Region` fields that it writes.
    results: ClassVar[tuple[str, ...]] = ("dst",)
    reference: ClassVar[Callable[..., Any]]

    @property
    def operands(self) -> dict[str, Region | Expr]:
        """What `reference` is given, by name."""
        found = {name: getattr(self, name, None) for name in inspect.signature(self.reference).parameters}
        return {name: self._require(name, value, Region | Expr) for name, value in found.items()}

    @property
    def targets(self) -> tuple[Region, ...]:
        return tuple(self._require(name, getattr(self, name, None), Region) for name in self.results)

    def _require(self, name: str, value: Any, kind: Any) -> Any:
        if not isinstance(value, kind):
            wanted = "a Region" if kind is Region else "a Region or an Expr; read any other as `self.name`"
            raise TileError(f"{type(self).__name__} has no field `{name}` that holds {wanted}", self.loc)
        if isinstance(value, Region) and not value.is_static:
            raise TileError(f"{type(self).__name__} needs a `{name}` of constant shape", self.loc)
        return value

    @staticmethod
    def working_type(dtype: DType) -> DType:
        """The type in which `reference` gets an operand: float32 for a narrower float, and a byte for four bits."""
        if dtype.is_float:
            return FLOAT32 if dtype.bits < 32 else dtype
        return DTYPES[f"{dtype.kind}8"] if dtype.bits < 8 else dtype

    def call(self, arrays: Mapping[str, Any]) -> Any:
        """What `reference` returns for real arrays."""
        try:
            return self.reference(**arrays)
        except TileError:
            raise
        except Exception as error:
            message = f"the reference of {type(self).__name__} raised {type(error).__name__}: {error}"
            raise TileError(message, self.loc) from error

    def paired(self, returned: Any) -> Sequence[tuple[Region, Any]]:
        """Each target, with its part of what `reference` returned. Axes of extent 1 may be missing from either."""
        import numpy as np

        parts = returned if isinstance(returned, tuple) else (returned,)
        if len(parts) != len(self.results) or returned is None:
            raise TileError(
                f"the reference of {type(self).__name__} must return {' and '.join(self.results)}", self.loc
            )
        pairs = []
        for name, target, part in zip(self.results, self.targets, parts, strict=True):
            shape = np.shape(part)
            if [n for n in shape if n != 1] == [n for n in target.dims if n != 1]:
                part = np.reshape(part, target.dims)
            elif len(shape) > len(target.dims) or any(
                n not in (1, m) for n, m in zip(shape[::-1], target.dims[::-1], strict=False)
            ):
                message = f"{type(self).__name__} gives a result of shape {shape}, and its `{name}` has {target.dims}"
                raise TileError(message, self.loc)
            pairs.append((target, part))
        return pairs

    def effects(self) -> tuple[Effect, ...]:
        return reads(*(each for each in self.operands.values() if isinstance(each, Region))) + writes(*self.targets)

    def expand(self) -> Body:
        from tilecore.ir.arrays.tracing import expansion

        return expansion(
            self.operands, self.reference, self.call, self.paired, self.working_type, type(self).__name__, self.loc
        )
