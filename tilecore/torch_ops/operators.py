"""Defining operators. Torch keeps each for the life of the process, so kernels with one key and one backward share one.

They are defined with `torch.library.Library`. `custom_op` would do less: it allows no gradient for an operator that
writes an argument, and makes a missing gradient an error in the backward pass, where a kernel's results are constants.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch._higher_order_ops import effects

from tilecore import gate, gradients
from tilecore.backend import Signature
from tilecore.compiled import CompiledKernel
from tilecore.context import Target
from tilecore.errors import TileError
from tilecore.forking import ProcessLock
from tilecore.gradients import Backward, Constant, Gradient, Substitute
from tilecore.ir import Buffer, Var
from tilecore.targets import Backend
from tilecore.torch_ops import in_place, shapes

OPERATORS: dict[str, Operator] = {}
LOCK = ProcessLock()
_LIBRARY = torch.library.Library("tilecore", "FRAGMENT")


def _kind_of(param: Buffer | Var) -> str:
    """The parameter's type in a schema, without its marks for writing and for None."""
    if isinstance(param, Buffer) or param.dtype == "handle":
        return "Tensor"
    return {"float": "float", "bool": "bool"}.get(param.dtype.kind, "SymInt")


def _returned(outputs: Sequence[Any]) -> Any:
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


