"""Steps made of tile expressions. All values are whole numbers, which a remainder brings back within a small bound."""

from .transfers import obtain
from .writer import SMALL, NoRoom, Tile

_LARGEST = 2048  # elements of a tile


def _whole(shape):
    return ", ".join(f"0:{extent}" for extent in shape)


def _small(text):
    """An int32 expression, brought within the bound of inputs."""
    return f"(({text}) % {2 * SMALL + 1} - {SMALL})"


def _operand(w, shape):
    """An int32 tile of just this shape, whose elements are small."""
    fitting = [tile for tile in w.tiles if tile.shape == shape and tile.bound <= 1000]
    if fitting and w.chance(0.7):
        return _small(f'{w.use(w.pick(fitting)).name}.astype("int32")')
    tensor = w.tensor("X", (w.blocks, *shape), w.pick(["int32", "int32", "float16", "float32", "int8"]))
    return f'{tensor}[{w.block}, {_whole(shape)}].astype("int32")'


def _expression(w, shape, depth):
    """An int32 tile of just this shape. Its elements are below 100."""
    if not depth:
        return _operand(w, shape)
    axis, inner = w.number(0, len(shape) - 1), lambda other=shape: _expression(w, other, depth - 1)
    lowered = tuple(1 if k == axis else extent for k, extent in enumerate(shape))
    longer = (*shape[:axis], w.pick(w.extents), *shape[axis + 1 :])

    def reduced():
        return f"{inner(longer)}.{w.pick(['sum', 'max', 'min', 'argmax', 'argmin'])}({axis}, keepdim=True)"

    def broadcast():
        ramp = f"T.arange({shape[axis]})[{', '.join(':' if k == axis else 'None' for k in range(len(shape)))}]"
        scalars = [str(w.pick(w.uniforms)), str(w.number(-3, 3))]
        return w.pick([inner, lambda: inner(lowered), reduced, lambda: ramp, lambda: w.pick(scalars), total])()

    def total():
        return f"{inner()}.{w.pick(['sum', 'max', 'argmin'])}()"

    def gathered():
        indices = f"T.abs({inner((shape[axis],))}) % {longer[axis]}"
        return f"{inner(longer)}[{', '.join(indices if k == axis else ':' for k in range(len(shape)))}]"

    def product():
        (m, n), k, dtype = shape, w.pick(w.extents), w.pick(["float16", "float16", "int8", "float32"])
        left = f'{inner((m, k))}.astype("{dtype}")'
        right = f'{inner((k, n))}.astype("{dtype}")' if w.chance(0.5) else f'{inner((n, k))}.astype("{dtype}").T'
        return f'({left} @ {right}).astype("int32")'

    choices = [
        *[lambda: f"{inner()} {w.pick('+-*&^')} {broadcast()}"] * 3,
        lambda: f"{broadcast()} - {inner()}",
        lambda: f"T.{w.pick(['max', 'min'])}({inner()}, {broadcast()})",
        lambda: f"T.if_then_else({inner()} {w.pick(['<', '>='])} {broadcast()}, {broadcast()}, {inner()})",
        lambda: f"{inner()}.cumsum({axis})",
        lambda: f"{inner(shape[::-1])}.T",
        gathered,
        *[product] * (len(shape) == 2),
    ]
    return _small(w.pick(choices)())


def _shape(w):
    shape = w.pick(w.tiles).shape if w.tiles and w.chance(0.6) else w.shape()
    if len(shape) > 2 or max(*shape, *w.extents) ** 2 > _LARGEST or w.in_role:
        raise NoRoom
    return shape


def named_expression(w):
    shape, name, dtype = _shape(w), w.name("e"), w.pick(["int32", "float32", "float16"])
    w.emit(f'{name} = {_expression(w, shape, w.number(1, 2))}.astype("{dtype}")')
    w.offer(Tile(name, shape, dtype, "fragment", SMALL))


def stored_expression(w):
    shape = _shape(w)
    w.emit(f"{w.output(*shape)(_whole(shape))} = {_expression(w, shape, w.number(1, 2))}")


def overlapping_update(w):
    """A tile's part gets an expression of another part, while an earlier value of the whole waits in a tuple."""
    tile = w.use(obtain(w, _shape(w)))
    if tile.base < SMALL or tile.dtype.startswith("u"):
        raise NoRoom
    part, kept = tuple(w.number(1, extent) for extent in tile.shape), w.name("kept")
    places = [
        tile.at(*(f"{(at := w.number(0, n - p))}:{at + p}" for n, p in zip(tile.shape, part, strict=True)))
        for _ in "ab"
    ]
    w.emit(f'{kept} = ({tile.name}.astype("int32") + 1,)')
    w.emit(f"{places[0]} = " + _small(f'{places[1]}.astype("int32") + {_expression(w, part, w.number(0, 1))}'))
    w.emit(f'{w.output(*tile.shape)(_whole(tile.shape))} = {kept}[0] - {tile.name}.astype("int32")')


def accumulated_expression(w):
    shape, name, counter = _shape(w), w.name("e"), w.name("k")
    w.emit(f'{name} = T.zeros({shape}, "int32")')
    with w.within(f"for {counter} in {w.pick(['T.serial', 'T.Pipelined'])}({w.scalar(0, 3)})"):
        w.emit(f"{name} += {_expression(w, shape, 1)} * ({counter} + 1)")
    w.offer(Tile(name, shape, "int32", "fragment", 6 * SMALL))


def scattered_expression(w):
    shape = _shape(w)
    rows = f"({shape[0] - 1} - T.arange({shape[0]}) + {w.pick(w.uniforms)}) % {shape[0]}"
    w.emit(f"{w.output(*shape)(rows, *(f'0:{n}' for n in shape[1:]))} = {_expression(w, shape, 1)}")


STEPS = {
    named_expression: 8,
    stored_expression: 5,
    overlapping_update: 4,
    accumulated_expression: 4,
    scattered_expression: 2,
}
