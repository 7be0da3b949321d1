"""The `jit` decorator: kernels that are compiled when first asked for, and remembered while their inputs hold."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, overload

import attrs

from tilecore import gate, ir, loading
from tilecore.backend import Signature
from tilecore.compiled import CompiledKernel
from tilecore.compiler import compile_with
from tilecore.context import Target
from tilecore.errors import TileError
from tilecore.gradients import Gradient, Names, Request
from tilecore.language.eager import EagerFunction, Place, strides_of
from tilecore.language.scopes import Rewritten
from tilecore.language.sources import SourceError
from tilecore.memo import Memo
from tilecore.options import CompileOptions
from tilecore.specializations import Specializations
from tilecore.targets import dlpack_type_of

_MISSING = inspect.Parameter.empty


def _binder(function: Any, signature: inspect.Signature) -> Callable[..., tuple[Any, ...]]:
    """A function of the same parameters that returns their values, ten times as fast as `Signature.bind`."""
    given = signature.parameters.values()
    bare = [p.replace(annotation=_MISSING, default=_MISSING) for p in given]
    binder = eval(f"lambda {str(inspect.Signature(bare))[1:-1]}: ({''.join(f'{p.name}, ' for p in given)})", {})
    defaults = [p for p in given if p.default is not _MISSING]
    binder.__defaults__ = tuple(p.default for p in defaults if p.kind is not p.KEYWORD_ONLY)
    binder.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is p.KEYWORD_ONLY}
    binder.__qualname__ = getattr(function, "__qualname__", "function")
    return binder  # type: ignore[no-any-return]


def _picker(positions: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _tuple_of(parts: Sequence[str], **names: Any) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """A function of `given` that evaluates these expressions, with no loop to pay for."""
    return eval(f"lambda given: ({''.join(f'{part}, ' for part in parts)})", names)  # type: ignore[no-any-return]


def bound(function: Callable[..., Any], instance: Any) -> Any:
    """What `__get__` returns for a function in a class's body. Dynamo can trace a partial, but not a new method."""
    if instance is None:
        return function
    return functools.partial(function, instance) if gate.is_dynamo_tracing() else types.MethodType(function, instance)


