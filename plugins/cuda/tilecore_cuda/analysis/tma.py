"""Whether the copy engine (TMA) can make a copy, and in what boxes.

A box is a block of the tensor, at most 256 elements a side, that lies contiguously in shared memory. A (128, 128)
tile of float16 with a 128-byte swizzle goes as two boxes of 128 rows and 64 columns.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import attrs

from tilecore.ir import Address, Buffer, Copy, Expr, Kernel, Launch, Region, Scope, Var, build, static
from tilecore.ir.dtypes import INT64
from tilecore.ir.simplify import Facts
from tilecore_cuda import isa
from tilecore_cuda.analysis.swizzles import row_axis, swizzle_of
from tilecore_passes.analysis.addresses import as_index, offset
from tilecore_passes.analysis.shared_memory import LINE_BYTES

#: What a tensor's address, its strides and a box's rows must all be multiples of.
ALIGNMENT = 16
_LONGEST_SIDE, _MOST_AXES, _MOST_BOXES = 256, 5, 32


@attrs.frozen
class Boxes:
    tensor: Region
    shared: Region
    #: A box's extent along each axis of the tiles.
    shape: tuple[int, ...]
    swizzle: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.tensor.dims) * self.tensor.buffer.dtype.bytes

    def tensor_map(self, known: dict[object, isa.TensorMap]) -> isa.TensorMap:
        """The descriptor, which is one of those `known` if any is alike."""
        buffer, sides = self.tensor.buffer, dict(zip(self.tensor.axes, self.shape, strict=True))
        box = tuple(sides.get(axis, 1) for axis in reversed(range(len(buffer.shape))))
        fresh = isa.TensorMap(buffer, buffer.shape[::-1], _byte_strides(buffer)[-2::-1], box, self.swizzle)
        return known.setdefault((buffer, box, self.swizzle), fresh)

    def __iter__(self) -> Iterator[tuple[tuple[Expr, ...], Address]]:
        """Each box's coordinates, innermost first, and its place in shared memory."""
        for position in itertools.product(*map(range, itertools.repeat(0), self.tensor.dims, self.shape)):
            coordinates = tuple(map(as_index, build.element(self.tensor, position)))
            yield coordinates[::-1], Address(self.shared.buffer, build.element(self.shared, position))

    def divided(self, parts: int) -> Boxes | None:
        """The same copy in a multiple of `parts` boxes."""
        cuts = parts // math.gcd(parts, math.prod(self.tensor.dims) // math.prod(self.shape))
        if cuts == 1:
            return self
        if len(self.shape) < 2 or self.shape[-2] % (8 * cuts):
            return None
        return attrs.evolve(self, shape=(*self.shape[:-2], self.shape[-2] // cuts, self.shape[-1]))


def _byte_strides(tensor: Buffer) -> tuple[Expr, ...]:
    shape = [build.cast(extent, INT64) for extent in tensor.shape]
    strides = tensor.strides or [build.product(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(build.mul(build.cast(stride, INT64), tensor.dtype.bytes) for stride in strides)


def can_combine(op: str | None, tensor: Buffer) -> bool:
    """Whether a bulk store has the meaning of an atomic update."""
    return op is None or (op == "add" and tensor.dtype in ("float16", "bfloat16", "float32", "int32", "uint32"))


def why_not_bulk(tile: Region, kernel: Kernel, facts: Facts, storing: bool) -> str | None:
    """What keeps the copy engine from a tile of a tensor. A store must also pass `starts_within` at run time."""
    tensor, item = tile.buffer, tile.buffer.dtype.bytes
    on_host = {*kernel.sizes, *(param for param in kernel.params if isinstance(param, Var))}
    geometry = tensor.shape + (tensor.strides or ())
    if tensor.root not in (*kernel.params, *kernel.scratch) or not all(x.pure and x.free <= on_host for x in geometry):
        return f"the place or shape of `{tensor.name}` is not known at the call"
    if tensor.root in kernel.unaligned:
        return f"this version of the kernel takes `{tensor.root.name}` at any address"
    if tensor.dtype.bits < 8 or not 0 < len(tensor.shape) <= _MOST_AXES:
        return f"`{tensor.name}` has more than {_MOST_AXES} axes, or elements of less than a byte"
    *strides, last = build.strides_of(tensor)
    if static(last) != 1 or tile.axes[-1:] != (len(strides),):
        return f"the tile does not run along contiguous elements of `{tensor.name}`"
    if any(
        facts.divisor(x) * item % ALIGNMENT
        for x in (*(strides if tensor.strides else tensor.shape[1:][-1:]), tile.starts[-1])
    ):
        return f"rows of `{tensor.name}`, and the tile's first column, must be known to lie on {ALIGNMENT} bytes"
    if storing and facts.divisor(tensor.shape[-1]) * item % ALIGNMENT:
        return f"a store writes whole units of {ALIGNMENT} bytes, and the rows of `{tensor.name}` may end within one"
    if any(facts.range(as_index(extent))[1] >= 1 << 31 for extent in tensor.shape):
        return f"an axis of `{tensor.name}` may have 2**31 elements or more"
    return None


def starts_within(tile: Region, facts: Facts) -> Expr:
    """Whether no coordinate of a tile is negative. A bulk store that begins ahead of its tensor is illegal."""
    return facts.simplify(build.all_of(build.le(0, as_index(start)) for start in tile.starts))


def plan_boxes(copy: Copy, kernel: Kernel, launch: Launch, facts: Facts) -> Boxes | str:
    """The boxes of a copy, or why it has none."""
    tensor, shared = (copy.src, copy.dst) if copy.src.buffer.scope is Scope.GLOBAL else (copy.dst, copy.src)
    if (tensor.buffer.scope, shared.buffer.scope) != (Scope.GLOBAL, Scope.SHARED):
        return "it is not between a tensor and shared memory"
    if tensor.buffer.dtype != shared.buffer.dtype or tensor.shape != shared.shape or not shared.is_static:
        return "it converts its elements, or its two tiles differ in shape"
    if reason := why_not_bulk(tensor, kernel, facts, storing=tensor is copy.dst):
        return reason
    shape = _box_shape(shared, launch, facts)
    if shape is not None and math.prod(shared.dims) <= _MOST_BOXES * math.prod(shape):
        swizzle = launch.swizzles.get(shared.buffer.root)
        boxes = Boxes(tensor, shared, shape, swizzle.width if swizzle else 0)
        starts = (offset(place.buffer, place.indices) for _, place in boxes)
        if swizzle or all(facts.divisor(start) * shared.buffer.dtype.bytes % LINE_BYTES == 0 for start in starts):
            return boxes
    return f"the tile of `{shared.buffer.name}` does not divide into a few boxes that each begin on {LINE_BYTES} bytes"


def _box_shape(tile: Region, launch: Launch, facts: Facts) -> tuple[int, ...] | None:
    buffer, (*outer, length) = tile.buffer, tile.dims
    item, rows = buffer.dtype.bytes, row_axis(buffer)
    *pitches, step = map(static, build.strides_of(buffer))
    if tile.axes[-1] != len(pitches) or step != 1 or buffer.root.nbytes < LINE_BYTES:
        return None
    has_rows = tile.axes[-2:-1] == (rows,)
    if buffer.root in launch.swizzles:
        swizzle = swizzle_of(tile, launch)
        if swizzle is None or rows is None or not has_rows:
            return None
        width, least = swizzle.width // item, 8
        aligned = math.gcd(length, facts.divisor(tile.starts[-1])) % width == 0
        if not aligned or math.gcd(outer[-1], facts.divisor(tile.starts[rows])) % least:
            return None
    else:
        width, least = _side(length, ALIGNMENT // item), 1
        has_rows = has_rows and rows is not None and pitches[rows] == width
    return (
        (*[1] * (len(outer) - has_rows), *(_side(n, least) for n in outer[-1:] if has_rows), width) if width else None
    )


def _side(length: int, least: int) -> int:
    return next((n for n in range(_LONGEST_SIDE, 0, -least) if length % n == 0), 0)
