"""The same operations in Triton. `tl.sort` and `tl.topk` give no indices, so each is packed into a 64-bit key."""

import triton
import triton.language as tl

from rowwise.rows import K, tiling

#: As `rows.SHARES`.
SHARES = {
    "sort": [(8, 128), (16, 128)],
    "topk": [(8, 128), (16, 128), (32, 64)],
    "argmax": [(8, 256), (16, 128), (32, 128)],
    "cumsum": [(4, 128), (8, 128), (16, 128), (32, 128)],
}


@triton.jit
def _places(HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    return (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT))[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _flipped(bits):
    """A float's bits as an integer of the same order, or the reverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _keys(x, low):
    return (_flipped(x.to(tl.int32, bitcast=True)).to(tl.int64) << 32) | low[None, :].to(tl.int64)


@triton.jit
def _values(keys):
    return _flipped((keys >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _sort(X, Y, Order, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    places = _places(HEIGHT, WIDTH)
    keys = tl.sort(_keys(tl.load(X + places), tl.arange(0, WIDTH)), 1)
    tl.store(Y + places, _values(keys))
    tl.store(Order + places, keys.to(tl.int32))


@triton.jit
def _topk(X, Y, Order, COUNT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    keys = tl.topk(_keys(tl.load(X + _places(HEIGHT, WIDTH)), WIDTH - 1 - tl.arange(0, WIDTH)), COUNT, 1)
    tl.store(Y + _places(HEIGHT, COUNT), _values(keys))
    tl.store(Order + _places(HEIGHT, COUNT), WIDTH - 1 - keys.to(tl.int32))


@triton.jit
def _argmax(X, Where, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    where = tl.argmax(tl.load(X + _places(HEIGHT, WIDTH)), 1)
    tl.store(Where + tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), where)


@triton.jit
def _cumsum(X, Y, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    places = _places(HEIGHT, WIDTH)
    tl.store(Y + places, tl.cumsum(tl.load(X + places), 1))


def _launchers(name, kernel, x, *others):
    rows, width = x.shape

    def launcher(height, threads):
        return lambda: kernel[(rows // height,)](x, *others, height, width, num_warps=threads // 32)

    return [launcher(*each) for each in dict.fromkeys(tiling(width, *share) for share in SHARES[name])]


def sort(*tensors):
    return _launchers("sort", _sort, *tensors)


def topk(*tensors):
    return _launchers("topk", _topk, *tensors, K)


def argmax(*tensors):
    return _launchers("argmax", _argmax, *tensors)


def cumsum(*tensors):
    return _launchers("cumsum", _cumsum, *tensors)


scan = cumsum
