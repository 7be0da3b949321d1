"""Steps in the shapes of real tensor-core kernels, which are what a backend's fast paths look for."""

from .control_steps import loop
from .expressions import Number, limited
from .tile_steps import accumulator, multiply, new_accumulator, policy
from .transfers import add_to_tensor, load, obtain, parallel, store
from .writer import SMALL, NoRoom, Term

_BY_ROWS = ", policy=T.GemmWarpPolicy.FullRow"


def _narrow(w):
    return w.pick(["float16", "float16", "bfloat16"])


def _fresh(w, shape, dtype):
    return w.use(load(w, w.allocate(shape, dtype, "shared")))


def _made_small(w, src, dtype, scope):
    """A product's result, as an operand of the next."""
    tile = w.allocate(src.shape, dtype, scope)
    with parallel(w, src.shape):
        w.emit(f"{tile.at('i', 'j')} = {limited(w, Number(src.at('i', 'j'), src.dtype, src.bound), SMALL)}")
    return tile


def _leave(w, tile):
    """Store a result, directly or by way of a shared tile, or add it to a tensor."""
    if w.chance(0.15):
        add_to_tensor(w, tile)
    elif w.chance(0.5):
        store(w, tile)
    else:
        dtype = w.pick([tile.dtype, *["bfloat16"] * 2 * (tile.dtype == "float32")])  # rounds, alike everywhere
        staged = w.allocate(tile.shape, dtype, "shared", tile.bound)
        w.emit(f"T.copy({w.use(tile).name}, {staged.name})")
        store(w, staged, dtype)


def epilogue(w):
    """One or two products in a pipeline, a bias, and a store."""
    (dtype, total), (rows, columns, depth) = w.pick(w.profile.products[:-1]), w.extents
    sums = [accumulator(w, (rows, columns), total)]
    sums += [new_accumulator(w, (rows, columns), total)] * w.chance(0.2)
    for tile in sums[1:]:
        w.emit(f"T.clear({tile.name})")
    with loop(w, pipelined=True):
        for tile in sums:
            multiply(w, tile, depth, dtype, fresh=1 if tile is sums[0] else 0.5)
    if w.chance(0.3):
        bias = obtain(w, (columns,), total, bound=SMALL)
        w.accumulate(sums[0], SMALL)
        with parallel(w, sums[0].shape):
            w.emit(f"{sums[0].at('i', 'j')} = T.max({sums[0].at('i', 'j')} + {bias.at('j')}, 0)")
    for tile in sums:
        _leave(w, tile)


def chained(w):
    """A pipeline in which one product feeds the next."""
    dtype, (rows, columns, depth) = _narrow(w), w.extents
    options, a = policy(w), obtain(w, (rows, depth), dtype, "shared", SMALL)
    first, total = (
        w.allocate((rows, columns), "float32", "fragment", SMALL * SMALL * depth),
        accumulator(w, a.shape, "float32"),
    )
    with loop(w, pipelined=True):
        b = _fresh(w, (columns, depth), dtype)
        w.emit(f"T.gemm({a.name}, {b.name}, {first.name}, transpose_B=True, clear_accum=True{options})")
        left = _made_small(w, first, dtype, w.pick(["fragment", "fragment", "shared"]))
        right = b if w.chance(0.4) else _fresh(w, b.shape, dtype)
        w.emit(f"T.gemm({left.name}, {right.name}, {total.name}{options})")
        w.accumulate(total, SMALL * SMALL * columns)
    w.offer(total)


def recurrence(w):
    """The shape of linear attention: a state is loaded once, and each step multiplies by it and then replaces it."""
    dtype, (rows, columns, depth) = _narrow(w), w.extents
    state, total = _fresh(w, (rows, columns), dtype), accumulator(w, (rows, columns), "float32")
    first = w.allocate((rows, columns), "float32", "fragment", SMALL * SMALL * (rows + depth + 1))
    with loop(w, pipelined=True):
        if w.chance(0.3):
            store(w, state)
        reads_state = w.chance(0.7)
        a = _fresh(w, (rows, rows if reads_state else depth), dtype)
        b = state if reads_state else _fresh(w, (depth, columns), dtype)
        w.emit(f"T.gemm({a.name}, {b.name}, {first.name}, clear_accum=True)")
        with parallel(w, first.shape):
            w.emit(f"{first.at('i', 'j')} -= {w.pick([state.at('i', 'j'), 1]) if reads_state else state.at('i', 'j')}")
        right, left = _made_small(w, first, dtype, "shared"), _fresh(w, (rows, rows), dtype)
        w.emit(f"T.gemm({left.name}, {right.name}, {total.name}, transpose_A={w.chance(0.5)})")
        w.accumulate(total, SMALL * SMALL * rows)
        with parallel(w, state.shape):
            w.emit(f"{state.at('i', 'j')} = {limited(w, Number(total.at('i', 'j'), total.dtype, total.bound), SMALL)}")
    w.offer(total)


