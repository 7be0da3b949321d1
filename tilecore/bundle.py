"""A compiled kernel as one run of bytes: the form of a cache entry, an exported file and a pickle.

    "TILECORE" | version (4 bytes) | SHA-256 of the rest | header's length (8 bytes) | header | binary

Numbers are little-endian. The header is `ir.serialize` text, so reading it runs no code of the file's choosing.
"""

from __future__ import annotations

import hashlib
import os
import re
import struct
from collections.abc import Mapping
from typing import Any

import attrs

from tilecore.backend import Artifact, Binary, Source
from tilecore.context import Target
from tilecore.errors import TileError
from tilecore.ir import FrozenMap, Node, Note, serialize
from tilecore.plugins import registry
from tilecore.targets import install_hint

VERSION = 2
_MAGIC = b"TILECORE"
_PREFIX, _LENGTH = struct.Struct("<8sI32s"), struct.Struct("<Q")


class BundleError(TileError):
    """Bytes are not a kernel that this installation can read."""


@attrs.frozen
class SharedBuffer(Node):
    """A buffer's bytes within its block's one allocation. `launch` counts the kernel's launches from zero."""

    name: str
    offset: int
    size: int
    launch: int = 0


@attrs.frozen
class Report(Node):
    """What a compile chose. A cache hit's is the same, but for `cache_hit`."""

    cache_key: str
    cache_hit: bool
    flags: tuple[str, ...]  # as the toolchain got them
    link_libraries: tuple[str, ...]
    shared_bytes: int  # of the launch that needs most
    shared_buffers: tuple[SharedBuffer, ...]
    notes: tuple[Note, ...]


def pack(artifact: Artifact, report: Report, paths: tuple[str, ...] = ()) -> bytes:
    """`paths` are those of the program's files, for a cache entry: see `unpack`."""
    fields = {
        "signature": artifact.signature,
        "source": artifact.source.text,
        "plan": artifact.source.plan,
        "resources": FrozenMap(artifact.binary.resources),
        "report": attrs.evolve(report, cache_hit=False),
        **({"paths": paths} if paths else {}),
    }
    # The target has a line to itself, so that it can be read where the plan's classes are not installed.
    header = f"{artifact.target}\n{serialize.dumps(FrozenMap(fields))}".encode()
    rest = _LENGTH.pack(len(header)) + header + artifact.binary.contents
    return _PREFIX.pack(_MAGIC, VERSION, hashlib.sha256(rest).digest()) + rest


def _moved(header: bytes, moves: Mapping[str, str], code: bytes) -> Any:
    """A header's fields, with new paths for old ones: where one stands alone, and where a line's number follows it."""
    if any(os.path.dirname(old) and os.fsencode(old) in code for old in moves):
        raise BundleError("its code names a file that has moved")
    olds = "|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
    mention = re.compile(rf"(?<![\w/.])(?:{olds})(?=:\d)")

    def edit(text: str) -> str:
        return moves.get(text) or mention.sub(lambda found: moves[found[0]], text)

    return serialize.loads(header, registry().packages, edit=edit)


def unpack(data: bytes, paths: tuple[str, ...] = ()) -> tuple[Artifact, Report]:
    """The kernel, with locations and notes that name `paths` in the place of those that were given to `pack`."""
    if not data.startswith(_MAGIC):
        raise BundleError("it is not an exported tilecore kernel")
    start = _PREFIX.size + _LENGTH.size
    if len(data) < start:
        raise BundleError("it is damaged: it ends too soon")
    _, version, checksum = _PREFIX.unpack_from(data)
    if version > VERSION:
        raise BundleError(f"it has format {version}, and this release reads formats up to {VERSION}; upgrade tilecore")
    if version < 1 or hashlib.sha256(memoryview(data)[_PREFIX.size :]).digest() != checksum:
        raise BundleError("it is damaged: its checksum does not match")
    end = start + _LENGTH.unpack_from(data, _PREFIX.size)[0]
    name, _, header = data[start:end].partition(b"\n")
    kind, _, arch = name.decode(errors="replace").partition(":")
    if kind not in registry().targets:
        raise BundleError(f"its target, {kind!r}, is not installed. {install_hint(kind)}{registry().excuses()}")
    try:
        fields = serialize.loads(header, registry().packages)
        if moves := {old: new for old, new in zip(fields.get("paths", ()), paths, strict=False) if old != new}:
            fields = _moved(header, moves, fields["source"].encode(errors="replace") + data[end:])
    except serialize.DecodeError as error:
        raise BundleError(f"it cannot be read by the installed plugins: {error}") from error
    source, binary = Source(fields["source"], fields["plan"]), Binary(data[end:], fields["resources"])
    return Artifact(Target(kind, arch), fields["signature"], source, binary), fields["report"]
