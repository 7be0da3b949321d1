"""`autotune`, which wraps a jit function so that its tuned parameters choose themselves."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from tilecore import gate, loading
from tilecore.compiled import CompiledKernel
from tilecore.errors import TileError
from tilecore.forking import ProcessLock
from tilecore.jit import JitFunction
from tilecore.memo import Memo
from tilecore.profiler import arrays
from tilecore.tuning.candidates import Candidate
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
    record: Record | None  # None where the caller chose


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
        self._positional = self.names = list(function.signature.parameters)
        self.run_time, self.watched = function.run_time, types.SimpleNamespace()
        self._winners: Memo[Any, _Winner] = Memo(
            f"`{function.function.__name__}` has been tuned for {{count}} different sets of arguments; name those that "
            "need no search of their own in do_not_specialize"
        )
        self._kernels: Memo[tuple[_Winner, CompiledKernel], CompiledKernel] = Memo()
        self._lock = ProcessLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **named: Any) -> Any:
        if not self.is_eager:
            if gate.is_traced(args, named):
                return loading.torch_ops.call_function(self, args, named)
            return self.compile(*args, **named)
        winner = self._winner(args, named)
        args, named = self._merged(args, named, winner.keywords)
        return winner.function(*args, **named)

    def compile(self, *args: Any, **named: Any) -> CompiledKernel:
        """The best kernel, with `.config`, `.latency`, `.ref_latency` and `.trials` if there was a search."""
        winner = self._winner(args, named)
        args, named = self._merged(args, named, winner.keywords)
        plain: CompiledKernel = winner.function.compile(*args, **named)
        if (record := winner.record) is None:
            return plain
        if (kernel := self._kernels.get((winner, plain))) is None:
            kernel = copy.copy(plain)
            vars(kernel).update(config=dict(winner.config), trials=record.trials, ref_latency=record.ref_latency)
            vars(kernel).update(latency=record.trials[record.best].latency)
            kernel = self._kernels.add((winner, plain), kernel)
        return kernel

    def state(self, args: tuple[Any, ...], named: Config) -> Callable[[], int]:
        winner = self._winner(args, named)
        return winner.function.state(*self._merged(args, named, winner.keywords))  # type: ignore[no-any-return]

    def _merged(self, args: tuple[Any, ...], named: Config, keywords: Config) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call's arguments with a configuration's in their places."""
        if keywords.keys().isdisjoint(self._positional[: len(args)]):
            return args, {**named, **keywords}
        given = dict(zip(self._positional, args, strict=False))
        merged = (*(keywords.get(name, value) for name, value in given.items()), *args[len(given) :])
        return merged, {**named, **{name: value for name, value in keywords.items() if name not in given}}

    def _winner(self, args: tuple[Any, ...], named: Config) -> _Winner:
        given = dict(zip(self._positional, args, strict=False), **named)
        key: list[Any] = [*args[len(self._positional) :]]
        for name, value in given.items():
            if name in self._unkeyed:
                continue
            if arrays.is_array(value):
                key += name, describe(value)
            else:  # a run-time scalar may differ at every call, and compiles nothing
                key += name, (value is None if name in self.function.run_time else _hashable(value))
        if (winner := self._winners.get(call := tuple(key))) is None:
            with self._lock.held():
                winner = self._winners.get(call) or self._winners.add(call, self._choose(args, named, given))
        return winner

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
        if "pass_configs" not in config or "pass_configs" in self._positional:
            return self.function, config
        options = {**self.function.options.pass_configs, **(config["pass_configs"] or {})}
        keywords = {name: value for name, value in config.items() if name != "pass_configs"}
        return self.function.with_options(pass_configs=options), keywords

    def _choose(self, args: tuple[Any, ...], named: Config, given: Config) -> _Winner:
        configs, function = self._expand_configs(args, named), self.function
        if any(name in given and name not in self._unkeyed for config in configs for name in config):
            parameters = function.signature.parameters
            required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
            rest = {name: value for name, value in configs[0].items() if name in required - given.keys()}
            return _Winner(function, rest, rest, None)

        def trace(config: Config) -> tuple[Candidate, Sequence[Any] | None]:
            variant, keywords = self._under(config)
            merged_args, merged_named = self._merged(args, named, keywords)
            kernel, options, passed = variant.trace(*merged_args, **merged_named)
            return Candidate(kernel, options), _inputs.get() or (None if self._settings.supply_prog else passed)

        record = Search(function.function.__name__, configs, trace, self._settings).run()
        variant, keywords = self._under(best := configs[record.best])
        return _Winner(variant, best, keywords, record)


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
