"""Eager functions, which are kernels themselves and take compile-time values beside their tensors.

One is run twice. The first run stops once the annotations have been seen, and tells where each `T.const` size
is found among the arguments. The second, with those sizes as integers, traces the kernel.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import types
import typing
from collections.abc import Mapping
from typing import Any

import attrs

from tilecore import ir
from tilecore.errors import TileError
from tilecore.language import control, signatures
from tilecore.language.builder import Builder, ReachedLaunch, tracing
from tilecore.language.functions import Frame, builder_for, finish
from tilecore.language.rewrite import own_nodes
from tilecore.language.scopes import Rewritten
from tilecore.language.sources import Source
from tilecore.language.values import Value, dtype

_PYTHON_TYPES = ("int", "float", "bool", "str")


@functools.lru_cache(maxsize=1024)
def _survey(source: Source) -> tuple[bool, frozenset[str], frozenset[str]]:
    """Whether a function's own body launches, which names it annotates with no value, and which it tests for None."""
    tree, launches, annotated, tested = source.parse(), False, set(), set()
    for node in own_nodes(tree.body):
        match node:
            case ast.AnnAssign(ast.Name(name), annotation, None) if ast.unparse(annotation) not in _PYTHON_TYPES:
                annotated.add(name)
            case ast.withitem(ast.Call(ast.Attribute(attr=name) | ast.Name(name))) if name.endswith("Kernel"):
                launches = True
    for node in ast.walk(tree):
        match node:
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                tested.add(name)
            case ast.AnnAssign(ast.Name(name), ast.BinOp(_, ast.BitOr(), ast.Constant(None)), None):
                tested.add(name)
    return launches, frozenset(annotated), frozenset(tested)


