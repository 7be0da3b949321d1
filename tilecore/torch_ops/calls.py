"""Calling a kernel through its operator. Dynamo traces `call`, so what it needs of the kernel comes as constants."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from tilecore import gate
from tilecore.compiled import CompiledKernel
from tilecore.errors import ArgumentError, TileError
from tilecore.ir import Buffer
from tilecore.torch_ops import operators
from tilecore.torch_ops.operators import OPERATORS

F = TypeVar("F", bound=Callable[..., Any])
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool, torch.fx.Proxy


def while_tracing(function: F) -> F:
    """Have dynamo run a function as it traces, and keep the result as a constant."""
    marked: F = torch.compiler.assume_constant_result(function)
    return marked


@torch.compiler.disable  # type: ignore[untyped-decorator]
def untraced(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call a function that dynamo must not enter. It does try, where it has given up on the caller's own frame."""
    return function(*args, **keywords)


def operator_of(kernel: CompiledKernel) -> Any:
    """The kernel's `torch.ops` overload, as for `torch.library.opcheck`. It takes the kernel's inputs."""
    if not isinstance(kernel, CompiledKernel):
        raise TileError(f"expected a compiled kernel, such as `function.compile(...)` gives, not {kernel!r}")
    return operators.register(kernel).overload


@while_tracing
def _kinds(name: str) -> tuple[str, ...]:
    return OPERATORS[name].kinds


@while_tracing
def _holding(name: str, held: tuple[int, ...]) -> tuple[str, bool]:
    """The name of the operator that takes these scalars as tensors, and whether it has a backward."""
    operator = OPERATORS[name].variant(held) if held else OPERATORS[name]
    return operator.name, operator.gradient.to_record(operator.signature) is not None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_with_backward(name: str, *operands: Any) -> Any:
    """It stays a call in dynamo's graph, which keeps that graph out of AOTAutograd's cache on disk.

    That cache knows an operator by its name. A hit would skip the backward function, which may have been edited, and
    which has yet to define the operators of the kernels that it calls.
    """
    operator = OPERATORS[name]
    # Function transforms take a node of autograd only from outside an operator.
    if torch._C._are_functorch_transforms_active() and (backward := operator.gradient.to_record(operator.signature)):
        return operator.record(backward, operator.overload, operands)
    return operator.overload(*operands)


def call(name: str, args: Sequence[Any]) -> list[Any]:
    """Call the named operator with a kernel's arguments, and return the outputs."""
    kinds, operands, held = _kinds(name), [], []
    if len(args) != len(kinds):
        raise ArgumentError(f"{name} takes {len(kinds)} arguments, got {len(args)}")
    for position, arg in enumerate(args):
        if kinds[position] != "Tensor":
            if isinstance(arg, np.ndarray):  # dynamo's form of a NumPy number
                arg = torch.as_tensor(arg)
            elif (
                kinds[position] == "float"
                and isinstance(arg, (int, float, *_SYMBOLS[:2]))
                and not has_static_value(arg)
            ):
                # Torch traces again for each value of an operator's float, but not of a factor in its own arithmetic.
                arg = torch.ones((), dtype=torch.float64, device="cpu") * arg
            elif kinds[position] == "bool" and not isinstance(arg, torch.Tensor):
                arg = bool(arg)
            if isinstance(arg, torch.Tensor):
                held.append(position)
        operands.append(arg)
    name, has_backward = _holding(name, tuple(held))
    if has_backward:
        return operators.listed(_call_with_backward(name, *operands))
    return operators.listed(getattr(torch.ops.tilecore, name).default(*operands))


def _call_as_kernel(name: str, args: Sequence[Any]) -> Any:
    outputs = call(name, args)
    return outputs if len(outputs) > 1 else outputs[0] if outputs else None


def traceable(kernel: CompiledKernel) -> Callable[..., Any]:
    """A function that dynamo can trace, which does what a call of the kernel does."""
    return _caller(operators.register(kernel).name)


@functools.cache
def _caller(name: str) -> Callable[..., Any]:
    return lambda *args: _call_as_kernel(name, args)


def operands(name: str, args: Sequence[Any]) -> list[Any]:
    """A call's arguments, with NumPy's numbers as Python's. Raises `ArgumentError` if the operator cannot take one."""
    operator, found = OPERATORS[name], []
    signature = operator.signature
    for param, kind, arg in zip(operator.inputs, operator.kinds, args, strict=True):
        value = arg
        if kind == "Tensor":
            is_optional = not isinstance(param, Buffer) or param not in signature.used
            expected, fits = "a torch tensor", isinstance(arg, torch.Tensor) or (arg is None and is_optional)
        elif isinstance(arg, torch.Tensor):
            expected, fits = f"a number ({param.dtype}) or a tensor of rank 0", arg.dim() == 0
        else:
            value = arg.item() if isinstance(arg, np.generic | np.ndarray) and not arg.ndim else arg
            is_whole = isinstance(value, int) and (0 <= value < 2 if kind == "bool" else -(2**63) <= value < 2**63)
            expected, fits = (
                f"a number ({param.dtype})",
                isinstance(value, numbers.Real) if kind == "float" else is_whole,
            )
        if not fits and not isinstance(arg, torch.fx.Proxy if kind == "Tensor" else _SYMBOLS):
            message = f"{signature.name}: argument {param.name}: torch must record this call, so expected {expected}"
            got = f"one of shape {tuple(arg.shape)}" if isinstance(arg, torch.Tensor) else type(arg).__name__
            raise ArgumentError(f"{message}, got {got}", getattr(param, "loc", None))
        found.append(value)
    return found


def call_kernel(kernel: CompiledKernel, own: gate.Gate, args: Sequence[Any]) -> Any:
    """Make a call that the kernel's gate did not admit."""
    name = operators.register(kernel).name
    try:
        given = operands(name, args)
    except ArgumentError:
        if gate.is_intercepting(torch) or gate.has_stand_ins(args) or not own.settles_gradients(*args):
            raise
        # Only the profiler is watching, and it must not change what a call may pass.
        with torch.profiler.record_function(f"tilecore::{name}"):
            result = kernel.entry()(*args)
        own.launched(*args)
        return result
    return _call_as_kernel(name, given)
