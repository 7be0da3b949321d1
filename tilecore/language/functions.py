"""Traced functions: `prim_func`, `macro`, and the frame that their rewritten bodies run against."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from tilecore import ir
from tilecore.errors import TileError
from tilecore.language import control, loops, maths, signatures, values
from tilecore.language.arrays import Array, Element, Variable
from tilecore.language.builder import Builder, Kind, current, emit, tracing
from tilecore.language.limits import MAX_NESTING
from tilecore.language.names import Names
from tilecore.language.scopes import Rewritten
from tilecore.language.tiles import Expression
from tilecore.language.values import Value


class _Targets:
    def __init__(self, names: Names) -> None:
        self._names = names

    def __setitem__(self, name: str, value: Any) -> None:
        self._names.bind(name, value)


class Frame(Names):
    """One run of a rewritten function. `rewrite` says which statement calls which method."""

    Branch, Iteration, FOREVER = control.Branch, control.Iteration, control.FOREVER
    both, either = staticmethod(control.both), staticmethod(control.either)
    negation, choose = staticmethod(control.negation), staticmethod(control.choose)
    chain, contains, check = staticmethod(control.chain), staticmethod(control.contains), staticmethod(control.check)
    compare = staticmethod(control.compare)

    def __init__(self, function: Rewritten, builder: Builder) -> None:
        super().__init__(builder)
        self.function = function
        self.targets = _Targets(self)
        self._entry = builder.block

    @property
    def visible(self) -> frozenset[str]:
        """The names that a function defined in this one may read."""
        parent = self.function.parent
        return self.function.local_names | (parent.visible if parent else frozenset())

    def owner(self, name: str) -> Frame:
        frame: Frame = self.function.parent
        return frame if name in frame.function.local_names else frame.owner(name)

    def at(self, line: int) -> None:
        self.begin_statement(ir.Loc(self.function.source.loc.file, line))

    def assigned(self, name: str, value: Any) -> Any:
        self[name] = value
        return self[name]

    def typed(self, annotation: control.Thunk, value: Any) -> Any:
        """The value of `x: T.int32 = value`. As in Python, any other annotation has no effect."""
        try:
            dtype = annotation()
        except NameError:
            return value
        is_value = isinstance(value, Expression) or (values.is_scalar(value) and not self.declares(value))
        is_cast = isinstance(dtype, ir.DType) and is_value
        return values.cast(value, dtype) if is_cast else value

    def declare(self, name: str, annotation: control.Thunk) -> None:
        """An annotation with no value, which only an eager function acts on."""

    @staticmethod
    def fold(first: Any, *links: Any) -> Any:
        """A chain of binary operations, given as its first operand and then each operator with its right operand."""
        for operate, right in zip(links[::2], links[1::2], strict=True):
            first = operate(first, right)
        return first

    def run(self) -> Any:
        """Trace the function's body, whose parameters have been bound."""
        builder, caller = self.builder, self.builder.function
        builder.function = self.function.function
        builder.watch(builder.function, None, builder.root)
        try:
            return self.function.run(self)
        finally:
            builder.function = caller

    def call_range(self, function: Any, *args: Any) -> Any:
        return loops.serial(*args) if function is range else function(*args)

    def call_lazily(self, function: Any, test: Any, if_true: control.Thunk, if_false: control.Thunk) -> Any:
        if function is maths.if_then_else and isinstance(test, Value) and control.run_time_test(test) is not None:
            return control.choose(test, if_true, if_false, takes_tiles=True)
        return function(test, if_true(), if_false())

    def _is_conditional(self) -> bool:
        return any(
            block.kind is not Kind.LAUNCH for block in set(self.builder.block.outwards()) - set(self._entry.outwards())
        )

    def may_return(self, has_value: bool) -> bool:
        """Trace a `return`, and say whether Python should take it too."""
        if not self._is_conditional():
            return True
        if has_value or self._entry is not self.builder.root or self.builder.in_parallel:
            raise TileError("cannot return from inside a run-time branch or loop; set a T.alloc_var, and return that")
        emit(ir.Jump("return"))
        return False

    def may_raise(self) -> None:
        if self._is_conditional():
            raise TileError("a kernel cannot raise an exception at run time; use T.device_assert")


def builder_for(function: Rewritten) -> Builder:
    return Builder(function.function.__name__, function.source.loc)


def finish(builder: Builder, order: list[str], returned: Any) -> ir.Kernel:
    """The traced kernel, with its parameters in the given order, followed by what the function returned."""
    results = [] if returned is None else list(returned) if isinstance(returned, tuple | list) else [returned]
    outputs = [result.buffer if isinstance(result, Array) else None for result in results]
    if any(output not in builder.outputs for output in outputs) or len(set(outputs)) < len(outputs):
        raise TileError("a kernel can return only tensors made by T.empty, each of them once")
    if missing := [buffer for buffer in builder.outputs if buffer not in outputs]:
        raise TileError(f"`{missing[0].name}` is made by T.empty, so it must be returned", missing[0].loc)
    params = (*(builder.params[name] for name in order if name in builder.params), *builder.outputs)
    indices = tuple(params.index(output) for output in outputs)
    launches, scratch, configs = tuple(builder.launches), tuple(builder.scratch), ir.FrozenMap(builder.configs)
    return ir.Kernel(builder.name, params, launches, indices, scratch, configs=configs, loc=builder.origin)


def prim_func(function: Callable[..., Any]) -> ir.Kernel:
    """Trace a function whose parameters are annotated as tensors or scalars."""
    rewritten = Rewritten(function)
    builder = builder_for(rewritten)
    with tracing(builder):
        frame, known = Frame(rewritten, builder), dict[str, Any]()
        for name in rewritten.signature.parameters:
            builder.loc = rewritten.source.parameters.get(name, builder.origin)
            known[name] = signatures.declare(name, rewritten.annotation(name, known))
            frame.bind(name, known[name])
        return finish(builder, list(known), frame.run())


def _is_reference(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return annotation.partition("[")[0].rpartition(".")[2] == "Ref"
    return annotation is signatures.Ref or isinstance(annotation, signatures.Ref)


class macro:
    """A function that is traced into each place that calls it. Buffers pass by reference, scalars by value."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._rewritten = Rewritten(function)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _arguments(self, given: inspect.BoundArguments) -> Mapping[str, Any]:
        given.apply_defaults()
        arguments = dict(given.arguments)
        for name, value in arguments.items():
            if _is_reference(given.signature.parameters[name].annotation) and not isinstance(value, Array):
                if not isinstance(value, Element) or value.is_named:
                    raise TileError(f"`{name}` is a T.Ref, so it needs a variable made by T.alloc_var, or an element")
                arguments[name] = Variable(value.array, value.indices)
            elif isinstance(value, Variable):
                arguments[name] = value.read()
        return arguments

    def __call__(self, *args: Any, **named: Any) -> Any:
        builder = current()
        if builder.macro_depth >= MAX_NESTING:
            raise TileError(f"macros call each other more than {MAX_NESTING} deep")
        frame, loc = Frame(self._rewritten, builder), builder.loc
        for name, value in self._arguments(self._rewritten.signature.bind(*args, **named)).items():
            frame.bind(name, value)
        builder.count_step()
        builder.macro_depth += 1
        result = frame.run()
        builder.macro_depth -= 1
        builder.move_to(loc)
        return result
