"""What a kernel returns for tensors that hold no data: its outputs' shapes, from sizes that may be symbolic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilecore.backend import Signature
from tilecore.errors import ArgumentError, UnsupportedError
from tilecore.ir import Buffer, Const, Expr, Op, Var, build

_SYMBOLIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv")},
    "floormod": operator.mod,
    "truncdiv": operator.floordiv,
    "truncmod": operator.mod,
    "cast": lambda a: a,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
_PACKED = {"float4_e2m1fn": "float4_e2m1fn_x2", "int4": "int8", "uint4": "uint8", "handle": "int64"}


def _evaluate(expr: Expr, sizes: dict[Var, Any]) -> Any:
    """An extent or a stride, from sizes that may be torch's symbolic integers."""
    match expr:
        case Const(value):
            return value
        case Var() if expr in sizes:
            return sizes[expr]
        case Op(name, args) if name in _SYMBOLIC:
            return _SYMBOLIC[name](*(_evaluate(arg, sizes) for arg in args))
    raise UnsupportedError(f"torch cannot work out the extent {expr} from the arguments")


def _sizes(inputs: Sequence[Buffer | Var], args: Sequence[Any]) -> dict[Var, Any]:
    """The value of each size, read from an extent or stride that is linear in it. The launch checks them all later."""
    scalars = [(param, arg) for param, arg in zip(inputs, args, strict=True) if isinstance(param, Var)]
    sizes = {param: arg for param, arg in scalars if not isinstance(arg, torch.Tensor)}
    tensors = [(p, arg) for p, arg in zip(inputs, args, strict=True) if isinstance(p, Buffer) and arg is not None]
    equations: list[tuple[Expr, Any]] = []
    for tensor, arg in tensors:
        if arg.dim() != len(tensor.shape):
            raise ArgumentError(
                f"argument {tensor.name}: expected rank {len(tensor.shape)}, got {arg.dim()}", tensor.loc
            )
        unpacked = (*arg.shape[:-1], 2 * arg.shape[-1]) if tensor.dtype.bits < 8 else arg.shape
        equations += zip(tensor.shape, unpacked, strict=True)
    equations += [pair for tensor, arg in tensors for pair in zip(tensor.strides or (), arg.stride(), strict=False)]
    while solvable := [pair for pair in equations if len(pair[0].free - sizes.keys()) == 1]:
        declared, observed = min(solvable, key=lambda pair: pair[0].size)
        [var] = declared.free - sizes.keys()
        at_zero, at_one = (_evaluate(declared, sizes | {var: value}) for value in (0, 1))
        sizes[var] = (observed - at_zero) // (at_one - at_zero)
    return sizes


def _device(signature: Signature, args: Sequence[Any]) -> Any:
    """The device of a call's tensors, or None if it has none."""
    pairs = zip(signature.inputs, args, strict=True)
    places = [(p, arg.device) for p, arg in pairs if arg is not None and (isinstance(p, Buffer) or p.dtype == "handle")]
    for param, place in places:
        if place != places[0][1]:
            expected = f"a tensor on {places[0][1]}, as {places[0][0].name} is"
            message = f"{signature.name}: argument {param.name}: expected {expected}, got one on {place}"
            raise ArgumentError(message, getattr(param, "loc", None))
    return places[0][1] if places else None


def empty_outputs(signature: Signature, default_device: str, args: Sequence[Any]) -> list[torch.Tensor]:
    """Tensors like those that a call with these arguments returns."""
    sizes, place, outputs = _sizes(signature.inputs, args), _device(signature, args) or default_device, []
    for tensor in (signature.params[index] for index in signature.outputs):
        assert isinstance(tensor, Buffer)
        parts = tensor.shape, build.strides_of(tensor)
        free = {var for part in parts for expr in part for var in expr.free}
        for var in signature.inputs:
            if isinstance(var, Var) and var in free and var not in sizes:  # a tensor holds its value
                sizes[var] = torch.library.get_ctx().new_dynamic_size()
        shape, strides = ([_evaluate(expr, sizes) for expr in part] for part in parts)
        if tensor.dtype.bits < 8:
            shape, strides = [*shape[:-1], (shape[-1] + 1) // 2], [*(step // 2 for step in strides[:-1]), 1]
        kind = {"dtype": getattr(torch, _PACKED.get(tensor.dtype, tensor.dtype)), "device": place}
        outputs.append(torch.empty_strided(shape, strides, **kind) if tensor.strides else torch.empty(shape, **kind))
    return outputs
