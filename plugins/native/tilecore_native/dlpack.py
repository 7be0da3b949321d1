"""The DLPack structures (version 1), which are read directly because NumPy cannot import every element type."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

__all__ = [
    "COPIED", "CPU", "CUDA", "CUDA_HOST", "CUDA_MANAGED", "READ_ONLY", "TYPES", "Exchange", "Tensor", "exchange_of",
    "open_capsule",
]  # fmt: skip

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
READ_ONLY, COPIED = 1, 2
LEGACY_STREAM = 1  # what `__dlpack__` calls CUDA's stream 0

#: Each element type's code, bits and lanes.
TYPES: dict[str, tuple[int, int, int]] = {
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    "bool": (6, 8, 1),
    "float8_e4m3fn": (10, 8, 1),
    "float8_e5m2": (12, 8, 1),
    "float8_e8m0fnu": (14, 8, 1),
    "float4_e2m1fn_x2": (17, 4, 2),
}
_NAMES = {key: name for name, key in TYPES.items()}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),  # null for a contiguous array
        ("byte_offset", c_uint64),
    )

    @property
    def dtype(self) -> str:
        key = (self.code, self.bits, self.lanes)
        return _NAMES.get(key) or "DLPack type (code {}, {} bits, {} lanes)".format(*key)


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


class Exchange(ctypes.Structure):
    """The C functions that an array type offers as `__dlpack_c_exchange_api__`."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("previous", c_void_p),
        ("allocate", c_void_p),
        ("to_managed", c_void_p),
        ("from_managed", c_void_p),
        ("describe", c_void_p),  # int (PyObject *, Tensor *)
        ("current_stream", c_void_p),  # int (device type, device id, void **)
    )

    def stream(self, kind: int, number: int) -> int:
        handle = c_void_p()
        ctypes.PYFUNCTYPE(ctypes.c_int, c_int32, c_int32, c_void_p)(self.current_stream)(
            kind, number, ctypes.byref(handle)
        )
        return handle.value or 0


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_contents = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def open_capsule(capsule: Any) -> tuple[Tensor, int]:
    """A capsule's tensor and flags. The capsule is not consumed, so it keeps the memory until it is dropped."""
    if _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            raise BufferError(f"it uses DLPack {managed.major}.{managed.minor}, and only version 1 is known")
        return managed.tensor, managed.flags
    if _is_named(capsule, b"dltensor"):
        return Tensor.from_address(_contents(capsule, b"dltensor")), 0
    raise BufferError("its __dlpack__ returned no DLPack capsule")


def exchange_of(kind: type) -> Exchange | None:
    """An array type's C interface, if it has one with every function that a launcher needs."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if not _is_named(capsule, b"dlpack_exchange_api"):
        return None
    table = Exchange.from_address(_contents(capsule, b"dlpack_exchange_api"))
    return table if table.major == 1 and table.describe and table.current_stream else None
