"""Steps of scalar statements: names, variables, branches, nested loops with carried values, returns and promises."""

import contextlib

import attrs

from .control_steps import scope
from .transfers import load, obtain, parallel
from .writer import SMALL, NoRoom

BOUND = 1 << 14  # no value that `Code` writes comes near it


@attrs.frozen
class Code:
    """Writes random statements on integers that belong to one thread or one iteration alone."""

    w: object
    #: Functions that give the text of a variable or an element to assign to, from a function that gives indices.
    places: list
    #: The text of values that may be read.
    values: list
    #: A one-axis input, and its extent.
    table: tuple
    jumps: tuple = ()
    depth: int = 0

    def place(self):
        return self.w.pick(self.places)(lambda extent: self.w.pick([0, extent - 1, f"{self.value()} % {extent}"]))

    def value(self):
        return self.w.pick(self.values[-3:] + self.values)

    def leaf(self):
        w, kind = self.w, self.w.number(0, 9)
        if kind == 0:
            return f"{self.table[0]}[{self.value()} + {w.pick([-2, -1, 0, 1])}]".replace("+ -", "- ")
        return self.place() if kind < 5 and self.places else self.value()

    def expression(self, depth):
        if depth == 0:
            return self.leaf()
        w, a, b, n = self.w, self.expression(depth - 1), self.leaf(), self.w.pick([2, 3, 4, 8, 16, -3])
        forms = [
            f"({a} + {b})", f"({a} - {b})", f"({a} * {n} + {b})", f"({a} - {n}) // {n}", f"({a} % {n})",
            f"T.min({a}, {b})", f"T.max({a}, {n})", f"({a} * ({b} % 3))", f"({a} ^ {b})", f"({a} >> 1)", f"({a} & 7)",
            f"T.ceildiv({a}, {abs(n)})", f"T.truncdiv({a}, {n})", f"T.truncmod({a}, {n})", f"({a} // ({b} % 3 + 1))",
            f"({a} if {self.test()} else {b})", f"T.if_then_else({self.test()}, {a}, {n})",
        ]  # fmt: skip
        return f"({form})" if (form := w.pick(forms)).endswith(f"// {n}") else form

    def small(self):
        """An expression whose value is no greater than what it reads, or is small."""
        return self.w.pick([self.leaf(), f"{self.expression(1)} % 101", f"{self.expression(2)} % 23 - 11"])

    def test(self):
        w, a = self.w, self.leaf()
        edge = w.pick([0, 1, 2, self.table[1], self.table[1] - 1, self.value()])
        forms = [f"{a} {op} {edge}" for op in ("<", "<=", ">", ">=", "==", "!=")]
        forms += [f"{a} % 2 == 0", f"{a} % 3 != 1", f"0 <= {a} < {edge}", f"{a} in (1, 2, 5)", f"not {a} > {edge}"]
        return f"({w.pick(forms)} {w.pick(['and', 'or'])} {self.test()})" if w.chance(0.15) else w.pick(forms)

    def name(self):
        self.w.emit(f"{(name := self.w.name('t'))} = {self.place() if self.w.chance(0.5) else self.small()}")
        self.values.append(name)

    def variable(self):
        init = self.w.pick(["", f", init={self.small()}", f", {self.w.number(-2, 5)}"])
        self.w.emit(f'{(name := self.w.name("v"))} = T.alloc_var("int32"{init})')
        self.places.append(lambda index: name)
        self.values.append(name)

    def assignment(self):
        w, a, b = self.w, self.place(), self.place()
        forms = [f"{a} = {self.small()}", f"{a} {w.pick('+-')}= {self.expression(1)} % 7", f"{a} = T.max({a}, {b})"]
        w.emit(w.pick([*forms, *forms, f"{a}, {b} = {b}, {a}", f"{a} = {w.number(0, 3)}"]))

    def nested(self, header, *, values=(), **changes):
        inner = attrs.evolve(self, places=[*self.places], values=[*self.values, *values], depth=self.depth + 1)
        with self.w.within(header):
            attrs.evolve(inner, **changes).write(self.w.number(1, 3))

    def branch(self):
        self.nested(f"if {self.test()}")
        for header in (f"elif {self.test()}", "else"):
            if self.w.chance(0.3):
                self.nested(header)

    def loop(self):
        w, counter, count = self.w, self.w.name("k"), f"{self.leaf()} % 4"
        calls = [f"T.serial({count})", f"range({w.number(0, 3)})", f"T.unroll({w.number(1, 3)})", "T.serial(-1, 2)"]
        calls += [f"range({count}, -2, -2)", f"T.serial({self.value()} % 3, 7, 3)", f"T.serial(2, {count})"]
        self.nested(f"for {counter} in {w.pick(calls)}", values=[counter], jumps=(*self.jumps, "break", "continue"))

    def while_loop(self):
        w, counter = self.w, self.w.name("v")
        w.emit(f'{counter} = T.alloc_var("int32", init={self.leaf()} % 4)')
        with w.within(f"while {counter} > 0" + w.pick(["", f" and {self.test()}"])):
            w.emit(f"{counter} -= 1")
            self.nested(f"if {self.test()}", values=[counter], jumps=(*self.jumps, "break", "continue"))

    def jump(self):
        with self.w.within(f"if {self.test()}"):
            self.w.emit(self.w.pick(self.jumps))

    def write(self, count):
        kinds = [self.name, self.name, self.variable, self.assignment, self.assignment, self.assignment]
        kinds += [self.branch, self.loop, self.w.pick([self.loop, self.while_loop])] if self.depth < 2 else []
        for _ in range(count - 1):
            self.w.pick([*kinds, self.jump] if self.jumps else kinds)()
        self.assignment() if self.depth == 2 or self.w.chance(0.6) else self.w.pick([self.branch, self.loop])()

    def digest(self):
        """An expression that depends on the latest names and variables."""
        return f"({' + '.join(f'{value} * {weight}' for weight, value in enumerate(self.values[-4:], 1))}) % 251"


