"""Refuses a tile operation that its threads do not carry out together, since each would do only its own share."""

from __future__ import annotations

import attrs

from tilecore.analysis import Footprint
from tilecore.context import PassContext, Phase
from tilecore.errors import TileError
from tilecore.ir import Jump, Kernel, Launch, Note
from tilecore_passes.analysis.agreement import Disagreement, disagreements

__all__ = ["CheckAgreement"]


@attrs.frozen
class CheckAgreement:
    """Refuse a tile operation whose threads differ on an operand, or on reaching it. Warn if the data decides."""

    name = "check-agreement"
    phase = Phase.PREPARE
    after = ("find-roles", "privatize-fragments")
    before = ("expand-operations", "assign-threads")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        warnings: dict[object, Note] = {}
        for launch in kernel.launches:
            for found in disagreements(launch):
                if found.is_certain and not _is_pinned(found, launch):
                    raise TileError(_message(found, "differs"), found.operation.loc)
                note = Note(self.name, _message(found, "may differ"), found.operation.loc, is_warning=True)
                warnings.setdefault(found.cause.loc, note)
        return kernel.noting(warnings.values()) if warnings else kernel


def _is_pinned(found: Disagreement, launch: Launch) -> bool:
    """Whether the program chose each element's thread, and so may mean each thread to use its own operand."""
    operation = found.operation
    has_layout = getattr(operation, "layout", None) or not Footprint.own(operation).touched.isdisjoint(launch.layouts)
    return found.cause is operation and bool(has_layout)


def _message(found: Disagreement, differs: str) -> str:
    if found.cause is found.operation:
        return (
            f"a tile operation's threads must agree on its operands, but `{found.value}` {differs} between them; "
            "give each range of threads its own branch, such as `if tx < 64:`, or loop over a thread's own elements"
        )
    what = f"condition of the {found.cause.kind}" if isinstance(found.cause, Jump) else "length of the loop"
    return (
        f"all of a tile operation's threads must reach it, but the {what} at {found.cause.loc} {differs} between "
        "them; decide it by values that they all have, or keep tile operations out of such code"
    )