def sliced(w):
    """A product of parts of larger tiles, chosen at run time."""
    dtype, (rows, columns, depth) = _narrow(w), w.extents
    c, a, b = (
        accumulator(w, (rows, columns), "float32"),
        _fresh(w, (rows, 2 * depth), dtype),
        _fresh(w, (2 * depth, columns), dtype),
    )
    with loop(w, pipelined=w.chance(0.3)) as counter:
        start = w.pick([f"{counter} % 2 * {depth}", f"{counter} * 16 % {depth}", f"{counter} % {depth}"])
        part = f"{start} : {start} + {depth}"
        w.emit(f"T.gemm({a.at(':', part)}, {b.at(part, ':')}, {c.name})")
        w.accumulate(c, SMALL * SMALL * depth)
    w.offer(c)


def gradients(w):
    """The shape of attention's backward pass: a transposed product, whose result each step adds to a tensor."""
    dtype, (rows, columns, depth) = _narrow(w), w.extents
    k, kept = obtain(w, (rows, depth), dtype, "shared", SMALL), accumulator(w, (rows, depth), "float32")
    logits = w.allocate((rows, columns), "float32", "fragment", SMALL * SMALL * depth)
    share = w.allocate((columns, depth), "float32", "fragment", SMALL * SMALL * rows)
    with loop(w, pipelined=True):
        q = _fresh(w, (columns, depth), dtype)
        w.emit(f"T.clear({logits.name})")
        w.emit(f"T.gemm({k.name}, {q.name}, {logits.name}, transpose_B=True{_BY_ROWS})")
        weights, staged = _made_small(w, logits, dtype, "fragment"), w.allocate(logits.shape, dtype, "shared")
        w.emit(f"T.gemm({weights.name}, {q.name}, {kept.name}{_BY_ROWS})")
        w.emit(f"T.copy({weights.name}, {staged.name})")
        w.emit(f"T.clear({share.name})")
        w.emit(f"T.gemm({staged.name}, {k.name}, {share.name}, transpose_A=True)")
        w.accumulate(kept, SMALL * SMALL * columns)
        add_to_tensor(w, share)
    w.offer(kept)


def masked_attention(w):
    """Attention as it is usually written: the mask comes first, and the product is added to it."""
    dtype, (queries, keys, width) = _narrow(w), w.extents
    q, bound = obtain(w, (queries, width), dtype, "shared", SMALL), 2 * SMALL * SMALL * width
    logits, weights = (
        w.allocate((queries, keys), "float32", "fragment", bound),
        w.allocate((queries, keys), dtype, "fragment"),
    )
    peak, old, decay, part = (w.allocate((queries,), "float32", "fragment", bound * keys) for _ in range(4))
    mass, mixed = new_accumulator(w, (queries,), "float32"), new_accumulator(w, (queries, width), "float32")
    for line in (f"T.fill({mixed.name}, 0)", f"T.fill({mass.name}, 0)", f"T.fill({peak.name}, {-bound})"):
        w.emit(line)
    logit, early = logits.at("i", "j"), w.chance(0.3)
    with loop(w, pipelined=True) as counter:
        k = _fresh(w, (keys, width), dtype)
        v = _fresh(w, k.shape, dtype) if early else None
        place = f"{counter} * {keys} + j"
        if mask := w.pick(["", f"bx * {queries} + i >= {place}", f"{place} < {w.number(1, 4 * keys)}"]):
            with parallel(w, logits.shape):
                w.emit(f"{logit} = T.if_then_else({mask}, 0, {-bound // 2})")
        else:
            w.emit(f"T.clear({logits.name})")
        w.emit(f"T.gemm({q.name}, {k.name}, {logits.name}, transpose_B=True{_BY_ROWS})")
        w.emit(f"T.copy({peak.name}, {old.name})")
        w.emit(f"T.reduce_max({logits.name}, {peak.name}, dim=1, clear=False)")
        with parallel(w, decay.shape):
            w.emit(f"{decay.at('i')} = T.max({old.at('i')} - {peak.at('i')} + 1, -1)")
        with parallel(w, logits.shape):
            w.emit(f"{logit} = T.cast({logit} - {peak.at('i')}, 'int32') % 9 - 4")
        w.emit(f"T.reduce_sum({logits.name}, {part.name}, dim=1)")
        with parallel(w, mass.shape):
            w.emit(f"{mass.at('i')} = {mass.at('i')} * {decay.at('i')} + {part.at('i')}")
        w.emit(f"T.copy({logits.name}, {weights.name})")
        with parallel(w, mixed.shape):
            w.emit(f"{mixed.at('i', 'j')} *= {decay.at('i')}")
        v = v or _fresh(w, k.shape, dtype)
        w.emit(f"T.gemm({weights.name}, {v.name}, {mixed.name}{_BY_ROWS})")
        w.accumulate(mass, SMALL * keys)
        w.accumulate(mixed, SMALL * (SMALL + 1) * keys)
    with parallel(w, mixed.shape):
        w.emit(f"{mixed.at('i', 'j')} -= {mass.at('i')}")
    _leave(w, mixed)


