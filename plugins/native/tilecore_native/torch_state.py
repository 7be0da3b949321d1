"""A gate's work in native code: a few loads and calls into torch's libraries, in place of calls into Python.

Torch promises none of the symbols or offsets used here. Each is looked up, and tried on tensors and modes of a known
state. With a build of torch in which any of that fails, the launcher calls the gate's Python methods instead.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilecore.gate import Gate
from tilecore_native import arrays, readers
from tilecore_native.emitter import Emitter, address_of

__all__ = ["advance_versions", "expect_admitted"]

_TLS_MODULE, _TLS_BLOCK = 9, 10  # requests of `dlinfo`
_FIELDS = range(0, 64, 8)  # where a `TensorImpl` has its pointers
_KNOWN_VERSION = 0x7E57ED


class _Torch(NamedTuple):
    """Where torch keeps what a gate asks for."""

    thread_local: int  # `__tls_get_addr`
    included_keys: ctypes.Array[ctypes.c_uint64]  # its argument, for the dispatch keys that this thread has switched on
    inference_key: int  # the bit of those that inference mode changes
    is_profiling: int  # bool ()
    is_grad_enabled: int  # bool ()
    requires_grad: int  # bool (TensorImpl *)
    impl: int  # the offset of a tensor's `TensorImpl *`
    autograd: int  # the offset there of the pointer to autograd's record, which is null if it needs no gradient
    counter: int  # the offset there of the pointer to its version counter, which is null for an inference tensor
    version: int  # the offset of the count in that


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _find_autograd(torch: Any) -> int:
    """A tensor gets its record when it first needs a gradient."""
    with torch.inference_mode(False):
        tensor = torch.zeros(1, device="cpu")
        nulls = [k for k in _FIELDS if not _word(tensor._cdata + k)]
        tensor.requires_grad_()
    [offset] = [k for k in nulls if _word(tensor._cdata + k)]
    return offset


def _find_version(torch: Any) -> tuple[int, int]:
    """`detach()` shares a tensor's version counter, `data` has a new one, and an inference tensor has none."""
    with torch.inference_mode(False):
        tensor = torch.zeros(1, device="cpu")
        twin, stranger = tensor.detach(), tensor.data
    with torch.inference_mode():
        uncounted = torch.zeros(1, device="cpu")
    words = {k: [_word(each._cdata + k) for each in (tensor, twin, stranger, uncounted)] for k in _FIELDS}
    [counter] = [k for k, (own, shared, other, none) in words.items() if own == shared != other and own > none == 0]
    torch._C._autograd._unsafe_set_version_counter((tensor,), (_KNOWN_VERSION,))
    [version] = [k for k in (8, 12, 16) if ctypes.c_uint32.from_address(words[counter][0] + k).value == _KNOWN_VERSION]
    return counter, version


def _find_included_keys(c10: ctypes.CDLL, torch: Any) -> tuple[int, ctypes.Array[ctypes.c_uint64], int]:
    process, module, block = ctypes.CDLL(None), ctypes.c_size_t(), ctypes.c_void_p()
    here = address_of(c10["_ZN3c104impl26raw_local_dispatch_key_setE"])
    for request, answer in (_TLS_MODULE, module), (_TLS_BLOCK, block):
        if process.dlinfo(ctypes.c_void_p(c10._handle), request, ctypes.byref(answer)) or not answer.value:
            raise LookupError(request)
    index = (ctypes.c_uint64 * 2)(module.value, here - (block.value or 0))
    locate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("__tls_get_addr", process))
    with torch.inference_mode(False):
        idle = _word(here)
        with torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.FuncTorchBatched):
            busy = _word(here)
    with torch.inference_mode():
        inferring = _word(here) ^ idle
    if locate(index) != here or not (busy ^ idle) & ~inferring or inferring.bit_count() != 1:
        raise LookupError("the dispatch keys")
    return address_of(locate), index, inferring


