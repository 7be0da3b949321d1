"""A shared tile that only passes data between a tensor and a fragment is left out.

    copy(X[row, :], s)
    copy(s, x)           ->    copy(X[row, :], x)

Programs stage a tile to coalesce its accesses. Where both copies have one layout, the fragment's is coalesced already.
"""

from __future__ import annotations

import functools

import attrs

from tilecore.context import PassContext, Phase
from tilecore.ir import Body, Copy, Kernel, Launch, visit
from tilecore_cuda.analysis.registers import registers_needed
from tilecore_cuda.options import NO_BYPASS
from tilecore_passes.rewriting.staging import without_staging

#: A thread that needs more than this has none left for the loads that shared memory would have held in flight.
_MOST_REGISTERS = 192


@attrs.frozen
class BypassStaging:
    """Join two copies through a shared tile if each thread would read back just what it wrote."""

    name = "bypass-staging"
    phase = Phase.LAYOUT
    after = ("infer-layouts",)
    before = ("choose-swizzles",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return kernel if ctx[NO_BYPASS] else visit.map_launch_bodies(kernel, functools.partial(_bypassed, kernel))


def _bypassed(kernel: Kernel, launch: Launch) -> Body:
    body = without_staging(kernel, launch, _have_one_layout)
    return launch.body if body is launch.body or registers_needed(launch) > _MOST_REGISTERS else body


def _have_one_layout(first: Copy, second: Copy) -> bool:
    return first.layout is not None and first.layout == second.layout and first.layout.replicas == 1
