"""Resolving a target's name, and finding the parts of its backend among the plugins."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import attrs

from tilecore.backend import Generator, Runtime, TargetKind, Toolchain
from tilecore.context import Pass, Target
from tilecore.device import HOST, Device
from tilecore.errors import TileError
from tilecore.forking import ProcessLock
from tilecore.plugins import Offers, Plugin, PluginWarning, registry, suggest

TargetLike = Target | str | Mapping[str, Any] | None

# Only for the error that says what to install. The core knows nothing else about these.
_FOLDERS = {name + variant: f"plugins/{name}" for name in ("cuda", "ascend") for variant in ("", "-sim")}


def install_hint(kind: str) -> str:
    return f"Add it with `pip install ./{_FOLDERS[kind]}` in tilecore's source folder." if kind in _FOLDERS else ""


def missing_kinds() -> list[str]:
    """The first-party kinds of target that are not installed."""
    return [kind for kind in _FOLDERS if kind not in registry().targets]


def kind_of(name: str) -> TargetKind:
    kinds = registry().targets
    if name in kinds:
        return kinds[name]
    if name in _FOLDERS:
        raise TileError(f"the target {name!r} is not installed. {install_hint(name)}{registry().excuses()}")
    known, nearest = ", ".join(sorted(kinds)) or "none", suggest(name.lower(), kinds)
    raise TileError(f"unknown target {name!r}.{nearest} Installed targets: {known}{registry().excuses()}")


def _parse(target: TargetLike) -> Target:
    match target:
        case Target():
            return target
        case None:
            return Target("auto")
        case str() if found := re.fullmatch(r"\s*([^\s:]+)(?::(\S+))?(\s+-.*)?\s*", target):
            flag = re.search(r"\s--?arch=(\S+)", target)  # TVM's spelling: "cuda -arch=sm_90a"
            return Target(found[1], found[2] or (flag[1] if flag else ""))
        case {"kind": str(kind), **rest}:
            return Target(kind, str(rest.get("arch") or ""))
    raise TileError(f'a target is written "cuda", "cuda:sm_90a" or {{"kind": "cuda", "arch": "sm_90a"}}: {target!r}')


def _choose(devices: Iterable[int]) -> TargetKind:
    kinds = sorted(registry().targets.unambiguous(), key=lambda kind: (-kind.priority, kind.name))
    for device in devices:
        for kind in kinds:
            if device in kind.devices:
                return kind
    for kind in kinds:
        if kind.priority and kind.is_usable():
            return kind
    raise TileError(f"no installed target is usable here; run `tilecore doctor`{registry().excuses()}")


def resolve_target(target: TargetLike = None, devices: Iterable[int] = ()) -> Target:
    """A target in full. `devices` are the DLPack device types of a call's arrays, if there is a call."""
    wanted = _parse(target)
    if wanted.kind == "auto":
        wanted = _parse(os.environ.get("TILECORE_TARGET") or None)
    kind = _choose(devices) if wanted.kind == "auto" else kind_of(wanted.kind)
    return Target(kind.name, kind.resolve_arch(wanted.arch))


def share_passes(first: TargetLike, second: TargetLike) -> bool:
    """Whether two resolved targets are one, or a device and its simulator."""
    a, b, kinds = _parse(first), _parse(second), registry().targets
    simulates = (x.kind in kinds and kinds[x.kind].simulator == y.kind for x, y in ((a, b), (b, a)))
    return a.arch == b.arch and (a.kind == b.kind or any(simulates))


def is_on_host(kind: TargetKind) -> bool:
    """Whether its kernels take arrays in the host's memory."""
    return not kind.devices or HOST.dlpack_type in kind.devices


def _devices() -> list[Device]:
    return [device for offered in registry().ask("tilecore_devices").values() for device in offered]


def dlpack_type_of(array: Any) -> int:
    """The DLPack type of an array's device. torch cannot tell it for a backend that has renamed itself."""
    try:
        return int(array.__dlpack_device__()[0])
    except ValueError:
        for device in _devices():
            if device.torch_type == getattr(getattr(array, "device", None), "type", None):
                return device.dlpack_type
        raise


