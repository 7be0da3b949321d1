"""Steps that hold other steps: loops, pipelines, branches and roles."""

import contextlib

from .expressions import Number, limited
from .tile_steps import accumulator, multiply, new_accumulator, policy
from .transfers import load, obtain, parallel, store
from .writer import SMALL, NoRoom, Term

MOST_TRIPS = 24  # of all the loops around a statement together


def observe(w, tiles):
    """Store whichever of some tiles hold something that nothing has used."""
    for tile in tiles:
        if not tile.observed:
            w.attempt(lambda w, tile=tile: store(w, tile))


@contextlib.contextmanager
def scope(w, header, **changes):
    """A nested body. What is first written within it is stored before it ends, and is not used later."""
    if w.depth > 4:
        raise NoRoom
    outer = list(w.tiles)
    copies = {name: list(getattr(w, name)) for name in ("tiles", "uniforms", "variables")}
    with w.within(header), w.changing(**copies | changes):
        yield
        observe(w, [tile for tile in w.tiles if tile not in outer])


@contextlib.contextmanager
def loop(w, pipelined):
    """A loop of none to twice as many trips as it has stages, which may start late and may end at run time."""
    stages = w.pick([2, 2, 3, 3, 4, 1, 0]) if pipelined else 0
    trips, start = w.number(0, max(2 * stages, 3)), w.pick([0, 0, 0, 1, 3])
    if w.chance(0.5):
        trips = max(trips, stages + 1)
    if w.trips * trips > MOST_TRIPS:
        raise NoRoom
    stop = w.pick([start + trips] * 2 + [f"{start + trips} - {w.block} % 3".removeprefix("0 + "), None])
    stop = w.scalar(start, start + trips) if stop is None else stop
    counter = Term(w.name("k"), start, start + max(trips - 1, 0))
    bounds = f"{start}, {stop}" if start else f"{stop}"
    if pipelined:
        call = f"T.Pipelined({bounds}, num_stages={stages})"
    elif isinstance(stop, int):
        call = w.pick([f"T.serial({bounds})", f"T.unroll({bounds})", f"T.serial({stop - 1}, {start - 1}, -1)"])
    else:
        call = f"{w.pick(['T.serial', 'range'])}({bounds})"
    changes = {"trips": w.trips * max(trips, 1), "stages": w.stages * max(stages, 1), "loops": [*w.loops, counter]}
    with scope(w, f"for {counter} in {call}", uniforms=[*w.uniforms, counter], **changes):
        yield counter


def serial(w):
    with loop(w, pipelined=False):
        w.take(w.number(1, 3))
        if w.chance(0.1):
            with w.within(f"if {w.condition()}"):
                w.emit(w.pick(["break", "continue"]))
            w.take(1)


def pipeline(w):
    """A pipeline whose body is anything at all, after some loads."""
    with loop(w, pipelined=True):
        for _ in range(w.number(1, 2)):
            load(w, w.allocate(w.pick(w.tiles).shape if w.tiles else w.shape(), w.dtype(), "shared"))
        w.take(w.number(1, 3))


def running_sum(w):
    """A pipeline that adds tiles up, with no product."""
    total = accumulator(w, (w.pick(w.extents), w.pick(w.extents)), w.pick(["float32", "int32"]))
    with loop(w, pipelined=True):
        part = w.use(load(w, w.allocate(total.shape, w.dtype(), "shared")))
        w.accumulate(total, part.bound)
        with parallel(w, total.shape):
            w.emit(f'{total.at("i", "j")} += T.cast({part.at("i", "j")}, "{total.dtype}")')
    w.offer(total)


def matmul(w):
    (dtype, total), (rows, columns, depth) = w.pick(w.profile.products), w.extents
    c = accumulator(w, (rows, columns), total)
    with loop(w, pipelined=True) as counter:
        w.take(w.chance(0.15))
        clear = f"{counter} == {counter.low}" if w.chance(0.15) else ""
        with scope(w, f"if {w.condition()}") if w.chance(0.1) else contextlib.nullcontext():
            multiply(w, c, depth, dtype, clear=clear, fresh=0.9)
        w.take(w.chance(0.2))
    if w.chance(0.5):
        staged = w.allocate(c.shape, total, "shared", c.bound)
        w.emit(f"T.copy({w.use(c).name}, {staged.name})")
        w.offer(staged)