def _without_none(annotation: Any) -> Any:
    """The `X` of `X | None`, or else the annotation itself."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        others = [part for part in typing.get_args(annotation) if part is not type(None)]
        return others[0] if len(others) == 1 else annotation
    return annotation


def _is_run_time(annotation: Any) -> bool:
    return isinstance(annotation, signatures.Tensor | ir.DType | Value) or annotation is signatures.Tensor


def strides_of(array: Any) -> tuple[int, ...]:
    """An argument's strides, in elements."""
    return tuple(array.stride() if hasattr(array, "stride") else (step // array.itemsize for step in array.strides))


@attrs.frozen
class Place:
    """Where a size is found: an extent or a stride of a parameter."""

    param: str
    axis: int
    is_stride: bool
    packing: int  # elements in each of the argument's items

    def read(self, array: Any) -> int:
        try:
            return int((strides_of(array) if self.is_stride else array.shape)[self.axis]) * self.packing
        except (AttributeError, IndexError):
            got = f"one of shape {tuple(array.shape)}" if hasattr(array, "shape") else repr(array)
            raise TileError(f"`{self.param}` must be an array of more than {self.axis} axes, but is {got}") from None


class _Undeclared:
    """What a tensor parameter's name holds above its annotation. It has only the argument's `dtype`."""

    def __init__(self, name: str, example: Any, typed: set[str]) -> None:
        self._name, self._example, self._typed = name, example, typed

    @property
    def dtype(self) -> ir.DType:
        self._typed.add(self._name)
        if not hasattr(self._example, "dtype"):
            got = "none was given" if self._example is None else f"it is a {type(self._example).__name__}"
            raise TileError(f"`{self._name}.dtype` is the type of the array that is passed for it, but {got}")
        return dtype(self._example.dtype)

    def _refuse(self, *_: Any) -> Any:
        raise TileError(f"`{self._name}` is used above its annotation, where only `{self._name}.dtype` is known")

    __getattr__ = __getitem__ = __setitem__ = _refuse


class _EagerFrame(Frame):
    awaited: set[str]
    absent: list[str]

    def declare(self, name: str, annotation: control.Thunk) -> None:
        if name not in self.awaited:
            return
        if name not in self.absent:
            self.bind(name, signatures.declare(name, _without_none(annotation())))
        elif self.builder.constants is None:  # to learn which sizes only this tensor has
            with contextlib.suppress(AttributeError):  # its annotation may ask None for a `dtype`
                signatures.declare(name, _without_none(annotation()))
        self.awaited.remove(name)
        if not self.awaited and self.builder.constants is None:
            raise ReachedLaunch


class EagerFunction:
    """Traces a function as an eager one. `is_eager` says whether it is one."""

    def __init__(self, rewritten: Rewritten) -> None:
        self.rewritten = rewritten
        launches, annotated, tested = _survey(rewritten.source)
        self._in_body = annotated & set(rewritten.signature.parameters)
        self._annotations = {}
        for name in rewritten.signature.parameters:
            with contextlib.suppress(NameError, AttributeError):  # a postponed annotation may be for type checkers
                self._annotations[name] = rewritten.annotation(name, {})
        unions = {name for name, found in self._annotations.items() if _without_none(found) is not found}
        for name in unions:  # `T.int32 | None` stays a compile-time value, like any other annotation of Python's
            if _is_run_time(inner := _without_none(self._annotations[name])) and not isinstance(inner, ir.DType):
                self._annotations[name] = inner
        typed = {name for name, annotation in self._annotations.items() if _is_run_time(annotation)}
        #: The parameters that are passed at each call, in order. All others are compile-time values.
        self.run_time = tuple(name for name in rewritten.signature.parameters if name in typed | self._in_body)
        tensors = [name for name in typed if not isinstance(self._annotations[name], ir.DType)]
        self.is_eager = bool(launches or self._in_body or tensors)
        #: The parameters annotated with a bare `T.Tensor`, which take their shape and type from the argument.
        self.unshaped = tuple(
            n for n in self.run_time if self._annotations.get(n) is signatures.Tensor and n not in self._in_body
        )
        #: The parameters that hold None, and that the kernel does not take, in a call that passes None for them.
        self.optional = tuple(name for name in self.run_time if name in {*tested, *unions, *self.unshaped})
        #: The parameters whose arguments' `dtype` a trace has read. Tracing adds to it.
        self.typed: set[str] = set()

    def absent(self, arguments: Mapping[str, Any]) -> list[str]:
        return [name for name in self.optional if arguments.get(name, True) is None]

    def _run(self, builder: Builder, arguments: Mapping[str, Any]) -> Any:
        frame = _EagerFrame(self.rewritten, builder)
        frame.awaited = set(self._in_body)
        frame.absent = self.absent(arguments)
        for name in self.rewritten.signature.parameters:
            builder.loc = self.rewritten.source.parameters.get(name, builder.origin)
            if name in frame.absent:
                frame.bind(name, None)
            elif name in self._in_body:
                frame.bind(name, _Undeclared(name, arguments.get(name), self.typed))
            elif name in self.unshaped and hasattr(arguments.get(name), "shape"):
                example = arguments[name]
                frame.bind(name, signatures.declare(name, signatures.Tensor(tuple(example.shape), example.dtype)))
            elif name in self.run_time:
                frame.bind(name, signatures.declare(name, self._annotations[name]))
            elif arguments.get(name, inspect.Parameter.empty) is inspect.Parameter.empty:
                raise TileError(f"`{builder.name}` needs a value for its compile-time parameter `{name}`")
            else:
                frame.bind(name, arguments[name])
        return frame.run()

    def places(self, arguments: Mapping[str, Any]) -> dict[str, list[Place]]:
        """Where each `T.const` size is found, given the compile-time values."""
        builder = builder_for(self.rewritten)
        builder.constants = None
        with tracing(builder), contextlib.suppress(ReachedLaunch):
            if self._in_body:
                self._run(builder, arguments)
        found: dict[str, list[Place]] = {name: [] for name in builder.sought}
        for name, param in builder.params.items():
            if isinstance(param, ir.Buffer):
                rank = len(param.shape)
                for k, size in enumerate(param.shape + (param.strides or ())):
                    if isinstance(size, ir.Var) and builder.sought.get(size.name) is size:
                        packing = 2 if param.dtype.bits == 4 and (k == rank - 1 or rank <= k < 2 * rank - 1) else 1
                        found[size.name].append(Place(name, k % rank, k >= rank, packing))
        return found

    def trace(self, arguments: Mapping[str, Any], constants: dict[str, int]) -> tuple[ir.Kernel, tuple[str, ...]]:
        """The kernel, and the names of the arguments that it takes."""
        builder = builder_for(self.rewritten)
        builder.constants = constants
        with tracing(builder):
            kernel = finish(builder, list(self.run_time), self._run(builder, arguments))
        return kernel, tuple(name for name in self.run_time if name in builder.params)