@functools.cache
def _torch() -> _Torch | None:
    """It is first asked after a call that the gate admitted, so no mode sees the trials."""
    torch = sys.modules["torch"]
    try:
        folder = os.path.join(os.path.dirname(torch.__file__ or ""), "lib")
        c10, cpu = (ctypes.CDLL(f"{folder}/{name}.so", os.RTLD_NOLOAD) for name in ("libc10", "libtorch_cpu"))
        example = torch.zeros(1, device="cpu")
        return _Torch(
            *_find_included_keys(c10, torch),
            address_of(cpu["_ZN5torch8profiler4impl15profilerEnabledEv"]),
            address_of(c10["_ZN3c108GradMode10is_enabledEv"]),
            address_of(c10["_ZNK3c1010TensorImpl13requires_gradEv"]),
            readers.offset_of(example._cdata, id(example), type(example).__basicsize__),
            _find_autograd(torch),
            *_find_version(torch),
        )
    except (AttributeError, LookupError, OSError, TypeError, ValueError):
        return None


def _tensors(args: Sequence[Any], positions: Sequence[int]) -> list[int]:
    return [k for k in positions if arrays.library_of(args[k]) is arrays.TORCH]


def _call_with_arguments(code: Emitter, function: Any) -> str:
    """Call Python with the launcher's own arguments. The result may only be compared."""
    result = code.python(
        "ptr", "PyObject_Vectorcall", f"ptr {code.constant(function)}", "ptr %args, i64 %count, ptr null"
    )
    code.python("void", "Py_DecRef", f"ptr {result}")
    return result


def _is_true(code: Emitter, function: int, *args: str) -> str:
    return code.let(f"icmp ne i8 {code.call('i8', function, *args)}, 0")


def expect_admitted(code: Emitter, gate: Gate, args: Sequence[Any]) -> None:
    """Go on only if the gate would admit the call, whose arguments are known to have the types of `args`."""
    if not _tensors(args, range(len(args))):
        return
    if (torch := _torch()) is None:
        code.expect("eq", "ptr", _call_with_arguments(code, gate.admits), code.constant(True))
        return
    keys = code.load("i64", code.call("ptr", torch.thread_local, f"ptr {code.memory(torch.included_keys)}"))
    code.expect("eq", "i64", code.let(f"or i64 {keys}, {torch.inference_key}"), torch.inference_key)
    code.expect("eq", "i1", _is_true(code, torch.is_profiling), 0)
    if not (inputs := _tensors(args, gate.differentiable)):
        return
    impls, records = [code.load("ptr", code.load("ptr", "%args", 8 * k), torch.impl) for k in inputs], "0"
    for impl in impls:
        records = code.let(f"or i64 {records}, {code.load('i64', impl, torch.autograd)}")
    minds = code.let(f"icmp ne i8 {code.load('i8', code.memory(gate.minds_gradients))}, 0")
    with code.when(code.let(f"and i1 {minds}, {code.let(f'icmp ne i64 {records}, 0')}")):
        with code.when(_is_true(code, torch.is_grad_enabled)):
            for impl in impls:
                code.expect("eq", "i1", _is_true(code, torch.requires_grad, f"ptr {impl}"), 0)
        names = vars(sys.modules["torch"].autograd.forward_ad), "_current_level"
        level = code.python("ptr", "PyDict_GetItemWithError", *(f"ptr {code.constant(each)}" for each in names))
        code.expect("eq", "ptr", level, code.constant(-1))


def advance_versions(code: Emitter, gate: Gate, args: Sequence[Any]) -> None:
    """Do what `gate.launched` does."""
    if not (written := _tensors(args, gate.written)):
        return
    if (torch := _torch()) is None:
        _call_with_arguments(code, gate.launched)
        return
    for k in written:
        impl = code.load("ptr", code.load("ptr", "%args", 8 * k), torch.impl)
        counter = code.load("ptr", impl, torch.counter)
        with code.when(code.let(f"icmp ne ptr {counter}, null")):
            code.let(f"atomicrmw add ptr {code.at(counter, torch.version)}, i32 1 monotonic")