def attention(w):
    """The shape of attention, with weights that fall in whole steps from the running peak instead of by `exp`."""
    dtype = w.pick(dtype for dtype, total in w.profile.products if total == "float32")
    (queries, keys, width), options = w.extents, policy(w) if w.chance(0.3) else ", policy=T.GemmWarpPolicy.FullRow"
    q = obtain(w, (queries, width), dtype, "shared" if w.chance(0.8) else "fragment", SMALL)
    bound = SMALL * SMALL * width
    logits = w.allocate((queries, keys), "float32", "fragment", bound)
    weights = w.allocate((queries, keys), dtype, "fragment" if w.chance(0.8) else "shared")
    peak, old, part = (w.allocate((queries,), "float32", "fragment", bound * keys) for _ in range(3))
    mass, mixed = new_accumulator(w, (queries,), "float32"), new_accumulator(w, (queries, width), "float32")
    for line in (f"T.fill({peak.name}, {-bound})", f"T.clear({mass.name})", f"T.clear({mixed.name})"):
        w.emit(line)
    logit, decay = logits.at("i", "j"), f"T.max({old.at('i')} - {peak.at('i')} + 1, -1)"
    with loop(w, pipelined=True) as counter:
        k = w.use(load(w, w.allocate((keys, width), dtype, "shared")))
        w.emit(f"T.gemm({q.name}, {k.name}, {logits.name}, transpose_B=True, clear_accum=True{options})")
        if w.profile.irregular and w.chance(0.5):
            with parallel(w, logits.shape):
                w.emit(f"{logit} = T.if_then_else({counter} * {keys} + j <= i + {w.block} * 16, {logit}, {-bound})")
        w.emit(f"T.copy({peak.name}, {old.name})")
        w.emit(f"T.reduce_max({logits.name}, {peak.name}, dim=1, clear=False)")
        with parallel(w, logits.shape):
            below_peak = Number(f"({logit} - {peak.at('i')})", "float32", 2 * bound)
            w.emit(f"{logit} = {limited(w, below_peak, SMALL)}")
        w.emit(f"T.reduce_sum({logits.name}, {part.name}, dim=1)")
        with parallel(w, mass.shape):
            w.emit(f"{mass.at('i')} = {mass.at('i')} * {decay} + {part.at('i')}")
        w.emit(f"T.copy({logits.name}, {weights.name})")
        with parallel(w, mixed.shape):
            w.emit(f"{mixed.at('i', 'j')} *= {decay}")
        v = w.use(load(w, w.allocate((keys, width), dtype, "shared")))
        w.emit(f"T.gemm({weights.name}, {v.name}, {mixed.name}{options})")
        w.accumulate(mass, SMALL * keys)
        w.accumulate(mixed, SMALL * SMALL * keys)
    w.offer(mass)
    w.offer(mixed)


def branch(w):
    with scope(w, f"if {w.condition()}"):
        w.take(w.number(1, 2))
    if w.chance(0.4):
        with scope(w, "else"):
            w.take(w.number(1, 2))


def variable(w):
    """Make or change a variable that all threads agree on."""
    if w.variables and w.chance(0.6):
        name = w.pick(w.variables)
        w.emit(f"{name} = ({name} * 3 + {w.pick(w.uniforms)} + 1) % 7")
        return
    name = w.name("v")
    w.emit(f'{name} = T.alloc_var("int32", init={w.pick(w.uniforms)} % 7)')
    w.variables.append(name)
    w.uniforms.append(Term(name, 0, 6))


def retire(w):
    """Some of the warps end. The others go on with tile operations, as the last steps of a launch."""
    if w.threads < 64:
        raise NoRoom
    split = 32 * w.number(1, w.threads // 32 - 1)
    leaves, first, count = w.pick([(f"tx >= {split}", 0, split), (f"tx < {split}", split, w.threads - split)])
    with w.within(f"if {leaves}"):
        w.emit(w.pick(["return", "T.thread_return()"]))
    with w.changing(tiles=[], variables=[], in_role=True, may_return=False, first_thread=first, threads=count):
        w.take(w.number(1, 2))
        observe(w, w.tiles)


def role(w):
    """Tile operations by some of the warps, on tiles of their own."""
    if w.in_role or w.threads < 64:
        raise NoRoom
    split = 32 * w.pick([w.threads // 64, w.number(1, w.threads // 32 - 1)])
    for header, first, count in ((f"if tx < {split}", 0, split), ("else", split, w.threads - split))[: w.number(1, 2)]:
        with scope(
            w, header, tiles=[], variables=[], in_role=True, may_return=False, first_thread=first, threads=count
        ):
            w.take(w.number(1, 2))
