"""Finding plugins, and asking them for values. No answer depends on the order of installation."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import attrs
import pluggy

from tilecore import hooks
from tilecore.backend import TargetKind
from tilecore.errors import InternalError, TileError
from tilecore.memo import unique

V = TypeVar("V")

_FIRST_PARTY = ("tilecore", "tilecore-cuda", "tilecore-ascend")


class PluginWarning(UserWarning):
    """A plugin is broken, and tilecore goes on without it."""


@attrs.frozen(order=True)
class Plugin:
    """An entry point of the `tilecore` group."""

    name: str
    module: str
    distribution: str
    version: str
    packages: tuple[str, ...]  # the top-level packages of its distribution

    def __str__(self) -> str:
        return f"plugin {self.name!r} of {self.distribution} {self.version}".rstrip()


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a wrong one, or nothing."""
    import difflib

    return "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, sorted(known), n=1))


class Offers(Mapping[str, V], Generic[V]):
    """What plugins offer, by name. A name that is offered with two meanings is an error once it is used."""

    def __init__(self, what: str, offers: Iterable[tuple[Plugin, str, V]]) -> None:
        self._what = what
        self._offers: dict[str, list[tuple[Plugin, V]]] = {}
        for plugin, name, value in offers:
            definitions = self._offers.setdefault(name, [])
            if all(value != other for _, other in definitions):
                definitions.append((plugin, value))

    def __getitem__(self, name: str) -> V:
        return self._only(name)[1]

    def __contains__(self, name: object) -> bool:
        return name in self._offers

    def __iter__(self) -> Iterator[str]:
        return iter(self._offers)

    def __len__(self) -> int:
        return len(self._offers)

    def origin(self, name: str) -> Plugin:
        return self._only(name)[0]

    def unambiguous(self) -> list[V]:
        """Each distinct value that is alone under some name."""
        values = [definitions[0][1] for definitions in self._offers.values() if len(definitions) == 1]
        return [value for position, value in enumerate(values) if value not in values[:position]]

    def _only(self, name: str) -> tuple[Plugin, V]:
        definitions = self._offers[name]
        if len(definitions) > 1:
            origins = " and by ".join(str(plugin) for plugin, _ in definitions)
            raise TileError(f"the {self._what} {name!r} is defined by {origins}; rename or uninstall one")
        return definitions[0]


def _read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _metadata_folders() -> Iterator[tuple[str, str, str]]:
    """Each installed distribution's name, version and folder. Earlier entries of `sys.path` hide later ones."""
    seen = set()
    for place in sys.path:
        with contextlib.suppress(OSError):
            for entry in sorted(e for e in os.listdir(place or ".") if e.endswith((".dist-info", ".egg-info"))):
                name, _, version = entry.rpartition(".")[0].partition("-")
                if (name := name.lower().replace("_", "-")) not in seen:
                    seen.add(name)
                    yield name, version, os.path.join(place, entry)


def installed() -> list[Plugin]:
    """The entry points on `sys.path`. `importlib.metadata` alone would take longer than a whole cache hit."""
    found = []
    for distribution, version, folder in _metadata_folders():
        section = _read(folder, "entry_points.txt").partition("[tilecore]")[2].partition("\n[")[0]
        for name, _, module in (line.partition("=") for line in section.splitlines() if "=" in line):
            packages = {module.strip().partition(":")[0].partition(".")[0], *_read(folder, "top_level.txt").split()}
            found.append(Plugin(name.strip(), module.strip(), distribution, version, tuple(sorted(packages))))
    return sorted(found)


