"""Calls of `jit` and tuned functions whose arguments are stand-ins: under dynamo, or fake tensors and symbolic sizes.

Dynamo traces `call_function`, which reduces the arguments to constants. Functions that run while it traces turn those
back into arguments, compile, and give the name of an operator. Only that operator's call goes into the graph.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value
from torch.utils._python_dispatch import _disable_current_modes

from tilecore.errors import TileError
from tilecore.torch_ops import calls, operators
from tilecore.torch_ops.calls import while_tracing

_ANY_SIZE = 1024  # stands for a symbolic extent, which only a tuned function's `configs` may look at
Packed = tuple[Any, ...]  # a tag, and what it takes to make a value again


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Within this block, torch's operations really run, and no dispatch mode records them."""
    with _disable_current_modes():
        yield


def _pack(value: Any, function: Any) -> Packed:
    """A compile-time value as constants. Dynamo guards on each, and traces again if one changes."""
    kind = type(value)
    if kind in (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat):
        return "value", guard_scalar(value)
    if value is None or kind is str or isinstance(value, (torch.dtype, torch.device, torch.Tensor, enum.Enum, type)):
        return "value", value
    if kind in (tuple, list, torch.Size):
        return "sequence", kind, [_pack(item, function) for item in value]
    if kind is dict:
        return "dict", [(_pack(key, function), _pack(item, function)) for key, item in value.items()]
    # An object that the traced code makes has no address, so the two kinds that are plain data go by their fields.
    if isinstance(value, tuple) and _is_named_tuple(kind):
        return "record", kind, [_pack(item, function) for item in value]
    if _is_frozen_dataclass(kind):
        return "dataclass", kind, [(name, _pack(getattr(value, name), function)) for name in _field_names(kind)]
    # Dynamo makes objects and assigns attributes only after the graph has run, so a kernel would read stale ones.
    is_blank, plain = _inspect(id(value), id(function))
    if plain is None or (is_blank and len(value.__dict__) > 0):
        torch._dynamo.graph_break(msg="a kernel's compile-time argument must be made outside the compiled function")
    for name, real in plain or ():
        if getattr(value, name) != real:
            torch._dynamo.graph_break(msg=f"a kernel reads `{name}`, which the compiled function assigns")
    return "object", id(value)


def _object_at(address: int) -> Any:
    """Before torch 2.13, only an object's `id` passes as a constant."""
    return ctypes.cast(address, ctypes.py_object).value


@while_tracing
def _inspect(address: int, function: int) -> tuple[bool, tuple[tuple[str, Any], ...] | None]:
    """Whether the real object's `__dict__` is empty, and its numbers and strings that a function's code names.

    The second is None if the address is that of dynamo's own record of an object.
    """
    value, code = _object_at(address), getattr(inspect.unwrap(_object_at(function)), "__code__", None)
    if type(value).__module__.startswith("torch._dynamo.variables"):
        return False, None
    found, names = getattr(value, "__dict__", {}), code.co_names if code else ()
    plain = [(name, found[name]) for name in names if type(found.get(name)) in (bool, int, float, str)]
    is_blank = hasattr(value, "__dict__") and not found and not callable(value)
    return is_blank, tuple((name, real) for name, real in plain if real == real)  # but for NaN


@while_tracing
def _is_named_tuple(kind: Any) -> bool:
    return hasattr(kind, "_make")


@while_tracing
def _is_frozen_dataclass(kind: Any) -> bool:
    return bool(getattr(getattr(kind, "__dataclass_params__", None), "frozen", False))


@while_tracing
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def _pack_argument(function: Any, name: str, value: Any) -> Packed:
    """Of a run-time argument, only what may choose the kernel."""
    if name not in function.run_time:
        return _pack(value, function)
    if isinstance(value, torch.Tensor):
        is_fixed = name in function.unshaped
        shape = [guard_scalar(extent) if is_fixed or has_static_value(extent) else _ANY_SIZE for extent in value.shape]
        return "tensor", shape, value.dtype, value.device
    return "value", None if value is None else 1


def _unpack(packed: Packed) -> Any:
    match packed:
        case "sequence", kind, items:
            return kind(map(_unpack, items))
        case "dict", items:
            return {_unpack(key): _unpack(item) for key, item in items}
        case "record", kind, items:
            return kind._make(map(_unpack, items))
        case "dataclass", kind, fields:
            made = object.__new__(kind)
            for name, item in fields:
                object.__setattr__(made, name, _unpack(item))
            return made
        case "tensor", shape, dtype, device:
            with FakeTensorMode():
                return torch.empty(shape, dtype=dtype, device=device)
        case "object", address:
            return _object_at(address)
    return packed[1]


