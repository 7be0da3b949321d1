"""What a language model does with a few tokens: gemvs by threads and by tiles, on packed weights, and short GEMMs."""

import contextlib

from .writer import NoRoom


def _weights(w, rows, length):
    """A function from a row and a column to the text of a weight, of at most 255, in one of many formats."""
    if w.chance(0.4):
        plain = w.tensor("X", (rows, length), w.pick(["float32", "float16", "bfloat16", "int8", "int32"]), (-4, 4))
        return lambda n, k: f"{plain}[{n}, {k}]"
    dtype, size = w.pick([("uint8", 8), ("uint8", 8), ("int8", 8), ("int16", 16), ("int32", 32)])
    bits = w.pick([4, 4, 2, 1])
    share, low = size // bits, 0 if dtype == "uint8" else -(1 << size - 1)
    words = w.tensor("X", (rows, -(-length // share)), dtype, (low, low + (1 << size) - 1))
    forms = [
        f"(({{word}} >> ({{at}} * {bits})) & {(1 << bits) - 1})",
        f"((({{word}} >> ({size - bits} - {{at}} * {bits})) & {(1 << bits) - 1}) - {1 << bits - 1})",
        f"T.if_then_else({{at}} == 0, {{word}} % {1 << bits}, {{word}} // {1 << bits} % 4)",
    ]
    form = w.pick(forms)
    return lambda n, k: form.format(word=f'T.cast({words}[{n}, ({k}) // {share}], "int32")', at=f"(({k}) % {share})")


def thread_gemv(w):
    """A thread, or a team of them, sums along each row. It may load its runs into arrays first."""
    if w.in_role:
        raise NoRoom
    team = w.pick(size for size in (1, 1, 4, 16, 32) if w.threads % size == 0)
    run, steps = (w.pick([5, 33, 64, 70]), 1) if team == 1 else (w.pick([2, 4, 4, 8, 12, 16]), w.number(1, 3))
    rows, length = w.threads // team, team * run * steps - w.pick([0, 0, 0, 3])
    weight, x = _weights(w, rows - w.pick([0, 0, 1]) % rows, length), w.tensor("X", (length,), w.dtype(), (-4, 4))
    total, held, dtype = w.name("v"), w.name("l"), w.pick(["int32", "float32"])
    k, is_held = f"(step * {team} + tx % {team}) * {run} + i", team > 1 and w.chance(0.7)
    w.emit(f'{total} = T.alloc_var("{dtype}", init=0)')
    w.emit(f'{held} = T.alloc_local(({run},), "{dtype}")')
    guard = w.within(f"if tx // {team} < {w.parameter(w.number(0, rows))}") if w.chance(0.3) else None
    loop = w.within(f"for step in T.serial({w.count(steps) if w.chance(0.2) else steps})")
    with guard or contextlib.nullcontext(), loop:
        value = f'T.cast({weight(f"tx // {team}", k)}, "{dtype}")'
        if is_held:
            with w.within(f"for i in T.{w.pick(['serial', 'vectorized'])}({run})"):
                w.emit(f"{held}[i] = {value}")
            if w.chance(0.2):
                w.emit(f"{held}[{w.pick(['1', 'tx % 2'])}] += 1")
            value = f"{held}[{w.pick(['i', 'i', f'{run - 1} - i'])}]"
        with w.within(f"for i in T.serial({w.count(run) if team == 1 and w.chance(0.3) else run})"):
            term = f'{value} * T.cast({x}[{k}], "{dtype}")'
            w.emit(f"{total} = " + w.pick([f"{total} + {term}"] * 2 + [f"T.max({total} - 1, {term})"]))
    w.emit(f"{w.output(w.threads)('tx')} = {total}")


def tile_gemv(w):
    rows, length, dtype = w.pick([1, 3, 8]), w.pick([32, 64, 96, 100, 256]), w.pick(["int32", "float32"])
    weight, x = (
        _weights(w, rows, length - w.pick([0, 0, 4])),
        w.tensor("X", (length,), w.pick(["int8", dtype]), (-4, 4)),
    )
    products, sums = w.allocate((rows, length), dtype, "fragment"), w.allocate((rows,), dtype, "fragment")
    with w.within(f"for i, j in T.Parallel({rows}, {length})"):
        w.emit(f'{products.at("i", "j")} = T.cast({weight("i", "j")}, "{dtype}") * T.cast({x}[j], "{dtype}")')
    w.emit(f"T.reduce_sum({products.name}, {sums.name}, dim=1)")
    with w.within(f"for i in T.Parallel({rows})"):
        w.emit(f"{w.output(rows)('i')} = {sums.at('i')}")


def short_gemm(w):
    """A loop of GEMMs on unpacked weights, of whose result only the first few rows or columns are stored."""
    if w.in_role or w.threads % 32:
        raise NoRoom
    few, many, depth, steps = w.pick([16, 32]), w.pick([16, 32, 48]), w.pick([16, 32, 64]), w.number(1, 3)
    (dtype, wide), live = w.pick([("float16", "float32"), ("float32", "float32"), ("int8", "int32")]), w.number(1, 9)
    length, is_turned, k_last = depth * steps - w.pick([0, 0, 7]), w.chance(0.25), w.chance(0.7)
    weight, x = _weights(w, many, length), w.tensor("X", (w.pick([live, few]), length), dtype, (-4, 4))
    with w.changing(stages=2):
        a = w.allocate((few, depth), dtype, "shared")
        b = w.allocate((many, depth) if k_last else (depth, many), dtype, "shared")
    total, clears = w.allocate((many, few) if is_turned else (few, many), wide, "fragment"), w.chance(0.3)
    if not clears:
        w.emit(f"T.fill({total.name}, {w.number(0, 1)})")
    with w.within(f"for step in T.Pipelined({steps}, num_stages={w.number(0, 2)})"):
        w.emit(f"T.copy({x}[0, step * {depth}], {a.name})")
        with w.within(f"for {'i, j' if k_last else 'j, i'} in T.Parallel{b.shape}"):
            w.emit(f"{b.at(*'ij'[:: 1 if k_last else -1])} = {weight('i', f'step * {depth} + j')}")
        operands = f"{b.name}, {a.name}" if is_turned else f"{a.name}, {b.name}"
        flips = f"{not k_last}, True" if is_turned else f"False, {k_last}"
        w.emit(f"T.gemm({operands}, {total.name}, {flips}, clear_accum={'step == 0' if clears else False})")
    is_guarded = w.chance(0.5)
    y, end = w.output(few if is_guarded else live, many), w.scalar(0, live) if is_guarded else few
    with w.within(f"for i, j in T.Parallel({few}, {many})"), w.within(f"if i < {end}"):
        w.emit(f"{y('i', 'j')} = {total.at(*'ij'[:: -1 if is_turned else 1])}")
    if w.chance(0.15):
        w.emit(f"T.copy({b.name}, {w.output(*b.shape)(':', ':')})")
