"""What a kernel takes and returns: tensor annotations, sizes and outputs."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Optional

import attrs

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build
from tilecore.ir.dtypes import HANDLE, INT64
from tilecore.language import values, views
from tilecore.language.arrays import Array
from tilecore.language.builder import current
from tilecore.language.promotion import element_type
from tilecore.language.values import Value
from tilecore.memo import unique


def _shape(given: Any, what: str) -> tuple[ir.Expr, ...]:
    items = given if isinstance(given, tuple | list) else [given]
    shape = values.extents([dynamic(item) if isinstance(item, str) else item for item in items], what)
    if any((ir.static(extent) or 0) < 0 for extent in shape):
        raise TileError(f"{what} cannot be negative, as in {tuple(items)}")
    return shape


class _Subscriptable(type):
    def __getitem__(cls, key: Any) -> Any:
        is_bare_shape = not isinstance(key, tuple) or all(values.is_scalar(item) for item in key)
        return cls(key) if is_bare_shape else cls(*key)


class _Viewing(_Subscriptable):
    def __call__(cls, *args: Any, data: Any = None, **named: Any) -> Any:
        if len(args) > 2 and isinstance(args[-1], Value) and isinstance(args[-1].expr, ir.Address):
            *args, data = args  # type: ignore[assignment]
        annotation = super().__call__(*args, **named)
        return annotation if data is None else annotation.at(data)


class Tensor(metaclass=_Viewing):
    """Annotates a contiguous row-major tensor: `T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`.

    Within a kernel, `T.Tensor(shape, dtype, other.data)` is a view of another buffer.
    """

    def __init__(self, shape: Any, dtype: Any = "float32", *, strides: Any = None, scope: str | None = None) -> None:
        self._shape = _shape(shape, "a tensor's extent")
        self._strides = None if strides is None else _shape(strides, "a tensor's stride")
        if self._strides is not None and len(self._strides) != len(self._shape):
            raise TileError(f"a tensor of {len(self._shape)} axes needs as many strides, not {len(self._strides)}")
        element = element_type(dtype)
        self._dtype = INT64 if element == HANDLE else element  # no array library has a type for addresses

    def __or__(self, other: None) -> Any:
        """`T.Tensor(...) | None` annotates an eager function's optional tensor."""
        return Optional[self] if other is None else NotImplemented  # noqa: UP045

    def buffer(self, name: str) -> ir.Buffer:
        return ir.Buffer(name, self._shape, self._dtype, ir.Scope.GLOBAL, self._strides, loc=current().loc)

    def at(self, data: Any) -> Array:
        match values.expr(data):
            case ir.Address(buffer, indices) if not self._strides and set(indices) <= {build.ZERO}:
                return views.view(Array(buffer, buffer.scope is not ir.Scope.GLOBAL), self._shape, self._dtype)
        return make_tensor(data, self._shape, self._dtype, self._strides)


class StridedTensor(Tensor):
    """Annotates a tensor with strides, counted in elements and possibly dynamic."""

    def __init__(self, shape: Any, strides: Any, dtype: Any = "float32") -> None:
        super().__init__(shape, dtype, strides=strides)


class Ref(metaclass=_Subscriptable):
    """Annotates a macro's parameter that stands for the caller's variable or element, and can be assigned to."""

    def __init__(self, dtype: Any = None) -> None:
        pass


@unique
def size_variable(name: str, dtype: ir.DType) -> ir.Var:
    return ir.Var(name, dtype)


