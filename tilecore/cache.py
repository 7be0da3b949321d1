"""The disk cache: a private folder with one file for each key. Whatever goes wrong here costs only a recompile.

    kernels/3f/KEY.kernel    the entries, dealt among 256 shards
    ledger/shards            each shard's bytes, and when its least recently used entry was last used
    answers/                 what `remembered` was told

A write lists only its own shard, and those that it evicts from, so its cost hardly depends on the number of entries.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import struct
import threading
import time
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

from tilecore import system
from tilecore.errors import TileError
from tilecore.forking import ProcessLock

__all__ = [
    "DEFAULT_LIMIT", "CacheWarning", "Entry", "clear", "disable_cache", "enable_cache", "entries", "is_enabled",
    "limit", "private_folder", "read", "remembered", "root", "write", "write_atomically",
]  # fmt: skip

DEFAULT_LIMIT = 2 << 30
_ENTRY, _PARTIAL = ".kernel", ".partial"
_ABANDONED_AFTER = 3600  # seconds, after which a partial file's writer is taken to have died
_SHARDS = 256
_ROW = struct.Struct("<qd")
_disabled = threading.Event()
_ledger_lock = ProcessLock()  # the lock on its file excludes only other processes


class CacheWarning(UserWarning):
    """The cache cannot be used, so kernels will be compiled again."""


class Entry(NamedTuple):
    used: float
    size: int
    path: str


def disable_cache() -> None:
    """Neither read nor write the cache in this process."""
    _disabled.set()


def enable_cache() -> None:
    _disabled.clear()


def is_enabled() -> bool:
    return not _disabled.is_set() and limit() > 0


def root() -> str:
    """The folder under which tilecore keeps all that it can make again."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilecore")
    return os.path.abspath(os.path.expanduser(os.environ.get("TILECORE_CACHE_DIR") or default))


def limit() -> int:
    """The most bytes that the entries may take."""
    text = os.environ.get("TILECORE_CACHE_SIZE") or str(DEFAULT_LIMIT)
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())
    if not found:
        raise TileError(f"TILECORE_CACHE_SIZE must be a size such as 500M or 2G, not {text!r}")
    return int(float(found[1]) * (1 << 10 * " KMGT".index(found[2] or " ")))


def private_folder(name: str) -> str:
    """A folder under `root` that only this user can write to, made if need be. Raises `OSError` if there is none."""
    path = os.path.join(root(), name)
    if not os.path.isdir(path):
        os.makedirs(root(), mode=0o700, exist_ok=True)
        os.makedirs(path, mode=0o700, exist_ok=True)
    status = os.stat(path)
    if not system.is_own(status):
        raise PermissionError(f"{path} belongs to another user")
    if system.others_may_write(status):
        os.chmod(path, status.st_mode & 0o700)
    return path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Publish a file by rename, so that a reader sees all of it or none."""
    partial = f"{os.fspath(path)}.{os.urandom(8).hex()}{_PARTIAL}"
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def _shard_of(key: str) -> int:
    return zlib.crc32(key.encode()) % _SHARDS


def _shard_folder(shard: int) -> str:
    return os.path.join(root(), "kernels", f"{shard:02x}")


def _read_trusted(folder: str, path: str) -> bytes | None:
    """A file under a named folder, if only this user or the system's administrator can have written it."""
    try:
        private_folder(folder)
        is_private = True
    except OSError:  # it may have been shipped, as part of an image or on a read-only disk
        is_private = False
    try:
        with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | system.NO_WAITING)) as file:
            if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                return None
            if not (system.is_own(status) or status.st_uid == 0) or (
                system.others_may_write(status) and not is_private
            ):
                return None
            return file.read()
    except OSError:
        return None


