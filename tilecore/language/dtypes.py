"""Element types as programs see them: names that also cast when called."""

from __future__ import annotations

import builtins
import difflib
import importlib
from typing import TYPE_CHECKING, Any

from tilecore.errors import TileError
from tilecore.ir.dtypes import DTYPES, DType

if TYPE_CHECKING:
    from tilecore.language.values import Value

_ALIASES = {
    "half": "float16",
    "float": "float32",
    "tfloat32": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "float8_e4m3": "float8_e4m3fn",
    "e4m3_float8": "float8_e4m3fn",
    "e5m2_float8": "float8_e5m2",
    "float4_e2m1fn_x2": "float4_e2m1fn",
}
_TORCH_NAMES = {"float4_e2m1fn": "float4_e2m1fn_x2", "int4": "int8", "uint4": "uint8", "handle": "int64"}


def element_type(given: Any) -> DType:
    """The IR's type for a name, a Python type, or a NumPy or torch dtype."""
    if isinstance(given, builtins.str) and given in DTYPES:
        return DTYPES[given]
    name = given.__name__ if isinstance(given, type) else str(given).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in DTYPES:
        nearest = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, DTYPES, 1))
        raise TileError(f"{given!r} is not an element type{nearest}")
    return DTYPES[name]


class dtype(DType):
    """An element type. `T.dtype(x)` takes a name, or a NumPy or torch dtype."""

    __slots__ = ()

    def __new__(cls, given: Any) -> dtype:
        return super().__new__(cls, element_type(given))

    def __call__(self, value: Any) -> Value:
        from tilecore.language.values import cast

        return cast(value, self)

    @property
    def itemsize(self) -> builtins.int:
        return self.bytes

    def as_torch(self) -> Any:
        """The torch dtype of a tensor that holds such elements."""
        return getattr(importlib.import_module("torch"), _TORCH_NAMES.get(self, self))


bool = dtype("bool")
int4, int8, int16, int32, int64 = map(dtype, ("int4", "int8", "int16", "int32", "int64"))
uint4, uint8, uint16, uint32, uint64 = map(dtype, ("uint4", "uint8", "uint16", "uint32", "uint64"))
float16, bfloat16, float32, float64 = map(dtype, ("float16", "bfloat16", "float32", "float64"))
float8_e4m3fn, float8_e5m2, float8_e8m0fnu = map(dtype, ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"))
float4_e2m1fn = dtype("float4_e2m1fn")
handle = ptr = dtype("handle")

short, int, uint, long = int16, int32, uint32, int64
half, float, tfloat32, double = float16, float32, float32, float64
float8_e4m3 = float8_e4m3fn
