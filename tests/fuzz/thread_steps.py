"""Steps that each thread takes for itself."""

from .expressions import Number, compose, limited, of_term, test
from .transfers import obtain
from .writer import SMALL, NoRoom

BOUND = 50


def _leaves(w):
    """Numbers that differ between threads."""
    tensor = w.tensor("X", (w.first_thread + w.threads - w.pick([0, 0, 5]) % w.threads,), "int32", (-SMALL, SMALL))
    leaves = [Number(f"{tensor}[tx]", "int32", SMALL), Number("tx", "int32", 1024), of_term(w.pick(w.uniforms))]
    if w.chance(0.7):
        tile = obtain(w, scope="shared" if w.chance(0.9) else None)
        indices = (f"(tx * {w.pick([1, 1, 3, 0])} + {w.number(0, 40)}) % {extent}" for extent in tile.shape)
        leaves += [Number(tile.at(*indices), tile.dtype, tile.bound)] * 2
    return lambda: w.pick(leaves)


def _number(w, leaf):
    return limited(w, compose(w, leaf, w.number(0, 1), "int32"), BOUND).to("int32")


def _publish(w, value, bound):
    """Put each thread's value in a tensor, or in a shared tile for later steps."""
    thread = f"tx - {w.first_thread}".removesuffix(" - 0")
    if w.chance(0.5):
        tile = w.allocate((w.threads,), w.dtype(bound), "shared", bound)
        w.emit(f"{tile.at(w.pick([thread, f'{w.threads - 1} - ({thread})']))} = {value}")
        if not w.in_role and w.chance(0.3):
            w.emit("T.sync_threads()")
        w.offer(tile)
    else:
        w.emit(f"{w.tensor('Y', (w.blocks, w.threads), 'int32')}[{w.block}, {thread}] = {value}")


def divergence(w):
    """A variable that threads change by different paths."""
    leaf, name, counter = _leaves(w), w.name("v"), w.name("k")
    w.emit(f'{name} = T.alloc_var("int32", init={_number(w, leaf)})')
    form = w.pick(["if", "for", "while"])
    if form == "while":
        w.emit(f'{counter} = T.alloc_var("int32", init=tx % 5)')
    headers = {
        "if": f"if {test(w, leaf)}",
        "for": f"for {counter} in T.serial(tx % 5)",
        "while": f"while {counter} > 0",
    }
    with w.within(headers[form]):
        if form == "while":
            w.emit(f"{counter} -= 1")
        if form != "if" and w.chance(0.4):
            with w.within(f"if ({name} + {counter}) % 3 == 0"):
                w.emit(w.pick(["break", "continue"]))
        w.emit(f"{name} += {_number(w, leaf)}")
    _publish(w, name, 5 * BOUND)


def local_array(w):
    leaf, name, length = _leaves(w), w.name("l"), w.pick([1, 3, 4, 8])
    dtype = w.dtype(BOUND + length)
    tensor = w.tensor("X", ((w.first_thread + w.threads) * length - w.pick([0, 0, 1]) % length,), dtype, (-4, 4))
    w.emit(f'{name} = T.alloc_local(({length},), "{dtype}")')
    with w.within(f"for i in T.{w.pick(['serial', 'unroll', 'vectorized'])}({length})"):
        value = f"{tensor}[tx * {length} + i]" if w.chance(0.6) else f"{_number(w, leaf)} + i"
        w.emit(f"{name}[i] = {value}")
    if w.chance(0.5):
        result = w.tensor("Y", (w.blocks, (w.first_thread + w.threads) * length), dtype)
        with w.within(f"for i in T.vectorized({length})"):
            w.emit(f"{result}[{w.block}, tx * {length} + i] = {name}[i]")
    _publish(w, f"{name}[{w.pick([0, length - 1, f'tx % {length}'])}]", BOUND + length)


def shuffle(w):
    if w.threads % 32:
        raise NoRoom
    leaf, name, dtype = _leaves(w), w.name("t"), w.pick(["int32", "float32", "float16"])
    w.emit(f"{name} = {_number(w, leaf).to(dtype)}")
    width = w.pick(["", "", ", width=8", ", width=16"])
    calls = [f"T.shfl_{kind}({name}, {w.number(1, 7)}{width})" for kind in ("xor", "up", "down")]
    calls += [f"T.shfl_sync({name}, (tx * 5 + 1) % 32{width})", f"T.warp_reduce_{w.pick(['sum', 'max'])}({name})"]
    w.emit(f"{name}_ = {w.pick(calls)}")
    _publish(w, f"{name}_", 32 * BOUND)


def atomic_element(w):
    leaf, slots = _leaves(w), w.pick([1, 3, 40])
    tensor, op = w.tensor("Y", (slots,), w.pick(["int32", "float32"])), w.pick(["add", "add", "max", "min"])
    with w.within(f"if {test(w, leaf)}"):
        w.emit(f"T.atomic_{op}({tensor}[tx % {slots + w.pick([0, 2])}], {_number(w, leaf)})")


def one_thread(w):
    """A single thread changes a shared tile, or reports an element of any tile."""
    tile = obtain(w, scope="shared" if w.chance(0.6) else None)
    element = tile.at(*(w.number(0, extent - 1) for extent in tile.shape))
    with w.within(f"if tx == {w.first_thread + w.pick([0, w.threads - 1])}"):
        if tile.scope == "shared" and w.chance(0.6):
            w.emit(f"{element} = {min(tile.base, 3)}")
            w.offer(tile)
        else:
            w.emit(f"{w.tensor('Y', (w.blocks,), tile.dtype)}[{w.block}] = {element}")
