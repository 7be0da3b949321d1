"""A shared tile that only passes data between a tensor and a fragment is left out.

Programs stage a result to coalesce its stores. A register tile is coalesced already, and workgroup memory is scarce.
"""

from __future__ import annotations

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import Kernel, visit
from tilecore_passes.rewriting.staging import without_staging


@attrs.frozen
class BypassStaging:
    """Join two copies that pass a tile between a tensor and a fragment through shared memory."""

    name = "webgpu-bypass-staging"
    phase = Phase.PREPARE
    before = ("expand-operations",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: without_staging(kernel, launch))
