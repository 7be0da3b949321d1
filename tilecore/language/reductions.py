"""Reductions and scans of tiles, and reducers, which parallel loops accumulate into."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build, ops, visit
from tilecore.ir.lines import bounds
from tilecore.language import arrays, combiners, copies, elementwise, lines, overlaps, values
from tilecore.language.allocation import alloc_fragment
from tilecore.language.arrays import Array, Element
from tilecore.language.builder import current, emit
from tilecore.language.regions import show

_COMBINERS = {"sum": "add", "max": "max", "min": "min", "bitand": "bit_and", "bitor": "bit_or", "bitxor": "bit_xor"}
_COMBINERS |= {"prod": "mul"}
_ON_BOOLS = {"max": "bitor", "min": "bitand"}


def combiner(name: str) -> str:
    if name not in _COMBINERS:
        raise TileError(f"a reduction is one of {', '.join(_COMBINERS)}, not {name!r}")
    return _COMBINERS[name]


def _reduce_serially(stmt: ir.Reduce) -> None:
    stmt, dtype = elementwise.with_operands_read(stmt), stmt.dst.buffer.dtype
    current().require_visible(*visit.operands(stmt))
    if overlaps.may_overlap(stmt.src, stmt.dst, current().launch.made):
        stmt = attrs.evolve(stmt, src=elementwise.held(stmt.src))
    position, [step] = elementwise.counters(stmt.dst.shape), elementwise.counters([build.ONE])
    at = build.element(stmt.dst, position)
    source = build.element(stmt.src, (*position[: stmt.axis], step, *position[stmt.axis :]))
    term = build.cast(ir.Load(stmt.src.buffer, source), dtype)
    total = build.op(stmt.op, ir.Load(stmt.dst.buffer, at), build.op("abs", term) if stmt.absolute else term)
    body = elementwise.nest([step], [stmt.src.shape[stmt.axis]], (ir.Store(stmt.dst.buffer, at, total),))
    start = (ir.Store(stmt.dst.buffer, at, build.identity(stmt.op, dtype)),) if stmt.clear else ()
    for part in elementwise.nest(position, stmt.dst.shape, start + body):
        emit(part)


def _reduce_by_name(buffer: Any, out: Any, name: str, dim: int, clear: bool, nan_propagate: bool) -> None:
    src, dst, axis = lines.reducing(lines.operand(buffer, "a reduction"), lines.operand(out, "a reduction"), dim)
    dtype = dst.buffer.dtype
    op = combiner(_ON_BOOLS[name] if dtype == "bool" and name in _ON_BOOLS else name.removeprefix("abs"))
    if dtype.kind not in ops.OPS[op].kinds:
        raise TileError(f"a reduction by {name} cannot give {dtype}")
    op = f"nan_{op}" if nan_propagate and op in ("min", "max") and dtype.is_float else op
    fields = op, src, dst, axis, bool(clear), name.startswith("abs")
    if elementwise.is_per_thread(src, dst):
        _reduce_serially(ir.Reduce(*fields))
    else:
        emit(ir.Reduce(*fields) if src.is_static else ir.RaggedReduce(*fields))


def _several(given: Any, user: str) -> list[Any]:
    """A tile, or the tiles of a tuple."""
    if isinstance(given, tuple | list) and not given:
        raise TileError(f"{user} needs at least one tile")
    return list(given) if isinstance(given, tuple | list) else [given]


def _traced(user: str, function: Any, given: Any, results: Sequence[ir.Region]) -> combiners.Traced:
    if not callable(function):
        names = ", ".join(_COMBINERS)
        raise TileError(f"{user} combines by a function or by one of {names}, not by {values.describe(function)}")
    lines.require_apart(user, *results)
    return combiners.trace(function, [tile.buffer.dtype for tile in results], isinstance(given, tuple | list))


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: Any = None,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    *,
    combine: Any = None,
) -> None:
    """Combine a tile along one axis, by a name or an associative function. `combine` is another name for `reduce_type`.

    With tuples of tiles, the function takes two tuples and returns one. With `clear=False`, `out`'s old value takes
    part once, as the first.
    """
    if (reduce_type is None) == (combine is None):
        raise TileError("T.reduce needs one way to combine: a name or a function, as `combine` or as `reduce_type`")
    how, sources = reduce_type if combine is None else combine, _several(buffer, "T.reduce")
    if len(sources) != len(targets := _several(out, "T.reduce")):
        raise TileError(f"T.reduce needs a result for each of its {len(sources)} tiles, but has {len(targets)}")
    if isinstance(how, str):
        for source, target in zip(sources, targets, strict=True):
            _reduce_by_name(source, target, how, dim, clear, nan_propagate)
        return
    given, results = ([lines.operand(each, "a reduction") for each in side] for side in (sources, targets))
    lines.require_alike("a reduction", *given)
    lines.require_collective("a reduction by a function", *given, *results)
    srcs, dsts, axes = zip(*(lines.reducing(*pair, dim) for pair in zip(given, results, strict=True)), strict=True)
    function, captured = _traced("T.reduce", how, buffer, dsts)
    if all(bounds(srcs[0])):
        emit(ir.ReduceBy(srcs, dsts, axes[0], function, captured, bool(clear)))


def _reduction(reduce_type: str, doc: str) -> Callable[..., None]:
    def function(
        buffer: Any, out: Any, dim: int = -1, clear: bool = True, batch: int = 1, nan_propagate: bool = False
    ) -> None:
        reduce(buffer, out, reduce_type, dim, clear, batch, nan_propagate)

    function.__name__ = function.__qualname__ = f"reduce_{reduce_type}"
    function.__doc__ = doc
    return function


reduce_sum = _reduction("sum", "The sums along one axis.")
reduce_max = _reduction("max", "The greatest elements along one axis, ignoring NaN unless `nan_propagate`.")
reduce_min = _reduction("min", "The least elements along one axis, ignoring NaN unless `nan_propagate`.")
reduce_absmax = _reduction("absmax", "The greatest magnitudes along one axis.")
reduce_abssum = _reduction("abssum", "The sums of magnitudes along one axis.")
reduce_bitand = _reduction("bitand", "The bitwise and along one axis.")
reduce_bitor = _reduction("bitor", "The bitwise or along one axis.")
reduce_bitxor = _reduction("bitxor", "The bitwise exclusive or along one axis.")
reduce_prod = _reduction("prod", "The products along one axis.")


def _reduce_to_index(op: Literal["max", "min"], src: Any, out: Any, dim: int) -> None:
    user = f"T.reduce_arg{op}"
    source, target, axis = lines.reducing(lines.operand(src, user), lines.operand(out, user), dim)
    if source.buffer.dtype == "handle":
        raise TileError(f"{user} cannot order the pointers in {show(source)}")
    lines.require_collective(user, source, target)
    lines.require_indices(target, source, axis)
    emit(ir.ArgReduce(op, source, target, axis))


def reduce_argmax(src: Any, out: Any, dim: int = -1) -> None:
    """The index of the first greatest element along one axis. NaN is ignored, and a line with no other gives 0."""
    _reduce_to_index("max", src, out, dim)


def reduce_argmin(src: Any, out: Any, dim: int = -1) -> None:
    """The index of the first least element along one axis. NaN is ignored, and a line with no other gives 0."""
    _reduce_to_index("min", src, out, dim)


def _scan(name: str, src: Any, dst: Any, dim: int, reverse: bool) -> None:
    source, target = lines.operand(src, "a scan"), lines.operand(src if dst is None else dst, "a scan")
    lines.require_alike("a scan", source, target)
    lines.require_collective("a scan", source, target)
    fields = combiner(name), source, target, lines.axis_of(source, dim), bool(reverse)
    emit(ir.Scan(*fields) if source.is_static else ir.RaggedScan(*fields))


def _checked_scan(name: str, src: Any, dst: Any, dim: int, reverse: bool) -> None:
    dtype = arrays.region(src if dst is None else dst).buffer.dtype
    name = _ON_BOOLS.get(name, name) if dtype == "bool" else name
    if dtype.kind not in ops.OPS[combiner(name)].kinds:
        raise TileError(f"a scan by {name} cannot give {dtype}")
    _scan(name, src, dst, dim, reverse)


def scan(tiles: Any, combine: Any, dim: int = -1, reverse: bool = False) -> None:
    """An inclusive scan along one axis, in place, by a name or by an associative function `combine(earlier, later)`.

    With a tuple of tiles, the function takes two tuples and returns one.
    """
    if isinstance(combine, str):
        for tile in _several(tiles, "T.scan"):
            _checked_scan(combine, tile, None, dim, reverse)
        return
    given = tuple(lines.operand(tile, "a scan") for tile in _several(tiles, "T.scan"))
    lines.require_alike("a scan", *given)
    lines.require_collective("a scan", *given)
    axis, (function, captured) = lines.axis_of(given[0], dim), _traced("T.scan", combine, tiles, given)
    if all(bounds(given[0])):
        emit(ir.ScanBy(given, axis, function, captured, bool(reverse)))


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False) -> None:
    """Inclusive running sums along one axis, in place if there is no `dst`."""
    _scan("sum", src, dst, dim, reverse)


def cummax(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False) -> None:
    """Inclusive running maxima along one axis, in place if there is no `dst`."""
    _scan("max", src, dst, dim, reverse)


def cummin(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False) -> None:
    """Inclusive running minima along one axis, in place if there is no `dst`."""
    _checked_scan("min", src, dst, dim, reverse)


def cumprod(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False) -> None:
    """Inclusive running products along one axis, in place if there is no `dst`."""
    _checked_scan("prod", src, dst, dim, reverse)


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Array:
    """A fragment that the iterations of parallel loops may all accumulate into, until `T.finalize_reducer`."""
    array, launch = alloc_fragment(shape, dtype), current().launch
    launch.reducers[array.buffer] = launch.combiners[array.buffer] = combiner(op)
    return array


def _combiner_of(reducer: Any) -> str:
    if not isinstance(reducer, Array) or reducer.buffer not in current().launch.combiners:
        raise TileError(f"expected a buffer made by T.alloc_reducer, but got {values.describe(reducer)}")
    return current().launch.combiners[reducer.buffer]


def reducer_init(reducer: Array, init: Any = None) -> None:
    """Start a reducer from `init`, or from its operation's identity."""
    identity = build.identity(_combiner_of(reducer), reducer.buffer.dtype)
    copies.fill(reducer, identity if init is None else init)


def reducer_update(element: Element, value: Any) -> None:
    """Combine a value into an element of a reducer."""
    op = _combiner_of(getattr(element, "array", element))
    emit(ir.Atomic(op, element.array.buffer, element.indices, values.expr(value, element.dtype)))


def finalize_reducer(reducer: Array, dst: Any = None, batch: int = 1) -> None:
    """End the accumulation. The result is copied to `dst`, or may be read from the reducer itself."""
    _combiner_of(reducer)
    current().launch.reducers.pop(reducer.buffer, None)
    if dst is not None:
        copies.copy(reducer, dst)
