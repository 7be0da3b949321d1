"""`autotune`, which wraps a jit function so that its tuned parameters choose themselves."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from tilecore import gate, loading
from tilecore.compiled import CompiledKernel
from tilecore.device import Device
from tilecore.errors import TileError
from tilecore.forking import ProcessLock
from tilecore.gradients import Names
from tilecore.jit import EagerJitFunction, JitFunction, bound
from tilecore.language.eager import Place
from tilecore.memo import Memo
from tilecore.profiler import arrays
from tilecore.tuning.buckets import Buckets
from tilecore.tuning.candidates import Candidate
from tilecore.tuning.deferred import Deferred, common_signature
from tilecore.tuning.records import Record
from tilecore.tuning.search import Config, Search
from tilecore.tuning.settings import Settings
from tilecore.tuning.workloads import describe

Configs = Iterable[Config] | Callable[..., Iterable[Config]]

_inputs: contextvars.ContextVar[Sequence[Any] | None] = contextvars.ContextVar("inputs", default=None)


@contextlib.contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Within this block, searches run on these inputs, given singly or as one list, and make none up."""
    token = _inputs.set(list(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], list | tuple) else inputs))
    try:
        yield
    finally:
        _inputs.reset(token)


@attrs.frozen(eq=False)
class _Winner:
    function: JitFunction
    config: Config
    keywords: Config  # the configuration, without its `pass_configs`
    record: Record | None = None
    is_callers: bool = False  # whether the call named a tuned parameter
    capturing: Device | None = None  # it holds only while this device is capturing a graph

    @property
    def holds(self) -> bool:
        return self.capturing is None or self.capturing.is_capturing()


@contextlib.contextmanager
def _apart_from_torch() -> Iterator[None]:
    """Keep what a search does from autograd, and from any tracer."""
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            if gate.is_intercepting(torch):
                stack.enter_context(loading.torch_ops.unobserved())
            stack.enter_context(torch.no_grad())
        yield


def _checked(configs: Iterable[Config]) -> list[Config]:
    found = list(configs) if isinstance(configs, Iterable) else []
    if not found or not all(isinstance(config, Mapping) for config in found):
        raise TileError(f"configs must be a list of one or more dicts of keywords, not {configs!r}")
    return [dict(config) for config in found]


