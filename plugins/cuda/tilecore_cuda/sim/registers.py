"""Local buffers as bytes, with their doubts, and the rules for those that a `wgmma` uses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilecore.errors import CheckError
from tilecore.ir import Buffer
from tilecore.ir.semantics import Array, numpy_dtype
from tilecore_cuda.sim.memory import (
    UNWRITTEN,
    Chunks,
    Doubts,
    check_bounds,
    check_multiple,
    nibble_shifts,
    put_rows,
    take_rows,
)
from tilecore_cuda.sim.races import Site

if TYPE_CHECKING:
    from tilecore_cuda.sim.state import Strand, Value


class Loan(NamedTuple):
    """Bytes of a warpgroup's registers that a `wgmma` is using, until it is waited for."""

    warpgroup: int
    start: int
    stop: int
    written: bool
    site: Site


class Span(NamedTuple):
    """Some bytes of each thread of a strand. `start` is one number, or one for each, and `grain` divides it."""

    strand: Strand
    start: Any
    nbytes: int
    grain: int


class Registers:
    """A local buffer: a row of bytes for each thread of a block."""

    def __init__(self, buffer: Buffer, threads: int, doubts: Doubts, feeds_wgmma: bool) -> None:
        self.nbytes = buffer.nbytes
        self.data = np.zeros((threads, -(-self.nbytes // 16) * 16), np.uint8)
        self.doubt = np.full(self.data.shape, UNWRITTEN, np.uint8)
        self.doubts = doubts
        self.loans: list[Loan] = []
        #: By thread and 32-bit word, whether it has been written since the last `wgmma.fence`.
        self.unfenced = np.ones((threads, self.data.shape[1] // 4), bool) if feeds_wgmma else None
        self.last_write: Site | None = None
        self._typed: dict[str, tuple[Array, Array, int]] = {}

    def _elements(self, strand: Strand, index: Value, site: Site) -> tuple[Array, Array, Any] | None:
        """The values, the doubts and an index into both, unless reaching these elements needs a closer look."""
        dtype = site.buffer.dtype
        if dtype not in self._typed:
            if dtype.bits < 8:
                return None
            views = self.data.view(numpy_dtype(dtype)), self.doubt.view(f"u{dtype.bytes}")
            self._typed[dtype] = (*views, self.nbytes // dtype.bytes)
        values, doubts, size = self._typed[dtype]
        if self.loans:
            return None
        if type(index) is int:
            return (values, doubts, (strand.lanes, index)) if 0 <= index < size else None
        if index.min() < 0 or index.max() >= size:
            return None
        return values.reshape(-1), doubts.reshape(-1), strand.threads * values.shape[1] + index.astype(np.intp)

    def get(self, strand: Strand, index: Value, site: Site) -> Array | None:
        """The short way to `load` one element, if it is defined."""
        if found := self._elements(strand, index, site):
            values, doubts, at = found
            if not np.count_nonzero(doubts[at]):
                result: Array = values[at].copy()
                return result
        return None

    def set(self, strand: Strand, index: Value, value: Value, site: Site) -> bool:
        """The short way to `store` one defined element. Says whether it served."""
        if found := self._elements(strand, index, site):
            values, doubts, at = found
            values[at], doubts[at] = value, 0
            if self.unfenced is not None:
                rows = strand.lanes if type(index) is int else strand.threads
                self.unfenced[rows, index * values.itemsize // 4] = True
                self.last_write = site
        return bool(found)

    def span(self, strand: Strand, index: Value, count: int, site: Site) -> Span:
        """Where `count` elements of each thread lie."""
        bits = site.buffer.dtype.bits
        nbytes, size = max(count * bits // 8, 1), self.nbytes * 8 // bits
        grain = min(nbytes, max(4, bits // 8))  # registers are words, whatever is moved
        unit = min(count, grain * 8 // bits)
        if type(index) is int and 0 <= index <= size - count and index % unit == 0:
            return Span(strand, index * bits // 8, nbytes, grain)
        index = strand.each(index)
        check_bounds(index, count, size, strand.threads, site)
        check_multiple(index, unit, site)
        return Span(strand, index.astype(np.intp) * bits // 8, nbytes, grain)

    def check_loans(self, span: Span, writing: bool, site: Site) -> None:
        for loan in dict.fromkeys(self.loans):
            if not writing and not loan.written:
                continue
            overlaps = (span.start < loan.stop) & (span.start + span.nbytes > loan.start)
            if overlaps is not False and np.any(overlaps & (span.strand.threads >> 7 == loan.warpgroup)):
                raise CheckError(
                    f"data race on {site.name}: a wgmma {'writes' if loan.written else 'reads'} it asynchronously "
                    f"{loan.site.where}\n  and, without a wait between them, warpgroup {loan.warpgroup} "
                    f"{'writes' if writing else 'reads'} it",
                    site.loc,
                )

    def _grains(self, span: Span) -> Array:
        firsts = (span.strand.threads * self.data.shape[1] + span.start) // span.grain
        grains: Array = firsts if span.grain == span.nbytes else firsts[:, None] + np.arange(span.nbytes // span.grain)
        return grains.reshape(-1)

    def peek(self, span: Span, site: Site) -> Chunks:
        if type(span.start) is int:
            at = span.strand.lanes, slice(span.start, span.start + span.nbytes)
            return Chunks(self.data[at].copy(), self.doubts.read(self.doubt[at], site))
        grains = self._grains(span)
        data, doubt = (take_rows(x.reshape(-1), grains, span.grain) for x in (self.data, self.doubt))
        return Chunks(data.reshape(-1, span.nbytes), self.doubts.read(doubt.reshape(-1, span.nbytes), site))

    def poke(self, span: Span, values: Chunks) -> None:
        if type(span.start) is int:
            at = span.strand.lanes, slice(span.start, span.start + span.nbytes)
            self.data[at], self.doubt[at] = values.data, 0 if values.doubt is None else values.doubt
            return
        grains, doubt = self._grains(span), np.zeros(span.grain, np.uint8) if values.doubt is None else values.doubt
        put_rows(self.data.reshape(-1), grains, values.data.reshape(-1, span.grain))
        put_rows(self.doubt.reshape(-1), grains, doubt.reshape(-1, span.grain))

    def load(self, strand: Strand, index: Value, count: int, site: Site) -> Chunks:
        span = self.span(strand, index, count, site)
        self.check_loans(span, False, site)
        values = self.peek(span, site)
        if count * site.buffer.dtype.bits == 4:
            return Chunks(values.data >> nibble_shifts(strand.each(index)) & 15, values.doubt)
        return values

    def store(self, strand: Strand, index: Value, count: int, values: Chunks, site: Site) -> None:
        span = self.span(strand, index, count, site)
        self.check_loans(span, True, site)
        if count * site.buffer.dtype.bits == 4:
            shifts = nibble_shifts(strand.each(index))
            values = Chunks(self.peek(span, site).data & 0xF0 >> shifts | (values.data & 15) << shifts, values.doubt)
        self.poke(span, values)
        if self.unfenced is not None:
            words = strand.each(span.start)[:, None] // 4 + np.arange(-(-span.nbytes // 4))
            self.unfenced[strand.threads[:, None], words] = True
            self.last_write = site
