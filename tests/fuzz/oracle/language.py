"""The names of `T` that random programs use."""

import contextlib
import functools
import inspect
import itertools
import math
import operator
import types

import numpy as np

from . import lanes, lines, memory, statements, values
from .lanes import now
from .memory import Buffer, Region, TensorType, extents, region
from .values import NUMPY, Value, binary, cast, truth, value

T = types.SimpleNamespace()


def _offered(item):
    setattr(T, item.__name__.rstrip("_"), item)
    return item


def _offer(**items):
    vars(T).update(items)


def hint(*args, **kwargs):
    """Whatever cannot change a result, including barriers, since lanes run in lockstep."""


class _Type(str):
    def __call__(self, item):
        return cast(item, self)


_offer(**{name: _Type(name) for name in (*NUMPY, "ptr")}, Ref="Ref", prim_func=lambda function: function)
_offer(Tensor=TensorType, StridedTensor=lambda shape, strides, dtype: TensorType(shape, dtype, strides))
_offer(GemmWarpPolicy=types.SimpleNamespace(Square=None, FullRow=None, FullCol=None))
_offer(use_swizzle=hint, annotate_layout=hint, annotate_min_blocks_per_sm=hint, Layout=hint, Fragment=hint)
_offer(sync_threads=hint, sync_warp=hint, ptx_wait_group=hint, ptx_commit_group=hint, no_set_max_nreg=hint)
_offer(barrier_arrive=hint, barrier_wait=hint, wait_wgmma=hint, tma_store_wait=hint, fence_proxy_async=hint)
_offer(alloc_barrier=list, assume=statements.check, device_assert=statements.check)


@_offered
def macro(function):
    signature = inspect.signature(function)

    def call(*args, **kwargs):
        bound = signature.bind(*args, **kwargs)
        for name, arg in bound.arguments.items():
            bound.arguments[name] = arg.place if signature.parameters[name].annotation == "Ref" else arg
        return function(*bound.args, **bound.kwargs)

    return call


# Launches and control


@_offered
class Kernel:
    def __init__(self, *grid, threads=128):
        self.grid, self.threads = extents(grid), extents(threads)

    def blocks(self, as_tuple):
        for block in itertools.product(*map(range, self.grid)):
            now.reset(self.threads, block, self.grid)
            indices = tuple(map(value, block))
            yield indices if as_tuple or len(indices) > 1 else indices[0]
        now.reset()