class JitFunction:
    """A lazy function: calling it returns the compiled kernel for its arguments.

    `function`, `options` and `signature` say what was decorated; `run_time` names the parameters that are passed
    to the kernel, of which a lazy function has none.
    """

    is_eager = False
    run_time: tuple[str, ...] = ()
    unshaped: tuple[str, ...] = ()

    def __init__(self, function: Callable[..., Any], options: CompileOptions, rewritten: Rewritten | None) -> None:
        """`rewritten` is None for a function whose source cannot be read, which a lazy one can do without."""
        functools.update_wrapper(self, function, updated=())
        self.function, self.options, self._rewritten = function, options, rewritten
        self.signature = inspect.signature(function)
        self.names = list(self.signature.parameters)
        self._bind = _binder(function, self.signature)
        self._backward: Request | None = None
        self._autograd: Callable[[CompiledKernel], Callable[..., Any]] | None = None
        self._warned: set[bool] = set()
        self._forget()

    def _forget(self) -> None:
        names = [name for name in self.signature.parameters if name not in self.run_time]
        annotated = self._rewritten.source.annotated_names if self._rewritten else ()
        self._known = Specializations(self.function, names, annotated, self.options)
        self._calls: Memo[Any, Any] = Memo()
        #: What `torch.compile` guards on, for the calls that it has traced.
        self.watched = types.SimpleNamespace()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return bound(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined, no-any-return]

    def with_options(self, **changes: Any) -> JitFunction:
        """The same function under other options, with nothing remembered."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), options=attrs.evolve(self.options, **changes))
        twin._forget()
        return twin

    def register_backward(self, backward: Callable[..., Any], *, saved: Names = None, wrt: Names = None) -> None:
        """Give each kernel that the function compiles from now on a gradient, as `CompiledKernel`'s method does.

        For an eager function, `saved` may also name compile-time parameters. For a lazy one, `backward` is lazy too:
        it is called with this function's arguments, and returns the backward kernel.
        """
        self._backward, self._autograd = Request(backward, saved, wrt), None
        self._forget()

    def with_autograd(self, make: Callable[[CompiledKernel], Callable[..., Any]]) -> JitFunction:
        """The same function, each of whose kernels has been through `CompiledKernel.with_autograd`."""
        twin = self.with_options()
        twin._backward, twin._autograd = None, make
        return twin

    def state(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> Callable[[], int]:
        """A function whose result differs whenever this call would get another specialisation."""
        values = self._bind(*args, **named)
        return lambda: self._known.find(values).serial

    def get_tir(self, *args: Any, **named: Any) -> ir.Kernel:
        """The traced program for these arguments."""
        with self._rewritten.running_plainly() if self._rewritten else contextlib.nullcontext():
            traced = self.function(*args, **named)
        if not isinstance(kernel := getattr(traced, "kernel", traced), ir.Kernel):
            raise TileError(
                f"`{self._bind.__qualname__}` must return a @T.prim_func, or hold a T.Kernel block itself, "
                f"but it returned {traced!r}"
            )
        return kernel

    def trace(self, *args: Any, **named: Any) -> tuple[ir.Kernel, CompileOptions, tuple[Any, ...] | None]:
        """What a call would compile, under what options, and the arguments, if it has them all, for the kernel."""
        return self.get_tir(*args, **named), attrs.evolve(self.options, target=self.options.resolved_target()), None

    def compile(self, *args: Any, **named: Any) -> CompiledKernel:
        """The compiled kernel for these arguments."""
        values = self._bind(*args, **named)
        specialization = self._known.find(values)

        def build() -> CompiledKernel:
            with self._known.tracing(specialization, values):
                kernel = self.get_tir(*args, **named)
            self._known.count_compile(specialization, {})
            compiled, backward = compile_with(kernel, self.options), None
            if lazy := self._backward:
                request = attrs.evolve(lazy, function=lambda *given: lazy.function(*args, **named)(*given))
                backward = request.resolve(compiled.signature)
            compiled.gradient = Gradient(backward, self._warned)
            return compiled.with_autograd(self._autograd) if self._autograd else compiled

        return self._known.remembered((specialization,), build)  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **named: Any) -> Any:
        if gate.is_traced(args, named):
            return loading.torch_ops.call_function(self, args, named)
        return self._call(args, named)

    def _call(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return self.compile(*args, **named)

    def get_kernel_source(self, *args: Any, **named: Any) -> str:
        return self.compile(*args, **named).get_kernel_source()


class EagerJitFunction(JitFunction):
    """An eager function: calling it compiles if need be, runs the kernel and returns its outputs."""

    is_eager = True

    def __init__(self, function: Callable[..., Any], options: CompileOptions, eager: EagerFunction) -> None:
        if options.out_idx:
            raise TileError(f"`{function.__name__}` is eager, so it takes no out_idx: make outputs with T.empty")
        self._eager, self.run_time, self.unshaped = eager, eager.run_time, eager.unshaped
        super().__init__(function, options, eager.rewritten)
        self._settings = _picker([k for k, name in enumerate(self.names) if name not in eager.run_time])
        self._absent = _tuple_of([f"given[{self.names.index(name)}] is None" for name in eager.optional])

    def split(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments that were given, and the keywords that name no parameter and so may name sizes."""
        given = self.signature.bind_partial(*args, **{k: v for k, v in named.items() if k in self.names})
        omitted = [name for name in self._eager.optional if name not in given.arguments]
        given.apply_defaults()
        arguments = given.arguments
        is_by_sizes = not any(hasattr(arguments.get(name), "shape") for name in self.run_time)
        if is_by_sizes and not arguments.keys() >= set(self.run_time):  # no tensor was given, so none was left out
            arguments = {name: value for name, value in arguments.items() if name not in omitted}
        return arguments, {k: v for k, v in named.items() if k not in self.names}

    def _values(self, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """The compile-time values."""
        return self._settings(tuple(arguments.get(name, _MISSING) for name in self.names))

    def _forms(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """What a trace reads of run-time arguments: which are None, some types, and a bare `T.Tensor`'s shape."""
        arrays = {name: arguments[name] for name in self.run_time if hasattr(arguments.get(name), "shape")}
        forms: dict[str, Any] = dict.fromkeys(self._eager.absent(arguments))
        for name, array in arrays.items():
            if name in self.unshaped or name in self._eager.typed:
                forms[name] = str(array.dtype), tuple(array.shape) if name in self.unshaped else None
        return forms

    def places(self, arguments: Mapping[str, Any]) -> dict[str, list[Place]]:
        values = self._values(arguments)
        specialization = self._known.find(values)

        def search() -> dict[str, list[Place]]:
            with self._known.tracing(specialization, values):
                return self._eager.places(arguments)

        return self._known.remembered((specialization, "places", *self._forms(arguments).items()), search)  # type: ignore[no-any-return]

    def _find_sizes(self, arguments: Mapping[str, Any], named: Mapping[str, Any]) -> dict[str, Place | None]:
        """Where to read each `T.const` size that is not named. None stands for one that only absent tensors have."""
        places, found = self.places(arguments), {}
        if unknown := sorted(named.keys() - places.keys()):
            raise TileError(f"`{self._bind.__qualname__}` has no parameter or T.const size called `{unknown[0]}`")
        absent = self._eager.absent(arguments)
        for name in (name for name in places if name not in named):
            found[name] = next((place for place in places[name] if arguments.get(place.param) is not None), None)
            if found[name] is None and not (places[name] and all(place.param in absent for place in places[name])):
                raise TileError(
                    f"cannot find the size `{name}` of `{self._bind.__qualname__}`: pass it by keyword, "
                    "or pass a tensor that has it, alone, as an extent or a stride"
                )
        return found

    def sizes_to_read(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> dict[str, Place]:
        """The `T.const` sizes that a call reads from its tensors, and where."""
        return {name: place for name, place in self._find_sizes(*self.split(args, named)).items() if place}

    def _sizes(self, arguments: Mapping[str, Any], named: Mapping[str, Any]) -> dict[str, int]:
        found = self._find_sizes(arguments, named)
        read = {name: place.read(arguments[place.param]) if place else 0 for name, place in found.items()}
        return read | {name: operator.index(value) for name, value in named.items()}

    def state(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> Callable[[], int]:
        values = self._values(self.split(args, named)[0])
        return lambda: self._known.find(values).serial

    def passed(self, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        """The parameters that the kernel for these arguments takes."""
        return tuple(name for name in self.run_time if name not in self._eager.absent(arguments))

    def gradient(self, signature: Signature, passed: Sequence[str], arguments: Mapping[str, Any]) -> Gradient:
        """The gradient of the kernel for these arguments, of which it takes those named in `passed`."""
        rest = {name: value for name, value in arguments.items() if name not in passed}
        backward = self._backward.resolve(signature, self.run_time, rest) if self._backward else None
        return Gradient(backward, self._warned)

    def _target(self, arguments: Mapping[str, Any]) -> Target:
        arrays = [arguments[name] for name in self.run_time if hasattr(arguments.get(name), "__dlpack_device__")]
        # One of rank 0 may stand for a scalar, and one on torch's meta device is nowhere.
        placed = [array for array in arrays if getattr(array, "ndim", 1) and not getattr(array, "is_meta", False)]
        placed = placed or [array for array in arrays if not getattr(array, "is_meta", False)]
        return self.options.resolved_target(map(dlpack_type_of, placed))

    def get_tir(self, *args: Any, **named: Any) -> ir.Kernel:
        arguments, sizes = self.split(args, named)
        return self._eager.trace(arguments, self._sizes(arguments, sizes))[0]

    def trace(self, *args: Any, **named: Any) -> tuple[ir.Kernel, CompileOptions, tuple[Any, ...] | None]:
        arguments, sizes = self.split(args, named)
        kernel, passed = self._eager.trace(arguments, self._sizes(arguments, sizes))
        given = tuple(arguments[name] for name in passed) if arguments.keys() >= set(passed) else None
        return kernel, attrs.evolve(self.options, target=self._target(arguments)), given

    def prepare(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[CompiledKernel, tuple[str, ...]]:
        arguments, given = self.split(args, named)
        sizes, target, values = self._sizes(arguments, given), self._target(arguments), self._values(arguments)
        specialization, shapes = self._known.find(values), {**dict(sorted(sizes.items())), **self._forms(arguments)}

        def build() -> tuple[CompiledKernel, tuple[str, ...]]:
            with self._known.tracing(specialization, values):
                kernel, passed = self._eager.trace(arguments, sizes)
            self._known.count_compile(specialization, shapes)
            compiled = compile_with(kernel, attrs.evolve(self.options, target=target))
            compiled.gradient = self.gradient(compiled.signature, passed, arguments)
            return compiled.with_autograd(self._autograd) if self._autograd else compiled, passed

        return self._known.remembered((specialization, "kernel", target, *shapes.items()), build)  # type: ignore[no-any-return]

    def compile(self, *args: Any, **named: Any) -> CompiledKernel:
        """The compiled kernel. Give example tensors, or the `T.const` sizes by keyword."""
        return self.prepare(args, named)[0]

    def _call(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        try:
            given = self._bind(*args, **named)
        except TypeError:  # perhaps sizes were passed by keyword
            result = self._call_slowly(args, named)
        else:
            route = self._known.find(self._settings(given)), self._absent(given)
            read = self._calls.get(route) or self._calls.add(route, self._reader(given))
            try:
                key = read(given)
            except (AttributeError, IndexError):  # an absent or unusual tensor
                key = None
            kernel, pick = self._calls.get(key) or self._choose(key, given)
            result = kernel(*pick(given))
        return tuple(result) if type(result) is list else result

    def _reader(self, given: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
        """A function from a call's arguments to the key of its kernel: their sizes, types and device.

        It serves the calls that have the same specialisation as this one, and leave out the same tensors.
        """
        at = {name: f"given[{k}]" for k, name in enumerate(self.names)}
        places = self._find_sizes(arguments := dict(zip(self.names, given, strict=True)), {}).values()
        arrays = [name for name in self.run_time if hasattr(arguments[name], "shape")]
        parts = [f"{at[name]}.device" for name in sorted(arrays, key=lambda name: not arguments[name].shape)[:1]]
        for place in filter(None, places):
            numbers = f"strides_of({at[place.param]})" if place.is_stride else f"{at[place.param]}.shape"
            parts.append(f"{numbers}[{place.axis}]")
        parts += [f"{at[name]}.shape" for name in arrays if name in self.unshaped]
        parts += [f"{at[name]}.dtype" for name in arrays if name in {*self.unshaped, *self._eager.typed}]
        return _tuple_of(["reader", *parts], strides_of=strides_of, reader=object())

    def _choose(self, key: Any, given: tuple[Any, ...]) -> tuple[CompiledKernel, Callable[..., tuple[Any, ...]]]:
        """The kernel for a call, and a function that picks its arguments. They are remembered under the key, if any."""
        bound = inspect.BoundArguments(self.signature, dict(zip(self.names, given, strict=True)))
        kernel, passed = self.prepare(bound.args, bound.kwargs)
        found = kernel, _picker([self.names.index(name) for name in passed])
        if key is not None:
            self._calls.add(key, found)
        return found

    def _call_slowly(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> Any:
        kernel, passed = self.prepare(args, named)
        arguments = self.split(args, named)[0]
        if missing := [name for name in passed if name not in arguments]:
            raise TileError(f"`{self._bind.__qualname__}` needs the argument `{missing[0]}`")
        return kernel(*(arguments[name] for name in passed))


class _Unreadable(JitFunction):
    """An eager function with no source. It may be defined, as in a module that is shipped compiled, but not used."""

    def __init__(self, function: Callable[..., Any], options: CompileOptions, error: SourceError) -> None:
        super().__init__(function, options, None)
        self._error = error

    def _refuse(self, *args: Any, **named: Any) -> NoReturn:
        raise self._error

    get_tir = compile = _refuse


def _decorate(function: Any, options: CompileOptions) -> JitFunction:
    if isinstance(function, ir.Kernel):
        raise TileError(f"`{function.name}` is already traced; pass it to tilecore.compile, or drop @T.prim_func")
    if not callable(function):
        raise TileError(f"jit decorates a function, and takes its options by keyword, but got {function!r}")
    try:
        eager = EagerFunction(Rewritten(function))
    except SourceError as error:
        is_eager = {"Kernel", "ClusterKernel"} & set(getattr(getattr(function, "__code__", None), "co_names", ()))
        return _Unreadable(function, options, error) if is_eager else JitFunction(function, options, None)
    return (
        EagerJitFunction(function, options, eager)
        if eager.is_eager
        else JitFunction(function, options, eager.rewritten)
    )


@overload
def jit(func: Callable[..., Any], **options: Any) -> JitFunction: ...
@overload
def jit(func: None = None, **options: Any) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(
    func: Callable[..., Any] | None = None,
    *,
    target_host: Any = None,
    execution_backend: str | None = None,
    verbose: bool | None = None,
    debug_root_path: str | None = None,
    **options: Any,
) -> Any:
    """Compile a function on demand, with the options of `tilecore.compile`, which are frozen here.

    A function that returns a `@T.prim_func` is lazy: calling it gives the kernel. One that holds `T.Kernel` blocks
    itself is eager: calling it runs them. The four named keywords are TileLang's, and change nothing.
    """
    frozen = CompileOptions(**options)
    return functools.partial(_decorate, options=frozen) if func is None else _decorate(func, frozen)