def _each_name(names: str, make: Callable[[str], Any]) -> Any:
    made = tuple(make(name) for name in re.split(r"[,\s]+", names) if name)
    if not made:
        raise TileError("a size needs a name")
    return made[0] if len(made) == 1 else made


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that each call reads from its arguments. Several names give a tuple, and equal names are one size."""
    if element_type(dtype) not in ("int32", "int64"):
        raise TileError(f"a dynamic size is int32 or int64, not {dtype}")
    return _each_name(name, lambda one: Value(size_variable(one, element_type(dtype))))


def const(name: str, dtype: Any = "int32") -> Any:
    """Sizes that an eager function reads from its arguments and is compiled for."""
    builder = current()

    def make(one: str) -> Any:
        if builder.constants is None:
            var = builder.sought.setdefault(one, ir.Var(one, element_type(dtype)))
            builder.declare(var, block=builder.root)
            return Value(var)
        if one not in builder.constants:
            raise TileError("T.const belongs in an eager @tilecore.jit function, above the annotations that use it")
        return builder.constants[one]

    return _each_name(name, make)


def _host_tensor(name: str, shape: Any, dtype: Any) -> ir.Buffer:
    builder = current()
    buffer = Tensor(shape, dtype).buffer(name)
    builder.require_host("the shape of a new tensor", *buffer.shape)
    builder.await_name(buffer)
    return buffer


def empty(*shape: Any, dtype: Any = None) -> Array:
    """An output, which each call allocates. The function must return it."""
    if dtype is None and len(shape) > 1 and not values.is_scalar(shape[-1]):
        shape, dtype = shape[:-1], shape[-1]
    buffer = _host_tensor("output", shape[0] if len(shape) == 1 else shape, dtype or "float32")
    current().outputs.append(buffer)
    return Array(buffer, is_local=False)


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Array:
    """A tensor that lives for one call, by which its launches pass data on."""
    buffer = _host_tensor("scratch", shape, dtype)
    current().scratch.append(buffer)
    return Array(buffer, is_local=False)


def make_tensor(address: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> Array:
    """The tensor that lies at an address. A `T.ptr` parameter, outside T.Kernel, becomes a tensor parameter."""
    builder, where = current(), values.expr(address)
    buffer = Tensor(shape, dtype, strides=strides).buffer("tensor")
    if builder.open_launch is None and isinstance(where, ir.Var) and builder.params.get(where.name) is where:
        return declare_tensor(attrs.evolve(buffer, name=where.name))
    if isinstance(where, ir.Address) and where.buffer.scope is not ir.Scope.GLOBAL:
        raise TileError(f"`{where.buffer.name}` is on the chip, so a tensor cannot lie in it; use T.view or a slice")
    if where.dtype.bits != 64 or where.dtype.is_float:
        raise TileError(f"T.make_tensor needs an address of type T.ptr, but got a {where.dtype}")
    held = {
        extent: builder.let(extent, "extent") for extent in buffer.shape + (buffer.strides or ()) if not extent.pure
    }
    steps = buffer.strides and tuple(held.get(stride, stride) for stride in buffer.strides)
    buffer = attrs.evolve(buffer, shape=tuple(held.get(extent, extent) for extent in buffer.shape), strides=steps)
    builder.await_name(buffer)
    builder.emit(ir.MakeTensor(buffer, build.bitcast(where, HANDLE)))
    builder.launch.made.add(buffer)
    return Array(buffer)


def declare_tensor(buffer: ir.Buffer) -> Array:
    """Make a buffer the parameter of its name."""
    builder = current()
    builder.params[buffer.name] = buffer
    for size in {var for extent in buffer.shape + (buffer.strides or ()) for var in extent.free}:
        builder.declare(size, block=builder.root)
        if size is size_variable(size.name, size.dtype):
            builder.bounds.ranges[size] = (0, size.dtype.limits[1])
    return Array(buffer, is_local=False)


def declare(name: str, annotation: Any) -> Array | Value:
    """Add a parameter to the kernel, and return what its name stands for."""
    builder = current()
    if isinstance(annotation, Tensor):
        return declare_tensor(annotation.buffer(name))
    if isinstance(annotation, Value) and isinstance(annotation.expr, ir.Var):
        var = annotation.expr
    elif isinstance(annotation, str) or annotation in (int, float, bool):
        var = ir.Var(name, element_type(annotation))
    else:
        raise TileError(f"annotate the parameter `{name}` with T.Tensor(shape, dtype), or with a type such as T.int32")
    builder.params[name] = var
    builder.bounds.ranges.pop(var, None)  # a caller may pass a size as a negative number
    builder.declare(var, block=builder.root)
    return Value(var)
