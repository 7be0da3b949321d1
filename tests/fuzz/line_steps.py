"""Steps that sort, search, combine by a function of the program's, work on run-time lengths, and swap atomically."""

from .transfers import INDICES, load, obtain, parallel
from .writer import SMALL, NoRoom

#: Associative functions, which keep within their operands' bound. `{}` is a run-time scalar.
_FUNCTIONS = (
    "lambda a, b: T.max(a, b)",
    "lambda a, b: a",
    "lambda a, b: b if b != 0 else a",
    "lambda a, b: T.if_then_else(a > {}, a, b)",
)


def _source(w, bound=None):
    """A tile, and one of its axes. Some tiles have long lines."""
    if w.chance(0.2):
        shape = w.pick([(w.pick([100, 512, 700]),), (w.number(1, 4), w.pick([256, 300, 520])), (130, 4)])
        return w.use(load(w, w.allocate(shape, w.dtype()))), shape.index(max(shape))
    tile = obtain(w, bound=bound)
    return tile, w.number(0, len(tile.shape) - 1)


def _wide(w, tile, dtypes=("float32", "int32", "float16", "int64")):
    """A copy that may be overwritten, in a type that has arithmetic."""
    if tile.bound > 2048:
        raise NoRoom
    copy = w.allocate(tile.shape, w.pick(dtypes), base=tile.bound)
    w.emit(f"T.copy({tile.name}, {copy.name})")
    return copy


def _along(shape, axis, *extent):
    return (*shape[:axis], *extent, *shape[axis + 1 :]) or (1,)


def _indices(w, shape, length):
    return w.allocate(shape, w.pick(["int32", "int32", "int64", "uint16"]), base=length)


def _prefix(w, tile, axis, least=0):
    """A subscript that takes all of a tile, or a part of each line whose length may be known only at run time."""
    if w.chance(0.5):
        return ""
    start = w.number(0, tile.shape[axis] - 1) if w.chance(0.2) else 0
    length = w.scalar(least, tile.shape[axis] - start) if w.chance(0.8) else w.number(1, tile.shape[axis] - start)
    return f"[{', '.join(_along([':'] * len(tile.shape), axis, f'{start}:{start} + {length}'))}]"


def sort(w):
    src, axis = _source(w)
    tile = w.allocate(src.shape, src.dtype, base=src.bound)
    order = _indices(w, src.shape, src.shape[axis]) if w.chance(0.7) else None
    w.emit(f"T.copy({src.name}, {tile.name})")
    w.emit(f"T.sort({tile.name}, dim={axis}, descending={w.chance(0.5)}, indices={order and order.name})")
    for result in filter(None, (tile, order)):
        w.offer(result)


def topk(w):
    src, axis = _source(w)
    length = src.shape[axis]
    shape = _along(src.shape, axis, min(w.pick([1, 2, 3, 8, 8, w.number(1, length)]), length))
    best, order = w.allocate(shape, w.dtype(src.bound, src.dtype), base=src.bound), _indices(w, shape, length)
    w.emit(f"T.topk({src.name}, {best.name}, {order.name}, dim={axis}, largest={w.chance(0.6)})")
    w.offer(best)
    w.offer(order)


def arg_extreme(w):
    src, axis = _source(w)
    where = _indices(w, _along(src.shape, axis), src.shape[axis])
    w.emit(f"T.reduce_arg{w.pick(['max', 'min'])}({src.name}{_prefix(w, src, axis)}, {where.name}, dim={axis})")
    w.offer(where)


def by_name(w):
    """Sums and extremes of parts of lines, and products of signs."""
    src, axis = _source(w, bound=100)
    tile, kind = _wide(w, src, ("float32", "int32")), w.pick(["sum", "max", "min", "prod"])
    tile.base = tile.bound = max(src.bound, 1) * (src.shape[axis] if kind == "sum" else 1)
    if kind == "prod":
        with parallel(w, tile.shape):
            element = tile.at(*INDICES[: len(tile.shape)])
            w.emit(f"{element} = -1 if {element} < 0 else 1")
    if w.chance(0.5):
        w.emit(f"T.cum{kind}({tile.name}{_prefix(w, tile, axis)}, dim={axis}, reverse={w.chance(0.4)})")
        w.offer(tile)
        return
    total = w.allocate(_along(tile.shape, axis), tile.dtype, base=tile.bound)
    w.emit(
        f"T.reduce_{kind}({tile.name}{_prefix(w, tile, axis, least=kind in ('max', 'min'))}, {total.name}, dim={axis})"
    )
    w.offer(total)


def by_function(w):
    src, axis = _source(w, bound=2048)
    tile, function = _wide(w, src), w.pick(_FUNCTIONS)
    function = function.format(w.scalar(0, 3)) if "{}" in function else function
    if w.chance(0.5):
        w.emit(f"T.scan({tile.name}{_prefix(w, tile, axis)}, {function}, dim={axis}, reverse={w.chance(0.5)})")
        w.offer(tile)
        return
    total = load(w, w.allocate(_along(tile.shape, axis), tile.dtype, base=max(tile.bound, SMALL)))
    w.emit(
        f"T.reduce({tile.name}{_prefix(w, tile, axis)}, {total.name}, {function}, dim={axis}, clear={w.chance(0.7)})"
    )


def segmented_sums(w):
    """Sums that start again at each flag. The function takes tuples of two types, and does not commute."""
    src, axis = _source(w, bound=100)
    sums, flags = _wide(w, src, ("float32", "int32")), load(w, w.allocate(src.shape, w.pick(["int8", "int32"])))
    sums.base = sums.bound = src.bound * src.shape[axis]
    part = _prefix(w, src, axis, least=1) if w.chance(0.3) else ""
    tiles = f"({sums.name}{part}, {flags.name}{part})"
    function = "lambda a, b: (b[0] if b[1] > 2 else a[0] + b[0], T.max(a[1], b[1]))"
    if w.chance(0.6):
        w.emit(f"T.scan({tiles}, {function}, dim={axis}, reverse={w.chance(0.4)})")
        w.offer(sums)
        return
    results = [w.offer(w.allocate(_along(src.shape, axis), each.dtype, base=each.bound)) for each in (sums, flags)]
    w.emit(f"T.reduce({tiles}, ({results[0].name}, {results[1].name}), combine={function}, dim={axis})")


def swaps(w):
    """Each element is swapped by one iteration, so the order does not matter. Bits are flipped by all of them."""
    src = obtain(w, bound=100)
    tile, old = _wide(w, src, ("int32", "int64", "int16", "float32")), w.allocate(src.shape, "int32", base=100)
    tile.base = tile.bound = 100
    if tile.scope == "fragment" and w.chance(0.7):
        raise NoRoom
    at, bits = INDICES[: len(src.shape)], w.output(3)
    with parallel(w, src.shape):
        swap = w.pick([f"cas({tile.at(*at)}, {w.number(0, 2)}, ", f"exchange({tile.at(*at)}, "])
        w.emit(f"{old.at(*at)} = T.atomic_{swap}{at[-1]} % 7)")
        w.emit(f"T.atomic_{w.pick(['and', 'xor'])}({bits(f'{at[0]} % 3')}, ~(1 << {at[-1]} % 9))")
    w.offer(tile)
    w.offer(old)


STEPS = {sort: 14, topk: 14, arg_extreme: 8, by_name: 10, by_function: 14, segmented_sums: 8, swaps: 4}