def device_of(kind: TargetKind) -> Device:
    """The device that holds a target's arrays. If no plugin offers it, the host stands in, with a warning."""
    if is_on_host(kind):
        return HOST
    for device in _devices():
        if device.dlpack_type in kind.devices:
            return device
    owner = registry().targets.origin(kind.name)
    warnings.warn(
        f"{owner} does not implement tilecore_devices, so inputs for {kind.name!r} are made on the host and timing "
        f"does not wait for the device; upgrade {owner.distribution}, if it has a later release",
        PluginWarning,
        stacklevel=1,
    )
    return HOST


def device_in_use() -> Device:
    """The device on which to time a function whose target is unknown: one that this process has used, or the host."""
    devices = _devices()
    offered = {device.dlpack_type for device in devices}
    for device in devices:
        if device.is_in_use():
            return device
    for kind in registry().targets.unambiguous():
        if kind.priority and not is_on_host(kind) and offered.isdisjoint(kind.devices) and kind.is_usable():
            return device_of(kind)  # nothing can tell whether it is in use, so warn
    return HOST


_IDENTITIES: dict[object, dict[str, str]] = {}
_IDENTITIES_LOCK = ProcessLock()


@attrs.frozen
class Backend:
    """The parts for one target. Each is asked for only when needed, so a cache hit imports no pass."""

    target: Target

    @property
    def kind(self) -> TargetKind:
        return kind_of(self.target.kind)

    @property
    def owner(self) -> Plugin:
        return registry().targets.origin(self.kind.name)

    @property
    def device(self) -> Device:
        return device_of(self.kind)

    def ask(self, hook: str) -> dict[Plugin, Any]:
        return registry().ask(hook, self.owner, target=self.target)

    def _named(self, hook: str, what: str) -> Offers[Any]:
        answers = self.ask(hook).items()
        return Offers(what, ((plugin, value.name, value) for plugin, values in answers for value in values))

    def _single(self, hook: str, what: str) -> Any:
        name = str(self.target)
        offers = Offers(what, ((plugin, name, value) for plugin, value in self.ask(hook).items()))
        if not offers:
            raise TileError(f"no plugin implements {hook} for the target {name!r}{registry().excuses()}")
        return offers[name]

    def passes(self) -> Offers[Pass]:
        return self._named("tilecore_passes", "pass")

    def rules(self, hook: str) -> tuple[Callable[..., Any], ...]:
        """Other plugins' rules come before those of the target's owner, so that they can refine them."""
        answers = self.ask(hook)
        own = answers.pop(self.owner, ())
        return tuple(rule for rules in (*answers.values(), own) for rule in rules)

    def generator(self) -> Generator:
        generator: Generator = self._single("tilecore_generator", "generator for")
        return generator

    def runtime(self) -> Runtime:
        runtime: Runtime = self._single("tilecore_runtime", "runtime for")
        return runtime

    def toolchains(self) -> Offers[Toolchain]:
        return self._named("tilecore_toolchains", "toolchain")

    def toolchain(self, name: str = "") -> Toolchain:
        """The toolchain of that name, or else the first."""
        offers = self.toolchains()
        name = name or next(iter(offers), "")
        if name not in offers:
            known = ", ".join(offers) or "none"
            raise TileError(f"the target '{self.target}' has no toolchain {name!r}. Its toolchains: {known}")
        return offers[name]

    def identity(self, toolchain: Toolchain) -> dict[str, str]:
        """A toolchain's identity, asked for once a process. A failure is not remembered."""
        is_value = type(toolchain).__eq__ is not object.__eq__ and isinstance(toolchain, Hashable)
        key = toolchain if is_value else (type(toolchain), toolchain.name, self.target)
        with _IDENTITIES_LOCK.held():
            if key not in _IDENTITIES:
                _IDENTITIES[key] = dict(toolchain.identity())
            return _IDENTITIES[key]
