"""Random scalar expressions whose every step is exact."""

import attrs

from .transfers import INDICES, input_element, obtain
from .writer import EXACT, SMALL, NoRoom, is_unsigned


@attrs.frozen
class Number:
    """An expression's text, its type and a bound on its magnitude."""

    text: str
    dtype: str
    bound: int

    def __str__(self):
        return self.text

    def to(self, dtype):
        return self if dtype == self.dtype else Number(f'T.cast({self}, "{dtype}")', dtype, self.bound)


def of_term(term):
    return Number(term.text, "int32", term.bound)


def limited(w, number, bound):
    """The number, or if it may pass a bound, a smaller one that depends on it."""
    if number.bound <= bound:
        return number
    if w.profile.irregular and w.chance(0.8):
        half = min(bound, w.pick([SMALL, 6, 50]))
        return Number(f"({number.to('int32')} % {2 * half + 1} - {half})", "int32", half)
    low, high = (f'T.cast({end}, "float32")' for end in (-bound, bound))
    return Number(f"T.clamp({number.to('float32')}, {low}, {high})", "float32", bound)


def fitted(w, number, tile):
    """A number that may overwrite an element of a tile."""
    number = limited(w, number, tile.base)
    return Number(f"T.abs({number})", number.dtype, number.bound) if is_unsigned(tile.dtype) else number


def compose(w, leaf, depth, dtype=None):
    """An expression over the numbers that `leaf()` gives."""
    narrow = [d for d in ("float16", "bfloat16", "int64", "float64") if d in w.profile.dtypes]
    dtype = dtype or w.pick(["float32"] * 5 + ["int32"] * 4 + narrow)
    if depth == 0:
        return limited(w, leaf(), min(EXACT[dtype] // 2, 1 << 22)).to(dtype)
    a, b = compose(w, leaf, depth - 1, dtype), compose(w, leaf, w.number(0, depth - 1), dtype)
    wider, constant = max(a.bound, b.bound), w.number(1, 3)
    forms = [
        (f"({a} + {b})", a.bound + b.bound),
        (f"({a} - {b})", a.bound + b.bound),
        (f"({a} * {b})", a.bound * b.bound),
        (f"({a} * {constant} + {b})", a.bound * constant + b.bound),
        (f"T.{w.pick(['max', 'min'])}({a}, {b})", wider),
        (f"(T.abs({a}) - {constant})", a.bound + constant),
    ]
    if w.profile.irregular:
        forms.append((f"T.if_then_else({test(w, leaf)}, {a}, {b})", wider))
        if dtype.startswith("int"):
            divisor = w.pick([2, 3, 4, 7, -3, 16])
            forms += [(f"({a} // {divisor} + {b} % {divisor})", a.bound + 17), (f"({a} ^ {b})", 2 * wider + 1)]
    text, bound = w.pick([form for form in forms if form[1] <= min(EXACT[dtype], 1 << 24)] or [(a.text, a.bound)])
    return Number(text, dtype, bound)


def test(w, leaf):
    """A condition on the numbers that `leaf()` gives."""
    number = leaf()
    value = number.to("int32" if "int" in number.dtype else "float32")
    text = f"{value} {w.pick(['<', '>', '<=', '!='])} {w.number(0, min(number.bound, 40) // 2)}"
    return f"({text} {w.pick(['and', 'or'])} {test(w, leaf)})" if w.chance(0.15) else text


def element_leaves(w, shape, writes=None):
    """A source of leaves for a parallel loop over `shape`. The tiles that it needs are loaded at once.

    `writes` is the tile that the loop writes, which may be read only at the loop's own element.
    """
    indices, avoid = INDICES[: len(shape)], (writes,)

    def element(tile, *at):
        return Number(tile.at(*at), tile.dtype, tile.bound)

    def make():
        kind = w.pick(["same"] * 4 + ["broadcast"] * 2 + ["input"] + ["irregular"] * 2 * w.profile.irregular)
        if kind == "broadcast" and len(shape) > 1:
            axis = w.number(0, len(shape) - 1)
            return element(obtain(w, (shape[axis],), avoid=avoid), indices[axis])
        if kind == "input":
            return Number(f'T.cast({input_element(w, shape)}, "float32")', "float32", SMALL)
        if kind != "irregular":
            return element(obtain(w, shape), *indices)
        if len(shape) == 2 and w.chance(0.3):
            return element(obtain(w, shape[::-1], avoid=avoid), *indices[::-1])
        tile = obtain(w, scope="shared" if w.chance(0.85) else None, avoid=avoid)
        return element(tile, *(_wrapped_index(w, indices, extent) for extent in tile.shape))

    leaves = [make() for _ in range(w.pick([1, 1, 2, 2, 3]))]
    unused = list(leaves)
    if w.profile.irregular:
        leaves += [Number(index, "int32", extent) for index, extent in zip(indices, shape, strict=True)]
    leaves.append(of_term(w.pick(w.uniforms)))
    return lambda: unused.pop() if unused else w.pick(leaves)


def _wrapped_index(w, indices, extent):
    if not indices:
        raise NoRoom
    index, uniform = w.pick(indices), w.pick(w.uniforms)
    forms = [f"{index} % {extent}", f"{extent - 1} - {index} % {extent}", f"({index} * 3 + {uniform}) % {extent}"]
    return w.pick([*forms, f"{index} // 2 % {extent}", str(w.number(0, extent - 1)), f"{uniform} % {extent}"])
