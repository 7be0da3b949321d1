"""What autograd is told of a kernel: its backward kernel or, if it has none, that its results are constants."""

from __future__ import annotations

import contextvars
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from tilecore.backend import Signature
from tilecore.errors import GradientWarning, TileError
from tilecore.ir import Buffer, Var

Names = str | Sequence[str] | None

#: Whether a backward function is running.
IN_BACKWARD = contextvars.ContextVar("in_backward", default=False)


def _is_float_tensor(param: Buffer | Var) -> bool:
    return isinstance(param, Buffer) and param.dtype.is_float


def differentiable_results(signature: Signature) -> tuple[int, ...]:
    """The floating-point outputs, and then the floating-point inputs that are written.

    Each is a position in `(*inputs, *outputs)`.
    """
    inputs, outputs = signature.inputs, [signature.params[index] for index in signature.outputs]
    returned = [len(inputs) + k for k, param in enumerate(outputs) if _is_float_tensor(param)]
    return *returned, *(k for k, param in enumerate(inputs) if param in signature.written and _is_float_tensor(param))


def differentiable_inputs(signature: Signature) -> tuple[int, ...]:
    """The positions of the inputs on which a floating-point result may depend."""
    used = [(k, p) for k, p in enumerate(signature.inputs) if isinstance(p, Var) or p in signature.used]
    found = tuple(k for k, param in used if param.dtype.is_float or param.dtype == "handle")
    return found if differentiable_results(signature) else ()


@attrs.frozen
class Constant:
    """A saved value that the kernel does not take: a compile-time argument, or the None for an absent tensor."""

    value: Any


@attrs.frozen(eq=False)
class Backward:
    """`function(*saved values, *gradients of the differentiable results)` returns the gradients of `wrt`."""

    function: Callable[..., Any]
    saved: tuple[int | Constant, ...]  # positions in `(*inputs, *outputs)`
    wrt: tuple[int | None, ...]  # positions of inputs, and None for an absent tensor


@attrs.frozen(eq=False)
class Substitute(Backward):
    """`function(*arguments)` makes the call in the kernel's place, and records it for autograd by itself."""

    saved: tuple[int | Constant, ...] = ()
    wrt: tuple[int | None, ...] = ()


def _names(given: Names) -> tuple[str, ...] | None:
    return None if given is None else (given,) if isinstance(given, str) else tuple(given)


def _callable(function: Any) -> Callable[..., Any]:
    if not callable(function):
        hint = "; compile it first" if hasattr(function, "launches") else ""
        raise TileError(f"a backward must be a kernel or a function, not a {type(function).__name__}{hint}")
    return function  # type: ignore[no-any-return]


@attrs.frozen
class Request:
    """The arguments of `register_backward`."""

    function: Callable[..., Any] = attrs.field(converter=_callable)
    saved: tuple[str, ...] | None = attrs.field(converter=_names)
    wrt: tuple[str, ...] | None = attrs.field(converter=_names)

    def resolve(self, signature: Signature, run_time: Sequence[str] = (), rest: Mapping[str, Any] = {}) -> Backward:
        """Look the names up in a kernel.

        For an eager function's kernel, `run_time` names the function's run-time parameters, and `rest` has the
        arguments that the kernel does not take.
        """
        inputs, outputs = signature.inputs, [signature.params[index] for index in signature.outputs]
        names = [name for name in run_time if name not in rest] or [param.name for param in inputs]
        positions = {param.name: len(inputs) + k for k, param in enumerate(outputs)}
        positions |= {name: k for k, name in enumerate(names)}
        written = {name for name, param in zip(names, inputs, strict=True) if param in signature.written}
        read = [name for name in run_time or names if name not in written]
        saved = read if self.saved is None else self.saved
        wrt = [n for n in read if n in rest or _is_float_tensor(inputs[positions[n]])] if self.wrt is None else self.wrt
        floats = [name for name, param in zip(names, inputs, strict=True) if param.dtype.is_float]
        absent = [name for name in run_time if name in rest]
        for what, chosen, known in ("saved", saved, [*positions, *rest]), ("wrt", wrt, floats + absent):
            for name in (name for name in chosen if name not in known):
                raise TileError(f"{what} names `{name}`, but for {signature.name} it may name {', '.join(known)}")
        if not differentiable_results(signature):
            raise TileError(f"{signature.name} writes no floating-point tensor, so it can have no backward")
        values = tuple(positions[name] if name in positions else Constant(rest[name]) for name in saved)
        return Backward(self.function, values, tuple(positions.get(name) for name in wrt))


@attrs.frozen(eq=False)
class Gradient:
    """A kernel's backward, if it has one. The kernels of one function share `warned`, so that it warns once."""

    backward: Backward | None = None
    warned: set[bool] = attrs.Factory(set)

    def to_record(self, signature: Signature) -> Backward | None:
        """The backward for a call that needs a gradient, or None if its results are to be constants.

        Within a backward function the need may be idle, as it is under `torch.func.grad`. So there a kernel that has no
        backward gets one that only warns, which runs if a second derivative is taken.
        """
        if self.backward is None and IN_BACKWARD.get():
            return Backward(lambda *_: self.warn(signature), (), ())
        return self.backward

    def warn(self, signature: Signature, forward_mode: bool = False) -> None:
        """Say that a derivative is being lost, at the innermost line of the program that called the kernel."""
        if forward_mode in self.warned:
            return
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tilecore.", "tilecore_", "torch.")):
            frame, level = frame.f_back, level + 1
        message = (
            f"{signature.name} was given a dual tensor, but a kernel has no forward-mode gradient"
            if forward_mode
            else f"{signature.name} was given a tensor that requires a gradient, but has no backward kernel. Attach "
            "one with `register_backward`, or else detach the tensor or call it under `torch.no_grad()`"
        )
        warnings.warn(f"{message}. Its results count as constants", GradientWarning, stacklevel=level)
        self.warned.add(forward_mode)
