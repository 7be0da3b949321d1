"""The operations along one axis that TileLang lacks, one element after another."""

import itertools
import math

import numpy as np

from .lanes import now
from .memory import region
from .values import Value, cast


def _lines(tile, dim, dtype=None):
    """A tile's elements, with that axis last."""
    return np.moveaxis(cast(Value(tile.read(), tile.buffer.dtype), dtype or tile.buffer.dtype).array, dim, -1)


def _order(lines, descending):
    def ranked(line):
        keys = [(x != x, 0 if x != x else x) for x in line.tolist()]
        return sorted(range(len(line)), key=keys.__getitem__, reverse=descending)  # Python's is stable either way

    return np.apply_along_axis(ranked, -1, lines)


def topk(src, values, indices=None, dim=-1, largest=True):
    src, values = region(src), region(values)
    lines = _lines(src, dim)
    order = _order(lines, largest)[..., : values.shape[dim]]
    values.write(np.moveaxis(np.take_along_axis(lines, order, -1), -1, dim), src.buffer.dtype)
    if indices is not None:
        region(indices).write(np.moveaxis(order, -1, dim), "int64")


def sort(tile, dim=-1, descending=False, indices=None):
    topk(tile, tile, indices, dim, descending)


def reduce_to_index(extreme, src, out, dim=-1):
    lines = _lines(region(src), dim)
    rows = lines.reshape(math.prod(lines.shape[:-1]), lines.shape[-1]).tolist()
    found = [extreme((k for k, x in enumerate(row) if x == x), key=row.__getitem__, default=0) for row in rows]
    region(out).write(np.array(found), "int64")


def _running(function, lines, dtypes, as_tuples):
    """For each index along the lines, the arrays that have been combined so far."""

    def operand(arrays):
        pairs = zip(arrays, dtypes, strict=True)
        found = tuple(Value(array.reshape(-1, *(1 for _ in now.shape)), dtype) for array, dtype in pairs)
        return found if as_tuples else found[0]

    def step(left, right):
        results = function(operand(left), operand(right))
        pairs = zip(results if as_tuples else [results], dtypes, strict=True)
        return [cast(result, dtype).array.reshape(left[0].shape) for result, dtype in pairs]

    return list(itertools.accumulate(([each[..., k] for each in lines] for k in range(lines[0].shape[-1])), step))


def _regions(tiles):
    return [region(tile) for tile in (tiles if isinstance(tiles, tuple) else [tiles])]


def reduce_by(src, out, function, dim, clear):
    outs = _regions(out)
    dtypes = [tile.buffer.dtype for tile in outs]
    lines = [_lines(tile, dim, dtype) for tile, dtype in zip(_regions(src), dtypes, strict=True)]
    if not clear:
        pairs = zip(outs, lines, strict=True)
        lines = [np.concatenate([old.read().reshape(*each.shape[:-1], 1), each], -1) for old, each in pairs]
    for totals in _running(function, lines, dtypes, isinstance(src, tuple))[-1:]:
        for tile, total in zip(outs, totals, strict=True):
            tile.write(total, tile.buffer.dtype)


def scan(tiles, combine, dim=-1, reverse=False):
    regions, direction = _regions(tiles), -1 if reverse else 1
    lines = [_lines(tile, dim)[..., ::direction] for tile in regions]
    steps = _running(combine, lines, [tile.buffer.dtype for tile in regions], isinstance(tiles, tuple))
    for tile, arrays in zip(regions, zip(*steps[::direction], strict=True), strict=False):
        tile.write(np.stack(arrays, dim), tile.buffer.dtype)