def listed(result: Any) -> list[Any]:
    """What a kernel or an operator returned, as a list. The dynamo of torch 2.8 cannot trace `tuple | list`."""
    return [] if result is None else list(result) if isinstance(result, (tuple, list)) else [result]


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
    #: The positions of the written tensors that it takes as their bases. `in_place` has the reason and the form.
    views: tuple[int, ...] = ()
    overload: Any = attrs.field(init=False)
    inputs: tuple[Buffer | Var, ...] = attrs.field(init=False)
    kinds: tuple[str, ...] = attrs.field(init=False)  # of the inputs
    #: The positions of the written arguments that have gradients.
    dirty: tuple[int, ...] = attrs.field(init=False)
    _differentiable: tuple[int, ...] = attrs.field(init=False)
    _mutated: tuple[int, ...] = attrs.field(init=False)

    def define(self) -> Operator:
        signature, qualified = self.signature, f"tilecore::{self.name}"
        inputs, count = list(enumerate(signature.inputs)), len(signature.outputs)
        self.inputs, self.kinds = signature.inputs, tuple(map(_kind_of, signature.inputs))
        self.dirty = tuple(k for k in gradients.differentiable_results(signature) if k < len(inputs))
        self._differentiable = gradients.differentiable_inputs(signature)
        # A kernel may do anything with the memory that a `T.ptr` points to.
        self._mutated = tuple(k for k, p in inputs if p in signature.written or p.dtype == "handle")
        declared = [f"{self._schema_type(k, param)} x{k}" for k, param in inputs]
        arguments = ", ".join([*declared, *(f"SymInt[] view{k}" for k in self.views)])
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
            # It is defined now, since a graph from torch's cache on disk may call it with no tracing at all.
            taking_bases = None if self.views else self.variant(views=self._mutated).overload
            in_place.keep_in_place(qualified, self._mutated, taking_bases)
        elif not count:  # it only prints or asserts, and would be dropped as dead code
            effects._register_effectful_op(self.overload, effects._EffectType.ORDERED)
            for overload in (self.overload, torch.ops.prims._sink_tokens.default):  # torch 2.8 forgets its own
                torch.fx.node.has_side_effect(overload)
        OPERATORS[self.name] = self
        return self

    def _schema_type(self, position: int, param: Buffer | Var) -> str:
        if position in self.held or _kind_of(param) != "Tensor":
            return "Tensor" if position in self.held else _kind_of(param)
        mark = f"(a{position}!)" if position in self._mutated else ""
        return f"Tensor{mark}{'' if param in self.signature.used else '?'}"

    def variant(self, held: tuple[int, ...] = (), views: tuple[int, ...] = ()) -> Operator:
        """The operator that also takes these scalars as tensors, and these views as their bases."""
        name = "_".join([self.name, *(f"t{k}" for k in held), *(f"v{k}" for k in views)])
        held, views = self.held + held, self.views + views
        with LOCK.held():
            found = OPERATORS.get(name) or attrs.evolve(self, name=name, held=held, views=views).define()
        found.gradient = self.gradient
        return found

    def _launch(self, *args: Any) -> Any:
        if self.views:
            args = in_place.with_views(args, self.views)
        if self.held:
            args = tuple(arg.item() if position in self.held else arg for position, arg in enumerate(args))
        # With no input tensor, an output may be NumPy's.
        outputs = listed(self.kernel(*args).entry()(*args))
        return _returned([each if isinstance(each, torch.Tensor) else torch.from_dlpack(each) for each in outputs])

    def _fake(self, *args: Any) -> Any:
        args = in_place.with_views(args, self.views)
        return _returned(shapes.empty_outputs(self.signature, Backend(self.target).device.torch_type, args))

    def _advance_versions(self, keys: Any, *args: Any) -> Any:
        written = (args[k] for k in self._mutated if isinstance(self.inputs[k], Buffer))
        torch.autograd.graph.increment_version(list(written))
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self.overload.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args)

    def _differentiate(self, keys: Any, *args: Any) -> Any:
        def run(*inputs: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.overload.redispatch(keys & torch._C._after_autograd_keyset, *inputs)

        if torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0:
            inputs = [args[k] for k in self._differentiable]
            is_needed = gate.needs_gradient(inputs, torch)
            if is_needed and (backward := self.gradient.to_record(self.signature)):
                return self.record(backward, run, args)
            if (is_needed and not torch.compiler.is_exporting()) or gate.has_tangent(inputs, torch):
                self.gradient.warn(self.signature, forward_mode=not is_needed)
        return run(*args)

    def record(self, backward: Backward, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Return `run(*args)`, which calls this operator, as a node of autograd's graph."""
        if isinstance(backward, Substitute):
            return _returned(listed(backward.function(*args)))
        node = _Transformable if torch._C._are_functorch_transforms_active() else _Differentiable
        return _returned(node.apply(_Call(self, backward, run), *args)[: len(self.signature.outputs)])


@attrs.frozen(eq=False)
class _Call:
    operator: Operator
    backward: Backward
    run: Callable[..., Any]


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """It returns the kernel's outputs, and then the floating-point arguments that the kernel wrote."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *args: Any) -> tuple[Any, ...]:
        return *listed(call.run(*args)), *(args[k] for k in call.operator.dirty)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        call, *args = inputs
        values = *args, *results
        saved = [item if isinstance(item, Constant) else values[item] for item in call.backward.saved]
        ctx.mark_dirty(*(args[k] for k in call.operator.dirty))
        ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in saved))
        ctx.call, ctx.others = call, [None if isinstance(value, torch.Tensor) else value for value in saved]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        signature, backward = ctx.call.operator.signature, ctx.call.backward
        others = [value.value if isinstance(value, Constant) else value for value in ctx.others]
        saved = [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, others, strict=True)]
        kinds = [signature.params[index].dtype for index in signature.outputs]
        # Autograd often passes an expanded gradient, and a `T.Tensor` is contiguous.
        given = [each.contiguous() for k, each in enumerate(incoming) if k >= len(kinds) or kinds[k].is_float]
        token = gradients.IN_BACKWARD.set(True)
        try:
            found = listed(backward.function(*saved, *given))
        finally:
            gradients.IN_BACKWARD.reset(token)
        present = [position for position in backward.wrt if position is not None]
        if len(found) not in (len(present), len(backward.wrt)):
            names = ", ".join(signature.inputs[position].name for position in present)
            raise TileError(f"the backward of {signature.name} must return the gradients of {names}, not {len(found)}")
        by_position = dict(zip(present if len(found) == len(present) else backward.wrt, found, strict=True))
        return None, *(by_position.get(k) if wanted else None for k, wanted in enumerate(ctx.needs_input_grad[1:]))


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """The same, in the form that function transforms refuse. It spares each call an inspection of `forward`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        results = _Transformable.forward(*inputs)
        _Transformable.setup_context(ctx, inputs, results)
        return results

    backward = staticmethod(_Transformable.backward)


@functools.lru_cache(maxsize=1024)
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
            key = name, backward
            name = _WITH_BACKWARD.get(key) or _WITH_BACKWARD.setdefault(key, unused_name(f"{name}_grad"))
        found = OPERATORS.get(name) or define(name, kernel)
    found.gradient = kernel.gradient  # so that the warning of a missing gradient is this kernel's
    return found


def define(name: str, kernel: CompiledKernel, held: tuple[int, ...] = (), views: tuple[int, ...] = ()) -> Operator:
    own = kernel.__copy__()  # whose gradient cannot be replaced
    return Operator(name, own.signature, own.target, lambda *args: own, own.gradient, held, views).define()
