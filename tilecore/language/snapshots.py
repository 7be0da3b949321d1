"""Snapshots of the Python state that a function can read, to tell later whether any of it has changed.

A snapshot starts from a function's globals, closure and defaults, and from any given objects. It follows containers,
the functions that it meets, and those attributes that any of their code names. For a method that reads
`self.training` and `SCALES[0]`, with `SCALES = [0.5]`, the test is compiled to

    if given[0].training is not True: return "self.training"
    if len(globals["SCALES"]) != 1: return "SCALES"
    if globals["SCALES"][0] is not the same as 0.5: return "SCALES[0]"

No code of the user's runs for it. The functions of Python's library and of other installed packages are not entered.
"""

from __future__ import annotations

import array
import collections
import contextlib
import enum
import functools
import operator
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from tilecore.language.bytecode import Uses, uses_of
from tilecore.language.probes import elements_of, form_of, is_array, items_of, progress_of, same

MAX_PLACES = 4096  # the walk is breadth first, so it is the state furthest from the function that is left out
_FEW = 8  # a container of up to this many items is tested item by item
_ABSENT, _UNCHECKED = object(), object()
_SCALARS = (type(None), int, float, complex, str, bytes, range, enum.Enum)
_CONTAINERS: tuple[type, ...] = (
    tuple, list, dict, set, frozenset, collections.deque, bytearray, array.array, types.MappingProxyType,
    type({}.keys()), type({}.values()), type({}.items()),
)  # fmt: skip
_BY_NAME = frozenset(("getattr", "hasattr", "attrgetter"))
_WRAPPED = ("__wrapped__", "__func__", "fget", "func")
_NEVER_IMPLICIT = frozenset(f"__{name}__" for name in ("eq", "hash", "repr", "del", "setattr", "delattr", "getstate"))
_CONSTRUCTORS = frozenset(("__init__", "__new__", "__post_init__", "__attrs_post_init__"))
_READ_EVERY_ATTRIBUTE = frozenset(("vars", "__dict__", "asdict", "astuple"))


