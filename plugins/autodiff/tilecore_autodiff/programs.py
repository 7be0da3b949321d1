"""A derivative as ordinary programs: one that does everything, or a forward and a backward that share what is saved."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

import tilecore
from tilecore import ir
from tilecore.analysis import Footprint
from tilecore.errors import GradientWarning, TileError
from tilecore.ir import Buffer, Var, build, elements, visit
from tilecore.ir.dtypes import INT32
from tilecore_autodiff.deriving import Derivative, derive, size_facts, tensors_of
from tilecore_autodiff.schedule.emitting import launch_of
from tilecore_autodiff.schedule.storing import flat_pass

Names = str | Sequence[str] | None
OutIdx = int | Sequence[int] | None

#: The shared memory that a block's tiles may take, by GPU, with a little room left for the compiler's own.
_SHARED_BYTES = {"sm_90": 222 << 10, "sm_100": 222 << 10, "sm_80": 158 << 10, "sm_75": 60 << 10}
_SHARED_BYTES_ELSEWHERE = 94 << 10


def traced(program: Any, out_idx: OutIdx = None) -> ir.Kernel:
    """The program of a `T.prim_func` or of a compiled kernel, with its outputs."""
    if isinstance(program, tilecore.CompiledKernel):
        if program.recipe is None:
            raise TileError(f"{program.signature.name} was loaded or unpickled, so it has no program to differentiate")
        program = program.recipe.kernel
    if not isinstance(program, ir.Kernel):
        hint = "; a jit function gives one by `.get_tir(...)`" if hasattr(program, "get_tir") else ""
        raise TileError(f"expected a `T.prim_func` or a compiled kernel, not {program!r}{hint}")
    if program.level is not ir.Level.TILE:
        raise TileError(f"{program.name} has been lowered; differentiate the program that it came from", program.loc)
    indices, count = [out_idx] if isinstance(out_idx, int) else list(out_idx or ()), len(program.params)
    tensors = [k for k in range(-count, count) if isinstance(program.params[k], Buffer)]
    if indices and (program.outputs or not set(indices) <= set(tensors)):
        raise TileError(f"out_idx must name tensors of {program.name}, which must have no outputs yet", program.loc)
    return attrs.evolve(program, outputs=tuple(dict.fromkeys(k % count for k in indices))) if indices else program


def inputs_of(kernel: ir.Kernel) -> list[Buffer | Var]:
    return [param for k, param in enumerate(kernel.params) if k not in kernel.outputs]


def written_by(launches: Iterable[ir.Launch]) -> set[Buffer | None]:
    return {root for launch in launches for root in Footprint.of(launch.body).written}


def _chosen(kernel: ir.Kernel, what: str, names: Names, known: Sequence[Any], default: Sequence[Any]) -> list[Any]:
    if names is None:
        return list(default)
    by_name = {param.name: param for param in known}
    wanted = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in (name for name in wanted if name not in by_name):
        raise TileError(f"`{what}` names `{name}`, but for {kernel.name} it may name {', '.join(by_name)}", kernel.loc)
    return [by_name[name] for name in wanted]


def results_of(kernel: ir.Kernel, of: Names) -> list[Buffer]:
    """The floating-point outputs, and then the floating-point arguments that the kernel writes, or those named."""
    written = written_by(kernel.launches)
    tensors = [*(kernel.params[k] for k in kernel.outputs), *(p for p in inputs_of(kernel) if p in written)]
    floats = [tensor for tensor in tensors if tensor.dtype.is_float]
    if not floats:
        raise TileError(f"{kernel.name} writes no floating-point tensor, so it has no derivative", kernel.loc)
    return _chosen(kernel, "of", of, floats, floats)


def derivative_of(kernel: ir.Kernel, wrt: Sequence[Buffer | Var], of: Names, arch: str) -> Derivative:
    """A derivative whose tiles suit an architecture. It warns of each gradient that can only be zero."""
    room = _SHARED_BYTES.get(arch.rstrip("af") if arch.startswith("sm_") else "sm_90", _SHARED_BYTES_ELSEWHERE)
    found = derive(kernel, wrt, results_of(kernel, of), room)
    for param in found.unreached:
        where = getattr(param, "loc", None) or kernel.loc or ir.Loc("<kernel>", 0)
        message = f"no result of {kernel.name} depends smoothly on `{param.name}`, so its gradient is zero"
        warnings.warn_explicit(message, GradientWarning, where.file, where.line)
    return found


def _backward(kernel: ir.Kernel, found: Derivative, first: Sequence[Any], launches: Sequence[ir.Launch]) -> ir.Kernel:
    """The program that takes some parameters and then the results' gradients, and returns the inputs' gradients."""
    params = (*first, *found.incoming.values(), *found.outgoing.values())
    outputs = tuple(range(len(params) - len(found.outgoing), len(params)))
    scratch = tuple(tensor for tensor in tensors_of(launches) if tensor not in params)
    # A loop that is run backwards has many tiles, each of which is in shared memory only briefly.
    configs = kernel.configs | {"tl.enable_aggressive_shared_memory_merge": True}
    name = f"{kernel.name}_backward"
    return ir.Kernel(name, params, tuple(launches), outputs, scratch, configs=configs, loc=kernel.loc)


def as_pair(kernel: ir.Kernel, found: Derivative) -> tuple[ir.Kernel, ir.Kernel]:
    """The forward program, with what it saves as further outputs, and the backward program.

    That takes the forward's parameters that it needs, in their order, and then the gradients of the results.
    """
    used = tensors_of(found.backward)
    saved = (*(tensor for tensor in kernel.scratch if tensor in used), *found.records)
    params, scratch = (*kernel.params, *saved), tuple(tensor for tensor in kernel.scratch if tensor not in saved)
    outputs = (*kernel.outputs, *range(len(kernel.params), len(params)))
    needed = [param for param in params if isinstance(param, Var) or param in used]
    for size in kernel.sizes:  # a call must find each in some argument
        tensors = (each for each in (*needed, *found.incoming.values(), *params) if isinstance(each, Buffer))
        needed += [tensor for tensor in tensors if size in tensor.shape + (tensor.strides or ())][:1] or params
    forward = attrs.evolve(kernel, params=params, launches=found.forward, outputs=outputs, scratch=scratch)
    return forward, _backward(kernel, found, [param for param in params if param in needed], found.backward)


def as_one(kernel: ir.Kernel, found: Derivative) -> ir.Kernel:
    """The backward program, after the forward launches that it needs. Those write copies of the kernel's tensors."""
    needed, forward = set(tensors_of(found.backward)), list[ir.Launch]()
    for launch in reversed(found.forward):
        if not needed.isdisjoint(written_by([launch])):
            forward.insert(0, launch)
            needed.update(tensors_of([launch]))
    inputs, launches = inputs_of(kernel), [*forward, *found.backward]
    written = written_by(forward)
    changed = [param for param in kernel.params if isinstance(param, Buffer) and param in written]
    copies = {tensor: attrs.evolve(tensor, strides=None) for tensor in changed}
    views = [view for launch in launches for view in visit.buffers(launch.body) if view.base in changed]
    copies |= {view: attrs.evolve(view, base=copies[view.root]) for view in views}
    effects = [effect for launch in forward for effect in visit.effects(launch.body)]
    summed = {effect.region.buffer.root for effect in effects if effect.mode is ir.Mode.UPDATE and effect.region}
    zeroed = [copies[tensor] for tensor in changed if tensor in summed and tensor not in inputs]
    first = [_copying(copies[tensor], tensor) for tensor in changed if tensor in inputs]
    first += [
        launch_of(flat_pass(tensor, None, "set", size_facts(kernel)), f"clear_{tensor.name}") for tensor in zeroed
    ]
    rest = [attrs.evolve(launch, body=visit.substitute(launch.body, copies)) for launch in launches]
    return _backward(kernel, found, inputs, [*first, *rest])


