"""A kernel's derivative as a node of torch's autograd. This is the only module that needs torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

import tilecore
from tilecore import ir
from tilecore.errors import TileError
from tilecore_autodiff import programs


def _listed(result: Any) -> list[Any]:
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


@attrs.frozen(eq=False, slots=False)
class Pair:
    """The two passes for one choice of the inputs that need gradients. Each is compiled when it is first called."""

    compile: Callable[[ir.Kernel], tilecore.CompiledKernel]
    wrt: Sequence[ir.Buffer | ir.Var]
    results: Sequence[ir.Buffer]
    forward_program: ir.Kernel
    backward_program: ir.Kernel

    @functools.cached_property
    def forward(self) -> tilecore.CompiledKernel:
        return self.compile(self.forward_program)

    @functools.cached_property
    def backward(self) -> tilecore.CompiledKernel:
        return self.compile(self.backward_program)

    @functools.cached_property
    def inputs(self) -> list[ir.Buffer | ir.Var]:
        return programs.inputs_of(self.forward_program)

    @functools.cached_property
    def dirty(self) -> list[int]:
        """The positions of the floating-point arguments that the kernel writes."""
        written = programs.written_by(self.forward_program.launches)
        return [k for k, param in enumerate(self.inputs) if param in written and param.dtype.is_float]

    @functools.cached_property
    def returned(self) -> list[ir.Buffer | ir.Var]:
        """What the node gives autograd: the forward pass's outputs, and then the dirty arguments."""
        program = self.forward_program
        return [*(program.params[k] for k in program.outputs), *(self.inputs[k] for k in self.dirty)]

    @functools.cached_property
    def saved(self) -> list[int]:
        """What the backward pass takes of the forward's, as positions in `(*inputs, *returned)`."""
        known = [*self.inputs, *self.returned]
        return [known.index(param) for param in self.backward_program.params if param in known]


class Recorder:
    """Calls a kernel so that autograd can differentiate the results named in `of`."""

    def __init__(self, of: programs.Names, kernel: tilecore.CompiledKernel) -> None:
        self._of, self._program, self._arch = of, programs.traced(kernel), kernel.target.arch
        assert kernel.recipe is not None
        ctx, pipeline = kernel.recipe.ctx, kernel.recipe.pipeline
        options: dict[str, Any] = {"pass_configs": ctx.options, "compile_flags": ctx.flags, "pipeline": pipeline}
        self._compile = functools.partial(tilecore.compile, target=ctx.target, **options)
        self._inputs, self._results = programs.inputs_of(self._program), programs.results_of(self._program, of)
        self._pairs: dict[tuple[bool, ...], Pair] = {}

    def __call__(self, *args: Any) -> list[Any]:
        needs = tuple(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        if needs not in self._pairs:
            wrt = [param for param, is_needed in zip(self._inputs, needs, strict=True) if is_needed]
            found = programs.derivative_of(self._program, wrt, self._of, self._arch)
            self._pairs[needs] = Pair(self._compile, wrt, self._results, *programs.as_pair(self._program, found))
        pair = self._pairs[needs]
        for k in (k for k in pair.saved if k < len(args) and k not in pair.dirty and isinstance(args[k], torch.Tensor)):
            if any(torch._C._is_alias_of(args[k], args[other]) for other in pair.dirty):
                args = (*args[:k], args[k].clone(), *args[k + 1 :])  # the call is in place, and would overwrite it
        node = _Node if torch._C._are_functorch_transforms_active() else _PlainNode
        return list(node.apply(pair, *args)[: len(self._program.outputs)])


class _Node(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(pair: Pair, *args: Any) -> tuple[Any, ...]:
        return *_listed(pair.forward(*args)), *(args[k] for k in pair.dirty)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], returned: tuple[Any, ...]) -> None:
        pair, *args = inputs
        saved = [(*args, *returned)[k] for k in pair.saved]
        ctx.set_materialize_grads(False)  # the records would get tensors of zeros
        ctx.mark_dirty(*(args[k] for k in pair.dirty))
        ctx.mark_non_differentiable(*(t for t, p in zip(returned, pair.returned, strict=True) if p not in pair.results))
        ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in saved))
        ctx.pair, ctx.scalars = pair, [None if isinstance(value, torch.Tensor) else value for value in saved]
        ctx.forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in returned]
        ctx.homes = [getattr(arg, "device", None) for arg in args]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        pair = ctx.pair
        args = [
            scalar if tensor is None else tensor for tensor, scalar in zip(ctx.saved_tensors, ctx.scalars, strict=True)
        ]
        for place in map(pair.returned.index, pair.results):
            gradient, (shape, dtype, device) = incoming[place], ctx.forms[place]
            args.append(torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient.contiguous())
        found = _Final.apply(pair, *args) if torch.is_grad_enabled() else _listed(pair.backward(*args))
        gradients: list[Any] = [None] * len(pair.inputs)
        for param, gradient in zip(pair.wrt, found, strict=True):
            place = pair.inputs.index(param)
            gradients[place] = gradient if isinstance(param, ir.Buffer) else gradient.reshape(()).to(ctx.homes[place])
        return None, *gradients


class _PlainNode(torch.autograd.Function):  # type: ignore[misc]
    """`_Node` without `setup_context`, which function transforms need and which costs each call some microseconds."""

    backward = staticmethod(_Node.backward)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        _Node.setup_context(ctx, inputs, returned := _Node.forward(*inputs))
        return returned


class _Final(torch.autograd.Function):  # type: ignore[misc]
    """The backward pass, when it is itself recorded. What was saved hides how it depends on the inputs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(pair: Pair, *args: Any) -> tuple[Any, ...]:
        return tuple(_listed(pair.backward(*args)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], returned: tuple[Any, ...]) -> None:
        ctx.name = inputs[0].forward_program.name

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        raise TileError(
            f"{ctx.name} has no second derivative under autograd; differentiate the program that `vjp` gives"
        )
