"""Defining operators. Torch keeps each for the life of the process, so kernels with one key and one backward share one.

They are defined with `torch.library.Library`. `custom_op` would do less: it allows no gradient for an operator that
writes an argument, and makes a missing gradient an error in the backward pass, where a kernel's results are constants.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch._higher_order_ops import effects
from torch._subclasses.functional_tensor import FunctionalTensorMode

from tilecore import gate, gradients
from tilecore.backend import Signature
from tilecore.compiled import CompiledKernel
from tilecore.context import Target
from tilecore.errors import TileError
from tilecore.forking import ProcessLock
from tilecore.gradients import Backward, Constant, Gradient
from tilecore.ir import Buffer, Var
from tilecore.targets import Backend
from tilecore.torch_ops import shapes

OPERATORS: dict[str, Operator] = {}
LOCK = ProcessLock()
_LIBRARY = torch.library.Library("tilecore", "FRAGMENT")

# It does nothing, but its schema says that it writes. See `Operator._functionalize`.
_LIBRARY.define("touch(Tensor(a!) tensor) -> ()")
_LIBRARY.impl("touch", lambda tensor: None, "CompositeExplicitAutograd")
torch.library.register_fake("tilecore::touch", lambda tensor: None, lib=_LIBRARY)


def kind_of(param: Buffer | Var) -> str:
    """The parameter's type in a schema, without its marks for writing and for None."""
    if isinstance(param, Buffer) or param.dtype == "handle":
        return "Tensor"
    return {"float": "float", "bool": "bool"}.get(param.dtype.kind, "SymInt")


def _returned(outputs: Sequence[Any]) -> Any:
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


def listed(result: Any) -> list[Any]:
    """What a kernel or an operator returned, as a list."""
    return [] if result is None else list(result) if isinstance(result, tuple | list) else [result]


