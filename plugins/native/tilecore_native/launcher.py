"""The native launcher: a Python builtin, made by LLVM, that checks a call, allocates and launches.

It is made from one call that Python has checked, for calls whose arguments have the same Python types and device.
Addresses, shapes and scalars may differ, and are held to the whole contract. It refuses nothing itself: it hands
any call that fails a check to a fallback, which runs it or says what is wrong.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NoReturn, Protocol

from tilecore.backend import Signature
from tilecore.gate import Gate
from tilecore.ir import Buffer, Var
from tilecore_native import arrays, contract, readers, torch_state
from tilecore_native.binding import Call
from tilecore_native.emitter import Emitter, NotNative

__all__ = ["Launcher", "specialize"]

_NAME = b"launch"
_FAST_CALL_WITH_KEYWORDS = 0x82
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Launcher(Protocol):
    """How a backend starts a kernel, once a call is checked and its outputs exist."""

    def run(self, call: Call) -> Hashable:
        """Start the kernel. Calls for which this returns different values each get native code of their own."""

    def emit(self, code: Emitter, call: Call) -> str:
        """Write native code that does what `run` does for calls like this one, and return its i64 status."""

    def fail(self, status: int) -> NoReturn:
        """Raise the error for a status other than zero."""


def specialize(
    call: Call, args: Sequence[Any], launcher: Launcher, fallback: Callable[..., Any], gate: Gate | None = None
) -> Callable[..., Any]:
    """A launcher for calls like this one, which `gate` has admitted. It raises `NotNative` if there can be none."""
    code = Emitter()
    code.kept.append(launcher)
    made = {tensor: code.slot() for tensor in call.contract.allocated}
    for slot in made.values():
        code.store("ptr", "null", slot)
    values = _expect_types(code, args)
    if gate:
        torch_state.expect_admitted(code, gate, args)
    _read_arguments(code, call, args, values)
    _check(code, call.contract)
    for tensor, slot in made.items():
        _allocate(code, call, tensor, slot)
    if call.device != arrays.HOST:
        _find_stream(code, call, args)
    status = launcher.emit(code, call)
    if gate:
        torch_state.advance_versions(code, gate, args)
    _finish(code, status, launcher, list(made.values()), len(call.outputs))

    code.do("fallback:")
    code.python("void", "PyErr_Clear")
    _release(code, list(made.values()))
    _forward(code, fallback)
    return _load(code)


def divert(
    signature: Signature,
    args: Sequence[Any],
    misaligned: Collection[int],
    version: Callable[..., Any],
    fallback: Callable[..., Any],
) -> Callable[..., Any]:
    """Native code that hands `version` the calls like this one in which just the same arguments are misaligned."""
    code = Emitter()
    values = _expect_types(code, args)
    for position, (param, example) in enumerate(zip(signature.inputs, args, strict=True)):
        if isinstance(param, Buffer) and param in signature.alignments and example is not None:
            address = readers.read_array(code, values[position], example, written=False).address
            offset = code.let(f"and i64 {address}, {signature.alignments[param] - 1}")
            code.expect("ne" if position in misaligned else "eq", "i64", offset, 0)
    _forward(code, version)
    code.do("fallback:")
    code.python("void", "PyErr_Clear")
    _forward(code, fallback)
    return _load(code)


def _expect_types(code: Emitter, args: Sequence[Any]) -> list[str]:
    """Go on only with arguments of the types of these. Returns the pointers to them."""
    code.expect("eq", "i64", "%count", len(args))
    code.expect("eq", "ptr", "%keywords", "null")
    values = [code.load("ptr", "%args", 8 * index) for index in range(len(args))]
    for value, example in zip(values, args, strict=True):
        readers.expect_type(code, value, example)
    return values


def _forward(code: Emitter, function: Callable[..., Any]) -> None:
    forwarded = ("ptr %args", "i64 %count", "ptr %keywords")
    code.do(f"ret ptr {code.python('ptr', 'PyObject_Vectorcall', f'ptr {code.constant(function)}', *forwarded)}")


def _read_arguments(code: Emitter, call: Call, args: Sequence[Any], values: Sequence[str]) -> None:
    rules = call.contract
    for param, example, value in zip(rules.inputs, args, values, strict=True):
        if isinstance(param, Var) and not arrays.is_array(example):
            code.words[param] = readers.read_scalar(code, value, example, param)
        elif example is None:
            code.words[param] = "0"
        elif isinstance(param, Var) and param.dtype != "handle":
            raise NotNative
        else:
            fields = readers.read_array(code, value, example, param in rules.signature.written)
            code.words[param] = fields.address
            if isinstance(param, Buffer):
                seen = rules.seen[param]
                code.words[seen.address] = fields.address
                code.words.update(zip(seen.shape + seen.strides, fields.shape + fields.strides, strict=True))


def _check(code: Emitter, rules: contract.Contract) -> None:
    for step in rules.steps:
        if isinstance(step, contract.Bind):
            code.words[step.var] = code.value(step.value)
        else:
            code.require(code.holds(step.condition))
    for precondition in rules.signature.preconditions:
        code.require(code.holds(precondition.condition))
    for tensor in rules.signature.non_overlapping:
        code.require(code.holds(rules.geometry[tensor].is_nested))
    for written, other in rules.disjoint_pairs:
        code.require(code.holds(rules.plainly_compatible(written, other)))


def _format(code: Emitter, text: str) -> str:
    return f"ptr {code.memory(ctypes.create_string_buffer(text.encode()))}"


def _allocate(code: Emitter, call: Call, tensor: Buffer, slot: str) -> None:
    if tensor.strides or call.library is arrays.FOREIGN:
        raise NotNative
    geometry = call.contract.geometry[tensor]
    allocator = call.library.allocator(tensor.dtype, call.device, geometry.alignment)
    extents = [f"i64 {code.value(n)}" for n in contract.stored_shape(tensor, geometry.shape)]
    spec = _format(code, f"(({'L' * len(extents)}))")
    array = code.python(
        "ptr (ptr, ptr, ...)", "PyObject_CallFunction", f"ptr {code.constant(allocator)}", spec, *extents
    )
    code.store("ptr", array, slot)
    code.expect("ne", "ptr", array, "null")
    example = call.values[tensor].owner
    readers.expect_type(code, array, example)
    code.words[tensor] = readers.read_array(code, array, example, written=False).address


def _find_stream(code: Emitter, call: Call, args: Sequence[Any]) -> None:
    """Go on only if the libraries of all the arrays have one current stream. Python orders those that differ."""
    slot, device = code.slot(), [f"i32 {number}" for number in call.device]

    def ask(function: int) -> str:
        code.expect("eq", "i32", code.call("i32", function, *device, f"ptr {slot}"), 0)
        return code.load("ptr", slot)

    given = (call.example, *filter(arrays.is_array, args))
    first, *others = dict.fromkeys(readers.exchange_of(array).current_stream for array in given)
    code.stream = ask(first)
    for function in others:
        code.expect("eq", "ptr", ask(function), code.stream)


def _release(code: Emitter, slots: list[str]) -> None:
    for slot in slots:
        code.python("void", "Py_DecRef", f"ptr {code.load('ptr', slot)}")


def _finish(code: Emitter, status: str, launcher: Launcher, made: list[str], outputs: int) -> None:
    result = code.slot()
    with code.when(code.let(f"icmp eq i64 {status}, 0")):
        spec = _format(code, f"[{'O' * outputs}]" if outputs > 1 else "O" * outputs)
        objects = [f"ptr {code.load('ptr', slot)}" for slot in made[:outputs]]
        code.store("ptr", code.python("ptr (ptr, ...)", "Py_BuildValue", spec, *objects), result)
    with code.when(code.let(f"icmp ne i64 {status}, 0")):
        arguments = (f"ptr {code.constant(launcher.fail)}", _format(code, "L"), f"i64 {status}")
        code.store("ptr", code.python("ptr (ptr, ptr, ...)", "PyObject_CallFunction", *arguments), result)
    _release(code, made)
    code.do(f"ret ptr {code.load('ptr', result)}")


def _load(code: Emitter) -> Callable[..., Any]:
    from tilecore_native import jit  # LLVM takes long to load, and a kernel that runs once needs none of it

    body = "\n".join([*code.slots, *code.lines])
    text = f"define ptr @launch(ptr %self, ptr %args, i64 %count, ptr %keywords) {{\n{body}\n}}"
    loaded = jit.compile_and_load(text, ["launch"])
    name = ctypes.cast(ctypes.c_char_p(_NAME), ctypes.c_void_p).value
    # A `PyMethodDef`. As bytes within a tuple, it outlasts the function even when a cycle is collected.
    definition = struct.pack("PPiP", name, loaded["launch"], _FAST_CALL_WITH_KEYWORDS, 0)
    function: Callable[..., Any] = _new_builtin(definition, (definition, loaded, code.kept), None)
    return function
