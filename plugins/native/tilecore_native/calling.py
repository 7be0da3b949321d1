"""The callables that runtimes return.

A kernel's first calls are checked and launched in Python. Once arguments of the same types have come a few times,
a native launcher for them is put in front, so a kernel that runs once never pays for building one. Calls with
views at odd offsets go on to another version of the kernel, in native code too once they have come a few times.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import attrs

from tilecore import forking
from tilecore.backend import Signature
from tilecore.errors import AlignmentError
from tilecore.gate import Gate
from tilecore.ir import Buffer, Var
from tilecore_native.binding import Binder, Call, word_of
from tilecore_native.emitter import Emitter, NotNative
from tilecore_native.launcher import Launcher, divert, specialize
from tilecore_native.views import ArrayView

__all__ = ["ArrayView", "Launcher", "compiled_entry", "entry", "host_entry"]

CALLS_BEFORE_NATIVE = 3


def entry(bind: Binder, launcher: Launcher, gate: Gate | None = None) -> Callable[..., Any]:
    """A callable that checks its arguments, allocates, launches and returns the outputs.

    Its method `behind(gate)` gives another like it, which launches only the calls that the gate admits.
    """
    counts: dict[object, Iterator[int]] = {}
    lock = forking.ProcessLock()

    def put_native(before: functools.partial[Any], kind: object, make: Callable[[Any], Callable[..., Any]]) -> None:
        """Count a call of some kind. Once there are enough, native code for them goes ahead of a partial's target."""
        if next(counts.setdefault(kind, itertools.count(1))) == CALLS_BEFORE_NATIVE:
            with forking.postponed(), lock.held(), contextlib.suppress(NotNative):
                # A partial reads its target and keywords with no lock and no reference, so the old ones must live on.
                before.__setstate__((make(before.func), (), before.keywords, vars(before)))  # type: ignore[attr-defined]

    def misaligned(error: AlignmentError, args: Sequence[Any]) -> Any:
        version, odd = bind.version_for(error), error.positions
        result = version(*args)

        def diversion(fallback: Callable[..., Any]) -> Callable[..., Any]:
            gated = version.behind(gate) if gate else version  # type: ignore[attr-defined]
            return divert(bind.signature, args, odd, gated, fallback)

        put_native(back, (odd, *map(type, args)), diversion)
        return result

    def portable(*args: Any, **keywords: Any) -> Any:
        try:
            call = bind(args, keywords)
        except AlignmentError as error:
            return misaligned(error, args)
        kind = (launcher.run(call), call.device, *map(type, args))
        put_native(front, kind, lambda fallback: specialize(call, args, launcher, fallback, gate))
        return call.result()

    # Callables with no Python frame, whose targets can be replaced. Launchers go in front, and diversions at the back.
    back = functools.partial(gate.around(portable) if gate else portable)
    front = functools.partial(portable)
    attributes = {"behind": functools.partial(entry, bind, launcher), "when_misaligned": bind.when_misaligned}
    front.__setstate__((back, (), None, attributes))  # type: ignore[attr-defined]
    return front


def host_entry(signature: Signature, run: Callable[[dict[Any, Any]], object]) -> Callable[..., Any]:
    """A callable like `entry`'s, for host arrays and a kernel that Python runs by `run(values)`.

    `values` maps each parameter, size and scratch buffer to a Python number, to an `ArrayView`, or to None
    for an unused tensor that the caller left out.
    """
    bind = Binder(signature)

    def interpret(*args: Any, **keywords: Any) -> Any:
        try:
            call = bind(args, keywords)
        except AlignmentError as error:
            return bind.version_for(error)(*args)
        run(call.values)
        return call.result()

    vars(interpret)["when_misaligned"] = bind.when_misaligned
    return interpret


@attrs.frozen
class _MachineCode:
    address: int
    params: Sequence[Buffer | Var]
    fail: Callable[[int], NoReturn]
    context: int
    owner: object

    def run(self, call: Call) -> None:
        function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(self.address)
        words = (ctypes.c_uint64 * len(self.params))(*(word_of(param, call.values) for param in self.params))
        if status := function(self.context, words):
            self.fail(status)

    def emit(self, code: Emitter, call: Call) -> str:
        words = code.slot(8 * len(self.params))
        for index, param in enumerate(self.params):
            code.store("i64", code.word(param), words, 8 * index)
        with code.without_gil():
            return code.call("i64", self.address, f"i64 {self.context}", f"ptr {words}")


def compiled_entry(
    signature: Signature,
    address: int,
    params: Sequence[Buffer | Var],
    fail: Callable[[int], NoReturn],
    *,
    context: int = 0,
    owner: object = None,
) -> Callable[..., Any]:
    """A callable like `entry`'s, for host arrays and machine code: `int64_t f(void *context, uint64_t *words)`.

    The function runs without the GIL. It gets a word for each of `params`: a tensor's address, or a scalar or
    size in the word's low bytes, in its own type. A result other than zero is passed to `fail`, which raises.
    The callable keeps `owner` alive.
    """
    return entry(Binder(signature), _MachineCode(address, tuple(params), fail, context, owner))
