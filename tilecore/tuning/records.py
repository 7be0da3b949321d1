"""The results of searches, kept as JSON: one file for a search on one kind of device.

A file is called `NAME-PROGRAM-CASE.json`. `PROGRAM` is a digest of the candidates, with no path, line or release in it.
`CASE` is one of the bucket of sizes and the device. In the cache's folder it also covers how the candidates were built
and timed, so that an upgrade searches again. In a folder of the user's it does not, so that a team can share one.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import math
import os
import re
import warnings
from collections.abc import Sequence

import attrs
from attrs.validators import deep_iterable, instance_of, optional

from tilecore import cache
from tilecore.errors import TuningWarning

VERSION = 1


@attrs.frozen
class Trial:
    """What became of one configuration: its time in milliseconds, or why it has none."""

    config: str = attrs.field(validator=instance_of(str))  # as it is shown
    device: str = attrs.field(default="", validator=instance_of(str))
    latency: float | None = attrs.field(default=None, validator=optional(instance_of(float)))
    skipped: str = attrs.field(default="", validator=instance_of(str))


@attrs.frozen
class Record:
    """A search's trials, in the order of its configurations. At least one has a time."""

    trials: tuple[Trial, ...]
    ref_latency: float | None = attrs.field(default=None, validator=optional(instance_of(float)))
    #: False after a first search in which a candidate failed for a reason that may pass. The next process searches
    #: again.
    is_final: bool = attrs.field(default=True, validator=instance_of(bool))
    #: The bucket of dynamic sizes that was searched.
    sizes: tuple[int, ...] = attrs.field(default=(), validator=deep_iterable(instance_of(int)))

    @property
    def ranking(self) -> list[int]:
        """The configurations that have a time, fastest first."""
        times = {index: trial.latency for index, trial in enumerate(self.trials) if trial.latency is not None}
        return sorted(times, key=times.__getitem__)

    @property
    def best(self) -> int:
        return self.ranking[0]

    @property
    def device(self) -> str:
        return self.trials[self.best].device


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def parse(text: str | bytes) -> Record:
    """Raises `ValueError` for a damaged record, or one of a later version."""
    try:
        document = json.loads(text)
        if document["version"] != VERSION:
            raise ValueError(f"the record has version {document['version']}, and only {VERSION} is known")
        trials = tuple(Trial(**trial) for trial in document["trials"])
        sizes = tuple(document.get("sizes", ()))
        record = Record(trials, document["ref_latency"], document.get("is_final", True), sizes)
    except (KeyError, TypeError) as error:
        raise ValueError(f"the record is damaged: {error}") from error
    times = [trial.latency for trial in trials if trial.latency is not None]
    if not times or not all(0 <= time < math.inf for time in times):
        raise ValueError("the record has no winner, or an impossible time")
    return record


@attrs.frozen
class Shelf:
    """Where the records of one function's candidates are. `labels` has their configurations, as they are shown."""

    name: str
    program: str
    labels: Sequence[str]
    build: str  # a digest of how they are built, checked and timed
    folder: str | None  # the user's

    def _places(self) -> list[tuple[str, str]]:
        """For each folder, the start of the files' paths, and what their names cover of the build."""
        stem = f"{re.sub(r'[^A-Za-z0-9_]', '_', self.name)[:100]}-{self.program}-"
        own = [(os.path.join(self.folder, stem), "")] if self.folder else []
        return own + ([(os.path.join(cache.root(), "tuning", stem), self.build)] if cache.is_enabled() else [])

    def _paths(self, sizes: tuple[int, ...], device: str) -> list[str]:
        return [f"{start}{digest(sizes, device, build)}.json" for start, build in self._places()]

    def _open(self, path: str) -> Record | None:
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            record = parse(file.read())
            if [trial.config for trial in record.trials] == list(self.labels):
                return record
        return None

    def read(self, sizes: tuple[int, ...], device: str) -> Record | None:
        """The record of a search on this bucket and device. The user's folder comes before the cache's."""
        return next(filter(None, map(self._open, self._paths(sizes, device))), None)

    def nearest(self, sizes: tuple[int, ...], device: str) -> Record | None:
        """The record of the most similar search: on this device if there is one, and then of the closest sizes."""

        def distance(record: Record) -> tuple[bool, float]:
            pairs = zip(record.sizes, sizes, strict=False)
            return record.device != device, sum(abs(a.bit_length() - b.bit_length()) for a, b in pairs)

        paths = [path for start, _ in self._places() for path in sorted(glob.glob(f"{glob.escape(start)}*.json"))]
        return min(filter(None, map(self._open, paths)), key=distance, default=None)

    def write(self, record: Record) -> None:
        """Keep a record for the device that measured it, in the user's folder if there is one, or else the cache's."""
        paths = self._paths(record.sizes, record.device)
        if not paths or self._open(paths[0]) == record:
            return
        text = json.dumps({"version": VERSION, **attrs.asdict(record)}, indent=1) + "\n"
        try:
            if self.folder:
                os.makedirs(self.folder, exist_ok=True)
            else:
                cache.private_folder("tuning")
            cache.write_atomically(paths[0], text.encode())
            os.chmod(paths[0], os.stat(os.path.dirname(paths[0])).st_mode & 0o666)  # as readable as its folder
        except OSError as error:
            if self.folder:
                message = f"cannot keep a tuning record in {self.folder}: {error.strerror or error}"
                warnings.warn(message, TuningWarning, stacklevel=1)