class TunedFunction:
    """It is called as the jit function is, without the tuned parameters."""

    def __init__(self, function: JitFunction, configs: Configs, settings: Settings, unkeyed: Sequence[str]) -> None:
        if not isinstance(function, JitFunction):
            raise TileError(f"autotune goes above @tilecore.jit, but was given {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.function, self._settings, self._unkeyed = function, settings, frozenset(unkeyed)
        self.is_eager = function.is_eager
        self._configs = configs if callable(configs) else _checked(configs)
        self.signature, self.names = function.signature, function.names
        self.run_time, self.unshaped = function.run_time, function.unshaped
        self._lock = ProcessLock()
        self._forget()

    def _forget(self) -> None:
        #: By a call's arguments, with the exact shapes. It spares most calls the search for their bucket.
        self._recent: Memo[Any, _Winner] = Memo()
        #: By a call's arguments, with only the ranks of arrays.
        self._buckets: Memo[Any, Buckets] = Memo()
        self._winners: Memo[Any, _Winner] = Memo(
            f"`{self.function.function.__name__}` has been tuned for {{count}} different sets of arguments; name those "
            "that need no search of their own in do_not_specialize"
        )
        self._kernels: Memo[tuple[_Winner, CompiledKernel], CompiledKernel] = Memo()
        self._deferred: Memo[Any, Deferred] = Memo()
        self.watched = types.SimpleNamespace()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return bound(self, instance)

    def __call__(self, *args: Any, **named: Any) -> Any:
        if gate.is_traced(args, named):
            return loading.torch_ops.call_function(self, args, named)
        if not self.is_eager:
            return self.compile(*args, **named)
        winner = self._recent.get(self._key(args, named, describe))
        if winner is None or not winner.holds:
            if gate.has_stand_ins((args, named)):
                return loading.torch_ops.call_function(self, args, named)
            winner = self._winner(args, named)
        args, named = self._merged(args, named, winner.keywords)
        return winner.function(*args, **named)

    def compile(self, *args: Any, **named: Any) -> CompiledKernel:
        """The best kernel, with `.config`, `.latency`, `.ref_latency` and `.trials` unless the caller chose it."""
        winner = self._winner(args, named)
        args, named = self._merged(args, named, winner.keywords)
        plain: CompiledKernel = winner.function.compile(*args, **named)
        if winner.is_callers:
            return plain
        if (kernel := self._kernels.get((winner, plain))) is None:
            kernel = copy.copy(plain)
            vars(kernel).update(config=dict(winner.config), trials=(), latency=None, ref_latency=None)
            if record := winner.record:
                latency = record.trials[record.best].latency
                vars(kernel).update(trials=record.trials, latency=latency, ref_latency=record.ref_latency)
            kernel = self._kernels.add((winner, plain), kernel)
        return kernel

    def register_backward(self, backward: Callable[..., Any], *, saved: Names = None, wrt: Names = None) -> None:
        """As the jit function's method. A lazy `backward` is also given the tuned parameters."""
        self.function.register_backward(backward, saved=saved, wrt=wrt)
        self._forget()

    def _merged(self, args: tuple[Any, ...], named: Config, keywords: Config) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call's arguments with a configuration's in their places."""
        if keywords.keys().isdisjoint(self.names[: len(args)]):
            return args, {**named, **keywords}
        given = dict(zip(self.names, args, strict=False))
        merged = (*(keywords.get(name, value) for name, value in given.items()), *args[len(given) :])
        return merged, {**named, **{name: value for name, value in keywords.items() if name not in given}}

    def _given(self, args: tuple[Any, ...], named: Config) -> dict[str, Any]:
        """The arguments on which the choice may depend, by name."""
        given = dict(zip(self.names, args, strict=False), **named)
        return {name: value for name, value in given.items() if name not in self._unkeyed} if self._unkeyed else given

    def _key(self, args: tuple[Any, ...], named: Config, outline: Callable[[Any], Any]) -> tuple[Any, ...]:
        """A call's compile-time values, and the `outline` of each array. A run-time scalar may differ at every call."""
        key: list[Any] = [*args[len(self.names) :]]
        for name, value in self._given(args, named).items():
            if name not in self.run_time:
                key += name, (describe(value) if arrays.is_array(value) else _hashable(value))
            else:
                key += name, (outline(value) if arrays.is_array(value) else value is None)
        return tuple(key)

    def _winner(self, args: tuple[Any, ...], named: Config) -> _Winner:
        winner = self._recent.get(call := self._key(args, named, describe))
        if winner is not None and winner.holds:
            return winner
        family, given = self._key(args, named, _form), self._given(args, named)
        with self._lock.held():
            buckets = self._buckets.get(family)
            winner = self._winners.get((family, buckets.fixed(given), buckets.of(given))) if buckets else None
            if winner is None or not winner.holds:
                winner = self._chosen_by_caller(args, named) or self._choose(args, named, family)
            self._recent.discard(call)
            return self._recent.add(call, winner)

    def _expand_configs(self, args: tuple[Any, ...], named: Config) -> list[Config]:
        if not callable(self._configs):
            return self._configs
        try:
            inspect.signature(self._configs).bind(*args, **named)
        except TypeError:
            return _checked(self._configs())
        return _checked(self._configs(*args, **named))

    def _under(self, config: Config) -> tuple[JitFunction, Config]:
        """The jit function with a configuration's own `pass_configs`, if it has any, and the rest of its keywords."""
        if "pass_configs" not in config or "pass_configs" in self.names:
            return self.function, config
        options = {**self.function.options.pass_configs, **(config["pass_configs"] or {})}
        keywords = {name: value for name, value in config.items() if name != "pass_configs"}
        return self.function.with_options(pass_configs=options), keywords

    def _chosen_by_caller(self, args: tuple[Any, ...], named: Config) -> _Winner | None:
        configs, given = self._expand_configs(args, named), {*self.names[: len(args)], *named}
        if not any(name in given and name not in self._unkeyed for config in configs for name in config):
            return None
        required = {name for name, each in self.signature.parameters.items() if each.default is each.empty}
        rest = {name: value for name, value in configs[0].items() if name in required - given}
        return _Winner(self.function, rest, rest, is_callers=True)

    def _search(self, args: tuple[Any, ...], named: Config, configs: Sequence[Config]) -> Search:
        def trace(config: Config) -> tuple[Candidate, Sequence[Any] | None]:
            variant, keywords = self._under(config)
            merged_args, merged_named = self._merged(args, named, keywords)
            kernel, options, passed = variant.trace(*merged_args, **merged_named)
            inputs = _inputs.get() or (None if self._settings.supply_prog else passed)
            return Candidate(kernel, options), inputs and [x.detach() if arrays.is_torch(x) else x for x in inputs]

        return Search(self.function.function.__name__, configs, trace, self._settings)

    def _choose(self, args: tuple[Any, ...], named: Config, family: Any) -> _Winner:
        configs, given = self._expand_configs(args, named), self._given(args, named)
        with _apart_from_torch():
            search = self._search(args, named, configs)
            verdict = search.run()
        variant, keywords = self._under(best := configs[verdict.best])
        capturing = search.device if verdict.is_provisional else None
        buckets = self._buckets.add(family, search.buckets)
        self._winners.discard(key := (family, buckets.fixed(given), buckets.of(given)))
        return self._winners.add(key, _Winner(variant, best, keywords, verdict.record, capturing=capturing))

    # What `tilecore.torch_ops` asks of a function that it traces. An eager function's tensors are then stand-ins.

    def _example(self, args: tuple[Any, ...], named: Config) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """A jit function and arguments for it: the winner's, or for an eager function those of any configuration."""
        winner = self._chosen_by_caller(args, named) if self.is_eager else self._winner(args, named)
        keywords = winner.keywords if winner else self._under(self._expand_configs(args, named)[0])[1]
        return self.function, *self._merged(args, named, keywords)

    def state(self, args: tuple[Any, ...], named: Config) -> Any:
        function, *call = self._example(args, named)
        return function.state(*call)

    def sizes_to_read(self, args: tuple[Any, ...], named: Config) -> dict[str, Place]:
        function, *call = self._example(args, named)
        return dict(function.sizes_to_read(*call))

    def prepare(self, args: tuple[Any, ...], named: Config) -> Any:
        function, *call = self._example(args, named)
        return function.prepare(*call)

    def defer(self, args: tuple[Any, ...], named: Config, sizes: Mapping[str, int]) -> Deferred | None:
        """The choice for a call with these `T.const` sizes, or None if the caller has made it."""
        if self._chosen_by_caller(args, named):
            return None
        key = self.state(args, named)(), self._key(args, named, describe), *sizes.items()
        if found := self._deferred.get(key):
            return found
        assert isinstance(self.function, EagerJitFunction)
        with _apart_from_torch():
            search = self._search(args, {**named, **sizes}, self._expand_configs(args, named))
        signature = common_signature([candidate.signature() for candidate in search.candidates])
        arguments = self.function.split(*self._example(args, named)[1:])[0]
        passed, kernels = self.function.passed(arguments), Memo[_Winner, CompiledKernel]()

        def choose(inputs: Sequence[Any]) -> CompiledKernel:
            real = {name: value for name, value in zip(passed, inputs, strict=True) if name in given}
            call, keywords = self._merged(args, named, real)
            winner = self._winner(call, keywords)
            return kernels.get(winner) or kernels.add(winner, self.compile(*call, **keywords))

        given, gradient = {*self.names[: len(args)], *named}, self.function.gradient(signature, passed, arguments)
        target = search.candidates[0].options.resolved_target()
        return self._deferred.add(key, Deferred(signature, target, passed, search.program, gradient, choose))


def _form(array: Any) -> Any:
    return len(array.shape), array.dtype, str(getattr(array, "device", ""))


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple((key, _hashable(item)) for key, item in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def autotune(
    *, configs: Configs, do_not_specialize: Sequence[str] | None = None, **settings: Any
) -> Callable[[JitFunction], TunedFunction]:
    """Decorate a jit function, so that a call searches `configs` for the fastest that is right.

    `configs` are dicts of keywords, or a function of the call's arguments that gives them. The parameters in
    `do_not_specialize` may change without a new search. `tilecore.tuning.settings.Settings` has the other keywords.
    """
    unkeyed = [do_not_specialize] if isinstance(do_not_specialize, str) else do_not_specialize or ()
    return functools.partial(TunedFunction, configs=configs, settings=Settings().updated(**settings), unkeyed=unkeyed)