@_offered
def get_thread_binding(dim=0):
    return Value(np.arange(math.prod(now.threads)) // math.prod(now.threads[:dim]) % now.threads[dim], "int32")


def _thread():
    return Value(np.arange(math.prod(now.threads)), "int32")


_offer(get_lane_idx=lambda: _thread() % 32, get_warp_idx=lambda: _thread() // 32)
_offer(get_block_binding=lambda dim=0: value(now.block[dim]), get_block_extent=lambda dim=0: value(now.grid[dim]))
_offer(**dict.fromkeys(("serial", "Serial", "unroll", "vectorized", "Pipelined"), statements.counted))
_offer(Parallel=lambda *shape, **hints: statements.Parallel(shape))
_offer(grid=lambda *shape: map(statements.counters, itertools.product(*map(range, shape))))
_offer(loop_break=lambda: lanes.jump("break"), thread_return=lambda: lanes.jump("return"))


@_offered
def Persistent(domain, wave_size, index, group_size=8):
    return itertools.islice(T.grid(*domain), operator.index(index), None, operator.index(wave_size))


@contextlib.contextmanager
def _only_where(mask):
    with now.changed(mask=now.mask & mask):
        yield


_offer(If=lambda condition: now.changed(conditions=[*now.conditions, truth(condition)]))
_offer(Then=lambda: _only_where(now.conditions[-1]), Else=lambda: _only_where(~now.conditions[-1]))
_offer(ws=lambda *groups: _only_where(np.isin(_thread().array // 128, groups)))

# Memory


def _allocator(scope):
    return lambda shape, dtype: Buffer(np.zeros(extents(shape), NUMPY[dtype]), scope)


_offer(alloc_shared=_allocator("shared"), alloc_fragment=_allocator("fragment"), alloc_global=_allocator("global"))
_offer(alloc_var=lambda dtype, init=0: memory.Variable(dtype, init))
_offer(annotate_safe_value=lambda table: now.safe_values.update(table))


@_offered
def alloc_local(shape, dtype):
    return Buffer(np.zeros((now.ids.size, *extents(shape)), NUMPY[dtype]), "local", (now.ids,))


@_offered
def view(buffer, shape=None, dtype=None):
    owners = buffer.array.shape[: len(buffer.owner)]
    array = buffer.array.reshape(-1).view(NUMPY[dtype or buffer.dtype])
    return Buffer(array.reshape(*owners, *extents(shape or buffer.shape)), buffer.scope, buffer.owner)


@_offered
def address_of(place):
    place = region(place)
    offset = sum(int(start) * stride for start, stride in zip(place.starts, place.buffer.array.strides, strict=True))
    return memory.Address(place.buffer.data.array, place.buffer.data.offset + offset)


@_offered
def make_tensor(address, shape, dtype, strides=None):
    array = TensorType(shape, dtype, strides).over(address.array.reshape(-1).view("u1"), address.offset)
    return Buffer(array, "global", data=address)


# Tile operations

_COMBINERS = {"prod": np.multiply,
    "sum": np.add, "max": np.fmax, "min": np.fmin, "abssum": np.add, "absmax": np.fmax,
    "bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor,
}  # fmt: skip


@_offered
def fill(dst, item):
    region(dst).elements().store(item)


_offer(copy=memory.copy, async_copy=memory.copy, tma_copy=memory.copy, reshape=view, clear=lambda dst: fill(dst, 0))
_offer(transpose=lambda src, dst: region(dst).write(region(src).read().T, region(src).buffer.dtype))


@_offered
def gemm(a, b, c, transpose_A=False, transpose_B=False, policy=None, clear_accum=False):
    a, b, c = (region(operand).with_rank(2) for operand in (a, b, c))
    left, right = (tile.read().astype(np.float64) for tile in (a, b))
    total = (left.T if transpose_A else left) @ (right.T if transpose_B else right)
    c.write(total if clear_accum else total + c.read(), "float64")


_offer(wgmma_gemm=gemm)


@_offered
def reduce(src, out, kind=None, dim=-1, clear=True, combine=None):
    if callable(kind := kind or combine):
        lines.reduce_by(src, out, kind, dim, clear)
        return
    src, out = region(src), region(out)
    dtype, combiner = out.buffer.dtype, _COMBINERS[kind]
    array = cast(Value(src.read(), src.buffer.dtype), dtype).array
    result = combiner.reduce(abs(array) if kind.startswith("abs") else array, dim).reshape(out.shape)
    out.write(result if clear else combiner(result, out.read()), dtype)


def _reduction(kind):
    return lambda src, out, dim=-1, clear=True: reduce(src, out, kind, dim, clear)


def _scan(combiner, src, dst=None, dim=0, reverse=False):
    src, dst = region(src), region(src if dst is None else dst)
    array, flipped = cast(Value(src.read(), src.buffer.dtype), dst.buffer.dtype).array, dim if reverse else ()
    dst.write(np.flip(combiner.accumulate(np.flip(array, flipped), dim), flipped), dst.buffer.dtype)


_offer(**{f"reduce_{kind}": _reduction(kind) for kind in _COMBINERS})
_offer(cumsum=functools.partial(_scan, np.add), cummax=functools.partial(_scan, np.fmax))
_offer(cumprod=functools.partial(_scan, np.multiply), cummin=functools.partial(_scan, np.fmin))
_offer(**{f"reduce_arg{pick.__name__}": functools.partial(lines.reduce_to_index, pick) for pick in (max, min)})
_offer(sort=lines.sort, topk=lines.topk, scan=lines.scan)


@_offered
def alloc_reducer(shape, dtype, op="sum", replication=None):
    reducer = T.alloc_fragment(shape, dtype)
    low, high = (-math.inf, math.inf) if values.is_float(dtype) else values.limits(dtype)
    reducer.combiner, reducer.identity = _COMBINERS[op], {"max": low, "min": high, "bitand": -1}.get(op, 0)
    return reducer


_offer(reducer_init=lambda reducer, init=None: fill(reducer, reducer.identity if init is None else init))
_offer(reducer_update=lambda element, item: element.place.combine(element.place.buffer.combiner, item))
_offer(finalize_reducer=lambda reducer, dst=None: None if dst is None else memory.copy(reducer, dst))


def _atomic(combiner, dst, item, memory_order=None, return_prev=False):
    if isinstance(item, Buffer | Region):
        src, dst = memory.paired(item, dst)
        return dst.combine(combiner, src.load(), once=True)
    if isinstance(dst, Buffer | Region):
        return region(dst).elements().combine(combiner, item, once=True)
    if not return_prev:
        return dst.place.combine(combiner, item)
    previous = dst.array
    for lane in now.ids[np.broadcast_to(now.mask, now.shape)]:
        previous = np.where(now.ids == lane, dst.place.load().array, previous)
        with _only_where(now.ids == lane):
            dst.place.combine(combiner, item)
    return Value(previous, dst.dtype)


@_offered
def atomic_cas(dst, expected, item, memory_order=None):
    """For lanes that each have an element of their own."""
    with _only_where(truth(dst == cast(expected, dst.dtype))):
        dst.place.store(item)
    return Value(dst.array, dst.dtype)


_ATOMICS = {"add": np.add, "max": np.fmax, "min": np.fmin, "or": np.bitwise_or, "and": np.bitwise_and}
_ATOMICS |= {"xor": np.bitwise_xor}
_offer(**{f"atomic_{name}": functools.partial(_atomic, combiner) for name, combiner in _ATOMICS.items()})
_offer(atomic_exchange=lambda dst, item, memory_order=None: atomic_cas(dst, dst, item))
_offer(atomic_load=lambda src, memory_order=None: src)
_offer(atomic_store=lambda dst, item, memory_order=None: dst.place.store(item))

# Scalars


def _of_one(function):
    def apply(item):
        item = value(item)
        return values.rounded(function(item.array), item.dtype)

    return apply


def _extreme(function, builtin):
    def apply(*items):
        return functools.reduce(binary(function), items) if any(isinstance(i, Value) for i in items) else builtin(items)

    return apply


@_offered
def reinterpret(item, dtype):
    return Value(values.widened(item.array.astype(NUMPY[item.dtype]).view(NUMPY[dtype]), dtype), str(dtype))


_FUNCTIONS = {
    "abs": np.abs, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint, "nearbyint": np.rint,
    "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "exp": np.exp, "exp2": np.exp2, "log": np.log, "log2": np.log2,
    "log1p": np.log1p, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[float]),
}  # fmt: skip
_offer(**{name: _of_one(function) for name, function in _FUNCTIONS.items()})
_offer(cast=cast, Cast=lambda dtype, item: cast(item, dtype), if_then_else=values.select, Select=values.select)
_offer(max=_extreme(np.fmax, max), min=_extreme(np.fmin, min), clamp=lambda x, low, high: T.min(T.max(x, low), high))
_offer(infinity=lambda dtype: Value(math.inf, str(dtype)), copysign=binary(np.copysign))
_offer(min_value=lambda dtype: cast(values.limits(dtype)[0], dtype))
_offer(max_value=lambda dtype: cast(values.limits(dtype)[1], dtype))
_offer(isnan=lambda x: Value(np.isnan(x.array), "bool"), isinf=lambda x: Value(np.isinf(x.array), "bool"))
_offer(isfinite=lambda x: Value(np.isfinite(x.array), "bool"))
_offer(And=lambda a, b: statements.both(a, lambda: b), Or=lambda a, b: statements.either(a, lambda: b))
_offer(Not=statements.negated, floordiv=operator.floordiv, floormod=operator.mod)
_offer(ceildiv=lambda a, b: a // b + values.select(a % b != 0, 1, 0))
_offer(truncmod=binary(np.fmod), truncdiv=binary(lambda a, b: (a - np.fmod(a, b)) // b))
_offer(bitwise_and=operator.and_, bitwise_or=operator.or_, bitwise_xor=operator.xor, bitwise_not=operator.invert)
_offer(shift_left=operator.lshift, shift_right=operator.rshift, ieee_add=operator.add, ieee_mul=operator.mul)
_offer(popcount=lambda x: cast(Value(np.bitwise_count(x.array.astype(f"uint{values.bits(x.dtype)}")), ""), x.dtype))

# Warps


def _of_threads(item):
    return np.broadcast_to(value(item).array, _thread().array.shape)


def _shuffle(source_lane):
    def apply(item, operand, width=32):
        thread = _thread().array
        lane = source_lane(thread % width, _of_threads(operand), width)
        source = np.where((lane >= 0) & (lane < width), thread - thread % width + lane, thread)
        return Value(_of_threads(item)[source], value(item).dtype)

    return apply


def _over_warps(combiner, item):
    return values.rounded(np.repeat(combiner.reduce(_of_threads(item).reshape(-1, 32), 1), 32), item.dtype)


_offer(shfl_sync=_shuffle(lambda lane, other, width: other % width), shfl_xor=_shuffle(lambda a, b, _: a ^ b))
_offer(shfl_up=_shuffle(lambda a, b, _: a - b), shfl_down=_shuffle(lambda a, b, _: a + b))
_offer(**{f"warp_reduce_{kind}": functools.partial(_over_warps, combiner) for kind, combiner in _COMBINERS.items()})
_offer(any_sync=functools.partial(_over_warps, np.logical_or), all_sync=functools.partial(_over_warps, np.logical_and))
_offer(ballot_sync=lambda test: _over_warps(np.add, cast(test, "uint32") << cast(T.get_lane_idx(), "uint32")))

# Random numbers


def _philox(counter, key):
    """Philox 4x32-10, on words that are held in uint64 arrays."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> 32) ^ b ^ low, second & 0xFFFFFFFF, (first >> 32) ^ d ^ high, first & 0xFFFFFFFF
        low, high = (low + 0x9E3779B9) & 0xFFFFFFFF, (high + 0xBB67AE85) & 0xFFFFFFFF
    return a, b, c, d


@_offered
def rng_init(seed, seq=None, off=0):
    now.generator = [_of_threads(part).astype(np.uint64) for part in (seed, _thread() if seq is None else seq, off)]


@_offered
def rng_rand():
    if now.in_parallel:  # which thread's generator serves an iteration is unspecified
        return Value(np.random.default_rng(0).integers(1 << 32, size=now.shape), "uint32")
    seed, seq, drawn = now.generator
    halves = [half for word in (drawn >> 2, seq, seed) for half in (word & 0xFFFFFFFF, word >> 32)]
    now.generator[2] = drawn + now.mask
    return Value(np.choose((drawn & 3).astype(int), _philox(halves[:4], halves[4:])).astype(np.int64), "uint32")


_offer(rng_rand_float=lambda: cast((cast(rng_rand(), "float64") + 0.5) / 2.0**32, "float32"))