def _is_own(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    return package == "tilecore" or package.startswith("tilecore_")


@functools.lru_cache(maxsize=1024)
def _is_constant_type(kind: type) -> bool:
    return issubclass(kind, _SCALARS) or (_is_own(kind.__module__) and not hasattr(kind, "__get__"))


def is_constant(value: Any) -> bool:
    """Whether nothing within a value can change: a number, a string, a type, one of the language's own objects."""
    if type(value) in (tuple, frozenset):
        return all(map(is_constant, value))
    return _is_constant_type(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_installed(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    folders = file.split(os.sep)
    in_library = file.startswith(os.path.dirname(os.__file__) + os.sep) or module in sys.builtin_module_names
    return in_library or "site-packages" in folders or "dist-packages" in folders


def _is_random_generator(value: Any) -> bool:
    return any(kind.__module__.startswith(("_random", "numpy.random")) for kind in type(value).__mro__)


@attrs.define(eq=False)
class _Place:
    """Somewhere that a value is found, and what it has to be there.

    `source` is an expression of `{parent}`, the value at the parent place, and of `{operand}`.
    """

    parent: _Place | None
    source: str
    operand: Any
    label: str  # as the user would write it
    name: str | None = None  # the variable or attribute that holds it
    #: Whether only the functions that the root function calls can reach it.
    is_indirect: bool = False
    #: Whether the caller has compared it already, as a part of a key.
    is_keyed: bool = False
    expected: Any = _UNCHECKED

    @property
    def key(self) -> tuple[Any, ...]:
        """What is the same for this place in every walk."""
        is_holder = self.parent is None or callable(self.operand)
        return self.parent and self.parent.key, self.source, self.label, id(self.operand) if is_holder else None


class _Walk:
    """One search for the places that a function can reach. `uses` gains the names of the code that it meets."""

    def __init__(self, function: Any, uses: Uses, for_side_effects: bool) -> None:
        self.uses, self.for_side_effects = uses, for_side_effects
        self.direct = uses_of(function.__code__) if hasattr(function, "__code__") else Uses()
        self.package = str(getattr(function, "__module__", None)).partition(".")[0]
        self.places: list[_Place] = []
        self.weight = 0  # roughly how many comparisons a test makes
        self._pending: collections.deque[tuple[_Place, Any]] = collections.deque()
        self._seen: dict[int, Any] = {}

    def is_entered(self, module: str | None) -> bool:
        return not _is_own(module) and (str(module).partition(".")[0] == self.package or not _is_installed(module))

    def add(self, place: _Place, value: Any) -> None:
        self._pending.append((place, value))

    def finish(self) -> None:
        while self._pending and len(self.places) < MAX_PLACES:
            self._visit(*self._pending.popleft())

    def _probe(self, place: _Place, probe: Callable[[Any], Any], value: Any) -> None:
        with contextlib.suppress(Exception):  # such as a tensor with no storage
            expected = probe(value)
            self.places.append(_Place(place, "{operand}({parent})", probe, place.label, expected=expected))
            self.weight += len(expected) if isinstance(expected, tuple | bytes) else 0

    def _is_cache(self, place: _Place) -> bool:
        """Whether a first value, or a new key, may appear here: a helper that remembers its result has no effect."""
        return self.for_side_effects and place.is_indirect

    def _visit(self, place: _Place, value: Any) -> None:
        self.places.append(place)
        self._note_names(value)
        is_new = id(value) not in self._seen and not is_constant(value)
        is_by_parts = is_new and (isinstance(value, (*_CONTAINERS, types.MethodType)) or is_array(value))
        if not is_by_parts and not place.is_keyed and not (value is None and self._is_cache(place)):
            place.expected = value
        if not is_new:
            return
        self._seen[id(value)] = value
        if is_array(value):
            self._array(place, value)
        elif isinstance(value, types.MethodType):
            self._attribute(place, value, "__self__")
            self._attribute(place, value, "__func__")
        elif isinstance(value, types.ModuleType):
            self._module(place, value)
        elif not self._outside_state(place, value):
            if isinstance(value, _CONTAINERS):
                self._container(place, value)
            self._callable(place, value)
            self._object(place, value)

    def _note_names(self, value: Any) -> None:
        """A string may name an attribute for `getattr`, as one in the code may."""
        if isinstance(value, operator.attrgetter):
            self.uses.attributes.update(part for path in value.__reduce__()[1] for part in path.split("."))
        elif self._looks_up_names():
            texts = value if isinstance(value, tuple | list) else (value,)
            self.uses.strings.update(text for text in texts if isinstance(text, str) and text.isidentifier())

    def _looks_up_names(self) -> bool:
        return not _BY_NAME.isdisjoint(self.uses.globals) or "attrgetter" in self.uses.attributes

    def _array(self, place: _Place, tensor: Any) -> None:
        self._probe(place, form_of, tensor)
        if place.name is None or place.name in self.uses.consumed:
            self._probe(place, elements_of, tensor)
            place.expected = _UNCHECKED if hasattr(tensor, "tobytes") else tensor

    def _container(self, place: _Place, container: Any) -> None:
        is_dict = isinstance(container, dict)
        is_indexed = is_dict or isinstance(container, tuple | list)
        is_few = is_indexed and len(container) <= _FEW
        if not place.is_keyed and not (is_dict and self._is_cache(place)):
            self._probe(place, items_of if not is_few else tuple if is_dict else len, container)
        if not is_few and all(map(_is_constant_type, set(map(type, items_of(container))))):
            return
        for key, item in list(container.items()) if is_dict else enumerate(container if is_indexed else ()):
            if not is_constant(item) or (is_few and not place.is_keyed):
                source = "dict.get({parent}, {operand}, ABSENT)" if is_dict else "{parent}[{operand}]"
                label = f"{place.label}[{key!r}]"
                self.add(_Place(place, source, key, label, None, place.is_indirect, place.is_keyed), item)

    def _outside_state(self, place: _Place, value: Any) -> bool:
        """Record the state of a library's object that tracing is likely to read or to advance, if this is one."""
        if value is os.environ or value is os.getenv:
            environment = vars(os.environ)["_data"]
            self.add(_Place(None, "{operand}", environment, "os.environ"), environment)
            return True
        owner = value.__self__ if isinstance(value, types.BuiltinMethodType) else value
        if owner is not value and not isinstance(owner, types.ModuleType | None):
            self._attribute(place, value, "__self__")
        elif _is_random_generator(value) or (
            isinstance(value, Iterator) and not self.is_entered(type(value).__module__)
        ):
            if self.for_side_effects:
                self._probe(place, pickle.dumps if _is_random_generator(value) else progress_of, value)
        else:
            return False
        return True

    def _module(self, place: _Place, module: types.ModuleType) -> None:
        if self.is_entered(module.__name__):
            self._object(place, module)
        elif not _is_own(module.__name__):
            for name in sorted(self.uses.attributes & vars(module).keys()):
                value = vars(module)[name]
                is_random = module.__name__.endswith("random") or name == "random"
                if value is os.environ or value is os.getenv or (is_random and self.for_side_effects):
                    self._attribute(place, module, name)

    def _callable(self, place: _Place, value: Any) -> None:
        if isinstance(value, types.FunctionType) and self.is_entered(value.__globals__.get("__name__")):
            self.enter(value, is_indirect=True)
        elif isinstance(value, functools.partial):
            for name in ("func", "args", "keywords"):
                self._attribute(place, value, name)
        elif isinstance(value, property | staticmethod | classmethod | functools.cached_property):
            self._attribute(place, value, next(name for name in _WRAPPED if hasattr(value, name)))
        if "__wrapped__" in _own_attributes(value):
            self._attribute(place, value, "__wrapped__")

    def enter(self, function: Any, is_indirect: bool, annotated: Iterable[str] = ()) -> None:
        """Follow a function's globals, closure, defaults and imports."""
        self._seen[id(function)] = function
        uses, space = uses_of(function.__code__), function.__globals__
        self.uses.update(uses)

        def add(source: str, holder: Any, name: str, value: Any) -> None:
            self.add(_Place(None, source, holder, name, name, is_indirect), value)

        for name in sorted(uses.globals.union(annotated, uses.strings if "globals" in uses.globals else ())):
            if name in space or name in uses.assigned:
                add(f"{{operand}}.get({name!r}, ABSENT)", space, name, space.get(name, _ABSENT))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has yet to be assigned
                add("{operand}.cell_contents", cell, name, cell.cell_contents)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if not is_constant(default):
                self.add(
                    _Place(None, "{operand}", default, f"a default of {function.__name__}", None, is_indirect), default
                )
        for name in sorted(uses.modules):
            absolute = (name, f"{space.get('__package__')}.{name}".rstrip("."))
            for module in filter(None, map(sys.modules.get, absolute)):
                add("{operand}", module, module.__name__, module)

    def _attribute(self, place: _Place, owner: Any, name: str) -> None:
        is_indirect = place.is_indirect or (name not in self.direct.attributes and not name.startswith("__"))
        label = place.label if name.startswith("__") else f"{place.label}.{name}"
        with contextlib.suppress(Exception):
            self.add(_Place(place, f"{{parent}}.{name}", None, label, name, is_indirect), getattr(owner, name))

    def _named_among(self, names: Iterable[Any]) -> list[str]:
        """Those of an object's attributes that the code may read."""
        uses, candidates = self.uses, [name for name in names if isinstance(name, str) and name.isidentifier()]
        if not _READ_EVERY_ATTRIBUTE.isdisjoint(uses.globals) or not _READ_EVERY_ATTRIBUTE.isdisjoint(uses.attributes):
            return [name for name in candidates if not name.startswith("__")]
        parts = tuple(uses.strings) if self._looks_up_names() else ()
        return [
            name for name in candidates if name in uses.attributes or name.startswith(parts) or name.endswith(parts)
        ]

    def _object(self, place: _Place, value: Any) -> None:
        if _is_own(type(value).__module__) or (isinstance(value, type) and not self.is_entered(value.__module__)):
            return
        own = {} if isinstance(value, type) else dict(_own_attributes(value))  # other threads may add to it
        found = dict.fromkeys(self._named_among(own))
        for kind in (value if isinstance(value, type) else type(value)).__mro__:
            if self.is_entered(kind.__module__):
                found |= dict.fromkeys(self._class_attributes(place, kind, isinstance(value, type)))
        if hasattr(type(value), "__len__") and not self.for_side_effects:
            # A library's collection, such as a torch `Sequential` or a `UserDict`, keeps its items in containers.
            is_unread = any(
                "__len__" in vars(kind) and not self.is_entered(kind.__module__) for kind in type(value).__mro__
            )
            found |= dict.fromkeys(name for name in own if is_unread and isinstance(own[name], dict | list))
        for name in found:
            self._attribute(place, value, name)
        if hasattr(type(value), "__getattr__"):  # it is likely to search a dict, as a torch module does for its parts
            for holder, table in own.items():
                for name in self._named_among(list(table)) if isinstance(table, dict) else ():
                    source = f"{{parent}}.__dict__[{holder!r}][{name!r}]"
                    self.add(_Place(place, source, None, f"{place.label}.{name}", name, place.is_indirect), table[name])
        if hasattr(value, "__dict__") and not isinstance(value, types.FunctionType):
            self._absent_attributes(place, value)

    def _absent_attributes(self, place: _Place, value: Any) -> None:
        """Record that an object lacks the attributes that the code might test for, or itself add."""
        tested = self.uses.strings if self._looks_up_names() else set()
        for name in sorted((self.direct.assigned if self.for_side_effects else tested) - set(vars(value))):
            self.add(_Place(place, f"{name!r} in {{parent}}.__dict__", None, f"{place.label}.{name}"), False)

    def _class_attributes(self, place: _Place, kind: type, is_called: bool) -> Iterator[str]:
        """Follow the methods of a class that may run, and yield the names of its plain attributes and slots."""
        table = vars(kind).copy()
        implicit = {name for name in table if name.startswith("__") and isinstance(table[name], types.FunctionType)}
        implicit -= _NEVER_IMPLICIT if is_called else _NEVER_IMPLICIT | _CONSTRUCTORS
        for name in sorted(implicit.union(self._named_among(table))):
            if isinstance(table[name], types.MemberDescriptorType) or not hasattr(type(table[name]), "__get__"):
                yield name
            else:
                label = f"{kind.__name__}.{name}"
                self.add(_Place(None, f"{{operand}}.__dict__[{name!r}]", kind, label, name, True), table[name])


def _own_attributes(value: Any) -> Mapping[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> types.CodeType:
    return compile(text, "<snapshot>", "exec")


def _test_of(places: Sequence[_Place]) -> Callable[[Sequence[Any]], str | None]:
    """A function of the given objects that returns the label of the first place that has changed, if any has."""
    needed = {place for place in places if place.expected is not _UNCHECKED}
    for place in reversed(places):
        if place in needed and place.parent is not None:
            needed.add(place.parent)
    numbers = {place: number for number, place in enumerate(place for place in places if place in needed)}
    space: dict[str, Any] = {"same": same, "ABSENT": _ABSENT, "labels": [place.label for place in numbers]}
    lines = ["def changed(given):", " try:"]
    for place, k in numbers.items():
        space[f"operand{k}"], space[f"expected{k}"] = place.operand, place.expected
        parent = "given" if place.parent is None else f"v{numbers[place.parent]}"
        found = f"(v{k} := {place.source.format(parent=parent, operand=f'operand{k}')})"
        test = f"if {found} is not expected{k} and not same(v{k}, expected{k}): return labels[{k}]"
        lines.append(f"  {found if place.expected is _UNCHECKED else test}")
    lines += ["  return None", " except Exception as error: return labels[error.__traceback__.tb_lineno - 3]"]
    exec(_compiled("\n".join(lines)), space)
    return space["changed"]  # type: ignore[no-any-return]


class Snapshot:
    """The state that `function` can read now, itself and through the objects in `given`.

    `changed(values)` takes what stands for `given`'s values now, and returns the label of something that differs,
    or None.
    """

    def __init__(
        self,
        function: Any,
        given: Mapping[str, Any],
        uses: Uses | None = None,
        annotated: Iterable[str] = (),
        for_side_effects: bool = False,
    ) -> None:
        """`annotated` has the names in the function's annotations, which Python leaves out of its code.

        By default the snapshot guards a remembered result, whose key has compared `given` already. With
        `for_side_effects` it is to show what tracing itself changes, in `given` or else in the function's own
        surroundings: it then covers iterators and random generators, and overlooks helpers' caches.
        """
        uses, count = Uses() if uses is None else uses, -1
        uses.attributes.update(annotated)
        while count != len(uses):  # each function that is met may name more attributes of the objects met before
            count, walk = len(uses), _Walk(function, uses, for_side_effects)
            if isinstance(function, types.FunctionType) and not (for_side_effects and given):
                walk.enter(function, False, annotated)
            elif not for_side_effects:
                walk.add(_Place(None, "{operand}", function, "the function"), function)
            for position, (name, value) in enumerate(given.items()):
                walk.add(_Place(None, f"{{parent}}[{position}]", None, name, name, False, not for_side_effects), value)
            walk.finish()
        self._places, self.weight = walk.places, walk.weight + len(walk.places)
        self._volatile: set[tuple[Any, ...]] = set()

    @functools.cached_property
    def changed(self) -> Callable[[Sequence[Any]], str | None]:
        return _test_of(self._places)

    def without_changes_since(self, before: Snapshot) -> Snapshot:
        """Drop from this snapshot what has changed since an earlier one, unless it has only got its first value.

        It is for state that tracing itself changes, such as a count of traces, which is no input of the kernel.
        """
        earlier = {place.key: place.expected for place in before._places}
        self._volatile, kept = set(before._volatile), dict[_Place, None]()
        for place in self._places:
            old = earlier.get(place.key)
            if old is not None and old is not _ABSENT and not same(old, place.expected):
                self._volatile.add(place.key)
            if place.key not in self._volatile and (place.parent is None or place.parent in kept):
                kept[place] = None
        self._places = list(kept)
        return self