def whole_matmul(w):
    """One matrix product, tiled over the grid, with ragged edges. A third axis of the grid splits K."""
    if w.trips > 1:
        raise NoRoom
    (rows, columns, depth), dtype, k, stages = w.extents, _narrow(w), w.name("k"), w.number(2, 4)
    x, y, z = (*w.axes, Term("0", 0, 0), Term("0", 0, 0))[:3]
    trips, flip = w.pick([2, 3, 3, 4, 5, 9]), w.chance(0.5)
    m, n = (max((axis.high + 1) * size - w.pick([0, 0, 8, 24]), 1) for axis, size in ((y, rows), (x, columns)))
    length = max((z.high + 1) * trips * depth - w.pick([0, 0, 8, depth - 8, depth // 2]), 1)
    left = w.tensor("X", (m, length), dtype, (-SMALL, SMALL))
    right = w.tensor("X", (n, length) if flip else (length, n), dtype, (-SMALL, SMALL))
    with w.changing(stages=stages):
        a = w.allocate((rows, depth), dtype, "shared")
        b = w.allocate((columns, depth) if flip else (depth, columns), dtype, "shared")
    c, along = w.allocate((rows, columns), "float32", "fragment"), f"({z} * {trips} + {k}) * {depth}"
    result = w.tensor("Y", (m, n), "float32" if z.high else w.pick([dtype, dtype, "float32"]))
    w.emit_all(f"""
        T.clear({c.name})
        for {k} in T.Pipelined({trips}, num_stages={stages}):
            T.copy({left}[{y} * {rows}, {along}], {a.name})
            T.copy({right}[{", ".join([along, f"{x} * {columns}"][:: -1 if flip else 1])}], {b.name})
            T.gemm({a.name}, {b.name}, {c.name}, transpose_B={flip})
    """)
    corner = f"{result}[{y} * {rows}, {x} * {columns}]"
    w.emit(f"T.atomic_add({corner}, {c.name})" if z.high else f"T.copy({c.name}, {corner})")


def by_hand(w):
    """Hopper's bulk copies, mbarriers and asynchronous GEMMs, placed by hand in a ring of two stages."""
    if w.trips > 1 or w.in_role or w.threads % 128 or not w.tuned:
        raise NoRoom
    (rows, columns, depth), k, full, trips = w.extents, w.name("k"), w.name("b"), w.number(1, 4)
    a, b = w.allocate((2, rows, depth), "float16", "shared"), _fresh(w, (depth, columns), "float16")
    c, staged = w.allocate((rows, columns), "float32", "fragment"), w.allocate((rows, columns), "float16", "shared")
    source = w.declare("X", (rows - w.pick([0, 5]), trips * depth), "float16", values=(-SMALL, SMALL))
    result = w.declare("Y", (w.blocks * rows, columns), "float16")
    w.allocations.append(f"{full} = T.alloc_barrier([{w.threads}] * 2)")
    w.emit_all(f"""
        T.clear({c.name})
        for {k} in T.serial({trips}):
            T.tma_copy({source}[0, {k} * {depth}], {a.at(f"{k} % 2", ":", ":")}, barrier={full}[{k} % 2])
            T.barrier_arrive({full}[{k} % 2])
            T.barrier_wait({full}[{k} % 2], {k} // 2 % 2)
            T.wgmma_gemm({a.at(f"{k} % 2", ":", ":")}, {b.name}, {c.name})
            T.wait_wgmma(0)
            T.sync_threads()
        T.copy({c.name}, {staged.name})
        T.fence_proxy_async()
        T.sync_threads()
        T.tma_copy({staged.name}, {result}[{w.block} * {rows} + {w.pick([0, -8, 8])}, 0])
        T.tma_store_wait(0)
    """)
