"""Storage, the buffers' windows on it, and the elements that one statement reads or writes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from tilecore.errors import CheckError, Loc
from tilecore.ir import Buffer, Scope
from tilecore.ir.semantics import Array, numpy_dtype
from tilecore_interp.races import Contest
from tilecore_interp.values import DOUBT, Origin, Origins, Value

UNWRITTEN = -1
#: A tensor with more elements than this is not checked: the records would outgrow the machine's memory.
MOST_CHECKED = 1 << 26


class Storage:
    """The bytes of a root buffer. Records are kept for each unit: an element of its narrowest view."""

    def __init__(self, raw: Array, unit_bits: int, *, is_result: bool = False) -> None:
        self.raw, self.unit_bits, self.is_result = raw, unit_bits, is_result
        self.units = raw.size * 8 // unit_bits
        self.checked = self.units <= MOST_CHECKED
        self.doubt: Array | None = None  # None while every unit is sound

    def forget(self, units: Array | slice = slice(None)) -> None:
        """Mark units as never written."""
        if self.checked:
            self.doubts()[units] = UNWRITTEN

    def doubts(self) -> Array:
        if self.doubt is None:
            self.doubt = np.zeros(self.units, DOUBT)
        return self.doubt


class Window:
    """A buffer's view of its storage. Each thread has `thread_pitch` elements of a local buffer."""

    def __init__(
        self,
        buffer: Buffer,
        storage: Storage,
        shape: Sequence[int],
        strides: Sequence[int] | None,
        thread_pitch: int = 0,
    ) -> None:
        self.buffer, self.storage, self.shape, self.thread_pitch = buffer, storage, tuple(shape), thread_pitch
        self.strides = tuple(strides or (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
        size = buffer.dtype.bytes
        self.dtype = numpy_dtype(buffer.dtype)
        self.words = storage.raw[: storage.raw.size // size * size].view(f"u{size}")
        self.packed = buffer.dtype.bits < 8
        self.units_each = max(buffer.dtype.bits // storage.unit_bits, 1)

    def get(self, positions: Array) -> Array:
        """The bits of some elements."""
        words: Array = self.words[positions >> 1 if self.packed else positions]
        return words >> ((positions & 1) * 4).astype(np.uint8) & 15 if self.packed else words

    def put(self, positions: Array, bits: Array) -> None:
        if not self.packed:
            self.words[positions] = bits
            return
        for half, kept in enumerate((0xF0, 0x0F)):
            chosen = positions & 1 == half
            bytes_ = positions[chosen] >> 1
            self.words[bytes_] = self.words[bytes_] & kept | bits[chosen] << 4 * half

    def units(self, positions: Array) -> Array:
        if self.units_each == 1:
            return positions
        return np.ravel(np.add.outer(positions * self.units_each, np.arange(self.units_each)))

    def for_each_unit(self, array: Array) -> Array:
        return array if self.units_each == 1 else np.repeat(array, self.units_each)

    def name(self, position: int) -> str:
        """An element as the program would write it."""
        position %= self.thread_pitch or position + 1
        indices = [0] * len(self.shape)
        for axis in sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]):
            if self.shape[axis] > 1 and self.strides[axis]:
                indices[axis], position = divmod(position, self.strides[axis])
        return f"{self.buffer.name}{indices}" if indices else self.buffer.name

    def locate(self, indices: Sequence[Array], loc: Loc | None) -> tuple[Array, Array | None]:
        """Elements' positions, and which of them lie inside a tensor (None if all do). Indices broadcast."""
        positions, inside = np.zeros(1, np.int64), None
        for axis, (index, extent, stride) in enumerate(zip(indices, self.shape, self.strides, strict=True)):
            index = index.astype(np.int64, copy=False)
            within = index.view(np.uint64) < extent
            if not within.all():
                if self.buffer.scope is not Scope.GLOBAL:
                    raise CheckError(
                        f"out of bounds: index {index[~within][0]} on axis {axis} of {self.buffer.name}, a "
                        f"{self.buffer.scope.value} buffer of shape {self.shape}; only tensors are guarded",
                        loc,
                    )
                inside = within if inside is None else inside & within
            positions = positions + (index if stride == 1 else index * stride)
        return positions, inside


@attrs.define
class Ledger:
    """What a whole call keeps track of. `changes` counts the writes that altered memory, if `counts_changes`."""

    origins: Origins = attrs.Factory(Origins)
    changes: int = 0
    counts_changes: bool = False


class Access:
    """The elements that a statement touches: one for each place in `shape`, less those that `active` rules out.

    `rivals` gives the contests in which the access may race, and who makes it in each.
    """

    def __init__(
        self,
        window: Window,
        positions: Array,
        active: Array | None,
        shape: tuple[int, ...],
        rivals: Mapping[Contest, Array],
        ledger: Ledger,
        loc: Loc | None,
    ) -> None:
        self.window, self.shape, self.ledger, self.loc = window, shape, ledger, loc
        self.active = None if active is None else np.broadcast_to(active, shape)
        self.positions = self.pick(positions)
        self.units = window.units(self.positions)
        self.rivals = {contest: window.for_each_unit(self.pick(who)) for contest, who in rivals.items()}

    def pick(self, array: Array) -> Array:
        """From one item for each place, one for each element touched."""
        if array.shape != self.shape:
            array = np.broadcast_to(array, self.shape)
        return array.reshape(-1) if self.active is None else array[self.active]

    def spread(self, array: Array) -> Array:
        """The reverse of `pick`, with zeros at the places ruled out."""
        if self.active is None:
            return array.reshape(self.shape)
        result = np.zeros(self.shape, f"u{array.itemsize}").view(array.dtype)
        result[self.active] = array
        return result

    def read(self) -> Value:
        for contest, who in self.rivals.items():
            contest.read(self, who)
        return self.peek().map(self.spread)

    def write(self, value: Value) -> None:
        window, value = self.window, value.map(self.pick)
        if not self.rivals:
            self.poke(value)
            return
        bits, doubt = self._bits(value), window.storage.doubt
        changed = window.for_each_unit(window.get(self.positions) != bits)
        if doubt is not None:
            changed |= doubt[self.units] == UNWRITTEN
        self.poke(value)
        overwritten = window.for_each_unit(window.get(self.positions) != bits)
        for contest, who in self.rivals.items():
            contest.write(self, who, changed, overwritten)

    def peek(self) -> Value:
        """The elements touched, without a check for races."""
        window = self.window
        data = window.get(self.positions).view(window.dtype)
        if window.storage.doubt is None or not (doubt := window.storage.doubt[self.units]).any():
            return Value(data)
        if (unwritten := doubt == UNWRITTEN).any():
            cause = f"uninitialised value: {window.buffer.name} is read before it is written"
            doubt[unwritten] = self.ledger.origins.number(Origin(cause, self.loc))
        return Value(data, doubt.reshape(-1, window.units_each).max(axis=1))

    def poke(self, value: Value) -> None:
        """Set the elements touched, without a check for races. Where two are one, the later wins."""
        window, storage, bits = self.window, self.window.storage, self._bits(value)
        if self.ledger.counts_changes and (window.get(self.positions) != bits).any():
            self.ledger.changes += 1
        window.put(self.positions, bits)
        if value.doubt is not None and storage.checked:
            doubt = self.ledger.origins.stored(value.doubt, self.loc) if storage.is_result else value.doubt
            storage.doubts()[self.units] = window.for_each_unit(doubt)
        elif storage.doubt is not None:
            storage.doubt[self.units] = 0

    def _bits(self, value: Value) -> Array:
        bits = value.data.view(self.window.words.dtype)
        return bits & 15 if self.window.packed else bits
