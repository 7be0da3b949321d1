"""What compiled code and the runtime agree on. Exported kernels hold this, so it may only grow."""

from __future__ import annotations

from typing import Any

import attrs

from tilecore.errors import Loc, TileError
from tilecore.ir import Buffer, FrozenMap, Var

#: `i64 entry(ptr context, ptr words)`, as `tilecore_native.calling.compiled_entry` calls it.
ENTRY = "tilecore.entry"

_VERSION = 1


@attrs.frozen
class Plan:
    params: tuple[Buffer | Var, ...]  # what each of the words holds
    failures: tuple[tuple[str, Loc | None], ...]  # what a result of one, two and so on means
    family: str
    features: tuple[str, ...]
    arena_bytes: int

    def stored(self) -> FrozenMap[str, Any]:
        return FrozenMap({"version": _VERSION, **attrs.asdict(self, recurse=False)})

    @staticmethod
    def restored(stored: FrozenMap[str, Any]) -> Plan:
        if stored["version"] > _VERSION:
            raise TileError("this kernel was compiled by a later release of tilecore; upgrade, or compile it again")
        return Plan(**{name: value for name, value in stored.items() if name != "version"})
