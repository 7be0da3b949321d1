"""Tile expressions. Each operation makes a new buffer at once, and NumPy does the broadcasting and the subscripts."""

import operator

import numpy as np

from . import lanes
from .language import T
from .memory import Buffer, Region, extents, region
from .values import NUMPY, Value, bits, cast, is_float, narrowed, value


def _is_tile(item):
    return isinstance(item, Buffer | Region)


def _elements(item):
    """A tile as a value with its axes, and a scalar as one with none."""
    if isinstance(item, Value):
        return Value(lanes.settled(item.array).reshape(()), item.dtype)
    return Value(region(item).read(), region(item).buffer.dtype) if _is_tile(item) else item


def _tile(result):
    dtype = result.dtype if result.dtype in NUMPY else "float32"
    return Buffer(np.array(narrowed(result.array, dtype)), "fragment") if result.array.ndim else cast(result, dtype)


def _lifted(function):
    return lambda *args: _tile(function(*map(_elements, args))) if any(map(_is_tile, args)) else function(*args)


def _summed(tile):
    items = _elements(tile)
    return items, items.dtype if bits(items.dtype) >= 32 or is_float(items.dtype) else "int32"


def _reduction(function):
    def method(tile, dim=None, keepdim=False):
        items, dtype = _summed(tile)
        dtype = {np.argmax: "int32", np.argmin: "int32", np.sum: dtype}.get(function, items.dtype)
        return _tile(Value(function(items.array, dim, keepdims=keepdim), dtype))

    return method


def _product(a, b):
    a, b = _elements(a), _elements(b)
    return _tile(Value(a.array @ b.array, "float32" if is_float(a.dtype) else "int32"))


def _key(key):
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(_elements(part).array if _is_tile(part) or isinstance(part, Value) else part for part in parts)


def _is_numpys(key):
    return any(part is None or _is_tile(part) for part in (key if isinstance(key, tuple) else (key,)))


def _get(tile, key, plain=Buffer.__getitem__):
    if isinstance(tile, Buffer) and not _is_numpys(key):
        return plain(tile, key)
    items = _elements(tile)
    return _tile(Value(items.array[_key(key)], items.dtype))


def _set(buffer, key, item, plain=Buffer.__setitem__):
    if _is_numpys(key):
        buffer.array[_key(key)] = narrowed(value(_elements(item)).array, buffer.dtype)
    elif _is_tile(item) and _only_fits_by_broadcasting(region(item).shape, (place := region(buffer[key])).shape):
        items = _elements(item)
        place.write(np.broadcast_to(items.array, place.shape), items.dtype)
    else:
        plain(buffer, key, item)


def _only_fits_by_broadcasting(source, target):
    return len(source) < len([extent for extent in target if extent > 1])


_METHODS = {
    "__neg__": _lifted(operator.neg),
    "__pos__": _lifted(lambda items: items),
    "__invert__": _lifted(operator.invert),
    "__matmul__": _product,
    "__getitem__": _get,
    "astype": lambda tile, dtype: _tile(cast(_elements(tile), dtype)),
    "T": property(_lifted(lambda items: Value(items.array.T, items.dtype))),
    "cumsum": lambda tile, dim: _tile(Value(np.cumsum(_elements(tile).array, dim), _summed(tile)[1])),
    **{function.__name__: _reduction(function) for function in (np.sum, np.max, np.min, np.argmax, np.argmin)},
}
for _name in ("add", "sub", "mul", "floordiv", "mod", "and", "or", "xor", "lt", "le", "gt", "ge"):
    _METHODS[f"__{_name}__"] = _apply = _lifted(getattr(operator, f"__{_name}__"))
    _METHODS[f"__r{_name}__"] = lambda self, other, apply=_apply: apply(other, self)
for _name, _method in _METHODS.items():
    setattr(Buffer, _name, _method)
    setattr(Region, _name, _method)
Buffer.__setitem__ = _set

vars(T).update({name: _lifted(getattr(T, name)) for name in ("max", "min", "abs", "if_then_else")})
T.arange = lambda count: Buffer(np.arange(count, dtype="int32"), "fragment")
T.zeros = lambda shape, dtype: Buffer(np.zeros(extents(shape), NUMPY[dtype]), "fragment")
