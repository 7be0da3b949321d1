"""Writes to views under Inductor, which has three faults there.

Torch first makes a graph functional, so that an operator which writes returns new tensors. Inductor then puts the
writes back in place. A rule for that first step prepares each call of a kernel that writes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true

_LIBRARY = torch.library.Library("tilecore", "FRAGMENT")

# It does nothing, but its schema says that it writes.
_LIBRARY.define("touch(Tensor(a!) tensor) -> ()")
_LIBRARY.impl("touch", lambda tensor: None, "CompositeExplicitAutograd")
torch.library.register_fake("tilecore::touch", lambda tensor: None, lib=_LIBRARY)


@functools.cache
def _lower_storage_offsets() -> None:
    """Inductor takes a view's symbolic offset for zero, so a write to `cache[1]` would land in `cache[0]`.

    It has no rule for `sym_storage_offset`. This gives it the one that it has for `sym_size` and `sym_stride`.
    """
    from torch._inductor.lowering import register_lowering
    from torch._inductor.virtualized import V

    def offset(tensor: Any) -> Any:
        value = V.graph.current_node.meta["val"]
        return value.node.expr if isinstance(value, torch.SymInt) else value

    register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)(offset)


def with_views(args: Sequence[Any], views: Sequence[int]) -> tuple[Any, ...]:
    """A kernel's arguments, from those of an operator that takes the tensors at `views` as their bases.

    For each of them, one more argument at the end has the view's offset from its base, its shape and its strides.
    It is empty for a tensor that is passed as itself.
    """
    inputs = list(args[: len(args) - len(views)])
    for position, numbers in zip(views, args[len(inputs) :], strict=True):
        if numbers:
            base, end = inputs[position], len(numbers) // 2 + 1
            inputs[position] = base.as_strided(numbers[1:end], numbers[end:], base.storage_offset() + numbers[0])
    return tuple(inputs)


def keep_in_place(operator: str, written: Sequence[int], taking_bases: Any) -> None:
    """Register the rule for an operator, given the positions of the arguments that it writes.

    In one node Inductor writes in place to only one input of each allocation, and clones the others, such as the V of
    a KV cache. After `touch`, such an input is the result of an earlier node, which it takes for other memory.

    If a view is taken of an input that is itself at an offset, as in `layer[1]` for `layer = cache[3]`, torch 2.11 and
    earlier add that offset twice. `taking_bases`, unless None, is an operator that makes the views by itself.
    """

    def functionalize(mode: Any, overload: Any, types: Any, args: Sequence[Any], named: dict[str, Any]) -> Any:
        bases, operands = dict[Any, Any](), list(args)
        views: dict[int, list[Any]] = {position: [] for position in written}
        for position in (position for position in written if isinstance(args[position], FunctionalTensor)):
            tensor = args[position]
            base = tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base
            base = tensor if base is None else base
            if isinstance(tensor.storage_offset(), torch.SymInt):
                _lower_storage_offsets()
            is_at_risk = base is not tensor and not statically_known_true(base.storage_offset() == 0)
            if is_at_risk and taking_bases and base.dtype == tensor.dtype:
                operands[position] = base
                views[position] = [tensor.storage_offset() - base.storage_offset(), *tensor.shape, *tensor.stride()]
            if bases.setdefault(torch._from_functional_tensor(base.elem).untyped_storage(), base) is not base:
                mode.__torch_dispatch__(torch.ops.tilecore.touch.default, types, (base,), {})
        if any(views.values()):
            return mode.__torch_dispatch__(taking_bases, types, [*operands, *views.values()], named)
        return mode.__torch_dispatch__(overload, types, args, named)

    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, functionalize, lib=_LIBRARY)