def _code(w, places, values, jumps=()):
    extent = w.pick([3, 8, 40])
    table = w.tensor("X", (extent,), "int32", (-SMALL, SMALL))
    return Code(w, places, [*(f"({term})" for term in w.uniforms[-2:]), *values], (table, extent), jumps)


def per_thread(w, is_last=False):
    """Each thread works on its own elements of a tensor, a local array or a shared tile. At the end it may return."""
    threads = w.first_thread + w.threads
    row, places = w.output(threads, 3), []
    places.append(lambda index: row("tx", index(3)))
    if w.chance(0.5):
        w.emit(f'{(local := w.name("l"))} = T.alloc_local((4,), "int32")')
        w.emit(w.pick([f"T.clear({local})", f"T.fill({local}, 2)"]))
        places.append(lambda index: f"{local}[{index(4)}]")
    if not is_last and w.chance(0.4):
        tile = w.allocate((2, threads), "int32", "shared", BOUND)
        w.emit(f"T.fill({tile.name}, 1)")
        places.append(lambda index: tile.at(index(2), "tx"))
        w.offer(tile)
    code = _code(w, places, ["tx"], ("return", "T.thread_return()") if is_last else ())
    code.write(w.number(2, 6))
    w.emit(f"{w.output(threads)('tx')} = {code.digest()}")


def per_element(w):
    """Each iteration of a parallel loop works on its own elements of some tiles and a tensor."""
    shape = w.pick([w.extents[:2], w.extents[:2], w.extents[:1]])
    indices, result = "ij"[: len(shape)], w.output(*shape)
    tiles = [load(w, w.allocate(shape, "int32", base=BOUND)) for _ in range(w.number(1, 2))]
    places = [lambda index, tile=tile: tile.at(*indices) for tile in tiles]
    if w.chance(0.4):
        places.append(lambda index: result(*indices))
    values = [*indices]
    if len(shape) == 2 and w.chance(0.5):
        axis = w.number(0, 1)
        values.append(obtain(w, (shape[axis],), "int32", bound=100).at(indices[axis]))
    code = _code(w, places, values, ("continue",) if w.chance(0.1) else ())
    with parallel(w, shape):
        code.write(w.number(1, 4))
        if w.chance(0.6):
            w.emit(f"{result(*indices)} = {code.digest()}")


def per_block(w):
    """All threads compute the same, as kernels do to find their rows. A name keeps its value across tile operations."""
    tile = load(w, w.allocate((w.pick(w.extents),), "int32"))
    code = _code(w, [], [tile.at(w.number(0, tile.size - 1))])
    code.variable()
    code.write(w.number(1, 4))
    w.emit(f"{(name := w.name('t'))} = {w.pick([code.digest(), code.digest() + ' + ' + tile.at(0), tile.at(0)])}")
    w.pick([lambda: load(w, tile), lambda: w.emit(f"T.fill({tile.name}, 3)"), code.assignment])()
    with parallel(w, tile.shape):
        w.emit(f"{w.output(tile.size)('i')} = {name} + {w.use(tile).at('i')}")


