"""The callables that runtimes return for targets whose arrays are in host memory."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tilecore.backend import Signature
from tilecore.ir import Buffer, Var
from tilecore_native.binding import Binder, word_of
from tilecore_native.views import ArrayView

__all__ = ["ArrayView", "compiled_entry", "host_entry"]


def host_entry(signature: Signature, run: Callable[[dict[Any, Any]], object]) -> Callable[..., Any]:
    """A callable that checks its arguments, allocates, calls `run(values)` and returns the outputs.

    `values` maps each parameter, size and scratch buffer to a Python number, to an `ArrayView`, or to None
    for an unused tensor that the caller left out.
    """
    bind = Binder(signature)

    def entry(*args: Any) -> Any:
        call = bind(args)
        run(call.values)
        return call.result()

    return entry


def compiled_entry(
    signature: Signature,
    address: int,
    params: Sequence[Buffer | Var],
    fail: Callable[[int], NoReturn],
    *,
    context: int = 0,
    owner: object = None,
) -> Callable[..., Any]:
    """A callable like `host_entry`'s for machine code: `int64_t function(void *context, uint64_t *words)`.

    The function runs without the GIL. It gets a word for each of `params`: a tensor's address, or a scalar or
    size in the word's low bytes, in its own type. A result other than zero is passed to `fail`, which raises.
    The callable keeps `owner` alive.
    """
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(address)
    words = ctypes.c_uint64 * len(params)

    def run(values: dict[Any, Any], owner: object = owner) -> None:
        if status := function(context, words(*(word_of(param, values) for param in params))):
            fail(status)

    return host_entry(signature, run)
