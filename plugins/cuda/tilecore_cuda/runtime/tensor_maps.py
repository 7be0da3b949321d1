"""TMA descriptors. One depends only on an address, extents and strides, so it is reused while those are the same."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from tilecore.ir import Expr, build
from tilecore.ir.dtypes import INT64
from tilecore_cuda.plan import TensorMap
from tilecore_cuda.runtime import driver
from tilecore_native import host
from tilecore_native.binding import word_of
from tilecore_native.emitter import Emitter, address_of

SIZE = 128
#: No descriptor may have an extent of zero, so an empty tensor is described as one element of some zeros. Loads read
#: their first half, and stores go to the second.
STAND_IN_BYTES = 256
# The driver's numbers. A type matters only to a store that adds; any other moves as unsigned items of its size.
_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_LEAST_STRIDE = 16


def _stride(extent: Expr, stride: Expr) -> Expr:
    """An axis with one element may have any stride, but the driver checks it all the same."""
    return build.select(build.eq(extent, 1), _LEAST_STRIDE, build.cast(stride, INT64))


class Encoder:
    """Makes the descriptors of one `TensorMap`."""

    def __init__(self, spec: TensorMap, written: bool) -> None:
        self._spec, self._written = spec, written
        self._type = _TYPES.get(spec.tensor.dtype, _UNSIGNED[spec.tensor.dtype.bytes])
        self._rank = len(spec.shape)
        self._geometry = (*spec.shape, *map(_stride, spec.shape[1:], spec.strides))
        self._evaluate = host.tuple_evaluator(self._geometry)
        self._encoded = functools.lru_cache(maxsize=16)(self._encode)

    def descriptor(self, values: host.Values, zeros: Callable[[], int]) -> Any:
        address, geometry = word_of(self._spec.tensor, values), self._evaluate(values)
        if not address or min(geometry[: self._rank]) <= 0:
            address = zeros() + (STAND_IN_BYTES // 2 if self._written else 0)
            geometry = (1,) * self._rank + (_LEAST_STRIDE,) * (self._rank - 1)
        return self._encoded(address, geometry)

    def _encode(self, address: int, geometry: tuple[int, ...]) -> Any:
        rank, box = self._rank, self._spec.box
        shape, strides = geometry[:rank], geometry[rank:]
        memory, wide, narrow = bytearray(2 * SIZE), ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        aligned = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % SIZE
        descriptor = (ctypes.c_char * SIZE).from_buffer(memory, aligned)
        status = driver.function("cuTensorMapEncodeTiled")(
            *(descriptor, self._type, rank, address),
            *(wide(*shape), wide(*strides), narrow(*box), narrow(*[1] * rank)),
            *(_NO_INTERLEAVE, _SWIZZLES[self._spec.swizzle], _PROMOTE_128_BYTES, _FILL_WITH_ZEROS),
        )
        if status:
            layout = f"address {address:#x}, extents {shape}, strides of {strides} bytes, box {box}"
            raise driver.error(status, f"describing {self._spec.tensor.name} for bulk copies ({layout})")
        return descriptor

    def emit(self, code: Emitter, descriptor: str) -> None:
        """Fill in a descriptor on the stack. The last one made is kept with its numbers."""
        numbers = [code.word(self._spec.tensor), *map(code.value, self._geometry)]
        code.expect("ne", "i64", numbers[0], 0)
        with code.kept_memory(8 * (len(numbers) + 1), SIZE) as (last, kept):
            changed = "false"
            for index, number in enumerate(numbers):
                differs = code.let(f"icmp ne i64 {code.load('i64', last, 8 * index)}, {number}")
                changed = code.let(f"or i1 {changed}, {differs}")
            with code.when(changed):
                code.store("i64", 0, last)  # nothing is kept if the driver refuses
                for index, number in enumerate(numbers[1:], 1):
                    code.store("i64", number, last, 8 * index)
                code.expect("eq", "i32", self._emit_encoding(code, descriptor, numbers[0], code.at(last, 8)), 0)
                code.copy(kept, descriptor, SIZE)
                code.store("i64", numbers[0], last)
            code.copy(descriptor, kept, SIZE)

    def _emit_encoding(self, code: Emitter, descriptor: str, address: str, geometry: str) -> str:
        items = ctypes.c_uint32 * self._rank
        box, steps = code.memory(items(*self._spec.box)), code.memory(items(*[1] * self._rank))
        lists = [f"ptr {each}" for each in (geometry, code.at(geometry, 8 * self._rank), box, steps)]
        modes = [f"i32 {mode}" for mode in (_NO_INTERLEAVE, _SWIZZLES[self._spec.swizzle], _PROMOTE_128_BYTES)]
        head = (f"ptr {descriptor}", f"i32 {self._type}", f"i32 {self._rank}", f"i64 {address}")
        encode = address_of(driver.function("cuTensorMapEncodeTiled"))
        return code.call("i32", encode, *head, *lists, *modes, f"i32 {_FILL_WITH_ZEROS}")
