"""Which tensors a call may pass one array for, although the compiler takes them to be apart.

`Y[i] = f(X[i])` may run in place: each element is read, once, before it is written. `Y[i] = X[n - 1 - i]` may
not, so a call that passes one array for both gets a copy of it as `X`.
"""

from __future__ import annotations

from tilecore.ir import Buffer, Effect, For, Kernel, Mode, Scope, While, visit


def in_place_pairs(kernel: Kernel) -> tuple[tuple[Buffer, Buffer], ...]:
    """Each (written, read) pair of parameters that may be one array. The kernel is as it was traced."""
    if len(kernel.launches) != 1:
        return ()
    body = kernel.launches[0].body
    effects = [effect for stmt in visit.walk(body) for effect in visit.own_effects(stmt) if _is_global(effect)]
    writes = [effect for effect in effects if effect.mode is not Mode.READ]
    if len(writes) != 1 or writes[0].mode is not Mode.WRITE or (place := writes[0].region) is None:
        return ()
    for loop in visit.walk(body):
        if isinstance(loop, For | While) and writes[0] in visit.effects(loop):
            counter = {loop.var} if isinstance(loop, For) else set()
            if not any(counter & start.free for start in place.starts):
                return ()  # each iteration would read what the last one wrote

    written, after = place.buffer, effects[effects.index(writes[0]) + 1 :]

    def is_read_only_there_and_first(tensor: Buffer) -> bool:
        reads = [e.region for e in effects if e.region and e.region.buffer.root is tensor]
        there = [
            (r.buffer, r.starts, r.axes, r.shape) == (tensor, place.starts, place.axes, place.shape) for r in reads
        ]
        return all(there) and not any(effect.region in reads for effect in after)

    return tuple(
        (written, tensor)
        for tensor in kernel.params
        if isinstance(tensor, Buffer) and tensor is not written and written in kernel.params
        if (tensor.shape, tensor.strides, tensor.dtype.bits) == (written.shape, written.strides, written.dtype.bits)
        if is_read_only_there_and_first(tensor)
    )


def _is_global(effect: Effect) -> bool:
    return effect.region is None or effect.region.buffer.scope is Scope.GLOBAL
