"""Native code that reads an argument. It accepts only objects like one that Python has already checked."""

from __future__ import annotations

import ctypes
import functools
import numbers
import sys
from typing import Any, NamedTuple

from tilecore.ir import Var
from tilecore.ir.dtypes import FLOAT32, FLOAT64
from tilecore_native import arrays, dlpack
from tilecore_native.emitter import Emitter, NotNative

__all__ = ["Fields", "exchange_of", "expect_type", "read_array", "read_scalar"]

_HEAD = object.__basicsize__  # the header of every object, which ends with its type
# Where NumPy's stable ABI keeps the fields of an array and of a dtype.
_DATA, _RANK, _SHAPE, _STRIDES, _DTYPE, _FLAGS = (_HEAD + offset for offset in (0, 8, 16, 24, 40, 48))
_SCALAR_TYPE, _BYTE_ORDER = _HEAD, _HEAD + 10
_WRITEABLE = 0x400
_TENSOR_IMPL_SIZE = 208  # the limit that torch's headers assert for `c10::TensorImpl`


class Fields(NamedTuple):
    address: str
    shape: list[str]
    strides: list[str]  # in elements


def expect_type(code: Emitter, value: str, example: Any) -> None:
    code.expect("eq", "ptr", code.load("ptr", value, _HEAD - 8), code.constant(type(example)))


def read_scalar(code: Emitter, value: str, example: Any, param: Var) -> str:
    """A scalar's word."""
    if example is None:
        return "0"
    if param.dtype in (FLOAT32, FLOAT64) and isinstance(example, numbers.Real):
        number = code.python("double", "PyFloat_AsDouble", f"ptr {value}")
        code.expect("eq", "ptr", code.python("ptr", "PyErr_Occurred"), "null")
        if param.dtype == FLOAT64:
            return code.let(f"bitcast double {number} to i64")
        bits = code.let(f"bitcast float {code.let(f'fptrunc double {number} to float')} to i32")
        return code.let(f"zext i32 {bits} to i64")
    if param.dtype.is_float or not isinstance(example, numbers.Integral):
        raise NotNative
    whole, (low, high) = code.python("i64", "PyLong_AsLongLong", f"ptr {value}"), param.dtype.limits
    code.expect("eq", "ptr", code.python("ptr", "PyErr_Occurred"), "null")
    code.expect("sge", "i64", whole, low)
    code.expect("sle", "i64", whole, min(high, (1 << 63) - 1))
    return whole


def read_array(code: Emitter, value: str, example: Any, written: bool) -> Fields:
    """An array of the example's rank, element type and device, which has elements."""
    library = arrays.library_of(example)
    if library is arrays.NUMPY:
        fields = _read_numpy(code, value, example, written)
    else:
        fields = _read_exchanged(code, value, exchange_of(example), library.read(example))
    if library is arrays.TORCH:
        _expect_not_negated(code, value)
    code.expect("ne", "i64", fields.address, 0)
    for extent in fields.shape:
        code.expect("sgt", "i64", extent, 0)
    return fields


def offset_of(word: int, address: int, size: int) -> int:
    """Where a 64-bit word first lies, within `size` bytes of memory."""
    for offset in range(0, size, 8):
        if ctypes.c_uint64.from_address(address + offset).value == word:
            return offset
    raise LookupError(word)


@functools.cache
def _negation_flag() -> tuple[int, int, int] | None:
    """How to read `Tensor.is_neg()` from memory, or None if this build of torch does not show it.

    The result is the offset of a tensor's pointer to its `TensorImpl`, the offset there of its dispatch keys, and the
    key's bit. Torch promises neither offset, so both are found by looking at a tensor whose fields are known.
    """
    torch = sys.modules["torch"]
    try:
        plain = torch.zeros(1, device="cpu")
        negated = torch._neg_view(plain)
        keys = [torch._C._dispatch_keys(tensor).raw_repr() for tensor in (plain, negated)]
        places = {
            (offset_of(t._cdata, id(t), type(t).__basicsize__), offset_of(key, t._cdata, _TENSOR_IMPL_SIZE))
            for t, key in zip((plain, negated), keys, strict=True)
        }
    except (AttributeError, LookupError):
        return None
    bit = keys[0] ^ keys[1]
    return (*places.pop(), bit) if len(places) == 1 and bit.bit_count() == 1 else None


