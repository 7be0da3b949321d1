"""What a `jit` function remembers: a specialisation for each set of compile-time values and Python state."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tilecore.errors import TileError
from tilecore.language.probes import is_known_by_its_text, same
from tilecore.language.snapshots import Snapshot
from tilecore.language.values import Value
from tilecore.memo import Memo, RecompileWarning
from tilecore.options import CompileOptions

MAX_STATES = 16  # kept for one set of compile-time values, such as a module's training and evaluation
WARN_AT = 16  # compiles that one changing value has caused

_SERIALS = itertools.count()
_PLAIN = frozenset((int, str, type(None)))
# `os.environ.get` takes a microsecond to find that a variable is not set.
_read_environment, _TARGET = vars(os.environ)["_data"].get, os.environ.encodekey("TILECORE_TARGET")


def _exact(value: Any) -> Any:
    """A key that tells apart what Python holds equal and a kernel does not, such as 1, 1.0 and True."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, float):
        return kind, value.hex()
    if is_known_by_its_text(value):
        return kind, repr(value)
    if isinstance(value, tuple | list | frozenset):
        return kind, *map(_exact, value)
    if isinstance(value, dict):
        return kind, *map(_exact, value.items())
    return (kind, value.expr) if isinstance(value, Value) else (kind, value)


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Specialization:
    """Stands for one set of compile-time values, and for the Python state that tracing can read with them.

    `changed(values)` is its guard: it returns the label of a part of that state that now differs, or None.
    """

    def __init__(self, key: tuple[Any, ...], snapshot: Snapshot, cause: str | None) -> None:
        self.key, self.snapshot, self.changed = key, snapshot, snapshot.changed
        self.cause = cause  # the change of state that called for it
        self.serial = next(_SERIALS)


class Specializations:
    """A function's specialisations, and whatever is remembered for each. Both are bounded."""

    def __init__(self, function: Any, names: Sequence[str], annotated: Iterable[str], options: CompileOptions) -> None:
        """`names` has the compile-time parameters, and `annotated` the names in the body's annotations."""
        self._function, self._names, self._annotated = function, names, frozenset(annotated)
        self._title = getattr(function, "__qualname__", "function")
        self._libraries, self._has_default_target = options.link_libraries, options.target in (None, "auto")
        self._by_key: Memo[Any, tuple[Specialization, ...]] = Memo()
        self._latest_for: Memo[Any, tuple[tuple[Any, ...], Specialization]] = Memo()
        self._results: Memo[Any, Any] = Memo()
        self._latest: Mapping[str, Any] = {}
        self._compiles: collections.Counter[str] = collections.Counter()

    def find(self, values: tuple[Any, ...]) -> Specialization:
        """The specialisation for these values, the present state, the default target and the linked files."""
        rough = values, _read_environment(_TARGET)  # which holds 1 and 1.0 equal
        try:
            earlier, latest = self._latest_for[rough]
        except TypeError:
            return self._search(values)
        except KeyError:
            pass
        else:
            if same(values, earlier) and latest.changed(values) is None:
                return latest
        found = self._search(values)
        if not self._libraries:
            self._latest_for.discard(rough)
            self._latest_for.add(rough, (values, found))
        return found

    def _search(self, values: Sequence[Any]) -> Specialization:
        key = tuple(map(_exact, values))
        if self._has_default_target or self._libraries:
            key = *key, os.environ.get("TILECORE_TARGET"), *map(_stamp, self._libraries)
        try:
            known = self._by_key.get(key)
        except TypeError as error:
            raise TileError(f"the compile-time arguments of `{self._title}` must be hashable: {error}") from None
        for candidate in known or ():
            if candidate.changed(values) is None:
                return candidate
        found = Specialization(key, self._snapshot(values), known[0].changed(values) if known else None)
        self._by_key.discard(key)
        self._by_key.add(key, (found, *(known or ()))[:MAX_STATES])
        return found

    def _snapshot(self, values: Sequence[Any]) -> Snapshot:
        return Snapshot(self._function, dict(zip(self._names, values, strict=True)), annotated=self._annotated)

    @contextlib.contextmanager
    def tracing(self, specialization: Specialization, values: Sequence[Any]) -> Iterator[None]:
        """Stands around a trace, so that the guard leaves out the state that tracing itself changes."""
        try:
            yield
        finally:
            snapshot = self._snapshot(values).without_changes_since(specialization.snapshot)
            specialization.snapshot, specialization.changed = snapshot, snapshot.changed

    def remembered(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        """What `make` gave for a key, which begins with a specialisation."""
        found = self._results.get(key)
        return self._results.add(key, make()) if found is None else found

    def count_compile(self, specialization: Specialization, sizes: Mapping[str, Any]) -> None:
        """Warn of a value that keeps changing, and so keeps the compiler running."""
        earlier, self._latest = self._latest, {**dict(zip(self._names, specialization.key, strict=False)), **sizes}
        causes = [name for name in earlier if earlier[name] != self._latest.get(name)]
        for cause in [*causes, specialization.cause] if specialization.cause else causes:
            self._compiles[cause] += 1
            if self._compiles[cause] == WARN_AT:
                remedy = (
                    "use T.dynamic" if cause in sizes else "pass it at run time, in a parameter such as `x: T.float32`"
                )
                message = f"`{self._title}` has been compiled {WARN_AT} times because `{cause}` changed; {remedy}"
                code = getattr(self._function, "__code__", None)
                where = (code.co_filename, code.co_firstlineno) if code else (__file__, 1)
                warnings.warn_explicit(message, RecompileWarning, *where)