def _unpack_call(packed: Packed) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    function, args, named = packed
    return _unpack(function), tuple(map(_unpack, args)), {name: _unpack(value) for name, value in named}


class _Watch(functools.partial[Any]):
    """Makes dynamo trace again when the Python state that a kernel was traced from has changed.

    Dynamo cannot see what a kernel reads, such as `self.training` or a global. But it guards on the `args` of a
    partial, and these are worked out anew at each call.
    """

    state: Callable[[], int]

    @property
    def args(self) -> tuple[str]:
        return (str(self.state()),)


def _watch(function: Any, args: tuple[Any, ...], named: dict[str, Any], kernel: Any = None) -> str:
    """Keep a `_Watch` for a call, and any kernel, in `function.watched`. Returns the name of the attribute."""
    watch = _Watch(print)
    watch.state = function.state(args, named)
    name = f"call{watch.state()}"
    vars(function.watched).setdefault(name, watch)
    vars(function.watched)[f"{name}_kernel"] = kernel
    return name


def _guard(function: Any, watch: str) -> None:
    if torch.compiler.is_dynamo_compiling() and not getattr(function.watched, watch).args[0]:
        raise AssertionError  # never: it is the test that makes dynamo guard


@while_tracing
@unobserved()
def _lazy_kernel(packed: Packed) -> str:
    function, args, named = _unpack_call(packed)
    return _watch(function, args, named, function.compile(*args, **named))


@while_tracing
@unobserved()
def _places(packed: Packed) -> tuple[Any, ...]:
    """Each `T.const` size that the call does not name, and where it is read."""
    function, args, named = _unpack_call(packed)
    return tuple((size, *attrs.astuple(place)) for size, place in function.sizes_to_read(args, named).items())


@while_tracing
@unobserved()
def _eager_operator(packed: Packed, sizes: dict[str, int]) -> tuple[Any, ...]:
    """The name of a watch, that of the operator, and each argument that it takes, with its default."""
    function, args, named = _unpack_call(packed)
    if hasattr(function, "defer") and (deferred := function.defer(args, named, sizes)):
        operator, passed = _deferred_operator(deferred), deferred.passed
    else:
        kernel, passed = function.prepare(args, named | sizes)
        operator = operators.register(kernel)
    parameters = function.signature.parameters
    given = {*list(parameters)[: len(args)], *named}
    for name in (name for name in passed if name not in given and parameters[name].default is parameters[name].empty):
        raise TileError(f"`{function.__qualname__}` needs the argument `{name}`")
    defaults = [None if name in given else parameters[name].default for name in passed]
    return _watch(function, args, named), operator.name, tuple(zip(passed, defaults, strict=True))


_DEFERRED: dict[Any, operators.Operator] = {}


def _deferred_operator(deferred: Any) -> operators.Operator:
    """The operator of a tuned function, which chooses the kernel when it runs, and has real arguments to search on."""
    with operators.LOCK.held():
        if deferred not in _DEFERRED:
            name = operators.unused_name(operators.identifier(deferred.signature.name, deferred.digest[:24], "tuned"))
            operator = operators.Operator(name, deferred.signature, deferred.target, deferred.kernel, deferred.gradient)
            _DEFERRED[deferred] = operator.define()
        return _DEFERRED[deferred]


def call_function(function: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Do what a call of a `jit` or tuned function does."""
    names = [function.names[k] if k < len(function.names) else "" for k in range(len(args))]
    packed = (
        ("object", id(function)),
        [_pack_argument(function, names[k], args[k]) for k in range(len(args))],
        [(name, _pack_argument(function, name, value)) for name, value in named.items()],
    )
    if not function.is_eager:
        watch = _lazy_kernel(packed)
        _guard(function, watch)
        return getattr(function.watched, f"{watch}_kernel")
    given, sizes = {**{names[k]: args[k] for k in range(len(args))}, **named}, {}
    for size, param, axis, is_stride, packing in _places(packed):
        sizes[size] = guard_scalar(given[param].stride(axis) if is_stride else given[param].shape[axis]) * packing
    watch, name, passed = _eager_operator(packed, sizes)
    _guard(function, watch)
    inputs = [given.get(param, default) for param, default in passed]
    outputs = calls.call(name, inputs if torch.compiler.is_dynamo_compiling() else calls.operands(name, inputs))
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None