def _expect_not_negated(code: Emitter, value: str) -> None:
    """DLPack hides that a view such as `z.conj().imag` is negated. Calling `is_neg` would slow every launch."""
    if flag := _negation_flag():
        impl, keys, bit = flag
        code.expect("eq", "i64", code.let(f"and i64 {code.load('i64', code.load('ptr', value, impl), keys)}, {bit}"), 0)
    else:
        name = f"ptr {code.constant('is_neg')}"
        answer = code.python("ptr (ptr, ptr, ...)", "PyObject_CallMethodObjArgs", f"ptr {value}", name, "ptr null")
        code.python("void", "Py_DecRef", f"ptr {answer}")
        code.expect("eq", "ptr", answer, code.constant(False))


def exchange_of(example: Any) -> dlpack.Exchange:
    if (exchange := dlpack.exchange_of(type(example))) is None:
        raise NotNative
    return exchange


def _numbers(code: Emitter, base: str, offset: int, count: int) -> list[str]:
    if not count:
        return []
    items = code.load("ptr", base, offset)
    code.expect("ne", "ptr", items, "null")
    return [code.load("i64", items, 8 * axis) for axis in range(count)]


def _read_numpy(code: Emitter, value: str, example: Any, written: bool) -> Fields:
    dtype = code.load("ptr", value, _DTYPE)
    code.expect("eq", "ptr", code.load("ptr", dtype, _SCALAR_TYPE), code.constant(example.dtype.type))
    code.expect("eq", "i8", code.load("i8", dtype, _BYTE_ORDER), ord(example.dtype.byteorder))
    code.expect("eq", "i32", code.load("i32", value, _RANK), example.ndim)
    if written:
        code.expect("ne", "i32", code.let(f"and i32 {code.load('i32', value, _FLAGS)}, {_WRITEABLE}"), 0)
    strides = []
    for step in _numbers(code, value, _STRIDES, example.ndim):
        code.expect("eq", "i64", code.let(f"and i64 {step}, {example.itemsize - 1}"), 0)
        strides.append(code.let(f"ashr i64 {step}, {example.itemsize.bit_length() - 1}"))
    return Fields(code.load("i64", value, _DATA), _numbers(code, value, _SHAPE, example.ndim), strides)


def _read_exchanged(code: Emitter, value: str, exchange: dlpack.Exchange, like: arrays.Array) -> Fields:
    if like.dtype not in dlpack.TYPES:
        raise NotNative
    field, rank, tensor = dlpack.Tensor, len(like.shape), code.slot(ctypes.sizeof(dlpack.Tensor))
    code.expect("eq", "i32", code.call("i32", exchange.describe, f"ptr {value}", f"ptr {tensor}"), 0)
    kind, bits, lanes = dlpack.TYPES[like.dtype]
    code.expect("eq", "i32", code.load("i32", tensor, field.code.offset), kind | bits << 8 | lanes << 16)
    code.expect("eq", "i32", code.load("i32", tensor, field.ndim.offset), rank)
    code.expect("eq", "i32", code.load("i32", tensor, field.device_type.offset), like.device.kind)
    if like.device != arrays.HOST:
        code.expect("eq", "i32", code.load("i32", tensor, field.device_id.offset), like.device.number)
    address = code.let(f"add i64 {code.load('i64', tensor)}, {code.load('i64', tensor, field.byte_offset.offset)}")
    return Fields(address, *(_numbers(code, tensor, at.offset, rank) for at in (field.shape, field.strides)))
