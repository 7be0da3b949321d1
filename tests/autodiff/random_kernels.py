"""Random differentiable programs in float64, and a check of their derivatives by finite differences.

    python tests/autodiff/random_kernels.py FIRST LAST [TARGET]

runs more seeds than the tests do, and prints each program that fails.
"""

import random
import runpy
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

import tilecore
from tilecore.errors import GradientWarning
from tilecore_autodiff import vjp

TILES, VECTORS, EDGE, THREADS = "abc", "rs", 8, 32
HEAD = """
import tilecore.language as T
F, n, lowest = "float64", {rows}, -T.infinity("float64")
@T.prim_func
def main(
    X: T.Tensor((n, 24), F), W: T.Tensor((24, 8), F), B: T.Tensor((8,), F), Order: T.Tensor((8,), "int32"),
    rate: T.float64, State: T.Tensor((n, 8), F), Sums: T.Tensor((24, 8), F), Y: T.Tensor((n, 8), F),
):
"""


class Writer:
    """Writes a program line by line. Every formula is bounded, so that no loop can make it overflow."""

    def __init__(self, seed):
        self.random, self.lines, self.depth, self.counters, self.names = random.Random(seed), [], 1, [], 0
        self.pick = self.random.choice

    def say(self, *lines):
        self.lines += ["    " * self.depth + line for line in lines]

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def step(self):
        """An index from 0 to 2 that the whole block agrees on."""
        return self.pick(["0", "2", "block % 3", *self.counters * 3])

    def formula(self, leaves, depth=2):
        if not depth or self.random.random() < 0.15:
            return self.pick([*leaves, *leaves, "rate"])
        x, y = self.formula(leaves, depth - 1), self.formula(leaves, depth - 1)
        forms = [f"T.sin({x} + {y})", f"T.tanh({x} * {y})", f"({x} - {y}) * 0.5", f"{x} / (1.5 + T.cos({y}))"]
        forms += [f"T.max({x}, T.cos({y}))", f"T.sigmoid({x}) * {y}", f"T.log(1.5 + {x} * {x})"]
        return self.pick([*forms, f"T.if_then_else({self.pick(leaves)} > 0.1, {x}, T.sin({y}))"])

    def leaves(self, own):
        """What an iteration (i, j) may read while it writes the tile `own`."""
        other, row = self.pick([tile for tile in TILES if tile != own]), "block * 8 + i"
        found = [f"{own}[i, j]", f"{other}[i, j]", f"{other}[j, i]", f"{other}[i, Order[j]]", f"{other}[i // 2, 7 - j]"]
        found += [f"{self.pick(VECTORS)}[{self.pick('ij')}]", "B[j]", "B[Order[i]]", f"X[{row}, {self.step()} * 8 + j]"]
        found += [f"W[{self.step()} * 8 + i, j]", f"State[{row}, j]", "v", f"X[{row}, i + j]"]
        return self.random.sample(found, 3)

    def elementwise(self):
        own = self.pick(TILES)
        store = f"{own}[i, j] {self.pick(['=', '=', '+='])} {self.formula(self.leaves(own))}"
        guard = self.pick(["", "", "if i + block >= j: ", f"if {own}[i, j] < 0.2: "])
        self.say(f"for i, j in T.Parallel({self.pick(['8, 8', '8, 8', '5, 8', '8, 3'])}):", f"    {guard}{store}")

    def inner_loop(self):
        own, h = self.pick(TILES), self.name("h")
        leaves = [f"{self.pick([t for t in TILES if t != own])}[i, k]", "W[k, j]", h]
        self.say("for i, j in T.Parallel(8, 8):", f"    {h} = T.alloc_var(F, init={own}[i, j])")
        self.say(f"    for k in range({self.pick(['3', 'j', 'Order[i]'])}):")
        self.say(f"        {h} {self.pick(['=', '+='])} T.sin({self.formula(leaves, 1)})", f"    {own}[i, j] = {h}")

    def copy(self):
        own, other = self.random.sample(TILES, 2)
        sources = [f"X[block * 8, {self.step()} * 8], {own}", f"W[{self.step()} * 8, 0], {own}", f"{other}, {own}"]
        sources += [f"{own}[0:6, :], {own}[2:8, :]", f"{other}[{self.step()}, :], {self.pick(VECTORS)}"]
        self.say(f"T.copy({self.pick(sources)})")

    def gemm(self):
        a, b, c = self.random.sample(TILES, 3)
        flags = ", ".join(str(self.pick([True, False])) for _ in range(2))
        self.say(
            f"T.gemm({a}, {self.pick([a, b, b])}, {c}, {flags}, clear_accum={self.pick([False, True, 'block == 1'])})"
        )
        if self.pick([True, False]) or self.counters:
            self.say(f"{c}[:] = T.sin({c})")

    def reduce(self):
        kind, clear = self.pick(["sum", "sum", "max", "min", "absmax"]), self.pick([True, False])
        self.say(f"T.reduce_{kind}({self.pick(TILES)}, {self.pick(VECTORS)}, dim={self.pick('01')}, clear={clear})")

    def scan(self):
        own, other = self.random.sample(TILES, 2)
        scans = [f"T.cumsum({other}, {own}, dim={self.pick('01')}, reverse={self.pick([True, False])})"]
        scans += [f"T.scan(({own}, {other}), lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), dim={self.pick('01')})"]
        self.say(f"{own}[:] = T.tanh({own})", self.pick(scans), f"{other}[:] = T.sin({other})")

    def variable(self):
        self.say(f"v = {self.formula(['v', f'{self.pick(TILES)}[{self.step()}, 1]', 'B[3]'])}")

    def threads(self):
        own, t = self.pick(TILES), self.name("t")
        self.say(f"{t} = {self.formula([f'{own}[thread // 8, thread % 8]', 'X[block, thread]', 'v'], 1)}")
        value = self.pick([t, f"T.shfl_xor({t}, 3)", f"T.shfl_down({t}, 2)", f"T.warp_reduce_sum({t})"])
        self.say(f"{t}_all = T.sin({value})", "T.sync_threads()")
        target = self.pick(
            [f"spare[thread // 8 + 2, thread % 8] = {t}_all", f"T.atomic_add(spare[Order[thread % 8], 0], {t}_all)"]
        )
        self.say(
            self.pick(["", "if thread % 3 == 0: "]) + target, "T.sync_threads()", f"{own}[:] = T.sin({own} + spare)"
        )

    def write(self):
        own = self.pick(TILES)
        writes = [f"T.copy({own}, {self.pick(['Y', 'Y', 'State'])}[block * 8, 0])"]
        self.say(self.pick([*writes, f"T.atomic_add(Sums[{self.step()} * 8, 0], {own})"]))

    def in_place(self):
        """Reads and updates of the same elements of a tensor, one after another."""
        own, at = self.pick(TILES), "State[block * 8 + i, j]"
        lines = []
        for _ in range(self.random.randint(1, 4)):
            value = self.formula([at, at, f"{own}[i, j]", "B[j]"], 1)
            updates = [
                f"{at} = {value}",
                f"{at} += T.sin({value})",
                f"{at} *= T.cos({value})",
                f"{own}[i, j] = {value}",
            ]
            updates += [f"T.atomic_add({at}, T.sin({value}))", f"if {own}[i, j] < 0.2: {at} = {value}"]
            lines += ["for i, j in T.Parallel(8, 8):"] if not lines or self.pick([True, False]) else []
            lines.append(f"    {self.pick(updates)}")
        self.say(*lines)

    def converging(self):
        """A loop whose count depends on a value that has a gradient."""
        self.say(f"v = {self.formula(['v', 'B[3]'], 1)}", "while v * v > 0.05:", "    v = T.sin(v * 0.4)")

    def rescaled_sum(self):
        """An online softmax over three tiles, which telescopes unless it is given a flaw."""
        m, old, total, x, k = (self.name(stem) for stem in ("m", "old", "total", "x", "k"))
        rate, own = self.pick(["1", "0.5", "rate"]), self.pick(VECTORS)
        start, decay = self.pick([("lowest", 0), ("lowest", 0), ("B[0]", 1)]), self.pick([rate] * 4 + ["0.7"])
        self.say(f"{m}, {total} = T.full(8, {start[0]}, F), T.full(8, {start[1]}, F)", f"for {k} in range(3):")
        self.depth += 1
        if self.pick([False, False, True]):
            self.say(f"if {k} == block % 2 + 1: continue")
        self.say(f"{x} = X[block * 8 : block * 8 + 8, {k} * 8 : {k} * 8 + 8] + {self.pick(TILES)}", f"{old} = +{m}")
        self.say(f"{m}[:] = T.max({m}, {x}.max(1))")
        weights = f"T.exp(({x} - {m}[:, None]) * {rate})" + self.pick(["", " * T.cos(B)"] if decay != rate else [""])
        self.say(f"{total}[:] = {total} * T.exp(({old} - {m}) * {decay}) + ({weights}).sum(1)")
        self.depth -= 1
        if self.pick([False, False, True]):
            again = f"T.exp((X[block * 8 : block * 8 + 8, {k} * 8 : {k} * 8 + 8] - {m}[:, None]) * {rate})"
            self.say(f"T.clear({old})", f"for {k} in range(2):", f"    {old} += {again}.sum(1)")
            self.say(f"{own}[:] = T.sin({old} / {total})")
            return
        self.say(
            f"{own}[:] = "
            + self.pick([f"T.log({total} * {total}) / 2 + {m} * {rate}", f"T.sin({total})", f"{total} + {m}"])
        )

    def loop(self):
        k = self.name("k")
        count = self.pick(["3", "2", "block % 3 + 1", "Order[block % 8] % 4", "T.min(n - 10, 3)", "Order[0] // 3"])
        kind = self.pick(["for", "for", "for", "break", "while"])
        if kind == "while":
            self.say(f"{k} = T.alloc_var('int32')", f"while {k} < {count}:")
        else:
            self.say(f"for {k} in {self.pick([f'range({count})', f'T.Pipelined({count}, num_stages=2)'])}:")
        self.counters.append(k)
        self.block(self.random.randint(1, 4), {"while": f"{k} += 1", "break": "if v > 0.4: break"}.get(kind))
        self.counters.pop()

    def branch(self):
        self.say(f"if {self.pick(['block % 2 == 0', f'{self.step()} == 1', 'v > 0.3', 'B[1] > 0'])}:")
        self.block(self.random.randint(1, 2))
        if self.pick([True, False]):
            self.say("else:")
            self.block(1)

    def block(self, count, last=None):
        simple = [self.elementwise] * 4 + [self.copy, self.gemm, self.reduce, self.write, self.in_place] * 2
        simple += [self.inner_loop, self.scan, self.variable, self.threads, self.rescaled_sum, self.converging]
        self.depth += 1
        for _ in range(count):
            self.pick(simple + [self.loop, self.loop, self.loop, self.branch] * (self.depth < 4))()
        self.say(*filter(None, [last]))
        self.depth -= 1

    def product(self):
        """A loop of GEMMs that carries only a sum, which the backward pass can deal out afresh."""
        k, (a, b, c) = self.name("k"), self.random.sample(TILES, 3)
        first, last = self.pick(
            [("0", "3"), ("0", "block + 1"), ("T.max(block - 1, 0)", "block + 1"), ("0", "Order[0] // 2")]
        )
        self.say(f"for {k} in T.Pipelined({first}, {last}, num_stages=2):", f"    T.copy(W[{k} * 8, 0], {b})")
        if self.pick([True, False]):
            self.say(
                f"    T.copy(X[block * 8, {k} * 8], {a})", f"    T.gemm({a}, {b}, {c}, {self.pick([True, False])})"
            )
        else:
            self.say(f"    {c} += T.sin({a} @ {b}.T + {self.pick(VECTORS)}) @ {b}")
        self.say(f"T.copy(X[block * 8, 4], {a})", f"T.copy(W[3, 0], {b})")

    def launch(self, is_first):
        self.say(f"with T.Kernel(T.ceildiv(n, 8), threads={THREADS}) as block:")
        self.depth += 1
        self.say(*(f"{tile} = T.alloc_{self.pick(['shared', 'fragment'])}((8, 8), F)" for tile in TILES))
        self.say("r, s, spare = T.alloc_fragment(8, F), T.alloc_shared(8, F), T.alloc_shared((8, 8), F)")
        self.say("thread, v = T.get_thread_binding(), T.alloc_var(F, init=B[2])", "T.clear(spare)", "T.copy(B, r)")
        self.say("T.copy(W[1, :], s)", f"T.copy({'X' if is_first else 'Y'}[block * 8, 0], a)", "T.copy(W[8, 0], b)")
        self.say("c[:] = T.cos(a) * s")
        if self.pick([True, False, False]):
            self.product()
        self.depth -= 1
        self.block(self.random.randint(1, 5), "Y[block * 8 : block * 8 + 8, :] = T.sin(a) * b + c * r[:, None] + s * v")


