"""Arrays that stay on the device between calls, and how the shared argument checks see them."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilecore.errors import ArgumentError
from tilecore.ir import DType
from tilecore.ir.dtypes import DTYPES
from tilecore.ir.semantics import numpy_dtype
from tilecore_native import arrays, views
from tilecore_webgpu.options import DLPACK_WEBGPU, KIND
from tilecore_webgpu.runtime.adapter import adapter

#: The checks find overlap by addresses, so each buffer is given a range of its own, above any that a host has.
_ADDRESSES = itertools.cycle(range(1 << 60, 1 << 62, 1 << 32))


class Array:
    """An array in a WebGPU buffer. `to_device` makes one, and a kernel that is given one returns them.

    Its attributes mean what NumPy's do. It has no arithmetic and no slices.
    """

    device = KIND

    def __init__(
        self, buffer: Any, shape: arrays.Shape, dtype: Any, steps: arrays.Shape | None = None, address: int = 0
    ) -> None:
        self._buffer, self._address = buffer, address or next(_ADDRESSES)
        self._steps = arrays.contiguous_strides(shape) if steps is None else steps
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), self.dtype.itemsize
        self.strides = tuple(step * self.itemsize for step in self._steps)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, once the kernels that were launched before have ended."""
        data = adapter().download(self._buffer, views.span(self.shape, self._steps) * self.itemsize)
        return np.ndarray(self.shape, self.dtype, data, 0, self.strides if self.size else None)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def copy(self) -> Array:
        adapter().copy(self._buffer, buffer := adapter().allocate(self._buffer.size))
        return Array(buffer, self.shape, self.dtype, self._steps)

    def reshape(self, *shape: Any) -> Array:
        """The same memory, in another shape. One extent may be -1."""
        if self._steps != arrays.contiguous_strides(self.shape):
            raise ArgumentError(f"an array with strides {self.strides} cannot be reshaped; it must be contiguous")
        wanted = np.broadcast_to(0, self.shape).reshape(*shape).shape
        return Array(self._buffer, wanted, self.dtype, address=self._address)

    def __setitem__(self, key: object, values: Any) -> None:
        """`array[...] = values` replaces all of its elements."""
        if key is not Ellipsis:
            raise ArgumentError(f"only all of a WebGPU array can be assigned, as `array[...] = values`, not [{key}]")
        if not isinstance(values, Array) or any(map(operator.ne, *(x._form() for x in (self, values)))):
            if arrays.is_array(values) and not isinstance(values, Array | np.ndarray):
                view = view_of(values)
                values = view.opaque().view(numpy_dtype(view.dtype))
            data = np.zeros(views.span(self.shape, self._steps) * self.itemsize, np.uint8)
            np.ndarray(self.shape, self.dtype, data, 0, self.strides if self.size else None)[...] = np.asarray(values)
            adapter().copy(adapter().upload(data), self._buffer)
        elif values._buffer is not self._buffer:
            adapter().copy(values._buffer, self._buffer)

    def _form(self) -> tuple[object, ...]:
        return self.shape, self.dtype, self._steps

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a WebGPU array cannot be seen on the host without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_WEBGPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("no other library can share a WebGPU array; copy it with `.numpy()`")

    def __reduce__(self) -> tuple[Any, ...]:
        return to_device, (self.numpy(),)

    def __repr__(self) -> str:
        return f"<WebGPU array of {self.dtype}{list(self.shape)}>"


def view_of(value: Any) -> views.ArrayView:
    """The memory of any array, whatever a kernel takes it for."""
    array = LIBRARY.read(value)
    dtype = DTYPES.get("uint8" if array.dtype.endswith("_x2") else array.dtype)
    if dtype is None or dtype.bits < 8 or array.device != arrays.HOST:
        raise ArgumentError(
            f"expected an array on the host, of a type that kernels have; got {array.dtype} on {array.device}"
        )
    return views.ArrayView(array.address, array.shape, array.strides, dtype, array.owner)


def require_room(nbytes: int, what: str, loc: Any = None) -> None:
    if nbytes > adapter().largest:
        name, most = adapter().info["device"], adapter().largest
        raise ArgumentError(f"{what} takes {nbytes} bytes, and {name} can bind at most {most}", loc)


def to_device(array: Any) -> Array:
    """A contiguous copy on the device, of an array on the host: NumPy's, torch's, or any with DLPack."""
    if isinstance(array, Array):
        return array
    view = view_of(array if arrays.is_array(array) else np.asarray(array))
    require_room(math.prod(view.shape) * view.dtype.bytes, "the array")
    data = np.ascontiguousarray(view.opaque()).reshape(-1).view(np.uint8)
    return Array(adapter().upload(data), view.shape, numpy_dtype(view.dtype))


def buffer_of(array: Array) -> Any:
    return array._buffer


class _Library(arrays.Library):
    """Reads arrays on the host and on the device alike, and allocates on the device."""

    def read(self, value: Any, stream: int | None = None) -> arrays.Array:
        if not isinstance(value, Array):
            return arrays.library_of(value).read(value)
        return arrays.Array(value._address, value.shape, value._steps, value.dtype.name, arrays.HOST, True, value)

    def allocator(self, dtype: DType, device: arrays.Device, alignment: int) -> arrays.Allocator:
        element = numpy_dtype(next(name for name in arrays.storage_types(dtype) if not name.endswith("_x2")))

        def allocate(shape: arrays.Shape) -> Array:
            require_room(nbytes := math.prod(shape) * element.itemsize, f"an output of shape {shape}")
            return Array(adapter().allocate(nbytes), shape, element)

        return allocate

    def restride(self, flat: Any, shape: arrays.Shape, strides: arrays.Shape) -> Array:
        return Array(flat._buffer, shape, flat.dtype, strides, flat._address)

    def copy(self, value: Any) -> Any:
        return value.copy() if isinstance(value, Array) else arrays.library_of(value).copy(value)


LIBRARY = _Library()
