"""What stands between a kernel's caller and its launch: the test of whether torch has to see the call.

Torch has to see it if it is tracing, transforming or profiling, if an argument is no ordinary tensor, or if a
gradient is needed. The call then goes through the kernel's operator. Any other is launched directly, and advances the
version of each tensor that it writes, as torch's own operations do. Nothing here imports torch.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tilecore import loading
from tilecore.backend import Signature
from tilecore.gradients import Gradient, differentiable_inputs

__all__ = ["Gate"]


def is_ordinary(value: Any, torch: Any) -> bool:
    """Whether a value is anything but a symbolic number, a proxy, or a tensor that is more than its memory."""
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool | torch.fx.Proxy)
    kind = type(value)
    if kind is not torch.Tensor and (
        kind.__torch_function__ is not torch.nn.Parameter.__torch_function__
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        return False
    return not (value.is_meta or torch._is_functional_tensor(value))


def is_intercepting(torch: Any) -> bool:
    """Whether this thread has a dispatch mode, a function transform or a tracer active."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def has_stand_ins(values: Iterable[Any]) -> bool:
    """Whether any of a function's arguments, or of their items, stands for a value that it does not hold."""
    torch = sys.modules.get("torch")
    return torch is not None and any(
        has_stand_ins(value.values() if isinstance(value, dict) else value)
        if isinstance(value, tuple | list | dict)
        else not is_ordinary(value, torch)
        or (isinstance(value, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value))
        for value in values
    )


def is_dynamo_tracing() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and "torch._dynamo" in sys.modules and bool(torch.compiler.is_dynamo_compiling())


def is_traced(args: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """Whether dynamo is tracing a call of a `jit` function, or another tracer is making it with stand-ins."""
    if is_dynamo_tracing():
        return True
    torch = sys.modules.get("torch")
    return torch is not None and torch._C._len_torch_dispatch_stack() > 0 and has_stand_ins((args, named))


def needs_gradient(values: Iterable[Any], torch: Any) -> bool:
    """Whether autograd would record an operation on these values, for a backward pass."""
    return torch.is_grad_enabled() and any(isinstance(v, torch.Tensor) and v.requires_grad for v in values)


def has_tangent(values: Iterable[Any], torch: Any) -> bool:
    """Whether any of the values carries a forward-mode derivative."""
    forward = torch.autograd.forward_ad
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return forward._current_level >= 0 and any(forward.unpack_dual(t).tangent is not None for t in tensors)


class Gate:
    """Decides the way that each call of one kernel takes. `operator(*args)` makes a call through torch.

    A runtime's callable may have a method `behind(gate)`, which returns a callable that does what `gate.around` would
    make of it, but faster. It may launch a call by itself if torch is idle, the arguments have the types of an
    admitted call, and either `minds_gradients[0]` is false or no argument in `differentiable` needs a gradient.
    """

    def __init__(
        self, signature: Signature, is_on_host: bool, gradient: Gradient, operator: Callable[..., Any]
    ) -> None:
        self._signature, self._is_on_host, self._operator = signature, is_on_host, operator
        self._count = len(signature.inputs)
        #: The positions of the arguments that the kernel writes, and of those on which a gradient could depend.
        self.written = tuple(k for k, param in enumerate(signature.inputs) if param in signature.written)
        self.differentiable = differentiable_inputs(signature)
        self.minds_gradients = (ctypes.c_bool * 1)()
        self.set_gradient(gradient)

    def set_gradient(self, gradient: Gradient) -> None:
        self._gradient, self.minds_gradients[0] = gradient, True

    def admits(self, *args: Any) -> bool:
        """Whether a call may be launched directly. If that loses a gradient, it warns."""
        torch = sys.modules.get("torch")
        if torch is None or len(args) != self._count:
            return True
        if not all(is_ordinary(arg, torch) for arg in args):
            return False
        makes_tensors = not self._is_on_host and not any(hasattr(arg, "__dlpack__") for arg in args)
        if not makes_tensors and not any(isinstance(arg, torch.Tensor) for arg in args):
            return True
        if is_intercepting(torch) or torch.autograd._profiler_enabled():
            return False
        return self.settles_gradients(*args)

    def settles_gradients(self, *args: Any) -> bool:
        """False if autograd must record the call. Where it would, but there is no backward kernel, this warns."""
        torch, inputs = sys.modules["torch"], [args[k] for k in self.differentiable]
        is_needed = needs_gradient(inputs, torch)
        if is_needed and self._gradient.to_record(self._signature):
            return False
        if is_needed or has_tangent(inputs, torch):
            self._gradient.warn(self._signature, forward_mode=not is_needed)
            if is_needed:
                self.minds_gradients[0] = False
        return True

    def launched(self, *args: Any) -> None:
        """Advance the version of each torch tensor that a direct launch has written."""
        if torch := sys.modules.get("torch"):
            written = [args[k] for k in self.written if isinstance(args[k], torch.Tensor)]
            torch.autograd.graph.increment_version(written)

    def around(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        """A function that calls `launch` or the operator, whichever its arguments need."""

        def call(*args: Any, **keywords: Any) -> Any:
            if is_dynamo_tracing():
                return loading.torch_ops.untraced(call, *args, **keywords)
            if not keywords and not self.admits(*args):
                return self._operator(*args)
            result = launch(*args, **keywords)
            self.launched(*args)
            return result

        return call