def read(key: str) -> bytes | None:
    """An entry's bytes, which the caller must still check, or None."""
    path = os.path.join(_shard_folder(_shard_of(key)), key + _ENTRY)
    data = _read_trusted("kernels", path)
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def write(key: str, data: bytes) -> None:
    """Keep an entry, if it can be kept, and make room for it."""
    try:
        private_folder("kernels")
        os.makedirs(folder := _shard_folder(_shard_of(key)), mode=0o700, exist_ok=True)
        write_atomically(os.path.join(folder, key + _ENTRY), data)
        _make_room(_shard_of(key))
    except OSError as error:
        reason = error.strerror or error
        warnings.warn(f"cannot write to the cache in {root()}: {reason}", CacheWarning, stacklevel=1)


def remembered(question: str, answer: Callable[[], str]) -> str:
    """What `answer()` gives, or gave in any earlier process. `question` must hold all that the answer depends on."""

    def sealed(text: bytes) -> bytes:
        return hashlib.sha256(question.encode() + text).digest() + text

    if not is_enabled():
        return answer()
    path = os.path.join(root(), "answers", hashlib.sha256(question.encode()).hexdigest())
    if (data := _read_trusted("answers", path)) and data == sealed(data[32:]):
        return data[32:].decode()
    text = answer()
    with contextlib.suppress(OSError):
        write_atomically(path, sealed(text.encode()))
    return text


def _listed(folder: str) -> list[Entry]:
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for file in listing:
            with contextlib.suppress(OSError):  # another process may remove it at any moment
                if file.name.endswith((_ENTRY, _PARTIAL)) and file.is_file(follow_symlinks=False):
                    status = file.stat(follow_symlinks=False)
                    found.append(Entry(status.st_mtime, status.st_size, file.path))
    return found


def entries() -> list[Entry]:
    """The cache's files, least recently used first. They include partial ones, and those of releases with no shards."""
    folders = (os.path.join(root(), "kernels"), *map(_shard_folder, range(_SHARDS)))
    return sorted(entry for folder in folders for entry in _listed(folder))


def _remove(entry: Entry) -> None:
    with contextlib.suppress(OSError):
        os.unlink(entry.path)


def _swept(shard: int) -> list[Entry]:
    """A shard's entries, most recently used first, once its abandoned partial files are removed."""
    files, abandoned = _listed(_shard_folder(shard)), time.time() - _ABANDONED_AFTER
    for file in files:
        if file.path.endswith(_PARTIAL) and file.used < abandoned:
            _remove(file)
    return sorted((file for file in files if file.path.endswith(_ENTRY)), reverse=True)


def _make_room(changed: int) -> None:
    """Count a shard again, and remove the cache's least recently used entries until it fits its limit.

    A hit makes its entry younger without telling the ledger, so a shard is listed before its oldest entry is believed.
    """
    with _ledger_lock.held(), open(os.path.join(private_folder("ledger"), "shards"), "a+b", buffering=0) as ledger:
        system.lock(ledger, against_threads=False)
        ledger.seek(0)
        stored, listed = ledger.read(), dict[int, list[Entry]]()
        is_whole = len(stored) == 32 + _SHARDS * _ROW.size and stored[:32] == hashlib.sha256(stored[32:]).digest()
        rows = list(_ROW.iter_unpack(stored[32:] if is_whole else bytes(_SHARDS * _ROW.size)))

        def count(shard: int) -> None:
            files = listed[shard] if shard in listed else listed.setdefault(shard, _swept(shard))
            rows[shard] = sum(file.size for file in files), files[-1].used if files else float("inf")

        for shard in [changed] if is_whole else range(_SHARDS):
            count(shard)
        while sum(size for size, _ in rows) > limit():
            if (shard := min(range(_SHARDS), key=lambda shard: rows[shard][1])) in listed:
                _remove(listed[shard].pop())
            count(shard)
        table = b"".join(_ROW.pack(*row) for row in rows)
        ledger.truncate(0)
        ledger.write(hashlib.sha256(table).digest() + table)


def clear() -> None:
    """Remove every compiled kernel, and nothing else."""
    for entry in entries():
        _remove(entry)