@attrs.define(eq=False)
class Operator:
    """`torch.ops.tilecore.<name>`, which takes a kernel's inputs and returns its outputs."""

    name: str
    signature: Signature
    target: Target
    #: The kernel for a call's arguments or, given none, the one to keep with an exported program.
    kernel: Callable[..., CompiledKernel]
    gradient: Gradient
    #: The positions of the scalars that it takes as tensors of rank 0, which are read when it runs.
    held: tuple[int, ...] = ()
    overload: Any = attrs.field(init=False)
    _mutated: tuple[int, ...] = attrs.field(init=False)

    def define(self) -> Operator:
        signature, qualified = self.signature, f"tilecore::{self.name}"
        inputs, count = list(enumerate(signature.inputs)), len(signature.outputs)
        # A kernel may do anything with the memory that a `T.ptr` points to.
        self._mutated = tuple(k for k, p in inputs if p in signature.written or p.dtype == "handle")
        arguments = ", ".join(f"{self._schema_type(k, param)} x{k}" for k, param in inputs)
        results = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
        if self.held:  # a CUDA graph would keep the value that was read when it was captured
            tags.append(torch.Tag.cudagraph_unsafe)
        _LIBRARY.define(f"{self.name}({arguments}) -> {results}", tags=tags)
        self.overload = getattr(torch.ops.tilecore, self.name).default
        _LIBRARY.impl(self.name, self._launch, "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, self._differentiate, "Autograd", with_keyset=True)
        torch.library.register_fake(qualified, self._fake, lib=_LIBRARY)
        if self._mutated:
            _LIBRARY.impl(self.name, self._advance_versions, "ADInplaceOrView", with_keyset=True)
        elif not count:  # it only prints or asserts, and would be dropped as dead code
            effects._register_effectful_op(self.overload, effects._EffectType.ORDERED)
        if len(self._mutated) > 1:
            torch.library.register_torch_dispatch(qualified, FunctionalTensorMode, self._functionalize, lib=_LIBRARY)
        OPERATORS[self.name] = self
        return self

    def _schema_type(self, position: int, param: Buffer | Var) -> str:
        if position in self.held or kind_of(param) != "Tensor":
            return "Tensor" if position in self.held else kind_of(param)
        mark = f"(a{position}!)" if position in self._mutated else ""
        return f"Tensor{mark}{'' if param in self.signature.used else '?'}"

    def holding(self, held: tuple[int, ...]) -> Operator:
        """The operator that takes the scalars at these positions as tensors."""
        name = "_".join([self.name, *(f"t{position}" for position in held)])
        with LOCK.held():
            found = OPERATORS.get(name) or attrs.evolve(self, name=name, held=held).define()
        found.gradient = self.gradient
        return found

    def _launch(self, *args: Any) -> Any:
        if self.held:
            args = tuple(arg.item() if position in self.held else arg for position, arg in enumerate(args))
        # With no input tensor, an output may be NumPy's.
        outputs = listed(self.kernel(*args).entry()(*args))
        return _returned([each if isinstance(each, torch.Tensor) else torch.from_dlpack(each) for each in outputs])

    def _fake(self, *args: Any) -> Any:
        return _returned(shapes.empty_outputs(self.signature, Backend(self.target).device.torch_type, args))

    def _advance_versions(self, keys: Any, *args: Any) -> Any:
        written = (args[k] for k in self._mutated if isinstance(self.signature.inputs[k], Buffer))
        torch.autograd.graph.increment_version(list(written))
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self.overload.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args)

    def _functionalize(self, mode: Any, overload: Any, types: Any, args: Sequence[Any], named: dict[str, Any]) -> Any:
        """Keep Inductor from cloning one of two written tensors that are separate parts of one allocation.

        In one node it writes in place to only one tensor of each storage. After `touch`, the second tensor is the
        result of an earlier node, which it takes for other memory.
        """
        bases: dict[Any, Any] = {}
        for tensor in (args[k] for k in self._mutated if args[k] is not None):
            base = getattr(tensor, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else tensor._base
            base = tensor if base is None else base
            if bases.setdefault(torch._from_functional_tensor(base.elem).untyped_storage(), base) is not base:
                mode.__torch_dispatch__(torch.ops.tilecore.touch.default, types, (tensor,), {})
        return mode.__torch_dispatch__(overload, types, args, named)

    def _differentiate(self, keys: Any, *args: Any) -> Any:
        def run(*inputs: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.overload.redispatch(keys & torch._C._after_autograd_keyset, *inputs)

        if torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0:
            inputs = [args[k] for k in gradients.differentiable_inputs(self.signature)]
            is_needed = gate.needs_gradient(inputs, torch)
            if is_needed and self.gradient.backward:
                return self.record(run, args)
            if (is_needed and not torch.compiler.is_exporting()) or gate.has_tangent(inputs, torch):
                self.gradient.warn(self.signature, forward_mode=not is_needed)
        return run(*args)

    def record(self, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Return `run(*args)`, which calls this operator, as a node of autograd's graph."""
        assert self.gradient.backward
        call = _Call(self.signature, self.gradient.backward, run)
        return _returned(_Differentiable.apply(call, *args)[: len(self.signature.outputs)])


@attrs.frozen(eq=False)
class _Call:
    signature: Signature
    backward: Backward
    run: Callable[..., Any]

    @property
    def dirty(self) -> list[int]:
        """The positions of the written arguments that have gradients."""
        return [k for k in gradients.differentiable_results(self.signature) if k < len(self.signature.inputs)]


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """It returns the kernel's outputs, and then the floating-point arguments that the kernel wrote."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *args: Any) -> tuple[Any, ...]:
        return *listed(call.run(*args)), *(args[k] for k in call.dirty)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        call, *args = inputs
        values = *args, *results
        saved = [item if isinstance(item, Constant) else values[item] for item in call.backward.saved]
        ctx.mark_dirty(*(args[k] for k in call.dirty))
        ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in saved))
        ctx.call, ctx.others = call, [None if isinstance(value, torch.Tensor) else value for value in saved]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        signature, backward = ctx.call.signature, ctx.call.backward
        others = [value.value if isinstance(value, Constant) else value for value in ctx.others]
        saved = [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, others, strict=True)]
        kinds = [signature.params[index].dtype for index in signature.outputs]
        # Autograd often passes an expanded gradient, and a `T.Tensor` is contiguous.
        given = [each.contiguous() for k, each in enumerate(incoming) if k >= len(kinds) or kinds[k].is_float]
        found = listed(backward.function(*saved, *given))
        present = [position for position in backward.wrt if position is not None]
        if len(found) not in (len(present), len(backward.wrt)):
            names = ", ".join(signature.inputs[position].name for position in present)
            raise TileError(f"the backward of {signature.name} must return the gradients of {names}, not {len(found)}")
        by_position = dict(zip(present if len(found) == len(present) else backward.wrt, found, strict=True))
        return None, *(by_position.get(k) if wanted else None for k, wanted in enumerate(ctx.needs_input_grad[1:]))


def identifier(*parts: str) -> str:
    return re.sub(r"\W", "_", "_".join(parts), flags=re.ASCII)


def unused_name(stem: str) -> str:
    return next(name for number in itertools.count() if (name := f"{stem}{number}") not in OPERATORS)


_WITH_BACKWARD: dict[tuple[str, Backward], str] = {}


def register(kernel: CompiledKernel) -> Operator:
    """The kernel's operator, defined now if it has to be."""
    name = identifier(kernel.signature.name, kernel.report.cache_key[:24])
    with LOCK.held():
        if backward := kernel.gradient.backward:
            name = _WITH_BACKWARD.setdefault((name, backward), unused_name(f"{name}_grad"))
        found = OPERATORS.get(name) or define(name, kernel)
    found.gradient = kernel.gradient  # so that the warning of a missing gradient is this kernel's
    return found


def define(name: str, kernel: CompiledKernel, held: tuple[int, ...] = ()) -> Operator:
    own = kernel.__copy__()  # whose gradient cannot be replaced
    return Operator(name, own.signature, own.target, lambda *args: own, own.gradient, held).define()