def _copying(dst: Buffer, src: Buffer) -> ir.Launch:
    """A launch that copies a tensor with any strides, a row for each block."""
    block, last = Var("block", INT32), elements.counters(src.shape[-1:])
    indices = (*build.unflatten(block, src.shape[:-1]), *last)
    body = ir.Parallel(last, src.shape[-1:], (ir.Store(dst, indices, ir.Load(src, indices)),), loc=src.loc)
    grid = (build.cast(build.product(src.shape[:-1]), INT32),)
    return ir.Launch(f"copy_{src.name}", grid, (block,), 128, Var("thread", INT32), (body,), loc=src.loc)


def _derived(program: Any, wrt: Names, of: Names, out_idx: OutIdx, target: Any) -> tuple[ir.Kernel, Derivative]:
    kernel = traced(program, out_idx)
    read = {root for launch in kernel.launches for root in Footprint.of(launch.body).read}
    floats = [param for param in inputs_of(kernel) if param.dtype.is_float]
    chosen = _chosen(kernel, "wrt", wrt, floats, [param for param in floats if param in read])
    if not chosen:
        raise TileError(f"no input of {kernel.name} is given a gradient; name one in `wrt`", kernel.loc)
    target = target or (program.target if isinstance(program, tilecore.CompiledKernel) else "")
    return kernel, derivative_of(kernel, chosen, of, str(target).partition(":")[2])


def vjp(program: Any, wrt: Names = None, *, of: Names = None, out_idx: OutIdx = None, target: Any = None) -> ir.Kernel:
    """The program that takes a program's inputs and the gradients of its results, and returns those of its inputs.

    `program` is a `T.prim_func` or a compiled kernel. `wrt` names inputs, by default the floating-point tensors that
    it reads, and `of` names results, by default all. The new program changes none of its arguments, and runs as much
    of the forward pass as it needs. `target` is the one to size its tiles for, by default an H100.
    """
    return as_one(*_derived(program, wrt, of, out_idx, target))


def split_vjp(
    program: Any, wrt: Names = None, *, of: Names = None, out_idx: OutIdx = None, target: Any = None
) -> tuple[ir.Kernel, ir.Kernel]:
    """`vjp` as two programs, so that the forward pass runs once. The first returns what it saves after its outputs.

    The second takes some of the first's parameters, under their names, and then the gradients of the results.
    """
    return as_pair(*_derived(program, wrt, of, out_idx, target))