def _load(plugin: Plugin, manager: pluggy.PluginManager) -> dict[str, pluggy.HookImpl]:
    """A plugin's checked hook implementations. It leaves the manager again, so its faults stay its own."""
    module = importlib.import_module(plugin.module)
    version = getattr(module, "TILECORE_API", None)
    if version != hooks.API_VERSION:
        declared = "sets no TILECORE_API" if version is None else f"was written for plugin API {version}"
        raise TileError(f"it {declared}, and this tilecore has API {hooks.API_VERSION}; install versions that match")
    try:
        manager.register(module, plugin.name)
        manager.check_pending()
        found = {hook.name: impl for hook in manager.get_hookcallers(module) or () for impl in hook.get_hookimpls()}
    finally:
        if manager.is_registered(module):
            manager.unregister(module)
    for name, impl in found.items():
        if impl.kwargnames or impl.wrapper or impl.hookwrapper:
            raise TileError(f"{name} must be a plain function with no default arguments")
    return found


def _call(impl: pluggy.HookImpl, arguments: Mapping[str, Any]) -> Any:
    answer = impl.function(*(arguments[name] for name in impl.argnames))
    return tuple(answer) if isinstance(answer, Iterator) else answer


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, TileError) else f"{type(error).__name__}: {error}"


class Registry:
    """The plugins that loaded, in order of name, and why the others did not."""

    def __init__(self, plugins: Iterable[Plugin]) -> None:
        self._hooks: dict[Plugin, dict[str, pluggy.HookImpl]] = {}
        self.disabled: dict[Plugin, str] = {}
        kinds, manager = [], pluggy.PluginManager("tilecore")
        manager.add_hookspecs(hooks)
        for plugin in sorted(plugins):
            try:
                found = _load(plugin, manager)
                own = _call(found["tilecore_targets"], {}) if "tilecore_targets" in found else ()
                kinds += [(plugin, name, kind) for kind in own for name in (kind.name, *kind.aliases)]
                self._hooks[plugin] = found
            except Exception as error:
                self.disabled[plugin] = _reason(error)
                warnings.warn(f"{plugin} is disabled: {_reason(error)}", PluginWarning, stacklevel=2)
        self.plugins = tuple(self._hooks)
        self.targets: Offers[TargetKind] = Offers("target", kinds)
        self.packages = tuple(sorted({"tilecore", *(name for plugin in self.plugins for name in plugin.packages)}))
        own = (name for plugin in self.plugins if plugin.distribution in _FIRST_PARTY for name in plugin.packages)
        #: The packages of tilecore and of its own backends.
        self.first_party = frozenset(("tilecore", *own))

    def ask(self, hook: str, owner: Plugin | None = None, failed: object = None, **arguments: Any) -> dict[Plugin, Any]:
        """Each plugin's answer but None, beginning with that of `owner`, whose target is being served.

        The owner's failure is an error. Any other plugin's is a warning, and `failed` stands for its answer.
        """
        answers = {}
        for plugin in sorted(self._hooks, key=lambda plugin: plugin != owner):
            try:
                answer = _call(self._hooks[plugin][hook], arguments) if hook in self._hooks[plugin] else None
            except Exception as error:
                if plugin == owner and isinstance(error, TileError):
                    raise
                message = f"{hook} of {plugin} failed: {_reason(error)}"
                if plugin == owner:
                    raise InternalError(message) from error
                warnings.warn(message, PluginWarning, stacklevel=2)
                answer = failed
            if answer is not None:
                answers[plugin] = answer
        return answers

    def excuses(self) -> str:
        """A line for each disabled plugin, to add to an error about something that is missing."""
        return "".join(f"\n  {plugin} is disabled: {reason}" for plugin, reason in self.disabled.items())

    @functools.cached_property
    def intrinsics(self) -> Offers[object]:
        answers = self.ask("tilecore_intrinsics").items()
        return Offers("intrinsic", ((plugin, name, names[name]) for plugin, names in answers for name in names))


@unique
def registry() -> Registry:
    """The installed plugins, loaded at the first call."""
    return Registry(installed())


def intrinsics() -> Mapping[str, object]:
    """The names that plugins add to `tilecore.language`."""
    return registry().intrinsics
