"""On-chip buffers, variables, reducers and views."""

from __future__ import annotations

import math
from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build
from tilecore.ir.linear import Linear
from tilecore.language import copies, pairs, values
from tilecore.language.arrays import Array, Element, Variable
from tilecore.language.builder import MAX_TILE_BYTES, current, emit
from tilecore.language.dtypes import element_type

_SCOPES = {
    **dict.fromkeys(("shared", "shared.dyn"), ir.Scope.SHARED),
    **dict.fromkeys(("local", "local.var", "warp"), ir.Scope.LOCAL),
    "local.fragment": ir.Scope.FRAGMENT,
}
_COMBINERS = {"sum": "add", "max": "max", "min": "min", "bitand": "bit_and", "bitor": "bit_or", "bitxor": "bit_xor"}


def combiner(name: str) -> str:
    if name not in _COMBINERS:
        raise TileError(f"a reduction is one of {', '.join(_COMBINERS)}, not {name!r}")
    return _COMBINERS[name]


def allocate(shape: Any, dtype: Any, scope: str, init: Any = None) -> Array:
    """An on-chip buffer, which takes the name that it is first assigned to."""
    builder = current()
    if isinstance(dtype, pairs.PairType):
        return pairs.PairArray(allocate((*values.extents(shape), 2), dtype.lane, scope).buffer)
    if scope not in _SCOPES:
        raise TileError(f"the scope {scope!r} is not one of {', '.join(_SCOPES)}")
    dims = [values.integer(extent, "an on-chip buffer's extent") for extent in values.extents(shape)]
    if any(extent < 1 for extent in dims):
        raise TileError(f"an on-chip buffer's extents must be positive, not {tuple(dims)}")
    buffer = ir.Buffer(_SCOPES[scope].value, build.shape_of(dims), element_type(dtype), _SCOPES[scope], loc=builder.loc)
    if buffer.nbytes > MAX_TILE_BYTES:
        raise TileError(f"an on-chip buffer holds at most {MAX_TILE_BYTES} bytes, and this one needs {buffer.nbytes}")
    if buffer.scope is not ir.Scope.LOCAL and builder.in_parallel:
        raise TileError("a block's tile cannot be allocated inside T.Parallel; move it above the loop")
    emit(ir.Alloc(buffer, None if init is None else values.expr(init, dtype)))
    builder.await_name(buffer)
    return Array(buffer)


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Array:
    """An uninitialised array in the block's shared memory."""
    return allocate(shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Array:
    """An uninitialised tile of the block, held in its threads' registers."""
    return allocate(shape, dtype, scope)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Array:
    """An uninitialised array that each thread has to itself."""
    return allocate(shape, dtype, scope)


def alloc_var(dtype: Any, *args: Any, init: Any = None, scope: str | None = None) -> Variable:
    """A scalar that each thread has to itself. It starts from `init`, or zero, each time that control gets here.

    `init` and `scope` may be given by position, in either order.
    """
    scopes = [given for given in (*args, scope) if isinstance(given, str)]
    inits = [given for given in (*args, init) if given is not None and not isinstance(given, str)]
    if len(scopes) > 1 or len(inits) > 1:
        raise TileError("T.alloc_var takes one initial value and one scope")
    if scopes and _SCOPES.get(scopes[0]) is not ir.Scope.LOCAL:
        raise TileError(f"a variable's scope is 'local.var', not {scopes[0]!r}; use T.alloc_shared for a shared one")
    return Variable(allocate((), dtype, "local.var", inits[0] if inits else 0), ())


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Array:
    """A fragment that the iterations of parallel loops may all accumulate into, until `T.finalize_reducer`."""
    array, launch = alloc_fragment(shape, dtype), current().launch
    launch.reducers[array.buffer] = launch.combiners[array.buffer] = combiner(op)
    return array


def _combiner_of(reducer: Any) -> str:
    if not isinstance(reducer, Array) or reducer.buffer not in current().launch.combiners:
        raise TileError(f"expected a buffer made by T.alloc_reducer, but got {values.describe(reducer)}")
    return current().launch.combiners[reducer.buffer]


def reducer_init(reducer: Array, init: Any = None) -> None:
    """Start a reducer from `init`, or from its operation's identity."""
    identity = build.identity(_combiner_of(reducer), reducer.buffer.dtype)
    copies.fill(reducer, identity if init is None else init)


def reducer_update(element: Element, value: Any) -> None:
    """Combine a value into an element of a reducer."""
    op = _combiner_of(getattr(element, "array", element))
    emit(ir.Atomic(op, element.array.buffer, element.indices, values.expr(value, element.dtype)))


def finalize_reducer(reducer: Array, dst: Any = None, batch: int = 1) -> None:
    """End the accumulation. The result is copied to `dst`, or may be read from the reducer itself."""
    _combiner_of(reducer)
    current().launch.reducers.pop(reducer.buffer, None)
    if dst is not None:
        copies.copy(reducer, dst)


def view(src: Array, shape: Any = None, dtype: Any = None) -> Array:
    """The same storage, with another shape or element type. The number of bits stays the same."""
    if not isinstance(src, Array):
        raise TileError(f"only a whole buffer can be viewed, not {values.describe(src)}")
    old = src.buffer
    element = old.dtype if dtype is None else element_type(dtype)
    if shape is None and old.shape:
        shape = (*old.shape[:-1], build.floordiv(build.mul(old.shape[-1], old.dtype.bits), element.bits))
        shape = old.shape if element.bits == old.dtype.bits else shape
    extents = list(values.extents(() if shape is None else shape))
    if (free := build.const(-1)) in extents:
        known = build.product(extent for extent in extents if extent is not free)
        bits = build.mul(build.product(old.shape), old.dtype.bits)
        extents[extents.index(free)] = build.floordiv(bits, build.mul(known, element.bits))
    if old.strides and (tuple(extents) != old.shape or element.bits != old.dtype.bits):
        raise TileError(f"`{old.name}` has strides, so a view of it must keep its shape and its elements' size")
    (old_bits, old_sizes), (new_bits, new_sizes) = _factors(old.shape, old.dtype), _factors(extents, element)
    if (old_bits != new_bits and old_sizes == new_sizes) or any((ir.static(extent) or 0) < 0 for extent in extents):
        new_shape = tuple(map(values.plain, extents))
        raise TileError(f"`{old.name}` is {old.dtype} {src.shape}, which is not the size of {element} {new_shape}")
    if new_sizes and old.scope is not ir.Scope.GLOBAL:
        raise TileError("the shape of an on-chip view must be known when the kernel is compiled")
    buffer = ir.Buffer(old.name, tuple(extents), element, old.scope, old.strides, old.root, loc=current().loc)
    current().await_name(buffer)
    return Array(buffer, is_local=src.is_local)


def _factors(shape: Any, dtype: ir.DType) -> tuple[int, set[ir.Expr]]:
    """The bits in a shape, as a constant times a set of run-time factors."""
    constants, rest, pending = [dtype.bits], set(), list(shape)
    while pending:
        factor = Linear.of(pending.pop()).expr()
        if isinstance(factor, ir.Op) and factor.name == "mul":
            pending += factor.args
        elif isinstance(factor, ir.Const):
            constants.append(int(factor.value))
        else:
            rest.add(factor)
    return math.prod(constants), rest


def reshape(src: Array, shape: Any) -> Array:
    """The same elements, in row-major order, with another shape."""
    return view(src, shape)
