"""Array libraries: how to see an array of each without copying it, make a new one, and find its stream."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilecore.errors import ArgumentError
from tilecore.ir import DType
from tilecore_native import dlpack

__all__ = [
    "CUPY", "FOREIGN", "HOST", "NUMPY", "TORCH", "Allocator", "Array", "CuPy", "Device", "Library", "NumPy", "Shape",
    "Torch", "contiguous_strides", "default_library", "is_array", "library_of", "storage_types",
]  # fmt: skip

Shape = tuple[int, ...]
Allocator = Callable[[Shape], Any]


class Device(NamedTuple):
    """A DLPack device type, and which one of that type."""

    kind: int
    number: int = 0

    def __str__(self) -> str:
        names = {dlpack.CPU: "cpu", dlpack.CUDA: f"cuda:{self.number}"}
        return names.get(self.kind, f"DLPack device type {self.kind}")


HOST = Device(dlpack.CPU)


class Array(NamedTuple):
    """An array as its library describes it. `strides` count elements; `owner` keeps the memory alive."""

    address: int
    shape: Shape
    strides: Shape
    dtype: str
    device: Device
    writable: bool
    owner: Any


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def storage_types(dtype: DType) -> tuple[str, ...]:
    """The element types of the arrays that may hold a tensor. An output has the first that its library knows."""
    packed = {"float4_e2m1fn": ("float4_e2m1fn_x2", "uint8", "int8"), "int4": ("int8", "uint8")}
    return {**packed, "uint4": ("uint8", "int8"), "handle": ("int64", "uint64")}.get(dtype, (str(dtype),))


class Library:
    """A library known only through DLPack. Without DLPack's C interface, its stream is the default one.

    Its outputs are made by a library that can allocate on the device, and handed over by `from_dlpack`.
    """

    def read(self, value: Any, stream: int | None = None) -> Array:
        """Describe an array. Any exception means that it cannot be shared.

        `stream`, by DLPack's numbers, is made to wait for an array on a GPU. Torch's are left to the caller.
        """
        kind, number = value.__dlpack_device__()
        if stream is None and kind in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            stream = self._no_wait(value, Device(dlpack.CUDA, number))
        try:
            capsule = value.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
        except TypeError:
            capsule = value.__dlpack__(stream=stream)
        tensor, flags = dlpack.open_capsule(capsule)
        shape = tuple(tensor.shape[: tensor.ndim])
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else contiguous_strides(shape)
        kind = {dlpack.CUDA_HOST: dlpack.CPU, dlpack.CUDA_MANAGED: dlpack.CUDA}.get(kind, int(kind))
        device = HOST if kind == dlpack.CPU else Device(kind, number)
        writable = not flags & (dlpack.READ_ONLY | dlpack.COPIED)
        return Array(tensor.data + tensor.byte_offset, shape, strides, tensor.dtype, device, writable, capsule)

    def _no_wait(self, value: Any, device: Device) -> int | None:
        """What to tell `__dlpack__` so that no other stream waits. DLPack has -1, which JAX takes for a handle."""
        return self.stream(device, value) or None

    def allocator(self, dtype: DType, device: Device, alignment: int) -> Allocator:
        """A function from a shape to a new contiguous array, of one of the `storage_types`."""
        return default_library(device).allocator(dtype, device, alignment)

    def restride(self, flat: Any, shape: Shape, strides: Shape) -> Any:
        """View a new array of one axis with other strides."""
        return library_of(flat).restride(flat, shape, strides)

    def adopt(self, output: Any, like: Any) -> Any:
        """A finished output, as an array of the same kind as the input `like`."""
        namespace = getattr(like, "__array_namespace__", None)
        return output if namespace is None or self is not FOREIGN else namespace().from_dlpack(output)

    def copy(self, value: Any) -> Any:
        """A copy of a contiguous array, or None if the library offers no way to make one."""
        return value.copy() if hasattr(value, "copy") else None

    def stream(self, device: Device, like: Any) -> int:
        """The handle of the current stream, for a call whose first array is `like`."""
        exchange = dlpack.exchange_of(type(like))
        return 0 if exchange is None else exchange.stream(*device)


class NumPy(Library):
    def read(self, value: Any, stream: int | None = None) -> Array:
        dtype, size = value.dtype, value.itemsize or 1
        if value.size and any(step % size and n > 1 for n, step in zip(value.shape, value.strides, strict=True)):
            raise BufferError(f"its strides, {value.strides} bytes, are not whole elements")
        strides = tuple(step // size for step in value.strides)
        return Array(value.ctypes.data, value.shape, strides, _numpy_name(dtype), HOST, value.flags.writeable, value)

    def allocator(self, dtype: DType, device: Device, alignment: int) -> Allocator:
        import numpy as np

        element = _numpy_type(dtype)
        if alignment <= 16:  # what malloc promises
            return functools.partial(np.empty, dtype=element)

        def allocate(shape: Shape) -> Any:
            memory = np.empty(math.prod(shape) * element.itemsize + alignment, np.uint8)
            return np.ndarray(shape, element, memory, -memory.ctypes.data % alignment)

        return allocate

    def restride(self, flat: Any, shape: Shape, strides: Shape) -> Any:
        import numpy as np

        return np.ndarray(shape, flat.dtype, flat.view(np.uint8), 0, [step * flat.itemsize for step in strides])


class Torch(Library):
    def read(self, value: Any, stream: int | None = None) -> Array:
        place = value.device
        if place.type not in ("cpu", "cuda"):
            raise BufferError(f"it is on the {place.type} device")
        if value.is_neg():
            raise BufferError("it is a view whose memory holds the opposite signs; pass `.resolve_neg()`")
        device = HOST if place.type == "cpu" else Device(dlpack.CUDA, place.index)
        address, dtype = value.data_ptr(), str(value.dtype).removeprefix("torch.")
        if not address and value.numel():
            raise BufferError("it has no memory of its own")
        return Array(address, tuple(value.shape), value.stride(), dtype, device, True, value)

    def allocator(self, dtype: DType, device: Device, alignment: int) -> Allocator:
        torch = importlib.import_module("torch")
        element = next(getattr(torch, name) for name in storage_types(dtype) if hasattr(torch, name))
        empty = functools.partial(torch.empty, dtype=element, device=torch.device(str(device)))
        if alignment <= (64 if device == HOST else 512):  # what its allocators promise
            return empty

        def allocate(shape: Shape) -> Any:
            count, memory = math.prod(shape), empty(math.prod(shape) + alignment)
            start = -memory.data_ptr() % alignment // memory.element_size()
            return memory[start : start + count].view(shape)

        return allocate

    def restride(self, flat: Any, shape: Shape, strides: Shape) -> Any:
        return flat.as_strided(shape, strides)

    def copy(self, value: Any) -> Any:
        return value.detach().clone()

    def stream(self, device: Device, like: Any) -> int:
        return int(importlib.import_module("torch").cuda.current_stream(device.number).cuda_stream)


class CuPy(Library):
    def _no_wait(self, value: Any, device: Device) -> int | None:
        return -1

    def allocator(self, dtype: DType, device: Device, alignment: int) -> Allocator:
        cupy, element = importlib.import_module("cupy"), _numpy_type(dtype)

        def allocate(shape: Shape) -> Any:
            with cupy.cuda.Device(device.number):
                return cupy.empty(shape, element)

        return allocate

    def restride(self, flat: Any, shape: Shape, strides: Shape) -> Any:
        return type(flat)(shape, flat.dtype, flat.data, tuple(step * flat.itemsize for step in strides))

    def stream(self, device: Device, like: Any) -> int:
        return int(importlib.import_module("cupy").cuda.get_current_stream(device.number).ptr)


FOREIGN, NUMPY, TORCH, CUPY = Library(), NumPy(), Torch(), CuPy()
_KNOWN = {("numpy", "ndarray"): NUMPY, ("torch", "Tensor"): TORCH, ("cupy", "ndarray"): CUPY}


@functools.cache
def _numpy_name(dtype: Any) -> str:
    return str(dtype.name if dtype.isnative else dtype.str)


def _numpy_type(dtype: DType) -> Any:
    from tilecore.ir.semantics import numpy_dtype

    return numpy_dtype(next(name for name in storage_types(dtype) if not name.endswith("_x2")))


def library_of(value: Any) -> Library:
    for (module, name), library in _KNOWN.items():
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return library
    return FOREIGN


def default_library(device: Device) -> Library:
    """The library that allocates when no input says which."""
    if device == HOST:
        return NUMPY
    for module, library in (("torch", TORCH), ("cupy", CUPY)):
        if importlib.util.find_spec(module):
            return library
    raise ArgumentError(f"allocating an array on {device} needs torch or CuPy; install one, or pass the outputs in")


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__")