def early_return(w):
    """Some blocks have nothing more to do."""
    if not w.may_return:
        raise NoRoom
    with scope(w, f"if {(condition := w.condition())}"):
        w.take(w.chance(0.4))
    with w.changing(depth=w.depth + 1):
        form = w.pick(["return", "return", "T.thread_return()"])
        # Under a test of an unrolled loop's counter, `return` is Python's own, and would skip the later launches too.
        w.emit("T.thread_return()" if condition.startswith("u") else form)
    w.take(1)


def promise(w):
    """A fact that holds where it is promised, and perhaps not on the paths before or beside."""
    name, result = w.name("t"), w.output(3, 8)
    term = w.scalar(-6, 9)
    if w.chance(0.5):
        w.emit(f"{name} = {term}")
    a = name if w.lines and w.lines[-1].strip().startswith(f"{name} =") else term.text
    fact = w.pick([f"{a} > 0", f"{a} >= 0", f"{a} % 4 == 0", f"{a} < 3", f"{a} == 2", f"({a} >= 0 and {a} < 8)"])
    table = w.tensor("X", (8,), "int32", (1, SMALL))

    def use(row):
        with parallel(w, (8,)):
            uses = [f"{a} // 4", f"({a} + i) % 4", f"{table}[{a} + i]", f"T.max({a}, 0)", f"(1 if {fact} else 2)"]
            w.emit(f"{result(row, 'i')} = {w.pick(uses)} * 16 + {w.pick(uses)}")

    use(0)
    form = w.pick(["branch", "loop", "empty loop", "return" if w.may_return else "branch"])
    headers = {"branch": f"if {fact}", "loop": "for _ in range(2)", "empty loop": f"for _ in range(1 if {fact} else 0)"}
    with w.within(headers[form]) if form in headers else contextlib.nullcontext():
        if form in ("loop", "return"):
            with w.within(f"if not {fact}"):
                w.emit("return" if form == "return" else w.pick(["break", "continue"]))
        w.emit(w.pick([f"T.assume({fact})", f"T.assume({fact})", f"T.device_assert({fact})", f"assert {fact}"]))
        use(1)
    use(2)


def nearly_a_copy(w):
    """A loop that moves or fills a tile, with some twists: a guard near the bounds, another padding, another order."""
    rows, columns = shape = w.extents[:2]
    dtype, outward = w.pick(["float32", "float16", "int32"]), w.chance(0.4)
    tile = obtain(w, shape, dtype, bound=SMALL, fresh=0.5)
    extents = (max(rows * w.blocks - w.pick([0, 1, 5]), 1), max(columns + w.pick([0, 0, -1, 3]), 1))
    tensor = w.tensor("Y", extents, dtype) if outward else w.tensor("X", extents, dtype, (1, SMALL))
    i, j = w.pick([("i", "j")] * 5 + [("i", "j * 2"), ("i", f"{columns - 1} - j"), ("i", "j - 1"), ("i", "j + i")])
    row, span = f"{w.block} * {rows} + {i}", (rows, max(columns - w.pick([0, 0, 0, 1]), 1))
    tests = [f"{row} < {extents[0] + w.pick([0, 0, -1, 1])}", f"{j} < {extents[1] + w.pick([0, 0, -1, 1])}"]
    tests += [f"{j} >= {w.pick([0, 0, 1])}", f"{row} < {w.scalar(0, extents[0])}", "j <= i", w.condition()]
    guard = w.pick([" and ", " and ", " or "]).join(w.pick(tests[:3] + tests) for _ in range(w.number(1, 2)))
    dst, src = (f"{tensor}[{row}, {j}]", tile.at("i", "j"))[:: 1 if outward else -1]
    src = w.pick([src, src, src, src, f'T.cast({src} * 0.5, "int32")', "2", f"{w.pick(w.uniforms)} % 4"])
    padding, header = w.pick([0, 0, 1, "-0.0" if "float" in dtype else 0, dst]), f"for i, j in T.Parallel{span}"
    if is_flat := w.chance(0.3):
        header = f"for l in T.Parallel({max(span[0] * span[1] - w.pick([0, 0, 3]), 1)})"
    with w.within(header):
        if is_flat:
            w.emit(w.pick([f"i, j = l // {span[1]}, l % {span[1]}", f"i, j = l % {rows}, l // {rows}"]))
        forms = [
            f"{dst} = {src}",
            f"{dst} = T.if_then_else({guard}, {src}, {padding})",
            f"if {guard}:\n    {dst} = {src}",
        ]
        w.emit_all(w.pick([*forms, f"{forms[2]}\nelse:\n    {dst} = {padding}"]))
    if not outward:
        tile.base, tile.bound = max(tile.base, SMALL), max(tile.bound, SMALL)
        w.offer(tile)
