"""What a program can hand to its own CUDA source besides numbers and pointers: descriptors, references, registers."""

from __future__ import annotations

from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build
from tilecore.ir.dtypes import HANDLE, INT64
from tilecore.language.builder import current
from tilecore.language.intrinsic import Value, address, expr, integer, result_of
from tilecore_cuda import isa

#: The bytes of an element, by the number of its `CUtensorMapDataType`.
_ELEMENT_BYTES = dict(enumerate((1, 2, 4, 4, 8, 8, 2, 4, 8, 2)))
_SWIZZLES = dict(enumerate((0, 32, 64, 128)))
_MOST_AXES, _LONGEST_SIDE, _UNIT = 5, 256, 16


def create_tma_descriptor(data_type: Any, rank: Any, global_addr: Any, *rest: Any) -> Value:
    """A descriptor, which `T.call_extern` passes as a `const CUtensorMap&`.

    The arguments are those of the driver's `cuTensorMapEncodeTiled`, with its lists spelt out, innermost axis first:
    `rank` extents, strides in bytes, sides of the box and element strides, then the interleave, the swizzle, the L2
    promotion and the fill. The first stride is the size of an element.
    """
    count = integer(rank, "a descriptor's rank")
    if not 0 < count <= _MOST_AXES or len(rest) != 4 * count + 4:
        raise TileError(f"a TMA descriptor has 1 to {_MOST_AXES} axes, and takes 7 + 4 * rank arguments")
    tensor = _tensor(global_addr, integer(data_type, "a descriptor's type"))
    shape, strides = (tuple(expr(x, INT64) for x in rest[start : start + count]) for start in (0, count))
    current().require_host("a descriptor's extents and strides", *shape, *strides)
    box = tuple(integer(side, "a side of a descriptor's box") for side in rest[2 * count : 3 * count])
    *steps, interleave, mode, _, fill = (integer(x, "a descriptor's mode") for x in rest[3 * count :])
    if set(steps) != {1} or interleave or fill or mode not in _SWIZZLES:
        raise TileError("a TMA descriptor has element strides of 1, no interleave, a swizzle of 0 to 3 and a fill of 0")
    spec = isa.TensorMap(tensor, shape, strides[1:], box, _SWIZZLES[mode])
    _check(spec)
    return result_of(lambda var: isa.NameTensorMap(var, spec), HANDLE)


def _tensor(given: Any, data_type: int) -> ir.Buffer:
    start = address(given)
    tensor = start.buffer.root
    if tensor not in current().params.values() or any(ir.static(index) != 0 for index in start.indices):
        raise TileError("a TMA descriptor starts at the first element of a tensor parameter, such as `A.data`")
    if 8 * _ELEMENT_BYTES.get(data_type, 0) != tensor.dtype.bits:
        raise TileError(f"the descriptor's type, number {data_type}, is not of the size of {tensor.dtype}")
    return tensor


def _check(spec: isa.TensorMap) -> None:
    """Refuse what the driver would, and extents that are known to pass the tensor's end."""
    item = spec.tensor.dtype.bytes
    row = spec.box[0] * item
    if not all(0 < side <= _LONGEST_SIDE for side in spec.box) or row % _UNIT or 0 < spec.swizzle < row:
        raise TileError(
            f"the sides of a descriptor's box are 1 to {_LONGEST_SIDE}, and its rows are a multiple of {_UNIT} bytes "
            f"and no longer than its swizzle; this one has {spec.box}, and rows of {row} bytes"
        )
    if any((ir.static(stride) or 0) % _UNIT for stride in spec.strides):
        raise TileError(f"a descriptor's strides, but for the first, are multiples of {_UNIT} bytes")
    steps = (build.const(item, INT64), *spec.strides)
    last = ir.static(build.total(build.mul(build.sub(n, 1), k) for n, k in zip(spec.shape, steps, strict=True)))
    size = None if spec.tensor.strides else ir.static(build.product(map(build.widen, spec.tensor.shape)))
    if last is not None and size is not None and last >= size * item:
        raise TileError(f"the descriptor reaches byte {last} of `{spec.tensor.name}`, which has {size * item}")


def reference_to(element: Any) -> Value:
    """For `T.call_extern`: an element of a tensor or a shared tile, such as an mbarrier, as a C++ reference."""
    place = address(element)
    if place.buffer.scope not in (ir.Scope.GLOBAL, ir.Scope.SHARED) or place.buffer.dtype.bits < 8:
        raise TileError("a reference is to an element of a tensor or a shared tile, of a byte or more")
    return result_of(lambda var: isa.NameElement(var, place), HANDLE)


def registers_of(fragment: Any) -> Value:
    """For `T.call_extern`: a pointer to the elements of a fragment that this thread holds. All its holders get here."""
    start = address(fragment)
    if start.buffer.scope is not ir.Scope.FRAGMENT or any(ir.static(index) != 0 for index in start.indices):
        raise TileError("external code can be given a thread's registers only of a whole fragment")
    return result_of(lambda var: isa.NameRegisters(var, start.buffer.root), HANDLE)


NAMES: dict[str, object] = {each.__name__: each for each in (create_tma_descriptor, reference_to, registers_of)}
