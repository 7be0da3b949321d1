"""The array that a reference is given while it is traced."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tilecore.ir import build
from tilecore.ir.arrays import ufuncs
from tilecore.ir.arrays.tables import UntraceableError, dtype_of, table
from tilecore.ir.dtypes import BOOL, INT32
from tilecore.ir.expr import Expr
from tilecore.ir.formulas import Emit, Formula
from tilecore.ir.ops import COMBINERS

__all__: list[str] = []


def formula(value: Any) -> Formula:
    return value.formula if isinstance(value, Traced) else table(value)


def stand_in(value: Any) -> Any:
    """Something of the same shape and type that NumPy can compute with."""
    return np.ones(value.shape, value.dtype) if isinstance(value, Traced) else value


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    #: The NumPy functions that take it. `functions.py` fills this in.
    functions: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {}

    def __init__(self, formula: Formula, emit: Emit) -> None:
        self.formula, self.emit = formula, emit
        #: Whether it may share its elements with another array, which an assignment would then have to change too.
        self.is_shared = False

    shape = property(lambda self: self.formula.shape)
    dtype = property(lambda self: np.dtype(str(self.formula.dtype)))
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    T = property(lambda self: np.transpose(self))
    mT = property(lambda self: np.swapaxes(self, -1, -2))

    def like(self, formula: Formula) -> Traced:
        return Traced(formula, self.emit)

    def view(self, formula: Formula) -> Traced:
        result = self.like(formula)
        self.is_shared = result.is_shared = True
        return result

    def moved(self, move: Callable[[Any], Any]) -> Traced:
        """What a function that only picks and arranges elements makes of it."""
        sources = [table(move(indices)).element for indices in np.indices(self.shape, np.int32)]
        return self.view(Formula(np.shape(move(stand_in(self))), self.formula.at(sources)))

    def gathered(self, shape: tuple[int, ...], indices: Sequence[Any]) -> Traced:
        """The elements at some arrays of indices. A negative one counts from the end, and one outside is clamped."""

        def inside(index: Any, extent: int) -> Expr:
            at = build.cast(formula(index).element, INT32)
            if not isinstance(index, Traced):
                return build.cast(table(np.asarray(index) % extent).element, INT32)
            return build.minimum(build.maximum(build.select(build.lt(at, 0), build.add(at, extent), at), 0), extent - 1)

        return self.like(Formula(shape, self.formula.at(list(map(inside, indices, self.shape)))))

    def __len__(self) -> int:
        return len(stand_in(self))

    def __iter__(self) -> Iterator[Traced]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: Any) -> Traced:
        items = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(item, Traced) for item in items):
            return self.moved(lambda array: array[key])
        if any(getattr(item, "dtype", None) == np.bool_ for item in items):
            raise UntraceableError("it indexes by a mask, so a shape depends on the data; use numpy.where")
        if len(items) == self.ndim and not any(item is None or isinstance(item, slice | type(...)) for item in items):
            return self.gathered(np.broadcast_shapes(*map(np.shape, items)), items)
        axes = [k for k, item in enumerate(items) if not (isinstance(item, slice) and item == slice(None))]
        if len(axes) > 1:
            raise UntraceableError("it mixes computed indices with other subscripts; index in two steps")
        return np.take(self, items[axes[0]], axes[0])  # type: ignore[no-any-return]

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, Traced) and key.dtype == np.bool_ and key.shape == self.shape and not np.ndim(value):
            return self.assign(np.where(key, value, self))
        sources = np.full(self.shape, -1, np.int32)
        sources[key] = np.arange(np.size(value)).reshape(np.shape(value))
        new = self.like(formula(value).cast(self.formula.dtype)).moved(lambda array: np.ravel(array)[sources.clip(0)])
        return self.assign(np.where(sources >= 0, new, self))

    def assign(self, value: Any) -> None:
        if self.is_shared:
            raise UntraceableError("it assigns to an array that has been sliced or reshaped; build a new array")
        self.formula = Formula(self.shape, formula(value).cast(self.formula.dtype).element)

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        is_same = not copy and self.dtype == dtype
        return self if is_same else self.like(self.formula.cast(dtype_of(np.empty(0, dtype))))

    def copy(self) -> Traced:
        return self.like(self.formula)

    def flatten(self) -> Traced:
        return self.like(self.formula.reshaped((self.size,)))

    def reshape(self, *shape: Any) -> Traced:
        return self.view(self.formula.reshaped(stand_in(self).reshape(*shape).shape))

    def transpose(self, *axes: Any) -> Traced:
        return self.moved(lambda array: array.transpose(*axes))

    def __getattr__(self, name: str) -> Any:
        if name != "sort" and hasattr(np.ndarray, name) and getattr(np, name, None) in self.functions:
            return functools.partial(getattr(np, name), self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        raise UntraceableError(f"it uses an array's `{name}`")

    def _needs_data(self, *args: Any, **named: Any) -> NoReturn:
        raise UntraceableError("plain Python or a plain array needs the value of an element; use numpy.where")

    __bool__ = __int__ = __float__ = __index__ = __array__ = _needs_data

    def __array_function__(self, function: Callable[..., Any], _: Any, args: Any, named: Any) -> Any:
        if function not in self.functions:
            raise UntraceableError(f"it uses {function.__module__}.{function.__name__}")
        try:
            return self.functions[function](self, *args, **named)
        except TypeError as error:
            reason = str(error).partition("() ")[2] or error
            raise UntraceableError(
                f"it gives numpy.{function.__name__} arguments that are not supported: {reason}"
            ) from None

    def __array_ufunc__(self, ufunc: Any, method: str, *given: Any, out: Any = (), **named: Any) -> Any:
        allowed = {"__call__": set(), "reduce": {"axis", "dtype", "keepdims"}, "accumulate": {"axis", "dtype"}}
        if method not in allowed or named.keys() - allowed[method] or ufunc.nout > 1:
            raise UntraceableError(f"it uses numpy.{ufunc.__name__}.{method} with {', '.join(named) or 'no options'}")
        with np.errstate(all="ignore"):
            model = np.asarray(getattr(ufunc, method)(*map(stand_in, given), **named))
        if ufunc is np.matmul:
            result = self.functions[np.matmul](self, *given)
        elif method == "__call__":
            weak = (type(each) if type(each) in (int, float) else np.asarray(stand_in(each)).dtype for each in given)
            types = ufunc.resolve_dtypes((*weak, None))
            operands = (
                x.astype(t) if isinstance(x, Traced) else np.asarray(x, t) for x, t in zip(given, types, strict=False)
            )
            result = self.like(
                Formula(model.shape, ufuncs.applied(ufunc.__name__, [formula(x).element for x in operands]))
            )
        else:
            result = self._combined(ufunc.__name__, method == "accumulate", named.get("axis", 0), model)
        if not out:
            return result
        if not isinstance(out[0], Traced):
            raise UntraceableError("it updates a plain array in place; write `a = a + b`")
        out[0].assign(result)
        return out[0]

    def _combined(self, name: str, is_scan: bool, axes: Any, model: Any) -> Any:
        dtype = dtype_of(model)
        op, value = ufuncs.operation(name, dtype), self.formula.cast(dtype)
        if op not in COMBINERS:
            raise UntraceableError(f"it combines elements by numpy.{name}, which is not associative")
        value = value.cast(INT32) if dtype == BOOL else value
        for axis in range(self.ndim) if axes is None else normalize_axis_tuple(axes, self.ndim):
            value = value.scanned(op, axis, self.emit) if is_scan else value.reduced(op, axis, self.emit)
        result = self.like(value.cast(dtype).reshaped(model.shape))
        if op not in ("min", "max") or not dtype.is_float:
            return result
        is_empty = self.like(Formula(self.shape, build.op("isnan", self.formula.element)))._combined(
            "logical_and", is_scan, axes, model.astype(bool)
        )
        return np.where(is_empty, np.nan, result)  # the IR gives an infinity where all the elements are NaN
