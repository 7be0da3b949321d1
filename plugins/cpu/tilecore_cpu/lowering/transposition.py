"""The loops that `cpu-transpose-runs` makes: terms are computed along the rows, and then summed across threads.

A shuffle is cheapest within a register's 16-byte parts. With runs of four, such shuffles leave eight lanes with the
terms of threads 0, 2, 4, 6, 1, 3, 5 and 7. So the threads' sums are held in that order until the loops end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import attrs

from tilecore.ir import (
    Address,
    Body,
    Buffer,
    Expr,
    For,
    Let,
    Load,
    Parallel,
    Scope,
    Stmt,
    Store,
    Var,
    build,
    static,
    visit,
)
from tilecore.ir.dtypes import FLOAT32, INT32
from tilecore.ir.linear import Linear
from tilecore_cpu.lowering.formulas import roots_read
from tilecore_cpu.lowering.thread_runs import QUAD
from tilecore_cpu.lowering.tiles import loop_over
from tilecore_cpu.nodes import Prefetch

_PART = 32  # iterations whose terms are computed at a time
_PAGE = 4096
_COPIES = 4  # vectors of threads in one iteration, where runs are short


class _Schedule(NamedTuple):
    together: int  # threads that run all of the loops before the next ones begin
    unroll: int
    ahead: int  # bytes to prefetch further along a run


@attrs.frozen
class Nest:
    """Serial loops around a loop over threads. The threads run along memory with the variable of `loop`."""

    outer: Sequence[For]
    loop: For
    threads: Parallel
    terms: Sequence[Expr]
    #: The runs that differ from block to block, and so are not in the cache already.
    streamed: Sequence[Load]
    lanes: int

    @cached_property
    def _schedule(self) -> _Schedule:
        """The figures were found by timing gemvs."""
        if self._size < _PART:  # neighbouring threads share a row, and memory delivers several rows faster than one
            return _Schedule(128, 8, 512)
        matrices = (run.buffer for run in self.streamed if len(run.indices) > 1)
        pitches = [(static(build.strides_of(x)[-2]) or 0) * x.dtype.bytes for x in matrices]
        if any(pitch % 1024 == 0 for pitch in pitches):
            return _Schedule(self.lanes, 16, 0)  # these rows compete for a few sets of the cache, so finish each line
        if any(pitch > _PAGE for pitch in pitches):  # the processor's prefetcher follows only so many pages
            return _Schedule(16, 16, 256)
        return _Schedule(64, 8, 128)

    @property
    def _size(self) -> int:
        """The iterations in a part."""
        return min(_PART, 1 << (static(self.loop.extent) or _PART).bit_length() - 1)

    @property
    def _together(self) -> int:
        return math.gcd(static(self.threads.extents[0]) or 0, self._schedule.together)

    @property
    def _count(self) -> int:
        """The threads in a part. They are few if runs are short, so that the terms stay in registers."""
        return math.gcd(self._together, self.lanes) if self._size < _PART else self._together

    @cached_property
    def _tiles(self) -> dict[Expr, Buffer]:
        return {term: _tile(term, self._count, self._size) for term in self.terms}

    @cached_property
    def _held(self) -> dict[Load, Buffer]:
        """For each variable that the threads update, a tile that holds it in the order of the lanes.

        There are none unless runs are of four, and the loop tells threads apart only by these and by the terms.
        """
        [thread], body = self.threads.vars, self.threads.body
        if not self.terms or not static(self.loop.extent) == QUAD < self._count:
            return {}
        places = dict.fromkeys(Load(stmt.buffer, stmt.indices) for stmt in body if isinstance(stmt, Store))
        roots = {place.buffer.root for place in places if self._is_own(place)}
        known = {x: Var("known", x.dtype) for x in (*self.terms, *places)}
        values = [visit.substitute(stmt.value, known) for stmt in body if isinstance(stmt, Let | Store)]
        if len(values) < len(body) or len(roots) < len(places):
            return {}
        if any(thread in value.free or not roots.isdisjoint(roots_read(value)) for value in values):
            return {}
        return {place: Buffer("held", build.shape_of((self._together,)), place.dtype, Scope.SHARED) for place in places}

    def _is_own(self, place: Load) -> bool:
        """Whether a place is a thread's copy of a variable."""
        is_first = place.buffer.scope is not Scope.GLOBAL and all(static(index) == 0 for index in place.indices[:-1])
        return is_first and (place.indices[-1:], place.buffer.shape[-1:]) == (self.threads.vars, self.threads.extents)

    def _at(self, thread: Expr, iteration: Expr) -> dict[Var, Expr]:
        return {self.threads.vars[0]: thread, self.loop.var: iteration}

    def rewritten(self) -> Body:
        group, several = Var("group", INT32), Var("vectors", INT32)
        base, vectors = build.mul(group, self._together), self._together // self._count
        copies = math.gcd(vectors, _COPIES)
        offsets = (build.mul(build.add(build.mul(several, copies), at), self._count) for at in range(copies))
        steps = tuple(stmt for offset in offsets for stmt in self._runs(base, offset))
        body = within(self.outer, (For(several, build.const(vectors // copies), steps),))
        if self._held:
            body = (self._moved(base, inwards=True), *body, self._moved(base, inwards=False))
        return (For(group, build.floordiv(self.threads.extents[0], self._together), body),)

    def _moved(self, base: Expr, *, inwards: bool) -> Stmt:
        """Copy the variables of the threads from `base` on to where they are held, or back."""
        vector, count = Var("vector", INT32), self._count

        def move(t: Expr) -> Body:
            lane, member = (t, _dealt(t, count, QUAD)) if inwards else (_dealt(t, count, count // QUAD), t)
            offset = build.mul(vector, count)
            where = {self.threads.vars[0]: build.total((base, offset, member))}
            slots = self._slots(build.add(offset, lane)).items()
            pairs = ((slot, place) if inwards else (place, slot) for place, slot in slots)
            return visit.substitute(tuple(Store(to.buffer, to.indices, value) for to, value in pairs), where)

        return For(vector, build.const(self._together // count), (loop_over((count,), move),))

    def _slots(self, at: Expr) -> dict[Load, Load]:
        return {place: Load(tile, (at,)) for place, tile in self._held.items()}

    def _runs(self, base: Expr, offset: Expr) -> Body:
        """All of `loop`, for one part's threads. They lie `offset` after `base`, the first of their group."""
        part, rest = Var("part", INT32), Var("rest", INT32)
        parts = build.floordiv(build.maximum(self.loop.extent, 0), self._size)
        done = build.mul(parts, self._size)

        def remaining(t: Expr) -> Body:
            where = self._at(build.total((base, offset, t)), build.add(done, rest))
            return visit.substitute(visit.duplicate(self.threads.body), where)

        return (
            For(part, parts, self._part(base, offset, build.mul(part, self._size))),
            For(rest, build.sub(self.loop.extent, done), (loop_over((self._count,), remaining),)),
        )

    def _part(self, base: Expr, offset: Expr, start: Expr) -> Body:
        """One part's iterations, from `start` on."""
        count, size, ahead, first = self._count, self._size, self._schedule.ahead, build.add(base, offset)
        tiles, round_, unroll = self._tiles, Var("round", INT32), min(self._schedule.unroll, size)

        def stage(t: Expr, v: Expr) -> Body:
            where = self._at(build.add(first, t), build.add(start, v))
            return tuple(Store(to, (t, v), build.cast(visit.substitute(x, where), to.dtype)) for x, to in tiles.items())

        def unrolled(lane: Expr) -> Body:
            t, slots = _dealt(lane, count, QUAD) if self._held else lane, self._slots(build.add(offset, lane))
            body, code = tuple(_redirected(stmt, slots) for stmt in self.threads.body), list[Stmt]()
            for step in range(unroll):
                v = build.add(build.mul(round_, unroll), step)
                loads = {term: build.cast(Load(tile, (t, v)), term.dtype) for term, tile in tiles.items()}
                fetches = dict.fromkeys(_prefetch(run, ahead) for run in self.streamed if ahead and not step)
                own = *fetches, *visit.duplicate(visit.substitute(body, loads | slots))
                code += visit.substitute(own, self._at(build.add(first, t), build.add(start, v)))
            return tuple(code)

        rounds = For(round_, build.const(size // unroll), (loop_over((count,), unrolled),))
        return (loop_over((count, size), stage), rounds) if tiles else (rounds,)


def within(loops: Sequence[For], body: Body) -> Body:
    for loop in reversed(loops):
        body = (attrs.evolve(loop, body=body),)
    return body


def _dealt(lane: Expr, count: int, hands: int) -> Expr:
    """Of 8 lanes and 4 hands: 0, 2, 4, 6, 1, 3, 5, 7. With `count // hands` hands, the inverse of that."""
    return build.add(build.mul(build.floormod(lane, hands), count // hands), build.floordiv(lane, hands))


def _redirected(stmt: Stmt, slots: dict[Load, Load]) -> Stmt:
    if isinstance(stmt, Store) and (slot := slots.get(Load(stmt.buffer, stmt.indices))) is not None:
        return attrs.evolve(stmt, buffer=slot.buffer, indices=slot.indices)
    return stmt


def _prefetch(run: Load, distance: int) -> Stmt:
    """Runs that are a few elements apart get the same prefetch."""
    *row, at = run.indices
    ahead = distance * 8 // run.dtype.bits - Linear.of(at).constant % QUAD
    return Prefetch(Address(run.buffer, (*row, Linear.of(at).plus(ahead).expr())))


def _tile(term: Expr, threads: int, size: int) -> Buffer:
    dtype = term.dtype if term.dtype.bits == 32 else FLOAT32 if term.dtype.is_float else INT32
    return Buffer("terms", build.shape_of((threads, size)), dtype, Scope.SHARED)