def source(seed):
    writer = Writer(seed)
    for place in range(writer.pick([1, 1, 1, 2])):
        writer.launch(is_first=not place)
    return HEAD.format(rows=writer.pick(["24", "21", "T.dynamic('n')"])) + "\n".join(writer.lines) + "\n"


def check(seed, target, folder):
    """The derivative along a random direction, for each input in turn, must be the central difference."""
    (path := Path(folder) / f"random_{seed}.py").write_text(source(seed))
    program, rng = runpy.run_path(str(path))["main"], np.random.default_rng(seed)
    rows = tilecore.ir.static(program.params[0].shape[0]) or 19
    shapes = {"X": (rows, 24), "W": (24, 8), "B": (8,), "Order": (8,), "rate": (), "State": (rows, 8), "Sums": (24, 8)}
    inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    inputs |= {"Order": rng.integers(0, 8, 8, "int32"), "rate": np.float64(0.8)}
    forward = tilecore.compile(program, -1, "interp")
    results = ["Y", *(param.name for param in forward.signature.inputs if param in forward.signature.written)]
    weights = [rng.standard_normal(shapes.get(name, (rows, 8))) for name in results]
    wrt = [name for name in shapes if name != "Order" and rng.random() < 0.7] or ["X"]

    def loss(name, change):
        own = {key: value + change if key == name else value.copy() for key, value in inputs.items()}
        own["Y"] = forward(*own.values())
        return sum((own[name] * weight).sum() for name, weight in zip(results, weights, strict=True))

    with warnings.catch_warnings(action="ignore", category=GradientWarning):
        backward = tilecore.compile(vjp(program, wrt, out_idx=-1), target=target)
    gradients = backward(*inputs.values(), *weights)
    for name, gradient in zip(wrt, gradients if len(wrt) > 1 else [gradients], strict=True):
        direction = rng.standard_normal(shapes[name])
        derived = (gradient * direction).sum()
        # A step may cross a kink or a jump, so a smaller one gets a try too.
        steps = ((loss(name, h * direction) - loss(name, -h * direction)) / (2 * h) for h in (1e-6, 1e-8, 1e-10))
        found = [np.inf]
        for difference, tolerance in zip(steps, (1e-6, 1e-5, 1e-3), strict=True):
            found.append(difference)
            if abs(derived - difference) <= tolerance * (1 + np.linalg.norm(gradient)):
                break
        else:
            raise AssertionError(f"along {name}, the derivative is {derived} but the differences are {found[1:]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(int(sys.argv[1]), int(sys.argv[2])):
            try:
                check(number, sys.argv[3] if len(sys.argv) > 3 else "interp", scratch)
            except Exception as error:
                if "a loop around it has no known bound" not in str(error):  # the one refusal that it may meet
                    print(f"seed {number}{source(number)}{traceback.format_exc()}", flush=True)
